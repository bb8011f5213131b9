"""Parsing and hashing only the part of a request that differs from recent requests.

A `BodyLayout` locates the history items in a body's bytes, a `ParsedRequest` decodes them on
demand, and a `RequestHashChain` has their prefix hashes. Cached values affect only the cost of
each function, never its result.
"""

import json
import re
import secrets
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress, count, islice, pairwise, takewhile
from operator import ne
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from ctxladder.api.host import OmittedPrefix, is_system_message
from ctxladder.core.errors import InputError
from ctxladder.core.messages import SCAN_BATCH_SIZE, hash_prefix
from ctxladder.core.view import View
from ctxladder.formats.api_formats import ApiFormat
from ctxladder.formats.chat import read_message
from ctxladder.formats.compression import MAGIC_BYTES_BY_ENCODING, open_decompressed
from ctxladder.formats.json_values import Json

BLOCK_BYTES = 8192  # covered by one block hash
_BLOCK_HASH_SEED = secrets.randbits(64)
_SENTINEL_ITEM = b'"%b"' % secrets.token_hex(16).encode()  # no client can have sent it
_SEPARATOR = re.compile(rb"[\s,]*")


def decode_json(data: bytes) -> Any:
    """Decode a body or a part of one. Raises `InputError` if `data` is not JSON."""
    try:
        try:
            return msgspec.json.decode(data)
        except ValueError:
            return json.loads(data)  # slower, but accepts unpaired surrogates
    except (ValueError, RecursionError):
        raise InputError("the body is not JSON") from None


def encode_json(value: Any) -> bytes:
    """Encode what `decode_json` has returned."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value).encode()  # escapes unpaired surrogates


def decompress_body(data: bytes, encoding: str, max_bytes: int) -> bytes:
    """Decompress at most `max_bytes` + 1 bytes, so that the caller can detect a larger body."""
    if encoding in ("", "identity"):
        return data
    if encoding not in MAGIC_BYTES_BY_ENCODING:
        raise InputError(f"the body's encoding, {encoding[:20]!r}, is neither gzip nor zstd")
    try:
        with open_decompressed(data, encoding) as stream:
            return stream.read(max_bytes + 1)
    except InputError:
        raise InputError(f"the body is not valid {encoding}") from None


@dataclass(frozen=True)
class BodyLayout:
    """The byte offsets of a body's history items. It contains none of the conversation's text."""

    head: bytes = b""  # the bytes before the first item that is not a system message
    system_item_count: int = 0
    block_hashes: Sequence[bytes] = ()  # of the bytes after `head`
    end_offsets: "array[int]" = field(default_factory=lambda: array("q"))  # relative to those bytes

    def count_shared_items(self, block_hashes: Sequence[bytes]) -> int:
        """Return how many of the items are also at the start of a body with `block_hashes`."""
        unequal_indexes = compress(count(), map(ne, block_hashes, self.block_hashes))
        shared_count = next(unequal_indexes, min(len(block_hashes), len(self.block_hashes)))
        return bisect_right(self.end_offsets, BLOCK_BYTES * shared_count)

    def iterate_item_bytes(self, data: bytes, start_index: int) -> Iterator[bytes]:
        base, end_offsets = len(self.head), self.end_offsets
        for index in range(start_index, len(end_offsets)):
            start = _skip_separator(data, base + (end_offsets[index - 1] if index else 0))
            yield data[start : base + end_offsets[index]]

    def remove_items(self, data: bytes) -> bytes:
        """Return `data` with one null instead of the items after the system messages."""
        return b"%bnull%b" % (self.head, data[len(self.head) + self.end_offsets[-1] :])


@dataclass(frozen=True)
class ParsedRequest:
    """A request whose history items are decoded on demand."""

    api_format: ApiFormat
    byte_count: int
    fields: Json
    system_messages: list[Any]
    layout: BodyLayout  # empty if the whole body had to be decoded at once
    iterate_items: Callable[[int], Iterable[Any]]  # after the system messages, from an index on

    def iterate_messages(self, item_index: int) -> Iterator[tuple[Any, int]]:
        """Yield each message from `item_index` on, with the index after its last item."""
        return self.api_format.iter_messages(self.iterate_items(item_index), item_index)


@dataclass(frozen=True)
class RequestHashChain:
    """A request's prefix hashes, and its last messages as the objects first decoded for them."""

    api_format: ApiFormat | None = None
    layout: BodyLayout = field(default_factory=BodyLayout)
    prefix_hashes: list[bytes] = field(default_factory=list)
    item_stops: "array[int]" = field(default_factory=lambda: array("q"))  # one for each message
    reply_indexes: "array[int]" = field(default_factory=lambda: array("q"))
    cache_markers: dict[int, Json] = field(default_factory=dict)  # by message index
    tail_messages: Sequence[Any] = ()

    @property
    def tail_start(self) -> int:
        """The index of the first of `tail_messages`."""
        return len(self.prefix_hashes) - len(self.tail_messages)

    @property
    def omitted_bytes(self) -> int:
        """The encoded size of the messages before the tail."""
        end_offsets, start = self.layout.end_offsets, self.tail_start
        return end_offsets[self.item_stops[start - 1] - 1] if start and end_offsets else 0

    def starts_with(self, other: "RequestHashChain") -> bool:
        """Return whether `other` is a non-empty prefix of this chain."""
        length = len(other.prefix_hashes)
        return length > 0 and self.prefix_hashes[length - 1 : length] == other.prefix_hashes[-1:]

    def resize_tail(self, start: int, parsed: ParsedRequest) -> "RequestHashChain":
        """Return a copy whose tail begins at the message index `start`."""
        if (missing_count := self.tail_start - start) <= 0:
            return replace(self, tail_messages=self.tail_messages[-missing_count:])
        missing_messages = islice(self._decode_messages(start, parsed), missing_count)
        return replace(self, tail_messages=[*missing_messages, *self.tail_messages])

    def find_first_required_index(self, view: View) -> int:
        """Return the index of the first message that cannot be omitted under `view`.

        The engine needs the position of a retained message's cache marker among the others.
        """
        return min((view.cut, *(i for i in view.retained_indexes if i in self.cache_markers)))

    def build_engine_input(
        self, retained_indexes: Sequence[int], parsed: ParsedRequest
    ) -> list[Any]:
        """Return the tail, preceded by an `OmittedPrefix` for any messages before it."""
        if not (start := self.tail_start):
            return list(self.tail_messages)
        marker = next((each for index, each in self.cache_markers.items() if index < start), None)
        retained_messages = {
            index: next(self._decode_messages(index, parsed))
            for index in retained_indexes
            if index < start
        }
        prefix = OmittedPrefix(start, self.prefix_hashes[start - 1], marker, retained_messages)
        return [prefix, *self.tail_messages]

    def _decode_messages(self, start: int, parsed: ParsedRequest) -> Iterator[Any]:
        item_index = self.item_stops[start - 1] if start else 0
        return (message for message, _ in parsed.iterate_messages(item_index))


