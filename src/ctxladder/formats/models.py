"""Context windows and prices by model name, from genai-prices' bundled table."""

import re
from dataclasses import replace
from datetime import UTC, date, datetime, time
from functools import lru_cache
from statistics import median_low
from typing import TYPE_CHECKING, Any

from ctxladder.core.errors import SettingsError
from ctxladder.core.prices import (
    DEFAULT_CACHE_LIFETIME_SECONDS,
    DEFAULT_CACHE_OPTIONS,
    CacheOptions,
    Prices,
    Rates,
    parse_rates,
)
from ctxladder.core.settings import Settings

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

# Ollama's server configures the window, and truncates a longer prompt without an error.
_OLLAMA_MODEL = re.compile(r"^ollama(?:_chat)?[/:]|:(?:latest|[\d.]+[bm]\b)")
_FINE_TUNED_MODEL = re.compile(r"(?:^|/)ft:([^:]+):")  # captures OpenAI's base model
# The table lists the total context window. These models have a lower input limit.
_OPENAI_INPUT_LIMITS = {400_000: 272_000, 1_050_000: 922_000}
# The table has no cache lifetimes. These are the defaults for models that charge for cache writes.
_PAID_CACHE_SECONDS = {"anthropic": 300, "openai": 1800}
_IN_MEMORY_CACHE_SECONDS = 600  # OpenAI evicts a prefix after 5 to 10 idle minutes
_HOUR_SECONDS = 3600
_HOUR_WRITE_FACTOR = 2  # times the input price, for entries that list no one-hour price
# The table's provider for a router prefix, where their names differ.
_PROVIDERS_BY_PREFIX = {
    "bedrock": "aws",
    "bedrock_converse": "aws",
    "fireworks_ai": "fireworks",
    "gemini": "google",
    "moonshot": "moonshotai",
    "together_ai": "together",
    "vertex_ai": "google",
    "xai": "x-ai",
}
_MAX_MODEL_CHARACTERS = 256  # bounds the recursion over prefixes
_BEDROCK_ID = re.compile(r"(?:[a-z-]+\.)?(?:anthropic|amazon|meta|mistral|openai|deepseek|qwen)\.")
_GEMINI_TEXT_MODEL = re.compile(r"gemini-[2-9][\d.]*-(?:pro|flash)(?:-lite)?(?:-preview)?")
_GEMINI_WINDOW_TOKENS = 1_048_576
_ROUTER_PREFIX = re.compile(r"([\w.-]+)[/:](.+)")
_ROUTING_SUFFIX = re.compile(r":(?:free|nitro|floor|online|exacto|thinking)$")


def get_context_window(model: str) -> int:
    """Return the context window of `model` in tokens, or 0 if the model is unknown.

    `model` may have a router prefix, as in `openai/gpt-4o`, or be a Bedrock id.
    """
    fine_tuned = _FINE_TUNED_MODEL.search(model)
    if not (entry := _find_model(fine_tuned[1] if fine_tuned else model)):
        return 0
    provider, info = entry
    window = info.context_window or _find_resold_window(info.id)
    return _OPENAI_INPUT_LIMITS.get(window, window) if provider == "openai" else window


def make_missing_window_error(model: str) -> SettingsError:
    """Return the error for a command that requires a context window and has none for `model`."""
    reason = f"the window of {model!r} is unknown" if model else "no model is specified"
    return SettingsError("window", f"is needed, as in --window 32k: {reason}")


def get_list_prices(model: str, cache: CacheOptions = DEFAULT_CACHE_OPTIONS) -> Prices | None:
    """Return today's peak-hour list prices for `model`, or None if it is unknown or free."""
    return _compute_list_prices(model, datetime.now(UTC).date(), cache)


def resolve_prices(
    settings: Settings, model: str, cache: CacheOptions = DEFAULT_CACHE_OPTIONS
) -> Prices | None:
    """Return the list prices for `model` with the overrides in `settings` applied."""
    prices = get_list_prices(model, cache)
    if settings.prices and (steps := parse_rates(settings.prices)):
        prices = replace(prices, steps=steps) if prices else Prices(steps)
    if (
        prices
        and cache.is_in_memory
        and prices.cache_lifetime_seconds == DEFAULT_CACHE_LIFETIME_SECONDS
    ):
        prices = replace(prices, cache_lifetime_seconds=_IN_MEMORY_CACHE_SECONDS)
    if prices and settings.cache_lifetime_seconds:
        return replace(prices, cache_lifetime_seconds=settings.cache_lifetime_seconds)
    return prices


