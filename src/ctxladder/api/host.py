"""The supported interface for hosts: dsh, the proxy, the framework adapters and MCP.

A host translates between its own protocol and these classes. It imports nothing from `engine`,
`recall` or `archive`; the types that it needs from there are exported here.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from ctxladder.api.back_ends import ArchiveCopy, copy_to_postgres, create_archive
from ctxladder.api.catalog import SessionCatalog
from ctxladder.api.session import Session, await_future
from ctxladder.api.session_archive import SessionArchive
from ctxladder.api.session_cache import SessionCache
from ctxladder.api.summarizers import CoroutineRunner, get_running_loop, submit_in_thread
from ctxladder.archive.base import (
    ROOT_HASH,
    Archive,
    SessionChanges,
    SessionOrigin,
    SessionOverview,
)
from ctxladder.core.errors import ArchiveError, InputError
from ctxladder.core.messages import format_reference
from ctxladder.core.redaction import TextFingerprint
from ctxladder.core.report import CompactionReport
from ctxladder.core.settings import Settings
from ctxladder.core.view import Context, ExternalCompaction, View
from ctxladder.engine import client_compaction, deletion, lineage, owners
from ctxladder.engine.deletion import (
    MESSAGE_ID_KEY,
    THREAD_KEY,
    DeletionReport,
    SessionMatches,
    format_thread_key,
)
from ctxladder.engine.expiry import RetentionSweeper
from ctxladder.engine.handles import resolve_handle
from ctxladder.engine.lineage import SessionIdentity
from ctxladder.engine.measurement import Usage, create_forecast, create_pricing
from ctxladder.engine.origins import update_origin
from ctxladder.engine.owners import SINGLE_USER_ACCOUNT, format_owner_name, hash_account
from ctxladder.engine.redactor import Redactor, load_fingerprints
from ctxladder.engine.request import (
    OmissionError,
    OmittedPrefix,
    RequestParser,
    is_system_message,
    parse_conversation,
)
from ctxladder.engine.session_matching import find_continued_session
from ctxladder.engine.state import SessionState
from ctxladder.engine.step import MAX_CONSECUTIVE_RECOVERIES, Engine, PendingStep
from ctxladder.engine.step_types import StepInput, StepOptions, StepResult
from ctxladder.engine.summaries import CircuitBreaker, Summarizer, SummaryCall, is_retryable_status
from ctxladder.engine.usage_sharing import load_usage, save_usage_later
from ctxladder.formats.json_values import Json
from ctxladder.recall.tools import (
    ARCHIVE_TOOLS,
    ERROR_PREFIX,
    Tool,
    list_archive_tools,
    list_enabled_tools,
)

__all__ = [
    "ARCHIVE_TOOLS",
    "ERROR_PREFIX",
    "MAX_CONSECUTIVE_RECOVERIES",
    "MESSAGE_ID_KEY",
    "SINGLE_USER_ACCOUNT",
    "THREAD_KEY",
    "CircuitBreaker",
    "CoroutineRunner",
    "DeletionReport",
    "HostSession",
    "OmissionError",
    "OmittedPrefix",
    "PendingStep",
    "RequestParser",
    "SessionArchive",
    "SessionCache",
    "SessionIdentity",
    "SessionMatches",
    "SessionOverview",
    "SessionStore",
    "StepInput",
    "StepOptions",
    "StepResult",
    "Summarizer",
    "SummaryCall",
    "Tool",
    "Usage",
    "await_future",
    "create_forecast",
    "create_pricing",
    "format_owner_name",
    "format_thread_key",
    "get_running_loop",
    "hash_account",
    "is_retryable_status",
    "is_system_message",
    "list_archive_tools",
    "list_enabled_tools",
    "parse_conversation",
    "submit_in_thread",
]


class HostSession(Session):
    """A `Session` with the operations that hosts need. Get one from `SessionStore`.

    A method that takes messages accepts an `OmittedPrefix`, and raises `OmissionError` if the
    call must be repeated with the whole history. Step only while `settings.enabled` is true.
    """

    # The reports, after the session id and revision that they were read at.
    _compactions: tuple[tuple[int, int], list[CompactionReport]] = ((0, 0), [])

    # The arguments of the last `record_origin`, after the session id that they were stored for.
    _recorded_origin = (0, SessionOrigin())

    @property
    def has_cached_deletions(self) -> bool:
        """Whether anything was forgotten as of the last sync. It does not read the archive."""
        return self._state.redactor.has_deletions

    def update_identity(self, identity: SessionIdentity) -> None:
        """Add the owner and parent of `identity`. The next step verifies and stores them."""
        current = self._state.identity
        owner, parent = identity.owner or current.owner, identity.parent or current.parent
        if current.owner not in (None, owner):
            raise InputError(f"the session {self.name!r} belongs to another owner")
        self._state.identity = replace(current, owner=owner, parent=parent)

    def record_origin(self, client: str = "", project_directory: str = "") -> None:
        """Store where the session runs, for listings. An empty argument keeps the stored value.

        Call it after a step. It is free if nothing has changed, and ignores an archive failure.
        """
        recorded = self._state.record.id, SessionOrigin(client, project_directory)
        if recorded != self._recorded_origin:
            with suppress(ArchiveError):
                update_origin(self._archive, *recorded)
                self._recorded_origin = recorded

    def record_client_compaction(self, boundary: Json) -> ExternalCompaction | None:
        """Make a history that starts with the message `boundary` continue the current branch.

        Call it before each step with such a history, and pass the result in `StepOptions`.
        """
        with self._lock:
            return client_compaction.record_boundary(self._archive, self._state.identity, boundary)

    def get_log_head(self) -> tuple[int, bytes | None]:
        """Return the message count and the last prefix hash of the last step, for its `Usage`."""
        hashes = self._state.log.prefix_hashes
        return len(hashes), hashes[-1] if hashes else None

    def share_usage(self, usage: Usage) -> None:
        """Store `usage` in the background, for another process that serves the next request."""
        save_usage_later(self._archive, self.name, usage)

    def load_shared_usage(self) -> Usage | None:
        """Return what any process last gave to `share_usage`, if the archive can be read."""
        return load_usage(self._archive, self.name)

    def run_step(self, step_input: StepInput) -> StepResult:
        """Run a whole step, after any earlier step of this session. Raises as `prepare` does."""
        return self._run_step(step_input)

    async def arun_step(self, step_input: StepInput) -> StepResult:
        """`run_step` for asyncio. It holds a worker thread only while it computes."""
        return await self._arun_step(step_input)

    def begin_step(self, step_input: StepInput) -> StepResult | PendingStep:
        """Start a step without ever waiting for a summary. The caller keeps steps in order."""
        return self._advance_step(step_input)

    def finish_step(self, pending: PendingStep) -> StepResult | PendingStep:
        """Continue a step once `pending.future` is done, or its timeout has passed."""
        return self._advance_step(pending)

    def measure_request(self, step_input: StepInput) -> tuple[StepResult, Context]:
        """Measure a request under the stored view. It plans nothing; the result has no body."""
        with self._lock:
            return self._engine.measure_request(step_input)

    def redact_request(self, step_input: StepInput) -> Json | None:
        """Return the request, uncompacted, without what is forgotten; None if nothing is.

        It writes nothing. Use it for a request that is forwarded although no step succeeded.
        Raises `ArchiveError` if something may be forgotten and the archive cannot say what.
        """
        with self._lock:
            return self._engine.redact_request(step_input)

    def sync_history(self, messages: Sequence[Any]) -> None:
        """Archive the whole history `messages`, without compacting or indexing it."""
        with self._lock:
            self._engine.archive_messages(StepInput({"messages": messages}), may_append=False)

    def list_compactions(self) -> list[CompactionReport]:
        """Return the reports of the compactions on the current branch, oldest first."""
        with self._lock:
            if not (record := self._archive.load_session(self.name)):
                return []
            if self._compactions[0] != (version := (record.id, record.revision)):
                reports = self._state.load_branch(record).load_reports().values()
                self._compactions = version, list(filter(None, reports))
            return self._compactions[1]

    def get_cached_view(self, prefix_hashes: Sequence[bytes]) -> View:
        """Return the probable view of a history, so that its compacted prefix can be omitted."""
        with self._lock:
            return self._state.get_cached_view(prefix_hashes)

    def evict_messages(self) -> None:
        """Free the memory that the next step can restore. A summary in progress is kept."""
        with self._lock:
            self.last = None
            self._engine.evict_messages()

    def pin_temporarily(self, reference: str) -> int:
        """Put the message at `reference` back in view until the next compaction."""
        return self._pin_message(reference, is_temporary=True)

    def get_deletion_version(self) -> tuple[int, int]:
        """Return a value that changes when stored text is deleted or the archive is replaced."""
        record = self._archive.load_session(self.name)
        return (record.id, record.deletion_revision) if record else (0, 0)

    def get_fingerprints(self) -> list[TextFingerprint]:
        """Return the forgotten texts as of the last sync, without waiting for a step."""
        return self._state.redactor.fingerprints

    def list_deletions(self) -> tuple[list[int], list[TextFingerprint]]:
        """Return the forgotten messages' indexes and the forgotten texts, as of the last sync."""
        with self._lock:
            return sorted(self._state.log.forgotten_indexes), self._state.redactor.fingerprints

    def restore_deletions(
        self, indexes: Iterable[int], fingerprints: Collection[TextFingerprint]
    ) -> None:
        """Apply what `list_deletions` once returned, if the archive has lost it. Sync first."""
        with self._lock:
            known_indexes, known_fingerprints = self.list_deletions()
            if references := list(map(format_reference, set(indexes).difference(known_indexes))):
                deletion.forget_messages(self._archive, self.name, references)
            if missing := set(fingerprints).difference(known_fingerprints):
                record = deletion.require_session(self._archive, self.name)
                deletion.restore_fingerprints(self._archive, record, missing)


