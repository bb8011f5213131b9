"""Blocks and items whose effect reaches beyond their own message."""

import json
from collections.abc import Iterator
from typing import Any

from ctxladder.core.messages import NO_PROVIDER_STATE, ProviderState
from ctxladder.formats.json_values import Json

# On a block of another type, marks what the host sends as a document.
IS_SOURCE_FIELD = "ctxladder_is_source"
_SOURCE_TYPES = ("document", "search_result")
_CITATION_INDEX_FIELDS = ("document_index", "search_result_index")
_NESTING_FIELDS = ("content", "tool_references")


def read_provider_state(message: Json) -> ProviderState:
    """Return what the provider reads from `message` besides its content."""
    blocks = list(_iterate_blocks(message.get("content") or message.get("items")))
    if not blocks and "output_config" not in message:
        return NO_PROVIDER_STATE
    state = ProviderState(
        setting_keys=tuple(_iterate_setting_keys(message, blocks)),
        loaded_tools=tuple(name for block in blocks for name in _list_loaded_tools(block)),
        running_call_ids=tuple(
            str(block.get("tool_use_id", ""))
            for block in blocks
            if (block.get("type"), block.get("status")) == ("tool_result", "running")
        ),
        has_sources=any(b.get("type") in _SOURCE_TYPES or IS_SOURCE_FIELD in b for b in blocks),
        has_citations=any(map(_has_indexed_citation, blocks)),
    )
    return NO_PROVIDER_STATE if state == NO_PROVIDER_STATE else state


def is_turn_scoped(message: Json) -> bool:
    """Return whether the provider hides `message` once a user message follows it."""
    return message.get("clear_at") == "next_user_message"


def remove_indexed_citations(message: Json) -> Json:
    """Return `message` without the citations of the blocks that cite a source by index."""
    if not isinstance(content := message.get("content"), list):
        return message
    blocks = [
        {name: value for name, value in block.items() if name != "citations"}
        if _has_indexed_citation(block)
        else block
        for block in content
    ]
    return message | {"content": blocks}


def _iterate_blocks(value: Any) -> Iterator[Json]:
    """Yield the blocks in `value`, including those inside tool results."""
    for block in value if isinstance(value, list) else [value]:
        if isinstance(block, dict):
            yield block
            for name in filter(block.__contains__, _NESTING_FIELDS):
                yield from _iterate_blocks(block[name])


def _iterate_setting_keys(message: Json, blocks: list[Json]) -> Iterator[str]:
    if message.get("role") == "system" and not is_turn_scoped(message):
        yield from _list_field_keys(message, "output_config")
    for block in blocks:
        if _is_agent_task(block):  # it may be encrypted, so no checkpoint could quote it
            yield "agent_task"
        if block.get("type") == "configuration_update":
            yield from (*_list_field_keys(block, "reasoning"), *_list_field_keys(block, "text"))
            if block.get("tools"):  # these accumulate, so only an equal update supersedes one
                yield json.dumps(block["tools"], sort_keys=True)


def _is_agent_task(block: Json) -> bool:
    match block:
        case {"type": "agent_message", "content": [{"text": str(header)}, *_]}:
            return header.startswith("Message Type: NEW_TASK")
    return False


def _list_field_keys(parent: Json, name: str) -> list[str]:
    fields = parent.get(name)
    return [f"{name}.{key}" for key in fields if fields[key]] if isinstance(fields, dict) else []


def _list_loaded_tools(block: Json) -> list[str]:
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [name]
        case (
            {"type": "tool_search_output", "tools": list(tools)}
            # The same item as the LangChain adapter passes it, for each `output_version`.
            | {"name": "tool_search_output", "input": {"tools": list(tools)}}
            | {"type": "server_tool_result", "content": {"tools": list(tools)}}
        ):
            # Two searches can load different members of one namespace, so a name is not unique.
            return [json.dumps(tool, sort_keys=True) for tool in tools]
    return []


def _has_indexed_citation(block: Json) -> bool:
    citations = block.get("citations")
    return isinstance(citations, list) and any(
        isinstance(citation, dict) and citation.keys() & _CITATION_INDEX_FIELDS
        for citation in citations
    )
