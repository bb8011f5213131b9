"""From a query to excerpts: look up postings, rank passages, and pack them into a byte budget."""

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import accumulate, chain, islice

from ctxladder.archive.base import SegmentInfo
from ctxladder.archive.branch import Branch
from ctxladder.core.errors import ArchiveError
from ctxladder.core.excerpts import Excerpt, format_excerpts
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.passages import Passage, PassageKind
from ctxladder.core.terms import extract_query_terms
from ctxladder.recall.correction_cache import load_corrections
from ctxladder.recall.corrections import Correction, find_value_types, hash_words
from ctxladder.recall.index_reader import IndexReader
from ctxladder.recall.indexing import MAX_INDEX_READ_ATTEMPTS, discard_if_damaged, update_index
from ctxladder.recall.keys import (
    FEATURE_BITS,
    get_passage_kind,
    get_sequence_number,
    is_prose,
)
from ctxladder.recall.matching import TermMatches, match_terms
from ctxladder.recall.postings import slice_postings
from ctxladder.recall.query import Query, parse_query
from ctxladder.recall.ranking import (
    find_later_updates,
    find_rare_term_matches,
    get_neighbor_indexes,
    limit_neighbors,
    rank_by_best_line,
    rank_passages,
)
from ctxladder.recall.segments import StaleSegmentError
from ctxladder.recall.sources import create_passage_excerpt, list_excerpt_indexes

SHORTLIST_SIZE, MAX_SHORTLIST_KEYS = 150, 3000
TOP_KEY_COUNT = 100  # best-scoring keys that precede the matches of rare terms
MIN_CAPACITY, MAX_CAPACITY = 12, 30  # of a result, in passages; that many have neighbors ranked
RANKED_PROSE_RATIO = 5  # to the capacity
AUTOMATIC_MIN_SCORE_FRACTION = 0.3  # of the best score
MAX_WEAK_MATCHES = 3  # passages that are selected for one word or one line
MIN_TIED_PASSAGES = 30  # with this many near the best score, their lines are compared
MAX_TIED_PASSAGES = 100
MAX_TIED_PASSAGES_AUTOMATIC = 1500  # more, because automatic recall has no second attempt
MAX_PACKING_ATTEMPTS = 80
PRELOAD_COUNT = 12
MIN_LABEL_BYTES = 12
CORRECTED_EXCERPT_COUNT = 3  # the best excerpts, for which corrections are looked up
MAX_CORRECTIONS = 2  # for one excerpt
MAX_VISIBLE_MATCHES = 300
MIN_SUBJECT_TERMS = 2  # rare terms that one passage must share with a message that asks nothing
MAX_STATEMENT_WEIGHT = 20  # about 20 words; a longer message has such matches by chance
RIVAL_SCORE_FRACTION = 0.6  # of a visible answer's score, for a hidden statement to matter
RESTATED_TERM_FRACTION = 0.75  # of a hidden statement's terms
_STATEMENT_KINDS = (PassageKind.STATEMENT, PassageKind.NAMED_SPEAKER)


@dataclass(frozen=True)
class AutomaticRecall:
    """Restricts recall to passages that are out of view and clearly relevant."""

    question_index: int
    is_hidden: Callable[[int], bool]  # by log index
    visible_text: str  # need not be quoted again


def retrieve_excerpts(
    branch: Branch,
    query_text: str,
    max_bytes: int,
    formatter: PromptFormatter,
    automatic: AutomaticRecall | None = None,
) -> list[Excerpt]:
    """Return excerpts, best first, that take at most `max_bytes` when formatted."""
    search_index, session_id = branch.archive.search_index, branch.session_id
    hashes = branch.prefix_hashes
    for _ in range(MAX_INDEX_READ_ATTEMPTS):
        update_index(branch)
        if not (record := branch.archive.load_session_by_id(session_id)):
            return []
        summary, segments = (
            search_index.load_summary(session_id),
            search_index.list_segments(session_id),
        )
        query = parse_query(query_text, summary.speakers, date.today())
        if automatic and not query.is_question and sum(query.terms.values()) > MAX_STATEMENT_WEIGHT:
            return []
        reader = IndexReader(branch, record.deletion_revision, segments)
        # Automatic recall sees the index as it was before the question, so that a retry agrees.
        own_passages = reader.read_message_passages([automatic.question_index] if automatic else [])
        key_limit = own_passages[0].key if own_passages else summary.passage_count << FEATURE_BITS
        try:
            matches = _find_matches(reader, query, key_limit)
            search = _Search(branch, reader, segments, matches, automatic)
            excerpts = search.pack_excerpts(search.rank_candidates(max_bytes), max_bytes, formatter)
        except StaleSegmentError as error:
            discard_if_damaged(search_index, error)
            continue
        # A deletion in another process may have emptied the index meanwhile.
        is_same_index = search_index.list_segments(session_id)[:1] == segments[:1]
        if is_same_index and search_index.count_indexed(session_id, hashes) == len(hashes):
            reader.release_cache()
            return excerpts
    raise ArchiveError("the search index changed or was damaged each time that it was read")


