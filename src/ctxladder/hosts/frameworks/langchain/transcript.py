"""Convert LangChain's messages and content blocks to chat messages, and back."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from ctxladder.core.redaction import TextFingerprint
from ctxladder.formats.blocks import (
    CACHE_MARKER_FIELDS,
    TEXT_BLOCK_TYPES,
    THINKING_BLOCK_TYPES,
    make_text_block,
)
from ctxladder.formats.chat import REQUIRES_IMAGE_FIELD, ROLES_BY_NAME
from ctxladder.formats.json_values import Json, dump_json
from ctxladder.formats.media import BLANK_IMAGE_URL
from ctxladder.formats.provider_state import IS_SOURCE_FIELD
from ctxladder.formats.redaction import redact_json
from ctxladder.hosts.frameworks.adapter import OutgoingMessage
from ctxladder.hosts.frameworks.content import (
    SERVER_TOOL_TYPE_SUFFIXES,
    apply_block_edits,
    count_identical_prefix,
    extract_text,
    make_media_block,
    make_server_call_block,
    make_server_result_block,
    make_thinking_block,
    make_tool_call,
)

_ROLES_BY_MESSAGE_TYPE = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_CUSTOM_CALL_TYPE, _CUSTOM_OUTPUT_TYPE = "custom_tool_call", "custom_tool_call_output"
# The types of blocks that duplicate an item of `tool_calls`, and the field with the arguments.
_ARGUMENT_FIELDS_BY_CALL_TYPE = {
    "tool_use": "input",
    "tool_call": "args",
    "invalid_tool_call": "args",
    "function_call": "arguments",
    _CUSTOM_CALL_TYPE: "input",
}
_MEDIA_TYPES = "image audio video file media input_image input_file text-plain".split()
_URL_FIELDS = ("url", "image_url", "file_url", "file_uri", "file_id", "id")
_CHAT_BLOCK_TYPES = (
    *THINKING_BLOCK_TYPES,
    *"text image image_url input_audio document file".split(),
)


class LangChainTranscript:
    """A `Transcript` of `messages`. It reuses the conversion of the prefix that `previous` has."""

    def __init__(self, messages: list[Any], previous: "LangChainTranscript | None") -> None:
        self.chat_messages: list[Json] = []
        self._messages = messages
        self._contents = list(map(attrgetter("content"), messages))  # may be reassigned in place
        count = 0
        if previous:
            count = min(len(messages), len(previous.chat_messages))
            count = count_identical_prefix(messages, previous._messages, count)
            count = count_identical_prefix(self._contents, previous._contents, count)
            self.chat_messages = previous.chat_messages[:count]
        self.chat_messages += map(_convert_message, messages[count:], range(count, len(messages)))

    def restore_messages(
        self, outgoing: Sequence[OutgoingMessage], fingerprints: Sequence[TextFingerprint]
    ) -> list[Any]:
        return [
            self._restore_message(message, source, fingerprints) for message, source in outgoing
        ]

    def _restore_message(
        self, chat_message: Json, source: Json | None, fingerprints: Sequence[TextFingerprint]
    ) -> Any:
        if source is None:
            message = _build_message(chat_message)
        else:
            original = self._messages[source["index"]]
            if chat_message is source:
                return original
            if _is_screenshot(original):
                is_unchanged = chat_message["content"] == source["content"]
                return original if is_unchanged else _blank_screenshot(original)
            message = _apply_edits(original, chat_message)
            if fingerprints:
                names = ("content", "additional_kwargs", "name")
                fields = {name: getattr(message, name) for name in names}
                message = message.model_copy(update=redact_json(fields, fingerprints))
        self._restore_custom_blocks(message)
        return message

    def _restore_custom_blocks(self, message: Any) -> None:
        """Edit `message` in place: OpenAI pairs a custom tool call only with a custom output."""
        if isinstance(message, ToolMessage) and message.tool_call_id in self._custom_call_ids:
            message.content = [
                {"type": _CUSTOM_OUTPUT_TYPE, "output": extract_text(message.content)}
            ]
        elif isinstance(message, AIMessage) and isinstance(message.content, str):
            call_blocks = [
                {"type": _CUSTOM_CALL_TYPE, "call_id": c["id"], "name": c["name"], "input": ""}
                for c in message.tool_calls
                if c["id"] in self._custom_call_ids
            ]
            message.content = [*call_blocks] or message.content

    @cached_property
    def _custom_call_ids(self) -> set[str]:
        block_lists = (content for content in self._contents if not isinstance(content, str))
        blocks = (_unwrap_block(item) for items in block_lists for item in items)
        return {b.get("call_id", "") for b in blocks if b.get("type") == _CUSTOM_CALL_TYPE}


# From LangChain to chat messages.


def _convert_message(message: Any, index: int) -> Json:
    content = message.content
    if not isinstance(content, str):
        content = list(filter(None, map(_select_block_converter(message), content)))
    elif _is_screenshot(message):
        content = [_convert_media_block("image", {"url": content})]
    if message.type == "tool":
        result = {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}
        result["index"] = index
        if _is_screenshot(message):
            result[REQUIRES_IMAGE_FIELD] = True
        return result | {"is_error": True} if message.status == "error" else result
    role = _ROLES_BY_MESSAGE_TYPE.get(message.type) or getattr(message, "role", message.type)
    result = {"role": role, "content": content, "index": index}
    if role not in ROLES_BY_NAME or (role == "user" and "lc_source" in message.additional_kwargs):
        return result | {"role": "user", "name": "tool"}  # a program wrote it, not the user
    if message.name:
        result["name"] = message.name
    if isinstance(message, AIMessage):
        if calls := message.tool_calls + message.invalid_tool_calls:
            result["tool_calls"] = [
                make_tool_call(c.get("id"), c["name"], c["args"]) for c in calls
            ]
        if reasoning := message.additional_kwargs.get("reasoning_content"):
            result["reasoning_content"] = reasoning
    return result


def _select_block_converter(message: Any) -> Callable[[Any], Json | None]:
    return _convert_reply_block if isinstance(message, AIMessage) else _convert_block


def _is_screenshot(message: Any) -> bool:
    """Return whether `message` is a computer call's output, which must remain an image."""
    return bool(message.additional_kwargs.get("type") == "computer_call_output")


