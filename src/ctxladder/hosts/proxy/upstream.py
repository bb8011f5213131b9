"""Calls to the provider: forwarded requests, summaries, and context window lookups."""

import re
import ssl
import threading
import time
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import lru_cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.parse import quote

import anyio
import httpx2
import msgspec
from cachetools import LRUCache
from starlette.requests import Request

from ctxladder.api.endpoint import guard_summary_request, read_summary_response
from ctxladder.api.host import SummaryCall
from ctxladder.core.errors import LadderError, SettingsError
from ctxladder.formats.api_formats import ApiFormat
from ctxladder.formats.json_values import Json, sanitize_json
from ctxladder.hosts.proxy.auth import ProxyError

RawHeaders = list[tuple[bytes, bytes]]

KEEPALIVE_SECONDS = 4  # many servers close an idle connection after 5
LOOKUP_TIMEOUT_SECONDS = 3
WINDOW_TTL_SECONDS = 600
MAX_CACHED_WINDOWS = 4096
# The client has its own read timeout, and the call is cancelled when the client disconnects.
_FORWARD_TIMEOUT = httpx2.Timeout(None, connect=30)
_LOOKUP_TIMEOUT = httpx2.Timeout(LOOKUP_TIMEOUT_SECONDS)
_HOP_BY_HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer"
    b" transfer-encoding upgrade".split()
)
# Of Anthropic, DeepSeek, vLLM, and OpenRouter or Ollama's /api/ps.
_WINDOW_FIELDS = ("max_input_tokens", "context_window", "max_model_len", "context_length")
# These control routing, retention and billing. A summary request contains the same text as the
# client's request, so it must have the same values.
_ROUTING_FIELDS = (
    "provider",  # OpenRouter's routing, including its retention rules
    "inference_geo",
    "storage_routing",
    "prompt_cache_retention",
    "cache_salt",  # vLLM's
    "billing_policy",
    "safety_identifier",
    "user",
    "speed",  # Anthropic keeps a cache for each speed
    "stream",  # some back ends only stream
)


@dataclass(frozen=True)
class RequestTemplate:
    """The method, URL and headers with which a client's request is forwarded."""

    method: str
    url: httpx2.URL
    headers: RawHeaders

    def build_request(
        self, body: bytes = b"", timeout: httpx2.Timeout = _FORWARD_TIMEOUT
    ) -> httpx2.Request:
        extensions = {"timeout": timeout.as_dict()}
        return httpx2.Request(
            self.method, self.url, headers=self.headers, content=body, extensions=extensions
        )

    def remove_headers(self, *names: bytes) -> "RequestTemplate":
        return replace(self, headers=[pair for pair in self.headers if pair[0] not in names])

    def disable_compression(self) -> "RequestTemplate":
        """Return a copy that asks for an uncompressed response, so that it can be inspected."""
        headers = self.remove_headers(b"accept-encoding").headers
        return replace(self, headers=[*headers, (b"accept-encoding", b"identity")])

    def copy_for_internal_call(self) -> "RequestTemplate":
        """Return a copy for a call that the proxy itself makes with the client's credentials."""
        names = [name for name, _ in self.headers if b"idempotency" in name]
        names += b"content-encoding", b"content-type", b"accept"
        headers = self.remove_headers(*names).disable_compression().headers
        return replace(self, headers=[*headers, (b"content-type", b"application/json")])


class Upstream:
    """The provider's base URL and connection pool. An invalid `url` raises `SettingsError`."""

    def __init__(self, url: str) -> None:
        self.url = _parse_base_url(url)
        self._base_path = self.url.raw_path.rstrip(b"/")
        self._build_url = lru_cache(64)(lambda path: self.url.copy_with(raw_path=path))
        self.client = _create_http_client()

    def build_template(self, request: Request) -> RequestTemplate:
        """Map `request` to the upstream. A base URL that ends in /v1 does not get a second one."""
        path, query = request.scope["raw_path"], request.scope["query_string"]
        if not path.startswith(b"/") or ".." in request.scope["path"].split("/"):
            raise ProxyError(400, "the path must be absolute and have no '..' segment")
        base = self._base_path.removesuffix(b"/v1") if path.startswith(b"/v1/") else self._base_path
        try:
            url = self._build_url(base + path + (b"?" + query if query else b""))
        except (httpx2.InvalidURL, UnicodeError):
            raise ProxyError(400, "the path is not valid") from None
        headers = filter_headers(request.headers.raw, b"host", b"content-length", b"expect")
        headers = [pair for pair in headers if not pair[0].startswith(b"x-ctxladder-")]
        return RequestTemplate(request.method, url, headers)

    async def close(self) -> None:
        await self.client.aclose()


