"""Messages of OpenAI Chat Completions and Anthropic Messages, to and from the core's type.

One parser serves both, so the format need not be detected. A message's parts are its
content blocks without thinking, then its `tool_calls`; `render_message` uses the same order.
A message of OpenAI Responses may have `items` instead.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ctxladder.core.attribution import attribute_parts
from ctxladder.core.errors import InputError
from ctxladder.core.messages import InjectionKind, Message, Part, PartKind, Role
from ctxladder.core.redaction import REDACTION_MARKER
from ctxladder.core.retention import OMISSION_TEXT
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Stub
from ctxladder.formats import blocks, openai_items
from ctxladder.formats.detection import is_responses_item
from ctxladder.formats.json_values import Json, dump_json, require_type, sanitize_json
from ctxladder.formats.provider_state import is_turn_scoped, read_provider_state

ROLES_BY_NAME = {role.value: role for role in Role} | {
    "developer": Role.SYSTEM,
    "function": Role.TOOL,
}
# These are counted, but never truncated.
_REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_details",
    "thinking_blocks",
    "refusal",
)
# On a user-role message, marks tool output. Unlike `name`, it is not part of the digest.
TOOL_OUTPUT_FIELD = "ctxladder_tool_output"
# On a tool message, marks a screenshot that the host can only replace with a blank image.
REQUIRES_IMAGE_FIELD = "ctxladder_requires_image"
_ESCAPED_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_STRUCTURAL_FIELDS = (
    "role",
    "name",
    "content",
    "tool_calls",
    "tool_call_id",
    "function_call",
    "time",
    "clear_at",
)
EMPTY_CONTENT_PLACEHOLDER = "…"  # for a message that held only thinking; an empty one is refused


@dataclass(frozen=True, eq=False)
class ChatMessage(Message):
    sanitized: Json | None = None  # what to send, if the original has unpaired surrogates
    cache_marker: Json | None = None  # a cache marker on one of its blocks
    partial_digests: tuple[bytes, ...] = ()  # with only some of its forgotten texts redacted


def read_message(raw: Any, json_path: str) -> ChatMessage:
    """Parse `raw`, plain JSON that the caller will not change. Errors name `json_path`."""
    data = _sanitize_message(require_type(raw, dict, json_path))
    role = _read_role(data, json_path)
    content, name = data.get("content"), str(data.get("name") or "")
    if "parts" in data and content is None:
        raise InputError(
            f"{json_path} has parts instead of content: not OpenAI or Anthropic format"
        )
    reasoning_tokens = sum(estimate_tokens(str(data[f])) for f in _REASONING_FIELDS if data.get(f))
    signed_tokens = 0
    parts: list[Part] = []
    if _has_items(data):
        parts, reasoning_tokens = openai_items.read_items(data["items"], f"{json_path}.items")
    elif role is Role.TOOL:
        call_id = str(data.get("tool_call_id", name))
        parts.append(
            blocks.read_tool_result(content, call_id, bool(data.get("is_error")), json_path)
        )
        parts[0].requires_image = bool(data.get(REQUIRES_IMAGE_FIELD))
    else:
        for block, block_path in _iter_content_blocks(content, f"{json_path}.content"):
            if block.get("type") not in blocks.THINKING_BLOCK_TYPES:
                parts.append(blocks.read_block(block, block_path))
            elif _is_signed(block):
                signed_tokens += blocks.estimate_thinking_tokens(block)
            else:
                reasoning_tokens += blocks.estimate_thinking_tokens(block)
    parts += _read_calls(data, json_path)
    if role is Role.USER:
        is_output = data.get(TOOL_OUTPUT_FIELD) or _has_items(data)  # such as an `agent_message`
        attribute_parts(parts, "tool" if is_output else name)
    elif role is Role.SYSTEM and is_turn_scoped(data):  # so no checkpoint quotes it
        parts = [replace(part, injected=InjectionKind.ATTACHMENT) for part in parts]
    return ChatMessage(
        role,
        tuple(parts),
        name,
        reasoning_tokens=reasoning_tokens,
        signed_tokens=signed_tokens,
        raw=raw,
        provider_state=read_provider_state(data),
        sanitized=None if data == raw else data,
        cache_marker=blocks.find_cache_marker(content) or None,
    )


def create_placeholder(message: ChatMessage) -> ChatMessage:
    """Return what replaces a forgotten message: its role, and the ids that pair its calls."""
    if _has_items(message.raw):
        placeholder = {
            "role": message.raw["role"],
            "items": openai_items.redact_items(message.raw["items"], REDACTION_MARKER),
        }
        return replace(read_message(placeholder, "a placeholder"), forgotten=True)
    texts = ("{}" if part.kind is PartKind.CALL else REDACTION_MARKER for part in message.parts)
    data = render_message(
        message, {index: Stub(text, 0) for index, text in enumerate(texts)}, drop_thinking=True
    )
    kept = {name: data[name] for name in _STRUCTURAL_FIELDS if name in data}
    if isinstance(content := kept.get("content"), list):
        kept["content"] = (
            list(filter(None, map(blocks.keep_structural_fields, content))) or REDACTION_MARKER
        )
    kept |= {name: "" for name in ("reasoning_content", "reasoning") if name in data}
    return replace(read_message(kept, "a placeholder"), forgotten=True)


def render_message(message: ChatMessage, stubs: Mapping[int, Stub], drop_thinking: bool) -> Json:
    """Return a copy of `message` to send, with the parts in `stubs` replaced."""
    data: Json = sanitize_json(message.sanitized or message.raw)
    texts = iter([stubs[i].text if i in stubs else None for i in range(len(message.parts))])
    content = data.get("content")
    if _has_items(data):
        data["items"] = openai_items.render_items(data["items"], texts)
    elif message.role is Role.TOOL or (content and isinstance(content, str)):
        if text := next(texts):
            data["content"] = _make_content(text, message.cache_marker)
    elif content:
        data["content"] = _render_blocks(content, texts, drop_thinking)
    for (_, function), text in zip(_iter_functions(data, ""), texts, strict=True):
        if text:
            function["input" if "input" in function else "arguments"] = _encode_arguments(
                function, text
            )
    return data


def _read_role(data: Json, json_path: str) -> Role:
    role = ROLES_BY_NAME.get(data["role"]) if isinstance(data.get("role"), str) else None
    if role is None:
        if "role" not in data and is_responses_item(data):
            raise InputError(
                f"{json_path} has type instead of role: OpenAI Responses items belong in input"
            )
        actual = dump_json(data["role"])[:40] if "role" in data else "missing"
        raise InputError(
            f"{json_path}.role must be one of {', '.join(ROLES_BY_NAME)}, but is {actual}"
        )
    return role


def extract_reasoning(raw: Json) -> list[Any]:
    """Return the reasoning fields, blocks and items of a message, which its digest omits."""
    values = [raw[name] for name in _REASONING_FIELDS if raw.get(name)]
    content = raw.get("content") or raw.get("items")
    elements = content if isinstance(content, list) else []
    return values + [
        e for e in elements if e.get("type") in (*blocks.THINKING_BLOCK_TYPES, "reasoning")
    ]


def make_user_message(text: str, cache_marker: Json | None = None) -> Json:
    return {"role": "user", "content": _make_content(text, cache_marker)}


def make_function_call(call_id: str, name: str, arguments: object) -> Json:
    """Return an item for a chat message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _has_items(message: Json) -> bool:
    return "items" in message and "content" not in message