def parse_request(
    data: bytes, api_format: ApiFormat, cached_layouts: Sequence[BodyLayout]
) -> ParsedRequest:
    """Parse the body `data`. Raises `InputError` or `ServerSideHistoryError`."""
    history_field = api_format.history_field
    layout = _compute_layout(data, history_field, cached_layouts)
    body = _decode_object(layout.remove_items(data)) if layout else None
    # The layout may describe an equal list that occurs earlier in the body.
    if not (layout and body and body[history_field][layout.system_item_count :] == [None]):
        layout, body = None, _decode_object(data)
    fields, items = api_format.read_fields(body), api_format.read_items(body)
    system_items = list(takewhile(is_system_message, items))
    system_messages = [message for message, _ in api_format.iter_messages(system_items)]

    def iterate_items(start: int) -> Iterable[Any]:
        if layout:
            return map(decode_json, layout.iterate_item_bytes(data, start))
        return items[len(system_items) + start :]

    return ParsedRequest(
        api_format, len(data), fields, system_messages, layout or BodyLayout(), iterate_items
    )


def build_hash_chain(
    parsed: ParsedRequest, hash_seed: bytes, cached_chains: Iterable[RequestHashChain]
) -> RequestHashChain:
    """Hash the messages of `parsed`. `cached_chains` must have the same `hash_seed`."""
    candidates = (
        (chain.layout.count_shared_items(parsed.layout.block_hashes), chain)
        for chain in cached_chains
        if chain.api_format is parsed.api_format
    )
    shared_item_count, cached = max(
        candidates, key=lambda pair: pair[0], default=(0, RequestHashChain())
    )
    # The item after the shared ones may belong to the last shared message.
    reused_count = bisect_right(cached.item_stops, shared_item_count - 1)
    cached_hashes, cached_tail, tail_start = (
        cached.prefix_hashes,
        cached.tail_messages,
        cached.tail_start,
    )
    hashes, item_stops = cached_hashes[:reused_count], cached.item_stops[:reused_count]
    reply_indexes = cached.reply_indexes[: bisect_left(cached.reply_indexes, reused_count)]
    markers = {index: each for index, each in cached.cache_markers.items() if index < reused_count}
    tail = deque(
        cached_tail[: max(0, reused_count - tail_start)], maxlen=len(cached_tail) + SCAN_BATCH_SIZE
    )
    new_messages = parsed.iterate_messages(item_stops[-1] if reused_count else 0)
    for index, (message, item_stop) in enumerate(new_messages, reused_count):
        previous_hash = hashes[-1] if index else hash_seed
        has_cached_prefix = tail_start <= index < len(cached_hashes) and (
            not index or cached_hashes[index - 1] == previous_hash
        )
        if has_cached_prefix and message == cached_tail[index - tail_start]:
            message = cached_tail[index - tail_start]
            prefix_hash, marker = cached_hashes[index], cached.cache_markers.get(index)
        else:
            chat_message = read_message(message, f"messages[{len(parsed.system_messages) + index}]")
            prefix_hash = hash_prefix(previous_hash, chat_message)
            marker = chat_message.cache_marker
        hashes.append(prefix_hash)
        item_stops.append(item_stop)
        tail.append(message)
        if message["role"] == "assistant":
            reply_indexes.append(index)
        if marker:
            markers[index] = marker
    return RequestHashChain(
        parsed.api_format, parsed.layout, hashes, item_stops, reply_indexes, markers, list(tail)
    )


