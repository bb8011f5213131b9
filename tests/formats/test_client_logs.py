"""The logs of pi, OpenCode and Gemini CLI, each client's metadata, and log discovery."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from ctxladder import InputError
from ctxladder.formats.files import read_document
from ctxladder.formats.logs.discovery import find_installed_logs, find_logs
from ctxladder.formats.logs.metadata import RecordedRequest, RecordedUsage
from ctxladder.formats.request import read_timestamp
from tests.support.client_logs import (
    GEMINI_HEADER,
    LOG_DIRECTORY_VARIABLES,
    PI_HEADER,
    START_SECONDS,
    generate_claude_records,
    make_claude_usage,
    make_gemini_message,
    make_gemini_reply,
    make_opencode_message,
    make_pi_entry,
    make_pi_reply,
    make_text_parts,
    write_opencode_database,
    write_records,
)
from tests.support.provider import assert_valid

HAIKU_USAGE = RecordedUsage("claude-haiku-4-5", 1000, 900, 90, 7)
GEMINI_USAGE = RecordedUsage("gemini-2.5-pro", 1000, 900, 0, 7)
OPENCODE_TOOL_PARTS = [
    {"type": "tool", "tool": "bash", "callID": call_id, "state": {"input": {}} | state}
    for call_id, state in (
        ("c1", {"status": "completed", "output": "a.py", "time": {"compacted": 1}}),
        ("c2", {"status": "error", "error": "denied"}),
        ("c3", {"status": "running"}),
    )
]
OPENCODE_PROMPT_PARTS = [
    {"type": "text", "text": "List files."},
    {"type": "text", "text": "attached text", "synthetic": True},
    {"type": "text", "text": "shown only", "ignored": True},
]
OPENCODE_SESSION = {
    "info": {"id": "ses_1", "directory": "/srv/shop", "revert": {"messageID": "m6"}},
    "messages": [
        make_opencode_message("m1", "user", OPENCODE_PROMPT_PARTS),
        make_opencode_message("m2", "assistant", [{"type": "step-start"}, *OPENCODE_TOOL_PARTS]),
        make_opencode_message("m3", "user", [{"type": "compaction", "auto": True}]),
        make_opencode_message("m4", "assistant", make_text_parts("A summary."), summary=True),
        make_opencode_message("m5", "assistant", make_text_parts("One file.")),
        make_opencode_message("m6", "user", make_text_parts("Undone.")),
    ],
}


@pytest.fixture
def read_records(tmp_path):
    return lambda records: read_document(str(write_records(tmp_path / "log.jsonl", records)))


def list_texts(document):
    assert document.warning == ""
    assert_valid(document.body["messages"])
    return [(item.get("name", item["role"]), item["content"]) for item in document.body["messages"]]


def get_identity(document):
    log = document.log
    return log.client, log.session_id, log.project_directory, log.is_subagent


def make_response(call_id, **response):
    return {"functionResponse": {"id": call_id, "name": "shell", "response": response}}


def test_pi_log_is_its_current_branch_without_its_compactions(read_records):
    call = {"type": "toolCall", "id": "c1", "name": "bash", "arguments": {"command": "ls"}}
    document = read_records(
        [
            PI_HEADER,
            make_pi_entry("a", None, "user", "List files."),
            make_pi_reply("b", "a", [call]),
            make_pi_reply("x", "a", make_text_parts("Another branch.")),
            make_pi_entry("c", "b", "toolResult", make_text_parts("a.py"), toolCallId="c1"),
            {"type": "compaction", "id": "d", "parentId": "c", "summary": "A summary."},
            make_pi_reply("e", "d", make_text_parts("Interr"), stopReason="aborted"),
            make_pi_entry("f", "e", "bashExecution", None, command="pwd", output="/srv"),
            make_pi_entry("g", "f", "bashExecution", None, excludeFromContext=True),
            {"type": "custom_message", "id": "h", "parentId": "g", "content": "A hint."},
            make_pi_reply("i", "h", make_text_parts("One file.")),
        ]
    )
    assert list_texts(document) == [
        ("user", "List files."),
        ("assistant", None),
        ("tool", "a.py"),
        ("tool", "$ pwd\n/srv"),
        ("harness", "A hint."),
        ("assistant", "One file."),
    ]
    assert get_identity(document) == ("pi", "pi-1", "/srv/shop", False)
    assert document.log.requests == (
        RecordedRequest(1, HAIKU_USAGE),
        RecordedRequest(3, None, is_compaction=True),
        RecordedRequest(5, HAIKU_USAGE),
    )


def test_pi_log_without_ids_is_linear(read_records):
    entries = [make_pi_entry(0, 0, "user", "Hi."), make_pi_reply(0, 0, make_text_parts("Hello."))]
    records = [{"type": "message", "message": entry["message"]} for entry in entries]
    assert list_texts(read_records([PI_HEADER, *records])) == [
        ("user", "Hi."),
        ("assistant", "Hello."),
    ]


def test_opencode_export_and_database_give_the_same_conversation(tmp_path):
    export_path = tmp_path / "export.json"
    export_path.write_text(json.dumps(OPENCODE_SESSION, indent=2))
    database_path = write_opencode_database(tmp_path / "a #1?" / "opencode.db", [OPENCODE_SESSION])
    for name in (export_path, database_path, f"{database_path}#ses_1"):
        document = read_document(str(name))
        assert list_texts(document) == [
            ("user", "List files."),
            ("tool", "attached text"),
            ("assistant", None),
            ("tool", "a.py"),
            ("tool", "denied"),
            ("tool", "[the log has no result for this call]"),
            ("assistant", "One file."),
        ]
        assert get_identity(document) == ("opencode", "ses_1", "/srv/shop", False)
        assert read_timestamp(document.body["messages"][0]) == START_SECONDS
        assert document.log.requests == (
            RecordedRequest(2, HAIKU_USAGE),
            RecordedRequest(6, HAIKU_USAGE, is_compaction=True),
            RecordedRequest(6, HAIKU_USAGE),
        )
    assert list(database_path.parent.iterdir()) == [database_path]


@pytest.mark.parametrize("convert_number", [str, float])
def test_counts_and_times_may_be_text_or_floats(read_records, convert_number):
    expected = read_records([OPENCODE_SESSION])
    session = json.loads(json.dumps(OPENCODE_SESSION), parse_int=convert_number)
    assert read_records([session]) == expected


def test_opencode_database_is_read_while_its_client_has_it_open(tmp_path):
    path = write_opencode_database(tmp_path / "opencode.db", [OPENCODE_SESSION])
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("UPDATE session SET parent_id = 'ses_0'")
        connection.commit()
        assert read_document(str(path)).log.is_subagent


def test_opencode_database_errors_name_the_cause(tmp_path):
    sessions = [{"info": {"id": name, "directory": "/"}, "messages": []} for name in "ab"]
    path = write_opencode_database(tmp_path / "opencode.db", sessions)
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE other (id)")
    for name, expected_error in (
        (path, "contains 2 OpenCode sessions; select one as .*#ID"),
        (f"{path}#c", "no OpenCode session with this id"),
        (f"{path}#a", "has no messages"),
        (tmp_path / "other.db", "cannot be read as an OpenCode database: no such table"),
    ):
        with pytest.raises(InputError, match=expected_error):
            read_document(str(name))


def test_gemini_log_keeps_the_originals_through_updates_a_compaction_and_a_rewind(tmp_path):
    results = [make_response("c1", output="a.py"), make_response("c2", error="denied")]
    calls = [{"id": key, "name": "shell", "args": {}, "result": results} for key in ("c1", "c2")]
    prompt = [{"text": "List @a"}, {"text": "\n--- Content from referenced files ---"}]
    update = {"$set": {"lastUpdated": "now"}}
    records = [
        GEMINI_HEADER,
        make_gemini_message("a", [{"text": "<session_context>Linux</session_context>"}]),
        make_gemini_message("b", prompt),
        make_gemini_reply("c", ""),
        make_gemini_reply("c", "", toolCalls=calls),
        make_gemini_message("d", results),
        make_gemini_message("e", "Update available.", type="info"),
        make_gemini_message("f", "Again."),
        update,
        {"$patch": {"updates": [{"id": "c", "toolCalls": [{"id": "c1", "result": "masked"}]}]}},
        make_gemini_message("g", "<state_snapshot>A summary.</state_snapshot>"),
        make_gemini_message("h", "Understood.", type="gemini"),
        make_gemini_message("i", "Again."),
        {"$patch": {"removeIds": list("abcdef")}},
        make_gemini_reply("j", "One file."),
        make_gemini_message("k", "Undone."),
        make_gemini_reply("l", "Undone too."),
        {"$rewindTo": "k"},
    ]
    path = write_records(tmp_path / "shop" / "chats" / "session-1.jsonl", records)
    (tmp_path / "shop" / ".project_root").write_text("/srv/shop\n")
    document = read_document(str(path))
    assert list_texts(document) == [
        ("harness", "<session_context>Linux</session_context>"),
        ("user", "List @a"),
        ("tool", "\n--- Content from referenced files ---"),
        ("assistant", None),
        ("tool", "a.py"),
        ("tool", "denied"),
        ("user", "Again."),
        ("assistant", "One file."),
    ]
    assert document.body["messages"][5]["is_error"]
    assert get_identity(document) == ("gemini", "gemini-1", "/srv/shop", False)
    assert document.log.requests == (
        RecordedRequest(3, GEMINI_USAGE),
        RecordedRequest(7, None, is_compaction=True),
        RecordedRequest(7, GEMINI_USAGE),
    )


def test_gemini_chat_in_one_json_document_is_read(read_records):
    messages = [make_gemini_message("a", "Hi."), make_gemini_reply("b", "Hello.")]
    document = read_records([GEMINI_HEADER | {"messages": messages}])
    assert list_texts(document) == [("user", "Hi."), ("assistant", "Hello.")]


@pytest.mark.parametrize(
    "records",
    [
        [PI_HEADER, make_pi_entry("a", None, "user", "Hi.", stopReason="stop")],
        [PI_HEADER, make_pi_reply("a", None, [{"type": "toolCall"}])],
        [GEMINI_HEADER, make_gemini_reply("a", "Hello.", type="user")],
        [{"info": {"id": "s"}, "messages": [make_opencode_message("a", "robot", [])]}],
    ],
)
def test_malformed_message_is_an_error(read_records, records):
    with pytest.raises(InputError, match=r"invalid message|not a valid"):
        read_records(records)


def test_claude_usage_is_that_of_a_reply_s_last_record_and_request_copies_are_ignored(read_records):
    prompt, reply = generate_claude_records([make_claude_usage(100, 50)])
    hour_usage = make_claude_usage(100, 50, cache_creation={"ephemeral_1h_input_tokens": 50})
    last_message = reply["message"] | {"usage": hour_usage | {"output_tokens": 99}}
    blob = {"type": "api-request-blob", "message": prompt["message"]}
    records = [prompt, blob, reply, reply | {"uuid": "last", "message": last_message}]
    document = read_records(records)
    assert len(list_texts(document)) == 2
    assert get_identity(document) == ("claude", "claude-1", "/srv/shop", False)
    expected_usage = RecordedUsage("claude-haiku-4-5", 152, 100, 50, 99, cache_ttl_seconds=3600)
    assert document.log.requests == (RecordedRequest(1, expected_usage),)
    subagent = read_records([item | {"isSidechain": True, "agentId": "a7"} for item in records])
    assert get_identity(subagent) == ("claude", "claude-1/a7", "/srv/shop", True)


@pytest.mark.parametrize("usage_precedes_reply", [False, True])
def test_codex_usage_is_assigned_to_its_reply_once(read_records, usage_precedes_reply):
    def make_message(role, text):
        content = [{"type": "output_text" if role == "assistant" else "input_text", "text": text}]
        payload = {"type": "message", "role": role, "content": content}
        return {"type": "response_item", "payload": payload}

    def make_count(input_tokens):
        info = {"last_token_usage": {"input_tokens": input_tokens}}
        return {"type": "event_msg", "payload": {"type": "token_count", "info": info}}

    def make_turn(input_tokens):
        records = [make_message("assistant", "Done."), make_count(input_tokens)]
        ordered_records = records[::-1] if usage_precedes_reply else records
        return [make_message("user", "Go."), *ordered_records, make_count(input_tokens)]

    session = {"id": "t2", "cwd": "/srv/shop", "source": {"subagent": {}}}
    task = {"type": "agent_message", "content": [{"type": "input_text", "text": "A task."}]}
    document = read_records(
        [
            {"type": "session_meta", "payload": session | {"base_instructions": {"text": "Rules"}}},
            {"type": "session_meta", "payload": {"id": "t1", "source": "cli"}},
            {"type": "event_msg", "payload": {"type": "task_started", "model_context_window": 99}},
            make_message("developer", "Rules"),
            *make_turn(100),
            make_count(150),
            {"type": "compacted", "payload": {"message": "A summary."}},
            {"type": "response_item", "payload": task},
            *make_turn(60),
        ]
    )
    assert [text for _, text in list_texts(document)] == (
        ["Rules", "Go.", "Done.", "A task.", "Go.", "Done."]
    )
    assert get_identity(document) == ("codex", "t2", "/srv/shop", True)
    assert document.log.window_tokens == 99
    assert [
        (request.message_index, request.usage.prompt_tokens, request.is_compaction)
        for request in document.log.requests
    ] == [(2, 100, False), (3, 150, True), (5, 60, False)]


def test_installed_logs_are_listed_newest_first(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in LOG_DIRECTORY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "codex"))
    log_names = [
        ".claude/projects/shop/1.jsonl",
        ".claude/projects/shop/1/subagents/agent-1.jsonl",
        "codex/sessions/2026/05/28/rollout-1.jsonl",
        ".pi/agent/sessions/--shop--/1.jsonl",
        ".gemini/tmp/shop/chats/session-1.jsonl",
        ".gemini/tmp/shop/chats/session-2.json",
        ".dsh/sessions/shop/1/session.v4.jsonl.zstd",
    ]
    other_names = [".claude/history.jsonl", ".gemini/tmp/shop/chats/session-1.json"]
    for index, name in enumerate(log_names + other_names, 1):
        os.utime(write_records(tmp_path / name, []), (0, START_SECONDS - index))
    database_name = ".local/share/opencode/opencode.db"
    write_opencode_database(tmp_path / database_name, [OPENCODE_SESSION])
    assert [source.name for source in find_installed_logs()] == [
        str(tmp_path / name) for name in (f"{database_name}#ses_1", *log_names)
    ]


def test_directory_search_omits_hidden_entries_and_other_file_types(tmp_path):
    names = ["a.jsonl", "sub/b.JSON.gz"]
    for name in (*names, ".key.json", ".git/c.json", "node_modules/d.json", "notes.md"):
        write_records(tmp_path / name, [])
    assert {Path(source.name) for source in find_logs(str(tmp_path))} == {
        tmp_path / name for name in names
    }
    assert find_logs(str(tmp_path / "a.jsonl")) is None
