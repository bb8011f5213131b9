"""Select and parse the conversations that `ctxladder compare` replays."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from io import BufferedReader
from itertools import islice
from typing import NamedTuple

from ctxladder.cli.runtime import read_input
from ctxladder.cli.warning import warn
from ctxladder.core.errors import InputError
from ctxladder.formats.files import Document, read_document
from ctxladder.formats.logs import NoConversationError
from ctxladder.formats.logs.discovery import (
    LogSource,
    find_installed_logs,
    find_logs,
    get_log_locations,
)
from ctxladder.formats.logs.metadata import RecordedUsage
from ctxladder.formats.request import read_timestamp
from ctxladder.replay.config import ModelConfig, apply_recording, resolve_configs
from ctxladder.replay.recording import NoReplyError, Recording, read_recording
from ctxladder.replay.usage import apply_recorded_usage

DEFAULT_RECENT_COUNT = 10


class Conversation(NamedTuple):
    """One input of a comparison."""

    config: ModelConfig
    name: str
    recording: Recording


def read_documents(paths: Sequence[str], recent_count: int | None) -> list[Document]:
    """Read `paths`; without any, read standard input if it has data, or else the clients' logs.

    `recent_count` limits the conversations from each directory or database, or from the clients.
    """
    if not paths and not _has_standard_input():
        return _read_installed_logs(recent_count or DEFAULT_RECENT_COUNT)
    documents = []
    for path in paths or ["-"]:
        if path == "-" or (sources := find_logs(path)) is None:
            documents.append(read_input(path))
        elif found := list(islice(_iter_documents(sources, include_subagents=True), recent_count)):
            documents += found
        else:
            raise InputError(f"{path}: contains no conversation with an assistant reply")
    return documents


def prepare_conversations(
    documents: Sequence[Document], model: str | None, settings: Mapping[str, object]
) -> list[Conversation]:
    """Parse and price each of `documents`, so that invalid input fails before any policy runs.

    `model` overrides each document's model. If there are several documents, those with no
    assistant reply are skipped.
    """
    models = [model or str(document.body.get("model") or "") for document in documents]
    configs, conversations = resolve_configs(models, settings), []
    for document, file_model, config in zip(documents, models, configs, strict=True):
        with document.prefix_errors_with_name():
            try:
                recording = read_recording(document.body | {"model": config.model})
            except NoReplyError:
                if len(documents) == 1:
                    raise
                warn(f"{document.name} is skipped: it has no assistant reply")
                continue
        if document.log:
            recording = apply_recorded_usage(recording, document.log.requests)
            recording = replace(recording, client=document.log.client)
        own_log = document.log if not model and file_model == config.model else None
        config = apply_recording(config, recording, own_log)
        conversations.append(Conversation(config, document.name, recording))
        if file_model != config.model:
            reason = (
                f"the window or prices of {file_model} are unknown"
                if file_model
                else "it names no model"
            )
            warn(f"{document.name} is billed as {config.model}: {reason}")
    if not conversations:
        raise InputError("nothing to replay: no conversation has an assistant reply")
    return conversations


def _has_standard_input() -> bool:
    if sys.stdin is None or sys.stdin.isatty():
        return False
    stream = sys.stdin.buffer
    return not isinstance(stream, BufferedReader) or bool(stream.peek(1))


def _read_installed_logs(count: int) -> list[Document]:
    documents = list(islice(_iter_documents(find_installed_logs(), include_subagents=False), count))
    if not documents:
        directories = ", ".join(str(directory) for directory, _ in get_log_locations())
        raise InputError(f"found no client's log in {directories}; pass a file or a directory")
    for document in documents:
        warn(f"found {document.name}")
    return documents


def _iter_documents(sources: Sequence[LogSource], include_subagents: bool) -> Iterator[Document]:
    """Yield the valid conversations that have a reply. An invalid one causes only a warning."""
    seen_requests: set[tuple[float, RecordedUsage]] = set()
    for source in sources:
        try:
            document = read_document(source.name)
            is_excluded = document.log and document.log.is_subagent and not include_subagents
            if is_excluded or not _has_reply(document):
                continue
            with document.prefix_errors_with_name():
                read_recording(document.body)
        except NoConversationError:
            continue
        except InputError as error:
            warn(f"skipped {error}")
            continue
        if document.warning:
            warn(f"{document.name}: {document.warning}")
        if _drop_seen_requests(document, seen_requests):
            yield document


def _has_reply(document: Document) -> bool:
    messages = document.body["messages"]
    return any(isinstance(item, dict) and item.get("role") == "assistant" for item in messages)


def _drop_seen_requests(document: Document, seen: set[tuple[float, RecordedUsage]]) -> bool:
    """Drop the leading requests that are in `seen`, and add the rest. Return False if none remain.

    The log of a fork starts with a copy of its parent's requests, which were billed only once.
    """
    if not document.log:
        return True
    messages, requests = document.body["messages"], document.log.requests
    keys = {
        index: (time, request.usage)
        for index, request in enumerate(requests)
        if request.usage
        and not request.is_compaction
        and (time := read_timestamp(messages[request.message_index]))
    }
    first_index = next((index for index, key in keys.items() if key not in seen), None)
    if first_index is not None and first_index > min(keys):
        document.log.requests = requests[first_index:]
    seen.update(keys.values())
    return not keys or first_index is not None
