"""Readers that convert an agent client's log to a full conversation in OpenAI Chat format."""

from collections.abc import Sequence
from typing import Any, Protocol

from ctxladder.core.errors import InputError
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.claude_code import ClaudeCodeLogReader
from ctxladder.formats.logs.codex import CodexLogReader
from ctxladder.formats.logs.dsh import DshLogReader
from ctxladder.formats.logs.gemini_cli import GeminiCliLogReader
from ctxladder.formats.logs.metadata import LogMetadata
from ctxladder.formats.logs.opencode import OpenCodeLogReader
from ctxladder.formats.logs.pi import PiLogReader
from ctxladder.formats.logs.transcript_builder import AmbiguousRoleError

_RECORD_ERRORS = LookupError, TypeError, AttributeError, AmbiguousRoleError


class NoConversationError(InputError):
    """The input is valid JSON, but it is an empty log or not a conversation."""


class LogReader(Protocol):
    """An incremental parser for one client's log format."""

    client: str  # the name in error messages
    metadata: LogMetadata  # complete after `build_body`

    def read_record(self, record: Json) -> None:
        """Process one `record`, ignoring it if its type is unknown."""

    def has_skipped_content(self, record: Json) -> bool:
        """Return whether `record` has message content that is skipped for its unknown type."""

    def build_body(self) -> Json:
        """Return the request body. Call it once, after the last record."""


def create_log_reader(records: Sequence[Any]) -> LogReader | None:
    """Return a reader for the client that wrote `records`, or None if none is recognized."""
    for record in records:
        match record:
            case {"type": "session", "version": int(), "createdAt": _}:
                return DshLogReader()
            case {"type": "session_meta" | "response_item", "payload": {}} | {
                "record_type": "state"
            }:
                return CodexLogReader()
            case {"type": "user" | "assistant", "message": {"role": _}}:
                return ClaudeCodeLogReader()
            case {"type": "session", "id": str(), "cwd": str()}:
                return PiLogReader()
            case {"sessionId": str(), "projectHash": str()}:
                return GeminiCliLogReader()
            case {"info": {"id": str()}, "messages": [] | [{"info": {}}, *_]}:
                return OpenCodeLogReader()
    return None


def read_log(reader: LogReader, records: Sequence[Any]) -> tuple[Json, str]:
    """Return the request body for `records`, and a warning or "".

    Content of an unknown type causes a warning, not an error, because a corrupt type cannot be
    distinguished from a new one. Raises `InputError` for a malformed record or a log without
    messages.
    """
    skipped_record_numbers = []
    for record_number, record in enumerate(records, 1):
        try:
            reader.read_record(record)
            if reader.has_skipped_content(record):
                skipped_record_numbers.append(record_number)
        except _RECORD_ERRORS as error:
            reason = _describe_error(error)
            raise InputError(
                f"record {record_number} is not a valid {reader.client} record: {reason}"
            ) from None
    try:
        body = {name: value for name, value in reader.build_body().items() if value}
    except _RECORD_ERRORS as error:
        reason = _describe_error(error)
        raise InputError(f"this {reader.client} log has an invalid message: {reason}") from None
    if "messages" not in body:
        raise NoConversationError(f"this {reader.client} log has no messages")
    return body, _format_skipped_warning(skipped_record_numbers) if skipped_record_numbers else ""


def _describe_error(error: Exception) -> str:
    if isinstance(error, AmbiguousRoleError):
        return str(error)
    return f"missing field {error}" if isinstance(error, KeyError) else "a field has the wrong type"


def _format_skipped_warning(record_numbers: Sequence[int]) -> str:
    suffix = f" and {len(record_numbers) - 1:,} more" if len(record_numbers) > 1 else ""
    return (
        f"skipped a message or content block of an unknown type: record {record_numbers[0]}{suffix}"
    )
