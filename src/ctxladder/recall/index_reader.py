"""Reading a session's postings, passages and texts, through a bounded cache that queries share."""

import threading
import weakref
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from ctxladder.archive.base import Archive, ConflictError, SegmentInfo
from ctxladder.archive.branch import Branch, Original
from ctxladder.core.passages import Passage
from ctxladder.recall.postings import hash_terms, read_postings
from ctxladder.recall.query import Term
from ctxladder.recall.segments import Postings, decode_postings, encode_postings

MAX_CACHE_BYTES = 32 << 20  # for all sessions together
_PASSAGE_ENTRY_BYTES = 400  # approximate: a `Passage`, its fields and its dict entries
_TEXT_ENTRY_BYTES, _TERM_ENTRY_BYTES = 120, 300  # approximate, without the contents


@dataclass
class _SessionCache:
    """An index only grows while its `generation` is the same, so no entry becomes stale."""

    generation: tuple[int, SegmentInfo | None]  # the deletion revision and the first segment
    passages: dict[int, Passage] = field(default_factory=dict)  # by key
    message_passages: dict[bytes, list[Passage]] = field(default_factory=dict)  # by prefix hash
    texts: dict[int, str] = field(default_factory=dict)  # by key
    # The newest segment when they were read, and the encoded keys.
    postings: dict[Term, tuple[SegmentInfo, bytes]] = field(default_factory=dict)
    content_bytes: int = 0  # of `texts` and `postings`

    def estimate_bytes(self) -> int:
        return (
            _PASSAGE_ENTRY_BYTES * (len(self.passages) + 1)
            + _TEXT_ENTRY_BYTES * len(self.texts)
            + _TERM_ENTRY_BYTES * len(self.postings)
            + self.content_bytes
        )


_caches = LRUCache[tuple[weakref.ref[Archive], int], _SessionCache](
    MAX_CACHE_BYTES, getsizeof=_SessionCache.estimate_bytes
)
_cache_lock = threading.Lock()


def discard_cache(archive: Archive, session_id: int) -> None:
    """Release the session's cached text now. The next query would detect the deletion anyway."""
    with _cache_lock:
        _caches.pop((weakref.ref(archive), session_id), None)


class IndexReader:
    """Serves one query on a completely indexed branch. Passages on other branches are skipped.

    It owns the session's cache until `release_cache`, so threads never share one, and the entries
    of a query that failed or overlapped a deletion are discarded.
    """

    def __init__(
        self, branch: Branch, deletion_revision: int, segments: Sequence[SegmentInfo]
    ) -> None:
        self._branch = branch
        self._segments = segments
        self._search_index = branch.archive.search_index
        self._originals: dict[int, Original] = {}  # by log index
        self._cache_key = weakref.ref(branch.archive), branch.session_id
        with _cache_lock:
            cache = _caches.pop(self._cache_key, None)
        generation = deletion_revision, next(iter(segments), None)
        is_valid = cache is not None and cache.generation == generation
        self._cache = cache if cache and is_valid else _SessionCache(generation)

    def release_cache(self) -> None:
        """Leave the cache to later queries. One that exceeds `MAX_CACHE_BYTES` is discarded."""
        if self._cache.estimate_bytes() <= MAX_CACHE_BYTES:
            with _cache_lock:
                _caches[self._cache_key] = self._cache

    def read_postings(self, terms: Collection[Term]) -> dict[Term, Postings]:
        """Return each term's keys on all branches. Raises `StaleSegmentError`."""
        if not (segments := self._segments):
            return dict.fromkeys(terms, ())
        cached, first_keys = self._cache.postings, [segment.first_key for segment in segments]
        terms_by_start = defaultdict[int, set[Term]](set)  # by the first segment to read
        for term in terms:
            if term not in cached:
                terms_by_start[0].add(term)
            elif (newest := cached[term][0]) != segments[-1]:  # it may have been merged since
                terms_by_start[bisect_right(first_keys, newest.first_key) - 1].add(term)
        for start, outdated_terms in terms_by_start.items():
            self._update_postings(outdated_terms, segments[start:])
        return {term: decode_postings(cached[term][1]) for term in terms}

    def _update_postings(self, terms: Collection[Term], segments: Sequence[SegmentInfo]) -> None:
        """Replace the cached keys that lie in `segments`, which are the session's newest."""
        cache, newest = self._cache, segments[-1]
        by_session = read_postings(self._search_index, segments, hash_terms(terms))
        new_postings = by_session.get(newest.session_id, {})
        for term in terms:
            old_data = cache.postings[term][1] if term in cache.postings else b""
            old_keys = decode_postings(old_data)
            data = encode_postings(old_keys[: bisect_left(old_keys, segments[0].first_key)])
            data += encode_postings(new_postings.get(term, ()))
            cache.content_bytes += len(data) - len(old_data)
            cache.postings[term] = newest, data

    def read_passages(self, keys: Collection[int]) -> list[Passage]:
        """Return passages in the order of `keys`."""
        cached, hashes = self._cache.passages, self._branch.prefix_hashes
        if missing_keys := [key for key in keys if key not in cached]:
            loaded = self._search_index.read_passages(self._branch.session_id, missing_keys)
            cached.update({passage.key: passage for passage in loaded})
        return [each for each in map(cached.get, keys) if each and each.is_on_branch(hashes)]

    def read_message_passages(self, indexes: Iterable[int]) -> list[Passage]:
        """Return the passages of the messages at `indexes`, skipping any that is out of range."""
        cache, all_hashes = self._cache, self._branch.prefix_hashes
        hashes = [all_hashes[index] for index in sorted(indexes) if 0 <= index < len(all_hashes)]
        if missing := {
            each: list[Passage]() for each in hashes if each not in cache.message_passages
        }:
            for passage in self._search_index.read_message_passages(
                self._branch.session_id, missing
            ):
                missing[passage.prefix_hash].append(cache.passages.setdefault(passage.key, passage))
            cache.message_passages |= missing
        return [passage for each in hashes for passage in cache.message_passages[each]]

    def read_text(self, passage: Passage) -> str:
        cache = self._cache
        if (text := cache.texts.get(passage.key)) is None:
            text = self.read_original(passage).text[passage.start : passage.stop]
            cache.texts[passage.key] = text
            cache.content_bytes += passage.size_bytes
        return text

    def read_texts(self, passages: Collection[Passage]) -> dict[Passage, str]:
        texts = self._cache.texts
        self.preload_originals({each.message_index for each in passages if each.key not in texts})
        return {passage: self.read_text(passage) for passage in passages}

    def read_original(self, passage: Passage) -> Original:
        if passage.message_index not in self._originals:
            self.preload_originals({passage.message_index})
        if passage.message_index not in self._originals:
            raise ConflictError("the session was deleted while it was being read")
        return self._originals[passage.message_index]

    def preload_originals(self, log_indexes: set[int]) -> None:
        """Read the messages at `log_indexes` in one database query."""
        if indexes := log_indexes - self._originals.keys():
            self._originals |= {o.stored.log_index: o for o in self._branch.read_originals(indexes)}
