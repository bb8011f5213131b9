"""Reading a request's body: its conversation, its frame, and what it says about its client."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ctxladder.api.host import Summarizer, SummaryCall
from ctxladder.formats import client_requests
from ctxladder.formats.api_formats import ApiFormat, ServerSideHistoryError
from ctxladder.formats.json_values import Json, sanitize_json
from ctxladder.formats.request_frame import (
    MAX_TRAILING_ITEMS,
    RequestFrame,
    has_client_frame,
    split_request,
)
from ctxladder.hosts.proxy.auth import Client
from ctxladder.hosts.proxy.request_cache import (
    ParsedRequest,
    RequestHashChain,
    build_hash_chain,
    decode_json,
    encode_json,
    parse_request,
)


@dataclass(frozen=True)
class _FrameSummarizer:
    summarizer: Summarizer
    frame: RequestFrame
    prefix_index: int

    def submit_request(self, call: SummaryCall) -> Future[Any]:
        body = self.frame.restore_messages(call.body, self.prefix_index)
        return self.summarizer.submit_request(replace(call, body=sanitize_json(body)))


@dataclass(frozen=True)
class ConversationRequest:
    """A request without its `frame`, which is None for most."""

    client: Client
    parsed: ParsedRequest
    chain: RequestHashChain
    frame: RequestFrame | None = None
    is_redacted: bool = False  # something forgotten was removed before the step

    @cached_property
    def opening_items(self) -> list[Any]:
        """The system prompt in any of its forms, the frame's prefix, and the first messages."""
        parsed = self.parsed
        return [
            client_requests.create_system_item(parsed.fields),
            *(item for each in parsed.system_messages for item in each.get("items") or [each]),
            *(self.frame.prefix if self.frame else ()),
            *client_requests.take_opening_items(parsed.iterate_items(0)),
        ]

    @property
    def is_auxiliary(self) -> bool:
        """Whether it sends the history for a summary or a suggestion, and not for a turn."""
        return self.client.thread.is_compaction or bool(self.frame and self.frame.is_auxiliary)

    @property
    def is_side_call(self) -> bool:
        """Whether a coding agent sends it beside its conversation, such as for a title."""
        if len(self.chain.prefix_hashes) > 2 or self.frame:
            return False
        return client_requests.is_single_prompt(self.parsed.fields, self.opening_items) and (
            self.client.is_named_by_thread or client_requests.has_transcript(self.opening_items)
        )

    def write_body(self, body: Json) -> Json:
        """Convert the engine's `body` for this request to the request to forward."""
        if self.frame:
            body = self.frame.restore_request(body, len(self.parsed.system_messages))
        return self.parsed.api_format.write_request(body)

    def wrap_summarizer(self, summarizer: Summarizer) -> Summarizer:
        """Return a summarizer whose requests start as this one does, which the cache requires."""
        prefix_index = len(self.parsed.system_messages)
        return _FrameSummarizer(summarizer, self.frame, prefix_index) if self.frame else summarizer

    def find_origin(self) -> tuple[str, str]:
        """Return the client's name and its project directory. Either may be empty."""
        items = self.opening_items
        name = "pi" if client_requests.is_pi_request(items) else self.client.thread.client_name
        return name, client_requests.find_project_directory(items)

    def find_archive_tool_prefix(self) -> str | None:
        """Return what precedes `archive_search` in that tool's name; None if it is absent."""
        return client_requests.find_archive_tool_prefix(self.parsed.fields, self.opening_items)


def read_request(
    client: Client,
    api_format: ApiFormat,
    data: bytes,
    hash_seed: bytes,
    cached_chains: Sequence[RequestHashChain],
) -> ConversationRequest:
    """Read the body `data`. Raises `InputError` or `ServerSideHistoryError`."""
    layouts, is_named = [chain.layout for chain in cached_chains], bool(client.session_name)
    with suppress(ServerSideHistoryError):  # which a compaction item, block or trigger raises too
        parsed = parse_request(data, api_format, layouts)
        if not (is_named and _has_client_frame(parsed)):
            chain = build_hash_chain(parsed, hash_seed, cached_chains)
            return ConversationRequest(client, parsed, chain)
    body, frame = split_request(decode_json(data), api_format, is_named)
    parsed = parse_request(encode_json(body), api_format, layouts)
    return ConversationRequest(
        client, parsed, build_hash_chain(parsed, hash_seed, cached_chains), frame
    )


def _has_client_frame(parsed: ParsedRequest) -> bool:
    opening_items = client_requests.take_opening_items(parsed.iterate_items(0))
    last_index = max(0, len(parsed.layout.end_offsets) - MAX_TRAILING_ITEMS)
    return has_client_frame(opening_items, list(parsed.iterate_items(last_index)))
