"""What a run has cost, and an estimate of what the client would have spent without the proxy."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ctxladder.core.prices import Prices
from ctxladder.formats.json_values import Json
from ctxladder.formats.responses import read_usage

CLIENT_SUMMARY_TOKENS = 2000  # assumed for a compaction by the client itself


@dataclass(frozen=True)
class TokenUsage:
    """The usage that a provider reported for one call."""

    prompt_tokens: int
    cached_tokens: int = 0
    output_tokens: int = 0


def parse_usage(usage: Json) -> TokenUsage:
    """Read the usage object of any of the three APIs. Raises `InputError` if it is invalid."""
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached_counts = (
        usage.get("cache_read_input_tokens"),
        usage.get("prompt_cache_hit_tokens"),
        details.get("cached_tokens") if isinstance(details, dict) else 0,
    )
    output_counts = usage.get("output_tokens"), usage.get("completion_tokens")
    prompt_tokens = read_usage({"input_tokens": 0} | usage)
    return TokenUsage(prompt_tokens, _find_count(cached_counts), _find_count(output_counts))


@dataclass
class StepRecord:
    """One of the client's requests. `usage` is None until the provider reports it."""

    prices: Prices | None
    removed_tokens: int  # by all of the session's compactions, including those of earlier runs
    fixed_tokens: int  # the system prompt and tools
    threshold_tokens: int  # where the client would compact by itself, or 0
    is_compacted: bool
    usage: TokenUsage | None = None


@dataclass(frozen=True)
class Totals:
    """The sums over some calls. `dollars` is None if a model has no known price."""

    tokens: int
    dollars: float | None


_Call = tuple[Prices | None, TokenUsage]


@dataclass
class CostLedger:
    """The calls of one run."""

    steps_by_session: dict[tuple[str, str], list[StepRecord]] = field(default_factory=dict)
    summary_calls: list[_Call] = field(default_factory=list)

    def compute_actual(self) -> Totals:
        """Return what the provider reported, including the summary calls."""
        steps = (step for steps in self.steps_by_session.values() for step in steps)
        calls = [(step.prices, step.usage) for step in steps if step.usage]
        return _sum_calls(calls + self.summary_calls)

    def compute_baseline(self) -> Totals:
        """Return the estimate for the same steps with only the client's own compaction."""
        sessions = self.steps_by_session.values()
        return _sum_calls([call for steps in sessions for call in _simulate_client(steps)])


def _simulate_client(steps: Iterable[StepRecord]) -> Iterator[_Call]:
    """Yield the calls of one session without the proxy.

    A cache miss that no compaction of ours explains would have happened to the client too.
    """
    previous: tuple[TokenUsage, int, int] | None = None  # the usage, baseline and cycle
    hit_rate = 1.0
    for step in steps:
        if not (usage := step.usage):
            continue
        if not step.removed_tokens:
            yield step.prices, usage
            previous = usage, usage.prompt_tokens, 0
            continue
        cycle, tokens = _apply_threshold(usage.prompt_tokens + step.removed_tokens, step)
        last_usage, last_tokens, last_cycle = previous or (usage, tokens, cycle)
        if not step.is_compacted:
            hit_rate = min(1, usage.cached_tokens / max(1, last_usage.prompt_tokens))
        cached_tokens = round(min(tokens, last_tokens) * hit_rate)
        if cycle > last_cycle:
            summary_usage = last_tokens, round(last_tokens * hit_rate), CLIENT_SUMMARY_TOKENS
            yield step.prices, TokenUsage(*summary_usage)
            cached_tokens = round(step.fixed_tokens * hit_rate)
        yield step.prices, TokenUsage(tokens, cached_tokens, usage.output_tokens)
        previous = usage, tokens, cycle


def _apply_threshold(history_tokens: int, step: StepRecord) -> tuple[int, int]:
    """Return how often the client would have compacted a history, and the size of what is left."""
    floor_tokens = step.fixed_tokens + CLIENT_SUMMARY_TOKENS
    if not floor_tokens < step.threshold_tokens < history_tokens:
        return 0, history_tokens
    cycle, tokens = divmod(history_tokens - floor_tokens, step.threshold_tokens - floor_tokens)
    return cycle, floor_tokens + tokens


def _sum_calls(calls: list[_Call]) -> Totals:
    costs = [
        prices.compute_cost(usage.prompt_tokens, usage.cached_tokens, usage.output_tokens)
        for prices, usage in calls
        if prices
    ]
    tokens = sum(usage.prompt_tokens + usage.output_tokens for _, usage in calls)
    return Totals(tokens, sum(costs) if len(costs) == len(calls) else None)


def _find_count(values: Iterable[object]) -> int:
    return next((value for value in values if type(value) is int and value > 0), 0)
