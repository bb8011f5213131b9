"""`ctxladder compare`, its cost model and its baseline policies."""

import json
import re
import shlex
import subprocess
import sys
from functools import partial
from itertools import chain

import pytest

from ctxladder import Ladder
from ctxladder.core.economy import Pricing
from ctxladder.core.prices import Prices, Rates
from ctxladder.core.settings import load_settings
from ctxladder.replay.baselines import (
    DshStockPolicy,
    generate_stub_summary,
    replay_full_history,
    replay_sliding_window,
)
from ctxladder.replay.metrics import PolicyEvaluator, ReuseIndex
from ctxladder.replay.recording import read_recording
from tests.support.conversations import (
    SYSTEM_MESSAGE,
    generate_history,
    generate_prose,
    make_assistant,
    make_tool_step,
    make_user,
)
from tests.support.provider import assert_valid

PRICES = Prices(
    (Rates(uncached=1e6, cached=1e5, cache_write=1e6, output=4e6),), cache_lifetime_seconds=300
)
PRICES_SETTING = "input=1 cached=0.1 output=4"
REUSED_LINE = "total = apply_discount(cart, coupon) + shipping"
MESSAGES = [
    *generate_history(2),
    *make_tool_step(REUSED_LINE),
    *generate_history(60, seed=1)[1:],
    *make_tool_step("ok", old=REUSED_LINE),
    make_assistant("Done."),
]


def measure_policy(messages, policy=replay_full_history):
    recording = read_recording({"messages": messages})
    evaluator = PolicyEvaluator(recording, ReuseIndex(recording, min_distance_tokens=2000))
    return evaluator.measure_steps(policy(recording), Pricing(PRICES, PRICES))


def run_compare(directory, *arguments, expected_status=0):
    command = [sys.executable, "-m", "ctxladder", "compare", *arguments]
    process = subprocess.run(command, capture_output=True, cwd=directory, text=True, input="")
    assert process.returncode == expected_status, process.stderr
    return process


def write_conversation(path, messages, **fields):
    path.write_text(json.dumps({"messages": messages, **fields}), "utf-8")
    return path.name


@pytest.mark.parametrize(("idle_seconds", "prefix_price"), [(300, 0.1), (301, 1)])
def test_prefix_is_billed_at_the_cached_price_until_the_cache_expires(idle_seconds, prefix_price):
    user_messages = [
        make_user(generate_prose(100)) | {"time": 0},
        make_user(generate_prose(50)) | {"time": idle_seconds},
    ]
    messages = [
        SYSTEM_MESSAGE,
        user_messages[0],
        make_assistant("One."),
        user_messages[1],
        make_assistant("One."),
    ]
    metrics = measure_policy(messages)
    reply_tokens = read_recording({"messages": messages}).log[1].tokens
    first_tokens, second_tokens = metrics.request_tokens
    expected = [
        first_tokens + 4 * reply_tokens,
        prefix_price * first_tokens + (second_tokens - first_tokens) + 4 * reply_tokens,
    ]
    assert metrics.step_costs == pytest.approx(expected)


def test_summary_request_hits_the_cache_before_or_after_the_agent_request():
    messages = [
        SYSTEM_MESSAGE,
        make_user(generate_prose(3000)),
        make_assistant("One."),
        make_user("Next."),
        make_assistant("Two."),
    ]
    # As in a client's log. The summarizer receives the messages without `time`.
    timed_messages = [message | {"time": 1} for message in messages]

    def yield_requests(order, recording):
        yield [{"step": 2, "purpose": "agent", "messages": timed_messages[:2]}]
        summary = {"step": 4, "purpose": "summary", "messages": messages[:3], "output_tokens": 0}
        yield [
            {"step": 4, "purpose": "agent", "messages": [SYSTEM_MESSAGE, make_user("Hi.")]},
            summary,
        ][::order]

    for order in (1, -1):
        metrics = measure_policy(timed_messages, partial(yield_requests, order))
        first_cost, second_cost = metrics.step_costs
        assert 0.1 * first_cost < second_cost < 0.12 * first_cost


def test_sliding_window_drops_reused_lines_and_invalidates_the_cache():
    full_history = measure_policy(MESSAGES)
    sliding = measure_policy(MESSAGES, partial(replay_sliding_window, window=8000))
    assert (full_history.counts["lines"], full_history.counts["lines in view"]) == (1, 1)
    assert (sliding.counts["lines"], sliding.counts["lines in view"]) == (1, 0)
    assert max(sliding.request_tokens) <= 6400
    assert sliding.counts["rewrites"] > 30 > full_history.counts["rewrites"] == 0


def test_stock_policy_uses_dsh_default_thresholds():
    assert DshStockPolicy.from_window(1_000_000) == DshStockPolicy(678_464, 119_040)
    assert DshStockPolicy.from_window(32_000) == DshStockPolicy(25_600, 5120)


def test_stock_policy_prunes_before_summarizing():
    messages = [
        SYSTEM_MESSAGE,
        make_user("Go."),
        *make_tool_step(generate_prose(5000)),
        *generate_history(30)[1:],
        make_assistant("Done."),
    ]
    steps = DshStockPolicy.from_window(10_000).run_steps(
        read_recording({"messages": messages}), partial(generate_stub_summary, 200)
    )
    requests = list(chain(*steps))
    for request in requests:
        assert_valid(request["messages"])
    first_pruned_index = next(
        index for index, request in enumerate(requests) if "[pruned]" in str(request)
    )
    assert first_pruned_index < [request["purpose"] for request in requests].index("summary")


