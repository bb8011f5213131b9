"""Reading the arguments of `Session.prepare` and `Session.prepare_request`, in any format."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctxladder.formats.conversion import ConvertedRequest, has_item_groups, read_responses_request
from ctxladder.formats.detection import HistoryScanner, has_responses_tools, reject_unsupported_body
from ctxladder.formats.json_values import Json


class RequestReader:
    """Converts one session's requests for the engine.

    Its methods raise `InputError` for an unsupported format.
    """

    def __init__(self) -> None:
        self._scanner = HistoryScanner()

    def build_body(
        self,
        history: Sequence[Any],
        tools: Sequence[Any] | None = None,
        reply_tokens: int | None = None,
        model: str | None = None,
    ) -> Json:
        """Return a request body in the format of `history` and `tools`."""
        is_responses = self._scanner.has_responses_items(history) or has_responses_tools(tools)
        if is_responses and isinstance(history, list | tuple) and has_item_groups(history):
            is_responses = False  # the result of `export`, which is already in the engine's form
        limit_field = "max_output_tokens" if is_responses else "max_tokens"
        fields = {"tools": tools, limit_field: reply_tokens, "model": model}
        body: Json = {name: value for name, value in fields.items() if value is not None}
        return body | {"input" if is_responses else "messages": history}

    def read_body(self, body: Mapping[str, Any]) -> ConvertedRequest:
        """Convert `body`. The engine reports one that is not a request in any format."""
        if not isinstance(body, Mapping):
            return ConvertedRequest(body)
        reject_unsupported_body(body)
        history_field = get_history_field(body)
        self._scanner.has_responses_items(body.get(history_field))
        return read_responses_request(body) if history_field == "input" else ConvertedRequest(body)


def get_history_field(body: Mapping[str, Any]) -> str:
    """Return the name of the field of `body` that contains the history."""
    return "input" if "input" in body and "messages" not in body else "messages"


def get_history(body: Mapping[str, Any]) -> list[Json]:
    """Return the messages or OpenAI Responses items of `body`."""
    return list(body[get_history_field(body)])
