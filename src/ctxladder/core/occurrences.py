"""Telling a resent copy of a forgotten message from a new message with the same content.

A prefix hash identifies a message only while the history before it is unchanged. After a client
edits or drops earlier turns, the message is recognized by the digests of its neighbors.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple


class Occurrence(NamedTuple):
    """A known occurrence of content that has been forgotten somewhere in a session."""

    prefix_hash: bytes
    digest: bytes
    previous_digest: bytes | None  # None for the first message
    next_digest: bytes | None  # None until a message has followed it
    deletion_id: bytes | None  # shared by all copies of a forgotten message; None if it is kept

    def may_be_copy_of(self, other: "Occurrence") -> bool:
        """Return whether one neighbor is equal in both, or none can be compared."""
        pairs = (self.previous_digest, other.previous_digest), (self.next_digest, other.next_digest)
        comparisons = [first == second for first, second in pairs if first and second]
        return any(comparisons) or not comparisons


class Candidate(NamedTuple):
    """A message that is not archived yet and has the digest of a known occurrence.

    Each neighbor has one digest, or several if forgotten texts were redacted from it.
    """

    prefix_hash: bytes
    digest: bytes
    previous_digests: Sequence[bytes]
    next_digests: Sequence[bytes]
    is_answered: bool  # an assistant message follows it, so it was not typed for this request

    def count_equal_neighbors(self, occurrence: Occurrence) -> int:
        has_same_previous = occurrence.previous_digest in self.previous_digests
        return has_same_previous + (occurrence.next_digest in self.next_digests)

    def to_occurrence(self, deletion_id: bytes | None) -> Occurrence:
        previous_digest = next(iter(self.previous_digests), None)
        next_digest = next(iter(self.next_digests), None)
        return Occurrence(self.prefix_hash, self.digest, previous_digest, next_digest, deletion_id)


def classify_candidates(
    candidates: Sequence[Candidate],
    occurrences: Collection[Occurrence],
    located_ids: Iterable[bytes],
    *,
    is_same_session: bool,
) -> list[Occurrence]:
    """Decide which of `candidates` are copies of forgotten messages.

    A forgotten message occurs at most once in a history. `located_ids` are the deletions that
    this history already contains. The others go to the candidate with the most equal neighbors.
    If `is_same_session` is false, `occurrences` come from conversations that may be unrelated,
    so equal content alone is never enough.
    """
    taken_ids = set(located_ids)
    followed_ids = {each.deletion_id for each in occurrences if each.next_digest}
    deletion_ids: dict[int, bytes | None] = {}  # by index in `candidates`
    pairs = [
        (candidate.count_equal_neighbors(occurrence), index, occurrence)
        for index, candidate in enumerate(candidates)
        for occurrence in occurrences
        if occurrence.digest == candidate.digest
    ]
    # Among equal scores, a deletion wins over a kept occurrence, and an earlier candidate wins.
    pairs.sort(key=lambda pair: (-pair[0], pair[2].deletion_id is None, pair[1]))
    for score, index, occurrence in pairs:
        if index in deletion_ids or occurrence.deletion_id in taken_ids:
            continue
        was_last_message = occurrence.deletion_id not in followed_ids
        if score or (
            occurrence.deletion_id
            and (is_same_session or occurrence.previous_digest)
            and _is_probable_copy(candidates[index], was_last_message, is_same_session)
        ):
            deletion_ids[index] = occurrence.deletion_id
            taken_ids.update(filter(None, [occurrence.deletion_id]))
    return [
        candidate.to_occurrence(deletion_ids.get(index))
        for index, candidate in enumerate(candidates)
    ]


def _is_probable_copy(candidate: Candidate, was_last_message: bool, is_same_session: bool) -> bool:
    """Decide for a candidate that has no neighbor in common with the forgotten message.

    `was_last_message` means that nothing has ever followed that message.
    """
    if is_same_session:
        return candidate.is_answered or was_last_message
    is_first_message = not candidate.previous_digests  # so the turns before it may be dropped
    return was_last_message and is_first_message and candidate.is_answered
