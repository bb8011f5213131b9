"""Archiving the logs of coding agents, as sessions that can be searched."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import closing
from enum import StrEnum
from functools import cached_property
from itertools import accumulate, dropwhile
from pathlib import Path
from typing import NamedTuple

from ctxladder.api.host import SessionStore
from ctxladder.archive.base import Archive, SessionRecord
from ctxladder.archive.branch import Branch
from ctxladder.core.errors import InputError
from ctxladder.core.messages import hash_prefix
from ctxladder.core.settings import Settings
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.engine import deletion, lineage, owners
from ctxladder.engine.deletion import MESSAGE_ID_KEY, THREAD_KEY, format_thread_key
from ctxladder.engine.expiry import SECONDS_PER_DAY
from ctxladder.engine.lineage import SessionIdentity
from ctxladder.engine.proxy_deletions import ProxyDeletions
from ctxladder.engine.redactor import list_text_scopes
from ctxladder.engine.request import is_system_message
from ctxladder.formats.chat import ChatMessage, read_message
from ctxladder.formats.files import Document, read_document
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.discovery import LogSource
from ctxladder.formats.logs.metadata import LogMetadata
from ctxladder.formats.request import read_timestamp
from ctxladder.recall.indexing import update_index

SOURCE_KEY = "import-source"  # the kind of host key that identifies one version of a log
DSH_OWNER = "dsh"
_CLIENT_NAMES = {"claude": "claude-code", "gemini": "gemini-cli"}  # by command, if they differ


class ImportOutcome(StrEnum):
    """What happened to one log."""

    ADDED = "added"
    UPDATED = "updated"
    UNCHANGED = "unchanged"
    LIVE = "live"  # the proxy or the plugin has archived this conversation
    FORGOTTEN = "forgotten"
    EXPIRED = "expired"  # it is older than `archive_retention_days`
    OTHER_OWNER = "other_owner"  # its session belongs to another owner than the requested one


class ImportResult(NamedTuple):
    """The outcome for one log, the number of messages added, and any warning."""

    outcome: ImportOutcome
    message_count: int = 0
    warning: str = ""


class LogImporter:
    """Imports logs for `owner`; by default for the owner that `run` or the dsh plugin uses."""

    def __init__(self, store: SessionStore, settings: Settings, owner: str | None = None) -> None:
        if owner is not None and (not owner or owner != replace_lone_surrogates(owner)):
            raise InputError(f"an owner must be non-empty text, not {owner!r}")
        if not (settings.enabled and settings.archive_recall):
            raise InputError("nothing can be imported while `enabled` or `archive_recall` is off")
        self._store = store
        self._archive: Archive = store.archive
        self._settings = settings
        self._owner = owner
        self._local_owner = ""

    def import_log(self, source: LogSource) -> ImportResult:
        """Archive and index what is new in `source`. Raises `InputError` if it cannot be read."""
        archive, source_key = self._archive, _hash_source(source)
        if archive.exists and (found := archive.find_sessions_by_host_key(SOURCE_KEY, source_key)):
            return self._check_owner(found[0]) or ImportResult(ImportOutcome.UNCHANGED)
        document = read_document(source.name)
        with document.prefix_errors_with_name():
            result = self._import_document(document, source.modified_time)
        return result._replace(warning=result.warning or document.warning)

    @cached_property
    def _proxy_deletions(self) -> ProxyDeletions:
        return ProxyDeletions(self._archive)

    def _import_document(self, document: Document, modified_time: float) -> ImportResult:
        archive, name, log = self._archive, _create_session_name(document), document.log
        messages = document.body["messages"]
        created, updated = _find_time_range(messages, modified_time)
        first_key, previous = _hash_first_message(messages), archive.load_session(name)
        if previous and (refusal := self._check_owner(previous)):
            return refusal
        if outcome := self._find_reason_to_skip(document, previous, first_key, updated):
            return ImportResult(outcome)
        deletions, parsed = self._proxy_deletions, _parse_conversation(messages)
        if deletions.has_forgotten_message(parsed) or (
            not previous and deletions.has_forgotten_opening(parsed)
        ):
            return ImportResult(ImportOutcome.FORGOTTEN)
        client = _CLIENT_NAMES.get(log.client, log.client) if log else ""
        owner = self._owner or (previous and previous.owner) or self._get_default_owner(client)
        keys = [(THREAD_KEY, format_thread_key(name))]
        keys += [(MESSAGE_ID_KEY, first_key)] if first_key else []
        parent = None if previous else self._find_parent(owner, first_key, document)
        identity = SessionIdentity(name, owner, parent, host_keys=tuple(keys))
        stored_count = len(archive.list_hashes(previous.id, "index")) if previous else 0
        if fingerprints := deletions.find_fingerprints(parsed):
            session_record = lineage.open_session(archive, identity)
            deletion.restore_fingerprints(archive, session_record, fingerprints)
        with closing(self._store.create_session(identity, self._settings)) as session:
            session.sync_history(messages)
            session.record_origin(client, log.project_directory if log else "")
        if not (record := archive.load_session(name)):
            return ImportResult(ImportOutcome.FORGOTTEN)
        archive.set_session_times(record.id, created, updated)
        update_index(Branch(archive, record.id, archive.read_branch(record.id, record.head_hash)))
        source_key = _hash_source(LogSource(document.name, modified_time))
        archive.add_host_key(record.id, SOURCE_KEY, source_key)
        if not (added_count := len(archive.list_hashes(record.id, "index")) - stored_count):
            return ImportResult(ImportOutcome.UNCHANGED)
        outcome = ImportOutcome.UPDATED if stored_count else ImportOutcome.ADDED
        return ImportResult(outcome, added_count)

    def _check_owner(self, record: SessionRecord) -> ImportResult | None:
        """Return a refusal if `record` does not belong to the requested owner."""
        if self._owner is None or record.owner in (None, self._owner):
            return None
        warning = f"its session {record.name!r} has the owner {record.owner!r}, not {self._owner!r}"
        return ImportResult(ImportOutcome.OTHER_OWNER, warning=warning)

    def _find_reason_to_skip(
        self, document: Document, previous: SessionRecord | None, first_key: str, updated: float
    ) -> ImportOutcome | None:
        """A live session has its own deletions, which a second copy would not obey."""
        archive, name, log = self._archive, _create_session_name(document), document.log
        if self._is_thread_forgotten(name):
            return ImportOutcome.FORGOTTEN
        if self._find_live_sessions(name):
            return ImportOutcome.LIVE
        if log and log.has_deletions:
            return ImportOutcome.FORGOTTEN
        if not previous:  # it may start with a copy of something that was forgotten
            parent_name = _create_parent_name(log)
            if archive.get_tombstone_time(first_key) or self._is_thread_forgotten(parent_name):
                return ImportOutcome.FORGOTTEN
            # It can inherit deletions only from an imported session that has the same owner.
            owner = self._owner or self._get_default_owner(log.client if log else "")
            relatives = archive.find_sessions_by_host_key(MESSAGE_ID_KEY, first_key)
            relatives += filter(None, [archive.load_session(parent_name)])
            relatives = [each for each in relatives if each.owner != owner]
            if any(
                archive.list_occurrences(each.id)
                or archive.list_fingerprints(list_text_scopes(each))
                for each in (*relatives, *self._find_live_sessions(parent_name))
            ):
                return ImportOutcome.FORGOTTEN
        retention_seconds = self._settings.archive_retention_days * SECONDS_PER_DAY
        if retention_seconds and updated < time.time() - retention_seconds:
            return ImportOutcome.EXPIRED
        if previous and self._is_older_copy(previous, document.body["messages"]):
            return ImportOutcome.UNCHANGED
        return None

    def _is_thread_forgotten(self, name: str) -> bool:
        keys = format_thread_key(name), *_list_plugin_names(name)
        return any(map(self._archive.get_tombstone_time, keys))

    def _find_live_sessions(self, name: str) -> list[SessionRecord]:
        """Return the sessions in which the proxy or the plugin has archived the thread `name`."""
        sessions = self._archive.find_sessions_by_host_key(THREAD_KEY, format_thread_key(name))
        sessions += filter(None, map(self._archive.load_session, _list_plugin_names(name)))
        return [session for session in sessions if session.name != name]

    def _is_older_copy(self, record: SessionRecord, messages: Sequence[Json]) -> bool:
        """Importing such a copy of a log would move the session's head back."""
        hashes = _compute_prefix_hashes(messages)
        is_shorter = len(hashes) < record.message_count
        return is_shorter and self._archive.count_stored(record.id, hashes) == len(hashes)

    def _find_parent(self, owner: str, first_key: str, document: Document) -> str | None:
        """A fork inherits its parent's deletions."""
        archive = self._archive
        relatives = archive.find_sessions_by_host_key(MESSAGE_ID_KEY, first_key)
        if recorded_parent := archive.load_session(_create_parent_name(document.log)):
            relatives = [recorded_parent]
        if not (relatives := [each for each in relatives if each.owner == owner]):
            return None
        hashes = _compute_prefix_hashes(document.body["messages"])
        parent = lineage.find_fork_parent(archive, relatives, hashes)
        return parent.name if parent else None

    def _get_default_owner(self, client: str) -> str:
        if client == "dsh":
            return DSH_OWNER
        if not self._local_owner:
            account_hash = owners.hash_account(owners.SINGLE_USER_ACCOUNT)
            self._local_owner = owners.derive_owner_name(self._archive, account_hash)
        return self._local_owner


