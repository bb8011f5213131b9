"""The interfaces that a storage back end implements, and the records that they exchange.

A message is identified by its prefix hash: the hash of its digest and of the prefix hash before
it. Every method raises `ArchiveError` if the storage fails or holds damaged data.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from ctxladder.core.budget_calculator import Calibration
from ctxladder.core.errors import LadderError
from ctxladder.core.occurrences import Occurrence
from ctxladder.core.passages import Passage
from ctxladder.core.pins import Pin
from ctxladder.core.redaction import TextFingerprint
from ctxladder.core.report import CompactionReport
from ctxladder.core.view import Tier, View

ROOT_HASH = b""  # the head of an empty session
EXPIRED_TIME = 0.0  # as the last use of a session of which only its deletions are left


class ConflictError(LadderError):
    """Another writer changed the session, or the archive was replaced. Repeat the operation."""


@dataclass(frozen=True)
class SessionRecord:
    """The stored state of a session."""

    id: int = 0
    name: str = ""
    owner: str | None = None  # None: the session and its forks are their own owner
    parent_id: int | None = None
    is_anonymous: bool = False  # its client gives no name, so requests are matched by content
    head_hash: bytes = ROOT_HASH  # the last prefix hash of the current branch
    message_count: int = 0  # on that branch
    calibration: Calibration = field(default_factory=Calibration)
    revision: int = 0  # changes with every write to the session
    deletion_revision: int = 0  # changes when its stored text is deleted or the archive replaced


class SessionOrigin(NamedTuple):
    """Where a session ran. A value is "" if it is unknown."""

    client: str = ""
    project_directory: str = ""


@dataclass(frozen=True)
class SessionOverview:
    """One row of `Ladder.sessions()`. `sleeps` counts compactions; times are Unix seconds."""

    name: str
    messages: int
    sleeps: int
    pins: int
    created: float
    updated: float
    owner: str | None = None
    client: str = ""
    project_directory: str = ""
    title: str = ""


@dataclass(frozen=True)
class SessionFilter:
    """Selects the sessions that meet every condition that is not None."""

    name: str | None = None
    owners: Collection[str] | None = None
    since: float | None = None  # it was last used at this Unix time or later
    before: float | None = None  # it was last used before this Unix time
    excluded_id: int | None = None


class StoredMessage(NamedTuple):
    prefix_hash: bytes
    parent_hash: bytes
    log_index: int
    archived_at: float
    raw: Any  # as JSON values


class PlanKey(NamedTuple):
    """Locates a stored view. Of the keys that apply to a history, the greatest is the newest."""

    anchor_index: int
    id: int
    anchor_hash: bytes
    policy_hash: bytes  # of the inputs, other than messages, that the plan depends on
    request_hash: bytes  # the last prefix hash of the request that it was made for

    def applies_to(self, prefix_hashes: Sequence[bytes]) -> bool:
        index = self.anchor_index
        return index < len(prefix_hashes) and prefix_hashes[index] == self.anchor_hash


class Alias(NamedTuple):
    """Maps a message that a view edited or inserted back to an original."""

    prefix_hash: bytes
    log_index: int
    is_inserted: bool  # a checkpoint or a note, which follows the original
    session_id: int


class NewPlan(NamedTuple):
    key: PlanKey  # the archive assigns its id
    view: View
    report: CompactionReport | None  # None if the plan is not a compaction
    aliases: Mapping[bytes, Alias]  # by the prefix hash in the outgoing request


class StoredSummary(NamedTuple):
    """A session's latest summary request, which all the processes that serve it share."""

    token: bytes  # random; it identifies the request
    start: int
    cut: int
    last_hash: bytes  # of the last message that it summarizes
    policy_hash: bytes  # of the request that it was started from
    has_mutable_suffix: int  # 1 if the client rewrites the end of its requests
    state: Literal["pending", "finished", "failed", "abandoned"] = "pending"


@dataclass(frozen=True)
class SessionChanges:
    """What one commit writes. A compaction also flushes all earlier commits to disk."""

    session_id: int
    head_hash: bytes
    message_count: int
    calibration: Calibration
    messages: Sequence[StoredMessage] = ()
    occurrences: Collection[Occurrence] = ()
    plan: NewPlan | None = None


class IndexSummary(NamedTuple):
    passage_count: int
    message_count: int  # on all branches
    speakers: list[str]


class IndexState(NamedTuple):
    session_id: int
    name: str
    head_hash: bytes
    updated: float
    passage_count: int
    is_current: bool  # the whole current branch is indexed
    is_linear: bool  # and nothing else is


