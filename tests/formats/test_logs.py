"""Parsing the session logs of Claude Code, Codex and dsh."""

import json
import subprocess
import sys

import pytest
import zstandard

from ctxladder import InputError
from ctxladder.formats import files
from ctxladder.formats.files import read_document
from tests.support.provider import assert_valid

TIMESTAMP = "2026-03-01T10:00:00.000Z"


def encode_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def encode_zstd_frames(records):
    compressor = zstandard.ZstdCompressor(write_content_size=False)
    return b"".join(compressor.compress(encode_jsonl([record])) for record in records)


@pytest.fixture
def read_log(tmp_path):
    def write_and_read(data):
        (tmp_path / "log").write_bytes(data if isinstance(data, bytes) else encode_jsonl(data))
        return read_document(str(tmp_path / "log")).body

    return write_and_read


def list_message_tuples(body):
    return [
        (
            entry.get("name", entry["role"]),
            entry["content"],
            *(call["id"] for call in entry.get("tool_calls", ())),
        )
        for entry in body["messages"]
    ]


def make_claude_record(uuid, parent_uuid, content, reply_id=None, **fields):
    role = "assistant" if reply_id else "user"
    reply_fields = {"id": reply_id, "model": "claude-haiku-4-5"} if reply_id else {}
    message = {"role": role, "content": content} | reply_fields
    metadata = {"uuid": uuid, "parentUuid": parent_uuid, "timestamp": TIMESTAMP}
    return {"type": role, "message": message} | metadata | fields


def make_tool_use(call_id):
    return [{"type": "tool_use", "id": call_id, "name": "Bash", "input": {"command": "ls"}}]


def make_tool_result(call_id, text):
    return [{"type": "tool_result", "tool_use_id": call_id, "content": text}]


def make_text_blocks(text, kind="text"):
    return [{"type": kind, "text": text}]


SIDECHAIN_RECORDS = [
    make_claude_record("s1", None, "Count the bins.", isSidechain=True),
    make_claude_record("s2", "s1", make_text_blocks("Nine."), "ms", isSidechain=True),
]
QUEUED_COMMAND = {"type": "queued_command", "prompt": "Skip the attic."}
CLAUDE_RECORDS = [
    {"type": "summary", "summary": "Stocktaking"},
    make_claude_record("1", None, "Take stock."),
    make_claude_record(
        "2", "1", [{"type": "thinking", "thinking": "Two lists.", "signature": "s"}], "m1"
    ),
    make_claude_record("3", "2", make_text_blocks("Looking."), "m1"),
    make_claude_record("4", "3", make_tool_use("a"), "m1"),
    make_claude_record("5", "4", make_tool_result("a", "shelves")),
    make_claude_record("6", "4", make_tool_use("b"), "m1"),
    *SIDECHAIN_RECORDS,
    {"type": "attachment", "uuid": "7", "parentUuid": "6", "attachment": QUEUED_COMMAND},
    make_claude_record("8", "6", make_tool_result("b", make_text_blocks("bins"))),
    make_claude_record("5", "4", make_tool_result("a", "shelves")),
    make_claude_record("9", "8", make_tool_use("c"), "m2"),
    make_claude_record("10", "9", make_text_blocks("[Request interrupted by user]")),
    make_claude_record("11", "10", "Burn it all."),
    make_claude_record("12", "11", make_text_blocks("No."), "m3"),
    make_claude_record("13", "10", "Sort it all."),
    make_claude_record(
        "14", "13", make_text_blocks("API Error: 529"), "m4", isApiErrorMessage=True
    ),
    {"type": "system", "subtype": "compact_boundary", "uuid": "15", "parentUuid": None},
    make_claude_record("16", "15", "The story so far.", isCompactSummary=True),
    {"type": "from-next-year", "message": 7},
    make_claude_record("17", "16", make_text_blocks("整理好了。"), "m5"),
]


def make_codex_item(kind, **fields):
    return {"timestamp": TIMESTAMP, "type": "response_item", "payload": {"type": kind} | fields}


