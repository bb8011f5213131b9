"""`ctxladder compare` on clients' logs: their discovery, and the usage that they record."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext

import pytest

from ctxladder import InputError
from ctxladder.cli import ctxladder
from ctxladder.cli.compare_inputs import prepare_conversations, read_documents
from ctxladder.replay import report
from ctxladder.replay.comparison import compare_policies
from ctxladder.replay.page import render_page
from tests.support.client_logs import (
    LOG_DIRECTORY_VARIABLES,
    PI_HEADER,
    START_SECONDS,
    generate_claude_records,
    make_claude_usage,
    make_pi_entry,
    make_pi_reply,
    make_text_parts,
    write_records,
)
from tests.support.conversations import (
    generate_history,
    generate_prose,
    make_assistant,
    make_user,
)

FIXED_TOKENS, TURN_TOKENS = 20_000, 1200
PRICES_SETTING = "input=1 cached=0.1 write=1.25 output=5"


def list_growing_usages(turn_count):
    """Return the usage of requests that each hit the cache for all of the previous request."""
    return [
        make_claude_usage(FIXED_TOKENS + index * (TURN_TOKENS + 2), TURN_TOKENS)
        for index in range(turn_count)
    ]


def compute_cost(usages, rates=(1, 0.1, 1.25, 5)):
    return sum(
        rate * count / 1e6
        for usage in usages
        for rate, count in zip(rates, usage.values(), strict=False)
    )


def compare_paths(*paths, model=None, **settings):
    conversations = prepare_conversations(
        read_documents(list(map(str, paths)), None), model, settings
    )
    return compare_policies(*zip(*conversations, strict=True), lambda _: nullcontext(int))


def run_compare(home, *arguments, **options):
    variables = {
        key: value for key, value in os.environ.items() if key not in LOG_DIRECTORY_VARIABLES
    }
    return subprocess.run(
        [sys.executable, "-m", "ctxladder", "compare", *arguments],
        env=variables | {"HOME": str(home)},
        stderr=subprocess.PIPE,
        text=True,
        **{"input": "", "stdout": subprocess.PIPE} | options,
    )


@pytest.mark.parametrize(
    "usages",
    [
        pytest.param(list_growing_usages(4), id="hits"),
        pytest.param(
            [*list_growing_usages(2), make_claude_usage(500, 30_000), make_claude_usage(0, 31_000)],
            id="misses",
        ),
        pytest.param(
            [make_claude_usage(0, 0, input_tokens=count) for count in (9000, 9900, 12_000)],
            id="no cache",
        ),
    ],
)
def test_policy_that_changes_nothing_costs_what_the_log_records(tmp_path, usages):
    path = write_records(tmp_path / "log.jsonl", generate_claude_records(usages))
    comparison = compare_paths(path, prices=PRICES_SETTING)
    expected_sizes = [sum(usage.values()) - usage["output_tokens"] for usage in usages]
    assert len(comparison.results) == 8
    for result in comparison.results.values():
        assert result.total_cost == pytest.approx(compute_cost(usages))
        assert result.metrics[0].request_tokens == expected_sizes


def test_each_request_is_billed_at_its_own_model_and_cache_lifetime(tmp_path):
    hour_cache = {"cache_creation": {"ephemeral_1h_input_tokens": TURN_TOKENS}}
    usages = [usage | hour_cache for usage in list_growing_usages(3)]
    records = generate_claude_records(usages, models=["claude-sonnet-4-5"])
    path = write_records(tmp_path / "log.jsonl", records)
    haiku_rates, sonnet_rates = (1, 0.1, 2, 5), (3, 0.3, 6, 15)
    expected = compute_cost(usages[:1], sonnet_rates) + compute_cost(usages[1:], haiku_rates)
    results = compare_paths(path).results
    assert results["as recorded"].total_cost == pytest.approx(expected)
    assert results["ladder"].total_cost == pytest.approx(expected)
    repriced = compare_paths(path, model="claude-sonnet-4-5").reference_result
    assert repriced.total_cost == pytest.approx(compute_cost(usages, sonnet_rates), rel=0.001)


def test_modes_budget_for_the_unlogged_prompt_and_continue_past_the_client_s_compaction(tmp_path):
    usages = list_growing_usages(30) + list_growing_usages(10)
    path = write_records(tmp_path / "log.jsonl", generate_claude_records(usages))
    comparison = compare_paths(path, context_limit=40_000, prices=PRICES_SETTING)
    recorded, limited = comparison.reference_result, comparison.results["absolute 40,000"]
    assert (recorded.compaction_count, recorded.peak_tokens) == (1, 56_060)
    assert recorded.total_cost == pytest.approx(compute_cost(usages))
    assert comparison.results["full history"].peak_tokens == pytest.approx(68_080, abs=20)
    assert limited.compaction_count >= 2
    sizes = limited.metrics[0].request_tokens
    assert FIXED_TOKENS < min(sizes) < max(sizes) <= 40_000
    first_compaction = next(iter(limited.replays[0].compacted_requests.values()))
    assert sum(part.tokens for part in first_compaction if part.kind == "tier") > 200


@pytest.mark.parametrize(
    ("peak_tokens", "expected_window"),
    [(50_000, 200_000), (250_000, 400_000), (450_000, 1_000_000)],
)
def test_claude_code_log_has_the_window_that_run_would_use(tmp_path, peak_tokens, expected_window):
    records = generate_claude_records([make_claude_usage(peak_tokens, 0)], ["claude-opus-4-6"])
    documents = read_documents([str(write_records(tmp_path / "log.jsonl", records))], None)
    [conversation] = prepare_conversations(documents, None, {})
    assert conversation.config.window == expected_window


def test_directory_skips_other_files_and_bills_a_fork_s_copied_requests_once(tmp_path, capsys):
    usages = list_growing_usages(5)
    for name, count in (("parent", 3), ("sub/fork", 5), ("copy", 2)):
        path = write_records(tmp_path / f"{name}.jsonl", generate_claude_records(usages[:count]))
        os.utime(path, (0, START_SECONDS + count % 3 * -count))
    write_records(tmp_path / "unused.jsonl", [PI_HEADER])
    write_records(tmp_path / "settings.json", [{"theme": "dark"}])
    (tmp_path / "damaged.json").write_text("{]")
    comparison = compare_paths(tmp_path, prices=PRICES_SETTING)
    assert len(comparison.file_names) == 2
    assert comparison.reference_result.total_cost == pytest.approx(compute_cost(usages))
    assert re.fullmatch(r".*skipped .*damaged.json: not JSON.*\n", capsys.readouterr().err)
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty: contains no conversation"):
        read_documents([str(tmp_path / "empty")], None)


def test_without_a_path_the_newest_logs_are_compared_and_the_command_is_last(tmp_path):
    process = run_compare(tmp_path)
    assert process.returncode == 1
    assert f"found no client's log in {tmp_path}/.claude/projects" in process.stderr

    records = generate_claude_records(list_growing_usages(2))
    pi_entries = [
        make_pi_entry("a", None, "user", "Hi."),
        make_pi_reply("b", "a", make_text_parts("Hi.")),
    ]
    logs = {
        ".claude/projects/shop/1/subagents/a.jsonl": [r | {"isSidechain": True} for r in records],
        ".claude/projects/shop/1.jsonl": records,
        ".pi/agent/sessions/shop/2.jsonl": [PI_HEADER, *pi_entries],
        ".claude/projects/shop/3.jsonl": generate_claude_records(list_growing_usages(9)),
    }
    for index, (name, log_records) in enumerate(logs.items()):
        os.utime(write_records(tmp_path / name, log_records), (0, START_SECONDS - index))
    process = run_compare(
        tmp_path, "--recent", "2", "--prices", "input=1 output=2", "--no-archive-recall"
    )
    assert re.findall(r"found .*/(.*)", process.stderr) == ["1.jsonl", "2.jsonl"]
    flags = ["--mode", "ladder", "--prices", "input=1 output=2", "--no-archive-recall"]
    assert list(map(shlex.split, process.stdout.splitlines()[-2:])) == [
        ["ctxladder", "run", *flags, client] for client in ("claude", "pi")
    ]
    parsed = ctxladder.commands["run"].make_context("run", [*flags, "pi"]).params
    assert (parsed["client_name"], parsed["archive_recall"]) == ("pi", False)

    messages = [*generate_history(1), make_assistant("Done.")]
    process = run_compare(tmp_path, "--json", input=json.dumps(messages))
    assert json.loads(process.stdout)["files"] == ["standard input"]


def test_page_is_written_when_standard_output_is_closed(tmp_path):
    path = write_records(tmp_path / "log.jsonl", generate_claude_records(list_growing_usages(2)))
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as closed_pipe:  # noqa: PTH123
        process = run_compare(tmp_path, path, "--html", tmp_path / "out.html", stdout=closed_pipe)
    assert "Traceback" not in process.stderr
    assert "ctxladder run --mode ladder claude" in (tmp_path / "out.html").read_text("utf-8")


def test_table_and_page_count_a_compaction_that_does_not_invalidate_the_cache(tmp_path):
    messages = [make_user(generate_prose(30_000)), make_assistant("Ok.")]
    comparison = compare_paths(write_records(tmp_path / "chat.jsonl", messages), window=16_000)
    result = comparison.results["ladder"]
    assert result.counts["rewrites"] == 0
    assert report.format_row(result, comparison)[4] == "1"
    assert re.search(r"<summary>ladder .*· 1 compaction<", render_page(comparison))
