"""Builders of the logs of pi, OpenCode, Gemini CLI and Claude Code."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

from tests.support.conversations import generate_prose

START_SECONDS = 1_780_000_000
PI_HEADER = {"type": "session", "version": 3, "id": "pi-1", "cwd": "/srv/shop"}
GEMINI_HEADER = {"sessionId": "gemini-1", "projectHash": "ab12", "kind": "main"}
LOG_DIRECTORY_VARIABLES = (
    "CLAUDE_CONFIG_DIR",
    "CODEX_HOME",
    "DSH_HOME",
    "GEMINI_CLI_HOME",
    "OPENCODE_DB",
    "PI_CODING_AGENT_DIR",
    "PI_CODING_AGENT_SESSION_DIR",
    "XDG_DATA_HOME",
)


def format_time(offset_seconds):
    return datetime.fromtimestamp(START_SECONDS + offset_seconds, UTC).isoformat()


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def make_text_parts(text):
    return [{"type": "text", "text": text}]


def make_pi_entry(entry_id, parent_id, role, content, **fields):
    message = {"role": role, "content": content} | fields
    entry = {"type": "message", "id": entry_id, "parentId": parent_id}
    return entry | {"timestamp": format_time(0), "message": message}


def make_pi_reply(entry_id, parent_id, content, **fields):
    usage = {"input": 10, "cacheRead": 900, "cacheWrite": 90, "output": 7}
    defaults = {"model": "claude-haiku-4-5", "stopReason": "stop", "usage": usage}
    return make_pi_entry(entry_id, parent_id, "assistant", content, **defaults | fields)


def make_gemini_message(message_id, content, **fields):
    return {
        "id": message_id,
        "timestamp": format_time(0),
        "type": "user",
        "content": content,
    } | fields


def make_gemini_reply(message_id, content, **fields):
    tokens = {"input": 1000, "cached": 900, "output": 5, "thoughts": 2}
    reply_fields = {"type": "gemini", "model": "gemini-2.5-pro", "tokens": tokens}
    return make_gemini_message(message_id, content, **reply_fields | fields)


def make_opencode_message(message_id, role, parts, **fields):
    info = {"id": message_id, "role": role, "time": {"created": START_SECONDS * 1000}}
    if role == "assistant":
        tokens = {"input": 10, "output": 5, "reasoning": 2, "cache": {"read": 900, "write": 90}}
        info |= {"modelID": "claude-haiku-4-5", "tokens": tokens}
    return {"info": info | fields, "parts": parts}


def write_opencode_database(path, sessions):
    """Store `sessions`, each in the shape of an export, in the tables that OpenCode uses."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript(
            "PRAGMA journal_mode = WAL;"
            "CREATE TABLE session (id, directory, parent_id, revert, time_updated);"
            "CREATE TABLE message (id, session_id, time_created, data);"
            "CREATE TABLE part (id, message_id, session_id, data);"
        )
        for index, session in enumerate(sessions):
            info, updated_ms = session["info"], (START_SECONDS + index) * 1000
            row = (
                info["id"],
                info["directory"],
                info.get("parentID"),
                json.dumps(info.get("revert")),
            )
            connection.execute("INSERT INTO session VALUES (?, ?, ?, ?, ?)", (*row, updated_ms))
            for message in reversed(session["messages"]):
                data = dict(message["info"])
                message_id = data.pop("id")
                row = message_id, info["id"], data["time"]["created"], json.dumps(data)
                connection.execute("INSERT INTO message VALUES (?, ?, ?, ?)", row)
                for part_index, part in enumerate(message["parts"]):
                    row = f"{message_id}.{part_index}", message_id, info["id"], json.dumps(part)
                    connection.execute("INSERT INTO part VALUES (?, ?, ?, ?)", row)
    return path


def make_claude_usage(cached_tokens, written_tokens, **fields):
    return {
        "input_tokens": 2,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": written_tokens,
        "output_tokens": 30,
    } | fields


def generate_claude_records(usages, models=(), session_id="claude-1", start_seconds=0):
    """Return a turn of about 1,000 tokens per usage. `models` apply to the first turns."""
    records = []
    for index, usage in enumerate(usages):
        reply = {
            "id": f"reply-{index}",
            "role": "assistant",
            "model": models[index] if index < len(models) else "claude-haiku-4-5",
            "content": make_text_parts(f"Part {index} is checked."),
            "stop_reason": "end_turn",
            "usage": usage,
        }
        for message in ({"role": "user", "content": f"{index} {generate_prose(1000)}"}, reply):
            record = {"type": message["role"], "message": message, "uuid": f"u{len(records)}"}
            origin = {"sessionId": session_id, "cwd": "/srv/shop"}
            records.append(record | origin | {"timestamp": format_time(start_seconds + index)})
    return records
