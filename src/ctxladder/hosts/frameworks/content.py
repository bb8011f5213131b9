"""Build chat blocks from a framework's content, and apply edits of those blocks to the content."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any, TypeVar

from ctxladder.formats.blocks import THINKING_BLOCK_TYPES
from ctxladder.formats.chat import make_function_call
from ctxladder.formats.json_values import Json

SERVER_TOOL_TYPE_SUFFIXES = ("_tool_use", "_tool_result")

_T = TypeVar("_T")


def make_thinking_block(text: str, signature: str | None) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signature or ""}


def make_media_block(media_type: str, *, base64: str = "", url: str = "") -> Json:
    """Return a block whose tokens the engine estimates as media, and not as text."""
    source = {"type": "base64", "data": base64} if base64 else {"type": "url", "url": url}
    if media_type.startswith("audio") and base64:
        return {"type": "input_audio", "input_audio": {"data": base64}}
    return {"type": "image" if media_type.startswith("image") else "document", "source": source}


def make_server_call_block(call_id: str, name: str, arguments: object) -> Json:
    """Return a call that the provider ran itself. The engine never truncates it or its result."""
    return {"type": "server_tool_use", "id": call_id, "name": name, "input": arguments or {}}


def make_server_result_block(call_id: str, content: object) -> Json:
    return {"type": "server_tool_result", "tool_use_id": call_id, "content": content}


def make_tool_call(call_id: str | None, name: str | None, arguments: object) -> Json:
    return make_function_call(call_id or "", name or "", arguments or {})


def make_summary_reply(text: str, tool_names: Iterable[str], stop_reason: object) -> Json:
    """Return a summarizer's reply as a chat message. `tool_names` are the tools that it called."""
    calls = [make_tool_call("", name, {}) for name in tool_names]
    return {"content": text, "tool_calls": calls, "stop_reason": stop_reason}


def has_server_tool_use(messages: Sequence[Json]) -> bool:
    """Return whether the provider ran its own tools for the last reply in `messages`."""
    content = next((m["content"] for m in reversed(messages) if m["role"] == "assistant"), "")
    block_types = () if isinstance(content, str) else (block["type"] for block in content)
    return any(block_type.endswith(SERVER_TOOL_TYPE_SUFFIXES) for block_type in block_types)


def extract_text(content: Any) -> str:
    """Return the text of a chat message's content, which is a string or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(block["text"] for block in content if "text" in block)
    return content or ""


def apply_block_edits(
    items: Iterable[_T],
    convert_item: Callable[[_T], Json | None],
    edited_blocks: Iterable[Json],
    replace_text: Callable[[_T | None, str], _T],
) -> Iterator[_T]:
    """Yield a message's content after an edit, which drops thinking or replaces blocks with text.

    Args:
        items: The framework's original content.
        convert_item: Returns an item's chat block. An item without one is always kept.
        edited_blocks: The chat blocks after the edit.
        replace_text: Returns a text item that replaces the given item, or a new one for None.
    """
    remaining_blocks = deque(edited_blocks)
    for item in items:
        block = convert_item(item)
        if block is None:
            yield item
        elif block["type"] not in THINKING_BLOCK_TYPES:
            edited_block = remaining_blocks.popleft()
            is_kept = edited_block == block or "text" not in edited_block
            yield item if is_kept else replace_text(item, edited_block["text"])
        elif remaining_blocks and _get_thinking_key(remaining_blocks[0]) == _get_thinking_key(
            block
        ):
            remaining_blocks.popleft()
            yield item
    yield from (replace_text(None, block["text"]) for block in remaining_blocks)


def count_identical_prefix(
    first: Iterable[object], second: Iterable[object], max_count: int
) -> int:
    """Return how many leading items are the same objects in both iterables, up to `max_count`.

    A transcript reuses its conversion of those messages at the next step.
    """
    mismatch_indexes = compress(count(), map(is_not, first, second))
    return min(next(mismatch_indexes, max_count), max_count)


def _get_thinking_key(block: Json) -> tuple[object, ...]:
    return block["type"], block.get("signature"), block.get("data")
