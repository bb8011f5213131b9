"""Finding, by content, what a log shares with proxy sessions that have no thread id in common."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from ctxladder.archive.base import Archive, SessionRecord
from ctxladder.archive.branch import iterate_messages, parse_stored
from ctxladder.core.errors import ArchiveError
from ctxladder.core.occurrences import Occurrence
from ctxladder.core.redaction import TextFingerprint
from ctxladder.engine.redactor import list_text_scopes
from ctxladder.formats.chat import ChatMessage
from ctxladder.formats.redaction import redact_message

MIN_OPENING_MESSAGES, MAX_OPENING_MESSAGES = 2, 4


def is_proxy_session(session: SessionRecord) -> bool:
    """The proxy's owner names start with "@", and it appends them to its session names."""
    owner = session.owner or ""
    return owner.startswith("@") and session.name.endswith(owner)


def list_opening_keys(archive: Archive, session: SessionRecord) -> list[str]:
    """Return the tombstone key of a proxy session's first messages, if they can be read."""
    if is_proxy_session(session) and session.message_count >= MIN_OPENING_MESSAGES:
        with suppress(ArchiveError):
            hashes = archive.read_branch_start(session, MAX_OPENING_MESSAGES)
            messages = map(parse_stored, iterate_messages(archive, session.id, hashes))
            return [_format_opening_key([message.digest for message in messages])]
    return []


class ProxyDeletions:
    """What the proxy's sessions had forgotten when this was created, whoever owns them."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        sessions = list(filter(is_proxy_session, archive.list_sessions()))
        scopes = {scope for session in sessions for scope in list_text_scopes(session)}
        self._fingerprints = archive.list_fingerprints(scopes)
        self._occurrences = defaultdict[bytes, list[Occurrence]](list)
        for session in sessions:
            for occurrence in archive.list_occurrences(session.id):
                if occurrence.deletion_id:
                    self._occurrences[occurrence.digest].append(occurrence)

    def has_forgotten_opening(self, messages: Sequence[ChatMessage]) -> bool:
        """Return whether `messages` start as a forgotten session did."""
        digests = [message.digest for message in messages[:MAX_OPENING_MESSAGES]]
        counts = range(MIN_OPENING_MESSAGES, len(digests) + 1)
        keys = (_format_opening_key(digests[:count]) for count in counts)
        return any(map(self._archive.get_tombstone_time, keys))

    def has_forgotten_message(self, messages: Sequence[ChatMessage]) -> bool:
        """A message must also have one of the forgotten message's neighbors."""
        digests = [b"", *(message.digest for message in messages), b""]
        return any(
            each.previous_digest == digests[index - 1] or each.next_digest == digests[index + 1]
            for index in range(1, len(digests) - 1)
            for each in self._occurrences.get(digests[index], ())
        )

    def find_fingerprints(self, messages: Sequence[ChatMessage]) -> list[TextFingerprint]:
        """Return the fingerprints of the forgotten texts that `messages` contain."""
        if not self._fingerprints:
            return []
        matches = [m for m in messages if redact_message(m, self._fingerprints).original_digest]
        return [
            fingerprint
            for fingerprint in self._fingerprints
            if any(redact_message(message, [fingerprint]).original_digest for message in matches)
        ]


def _format_opening_key(digests: Sequence[bytes]) -> str:
    return f"opening:{hashlib.sha256(b''.join(digests)).hexdigest()}"
