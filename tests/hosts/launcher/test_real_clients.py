"""The real clients, started by `ctxladder run` against a scripted provider."""

import re
from itertools import count, pairwise

import pytest

from ctxladder import Ladder
from tests.support.agents.drivers import DRIVERS
from tests.support.agents.model import count_shared_segments
from tests.support.conversations import generate_prose

RULES = [f"RULE-{index}: package {index} builds with `make target_{index}`." for index in range(40)]
FACT = "The staging replica listens on port 6543."
OTHER_FACT = "The billing export is signed with the key named heron_sigil."
TASK = "Audit the remaining modules, and report every refund (ticket AUDIT-4410)."
MODEL_SUMMARY_LINE = "the model wrote this tier"
MAX_STEP_COUNT = 100
EXIT_LINES = re.compile(
    r"ctxladder: (\d+) compactions? in \d+ requests?.*\n"
    r"ctxladder: .*(?:saving|extra cost).* \$[\d.]+ \(at API prices\)\n\Z"
)


def generate_reads(driver):
    """Yield calls that read new files of about 4,000 tokens. The first two hold a fact each."""
    for index in count():
        lines = [generate_prose(40, index * 100 + line_index) for line_index in range(60)]
        lines[30] = {0: FACT, 1: OTHER_FACT}.get(index, lines[30])
        (path := driver.project / f"module_{index}.txt").write_text("\n".join(lines))
        yield driver.build_read_call(path)


def count_compactions(process):
    """Return the count in the launcher's two lines, which must be all that it printed."""
    assert process.stderr.count("ctxladder: ") == 2, process.stderr[-2000:]
    return int(EXIT_LINES.search(process.stderr)[1])


def count_prefix_changes(exchanges):
    return sum(
        count_shared_segments(earlier.segments, later.segments) < len(earlier.segments)
        for earlier, later in pairwise(exchanges)
    )


@pytest.mark.parametrize("name", DRIVERS)
def test_client_completes_a_long_conversation(create_driver, name):
    driver = create_driver(name)
    model, reads = driver.model, generate_reads(driver)
    (driver.project / driver.rules_file).write_text("\n".join(RULES))

    def search_archive(exchange):
        handle = re.findall(r"handle=(\w+)", exchange.text)[-1]
        return driver.build_search_call({"handle": handle, "query": "billing export key"})

    def read_until_compacted(compaction_count):
        start_index = len(model.exchanges)

        def choose_action(exchange):
            steps = [e for e in model.exchanges[start_index:] if e.kind == exchange.kind]
            if count_prefix_changes(steps) >= compaction_count or len(steps) > MAX_STEP_COUNT:
                return "Finished."
            model.actions[exchange.kind].append(choose_action)
            return next(reads)

        return choose_action

    process = driver.run_turn("Audit the modules.", [read_until_compacted(10)])
    first_steps = model.list_exchanges("step")
    assert "archive_search" in first_steps[0].text, "the tools are not deferred"
    assert FACT not in first_steps[-1].text
    assert count_prefix_changes(first_steps) == count_compactions(process) == 10

    # A resume: a question about the first file, an archive tool, and a sub-agent.
    if delegation_calls := driver.build_delegation_calls(TASK):
        model.actions["subagent"].append(read_until_compacted(1))
    question = "Which port does the staging replica listen on?"
    process = driver.run_turn(question, [search_archive, *delegation_calls])
    resumed_step, search_step, *_ = model.list_exchanges("step")[len(first_steps) :]
    assert FACT in resumed_step.text
    assert OTHER_FACT not in resumed_step.text
    assert OTHER_FACT in search_step.text
    main_changes = count_prefix_changes(model.list_exchanges("step")[len(first_steps) - 1 :])
    subagent_steps = model.list_exchanges("subagent")
    assert main_changes + count_prefix_changes(subagent_steps) <= count_compactions(process)
    if delegation_calls:
        assert count_prefix_changes(subagent_steps) >= 1
        assert all(TASK in exchange.text for exchange in subagent_steps)

    # The client's own compaction, after which ours continue and the archive is still recalled.
    assert not model.list_exchanges("compaction")
    driver.run_compacting_turn("Go on.")
    assert model.list_exchanges("compaction")
    step_count = len(model.list_exchanges("step"))
    process = driver.run_turn("Which key signs the billing export?", [read_until_compacted(1)])
    last_steps = model.list_exchanges("step")[step_count:]
    assert OTHER_FACT in last_steps[0].text
    assert 1 <= count_prefix_changes(last_steps) <= count_compactions(process)

    for exchange in model.list_exchanges("step", "subagent"):
        assert [rule for rule in RULES if rule not in exchange.text] == []
    oversized_kinds = {e.kind for e in model.exchanges if e.tokens > driver.context_limit}
    assert MODEL_SUMMARY_LINE in first_steps[-1].text
    assert set(re.findall(r"compacted \S+ by (\w+)", driver.log_path.read_text())) == {"model"}
    assert {path: path.read_text() for path in driver.config_files} == driver.config_files
    assert not oversized_kinds


@pytest.mark.slow
def test_codex_chatgpt_login_is_proxied_unless_it_is_regional(create_driver):
    driver = create_driver("codex")
    driver.log_in_with_chatgpt("us")
    with pytest.raises(AssertionError, match=r"codex cannot be proxied: .* data residency"):
        driver.run_turn("Hello.")
    driver.log_in_with_chatgpt("NO_CONSTRAINT")
    assert "0 compactions in 1 request" in driver.run_turn("Hello.").stderr
    assert [e.call.path for e in driver.model.exchanges] == ["/backend-api/codex/responses"]


def test_a_pi_fork_does_not_resend_forgotten_text(create_driver):
    driver = create_driver("pi")
    driver.run_turn(FACT)
    with Ladder(archive_directory=driver.environment["CTXLADDER_ARCHIVE_DIRECTORY"]) as ladder:
        [listing] = ladder.sessions()
        ladder.session(listing.name).forget(text="port 6543")
    [log_path] = driver.home.glob(".pi/agent/sessions/*/*.jsonl")
    arguments = [*driver.build_arguments(is_resumed=False), "--fork", log_path]
    driver.build_arguments = lambda _: arguments
    driver.run_turn("Go on.")
    assert "listens on [forgotten]" in driver.model.exchanges[-1].text


def test_a_model_with_another_api_is_named_on_exit(create_driver):
    driver = create_driver("pi")
    providers = {"google": {"baseUrl": driver.model.url}}
    driver.write_config(".pi/agent/models.json", {"providers": providers})
    arguments = ["--model", "google/gemini-2.5-pro", "--api-key", "scripted"]
    with pytest.raises(AssertionError, match=r"requests for gemini-2\.5-pro were not compacted"):
        driver.run_turn("Hello.", arguments=arguments)  # the provider does not have that API
    assert "gemini-2.5-pro:streamGenerateContent" in driver.model.calls[0].path
