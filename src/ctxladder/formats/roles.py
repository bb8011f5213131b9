"""Separators and appended notes in chat messages. `core.roles` decides where they go."""

import re
from collections.abc import Iterable, Sequence

from ctxladder.core.text import NOTE_DELIMITER
from ctxladder.formats import blocks
from ctxladder.formats.chat import EMPTY_CONTENT_PLACEHOLDER, make_user_message
from ctxladder.formats.json_values import Json

# Their APIs accept a user message after a user message or a tool result.
_ANY_ORDER_MODEL = re.compile(r"claude|deepseek|(?:^|[/.:])(?:gpt-\d|o\d)", re.IGNORECASE)


def requires_alternation(model: str) -> bool:
    """Return whether `model` may need alternating roles, which is assumed for an unknown name."""
    return not _ANY_ORDER_MODEL.search(model)


def make_separator(role: str, other_messages: Iterable[Json]) -> Json:
    """Return a separator. DeepSeek requires `reasoning_content` in every reply, or in none."""
    separator = {"role": role, "content": EMPTY_CONTENT_PLACEHOLDER}
    if role == "assistant" and any("reasoning_content" in m for m in other_messages):
        separator["reasoning_content"] = ""
    return separator


def append_user_turn(messages: Sequence[Json], text: str) -> list[Json]:
    """Return `messages`, unchanged, and a user message with `text` that follows a reply."""
    follows_reply = bool(messages) and messages[-1]["role"] == "assistant"
    separators = [] if follows_reply else [make_separator("assistant", messages)]
    return [*messages, *separators, make_user_message(text)]


def append_note(message: Json, text: str) -> Json:
    """Return the user `message` with `text` at its end.

    A final text block is extended, so the prompt is the same if a client converts between a string
    and a block to move its cache marker.
    """
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": content + NOTE_DELIMITER + text}
    *leading_blocks, last_block = content
    if last_block.get("type") not in blocks.TEXT_BLOCK_TYPES:
        return message | {"content": [*content, blocks.make_text_block(text)]}
    last_block = last_block | {"text": last_block["text"] + NOTE_DELIMITER + text}
    return message | {"content": [*leading_blocks, last_block]}


def replace_cache_marker(message: Json, marker: Json | None) -> Json:
    """Return the user `message` with `marker` on its last block, and none on the others."""
    content = message["content"]
    *leading_blocks, last_block = (
        {name: value for name, value in block.items() if name not in blocks.CACHE_MARKER_FIELDS}
        for block in ([blocks.make_text_block(content)] if isinstance(content, str) else content)
    )
    return message | {"content": [*leading_blocks, last_block | (marker or {})]}
