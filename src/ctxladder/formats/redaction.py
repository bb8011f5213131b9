"""Replacing forgotten text in a message of any supported format, keeping it valid."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

from ctxladder.core.redaction import (
    REDACTION_MARKER,
    TextFingerprint,
    encode_text,
    find_spans,
    redact_text,
)
from ctxladder.formats.chat import ChatMessage, read_message
from ctxladder.formats.json_values import dump_json

# Enumerations, identifiers that pair calls with results, and opaque data that a provider verifies.
_PROTOCOL_FIELDS = frozenset(
    "role type id call_id tool_call_id tool_use_id approval_request_id"
    " media_type signature encrypted_content cache_control time index".split()
)
# These hold an enumeration in some objects, and free text in others, such as an error.
_ENUMERATION_FIELDS = frozenset(("status", "phase", "detail", "format"))
_ENUMERATION_VALUE = re.compile(r"[a-z_]{1,20}|mp3|pcm16")
# Any key may occur in these.
_USER_DATA_FIELDS = frozenset(("input", "arguments", "metadata", "json", "env"))
_BASE64 = re.compile(r"(?:data:[\w.+/-]+;base64,)?[A-Za-z0-9+/]{64,}={0,2}")
_BINARY_FIELDS = frozenset(("data", "url", "image_url", "file_data", "result"))
_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*')
_JSON_SEPARATOR = re.compile(r'(?<=")([:,]) ?|([:,]) ?(?=")')
_MAX_SUBSETS = 30  # all subsets of five texts in one message
_NAME_MARKER = REDACTION_MARKER.strip("[]")  # providers restrict the characters of a name


def list_spellings(text: str) -> set[str]:
    """Return `text` and the forms that it takes in a JSON string, such as a tool's output.

    A piece of JSON is also returned with and without a space after each separator.
    """
    texts = {text, *(_JSON_SEPARATOR.sub(rf"\1\2{space}", text) for space in ("", " "))}
    return texts | {
        json.dumps(each, ensure_ascii=is_ascii)[1:-1]
        for each in texts
        for is_ascii in (False, True)
    }


def get_common_substring(text: str) -> str:
    """Return a piece of `text` that all its spellings have, however their JSON is nested."""
    pieces: list[str] = _JSON_SEPARATOR.sub('"', text).split('"')
    return max(pieces, key=len)


def redact_message(message: ChatMessage, fingerprints: Collection[TextFingerprint]) -> ChatMessage:
    """Return `message` without the forgotten texts, or `message` itself if it has none."""
    if not fingerprints:
        return message
    raw = redact_json(message.raw, fingerprints)
    if raw == message.raw:
        return message
    return replace(
        read_message(raw, "a redacted message"),
        original_digest=message.digest,
        partial_digests=_compute_partial_digests(message, fingerprints),
    )


def redact_json(value: Any, fingerprints: Collection[TextFingerprint]) -> Any:
    """Return a copy of a message, or a part of one, without the forgotten texts."""
    if isinstance(value, list):
        return [redact_json(item, fingerprints) for item in value]
    if isinstance(value, dict):
        is_text = value.get("type") == "text"  # such as a document's source, whose `data` is text
        return {key: _redact_field(key, item, fingerprints, is_text) for key, item in value.items()}
    return redact_text(value, fingerprints) if isinstance(value, str) else value


def _compute_partial_digests(
    message: ChatMessage, fingerprints: Collection[TextFingerprint]
) -> tuple[bytes, ...]:
    """Return the digests that `message` had when only some of its texts were forgotten.

    Those are normally the oldest of `fingerprints`, but a fork can inherit older ones later.
    """
    matching = [each for each in fingerprints if redact_json(message.raw, [each]) != message.raw]
    matching.sort(key=lambda fingerprint: fingerprint.salt)
    sizes = range(1, len(matching))
    subsets = (subset for size in sizes for subset in combinations(matching, size))
    prefixes = (tuple(matching[:size]) for size in sizes)
    return tuple(
        read_message(redact_json(message.raw, subset), "a redacted message").digest
        for subset in dict.fromkeys((*prefixes, *islice(subsets, _MAX_SUBSETS)))
    )


def _redact_field(
    key: str, value: Any, fingerprints: Collection[TextFingerprint], is_text: bool
) -> Any:
    if key in _PROTOCOL_FIELDS:
        return value
    if not isinstance(value, str):
        redact = _redact_user_data if key in _USER_DATA_FIELDS else redact_json
        return redact(value, fingerprints)
    if key in _ENUMERATION_FIELDS and _ENUMERATION_VALUE.fullmatch(value):
        return value
    if key in _BINARY_FIELDS and not is_text and _BASE64.fullmatch(value):
        return value
    if key == "arguments":
        return _redact_arguments(value, fingerprints)
    return redact_text(value, fingerprints, _NAME_MARKER if key == "name" else REDACTION_MARKER)


def _redact_arguments(arguments: str, fingerprints: Collection[TextFingerprint]) -> str:
    try:
        json.loads(arguments)
    except (ValueError, RecursionError):
        return redact_text(arguments, fingerprints)
    return _redact_json_text(arguments, fingerprints)


def _redact_user_data(value: Any, fingerprints: Collection[TextFingerprint]) -> Any:
    return json.loads(_redact_json_text(dump_json(value), fingerprints))


def _redact_json_text(text: str, fingerprints: Collection[TextFingerprint]) -> str:
    """Redact each key, string and number of the valid JSON `text`, so that it remains valid.

    A redacted number becomes a string. If a forgotten text includes JSON syntax, as in
    `"password": "x"`, each key or value that it overlaps is replaced whole.
    """
    data = encode_text(text)
    spans = find_spans(data, fingerprints)

    def redact_token(token: re.Match[bytes]) -> bytes:
        source = token[0].decode(errors="surrogatepass")
        is_string = source.startswith('"')
        value = json.loads(source) if is_string else source
        redacted = redact_text(value, fingerprints)
        start, stop = token.start() + is_string, token.end() - is_string
        overlapping = spans[bisect_right(stops, start) : bisect_left(starts, stop)]
        if any(span_start < start or span_stop > stop for span_start, span_stop in overlapping):
            redacted = REDACTION_MARKER
        return token[0] if redacted == value else encode_text(dump_json(redacted))

    starts, stops = [start for start, _ in spans], [stop for _, stop in spans]
    return _JSON_TOKEN.sub(redact_token, data).decode(errors="surrogatepass")
