"""All that the engine holds in memory about a session. It is a cache of the archive."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from ctxladder.archive.base import (
    ROOT_HASH,
    Archive,
    ConflictError,
    NewPlan,
    PlanKey,
    SessionChanges,
    SessionRecord,
    StoredMessage,
    find_newest_plan,
)
from ctxladder.archive.branch import Branch
from ctxladder.core.budget_calculator import Calibration
from ctxladder.core.errors import ArchiveError
from ctxladder.core.messages import Role, hash_prefix
from ctxladder.core.pins import Pin
from ctxladder.core.report import CompactionReport
from ctxladder.core.view import Context, View
from ctxladder.engine.deletion import require_session
from ctxladder.engine.extraction_cache import ExtractionCache
from ctxladder.engine.history import HistoryResolver
from ctxladder.engine.lineage import SessionIdentity, check_owner, inherit_plans, open_session
from ctxladder.engine.log import MessageLoader, MessageLog
from ctxladder.engine.redactor import Redactor
from ctxladder.engine.render import compute_aliases
from ctxladder.engine.request import OmissionError, Request, parse_conversation
from ctxladder.formats.chat import ChatMessage
from ctxladder.formats.redaction import redact_message

MUTABLE_SUFFIX_LENGTH = 2  # how many messages at the end of a request a client may rewrite


class SessionState:
    """A session's record, log, plans, pins and view. A new instance reaches the same state.

    Every commit compares and swaps the session's revision, and raises `ConflictError` if another
    writer came first. The caller then syncs again.
    """

    def __init__(self, archive: Archive, identity: SessionIdentity) -> None:
        self.archive = archive
        self.identity = identity
        self.record = SessionRecord()
        self.redactor = Redactor()
        self.sync_count = 0  # changes whenever the log may have changed
        self.deletion_count = 0  # changes whenever text that was in memory may have been deleted
        self._aliased_deletion_count = 0  # `deletion_count` when aliases were last saved
        self.extraction_cache = ExtractionCache()
        self._is_record_valid = False
        self._has_had_pins: bool | None = None
        self._branch = Branch(archive, 0, [])  # used when the stored head is not in the log
        self.evict_messages()

    @property
    def log(self) -> MessageLog:
        return self.history.log

    @property
    def has_stale_aliases(self) -> bool:
        """Whether the alias of a placeholder may still lead to an equal one on another branch."""
        is_outdated = self._aliased_deletion_count != self.deletion_count
        return is_outdated and bool(self.log.forgotten_indexes)

    def evict_messages(self) -> None:
        """Drop the messages and the view from memory. The next sync reads them again."""
        self.extraction_cache.stop_prefetch()
        self.extraction_cache = ExtractionCache()
        log = MessageLog(MessageLoader(self.archive, self.record.id, self.redactor))
        on_truncate = self.extraction_cache.invalidate_from
        self.history = HistoryResolver(log, self.identity.hash_seed, on_truncate)
        self.plan: PlanKey | None = None  # the newest that applies to the log
        self._view = View()
        self._plans: list[PlanKey] | None = None
        self._context, self._context_rewrite_count = Context(log, self._view), log.rewrite_count
        self.sync_count += 1

    def sync_request(self, request: Request, compute_policy_hash: Callable[[], bytes]) -> Context:
        """Make the log match `request`, and return it with the stored view that applies."""
        omitted_prefix = request.omitted_prefix
        try:
            self._update_record(open_session(self.archive, self.identity))
            self._resolve_history(request)
            is_empty = not self.record.message_count
            if is_empty and inherit_plans(
                self.archive, self.record, self.history, compute_policy_hash
            ):
                history = self.history
                self._update_record(open_session(self.archive, self.identity))
                if self.history is not history:
                    raise ConflictError("text was forgotten while the session was being forked")
            self._select_view()
        except (ArchiveError, ConflictError) as error:
            self._is_record_valid = False
            if omitted_prefix and isinstance(error, ArchiveError):
                raise OmissionError from error
            raise
        if omitted_prefix and omitted_prefix.hides_visible_message(self._view):
            raise OmissionError
        self.history.evict_messages(self._view.cut)
        return self._update_context()

    def resolve_read_only(self, request: Request) -> Context | None:
        """Return the originals of `request` without what is forgotten, and write nothing.

        Returns None if the session has forgotten nothing. Use it on a new instance.
        """
        archive, identity = self.archive, self.identity
        names = filter(None, (identity.name, identity.parent))
        records = filter(None, map(archive.load_session, names))
        self._update_record(next(records, identity.create_record()))
        if not self.redactor.has_deletions:
            return None
        self._resolve_history(request)
        return Context(self.log, View())

    def is_current(self, sync_count: int) -> bool:
        """Return whether neither this state nor the archive has changed since `sync_count`."""
        stored = self.archive.load_session(self.identity.name)
        return sync_count == self.sync_count and stored == self.record

    def get_cached_view(self, prefix_hashes: Sequence[bytes]) -> View:
        """Return the view that a history will probably have. `sync_request` verifies it."""
        if self.plan and self.plan.applies_to(prefix_hashes):
            return self._view
        with suppress(ArchiveError, ConflictError):
            record = self.archive.load_session(self.identity.name)
            plans = self.archive.list_plans(record.id) if record else []
            if plan := find_newest_plan(plans, prefix_hashes):
                return self.archive.load_view(plan.id)
        return View()

    def require_record(self) -> SessionRecord:
        """Return the stored record. Raises `InputError` if there is none, or it is another owner's.

        After a session is deleted, another owner may create one with the same name.
        """
        record = require_session(self.archive, self.identity.name)
        check_owner(self.identity, record.owner)
        return record

    def load_branch(self, record: SessionRecord | None = None) -> Branch:
        """Return the branch that ends at the head of `record`, by default the stored record."""
        record = record or self.require_record()
        log, count = self.log, record.message_count
        is_log = record.id == self.record.id and count == len(log)
        if is_log and log.has_hash(count - 1, record.head_hash):
            return Branch(self.archive, record.id, log.prefix_hashes)
        cached = self._branch.prefix_hashes if self._branch.session_id == record.id else []
        if not cached or cached[-1] != record.head_hash:
            known = list(cached)
            start = len(known) - 1 if 0 < len(known) < count else 0  # usually it has only grown
            newer = self.archive.read_branch(record.id, record.head_hash, start)
            if start and newer[:1] != known[-1:]:
                start, newer = 0, self.archive.read_branch(record.id, record.head_hash)
            self._branch = Branch(self.archive, record.id, known[:start] + newer)
        return self._branch

    def list_pins(self) -> list[Pin]:
        if self._has_had_pins is None:  # most sessions never do, which saves a query at each step
            self._has_had_pins = bool(self.archive.map_pins_to_last_plan(self.record.id))
        hashes = self.log.prefix_hashes
        return self.archive.list_pins(self.record.id, hashes) if self._has_had_pins else []

    def save_messages(self, calibration: Calibration) -> None:
        """Archive the new messages of the log, and make it the session's current branch."""
        log, record = self.log, self.record
        hashes, start = log.prefix_hashes, log.stored_count
        head_hash = hashes[-1] if hashes else ROOT_HASH
        if (head_hash, calibration) != (record.head_hash, record.calibration):
            parent_hash = hashes[start - 1] if start else ROOT_HASH
            messages = _to_stored(log[start:], hashes[start:], parent_hash, start)
            self._commit(SessionChanges(record.id, head_hash, len(log), calibration, messages))
            log.stored_count = len(log)

    def save_plan(
        self, context: Context, policy_hash: bytes, report: CompactionReport | None
    ) -> None:
        record, hashes = self.record, self.log.prefix_hashes
        index = max(self._find_anchor_index(), context.view.max_referenced_index)
        key = PlanKey(index, 0, hashes[index], policy_hash, hashes[-1])
        plan = NewPlan(key, context.view, report, compute_aliases(context, self.history))
        head = record.head_hash, record.message_count, record.calibration
        self._commit(SessionChanges(record.id, *head, plan=plan))
        plans, self._plans, self._aliased_deletion_count = self._plans, None, self.deletion_count
        if plans is not None:  # the commit added only this plan, so earlier keys are not reread
            earlier_plans = plans[: bisect_left(plans, index, key=lambda each: each.anchor_index)]
            self._plans = earlier_plans + self.archive.list_plans(record.id, index)

    def append_messages(self, request: Request) -> bool:
        """Archive messages that follow the stored head, without loading the history.

        Returns False, and does nothing, if `request` holds a whole history instead.
        """
        record = self.archive.load_session(self.identity.name)
        if not record or not record.message_count or self._is_history(record, request):
            return False
        check_owner(self.identity, record.owner)
        self._update_record(record)
        redactor, inputs = self.redactor, parse_conversation(request)
        _, *hashes = accumulate(inputs, hash_prefix, initial=record.head_hash)
        messages = [redact_message(message, redactor.fingerprints) for message in inputs]
        redactor.find_forgotten(
            self.archive, record, messages, hashes, 0, hashes, is_whole_history=False
        )
        messages = list(map(redactor.replace_if_forgotten, hashes, messages))
        stored = _to_stored(messages, hashes, record.head_hash, record.message_count)
        head = [record.head_hash, *hashes][-1], record.message_count + len(hashes)
        self._commit(SessionChanges(record.id, *head, record.calibration, stored))
        return True

    def _update_record(self, record: SessionRecord) -> None:
        """Discard whatever another writer has made stale."""
        previous = self.record
        if self._is_record_valid and record == previous:
            return
        is_deletion = (record.id, record.deletion_revision) != (
            previous.id,
            previous.deletion_revision,
        )
        must_evict = is_deletion or not self._is_record_valid
        redactor = Redactor() if must_evict else self.redactor
        fingerprints, self._is_record_valid = redactor.fingerprints, False
        redactor.load_deletions(self.archive, record)
        self.record, self.redactor, self._plans = record, redactor, None
        self._has_had_pins = None
        self.deletion_count += is_deletion
        if must_evict or redactor.fingerprints != fingerprints:
            self.evict_messages()
        self._is_record_valid = True

    def _resolve_history(self, request: Request) -> None:
        self.sync_count += 1
        self.history.resolve_inputs(request, self.record)
        log = self.log
        hashes = log.prefix_hashes
        log.stored_count = self.archive.count_stored(self.record.id, hashes, log.stored_count)
        client_cut = self.history.client_cut  # a client repeats some messages after its summary
        located_hashes = (hashes[index] for index in log.forgotten_indexes if index >= client_cut)
        for index in self.redactor.find_forgotten(
            self.archive, self.record, log, hashes, log.stored_count, located_hashes
        ):
            log.set_message(index, hashes[index], log[index])

    def _select_view(self) -> None:
        if self._plans is None:
            self._plans = self.archive.list_plans(self.record.id)
        plan = find_newest_plan(self._plans, self.log.prefix_hashes)
        if plan != self.plan:
            self._view = self.archive.load_view(plan.id) if plan else View()
            self.plan = plan

    def _update_context(self) -> Context:
        log, context = self.log, self._context
        has_only_grown = log.rewrite_count == self._context_rewrite_count
        is_extensible = has_only_grown and context.view is self._view
        self._context = context.extend_to_end() if is_extensible else Context(log, self._view)
        self._context_rewrite_count = log.rewrite_count
        return self._context

    def _commit(self, changes: SessionChanges) -> None:
        if occurrences := self.redactor.unsaved_occurrences:
            changes = replace(changes, occurrences=occurrences.values())
        revision = self.archive.commit_changes(changes, self.record.revision)
        self.redactor.mark_saved()
        self.record = replace(
            self.record,
            head_hash=changes.head_hash,
            message_count=changes.message_count,
            calibration=changes.calibration,
            revision=revision,
        )

    def _find_anchor_index(self) -> int:
        """Return the log index under which to store a plan.

        It is the latest assistant message among the last MUTABLE_SUFFIX_LENGTH messages, or else
        the index before them, because a client may rewrite the messages after it.
        """
        log = self.log
        suffix = range(len(log) - 1, max(0, len(log) - 1 - MUTABLE_SUFFIX_LENGTH), -1)
        return next((index for index in suffix if log[index].role is Role.ASSISTANT), suffix.stop)

    def _is_history(self, record: SessionRecord, request: Request) -> bool:
        """A history starts as the session or its output does. A single message may be a repeat."""
        first_messages = parse_conversation(replace(request, messages=request.messages[:1]))
        hashes = [hash_prefix(self.identity.hash_seed, message) for message in first_messages]
        if self.archive.count_stored(record.id, hashes):
            return len(request.messages) > 1 or record.message_count == 1
        aliases = self.archive.find_aliases(record.owner, hashes).values()
        return any(alias.session_id == record.id for rows in aliases for alias in rows)


def _to_stored(
    messages: Sequence[ChatMessage], hashes: Sequence[bytes], parent_hash: bytes, start: int
) -> list[StoredMessage]:
    parent_hashes, now = [parent_hash, *hashes], time.time()
    return [
        StoredMessage(hashes[offset], parent_hashes[offset], start + offset, now, message.raw)
        for offset, message in enumerate(messages)
    ]
