"""Conversion between the three API formats and the engine's request body with `messages`.

The formats are OpenAI Chat Completions, Anthropic Messages and OpenAI Responses. This module also
converts summary requests between the OpenAI and Anthropic dialects.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from ctxladder.core.messages import Message, PartKind, Role
from ctxladder.formats import openai_items
from ctxladder.formats.chat import make_user_message, read_message
from ctxladder.formats.json_values import Json, require_type

_ENGINE_FIELD_NAMES = {"instructions": "system", "max_output_tokens": "max_tokens"}
_SERVER_STATE_FIELDS = ("previous_response_id", "conversation")
_SERVER_SIDE_ITEM_TYPES = ("item_reference", "compaction", "compaction_trigger")


class ServerSideHistoryError(Exception):
    """The request does not contain its full history, because the server stores or compacts it."""


class ApiFormat:
    """OpenAI Chat Completions, which needs no conversion; also the base of the other formats."""

    history_field = "messages"  # the request field that contains the list of history items

    def __init__(self, name: str) -> None:
        self.name = name

    def read_fields(self, body: Json) -> Json:
        """Return the fields of `body` under the engine's names. The caller sets `messages`.

        Raises `ServerSideHistoryError` if `body` does not contain its history.
        """
        if self.history_field not in body:
            raise ServerSideHistoryError
        return body

    def read_items(self, body: Json) -> list[Any]:
        """Return the list of history items in `body`."""
        history_items: list[Any] = require_type(
            body.get(self.history_field), list, self.history_field
        )
        return history_items

    def iter_messages(
        self, history_items: Iterable[Any], start: int = 0
    ) -> Iterator[tuple[Any, int]]:
        """Yield each message with the index after its last item.

        `start` is the index of the first of `history_items` in the request.
        """
        return ((item, stop) for stop, item in enumerate(history_items, start + 1))

    def write_request(self, body: Json) -> Json:
        """Convert the engine's request `body` to this format."""
        return body

    def write_summary_request(self, body: Json) -> Json:
        """Convert the summary request `body` to this format."""
        return body


class AnthropicMessagesFormat(ApiFormat):
    """Anthropic Messages. It needs no conversion, but server-side history is rejected."""

    def read_fields(self, body: Json) -> Json:
        match body:
            case {"thread": {"type": "continue"}} | {"compaction": dict()}:
                raise ServerSideHistoryError
        return super().read_fields(body)

    def iter_messages(
        self, history_items: Iterable[Any], start: int = 0
    ) -> Iterator[tuple[Any, int]]:
        for message, stop in super().iter_messages(history_items, start):
            if _has_compaction_block(message):
                raise ServerSideHistoryError
            yield message, stop

    def write_summary_request(self, body: Json) -> Json:
        return body | {"tool_choice": {"type": "none"}} if body.get("mcp_servers") else body


class OpenAIResponsesFormat(ApiFormat):
    """OpenAI Responses.

    All items of one reply form one message, so that a cut never separates a reasoning item from the
    items that follow it.
    """

    history_field = "input"

    def read_fields(self, body: Json) -> Json:
        if body.get("input") is None or any(map(body.get, _SERVER_STATE_FIELDS)):
            raise ServerSideHistoryError
        return {
            _ENGINE_FIELD_NAMES.get(name, name): value
            for name, value in body.items()
            if name != "input"
        }

    def read_items(self, body: Json) -> list[Any]:
        if not (input_value := body.get("input")):
            raise ServerSideHistoryError
        is_text = isinstance(input_value, str)
        return [{"role": "user", "content": input_value}] if is_text else super().read_items(body)

    def iter_messages(
        self, history_items: Iterable[Any], start: int = 0
    ) -> Iterator[tuple[Any, int]]:
        reply_items: list[Json] = []
        index = start - 1
        for index, item in enumerate(history_items, start):
            if not isinstance(item, dict):
                require_type(item, dict, f"input[{index}]")
            role = _get_item_role(item)
            if role == "assistant":
                reply_items.append(item)
                continue
            if reply_items:
                yield {"role": "assistant", "items": reply_items}, index
                reply_items = []
            is_message = (item.get("type") or "message") == "message"
            yield item if is_message else {"role": role, "items": [item]}, index + 1
        if reply_items:
            yield {"role": "assistant", "items": reply_items}, index + 1

    def write_request(self, body: Json) -> Json:
        api_names = {engine_name: api_name for api_name, engine_name in _ENGINE_FIELD_NAMES.items()}
        fields = {
            api_names.get(name, name): value for name, value in body.items() if name != "messages"
        }
        history_items = [
            item
            for message in body["messages"]
            for item in message.get("items") or [_convert_to_input_item(message)]
        ]
        return fields | {"input": history_items}

    def write_summary_request(self, body: Json) -> Json:
        fields = dict(body)
        if fields.pop("thinking", None) == {"type": "disabled"}:  # DeepSeek's parameter
            fields["reasoning"] = {"effort": "none"}
        if "max_completion_tokens" in fields:
            fields["max_tokens"] = fields.pop("max_completion_tokens")
        if any(tool.get("type") == "mcp" for tool in fields.get("tools") or ()):
            fields["tool_choice"] = "none"  # or the provider runs it without the agent's knowledge
        return self.write_request(fields)