def _decode_object(data: bytes) -> Json:
    if not isinstance(body := decode_json(data), dict):
        raise InputError("the body is not a JSON object")
    return body


def _compute_layout(
    data: bytes, history_field: str, cached_layouts: Sequence[BodyLayout]
) -> BodyLayout | None:
    """Return None unless `history_field` is a list in strict JSON, with a non-system item."""
    same_head = next((c for c in cached_layouts if c.head and data.startswith(c.head)), None)
    with suppress(ValueError, KeyError, RecursionError):
        layout = same_head and _scan_suffix(data, history_field, same_head, cached_layouts)
        return layout or _scan_whole_body(data, history_field)
    return None


def _scan_whole_body(data: bytes, history_field: str) -> BodyLayout | None:
    scanned_data, raw_list, raw_items = _split_items(data, history_field)
    list_start = scanned_data.find(memoryview(raw_list)) + 1
    offsets = [list_start, *_iterate_end_offsets(data, list_start, raw_items)]
    items = (decode_json(data[_skip_separator(data, a) : b]) for a, b in pairwise(offsets))
    system_item_count = sum(1 for _ in takewhile(is_system_message, items))
    if system_item_count == len(raw_items):
        return None
    base = _skip_separator(data, offsets[system_item_count])
    end_offsets = array("q", (offset - base for offset in offsets[system_item_count + 1 :]))
    return BodyLayout(data[:base], system_item_count, _hash_blocks(data, base), end_offsets)


def _scan_suffix(
    data: bytes, history_field: str, same_head: BodyLayout, cached_layouts: Sequence[BodyLayout]
) -> BodyLayout | None:
    """Scan only the bytes after the items that a cached layout shares with `data`."""
    base = len(same_head.head)
    block_hashes = _hash_blocks(data, base)
    closest = max(cached_layouts, key=lambda layout: layout.count_shared_items(block_hashes))
    if not (end_offsets := closest.end_offsets[: closest.count_shared_items(block_hashes)]):
        return None
    suffix_start = base + end_offsets[-1]
    reduced_data = b"".join((same_head.head, _SENTINEL_ITEM, data[suffix_start:]))
    raw_items = _split_items(reduced_data, history_field)[2][same_head.system_item_count :]
    if not raw_items or bytes(raw_items[0]) != _SENTINEL_ITEM:
        return None
    new_offsets = _iterate_end_offsets(data, suffix_start, raw_items[1:])
    end_offsets.extend(offset - base for offset in new_offsets)
    return BodyLayout(same_head.head, same_head.system_item_count, block_hashes, end_offsets)


def _split_items(data: bytes, history_field: str) -> tuple[bytes, msgspec.Raw, list[msgspec.Raw]]:
    """Return the scanned bytes, the list and its items. Only their lengths match `data`."""
    try:
        raw_list = msgspec.json.decode(data, type=dict[str, msgspec.Raw])[history_field]
    except ValueError:  # msgspec rejects unpaired surrogates, so mask them
        data = data.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0")
        raw_list = msgspec.json.decode(data, type=dict[str, msgspec.Raw])[history_field]
    return data, raw_list, msgspec.json.decode(raw_list, type=list[msgspec.Raw])


def _hash_blocks(data: bytes, start: int) -> list[bytes]:
    buffer = memoryview(data)
    return [
        xxh3_128_digest(buffer[offset : offset + BLOCK_BYTES], _BLOCK_HASH_SEED)
        for offset in range(start, len(data), BLOCK_BYTES)
    ]


def _iterate_end_offsets(
    data: bytes, offset: int, raw_items: Sequence[msgspec.Raw]
) -> Iterator[int]:
    for raw_item in raw_items:
        offset = _skip_separator(data, offset) + len(raw_item)
        yield offset


def _skip_separator(data: bytes, offset: int) -> int:
    separator = _SEPARATOR.match(data, offset)
    assert separator, "the pattern matches the empty string"
    return separator.end()
