"""Separating a request's conversation from what a client's or a server's compaction adds to it.

`split_request` returns an ordinary request and a `RequestFrame`. After the step, the frame
restores what was removed.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any

from ctxladder.core import client_text
from ctxladder.formats.api_formats import RESPONSES_FORMAT, ApiFormat
from ctxladder.formats.blocks import TEXT_BLOCK_TYPES, make_text_block
from ctxladder.formats.chat import TOOL_OUTPUT_FIELD
from ctxladder.formats.json_values import Json

_COMPACTION_ITEM_TYPES = ("compaction", "compaction_summary")
_SYSTEM_ROLES = ("system", "developer")
_JOIN_FIELD = "ctxladder_joined"  # the client sent this message as the end of the previous one
MAX_TRAILING_ITEMS = 4  # system messages may follow the last user message


@dataclass(frozen=True)
class RequestFrame:
    """What `split_request` removed from a request or added to it.

    Attributes:
        prefix: Messages that precede any checkpoint and are never compacted: a compaction item or
            block, and what the client has kept before that or before its summary.
        boundary: The message that was inserted before a history that follows a compaction.
        trigger_messages: The `compaction_trigger` items, which end the request.
        trigger_fields: Anthropic's `compaction` field.
        has_superseded_items: Whether items were removed that the server no longer reads.
        is_auxiliary: Whether the reply is a summary or a suggestion, and not a turn.
    """

    prefix: Sequence[Json] = ()
    boundary: Json | None = None
    trigger_messages: Sequence[Json] = ()
    trigger_fields: Json = field(default_factory=dict)
    has_superseded_items: bool = False
    is_auxiliary: bool = False

    def convert_prefix(self) -> list[Json]:
        """Return `prefix` as system messages of the same size, for the engine's fixed prompt."""
        return list(map(_convert_to_system_message, self.prefix))

    def restore_messages(self, body: Json, prefix_index: int) -> Json:
        """Return the engine's `body` with `prefix` for its converted form at `prefix_index`."""
        messages = list(body["messages"])
        messages[prefix_index : prefix_index + len(self.prefix)] = self.prefix
        return body | {"messages": _join_messages(messages)}

    def restore_request(self, body: Json, prefix_index: int) -> Json:
        """Return what `restore_messages` does, with the request's compaction trigger."""
        messages = self.restore_messages(body, prefix_index)["messages"]
        return body | self.trigger_fields | {"messages": [*messages, *self.trigger_messages]}


def has_client_frame(first_items: Sequence[Any], last_items: Sequence[Any]) -> bool:
    """Return whether a history with these ends has a client's summary or auxiliary prompt."""
    return _find_summary(first_items) is not None or _ends_with_auxiliary_prompt(last_items)


def split_request(body: Json, api_format: ApiFormat, is_named: bool) -> tuple[Json, RequestFrame]:
    """Return `body` without its frame, and that frame.

    A client's own summary and prompts count only if `is_named`, that is, if the request names
    its session. Raises `InputError` or `ServerSideHistoryError` if `body` has no history.
    """
    trigger_fields = {}
    if api_format.name == "messages" and isinstance(body.get("compaction"), dict):
        trigger_fields = {"compaction": body["compaction"]}
    fields = {name: value for name, value in body.items() if name not in trigger_fields}
    api_format.read_fields(fields)  # raises if the history is on the server
    items = api_format.read_items(body)
    system_items = list(takewhile(_is_system_item, items))
    items = items[len(system_items) :]
    triggers = [item for item in items if _get_type(item) == "compaction_trigger"]
    items = [item for item in items if _get_type(item) != "compaction_trigger"]
    frame, items, key = _split_at_compaction(body, api_format, items)
    if is_named:
        if not key and (summary_index := _find_summary(items)) is not None:
            frame, items, key = _split_at_summary(api_format, items, summary_index)
        is_prompt = client_text.is_client_prompt if key else client_text.is_auxiliary_prompt
        frame = replace(frame, is_auxiliary=_ends_with_auxiliary_prompt(items))
        items = [
            part
            for item in items
            for part in _split_prompt(item, list(map(is_prompt, _list_user_texts(item))))
        ]
    frame = replace(
        frame,
        boundary=_create_boundary([is_named, key]) if key else None,
        trigger_messages=[{"role": "user", "items": [item]} for item in triggers],
        trigger_fields=trigger_fields,
        is_auxiliary=frame.is_auxiliary or bool(triggers or trigger_fields),
    )
    history = [*system_items, *filter(None, [frame.boundary]), *items]
    return fields | {api_format.history_field: history}, frame


def list_texts(item: Any) -> list[str]:
    """Return the text of each content block of a history item; "" for a block without text."""
    return [_get_text(block) for block in _list_blocks(item)]


def get_role(item: Any) -> Any:
    """Return the `role` of a history item, or None."""
    return item.get("role") if isinstance(item, dict) else None


def is_model_output(item: Any) -> bool:
    """Return whether a history item is a reply of the model, or a part of one."""
    item_type = str(_get_type(item))
    return get_role(item) == "assistant" or item_type == "reasoning" or item_type.endswith("_call")


def _split_at_compaction(
    body: Json, api_format: ApiFormat, items: list[Any]
) -> tuple[RequestFrame, list[Any], object]:
    """Split after the last compaction item or block. The third value identifies it, or is None."""
    for index in reversed(range(len(items))):
        item, later_items = items[index], items[index + 1 :]
        if api_format is RESPONSES_FORMAT and _get_type(item) in _COMPACTION_ITEM_TYPES:
            # Only automatic compaction supersedes the earlier items. After any other kind, they
            # are what the client or the server has chosen to keep.
            start = index if body.get("context_management") else 0
            prefix = list(_group_items(api_format, items[start : index + 1]))
            key = item.get("id"), item.get("encrypted_content")
            return RequestFrame(prefix, has_superseded_items=start > 0), later_items, key
        blocks = _list_blocks(item) if api_format.name == "messages" else []
        for block_index, block in reversed(list(enumerate(blocks))):
            if _get_type(block) == "compaction" and block.get("content"):
                head, *rest = _split_blocks(item, block_index + 1)
                frame = RequestFrame([head], has_superseded_items=index > 0)
                return frame, [*rest, *later_items], [block["content"]]
    return RequestFrame(), items, None


