"""A restart that continues from a checkpoint's snapshot instead of replaying the whole log."""

import shutil

import pytest

from ctxladder.formats.dsh import get_plugin_data
from ctxladder.hosts.dsh.event_log import EventLog
from ctxladder.hosts.dsh.log_snapshot import restore_log
from tests.support.conversations import generate_prose
from tests.support.dsh.bundle import make_message

EARLY_FACT = "The cellar code is heron-9913."


def list_plugin_data(bundle):
    messages = (event["data"]["message"] for event in bundle.events)
    return [data for data in map(get_plugin_data, messages) if "snapshot" in data]


def extract_state(log):
    """Return all that is read from `log`, other than for building a new archive."""
    originals = log.originals
    originals.evict_messages(log.compacted_count)
    comparable_fields = {
        "originals": (originals.seqs, originals.token_counts, originals.cached),
        "prefix_hashes": list(
            map(originals.get_prefix_hash, range(log.compacted_count - 1, len(originals)))
        ),
        "inherited_ids": log.inherited_ids[:1],
        "is_restored": None,
    }
    return vars(log) | comparable_fields


def run_varied_turns(bundle, turn_count):
    """Yield after each turn. They have tool calls, persistent messages, truncations and recall."""
    for index in range(turn_count):
        call = {"type": "tool-call", "id": f"c{index}", "name": "read", "arguments": "{}"}
        bundle.append_event(make_message(f"Read file {index}.") | {"id": f"m{len(bundle.events)}"})
        bundle.append_event(make_message(f"Step {index}.", kind="runtime-context"))
        bundle.append_event(make_message([call], "assistant"), usage={"inputTokens": 0})
        output = generate_prose(9000 if index % 5 == 4 else 700, len(bundle.events))
        bundle.append_event(make_message(output, "tool") | {"toolCallId": call["id"]})
        bundle.run_turn("What is the cellar code?")
        yield index


@pytest.mark.parametrize("is_subagent", [False, True])
def test_restored_log_equals_the_replayed_log_after_every_turn(bundle, is_subagent):
    bundle.count_tokens = lambda text: len(text) // 4
    bundle.append_event(make_message("Be brief.", "system"))
    if is_subagent:  # only the first message from the parent counts as the user's
        bundle.header = {"parentSession": "parent"}
    parent_source = {"kind": "agent-message", "senderSessionId": "parent"}
    bundle.append_event(make_message(EARLY_FACT, **parent_source))
    bundle.append_event(make_message("Noted.", "assistant"))
    chain_lengths = []
    for index in run_varied_turns(bundle, 14):
        bundle.append_event(make_message("Continue.", **parent_source))
        if index == 8:
            bundle.call_method("forget", reference="#2")
            bundle.call_method("forget", text="heron-9913")
        if restore := bundle.read_restore_data():
            replayed = bundle.replay_events()
            restored = restore_log(EventLog(replayed.header), *restore.values())
            restored.apply_events(bundle.events, len(bundle.events))
            assert extract_state(restored) == extract_state(replayed)
            chain_lengths.append(len(restore["snapshots"]))
        if index % 3 == 0:
            bundle.restart_child()
    assert chain_lengths[-1] == len(list_plugin_data(bundle)) > 3


def test_restart_sends_no_compacted_message_and_changes_no_figure(bundle):
    bundle.count_tokens = lambda text: len(text) // 4
    bundle.run_turn(EARLY_FACT)
    bundle.run_long_turns(20)
    expected_overview = bundle.call_method("overview")
    bundle.restart_child()
    assert "heron" not in str(bundle.unsent_restore)
    assert bundle.call_method("overview") == expected_overview
    bundle.call_method("forget", reference="#1")
    assert "heron" not in bundle.run_turn("What is the cellar code?")
    assert bundle.call_method("overview")["forgotten"] == [0]
    assert bundle.resend_count == 0


def test_restart_rebuilds_a_deleted_archive_from_the_whole_log(bundle):
    bundle.run_turn("Hello.", EARLY_FACT)
    bundle.run_long_turns(10)
    shutil.rmtree(bundle.archive_directory)
    bundle.restart_child()
    assert EARLY_FACT in bundle.run_turn("What is the cellar code?")
    assert bundle.resend_count == 1


def test_snapshot_does_not_restore_a_session_that_was_forgotten_since(bundle, ladder):
    bundle.run_long_turns(10)
    bundle.run_turn(EARLY_FACT)
    ladder().session("s").forget()
    bundle.restart_child()
    assert "heron" not in bundle.run_turn("What is the cellar code?")
    bundle.run_long_turns(10)
    bundle.restart_child()
    assert "heron" not in bundle.run_turn("What is the cellar code?")
    assert bundle.resend_count == 0
    assert b"heron" not in bundle.read_archive_bytes()


@pytest.mark.parametrize(
    ("overrides", "expected_resend_count"),
    [
        (None, 0),  # an earlier version of the plugin wrote no snapshots
        ({"key": [2, None, "s", 0, 0]}, 1),
        ({"key": [1, None, "the parent of a fork", 0, 0]}, 1),
        ({"nodes": "another format"}, 1),
    ],
)
def test_log_without_a_usable_snapshot_is_replayed_and_gets_one(
    bundle, overrides, expected_resend_count
):
    bundle.run_turn("Hello.", EARLY_FACT)
    bundle.run_long_turns(10)
    expected_overview = bundle.call_method("overview")
    for data in list_plugin_data(bundle):
        snapshot = data.pop("snapshot")
        data |= {"snapshot": snapshot | overrides} if overrides else {}
    bundle.restart_child()
    assert bundle.call_method("overview") == expected_overview
    assert bundle.resend_count == expected_resend_count
    bundle.run_long_turns(10)
    bundle.restart_child()
    assert bundle.sent_count
    assert EARLY_FACT in bundle.run_turn("What is the cellar code?")
    assert bundle.resend_count == 0
