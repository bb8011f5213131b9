"""The `ctxladder` command, run as a subprocess."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from tests.support.conversations import (
    generate_history,
    generate_prose,
    make_assistant,
    make_tool_step,
    make_user,
)
from tests.support.provider import assert_valid, build_reply, count_tokens, serve_provider

MESSAGES = [*generate_history(20), make_assistant("好的 ✓")]
JSON_LINES = "".join(json.dumps(message, ensure_ascii=False) + "\n" for message in MESSAGES)
BODY = json.dumps({"model": "test-model", "messages": MESSAGES})


@pytest.fixture
def run_command(tmp_path):
    """Return a function that runs the command and returns stdout, or stderr if it must fail."""

    def run_subprocess(*arguments, stdin=b"", exit_code=0, **variables):
        process = subprocess.run(
            [sys.executable, "-m", "ctxladder", *arguments],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            capture_output=True,
            cwd=tmp_path,
            env=os.environ | variables,
        )
        assert process.returncode == exit_code, process.stderr.decode()
        return (process.stderr if exit_code else process.stdout).decode()

    return run_subprocess


def test_demo_prints_the_ladder_and_a_recalled_fact(run_command, tmp_path):
    output = run_command("demo")
    assert all(text in output for text in ("Compactions", "tier 1", "working set", "port 6543"))
    assert not (tmp_path / "archive").exists()


@pytest.mark.parametrize(
    "data",
    [
        BODY.encode(),
        json.dumps(MESSAGES, indent=2).encode("utf-16"),
        ("\n" + JSON_LINES).replace("\n", "\r\n").encode("utf-8-sig"),
        gzip.compress(JSON_LINES.encode()),
    ],
    ids=["body", "list in UTF-16", "lines from Windows", "gzipped"],
)
def test_every_file_format_gives_the_same_originals(run_command, tmp_path, data):
    (tmp_path / "conversation").write_bytes(data)
    report = json.loads(
        run_command("replay", "conversation", "--window", "8k", "--session", "s", "--json")
    )
    assert (report["totals"]["requests"], report["totals"]["sleeps"] > 1) == (21, True)
    assert (
        run_command("export", "--session", "s").replace("\r", "") == JSON_LINES.partition("\n")[2]
    )


def test_compact_prints_the_format_of_its_input(run_command):
    arguments = ("compact", "--session", "s", "--window", "8k")
    body = json.loads(run_command(*arguments, stdin=BODY))
    assert (body["model"], count_tokens(body) < 4000) == ("test-model", True)
    assert json.loads(run_command(*arguments, stdin=json.dumps(MESSAGES))) == body["messages"]
    assert (
        list(map(json.loads, run_command(*arguments, stdin=JSON_LINES).splitlines()))
        == body["messages"]
    )
    assert json.loads(run_command(*arguments, "-", stdin=json.dumps(body))) == body


def test_compact_runs_with_force_or_an_overflow_error(run_command):
    arguments = ("compact", "--window", "100k", "--session")
    assert "<ladder-checkpoint>" not in run_command(*arguments, "a", stdin=BODY)
    assert "<ladder-checkpoint>" in run_command(*arguments, "a", "--force", stdin=BODY)
    error = "prompt is too long: 7400 tokens > 3000 maximum"
    assert (
        count_tokens(json.loads(run_command(*arguments, "b", "--error", error, stdin=BODY))) < 3000
    )


def test_export_keeps_unpaired_surrogates(run_command):
    messages = [make_user("a"), *make_tool_step("b\udce6")]
    run_command("compact", "--session", "s", "--window", "8k", stdin=json.dumps(messages))
    assert list(map(json.loads, run_command("export", "--session", "s").splitlines())) == messages


def test_replay_logs_every_request_and_creates_no_archive(run_command, tmp_path):
    with serve_provider(lambda path, _: build_reply(path, "Goal: audit\nProgress: some")) as (
        url,
        http_requests,
    ):
        flags = ("--window", "8k", "--requests", "out.jsonl", "--endpoint", url)
        output = run_command("replay", *flags, stdin=BODY, CTXLADDER_API_KEY="k")
    log = list(map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines()))
    reply_indexes = [
        index for index, message in enumerate(MESSAGES) if message["role"] == "assistant"
    ]
    assert [entry["step"] for entry in log if entry["purpose"] == "agent"] == reply_indexes
    summaries = [entry for entry in log if entry["purpose"] == "summary"]
    assert [entry["messages"] for entry in summaries] == [
        body["messages"] for *_, body in http_requests
    ]
    assert summaries[0]["output_tokens"] > 0
    for entry in log:
        assert_valid(entry)
    assert (http_requests[0][1]["authorization"], " model" in output) == ("Bearer k", True)
    assert not (tmp_path / "archive").exists()


@pytest.mark.parametrize(
    ("arguments", "stdin", "exit_code", "expected_error"),
    [
        (
            "replay --window 8k",
            '[{"role": "user",\n oops',
            1,
            "input: not JSON at line 2, column 2",
        ),
        ("replay --window 8k", "", 1, "no messages"),
        ("replay --window 8k", '{"messages": []}', 1, "no messages"),
        ("replay --window 8k", '[{"role": "robot"}]', 1, "input: messages[0].role must be"),
        ("replay --window 8k", '[{"role": "user", "content": "a"}]', 1, "nothing to replay"),
        ("replay --window 8k", b'["caf\xe9"]', 1, "not UTF-8"),
        ("replay --window 8k", gzip.compress(BODY.encode())[:200], 1, "ended before"),
        ("replay --window 8k", "[" * 100_000, 1, "nested too deeply"),
        ("replay nowhere.json", "", 1, "nowhere.json: No such file"),
        ("replay file --window 8k --requests file", "", 1, "would overwrite"),
        ("replay file --window 8k --requests no/where", "", 1, "No such file"),
        ("replay", BODY, 2, "--window is needed, as in --window 32k: the window of 'test-model'"),
        ("replay --window 8k --tier-count 13", BODY, 2, "--tier-count must be a whole number from"),
        ("replay --window 8k --endpoint nowhere", BODY, 2, "--endpoint must be a URL"),
        ("compact --window 8k", BODY, 2, "--session"),
        ("compact --window 4k --session s --archive-directory file/x", BODY, 1, "cannot use the"),
        ("replay --window 9k --session s --archive-directory file/x", BODY, 1, "cannot use the"),
        ("forget 1", "", 2, "--session is required"),
        ("forget 1 2 --session s", "", 2, "give one of"),
        ("forget --all --text a --session s", "", 2, "give one of"),
        ("forget --text abc", "", 1, "there is no archive at"),
        ("forget --text -", b"caf\xe9", 1, "not UTF-8"),
        ("forget --text abc --session nobody", "", 1, "there is no archive at"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_input_prints_one_error_line(
    run_command, tmp_path, arguments, stdin, exit_code, expected_error
):
    (tmp_path / "file").write_text(BODY)
    [line] = run_command(*arguments.split(), stdin=stdin, exit_code=exit_code).splitlines()
    assert expected_error in line
    assert (tmp_path / "file").read_text() == BODY


def test_archive_commands_list_search_pin_and_forget(run_command, tmp_path):
    messages = [
        make_user("The zebra key is \x1b[31mhunter2."),
        make_assistant("Noted."),
        *MESSAGES[1:],
    ]
    run_command("replay", "--window", "6k", "--session", "s", stdin=json.dumps(messages))

    def run_on_session(*arguments, **options):
        return run_command(*arguments, "--session", "s", **options)

    [overview] = json.loads(run_command("sessions", "--json"))
    assert (overview["name"], overview["messages"]) == ("s", len(messages))
    assert run_on_session("inspect").count("the trigger was reached") == overview["sleeps"] > 2
    assert len(json.loads(run_on_session("inspect", "--json"))) == overview["sleeps"]
    assert "[#1 user] The zebra key is hunter2." in run_on_session("recall", "which", "zebra?")
    assert [
        match["reference"]
        for match in json.loads(run_on_session("search", "--exact", "--json", "zeb"))
    ] == ["#1"]
    assert run_on_session("show", "1-2").split()[3:8] == ["The", "zebra", "key", "is", "hunter2."]
    assert json.loads(run_on_session("show", "#1", "--json")) == messages[0]
    assert run_on_session("pin", "--message", "2", "Use", "tabs").splitlines() == [
        "1. (#2) Noted.",
        "2. Use tabs",
    ]
    assert run_on_session("pin", "--remove", "1").splitlines() == ["2. Use tabs"]
    assert "or --all" in run_on_session("forget", exit_code=2)
    run_on_session("forget", "1")
    assert "hunter2" not in run_on_session("export")
    run_on_session("forget", "--all")
    assert "no session 's'" in run_on_session("show", "1", exit_code=1)


def test_json_report_includes_notices(run_command):
    report = run_command("replay", "--window", "8k", "--retain-tokens", "50k", "--json", stdin=BODY)
    assert "retain_tokens is lowered" in json.loads(report)["notices"][0]


@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.parametrize("name_field", [{}, {"name": "ann"}])
def test_endpoint_gets_only_standard_message_fields(run_command, api, name_field):
    turns = [
        [make_user(generate_prose(300, index)) | name_field, make_assistant("Noted.")]
        for index in range(20)
    ]
    messages = [message | {"time": 0, "is_error": False} for turn in turns for message in turn]
    with serve_provider(lambda path, _: build_reply(path, "Goal: check the orders")) as (
        url,
        http_requests,
    ):
        run_command(
            "replay", "--window", "8k", "--endpoint", url, "--api", api, stdin=json.dumps(messages)
        )
    sent_fields = {
        name for _, _, body in http_requests for message in body["messages"] for name in message
    }
    assert sent_fields == {"role", "content", *(name_field if api == "openai" else ())}


SECRET_MESSAGES = [
    make_user("The key is hunter2."),
    make_assistant("I will use hunter2."),
    make_user("Go on."),
]


@pytest.fixture
def secret_sessions(ladder):
    """Two unrelated sessions, "a" and "b", that both hold the secret."""
    sessions = [ladder().session(name) for name in "ab"]
    for session in sessions:
        session.remember(SECRET_MESSAGES)
    return sessions


def count_secrets(sessions):
    return [json.dumps(session.export()).count("hunter2") for session in sessions]


def test_forget_text_from_stdin_covers_the_whole_archive(run_command, secret_sessions):
    secret_sessions[0].pin("Log in with hunter2.")
    output = run_command("forget", "--text", "-", stdin="hunter2\r\n")
    assert {"  a: messages #1 #2; pin 1", "  b: messages #1 #2"} <= set(output.splitlines())
    assert "hunter2" not in output
    assert count_secrets(secret_sessions) == [0, 0]
    assert "Nothing in the archive holds the text" in run_command("forget", "--text", "hunter2")


def test_forget_text_with_a_session_leaves_other_sessions(run_command, secret_sessions):
    report = json.loads(run_command("forget", "--text", "hunter2", "--session", "a", "--json"))
    counts = {"abandoned_message_count": 0, "pins": [], "checkpoint_count": 0}
    removed = [{"session": "a", "messages": ["#1", "#2"]} | counts]
    assert report == {"dry_run": False, "removed": removed, "remaining": []}
    assert count_secrets(secret_sessions) == [0, 2]


@pytest.mark.parametrize("target", ["1", "--all", "--text=hunter2"])
def test_forget_dry_run_changes_nothing(run_command, secret_sessions, target):
    output = run_command("forget", target, "--session", "a", "--dry-run")
    assert output.startswith("Would ")
    assert "  a: message" in output
    assert count_secrets(secret_sessions) == [2, 2]


def test_forget_message_lists_remaining_quotations(run_command, secret_sessions):
    output = run_command("forget", "1", "--session", "a")
    assert "These may still quote it:\n  a: message #2\n" in output.replace("\r", "")
    assert all(text in output for text in ("Paraphrases cannot be found", "forget --text"))
    assert count_secrets(secret_sessions) == [1, 2]


def test_forget_does_not_print_an_unquoted_text(run_command, secret_sessions):
    error = run_command("forget", "--text", "correct", "horse", "battery", exit_code=2)
    assert "in quotes" in error
    assert not any(word in error for word in ("correct", "horse", "battery"))