RESPONSES_FORMAT = OpenAIResponsesFormat("responses")
API_FORMATS_BY_PATH = {
    "/chat/completions": ApiFormat("chat"),
    "/messages": AnthropicMessagesFormat("messages"),
    "/responses": RESPONSES_FORMAT,
}


def find_api_format(path: str) -> ApiFormat | None:
    """Return the API format served at the URL `path`, or None."""
    return next(
        (
            api_format
            for suffix, api_format in API_FORMATS_BY_PATH.items()
            if path.rstrip("/").endswith(suffix)
        ),
        None,
    )


def _has_compaction_block(message: Any) -> bool:
    """Return whether `message` has a server-side compaction block with content.

    A failed compaction has no content, and the server ignores it.
    """
    content = message.get("content") if isinstance(message, dict) else None
    return isinstance(content, list) and any(
        isinstance(block, dict) and block.get("type") == "compaction" and block.get("content")
        for block in content
    )


def _get_item_role(item: Json) -> Any:
    item_type = item.get("type")
    if item_type == "function_call_output" and "output" in item:  # a fast path
        return "tool"
    if item_type in _SERVER_SIDE_ITEM_TYPES or (len(item) <= 2 and item.keys() <= {"id", "type"}):
        raise ServerSideHistoryError  # the item's content is stored on the server
    if item_type == openai_items.AGENT_MESSAGE_TYPE:
        return "user"
    return "tool" if openai_items.is_tool_result(item) else item.get("role", "assistant")


def _convert_to_input_item(message: Json) -> Json:
    """Rename the `text` blocks that the engine wrote to `input_text`, as this API requires."""
    if not isinstance(content := message.get("content"), list):
        return message
    converted = [
        block | {"type": "input_text"}
        if isinstance(block, dict) and block.get("type") == "text"
        else block
        for block in content
    ]
    return message if converted == content else message | {"content": converted}


Dialect = Literal["openai", "anthropic"]
ApiName = Dialect | Literal["responses"]
_ANTHROPIC_BLOCK_TYPES = {
    "tool_use",
    "tool_result",
    "thinking",
    "redacted_thinking",
    "image",
    "document",
}
_OPENAI_BLOCK_TYPES = {"image_url", "input_audio", "file"}
_EXTENSION_FIELDS = {"time", "is_error"}  # message fields that strict providers reject


def detect_dialect(body: Json) -> Dialect | None:
    """Return the dialect of the request `body`, or None if it is text only and valid in both."""
    messages, tools = body["messages"], body.get("tools") or ()
    block_lists = [
        message["content"] for message in messages if isinstance(message.get("content"), list)
    ]
    block_types = {str(block.get("type")) for content in block_lists for block in content}
    has_input_schema = isinstance(tools, list) and any(
        isinstance(tool, dict) and "input_schema" in tool for tool in tools
    )
    if "system" in body or block_types & _ANTHROPIC_BLOCK_TYPES or has_input_schema:
        return "anthropic"
    if (
        tools
        or block_types & _OPENAI_BLOCK_TYPES
        or any(
            message["role"] not in ("user", "assistant") or "name" in message
            for message in messages
        )
    ):
        return "openai"
    return None


def convert_to_dialect(dialect: Dialect, body: Json) -> Json:
    """Return the summary request `body` in a form that an endpoint of `dialect` accepts.

    A request in the other dialect is flattened into one user message that contains a transcript.
    That endpoint has no cached prefix to preserve.
    """
    if detect_dialect(body) in (dialect, None) and (dialect == "openai" or "max_tokens" in body):
        return body | {"messages": list(map(_remove_extension_fields, body["messages"]))}
    return flatten_summary_request(dialect, body)


def flatten_summary_request(dialect: Dialect, body: Json) -> Json:
    """Return the summary request `body` as one user message that contains a transcript."""
    *history, instruction = (read_message(message, "a message") for message in body["messages"])
    transcript = "\n\n".join(
        _format_transcript_entry(message) for message in history if message.role is not Role.SYSTEM
    )
    limit_field = "max_completion_tokens"
    fields = {name: body[name] for name in ("model", limit_field, "max_tokens") if name in body}
    if dialect == "anthropic" and limit_field in fields:
        fields["max_tokens"] = fields.pop(limit_field)
    if body.get("thinking") == {"type": "disabled"}:
        fields["thinking"] = body["thinking"]
    return fields | {
        "messages": [make_user_message(f"{transcript}\n\n{instruction.authored_text}")]
    }


def _remove_extension_fields(message: Json) -> Json:
    return {name: value for name, value in message.items() if name not in _EXTENSION_FIELDS}


def _format_transcript_entry(message: Message) -> str:
    """Format each part as a label and indented text, so the text cannot spoof a role label."""
    labels = {PartKind.CALL: "tool call", PartKind.RESULT: "tool result"}
    return "\n".join(
        f"[{labels.get(part.kind, message.role)} {part.name}".rstrip()
        + "]\n  "
        + "\n  ".join(part.text.splitlines())
        for part in message.parts
    )