class SessionStore:
    """One archive, and the factory for its sessions. Methods raise `ArchiveError` if it fails."""

    def __init__(
        self, settings: Settings, working_directory: str = "", lock_timeout: float | None = None
    ) -> None:
        """`settings` locate the archive; a relative directory is under `working_directory`.

        Nothing is opened yet. `lock_timeout` is how many seconds a write waits for a lock.
        """
        self.runner = CoroutineRunner()
        self._archive: Archive = create_archive(settings, working_directory, lock_timeout)
        self.catalog = SessionCatalog(self._archive)
        self._sweeper = RetentionSweeper(self._archive)

    @property
    def archive(self) -> Archive:
        """The storage itself, for other modules of `api`."""
        return self._archive

    @property
    def path(self) -> Path | None:
        """The archive's file, or None if it is in memory or in PostgreSQL."""
        return self._archive.path

    @property
    def location(self) -> str:
        """The archive's file, or its URL without credentials."""
        return self._archive.location

    @property
    def exists(self) -> bool:
        """False if using the archive would create it."""
        return self._archive.exists

    def apply_retention(self, settings: Settings, in_background: bool = False) -> None:
        """Delete the sessions past `archive_retention_days`, now and then hourly until `close`.

        It does nothing if the setting is unchanged, and logs an archive failure.
        """
        retention_days = settings.archive_retention_days if settings.enabled else 0
        self._sweeper.set_retention(retention_days, in_background)

    def create_session(
        self,
        identity: SessionIdentity,
        settings: Settings,
        *,
        breaker: CircuitBreaker | None = None,
        summarizer: Summarizer | None = None,
        model: str = "",
        has_handles: bool = False,
    ) -> HostSession:
        """Return a new object for a session, without touching the archive.

        `breaker` may be shared by sessions that use the same key. `summarizer` and `model` are
        the defaults of `prepare`. With `has_handles`, references are printed with handles.
        """
        state = SessionState(self._archive, identity)
        engine = Engine(settings, state, breaker or CircuitBreaker(), model, has_handles)
        return HostSession(settings, engine, summarizer, self.runner)

    def create_temporary_session(
        self, identity: SessionIdentity, settings: Settings, source_name: str | None
    ) -> HostSession:
        """Return a session in memory, for one request that must fit and must not be archived.

        It starts with the token calibration of the session `source_name`, plus a margin.
        """
        settings = structs.replace(settings, archive_recall=False)
        store = SessionStore(settings)
        if source := source_name and self.exists and self._archive.load_session(source_name):
            record = lineage.open_session(store.archive, identity)
            changes = SessionChanges(record.id, ROOT_HASH, 0, source.calibration.add_margin())
            store.archive.commit_changes(changes, record.revision)
        return store.create_session(identity, settings)

    def register_session(self, identity: SessionIdentity) -> None:
        """Store a session's owner and parent now. Raises `InputError` if they contradict it."""
        lineage.open_session(self._archive, identity)

    def count_messages(self, name: str) -> int | None:
        """Return the length of a session's current branch, or None if it does not exist."""
        record = self._archive.load_session(name) if self.exists else None
        return record.message_count if record else None

    def open_archive(self, name: str, settings: Settings) -> SessionArchive:
        """Return a reader for a session that does not wait for that session's steps."""
        return SessionArchive(settings, SessionState(self._archive, SessionIdentity(name)))

    def open_handle(
        self, handle: str, settings: Settings, preferred_name: str = ""
    ) -> SessionArchive:
        """Return a reader that stops where `handle` was printed, or raise `InputError`.

        If several sessions have that same history, it reads the session `preferred_name`.
        """
        record = resolve_handle(self._archive, handle, preferred_name)
        state = SessionState(self._archive, SessionIdentity(record.name))
        return SessionArchive(settings, state, record)

    def list_sessions(self) -> list[SessionOverview]:
        """Return all sessions, the most recently used first."""
        return self._archive.list_overviews()

    def derive_owner_seed(self, credential_hash: bytes) -> bytes:
        """Return a `hash_seed` that is safe to store: a slow hash, salted for this archive."""
        return owners.derive_owner_seed(self._archive, credential_hash)

    def create_owner_keys(self, account_hash: bytes, user_name: str) -> list[tuple[str, str]]:
        """Return the host keys by which an operator finds a user of an account. This is slow."""
        return owners.create_owner_keys(self._archive, account_hash, user_name)

    def find_continued_session(
        self, owner: str, prefix_hashes: Sequence[bytes], reply_indexes: Sequence[int]
    ) -> str | None:
        """Return the name of the anonymous session of `owner` that a history continues."""
        return find_continued_session(self._archive, owner, prefix_hashes, reply_indexes)

    def find_fork_parent(
        self, name: str, first_message_id: str, prefix_hashes: Sequence[bytes]
    ) -> str | None:
        """Return the session that a history was forked from, for a host that records no parent.

        Candidates are the other sessions that have `first_message_id` as their `MESSAGE_ID_KEY`.
        """
        sessions = self._archive.find_sessions_by_host_key(MESSAGE_ID_KEY, first_message_id)
        relatives = [session for session in sessions if session.name != name]
        parent = lineage.find_fork_parent(self._archive, relatives, prefix_hashes)
        return parent.name if parent else None

    def add_host_key(self, name: str, kind: str, key: str) -> None:
        """Record one of the host's own identifiers for an existing session."""
        self._archive.add_host_key(deletion.require_session(self._archive, name).id, kind, key)

    def list_host_keys(self, kind: str) -> dict[int, list[str]]:
        """Return the keys of one kind, by the session ids that `delete_sessions` takes."""
        return self._archive.list_host_keys(kind)

    def delete_sessions(self, session_ids: Iterable[int]) -> None:
        """Delete sessions that the host has deleted too. This leaves no tombstone."""
        deletion.delete_sessions(self._archive, session_ids)

    def get_tombstone_time(self, key: str) -> float:
        """Return when the session with this name or `MESSAGE_ID_KEY` was forgotten, or 0."""
        return self._archive.get_tombstone_time(key)

    def add_tombstone(self, key: str, deleted_at: float) -> None:
        """Mark a session as forgotten at the Unix time `deleted_at`, as its parent was."""
        self._archive.add_tombstone(key, deleted_at)

    def forget_text(self, text: str, dry_run: bool = False) -> DeletionReport:
        """Redact `text` in every session, present and future."""
        return deletion.forget_text(self._archive, None, text, dry_run)

    def list_fingerprints(self, identity: SessionIdentity) -> list[TextFingerprint]:
        """Return the forgotten texts for a request that cannot be read as a conversation."""
        record = self._archive.load_session(identity.name) or identity.create_record()
        return load_fingerprints(self._archive, record)

    def redact_copies(self, identity: SessionIdentity, messages: Sequence[Json]) -> list[Json]:
        """Return `messages`, which repeat earlier ones, without what is forgotten."""
        return client_compaction.redact_copies(self._archive, identity, messages)

    def load_remaining_lines(self, identity: SessionIdentity) -> set[str] | None:
        """Return the stripped lines of a session's branch, or None if no message is forgotten."""
        return client_compaction.load_remaining_lines(self._archive, identity)

    def has_deletions(self, identity: SessionIdentity) -> bool:
        """Return whether a request may need redaction, so that most need not be parsed.

        An anonymous identity that is not stored covers all its owner's anonymous sessions.
        """
        record = self._archive.load_session(identity.name) or identity.create_record()
        redactor = Redactor()
        redactor.load_deletions(self._archive, record)
        return redactor.has_deletions

    def copy_archive(self, target_url: str) -> ArchiveCopy:
        """Copy this SQLite archive to the empty PostgreSQL archive `target_url`, and verify it."""
        return copy_to_postgres(self._archive, target_url)

    def measure_size(self) -> int:
        """Return the archive's size in bytes."""
        return self._archive.measure_size()

    def check_availability(self) -> None:
        """Open the archive, creating it if needed, and raise `ArchiveError` if a query fails."""
        self._archive.load_session("")

    def check_integrity(self) -> None:
        """Read the whole archive, and raise `ArchiveError` if it is damaged."""
        self._archive.check_integrity()

    def close(self) -> None:
        """Close the archive, and stop the private event loop if there is one."""
        self._sweeper.close()
        self.runner.close()
        self._archive.close()
