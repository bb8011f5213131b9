"""Searching many sessions at once.

Each session has its own index, so that it can be erased alone. The Bloom filters of its segments
bound the score that a session can reach. Only the most promising sessions' postings are read.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from ctxladder.archive.base import Archive, IndexState, SegmentInfo, SessionFilter
from ctxladder.archive.branch import Branch, Original, read_original
from ctxladder.core.errors import ArchiveError
from ctxladder.core.excerpts import Excerpt
from ctxladder.core.passages import Passage
from ctxladder.recall import segments
from ctxladder.recall.indexing import MAX_INDEX_READ_ATTEMPTS, discard_if_damaged, update_index
from ctxladder.recall.keys import FEATURE_MASK
from ctxladder.recall.lookup import find_exact_matches
from ctxladder.recall.matching import DATE_BOOST, build_feature_factors, compute_idf
from ctxladder.recall.postings import HashedTerm, hash_terms, intersect_postings, read_postings
from ctxladder.recall.query import Query, Term, parse_query
from ctxladder.recall.sources import create_passage_excerpt

MIN_READ_SESSIONS, MAX_READ_SESSIONS = 10, 150
MAX_READ_PASSAGES = 60_000  # in the sessions whose postings are read, beyond the minimum
MAX_SCORED_POSTINGS = 20_000  # beyond this, a term only adds to existing candidates' scores
MAX_CANDIDATES, CANDIDATE_PAGE_SIZE = 200, 40
MIN_SCORE_FRACTION = 0.15  # of the best score

# Wraps the sessions that must be indexed first, for example to show progress.
ProgressTracker = Callable[[Sequence[IndexState]], Iterable[IndexState]]


@dataclass(frozen=True)
class SearchHit:
    """An excerpt, and the name of the session that it is from."""

    session: str
    excerpt: Excerpt
    session_id: int = field(default=0, repr=False)


class _Candidate(NamedTuple):
    score: float
    updated: float  # among equal scores, the more recent session comes first
    session_id: int
    key: int


def iterate_hits(
    archive: Archive,
    session_filter: SessionFilter,
    query_text: str,
    track_progress: ProgressTracker = iter,
) -> Iterator[tuple[SearchHit, Original]]:
    """Yield matching passages of current branches, best first. Messages are read on demand."""
    query = parse_query(query_text, (), date.today())
    for _ in range(MAX_INDEX_READ_ATTEMPTS):
        states = _update_indexes(archive, session_filter, track_progress)
        try:
            candidates = _rank_candidates(archive, session_filter, states, query)
        except segments.StaleSegmentError as error:
            discard_if_damaged(archive.search_index, error)
            continue
        since_day = date.fromtimestamp(session_filter.since) if session_filter.since else date.min
        return _HitLoader(archive, states, since_day).iterate_hits(candidates)
    raise ArchiveError("the search index changed or was damaged each time that it was read")


def iterate_exact_hits(
    archive: Archive, session_filter: SessionFilter, text: str
) -> Iterator[tuple[SearchHit, Original]]:
    """Yield the occurrences of `text`, from the most recently used session on."""
    since_day = date.fromtimestamp(session_filter.since) if session_filter.since else date.min
    for record in archive.find_sessions(session_filter):
        if archive.search_messages(record.id, [text.encode(errors="replace").decode()]):
            branch = Branch(archive, record.id, archive.read_branch(record.id, record.head_hash))
            for excerpt in find_exact_matches(branch, text):
                for original in branch.read_originals([excerpt.position]):
                    if excerpt.day >= since_day:
                        yield SearchHit(record.name, excerpt, record.id), original


def _update_indexes(
    archive: Archive, session_filter: SessionFilter, track_progress: ProgressTracker
) -> dict[int, IndexState]:
    states = archive.search_index.list_states(session_filter)
    if outdated := [state for state in states if not state.is_current]:
        for state in track_progress(outdated):
            hashes = archive.read_branch(state.session_id, state.head_hash)
            update_index(Branch(archive, state.session_id, hashes))
        states = archive.search_index.list_states(session_filter)
    return {state.session_id: state for state in states if state.passage_count}


def _rank_candidates(
    archive: Archive, session_filter: SessionFilter, states: Mapping[int, IndexState], query: Query
) -> list[_Candidate]:
    date_weights: dict[Term, float] = {(term,): weight for term, weight in query.date_terms.items()}
    term_weights = query.compound_terms | query.terms or date_weights
    terms = hash_terms(term_weights | date_weights)
    rows = [
        row
        for row in archive.search_index.read_filters(session_filter)
        if row[0].session_id in states
    ]
    session_ids_by_term = _find_possible_sessions(rows, terms)
    selected_ids = _select_sessions(states, term_weights | date_weights, session_ids_by_term)
    selected_segments = sorted(
        (segment for segment, _ in rows if segment.session_id in selected_ids),
        key=lambda segment: segment.first_key,
    )
    postings = read_postings(archive.search_index, selected_segments, terms)
    passage_count = sum(state.passage_count for state in states.values())
    weights = {}
    for term, weight in term_weights.items():
        if match_count := sum(len(each.get(term, ())) for each in postings.values()):
            # Extrapolate from the sessions that were read to all that may have the term.
            session_ids = session_ids_by_term[term]
            match_count = match_count * len(session_ids) // len(session_ids & selected_ids)
            weights[term] = weight * compute_idf(match_count, passage_count)
    factors, min_score = build_feature_factors(query.is_about_answers), 0.0
    candidates: list[tuple[float, float, int, int]] = []
    max_posting_count = MAX_SCORED_POSTINGS // (len(postings) or 1)
    for session_id, session_postings in postings.items():
        scores = _score_passages(session_postings, weights, max_posting_count)
        for term, weight in date_weights.items():
            for key in scores.keys() & session_postings.get(term, ()):
                scores[key] *= 1 + DATE_BOOST * weight
        updated = states[session_id].updated
        candidates += [
            (adjusted_score, updated, session_id, key)
            for key, score in scores.items()
            if (adjusted_score := score * factors[key & FEATURE_MASK]) >= min_score
        ]
        if len(candidates) > 2 * MAX_CANDIDATES:
            candidates = sorted(candidates, reverse=True)[:MAX_CANDIDATES]
            min_score = candidates[-1][0]
    return list(map(_Candidate._make, sorted(candidates, reverse=True)[:MAX_CANDIDATES]))


def _find_possible_sessions(
    rows: Sequence[tuple[SegmentInfo, bytes]], terms: Mapping[Term, HashedTerm]
) -> dict[Term, set[int]]:
    """Return the ids of the sessions whose filters, in `rows`, admit each term."""
    filters = [segments.decode_filter(segments.verify_blob(blob, info)) for info, blob in rows]
    session_ids_by_term = {}
    for term, spellings in terms.items():
        indexes = set[int]()
        for tokens in spellings:
            possible_indexes: Sequence[int] = range(len(filters) if tokens else 0)
            for token in tokens:
                possible_indexes = segments.select_filters(filters, possible_indexes, token)
            indexes.update(possible_indexes)
        session_ids_by_term[term] = {rows[index][0].session_id for index in indexes}
    return session_ids_by_term


def _select_sessions(
    states: Mapping[int, IndexState],
    term_weights: Mapping[Term, float],
    session_ids_by_term: Mapping[Term, set[int]],
) -> set[int]:
    """Return the sessions with the most of the query's weight, as many as can be read quickly."""
    bounds = defaultdict[int, float](float)
    for term, session_ids in session_ids_by_term.items():
        weight = term_weights[term] * math.log(1 + len(states) / (len(session_ids) or 1))
        for session_id in session_ids:
            bounds[session_id] += weight
    ranked_ids = sorted(bounds, key=lambda each: (bounds[each], states[each].updated), reverse=True)
    selected_ids, passage_count = set[int](), 0
    for session_id in ranked_ids:
        size = states[session_id].passage_count
        if len(selected_ids) < MIN_READ_SESSIONS or passage_count + size <= MAX_READ_PASSAGES:
            selected_ids.add(session_id)
            passage_count += size
        if len(selected_ids) == MAX_READ_SESSIONS:
            break
    return selected_ids


