"""Convert a Pydantic AI history to chat messages, and back.

Pydantic AI reads state, loaded capabilities and discovered tools from the history that it sends.
Those parts are persistent: they are sent even after their message has been compacted.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic_ai import messages as ai

from ctxladder.core.redaction import TextFingerprint
from ctxladder.formats.chat import TOOL_OUTPUT_FIELD
from ctxladder.formats.json_values import Json
from ctxladder.hosts.frameworks.adapter import OutgoingMessage
from ctxladder.hosts.frameworks.content import count_identical_prefix, extract_text
from ctxladder.hosts.frameworks.pydantic_ai import parts, tool_content

_PROVIDER_COMPACTION_KEY = "provider-compaction"


class _Item(NamedTuple):
    """What one chat message is converted from: a whole response, or one part of a request."""

    value: Any
    request: ai.ModelRequest | None  # None for a response


class _PersistentItem(NamedTuple):
    chat_index: int  # of its chat message, or of the next one if it has none
    item: _Item
    key: Hashable  # only the latest item with a key persists; None for a bookkeeping part
    text: str = ""  # what it adds to every request


class PydanticTranscript:
    """A `Transcript` of `messages`. It reuses the conversion of the prefix that `previous` has."""

    def __init__(
        self, messages: Sequence[ai.ModelMessage], previous: "PydanticTranscript | None"
    ) -> None:
        self.chat_messages: list[Json] = []
        self._items: list[_Item] = []  # one for each chat message
        self._persistent_items: list[_PersistentItem] = []
        self._messages = list(messages)
        self._part_lists = list(map(attrgetter("parts"), messages))
        # Where each message starts in `chat_messages` and in `_persistent_items`.
        self._start_indexes: list[tuple[int, int]] = [(0, 0)]
        reused_count = self._reuse_prefix(previous) if previous else 0
        reply = find_last_reply(self._messages[:reused_count])
        for message in self._messages[reused_count:]:
            reply = message if isinstance(message, ai.ModelResponse) else reply
            self._append_message(message, reply)

    def list_persistent_texts(self) -> list[str]:
        """Return the texts that no compaction can remove. They count as part of the prompt."""
        return [*filter(None, {entry.key: entry.text for entry in self._persistent_items}.values())]

    def restore_messages(
        self, outgoing: Sequence[OutgoingMessage], fingerprints: Sequence[TextFingerprint]
    ) -> list[ai.ModelMessage]:
        messages: list[ai.ModelMessage] = []
        items = self._restore_items(outgoing, fingerprints)
        for _, group in groupby(items, lambda item: item.request is None):
            values, requests = zip(*group, strict=True)
            messages += [_replace_parts(requests[-1], list(values))] if requests[-1] else values
        return messages

    def _reuse_prefix(self, previous: "PydanticTranscript") -> int:
        """Copy the conversion of the unchanged messages, and return their count.

        Identity suffices: Pydantic AI replaces a message or its list of parts, and mutates neither.
        """
        count = min(len(self._messages), max(0, len(previous._messages) - 1))
        count = count_identical_prefix(self._messages, previous._messages, count)
        count = count_identical_prefix(self._part_lists, previous._part_lists, count)
        chat_count, persistent_count = previous._start_indexes[count]
        self.chat_messages = previous.chat_messages[:chat_count]
        self._items = previous._items[:chat_count]
        self._persistent_items = previous._persistent_items[:persistent_count]
        self._start_indexes = previous._start_indexes[: count + 1]
        return count

    def _append_message(self, message: ai.ModelMessage, reply: ai.ModelResponse) -> None:
        """Convert `message`. `reply` is the latest response up to and including it."""
        request = message if isinstance(message, ai.ModelRequest) else None
        values: Sequence[Any] = message.parts if request else [message]
        unmarked_indexes = tool_content.find_unmarked_content(reply, request) if request else set()
        for index, value in enumerate(values):
            is_leading = all(earlier["role"] == "system" for earlier in self.chat_messages)
            item, chat_message = _Item(value, request), parts.convert_value(value, is_leading)
            self._persistent_items += self._find_persistent_items(
                item, chat_message, reply, is_leading
            )
            if chat_message:
                timestamp = getattr(value, "timestamp", None)
                chat_message["index"] = len(self.chat_messages)
                chat_message["time"] = timestamp and timestamp.isoformat()
                if tool_content.is_marked(reply, value):
                    chat_message["name"] = "tool"
                # The latest state is always sent again, so no checkpoint may quote an older one.
                is_state = chat_message.get("name") == "harness" and _get_persistence_key(value)
                if index in unmarked_indexes or is_state:
                    chat_message[TOOL_OUTPUT_FIELD] = True
                self.chat_messages.append(chat_message)
                self._items.append(item)
        self._start_indexes.append((len(self.chat_messages), len(self._persistent_items)))

    def _find_persistent_items(
        self, item: _Item, chat_message: Json | None, reply: ai.ModelResponse, is_leading: bool
    ) -> Iterator[_PersistentItem]:
        index = len(self.chat_messages)
        if not chat_message:
            yield _PersistentItem(index, item, None)
        elif key := _get_persistence_key(item.value):
            text = "" if chat_message["role"] == "system" else extract_text(chat_message["content"])
            yield _PersistentItem(index, item, key, text)
        elif delta_part := _build_delta_part(item.value, reply):
            delta_item = _Item(delta_part, item.request or ai.ModelRequest([]))
            yield _PersistentItem(index, delta_item, (delta_part.part_kind, index))
        # A leading compaction replaces messages that the archive never had.
        if is_leading and (response := _extract_encrypted_compaction(item.value)):
            yield _PersistentItem(index, _Item(response, None), _PROVIDER_COMPACTION_KEY)

    def _restore_items(
        self, outgoing: Sequence[OutgoingMessage], fingerprints: Sequence[TextFingerprint]
    ) -> Iterator[_Item]:
        """Yield the items of `outgoing`, merged in order with the missing persistent items."""
        pending = self._list_missing_items(outgoing)
        persistent_ids = {id(entry.item) for entry in pending}
        request = ai.ModelRequest([])
        calls: list[Json] = []
        for message, source in outgoing:
            calls = message.get("tool_calls", calls)
            if source is None:
                # The provider ignores all that precedes its compaction, so that must come first.
                while any(entry.key == _PROVIDER_COMPACTION_KEY for entry in pending):
                    yield pending.pop().item
                value = parts.build_value(message, {c["id"]: c["function"]["name"] for c in calls})
                yield _Item(value, None if isinstance(value, ai.ModelResponse) else request)
                continue
            while pending and pending[-1].chat_index <= source["index"]:
                yield pending.pop().item
            item = self._items[source["index"]]
            request = item.request or request
            if message is source:
                yield item
            elif id(item) not in persistent_ids:
                value = parts.apply_edits(item.value, source, message)
                value = parts.redact_value(value, fingerprints) if fingerprints else value
                yield _Item(value, item.request)
        yield from (entry.item for entry in reversed(pending))

    def _list_missing_items(self, outgoing: Sequence[OutgoingMessage]) -> list[_PersistentItem]:
        """Return bookkeeping parts, and current state that `outgoing` lacks, in reverse order."""
        sent_indexes = {source["index"] for _, source in outgoing if source}
        unedited_indexes = {message["index"] for message, source in outgoing if message is source}
        latest_indexes = {entry.key: entry.chat_index for entry in self._persistent_items}

        def is_missing(entry: _PersistentItem) -> bool:
            indexes = sent_indexes if entry.key == _PROVIDER_COMPACTION_KEY else unedited_indexes
            return latest_indexes[entry.key] == entry.chat_index and entry.chat_index not in indexes

        return [e for e in reversed(self._persistent_items) if not e.key or is_missing(e)]


def find_last_reply(messages: Sequence[ai.ModelMessage]) -> ai.ModelResponse:
    """Return the last response in `messages`, or an empty one if there is none."""
    replies = (message for message in reversed(messages) if isinstance(message, ai.ModelResponse))
    return next(replies, None) or ai.ModelResponse([])


def _replace_parts(request: ai.ModelRequest, new_parts: list[Any]) -> ai.ModelRequest:
    count = len(new_parts)
    is_same = len(request.parts) == count == count_identical_prefix(new_parts, request.parts, count)
    return request if is_same else replace(request, parts=new_parts)


def _get_persistence_key(part: Any) -> Hashable:
    """Return a key if Pydantic AI guarantees that the model sees the latest part with it."""
    match part:
        case ai.StatePart():
            return part.kind, part.key
        case ai.CapabilityPart(compaction_survival=ai.CompactionSurvival(keep_latest_by=names)):
            return part.kind, *(getattr(part, name, None) for name in names)
        case ai.InstructionDeltaPart():
            return part.part_kind, str(part.id)
        case ai.SystemPromptPart(context_id=str(context_id), scope="conversation"):
            return part.part_kind, context_id
    return None


def _build_delta_part(value: Any, reply: ai.ModelResponse) -> Any:
    """Return a part that records the capabilities or tools that `value` loaded, or None."""
    if isinstance(value, ai.LoadCapabilityReturnPart):
        calls = (call for call in reply.tool_calls if call.tool_call_id == value.tool_call_id)
        loaded_ids = [name for call in calls if (name := getattr(call, "capability_id", None))]
        return ai.CapabilityLoadDeltaPart(loaded=loaded_ids) if loaded_ids else None
    result_types = ai.ToolSearchReturnPart | ai.NativeToolSearchReturnPart
    results = (part for part in getattr(value, "parts", [value]) if isinstance(part, result_types))
    tool_names = [tool["name"] for result in results for tool in result.discovered_tools]
    return ai.ToolAvailabilityDeltaPart(tools_added=tool_names) if tool_names else None


def _extract_encrypted_compaction(value: Any) -> ai.ModelResponse | None:
    """Return the response `value` with only its last encrypted compaction part, or None."""
    response_parts = value.parts if isinstance(value, ai.ModelResponse) else ()
    compactions = [p for p in response_parts if isinstance(p, ai.CompactionPart) and not p.content]
    return replace(value, parts=compactions[-1:]) if compactions else None
