"""Finding the session that a history continues, when its client gives no name."""

from collections.abc import Sequence

from ctxladder.archive.base import Archive, SessionRecord

MAX_CANDIDATES = 8


def find_continued_session(
    archive: Archive, owner: str, prefix_hashes: Sequence[bytes], reply_indexes: Sequence[int]
) -> str | None:
    """Return the name of an anonymous session of `owner`, or None for a new conversation.

    `reply_indexes` are those of the assistant messages. A history continues a session if it
    contains all of it. It may also differ after the session's last reply in two cases: it has
    been answered since, so its client rewrites the end of its requests; or the two share far
    more than an opening, so it is an edit.
    """
    shared_count = archive.count_stored_anywhere(prefix_hashes)
    if not shared_count:
        return None
    shared_hashes = prefix_hashes[:shared_count]
    shares_reply = bool(reply_indexes) and reply_indexes[0] < shared_count
    candidates = archive.find_anonymous_sessions(owner, shared_hashes[-1], MAX_CANDIDATES)
    for session, archived_at in candidates:
        if session.head_hash == shared_hashes[-1]:
            # Equal openings are common, so this may be another conversation.
            is_contested = any(other.id > session.id for other, _ in candidates)
            is_ambiguous = not shares_reply and (not reply_indexes or is_contested)
            if not (is_ambiguous and _has_private_state(archive, session)):
                return session.name
        elif shares_reply:
            is_same_conversation = reply_indexes[-1] >= shared_count or _is_established(
                archive, session, prefix_hashes[0], archived_at
            )
            if is_same_conversation and _ends_without_reply(archive, session, shared_hashes):
                return session.name
    return None


def _has_private_state(archive: Archive, session: SessionRecord) -> bool:
    occurrences = archive.list_occurrences(session.id)
    has_had_pins = bool(archive.map_pins_to_last_plan(session.id))
    return has_had_pins or any(each.deletion_id for each in occurrences)


def _is_established(
    archive: Archive, session: SessionRecord, first_hash: bytes, archived_at: float
) -> bool:
    """The session has compacted, and a message `archived_at` was not in its first request."""
    started_at = archive.get_archive_time(session.id, first_hash) or archived_at
    return started_at < archived_at and bool(archive.load_reports(session.id))


def _ends_without_reply(
    archive: Archive, session: SessionRecord, shared_hashes: Sequence[bytes]
) -> bool:
    """The session's branch starts with `shared_hashes`, and has no assistant message after them."""
    hashes = archive.read_branch(session.id, session.head_hash, len(shared_hashes) - 1)
    roles = (message.raw["role"] for message in archive.read_messages(session.id, hashes[1:]))
    return hashes[:1] == [shared_hashes[-1]] and "assistant" not in roles