@lru_cache(maxsize=256)
def _find_model(model: str) -> "tuple[str, ModelInfo] | None":
    if not model or _OLLAMA_MODEL.search(model):
        return None
    model = _ROUTING_SUFFIX.sub("", model)
    if _BEDROCK_ID.match(model):
        return _look_up_model(model, "aws") or _look_up_model(_BEDROCK_ID.sub("", model, 1), None)
    if entry := _look_up_model(model, None):
        return entry
    if not (match := _ROUTER_PREFIX.fullmatch(model[-_MAX_MODEL_CHARACTERS:])):
        return None
    prefix, name = match.groups()
    return (
        _find_model(name)
        or _look_up_model(name, _PROVIDERS_BY_PREFIX.get(prefix, prefix))
        or _look_up_model(model, "openrouter")
    )


def _look_up_model(model: str, provider_id: str | None) -> "tuple[str, ModelInfo] | None":
    """Return the entry of `model` under `provider_id`, or under the provider its name implies."""
    from genai_prices.data_snapshot import get_snapshot  # slow to import

    try:
        provider, info = get_snapshot().find_provider_model(model, None, provider_id, None)
    except LookupError:
        return None
    return provider.id, info


@lru_cache(maxsize=256)
def _find_resold_window(model_id: str) -> int:
    """Return the median window that providers list for `model_id`, else its family's, or 0."""
    from genai_prices.data_snapshot import get_snapshot

    name = model_id.rpartition("/")[2].lower()
    windows = [
        info.context_window
        for provider in get_snapshot().providers
        for info in provider.models
        if info.context_window and info.id.rpartition("/")[2].lower() == name
    ]
    if windows:
        return median_low(windows)
    return _GEMINI_WINDOW_TOKENS if _GEMINI_TEXT_MODEL.fullmatch(name) else 0


@lru_cache(maxsize=256)
def _compute_list_prices(model: str, day: date, cache: CacheOptions) -> Prices | None:
    if not (entry := _find_model(model)):
        return None
    provider, info = entry
    hourly_prices = (info.get_prices(datetime.combine(day, time(hour), UTC)) for hour in range(24))
    has_hour_ttl = cache.ttl_seconds == _HOUR_SECONDS
    tiers = max(
        (_build_rate_tiers(price, has_hour_ttl) for price in hourly_prices),
        key=lambda tiers: tiers[0].uncached,
    )
    if not tiers[0].uncached:
        return None
    vendor = "anthropic" if "claude" in model.lower() else provider  # cloud providers resell Claude
    if has_hour_ttl and vendor == "anthropic":
        tiers = tuple(
            replace(
                rates,
                cache_write=max(rates.cache_write, _HOUR_WRITE_FACTOR * rates.uncached),
            )
            for rates in tiers
        )
    cache_seconds = (
        _PAID_CACHE_SECONDS.get(vendor) if tiers[0].cache_write > tiers[0].uncached else None
    )
    return Prices(tiers, cache_seconds or DEFAULT_CACHE_LIFETIME_SECONDS)


def _build_rate_tiers(model_price: "ModelPrice", has_hour_ttl: bool) -> tuple[Rates, ...]:
    input_price = model_price.input_mtok
    cache_read_price = (
        input_price if model_price.cache_read_mtok is None else model_price.cache_read_mtok
    )
    hour_write_price = model_price.cache_write_1h_mtok if has_hour_ttl else None
    prices = (
        input_price,
        cache_read_price,
        hour_write_price or model_price.cache_write_mtok or input_price,
        model_price.output_mtok,
    )
    tier_starts = {0, *(tier.start for price in prices for tier in getattr(price, "tiers", ()))}
    return tuple(_build_rates(prices, tier_start) for tier_start in sorted(tier_starts))


def _build_rates(prices: tuple[Any, ...], tier_start: int) -> Rates:
    input_rate, cache_read_rate, cache_write_rate, output_rate = (
        _get_tier_rate(price, tier_start) for price in prices
    )
    return Rates(
        input_rate, cache_read_rate, max(cache_write_rate, input_rate), output_rate, tier_start
    )


def _get_tier_rate(price: Any, tier_start: int) -> float:
    applicable_prices = [
        tier.price for tier in getattr(price, "tiers", ()) if tier.start <= tier_start
    ]
    return float(applicable_prices[-1] if applicable_prices else getattr(price, "base", price) or 0)
