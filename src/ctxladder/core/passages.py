"""Converting a message to plain text, and splitting that into the passages that recall returns."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from msgspec import Struct

from ctxladder.core.messages import InjectionKind, Message, Part, PartKind, Role
from ctxladder.core.text import RECALL_TAG, replace_lone_surrogates

MAX_UNSPLIT_BYTES = 900  # a shorter part is one passage
TARGET_PASSAGE_BYTES = 500
MAX_TYPED_CHARACTERS = 2500  # a longer user message counts as pasted

_SPLIT_PATTERNS = (
    re.compile(r"\n\n"),
    re.compile(r"\n|[.!?] |[。！？]"),
    re.compile(r"[ ,，；、]"),
)
# What a client adds to a message or to a tool result, as instructions or as its own state.
_REMINDER = re.compile(r"<(system[-_]reminder|environment_details|reminderInstructions)>")
_QUESTION = re.compile(r"[^.!。！\n]*[?？]")


class PassageKind(IntEnum):
    """The author and form of a passage. It takes three bits of a passage's key."""

    STATEMENT = 0  # the user's
    QUESTION = 1  # the user's, with no statement
    ANSWER = 2
    CALL = 3
    OUTPUT = 4
    NAMED_SPEAKER = 5  # in the assistant's role, but a speaker with a name
    PASTE = 6  # the user's, in a text over MAX_TYPED_CHARACTERS


TOOL_PASSAGE_KINDS = (PassageKind.CALL, PassageKind.OUTPUT)


@dataclass(frozen=True, slots=True)
class Span:
    """A range of characters in a `MessageText`, and the role of its author."""

    start: int
    stop: int
    role: str


class Passage(Struct, frozen=True, cache_hash=True, array_like=True, gc=False):
    """A span of a message, as the search index stores it."""

    key: int
    message_index: int
    start: int
    stop: int
    role: str
    size_bytes: int
    speaker: str
    prefix_hash: bytes  # of its message

    @property
    def span(self) -> Span:
        return Span(self.start, self.stop, self.role)

    def is_on_branch(self, prefix_hashes: Sequence[bytes]) -> bool:
        index = self.message_index
        return index < len(prefix_hashes) and prefix_hashes[index] == self.prefix_hash


@dataclass(frozen=True)
class MessageText:
    text: str
    parts: tuple[tuple[Span, Part], ...]


def extract_message_text(message: Message) -> MessageText:
    """Join the text and results of `message`, and each call with its arguments unescaped."""
    texts, parts, start = [], [], 0
    for part in message.parts:
        is_call = part.kind is PartKind.CALL
        if text := _format_call(part) if is_call else part.text or _format_media_label(part):
            texts.append(text)
            offset = start
            for piece in _split_by_origin(part):
                role = "host" if piece.injected else message.role
                stop = offset + len(piece.text if part.segments else text)
                parts.append(
                    (Span(offset, stop, Role.TOOL if part.kind is PartKind.RESULT else role), piece)
                )
                offset = stop
            start += len(text) + 1
    return MessageText("\n".join(texts), tuple(parts))


def split_passages(
    message: Message, message_text: MessageText
) -> Iterator[tuple[Span, PassageKind, Part]]:
    """Yield passages, except of system text, injected context, reminders and recall's output."""
    if message.role is Role.SYSTEM or message.forgotten:
        return
    for span, part in message_text.parts:
        if part.injected is InjectionKind.CONTEXT or part.text.startswith(RECALL_TAG):
            continue
        text = message_text.text
        is_call = part.kind is PartKind.CALL
        for bounds in [(span.start, span.stop)] if is_call else _skip_reminders(text, span):
            for start, stop in _split_range(text, *bounds):
                kind = _classify_passage(message, part, text[start:stop])
                yield Span(start, stop, span.role), kind, part


def _skip_reminders(text: str, span: Span) -> Iterator[tuple[int, int]]:
    """Yield the non-empty ranges of `span` that are outside `_REMINDER` elements."""
    start = span.start
    while opening := _REMINDER.search(text, start, span.stop):
        closing_tag = f"</{opening[1]}>"
        if (closing_start := text.find(closing_tag, opening.end(), span.stop)) < 0:
            break
        if text[start : opening.start()].strip():
            yield start, opening.start()
        start = closing_start + len(closing_tag)
    if text[start : span.stop].strip():
        yield start, span.stop


def _split_by_origin(part: Part) -> list[Part]:
    """One part for each of `part.segments`, or `part` itself if it has none."""
    return [
        replace(part, text=part.text[each.start : each.stop], injected=each.injected, segments=())
        for each in part.segments
    ] or [part]


def _format_media_label(part: Part) -> str:
    return f"[{part.name or 'attachment'}]" if part.media_id else ""


def _format_call(call: Part) -> str:
    try:
        return replace_lone_surrogates(
            "\n".join([f"calls {call.name}", *_format_arguments("", json.loads(call.text))])
        )
    except (ValueError, RecursionError):
        return f"calls {call.name}\n{call.text}"


def _format_arguments(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _format_arguments(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _format_arguments(name, item)
    else:
        text = value if isinstance(value, str) else json.dumps(value)
        yield f"{name}:\n{text}" if "\n" in text else f"{name}: {text}"


def _classify_passage(message: Message, part: Part, text: str) -> PassageKind:
    if part.kind is PartKind.CALL:
        return PassageKind.CALL
    if part.kind is not PartKind.TEXT or part.injected:
        return PassageKind.OUTPUT
    if message.role is Role.ASSISTANT:
        return PassageKind.NAMED_SPEAKER if message.name else PassageKind.ANSWER
    if len(part.text) > MAX_TYPED_CHARACTERS:
        return PassageKind.PASTE
    is_only_question = len(text) < 200 and _QUESTION.fullmatch(text.strip())
    return PassageKind.QUESTION if is_only_question else PassageKind.STATEMENT


def _split_range(text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yield ranges that cover `start` to `stop`, each ending at a break near the target size."""
    sample = text[start : min(stop, start + 4000)]
    bytes_per_character = len(sample.encode()) / len(sample)
    max_length = int(MAX_UNSPLIT_BYTES / bytes_per_character)
    target_length = int(TARGET_PASSAGE_BYTES / bytes_per_character)
    while stop - start > max_length:
        low, high = start + target_length * 2 // 3, start + target_length * 4 // 3
        matches = (pattern.search(text, low, high) for pattern in _SPLIT_PATTERNS)
        end = next((match.end() for match in matches if match), high)
        yield start, end
        start, max_length = end, target_length * 3 // 2
    yield start, stop
