"""Convert a Pydantic AI response, or one part of a request, to a chat message and back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import messages as ai

from ctxladder.core.messages import HOST_STATE_NAME
from ctxladder.core.redaction import TextFingerprint, redact_text
from ctxladder.formats.blocks import make_text_block
from ctxladder.formats.json_values import Json
from ctxladder.formats.redaction import redact_json
from ctxladder.hosts.frameworks.content import (
    apply_block_edits,
    extract_text,
    make_media_block,
    make_server_call_block,
    make_server_result_block,
    make_thinking_block,
    make_tool_call,
)


@dataclass(kw_only=True)
class TruncatedPart(ai.DataCapabilityPart[str], namespace="ctxladder", tag="shortened"):
    """A truncated capability part, still framed as data with its source. It is never stored."""


def convert_value(value: Any, is_leading: bool) -> Json | None:
    """Return the chat message for `value`, or None for a part that the model does not read.

    `is_leading` is true if only system prompts precede it.
    """
    match value:
        case ai.ModelResponse(parts=parts):
            content = list(filter(None, map(_convert_response_part, parts)))
            calls = [make_tool_call(c.tool_call_id, c.tool_name, c.args) for c in value.tool_calls]
            return {"role": "assistant", "content": content} | (
                {"tool_calls": calls} if calls else {}
            )
        case ai.ToolReturnPart():
            text = value.model_response_str(wrap_if_error=False)
            files = list(map(_convert_user_item, value.files))
            result = [make_text_block(text), *files] if files else text
            return _make_tool_message(value.tool_call_id, result, value.outcome != "success")
        case ai.UserPromptPart(content=content):
            return {"role": "user", "content": _convert_user_content(content)}
        case ai.SystemPromptPart(content=text) if value.scope == "conversation" and (
            is_leading or not value.context_id
        ):
            return {"role": "system", "content": text}
        case ai.SystemPromptPart(content=text) | ai.InstructionDeltaPart(content=text):
            return {"role": "user", "name": HOST_STATE_NAME, "content": text or ""}
        case ai.SpeechPart():
            return {"role": "user", "content": value.transcript or ""}
    return _convert_framework_part(value)


def _convert_framework_part(part: Any) -> Json | None:
    if part.part_kind == "retry-prompt" and part.tool_name:
        return _make_tool_message(part.tool_call_id, part.model_response(), True)
    if hasattr(part, "model_response"):
        content = part.model_response()
    elif isinstance(part, ai.CapabilityPart):
        content = part.model_content()
    elif isinstance(part, ai.CompactionPart):
        return {"role": "user", "name": "tool", "content": part.content or ""}
    else:
        return None
    return {"role": "user", "name": "harness", "content": _convert_user_content(content)}


def apply_edits(value: Any, original_message: Json, chat_message: Json) -> Any:
    """Return a copy of `value` with the differences from `original_message` to `chat_message`."""
    content = chat_message["content"]
    if isinstance(value, ai.ModelResponse):
        calls = zip(
            original_message.get("tool_calls", ()), chat_message.get("tool_calls", ()), strict=True
        )
        parts = list(apply_block_edits(value.parts, _convert_response_part, content, _replace_text))
        call_indexes = (
            index for index, part in enumerate(parts) if isinstance(part, ai.ToolCallPart)
        )
        for index, (old_call, new_call) in zip(call_indexes, calls, strict=True):
            if old_call != new_call:
                parts[index] = replace(parts[index], args=new_call["function"]["arguments"])
        return replace(value, parts=parts)
    if isinstance(value, ai.UserPromptPart) and isinstance(content, list):
        items = apply_block_edits(value.content, _convert_user_item, content, lambda _, text: text)
        return replace(value, content=list(items))
    if isinstance(value, ai.SystemPromptPart | ai.InstructionDeltaPart | ai.CompactionPart):
        return replace(value, content=extract_text(content))
    if isinstance(value, ai.CapabilityPart):
        origin_fields: Json = {"source": value.source, "capability_id": value.capability_id}
        return TruncatedPart(content=extract_text(content), **origin_fields)
    if type(value) is ai.ToolReturnPart and not value.tool_kind:
        files = value.files if isinstance(content, list) else []
        return replace(
            value, content=[extract_text(content), *files] if files else extract_text(content)
        )
    return build_value(
        chat_message, {chat_message.get("tool_call_id", ""): getattr(value, "tool_name", "")}
    )


def _replace_text(part: Any, text: str) -> ai.TextPart:
    """Return a text part with the id of `part`, to which OpenAI binds the preceding reasoning."""
    if isinstance(part, ai.TextPart):
        return replace(part, content=text, citations=None)
    return ai.TextPart(text)


def build_value(chat_message: Json, tool_names: dict[str, str]) -> Any:
    """Convert a checkpoint, an inserted message, or the placeholder of a forgotten message."""
    text = extract_text(chat_message["content"])
    match chat_message["role"]:
        case "assistant":
            calls = (
                ai.ToolCallPart(c["function"]["name"], c["function"]["arguments"], c["id"])
                for c in chat_message.get("tool_calls", ())
            )
            return ai.ModelResponse([*([ai.TextPart(text)] if text else []), *calls])
        case "tool":
            call_id = chat_message["tool_call_id"]
            return ai.ToolReturnPart(tool_names.get(call_id, ""), text, call_id)
        case "system":
            return ai.SystemPromptPart(text)
    return ai.UserPromptPart(text)


def redact_value(value: Any, fingerprints: Sequence[TextFingerprint]) -> Any:
    """Redact forgotten texts in what `apply_edits` keeps: thinking, native tools and files."""
    match value:
        case ai.ModelResponse():
            return replace(value, parts=[redact_value(part, fingerprints) for part in value.parts])
        case ai.ThinkingPart() | ai.NativeToolReturnPart():
            fields = {"content": value.content, "provider_details": value.provider_details}
            return replace(value, **redact_json(fields, fingerprints))
        case ai.NativeToolCallPart():
            return replace(
                value, args=redact_json({"arguments": value.args}, fingerprints)["arguments"]
            )
        case ai.UserPromptPart(content=[*items]) | ai.ToolReturnPart(content=[*items]):
            return replace(value, content=[redact_value(item, fingerprints) for item in items])
        case ai.FilePart():
            return replace(value, content=redact_value(value.content, fingerprints))
        case ai.BinaryContent() if value.media_type.startswith("text/"):
            text = redact_text(value.data.decode(errors="surrogateescape"), fingerprints)
            return replace(value, data=text.encode(errors="surrogateescape"))
        case ai.FileUrl():
            return replace(value, url=redact_text(value.url, fingerprints))
    return value


def _make_tool_message(call_id: str, content: object, is_error: bool) -> Json:
    result = {"role": "tool", "tool_call_id": call_id, "content": content}
    return result | {"is_error": True} if is_error else result


def _convert_user_content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    items = [content] if isinstance(content, ai.TextContent) else content
    return list(filter(None, map(_convert_user_item, items)))


def _convert_user_item(item: Any) -> Json | None:
    match item:
        case str(text) | ai.TextContent(content=text):
            return make_text_block(text)
        case ai.BinaryContent() if item.media_type.startswith("text/"):
            source = {"type": "text", "data": item.data.decode(errors="replace")}
            return {"type": "document", "source": source}
        case ai.BinaryContent():
            return make_media_block(item.media_type, base64=item.base64)
        case ai.FileUrl():
            return make_media_block(item.kind, url=item.url)  # type: ignore[attr-defined]
        case ai.UploadedFile():
            return make_media_block("file", url=item.file_id)
    return None


def _convert_response_part(part: Any) -> Json | None:
    match part:
        case ai.TextPart() | ai.SpeechPart() | ai.CompactionPart():
            return make_text_block(part.content) if part.content else None
        case ai.ThinkingPart():
            # OpenAI's signature is the reasoning itself, and must be sent with its calls.
            has_signature = part.provider_name in ("anthropic", "bedrock")
            return make_thinking_block(part.content, part.signature if has_signature else None)
        case ai.NativeToolCallPart():
            return make_server_call_block(part.tool_call_id, part.tool_name, part.args)
        case ai.NativeToolReturnPart():
            return make_server_result_block(part.tool_call_id, part.model_response_str())
        case ai.FilePart():
            return _convert_user_item(part.content)
    return None