def _find_matches(reader: IndexReader, query: Query, key_limit: int) -> TermMatches:
    """Match the passages whose keys are below `key_limit`."""
    terms = [*query.terms, *query.compound_terms, *((term,) for term in query.date_terms)]
    postings = {
        term: slice_postings(keys, range(key_limit))
        for term, keys in reader.read_postings(terms).items()
    }
    date_weights: dict[int, float] = {}
    for term, weight in query.date_terms.items():
        date_weights |= dict.fromkeys(postings[term,], weight)
    return match_terms(query, postings, date_weights, get_sequence_number(key_limit))


class _Search:
    def __init__(
        self,
        branch: Branch,
        reader: IndexReader,
        segments: Sequence[SegmentInfo],
        matches: TermMatches,
        automatic: AutomaticRecall | None,
    ) -> None:
        self._branch = branch
        self._reader = reader
        self._segments = segments
        self._matches = matches
        self._query = matches.query
        self._automatic = automatic

    def rank_candidates(self, max_bytes: int) -> list[Passage]:
        matches, automatic = self._matches, self._automatic
        shortlist = self._load_shortlist()
        if automatic and not self._query.is_question:
            return self._select_for_statement(shortlist)
        line_matches = self._find_line_matches()
        if automatic and self._is_answered_in_view(shortlist):
            return line_matches  # among many equal passages, only their lines show the answer
        if automatic and not any(matches.is_clearly_relevant(passage.key) for passage in shortlist):
            rare_matches = find_rare_term_matches(matches, shortlist)[:MAX_WEAK_MATCHES]
            return self._add_later_updates(rare_matches + line_matches, shortlist)
        capacity = _estimate_capacity(shortlist, max_bytes)
        neighbors = self._load_neighbors(shortlist[:capacity])
        neighbors = limit_neighbors(matches, neighbors, shortlist[:capacity])
        shortlist = self._drop_weak_prose(shortlist, RANKED_PROSE_RATIO * capacity)
        candidates = dict.fromkeys(shortlist + neighbors + line_matches)
        cut = 0 if automatic else self._branch.load_cut_index()
        scores = rank_passages(matches, candidates, line_matches, cut)
        min_score = self._compute_min_score(scores, automatic.visible_text) if automatic else 0
        return [passage for passage, score in scores.items() if score > min_score]

    def pack_excerpts(
        self, ranked: list[Passage], max_bytes: int, formatter: PromptFormatter
    ) -> list[Excerpt]:
        visible_text = self._automatic.visible_text if self._automatic else ""
        excerpts: list[Excerpt] = []
        seen_texts, quoted_indexes = set[str](), set[int]()
        self._reader.preload_originals(list_excerpt_indexes(ranked[:PRELOAD_COUNT]))
        free_bytes, attempt_count = max_bytes - len(format_excerpts([], formatter).encode()), 0
        for passage in self._insert_corrections(ranked):
            if excerpts and _estimate_quote_bytes(passage, quoted_indexes) > free_bytes:
                continue
            if (attempt_count := attempt_count + 1) > MAX_PACKING_ATTEMPTS:
                break
            text = self._reader.read_text(passage).strip()
            if text in seen_texts or text in visible_text:
                continue
            if (excerpt := self._create_excerpt(passage)).safe_text in visible_text:
                continue
            seen_texts.add(text)
            byte_count = len(format_excerpts([*excerpts, excerpt], formatter).encode())
            while byte_count > max_bytes and not excerpts:  # even the best passage may not fit
                if not (excerpt := _shrink_excerpt(excerpt, self._query)).text:
                    return []
                byte_count = len(format_excerpts([excerpt], formatter).encode())
            if byte_count <= max_bytes:
                excerpts.append(excerpt)
                quoted_indexes.add(passage.message_index)
                free_bytes = max_bytes - byte_count
        return excerpts

    def _drop_weak_prose(self, shortlist: list[Passage], max_rank: int) -> list[Passage]:
        """Tool passages stay, because their recency can outweigh a weak match."""
        rare_keys = set(chain(*self._matches.rare_postings))
        return [
            passage
            for rank, passage in enumerate(shortlist)
            if rank < max_rank or not is_prose(passage.key) or passage.key in rare_keys
        ]

    def _compute_min_score(self, scores: dict[Passage, float], visible_text: str) -> float:
        """Ignore passages that will not be quoted, such as an earlier copy of the question."""
        quotable_scores = (
            score
            for passage, score in islice(scores.items(), MAX_PACKING_ATTEMPTS)
            if self._reader.read_text(passage).strip() not in visible_text
        )
        return AUTOMATIC_MIN_SCORE_FRACTION * next(quotable_scores, 0)

    def _insert_corrections(self, ranked: list[Passage]) -> list[Passage]:
        """Return `ranked` with each of the best passages followed by its corrections."""
        groups = (
            (passage, *self._find_corrections(passage))
            for passage in ranked[:CORRECTED_EXCERPT_COUNT]
        )
        return list(dict.fromkeys(chain(*groups, ranked)))

    def _find_corrections(self, passage: Passage) -> list[Passage]:
        """Return the user's later messages that may change a value in `passage`, newest first."""
        if not is_prose(passage.key) or not (corrections := self._corrections):
            return []
        text = self._reader.read_text(passage)
        candidates = {
            correction.passage.key: correction
            for value_type in find_value_types(text)
            for correction in corrections[value_type]
            if correction.passage.key > passage.key
        }
        word_hashes = hash_words(text) if candidates else set()
        passages = [
            each.passage
            for each in candidates.values()
            if each.may_correct(passage, word_hashes)
            and each.passage.is_on_branch(self._branch.prefix_hashes)
        ]
        return sorted(self._filter_hidden(passages), key=lambda each: -each.key)[:MAX_CORRECTIONS]

    @cached_property
    def _corrections(self) -> dict[str, list[Correction]]:
        """The newest corrections on all branches, by value type. It is empty if there are none."""
        corrections = load_corrections(self._branch, self._segments)
        return corrections if any(corrections.values()) else {}

    def _select_for_statement(self, shortlist: list[Passage]) -> list[Passage]:
        """Return nothing, unless a hidden passage or line has the message's specific subject."""
        matches = self._matches
        visible_keys = {passage.key for passage in self._load_visible_matches()}
        rare_term_counts = Counter(
            chain(*(keys for keys in matches.rare_postings if visible_keys.isdisjoint(keys)))
        )
        selected = [
            passage
            for passage in shortlist
            if rare_term_counts[passage.key] >= MIN_SUBJECT_TERMS
            and matches.is_clearly_relevant(passage.key)
        ]
        return self._add_later_updates(selected[:1] + self._find_line_matches(), shortlist)

    def _is_answered_in_view(self, shortlist: list[Passage]) -> bool:
        """Return whether a visible passage matches the question as well as any hidden one.

        It does not replace a hidden statement with a similar score, unless it restates it.
        """
        scores = self._matches.scores
        best_score = max((scores.get(passage.key, 0) for passage in shortlist), default=0)
        answers = [
            passage
            for passage in self._load_visible_matches()
            if scores[passage.key] >= best_score
            and self._matches.is_clearly_relevant(passage.key)
            and not self._reader.read_text(passage).rstrip().endswith(("?", "？"))
        ]
        if not answers or self._query.date_terms:
            return False
        min_score = RIVAL_SCORE_FRACTION * max(scores[passage.key] for passage in answers)
        answer_terms = extract_query_terms("\n".join(map(self._reader.read_text, answers)))
        statement_terms = (
            extract_query_terms(self._reader.read_text(passage)).keys()
            for passage in shortlist
            if get_passage_kind(passage.key) in _STATEMENT_KINDS
            and scores.get(passage.key, 0) >= min_score
        )
        return all(
            len(terms & answer_terms.keys()) >= RESTATED_TERM_FRACTION * len(terms)
            for terms in statement_terms
        )

    def _load_visible_matches(self) -> list[Passage]:
        """Visible passages are the newest, so only the highest keys are read."""
        keys = sorted(self._matches.scores)[-MAX_VISIBLE_MATCHES:]
        loaded = self._reader.read_passages(keys)
        return list(set(loaded).difference(self._filter_hidden(loaded)))

    def _add_later_updates(
        self, selected: list[Passage], shortlist: list[Passage]
    ) -> list[Passage]:
        """Return `selected`, each followed by the passages that may supersede it."""
        others = {*shortlist, *self._load_neighbors(selected)}
        groups = (
            (passage, *find_later_updates(self._matches, passage, others)) for passage in selected
        )
        return list(dict.fromkeys(passage for group in groups for passage in group))

    def _load_neighbors(self, passages: list[Passage]) -> list[Passage]:
        return self._filter_hidden(
            self._reader.read_message_passages(get_neighbor_indexes(passages))
        )

    def _load_shortlist(self) -> list[Passage]:
        """Load in pages, because the best keys may be on other branches or in view."""
        best_keys = islice(self._matches.iterate_best_keys(), MAX_SHORTLIST_KEYS)
        top_keys = islice(best_keys, TOP_KEY_COUNT)
        first_keys = dict.fromkeys(chain(top_keys, *self._matches.rare_postings))
        keys = chain(first_keys, (key for key in best_keys if key not in first_keys))
        shortlist: list[Passage] = []
        while len(shortlist) < SHORTLIST_SIZE // 2 and (page := list(islice(keys, SHORTLIST_SIZE))):
            shortlist += self._load_passages(page)
        return shortlist

    def _find_line_matches(self) -> list[Passage]:
        """Return the passages with the best lines, if the index cannot rank the best apart."""
        max_count = MAX_TIED_PASSAGES_AUTOMATIC if self._automatic else MAX_TIED_PASSAGES
        keys = self._matches.select_near_best_keys(max_count)
        if len(keys) < MIN_TIED_PASSAGES:
            return []
        texts = self._reader.read_texts(self._load_passages(keys))
        return rank_by_best_line(self._query, texts)[:MAX_WEAK_MATCHES]

    def _load_passages(self, keys: Sequence[int]) -> list[Passage]:
        return self._filter_hidden(self._reader.read_passages(keys))

    def _filter_hidden(self, passages: Iterable[Passage]) -> list[Passage]:
        if not (automatic := self._automatic):
            return list(passages)
        return [passage for passage in passages if automatic.is_hidden(passage.message_index)]

    def _create_excerpt(self, passage: Passage) -> Excerpt:
        return create_passage_excerpt(self._reader.read_original(passage), passage)


