"""The engine's budget for a conversation under other settings, and what to tell the user of it."""

import time
from dataclasses import dataclass, field, replace

from msgspec import structs

from ctxladder.api.host import RequestParser, create_forecast
from ctxladder.core.budget_calculator import BudgetCalculator, Calibration
from ctxladder.core.prices import format_prices_setting
from ctxladder.core.report import explain_no_compaction
from ctxladder.core.settings import Settings
from ctxladder.core.view import Checkpoint, Context, View
from ctxladder.formats.json_values import Json
from ctxladder.formats.models import resolve_prices
from ctxladder.hosts.dsh.words import format_string


@dataclass(frozen=True)
class BudgetInputs:
    """All that a budget depends on, other than the settings. Sizes are in estimated tokens.

    Attributes:
        route: The model, with its window and reply limit.
        fixed_tokens: The system prompt and tools, or 0 if they are unknown.
        growth_tokens: The mean growth per step, or 0 if no conversation has run.
        is_automatic: False if the conversation's preset disables automatic compaction.
    """

    route: Json
    fixed_tokens: int = 0
    checkpoint_tokens: int = 0
    growth_tokens: float = 0
    calibration: Calibration = field(default_factory=Calibration)
    is_automatic: bool = True

    @classmethod
    def from_prompt(cls, route: Json, prompt: Json) -> "BudgetInputs":
        """Return the inputs of a conversation that has only `prompt`: its `system` and `tools`."""
        fields = {name: value for name, value in prompt.items() if value}
        body = fields | {"messages": [{"role": "user", "content": ""}]}
        return cls(route, RequestParser().parse_request(body).fixed_tokens)

    @property
    def context(self) -> Context:
        """A context that has only a checkpoint of `checkpoint_tokens`."""
        return Context((), View(checkpoint=Checkpoint((), (), self.checkpoint_tokens)))

    def create_calculator(self, settings: Settings) -> BudgetCalculator:
        settings = structs.replace(settings, auto=settings.auto and self.is_automatic)
        model = self.route.get("model") or ""
        window_tokens = settings.window or self.route.get("window") or 0
        calibration = self.calibration.refresh_for_request(model, window_tokens, time.time())
        forecast = create_forecast(settings, model, self.context, settings.model_summaries)
        return BudgetCalculator(
            settings,
            calibration,
            self.fixed_tokens,
            self.route.get("maxTokens"),
            forecast=forecast and replace(forecast, growth_tokens=self.growth_tokens),
        )


def describe_budget(settings: Settings, inputs: BudgetInputs, language: str) -> Json:
    """Return the limit, the trigger and its reason, the parts of the window, and any warnings."""
    calculator = inputs.create_calculator(settings)
    budget, model = calculator.budget, calculator.calibration.model
    description: Json = {
        "mode": settings.mode,
        "auto": settings.auto,
        "percent": settings.context_ratio_percent,
        "model": model,
        "window": calculator.window_tokens or None,
        "knowsPrompt": bool(inputs.fixed_tokens),
        "limit": budget.limit_tokens if budget else None,
        "threshold": None,
        "reason": "",
        "prices": describe_prices(settings, model, language) if calculator.forecast else "",
        "parts": [],
        **describe_limits(calculator, inputs.route, language),
    }
    if not (budget and settings.enabled) or description["noRoom"]:
        return description
    if calculator.forecast and calculator.settings.auto and not inputs.growth_tokens:
        return description | {"reason": format_string(language, "growth_unknown")}
    trigger_tokens = calculator.compute_trigger_tokens(inputs.checkpoint_tokens)
    description["reason"] = explain_no_compaction(calculator, inputs.context).said_in(language)
    if not trigger_tokens:
        return description
    parts = encode_parts(_divide_window(calculator, inputs, trigger_tokens), language)
    return description | {"threshold": trigger_tokens, "parts": parts}


def describe_limits(calculator: BudgetCalculator, route: Json, language: str) -> Json:
    """Return how the budget departs from the settings.

    `noRoom` is why the limit cannot be enforced, or "". `warnings` concern what the user has set,
    and `remarks` the defaults.
    """
    budget, settings = calculator.budget, calculator.settings
    warnings = [notice.said_in(language) for notice in calculator.list_notices()]
    remarks: list[str] = []
    if budget and budget.available_tokens <= 0:
        no_room = calculator.build_no_room_notice().said_in(language)
        return {"noRoom": no_room, "warnings": warnings, "remarks": remarks}
    if 0 < (route.get("window") or 0) < settings.window:
        sizes = {"setting": settings.window, "window": route["window"]}
        warnings.append(format_string(language, "window_too_large", **sizes))
    if budget and budget.limit_tokens < calculator.mode_limit_tokens:
        sizes = {"setting": calculator.mode_limit_tokens, "limit": budget.limit_tokens}
        warnings.append(format_string(language, "limit_lowered", **sizes))
    if budget and budget.tail_tokens < settings.retain_tokens:
        sizes = {"setting": settings.retain_tokens, "tail": budget.tail_tokens}
        texts = remarks if settings.retain_tokens == Settings().retain_tokens else warnings
        texts.append(format_string(language, "tail_lowered", **sizes))
    return {"noRoom": "", "warnings": warnings, "remarks": remarks}


def describe_prices(settings: Settings, model: str, language: str) -> str:
    """Return a sentence with the prices that the engine uses for `model`, or "" if it has none."""
    if not (prices := resolve_prices(settings, model)):
        return ""
    key = "prices_from_settings" if settings.prices else "prices_from_list"
    return format_string(language, key, model=model, prices=format_prices_setting(prices))


def encode_parts(tokens_by_name: dict[str, int], language: str) -> list[Json]:
    """Encode the non-empty parts of a bar chart. A name is a kind and an optional number."""
    parts = []
    for name, tokens in tokens_by_name.items():
        kind, _, number = name.partition(" ")
        if tokens > 0:
            label = format_string(language, f"part_{kind}", number=number)
            parts.append({"name": name, "kind": kind, "label": label, "tokens": tokens})
    return parts


def _divide_window(
    calculator: BudgetCalculator, inputs: BudgetInputs, trigger_tokens: int
) -> dict[str, int]:
    """Return the provider tokens of each part of the window, at the trigger."""
    budget, calibration = calculator.budget, calculator.calibration
    assert budget, "a trigger implies a budget"
    checkpoint_tokens = min(inputs.checkpoint_tokens, budget.checkpoint_tokens)
    tokens_by_name = {
        "fixed": calibration.to_provider_tokens(inputs.fixed_tokens),
        "checkpoint": round(calibration.scale * checkpoint_tokens),
        "tail": budget.tail_tokens,
    }
    reserve_tokens = budget.reserve if calculator.window_tokens else 0
    total_tokens = calculator.window_tokens or budget.limit_tokens
    return tokens_by_name | {
        "growth": trigger_tokens - sum(tokens_by_name.values()),
        "spare": total_tokens - trigger_tokens - reserve_tokens,
        "reply": reserve_tokens,
    }
