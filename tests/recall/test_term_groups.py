"""Work that recall avoids must not change its results."""

from datetime import date

import pytest

from ctxladder.recall import retrieval
from ctxladder.recall.matching import compute_idf, match_terms
from ctxladder.recall.query import parse_query
from ctxladder.recall.ranking import rank_passages
from tests.support.conversations import make_tool_step, make_user


def test_terms_in_the_same_passages_are_scanned_once_with_their_total_weight():
    query = parse_query("ledger refund parcel", [], date(2026, 1, 1))
    first, second, third = query.terms
    postings = dict.fromkeys(query.compound_terms, ())
    postings |= {first: [1024, 2048], second: [2048, 3072], third: [1024, 2048]}
    matches = match_terms(query, postings, {}, passage_count=100)
    weight = query.terms[first] * compute_idf(2, 100)
    assert matches.scores == pytest.approx({1024: 2 * weight, 2048: 3 * weight, 3072: weight})
    assert len(matches.scored_terms) == 2


def test_result_is_found_by_the_path_of_a_call_that_was_indexed_earlier(ladder, monkeypatch):
    call, result = make_tool_step("rate = 0.0725", path="billing/tariffs.toml")
    session, opening = ladder().session("chat"), [make_user("Go."), call]
    session.remember(opening)
    session.recall("tariffs")  # indexes the call alone
    session.remember([*opening, result])
    matches = []

    def record_matches(*arguments):
        matches.append(match_terms(*arguments))
        return matches[-1]

    monkeypatch.setattr(retrieval, "match_terms", record_matches)
    assert "0.0725" in session.recall("tariffs")
    assert len(matches[0].scores) == 2  # the result matches directly, not only as a neighbor


def test_long_neighboring_message_is_not_ranked_whole(ladder, monkeypatch):
    log = "\n".join(f"INFO worker request order{index} status=200" for index in range(1500))
    session, ranked_counts = ladder().session("chat"), []
    session.remember([make_user("Read the log."), *make_tool_step(log)])

    def record_count(matches, passages, *arguments):
        ranked_counts.append(len(passages))
        return rank_passages(matches, passages, *arguments)

    monkeypatch.setattr(retrieval, "rank_passages", record_count)
    text = session.recall("700")
    assert all(f"order{index} " in text for index in range(692, 709))  # adjacent passages too
    assert ranked_counts[0] < 20


@pytest.mark.parametrize("indexed_count", [0, 1, 17, 35, 36, 39, 40])
def test_count_indexed_finds_the_first_missing_message(ladder, indexed_count):
    session = ladder().session("chat")
    session.remember([make_user(f"Parcel {index} is late.") for index in range(40)])
    branch = session._load_branch()
    hashes = [*branch.prefix_hashes[:indexed_count], *[b"missing"] * (40 - indexed_count)]
    assert branch.archive.search_index.count_indexed(branch.session_id, hashes) == indexed_count
