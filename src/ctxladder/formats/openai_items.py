"""Conversion between OpenAI Responses items and message parts.

Each item is one part, except reasoning items, which are counted and never edited.
`formats.api_formats` groups items into messages.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ctxladder.core.messages import Part, PartKind
from ctxladder.core.tokens import estimate_tokens
from ctxladder.formats import blocks
from ctxladder.formats.json_values import Json, dump_json, require_type
from ctxladder.formats.media import BLANK_IMAGE_URL

ENCRYPTED_CHARACTERS_PER_TOKEN = 5  # base64 of about four bytes
AGENT_MESSAGE_TYPE = "agent_message"  # a task, a note or a result from another agent of Codex
_ARGUMENT_FIELD_BY_TYPE = {"function_call": "arguments", "custom_tool_call": "input"}
_TEXT_RESULT_TYPES = (
    "function_call_output",
    "custom_tool_call_output",
    "local_shell_call_output",
    "apply_patch_call_output",
)
_ENUM_FIELDS = ("type", "button")  # nested in an item; the API rejects other values
_FREE_FORM_FIELDS = ("env", "arguments", "metadata")  # objects whose keys are content too
_METADATA_FIELDS = (
    "type",
    "id",
    "call_id",
    "status",
    "name",
    "role",
    "phase",
    "approval_request_id",
)


def get_item_type(item: Json) -> str:
    """Return the `type` of `item`, which defaults to "message"."""
    return str(item.get("type") or "message")


def is_tool_result(item: Json) -> bool:
    """Return whether `item` is a tool's output or an approval response."""
    return get_item_type(item).endswith(("_output", "_approval_response"))


def read_items(items: Any, json_path: str) -> tuple[list[Part], int]:
    """Return the parts of `items`, and the estimated tokens of their reasoning items."""
    parts, reasoning_tokens = [], 0
    for item in require_type(items, list, json_path):
        if get_item_type(require_type(item, dict, json_path)) == "reasoning":
            reasoning_tokens += _estimate_reasoning_tokens(item)
        else:
            parts.append(_read_item(item, json_path))
    return parts, reasoning_tokens


def render_items(items: list[Json], replacements: Iterator[str | None]) -> list[Json]:
    """Return `items` with each part's content replaced by the next of `replacements`.

    None leaves a part unchanged. Reasoning items consume no replacement.
    """
    return [
        _replace_item_content(item, text)
        if get_item_type(item) != "reasoning" and (text := next(replacements))
        else item
        for item in items
    ]


def redact_items(items: list[Json], placeholder: str) -> list[Json]:
    """Return only the calls and results in `items`, with `placeholder` as their content.

    The fields that pair calls with results are kept. A call's own `id` is removed, because the API
    would then require the reasoning item that preceded it.
    """
    redacted = []
    for item in items:
        if is_tool_result(item):
            redacted.append(_redact_strings(item, placeholder))
        elif _get_call_id(item):
            arguments = {"arguments": "{}"} if "arguments" in item else {}
            redacted.append(_redact_strings(item, placeholder) | arguments)
            if get_item_type(item) in _ARGUMENT_FIELD_BY_TYPE:
                redacted[-1].pop("id", None)
    return redacted or [{"role": "assistant", "content": placeholder}]


