"""Segments: immutable pieces of a session's inverted index, and their binary format.

A term is stored as its 32-bit hash, and a posting as a 32-bit passage key. A segment has:

- a dictionary: the sorted term hashes, followed by the byte offset of each term's postings;
- the postings of all terms, concatenated and cut into chunks of equal size;
- a Bloom filter of the terms, so that a search across sessions can skip the segment.

Each of these blobs ends with a checksum. Other integers have the machine's byte order.
"""

import secrets
import zlib
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise

from ctxladder.archive.base import NewSegment, SegmentInfo

CHUNK_BYTES = 2000  # two chunks fill one page of SQLite
MAX_MERGED_POSTINGS = 1_000_000  # bounds the duration of a merge and of its transaction
MERGE_RATIO = 2  # a segment is merged with its successor unless it is this many times larger
POSTING_BYTES = 4
_CHECKSUM_BYTES = 4
_CRC_RESIDUE = 0x2144DF1C  # the CRC-32 of any data that ends with its own CRC-32
_TERMS_PER_FILTER_WORD = 5  # about 1% false positives

Postings = Sequence[int]  # passage keys in ascending order


class StaleSegmentError(Exception):
    """A segment was merged or deleted while it was being read, or it is damaged."""

    def __init__(self, segment: SegmentInfo) -> None:
        self.segment = segment


def hash_term(term: str) -> int:
    return zlib.crc32(term.encode(errors="replace"))


def encode_postings(keys: Iterable[int]) -> bytes:
    return (keys if isinstance(keys, memoryview) else array("I", keys)).tobytes()


def decode_postings(data: bytes) -> Postings:
    return memoryview(data).cast("I")


def build_segment(first_key: int, postings: Mapping[int, bytes]) -> NewSegment:
    """Encode `postings`, which maps term hashes to the results of `encode_postings`."""
    seal, term_hashes = secrets.randbits(32), sorted(postings)
    values = [postings[term_hash] for term_hash in term_hashes]
    offsets = accumulate(map(len, values), initial=0)
    dictionary, data = encode_postings(chain(term_hashes, offsets)), b"".join(values)
    return NewSegment(
        first_key,
        len(data) // POSTING_BYTES,
        seal,
        _append_checksum(_build_filter(term_hashes), seal),
        _append_checksum(dictionary, seal),
        [
            _append_checksum(data[start : start + CHUNK_BYTES], seal)
            for start in range(0, len(data), CHUNK_BYTES)
        ],
    )


def verify_blob(blob: object, segment: SegmentInfo) -> bytes:
    """Return `blob` without its checksum, or raise `StaleSegmentError`."""
    if isinstance(blob, bytes) and zlib.crc32(blob, segment.seal) == _CRC_RESIDUE:
        return blob[:-_CHECKSUM_BYTES]
    raise StaleSegmentError(segment)


class Dictionary:
    """Maps the terms of one segment to their byte ranges in its postings."""

    def __init__(self, data: bytes) -> None:
        values, self.byte_count = decode_postings(data), len(data)
        term_count = len(values) // 2
        self._term_hashes, self._offsets = values[:term_count], values[term_count:]

    def find_range(self, term_hash: int) -> tuple[int, int] | None:
        index = bisect_left(self._term_hashes, term_hash)
        if index < len(self._term_hashes) and self._term_hashes[index] == term_hash:
            return self._offsets[index], self._offsets[index + 1]
        return None

    def list_ranges(self) -> Iterable[tuple[int, tuple[int, int]]]:
        return zip(self._term_hashes, pairwise(self._offsets), strict=True)


def merge_segments(first_key: int, segments: Iterable[tuple[Dictionary, bytes]]) -> NewSegment:
    """Merge adjacent segments, each given as its dictionary and its postings, oldest first."""
    postings = defaultdict[int, bytes](bytes)
    for dictionary, data in segments:
        for term_hash, (start, stop) in dictionary.list_ranges():
            postings[term_hash] += data[start:stop]
    return build_segment(first_key, postings)


def plan_merges(segments: Sequence[SegmentInfo]) -> list[list[SegmentInfo]]:
    """Return the runs of a session's segments to merge, so that sizes decrease geometrically."""
    runs: list[tuple[int, list[SegmentInfo]]] = []
    for segment in segments:
        size, run = segment.posting_count, [segment]
        while runs and runs[-1][0] <= min(MERGE_RATIO * size, MAX_MERGED_POSTINGS - size):
            previous_size, previous_run = runs.pop()
            size, run = previous_size + size, previous_run + run
        runs.append((size, run))
    return [run for _, run in runs if len(run) > 1]


def select_filters(
    filters: Sequence[Sequence[int]], indexes: Iterable[int], term_hash: int
) -> list[int]:
    """Return those `indexes` whose item of `filters`, from `decode_filter`, may have the term."""
    mask = _get_filter_masks()[term_hash >> 20]
    return [
        index
        for index in indexes
        if (words := filters[index])[term_hash % len(words)] & mask == mask
    ]


def decode_filter(data: bytes) -> Sequence[int]:
    return memoryview(data).cast("Q")


def _build_filter(term_hashes: Collection[int]) -> bytes:
    """Each term sets up to five bits of one 64-bit word."""
    word_count, masks = len(term_hashes) // _TERMS_PER_FILTER_WORD + 1, _get_filter_masks()
    words = [0] * word_count
    for term_hash in term_hashes:
        words[term_hash % word_count] |= masks[term_hash >> 20]
    return array("Q", words).tobytes()


@lru_cache(maxsize=1)
def _get_filter_masks() -> list[int]:
    """Return a pseudorandom mask for each value of a hash's 12 highest bits."""
    seeds = (zlib.crc32(b"%d" % (index * index)) for index in range(1 << 12))
    return [
        1 << (s & 63)
        | 1 << (s >> 6 & 63)
        | 1 << (s >> 12 & 63)
        | 1 << (s >> 18 & 63)
        | 1 << (s >> 26)
        for s in seeds
    ]


def _append_checksum(data: bytes, seal: int) -> bytes:
    return data + zlib.crc32(data, seal).to_bytes(_CHECKSUM_BYTES, "little")
