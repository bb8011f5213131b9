"""Detection of a history's format: OpenAI Responses, or a format that is not supported."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctxladder.core.errors import InputError

_USE_CHAT = "convert it to OpenAI Chat, OpenAI Responses or Anthropic Messages"
_ALTERNATIVES_BY_FORMAT = {
    "Gemini": "use Gemini's OpenAI-compatible endpoint, or LiteLLM",
    "Bedrock Converse": "use Anthropic Messages through InvokeModel, or LiteLLM",
    "Cohere": "use Cohere's OpenAI-compatible endpoint, or LiteLLM",
    "LangChain": "use ctxladder.langchain, or langchain_core.messages.convert_to_openai_messages",
    "Pydantic AI": "use ctxladder.pydantic_ai",
    "Vercel AI SDK": "send the SDK's requests through `ctxladder serve`",
    "ShareGPT": _USE_CHAT,
    "ChatGPT export": _USE_CHAT,
}
_FORMATS_BY_BODY_FIELD = {
    "contents": "Gemini",
    "chat_history": "Cohere",
    "conversations": "ShareGPT",
    "inferenceConfig": "Bedrock Converse",
    "toolConfig": "Bedrock Converse",
}
_FORMATS_BY_PACKAGE = {"langchain_core": "LangChain", "pydantic_ai": "Pydantic AI"}
_BEDROCK_BLOCK_FIELDS = frozenset(
    "text image document video toolUse toolResult reasoningContent guardContent cachePoint".split()
)
_RESPONSES_BLOCK_TYPES = ("input_text", "input_image", "input_file", "output_text")


class HistoryScanner:
    """Detects the format of a growing history, without scanning a chat message twice."""

    def __init__(self) -> None:
        self._chat_prefix: tuple[int, Any] = (0, None)  # its length and its last message

    def has_responses_items(self, history: Any) -> bool:
        """Return whether `history` has an item that only OpenAI Responses allows.

        Raises `InputError` if an earlier item is in an unsupported format.
        """
        if not isinstance(history, list | tuple) or not history:
            return False
        start, last_message = self._chat_prefix
        if not 0 < start <= len(history) or history[start - 1] != last_message:
            start = 0
        for item in history[start:]:
            _reject_format(_detect_item_format(item))
            if is_responses_item(item):
                return True
        self._chat_prefix = len(history), history[-1]
        return False


def is_responses_item(item: Any) -> bool:
    """Return whether `item` is valid in OpenAI Responses only. A text message is valid in all."""
    if _get_field(item, "role") is None:
        return isinstance(_get_field(item, "type"), str)
    content = _get_field(item, "content")
    return isinstance(content, list) and any(
        _get_field(block, "type") in _RESPONSES_BLOCK_TYPES for block in content
    )


def has_responses_tools(tools: Sequence[Any] | None) -> bool:
    """Return whether `tools` has a function without the `function` object of OpenAI Chat."""
    return isinstance(tools, list | tuple) and any(
        _get_field(tool, "type") == "function"
        and _get_field(tool, "name")
        and not _get_field(tool, "function")
        for tool in tools
    )


def reject_unsupported_body(body: Any) -> None:
    """Raise `InputError` if the request `body` has a field of an unsupported format."""
    if isinstance(body, Mapping):
        for field_name, format_name in _FORMATS_BY_BODY_FIELD.items():
            is_applicable = "messages" not in body or format_name == "Bedrock Converse"
            if is_applicable and field_name in body:
                _reject_format(format_name)


def _reject_format(format_name: str | None) -> None:
    if format_name:
        raise InputError(
            f"the {format_name} format is not supported: {_ALTERNATIVES_BY_FORMAT[format_name]}"
        )


def _get_field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict | Mapping) else getattr(value, name, None)


def _detect_item_format(item: Any) -> str | None:
    """Return the name of the unsupported format of `item`, or None."""
    if not isinstance(item, dict | Mapping):
        for base in type(item).__mro__:
            if format_name := _FORMATS_BY_PACKAGE.get(base.__module__.partition(".")[0]):
                return format_name
        return "Gemini" if hasattr(item, "parts") else None
    if "role" not in item:
        return _detect_record_format(item)
    match item:
        case {"role": "USER" | "CHATBOT" | "SYSTEM" | "TOOL"} if "content" not in item:
            return "Cohere"
        case {"content": list(blocks)}:
            return next(filter(None, map(_detect_block_format, blocks)), None)
        case {"parts": list(parts)} if item.get("content") is None:
            return "Vercel AI SDK" if parts and _get_field(parts[0], "type") else "Gemini"
    return None


def _detect_record_format(record: Mapping[str, Any]) -> str | None:
    """Return the name of the unsupported format of a `record` without `role`, or None."""
    match record:
        case {"lc": _, "kwargs": _} | {"type": "human" | "ai" | "system" | "tool"}:
            return "LangChain"
        case {"kind": "request" | "response", "parts": _}:
            return "Pydantic AI"
        case {"parts": _}:
            return "Gemini"
        case {"from": _, "value": _} | {"conversations": list()}:
            return "ShareGPT"
        case {"mapping": dict(), "title": _}:
            return "ChatGPT export"
    return None


def _detect_block_format(block: Any) -> str | None:
    if not isinstance(block, dict):
        return None
    if "type" not in block and block.keys() & _BEDROCK_BLOCK_FIELDS:
        return "Bedrock Converse"
    return "Vercel AI SDK" if block.get("type") in ("tool-call", "tool-result") else None
