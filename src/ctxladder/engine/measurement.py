"""Building a step's budget calculator: the window, reported usage, and the cost forecast."""

import time
from dataclasses import dataclass, replace

from msgspec import structs

from ctxladder.core.budget_calculator import (
    BudgetCalculator,
    Calibration,
    ErrorKind,
    RecoverableError,
)
from ctxladder.core.cuts import find_last_reply_index
from ctxladder.core.economy import CostForecast, Pricing, estimate_growth_tokens
from ctxladder.core.errors import ArchiveError
from ctxladder.core.messages import Role
from ctxladder.core.prices import DEFAULT_CACHE_OPTIONS, CacheOptions, Prices
from ctxladder.core.settings import Settings
from ctxladder.core.view import Context
from ctxladder.engine.request import Request
from ctxladder.engine.state import SessionState
from ctxladder.formats.models import get_context_window, get_list_prices, resolve_prices
from ctxladder.formats.request import read_cache_options, read_timestamp


@dataclass(frozen=True)
class Usage:
    """The prompt tokens that a provider reported for an earlier request.

    It corrects the estimate only if the history's last reply answers that request. A host that
    knows which request it was gives its length and last prefix hash. Then that is verified, and
    an earlier reply may answer it: other processes may have served the requests since.
    """

    prompt_tokens: int
    message_count: int | None = None  # after the system prompt
    prefix_hash: bytes | None = None


def resolve_window(settings: Settings, request: Request) -> int:
    return settings.window or request.window_tokens or get_context_window(request.envelope.model)


def create_calculator(
    settings: Settings, request: Request, stored: Calibration
) -> BudgetCalculator:
    envelope = request.envelope
    calibration = stored.refresh_for_request(
        envelope.model, resolve_window(settings, request), time.time()
    )
    return BudgetCalculator(
        settings,
        calibration,
        request.fixed_tokens,
        envelope.reply_tokens,
        envelope.min_reply_tokens,
    )


def calibrate_calculator(
    calculator: BudgetCalculator,
    state: SessionState,
    context: Context,
    usage: Usage | None,
    error: RecoverableError | None,
) -> BudgetCalculator:
    """Apply what the provider has said since the last step: its `usage`, and its `error`."""
    calibration, fixed_tokens = calculator.calibration, calculator.fixed_tokens
    is_same_model = state.record.calibration.model in ("", calibration.model)
    if usage and is_same_model and (sent_tokens := _match_usage(usage, state, context)):
        calibration = calibration.apply_usage(fixed_tokens + sent_tokens, usage.prompt_tokens)
    limits = calibration.limits
    if error and error.kind is ErrorKind.IMAGE_COUNT:
        limits = limits.apply_image_error(error.max_image_count, context, time.time())
        calibration = structs.replace(calibration, limits=limits)
    elif error and error.kind is ErrorKind.REQUEST_BYTES:
        limits = limits.apply_size_error(
            error.max_request_bytes, fixed_tokens, context, time.time()
        )
        calibration = structs.replace(calibration, limits=limits)
    elif error and error.kind is ErrorKind.CONTEXT_OVERFLOW:
        calibration = calibration.apply_overflow(
            error, fixed_tokens + context.tokens, calculator.reserve_tokens, time.time()
        )
    is_unchanged = calibration is calculator.calibration
    return calculator if is_unchanged else replace(calculator, calibration=calibration)


def _match_usage(usage: Usage, state: SessionState, context: Context) -> int:
    """Return the estimated tokens of the request that `usage` is for, or 0 if they are unknown."""
    reply_index = find_last_reply_index(context)
    if usage.prefix_hash and usage.message_count and usage.message_count >= context.view.cut:
        reply_index = min(reply_index, usage.message_count)
    if not (usage.prompt_tokens and context.tokens_by_index):
        return 0
    if context.log[reply_index].role is not Role.ASSISTANT:
        return 0
    if usage.message_count not in (None, reply_index):
        return 0
    if usage.prefix_hash and not state.log.has_hash(reply_index - 1, usage.prefix_hash):
        return 0
    if state.plan and state.plan.anchor_index >= reply_index:
        return 0  # the view has changed since
    if state.redactor.has_deletions and context.is_stale:
        return 0  # the request had text that has been forgotten since
    return context.checkpoint_tokens + context.count_tokens_before(reply_index)


def create_forecast(
    settings: Settings,
    model: str,
    context: Context,
    has_summarizer: bool,
    cache: CacheOptions = DEFAULT_CACHE_OPTIONS,
) -> CostForecast | None:
    """Return None unless the mode is economy and the prices of `model` are known."""
    if settings.mode != "economy" or not (prices := resolve_prices(settings, model, cache)):
        return None
    try:
        growth_tokens = estimate_growth_tokens(context.log)
    except ArchiveError:  # an estimate must not fail because a compacted message is unreadable
        growth_tokens = estimate_growth_tokens(context.log[context.view.cut :])
    pricing = create_pricing(settings, model, prices, has_summarizer)
    return CostForecast(pricing, growth_tokens, context.checkpoint_tokens)


def create_pricing(settings: Settings, model: str, prices: Prices, has_summarizer: bool) -> Pricing:
    if has_summarizer and settings.summarization_model not in ("", model):
        return Pricing(prices, get_list_prices(settings.summarization_model) or prices, False)
    return Pricing(prices, prices if has_summarizer else None)


def add_forecast(
    calculator: BudgetCalculator, request: Request, context: Context, has_summarizer: bool
) -> BudgetCalculator:
    if calculator.settings.mode != "economy":
        return calculator
    model, cache = calculator.calibration.model, _read_cache_options(request, context)
    forecast = create_forecast(calculator.settings, model, context, has_summarizer, cache)
    return replace(calculator, forecast=forecast) if forecast else calculator


def _read_cache_options(request: Request, context: Context) -> CacheOptions:
    visible_messages = (context.log[index].raw for index in context.tokens_by_index)
    return read_cache_options(request.fields, (*request.system_messages, *visible_messages))


def add_cache_expiry(
    calculator: BudgetCalculator, state: SessionState, request: Request, context: Context
) -> BudgetCalculator:
    """Tell the forecast if the provider's cache has expired. The log must be archived.

    The idle time comes from the messages' own times, or else from when they were archived, so
    that a repeated step finds the same value.
    """
    if not (forecast := calculator.forecast) or (index := find_last_reply_index(context) - 1) < 0:
        return calculator
    log, lifetime_seconds = context.log, forecast.pricing.prices.cache_lifetime_seconds
    previous_time, current_time = read_timestamp(log[index].raw), read_timestamp(log[-1].raw)
    if previous_time is None or current_time is None:
        idle_seconds = _measure_archive_gap(state, index, lifetime_seconds)
    else:
        idle_seconds = current_time - previous_time
    if idle_seconds <= lifetime_seconds:
        return calculator
    if idle_seconds <= _read_cache_options(request, context).ttl_seconds:
        return calculator
    return replace(calculator, forecast=replace(forecast, expired_idle_seconds=idle_seconds))


def _measure_archive_gap(state: SessionState, index: int, lifetime_seconds: float) -> float:
    archive, session_id, hashes = state.archive, state.record.id, state.log.prefix_hashes
    previous_time = archive.get_archive_time(session_id, hashes[index])
    current_time = archive.get_archive_time(session_id, hashes[-1])
    if not (previous_time and current_time) or current_time - previous_time <= lifetime_seconds:
        return 0
    # A request on another branch refreshes the cache too.
    return current_time - archive.get_latest_archive_time(session_id, current_time)
