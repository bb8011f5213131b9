"""Resolve the model, window, prices and modes with which a conversation is compared."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ctxladder.core.errors import SettingsError
from ctxladder.core.prices import Prices
from ctxladder.core.settings import Settings, load_settings
from ctxladder.formats.claude_code_windows import infer_window
from ctxladder.formats.logs.metadata import LogMetadata
from ctxladder.formats.models import get_context_window, make_missing_window_error, resolve_prices
from ctxladder.formats.request import read_cache_options
from ctxladder.replay.recording import Recording

FALLBACK_MODEL = "deepseek-flash"
DEFAULT_CONTEXT_LIMIT = 64_000  # tokens, for absolute mode


@dataclass(frozen=True)
class ModelConfig:
    """The comparison parameters for the conversations of one model."""

    model: str  # empty if no model is named
    window: int
    prices: Prices
    fallback_fields: tuple[str, ...]  # which of "window" and "prices" come from FALLBACK_MODEL
    settings: Settings
    overrides: Mapping[str, object]  # the settings that the user passed explicitly
    # The prices of each model in the log. Empty if the conversation is billed as another model.
    prices_by_model: Mapping[str, Prices] = field(default_factory=dict)

    @property
    def reuse_distance_tokens(self) -> int:
        """The distance beyond which reuse is counted. Nearer text is in almost every request."""
        return min(16_000, self.window // 6)

    def build_mode_settings(self) -> dict[str, dict[str, object]]:
        """Return the settings that select each of the engine's modes, by policy label."""
        limit = self.settings.context_limit or min(DEFAULT_CONTEXT_LIMIT, self.window // 2)
        ratio = self.settings.context_ratio_percent
        return {
            "ladder": {"mode": "ladder"},
            "economy": {"mode": "economy"},
            f"absolute {limit:,}": {"mode": "absolute", "context_limit": limit},
            f"ratio {ratio}%": {"mode": "ratio", "context_ratio_percent": ratio},
        }


def resolve_configs(models: Sequence[str], options: Mapping[str, object]) -> list[ModelConfig]:
    """Return a config for each of `models`, with the setting values in `options` applied.

    A model that is unnamed, or whose window or prices are unknown, gets the config of the first
    model for which both are known. If there is no such model, FALLBACK_MODEL fills the gaps.

    Raises:
        SettingsError: An option is invalid, or no named model's window is known.
    """
    resolved: dict[str, ModelConfig] = {}
    for model in filter(None, dict.fromkeys(models)):
        with suppress(SettingsError):
            resolved[model] = _resolve_config(model, options)
    complete = {model: config for model, config in resolved.items() if not config.fallback_fields}
    configs = complete or resolved
    first_model = next(filter(None, models), "")
    default_config = next(iter(configs.values()), None) or _resolve_config(first_model, options)
    return [configs.get(model, default_config) for model in models]


def apply_recording(
    config: ModelConfig, recording: Recording, log: LogMetadata | None
) -> ModelConfig:
    """Return `config` with the prices under the cache options of `recording`.

    `log` supplies the client's window and each request's model. Pass None to ignore both.
    """
    cache, usages = (
        read_cache_options(recording.body, recording.messages),
        recording.recorded.usages,
    )
    ttls = Counter(usage.cache_ttl_seconds for usage in usages.values() if usage.cache_write_tokens)
    recorded_ttl = max(ttls, key=ttls.__getitem__, default=0)
    cache = replace(cache, ttl_seconds=cache.ttl_seconds or recorded_ttl)
    prices = resolve_prices(config.settings, config.model, cache) or config.prices
    if recorded_ttl > prices.cache_lifetime_seconds and not config.settings.cache_lifetime_seconds:
        prices = replace(prices, cache_lifetime_seconds=recorded_ttl)
    if not log:
        return replace(config, prices=prices)
    prices_by_model = {
        model: model_prices
        for model in {usage.model for usage in usages.values()}
        if (model_prices := resolve_prices(config.settings, model, cache))
    }
    window = log.window_tokens or config.window
    if log.client == "claude":  # its log records no window
        peak_tokens = max((usage.prompt_tokens for usage in usages.values()), default=0)
        window = min(window, infer_window(config.model, peak_tokens))
    window = config.settings.window or window
    return replace(config, window=window, prices=prices, prices_by_model=prices_by_model)


def _resolve_config(model: str, options: Mapping[str, object]) -> ModelConfig:
    """Return the config of `model`, taking unknown prices from FALLBACK_MODEL.

    The window falls back only if `model` is empty. For a named model it is never guessed: an
    unknown window raises SettingsError.
    """
    settings = load_settings({**options, "mode": "ladder"}, os.environ)
    window, prices = settings.window or get_context_window(model), resolve_prices(settings, model)
    if model and not window:
        raise make_missing_window_error(model)
    fallback_fields = tuple(
        name for name, value in (("window", window), ("prices", prices)) if not value
    )
    prices = prices or resolve_prices(settings, FALLBACK_MODEL)
    if not prices:
        raise SettingsError("prices", "is required: the model's prices are unknown")
    overrides = {
        name: getattr(settings, name) for name, value in options.items() if value is not None
    }
    window = window or get_context_window(FALLBACK_MODEL)
    return ModelConfig(model, window, prices, fallback_fields, settings, overrides)
