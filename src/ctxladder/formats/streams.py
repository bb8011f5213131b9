"""Assembly of a streamed reply into the response body that `read_reply` parses."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ctxladder.core.errors import SummaryError
from ctxladder.formats.blocks import make_text_block
from ctxladder.formats.json_values import Json

_EVENT_DELIMITER = re.compile(r"\r?\n\r?\n")
_FINAL_EVENT_TYPES = ("response.completed", "response.incomplete")


def assemble_stream(stream_text: str) -> Json:
    """Return the reply in server-sent events of any API format, or else `{"error": ...}`.

    Raises a retryable `SummaryError` if `stream_text` ends before the reply does.
    """
    events, output_items = list(_iterate_events(stream_text)), []
    for event in events:
        match event:
            case {"error": error} | {"response": {"error": error}} if error:
                return {"error": error}
            case {"type": "error"}:
                return {"error": event}
            case {"type": "response.output_item.done", "item": dict(item)}:
                output_items.append(item)
            case {"type": event_type, "response": dict(body)} if event_type in _FINAL_EVENT_TYPES:
                # Codex's back end leaves `output` empty in the final event.
                return body | {"output": body.get("output") or output_items}
    return _assemble_deltas(events)


def _assemble_deltas(events: list[Any]) -> Json:
    """Return the text, tool calls and stop reason in Chat Completions or Messages `events`."""
    texts: list[str] = []
    calls: list[Json] = []
    stop_reason = None
    for event in events:
        match event:
            case {"content_block": {"text": str(text)}} | {"delta": {"text": str(text)}}:
                texts.append(text)
            case {"content_block": {"type": "tool_use"} as block}:
                calls.append(block)
            case {"type": "message_delta", "delta": {"stop_reason": str(reason)}}:
                stop_reason = reason
            case {"choices": [dict(choice), *_]}:
                delta = choice.get("delta") or {}
                texts.append(_read_delta_text(delta.get("content")))
                calls += [{"type": "tool_use"}] if delta.get("tool_calls") else []
                stop_reason = choice.get("finish_reason") or stop_reason
    if not stop_reason:
        raise SummaryError("the stream ended before the reply was complete")
    content = [make_text_block("".join(texts)), *calls]
    return {"content": content, "stop_reason": stop_reason, "usage": _merge_usage(events)}


def _merge_usage(events: list[Any]) -> Json:
    """Return the usage in `events`. Later non-zero counts replace earlier ones."""
    merged_usage: Json = {}
    for event in events:
        match event:
            case {"usage": dict(usage)} | {"message": {"usage": dict(usage)}}:
                merged_usage |= {name: value for name, value in usage.items() if value}
    return merged_usage


def _read_delta_text(content: Any) -> str:
    """Mistral's reasoning models stream a list of blocks instead of a string."""
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""


def _iterate_events(stream_text: str) -> Iterator[Any]:
    for event_text in _EVENT_DELIMITER.split(stream_text):
        lines = (line for line in event_text.split("\n") if line.startswith("data:"))
        with suppress(ValueError):  # a comment, or "[DONE]"
            yield json.loads("\n".join(line.removeprefix("data:") for line in lines))
