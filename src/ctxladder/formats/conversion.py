"""Conversion between a library caller's requests and the engine's body with `messages`.

`formats.api_formats` does the conversion itself. This module adds what the proxy does not need:
SDK objects, object identity, the `time` field, and summarizers that use another format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ctxladder.core.errors import InputError
from ctxladder.formats.api_formats import (
    RESPONSES_FORMAT,
    ServerSideHistoryError,
    flatten_summary_request,
)
from ctxladder.formats.detection import is_responses_item
from ctxladder.formats.json_values import Json, copy_json


@dataclass(frozen=True)
class ConvertedRequest:
    """A caller's request as the engine's `body`, and what is needed to convert the result back."""

    body: Mapping[str, Any]
    is_responses: bool = False
    # SDK objects by the `id` of their JSON copy. The copy is stored so that its `id` stays unique.
    sdk_items: dict[int, tuple[Json, Any]] = field(default_factory=dict)

    def write_request(self, body: Mapping[str, Any]) -> Json:
        """Return the engine's `body` in the caller's format, without the messages' `time`."""
        outgoing = remove_timestamps(body)
        if not self.is_responses:
            return outgoing
        outgoing = RESPONSES_FORMAT.write_request(outgoing)
        if self.sdk_items:
            items = outgoing["input"]
            outgoing["input"] = [self.sdk_items.get(id(item), (None, item))[1] for item in items]
        return outgoing


def read_responses_request(body: Mapping[str, Any]) -> ConvertedRequest:
    """Convert the OpenAI Responses request `body`. Raises `InputError` if it is invalid."""
    if not (history := body["input"]):
        raise InputError("no messages: input must be text or a list of at least one item")
    request = {**body, "input": list(history) if isinstance(history, tuple) else history}
    sdk_items = {}
    try:
        fields = RESPONSES_FORMAT.read_fields(request)
        items = list(RESPONSES_FORMAT.read_items(request))
        timestamps = {}
        for index, item in enumerate(items):
            if not isinstance(item, dict):
                items[index] = copy_json(item, f"input[{index}]")
                sdk_items[id(items[index])] = items[index], item
            elif "time" in item:
                items[index], timestamps[index + 1] = _remove_timestamp(item), item["time"]
        messages = [
            message | {"time": timestamps[stop]} if stop in timestamps else message
            for message, stop in RESPONSES_FORMAT.iter_messages(items)
        ]
    except ServerSideHistoryError:
        raise InputError(
            "the request refers to history that the server stores (previous_response_id,"
            " conversation, or an item_reference or compaction item): pass every item in input"
        ) from None
    return ConvertedRequest(fields | {"messages": messages}, True, sdk_items)


def remove_timestamps(body: Mapping[str, Any], history_field: str = "messages") -> Json:
    """Return `body` without the messages' `time` fields, which providers reject.

    A message without that field remains the same object.
    """
    if isinstance(history := body[history_field], str):
        return dict(body)
    messages = [
        _remove_timestamp(message) if isinstance(message, dict) and "time" in message else message
        for message in history
    ]
    return {**body, history_field: messages}


def has_item_groups(messages: Any) -> bool:
    """Return whether any of `messages` is the engine's form of OpenAI Responses items."""
    return any(
        isinstance(message, dict) and "items" in message and "content" not in message
        for message in messages
    )


def is_responses_body(body: Json) -> bool:
    """Return whether the engine's `body` was converted from OpenAI Responses."""
    return has_item_groups(body["messages"]) or any(map(is_responses_item, body["messages"]))


def convert_summary_to_responses(body: Json) -> Json:
    """Return the engine's summary request `body` as an OpenAI Responses request.

    A history in another format is flattened into a transcript, unless it is text only.
    """
    is_text_only = not body.get("tools") and all(
        message.keys() == {"role", "content"} and isinstance(message["content"], str)
        for message in body["messages"]
    )
    if not (is_text_only or is_responses_body(body)):
        body = flatten_summary_request("openai", body)
    return RESPONSES_FORMAT.write_summary_request(body)


def _remove_timestamp(message: Json) -> Json:
    return {name: value for name, value in message.items() if name != "time"}
