"""OpenAI and Anthropic content blocks.

The two providers' block types do not overlap, so one parser handles both.
"""

import hashlib
import json
from dataclasses import replace
from typing import Any

from ctxladder.core.messages import Part, PartKind
from ctxladder.core.tokens import estimate_tokens
from ctxladder.formats import media
from ctxladder.formats.json_values import Json, dump_json, require_type

THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")
TEXT_BLOCK_TYPES = ("text", "input_text", "output_text")
CACHE_MARKER_FIELDS = ("cache_control", "prompt_cache_breakpoint")
_AUDIO_TYPES = ("audio", "audio_url")
_VIDEO_TYPES = ("video", "video_url", "input_video")
_DOCUMENT_URL_TYPES = ("document_url", "file_url")
# See `Part.digest_override`.
_TYPES_HASHED_AS_JSON = (*_AUDIO_TYPES, *_VIDEO_TYPES, *_DOCUMENT_URL_TYPES)
_SOURCE_FIELDS = ("image_url", "file_data")
_DATA_FIELDS = ("audio_url", "video_url", "data", "base64")  # hold a URL or base64 directly


def make_text_block(text: str) -> Json:
    """Return a content block of type `text`."""
    return {"type": "text", "text": text}


def read_block(block: Json, json_path: str) -> Part:
    """Parse `block` into a `Part`. `json_path` locates it in error messages."""
    block_type = str(block.get("type", "text"))
    if block_type in TEXT_BLOCK_TYPES:
        return Part(PartKind.TEXT, require_type(block.get("text"), str, f"{json_path}.text"))
    if block_type.endswith("tool_use"):
        arguments, sealed = dump_json(block.get("input", {})), block_type != "tool_use"
        name, call_id = str(block.get("name", "")), str(block.get("id", ""))
        return Part(PartKind.CALL, arguments, name=name, call_id=call_id, is_immutable=sealed)
    if block_type == "tool_result":
        call_id = str(block.get("tool_use_id", ""))
        return read_tool_result(
            block.get("content"), call_id, bool(block.get("is_error")), json_path
        )
    if block_type.endswith("_tool_result"):
        return _read_server_result(block)
    return _read_media(
        block_type, {key: value for key, value in block.items() if key not in CACHE_MARKER_FIELDS}
    )


def read_tool_result(content: Any, call_id: str, failed: bool, json_path: str) -> Part:
    """Parse the `content` of a tool result into a single `Part`, even if it has several blocks."""
    if not isinstance(content, list):
        text = require_type("" if content is None else content, str, f"{json_path}.content")
        return Part(PartKind.RESULT, text, call_id=call_id, failed=failed)
    block_paths = (f"{json_path}.content[{index}]" for index in range(len(content)))
    parts = [
        read_block(require_type(block, dict, path), path)
        for block, path in zip(content, block_paths, strict=True)
    ]
    digest_override = None
    if any(part.digest_override for part in parts):
        media_ids, texts = zip(*(part.get_digest_content() for part in parts), strict=True)
        digest_override = ("".join(media_ids), "\n".join(filter(None, texts)))
    return Part(
        PartKind.RESULT,
        "\n".join(part.text for part in parts if part.text),
        media_tokens=sum(part.media_tokens for part in parts),
        media_id="".join(part.media_id for part in parts),
        call_id=call_id,
        failed=failed,
        digest_override=digest_override,
        image_count=sum(part.image_count for part in parts),
        media_bytes=sum(part.media_bytes for part in parts),
    )


def replace_block_content(block: Json, text: str) -> Json:
    """Return `block` with its content replaced by `text`, keeping the fields that still apply."""
    block_type = block.get("type", "text")
    if block_type == "tool_use":
        return block | {"input": json.loads(text)}
    if block_type == "tool_result":
        return block | {"content": text} | find_cache_marker(block.get("content"))
    if block_type in TEXT_BLOCK_TYPES:
        return {key: value for key, value in block.items() if key != "citations"} | {"text": text}
    return make_text_block(text) | find_cache_marker([block])


def keep_structural_fields(block: Json) -> Json | None:
    """Return a rewritten `block` without the fields that could contain its old content.

    Returns None for blocks other than text, tool calls and tool results.
    """
    if block.get("type", "text") not in (*TEXT_BLOCK_TYPES, "tool_use", "tool_result"):
        return None
    fields = ("type", "text", "id", "name", "input", "tool_use_id", "content", "status")
    return {name: block[name] for name in fields if name in block}