class IndexEntry(NamedTuple):
    passage: Passage
    is_last: bool  # of its message, which then counts as indexed


class SegmentInfo(NamedTuple):
    id: int
    session_id: int
    first_key: int
    posting_count: int
    seal: int


class NewSegment(NamedTuple):
    """A piece of the inverted index. `recall.segments` defines the blobs."""

    first_key: int
    posting_count: int
    seal: int  # random; it seeds the checksums of the blobs
    term_filter: bytes
    dictionary: bytes
    chunks: Sequence[bytes]


class SearchIndex(Protocol):
    """The terms and offsets of passages. It is derived data, rebuilt on demand after a deletion."""

    def load_summary(self, session_id: int) -> IndexSummary: ...

    def count_indexed(self, session_id: int, prefix_hashes: Sequence[bytes]) -> int:
        """Return how many messages of a branch, from its first, are completely indexed."""

    def count_passages(self, session_id: int, prefix_hash: bytes) -> int:
        """Return how many passages of one message are indexed."""

    def create_transaction(self, session_id: int) -> AbstractContextManager[object]:
        """Exclude deletions from the session, and other writes to its index."""

    def add_passages(
        self,
        session_id: int,
        entries: Sequence[IndexEntry],
        segment: NewSegment,
        summary: IndexSummary,
    ) -> None: ...

    def replace_segments(
        self, session_id: int, old_ids: Sequence[int], new: NewSegment
    ) -> None: ...

    def list_segments(self, session_id: int) -> list[SegmentInfo]:
        """Return the session's segments in the order of their keys."""

    def list_states(self, session_filter: SessionFilter) -> list[IndexState]:
        """Return the matching sessions that have messages, the most recently used first."""

    def read_filters(self, session_filter: SessionFilter) -> list[tuple[SegmentInfo, bytes]]:
        """Return each segment of the matching sessions, with its `term_filter`."""

    def read_dictionaries(self, segment_ids: Iterable[int]) -> dict[int, bytes]: ...

    def read_chunks(self, locations: Iterable[tuple[int, int]]) -> dict[tuple[int, int], bytes]:
        """Return the chunks that exist, by segment id and chunk number."""

    def read_passages(self, session_id: int, keys: Iterable[int]) -> list[Passage]:
        """Return the non-empty passages with these keys, in order of key."""

    def read_passages_across_sessions(
        self, locations: Iterable[tuple[int, int]]
    ) -> dict[tuple[int, int], tuple[Passage, int | None]]:
        """Return, by session id and key, each non-empty passage and the id of its message's body.

        Identical messages share one body. The id is None if the message is missing.
        """

    def read_message_passages(
        self, session_id: int, prefix_hashes: Iterable[bytes]
    ) -> list[Passage]:
        """Return the non-empty passages of these messages."""

    def delete_session(self, session_id: int) -> None:
        """Delete the session's index and erase its terms."""