def _render_blocks(
    content: list[Json], texts: Iterator[str | None], drop_thinking: bool
) -> list[Json]:
    kept, has_omission = [], False
    for block in content:
        if block.get("type") not in blocks.THINKING_BLOCK_TYPES:
            if (text := next(texts)) != OMISSION_TEXT:
                kept.append(blocks.replace_block_content(block, text) if text else block)
            else:
                has_omission = True
        elif not (drop_thinking and _is_signed(block)):
            kept.append(block)
    if not kept or (has_omission and kept[-1].get("type") in blocks.THINKING_BLOCK_TYPES):
        kept.append(blocks.make_text_block(EMPTY_CONTENT_PLACEHOLDER))
    return kept


def _make_content(text: str, cache_marker: Json | None) -> str | list[Json]:
    return [blocks.make_text_block(text) | sanitize_json(cache_marker)] if cache_marker else text


def _encode_arguments(function: Json, arguments: str) -> Any:
    """Some local servers take arguments as an object."""
    return json.loads(arguments) if isinstance(function.get("arguments"), dict) else arguments


def _is_signed(block: Json) -> bool:
    return bool(block.get("signature") or block.get("data"))


def _iter_content_blocks(content: Any, json_path: str) -> Iterator[tuple[Json, str]]:
    if isinstance(content, list):
        for index, block in enumerate(content):
            yield require_type(block, dict, f"{json_path}[{index}]"), f"{json_path}[{index}]"
    elif content is not None and require_type(content, str, json_path):
        yield blocks.make_text_block(content), json_path


def _iter_functions(message: Json, json_path: str) -> Iterator[tuple[str, Json]]:
    """Yield each call's id, and the object that holds its name and arguments."""
    for index, call in enumerate(
        require_type(message.get("tool_calls") or [], list, f"{json_path}.tool_calls")
    ):
        call_path = f"{json_path}.tool_calls[{index}]"
        function = require_type(call, dict, call_path).get("function") or call.get("custom")
        yield str(call.get("id", "")), require_type(function, dict, f"{call_path}.function")
    if legacy := message.get("function_call"):
        yield str(require_type(legacy, dict, f"{json_path}.function_call").get("name", "")), legacy


def _read_calls(message: Json, json_path: str) -> Iterator[Part]:
    for call_id, function in _iter_functions(message, json_path):
        arguments = function.get("arguments", function.get("input", ""))
        text = arguments if isinstance(arguments, str) else dump_json(arguments)
        yield Part(PartKind.CALL, text, name=str(function.get("name", "")), call_id=call_id)


def _sanitize_message(raw: Json) -> Json:
    """Replace unpaired surrogates, also those that are escapes inside a call's arguments."""
    with suppress(ValueError, TypeError, OverflowError, RecursionError):
        # The encoder rejects any surrogate, and is faster than a deep copy.
        encoded = msgspec.json.encode(raw)
        if not (raw.get("tool_calls") and _ESCAPED_SURROGATE.search(encoded.decode())):
            return raw
    data: Json = sanitize_json(raw)
    calls = data.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"arguments": str(text)}} if _ESCAPED_SURROGATE.search(text):
                call["function"]["arguments"] = _sanitize_arguments(text)
    return data


def _sanitize_arguments(text: str) -> str:
    try:
        value = json.loads(text)
        sanitized = sanitize_json(value)
    except (ValueError, RecursionError):
        return text
    return text if sanitized == value else dump_json(sanitized)