def _unwrap_block(item: Any) -> Json:
    """Return `item` as a block, without the wrapper that `output_version="v1"` adds."""
    if isinstance(item, str):
        return make_text_block(item)
    block: Json = item.get("value", item) if item.get("type") == "non_standard" else item
    return block


def _convert_block(item: str | Json) -> Json | None:
    """Return the chat block for `item`, or None if it has no text or duplicates a tool call."""
    block = _unwrap_block(item)
    block_type = block.get("type", "")
    is_empty_text = block_type in TEXT_BLOCK_TYPES and block.get("text") is None
    if block_type in _ARGUMENT_FIELDS_BY_CALL_TYPE or is_empty_text:
        return None
    if block_type in (*TEXT_BLOCK_TYPES, "text-plain") and "text" in block:
        return _convert_text_block(block)
    if block_type == "file" and "text" in block:
        return block | {IS_SOURCE_FIELD: True}
    if block_type == _CUSTOM_OUTPUT_TYPE and isinstance(block.get("output"), str):
        return make_text_block(block["output"])
    if block_type == "reasoning":
        text = block.get("reasoning") or extract_text(block.get("summary"))
        return make_thinking_block(text, (block.get("extras") or {}).get("signature"))
    if block_type == "reasoning_content" and isinstance(reasoning := block.get(block_type), dict):
        return make_thinking_block(reasoning.get("text", ""), reasoning.get("signature"))  # Bedrock
    if block_type == "image_generation_call" and block.get("result"):
        return make_media_block("image", base64=block["result"])
    if block_type in _MEDIA_TYPES and not block.keys() & {"source", "file", "text"}:
        return _convert_media_block(block_type, block)
    return block if block_type else block | {"type": "unknown"}


def _convert_text_block(block: Json) -> Json:
    chat_block = make_text_block(block["text"]) | _select_fields(block, CACHE_MARKER_FIELDS)
    if block["type"] == "text-plain":
        return chat_block | {IS_SOURCE_FIELD: True}
    # With `output_version="v1"`, a citation is an annotation that wraps the provider's fields.
    wrapped_fields = (a.get("extras") or a.get("value") for a in block.get("annotations") or ())
    citations = block.get("citations") or list(filter(None, wrapped_fields))
    return chat_block | {"citations": citations} if citations else chat_block


def _convert_reply_block(item: str | Json) -> Json | None:
    """`_convert_block` for a model's reply, where an unknown type is a server-side tool call."""
    if not (block := _convert_block(item)):
        return None
    block_type, block_id = block["type"], block.get("id", "")
    if block_type == "server_tool_call":
        return make_server_call_block(block_id, block.get("name", ""), block.get("args"))
    if block_type == "server_tool_result":
        return make_server_result_block(block.get("tool_call_id", ""), block.get("output"))
    if block_type in _CHAT_BLOCK_TYPES or block_type.endswith(SERVER_TOOL_TYPE_SUFFIXES):
        return block
    return make_server_call_block(block_id, block_type, _omit_field(block, "type"))


