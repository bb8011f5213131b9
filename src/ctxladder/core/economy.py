"""Economy mode: finds the trigger size that minimizes the average cost of a step.

A request grows from its size after one compaction to the trigger, where the next one runs. A later
trigger amortizes a compaction's cost over more steps, but makes each step's prompt larger.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from itertools import pairwise

from msgspec.structs import replace

from ctxladder.core.messages import Message, Role
from ctxladder.core.prices import TOKENS_PER_RATE_UNIT, Prices
from ctxladder.core.settings import Settings

# How many of the newest messages the growth estimate uses.
GROWTH_SAMPLE_SIZE = 400
MIN_STEPS_PER_CYCLE = 4
# Up to this ratio of the cached rate to the uncached rate, the default sizes are not scaled down.
CACHE_PRICE_RATIO_THRESHOLD = 0.025
MIN_SIZE_FACTOR = 0.5
# The ratio between consecutive candidate triggers.
TRIGGER_SEARCH_RATIO = 1.03
# A trigger stays within this fraction of a price threshold, to absorb token estimation error.
PRICE_THRESHOLD_FRACTION = 0.94


class TriggerConstraint(StrEnum):
    """What determines a trigger. The values are part of notice keys."""

    BALANCE = "balance"  # the unconstrained cost minimum
    FLOOR = "floor"  # the minimum trigger size
    PRICE_STEP = "price_step"  # a threshold above which the rates increase
    CEILING = "ceiling"  # the hard limit


@dataclass(frozen=True)
class Pricing:
    """The prices that apply to a conversation.

    Attributes:
        prices: The prices of the conversation's model.
        summary_prices: The summary model's prices, or None if tiers are extracted at no cost.
        summary_is_cached: Whether a summary call hits the cache, because it uses the same model.
    """

    prices: Prices
    summary_prices: Prices | None = None
    summary_is_cached: bool = True


@dataclass(frozen=True)
class CostForecast:
    """The inputs of economy mode at one step. Sizes are in estimated tokens.

    Attributes:
        growth_tokens: The expected growth per step.
        checkpoint_tokens: The checkpoint's size, or 0 before the first compaction.
        expired_idle_seconds: The idle time before this step if the cache expired in it, or 0.
    """

    pricing: Pricing
    growth_tokens: float
    checkpoint_tokens: int
    expired_idle_seconds: float = 0


@dataclass(frozen=True)
class CompactionCycle:
    """The cost model from one compaction to the next, in provider tokens and dollars.

    Attributes:
        growth_tokens: The expected growth per step.
        fixed_tokens: The system prompt and tools, which stay cached across a compaction.
        retained_tokens: The checkpoint and the tail, which are uncached after a compaction.
        min_span_tokens: The minimum growth between two compactions.
        summary_tokens: The expected output of a summary call.
        max_request_tokens: The hard limit on a request.
    """

    pricing: Pricing
    growth_tokens: int
    fixed_tokens: int
    retained_tokens: int
    min_span_tokens: int
    summary_tokens: int
    max_request_tokens: int

    @property
    def start_tokens(self) -> int:
        """The request size immediately after a compaction."""
        return self.fixed_tokens + self.retained_tokens

    @property
    def min_trigger_tokens(self) -> int:
        """The smallest request size at which the next compaction may run."""
        return self.start_tokens + max(
            self.min_span_tokens, MIN_STEPS_PER_CYCLE * self.growth_tokens
        )

    def compute_compaction_cost(self, request_tokens: int) -> float:
        """Return the cost of compacting at `request_tokens`: the cache miss and the summary."""
        pricing, rates = self.pricing, self.pricing.prices.get_rates(self.start_tokens)
        cost = (
            self.retained_tokens * max(0, rates.cache_write - rates.cached) / TOKENS_PER_RATE_UNIT
        )
        if pricing.summary_prices:
            cached_tokens = request_tokens if pricing.summary_is_cached else 0
            cost += pricing.summary_prices.compute_cost(
                request_tokens, cached_tokens, self.summary_tokens
            )
        return cost

    def compute_step_cost(self, request_tokens: float) -> float:
        """Return the input cost of a request in which all but one step's growth is cached."""
        return self.pricing.prices.compute_cost(request_tokens, request_tokens - self.growth_tokens)

    def compute_average_step_cost(self, trigger_tokens: int) -> float:
        """Return the mean cost per step, compaction included, with a trigger of this size."""
        thresholds = (
            rates.above_tokens
            for rates in self.pricing.prices.steps
            if self.start_tokens < rates.above_tokens < trigger_tokens
        )
        intervals = pairwise((self.start_tokens, *thresholds, trigger_tokens))
        integral = sum(
            self.compute_step_cost((low + high) / 2) * (high - low) for low, high in intervals
        )
        span_tokens = max(1, trigger_tokens - self.start_tokens)
        return (
            integral + self.compute_compaction_cost(trigger_tokens) * self.growth_tokens
        ) / span_tokens

    def compute_retention_cost(self, request_tokens: int) -> float:
        """Return the cost per step of the tokens that a compaction would remove."""
        return self.compute_step_cost(request_tokens) - self.compute_step_cost(self.start_tokens)


