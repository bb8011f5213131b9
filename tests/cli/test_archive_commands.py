"""`import`, and the commands that work on many sessions. They run in this process."""

import io
import json
import os
import sys
from datetime import datetime
from itertools import count

import pytest

from ctxladder.cli import main
from tests.support.conversations import generate_history, make_assistant, make_user

NAME, STATEMENT = "claude-code-t1", "The staging replica listens on port 6543."
TEXTS = ["Set up the hosts.", STATEMENT, "The vault code is kestrel.", "Noted."]
_modified_times = count(1_700_000_000)


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs the command, and returns its stdout and stderr."""

    def run_main(*arguments, stdin="", exit_code=0):
        monkeypatch.setattr(sys, "argv", ["ctxladder", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        try:
            main()
            actual_code = 0
        except SystemExit as error:
            actual_code = error.code
        output = "".join(capsys.readouterr())
        assert actual_code == exit_code, output
        return output

    return run_main


@pytest.fixture
def import_logs(run_command, tmp_path):
    """Return a function that imports the directory of logs, and returns the non-zero counts."""

    def run_import(*arguments):
        counts = json.loads(run_command("import", tmp_path / "logs", "--json", *arguments))
        return {key: value for key, value in counts.items() if value}

    return run_import


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    os.utime(path, (next(_modified_times),) * 2)


def write_claude_log(tmp_path, texts, session_id="t1", first_day=1):
    """The roles alternate, and there is one message a day from `first_day` of March 2025."""
    roles = ("user", "assistant") * len(texts)
    records = [
        {
            "type": role,
            "uuid": f"u{index}",
            "parentUuid": f"u{index - 1}" if index else None,
            "sessionId": session_id,
            "cwd": "/srv/shop",
            "timestamp": f"2025-03-{first_day + index:02}T12:00:00Z",
            "message": {
                "id": f"m{index}",
                "role": role,
                "content": [{"type": "text", "text": text}],
            },
        }
        for index, (role, text) in enumerate(zip(roles, texts, strict=False))
    ]
    write_records(tmp_path / "logs" / f"{session_id}.jsonl", records)


def list_sessions(run_command, *arguments, **options):
    return json.loads(run_command("sessions", "--json", *arguments, **options))


def test_imported_log_is_listed_and_searched(run_command, import_logs, tmp_path, archive_url):
    write_claude_log(tmp_path, TEXTS)
    (tmp_path / "logs" / "settings.json").write_text('{"theme": "dark"}')
    assert import_logs() == {"added": 1, "messages": 4}
    first, last = (datetime.fromisoformat(f"2025-03-0{day}T12:00Z").astimezone() for day in (1, 4))
    assert run_command("sessions").splitlines() == [
        NAME,
        "  Set up the hosts.",
        "  claude-code · /srv/shop",
        f"  {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} · 4 messages",
    ]
    assert run_command("search", "replica").splitlines()[:3] == [
        f"{NAME}  Set up the hosts.",
        "[#2 assistant] 2025-03-02",
        f"  {STATEMENT}",
    ]
    assert f"session {NAME}]" in run_command("recall", "Which port?")
    [hit] = json.loads(run_command("search", "--exact", "--json", "port 65"))
    assert (hit["session"], hit["reference"]) == (NAME, "#2")
    for arguments in (("--since", "30d"), ("--since", "2025-03-03", "--session", NAME)):
        assert run_command("search", "replica", *arguments) == "Nothing matches.\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "search port",
        "search --exact --json port",
        "recall port --owner alice",
        "recall port --session s",
        "show 1 --session s",
        "inspect --session s",
        "pin --session s",
        "export --session s",
        "export --owner alice",
        "sessions",
    ],
)
def test_reading_command_names_a_missing_archive(run_command, tmp_path, arguments):
    directory, exit_code = tmp_path / "typo", int(arguments != "sessions")
    output = run_command(*arguments.split(), "--archive-directory", directory, exit_code=exit_code)
    assert output == f"ctxladder: there is no archive at {directory / 'archive.sqlite3'}\n"
    assert not directory.exists()


def test_forget_text_fails_while_archive_recall_is_off(run_command, monkeypatch):
    monkeypatch.setenv("CTXLADDER_ARCHIVE_RECALL", "false")
    assert "`archive_recall` is off" in run_command("forget", "--text", "kestrel", exit_code=1)


@pytest.mark.parametrize("has_grown", [False, True])
def test_import_refuses_the_log_of_another_owner(run_command, import_logs, tmp_path, has_grown):
    write_claude_log(tmp_path, TEXTS[:2])
    import_logs("--owner", "alice")
    if has_grown:
        write_claude_log(tmp_path, TEXTS)
    output = run_command("import", tmp_path / "logs", "--owner", "bob", exit_code=1)
    assert "has the owner 'alice', not 'bob'" in output
    assert "1 skipped: already imported for another owner" in output
    assert [(s["owner"], s["messages"]) for s in list_sessions(run_command)] == [("alice", 2)]


def test_import_adds_only_what_is_new(run_command, import_logs, tmp_path):
    write_claude_log(tmp_path, TEXTS[:2])
    import_logs()
    assert import_logs() == {"unchanged": 1}
    write_claude_log(tmp_path, TEXTS)
    assert import_logs() == {"updated": 1, "messages": 2}
    write_claude_log(tmp_path, TEXTS[:3])  # an older copy
    assert import_logs() == {"unchanged": 1}
    assert [session["messages"] for session in list_sessions(run_command)] == [4]


@pytest.mark.parametrize(
    "target",
    [
        ("3", "--session", NAME),
        ("--text", "kestrel", "--session", NAME),
        ("--text", "kestrel"),
        ("--all", "--session", NAME),
        ("--older-than", "30d"),
        ("--owner", "alice"),
    ],
)
def test_import_never_restores_what_was_forgotten(run_command, import_logs, tmp_path, target):
    write_claude_log(tmp_path, TEXTS)
    import_logs("--owner", "alice")
    run_command("forget", *target)
    write_claude_log(tmp_path, [*TEXTS, "Thanks."])
    write_claude_log(tmp_path, [*TEXTS, "Try it another way."], session_id="t2")  # a fork
    write_claude_log(tmp_path, [TEXTS[0], "Unrelated."], session_id="t3", first_day=9)
    import_logs("--owner", "alice")
    assert "Unrelated." in run_command("search", "unrelated")
    for path in (tmp_path / "archive").glob("*[3l]"):
        assert b"kestrel" not in path.read_bytes()


@pytest.mark.parametrize("target", [("3",), ("--text", "kestrel")])
def test_import_for_another_owner_restores_nothing(run_command, import_logs, tmp_path, target):
    write_claude_log(tmp_path, TEXTS)
    import_logs("--owner", "alice")
    run_command("forget", *target, "--session", NAME)
    write_claude_log(tmp_path, [*TEXTS, "Try it another way."], session_id="t2")
    assert import_logs() == {"unchanged": 1, "forgotten": 1}


@pytest.mark.parametrize(
    ("target", "added_count"), [(("3",), 1), (("--all",), 1), (("--text", "kestrel"), 2)]
)
def test_import_obeys_an_unnamed_proxy_session(
    run_command, import_logs, tmp_path, proxy, target, added_count
):
    messages = [make_user(TEXTS[0]), make_assistant(TEXTS[1]), make_user(TEXTS[2])]
    run_command("forget", *target, "--session", proxy().get_session_name(messages))
    write_claude_log(tmp_path, TEXTS)
    write_claude_log(tmp_path, [TEXTS[0], "Unrelated."], session_id="t2", first_day=9)
    assert import_logs()["added"] == added_count
    assert run_command("search", "--exact", "kestrel") == "Nothing matches.\n"


def test_forget_lists_the_import_of_a_resumed_thread(run_command, import_logs, tmp_path, proxy):
    write_claude_log(tmp_path, TEXTS)
    import_logs()
    headers = {"x-claude-code-session-id": "t1"}
    messages = [make_user(TEXTS[2]), make_assistant("Noted."), make_user("Go on.")]
    name = proxy(single_user=True).get_session_name(messages, headers=headers)
    for target, expected in (("1", ["#3"]), ("--all", ["#1-#4"])):
        report = json.loads(run_command("forget", target, "--session", name, "--json"))
        [matches] = report["remaining"]
        assert (matches["session"], matches["messages"]) == (NAME, expected)


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected"),
    [
        (("sessions",), 2, "unexpected extra argument"),
        (("import",), 1, "No such file"),
        (("forget", "--text", "abc", "--archive-directory"), 2, "must be a directory"),
        (("migrate", "--to"), 2, "--to must have the form"),
    ],
)
def test_error_omits_the_password_of_a_url_argument(run_command, arguments, exit_code, expected):
    pytest.importorskip("psycopg")
    url = "postgresql://alice:kes/trel@127.0.0.1/archive"
    output = run_command(*arguments, url, exit_code=exit_code)
    assert expected in output
    assert "trel" not in output


def test_import_skips_a_thread_that_the_proxy_archived(run_command, import_logs, tmp_path, proxy):
    write_claude_log(tmp_path, TEXTS)
    headers = {"x-claude-code-session-id": "t1"}
    name = proxy(single_user=True).get_session_name(generate_history(2), headers=headers)
    write_claude_log(tmp_path, ["Another task."], session_id="t2", first_day=9)
    assert import_logs() == {"live": 1, "added": 1, "messages": 1}
    assert len({session["owner"] for session in list_sessions(run_command)}) == 1
    run_command("forget", "--all", "--session", name)
    assert import_logs() == {"forgotten": 1, "unchanged": 1}


@pytest.mark.parametrize(
    ("plugin_data", "outcome"), [({"forgotten": []}, "added"), ({"forgotten": [1]}, "forgotten")]
)
def test_import_skips_a_dsh_log_with_deletions(import_logs, tmp_path, plugin_data, outcome):
    from ctxladder.formats.dsh import PLUGIN_DATA_FIELD

    message = {"role": "user", "content": [{"type": "text", "text": STATEMENT}]}
    event = {"type": "user/message", "time": 1_740_000_000_000, "surfaceOp": "append"}
    edit = message | {"source": {"kind": "user", PLUGIN_DATA_FIELD: plugin_data}}
    records = [
        {"type": "session", "version": 4, "createdAt": 0, "id": "d1"},
        event | {"data": message | {"source": {"kind": "user"}}},
        event | {"data": edit, "surfaceOp": {"op": "replace", "start": 1, "end": 1}},
    ]
    write_records(tmp_path / "logs" / "session.jsonl", records)
    assert import_logs()[outcome] == 1


def test_import_reports_bad_logs_and_continues(run_command, import_logs, tmp_path):
    write_claude_log(tmp_path, TEXTS)
    assert import_logs("--archive-retention-days", "30") == {"expired": 1}
    (tmp_path / "logs" / "broken.jsonl").write_text("{not json}\n{}\n")
    output = run_command("import", tmp_path / "logs", tmp_path / "missing.jsonl", exit_code=1)
    for expected in ("1 added", "2 could not be read", "broken.jsonl: not JSON", "missing.jsonl"):
        assert expected in output
    (tmp_path / "empty").mkdir()
    assert "no conversation in" in run_command("import", tmp_path / "empty", exit_code=1)


def test_operator_finds_exports_and_deletes_one_person(run_command, proxy, archive_url, tmp_path):
    server, names = proxy(), {}
    for key, user in (("team", "alice"), ("team", "bob"), ("rival", "bob"), ("solo", "")):
        headers = {"x-ctxladder-user": f"{user}@example.com"} if user else {}
        messages = [make_user(f"Private to {key} {user}")]
        names[key, user] = server.get_session_name(messages, key=f"sk-{key}", headers=headers)

    def find_names(value, stdin=""):
        return {each["name"] for each in list_sessions(run_command, "--owner", value, stdin=stdin)}

    assert find_names("-", "\ufeffBearer sk-solo\r\n") == {names["solo", ""]}
    assert find_names("-", "sk-team") == {names["team", "alice"], names["team", "bob"]}
    assert find_names("bob@example.com") == {names["team", "bob"], names["rival", "bob"]}
    assert "sk-solo" not in run_command("sessions", "--owner", "sk-solo", exit_code=1)
    exported = json.loads(run_command("export", "--owner", "alice@example.com"))
    assert exported["messages"] == [make_user("Private to team alice")]
    assert find_names(exported["owner"]) == {names["team", "alice"]}
    for command in ("export", "forget"):
        assert "2 owners" in run_command(command, "--owner", "bob@example.com", exit_code=1)
    assert "Forgot 1 session" in run_command("forget", "--owner", "-", stdin="sk-solo\n")
    assert "Forgot 2 sessions" in run_command("forget", "--owner", "bob@example.com", "--all")
    assert [each["name"] for each in list_sessions(run_command)] == [names["team", "alice"]]
    for path in (tmp_path / "archive").glob("*[3l]"):
        for text in (b"@example.com", b"sk-team", b"Private to rival", b"Private to solo"):
            assert text not in path.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected"),
    [
        (("--older-than", "30"), 2, "not an age"),
        (("--owner", "alice", "--text", "x"), 2, "take no"),
        (("--older-than", "1h", "--session", NAME), 2, "take no"),
        (("--older-than", "2999-01-01"), 1, "in the future"),
        (("--owner", ""), 1, "no session has an owner"),
        (("--owner", "-"), 1, "has no key"),
        (("--older-than", "1h", "--dry-run"), 0, "Would forget 1 session"),
    ],
)
def test_forget_deletes_nothing_by_mistake(
    run_command, import_logs, tmp_path, arguments, exit_code, expected
):
    write_claude_log(tmp_path, TEXTS)
    import_logs()
    assert expected in run_command("forget", *arguments, exit_code=exit_code)
    assert len(list_sessions(run_command)) == 1
