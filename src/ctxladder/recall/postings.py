"""Reading the postings of a query's terms from a session's segments."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, KeysView, Mapping, Sequence
from itertools import chain

from cachetools import LRUCache

from ctxladder.archive.base import SearchIndex, SegmentInfo
from ctxladder.core.terms import normalize_words
from ctxladder.recall.query import Term
from ctxladder.recall.segments import (
    CHUNK_BYTES,
    Dictionary,
    Postings,
    decode_postings,
    hash_term,
    verify_blob,
)

DICTIONARY_CACHE_BYTES = 16 << 20
BISECTION_COST = 16  # in scanned postings

# For each spelling of a `Term`, the hashes of its tokens.
HashedTerm = frozenset[frozenset[int]]

# Segments are immutable, and an id and a random seal identify one in any archive.
_dictionaries = LRUCache[SegmentInfo, Dictionary](
    DICTIONARY_CACHE_BYTES, getsizeof=lambda dictionary: dictionary.byte_count
)
_cache_lock = threading.Lock()


def hash_terms(terms: Iterable[Term]) -> dict[Term, HashedTerm]:
    return {
        term: frozenset(
            frozenset(map(hash_term, normalize_words(spelling.split()))) for spelling in term
        )
        for term in terms
    }


def load_dictionaries(
    search_index: SearchIndex, segments: Collection[SegmentInfo]
) -> dict[SegmentInfo, Dictionary]:
    """Raises `StaleSegmentError` if one of `segments` is missing or damaged."""
    with _cache_lock:
        found = {each: _dictionaries[each] for each in segments if each in _dictionaries}
    missing = [segment for segment in segments if segment not in found]
    blobs = search_index.read_dictionaries(segment.id for segment in missing)
    for segment in missing:
        dictionary = found[segment] = Dictionary(verify_blob(blobs.get(segment.id), segment))
        if dictionary.byte_count <= DICTIONARY_CACHE_BYTES:
            with _cache_lock:
                _dictionaries[segment] = dictionary
    return found


def read_ranges(
    search_index: SearchIndex, ranges: Sequence[tuple[SegmentInfo, int, int]]
) -> list[bytes]:
    """Return the bytes from `start` to `stop` of the postings of each segment in `ranges`."""
    numbers = [
        range(start // CHUNK_BYTES, (stop - 1) // CHUNK_BYTES + 1) for _, start, stop in ranges
    ]
    chunks = search_index.read_chunks(
        (segment.id, number)
        for (segment, _, _), chunk_numbers in zip(ranges, numbers, strict=True)
        for number in chunk_numbers
    )
    results = []
    for (segment, start, stop), chunk_numbers in zip(ranges, numbers, strict=True):
        data = b"".join(
            [verify_blob(chunks.get((segment.id, number)), segment) for number in chunk_numbers]
        )
        offset = start % CHUNK_BYTES
        results.append(data[offset : offset + stop - start])
    return results


def read_postings(
    search_index: SearchIndex, segments: Sequence[SegmentInfo], terms: Mapping[Term, HashedTerm]
) -> dict[int, dict[Term, Postings]]:
    """Return, by session id, the passages that have all the tokens of any spelling of a term.

    `segments` are in ascending order within each session. A term without a match is omitted.
    """
    dictionaries = load_dictionaries(search_index, segments)
    term_hashes = {each for spellings in terms.values() for each in chain(*spellings)}
    hashes, ranges = [], []
    for segment in segments:
        find_range = dictionaries[segment].find_range
        for term_hash in term_hashes:
            if bounds := find_range(term_hash):
                hashes.append((segment.session_id, term_hash))
                ranges.append((segment, *bounds))
    pieces = defaultdict[tuple[int, int], list[bytes]](list)
    for session_and_hash, data in zip(hashes, read_ranges(search_index, ranges), strict=True):
        pieces[session_and_hash].append(data)
    by_session = defaultdict[int, dict[int, Postings]](dict)
    for (session_id, term_hash), parts in pieces.items():
        by_session[session_id][term_hash] = decode_postings(b"".join(parts))
    return {
        session_id: {
            term: keys
            for term, spellings in terms.items()
            if (keys := _combine_postings(spellings, postings))
        }
        for session_id, postings in by_session.items()
    }


def slice_postings(keys: Postings, key_range: range) -> Postings:
    return keys[bisect_left(keys, key_range.start) : bisect_left(keys, key_range.stop)]


def intersect_postings(keys: KeysView[int], postings: Postings) -> Collection[int]:
    """Return the `keys` that are in `postings`, scanning or bisecting, whichever is faster."""
    if len(postings) <= BISECTION_COST * len(keys):
        return keys & postings
    last_index = len(postings) - 1
    return [key for key in keys if postings[bisect_left(postings, key, 0, last_index)] == key]


def _combine_postings(spellings: HashedTerm, postings: Mapping[int, Postings]) -> Postings:
    alternatives: list[Postings] = []
    for tokens in spellings:
        if tokens and tokens <= postings.keys():
            first, *others = (postings[token] for token in tokens)
            alternatives.append(sorted(set(first).intersection(*others)) if others else first)
    if len(alternatives) > 1:
        return list(dict.fromkeys(sorted(chain(*alternatives))))
    return alternatives[0] if alternatives else ()
