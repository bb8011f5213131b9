"""Derives a request's budget from the settings and from the provider's calibrated limits."""

import dataclasses
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from msgspec import Struct, field
from msgspec.structs import replace

from ctxladder.core.budget import Budget, compute_summary_budget
from ctxladder.core.economy import (
    CompactionCycle,
    CostForecast,
    TriggerConstraint,
    find_cheapest_trigger,
    round_to_two_digits,
    scale_default_sizes,
)
from ctxladder.core.limits import NO_LIMITS, RequestLimits
from ctxladder.core.localization import Notice
from ctxladder.core.settings import Settings
from ctxladder.core.view import Context

# A lower ratio of reported to estimated tokens suggests that the server silently truncated the
# prompt. Also, text that tokenized efficiently does not predict the text that follows.
MIN_SCALE = 0.9
# The cap on a scale learned from usage, which may be a sum over several inference passes.
MAX_USAGE_SCALE = 2.0
# In a smaller request, the chat template's fixed overhead would distort the scale.
MIN_SAMPLE_TOKENS = 1000
UNMEASURED_TEXT_MARGIN = 1.25  # how much the error of an estimate varies between kinds of text
# After an overflow error without usable numbers, retry at this fraction of the rejected size.
OVERFLOW_BACKOFF_FACTOR = 0.75
GUESS_TTL_SECONDS = 3600


class ErrorKind(StrEnum):
    """What a provider has rejected in a request."""

    CONTEXT_OVERFLOW = "context_overflow"
    IMAGE_COUNT = "image_count"
    REQUEST_BYTES = "request_bytes"
    SIGNED_THINKING = "signed_thinking"


class RecoverableError(Struct, frozen=True):
    """A provider error that a modified request can avoid. It is a value, not an exception.

    Attributes:
        window_tokens: The context window that the error states, or 0.
        prompt_tokens: The prompt size that the error states, or 0.
        max_image_count: The number of images per request that the error allows, or 0.
        max_request_bytes: The body size that the error allows, or 0.
    """

    kind: ErrorKind = ErrorKind.CONTEXT_OVERFLOW
    window_tokens: int = 0
    prompt_tokens: int = 0
    max_image_count: int = 0
    max_request_bytes: int = 0

    @property
    def is_thinking_error(self) -> bool:
        return self.kind is ErrorKind.SIGNED_THINKING


