"""The estimate that `ctxladder run` prints."""

import pytest

from ctxladder.core.prices import Prices, parse_rates
from ctxladder.formats.streams import assemble_stream
from ctxladder.hosts.launcher.costs import CostLedger, StepRecord, TokenUsage, parse_usage

PRICES = Prices(parse_rates("input=10 cached=1 output=0"))


def create_ledger(threshold_tokens):
    """Four steps that each add 10,000 tokens. A compaction before the third removes 30,000."""
    rows = [(0, 40_000, 0), (0, 50_000, 40_000), (30_000, 30_000, 8000), (30_000, 40_000, 30_000)]
    steps = [
        StepRecord(PRICES, removed_tokens, 8000, threshold_tokens, index == 2, TokenUsage(*counts))
        for index, (removed_tokens, *counts) in enumerate(rows)
    ]
    return CostLedger({("session", "model"): steps}, [(PRICES, TokenUsage(51_000, 50_000))])


def test_actual_cost_includes_summary_calls():
    assert create_ledger(0).compute_actual().dollars == pytest.approx(
        0.4 + 0.14 + 0.228 + 0.13 + 0.06
    )


def test_baseline_resends_the_removed_tokens_from_the_cache():
    assert create_ledger(0).compute_baseline().dollars == pytest.approx(0.4 + 0.14 + 0.15 + 0.16)


def test_baseline_includes_the_clients_own_compaction():
    # At the fourth step: a summary call over 60,000 cached tokens, then a request of 15,000.
    expected_dollars = 0.4 + 0.14 + 0.15 + 0.06 + 0.078
    assert create_ledger(65_000).compute_baseline().dollars == pytest.approx(expected_dollars)


def test_an_unknown_price_gives_only_tokens():
    ledger = create_ledger(0)
    ledger.summary_calls.append((None, TokenUsage(1000)))
    totals = ledger.compute_actual()
    assert (totals.tokens, totals.dollars) == (212_000, None)


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 10, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20},
        {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 70}},
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 70}},
        {"prompt_tokens": 100, "prompt_cache_hit_tokens": 70},
    ],
)
def test_usage_of_each_api(usage):
    assert parse_usage(usage) == TokenUsage(100, 70)


def test_a_streamed_summary_keeps_its_usage():
    stream = (
        'data: {"message": {"usage": {"input_tokens": 90, "output_tokens": 1}}}\n\n'
        'data: {"type": "message_delta", "delta": {"stop_reason": "end_turn"},'
        ' "usage": {"input_tokens": 0, "output_tokens": 8}}\n\n'
    )
    assert parse_usage(assemble_stream(stream)["usage"]) == TokenUsage(90, 0, 8)