def _read_item(item: Json, json_path: str) -> Part:
    item_type, call_id = get_item_type(item), _get_call_id(item)
    payload = {name: value for name, value in item.items() if name not in _METADATA_FIELDS}
    if item_type == "message":
        return replace(
            blocks.read_tool_result(item.get("content"), "", False, json_path), kind=PartKind.TEXT
        )
    if item_type == AGENT_MESSAGE_TYPE:
        return _read_agent_message(item, json_path)
    if item_type in _ARGUMENT_FIELD_BY_TYPE:
        field_name = _ARGUMENT_FIELD_BY_TYPE[item_type]
        arguments = require_type(item.get(field_name, ""), str, f"{json_path}.{field_name}")
        return Part(PartKind.CALL, arguments, name=str(item.get("name", "")), call_id=call_id)
    if item_type in _TEXT_RESULT_TYPES:
        return blocks.read_tool_result(item.get("output"), call_id, False, json_path)
    if item_type == "shell_call_output":
        command_outputs = [
            require_type(output, dict, json_path)
            for output in require_type(item.get("output"), list, json_path)
        ]
        streams = (
            str(output.get(name) or "")
            for output in command_outputs
            for name in ("stdout", "stderr")
        )
        return Part(PartKind.RESULT, "\n".join(filter(None, streams)), call_id=call_id)
    if item_type == "computer_call_output":
        return replace(
            blocks.read_tool_result([item.get("output")], call_id, False, json_path),
            is_immutable=True,
        )
    if item_type == "image_generation_call":
        image_block = {"type": "input_image", "image_url": f"base64,{item.get('result')}"}
        return replace(blocks.read_block(image_block, json_path), is_immutable=True)
    if is_tool_result(item):
        return Part(PartKind.RESULT, dump_json(payload), call_id=call_id, is_immutable=True)
    part_kind = PartKind.CALL if call_id else PartKind.MEDIA
    return Part(
        part_kind,
        dump_json(payload),
        name=item_type.removesuffix("_call"),
        call_id=call_id,
        is_immutable=True,
    )


def _read_agent_message(item: Json, json_path: str) -> Part:
    """Its payload may be encrypted, and can then be neither read nor truncated."""
    content = [
        require_type(block, dict, json_path)
        for block in require_type(item.get("content"), list, f"{json_path}.content")
    ]
    encrypted = "".join(str(block.get("encrypted_content", "")) for block in content)
    return Part(
        PartKind.TEXT,
        "".join(str(block.get("text", "")) for block in content),
        media_tokens=len(encrypted) // ENCRYPTED_CHARACTERS_PER_TOKEN,
        media_id=hashlib.sha256(encrypted.encode()).hexdigest() if encrypted else "",
        is_immutable=bool(encrypted),
    )


def _replace_item_content(item: Json, text: str) -> Json:
    item_type = get_item_type(item)
    if item_type in _ARGUMENT_FIELD_BY_TYPE:
        return item | {_ARGUMENT_FIELD_BY_TYPE[item_type]: text}
    if item_type == "shell_call_output":
        return item | {"output": [item["output"][-1] | {"stdout": text, "stderr": ""}]}
    if item_type == AGENT_MESSAGE_TYPE:
        return item | {"content": [{"type": "input_text", "text": text}]}
    if item_type != "message":
        return item | {"output": text}
    output_blocks = [{"type": "output_text", "text": text, "annotations": []}]
    return item | {"content": text if isinstance(item["content"], str) else output_blocks}


def _get_call_id(item: Json) -> str:
    item_id = (
        item.get("id")
        if get_item_type(item) in ("mcp_approval_request", *_TEXT_RESULT_TYPES)
        else ""
    )
    return str(item.get("call_id") or item.get("approval_request_id") or item_id or "")


def _estimate_reasoning_tokens(item: Json) -> int:
    visible_tokens = estimate_tokens(dump_json([item.get("summary"), item.get("content")]))
    return max(
        visible_tokens, len(str(item.get("encrypted_content"))) // ENCRYPTED_CHARACTERS_PER_TOKEN
    )


def _redact_strings(item: Json, placeholder: str) -> Json:
    """Return `item` with every string that a tool or the model wrote set to `placeholder`."""

    def redact_field(name: str, value: Any) -> Any:
        if name in _FREE_FORM_FIELDS and isinstance(value, dict):
            return {}
        return value if name in _ENUM_FIELDS else redact(value)

    def redact(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: redact_field(name, child) for name, child in value.items()}
        if isinstance(value, list):
            return list(map(redact, value))
        return placeholder if isinstance(value, str) else value

    output: Json = {"output": placeholder} if get_item_type(item) in _TEXT_RESULT_TYPES else {}
    if get_item_type(item) == "computer_call_output":
        output = {"output": {"type": "computer_screenshot", "image_url": BLANK_IMAGE_URL}}
    return {
        name: value if name in _METADATA_FIELDS else redact_field(name, value)
        for name, value in item.items()
    } | output
