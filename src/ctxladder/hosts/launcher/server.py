"""The private server of one run: a proxy for each upstream, and the archive tools."""

import asyncio
import hmac
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import msgspec
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ctxladder.api.ladder import Ladder
from ctxladder.core.errors import SettingsError
from ctxladder.hosts.launcher.client import MCP_PATH, Client
from ctxladder.hosts.launcher.monitor import RunMonitor
from ctxladder.hosts.mcp import make_server
from ctxladder.hosts.proxy.app import ProxyApp, create_server
from ctxladder.hosts.proxy.auth import AccessPolicy, ProxyError
from ctxladder.hosts.proxy.upstream import Upstream

MODEL_PATH, MODEL_HEADER = "/ctxladder/model", "x-ctxladder-model"  # for the clients' plugins
# The client resends its whole history, and has no reason to compact it.
POLICY = AccessPolicy("", frozenset(), max_body_bytes=512 << 20, is_single_user=True)
MAX_CACHE_BYTES = 128 << 20
SHUTDOWN_TIMEOUT_SECONDS = 5
SOCKET_TABLE_PATH = Path("/proc/net/tcp")
SOCKET_TABLE_READ_COUNT = 3  # a read can skip a row while other sockets close
_OPEN_STATES = ("01", "0A")  # ESTABLISHED and LISTEN; a closed socket is listed as root's


class _ModelReport(msgspec.Struct):
    model: str
    window: int


class GatewayApp:
    """Serves only paths under `secret`, since every request acts as the archive's one owner."""

    def __init__(self, client: Client, ladder: Ladder, monitor: RunMonitor, secret: str) -> None:
        self._client = client
        self._settings = ladder.settings
        self._monitor = monitor
        self._prefix = f"/{secret}"
        self._proxies: dict[str, ProxyApp] = {}  # by upstream URL
        self._mcp = StreamableHTTPSessionManager(
            make_server(ladder), json_response=True, stateless=True
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_access(Request(scope))
            scope = _remove_path_prefix(scope, self._prefix)
            app = await self._select_app(Request(scope, receive))
        except ProxyError as error:
            app = error.build_response()
        await app(_remove_path_prefix(scope, self._client.base_path), receive, send)

    @contextmanager
    def serve_in_thread(self, listener: socket.socket) -> Iterator[None]:
        """Serve on `listener` until the block ends. Calls in progress are then abandoned."""
        server = create_server(self)

        async def serve_requests() -> None:
            async with self._mcp.run():
                await server.serve([listener])
            for proxy in self._proxies.values():
                await proxy.close()

        thread = threading.Thread(target=asyncio.run, args=(serve_requests(),), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = server.force_exit = True
            thread.join(SHUTDOWN_TIMEOUT_SECONDS)

    def _check_access(self, request: Request) -> None:
        POLICY.check_origin(request.headers)
        prefix = request.scope["raw_path"][: len(self._prefix)]
        has_secret = hmac.compare_digest(prefix, self._prefix.encode())
        server_port = request.scope["server"][1]
        if not (has_secret and is_peer_allowed(request.scope["client"], server_port)):
            raise ProxyError(403, "this proxy serves only the client that it started")

    async def _select_app(self, request: Request) -> ASGIApp:
        path = request.scope["path"]
        if path == MCP_PATH:
            if request.method != "POST":
                raise ProxyError(405, "the MCP server offers no event stream")
            return self._mcp.handle_request
        try:
            if path == MODEL_PATH:
                report = msgspec.json.decode(await request.body(), type=_ModelReport)
                self._monitor.reported_windows[report.model] = max(0, report.window)
                return JSONResponse({})
            self._monitor.proxied_models.add(unquote(request.headers.get(MODEL_HEADER, "")))
            return self._get_proxy(self._client.get_upstream_url(request.headers))
        except (msgspec.DecodeError, SettingsError) as error:
            raise ProxyError(400, str(error)) from None

    def _get_proxy(self, url: str) -> ProxyApp:
        if url not in self._proxies:
            self._proxies[url] = ProxyApp(
                Upstream(url), self._settings, POLICY, MAX_CACHE_BYTES, self._monitor
            )
        return self._proxies[url]


def _remove_path_prefix(scope: Scope, prefix: str) -> Scope:
    path = scope["path"].removeprefix(prefix) or "/"
    raw_path = scope["raw_path"].removeprefix(prefix.encode()) or b"/"
    return {**scope, "path": path, "raw_path": raw_path}


def is_peer_allowed(client_address: tuple[str, int], server_port: int) -> bool:
    """Return whether this user owns the peer's socket. Codex's arguments show the secret.

    A peer that is not listed is rejected, since it may use an IPv6 socket or have closed its own.
    Without a table that lists the listener, as on macOS, every peer is allowed.
    """
    server = _format_address("127.0.0.1", server_port)
    peer_row = _format_address(*client_address), server, os.geteuid()
    for _ in range(SOCKET_TABLE_READ_COUNT):
        rows = _read_socket_table()
        if peer_row in rows:
            return True
    return all(local_address != server for local_address, _, _ in rows)


def _read_socket_table() -> list[tuple[str, str, int]]:
    """Return the local address, remote address and user id of each open IPv4 socket."""
    try:
        rows = map(str.split, SOCKET_TABLE_PATH.read_text().splitlines()[1:])
    except OSError:
        return []
    return [(row[1], row[2], int(row[7])) for row in rows if row[3] in _OPEN_STATES]


def _format_address(host: str, port: int) -> str:
    return f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