def _split_at_summary(
    api_format: ApiFormat, items: list[Any], index: int
) -> tuple[RequestFrame, list[Any], object]:
    """Separate the client's summary, which is in `items[index]`, from the messages around it."""
    earlier_items, item, texts = items[:index], items[index], list_texts(items[index])
    is_reply = get_role(item) == "assistant"
    is_summary = bool if is_reply else client_text.is_client_summary
    block_index = next((i for i, text in enumerate(texts) if is_summary(text)), len(texts))
    key = [*map(list_texts, earlier_items), "".join(texts[block_index : block_index + 1]).strip()]
    later_items = [*_split_blocks(item, block_index + 1), *items[index + 1 :]]
    if is_reply:
        question = earlier_items[0] | {TOOL_OUTPUT_FIELD: True}  # the user did not type it
        return RequestFrame(), [question, *earlier_items[1:], *later_items], key
    return RequestFrame(list(_group_items(api_format, earlier_items))), later_items, key


def _find_summary(items: Sequence[Any]) -> int | None:
    """Return the index of the item with the client's summary. It precedes all other replies."""
    if items and _list_user_texts(items[0]) == [client_text.SUMMARY_QUESTION]:
        return next((i for i, item in enumerate(items) if get_role(item) == "assistant"), None)
    opening = list(takewhile(lambda item: not is_model_output(item), items))
    indexes = [
        index
        for index, item in enumerate(opening)
        if any(map(client_text.is_client_summary, _list_user_texts(item)))
    ]
    return indexes[-1] if indexes else None


def _ends_with_auxiliary_prompt(items: Sequence[Any]) -> bool:
    last_items = [item for item in items[-MAX_TRAILING_ITEMS:] if not _is_system_item(item)][-1:]
    texts = (text for item in last_items for text in _list_user_texts(item))
    return any(map(client_text.is_auxiliary_prompt, texts))


def _split_prompt(item: Any, is_prompt_block: list[bool]) -> list[Any]:
    """Detach a prompt that the client appended to `item`, so that the rest keeps its digest."""
    if not any(is_prompt_block[1:]):
        return [item]
    head, prompt = _split_blocks(item, is_prompt_block.index(True, 1))
    *blocks, last_block = head["content"]
    if text := _get_text(last_block).removesuffix("\n"):  # Claude Code's separator
        last_block = last_block | {"text": text}
    return [head | {"content": [*blocks, last_block]}, prompt]


def _split_blocks(item: Json, index: int) -> list[Json]:
    """Return `item` as one message, and a second one if it has blocks from `index` on."""
    blocks = _list_blocks(item)
    if index >= len(blocks) or "tool_calls" in item:
        return [item]
    rest = {"role": item["role"], "content": blocks[index:], _JOIN_FIELD: True}
    return [item | {"content": blocks[:index]}, rest]


def _join_messages(messages: Iterable[Json]) -> list[Json]:
    """Undo `_split_blocks`, and remove the boundary and the fields that `split_request` added."""
    joined: list[Json] = []
    for message in messages:
        if message.get("name") == client_text.CLIENT_COMPACTION_NAME:
            continue
        if message.get(_JOIN_FIELD) and joined and get_role(joined[-1]) == message["role"]:
            joined[-1] = joined[-1] | {"content": _list_blocks(joined[-1]) + _list_blocks(message)}
        else:
            names = message.keys() - {_JOIN_FIELD, TOOL_OUTPUT_FIELD}
            joined.append({name: value for name, value in message.items() if name in names})
    return joined


def _group_items(api_format: ApiFormat, items: Sequence[Any]) -> Iterator[Json]:
    for is_compaction, group in groupby(items, lambda i: _get_type(i) in _COMPACTION_ITEM_TYPES):
        if is_compaction:
            yield {"role": "assistant", "items": list(group)}
        else:
            yield from (message for message, _ in api_format.iter_messages(group))


def _convert_to_system_message(message: Json) -> Json:
    if "items" not in message:
        return {"role": "system", "content": message.get("content")}
    items = [  # a compaction item is encrypted as reasoning is, so the same estimate applies
        item | {"type": "reasoning"} if _get_type(item) in _COMPACTION_ITEM_TYPES else item
        for item in message["items"]
    ]
    return {"role": "system", "items": items}


def _create_boundary(key: object) -> Json:
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    text = f"[The client replaced the earlier messages with its summary {digest}.]"
    return {"role": "user", "name": client_text.CLIENT_COMPACTION_NAME, "content": text}


def _list_blocks(item: Any) -> list[Any]:
    content = item.get("content") if isinstance(item, dict) else None
    if isinstance(content, str):
        return [make_text_block(content)]
    return content if isinstance(content, list) else []


def _list_user_texts(item: Any) -> list[str]:
    return list_texts(item) if get_role(item) == "user" else []


def _get_text(block: Any) -> str:
    text = block.get("text") if _get_type(block) in TEXT_BLOCK_TYPES else None
    return text if isinstance(text, str) else ""


def _get_type(value: Any) -> Any:
    return value.get("type") if isinstance(value, dict) else None


def _is_system_item(item: Any) -> bool:
    return get_role(item) in _SYSTEM_ROLES