def make_codex_message(role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    return make_codex_item("message", role=role, content=make_text_blocks(text, kind))


CODEX_COMPACTION = {"type": "compacted", "payload": {"message": "The story so far."}}
CODEX_RECORDS = [
    {"type": "session_meta", "payload": {"base_instructions": {"text": "You keep a store."}}},
    make_codex_message("developer", "No network."),
    make_codex_message("user", "# AGENTS.md instructions for /store"),
    {"type": "turn_context", "payload": {"model": "gpt-5"}},
    make_codex_message("user", "Take stock."),
    {"type": "event_msg", "payload": {"type": "user_message", "message": "Take stock."}},
    make_codex_item(
        "reasoning", summary=make_text_blocks("Two lists.", "summary_text"), encrypted_content="x"
    ),
    make_codex_message("assistant", "Looking."),
    make_codex_item("function_call", call_id="a", name="shell", arguments='{"cmd": "ls"}'),
    make_codex_item("custom_tool_call", call_id="b", name="apply_patch", input="*** Begin Patch"),
    make_codex_item("function_call_output", call_id="a", output="shelves"),
    make_codex_item(
        "custom_tool_call_output", call_id="b", output=make_text_blocks("patched", "input_text")
    ),
    make_codex_item("from_next_year"),
    make_codex_message("user", "Burn it all."),
    make_codex_message("assistant", "No."),
    {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}},
    CODEX_COMPACTION,
    make_codex_message("developer", "Network is on."),
    make_codex_message("assistant", "整理好了。"),
]


def make_dsh_event(kind, role, content, source, surface_op="append", **fields):
    message = {"role": role, "content": content, "source": {"kind": source}} | fields
    data = message if kind == "user/message" else {"message": message}
    return {"type": kind, "time": 1_772_359_200_000, "data": data, "surfaceOp": surface_op}


def make_dsh_records(name):
    header = {"config": {"model": "deepseek-flash", "maxTokens": 900}, "tools": [{"name": "bash"}]}
    call = {"type": "tool-call", "id": "a", "name": "bash", "arguments": "{}"}
    replace_op = {"op": "replace", "startSeq": 1, "endSeq": 4}
    return [
        {"type": "session", "version": 4, "id": name, "createdAt": 1},
        make_dsh_event(
            "system/message", "system", make_text_blocks("You keep a store."), "system-prompt"
        ),
        make_dsh_event("user/message", "user", make_text_blocks("Take stock."), "user"),
        {"type": "request/header", "data": {"header": header}},
        make_dsh_event("assistant/message", "assistant", [call], "model"),
        make_dsh_event("tool/result", "tool", make_text_blocks("shelves"), "tool", toolCallId="a"),
        make_dsh_event(
            "user/message",
            "user",
            make_text_blocks("The story so far."),
            "compact-checkpoint",
            replace_op,
        ),
        make_dsh_event("user/message", "user", make_text_blocks("<recalled>"), "ctxladder"),
        {"type": "from/next-year", "surfaceOp": "append"},
        make_dsh_event("assistant/message", "assistant", make_text_blocks("整理好了。"), "model"),
    ]


def test_claude_code_log_yields_active_branch(read_log):
    body = read_log(CLAUDE_RECORDS)
    assert list_message_tuples(body) == [
        ("user", "Take stock."),
        ("assistant", "Looking.", "a", "b"),
        ("tool", "shelves"),
        ("tool", "bins"),
        ("user", "Skip the attic."),
        ("assistant", None, "c"),
        ("tool", "[the log has no result for this call]"),
        ("harness", "[Request interrupted by user]"),
        ("user", "Sort it all."),
        ("assistant", "整理好了。"),
    ]
    assert_valid(body)
    assert body["model"] == "claude-haiku-4-5"
    assert (
        body["messages"][1].items()
        >= {"time": TIMESTAMP, "reasoning_content": "Two lists."}.items()
    )