class Archive(Protocol):
    """Stores sessions. It is safe to share between threads and opens its storage on first use."""

    @property
    def search_index(self) -> SearchIndex: ...

    @property
    def path(self) -> Path | None:
        """The archive's file, or None if it is in memory or on a server."""

    @property
    def location(self) -> str:
        """The archive's file, or its URL without credentials, for messages."""

    @property
    def exists(self) -> bool:
        """False if using the archive would create it."""

    @property
    def is_open(self) -> bool: ...

    def create_transaction(
        self, is_durable: bool = False, session_id: int | None = None
    ) -> AbstractContextManager[object]:
        """Make the enclosed calls atomic. A durable transaction survives a power failure.

        It excludes all other writers. With `session_id` it may exclude only deletions and the
        writers of that session, and must write to no other session.
        """

    def measure_size(self) -> int:
        """Return the size in bytes."""

    def check_integrity(self) -> None:
        """Read the whole archive, and raise `ArchiveError` if it is damaged."""

    def load_secret(self) -> bytes:
        """Return the archive's random signing key, creating it on first use."""

    def close(self) -> None: ...

    # Sessions

    def load_session(self, name: str) -> SessionRecord | None: ...

    def load_session_by_id(self, session_id: int) -> SessionRecord | None: ...

    def create_session(
        self,
        name: str,
        owner: str | None,
        is_anonymous: bool,
        host_keys: Iterable[tuple[str, str]] = (),
    ) -> SessionRecord:
        """Create the session if it does not exist, add the kinds and keys, and return it."""

    def update_lineage(self, session_id: int, owner: str | None, parent_id: int | None) -> None: ...

    def commit_changes(self, changes: SessionChanges, expected_revision: int) -> int:
        """Write `changes` atomically and return the new revision, or raise `ConflictError`."""

    def list_overviews(self, session_filter: SessionFilter | None = None) -> list[SessionOverview]:
        """Return the sessions that have not expired, the most recently used first; no titles."""

    def find_sessions(self, session_filter: SessionFilter) -> list[SessionRecord]:
        """Return the matching sessions, the most recently used first."""

    def set_session_times(self, session_id: int, created: float, updated: float) -> None: ...

    def list_sessions(self) -> list[SessionRecord]: ...

    def list_anonymous_sessions(self, owner: str) -> list[SessionRecord]: ...

    def list_descendants(self, session_id: int) -> list[SessionRecord]:
        """Return the session's forks, their forks and so on."""

    def find_anonymous_sessions(
        self, owner: str, prefix_hash: bytes, limit: int
    ) -> list[tuple[SessionRecord, float]]:
        """Return the sessions that hold a message, each with the time when it archived it.

        Those that end at the message come first, then shorter, then more recently used ones.
        """

    def load_origins(self, session_ids: Iterable[int]) -> dict[int, SessionOrigin]:
        """Return the origins that are recorded, by session id."""

    def save_origin(self, session_id: int, origin: SessionOrigin) -> None:
        """Record the origin of a session, and erase its previous one."""

    def save_usage(self, name: str, tokens: int, message_count: int, head_hash: bytes) -> None:
        """Store the prompt tokens that a provider reported for the session's latest request."""

    def load_usage(self, name: str) -> tuple[int, int, bytes] | None:
        """Return the values last given to `save_usage`."""

    def add_host_key(self, session_id: int, kind: str, key: str) -> None:
        """Record one of a host's own identifiers for a session, such as the path of its log."""

    def list_host_keys(self, kind: str) -> dict[int, list[str]]:
        """Return the keys of one kind, by session id."""

    def list_session_host_keys(self, session_id: int) -> list[tuple[str, str]]:
        """Return the kind and the value of each of a session's keys."""

    def find_sessions_by_host_key(self, kind: str, key: str) -> list[SessionRecord]: ...

    # Messages

    def read_messages(self, session_id: int, prefix_hashes: Iterable[bytes]) -> list[StoredMessage]:
        """Return the messages in the order of their indexes; none if the session was deleted."""

    def read_branch(self, session_id: int, head_hash: bytes, start_index: int = 0) -> list[bytes]:
        """Return the prefix hashes from `start_index` up to and including `head_hash`."""

    def read_branch_start(self, session: SessionRecord, max_count: int) -> list[bytes]:
        """Return the first `max_count` prefix hashes of the session's current branch."""

    def list_hashes(self, session_id: int, order: Literal["time", "index"]) -> list[bytes]:
        """Return the prefix hashes of all the session's branches."""

    def count_stored(self, session_id: int, prefix_hashes: Sequence[bytes], start: int = 0) -> int:
        """Return how many of `prefix_hashes`, from the first, the session holds (>= `start`)."""

    def count_stored_anywhere(self, prefix_hashes: Sequence[bytes]) -> int: ...

    def search_messages(
        self, session_id: int, texts: Collection[str], among: Sequence[bytes] | None = None
    ) -> list[bytes]:
        """Return, by index, the hashes of the messages that may contain one of `texts`.

        The result can have false positives. `among` limits the search to some messages.
        """

    def find_successors(self, session_id: int, hashes: Iterable[bytes]) -> dict[bytes, bytes]:
        """Map each hash to that of the most recently archived message that follows it."""

    def find_by_hash_prefix(self, hash_prefix: bytes) -> list[tuple[str, bytes, int]]:
        """Return (session name, prefix hash, index) rows, the most recently used first."""

    def find_copies(self, session_id: int, hashes: Iterable[bytes]) -> list[tuple[str, int]]:
        """Return (session name, index) of identical messages in the owner's other sessions."""

    def get_archive_time(self, session_id: int, prefix_hash: bytes) -> float | None: ...

    def get_latest_archive_time(self, session_id: int, before: float) -> float:
        """Return when the last message before `before` was archived on any branch, or 0."""

    # Plans and pins

    def list_plans(self, session_id: int, min_index: int = 0) -> list[PlanKey]:
        """Return the keys whose `anchor_index` is at least `min_index`, in ascending order."""

    def load_view(self, plan_id: int, with_checkpoint: bool = True) -> View: ...

    def load_reports(self, session_id: int) -> dict[int, CompactionReport]:
        """Return the reports of the session's compactions, by plan id."""

    def find_compacted_session(
        self, owner: str, policy_hash: bytes, prefix_hashes: Sequence[bytes]
    ) -> int | None:
        """Return the id of the owner's session with the furthest compaction along a history."""

    def copy_plans(self, target_id: int, plan_ids: Iterable[int]) -> None: ...

    def find_aliases(
        self, owner: str | None, prefix_hashes: Sequence[bytes]
    ) -> dict[bytes, list[Alias]]:
        """Return the aliases for `prefix_hashes` of all sessions whose owner equals `owner`."""

    def copy_aliases(self, source_id: int, target_id: int, hashes: Collection[bytes]) -> None:
        """Copy the aliases that lead to one of `hashes`."""

    def list_pins(self, session_id: int, prefix_hashes: Sequence[bytes]) -> list[Pin]:
        """Return all text pins, and the message pins on the branch `prefix_hashes`."""

    def map_pins_to_last_plan(self, session_id: int) -> dict[int, int]:
        """Map the id of every pin, removed ones too, to the last plan id that cannot contain it."""

    def add_pin(
        self, session_id: int, prefix_hash: bytes, index: int, text: str | None, is_temporary: bool
    ) -> int:
        """Pin `text`, or with None the message at `prefix_hash`, and return the pin's id.

        An existing equal pin is reused, and becomes permanent unless `is_temporary`.
        """

    def remove_pin(self, session_id: int, pin_id: int) -> bool:
        """Return False if there is no such pin."""

    def copy_pins(self, source_id: int, target_id: int, hashes: Collection[bytes]) -> set[int]:
        """Copy the pins made at `hashes`. Return the ids that mean the same in both sessions."""

    # The shared summary. `increment_revision` removes it when the session's text is deleted.

    def load_summary(self, session_id: int) -> StoredSummary | None:
        """A pending summary whose lease has expired has the state "abandoned"."""

    def load_summary_tier(self, session_id: int, token: bytes) -> Tier | None:
        """Return None unless the summary `token` is stored, finished and intact."""

    def claim_summary(
        self,
        session: SessionRecord,
        summary: StoredSummary,
        previous_token: bytes | None,
        lease_seconds: float,
    ) -> bool:
        """Store `summary` in place of `previous_token`.

        Returns False if another summary is stored, or text was deleted since `session` was read.
        """

    def renew_summary_lease(self, session_id: int, token: bytes, lease_seconds: float) -> None:
        """Make the lease expire in `lease_seconds`, by the database's clock."""

    def save_summary_result(self, session_id: int, token: bytes, tier: Tier | None) -> None:
        """Store `tier`, or with None a failure, unless the summary `token` has been removed."""

    # Deletion. The `replace` and `delete` methods erase the old text; `purge` completes that.

    def list_occurrences(self, session_id: int) -> list[Occurrence]: ...

    def list_anonymous_occurrences(self, owner: str) -> list[Occurrence]:
        """Return the occurrences in all the owner's anonymous sessions."""

    def add_occurrences(self, session_id: int, occurrences: Iterable[Occurrence]) -> None:
        """A stored occurrence is updated, but never changes from forgotten to kept."""

    def list_fingerprints(self, scopes: Iterable[str]) -> list[TextFingerprint]: ...

    def add_fingerprints(self, scope: str, fingerprints: Iterable[TextFingerprint]) -> None: ...

    def search_plans(self, session_id: int, texts: Collection[str]) -> set[int]:
        """Return the ids of the plans whose view may contain one of `texts`."""

    def replace_message(self, session_id: int, prefix_hash: bytes, raw: Any) -> None: ...

    def replace_view(self, plan_id: int, view: View) -> None: ...

    def replace_pin_text(self, session_id: int, pin_id: int, text: str) -> None: ...

    def remove_message_pin(self, session_id: int, prefix_hash: bytes) -> None: ...

    def increment_revision(self, session_id: int, is_deletion: bool = False) -> None: ...

    def delete_session(self, session_id: int) -> None:
        """Delete a session. Its forks keep their messages and pass to its parent."""

    def add_tombstone(self, key: str, deleted_at: float) -> None:
        """Record when the session with this name or host key was forgotten."""

    def get_tombstone_time(self, key: str) -> float:
        """Return the time given to `add_tombstone`, or 0."""

    def purge(self) -> None:
        """Remove deleted text from the storage's logs. Call it after the transaction."""


def find_newest_plan(plans: Sequence[PlanKey], prefix_hashes: Sequence[bytes]) -> PlanKey | None:
    """Return the last of the ascending `plans` that applies to a history."""
    return next((plan for plan in reversed(plans) if plan.applies_to(prefix_hashes)), None)