def _convert_media_block(block_type: str, block: Json) -> Json:
    data = block.get("base64") or block.get("data") or block.get("file_data") or ""
    url = str(next(filter(None, map(block.get, _URL_FIELDS)), ""))
    if url.startswith("data:"):
        data = url.partition("base64,")[2]
    media_type = block.get("mime_type") or block_type.removeprefix("input_")
    base64 = b64encode(data).decode() if isinstance(data, bytes) else data
    return make_media_block(media_type, base64=base64, url=url)


# From chat messages to LangChain.


def _apply_edits(original: Any, chat_message: Json) -> Any:
    """Return a copy of `original` with the content and arguments of `chat_message`."""
    content, update = chat_message["content"], {}
    is_single_part = isinstance(original, ToolMessage) or isinstance(original.content, str)
    if isinstance(content, list) and not is_single_part:
        convert_block = _select_block_converter(original)
        content = list(apply_block_edits(original.content, convert_block, content, _replace_text))
    if calls := chat_message.get("tool_calls"):
        arguments = [call["function"]["arguments"] for call in calls]
        valid_count = len(original.tool_calls)
        invalid_arguments = [text or "" for text in arguments[valid_count:]]
        update["tool_calls"] = _replace_arguments(original.tool_calls, arguments[:valid_count])
        update["invalid_tool_calls"] = _replace_arguments(
            original.invalid_tool_calls, invalid_arguments
        )
        if isinstance(content, list):
            arguments_by_id = {call["id"]: call["function"]["arguments"] for call in calls}
            content = [_update_call_block(item, arguments_by_id) for item in content]
    return original.model_copy(update=update | {"content": content})


def _blank_screenshot(original: Any) -> Any:
    """Return a copy of a computer call's output with a blank image, since it cannot hold text."""
    if isinstance(original.content, str):
        return original.model_copy(update={"content": BLANK_IMAGE_URL})
    image_block = {"type": "input_image", "image_url": BLANK_IMAGE_URL}
    return original.model_copy(update={"content": [image_block]})


def _replace_arguments(calls: Sequence[Json], arguments: Sequence[Any]) -> Any:
    return [call | {"args": value} for call, value in zip(calls, arguments, strict=True)]


def _replace_text(item: Any, text: str) -> Json:
    """Return a text block with the cache marker and id of `item`. OpenAI binds reasoning to ids."""
    block = _unwrap_block(item or "")
    text_fields = ("id", "phase", "extras") if block.get("type") in TEXT_BLOCK_TYPES else ()
    return make_text_block(text) | _select_fields(block, (*text_fields, *CACHE_MARKER_FIELDS))


def _update_call_block(item: Any, arguments_by_id: Json) -> Any:
    """Return `item` with the new arguments of the tool call that it duplicates, if any."""
    block = _unwrap_block(item)
    field = _ARGUMENT_FIELDS_BY_CALL_TYPE.get(block.get("type", ""))
    call_id = block.get("call_id") or block.get("id", "")
    if not field or (arguments := arguments_by_id.get(call_id)) is None:
        return item
    if block["type"] == _CUSTOM_CALL_TYPE and isinstance(arguments, dict):
        arguments = "".join(arguments.values())
    elif field == "arguments" and not isinstance(arguments, str):
        arguments = dump_json(arguments)
    new_block = _omit_field(block, "partial_json") | {field: arguments}
    if "extras" in block:
        new_block["extras"] = _omit_field(block["extras"], "arguments")
    return new_block if block is item else item | {"value": new_block}


def _build_message(chat_message: Json) -> Any:
    """Convert a checkpoint, an inserted message, or the placeholder of a forgotten message."""
    text = extract_text(chat_message["content"])
    match chat_message["role"]:
        case "assistant":
            return AIMessage(
                text, tool_calls=list(map(_build_call, chat_message.get("tool_calls", ())))
            )
        case "tool":
            return ToolMessage(text, tool_call_id=chat_message["tool_call_id"])
        case "system" | "developer":
            return SystemMessage(text)
    return HumanMessage(chat_message["content"])


def _build_call(call: Json) -> Json:
    function = call["function"]
    arguments = function["arguments"] if isinstance(function["arguments"], dict) else {}
    return {"id": call["id"], "name": function["name"], "args": arguments}


def _select_fields(block: Json, names: Sequence[str]) -> Json:
    return {name: block[name] for name in names if name in block}


def _omit_field(block: Json, omitted_name: str) -> Json:
    return {name: value for name, value in block.items() if name != omitted_name}
