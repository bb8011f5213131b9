"""Parsing a request into its fixed prompt and its conversation, reusing earlier results."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import compress, count, takewhile
from operator import is_not, ne
from typing import Any

from ctxladder.core.errors import InputError
from ctxladder.core.messages import hash_prefix
from ctxladder.core.redaction import TextFingerprint
from ctxladder.core.view import View
from ctxladder.formats.chat import ChatMessage, read_message, render_message
from ctxladder.formats.json_values import Json, copy_json
from ctxladder.formats.redaction import redact_message
from ctxladder.formats.request import RequestEnvelope, read_envelope


@dataclass(frozen=True)
class OmittedPrefix:
    """Stands in a list of messages, after the system prompt, for compacted originals.

    A host that has a long history passes this so that neither side parses those messages.
    """

    message_count: int
    prefix_hash: bytes  # of the last omitted message
    cache_marker: Json | None = None  # the first among the omitted messages
    retained_messages: dict[int, Json] = field(default_factory=dict)  # still in view, by index

    def hides_visible_message(self, view: View) -> bool:
        """A visible message must be sent as the caller now has it, so it cannot be omitted."""
        missing = (index for index in view.retained_indexes if index not in self.retained_messages)
        return self.message_count > min((view.cut, *missing))


class OmissionError(Exception):
    """The archive cannot supply an `OmittedPrefix`. Repeat the call with the whole history."""


@dataclass(frozen=True)
class Request:
    envelope: RequestEnvelope
    fields: Json  # all except the messages, ready to send
    system_messages: list[Json]  # the leading ones, ready to send
    omitted_prefix: OmittedPrefix | None
    messages: Sequence[Any]  # after those, as the caller gave them
    fixed_tokens: int  # of the system prompt and tools
    system_digest: bytes
    window_tokens: int  # as the host knows it, or 0
    has_immutable_messages: bool = False  # the caller never changes one in place

    @property
    def first_index(self) -> int:
        """The index of `messages[0]` in the caller's whole list, for error messages."""
        omitted_count = self.omitted_prefix.message_count if self.omitted_prefix else 0
        return len(self.system_messages) + omitted_count


class MessageParser:
    """Parses a list of messages that is mostly equal to the previous one.

    It compares with private copies, so it detects a message that the caller changed in place.
    """

    def __init__(self, fingerprints: Collection[TextFingerprint] = ()) -> None:
        """The texts of `fingerprints` are redacted from each message."""
        self.messages: list[ChatMessage] = []
        self.marker_indexes: set[int] = set()  # of the messages that have a cache marker
        self.sanitized_indexes: set[int] = set()  # of the messages with unpaired surrogates
        self._fingerprints = fingerprints
        self._copies: list[Any] = []
        self._immutable_inputs: Sequence[Any] = ()  # of the previous call, if it had such inputs

    def parse_messages(
        self, inputs: Sequence[Any], first_index: int = 0, is_immutable: bool = False
    ) -> list[int]:
        """Update `messages` and return the indexes that changed. An error changes nothing.

        With `is_immutable`, an object that the previous call had at the same index is unchanged.
        """
        copies, known_count = self._copies, len(self._copies)
        parsed = {}
        differences = map(ne, inputs, copies)
        if is_immutable and self._immutable_inputs:
            differences = map(is_not, inputs, self._immutable_inputs)
        for index in (*compress(count(), differences), *range(known_count, len(inputs))):
            json_path = f"messages[{first_index + index}]"
            copy = copy_json(inputs[index], json_path)
            if index >= known_count or copy != copies[index]:
                parsed[index] = read_message(copy, json_path)
        del self.messages[len(inputs) :], copies[len(inputs) :]
        self._immutable_inputs = tuple(inputs) if is_immutable else ()
        for index, message in parsed.items():
            self.messages[index : index + 1] = [redact_message(message, self._fingerprints)]
            copies[index : index + 1] = [message.raw]
        candidates = {
            index: self.messages[index]
            for index in (*self.marker_indexes, *self.sanitized_indexes, *parsed)
            if index < len(inputs)
        }
        self.marker_indexes = {index for index, m in candidates.items() if m.cache_marker}
        self.sanitized_indexes = {index for index, m in candidates.items() if m.sanitized}
        return list(parsed)


class RequestParser:
    """Parses request bodies, and measures the fixed prompt only when it changes."""

    def __init__(self, default_model: str = "") -> None:
        self._default_model = default_model
        self._system_parser = MessageParser()
        self._fields: Json | None = None
        self._envelope = self._empty_envelope = read_envelope({}, default_model)

    def parse_request(
        self, body: Mapping[str, Any], window_tokens: int = 0, has_immutable_messages: bool = False
    ) -> Request:
        system_inputs, messages = _split_messages(body)
        fields = {name: value for name, value in body.items() if name != "messages"}
        if fields and fields != self._fields:  # a history between steps must not evict the tools
            copy = copy_json(fields, "the request")
            self._envelope, self._fields = read_envelope(copy, self._default_model), copy
        envelope = self._envelope if fields else self._empty_envelope
        if fields and envelope.fields != self._fields:
            fields = copy_json(envelope.fields, "the request")
        self._system_parser.parse_messages(system_inputs)
        parsed_system = self._system_parser.messages
        system_messages = [
            render_message(message, {}, False) if message.sanitized else raw
            for message, raw in zip(parsed_system, system_inputs, strict=True)
        ]
        omitted_prefix = None
        if messages and isinstance(messages[0], OmittedPrefix):
            omitted_prefix, messages = messages[0], messages[1:]
        return Request(
            envelope,
            fields,
            system_messages,
            omitted_prefix,
            messages,
            fixed_tokens=envelope.fixed_tokens + sum(message.tokens for message in parsed_system),
            system_digest=reduce(hash_prefix, parsed_system, envelope.system_digest),
            window_tokens=window_tokens,
            has_immutable_messages=has_immutable_messages,
        )


def parse_conversation(request: Request) -> list[ChatMessage]:
    """Parse the messages after the system prompt, without a cache or redaction."""
    parser = MessageParser()
    parser.parse_messages(request.messages, request.first_index)
    return parser.messages


def is_system_message(message: Any) -> bool:
    return isinstance(message, Mapping) and message.get("role") in ("system", "developer")


def _split_messages(body: Mapping[str, Any]) -> tuple[list[Any], Sequence[Any]]:
    """Return the leading system messages, and the rest."""
    messages = body.get("messages") if isinstance(body, Mapping) else None
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("no messages: expected a list of at least one")
    system_messages = list(takewhile(is_system_message, messages))
    return system_messages, messages[len(system_messages) :]