def test_json_html_and_terminal_reports_agree_on_results_and_settings(tmp_path):
    file_name = write_conversation(tmp_path / "<b>对话&.json", MESSAGES, model="<i>[red]model")
    options = "--window", "16k", "--prices", PRICES_SETTING, "--retain-tokens", "1500"
    report = json.loads(
        run_compare(tmp_path, file_name, *options, "--json", "--html", "out.html").stdout
    )
    rows = {row["policy"]: row for row in report["policies"]}
    full, recommended = rows["full history"], rows[report["recommended"]["policy"]]
    assert len(rows) == 7
    assert (full["sleeps"], full["lines_in_view"], full["over_window"] > 0) == (0, 1, True)
    assert full["cost"] == pytest.approx(sum(measure_policy(MESSAGES).step_costs) / 1e6, abs=1e-6)
    mode_rows = [row for row in rows.values() if row["settings"]]
    assert len(mode_rows) == 4
    assert recommended["cost"] <= 1.05 * min(row["cost"] for row in mode_rows)
    assert all(row["summary_calls"] and not row["over_window"] for row in mode_rows)

    page = (tmp_path / "out.html").read_text("utf-8")
    assert "&lt;b&gt;对话&amp;.json" in page
    assert not re.search(r"<b>|<i>\[red|<script|https?:|src=|apply_discount", page)
    assert page.count("<polyline") == 14
    assert page.count('class="bar"') == sum(row["sleeps"] for row in mode_rows)

    stdout = run_compare(tmp_path, file_name, *options).stdout
    expected = load_settings(report["recommended"]["settings"], {})
    variables = shlex.split(re.search(r"export (.*)", stdout)[1])
    assert load_settings({}, dict(variable.split("=", 1) for variable in variables)) == expected
    assert load_settings({}, dict(re.findall(r"\$env:(\w+) = '([^']*)'", stdout))) == expected
    ladder = eval(re.search(r"Ladder\(.*", stdout)[0], {"Ladder": Ladder})
    assert ladder.settings.prices == PRICES_SETTING
    assert all(text in stdout for text in ("<i>[red]model", "dsh stock", "Limitations"))
    assert not (tmp_path / "archive").exists()


def test_costs_are_summed_over_files_and_a_file_without_replies_is_skipped(tmp_path):
    short_file = write_conversation(
        tmp_path / "short.json", [*generate_history(2), make_assistant("Done.")]
    )
    process = run_compare(
        tmp_path,
        short_file,
        write_conversation(tmp_path / "unused.json", [make_user("Hi")]),
        short_file,
        "--json",
    )
    report = json.loads(process.stdout)
    assert "unused.json is skipped" in process.stderr
    assert "No model is named" in report["warnings"][0]
    assert report["recommended"]["settings"] == {"mode": "ladder"}
    for row in report["policies"]:
        assert row["cost_by_file"] == pytest.approx([row["cost"] / 2] * 2, abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_error"),
    [
        (["--html", "chat.json"], 1, "would overwrite a conversation"),
        (["--html", "nowhere/out.html"], 1, "there is no directory nowhere"),
        (["--model", "my-own-model"], 2, "--window is needed"),
        (["--window", "20"], 1, "leave no room"),
    ],
)
def test_invalid_option_prints_a_one_line_error(
    tmp_path, arguments, expected_status, expected_error
):
    error = run_compare(
        tmp_path,
        write_conversation(tmp_path / "chat.json", MESSAGES),
        *arguments,
        expected_status=expected_status,
    ).stderr
    assert expected_error in error
    assert error.count("\n") == 1


def test_each_file_uses_its_own_model_or_the_first_known_model(tmp_path):
    messages = [*generate_history(2), make_assistant("Done.")]
    models = "my-own-model", "gpt-4o", "claude-haiku-4-5"
    file_names = [
        write_conversation(tmp_path / f"{model}.json", messages, model=model) for model in models
    ]
    process = run_compare(tmp_path, *file_names, "--json", "--html", "out.html")
    report = json.loads(process.stdout)
    single_file_report = json.loads(run_compare(tmp_path, file_names[2], "--json").stdout)
    unknown_cost, gpt_cost, claude_cost = report["policies"][0]["cost_by_file"]
    assert unknown_cost == gpt_cost != claude_cost == single_file_report["policies"][0]["cost"]
    assert [config["window"] for config in report["terms_by_file"]] == [128_000, 128_000, 200_000]
    assert "my-own-model.json is billed as gpt-4o" in process.stderr
    assert "each under its own model" in (tmp_path / "out.html").read_text("utf-8")


def test_json_says_sleep_where_the_terminal_and_page_say_compaction(tmp_path):
    file_name = write_conversation(
        tmp_path / "chat.json", [*generate_history(2), make_assistant("Done.")]
    )
    report = json.loads(run_compare(tmp_path, file_name, "--json").stdout)
    assert "no sleep would save much" in report["recommended"]["why"]
    stdout = run_compare(tmp_path, file_name, "--html", "out.html").stdout
    for text in (stdout, (tmp_path / "out.html").read_text("utf-8")):
        assert "no compaction would save much" in text
        assert "sleep" not in text.lower()
