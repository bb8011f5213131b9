"""Loading a session's newest corrections, which every query compares with its best passages."""

import threading
from collections.abc import Sequence

from cachetools import LRUCache

from ctxladder.archive.base import SegmentInfo
from ctxladder.archive.branch import Branch, read_original
from ctxladder.recall.corrections import (
    VALUE_TYPES,
    Correction,
    format_correction_term,
    parse_correction,
)
from ctxladder.recall.postings import hash_terms, read_postings

MAX_CORRECTION_CANDIDATES = 50  # the newest, for each value type
MAX_CACHED_SEGMENTS = 512

Corrections = dict[str, list[Correction]]  # by value type, newest first

# A deletion replaces a session's segments, so an entry is never stale.
_corrections_by_segment = LRUCache[SegmentInfo, Corrections](MAX_CACHED_SEGMENTS)
_cache_lock = threading.Lock()


def load_corrections(branch: Branch, segments: Sequence[SegmentInfo]) -> Corrections:
    """Return the corrections on all branches of the session that has `segments`."""
    corrections: Corrections = {value_type: [] for value_type in VALUE_TYPES}
    for segment in reversed(segments):
        for value_type, newest in corrections.items():
            if (free_count := MAX_CORRECTION_CANDIDATES - len(newest)) > 0:
                newest += _load_from_segment(branch, segment, value_type)[:free_count]
    return corrections


def _load_from_segment(branch: Branch, segment: SegmentInfo, value_type: str) -> list[Correction]:
    with _cache_lock:
        cached = _corrections_by_segment.setdefault(segment, {})
    if value_type in cached:
        return cached[value_type]
    archive, session_id = branch.archive, segment.session_id
    term = (format_correction_term(value_type),)
    postings = read_postings(archive.search_index, [segment], hash_terms([term]))
    keys = postings.get(session_id, {}).get(term, ())[-MAX_CORRECTION_CANDIDATES:]
    corrections = [
        parse_correction(passage, original.text[passage.start : passage.stop])
        for passage in reversed(archive.search_index.read_passages(session_id, keys))
        if (original := read_original(archive, session_id, passage.prefix_hash))
    ]
    cached[value_type] = corrections
    return corrections
