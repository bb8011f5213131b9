"""Validation of log records, and their assembly into a conversation that providers accept."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ctxladder.formats.chat import make_function_call
from ctxladder.formats.json_values import Json, dump_json
from ctxladder.formats.logs.metadata import RecordedRequest, RecordedUsage

MISSING_RESULT_TEXT = "[the log has no result for this call]"


@dataclass
class TranscriptEntry:
    """A message and the results of its tool calls, by call id."""

    message: Json
    results: dict[str, Json] = field(default_factory=dict)
    usage: RecordedUsage | None = None  # of the request for this reply or summary
    is_compaction: bool = False  # if so, `message` is empty

    def append_text(self, field_name: str, text: str) -> None:
        """Append `text` to the reply's `content` or `reasoning_content` field."""
        if text.strip():
            self.message[field_name] = "\n\n".join(
                filter(None, (self.message.get(field_name), text))
            )


class TranscriptBuilder:
    """Collects messages, tool calls and results, and orders each result after its call."""

    def __init__(self) -> None:
        self.entries: list[TranscriptEntry] = []
        self._pending_calls: dict[str, TranscriptEntry] = {}  # the calling reply, by call id

    def add_message(self, role: str, content: Any, time: Any, name: str = "") -> TranscriptEntry:
        """Append a message and return its entry."""
        optional_fields = {"name": name, "time": time}
        message = {"role": role, "content": content} | {
            key: value for key, value in optional_fields.items() if value
        }
        self.entries.append(TranscriptEntry(message))
        return self.entries[-1]

    def add_compaction(self, usage: RecordedUsage | None) -> None:
        """Record that the client compacted the earlier messages, which stay in the transcript."""
        if self.entries:
            entry = self.add_message("user", None, None)
            entry.usage, entry.is_compaction = usage, True

    def add_tool_call(
        self, reply: TranscriptEntry, call_id: str, name: str, arguments: Any
    ) -> None:
        """Add a tool call to `reply`."""
        text = arguments if isinstance(arguments, str) else dump_json(arguments)
        reply.message.setdefault("tool_calls", []).append(make_function_call(call_id, name, text))
        self._pending_calls[call_id] = reply

    def add_tool_result(self, call_id: str, content: Any, time: Any, failed: bool = False) -> None:
        """Attach a result to its call, or without one, append it as a user message named "tool"."""
        if reply := self._pending_calls.pop(call_id, None):
            optional_fields = {
                name: value for name, value in (("is_error", failed), ("time", time)) if value
            }
            reply.results[call_id] = _make_tool_message(call_id, content) | optional_fields
        else:
            self.add_message("user", content, time, "tool")

    def iter_messages(self) -> Iterator[Json]:
        """Yield the non-empty messages, each followed by its tool results.

        An interrupted call gets a placeholder result, except in the last message, where it may
        still be running.
        """
        for _, messages in self._iter_entry_messages():
            yield from messages

    def list_requests(self) -> tuple[RecordedRequest, ...]:
        """Return the compactions and the replies that have usage, indexed as in `iter_messages`."""
        requests, message_index = [], 0
        for entry, messages in self._iter_entry_messages():
            usage = entry.usage if entry.usage and entry.usage.prompt_tokens else None
            if entry.is_compaction or (usage and messages):
                requests.append(RecordedRequest(message_index, usage, entry.is_compaction))
            message_index += len(messages)
        return tuple(requests)

    def _iter_entry_messages(self) -> Iterator[tuple[TranscriptEntry, list[Json]]]:
        last_entry = next(filter(_has_content, reversed(self.entries)), None)
        for entry in self.entries:
            placeholders = (
                _make_tool_message(call["id"], MISSING_RESULT_TEXT)
                for call in entry.message.get("tool_calls", ())
                if call["id"] not in entry.results and entry is not last_entry
            )
            messages = [entry.message, *entry.results.values(), *placeholders]
            yield entry, messages if _has_content(entry) else []


def _has_content(entry: TranscriptEntry) -> bool:
    return bool(entry.message["content"]) or "tool_calls" in entry.message


def simplify_content(blocks: list[Json]) -> str | list[Json]:
    """Return the joined text if all `blocks` are text, or else `blocks` unchanged."""
    is_text = all(block["type"] == "text" for block in blocks)
    return "\n".join(block["text"] for block in blocks) if is_text else blocks


def get_text_prefix(content: str | list[Json]) -> str:
    """Return the start of the text in `content`, without leading whitespace."""
    text = content if isinstance(content, str) else content[0].get("text", "")
    return text[:200].lstrip()


def make_image_block(url: str) -> Json:
    """Return an OpenAI Chat image block for `url`."""
    return {"type": "image_url", "image_url": {"url": url}}


def _make_tool_message(call_id: str, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


class AmbiguousRoleError(Exception):
    """A record's role is unknown or inconsistent. The error text never quotes the record."""


def is_message(value: Any) -> bool:
    """Return whether `value` has the shape of a message: a `role` and `content`."""
    match value:
        case {"role": str(), "content": str() | list()}:
            return True
    return False


def has_unknown_content_block(content: Any, known_types: Collection[str]) -> bool:
    """Return whether `content` has text or a tool call whose type is not in `known_types`."""
    return isinstance(content, list) and any(
        block["type"] not in known_types and ("text" in block or block.keys() >= {"id", "name"})
        for block in content
    )
