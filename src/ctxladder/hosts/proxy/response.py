"""Relaying the upstream's response, and inspecting it for usage and errors."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx2
from starlette.types import Send

from ctxladder.core.errors import InputError
from ctxladder.formats.json_values import Json, dump_json
from ctxladder.formats.responses import read_usage
from ctxladder.hosts.proxy.request_cache import decode_json
from ctxladder.hosts.proxy.upstream import filter_headers

MAX_BUFFER_SECONDS = 15  # for a stream that has had only preamble and keep-alive events
_NON_OVERFLOW_STATUS_CODES = (401, 402, 403, 429)
_PREAMBLE_EVENT_TYPES = (
    "ping",
    "keepalive",
    "message_start",
    "response.created",
    "response.queued",
    "response.in_progress",
)
_WINDOW_EXCEEDED = "model_context_window_exceeded"
_USAGE_FIELD = re.compile(rb'"usage"\s*:\s*\{')


class ResponseInspector:
    """Reports a response's prompt tokens to `on_usage`, and finds an error before its content."""

    def __init__(
        self, on_usage: Callable[[int], None], on_usage_object: Callable[[Json], None] | None = None
    ) -> None:
        self.has_content = False  # an event other than the preamble has arrived
        self.upstream_error = ""  # that first event, if it is an error
        self._on_usage = on_usage
        self._on_usage_object = on_usage_object
        self._usage: Json = {}
        self._partial_line = bytearray()

    def inspect_json(self, data: bytes) -> None:
        """Inspect a whole response body, or the data of one event."""
        try:
            event = decode_json(data)
        except InputError:
            event = None
        self._record_usage(event)
        if not self.has_content and not _is_preamble(event):
            self.has_content, self.upstream_error = True, _extract_error(event)

    def inspect_chunk(self, chunk: bytes) -> None:
        """Inspect the next bytes of a server-sent event stream, which may be split anywhere."""
        self._partial_line += chunk
        if b"\n" not in chunk:
            return
        *lines, self._partial_line = self._partial_line.split(b"\n")
        for line in lines:
            field_name, _, data = bytes(line).partition(b":")
            if field_name == b"error":  # some builds of llama.cpp send this field
                self.inspect_json(b'{"error": %b}' % data)
            elif field_name == b"data" and (not self.has_content or _USAGE_FIELD.search(data)):
                self.inspect_json(data)

    def _record_usage(self, event: Any) -> None:
        """Merge the usage of `event`. Later non-zero counts replace earlier ones."""
        match event:
            case (
                {"usage": dict(usage)}
                | {"message": {"usage": dict(usage)}}
                | {"response": {"usage": dict(usage)}}
            ):
                self._usage |= {name: value for name, value in usage.items() if value}
                with suppress(InputError):
                    self._on_usage(read_usage({"input_tokens": 0} | self._usage))
                    if self._on_usage_object:
                        self._on_usage_object(self._usage)


class UpstreamResponse:
    """A streamed response. Without an `inspector`, its bytes are relayed without decoding."""

    def __init__(self, response: httpx2.Response, inspector: ResponseInspector | None) -> None:
        self._response = response
        self._inspector = inspector
        self._buffered_chunks: list[bytes] = []
        self._is_event_stream = False
        is_decoded = inspector and response.headers.get("content-encoding") in ("gzip", "deflate")
        stale_headers = (b"content-encoding", b"content-length") if is_decoded else ()
        self.headers = filter_headers(response.headers.raw, *stale_headers)
        self._chunks = response.aiter_bytes() if is_decoded else response.aiter_raw()

    async def read_error(self, is_stream_request: bool) -> str:
        """Buffer up to the first content. Return the error that arrived instead of it, or ""."""
        response, inspector = self._response, self._inspector
        assert inspector, "read_error requires an inspector"
        content_type = response.headers.get("content-type", "")
        is_stream = "event-stream" in content_type or (
            is_stream_request and "json" not in content_type
        )
        if response.is_success and is_stream:
            self._is_event_stream, deadline = True, time.monotonic() + MAX_BUFFER_SECONDS
            async for chunk in self._chunks:
                self._buffered_chunks.append(chunk)
                inspector.inspect_chunk(chunk)
                if inspector.has_content or time.monotonic() > deadline:
                    break
            return inspector.upstream_error
        body = b"".join([chunk async for chunk in self._chunks])
        self._buffered_chunks = [body]
        if response.is_success:
            inspector.inspect_json(body)
            return inspector.upstream_error
        if response.status_code in _NON_OVERFLOW_STATUS_CODES:
            return ""
        return f"status code {response.status_code}: {body.decode(errors='replace')}"

    async def relay_to_client(self, send: Send) -> None:
        response, status_code = self._response, self._response.status_code
        await send({"type": "http.response.start", "status": status_code, "headers": self.headers})
        buffered_data = b"".join(self._buffered_chunks)
        if response.is_closed:
            await send({"type": "http.response.body", "body": buffered_data})
            return
        await send({"type": "http.response.body", "body": buffered_data, "more_body": True})
        async for chunk in self._chunks:
            if self._inspector and self._is_event_stream:
                self._inspector.inspect_chunk(chunk)
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


def _is_preamble(event: Any) -> bool:
    match event:
        case {"error": error} if error:
            return False
        case {"choices": [{"delta": dict(delta)} as choice]}:
            content_values = (value for name, value in delta.items() if name != "role")
            return not any(content_values) and not choice.get("finish_reason")
        case {"choices": []}:
            return True
    return isinstance(event, dict) and event.get("type") in _PREAMBLE_EVENT_TYPES


def _extract_error(event: Any) -> str:
    """Return the error in `event`, never generated text, which may mention context lengths."""
    match event:
        case {"error": error} | {"response": {"error": error}} if error:
            return dump_json(error)
        case {"type": "error"} | {"object": "error"}:
            return dump_json(event)
        case {"stop_reason": reason} | {"delta": {"stop_reason": reason}}:
            return _WINDOW_EXCEEDED if reason == _WINDOW_EXCEEDED else ""
    return ""
