"""Access control, and identifying a request's owner without storing its credentials."""

import hmac
import ipaddress
import re
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import parse_qsl, urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse

from ctxladder.api.host import SINGLE_USER_ACCOUNT, hash_account
from ctxladder.hosts.proxy.threads import ClientThread, identify_thread

TOKEN_HEADER = "x-ctxladder-token"
SESSION_HEADER = "x-ctxladder-session"
USER_HEADER = "x-ctxladder-user"
MAX_NAME_LENGTH = 200
_CREDENTIAL_NAME = re.compile(
    r"(?!x-ctxladder-|proxy-|.*idempotency).*(?:auth|authorization|(?:\b|_|api)key|token|secret)",
    re.IGNORECASE,
)
_BEARER_PREFIX = re.compile(r"\Abearer\s+", re.IGNORECASE)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    502: "api_error",
    503: "api_error",
}


class ProxyError(Exception):
    """An error response from the proxy itself, not from the upstream."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code

    def build_response(self) -> JSONResponse:
        """Return the error in a format that both the OpenAI and Anthropic SDKs parse."""
        error_type = _ERROR_TYPES.get(self.status_code, "invalid_request_error")
        error = {"type": error_type, "message": f"ctxladder: {self}"}
        return JSONResponse({"type": "error", "error": error}, self.status_code)


@dataclass(frozen=True)
class Client:
    """The sender of a request.

    The hashes are fast, so a credential could be guessed from them. They are never stored.
    """

    credentials: list[str] = field(repr=False)
    credential_hash: bytes
    owner_key: bytes  # equal for all requests of one owner
    user_name: str  # from `USER_HEADER`, or empty
    explicit_name: str  # from `SESSION_HEADER`, or empty
    thread: ClientThread

    @property
    def session_name(self) -> str:
        """The name that the request gives its session, without the owner's suffix, or empty."""
        return self.explicit_name or self.thread.name

    @property
    def is_named_by_thread(self) -> bool:
        return bool(self.thread.name) and not self.explicit_name


@dataclass(frozen=True)
class AccessPolicy:
    """Who may use the proxy, and the maximum body size. The checks raise `ProxyError`."""

    token: str
    allowed_origins: frozenset[str]  # in addition to loopback origins
    max_body_bytes: int
    is_single_user: bool = False  # the owner does not depend on the credentials

    def check_origin(self, headers: Headers) -> None:
        """Reject requests from other sites' web pages, also those that use DNS rebinding."""
        if (origin := headers.get("origin")) is not None:
            if origin.lower() not in self.allowed_origins and not is_loopback(_parse_host(origin)):
                message = f"the origin {origin[:100]!r} is not allowed; see --allow-origin"
                raise ProxyError(403, message)
        elif headers.get("sec-fetch-site") == "cross-site":
            raise ProxyError(403, "cross-site requests are not allowed")
        is_local_only = self.is_single_user or not self.token
        if is_local_only and not is_loopback(_parse_host(f"//{headers.get('host', '')}")):
            condition = "with --single-user" if self.is_single_user else "without a token"
            raise ProxyError(403, f"{condition}, the Host header must be localhost or 127.0.0.1")

    def check_token(self, headers: Headers) -> None:
        received_token = headers.get(TOKEN_HEADER, "").encode("latin-1")
        if self.token and not hmac.compare_digest(received_token, self.token.encode()):
            raise ProxyError(401, f"{TOKEN_HEADER} is missing or incorrect")

    def check_body_size(self, byte_count: int) -> None:
        if byte_count > self.max_body_bytes:
            limit_mib = self.max_body_bytes >> 20
            raise ProxyError(413, f"the body exceeds the limit of {limit_mib} MiB (--max-body-mib)")

    async def read_body(self, request: Request) -> bytes:
        self.check_body_size(int(request.headers.get("content-length", 0)))
        chunks, byte_count = [], 0
        async for chunk in request.stream():
            chunks.append(chunk)
            self.check_body_size(byte_count := byte_count + len(chunk))
        return b"".join(chunks)

    def identify_client(self, request: Request) -> Client:
        """Return the sender of `request`. An invalid session or user header raises a 400."""
        session_name = request.headers.get(SESSION_HEADER, "")
        _check_name(SESSION_HEADER, session_name)
        user_names = request.headers.getlist(USER_HEADER)
        # Ignoring an empty or a second value could give two users the same owner.
        if len(user_names) > 1 or "" in user_names:
            raise ProxyError(400, f"{USER_HEADER} must have exactly one non-empty value")
        _check_name(USER_HEADER, "".join(user_names))
        credentials = _extract_credentials(request)
        user_name, thread = "".join(user_names), identify_thread(request.headers)
        owner_key = hash_account(
            SINGLE_USER_ACCOUNT if self.is_single_user else credentials, user_name
        )
        return Client(
            credentials, hash_account(credentials), owner_key, user_name, session_name, thread
        )


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _parse_host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _check_name(header: str, value: str) -> None:
    if len(value) > MAX_NAME_LENGTH or not (value.isascii() and value.isprintable()):
        message = f"{header} must be at most {MAX_NAME_LENGTH} printable ASCII characters"
        raise ProxyError(400, message)


def _extract_credentials(request: Request) -> list[str]:
    """Return the header and query values that are named like credentials, or else the cookies."""
    query_parameters = parse_qsl(request.scope["query_string"].decode("latin-1"))
    values = {
        _BEARER_PREFIX.sub("", value)
        for name, value in (*request.headers.items(), *query_parameters)
        if _is_credential_name(name)
    }
    return sorted(filter(None, values)) or request.headers.getlist("cookie")


@lru_cache(maxsize=256)
def _is_credential_name(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.fullmatch(name))