@dataclass(frozen=True)
class UpstreamSummarizer:
    """A `Summarizer` that uses the route, headers and routing fields of one client request."""

    client: httpx2.AsyncClient
    submit_coroutine: Callable[[Coroutine[Any, Any, Any]], Future[Any]]  # to the client's loop
    api_format: ApiFormat
    template: RequestTemplate = field(repr=False)
    credentials: list[str] = field(repr=False)
    routing_fields: Json
    has_reply_limit: bool  # the client's request sets one

    def submit_request(self, call: SummaryCall) -> Future[Any]:
        # The engine's `provider` is a dsh setting, unrelated to OpenRouter's field.
        body = {name: value for name, value in call.body.items() if name != "provider"}
        body = self.api_format.write_summary_request(body | self.routing_fields)
        if not self.has_reply_limit:
            body.pop("max_output_tokens", None)  # Codex's back end rejects it
        request = self.template.copy_for_internal_call().build_request(msgspec.json.encode(body))
        if body.get("stream"):
            request.headers["accept"] = "text/event-stream"
        return self.submit_coroutine(self._send_request(request))

    async def _send_request(self, request: httpx2.Request) -> Any:
        with guard_summary_request(request):
            response = await self.client.send(request)
        return read_summary_response(response, self.credentials)


@dataclass
class CachedWindow:
    """The context window that the upstream lists for one model and credential."""

    model: str
    tokens: int = 0  # 0 if it is not listed
    expires_at: float = 0
    is_resolved: bool = False  # requests no longer wait for a lookup
    _lock: anyio.Lock = field(default_factory=anyio.Lock)

    @property
    def is_fresh(self) -> bool:
        return self.is_resolved and time.monotonic() <= self.expires_at

    async def refresh_tokens(self, client: httpx2.AsyncClient, template: RequestTemplate) -> None:
        """Look the window up, unless a concurrent call has. A failure keeps the last value."""
        async with self._lock:
            if self.is_fresh:
                return
            lookup, ttl_seconds = _WindowLookup(client, template), WINDOW_TTL_SECONDS
            try:
                self.tokens = await lookup.fetch_window(self.model) or self.tokens
            except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError):
                ttl_seconds = LOOKUP_TIMEOUT_SECONDS
            finally:
                self.is_resolved = bool(self.tokens) or not lookup.is_model_unloaded
                self.expires_at = time.monotonic() + ttl_seconds


class WindowCache:
    """Thread-safe. A listing applies only to the credential with which it was fetched."""

    def __init__(self) -> None:
        self._windows: LRUCache[tuple[bytes, str], CachedWindow] = LRUCache(MAX_CACHED_WINDOWS)
        self._lock = threading.Lock()

    def get_or_create(self, credential_hash: bytes, model: str) -> CachedWindow:
        with self._lock:
            if not (window := self._windows.get((credential_hash, model))):
                window = self._windows[credential_hash, model] = CachedWindow(model)
            return window


