"""Second retrieval stage: ranking candidate passages by their context and their best lines."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import groupby
from operator import attrgetter, or_
from typing import TypeVar

from ctxladder.core.passages import Passage, PassageKind
from ctxladder.recall import keys
from ctxladder.recall.matching import DATE_BOOST, TermMatches, compute_length_factor, get_kind_prior
from ctxladder.recall.query import Query

# By message offset: the fraction of that message's best score that a passage gains.
# Offsets, radii and the half-life below are counted in messages.
_NEIGHBOR_WEIGHTS = {-2: 0.1, -1: 0.2, 1: 0.15, 2: 0.05}
REGION_WEIGHT, REGION_RADIUS = 0.2, 8
COVERAGE_WEIGHT, COVERAGE_RADIUS = 0.4, 4
UNMATCHED_TOOL_FACTOR = 0.15  # unlike prose, a tool call next to a match is rarely related to it
SAME_MESSAGE_WEIGHT = 0.2
ADJACENT_PASSAGE_WEIGHT = 0.3
OTHER_SPEAKER_FACTOR = 0.4
TIME_MENTION_FACTOR, TIME_QUERY_FACTOR = 1.2, 1.7
RECENCY_BOOST, RECENCY_HALF_LIFE = 1.0, 30  # files and tool output go stale; prose does not
IN_VIEW_FACTOR = 0.3  # the passage is already in the model's context
UPDATE_SCORE_RATIO = 0.8  # fraction of the best score
BEST_LINE_SCORE_RATIO = 0.995  # fraction of the best score
SIZE_PENALTY_EXPONENT = 0.12
RARE_MATCH_SCORE_RATIO = 0.5  # fraction of the best score
MAX_PROSE_NEIGHBORS, MAX_TOOL_NEIGHBORS = 30, 5  # passages of one message

Scores = dict[Passage, float]
_T = TypeVar("_T")


def get_neighbor_indexes(candidates: Sequence[Passage]) -> set[int]:
    """Return the indexes of the messages whose passages may gain from `candidates`."""
    return {
        passage.message_index + offset
        for passage in candidates
        for offset in (0, *_NEIGHBOR_WEIGHTS)
    }


def limit_neighbors(
    matches: TermMatches, neighbors: Iterable[Passage], best_matches: Iterable[Passage]
) -> list[Passage]:
    """Return each message's best `neighbors`, and those that adjoin one of `best_matches`.

    `neighbors` are grouped by message. Without a limit, one long log would dominate the cost.
    """
    adjoining_numbers = {
        keys.get_sequence_number(each.key) + offset for each in best_matches for offset in (-1, 1)
    }
    selected: list[Passage] = []
    for _, group in groupby(neighbors, attrgetter("message_index")):
        passages = sorted(group, key=lambda each: -matches.scores.get(each.key, 0))
        limit = MAX_PROSE_NEIGHBORS if keys.is_prose(passages[0].key) else MAX_TOOL_NEIGHBORS
        selected += passages[:limit]
        selected += [
            passage
            for passage in passages[limit:]
            if keys.get_sequence_number(passage.key) in adjoining_numbers
        ]
    return selected


def rank_passages(
    matches: TermMatches,
    passages: Iterable[Passage],
    best_line_passages: Sequence[Passage],
    cut_index: int,
) -> Scores:
    """Return the scores of `passages`, best first.

    A passage gains from matches in nearby messages, because an answer is often next to the message
    that has the query's terms. `best_line_passages` rank near the top. If `cut_index` is not 0,
    passages at or after it are in the model's context and rank lower.
    """
    passages = list(passages)
    match_scores = {
        passage: score * compute_length_factor(passage.key & keys.FEATURE_MASK)
        for passage in passages
        if (score := matches.scores.get(passage.key))
    }
    top_score = max(match_scores.values(), default=0) or 1
    match_scores = {passage: (score / top_score) ** 1.25 for passage, score in match_scores.items()}
    base_scores = dict.fromkeys(passages, 0.0) | match_scores
    factors = _compute_score_factors(base_scores, matches.query, cut_index)
    scores = _add_context_scores(base_scores, matches)
    newest_index = max((passage.message_index for passage in passages), default=0)
    date_weights = matches.date_weights
    for passage, score in scores.items():
        if passage.key in date_weights:
            score += date_weights[passage.key] * (DATE_BOOST * score + 0.225)
        score *= factors[passage]
        if not keys.is_prose(passage.key):
            age = newest_index - passage.message_index
            score *= 1 + RECENCY_BOOST * RECENCY_HALF_LIFE / (RECENCY_HALF_LIFE + age)
        scores[passage] = score
    if match_scores and not date_weights:
        # The best match must outrank the neighbors that gain their score from it.
        best_match = _find_best(
            {each: score * factors[each] for each, score in match_scores.items()}
        )
        scores[best_match] = 1.01 * max(scores.values())
    top_score = max(scores.values(), default=0)
    top_match_score = max(matches.scores.values(), default=1)
    for rare_match in find_rare_term_matches(matches, scores):
        scores[rare_match] = max(
            scores[rare_match],
            RARE_MATCH_SCORE_RATIO * top_score * matches.scores[rare_match.key] / top_match_score,
        )
    for line_rank, passage in enumerate(best_line_passages):
        scores[passage] = max(
            scores[passage], BEST_LINE_SCORE_RATIO * top_score * (1 - line_rank / 20)
        )
    if scores:
        for update in _find_updates(scores, match_scores, matches.query):
            scores[update] = max(scores[update], UPDATE_SCORE_RATIO * max(scores.values()))
    return _sort_by_score(scores)


def find_rare_term_matches(matches: TermMatches, passages: Iterable[Passage]) -> list[Passage]:
    """Return the best match of each rare term, best first.

    Similar passages must not displace these from the results.
    """

    def get_sort_key(key: int) -> tuple[float, int]:
        return matches.scores[key], key

    passages_by_key = {
        passage.key: passage for passage in passages if passage.key in matches.scores
    }
    best_keys = {
        max(shared_keys, key=get_sort_key)
        for term_keys in matches.rare_postings
        if (shared_keys := passages_by_key.keys() & term_keys)
    }
    return [passages_by_key[key] for key in sorted(best_keys, key=get_sort_key, reverse=True)]


def _add_context_scores(base_scores: Scores, matches: TermMatches) -> Scores:
    """Return `base_scores` plus the gains from nearby messages and adjacent passages."""
    message_scores: dict[int, float] = {}
    for passage, score in base_scores.items():
        if score >= message_scores.get(passage.message_index, 0):
            message_scores[passage.message_index] = score
    context_scores = _compute_term_coverage(base_scores, matches)
    for index, window in _iter_windows(REGION_RADIUS, message_scores):
        context_score = context_scores[index] + REGION_WEIGHT * max(window)
        for offset, weight in _NEIGHBOR_WEIGHTS.items():
            context_score += weight * message_scores.get(index + offset, 0)
        context_scores[index] = context_score
    scores: Scores = {}
    previous, previous_score, previous_gain = None, 0.0, 0.0
    for passage in sorted(base_scores, key=attrgetter("key")):
        index, score, gain = passage.message_index, base_scores[passage], 0.0
        message_score, context_score = message_scores[index], context_scores[index]
        if not (message_score or keys.is_prose(passage.key)):
            context_score *= UNMATCHED_TOOL_FACTOR
        if (
            previous
            and previous.message_index == index
            and keys.are_adjacent(previous.key, passage.key)
        ):
            gain = previous_score  # a passage gains from the better of the two adjacent ones
            scores[previous] += ADJACENT_PASSAGE_WEIGHT * max(0, score - previous_gain)
        scores[passage] = (
            score
            + context_score
            + SAME_MESSAGE_WEIGHT * (message_score - score)
            + ADJACENT_PASSAGE_WEIGHT * gain
        )
        previous, previous_score, previous_gain = passage, score, gain
    return scores


def _compute_term_coverage(passages: Iterable[Passage], matches: TermMatches) -> dict[int, float]:
    """Return, by message index, a score for the query terms that occur in nearby messages.

    A topic's terms are often spread over several messages, none of which has them all.
    """
    indexes_by_key = {passage.key: passage.message_index for passage in passages}
    term_masks = dict.fromkeys(indexes_by_key.values(), 0)
    for key, mask in matches.compute_term_masks(indexes_by_key).items():
        term_masks[indexes_by_key[key]] |= mask
    window_masks = {
        index: reduce(or_, masks) for index, masks in _iter_windows(COVERAGE_RADIUS, term_masks)
    }
    weights = {mask: matches.sum_term_weights(mask) for mask in set(window_masks.values())}
    max_weight = max(weights.values(), default=0) or 1
    return {
        index: COVERAGE_WEIGHT * (weights[mask] / max_weight) ** 2
        for index, mask in window_masks.items()
    }


def _iter_windows(radius: int, values: Mapping[int, _T]) -> Iterator[tuple[int, list[_T]]]:
    """Yield each index in `values` with the values of all indexes within `radius` of it."""
    indexes = sorted(values)
    ordered_values = [values[index] for index in indexes]
    start, stop = 0, 0
    bounds = [*indexes, math.inf]
    for index in indexes:
        while indexes[start] < index - radius:
            start += 1
        while bounds[stop] <= index + radius:
            stop += 1
        yield index, ordered_values[start:stop]


def _compute_score_factors(passages: Iterable[Passage], query: Query, cut_index: int) -> Scores:
    """Return the multipliers for kind, speaker, time mentions, visibility and size."""
    priors, factors = _list_kind_priors(query.is_about_answers), {}
    time_factor = TIME_QUERY_FACTOR if query.is_about_time else TIME_MENTION_FACTOR
    for passage in passages:
        key = passage.key
        factor = priors[key & keys.KIND_MASK] / (passage.size_bytes + 100) ** SIZE_PENALTY_EXPONENT
        if query.speaker and passage.speaker != query.speaker:
            factor *= OTHER_SPEAKER_FACTOR
        if key & keys.TIME_FLAG:
            factor *= time_factor
        if 0 < cut_index <= passage.message_index:
            factor *= IN_VIEW_FACTOR
        factors[passage] = factor
    return factors


@cache
def _list_kind_priors(is_about_answers: bool) -> list[float]:
    return [get_kind_prior(kind, is_about_answers) for kind in PassageKind]


def _find_updates(scores: Scores, match_scores: Scores, query: Query) -> list[Passage]:
    """Return the later passages that restate or change the best passage.

    The best passage may be outdated, so the newest statement on its topic accompanies it.
    """
    best, priors = _find_best(scores), _list_kind_priors(query.is_about_answers)
    later_passages = [each for each in scores if each.message_index > best.message_index]
    later_passages.sort(key=attrgetter("key"), reverse=True)
    best_score = match_scores.get(best, 0) * priors[best.key & keys.KIND_MASK]
    direct_scores = {
        passage: match_scores[passage] * priors[passage.key & keys.KIND_MASK]
        for passage in later_passages
        if best_score and passage in match_scores
    }
    restatements = [each for each, score in direct_scores.items() if score >= 0.8 * best_score]
    changes = [
        passage
        for passage, score in direct_scores.items()
        if passage.key & keys.CHANGE_FLAG and score >= 0.4 * best_score
    ]
    corrections = [
        passage
        for passage in later_passages
        if passage.key & keys.CHANGE_FLAG and _is_immediate_correction(passage, best)
    ]
    best_changes = sorted(changes, key=direct_scores.__getitem__, reverse=True)
    return restatements[:1] + changes[:1] + corrections[:1] + best_changes[:1]


def find_later_updates(
    matches: TermMatches, rare_match: Passage, passages: Iterable[Passage]
) -> list[Passage]:
    """Return the later `passages` that may supersede `rare_match`.

    These are the newest one that shares a rare term with it, and any immediate corrections.
    """
    related_keys = {
        key
        for term_keys in matches.rare_postings
        if rare_match.key in term_keys
        for key in term_keys
    }
    later_passages = sorted(
        (passage for passage in passages if passage.key > rare_match.key),
        key=lambda passage: -passage.key,
    )
    related = [passage for passage in later_passages if passage.key in related_keys]
    corrections = [
        passage for passage in later_passages if _is_immediate_correction(passage, rare_match)
    ]
    return related[:1] + corrections


def _is_immediate_correction(passage: Passage, original: Passage) -> bool:
    """Return whether `passage` states a change within two messages of `original`.

    A correction such as "make that 6543" shares no term with what it corrects.
    """
    return (
        passage.message_index <= original.message_index + 2
        and bool(passage.key & keys.CHANGE_FLAG)
        and keys.get_passage_kind(passage.key) in (PassageKind.STATEMENT, PassageKind.NAMED_SPEAKER)
    )


def _find_best(scores: Scores) -> Passage:
    """Return the passage with the highest score, and among equals the newest."""
    top_score = max(scores.values())
    return max(
        (each for each, score in scores.items() if score == top_score), key=attrgetter("key")
    )


def _sort_by_score(scores: Scores) -> Scores:
    passages = sorted(scores, key=attrgetter("key"), reverse=True)
    return {each: scores[each] for each in sorted(passages, key=scores.__getitem__, reverse=True)}


UNIQUE_LINE_BONUS = 0.6  # divided by the number of lines with the same template
# The total term weight that a line must match, for a question and for any other query.
MIN_LINE_WEIGHT_FOR_QUESTION, MIN_LINE_WEIGHT = 1.4, 2.5
NEAR_BEST_LINE_RATIO = 0.75  # fraction of the best line's score

# Each starts with a plain character class, which `re` searches several times faster.
_SENTENCE_END = re.compile(r"[.!?] (?=[A-Z])")
_NUMBER = re.compile(r"\d\d*")
_ENGLISH_SUFFIX = re.compile(r"(?<=[a-z]{3})(?:ing|ed|es|[sey])$")


def rank_by_best_line(query: Query, texts: Mapping[Passage, str]) -> list[Passage]:
    """Return the passages that contain the best-matching lines, best first.

    This is for when more passages match than can be shown. In a log or a table, nearly every
    passage has the query's terms. The answer differs in that the terms share one line, and that
    this line is not one of many with the same template, that is, differing only in their numbers.
    Each template is represented by its newest passage.
    """
    query_numbers = set(_NUMBER.findall(" ".join(query.words)))

    def mask_number(number: re.Match[str]) -> str:
        return number[0] if number[0] in query_numbers else ""

    @cache  # a file that was read twice has the same passages twice
    def list_templates(text: str) -> list[str]:
        has_query_number = any(number in text for number in query_numbers)
        return _split_lines(_NUMBER.sub(mask_number if has_query_number else "", text))

    templates: list[str] = []
    owners: list[Passage] = []
    for passage in sorted(texts, key=attrgetter("key")):
        templates += (lines := list_templates(texts[passage]))
        owners += [passage] * len(lines)
    template_counts = Counter(templates)
    newest_passages = dict(zip(templates, owners, strict=True))
    scores = {
        line: score * (1 + UNIQUE_LINE_BONUS / template_counts[line])
        for line, score in _score_lines(query, template_counts).items()
    }
    min_score = NEAR_BEST_LINE_RATIO * max(scores.values(), default=0)
    best_templates = sorted(
        (line for line in scores if scores[line] >= min_score), key=lambda line: -scores[line]
    )
    return list(dict.fromkeys(newest_passages[template] for template in best_templates))


def _split_lines(text: str) -> list[str]:
    """Return the lines and sentences of `text`, stripped and in lowercase."""
    text = _SENTENCE_END.sub(lambda end: f"{end[0]}\n", text).lower()
    for mark in "。！？":
        text = text.replace(mark, "\n")
    return list(map(str.strip, text.split("\n")))


def _score_lines(query: Query, lines: Collection[str]) -> dict[str, float]:
    """Return scores for the `lines` that match enough of `query`, weighting terms by line IDF."""
    matched_weights: dict[str, float] = dict.fromkeys(lines, 0)
    scores, text = matched_weights.copy(), "\n".join(["", *lines, ""])
    for term, weight in query.terms.items():
        matching_lines = {line for spelling in term for line in _iterate_lines(text, spelling)}
        idf = math.log(1 + len(lines) / (len(matching_lines) or 1))
        for line in matching_lines:
            matched_weights[line] += weight
            scores[line] += weight * idf
    min_weight = MIN_LINE_WEIGHT_FOR_QUESTION if query.is_question else MIN_LINE_WEIGHT
    return {line: score for line, score in scores.items() if matched_weights[line] >= min_weight}


def _iterate_lines(text: str, spelling: str) -> Iterator[str]:
    """Yield the lines that have the approximate stem of `spelling` at the start of a word.

    `text` starts and ends with a line feed. For a non-ASCII spelling, the stem is its overlapping
    bigrams joined back into the word, and it matches anywhere.
    """
    first, *bigrams = spelling.split()
    stem = _ENGLISH_SUFFIX.sub("", first) + "".join(bigram[1:] for bigram in bigrams)
    index = 0
    while (index := text.find(stem, index + 1)) > 0:
        if not (spelling.isascii() and "a" <= text[index - 1] <= "z"):
            start, index = text.rfind("\n", 0, index) + 1, text.find("\n", index)
            yield text[start:index]
