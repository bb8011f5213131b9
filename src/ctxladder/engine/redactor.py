"""Keeping what a session has forgotten out of the messages that it is given."""

from collections.abc import Iterable, Sequence

from ctxladder.archive.base import Archive, SessionRecord
from ctxladder.core.messages import Role
from ctxladder.core.occurrences import Candidate, Occurrence, classify_candidates
from ctxladder.core.redaction import TextFingerprint
from ctxladder.engine.stale_output import may_quote_forgotten
from ctxladder.formats.chat import ChatMessage, create_placeholder

ARCHIVE_SCOPE = "archive"


def get_text_scope(session: SessionRecord) -> str:
    """Return the scope under which `session` stores the fingerprints of forgotten texts.

    An edit moves an anonymous conversation to a new session, so an owner's anonymous sessions
    share one scope. A scope outlasts its session, whose name another owner may then use.
    """
    if session.is_anonymous:
        return f"anonymous:{session.owner}"
    return f"owned:{session.owner!a}:{session.name}" if session.owner else f"session:{session.name}"


def list_text_scopes(session: SessionRecord) -> list[str]:
    """Return the scope of `session`, and the one that it had before it was given an owner."""
    return [get_text_scope(session), f"session:{session.name}"]


def load_fingerprints(archive: Archive, session: SessionRecord) -> list[TextFingerprint]:
    return archive.list_fingerprints([ARCHIVE_SCOPE, *list_text_scopes(session)])


class Redactor:
    """A session's forgotten texts and messages."""

    def __init__(self) -> None:
        self.fingerprints: list[TextFingerprint] = []
        self.occurrences: dict[bytes, Occurrence] = {}  # by prefix hash
        self.unsaved_occurrences: dict[bytes, Occurrence] = {}
        self._related_occurrences: list[Occurrence] = []  # of conversations that it may continue

    @property
    def has_deletions(self) -> bool:
        return bool(self.fingerprints or self.occurrences or self._related_occurrences)

    def load_deletions(self, archive: Archive, session: SessionRecord) -> None:
        self.fingerprints = load_fingerprints(archive, session)
        stored = {each.prefix_hash: each for each in archive.list_occurrences(session.id)}
        self.occurrences = stored | self.unsaved_occurrences
        self._related_occurrences = []
        if session.owner and session.is_anonymous and not session.message_count:
            self._related_occurrences = archive.list_anonymous_occurrences(session.owner)

    def mark_saved(self) -> None:
        """Call this when the session's messages and `unsaved_occurrences` are committed."""
        self.unsaved_occurrences, self._related_occurrences = {}, []

    def get_deletion_id(self, prefix_hash: bytes) -> bytes | None:
        """Return None unless the message at `prefix_hash` is forgotten."""
        occurrence = self.occurrences.get(prefix_hash)
        return occurrence.deletion_id if occurrence else None

    def replace_if_forgotten(self, prefix_hash: bytes, message: ChatMessage) -> ChatMessage:
        return (
            create_placeholder(message)
            if self.occurrences and self.get_deletion_id(prefix_hash)
            else message
        )

    def find_forgotten(
        self,
        archive: Archive,
        session: SessionRecord,
        messages: Sequence[ChatMessage],
        prefix_hashes: Sequence[bytes],
        start: int,
        located_hashes: Iterable[bytes],
        is_whole_history: bool = True,
    ) -> list[int]:
        """Record and return the indexes, from `start` on, of the messages to forget.

        They are the copies of forgotten messages, and the checkpoints and notes that may quote one.
        `located_hashes` are those of the forgotten messages already found in `messages`.
        """
        if start >= len(messages) or not (self.occurrences or self._related_occurrences):
            return []
        self._record_stale_output(archive, session, messages, prefix_hashes, start)
        self._record_copies(messages, prefix_hashes, start, located_hashes, is_whole_history)
        return [i for i in range(start, len(messages)) if self.get_deletion_id(prefix_hashes[i])]

    def _record_stale_output(
        self,
        archive: Archive,
        session: SessionRecord,
        messages: Sequence[ChatMessage],
        prefix_hashes: Sequence[bytes],
        start: int,
    ) -> None:
        forgotten_hashes = set(filter(self.get_deletion_id, self.occurrences))
        for index in range(start, len(messages)) if forgotten_hashes else ():
            prefix_hash, message = prefix_hashes[index], messages[index]
            if may_quote_forgotten(archive, session, message, forgotten_hashes):
                occurrence = Occurrence(prefix_hash, message.digest, None, None, prefix_hash)
                self._record_occurrence(occurrence)

    def _record_copies(
        self,
        messages: Sequence[ChatMessage],
        prefix_hashes: Sequence[bytes],
        start: int,
        located_hashes: Iterable[bytes],
        is_whole_history: bool,
    ) -> None:
        known = [*self.occurrences.values(), *self._related_occurrences]

        def list_digests(index: int) -> list[bytes]:
            if not 0 <= index < len(messages):
                return []
            if occurrence := self.occurrences.get(prefix_hashes[index]):
                return [occurrence.digest]
            message = messages[index]
            digests = message.digest, message.original_digest, *message.partial_digests
            return list(filter(None, digests))

        known_digests = {occurrence.digest for occurrence in known}
        new_indexes = range(start, len(messages))
        last_reply = max((i for i in new_indexes if messages[i].role is Role.ASSISTANT), default=0)
        candidates = []
        for index in range(max(0, start - 1), len(messages)):
            prefix_hash = prefix_hashes[index]
            if occurrence := self.occurrences.get(prefix_hash):
                self._record_next_digest(occurrence, list_digests(index + 1))
            elif index >= start and (digests := known_digests.intersection(list_digests(index))):
                neighbors = list_digests(index - 1), list_digests(index + 1)
                is_answered = index < last_reply
                candidates.append(Candidate(prefix_hash, digests.pop(), *neighbors, is_answered))
        located_ids = filter(None, map(self.get_deletion_id, located_hashes))
        is_same_session = is_whole_history and not self._related_occurrences
        for occurrence in classify_candidates(
            candidates, known, located_ids, is_same_session=is_same_session
        ):
            self._record_occurrence(occurrence)

    def _record_next_digest(self, occurrence: Occurrence, next_digests: Sequence[bytes]) -> None:
        if next_digests and occurrence.next_digest not in next_digests:
            self._record_occurrence(occurrence._replace(next_digest=next_digests[0]))

    def _record_occurrence(self, occurrence: Occurrence) -> None:
        prefix_hash = occurrence.prefix_hash
        self.occurrences[prefix_hash] = self.unsaved_occurrences[prefix_hash] = occurrence
