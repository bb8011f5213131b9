"""First retrieval stage: scoring passages by the query's terms, using only their keys."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache
from itertools import chain, compress
from typing import NamedTuple

from ctxladder.core.passages import PassageKind
from ctxladder.recall import keys
from ctxladder.recall.postings import intersect_postings
from ctxladder.recall.query import Query, Term

MAX_SCANNED_POSTINGS = 3000  # beyond this, a term only adds to existing candidates' scores
MAX_COMMON_TERMS = 4  # of the terms with more postings than that, only the heaviest are scored
DATE_BOOST = 2.5
RARE_TERM_MAX_PASSAGES = 6  # every match of a term this rare is a candidate
MAX_RARE_TERMS = 8
FIRST_SORTED_COUNT = 200  # the best keys, approximately
SAMPLE_STEP = 8  # their minimum score is estimated from one score in this many
UNMATCHED_TERM_WEIGHT = 0.5  # share of an unmatched term's weight in the query's total
NEAR_BEST_RATIO = 0.7  # fraction of the best score
IDF_EXPONENT = 1.2
# User statements outrank user questions and the assistant's earlier answers.
_KIND_PRIORS = {
    PassageKind.QUESTION: 0.7,
    PassageKind.ANSWER: 0.2,
    PassageKind.CALL: 1.2,
    PassageKind.OUTPUT: 0.7,
    PassageKind.PASTE: 0.45,
}


class ScoredTerm(NamedTuple):
    """A `_TermGroup` whose weight is in the scores."""

    weight: float
    scored_keys: Set[int]  # the keys that have a score and the term
    postings: Sequence[int]  # all keys that have the term, or none if all are in `scored_keys`


@dataclass(frozen=True)
class TermMatches:
    """The first-stage scores of the passages that match a query."""

    query: Query
    scores: dict[int, float]  # by passage key
    date_weights: Mapping[int, float]  # by key: proximity to the date in the query
    relevance_threshold: float  # the minimum score of a clearly relevant passage
    scored_terms: Sequence[ScoredTerm]
    rare_postings: Sequence[Sequence[int]]  # the keys that match each rare term

    def is_clearly_relevant(self, key: int) -> bool:
        """Return whether the score of `key` reaches `relevance_threshold`."""
        return self.scores.get(key, 0) >= self.relevance_threshold > 0

    def select_near_best_keys(self, max_count: int) -> list[int]:
        """Return up to `max_count` keys that score close to the best, best first."""
        min_score = NEAR_BEST_RATIO * max(self.scores.values(), default=0)
        near_best = {key: score for key, score in self.scores.items() if score >= min_score}
        return sort_keys_by_score(near_best)[:max_count]

    def compute_term_masks(self, passage_keys: Iterable[int]) -> dict[int, int]:
        """Return for each key an integer with one bit for each of `scored_terms` that it has."""
        masks = dict.fromkeys(passage_keys, 0)
        unscored_keys = {key: None for key in masks if key not in self.scores}.keys()
        for bit, (_, scored_keys, postings) in enumerate(self.scored_terms):
            for key in chain(
                masks.keys() & scored_keys, intersect_postings(unscored_keys, postings)
            ):
                masks[key] |= 1 << bit
        return masks

    def sum_term_weights(self, term_mask: int) -> float:
        """Return the total weight of the terms whose bits are set in `term_mask`."""
        return sum(
            [term.weight for bit, term in enumerate(self.scored_terms) if term_mask >> bit & 1]
        )

    def iterate_best_keys(self) -> Iterator[int]:
        """Yield keys by score, adjusted for length, kind and date; among equals, the newest first.

        Most callers need only the first few, so the others are sorted on demand.
        """
        factors, mask = build_feature_factors(self.query.is_about_answers), keys.FEATURE_MASK
        scores = self.scores
        if self.date_weights:
            scores = scores | {
                key: scores.get(key, 0) * (1 + DATE_BOOST * weight)
                for key, weight in self.date_weights.items()
            }
        values = [score * factors[key & mask] for key, score in scores.items()]
        sample = sorted(values[::SAMPLE_STEP], reverse=True)
        threshold = min(sample[: FIRST_SORTED_COUNT // SAMPLE_STEP], default=0.0)
        for is_selected in (threshold.__le__, threshold.__gt__):
            pairs = compress(zip(scores, values, strict=True), map(is_selected, values))
            yield from sort_keys_by_score(dict(pairs))


@dataclass
class _TermGroup:
    """Terms that occur in the same passages, such as the bigrams of a Chinese phrase."""

    keys: Sequence[int]
    weight: float  # the sum over the terms
    is_within_scan_limit: bool


def match_terms(
    query: Query,
    postings: Mapping[Term, Sequence[int]],
    date_weights: Mapping[int, float],
    passage_count: int,
) -> TermMatches:
    """Score each passage in `postings` by the sum of the weights of its matching terms.

    Terms are weighted by inverse document frequency (IDF) among the session's `passage_count`
    passages. Repetitions within a passage are ignored.
    """
    scores: dict[int, float] = {}
    groups: list[_TermGroup] = []
    term_weights, rare_postings = query.compound_terms | query.terms, []
    total_weight, scanned_count = 0.0, 0
    for term in sorted(term_weights, key=lambda term: (len(postings[term]), term)):
        term_keys = postings[term]
        weight = term_weights[term] * compute_idf(max(len(term_keys), 1), passage_count)
        if not term_keys:
            total_weight += UNMATCHED_TERM_WEIGHT * weight if term in query.terms else 0
            continue
        total_weight += weight
        if len(term_keys) <= RARE_TERM_MAX_PASSAGES and term_weights[term] > 0.5:
            rare_postings.append(term_keys)
        scanned_count += len(term_keys)
        if group := next((each for each in groups if each.keys == term_keys), None):
            group.weight += weight
        else:
            groups.append(_TermGroup(term_keys, weight, scanned_count <= MAX_SCANNED_POSTINGS))
    long_groups = [group for group in groups if len(group.keys) > MAX_SCANNED_POSTINGS]
    for group in sorted(long_groups, key=lambda group: -group.weight)[MAX_COMMON_TERMS:]:
        groups.remove(group)
        total_weight -= group.weight
    scored_terms = [_add_term_scores(scores, group) for group in groups]
    # Require 30% of the query's weight, capped for long queries at that of 2.5 unique terms.
    relevance_threshold = min(0.3 * total_weight, 2.5 * compute_idf(1, passage_count))
    return TermMatches(
        query,
        scores,
        date_weights,
        relevance_threshold,
        scored_terms,
        rare_postings[:MAX_RARE_TERMS],
    )


def _add_term_scores(scores: dict[int, float], group: _TermGroup) -> ScoredTerm:
    """Add the group's weight to `scores`. After a group that is not added whole, no key is new."""
    weight = group.weight
    accepts_new_keys = group.is_within_scan_limit or len(scores) < MAX_SCANNED_POSTINGS / 10
    new_keys = group.keys[-MAX_SCANNED_POSTINGS:] if accepts_new_keys else ()
    new_scores, is_whole = dict.fromkeys(new_keys, weight), len(new_keys) == len(group.keys)
    if is_whole:
        shared_keys: Iterable[int] = scores.keys() & new_scores.keys()
    else:
        shared_keys = intersect_postings(scores.keys(), group.keys)
    for key in shared_keys:
        new_scores[key] = scores[key] + weight
    scores.update(new_scores)
    return ScoredTerm(weight, new_scores.keys(), () if is_whole else group.keys)


