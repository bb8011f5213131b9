"""Format a comparison. The terminal, the JSON report and the HTML page share this content.

The recommendation's reason, the warnings and the limitations are also values in `compare --json`,
so editing their text changes that output.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ctxladder.core.prices import Rates, format_dollars, format_prices_setting
from ctxladder.core.settings import ENV_PREFIX, to_camel_case
from ctxladder.formats.json_values import Json
from ctxladder.formats.request import read_timestamp
from ctxladder.replay.comparison import (
    AS_RECORDED,
    FULL_HISTORY,
    MAX_SUMMARY_TOKENS,
    Comparison,
    PolicyResult,
)
from ctxladder.replay.config import FALLBACK_MODEL, ModelConfig

MAX_COST_RATIO = 1.05  # a mode can be recommended up to this multiple of the lowest cost
_RUNNABLE_CLIENTS = ("claude", "codex", "opencode", "pi", "dsh")

# The terminal and the page say "compaction". JSON calls it "sleep", in values as well as keys.
_DISPLAY_TERM = "compaction"
_JSON_TERM = "sleep"


@dataclass(frozen=True)
class Recommendation:
    """The recommended mode, and the settings that select it."""

    label: str
    reason: str
    settings: Mapping[str, object]
    model: str
    clients: tuple[str, ...]  # that wrote the logs, the most frequent first

    def format_commands(self) -> list[str]:
        """Return, for each client that `ctxladder run` supports, the command that starts it."""
        flags = [word for item in self.settings.items() for word in _format_flag(*item)]
        return [
            shlex.join(["ctxladder", "run", *flags, client])
            for client in self.clients
            if client in _RUNNABLE_CLIENTS
        ]

    def format_snippets(self) -> dict[str, str]:
        """Return the settings in the syntax of Python, a POSIX shell, PowerShell and dsh."""
        settings = self.settings.items()
        model_argument = [("model", self.model)] if self.model else []
        arguments = ", ".join(
            f"{name}={_format_python_literal(value)}"
            for name, value in (*model_argument, *settings)
        )
        variables = [
            (f"{ENV_PREFIX}{name.upper()}", _format_env_value(value)) for name, value in settings
        ]
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables)
        dsh_config = ", ".join(
            f"{to_camel_case(name)}: {json.dumps(value)}" for name, value in settings
        )
        return {
            "Python": f"Ladder({arguments})",
            "Shell": f"export {exports}",
            "PowerShell": "; ".join(
                f"$env:{name} = {_quote_powershell(value)}" for name, value in variables
            ),
            "dsh": f"{{{dsh_config}}}",
        }


def recommend_mode(comparison: Comparison, compaction_term: str = _DISPLAY_TERM) -> Recommendation:
    """Return the mode with the fewest compactions of those within MAX_COST_RATIO of the cheapest.

    A tie goes to the first mode in `comparison.results`.
    `compaction_term` is the word for a compaction in the reason.
    """
    min_cost = min(result.total_cost for result in comparison.mode_results)
    candidates = [
        result
        for result in comparison.mode_results
        if result.total_cost <= min_cost * MAX_COST_RATIO
    ]
    recommended = min(candidates, key=lambda result: result.compaction_count)
    config, mode_specific_names = comparison.base_config, ("context_limit", "context_ratio_percent")
    shared_overrides = {
        name: value for name, value in config.overrides.items() if name not in mode_specific_names
    }
    settings = {**(recommended.settings or {}), **shared_overrides}
    reason = _explain_recommendation(recommended, comparison, min_cost, compaction_term)
    client_counts = Counter(recording.client for recording in comparison.recordings)
    clients = tuple(client for client, _ in client_counts.most_common() if client)
    return Recommendation(recommended.label, reason, settings, config.model, clients)


def _explain_recommendation(
    recommended: PolicyResult, comparison: Comparison, min_cost: float, compaction_term: str
) -> str:
    reference = comparison.reference_result
    if not (recommended.compaction_count or reference.compaction_count or reference.overflow_count):
        return f"At this length no {compaction_term} would save much, and this mode takes none."
    is_cheapest = recommended.total_cost <= min_cost
    rank = "the cheapest mode" if is_cheapest else "within 5% of the cheapest mode"
    costs = " against ".join(format_dollars(row.total_cost) for row in (recommended, reference))
    overflow_clause = ", which does not fit the window" if reference.overflow_count else ""
    reference_clause = AS_RECORDED if reference.label == AS_RECORDED else "for the full history"
    reason = f"It is {rank} here: {costs} {reference_clause}{overflow_clause}."
    if recommended.total_cost > reference.total_cost and reference.label == AS_RECORDED:
        reason += " It would not have lowered this bill."
    if recommended.label == "economy" and "prices" in comparison.base_config.fallback_fields:
        return f"{reason} To use it, name your model or set its prices."
    return reason


def describe_inputs(comparison: Comparison) -> list[str]:
    """Return lines that state the conversations' size, and each model's window and prices."""
    recordings = comparison.recordings
    request_count = sum(len(recording.full_tokens_by_step) for recording in recordings)
    token_count = sum(max(recording.full_tokens_by_step.values()) for recording in recordings)
    totals = (
        f"{len(recordings):,} conversation{'s' * (len(recordings) != 1)}, "
        f"{request_count:,} request{'s' * (request_count != 1)}, {token_count:,} tokens"
    )
    configs = comparison.configs_by_model.values()
    lines = [line for config in configs for line in _describe_config(config)]
    if len(configs) > 1:
        return [f"{totals}, each under its own model.", *lines]
    return [f"{totals}; {lines[0]}", *lines[1:]]


def _describe_config(config: ModelConfig) -> list[str]:
    model_prefix = f"{config.model}, " if config.model else ""
    rate_lines = map(_describe_rates, config.prices.steps)
    return [f"{model_prefix}a {config.window:,}-token window.", *rate_lines]


def _describe_rates(rates: Rates) -> str:
    scope = (
        f"In a request over {rates.above_tokens:,}" if rates.above_tokens else "A million tokens"
    )
    cache_write = {} if rates.cache_write == rates.uncached else {"to cache": rates.cache_write}
    prices = {"fresh": rates.uncached, **cache_write, "cached": rates.cached, "out": rates.output}
    formatted_prices = (
        f"${price:.2f} {name}" if round(price, 2) == price else f"${price:g} {name}"
        for name, price in prices.items()
    )
    return f"{scope}: {', '.join(formatted_prices)}."


def list_warnings(comparison: Comparison, compaction_term: str = _DISPLAY_TERM) -> list[str]:
    """Return warnings about failed policies, fallback values, overflows and unused summaries.

    `compaction_term` is the word for a compaction in their text.
    """
    warnings = [f"{label} could not run: {error}." for label, error in comparison.errors.items()]
    for config in comparison.configs_by_model.values():
        if config.fallback_fields:
            warnings.append(_describe_fallback(config))
    estimated_count = sum(not recording.recorded.usages for recording in comparison.recordings)
    if estimated_count and AS_RECORDED in comparison.results:
        warnings.append(
            f"Conversations that record no usage: {estimated_count:,}. "
            f'"{AS_RECORDED}" counts their full history.'
        )
    if any(recording.client == "gemini" for recording in comparison.recordings):
        warnings.append("Gemini CLI cannot run behind ctxladder, which does not proxy its API.")
    for label, result in comparison.results.items():
        if result.overflow_count:
            warnings.append(f"Under {label}, requests over the window: {result.overflow_count:,}.")
        if result.counts["summary calls"] and not result.compaction_count:
            warnings.append(
                f"Under {label}, a summary was bought for a {compaction_term} that never came."
            )
    return warnings


def _describe_fallback(config: ModelConfig) -> str:
    cause = f"The prices of {config.model} are not known" if config.model else "No model is named"
    flags = " and ".join(f"--{name}" for name in config.fallback_fields)
    field_names = " and ".join(config.fallback_fields)
    return f"{cause}, so {FALLBACK_MODEL}'s {field_names} stood in. Give --model, or {flags}."


def list_headings(comparison: Comparison) -> tuple[str, ...]:
    """Return the table's column headings."""
    share = "Of recorded" if AS_RECORDED in comparison.results else "Of full"
    return "Policy", "Cost", share, "Peak context", "Compactions", "Names in view", "Lines in view"


