"""Parsing of provider responses: summary replies and usage reports."""

from typing import Any

from ctxladder.core.errors import InputError, SummaryError
from ctxladder.core.messages import PartKind
from ctxladder.core.summary import SummaryResponse
from ctxladder.formats.chat import read_message
from ctxladder.formats.json_values import copy_json

_TRUNCATED_STOP_REASONS = (
    "length",
    "incomplete",
    "max_tokens",
    "model_context_window_exceeded",
    "content_filter",
    "refusal",
)
_ANTHROPIC_INPUT_FIELDS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_VALID_TOKEN_COUNTS = range(10**10)


def read_reply(response: Any) -> SummaryResponse:
    """Parse a summarizer's return value: text, a message, or any provider's response body.

    Raises a non-retryable `SummaryError` if `response` is none of these.
    """
    if response is None or isinstance(response, str):
        return SummaryResponse(response or "")
    try:
        body = copy_json(response, "the reply")
        match body:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                stop_reason = choice.get("finish_reason")
            case {"output": list(output)}:
                message, stop_reason = {"items": output}, body.get("status")
            case {"content": _}:
                message, stop_reason = body, body.get("stop_reason")
            case _:
                raise InputError("the reply is neither text nor a chat response")
        parsed = read_message(message | {"role": "assistant"}, "the reply")
    except InputError as error:
        raise SummaryError(str(error), is_retryable=False) from None
    return SummaryResponse(
        parsed.authored_text,
        is_truncated=stop_reason in _TRUNCATED_STOP_REASONS,
        has_tool_call=bool(parsed.get_parts(PartKind.CALL)),
    )


def read_usage(usage: Any) -> int:
    """Return the total prompt tokens, cached and uncached.

    `usage` is a token count or a provider's usage object. Raises `InputError` otherwise.
    """
    match copy_json(usage, "usage"):
        case int(count) | {"prompt_tokens": int(count)} if count in _VALID_TOKEN_COUNTS:
            return count
        case {"iterations": [*_, {"type": "message", "input_tokens": int()}] as iterations}:
            # The top-level counts sum all iterations, so use the first message iteration.
            return read_usage(next(filter(_is_message_iteration, iterations)))
        case {"input_tokens": int()} as report:
            return sum(
                count
                for count in map(report.get, _ANTHROPIC_INPUT_FIELDS)
                if _is_token_count(count)
            )
    raise InputError("usage must be a token count, or have prompt_tokens or input_tokens")


def _is_message_iteration(iteration: Any) -> bool:
    return isinstance(iteration, dict) and iteration.get("type") == "message"


def _is_token_count(value: Any) -> bool:
    return isinstance(value, int) and value in _VALID_TOKEN_COUNTS