def get_kind_prior(key: int, is_about_answers: bool) -> float:
    """Return the score multiplier for the passage's kind."""
    kind = keys.get_passage_kind(key)
    return 1.0 if is_about_answers and kind is PassageKind.ANSWER else _KIND_PRIORS.get(kind, 1.0)


@cache
def compute_length_factor(feature_bits: int) -> float:
    """Return the score multiplier that normalizes for the passage's length."""
    return 1 / (0.7 + 0.3 * math.sqrt(keys.get_approximate_bytes(feature_bits) / 300))


def sort_keys_by_score(scores: Mapping[int, float]) -> list[int]:
    """Return the best first, and among equals the newest. Two plain sorts beat one of tuples."""
    return sorted(sorted(scores, reverse=True), key=scores.__getitem__, reverse=True)


def compute_idf(match_count: int, passage_count: int) -> float:
    return math.pow(
        math.log(1 + (max(passage_count - match_count, 0) + 0.5) / (match_count + 0.5)),
        IDF_EXPONENT,
    )


@cache
def build_feature_factors(is_about_answers: bool) -> dict[int, float]:
    """Return the score multiplier for each value of a key's feature bits.

    The square root dampens the prior, because a match also boosts neighboring messages.
    """
    feature_values = (
        high_bits | kind for high_bits in range(0, keys.FEATURE_MASK, 8) for kind in PassageKind
    )
    return {
        features: compute_length_factor(features)
        * math.sqrt(get_kind_prior(features, is_about_answers))
        for features in feature_values
    }