def _score_passages(
    postings: Mapping[Term, segments.Postings], weights: Mapping[Term, float], max_count: int
) -> dict[int, float]:
    """Sum the weights of each passage's terms. The heaviest terms supply the candidates."""
    scores: dict[int, float] = {}
    for term in sorted(weights.keys() & postings.keys(), key=lambda term: (-weights[term], term)):
        keys, weight = postings[term], weights[term]
        new_keys = keys[-max_count:] if len(scores) < max_count else ()
        new_scores = dict.fromkeys(new_keys, weight)
        for key in intersect_postings(scores.keys(), keys):
            new_scores[key] = scores[key] + weight
        scores |= new_scores
    return scores


class _HitLoader:
    """Turns candidates into hits, skipping those that are too old, abandoned or repeated."""

    def __init__(self, archive: Archive, states: Mapping[int, IndexState], since_day: date) -> None:
        self._archive = archive
        self._states = states
        self._since_day = since_day
        self._branches: dict[int, Sequence[bytes]] = {}

    def iterate_hits(
        self, candidates: Sequence[_Candidate]
    ) -> Iterator[tuple[SearchHit, Original]]:
        seen_texts, min_score = set[str](), 0.0
        seen_ranges: set[tuple[int | None, int, int]] = set()  # skipped without reading their text
        for candidate, passage, body_id in self._iterate_passages(candidates):
            if candidate.score < min_score:
                return
            session_id, body_range = candidate.session_id, (body_id, passage.start, passage.stop)
            if body_range in seen_ranges or not (
                original := self._load_original(session_id, passage)
            ):
                continue
            seen_ranges.add(body_range)
            text = original.text[passage.start : passage.stop].strip()
            if text and text not in seen_texts:
                seen_texts.add(text)
                min_score = min_score or MIN_SCORE_FRACTION * candidate.score
                excerpt = create_passage_excerpt(original, passage)
                yield SearchHit(self._states[session_id].name, excerpt, session_id), original

    def _iterate_passages(
        self, candidates: Sequence[_Candidate]
    ) -> Iterator[tuple[_Candidate, Passage, int | None]]:
        """Yield each candidate that still exists, with its passage and its message's body id."""
        for start in range(0, len(candidates), CANDIDATE_PAGE_SIZE):
            page = candidates[start : start + CANDIDATE_PAGE_SIZE]
            locations = [(each.session_id, each.key) for each in page]
            loaded = self._archive.search_index.read_passages_across_sessions(locations)
            for candidate, location in zip(page, locations, strict=True):
                if location in loaded:
                    yield candidate, *loaded[location]

    def _load_original(self, session_id: int, passage: Passage) -> Original | None:
        state = self._states[session_id]
        if not state.is_linear:
            if session_id not in self._branches:
                self._branches[session_id] = self._archive.read_branch(session_id, state.head_hash)
            if not passage.is_on_branch(self._branches[session_id]):
                return None
        original = read_original(self._archive, session_id, passage.prefix_hash)
        return original if original and original.day >= self._since_day else None
