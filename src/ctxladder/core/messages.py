"""The message type that every format is parsed into, its hashes, and references to it."""

import hashlib
import json
import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

from ctxladder.core.errors import InputError
from ctxladder.core.text import strip_system_reminders
from ctxladder.core.tokens import estimate_tokens

# What a provider adds around each message, and around each call or result in it.
MESSAGE_OVERHEAD_TOKENS = 4
TOOL_OVERHEAD_TOKENS = 8
SCAN_BATCH_SIZE = 500  # messages that a scan takes at a time, since a log need not be in memory
HOST_STATE_NAME = "host-state"  # names a message that its host regenerates, so it is not extracted


class Role(StrEnum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class PartKind(StrEnum):
    TEXT = "text"
    CALL = "call"  # `text` holds the arguments
    RESULT = "result"
    MEDIA = "media"  # an image, a document, or a block that is not understood


class InjectionKind(StrEnum):
    """Text in the user's role that a program wrote."""

    CONTEXT = "context"  # instructions or state, which are never recalled
    OUTPUT = "output"  # a tool's
    ATTACHMENT = "attachment"  # files and reminders that a client adds, which only recall reads


@dataclass(frozen=True, slots=True)
class Segment:
    """A range of a part's text that has one origin."""

    start: int
    stop: int
    injected: InjectionKind | None = None
    tag: str = ""  # the element in which the client has enclosed the user's text

    def get_prose(self, text: str) -> str:
        """This range of `text`, without the enclosing `tag`."""
        prose = text[self.start : self.stop]
        if self.tag:
            return prose.strip().removeprefix(f"<{self.tag}>").removesuffix(f"</{self.tag}>")
        return prose


@dataclass
class Part:
    kind: PartKind
    text: str
    media_tokens: int = 0
    media_id: str = ""  # identifies content that `text` does not show
    name: str = ""  # the tool called, or the kind of media
    call_id: str = ""
    failed: bool = False
    is_immutable: bool = False  # the provider wrote it, and accepts it only unchanged
    injected: InjectionKind | None = None
    segments: tuple[Segment, ...] = ()  # cover `text` if only some of it is the user's
    # What `Message.digest` hashes instead of `media_id` and `text`, for media that stored digests
    # cover in its serialized form.
    digest_override: tuple[str, str] | None = None
    image_count: int = 0  # including documents, which Anthropic counts toward the same limit
    requires_image: bool = False  # its stub is sent as a blank image
    media_bytes: int = 0  # of its media's base64 data or URLs

    def get_digest_content(self) -> tuple[str, str]:
        """Return the media id and the text that `Message.digest` hashes."""
        return self.digest_override or (self.media_id, self.text)

    def get_segments(self) -> tuple[Segment, ...]:
        return self.segments or (Segment(0, len(self.text), self.injected),)

    @cached_property
    def tokens(self) -> int:
        return estimate_tokens(self.text) + self.media_tokens


@dataclass(frozen=True, slots=True)
class ProviderState:
    """The effects of a message on later requests. They are not part of its digest."""

    setting_keys: tuple[str, ...] = ()  # a later message with the same key supersedes each
    loaded_tools: tuple[str, ...] = ()  # identify the deferred tools that it loads
    running_call_ids: tuple[str, ...] = ()  # calls that stay open after their result here
    has_sources: bool = False  # documents or search results, which a citation can index
    has_citations: bool = False  # that refer to a source by index


NO_PROVIDER_STATE = ProviderState()


@dataclass(frozen=True, eq=False)
class Message:
    role: Role
    parts: tuple[Part, ...]
    name: str = ""
    reasoning_tokens: int = 0  # sent back whole for as long as the message is
    signed_tokens: int = 0  # signed thinking, which an earlier edit invalidates
    forgotten: bool = False  # a placeholder for an original
    raw: Any = None  # the original, as JSON values
    original_digest: bytes = b""  # the digest before a forgotten text was redacted, if one was
    provider_state: ProviderState = NO_PROVIDER_STATE

    @cached_property
    def tokens(self) -> int:
        tool_parts = [part for part in self.parts if part.kind in (PartKind.CALL, PartKind.RESULT)]
        overhead_tokens = MESSAGE_OVERHEAD_TOKENS + sum(
            TOOL_OVERHEAD_TOKENS + len(part.name) // 4 for part in tool_parts
        )
        overhead_tokens += estimate_tokens(self.name)
        thinking_tokens = self.reasoning_tokens + self.signed_tokens
        return overhead_tokens + thinking_tokens + sum(part.tokens for part in self.parts)

    @cached_property
    def byte_count(self) -> int:
        """The size of the original as ASCII JSON, which is the largest usual serialization."""
        return len(json.dumps(self.raw))

    @cached_property
    def digest(self) -> bytes:
        """A hash of role, content and calls, without cache markers, reasoning or other fields."""
        digest = hashlib.sha256(f"{self.role}:{len(self.name)}:{self.name}".encode())
        for part in self.parts:
            for field in (part.kind, part.name, part.call_id, *part.get_digest_content()):
                digest.update(f"{len(field)}:{field}".encode())
        return digest.digest()[:16]

    @cached_property
    def authored_text(self) -> str:
        """The text that its author wrote, without calls, results or what a client has added."""
        text = "\n".join(
            segment.get_prose(part.text)
            for part in self.get_parts(PartKind.TEXT)
            for segment in part.get_segments()
            if not segment.injected
        )
        return (text if self.role is Role.USER else strip_system_reminders(text)).strip()

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.text)

    @property
    def has_user_text(self) -> bool:
        """Whether it contains text that the user wrote."""
        return self.role is Role.USER and bool(self.authored_text)

    def get_parts(self, kind: PartKind) -> list[Part]:
        return [part for part in self.parts if part.kind is kind]


def hash_prefix(prefix_hash: bytes, message: Message) -> bytes:
    """Return the hash that identifies `message` together with the history `prefix_hash`."""
    return hash_digest(prefix_hash, message.digest)


def hash_digest(prefix_hash: bytes, digest: bytes) -> bytes:
    """Return the prefix hash of a message with `digest` that follows `prefix_hash`."""
    return hashlib.sha256(prefix_hash + digest).digest()[:16]


def format_reference(index: int) -> str:
    """Return how checkpoints and reports refer to the message at `index`: `#1` for the first."""
    return f"#{index + 1}"


def format_span_reference(start: int, stop: int) -> str:
    return f"{format_reference(start)}-{format_reference(stop - 1)}"


def parse_reference(text: str, message_count: int) -> range:
    """Return the indexes that `#12` or `#12-#30` refers to, or raise `InputError`."""
    match = re.fullmatch(r"\W*(\d{1,9})(?:\s*(?:-|–|to)\s*#?(\d{1,9}))?\W*", text)
    if not match:
        raise InputError(f"{text[:40]!r} is not a reference such as #12 or #12-#30")
    first, last = int(match[1]), int(match[2] or match[1])
    if not 1 <= first <= last <= message_count:
        raise InputError(
            f"there is no {text.strip()}: the conversation has {message_count} messages"
        )
    return range(first - 1, last)
