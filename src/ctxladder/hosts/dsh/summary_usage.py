"""The usage of a session's summary calls, which the Ladder tab subtracts from its savings."""

import hashlib
import json
import uuid
from contextlib import suppress

from ctxladder.api.host import SessionStore
from ctxladder.core.errors import ArchiveError, InputError
from ctxladder.formats.json_values import Json, dump_json


class SummaryUsageLog:
    """Each call is stored in the archive at once, and in dsh's log with the next checkpoint.

    The archive covers a restart before that checkpoint. dsh's log covers forks and a new archive.
    """

    def __init__(self, session_name: str) -> None:
        self._session_name = session_name
        # The archive lists host keys by kind, so each session has its own kind.
        self._key_kind = f"summary-call:{hashlib.sha256(session_name.encode()).hexdigest()[:16]}"
        self._calls_by_id: dict[str, Json] = {}

    def load_calls(self, store: SessionStore) -> None:
        for keys in store.list_host_keys(self._key_kind).values():
            self._calls_by_id.update({call["id"]: call for call in map(json.loads, keys)})

    def record_call(self, store: SessionStore, model: str, usage: Json) -> None:
        call: Json = {"id": uuid.uuid4().hex, "model": model, "usage": usage}
        self._calls_by_id[call["id"]] = call
        with suppress(ArchiveError, InputError):  # the next checkpoint still stores it
            store.add_host_key(self._session_name, self._key_kind, dump_json(call))

    def list_unlogged_calls(self, logged_calls: list[Json]) -> list[Json]:
        logged_ids = {call.get("id") for call in logged_calls}
        return [call for call in list(self._calls_by_id.values()) if call["id"] not in logged_ids]
