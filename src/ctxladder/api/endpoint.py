"""A summarizer function that posts to an OpenAI- or Anthropic-compatible endpoint."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit, urlunsplit

from ctxladder.core.errors import SettingsError, SummaryError
from ctxladder.core.text import truncate_to_line
from ctxladder.engine.summaries import SUMMARY_TIMEOUT_SECONDS, is_retryable_status
from ctxladder.formats.api_formats import (
    ApiName,
    convert_to_dialect,
    detect_dialect,
    flatten_summary_request,
)
from ctxladder.formats.conversion import convert_summary_to_responses, read_responses_request
from ctxladder.formats.json_values import Json, dump_json
from ctxladder.formats.streams import assemble_stream

if TYPE_CHECKING:
    from httpx2 import Request, Response

CONNECT_TIMEOUT_SECONDS = 10
_ROUTES: dict[ApiName, str] = {
    "openai": "/chat/completions",
    "anthropic": "/messages",
    "responses": "/responses",
}


class Endpoint:
    """Pass an instance to `Ladder` as its `summarizer`.

    Args:
        url: A base URL, or that of the whole route.
        api: "openai" (Chat), "responses" or "anthropic". By default the URL decides, and then
            the conversation.
        api_key: Sent in the header that the API expects.

    Raises:
        SettingsError: `url` is not an HTTP or HTTPS URL.
    """

    def __init__(self, url: str, *, api: ApiName | None = None, api_key: str = "") -> None:
        try:
            self._url = urlsplit(url.strip().rstrip("/"))
        except ValueError:
            self._url = urlsplit("")
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise SettingsError("endpoint", "must be a URL that starts with http:// or https://")
        self._api = api or self._infer_api()
        self._api_key = api_key.strip()

    def __call__(self, **body: Any) -> Any:
        """Post the summary request `body` and return the response's JSON."""
        import httpx2  # slow to import

        body.pop("provider", None)
        betas, extra_body = body.pop("betas", None), body.pop("extra_body", {})  # SDK arguments
        body = extra_body | body
        api = self._api or ("responses" if "input" in body else detect_dialect(body)) or "openai"
        headers = self._build_headers(api)
        if betas and api == "anthropic":
            headers["anthropic-beta"] = ",".join(betas)
        with httpx2.Client(headers=headers) as client:
            request = client.build_request(
                "POST", self._build_url(api), json=_convert_request(api, body)
            )
            with guard_summary_request(request):
                response = client.send(request)
        return read_summary_response(response, [self._api_key])

    def _infer_api(self) -> ApiName | None:
        for api, route in _ROUTES.items():
            if self._url.path.endswith(route):
                return api
        return "anthropic" if "anthropic" in f"{self._url.hostname}{self._url.path}" else None

    def _build_url(self, api: ApiName) -> str:
        path = self._url.path
        if not path.endswith(_ROUTES[api]):
            path += ("" if re.search(r"/v\d", path) else "/v1") + _ROUTES[api]
        return urlunsplit(self._url._replace(path=path))

    def _build_headers(self, api: ApiName) -> dict[str, str]:
        key = self._api_key
        if api != "anthropic":
            return {"authorization": f"Bearer {key}"} if key else {}
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})


def _convert_request(api: ApiName, body: Json) -> Json:
    """Return the summary request `body`, which is in any format, in the format of `api`."""
    if api == "responses":
        return body if "input" in body else convert_summary_to_responses(body)
    if "input" in body:
        return flatten_summary_request(api, dict(read_responses_request(body).body))
    return convert_to_dialect(api, body)


@contextmanager
def guard_summary_request(request: "Request") -> Iterator[None]:
    """Set the timeouts of `request`, and convert a failure to send it to `SummaryError`."""
    import httpx2

    timeout = httpx2.Timeout(SUMMARY_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS)
    request.extensions["timeout"] = timeout.as_dict()
    try:
        yield
    except httpx2.HTTPError as error:
        # The error's own text can quote a header, and so a key.
        raise SummaryError(f"{type(error).__name__} from {request.url.host}") from None


def read_summary_response(response: "Response", api_keys: Iterable[str]) -> Any:
    """Return the JSON or streamed reply, or raise a `SummaryError` without any of `api_keys`."""
    text = response.text
    if response.is_success:
        if text.lstrip("\ufeff \t\r\n").startswith(("{", "[", '"')):
            return response.json()
        if not (reply := assemble_stream(text)).get("error"):
            return reply
        text = dump_json(reply["error"])
    for api_key in filter(None, api_keys):
        text = text.replace(api_key, "…")
    reason = f"HTTP {response.status_code}: {truncate_to_line(text, 200)}"
    is_retryable = response.is_success or is_retryable_status(response.status_code)
    raise SummaryError(reason, is_retryable=is_retryable)
