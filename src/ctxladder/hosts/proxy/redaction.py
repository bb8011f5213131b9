"""Removing forgotten messages and texts from a body that is forwarded without a step."""

import json
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ctxladder.api.host import SessionIdentity, SessionStore, StepInput, is_system_message
from ctxladder.core.errors import ArchiveError, ArchiveUnavailableError, InputError
from ctxladder.core.redaction import TextFingerprint
from ctxladder.core.settings import Settings
from ctxladder.formats.api_formats import ApiFormat, ServerSideHistoryError
from ctxladder.formats.chat import read_message
from ctxladder.formats.client_requests import create_system_item, filter_transcripts, has_transcript
from ctxladder.formats.json_values import Json
from ctxladder.formats.redaction import redact_json
from ctxladder.formats.request_frame import RequestFrame, split_request
from ctxladder.hosts.proxy.auth import Client, ProxyError
from ctxladder.hosts.proxy.conversations import ConversationRegistry
from ctxladder.hosts.proxy.request_cache import decode_json

_IDENTIFIER_FIELDS = ("model", "previous_response_id", "conversation", "thread")


class BodyRedactor:
    """Writes no message to the archive, so it works while another process holds the write lock."""

    def __init__(
        self, settings: Settings, store: SessionStore, conversations: ConversationRegistry
    ) -> None:
        self._settings = settings
        self._store = store
        self._conversations = conversations

    def redact_body(
        self, client: Client, api_format: ApiFormat, read_data: Callable[[], bytes]
    ) -> bytes | None:
        """Return the body without what `client` has forgotten, or None if it needs no change.

        `read_data` returns the decompressed body, and is called only if something is forgotten.
        If this raises, the body must not be forwarded.
        """
        if not (identity := self._find_identity_with_deletions(client)):
            return None
        try:
            original = body = decode_json(read_data())
        except InputError as error:
            message = f"{error}, so forgotten text cannot be removed from it"
            raise ProxyError(400, message) from None
        is_fully_redacted = False
        if isinstance(body, dict):
            body, is_fully_redacted = self._redact_request(client, identity, api_format, body)
        if not is_fully_redacted:
            body = _redact_texts(body, self._store.list_fingerprints(identity))
        if _is_transcript_request(api_format, body):
            lines = self._store.load_remaining_lines(identity)
            body = body if lines is None else filter_transcripts(body, lines)
        return None if body == original else json.dumps(body).encode()

    def _find_identity_with_deletions(self, client: Client) -> SessionIdentity | None:
        """Return None if nothing is forgotten, or if a damaged archive has lost that record."""
        if not self._store.exists:
            return None
        conversations, identity = self._conversations, SessionIdentity("")
        try:
            try:
                identity = conversations.create_identity(
                    client, conversations.find_session_name(client)
                )
            except ArchiveUnavailableError:
                raise
            except ArchiveError:
                pass  # a read-only archive without a salt has no owners, but may have texts
            return identity if self._store.has_deletions(identity) else None
        except ArchiveError as error:
            is_unavailable = isinstance(error, ArchiveUnavailableError)
            if is_unavailable or conversations.has_cached_deletions(client):
                raise
            return None

    def _redact_request(
        self, client: Client, identity: SessionIdentity, api_format: ApiFormat, body: Json
    ) -> tuple[Json, bool]:
        """`_redact_history`, but it first separates a named session's history from its frame."""
        frame, field_name = RequestFrame(), api_format.history_field
        if client.session_name:
            with suppress(InputError, ServerSideHistoryError):
                inner_body, frame = split_request(body, api_format, is_named=True)
        if not (frame.boundary or frame.is_auxiliary):
            return self._redact_history(client, identity, api_format, body)
        prefix_index = len(list(takewhile(is_system_message, inner_body[field_name])))
        items = [item for item in inner_body[field_name] if item is not frame.boundary]
        redacted, is_complete = self._redact_history(
            client, identity, api_format, inner_body | {field_name: items}
        )
        new_items, prefix = redacted[field_name], self._store.redact_copies(identity, frame.prefix)
        if (new_items, prefix) == (items, list(frame.prefix)) and not frame.has_superseded_items:
            return body, is_complete
        messages = [*new_items[:prefix_index], *prefix, *new_items[prefix_index:]]
        restored = replace(frame, prefix=prefix).restore_request(
            {"messages": messages}, prefix_index
        )
        return body | {field_name: api_format.write_request(restored)[field_name]}, is_complete

    def _redact_history(
        self, client: Client, identity: SessionIdentity, api_format: ApiFormat, body: Json
    ) -> tuple[Json, bool]:
        """Return `body` with its history redacted, and whether all of it could be read."""
        try:
            items = api_format.read_items(body)
        except (InputError, ServerSideHistoryError):
            return body, False
        if not items:
            return body, False
        # A message that the engine returns unchanged substitutes for each unreadable item.
        readable_items, unreadable_items = [], {}
        for item in items:
            if not _is_readable(api_format, item):
                unreadable_items[item_id := secrets.token_hex(16)] = item
                item = {"role": "user", "content": "?", "id": item_id}
            readable_items.append(item)
        if not client.session_name:
            data = json.dumps({api_format.history_field: readable_items}).encode()
            chain = self._conversations.read_request(client, api_format, data).chain
            name = self._conversations.find_session_name(client, chain)
            identity = self._conversations.create_identity(client, name)
        messages = [message for message, _ in api_format.iter_messages(readable_items)]
        session = self._store.create_session(identity, self._settings)
        # These fields determine which thinking blocks an edit invalidates.
        fields = {"model": str(body.get("model", "")), "thinking": body.get("thinking")}
        redacted = session.redact_request(StepInput(fields | {"messages": messages}))
        if redacted is None:  # also the result if the archive has just become unreadable
            if self._store.has_deletions(identity):
                raise ArchiveError("the record of deletions could not be read")
        elif redacted["messages"] != messages:
            new_items = api_format.write_request(redacted)[api_format.history_field]
            new_items = [unreadable_items.get(str(item.get("id")), item) for item in new_items]
            body = body | {api_format.history_field: new_items}
        return body, not unreadable_items and _has_whole_history(api_format, body)


def _is_transcript_request(api_format: ApiFormat, body: Any) -> bool:
    items = body.get(api_format.history_field) if isinstance(body, dict) else None
    if not isinstance(items, list):
        return False
    return has_transcript([create_system_item(body), *items[:1]])


def _is_readable(api_format: ApiFormat, item: Any) -> bool:
    with suppress(InputError, ServerSideHistoryError):
        [(message, _)] = api_format.iter_messages([item])
        read_message(message, "an item")
        return True
    return False


def _has_whole_history(api_format: ApiFormat, body: Json) -> bool:
    with suppress(ServerSideHistoryError):
        api_format.read_fields(body)
        return True
    return False


def _redact_texts(body: Any, fingerprints: Collection[TextFingerprint]) -> Any:
    if not fingerprints:
        return body
    if not isinstance(body, dict):
        return redact_json(body, fingerprints)
    # As a whole, `redact_json` would take the Responses `input` for a tool call's arguments.
    return {
        name: value if name in _IDENTIFIER_FIELDS else redact_json(value, fingerprints)
        for name, value in body.items()
    }
