"""The ASGI application, and the server process that runs it."""

import asyncio
import ctypes
import gc
import logging
import platform
import signal
import socket
import sys
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ctxladder.core.errors import LadderError, SettingsError
from ctxladder.core.settings import Settings
from ctxladder.hosts.proxy.auth import AccessPolicy, ProxyError, is_loopback
from ctxladder.hosts.proxy.handler import RequestEditor, RequestHandler
from ctxladder.hosts.proxy.hooks import ProxyHooks
from ctxladder.hosts.proxy.metrics import DuplicateFilter, logger
from ctxladder.hosts.proxy.upstream import Upstream

HEALTH_PATH, METRICS_PATH = "/ctxladder/health", "/ctxladder/metrics"
READINESS_PATH = "/ctxladder/ready"
READINESS_TIMEOUT_SECONDS = 5
KEEPALIVE_SECONDS = 120  # longer than clients keep a connection, so that they close it first
DEFAULT_DRAIN_SECONDS = 10
SWITCH_INTERVAL_SECONDS = 0.0005  # how long a step may keep the streams waiting for the GIL
HEAP_TRIM_INTERVAL_SECONDS = 3
_M_ARENA_MAX = -8  # from malloc.h
# The proxy logs an interrupted response itself, and answers a WebSocket request with a 426.
_IGNORED_SERVER_MESSAGES = (
    "without completing response",
    "Unsupported upgrade request",
    "No supported WebSocket library",
)


class ProxyApp:
    """Checks access, serves the proxy's own routes, and forwards all other requests."""

    def __init__(
        self,
        upstream: Upstream,
        settings: Settings,
        policy: AccessPolicy,
        max_cache_bytes: int,
        hooks: ProxyHooks | None = None,
    ) -> None:
        self._upstream = upstream
        self._is_enabled = settings.enabled
        self._policy = policy
        self._editor = RequestEditor(
            settings, upstream, policy, max_cache_bytes, hooks or ProxyHooks()
        )
        self._metrics = self._editor.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await self._route_request(Request(scope, receive), send)
        except ProxyError as error:
            self._metrics.errors.labels(error.status_code).inc()
            await error.build_response()(scope, receive, send)

    async def close(self) -> None:
        self._editor.close()
        await self._upstream.close()

    async def _route_request(self, request: Request, send: Send) -> None:
        path = request.scope["path"]
        self._policy.check_origin(request.headers)
        if path == HEALTH_PATH:
            return await JSONResponse({"status": "ok"})(request.scope, request.receive, send)
        if path == READINESS_PATH:
            return await (await self._check_readiness())(request.scope, request.receive, send)
        self._policy.check_token(request.headers)
        if path == METRICS_PATH:
            return await self._metrics.build_response()(request.scope, request.receive, send)
        if request.headers.get("upgrade", "").lower() == "websocket":
            raise ProxyError(426, "WebSockets are not supported; use HTTP")
        with self._metrics.requests_in_flight.track_inprogress():
            data = await self._policy.read_body(request)
            handler = RequestHandler(self._upstream, self._editor, self._policy)
            coroutine = handler.handle_request(request, data, self._is_enabled, send)
            return await self._run_until_disconnect(coroutine, request)

    async def _check_readiness(self) -> JSONResponse:
        """The route needs no token, so only the log has the cause of a failure."""
        try:
            await asyncio.wait_for(self._editor.check_archive(), READINESS_TIMEOUT_SECONDS)
        except (LadderError, TimeoutError) as error:
            cause = str(error) or f"the archive did not answer in {READINESS_TIMEOUT_SECONDS} s"
            logger.error("not ready: %s", cause)
            return JSONResponse({"status": "archive unavailable"}, 503)
        return JSONResponse({"status": "ready"})

    async def _run_until_disconnect(
        self, coroutine: Coroutine[Any, Any, None], request: Request
    ) -> None:
        handler_task = asyncio.create_task(coroutine)
        disconnect_task = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait((handler_task, disconnect_task), return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect_task.cancel()
            if handler_task.cancel():
                self._metrics.disconnects.inc()
            with suppress(asyncio.CancelledError):
                await handler_task


class _DrainingServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if request_count := len(self.server_state.tasks):
            timeout_seconds = self.config.timeout_graceful_shutdown
            logger.info(
                "draining; open requests: %d, timeout: %d s", request_count, timeout_seconds
            )
        await super().shutdown(sockets)


def open_listener(host: str, port: int, policy: AccessPolicy) -> socket.socket:
    """Return a listening socket. Raises `SettingsError` if `policy` is unsafe on `host`."""
    if policy.is_single_user and not is_loopback(host):
        raise SettingsError("host", f"must be a loopback address with --single-user, not {host!r}")
    if not policy.token and not is_loopback(host):
        raise SettingsError("token", f"is required to listen on {host!r}, which is not loopback")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise LadderError(f"cannot listen on {host}, port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(app: ASGIApp, drain_seconds: int = DEFAULT_DRAIN_SECONDS) -> uvicorn.Server:
    """Return a server without an access log, since a URL may contain an API key.

    When it is told to exit, it stops listening and gives open requests `drain_seconds` to finish.
    """
    logging.getLogger("uvicorn.error").addFilter(_should_log_server_error)
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEPALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    return _DrainingServer(config)


async def serve_requests(server: uvicorn.Server, app: ProxyApp, listener: socket.socket) -> None:
    try:
        await server.serve([listener])
    finally:
        await app.close()


def run_server(
    app: ProxyApp, listener: socket.socket, upstream_url: str, drain_seconds: int
) -> None:
    """Configure logging and the interpreter for this process, and serve until a signal arrives."""
    logging.basicConfig(format="%(asctime)s ctxladder: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("ctxladder").addFilter(DuplicateFilter())
    logger.setLevel(logging.INFO)
    server = create_server(app, drain_seconds)
    # After the drain, uvicorn raises the signal again. By default that would kill the process
    # before it closes the archive.
    signal.signal(signal.SIGTERM, server.handle_exit)
    host, port, *_ = listener.getsockname()
    url_host = f"[{host}]" if ":" in host else host
    logger.info("listening on http://%s:%d, forwarding to %s", url_host, port, upstream_url)
    _limit_heap_growth()
    gc.freeze()
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
        runner.run(serve_requests(server, app, listener))


def _should_log_server_error(record: logging.LogRecord) -> bool:
    """Skip a response that shutdown cancelled, and `_IGNORED_SERVER_MESSAGES`."""
    is_cancelled = record.exc_info and record.exc_info[0] is asyncio.CancelledError
    return not is_cancelled and not any(
        text in record.getMessage() for text in _IGNORED_SERVER_MESSAGES
    )


def _limit_heap_growth() -> None:
    """Make glibc use one arena, and return free memory to the system periodically.

    By default it spreads threads over many arenas, each of which stays at its peak size. The GIL
    serializes Python's threads, so sharing one arena costs nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        threading.Thread(
            target=_trim_heap, args=(libc,), name="ctxladder-heap", daemon=True
        ).start()


def _trim_heap(libc: ctypes.CDLL) -> None:
    while True:
        time.sleep(HEAP_TRIM_INTERVAL_SECONDS)
        libc.malloc_trim(ctypes.c_size_t(0))