def find_cache_marker(blocks: Any) -> Json:
    """Return the first cache marker in `blocks` as a dict to merge into another block, or {}."""
    for block in blocks if isinstance(blocks, list) else ():
        for name in CACHE_MARKER_FIELDS:
            if block.get(name):
                return {name: block[name]}
        if block.get("type") == "tool_result" and (
            nested_marker := find_cache_marker(block.get("content"))
        ):
            return nested_marker
    return {}


def estimate_thinking_tokens(block: Json) -> int:
    """Estimate the tokens of a thinking block, including its signature or redacted data."""
    return sum(
        estimate_tokens(str(block.get(name, ""))) for name in ("thinking", "signature", "data")
    )


def _read_server_result(block: Json) -> Part:
    content: Any = block.get("content")
    call_id = str(block.get("tool_use_id", ""))
    part = Part(PartKind.RESULT, dump_json(content), call_id=call_id, is_immutable=True)
    match content:
        case {"content": {"source": {"type": "base64", "data": str(data)}} as document}:
            return replace(
                part,
                text=dump_json(content | {"content": {**document, "source": None}}),
                media_tokens=media.estimate_document_tokens(data),
                media_id=_hash_block(content),
                digest_override=part.get_digest_content(),
            )
    return part


def _read_media(block_type: str, block: Json) -> Part:
    source = next(filter(None, map(block.get, ("source", block_type, *_SOURCE_FIELDS))), None)
    source = source or next(
        (block[name] for name in _DATA_FIELDS if isinstance(block.get(name), str)), None
    )
    fields = source if isinstance(source, dict) else {"url": source}
    data = str(fields.get("data") or fields.get("url") or fields.get("file_data") or "")
    if fields.get("type") == "content" and (part := _read_document_images(block, fields)):
        return part
    tokens = _estimate_media_tokens(block_type, block, fields, data)
    if not tokens:
        text = data if fields.get("type") == "text" else dump_json(block)
        return Part(PartKind.MEDIA, text, name=block_type)
    part = Part(PartKind.MEDIA, "", tokens, _hash_block(block), name=block_type)
    part.media_bytes = len(data)
    part.image_count = int(block_type not in (*_AUDIO_TYPES, *_VIDEO_TYPES, "input_audio"))
    if block_type in _TYPES_HASHED_AS_JSON:
        part.digest_override = ("", dump_json(block))
    return part


def _read_document_images(block: Json, source: Json) -> Part | None:
    """Return the part for a document made of blocks, or None if none of them is an image."""
    content = source.get("content")
    if not (isinstance(content, list) and all(isinstance(item, dict) for item in content)):
        return None
    if not any(item.get("type") == "image" for item in content):
        return None
    return replace(
        read_tool_result(content, "", False, "a document's source"),
        kind=PartKind.MEDIA,
        name=str(block.get("type")),
        digest_override=("", dump_json(block)),
    )


def _estimate_media_tokens(block_type: str, block: Json, fields: Json, data: str) -> int:
    """Return the tokens of a block whose source has `fields` and `data`, or 0 if it is text."""
    if block_type == "image" and "attachment" in block:
        return media.estimate_dsh_image_tokens(block["attachment"])
    if block_type == "image":
        return media.estimate_anthropic_image_tokens(data if "data" in fields else "")
    if block_type in ("image_url", "input_image", "computer_screenshot"):
        detail = fields.get("detail") or block.get("detail")
        return media.estimate_by_url_type(data) or media.estimate_openai_image_tokens(data, detail)
    if block_type == "input_audio":
        return media.estimate_audio_tokens(data)
    if fields.get("type") in ("text", "content"):
        return 0
    if block_type in _AUDIO_TYPES:
        return media.estimate_audio_tokens(data)
    if block_type in _VIDEO_TYPES and isinstance(frame_urls := fields.get("url"), list):  # Qwen
        return sum(media.estimate_openai_image_tokens(str(url), None) for url in frame_urls)
    if block_type in _VIDEO_TYPES:
        return media.estimate_video_tokens(data)
    if block_type in ("document", "file", "input_file", *_DOCUMENT_URL_TYPES):
        return media.estimate_by_url_type(data) or media.estimate_document_tokens(data)
    return 0


def _hash_block(block: Json) -> str:
    return hashlib.sha256(json.dumps(block, sort_keys=True).encode()).hexdigest()
