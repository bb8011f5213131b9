"""The plugin's checks of dsh, each tested by removing an interface from the real host."""

import re

from tests.hosts.dsh.test_compaction import CHECKPOINT
from tests.support.dsh.home import MODULE_HOOKS_OPTION, wait_until

STOCK_SUMMARY_TAG = "<compacted-summary>"
LIMIT_TOKENS = 12_000
EXPORTS = [
    *("ManualCompactionError", "compactCheckpointSource"),
    *("toolPairingBalancedAfter", "toolPairingBalancedBefore"),
    *("BlockAssembler", "createSystemMessage", "createUserMessage", "renderPrompt"),
]
METHODS = {
    "llm": ["resolveModelInfo", "stream"],
    "sessions": ["flush", "get", "prepare"],
    "tokenMeter": ["estimateMessage", "measure"],
    "session": [
        *("append", "deriveEventMessage", "eventAt", "requestContext", "requestHeader"),
        *("snapshotEvents", "toolHistory", "surface"),
    ],
    "compaction": ["compactIfNeeded", "compactNow"],
    "agent": ["runMaintenance"],
}
# Each change to the host, and a pattern for the cause that the plugin must report.
CAUSES_BY_CHANGE = {
    **{f"export.{name}": rf"it lacks dsh-[\w-]+\.{name}" for name in EXPORTS},
    **{f"{o}.{name}": f"it lacks {o}.{name}" for o, names in METHODS.items() for name in names},
    "logVersion.5": "its log has version 5, not 4",
    "event.compaction/end": "a trial compaction failed: .*compaction",
}


def reload_plugin(home, change="", **options):
    home.remote("reloadWithout", session="s", change=change, **options)


def assert_unsupported(host, cause_pattern):
    """Assert that a command and standard error give the cause, and offer the proxy."""
    pattern = rf"cannot work with this dsh \({cause_pattern}.*\), .* ctxladder run dsh"
    assert re.search(pattern, host.command("/ladder")["text"])
    wait_until(lambda: re.search(pattern, host.errors))


def check_missing_interfaces(home, host):
    host.say("Hello.")
    for change, cause_pattern in CAUSES_BY_CHANGE.items():
        reload_plugin(home, change)
        assert_unsupported(host, cause_pattern)
    assert b"archive_search" not in host.say("Go on.").raw


def check_missing_triggers(home, host):
    """First dsh's trigger does not reach the wrapper, and then the plugin's hook is not called."""
    for row_id, name, read_count in [
        ("compaction-basic", "compaction.compactIfNeeded", 0),
        ("ctxladder", "agent/pre-step", 3),
    ]:
        reload_plugin(home, f"listener.{row_id}", afterLoad=True)
        host.work(read_count)
        assert_unsupported(host, f"it does not call {name}")
    assert host.command("/compact")["text"].startswith("Compacted")
    assert STOCK_SUMMARY_TAG in host.say("Go on.").text
    assert not any(CHECKPOINT in each.text for each in home.model.requests)


def check_untested_version(home, host):
    """A replacement is written only if a copy of the session can be reopened with it."""
    reload_plugin(home, version="0.3.0")
    assert CHECKPOINT in host.work(1).text
    assert home.model.tokens(host.work(1, lines=400)) < LIMIT_TOKENS  # it truncates the result
    assert host.command("/ladder")["kind"] == "success"

    reload_plugin(home, "event.compaction/start", version="0.3.0", afterLoad=True)
    assert home.model.tokens(host.work(2, lines=150)) > LIMIT_TOKENS
    assert_unsupported(host, "a trial compaction failed: .*no matching compaction/start")


def test_plugin_leaves_an_unsupported_dsh_to_the_stock_engine_with_an_intact_log(home):
    home.install(mode="absolute", contextLimit=LIMIT_TOKENS, modelSummaries=False)
    with home.host(NODE_OPTIONS=MODULE_HOOKS_OPTION) as host:  # one host, since a start is slow
        check_missing_interfaces(home, host)
        check_missing_triggers(home, host)
        check_untested_version(home, host)
    home.resume_after_restart()