def test_claude_code_subagent_log_yields_sidechain(read_log):
    assert list_message_tuples(read_log(SIDECHAIN_RECORDS)) == [
        ("user", "Count the bins."),
        ("assistant", "Nine."),
    ]


def test_codex_log_yields_active_branch(read_log):
    body = read_log(CODEX_RECORDS)
    assert list_message_tuples(body) == [
        ("system", "You keep a store."),
        ("system", "No network."),
        ("harness", "# AGENTS.md instructions for /store"),
        ("user", "Take stock."),
        ("assistant", "Looking.", "a", "b"),
        ("tool", "shelves"),
        ("tool", "patched"),
        ("harness", "Network is on."),
        ("assistant", "整理好了。"),
    ]
    assert_valid(body)
    assert (body["model"], body["messages"][3]["time"]) == ("gpt-5", TIMESTAMP)


@pytest.mark.parametrize("records", [CLAUDE_RECORDS[-3:], [CODEX_COMPACTION, CODEX_RECORDS[-1]]])
def test_summary_is_kept_when_originals_are_missing(read_log, records):
    assert list_message_tuples(read_log(records)) == [
        ("harness", "The story so far."),
        ("assistant", "整理好了。"),
    ]


@pytest.mark.parametrize("encode", [encode_jsonl, encode_zstd_frames])
def test_dsh_log_yields_original_messages(read_log, encode):
    body = read_log(encode(make_dsh_records("s")))
    assert list_message_tuples(body) == [
        ("system", "You keep a store."),
        ("user", "Take stock."),
        ("assistant", None, "a"),
        ("tool", "shelves"),
        ("assistant", "整理好了。"),
    ]
    assert (body["model"], body["max_tokens"], len(body["tools"])) == ("deepseek-flash", 900, 1)
    assert body["messages"][1]["time"] == 1_772_359_200


