"""A conversation's request sizes and costs, compared with sending the whole history each time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ctxladder.core.budget_calculator import MIN_SAMPLE_TOKENS
from ctxladder.core.prices import format_dollars
from ctxladder.core.settings import Settings
from ctxladder.formats.dsh import read_cached_tokens, read_prompt_tokens
from ctxladder.formats.json_values import Json
from ctxladder.formats.models import get_list_prices, resolve_prices
from ctxladder.hosts.dsh.event_log import EventLog, RequestUsage
from ctxladder.hosts.dsh.ui.budget import describe_prices
from ctxladder.hosts.dsh.ui.snapshot import ContextSnapshot

MAX_CHART_POINTS = 400


@dataclass(frozen=True)
class _Point:
    """One request, and the baseline: its token counts if nothing had been compacted."""

    usage: RequestUsage
    baseline_tokens: int
    baseline_cached_tokens: int


def build_cost_history(snapshot: ContextSnapshot, language: str) -> Json:
    """Return the chart and its totals. Only the baseline's growth across an edit is estimated."""
    conversation, log = snapshot.conversation, snapshot.conversation.log
    points = list(_iterate_points(log))
    calls = conversation.list_summary_calls()
    summary_tokens = sum(read_prompt_tokens(c["usage"]) + c["usage"]["outputTokens"] for c in calls)
    sent_tokens = sum(point.usage.prompt_tokens for point in points) + summary_tokens
    compaction_indexes = {report.at for report in conversation.session.list_compactions()}
    models = dict.fromkeys(point.usage.model for point in points)
    return {
        "points": _downsample_points(points, compaction_indexes),
        "requests": len(points),
        "summaryCalls": len(calls),
        "tokens": _compute_savings(sent_tokens, sum(point.baseline_tokens for point in points)),
        "dollars": _compute_dollar_savings(points, calls, conversation.settings),
        "prices": [describe_prices(conversation.settings, model, language) for model in models],
    }


def _iterate_points(log: EventLog) -> Iterator[_Point]:
    """A point depends only on the requests up to it, so that later changes do not alter it."""
    cumulative_tokens = [0, *accumulate(log.originals.token_counts)]
    previous: _Point | None = None
    hit_rate = 1.0
    reported_growth = estimated_growth = 0  # over the requests that followed no edit
    for usage in log.usages:
        start, stop = previous.usage.reply_index if previous else 0, usage.reply_index
        estimated_tokens = cumulative_tokens[stop] - cumulative_tokens[start]
        baseline_tokens, cached_tokens = usage.prompt_tokens, usage.cached_tokens
        if previous and usage.follows_edit:
            has_sample = min(reported_growth, estimated_growth) >= MIN_SAMPLE_TOKENS
            token_scale = reported_growth / estimated_growth if has_sample else 1
            added_tokens = round(token_scale * estimated_tokens)
            baseline_tokens = max(usage.prompt_tokens, previous.baseline_tokens + added_tokens)
            cached_tokens = round(previous.baseline_tokens * hit_rate)
        elif previous:
            # A cache miss that follows no edit would have occurred in the baseline too.
            hit_rate = min(1, cached_tokens / max(previous.usage.prompt_tokens, 1))
            removed_tokens = previous.baseline_tokens - previous.usage.prompt_tokens
            baseline_tokens += removed_tokens
            reported_growth += usage.prompt_tokens - previous.usage.prompt_tokens
            estimated_growth += estimated_tokens
            cached_tokens += round(removed_tokens * hit_rate)
        previous = _Point(usage, baseline_tokens, cached_tokens)
        yield previous


def _compute_dollar_savings(
    points: Sequence[_Point], summary_calls: list[Json], settings: Settings
) -> Json | None:
    """Return None if a model has no known price. Replies cost the same, and are excluded."""
    candidates = {call["model"]: get_list_prices(call["model"]) for call in summary_calls}
    candidates |= {m: resolve_prices(settings, m) for m in {point.usage.model for point in points}}
    prices_by_model = {model: prices for model, prices in candidates.items() if prices}
    if not prices_by_model or len(prices_by_model) < len(candidates):
        return None
    actual_cost = baseline_cost = 0.0
    for point in points:
        prices = prices_by_model[point.usage.model]
        actual_cost += prices.compute_cost(point.usage.prompt_tokens, point.usage.cached_tokens)
        baseline_cost += prices.compute_cost(point.baseline_tokens, point.baseline_cached_tokens)
    for call in summary_calls:
        usage = call["usage"]
        actual_cost += prices_by_model[call["model"]].compute_cost(
            read_prompt_tokens(usage), read_cached_tokens(usage), usage["outputTokens"]
        )
    savings = _compute_savings(actual_cost, baseline_cost)
    # Unsigned, because the page's label says whether it is a saving.
    formatted = {key: format_dollars(abs(savings[key])) for key in ("saved", "spent", "whole")}
    return savings | {"shown": formatted}


def _compute_savings(actual: float, baseline: float) -> Json:
    saved = round(baseline - actual, 6)
    fraction = baseline and saved / baseline
    return {"spent": actual, "whole": baseline, "saved": saved, "share": fraction}


def _downsample_points(points: Sequence[_Point], compaction_indexes: set[int]) -> list[Json]:
    """Return evenly spaced points, plus the first, the last and those around each compaction."""
    stride, required_indexes = len(points) // MAX_CHART_POINTS + 1, {0, len(points) - 1}
    rows: list[Json] = []
    start = 0
    for index, point in enumerate(points):
        stop = point.usage.reply_index + 1
        is_compacted = not compaction_indexes.isdisjoint(range(start, stop))
        sizes = {"sent": point.usage.prompt_tokens, "whole": point.baseline_tokens}
        rows.append({"request": index + 1, **sizes, "slept": is_compacted})
        if is_compacted:
            required_indexes |= {index - 1, index}
        start = stop
    return [row for i, row in enumerate(rows) if i % stride == 0 or i in required_indexes]
