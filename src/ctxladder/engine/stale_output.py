"""Finding checkpoints and recall notes that a caller has kept from before a deletion.

Normally aliases map an earlier output back to the originals, and the view is rebuilt. If the
caller has changed that output, they do not apply, and its checkpoint and notes are ordinary text.
"""

from collections.abc import Collection

from ctxladder.archive.base import Archive, SessionRecord
from ctxladder.core.excerpts import parse_label_indexes
from ctxladder.core.messages import Message, PartKind, Role
from ctxladder.core.text import CHECKPOINT_TAG, NOTE_DELIMITER, RECALL_TAG


def may_quote_forgotten(
    archive: Archive, session: SessionRecord, message: Message, forgotten_hashes: Collection[bytes]
) -> bool:
    """Return whether `message` has a checkpoint or a note that may quote a forgotten message."""
    if message.role is not Role.USER:
        return False
    for text in (part.text for part in message.parts if part.kind is PartKind.TEXT):
        if text.startswith(CHECKPOINT_TAG) and not _is_stored_checkpoint(archive, session, text):
            return True
        _, _, note = (NOTE_DELIMITER + text).partition(NOTE_DELIMITER + RECALL_TAG)
        if quoted_indexes := parse_label_indexes(note):
            indexes = _load_indexes(archive, session, forgotten_hashes)
            if indexes is None or indexes & quoted_indexes:
                return True
    return False


def _is_stored_checkpoint(archive: Archive, session: SessionRecord, text: str) -> bool:
    """A deletion removes the text of each stored checkpoint that it affects."""
    session_ids = filter(None, (session.id, session.parent_id))
    plan_ids = (plan_id for each in session_ids for plan_id in archive.search_plans(each, [text]))
    checkpoints = (archive.load_view(plan_id).checkpoint for plan_id in plan_ids)
    return any(checkpoint and checkpoint.text == text for checkpoint in checkpoints)


def _load_indexes(
    archive: Archive, session: SessionRecord, hashes: Collection[bytes]
) -> set[int] | None:
    """Return the log indexes of `hashes`, or None if the session does not hold them all."""
    stored = archive.read_messages(session.id, hashes)
    return {message.log_index for message in stored} if len(stored) == len(hashes) else None
