"""Conversion of DeepSeek Harness (dsh) session events, live or logged, to chat messages."""

from collections.abc import Iterable
from typing import Any

from ctxladder.core.messages import HOST_STATE_NAME
from ctxladder.formats.chat import make_function_call
from ctxladder.formats.json_values import Json

PLUGIN_SOURCE_KIND = "ctxladder"  # `source.kind` of the messages that the plugin inserts
PLUGIN_DATA_FIELD = "ctxladder"  # field of `source` with plugin state that survives a restart
_USER_INPUT_KINDS = ("user", "user-question-reply")
_STATE_KINDS = ("runtime-context", "time-context", "repeat-tool-reminder", "todo-reminder")
_TOOL_OUTPUT_KINDS = (
    "subagent-settled",
    "agent-message",
    "tool-jobs",
    "ptc-mode",
    "session-reference",
)


def get_event_message(event: Json) -> Json | None:
    """Return the dsh message that `event` puts in the model's context, or None.

    dsh calls that context the surface.
    """
    if not event.get("surfaceOp"):
        return None
    message: Json = event["data"] if event["type"] == "user/message" else event["data"]["message"]
    return message


def is_conversation_message(message: Json) -> bool:
    """Return whether an appended `message` is neither a system prompt nor from the plugin."""
    return (
        message["role"] not in ("system", "developer")
        and get_source_kind(message) != PLUGIN_SOURCE_KIND
    )


def get_source_kind(message: Json) -> str:
    """Return `source.kind` of `message`, or ""."""
    return str(message.get("source", {}).get("kind", ""))


def is_delegated_task(message: Json, header: Json) -> bool:
    """Return whether `message` is from the parent of the session with `header`.

    The first such message is the sub-agent's task. Before dsh 0.2.2 it had the source "user".
    """
    sender = message.get("source", {}).get("senderSessionId")
    is_from_parent = bool(sender) and sender == header.get("parentSession")
    return is_from_parent and get_source_kind(message) == "agent-message"


def get_plugin_data(message: Json) -> Json:
    """Return the state that the plugin stored on `message`, or an empty dict."""
    data: Json = message.get("source", {}).get(PLUGIN_DATA_FIELD, {})
    return data


def get_original_blocks(message: Json) -> list[Json]:
    """Return the content blocks of `message` before truncation.

    A paste that was truncated on input keeps its full text in the plugin's data.
    """
    blocks: list[Json] = get_plugin_data(message).get("original") or message["content"]
    return blocks


def join_block_text(blocks: Iterable[Json], block_type: str = "text") -> str:
    """Concatenate the text of the `blocks` that have `block_type`."""
    return "".join(block["text"] for block in blocks if block["type"] == block_type)


def convert_to_chat(message: Json, time_ms: float | None = None) -> Json:
    """Convert a dsh `message` to OpenAI Chat format.

    A user message has one part per dsh block; a tool result has a single part.
    """
    blocks, role = get_original_blocks(message), message["role"]
    chat: Json = {"role": role, "content": _convert_content(blocks)}
    if role == "assistant":
        chat["content"] = join_block_text(blocks) or None
        chat["reasoning_content"] = join_block_text(blocks, "reasoning")
        chat["tool_calls"] = [
            _convert_tool_call(block) for block in blocks if block["type"] == "tool-call"
        ]
    elif role == "tool":
        chat |= {"tool_call_id": message["toolCallId"], "is_error": message.get("isError")}
    elif role == "user" and (kind := get_source_kind(message)) not in _USER_INPUT_KINDS:
        chat["name"] = (
            "tool"
            if kind in _TOOL_OUTPUT_KINDS
            else HOST_STATE_NAME
            if kind in _STATE_KINDS
            else "harness"
        )
    chat["time"] = time_ms and time_ms / 1000
    return {name: value for name, value in chat.items() if value or name == "content"}


def read_prompt_tokens(usage: Json) -> int:
    """Return the total prompt tokens. dsh's `inputTokens` excludes cache reads and writes."""
    return sum(
        usage.get(name) or 0 for name in ("inputTokens", "cacheReadTokens", "cacheWriteTokens")
    )


def read_cached_tokens(usage: Json) -> int:
    """Return the prompt tokens that were read from the cache."""
    return usage.get("cacheReadTokens") or 0


def _convert_content(blocks: list[Json]) -> Any:
    match blocks:
        case [{"type": "text", "text": text}]:
            return text
    # dsh sends a file as one line with its name, so it must not be counted as a document.
    return [
        block | {"type": "attachment"} if block["type"] == "file" else block for block in blocks
    ]


def _convert_tool_call(block: Json) -> Json:
    return make_function_call(block["id"], block["name"], block["arguments"])