class _WindowLookup:
    def __init__(self, client: httpx2.AsyncClient, template: RequestTemplate) -> None:
        self.is_model_unloaded = False  # Ollama lists a window only for a loaded model
        self._client = client
        template = template.copy_for_internal_call().remove_headers(b"content-type")
        self._template = replace(template, method="GET")
        route = template.url.raw_path.partition(b"?")[0].decode().rstrip("/")
        self._is_anthropic = route.endswith("/messages")
        self._base_path = re.sub(r"/(?:completions|compact)\Z", "", route).rpartition("/")[0]

    async def fetch_window(self, model: str) -> int:
        """Return the listed window of `model` in tokens, or 0."""
        models_path, root_path = f"{self._base_path}/models", self._base_path.removesuffix("/v1")
        if self._is_anthropic:
            entry = await self._fetch_object(f"{models_path}/{quote(model, safe='')}")
            if window_tokens := _read_window(entry):
                return window_tokens
        entries = _filter_objects((await self._fetch_object(models_path)).get("data"))
        entry, vendors = _find_entry(entries, "id", model), [e.get("owned_by") for e in entries]
        if "llamacpp" in vendors:
            properties = await self._fetch_object(f"{root_path}/props", model=model)
            return _read_window(properties.get("default_generation_settings"), ["n_ctx"])
        if not _read_window(entry) and "library" in vendors:
            loaded_models = (await self._fetch_object(f"{root_path}/api/ps")).get("models")
            entry = _find_entry(_filter_objects(loaded_models), "name", model)
            self.is_model_unloaded = loaded_models is not None and not entry
        return _read_window(entry)

    async def _fetch_object(self, path: str, **query: str) -> Json:
        url = self._template.url.copy_with(path=path).copy_merge_params(query)
        url = url if url.query else url.copy_with(query=None)
        request = replace(self._template, url=url).build_request(timeout=_LOOKUP_TIMEOUT)
        response = await self._client.send(request)
        if response.is_server_error or response.status_code == 429:
            response.raise_for_status()
        try:
            body = response.json() if response.is_success else {}
        except ValueError:
            return {}
        return body if isinstance(body, dict) else {}


def describe_http_error(error: httpx2.HTTPError) -> str:
    """Return the type of `error`, or advice for a certificate. Its message can quote a header."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        return "its certificate is not trusted; for a private authority, set SSL_CERT_FILE"
    return type(error).__name__


def filter_headers(headers: Iterable[tuple[bytes, bytes]], *excluded_names: bytes) -> RawHeaders:
    """Return `headers` with lowercase names, except the hop-by-hop ones and `excluded_names`."""
    pairs = [(name.lower(), value) for name, value in headers]
    connection_options = b",".join(value for name, value in pairs if name == b"connection")
    removed_names = _HOP_BY_HOP_HEADERS.union(
        excluded_names, map(bytes.strip, connection_options.lower().split(b","))
    )
    return [pair for pair in pairs if pair[0] not in removed_names]


def select_routing_fields(fields: Json) -> Json:
    """Return those of a request's `fields` that its summary requests must repeat."""
    return {name: sanitize_json(fields[name]) for name in _ROUTING_FIELDS if name in fields}


def _create_http_client() -> httpx2.AsyncClient:
    """Raise `LadderError` if the environment's proxy or certificate variables are invalid."""
    # One client's cookies must not reach another's requests.
    cookies = CookieJar(DefaultCookiePolicy(allowed_domains=()))
    limits = httpx2.Limits(
        max_connections=None, max_keepalive_connections=32, keepalive_expiry=KEEPALIVE_SECONDS
    )
    try:
        return httpx2.AsyncClient(cookies=cookies, limits=limits)
    except (ValueError, httpx2.InvalidURL):  # its message can quote a password
        raise LadderError(
            "HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY is not valid;"
            " a proxy's URL must start with http://, https://, socks5:// or socks5h://"
        ) from None
    except OSError as error:
        raise LadderError(f"cannot load SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None


def _parse_base_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text.strip())
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 2**16:
        raise SettingsError("upstream", "must be a URL that starts with http:// or https://")
    if url.userinfo or url.query or url.fragment:
        raise SettingsError("upstream", "must have no user, password, query or fragment")
    return url


def _filter_objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _find_entry(entries: list[Json], key: str, model: str) -> Json:
    return next((entry for entry in entries if entry.get(key) in (model, f"{model}:latest")), {})


def _read_window(entry: Any, field_names: Iterable[str] = _WINDOW_FIELDS) -> int:
    values = map(entry.get, field_names) if isinstance(entry, dict) else ()
    return next((value for value in values if type(value) is int and value > 0), 0)
