"""Continuing a session after its client has replaced the history with a summary of its own.

The host puts a boundary message before the new history. That message is archived after the old
history, and its alias then maps every later request to the same branch, as a checkpoint's does.
"""

import time
from collections.abc import Sequence
from contextlib import suppress

from ctxladder.archive.base import (
    Alias,
    Archive,
    ConflictError,
    NewPlan,
    PlanKey,
    SessionChanges,
    SessionRecord,
    StoredMessage,
    find_newest_plan,
)
from ctxladder.archive.branch import iterate_messages, parse_stored
from ctxladder.core.messages import hash_prefix
from ctxladder.core.view import Checkpoint, ExternalCompaction, View
from ctxladder.engine.lineage import SessionIdentity, open_session
from ctxladder.engine.redactor import load_fingerprints
from ctxladder.formats.chat import ChatMessage, create_placeholder, read_message
from ctxladder.formats.json_values import Json
from ctxladder.formats.redaction import redact_message


def record_boundary(
    archive: Archive, identity: SessionIdentity, raw: Json
) -> ExternalCompaction | None:
    """Archive the boundary message `raw` unless it is known, and return the cut after it.

    Returns None if the session has no messages from before it.
    """
    message = read_message(raw, "a boundary")
    input_hash = hash_prefix(identity.hash_seed, message)
    while True:
        record = open_session(archive, identity)
        aliases = archive.find_aliases(record.owner, [input_hash]).get(input_hash, [])
        if own_aliases := [alias for alias in aliases if alias.session_id == record.id]:
            return ExternalCompaction(own_aliases[0].log_index + 1)
        if not record.message_count:  # a fork, to which the step copies the originals
            aliases = [a for a in aliases if a.session_id == record.parent_id] or aliases
            is_unique = len({alias.prefix_hash for alias in aliases}) == 1
            return ExternalCompaction(aliases[0].log_index + 1) if is_unique else None
        if archive.count_stored(record.id, [input_hash]):
            return None
        with suppress(ConflictError):
            changes = _create_changes(archive, record, message, input_hash)
            archive.commit_changes(changes, record.revision)


def redact_copies(
    archive: Archive, identity: SessionIdentity, raw_messages: Sequence[Json]
) -> list[Json]:
    """Return `raw_messages`, which repeat earlier messages, without what has been forgotten."""
    record = _load_own_or_parent(archive, identity)
    fingerprints = load_fingerprints(archive, record)
    digests = {each.digest for each in archive.list_occurrences(record.id) if each.deletion_id}
    if not (fingerprints or digests):
        return list(raw_messages)
    redacted = []
    for raw in raw_messages:
        message = redact_message(read_message(raw, "a message"), fingerprints)
        if digests & {message.digest, message.original_digest, *message.partial_digests}:
            message = create_placeholder(message)
        redacted.append(message.raw)
    return redacted


def load_remaining_lines(archive: Archive, identity: SessionIdentity) -> set[str] | None:
    """Return the stripped lines of the session's branch, or None if no message is forgotten."""
    record = _load_own_or_parent(archive, identity)
    if not any(each.deletion_id for each in archive.list_occurrences(record.id)):
        return None
    hashes = archive.read_branch(record.id, record.head_hash)
    return {
        line.strip()
        for stored in iterate_messages(archive, record.id, hashes)
        for line in parse_stored(stored).text.splitlines()
    }


def _load_own_or_parent(archive: Archive, identity: SessionIdentity) -> SessionRecord:
    names = filter(None, (identity.name, identity.parent))
    return next(filter(None, map(archive.load_session, names)), identity.create_record())


def _create_changes(
    archive: Archive, record: SessionRecord, message: ChatMessage, input_hash: bytes
) -> SessionChanges:
    """Append `message`, with a view that keeps the tiers and shows no message before it."""
    index, prefix_hash = record.message_count, hash_prefix(record.head_hash, message)
    branch_hashes = archive.read_branch(record.id, record.head_hash)
    plan = find_newest_plan(archive.list_plans(record.id), branch_hashes)
    tiers = archive.load_view(plan.id).tiers if plan else ()
    new_plan = NewPlan(
        PlanKey(index, 0, prefix_hash, b"", prefix_hash),
        View(index + 1, Checkpoint.create_unrendered(tiers)),
        None,
        {input_hash: Alias(prefix_hash, index, True, record.id)},
    )
    stored = StoredMessage(prefix_hash, record.head_hash, index, time.time(), message.raw)
    return SessionChanges(
        record.id, prefix_hash, index + 1, record.calibration, [stored], plan=new_plan
    )