def format_row(result: PolicyResult, comparison: Comparison) -> tuple[str, ...]:
    """Return the table cells for `result`, in the order of `list_headings`."""
    reference_cost = comparison.reference_result.total_cost
    return (
        result.label,
        format_dollars(result.total_cost),
        _format_percent(result.total_cost / reference_cost if reference_cost else None),
        f"{result.peak_tokens:,}",
        f"{result.compaction_count:,}",
        _format_percent(result.compute_retention("names")),
        _format_percent(result.compute_retention("lines")),
    )


def format_legend(comparison: Comparison) -> str:
    """Return the sentence that explains the table's "in view" columns."""
    counts = comparison.results[FULL_HISTORY].counts
    distance_tokens = comparison.base_config.reuse_distance_tokens
    if not counts["names"] + counts["lines"]:
        return f"In view: the agent reused nothing from over {distance_tokens:,} tokens back."
    return (
        f"In view: of the {counts['names']:,} names and {counts['lines']:,} lines that the agent "
        f"reused from over {distance_tokens:,} tokens back, the share still in its request."
    )


def list_limitations(comparison: Comparison) -> list[str]:
    """Return what the simulation cannot measure, with the assumption that it makes for each."""
    has_timestamps = any(
        read_timestamp(message)
        for recording in comparison.recordings
        for message in recording.messages
    )
    cache_lifetimes = sorted(
        {config.prices.cache_lifetime_seconds for config in comparison.configs}
    )
    duration = " or ".join(f"{seconds / 60:,.0f}" for seconds in cache_lifetimes)
    duration += " minutes, by model" if len(cache_lifetimes) > 1 else " minutes"
    estimated_bill = (
        "Your exact bill. Tokens are estimated, tools and prompts that a log omits are left out, "
    ) + (
        f"and the cache is taken to hit unless a pause was over {duration}."
        if has_timestamps
        else "and with no times in the log the cache is taken never to expire."
    )
    recorded_bill = (
        "Your exact bill. The logs' token counts are billed at API prices. Rewound turns are left "
        "out, and so is any request that the logs do not count, such as some clients' summaries."
    )
    return [
        f"What a model's summary would say. Each is billed at up to {MAX_SUMMARY_TOKENS:,} tokens, "
        "and counted as holding nothing.",
        "Whether the task would succeed. The agent's steps are replayed as recorded, so it never "
        "looks up or reads again what has left its view.",
        recorded_bill if AS_RECORDED in comparison.results else estimated_bill,
    ]