@dataclass(frozen=True)
class Trigger:
    """A request size at which to compact, and the constraint that determines it."""

    tokens: int
    constraint: TriggerConstraint


def scale_default_sizes(settings: Settings, prices: Prices) -> Settings:
    """Return `settings` with smaller tail and summary sizes if cached input is expensive.

    The tokens that a compaction retains are billed at every later step. Only sizes that are at
    their default are changed.
    """
    rates, defaults = prices.steps[0], Settings()
    if rates.cached <= CACHE_PRICE_RATIO_THRESHOLD * rates.uncached:
        return settings
    factor = max(MIN_SIZE_FACTOR, CACHE_PRICE_RATIO_THRESHOLD * rates.uncached / rates.cached)
    sizes = {name: getattr(settings, name) for name in ("retain_tokens", "max_summary_tokens")}
    scaled_sizes = {
        name: round(tokens * factor)
        for name, tokens in sizes.items()
        if tokens == getattr(defaults, name)
    }
    return replace(settings, **scaled_sizes)


def estimate_growth_tokens(log: Sequence[Message]) -> float:
    """Return the mean estimated tokens that each recent step added to `log`."""
    recent_messages = log[-GROWTH_SAMPLE_SIZE:]
    reply_count = sum(message.role is Role.ASSISTANT for message in recent_messages)
    return sum(message.tokens for message in recent_messages) / (reply_count + 1)


def round_to_two_digits(tokens: float) -> int:
    """Round to two significant digits, so that the trigger is stable and rarely recomputed."""
    return int(float(f"{tokens:.2g}"))


@lru_cache(maxsize=1024)
def find_cheapest_trigger(cycle: CompactionCycle) -> Trigger:
    """Return the trigger with the lowest average step cost. Ties go to the largest trigger."""
    return min(
        _generate_candidate_triggers(cycle),
        key=lambda trigger: (
            round(cycle.compute_average_step_cost(trigger.tokens), 12),
            -trigger.tokens,
        ),
    )


def _generate_candidate_triggers(cycle: CompactionCycle) -> Iterator[Trigger]:
    """Yield the hard limit, a size below each price threshold, and a geometric series of sizes."""
    yield Trigger(cycle.max_request_tokens, TriggerConstraint.CEILING)
    margins = [
        range(int(rates.above_tokens * PRICE_THRESHOLD_FRACTION), rates.above_tokens + 1)
        for rates in cycle.pricing.prices.steps
    ]
    for margin in margins:
        if cycle.min_trigger_tokens < margin.start < cycle.max_request_tokens:
            yield Trigger(margin.start, TriggerConstraint.PRICE_STEP)
    tokens, constraint = cycle.min_trigger_tokens, TriggerConstraint.FLOOR
    while tokens < cycle.max_request_tokens:
        if constraint is TriggerConstraint.FLOOR or not any(tokens in margin for margin in margins):
            yield Trigger(tokens, constraint)
        tokens, constraint = int(tokens * TRIGGER_SEARCH_RATIO) + 1, TriggerConstraint.BALANCE
