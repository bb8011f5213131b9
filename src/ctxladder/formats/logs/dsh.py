"""Locating and reading DeepSeek Harness (dsh) session logs.

A log keeps every original message, even one that was later replaced.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ctxladder.core.errors import InputError
from ctxladder.formats import dsh
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.metadata import (
    LogMetadata,
    RecordedRequest,
    RecordedUsage,
    get_string,
    sum_token_counts,
)
from ctxladder.formats.logs.transcript_builder import (
    AmbiguousRoleError,
    has_unknown_content_block,
    is_message,
)

LOG_FORMAT_VERSION = 4
_DELETION_FIELDS = "forgotten", "forgottenTexts", "forgottenUntil"
_ROLE_BY_EVENT_TYPE = {
    "system/message": "system",
    "developer/message": "developer",
    "user/message": "user",
    "assistant/message": "assistant",
    "tool/result": "tool",
}


class DshLogReader:
    """Reads the original messages of a dsh session log."""

    client = "dsh"

    def __init__(self) -> None:
        self.metadata = LogMetadata("dsh")
        self._usages_by_index: dict[int, RecordedUsage] = {}  # by index in `_messages`
        self._messages: list[Json] = []
        self._system_prompt = ""
        self._fields: Json = {}

    def read_record(self, record: Json) -> None:
        role = _ROLE_BY_EVENT_TYPE.get(str(record.get("type")))
        if role and (message := dsh.get_event_message(record)) and message["role"] != role:
            raise AmbiguousRoleError("type and message.role do not match")
        if role and (message := dsh.get_event_message(record)):
            plugin_data = dsh.get_plugin_data(message)
            self.metadata.has_deletions |= any(map(plugin_data.get, _DELETION_FIELDS))
        match record:
            case {"type": "session", "version": version} if version != LOG_FORMAT_VERSION:
                raise InputError(
                    f"this dsh log has version {str(version)[:20]}; expected {LOG_FORMAT_VERSION}"
                )
            case {"type": "session"}:
                self.metadata.fill_identity(record.get("id"), record.get("cwd"))
                self.metadata.is_subagent = record.get("origin") == "subagent"
                self.metadata.parent_id = get_string(record.get("parentSession"))
            case {"type": "request/header", "data": {"header": header}}:
                self._fields = _read_request_fields(header)
            case {"type": "system/message"} if message := dsh.get_event_message(record):
                self._system_prompt = dsh.join_block_text(message["content"]) or self._system_prompt
            case {
                "type": "user/message" | "assistant/message" | "tool/result",
                "surfaceOp": "append",
            }:
                if (message := dsh.get_event_message(record)) and dsh.is_conversation_message(
                    message
                ):
                    self._record_usage(record["data"].get("usage"))
                    self._messages.append(dsh.convert_to_chat(message, record["time"]))

    def has_skipped_content(self, record: Json) -> bool:
        match record:
            case {"type": "assistant/message", "data": {"message": {"content": content}}}:
                return has_unknown_content_block(content, ("text", "reasoning", "tool-call"))
            case {"surfaceOp": "append", "data": dict(data)}:
                is_known = str(record.get("type")) in _ROLE_BY_EVENT_TYPE
                return not is_known and is_message(data.get("message", data))
        return False

    def build_body(self) -> Json:
        """Return the messages with the system prompt, tools and model of the last request."""
        system = [{"role": "system", "content": self._system_prompt}] if self._system_prompt else []
        self.metadata.requests = tuple(
            RecordedRequest(index + len(system), usage)
            for index, usage in self._usages_by_index.items()
        )
        return self._fields | {"messages": self._messages and system + self._messages}

    def _record_usage(self, usage: Any) -> None:
        prompt_tokens = sum_token_counts(
            usage, "inputTokens", "cacheReadTokens", "cacheWriteTokens"
        )
        if prompt_tokens:
            self._usages_by_index[len(self._messages)] = RecordedUsage(
                get_string(self._fields.get("model")),
                prompt_tokens,
                sum_token_counts(usage, "cacheReadTokens"),
                sum_token_counts(usage, "cacheWriteTokens"),
                sum_token_counts(usage, "outputTokens"),
            )


def _read_request_fields(header: Json) -> Json:
    config = header["config"]
    tools = [{"type": "function", "function": tool} for tool in header.get("tools") or ()]
    return {"model": config.get("model"), "max_tokens": config.get("maxTokens"), "tools": tools}


LOG_FILE_GLOB = f"session.v{LOG_FORMAT_VERSION}.jsonl*"
_MAX_HEADER_BYTES = 2**16


def get_dsh_home() -> Path:
    """Return `DSH_HOME`, or `~/.dsh` if it is blank. Like dsh, do not resolve symlinks."""
    configured = os.environ.get("DSH_HOME", "")
    path = configured if configured.strip() else "~/.dsh"
    if re.match(r"~($|[/\\])", path):
        path = str(Path.home() / path[2:])
    return Path(os.path.abspath(path))  # noqa: PTH100


def resolve_log_path(name: str) -> Path:
    """Resolve `name`, a session directory or session id, to its log; else return it as a path.

    Raises `InputError` if `name` looks like a session id and matches no session, or several.
    """
    path = Path(name)
    if path.exists():
        return next(path.glob(LOG_FILE_GLOB), path) if path.is_dir() else path
    sessions_directory = get_dsh_home() / "sessions"
    # Directory names encode ids lossily (~XXXX for special characters), so check the log header.
    candidates = (
        log_path
        for log_path in sessions_directory.glob(f"*/*/{LOG_FILE_GLOB}")
        if log_path.parent.name == name or "~" in log_path.parent.name
    )
    matches = sorted(log_path for log_path in candidates if _read_session_id(log_path) == name)
    if len(matches) > 1:
        raise InputError(
            f"several dsh sessions have this id; specify one of {', '.join(map(str, matches))}"
        )
    if not matches and sessions_directory.is_dir() and path.name == name and not path.suffix:
        raise InputError(f"No such file, and no session with this id in {sessions_directory}")
    return matches[0] if matches else path


def _read_session_id(log_path: Path) -> object:
    import zstandard  # slow to import

    with (
        suppress(OSError, ValueError, AttributeError, zstandard.ZstdError),
        zstandard.open(log_path) if log_path.suffix == ".zstd" else log_path.open("rb") as file,
    ):
        return json.loads(file.read(_MAX_HEADER_BYTES).partition(b"\n")[0]).get("id")
    return None
