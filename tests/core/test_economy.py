"""Economy mode, and the trigger and reason that each mode reports."""

import time
from functools import partial
from string import Formatter

import pytest

from ctxladder.core.economy import CompactionCycle, Pricing, find_cheapest_trigger
from ctxladder.core.prices import Prices, Rates
from ctxladder.prompts import load_notices
from ctxladder.replay.baselines import generate_stub_summary
from tests.support.conversations import (
    collect_compactions,
    generate_history,
    list_requests,
    make_assistant,
    make_user,
    replay_history,
)

PRICES = "input=1 cached=0.1 output=4"
SMALL_TAIL_SETTINGS = {"window": 1_000_000, "retain_tokens": 1500, "max_summary_tokens": 600}


@pytest.fixture
def economy_ladder(ladder):
    return partial(
        ladder, mode="economy", prices=PRICES, cache_lifetime_seconds=300, **SMALL_TAIL_SETTINGS
    )


@pytest.fixture
def clock(monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def compute_total_cost(session, messages, prices):
    total_cost, previous = 0, []
    for history in list_requests(messages):
        sent = session.prepare(history)
        is_cache_hit = previous and sent[: len(previous[0])] == previous[0]
        total_cost += prices.compute_cost(session.last.tokens, previous[1] if is_cache_hit else 0)
        previous = sent, session.last.tokens
    return total_cost


def test_cheapest_trigger_matches_closed_form():
    prices = Prices((Rates(uncached=0.3, cached=0.006, cache_write=0.3, output=1.2),))
    cycle = CompactionCycle(Pricing(prices), 1000, 5000, 30_000, 16_000, 0, 900_000)
    span = (2 * 30_000 * (0.3 - 0.006) * 1000 / 0.006) ** 0.5
    assert find_cheapest_trigger(cycle).tokens == pytest.approx(35_000 + span, rel=0.03)


def test_economy_costs_less_than_never_compacting(economy_ladder, ladder):
    prices, messages = Prices((Rates(1, 0.1, 1, 4),)), generate_history(120)
    economy_cost = compute_total_cost(economy_ladder().session("economy"), messages, prices)
    assert economy_cost < 0.6 * compute_total_cost(
        ladder(**SMALL_TAIL_SETTINGS).session("ladder"), messages, prices
    )


def test_trigger_depends_on_prices_growth_and_summarizer(economy_ladder):
    def get_trigger_tokens(name, word_count=300, **settings):
        session = economy_ladder(**settings).session(name)
        session.prepare(generate_history(6, word_count))
        return session.last.trigger_tokens

    default_trigger = get_trigger_tokens("usual")
    assert (
        get_trigger_tokens("cheap cache", prices="input=1 cached=0.01 output=4") > default_trigger
    )
    assert (
        get_trigger_tokens("expensive writes", prices="input=1 cached=0.1 write=2 output=4")
        > default_trigger
    )
    assert get_trigger_tokens("slow", word_count=100) < default_trigger
    same_model_trigger = get_trigger_tokens("model", summarizer=str)
    assert (
        default_trigger
        < same_model_trigger
        < get_trigger_tokens("other", summarizer=str, summarization_model="gpt-4")
    )


def test_free_cache_defers_compaction_to_ceiling(economy_ladder):
    session = economy_ladder(window=16_000, prices="input=1 cached=0 output=4").session("s")
    first_report = collect_compactions(session, generate_history(40))[0]
    assert (first_report.cause, first_report.tokens_before > 13_000) == ("ceiling", True)
    assert session.last.reason.key == "awake_ceiling"


def test_compaction_precedes_long_context_price_step(economy_ladder):
    prices = "input=1 cached=0.001 output=4; above=10k input=2 cached=0.2 output=6"
    session = economy_ladder(prices=prices).session("s")
    results = [
        session.prepare(history) and session.last for history in list_requests(generate_history(60))
    ]
    assert 8500 < max(result.tokens for result in results) <= 10_000
    assert {result.reason.key for result in results if result.sleep} == {"slept_price_step"}


@pytest.mark.parametrize(
    "summarizer", [None, partial(generate_stub_summary, 200)], ids=["extracted", "model"]
)
def test_minimum_tail_is_retained_without_cache_discount(economy_ladder, summarizer):
    session = economy_ladder(prices="input=1 output=1", summarizer=summarizer).session("s")
    compacted_results = []
    for history in list_requests(generate_history(40)):
        session.prepare(history)
        session.wait()
        compacted_results += [session.last] if session.last.sleep else []
    assert 4 <= len(compacted_results) <= 10
    assert all(result.round_tokens >= 1500 for result in compacted_results)
    assert {result.sleep.author for result in compacted_results} == {
        "model" if summarizer else "extraction"
    }


def test_unknown_prices_fall_back_to_ladder_mode_with_notice(ladder):
    session = ladder(mode="economy", model="my-own-model").session("economy")
    assert replay_history(session, generate_history(30)) == replay_history(
        ladder().session("ladder"), generate_history(30)
    )
    assert [notice.key for notice in session.last.notices] == ["prices_unknown"]


def test_request_model_selects_prices(ladder):
    session = ladder(mode="economy", window=0).session("s")
    session.prepare(generate_history(6), model="deepseek-flash")
    assert 40_000 < session.last.trigger_tokens < 150_000
    assert not session.last.notices


def test_expired_cache_triggers_compaction_without_summary_call(economy_ladder, clock):
    calls = []
    create_ladder = partial(
        economy_ladder, prices="input=1 cached=0.01 output=4", summarizer=calls.append
    )
    session, history = create_ladder().session("s"), generate_history(14)
    replay_history(session, history)
    clock[0] += 299
    history += [make_assistant("Done."), make_user("Go on.")]
    assert session.prepare(history) == history

    clock[0] += 3000
    assert create_ladder().session("s").prepare(history) == history, (
        "a retry does not count as idle time"
    )

    history += [make_assistant("Done again."), make_user("And now?")]
    outgoing = session.prepare(history)
    assert "50-minute pause" in session.last.reason
    assert (session.last.sleep.reason["en"], calls) == (session.last.reason, [])
    assert session.last.trigger_tokens > 10_000
    assert session.prepare(history) == create_ladder().session("s").prepare(history) == outgoing


def test_expired_cache_with_short_history_starts_no_summary(economy_ladder, clock):
    calls, history = [], generate_history(7)
    session = economy_ladder(
        prices="input=1 cached=0.01 output=4", summarizer=calls.append
    ).session("s")
    session.prepare(history)
    clock[0] += 3000
    session.prepare([*history, make_assistant("Done."), make_user("Go on.")])
    session.wait()
    assert (session.last.sleep, calls) == (None, [])


def test_request_on_another_branch_refreshes_cache_time(economy_ladder, clock):
    session = economy_ladder(prices="input=1 cached=0.01 output=4").session("s")
    history = generate_history(14)
    session.prepare(history)
    for attempt in range(3):
        clock[0] += 200
        session.prepare([*history, make_assistant("Done."), make_user(f"Try {attempt}.")])
        assert session.last.sleep is None


@pytest.mark.parametrize(
    ("previous_time", "current_time", "fields", "expects_compaction"),
    [
        ("2026-03-01T10:00:00Z", "2026-03-01T10:06:00Z", {}, True),
        ("2026-03-01T10:00:00Z", "2026-03-01T18:04:00+08:00", {}, False),
        (1_772_359_200_000, 1_772_359_600, {}, True),
        ("yesterday", float("inf"), {}, False),
        (0, 400, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, False),
        (0, 4000, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, True),
    ],
)
def test_message_timestamps_determine_cache_expiry(
    economy_ladder, previous_time, current_time, fields, expects_compaction
):
    *earlier_messages, last_message = generate_history(14)
    messages = [
        *earlier_messages,
        last_message | {"time": previous_time},
        make_assistant("Done."),
        make_user("Next.") | {"time": current_time},
    ]
    session = economy_ladder(prices="input=1 cached=0.01 output=4").session("s")
    session.prepare_request({"messages": messages, **fields})
    assert bool(session.last.sleep) == expects_compaction


def test_restart_at_every_step_gives_same_requests(economy_ladder, tmp_path):
    histories = list_requests(generate_history(30))
    restarted_requests = [economy_ladder().session("s").prepare(history) for history in histories]
    continuous_session = economy_ladder(archive_directory=tmp_path / "other").session("s")
    assert (
        restarted_requests
        == [continuous_session.prepare(history) for history in histories]
        != histories
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"window": 12_000},
        {"context_limit": 6000},
        {"window": 12_000, "context_ratio_percent": 50},
        {"mode": "economy", "prices": PRICES, **SMALL_TAIL_SETTINGS},
    ],
    ids=["ladder", "absolute", "ratio", "economy"],
)
def test_each_mode_compacts_at_reported_trigger_with_reason(ladder, settings):
    session = ladder(archive_recall=False, **settings).session("s")
    previous_trigger = None
    compaction_count = 0
    for history in list_requests(generate_history(40)):
        session.prepare(history)
        result = session.last
        assert result.reason.key.startswith("slept" if result.sleep else "awake")
        assert result.tokens <= result.trigger_tokens
        if result.sleep:
            assert result.sleep.tokens_before == pytest.approx(previous_trigger + 200, abs=300)
            assert result.sleep.reason == {"en": result.reason, "zh": result.reason.said_in("zh")}
            compaction_count += 1
        previous_trigger = result.trigger_tokens
    assert compaction_count >= 2


@pytest.mark.parametrize("settings", [{"window": 0}, {"auto": False}])
def test_trigger_is_none_without_window_or_auto(ladder, settings):
    session = ladder(**settings).session("s")
    session.prepare(generate_history(2))
    assert session.last.trigger_tokens is None


def test_notice_translations_have_same_placeholders():
    for templates in load_notices().values():
        en, zh = (
            {part[1] for part in Formatter().parse(templates[language])} - {None}
            for language in ("en", "zh")
        )
        assert en == zh
