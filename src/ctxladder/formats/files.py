"""Conversation files: a request body, a message list, JSON Lines, or a client log."""

import codecs
import gzip
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ctxladder.core.errors import InputError
from ctxladder.formats.api_formats import RESPONSES_FORMAT
from ctxladder.formats.compression import detect_compression, open_decompressed
from ctxladder.formats.conversion import has_item_groups, read_responses_request
from ctxladder.formats.detection import HistoryScanner, reject_unsupported_body
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs import NoConversationError, create_log_reader, read_log
from ctxladder.formats.logs.dsh import resolve_log_path
from ctxladder.formats.logs.gemini_cli import read_project_directory
from ctxladder.formats.logs.metadata import LogMetadata
from ctxladder.formats.logs.opencode_database import export_session, split_session_name

MAX_FILE_BYTES = 512 * 2**20  # after decompression
_CHUNK_BYTES = 2**20
_NON_WHITESPACE = re.compile(r"\S")
_UNSAFE_CHARACTERS = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class Document:
    """A conversation read from a file, with its original shape and any parser warning."""

    name: str
    body: Json  # always has "messages"
    shape: str  # "body", "list" or "lines"
    warning: str = ""
    is_responses: bool = False  # `body` was converted from OpenAI Responses
    log: LogMetadata | None = None  # None unless the file is a client's log

    @contextmanager
    def prefix_errors_with_name(self) -> Iterator[None]:
        """Prefix the document's name to any `InputError` raised in the `with` block."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    def serialize_body(self, body: Json) -> str:
        """Serialize `body` in the same shape as this document."""
        if self.is_responses:
            body = RESPONSES_FORMAT.write_request(body)
        history = body["input" if self.is_responses else "messages"]
        if self.shape == "lines":
            return "\n".join(map(format_json_line, history))
        return format_json_line(body if self.shape == "body" else history)


def format_json_line(value: Any) -> str:
    """Serialize `value` as one line of JSON.

    Non-ASCII text is kept, except unpaired surrogates, line separators and terminal control
    characters, which are escaped.
    """
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def read_document(path: str) -> Document:
    """Read the conversation at `path`: a file, `-` for standard input, or a client's session.

    A session is a dsh session id, or `DATABASE#ID` for OpenCode. Raises `InputError` if it cannot
    be read or parsed, and its subclass `NoConversationError` if it has no messages.
    """
    name = "standard input" if path == "-" else path
    try:
        if path != "-" and (session := split_session_name(path)):
            return _build_document(name, [export_session(*session, MAX_FILE_BYTES)])
        if path != "-" and (log_path := resolve_log_path(path)) != Path(path):
            name = path = str(log_path)
        document = _build_document(name, _parse_json_values(_read_text(path)))
        if document.log and document.log.client == "gemini" and path != "-":
            document.log.project_directory = read_project_directory(Path(path))
        return document
    except NoConversationError as error:
        raise NoConversationError(f"{name}: {error}") from None
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{name}: not JSON at {location}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: byte {error.start} is not UTF-8; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{name}: nested too deeply") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _read_text(path: str) -> str:
    with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
        _check_size(0 if path == "-" else Path(path).stat().st_size)
        data = b"".join(_iter_chunks(file))
    if encoding := detect_compression(data):
        data = _decompress(data, encoding)
    # Decode incrementally: a log that is being written may end inside a multibyte character.
    return codecs.getincrementaldecoder(json.detect_encoding(data))("surrogatepass").decode(data)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


def _iter_chunks(stream: BinaryIO | gzip.GzipFile) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(_CHUNK_BYTES):
        _check_size(size := size + len(chunk))
        yield chunk


def _decompress(data: bytes, encoding: str) -> bytes:
    """Decompress `data`, checking the size first so that a decompression bomb uses no memory."""
    with open_decompressed(data, encoding) as stream:
        size = sum(map(len, _iter_chunks(stream)))
    with open_decompressed(data, encoding) as stream:
        return stream.read(size)


def _parse_json_values(text: str) -> list[Any]:
    """Parse consecutive JSON values, which may span lines.

    A truncated last line is ignored if the preceding values are a client log.
    """
    decoder, end = json.JSONDecoder(), 0
    values: list[Any] = []
    while match := _NON_WHITESPACE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError:
            if not _is_truncated_last_line(text[match.start() :]) or not create_log_reader(values):
                raise
            break
        values.append(value)
    return values


def _is_truncated_last_line(remainder: str) -> bool:
    line, newline, following_text = remainder.partition("\n")
    return not following_text.strip() and not (newline and line.rstrip().endswith("}"))


def _is_item_list(records: list[Any]) -> bool:
    """Return False for an unknown log, whose records also have `type`, and for an export."""
    has_message = any(isinstance(record, dict) and "role" in record for record in records)
    return has_message and not has_item_groups(records)


def _build_responses_document(name: str, body: Json, shape: str) -> Document:
    return Document(name, dict(read_responses_request(body).body), shape, is_responses=True)


def _build_document(name: str, values: list[Any]) -> Document:
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if reader := create_log_reader(records):
        conversation, warning = read_log(reader, records)
        return Document(name, conversation, "body", warning, log=reader.metadata)
    reject_unsupported_body(values[0] if values else None)
    if HistoryScanner().has_responses_items(records) and _is_item_list(records):
        shape = "lines" if records is values else "list"
        return _build_responses_document(name, {"input": records}, shape)
    match values:
        case [{"input": list() | str()} as body] if "messages" not in body:
            return _build_responses_document(name, body, "body")
        case [{"messages": [_, *_]} as body]:
            HistoryScanner().has_responses_items(body["messages"])  # rejects unsupported formats
            return Document(name, body, "body")
        case [[_, *_] as messages]:
            return Document(name, {"messages": messages}, "list")
        case [{"role": _}, *_]:
            return Document(name, {"messages": values}, "lines")
        case [{"messages": _}, _, *_]:
            raise InputError(f"contains {len(values)} requests; expected one conversation")
    raise NoConversationError(
        'no messages: expected {"messages": [...]}, a list, one message per line,'
        " or a log of Claude Code, Codex, dsh, Gemini CLI, OpenCode or pi"
    )
