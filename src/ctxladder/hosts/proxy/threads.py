"""The headers with which coding agents identify their conversations."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers

_THREAD_ID = re.compile(r"[A-Za-z0-9][\w.:-]{0,99}", re.ASCII)
_PRODUCT = re.compile(r"[A-Za-z][\w.-]{0,39}", re.ASCII)
_CLIENTS_BY_PRODUCT = {"claude-cli": "claude-code", "codex_exec": "codex", "codex-tui": "codex"}


@dataclass(frozen=True)
class ClientThread:
    """A request's conversation, as its client names it. The names lack the owner's suffix."""

    client_name: str
    name: str = ""  # empty if the client sends no id
    parent_name: str = ""  # of the thread that started this one
    is_compaction: bool = False  # the request asks for a summary of the thread


def identify_thread(headers: Headers) -> ClientThread:
    """Return the thread that `headers` name. An id that is not a plain token is ignored."""
    if session_id := _read_id(headers.get("x-claude-code-session-id")):
        agent_id = _read_id(headers.get("x-claude-code-agent-id"))
        if not agent_id:
            return _create_thread("claude-code", session_id)
        parent_agent_id = _read_id(headers.get("x-claude-code-parent-agent-id"))
        parent_id = f"{session_id}-{parent_agent_id}" if parent_agent_id else session_id
        return _create_thread("claude-code", f"{session_id}-{agent_id}", parent_id)
    is_codex = any(name.startswith("x-codex-") for name in headers)
    if is_codex and (thread_id := _read_id(headers.get("thread-id"))):
        metadata = _parse_object(headers.get("x-codex-turn-metadata", ""))
        parent = headers.get("x-codex-parent-thread-id") or metadata.get("forked_from_thread_id")
        is_compaction = metadata.get("request_kind") == "compaction"
        return _create_thread("codex", thread_id, _read_id(parent), is_compaction)
    if session_id := _read_id(headers.get("x-opencode-session-id")):
        parent_id = _read_id(headers.get("x-opencode-parent-session-id"))
        return _create_thread("opencode", session_id, parent_id)
    if session_id := _read_id(headers.get("x-deepseek-harness-session-id")):
        return _create_thread("dsh", session_id, "", "x-deepseek-harness-compact" in headers)
    if session_id := _read_id(headers.get("x-ctxladder-pi-session-id")):  # from our extension
        return _create_thread("pi", session_id)
    session_id = _read_id(headers.get("session_id"))
    if session_id and session_id == headers.get("x-client-request-id"):
        return _create_thread("codex" if is_codex else "pi", session_id)
    match = _PRODUCT.match(headers.get("user-agent", ""))
    return ClientThread(_CLIENTS_BY_PRODUCT.get(match[0], match[0]) if match else "")


def _create_thread(
    client_name: str, thread_id: str, parent_id: str = "", is_compaction: bool = False
) -> ClientThread:
    parent_name = f"{client_name}-{parent_id}" if parent_id not in ("", thread_id) else ""
    return ClientThread(client_name, f"{client_name}-{thread_id}", parent_name, is_compaction)


def _read_id(value: object) -> str:
    return value if isinstance(value, str) and _THREAD_ID.fullmatch(value) else ""


def _parse_object(text: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}