class Calibration(Struct, frozen=True):
    """What usage reports and overflow errors reveal about a provider's token count and window.

    The provider's count is modeled as `scale * estimated_tokens + overhead_tokens`. This struct
    is stored as JSON, and `field(name=...)` fixes the stored names.

    Attributes:
        model: The model that these values apply to.
        configured_window_tokens: The window that was configured when they were learned.
        reported_window_tokens: The window that an overflow error stated, or 0.
        guessed_window_tokens: The window inferred from an overflow error that stated none, or 0.
        guessed_at: The Unix timestamp of the last overflow error, or 0.
        limits: The limits on images and bytes.
    """

    model: str = ""
    configured_window_tokens: int = field(default=0, name="configured")
    scale: float = 1.0
    overhead_tokens: int = field(default=0, name="overhead")
    reported_window_tokens: int = field(default=0, name="stated")
    guessed_window_tokens: int = field(default=0, name="guessed")
    guessed_at: float = 0
    limits: RequestLimits = NO_LIMITS

    @property
    def window_tokens(self) -> int:
        """The smallest of the configured, reported and guessed windows, or 0 if none is known."""
        return min(
            filter(
                None,
                (
                    self.configured_window_tokens,
                    self.reported_window_tokens,
                    self.guessed_window_tokens,
                ),
            ),
            default=0,
        )

    def to_provider_tokens(self, estimated_tokens: int) -> int:
        """Convert a request's size from estimated tokens to provider tokens."""
        return round(estimated_tokens * self.scale) + self.overhead_tokens

    def to_estimated_tokens(self, provider_tokens: float) -> int:
        """Convert a request's size from provider tokens to estimated tokens."""
        return int((provider_tokens - self.overhead_tokens) / self.scale)

    def add_margin(self) -> "Calibration":
        """Return a copy for a request that shares no text with those that were measured."""
        return replace(self, scale=self.scale * UNMEASURED_TEXT_MARGIN)

    def refresh_for_request(self, model: str, window_tokens: int, now: float) -> "Calibration":
        """Return the calibration for a request to `model` with a configured `window_tokens`.

        It is reset if either has changed. Values inferred from an overflow expire after
        `GUESS_TTL_SECONDS`, because that request may have been an outlier.
        """
        if (model, window_tokens) != (self.model, self.configured_window_tokens):
            return Calibration(model, window_tokens)
        if 0 < self.limits.learned_at < now - GUESS_TTL_SECONDS:
            return replace(self, limits=NO_LIMITS).refresh_for_request(model, window_tokens, now)
        if self.guessed_at and now > self.guessed_at + GUESS_TTL_SECONDS:
            return replace(
                self, scale=min(self.scale, MAX_USAGE_SCALE), guessed_window_tokens=0, guessed_at=0
            )
        return self

    def apply_usage(self, estimated_tokens: int, reported_tokens: int) -> "Calibration":
        """Return a copy fitted to a request's estimated size and the size in its usage report."""
        scale = self.scale
        if estimated_tokens >= MIN_SAMPLE_TOKENS:
            observed_scale = reported_tokens / estimated_tokens
            scale = min(max(observed_scale, MIN_SCALE), max(MAX_USAGE_SCALE, scale))
        # Compaction cannot reduce the overhead, so cap it: an outlier must not fill the window.
        residual_tokens = max(0, reported_tokens - round(estimated_tokens * scale))
        return replace(
            self, scale=scale, overhead_tokens=min(residual_tokens, self.window_tokens // 4)
        )

    def apply_overflow(
        self, error: RecoverableError, estimated_tokens: int, reserve_tokens: int, now: float
    ) -> "Calibration":
        """Return a copy under which the rejected request of `estimated_tokens` no longer fits."""
        request_tokens = max(error.prompt_tokens, self.to_provider_tokens(estimated_tokens))
        updated = replace(self, guessed_at=now)
        if not error.window_tokens:
            retry_tokens = int(request_tokens * OVERFLOW_BACKOFF_FACTOR)
            # A larger reserve would be lowered to fit the new window, and the same request resent.
            is_lowered = reserve_tokens > retry_tokens
            window_tokens = retry_tokens + (retry_tokens // 4 if is_lowered else reserve_tokens)
            updated = replace(updated, guessed_window_tokens=window_tokens)
        else:
            updated = replace(updated, reported_window_tokens=error.window_tokens)
            if request_tokens + reserve_tokens <= error.window_tokens:
                request_tokens = int(
                    (error.window_tokens - reserve_tokens) / OVERFLOW_BACKOFF_FACTOR
                )
        implied_scale = (request_tokens - self.overhead_tokens) / max(estimated_tokens, 1)
        return replace(updated, scale=max(self.scale, implied_scale))


# The fraction of a limit that is left unused, to absorb token estimation error.
SAFETY_MARGIN_FRACTION = 0.06
# The checkpoint's budget, as a fraction of the available tokens.
CHECKPOINT_FRACTION = 0.4
# Ladder mode's default tail, as a fraction of the growth between compactions.
TAIL_GROWTH_FRACTION = 0.25
# Every request resends the tail, so above this size the smaller fraction applies.
LONG_TAIL_TOKENS, LONG_TAIL_GROWTH_FRACTION = 3000, 0.125
# The expected checkpoint size, in multiples of `max_summary_tokens`: before the first one exists,
# and once it has all its tiers.
FIRST_CHECKPOINT_FACTOR = 1.5
FULL_CHECKPOINT_FACTOR = 3
# The reserve if the request sets no reply limit. It is capped at an eighth of the window.
DEFAULT_RESERVE_TOKENS = 4096


@dataclass(frozen=True)
class BudgetCalculator:
    """Computes the budget for one request, and measures contexts against it.

    Attributes:
        fixed_tokens: The estimated size of the system prompt and tools.
        requested_reply_tokens: The request's reply limit, or None if it sets none.
        min_reply_tokens: The smallest reply limit that the provider accepts for this request.
        forecast: The inputs of economy mode. Without them, it behaves as ladder mode.
    """

    settings: Settings
    calibration: Calibration
    fixed_tokens: int
    requested_reply_tokens: int | None
    min_reply_tokens: int = 0
    forecast: CostForecast | None = None

    @property
    def window_tokens(self) -> int:
        """The context window in provider tokens, or 0 if it is unknown."""
        return self.calibration.window_tokens

    @property
    def reserve_tokens(self) -> int:
        """The tokens reserved for the reply. A reply limit above half the window is lowered."""
        window_tokens, requested_tokens = self.window_tokens, self.requested_reply_tokens
        if requested_tokens is None:
            return min(DEFAULT_RESERVE_TOKENS, window_tokens // 8)
        if window_tokens and requested_tokens > window_tokens / 2:
            return min(requested_tokens, max(window_tokens // 4, self.min_reply_tokens))
        return requested_tokens

    @property
    def lowers_reply_limit(self) -> bool:
        """Whether the outgoing request needs a lower reply limit than the one requested."""
        return self.reserve_tokens < (self.requested_reply_tokens or 0)

    @property
    def mode_limit_tokens(self) -> int:
        """The request limit that ratio or absolute mode sets, or 0."""
        settings = self.settings
        if settings.mode == "ratio":
            return self.window_tokens * settings.context_ratio_percent // 100
        return settings.context_limit if settings.mode == "absolute" else 0

    @cached_property
    def effective_settings(self) -> Settings:
        """The settings, with the default sizes that economy mode has scaled."""
        return (
            scale_default_sizes(self.settings, self.forecast.pricing.prices)
            if self.forecast
            else self.settings
        )

    @cached_property
    def budget(self) -> Budget | None:
        """The budget, or None if neither a window nor a limit is known."""
        budget, cycle, forecast = self._base_budget, self.cycle, self.forecast
        if not (budget and cycle and forecast):
            return budget
        trigger = find_cheapest_trigger(cycle)
        trigger_tokens = (
            cycle.min_trigger_tokens if forecast.expired_idle_seconds else trigger.tokens
        )
        context_tokens = self.calibration.to_estimated_tokens(trigger_tokens) - self.fixed_tokens
        round_limit_tokens = context_tokens - forecast.checkpoint_tokens
        if trigger.constraint is TriggerConstraint.CEILING and not forecast.expired_idle_seconds:
            round_limit_tokens = budget.available_tokens + 1
        return dataclasses.replace(
            budget, round_limit_tokens=round_limit_tokens, tail_is_minimum=True
        )

    @cached_property
    def cycle(self) -> CompactionCycle | None:
        """The cost model of economy mode, or None without a forecast or a known limit."""
        budget, forecast, scale = self._base_budget, self.forecast, self.calibration.scale
        if not (budget and forecast):
            return None
        expected_tokens = FIRST_CHECKPOINT_FACTOR * self.effective_settings.max_summary_tokens
        checkpoint_tokens = forecast.checkpoint_tokens or min(
            budget.checkpoint_tokens, expected_tokens
        )
        return CompactionCycle(
            forecast.pricing,
            growth_tokens=max(1, round_to_two_digits(forecast.growth_tokens * scale)),
            fixed_tokens=round_to_two_digits(
                self.calibration.to_provider_tokens(self.fixed_tokens)
            ),
            retained_tokens=round_to_two_digits((checkpoint_tokens + budget.tail_tokens) * scale),
            min_span_tokens=round_to_two_digits(
                max(budget.tail_tokens, checkpoint_tokens / 2) * scale
            ),
            summary_tokens=compute_summary_budget(
                budget.available_tokens, budget, self.effective_settings
            ),
            max_request_tokens=round_to_two_digits(
                self.calibration.to_provider_tokens(self.fixed_tokens + budget.available_tokens)
            ),
        )

    @cached_property
    def _base_budget(self) -> Budget | None:
        """The budget before economy mode sets its trigger."""
        settings = self.effective_settings
        limit_tokens = min(filter(None, (self.window_tokens, self.mode_limit_tokens)), default=0)
        if not limit_tokens:
            return None
        estimated_limit_tokens = int(limit_tokens / self.calibration.scale)
        available_tokens = self._compute_available_tokens(self.reserve_tokens)
        checkpoint_tokens = max(0, int(available_tokens * CHECKPOINT_FRACTION))
        full_checkpoint_tokens = FULL_CHECKPOINT_FACTOR * settings.max_summary_tokens
        max_round_tokens = available_tokens - min(checkpoint_tokens, full_checkpoint_tokens)
        round_limit_tokens = None
        if settings.mode in ("ladder", "economy"):
            round_limit_tokens = int(estimated_limit_tokens * settings.newest_fraction)
        max_tail_tokens = min(max_round_tokens, round_limit_tokens or max_round_tokens) // 2
        tail_tokens = max(0, min(settings.retain_tokens, max_tail_tokens))
        max_margin_tokens = 2 * tail_tokens
        if round_limit_tokens and not self.forecast:
            if settings.retain_tokens == Settings().retain_tokens:
                tail_tokens = min(tail_tokens, int(round_limit_tokens * TAIL_GROWTH_FRACTION))
                max_margin_tokens = 2 * tail_tokens
                long_tail_tokens = int(round_limit_tokens * LONG_TAIL_GROWTH_FRACTION)
                tail_tokens = min(tail_tokens, max(long_tail_tokens, LONG_TAIL_TOKENS))
            round_limit_tokens += tail_tokens  # `newest_fraction` is the growth beyond the tail
        return Budget(
            limit_tokens=limit_tokens,
            reserve=self.reserve_tokens,
            estimated_limit_tokens=estimated_limit_tokens,
            available_tokens=available_tokens,
            summary_available_tokens=self._compute_available_tokens(0),
            round_limit_tokens=round_limit_tokens,
            tail_tokens=tail_tokens,
            checkpoint_tokens=checkpoint_tokens,
            max_margin_tokens=max_margin_tokens,
        )

    def resolve_budget(self, context: Context, is_required: bool) -> Budget | None:
        """Return `budget`, or a fallback if that is None and a compaction `is_required`.

        The fallback assumes a window of twice the request's size, so that a forced compaction
        works without a known window.
        """
        if self.budget or not is_required:
            return self.budget
        assumed = Calibration(
            configured_window_tokens=max(
                2 * self.count_request_tokens(context), 2 * DEFAULT_RESERVE_TOKENS
            )
        )
        return dataclasses.replace(
            self, calibration=assumed, requested_reply_tokens=0, forecast=None
        ).budget

    def _compute_available_tokens(self, reply_tokens: int) -> int:
        """Return the estimated tokens that a context may use beside a reply of `reply_tokens`."""
        window_limits = (
            [self.window_tokens * (1 - SAFETY_MARGIN_FRACTION) - reply_tokens]
            if self.window_tokens
            else []
        )
        mode_limits = (
            [self.mode_limit_tokens * (1 - SAFETY_MARGIN_FRACTION)]
            if self.mode_limit_tokens
            else []
        )
        return (
            self.calibration.to_estimated_tokens(min(window_limits + mode_limits))
            - self.fixed_tokens
        )

    def count_request_tokens(self, context: Context) -> int:
        """Return the size of the whole request for `context`, in provider tokens."""
        return self.calibration.to_provider_tokens(self.fixed_tokens + context.tokens)

    def compute_trigger_tokens(self, checkpoint_tokens: int) -> int | None:
        """Return the request size at which the next compaction is due, in provider tokens.

        Return None if no limit is known or automatic compaction is off.
        """
        if not (budget := self.budget) or not self.settings.auto:
            return None
        context_tokens = budget.available_tokens
        if budget.round_limit_tokens is not None:
            context_tokens = min(
                checkpoint_tokens + budget.round_limit_tokens, budget.available_tokens
            )
        return self.calibration.to_provider_tokens(self.fixed_tokens + context_tokens)

    def fits_budget(self, context: Context) -> bool:
        """Return whether `context` is within the hard limit. True if no limit is known."""
        return self.budget is None or context.tokens <= self.budget.available_tokens

    def build_no_room_notice(self) -> Notice:
        """Return the notice that the system prompt, tools and reserve use up the limit."""
        fixed_tokens = self.calibration.to_provider_tokens(self.fixed_tokens)
        limit_tokens = self.budget.limit_tokens if self.budget else 0
        return Notice.from_template(
            "no_room", fixed=fixed_tokens, reserve=self.reserve_tokens, limit=limit_tokens
        )

    def list_notices(self) -> list[Notice]:
        """Return notices about an unknown window or prices, or a lowered window or reply limit."""
        if self.budget is None:
            model = self.calibration.model
            return [
                Notice.from_template("model_unknown" if model else "window_unknown", model=model)
            ]
        notices = []
        if self.settings.mode == "economy" and not self.forecast:
            model = self.calibration.model
            notices.append(
                Notice.from_template("prices_unknown" if model else "no_prices", model=model)
            )
        if self.window_tokens < self.calibration.configured_window_tokens:
            notices.append(Notice.from_template("window_lowered", window=self.window_tokens))
        if self.lowers_reply_limit:
            notices.append(Notice.from_template("reply_lowered", reserve=self.reserve_tokens))
        return notices

    def list_compaction_notices(self) -> list[Notice]:
        """Return a notice if the tail is smaller than a non-default `retain_tokens`."""
        requested_tokens = self.settings.retain_tokens
        if self.budget and self.budget.tail_tokens < requested_tokens != Settings().retain_tokens:
            return [Notice.from_template("tail_lowered", tail=self.budget.tail_tokens)]
        return []