def _estimate_capacity(shortlist: list[Passage], max_bytes: int) -> int:
    """Return how many of the best matches fit in `max_bytes`, within the limits."""
    total_sizes = accumulate(passage.size_bytes for passage in shortlist[:MAX_CAPACITY])
    return max(bisect(list(total_sizes), max_bytes), MIN_CAPACITY)


def _estimate_quote_bytes(passage: Passage, quoted_indexes: Container[int]) -> int:
    """Return about the least that `passage` adds to a result, without reading its text."""
    if passage.message_index in quoted_indexes:  # adjacent excerpts share one label
        return passage.size_bytes + MIN_LABEL_BYTES
    offsets = f" {passage.start}-{passage.stop}" if passage.start else ""
    return passage.size_bytes + len(f"[#{passage.message_index} {passage.role}{offsets}]")


def _shrink_excerpt(excerpt: Excerpt, query: Query) -> Excerpt:
    """Remove a tenth of `excerpt`, from the end that has fewer of the query's words."""
    span, text = excerpt.span, excerpt.text.lower()
    tenth, third = len(text) // 10 + 1, len(text) // 3 + 1
    head_count, tail_count = (
        sum(word in end for word in query.words) for end in (text[:third], text[-third:])
    )
    if tail_count > head_count:
        return replace(excerpt, span=replace(span, start=span.start + tenth))
    return replace(excerpt, span=replace(span, stop=max(span.start, span.stop - tenth)))
