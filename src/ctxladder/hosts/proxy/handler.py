"""Handling one request: editing it, forwarding it, and retrying after an overflow."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import httpx2
from starlette.requests import Request
from starlette.types import Send

from ctxladder.api.host import MAX_CONSECUTIVE_RECOVERIES, SessionStore, Summarizer
from ctxladder.core.errors import ArchiveLockedError, ArchiveUnavailableError
from ctxladder.core.settings import Settings
from ctxladder.formats.api_formats import ApiFormat, ServerSideHistoryError, find_api_format
from ctxladder.formats.models import get_context_window
from ctxladder.formats.provider_errors import read_recoverable_error
from ctxladder.hosts.proxy.auth import SESSION_HEADER, AccessPolicy, Client, ProxyError
from ctxladder.hosts.proxy.conversations import (
    ConversationRegistry,
    ProxyRequest,
    Resumable,
    Wait,
)
from ctxladder.hosts.proxy.hooks import ProxyHooks
from ctxladder.hosts.proxy.metrics import Metrics, log_failure, logger
from ctxladder.hosts.proxy.reader import ConversationRequest
from ctxladder.hosts.proxy.redaction import BodyRedactor
from ctxladder.hosts.proxy.request_cache import decompress_body, encode_json
from ctxladder.hosts.proxy.response import ResponseInspector, UpstreamResponse
from ctxladder.hosts.proxy.threads import ClientThread
from ctxladder.hosts.proxy.upstream import (
    RequestTemplate,
    Upstream,
    UpstreamSummarizer,
    WindowCache,
    describe_http_error,
    select_routing_fields,
)

# Threads share one interpreter. More would finish no sooner, hold more parsed requests in memory,
# and starve the event loop that relays the streams.
WORKER_COUNT = 2
MAX_MODEL_NAME_LENGTH = 200
MAX_UNMEASURED_BYTES = 8192  # of a side call to a model whose window is unknown
_COMPACT_ROUTE = "/responses/compact"
# These routes take a history but generate no reply, so it is only redacted.
_REDACTED_ROUTES = ("/messages/count_tokens", "/responses/input_tokens", _COMPACT_ROUTE)


@dataclass(frozen=True)
class IncomingRequest:
    api_format: ApiFormat
    template: RequestTemplate
    client: Client
    content_encoding: str
    data: bytes


@dataclass(frozen=True)
class EditedRequest:
    data: bytes | None  # None if the request needs no change
    is_stream: bool
    session_name: str
    inspector: ResponseInspector


class RequestEditor:
    """Converts the bytes of a request to the bytes to forward, on worker threads."""

    def __init__(
        self,
        settings: Settings,
        upstream: Upstream,
        policy: AccessPolicy,
        max_cache_bytes: int,
        hooks: ProxyHooks,
    ) -> None:
        self._hooks = hooks
        self._settings = settings
        self._upstream = upstream
        self._policy = policy
        self._store = SessionStore(settings)
        self._store.apply_retention(settings, in_background=True)
        self._windows = WindowCache()
        self._conversations = ConversationRegistry(settings, self._store, max_cache_bytes)
        self._redactor = BodyRedactor(settings, self._store, self._conversations)
        self._executor = ThreadPoolExecutor(WORKER_COUNT, "ctxladder-step")
        self._tasks: set[asyncio.Task[EditedRequest | None]] = set()
        self.metrics = Metrics(self._conversations.__len__)

    async def edit_request(
        self, incoming: IncomingRequest, upstream_error: str = ""
    ) -> EditedRequest | None:
        """Run a step. Return None for a side call, a server-side history or a fatal error.

        `upstream_error` is that of the previous attempt. If the caller is cancelled, the step
        still finishes, so that the summary it waited for serves the client's retry.
        """
        task = asyncio.create_task(self._drive_step(incoming, upstream_error))
        self._tasks.add(task)
        task.add_done_callback(self._discard_task)
        await asyncio.wait([task])
        return task.result()

    async def redact_request(self, incoming: IncomingRequest) -> bytes | None:
        """Return the body without what is forgotten, or None. Raises `ProxyError` if it cannot."""
        read_data = partial(self._decompress_body, incoming)
        arguments = incoming.client, incoming.api_format, read_data
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(
                self._executor, self._redactor.redact_body, *arguments
            )
        except ProxyError:
            raise
        except Exception as error:
            log_failure("the request is rejected, since it may contain forgotten text", error)
            cause = "redaction failed (see the log)"
            if isinstance(error, ArchiveUnavailableError):
                is_locked = isinstance(error, ArchiveLockedError)
                cause = f"the archive is {'locked' if is_locked else 'unavailable'}"
            message = f"the request was not sent: {cause}, and it may contain forgotten text"
            raise ProxyError(503, message) from None

    async def check_archive(self) -> None:
        """Raise `ArchiveError` unless the archive can be read. It does not wait for any step."""
        await asyncio.to_thread(self._store.check_availability)

    def close(self) -> None:
        """Cancel the waiting steps and the summaries, and close the archive."""
        for task in self._tasks:
            task.cancel()
        self._executor.shutdown(cancel_futures=True)
        self._conversations.cancel_summaries()
        self._store.close()

    def _discard_task(self, task: asyncio.Task[EditedRequest | None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio logs its message, if the client has disconnected

    async def _drive_step(
        self, incoming: IncomingRequest, upstream_error: str
    ) -> EditedRequest | None:
        """Compute on a worker and wait on the loop. Without a wait, that is one thread switch."""
        loop = asyncio.get_running_loop()
        step = self._run_step(incoming, upstream_error, loop)
        with self.metrics.step_seconds.time():
            while callable(
                outcome := await loop.run_in_executor(self._executor, _resume_step, step)
            ):
                await outcome()
        return outcome

    def _run_step(
        self, incoming: IncomingRequest, upstream_error: str, loop: asyncio.AbstractEventLoop
    ) -> Resumable[EditedRequest | None]:
        client, api_format, template = incoming.client, incoming.api_format, incoming.template
        try:
            content = self._conversations.read_request(
                client, api_format, self._decompress_body(incoming)
            )
        except ServerSideHistoryError:
            return None
        parsed = content.parsed
        model = str(parsed.fields.get("model", ""))[:MAX_MODEL_NAME_LENGTH]

        def submit_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
            return self._store.runner.submit_awaitable(coroutine, loop)

        http_client, window_tokens = self._upstream.client, 0
        if not self._settings.window:
            window = self._windows.get_or_create(client.credential_hash, model)
            if not window.is_resolved:
                yield partial(window.refresh_tokens, http_client, template)
            elif not window.is_fresh:
                submit_coroutine(window.refresh_tokens(http_client, template))
            window_tokens = self._hooks.choose_window(model, window.tokens, template)
        if is_side_call := content.is_side_call:
            window_limit = self._settings.window or window_tokens or get_context_window(model)
            limits = filter(None, (self._settings.context_limit, window_limit))
            if parsed.byte_count < min(limits, default=MAX_UNMEASURED_BYTES):
                return None  # a token has several bytes, so it fits
            content = self._detach_side_call(incoming)
        routing_fields = select_routing_fields(parsed.fields)
        summarizer: Summarizer = UpstreamSummarizer(
            http_client,
            submit_coroutine,
            api_format,
            template,
            client.credentials,
            routing_fields,
            has_reply_limit="max_tokens" in parsed.fields,
        )
        summarizer = self._hooks.wrap_summarizer(content.wrap_summarizer(summarizer))
        # A summary of a history that is about to be replaced would be wasted.
        optional_summarizer = None if is_side_call or content.is_auxiliary else summarizer
        request = ProxyRequest(content, window_tokens, optional_summarizer, upstream_error)
        step = yield from (
            self._conversations.run_side_call(request, client)
            if is_side_call
            else self._conversations.run_step(request)
        )
        if not step:
            return None
        if step.result.sleep:
            self.metrics.record_compaction(step.session_name, step.result.sleep)
        data = encode_json(content.write_body(step.result.body)) if step.is_edited else None
        is_stream = bool(parsed.fields.get("stream"))
        inspector = ResponseInspector(step.record_usage, self._hooks.observe_step(step))
        return EditedRequest(data, is_stream, step.session_name, inspector)

    def _detach_side_call(self, incoming: IncomingRequest) -> ConversationRequest:
        """Redact a side call for its thread, and read it as a request that names no session.

        A client that quotes its whole history for a summary may exceed the limit.
        """
        client, api_format = incoming.client, incoming.api_format
        data = self._decompress_body(incoming)
        redacted_data = self._redactor.redact_body(client, api_format, lambda: data)
        client = replace(client, explicit_name="", thread=ClientThread(client.thread.client_name))
        content = self._conversations.read_request(client, api_format, redacted_data or data)
        return replace(content, is_redacted=redacted_data is not None)

    def _decompress_body(self, incoming: IncomingRequest) -> bytes:
        max_bytes = self._policy.max_body_bytes
        data = decompress_body(incoming.data, incoming.content_encoding, max_bytes)
        self._policy.check_body_size(len(data))
        return data


class RequestHandler:
    """Handles a single request."""

    def __init__(self, upstream: Upstream, editor: RequestEditor, policy: AccessPolicy) -> None:
        self._upstream = upstream
        self._editor = editor
        self._policy = policy
        self._metrics = editor.metrics
        self._open_responses = AsyncExitStack()

    async def handle_request(
        self, request: Request, data: bytes, is_enabled: bool, send: Send
    ) -> None:
        """Forward `request` and relay the response. Unless `is_enabled`, nothing is edited."""
        template = self._upstream.build_template(request)
        host = template.url.host
        async with self._open_responses:
            try:
                response = await self._dispatch_request(request, template, data, is_enabled)
            except httpx2.HTTPError as error:
                message = f"no response from {host}: {describe_http_error(error)}"
                logger.error("%s", message)
                raise ProxyError(502, message) from None
            try:
                await response.relay_to_client(send)
            except httpx2.HTTPError as error:  # left incomplete, so that the client sees an error
                logger.error("the response from %s was interrupted: %s", host, type(error).__name__)

    async def _dispatch_request(
        self, request: Request, template: RequestTemplate, data: bytes, is_enabled: bool
    ) -> UpstreamResponse:
        path = request.scope["path"].rstrip("/")
        is_redacted_route = path.endswith(_REDACTED_ROUTES)
        api_format = find_api_format(path.rpartition("/")[0] if is_redacted_route else path)
        if not (api_format and is_enabled and request.method == "POST"):
            self._metrics.requests.labels("other", "passed").inc()
            return await self._send_request(template, data)
        client = self._policy.identify_client(request)
        if path.endswith(_COMPACT_ROUTE) and client.is_named_by_thread:
            # A coding agent's whole history may exceed the window, so it sends the view.
            client = replace(client, thread=replace(client.thread, is_compaction=True))
            is_redacted_route = False
        encoding = request.headers.get("content-encoding", "").lower()
        incoming = IncomingRequest(api_format, template, client, encoding, data)
        if is_redacted_route:
            return await self._forward_without_step(incoming, "other", "passed")
        try:
            edited, outcome = await self._editor.edit_request(incoming), "passed"
        except ProxyError:
            raise
        except Exception as error:
            log_failure("the request is not compacted", error)
            edited, outcome = None, "failed"
        if edited:
            return await self._forward_with_retries(incoming, edited)
        return await self._forward_without_step(incoming, api_format.name, outcome)

    async def _forward_without_step(
        self, incoming: IncomingRequest, api_label: str, outcome_label: str
    ) -> UpstreamResponse:
        redacted_data = await self._editor.redact_request(incoming)
        self._metrics.requests.labels(api_label, outcome_label).inc()
        return await self._send_request(incoming.template, incoming.data, redacted_data)

    async def _forward_with_retries(
        self, incoming: IncomingRequest, edited: EditedRequest
    ) -> UpstreamResponse:
        outcome = "edited" if edited.data else "unchanged"
        self._metrics.requests.labels(incoming.api_format.name, outcome).inc()
        template = incoming.template.disable_compression()
        for retries_left in range(MAX_CONSECUTIVE_RECOVERIES, -1, -1):
            response = await self._send_request(
                template, incoming.data, edited.data, edited.inspector
            )
            error = await response.read_error(edited.is_stream)
            if not (retries_left and (retry := await self._prepare_retry(incoming, edited, error))):
                break
            await self._open_responses.aclose()
            self._metrics.retries.inc()
            edited = retry
        response.headers.append((SESSION_HEADER.encode(), edited.session_name.encode()))
        return response

    async def _prepare_retry(
        self, incoming: IncomingRequest, rejected: EditedRequest, upstream_error: str
    ) -> EditedRequest | None:
        """Return a request that differs from `rejected` and may avoid the error, or None."""
        if not upstream_error or not read_recoverable_error(upstream_error):
            return None
        try:
            retry = await self._editor.edit_request(incoming, upstream_error)
        except Exception as error:
            log_failure("the upstream's error is returned to the client", error)
            return None
        return retry if retry and retry.data != rejected.data else None

    async def _send_request(
        self,
        template: RequestTemplate,
        original_data: bytes,
        edited_data: bytes | None = None,
        inspector: ResponseInspector | None = None,
    ) -> UpstreamResponse:
        if edited_data:
            template = template.remove_headers(b"content-encoding")
        request = template.build_request(edited_data or original_data)
        response = await self._upstream.client.send(request, stream=True)
        self._open_responses.push_async_callback(response.aclose)
        return UpstreamResponse(response, inspector)


def _resume_step(step: Resumable[EditedRequest | None]) -> Wait | EditedRequest | None:
    """Run `step` until it must wait, or to its result."""
    try:
        return next(step)
    except StopIteration as stop:
        result: EditedRequest | None = stop.value
        return result