def _create_session_name(document: Document) -> str:
    """Return the name that the proxy gives the same thread, without the owner's suffix."""
    if (log := document.log) and log.session_id:
        return _format_thread_name(log.client, log.session_id)
    return f"file-{_hash_text(str(Path(document.name).resolve()))[:12]}"


def _create_parent_name(log: LogMetadata | None) -> str:
    """Return "" for no parent. The id of a Claude Code sub-agent is `PARENT/AGENT`."""
    parent_id = log and (log.parent_id or log.session_id.rpartition("/")[0])
    return _format_thread_name(log.client, parent_id) if log and parent_id else ""


def _format_thread_name(client: str, thread_id: str) -> str:
    name = f"{_CLIENT_NAMES.get(client, client)}-{thread_id.replace('/', '-')}"
    return replace_lone_surrogates(name).replace("\0", "")


def _list_plugin_names(thread_name: str) -> list[str]:
    """The dsh plugin names a session by its id alone."""
    return [thread_name.removeprefix("dsh-")] if thread_name.startswith("dsh-") else []


def _find_time_range(messages: Sequence[Json], default: float) -> tuple[float, float]:
    """Times that are not between 1970 and now are ignored."""
    now = time.time()
    timestamps = (read_timestamp(each) for each in messages if isinstance(each, dict))
    times = [each for each in timestamps if each and 0 < each <= now]
    default = default if 0 < default <= now else now
    return min(times, default=default), max(times, default=default)


def _list_conversation(messages: Sequence[Json]) -> list[Json]:
    return list(dropwhile(is_system_message, messages))


def _parse_conversation(messages: Sequence[Json]) -> list[ChatMessage]:
    return [read_message(each, "a message") for each in _list_conversation(messages)]


def _compute_prefix_hashes(messages: Sequence[Json]) -> list[bytes]:
    return list(accumulate(_parse_conversation(messages), hash_prefix, initial=b""))[1:]


def _hash_first_message(messages: Sequence[Json]) -> str:
    """Return a key that a log shares with the logs that were copied from it, or "".

    Equal text alone is no evidence of a copy, so the key covers the message's time.
    """
    for message in _list_conversation(messages)[:1]:
        digest = read_message(message, "the first message").digest
        if timestamp := read_timestamp(message):
            return f"log:{_hash_text(f'{timestamp} {digest.hex()}')}"
    return ""


def _hash_source(source: LogSource) -> str:
    return _hash_text(f"{Path(source.name).resolve()} {source.modified_time!r}")


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