def build_json_report(comparison: Comparison) -> Json:
    """Return the object that `compare --json` prints."""
    recommendation = recommend_mode(comparison, _JSON_TERM)
    return {
        "files": comparison.file_names,
        "terms_by_file": [
            {
                "model": config.model,
                "window": config.window,
                "prices": format_prices_setting(config.prices),
            }
            for config in comparison.configs
        ],
        "policies": [_serialize_result(result) for result in comparison.results.values()],
        "recommended": {
            "policy": recommendation.label,
            "why": recommendation.reason,
            "settings": recommendation.settings,
            "commands": recommendation.format_commands(),
        },
        "warnings": list_warnings(comparison, _JSON_TERM),
        "cannot_know": list_limitations(comparison),
    }


def _serialize_result(result: PolicyResult) -> Json:
    return {
        "policy": result.label,
        "settings": result.settings,
        "cost": round(result.total_cost, 6),
        "cost_by_file": [round(sum(metrics.step_costs), 6) for metrics in result.metrics],
        "peak_tokens": result.peak_tokens,
        "over_window": result.overflow_count,
        "sleeps": result.compaction_count,
        "summary_calls": result.counts["summary calls"],
        "names_in_view": result.compute_retention("names"),
        "lines_in_view": result.compute_retention("lines"),
    }


def _format_percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{fraction:.0%}"


def _format_flag(setting_name: str, value: object) -> list[str]:
    name = setting_name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [f"--{name}", str(value)]


def _format_python_literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _format_env_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _quote_powershell(text: str) -> str:
    """Return `text` as a single-quoted PowerShell string.

    PowerShell treats curly quotes as straight ones, so both kinds are escaped by doubling.
    """
    return "'" + re.sub(r"['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"
