"""Token budgets for a plan and for its summary, and the pressure that a context puts on them."""

from dataclasses import dataclass
from enum import IntEnum
from math import sqrt

from ctxladder.core.settings import Settings
from ctxladder.core.view import Context


class Pressure(IntEnum):
    """How urgently a context needs compaction."""

    NONE = 0
    NEAR = 1  # within `tail_tokens` of a trigger: start the summary now
    SOFT = 2  # a compaction is due, but may be deferred
    HARD = 3  # the request cannot be sent without compaction


@dataclass(frozen=True)
class Budget:
    """The limits for one plan. The first two are in provider tokens, the rest in estimated tokens.

    Attributes:
        limit_tokens: The context window, or the user's limit if that is lower.
        reserve: The tokens reserved for the reply.
        estimated_limit_tokens: `limit_tokens` in estimated tokens.
        available_tokens: The hard limit on the context, after the system prompt, tools and reserve.
        summary_available_tokens: The same for a summary call, including the summary. The reserve
            is not subtracted, because the summary replaces the agent's reply.
        round_limit_tokens: The soft trigger on the newest round, or None if the mode has none.
        tail_tokens: How much of the newest messages a compaction leaves verbatim.
        checkpoint_tokens: The maximum size of the checkpoint.
        tail_is_minimum: Whether `tail_tokens` is a lower bound instead of an upper bound.
        max_margin_tokens: The cap on `margin_tokens` in ladder mode.
    """

    limit_tokens: int
    reserve: int
    estimated_limit_tokens: int
    available_tokens: int
    summary_available_tokens: int
    round_limit_tokens: int | None
    tail_tokens: int
    checkpoint_tokens: int
    tail_is_minimum: bool = False
    max_margin_tokens: int = 0

    @property
    def checkpoint_target_tokens(self) -> int:
        """The size that only instructions, pins, plans and the pending request may exceed."""
        target_tokens = int(self.estimated_limit_tokens * CHECKPOINT_TARGET_FRACTION)
        return min(target_tokens, self.checkpoint_tokens)

    @property
    def margin_tokens(self) -> int:
        """The size of several steps: the tail, or in ladder mode up to `max_margin_tokens`."""
        if self.round_limit_tokens is None or self.tail_is_minimum:
            return self.tail_tokens
        round_tokens = min(self.round_limit_tokens, self.available_tokens - self.checkpoint_tokens)
        return max(self.tail_tokens, min(int(round_tokens * 0.4), self.max_margin_tokens))

    def compute_pressure(self, context: Context) -> Pressure:
        """Return how urgently `context` needs compaction under this budget."""
        tokens_to_limit = self.available_tokens - context.tokens
        if tokens_to_limit < 0:
            return Pressure.HARD
        if self.round_limit_tokens is None:
            return Pressure.NEAR if tokens_to_limit <= self.tail_tokens else Pressure.NONE
        tokens_to_trigger = self.round_limit_tokens - context.round_tokens
        if tokens_to_trigger <= 0:
            return Pressure.SOFT
        # A step at the hard limit must wait for its summary, so that summary starts earlier.
        is_near = tokens_to_trigger <= self.tail_tokens or tokens_to_limit <= self.margin_tokens
        return Pressure.NEAR if is_near else Pressure.NONE


# The checkpoint's preferred maximum size, as a fraction of the limit.
CHECKPOINT_TARGET_FRACTION = 0.22
# A summary's budget, as a fraction of a span of up to `SUMMARY_REFERENCE_TOKENS`.
SUMMARY_SPAN_FRACTION = 0.11
SUMMARY_REFERENCE_TOKENS = 10_000
# Models do not reliably stay within a smaller budget.
MIN_SUMMARY_TOKENS = 256


def compute_summary_budget(span_tokens: int, budget: Budget, settings: Settings) -> int:
    """Return the token budget for a summary of `span_tokens`.

    Beyond `SUMMARY_REFERENCE_TOKENS` it grows with the square root of the span, because a longer
    span has more intermediate states, and output is the most expensive part of a compaction.
    """
    scaled_tokens = min(span_tokens, sqrt(max(span_tokens, 0) * SUMMARY_REFERENCE_TOKENS))
    max_tokens = min(budget.checkpoint_tokens // 4, settings.max_summary_tokens // 2)
    return max(min(int(scaled_tokens * SUMMARY_SPAN_FRACTION), max_tokens), MIN_SUMMARY_TOKENS)
