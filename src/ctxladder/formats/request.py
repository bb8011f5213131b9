"""Request metadata: model, system prompt, tools, reply limit, cache TTL and timestamps."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from math import isfinite
from typing import Any

from ctxladder.core.cuts import ThinkingRule
from ctxladder.core.errors import InputError
from ctxladder.core.prices import CacheOptions
from ctxladder.core.tokens import estimate_tokens
from ctxladder.formats.chat import read_message
from ctxladder.formats.json_values import Json, dump_json, sanitize_json

_REPLY_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
_SCHEMA_FIELDS = ("tools", "functions", "response_format", "output_config", "text")
_THINKING_FIELDS = ("thinking", "reasoning_effort", "reasoning", "enable_thinking")
# Fields that a summary request copies. Others could force a tool call or an output format.
_SUMMARY_REQUEST_FIELDS = (
    "model",
    "system",
    "tools",
    "functions",
    "mcp_servers",  # Anthropic's `tools` may refer to these
    "parallel_tool_calls",
    *_THINKING_FIELDS,
    "store",
    "cache_control",
    "prompt_cache_key",
    "prompt_cache_options",
    "chat_template_kwargs",
    "betas",  # the argument of Anthropic's SDK that enables block and tool types
)
# Of these objects it copies one key, which is part of the cached prompt, and never `format`.
_SUMMARY_REQUEST_KEYS = {"output_config": "effort", "text": "verbosity"}
_OPENAI_REASONING_MODEL = re.compile(r"(?:^|[/.:])(?:gpt-[5-9]|o[1-9]\b)", re.IGNORECASE)
# These reason by default, and their reasoning counts toward the reply limit.
_OTHER_REASONING_MODEL = re.compile(
    r"gemini-(?!1\.|2\.0)|gpt-(?:oss|[5-9])|codex|grok-(?:[3-9]|code)|qwen-?3|qwq|magistral"
    r"|glm-[4-9]|minimax-m|thinking|deepseek|kimi-k(?:2\.[5-9]|[3-9])"
    r"|claude-(?:fable|mythos|[a-z]+-[5-9])",
    re.IGNORECASE,
)
# The ids of DeepSeek's own API. Other hosts of its models may reject the `thinking` field.
_DEEPSEEK_API_MODEL = re.compile(r"(?:(?:openrouter/)?deepseek[/:])?deepseek-(?!r1)[a-z\d.-]+")
MIN_THINKING_BUDGET = 1024  # Anthropic's minimum; the reply limit must exceed the budget


@dataclass(frozen=True)
class RequestEnvelope:
    """The fields of a request other than `messages`, and values derived from them."""

    fields: Json  # without unpaired surrogates
    model: str
    fixed_tokens: int
    reply_tokens: int | None
    system_digest: bytes

    @property
    def thinking_budget(self) -> int:
        """The value of `thinking.budget_tokens`, or 0 if thinking is not enabled."""
        match self.fields.get("thinking"):
            case {"type": "enabled", "budget_tokens": int(budget)}:
                return budget
        return 0

    @property
    def min_reply_tokens(self) -> int:
        """The smallest reply limit that the provider accepts for this request."""
        return MIN_THINKING_BUDGET + 256 if self.thinking_budget else 0

    @property
    def thinking(self) -> ThinkingRule:
        if _is_deepseek(self.model):
            return ThinkingRule.ALWAYS_REQUIRED
        return (
            ThinkingRule.REQUIRED_AT_TURN_START
            if self.thinking_budget
            else ThinkingRule.PREFIX_BOUND
        )

    def make_reply_limit_overrides(self, max_tokens: int) -> Json:
        """Return the field overrides that limit the reply to `max_tokens`."""
        overrides: Json = {
            name: max_tokens for name in _REPLY_LIMIT_FIELDS if self.fields.get(name)
        }
        if self.thinking_budget >= max_tokens:
            budget = max(MIN_THINKING_BUDGET, max_tokens // 2)
            overrides["thinking"] = self.fields["thinking"] | {"budget_tokens": budget}
        return overrides

    def make_summary_fields(self, summary_tokens: int, max_tokens: int, summary_model: str) -> Json:
        """Return the fields of a summary request.

        `summary_tokens` limits the summary, and `max_tokens` the summary plus thinking. A non-empty
        `summary_model` replaces the request's model.

        Thinking is disabled for DeepSeek's API. Elsewhere it is unchanged, because a change would
        invalidate the prompt cache, unless its budget does not fit in `max_tokens`.
        """
        fields = _select_summary_fields(self.fields)
        if model := summary_model or self.model:
            fields["model"] = model
        if model != self.model:
            fields = {name: fields[name] for name in fields.keys() - _THINKING_FIELDS}
        else:
            fields |= self._select_summary_keys()
            if extra_body := _select_summary_fields(self.fields.get("extra_body")):
                fields["extra_body"] = extra_body
        is_openai_reasoning = bool(_OPENAI_REASONING_MODEL.search(model))
        is_reasoning_model = is_openai_reasoning or _OTHER_REASONING_MODEL.search(model)
        limit = summary_tokens
        if _DEEPSEEK_API_MODEL.fullmatch(model):
            fields["thinking"] = {"type": "disabled"}
            fields.pop("reasoning_effort", None)
        elif self.thinking_budget + summary_tokens > max_tokens:
            fields.pop("thinking", None)
        elif self.thinking_budget and "thinking" in fields:
            limit += self.thinking_budget
        elif is_reasoning_model or fields.keys() & {*_THINKING_FIELDS, "output_config"}:
            limit = max_tokens
        uses_max_completion_tokens = is_openai_reasoning or "max_completion_tokens" in self.fields
        return fields | {
            "max_completion_tokens" if uses_max_completion_tokens else "max_tokens": limit
        }

    def _select_summary_keys(self) -> Json:
        return {
            name: {key: sanitize_json(value[key])}
            for name, key in _SUMMARY_REQUEST_KEYS.items()
            if isinstance(value := self.fields.get(name), dict) and value.get(key)
        }


def _select_summary_fields(fields: Any) -> Json:
    if not isinstance(fields, dict):
        return {}
    return {name: sanitize_json(fields[name]) for name in _SUMMARY_REQUEST_FIELDS if name in fields}


def read_envelope(raw: Json, default_model: str) -> RequestEnvelope:
    """Parse `raw`, a plain JSON request body without `messages`."""
    fields = sanitize_json(raw)
    prompt_fields = fields | {"tools": _exclude_deferred_tools(fields.get("tools"))}
    fixed_tokens = sum(
        estimate_tokens(dump_json(prompt_fields[name]))
        for name in _SCHEMA_FIELDS
        if prompt_fields.get(name)
    )
    system = read_message({"role": "system", "content": fields.get("system")}, "system")
    fixed_tokens += system.tokens if system.parts else 0
    limits = [
        _parse_integer(fields[name], name)
        for name in _REPLY_LIMIT_FIELDS
        if fields.get(name) is not None
    ]
    reply_tokens = next(
        (limit for limit in limits if limit >= 0), None
    )  # llama.cpp: -1 is no limit
    return RequestEnvelope(
        fields, str(fields.get("model") or default_model), fixed_tokens, reply_tokens, system.digest
    )


def read_reply_limit(fields: Json) -> int:
    """Return `max_tokens` or `max_completion_tokens` from `fields`, or 0 if neither is set."""
    return int(fields.get("max_tokens") or fields.get("max_completion_tokens") or 0)


def _exclude_deferred_tools(tools: Any) -> Any:
    """Return `tools` without those marked `defer_loading`.

    A deferred tool enters the prompt only when a tool search finds it, and reported usage then
    accounts for it.
    """
    if not isinstance(tools, list):
        return tools
    return [tool for tool in tools if not (isinstance(tool, dict) and tool.get("defer_loading"))]


def _is_deepseek(model: str) -> bool:
    return "deepseek" in model.lower()


def _parse_integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
        raise InputError(f"{name} must be an integer, but is {dump_json(value)[:40]}")
    return int(value)


_SECONDS_PER_UNIT = {"m": 60, "h": 3600}
_CACHE_FIELDS = ("cache_control", "prompt_cache_options")


def read_timestamp(message: Json) -> float | None:
    """Return the `time` field of `message` as Unix seconds, or None if missing or invalid.

    An ISO 8601 string without a time zone is read as UTC. A number above 1e11 is read as
    milliseconds.
    """
    match message.get("time"):
        case str(text):
            try:
                parsed = datetime.fromisoformat(text.strip())
            except ValueError:
                return None
            return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
        case int(number) | float(number) if abs(number) < 1e14 and isfinite(number):
            return number / 1000 if number > 1e11 else number
    return None


def read_date(message: Json) -> date | None:
    """Return the date of the `time` field of `message`, or None if missing or invalid.

    A string's date is used as written; a number is converted in the local time zone.
    """
    try:
        if isinstance(text := message.get("time"), str):
            return date.fromisoformat(text[:10])
        return None if (seconds := read_timestamp(message)) is None else date.fromtimestamp(seconds)
    except (ValueError, OverflowError, OSError):
        return None


def read_cache_options(fields: Json, messages: Iterable[Json]) -> CacheOptions:
    """Return the cache options of a request with `fields` and `messages`."""
    is_in_memory = fields.get("prompt_cache_retention") in ("in_memory", "in-memory")
    return CacheOptions(read_cache_ttl_seconds(fields, messages), is_in_memory)


def read_cache_ttl_seconds(fields: Json, messages: Iterable[Json]) -> int:
    """Return the longest cache `ttl` on the request or its blocks, in seconds; 0 if none."""
    block_lists = (
        fields.get("system"),
        fields.get("tools"),
        *(message.get("content") for message in messages),
    )
    blocks = (
        block
        for blocks_or_text in block_lists
        if isinstance(blocks_or_text, list)
        for block in blocks_or_text
    )
    objects = (value for value in (fields, *blocks) if isinstance(value, dict))
    return max(_parse_ttl_seconds(value.get(name)) for value in objects for name in _CACHE_FIELDS)


def _parse_ttl_seconds(options: Any) -> int:
    ttl = options.get("ttl") if isinstance(options, dict) else None
    match = re.fullmatch(r"(\d{1,4})([mh])", str(ttl))
    return int(match[1]) * _SECONDS_PER_UNIT[match[2]] if match else 0