@pytest.mark.parametrize(
    ("records", "encode"),
    [
        (CLAUDE_RECORDS, encode_jsonl),
        (CODEX_RECORDS, encode_jsonl),
        (make_dsh_records("s"), encode_zstd_frames),
    ],
)
def test_truncated_last_record_is_ignored(read_log, records, encode):
    complete_data, prefix_data = encode(records), encode(records[:-1])
    expected = read_log(prefix_data)
    for length in range(len(prefix_data), len(complete_data) - 1):
        assert read_log(complete_data[:length]) == expected


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (
            encode_jsonl(CLAUDE_RECORDS[:3]) + b'{"type": "us\n' + encode_jsonl(CLAUDE_RECORDS[3:]),
            "not JSON at line 4",
        ),
        (encode_jsonl(CLAUDE_RECORDS[:3]) + b'{"type": "user",}\n', "not JSON at line 4"),
        (b'{"role": "user", "content": "a"}\n{"role": "assis', "not JSON at line 2"),
        (
            encode_jsonl([*CODEX_RECORDS[:2], make_codex_item("message", role="user")]),
            "record 3 .* missing field 'content'",
        ),
        (
            encode_jsonl([*CLAUDE_RECORDS[:2], make_claude_record("x", "1", 5)]),
            "record 3 .* wrong type",
        ),
        (
            encode_jsonl([*CLAUDE_RECORDS[:2], CLAUDE_RECORDS[3] | {"type": "user"}]),
            "record 3 .* message.role do not match",
        ),
        (
            encode_jsonl(
                [
                    *CLAUDE_RECORDS[:2],
                    make_claude_record(
                        "x", "1", [make_tool_result("a", "bins")[0] | {"type": "tool"}]
                    ),
                ]
            ),
            "record 3 .* result has an unknown type",
        ),
        (
            encode_jsonl([*CODEX_RECORDS[:2], make_codex_message("usr", "Go.")]),
            "record 3 .* role is unknown",
        ),
        (
            encode_jsonl(
                [
                    *CODEX_RECORDS[:2],
                    make_codex_item(
                        "message", role="user", content=make_text_blocks("No.", "output_text")
                    ),
                ]
            ),
            "record 3 .* text block type do not match",
        ),
        (
            encode_jsonl(
                [
                    *make_dsh_records("s")[:2],
                    make_dsh_event("user/message", "system", make_text_blocks("Go."), "user"),
                ]
            ),
            "record 3 .* message.role do not match",
        ),
        (encode_jsonl(CODEX_RECORDS[:1]), "this Codex log has no messages"),
        (encode_jsonl([make_dsh_records("s")[0] | {"version": 5}]), "has version 5"),
        (encode_zstd_frames(make_dsh_records("s"))[:4] + b"\xff" * 40, "zstd"),
        (encode_zstd_frames([{"filler": "x" * 9000}] * 200), "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_log_error_names_the_cause(read_log, monkeypatch, data, expected_error):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(InputError, match=expected_error):
        read_log(data)


@pytest.mark.parametrize(
    ("records", "unknown_record"),
    [
        (CLAUDE_RECORDS, make_claude_record("x", "17", "Go.", type="usr")),
        (CLAUDE_RECORDS, make_claude_record("x", "17", make_text_blocks("Done.", "txt"), "m6")),
        (CODEX_RECORDS, make_codex_message("user", "Go.") | {"type": "response_itm"}),
        (
            CODEX_RECORDS,
            make_codex_item("mesage", role="user", content=make_text_blocks("Go.", "input_text")),
        ),
        (CODEX_RECORDS, make_codex_item("function_cal", call_id="c", name="shell", arguments="{}")),
        (
            make_dsh_records("s"),
            make_dsh_event("user/message", "user", make_text_blocks("Go."), "user")
            | {"type": None},
        ),
        (
            make_dsh_records("s"),
            make_dsh_event("tool/reslt", "tool", make_text_blocks("bins"), "tool", toolCallId="a"),
        ),
    ],
)
def test_unknown_message_type_is_skipped_with_warning(tmp_path, records, unknown_record):
    (tmp_path / "valid").write_bytes(encode_jsonl(records))
    (tmp_path / "unknown").write_bytes(encode_jsonl([*records, unknown_record]))
    valid_document, warned_document = (
        read_document(str(tmp_path / name)) for name in ("valid", "unknown")
    )
    assert (valid_document.warning, valid_document.body) == ("", warned_document.body)
    assert warned_document.warning.endswith(f"record {len(records) + 1}")


def test_command_prints_one_warning_per_log(tmp_path):
    unknown_records = [make_claude_record(uuid, "17", "Go.", type="usr") for uuid in "xyz"]
    command = [sys.executable, "-m", "ctxladder", "replay", "--window", "32k"]
    process = subprocess.run(
        command,
        input=encode_jsonl([*CLAUDE_RECORDS, *unknown_records]),
        capture_output=True,
        check=True,
    )
    [warning] = process.stderr.decode().splitlines()
    assert warning.endswith(f"of an unknown type: record {len(CLAUDE_RECORDS) + 1} and 2 more")


def test_dsh_session_is_found_by_id(tmp_path, monkeypatch):
    monkeypatch.setenv("DSH_HOME", str(tmp_path))

    def write_session_log(project, directory_name, name):
        path = tmp_path / "sessions" / project / directory_name / "session.v4.jsonl.zstd"
        path.parent.mkdir(parents=True)
        path.write_bytes(encode_zstd_frames(make_dsh_records(name)))
        return str(path)

    escaped_path = write_session_log("--a--", "a~002Fb", "a/b")
    plain_path = write_session_log("--a--", "s1", "s1")
    assert read_document("a/b").name == escaped_path
    assert read_document(str(tmp_path / "sessions/--a--/s1")).name == plain_path
    command = [sys.executable, "-m", "ctxladder", "replay", "s1", "--json"]
    report = subprocess.run(command, capture_output=True, check=True).stdout
    assert b'"requests": 2' in report
    with pytest.raises(InputError, match="no session with this id"):
        read_document("s2")
    write_session_log("--b--", "s1", "s1")
    with pytest.raises(InputError, match="several dsh sessions have this id"):
        read_document("s1")
