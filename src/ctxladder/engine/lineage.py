"""Owners and forks: recording them, and what a new session inherits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from ctxladder.archive.base import ROOT_HASH, Archive, PlanKey, SessionRecord
from ctxladder.archive.branch import iterate_messages
from ctxladder.core.errors import InputError
from ctxladder.engine.deletion import inherit_deletions
from ctxladder.engine.history import HistoryResolver
from ctxladder.engine.log import MessageLog
from ctxladder.formats.chat import extract_reasoning


@dataclass(frozen=True)
class SessionIdentity:
    """How a caller names a session."""

    name: str
    owner: str | None = None  # None: as stored, or the parent's, or else the session itself
    parent: str | None = None  # the session that it was forked from; ignored if there is none
    hash_seed: bytes = b""  # sessions with different seeds have no prefix hash in common
    is_anonymous: bool = False  # requests are matched to it by content; this needs an `owner`
    host_keys: tuple[tuple[str, str], ...] = ()  # kinds and keys, stored when it is created

    def create_record(self) -> SessionRecord:
        """Return a stand-in for the record of a session that is not stored."""
        return SessionRecord(name=self.name, owner=self.owner, is_anonymous=self.is_anonymous)


def open_session(archive: Archive, identity: SessionIdentity) -> SessionRecord:
    """Return the session's record, after storing whatever `identity` adds to it.

    Raises `InputError` if `identity` contradicts the stored owner or parent.
    """
    record = archive.load_session(identity.name)
    if not (record or identity.parent):  # this needs no lock on other sessions
        record = _create_session(archive, identity)
    if record and _resolve_lineage(archive, identity, record) == (record.owner, None):
        return record
    with archive.create_transaction():
        record = _create_session(archive, identity)
        owner, parent = _resolve_lineage(archive, identity, record)
        if owner != record.owner:
            for session in _list_family(archive, record):
                archive.update_lineage(session.id, owner, session.parent_id)
        if parent:
            archive.update_lineage(record.id, owner, parent.id)
            inherit_deletions(archive, parent, record)
        updated = archive.load_session_by_id(record.id) or record
    if parent and record.message_count:
        archive.purge()
    return updated


def check_owner(identity: SessionIdentity, owner: str | None) -> None:
    """Raise `InputError` if `identity` names an owner other than the stored `owner`."""
    if owner is not None and identity.owner not in (None, owner):
        raise InputError(f"the session {identity.name!r} belongs to another owner")


def inherit_plans(
    archive: Archive,
    session: SessionRecord,
    history: HistoryResolver,
    compute_policy_hash: Callable[[], bytes],
) -> bool:
    """Give an empty session the plans and pins that it may use. Return whether it got any."""
    log, output_source_id = history.log, history.output_source_id
    if not (session.parent_id or output_source_id or session.is_anonymous):
        return False
    shared_hashes = {ROOT_HASH, *log.prefix_hashes}
    with archive.create_transaction(session_id=None if session.parent_id else session.id):
        if archive.list_plans(session.id):
            return False
        source_id, plans = session.parent_id, []
        if source_id:
            pin_ids = archive.copy_pins(source_id, session.id, shared_hashes)
            plans = _select_plans(archive, source_id, log.prefix_hashes, pin_ids)
        elif session.owner and session.is_anonymous:
            source_id, plans = _find_reusable_plans(
                archive, session.owner, log, compute_policy_hash()
            )
        archive.copy_plans(session.id, (plan.id for plan in plans))
        for alias_source_id in filter(None, {source_id, output_source_id}):
            archive.copy_aliases(alias_source_id, session.id, shared_hashes)
        if is_changed := bool(source_id or output_source_id):
            archive.increment_revision(session.id)
    return is_changed


def find_fork_parent(
    archive: Archive, relatives: Sequence[SessionRecord], prefix_hashes: Sequence[bytes]
) -> SessionRecord | None:
    """Return the one of `relatives` that a history was most probably forked from.

    It holds the longest prefix. Among equals, it has forgotten the most, and then is the oldest.
    """

    def rank_session(session: SessionRecord) -> tuple[int, int, int]:
        shared_count = archive.count_stored(session.id, prefix_hashes)
        return shared_count, session.deletion_revision, -session.id

    return max(relatives, key=rank_session, default=None)


def _create_session(archive: Archive, identity: SessionIdentity) -> SessionRecord:
    return archive.create_session(
        identity.name, identity.owner, identity.is_anonymous, identity.host_keys
    )


def _resolve_lineage(
    archive: Archive, identity: SessionIdentity, record: SessionRecord
) -> tuple[str | None, SessionRecord | None]:
    """Return the owner that the session must have, and a parent that is not recorded yet."""
    name = identity.name
    parent = archive.load_session(identity.parent) if identity.parent else None
    if parent and parent.id == record.parent_id:
        parent = None
    elif parent and record.parent_id:
        raise InputError(f"the session {name!r} is not a fork of {parent.name!r}")
    elif parent and parent.id in {each.id for each in _list_family(archive, record)}:
        raise InputError(f"the session {name!r} cannot be a fork of itself or of its own fork")
    owner = record.owner or identity.owner or (parent.owner if parent else None)
    check_owner(identity, owner)
    if parent and parent.owner != owner:
        raise InputError(f"the parent session {parent.name!r} belongs to another owner")
    return owner, parent


def _list_family(archive: Archive, session: SessionRecord) -> list[SessionRecord]:
    """Return the session's oldest ancestor and all its descendants, which have one owner."""
    while parent := session.parent_id and archive.load_session_by_id(session.parent_id):
        session = parent
    return [session, *archive.list_descendants(session.id)]


def _select_plans(
    archive: Archive, source_id: int, prefix_hashes: Sequence[bytes], pin_ids: set[int]
) -> list[PlanKey]:
    """Return the source's plans along a history, from before its first pin outside `pin_ids`.

    A summary may repeat a pin, so no later plan is certain to be free of it.
    """
    # The plans are read first, so that every pin that they can contain is seen.
    plans = [plan for plan in archive.list_plans(source_id) if plan.applies_to(prefix_hashes)]
    last_plan_ids = archive.map_pins_to_last_plan(source_id)
    max_id = min((last_plan_ids[each] for each in last_plan_ids.keys() - pin_ids), default=math.inf)
    return sorted((plan for plan in plans if plan.id <= max_id), key=lambda plan: plan.id)


def _find_reusable_plans(
    archive: Archive, owner: str, log: MessageLog, policy_hash: bytes
) -> tuple[int | None, list[PlanKey]]:
    """Find another session of `owner` whose plans were made from exactly the same inputs."""
    source_id = archive.find_compacted_session(owner, policy_hash, log.prefix_hashes)
    if not source_id:
        return None, []
    occurrences = archive.list_occurrences(source_id)
    forgotten_hashes = {each.prefix_hash for each in occurrences if each.deletion_id}
    hashes = log.prefix_hashes[: archive.count_stored(source_id, log.prefix_hashes)]
    for stored in iterate_messages(archive, source_id, hashes):
        # A prefix hash covers neither of these.
        index, reasoning = stored.log_index, extract_reasoning(stored.raw)
        is_same_deletion = (stored.prefix_hash in forgotten_hashes) == log[index].forgotten
        if not is_same_deletion or (reasoning and reasoning != extract_reasoning(log[index].raw)):
            hashes = hashes[:index]
            break
    plans = _select_plans(archive, source_id, hashes, set())
    return source_id, list(takewhile(lambda plan: plan.policy_hash == policy_hash, plans))
