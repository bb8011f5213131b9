"""Forgetting messages, texts and sessions. Nothing else removes or changes stored text."""

import heapq
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from ctxladder.archive.base import (
    EXPIRED_TIME,
    Archive,
    PlanKey,
    SessionFilter,
    SessionOrigin,
    SessionRecord,
    StoredMessage,
)
from ctxladder.archive.branch import READ_BATCH_SIZE, iterate_messages, parse_stored
from ctxladder.core.errors import InputError
from ctxladder.core.excerpts import find_quoted_indexes
from ctxladder.core.messages import format_reference, parse_reference
from ctxladder.core.occurrences import Occurrence
from ctxladder.core.redaction import (
    REDACTION_MARKER,
    TextFingerprint,
    redact_text,
    redact_tier,
    redact_tiers,
    redact_view,
)
from ctxladder.core.report import extract_message_names, extract_shown_names
from ctxladder.core.text import RECALL_TAG
from ctxladder.core.view import View
from ctxladder.engine.checkpoint_hashes import CheckpointHasher
from ctxladder.engine.proxy_deletions import list_opening_keys
from ctxladder.engine.redactor import (
    ARCHIVE_SCOPE,
    get_text_scope,
    list_text_scopes,
    load_fingerprints,
)
from ctxladder.formats.chat import ChatMessage, create_placeholder
from ctxladder.formats.redaction import get_common_substring, list_spellings, redact_message
from ctxladder.recall.indexing import delete_index

MESSAGE_ID_KEY = "first-message-id"  # the kind of host key that a session shares with its forks
THREAD_KEY = "thread"  # the kind of host key that a session shares with its client's log
MAX_PAUSE_SECONDS = 0.2
MAX_QUOTATION_SAMPLES = 24
_WORD_RUN = re.compile(r"\w[\w ]{0,60}")
_DISTINCTIVE_WORD = re.compile(r"(?<![\w@.+-])(?=[\w.+-]{0,80}[\d@])\w[\w@.+-]{2,80}\w")
_MIN_PHRASE_LENGTH = 16


@dataclass
class SessionMatches:
    """The messages, pins and checkpoints of one session that a deletion matched."""

    session: str
    messages: list[str] = field(default_factory=list)  # references on the current branch
    abandoned_message_count: int = 0  # on branches that an edit or a retry left behind
    pins: list[int] = field(default_factory=list)
    checkpoint_count: int = 0

    def __bool__(self) -> bool:
        has_message = bool(self.messages or self.abandoned_message_count)
        return has_message or bool(self.pins or self.checkpoint_count)


@dataclass
class DeletionReport:
    """What `forget` changed (`removed`), and what it left that may hold the same (`remaining`)."""

    removed: list[SessionMatches] = field(default_factory=list)
    remaining: list[SessionMatches] = field(default_factory=list)


class _RollbackError(Exception):
    """Ends the transaction of a dry run."""


def require_session(archive: Archive, name: str) -> SessionRecord:
    if record := archive.exists and archive.load_session(name):
        return record
    raise InputError(f"the archive has no session {name!r}")


def format_thread_key(thread_name: str) -> str:
    """Return the `THREAD_KEY` of a client's thread, whose name is `CLIENT-ID`."""
    return f"thread:{thread_name}"


def forget_session(archive: Archive, name: str, dry_run: bool = False) -> DeletionReport:
    """Delete a session, and leave a tombstone for hosts that still have its messages."""
    report = DeletionReport()
    with _run_deletion(archive, dry_run):
        session = require_session(archive, name)
        editor = _SessionEditor(archive, session)
        report.removed.append(editor.describe_all())
        forks = archive.list_descendants(session.id)
        report.remaining += [_SessionEditor(archive, f).describe_shared(editor) for f in forks]
        report.remaining += [each.describe_all() for each in _open_duplicates(archive, session)]
        _delete_with_tombstones(archive, session)
    return report


def forget_sessions(
    archive: Archive, session_filter: SessionFilter, dry_run: bool = False
) -> DeletionReport:
    """Forget each matching session. One that has expired is forgotten only with its owner."""
    report = DeletionReport()
    if session_filter.before is not None:
        session_filter = replace(session_filter, since=session_filter.since or EXPIRED_TIME + 1)
    sessions = archive.find_sessions(session_filter)
    selected_ids = {session.id for session in sessions}

    def describe_session(session: SessionRecord) -> None:
        editor = _SessionEditor(archive, session)
        report.removed.append(editor.describe_all())
        forks = (f for f in archive.list_descendants(session.id) if f.id not in selected_ids)
        report.remaining += [_SessionEditor(archive, f).describe_shared(editor) for f in forks]

    def forget_one(session: SessionRecord) -> None:
        describe_session(session)
        _delete_with_tombstones(archive, session)

    if dry_run:
        for session in sessions:
            describe_session(session)
    else:
        _delete_each(archive, session_filter, forget_one)
    return report


def expire_sessions(archive: Archive, cutoff_time: float, is_cancelled: Callable[[], bool]) -> None:
    """Delete the sessions last used before `cutoff_time`. A client may start one again.

    A session that has forgotten something is left empty, with the hashes that keep it forgotten.
    """

    def expire_one(session: SessionRecord) -> None:
        occurrences = archive.list_occurrences(session.id)
        host_keys = archive.list_session_host_keys(session.id)
        _delete_sessions(archive, [session.id])
        if occurrences or archive.list_fingerprints(list_text_scopes(session)):
            empty = archive.create_session(session.name, session.owner, session.is_anonymous)
            archive.set_session_times(empty.id, time.time(), EXPIRED_TIME)
            archive.add_occurrences(empty.id, occurrences)
            for kind, key in host_keys:
                archive.add_host_key(empty.id, kind, key)

    session_filter = SessionFilter(since=EXPIRED_TIME + 1, before=cutoff_time)
    _delete_each(archive, session_filter, expire_one, is_cancelled)


def delete_sessions(archive: Archive, session_ids: Iterable[int]) -> None:
    """Delete sessions that their host has deleted too."""
    with _run_deletion(archive, dry_run=False):
        _delete_sessions(archive, session_ids)


def forget_messages(
    archive: Archive, name: str, references: Iterable[str], dry_run: bool = False
) -> DeletionReport:
    """Replace messages with placeholders, in a session and its forks."""
    report = DeletionReport()
    with _run_deletion(archive, dry_run):
        session = require_session(archive, name)
        editors = [_SessionEditor(archive, each) for each in _list_affected(archive, session)]
        branch = editors[0].branch_hashes
        hashes = [
            branch[index] for text in references for index in parse_reference(text, len(branch))
        ]
        targets = editors[0].load_targets(hashes)
        samples = _select_quotation_samples(message.text for message in targets.values())
        copies = archive.find_copies(session.id, (target.prefix_hash for target in targets))
        for editor in editors:
            # A fork may have forgotten more texts, and then stores a message in another form.
            fingerprints = load_fingerprints(archive, editor.session)
            messages = [redact_message(message, fingerprints) for message in targets.values()]
            occurrences = [
                target._replace(digest=message.digest)
                for target, message in zip(targets, messages, strict=True)
            ]
            search_texts = set(map(_choose_search_text, messages))
            report.removed.append(editor.erase_messages(occurrences, search_texts))
            report.remaining.append(editor.find_quotations(samples))
        duplicates = _open_duplicates(archive, session)
        report.remaining += [each.find_quotations(samples) for each in duplicates]
        report.remaining += _group_copies(copies, [*editors, *duplicates])
    return _drop_empty_matches(report)


def forget_text(
    archive: Archive, name: str | None, text: str, dry_run: bool = False
) -> DeletionReport:
    """Redact `text` in a session and its forks, or in the whole archive if `name` is None."""
    if not isinstance(text, str) or not (text := text.strip()):
        raise InputError("the text to forget must be a non-empty string")
    if text in REDACTION_MARKER:
        raise InputError(f"the text to forget must not be a part of {REDACTION_MARKER}")
    report = DeletionReport()
    fingerprints = list(map(TextFingerprint.create, list_spellings(text)))
    with _run_deletion(archive, dry_run):
        if name is None:
            sessions, scopes = archive.list_sessions(), {ARCHIVE_SCOPE}
        else:
            session = require_session(archive, name)
            sessions = _list_affected(archive, session)
            if session.owner and session.is_anonymous:
                others = archive.list_anonymous_sessions(session.owner)
                sessions += [other for other in others if other.id != session.id]
            scopes = set(map(get_text_scope, sessions))
        for scope in scopes:
            if redact_text(text, archive.list_fingerprints([scope])) != REDACTION_MARKER:
                archive.add_fingerprints(scope, fingerprints)
        editors = [_SessionEditor(archive, session) for session in sessions]
        if name is not None:
            hashes = archive.search_messages(sessions[0].id, [text])
            report.remaining = _group_copies(archive.find_copies(sessions[0].id, hashes), editors)
        search_text = get_common_substring(text)
        report.removed = [editor.redact_texts(fingerprints, search_text) for editor in editors]
    return _drop_empty_matches(report)


def restore_fingerprints(
    archive: Archive, session: SessionRecord, fingerprints: Collection[TextFingerprint]
) -> None:
    """Forget the texts that a host has recorded, in an archive that does not know of them."""
    with _run_deletion(archive, dry_run=False):
        _apply_fingerprints(archive, session, fingerprints)


def inherit_deletions(archive: Archive, parent: SessionRecord, fork: SessionRecord) -> None:
    """Apply all that `parent` has forgotten to `fork`. Call it in a transaction."""
    occurrences = archive.list_occurrences(parent.id)
    if targets := [occurrence for occurrence in occurrences if occurrence.deletion_id]:
        for session in _list_affected(archive, fork):
            _SessionEditor(archive, session).erase_messages(targets, [""])
    archive.add_occurrences(fork.id, occurrences)
    if fingerprints := archive.list_fingerprints(list_text_scopes(parent)):
        _apply_fingerprints(archive, fork, fingerprints)


@contextmanager
def _run_deletion(archive: Archive, dry_run: bool) -> Iterator[None]:
    with suppress(_RollbackError), archive.create_transaction(is_durable=True):
        yield
        if dry_run:
            raise _RollbackError
    if not dry_run:
        archive.purge()


def _delete_each(
    archive: Archive,
    session_filter: SessionFilter,
    delete_one: Callable[[SessionRecord], None],
    is_cancelled: Callable[[], bool] = lambda: False,
) -> None:
    """Use a transaction for each session, so that other writers never wait long."""
    if sessions := archive.find_sessions(session_filter):
        try:
            for session in sessions:
                if is_cancelled():
                    break
                start_time = time.monotonic()
                with archive.create_transaction(is_durable=session is sessions[-1]):
                    # It may have been used or deleted meanwhile.
                    for each in archive.find_sessions(replace(session_filter, name=session.name)):
                        delete_one(each)
                # Other processes poll for SQLite's lock, so it must be free for part of the time.
                time.sleep(min((time.monotonic() - start_time) / 2, MAX_PAUSE_SECONDS))
        finally:
            archive.purge()


def _delete_with_tombstones(archive: Archive, session: SessionRecord) -> None:
    host_keys, now = archive.list_session_host_keys(session.id), time.time()
    keys = (key for kind, key in host_keys if kind in (MESSAGE_ID_KEY, THREAD_KEY))
    for key in (session.name, *keys, *list_opening_keys(archive, session)):
        archive.add_tombstone(key, now)
    _delete_sessions(archive, [session.id])


def _delete_sessions(archive: Archive, session_ids: Iterable[int]) -> None:
    for session_id in session_ids:
        delete_index(archive, session_id)
        archive.delete_session(session_id)


def _apply_fingerprints(
    archive: Archive, root: SessionRecord, fingerprints: Collection[TextFingerprint]
) -> None:
    for session in _list_affected(archive, root):
        archive.add_fingerprints(get_text_scope(session), fingerprints)
        _SessionEditor(archive, session).redact_texts(fingerprints, "")


def _list_affected(archive: Archive, session: SessionRecord) -> list[SessionRecord]:
    return [session, *archive.list_descendants(session.id)]


def _open_duplicates(archive: Archive, session: SessionRecord) -> list["_SessionEditor"]:
    """Return the owner's other sessions of the same thread: one imported, and one proxied."""
    return [
        _SessionEditor(archive, other)
        for kind, key in archive.list_session_host_keys(session.id)
        if kind == THREAD_KEY
        for other in archive.find_sessions_by_host_key(kind, key)
        if other.id != session.id and other.owner == session.owner and other.message_count
    ]


def _group_copies(
    copies: Iterable[tuple[str, int]], editors: Iterable["_SessionEditor"]
) -> list[SessionMatches]:
    """Group (session name, index) rows, except those of the sessions that were edited."""
    edited_names, references = {editor.session.name for editor in editors}, defaultdict(list)
    for name, index in copies:
        if name not in edited_names:
            references[name].append(format_reference(index))
    return [SessionMatches(name, messages) for name, messages in references.items()]


def _drop_empty_matches(report: DeletionReport) -> DeletionReport:
    return DeletionReport(list(filter(None, report.removed)), list(filter(None, report.remaining)))


class _SessionEditor:
    """Removes text from one session's stored messages, plans, pins and index."""

    def __init__(self, archive: Archive, session: SessionRecord) -> None:
        self.session = session
        self._archive = archive
        self._branch_hashes: list[bytes] | None = None
        self._kept_repeats: list[StoredMessage] = []
        self._rewritten_checkpoints: set[int] = set()

    @property
    def branch_hashes(self) -> list[bytes]:
        if self._branch_hashes is None:
            self._branch_hashes = self._archive.read_branch(self.session.id, self.session.head_hash)
        return self._branch_hashes

    def describe_all(self) -> SessionMatches:
        archive, session = self._archive, self.session
        count = session.message_count
        messages = [f"{format_reference(0)}-{format_reference(count - 1)}"] if count else []
        abandoned_count = len(archive.list_hashes(session.id, "index")) - count
        pin_ids = [pin.id for pin in archive.list_pins(session.id, ())]
        checkpoint_count = len(archive.load_reports(session.id))
        return SessionMatches(session.name, messages, abandoned_count, pin_ids, checkpoint_count)

    def describe_shared(self, other: "_SessionEditor") -> SessionMatches:
        """Describe the messages that this session has in common with `other`."""
        count = self._archive.count_stored(other.session.id, self.branch_hashes)
        messages = [f"{format_reference(0)}-{format_reference(count - 1)}"] if count else []
        return SessionMatches(self.session.name, messages)

    def load_targets(self, hashes: Sequence[bytes]) -> dict[Occurrence, ChatMessage]:
        """Load the messages that are to be forgotten, skipping those that already are."""
        forgotten_hashes = self._load_forgotten_digests()
        hashes = [prefix_hash for prefix_hash in hashes if prefix_hash not in forgotten_hashes]
        return {
            occurrence._replace(deletion_id=stored.prefix_hash): message
            for stored, message, occurrence in self._iterate_occurrences(hashes)
        }

    def erase_messages(
        self, targets: Sequence[Occurrence], search_texts: Collection[str]
    ) -> SessionMatches:
        """Erase `targets`, their copies on other branches, and tool results that quote them."""
        archive, session_id = self._archive, self.session.id
        if not targets:
            return SessionMatches(self.session.name)
        target_ids = {target.prefix_hash: target.deletion_id for target in targets}
        branch_hashes, forgotten_hashes = set(self.branch_hashes), self._load_forgotten_digests()
        hashes = archive.search_messages(session_id, [*search_texts, RECALL_TAG])
        hashes = [prefix_hash for prefix_hash in hashes if prefix_hash not in forgotten_hashes]
        # In a fork a target may have another successor, which its copies there share.
        own_rows = self._iterate_occurrences([each for each in hashes if each in target_ids])
        own_targets = [o._replace(deletion_id=target_ids[o.prefix_hash]) for *_, o in own_rows]
        targets_by_digest = defaultdict(list)
        for target in (*targets, *own_targets):
            targets_by_digest[target.digest].append(target)
        occurrences, erased, erased_indexes, erased_names = [], [], set[int](), set[str]()
        rows = self._iterate_occurrences(hashes, targets_by_digest, target_ids)
        for stored, message, occurrence in rows:
            prefix_hash = stored.prefix_hash
            deletion_id = target_ids.get(prefix_hash) or _find_copied_deletion(
                occurrence, targets_by_digest.get(occurrence.digest, ()), branch_hashes
            )
            if not deletion_id and erased_indexes & find_quoted_indexes(message):
                deletion_id = prefix_hash
            if deletion_id:
                erased.append(stored._replace(raw=create_placeholder(message).raw))
                erased_indexes.add(stored.log_index)
                erased_names |= extract_message_names(message)
            elif occurrence.digest in targets_by_digest:
                self._kept_repeats.append(stored._replace(raw=None))
            else:
                continue
            occurrences.append(occurrence._replace(deletion_id=deletion_id))
        archive.add_occurrences(session_id, [*targets, *occurrences])
        for stored in erased:
            archive.replace_message(session_id, stored.prefix_hash, stored.raw)
            archive.remove_message_pin(session_id, stored.prefix_hash)
        matches = self._describe_messages(erased)
        hasher = CheckpointHasher(archive, session_id, self.branch_hashes, erased_names)
        for plan in archive.list_plans(session_id):
            if indexes := {index for index in erased_indexes if index <= plan.anchor_index}:
                view = archive.load_view(plan.id)
                self._replace_view(plan, view, view.remove_derived_text(indexes), hasher, matches)
        return self._finish_edit(matches)

    def redact_texts(self, fingerprints: Collection[TextFingerprint], text: str) -> SessionMatches:
        """Redact the texts of `fingerprints`. Only what contains `text` is read."""
        archive, session_id = self._archive, self.session.id
        hashes, redacted_messages = archive.search_messages(session_id, [text]), []
        erased_names = extract_shown_names(text)
        for stored in iterate_messages(archive, session_id, hashes):
            message = redact_message(original := parse_stored(stored), fingerprints)
            if message.original_digest:
                erased_names |= extract_message_names(original) - extract_message_names(message)
                archive.replace_message(session_id, stored.prefix_hash, message.raw)
                redacted_messages.append(stored._replace(raw=None))
        matches = self._describe_messages(redacted_messages)
        for pin in archive.list_pins(session_id, ()):
            if (redacted_text := redact_text(pin.text, fingerprints)) != pin.text:
                archive.replace_pin_text(session_id, pin.id, redacted_text)
                matches.pins.append(pin.id)
        for origin in archive.load_origins([session_id]).values():
            redacted_origin = SessionOrigin(*(redact_text(each, fingerprints) for each in origin))
            if redacted_origin != origin:
                archive.save_origin(session_id, redacted_origin)
        redacted_indexes = {stored.log_index for stored in redacted_messages}
        self._redact_summary(fingerprints)
        matching_ids = archive.search_plans(session_id, [text])
        redact, hasher = partial(redact_text, fingerprints=fingerprints), None
        for plan in archive.list_plans(session_id):
            indexes = {index for index in redacted_indexes if index <= plan.anchor_index}
            if indexes or matches.pins or plan.id in matching_ids:
                view = archive.load_view(plan.id)
                if (
                    indexes
                    or view.pin_ids.intersection(matches.pins)
                    or _contains_text(view, fingerprints)
                ):
                    new_view = redact_view(view, fingerprints, indexes)
                    hasher = hasher or CheckpointHasher(
                        archive, session_id, self.branch_hashes, erased_names, redact
                    )
                    self._replace_view(plan, view, new_view, hasher, matches)
        return self._finish_edit(matches)

    def find_quotations(self, samples: Collection[str]) -> SessionMatches:
        """Describe what contains one of `samples`, or repeats an erased message."""
        archive, session_id = self._archive, self.session.id
        hashes = archive.search_messages(session_id, samples) if samples else []
        found = {m.prefix_hash: m for m in self._kept_repeats}
        for stored in iterate_messages(archive, session_id, hashes):
            found[stored.prefix_hash] = stored._replace(raw=None)
        matches = self._describe_messages(found.values())
        pins = archive.list_pins(session_id, ())
        matches.pins = [pin.id for pin in pins if any(sample in pin.text for sample in samples)]
        return matches

    def _redact_summary(self, fingerprints: Collection[TextFingerprint]) -> None:
        """A summary that is not applied yet may quote the system prompt, which is not archived."""
        archive, session_id = self._archive, self.session.id
        stored = archive.load_summary(session_id)
        tier = stored and archive.load_summary_tier(session_id, stored.token)
        if stored and tier and (redacted_tier := redact_tier(tier, fingerprints)) != tier:
            archive.save_summary_result(session_id, stored.token, redacted_tier)

    def _load_forgotten_digests(self) -> dict[bytes, bytes]:
        occurrences = self._archive.list_occurrences(self.session.id)
        return {each.prefix_hash: each.digest for each in occurrences if each.deletion_id}

    def _iterate_occurrences(
        self,
        hashes: Sequence[bytes],
        digests: Collection[bytes] | None = None,
        required_hashes: Collection[bytes] = (),
    ) -> Iterator[tuple[StoredMessage, ChatMessage, Occurrence]]:
        """Yield messages with their neighbors' digests.

        With `digests`, only those that have one, are in `required_hashes`, or quote the archive.
        """
        archive, session_id = self._archive, self.session.id
        known_digests = self._load_forgotten_digests()
        successors = archive.find_successors(session_id, hashes)
        successors.update(zip(self.branch_hashes, self.branch_hashes[1:], strict=False))

        def load_digest(prefix_hash: bytes | None) -> bytes | None:
            if prefix_hash and prefix_hash not in known_digests:
                for neighbor in archive.read_messages(session_id, [prefix_hash]):
                    known_digests[prefix_hash] = parse_stored(neighbor).digest
            return known_digests.get(prefix_hash or b"")

        def iterate_parsed() -> Iterator[tuple[StoredMessage, ChatMessage]]:
            """Parse a whole batch first, because most neighbors are in the same batch."""
            for start in range(0, len(hashes), READ_BATCH_SIZE):
                batch = iterate_messages(
                    archive, session_id, hashes[start : start + READ_BATCH_SIZE]
                )
                pairs = [(stored, parse_stored(stored)) for stored in batch]
                known_digests.update((stored.prefix_hash, each.digest) for stored, each in pairs)
                yield from pairs

        for stored, message in iterate_parsed():
            prefix_hash = stored.prefix_hash
            is_relevant = digests is None or message.digest in digests
            if is_relevant or prefix_hash in required_hashes or find_quoted_indexes(message):
                neighbors = (
                    load_digest(stored.parent_hash),
                    load_digest(successors.get(prefix_hash)),
                )
                yield stored, message, Occurrence(prefix_hash, message.digest, *neighbors, None)

    def _describe_messages(self, messages: Collection[StoredMessage]) -> SessionMatches:
        branch_hashes = set(self.branch_hashes) if messages else set()
        indexes = sorted(m.log_index for m in messages if m.prefix_hash in branch_hashes)
        references = list(map(format_reference, indexes))
        return SessionMatches(self.session.name, references, len(messages) - len(indexes))

    def _replace_view(
        self, plan: PlanKey, old: View, new: View, hasher: CheckpointHasher, matches: SessionMatches
    ) -> None:
        if old.checkpoint and new.checkpoint:
            checkpoint = hasher.add_hashes(old.checkpoint, new.checkpoint, plan.anchor_index)
            new = structs.replace(new, checkpoint=checkpoint)
        if new != old:
            self._archive.replace_view(plan.id, new)
            if old.checkpoint and new.checkpoint != old.checkpoint:
                self._rewritten_checkpoints.add(hash(old.checkpoint))  # plans share them
                matches.checkpoint_count = len(self._rewritten_checkpoints)

    def _finish_edit(self, matches: SessionMatches) -> SessionMatches:
        """A session that only gains a rule keeps its index and its pending summary."""
        if matches.messages or matches.abandoned_message_count:
            delete_index(self._archive, self.session.id)
        self._archive.increment_revision(self.session.id, is_deletion=bool(matches))
        return matches


def _find_copied_deletion(
    occurrence: Occurrence, targets: Iterable[Occurrence], branch_hashes: set[bytes]
) -> bytes | None:
    """Return the deletion id of the target that `occurrence` is a resent copy of, if any."""
    for target in targets:
        is_on_same_branch = {target.prefix_hash, occurrence.prefix_hash} <= branch_hashes
        if not is_on_same_branch and occurrence.may_be_copy_of(target):
            return target.deletion_id
    return None


def _choose_search_text(message: ChatMessage) -> str:
    """Return a piece of the message that appears verbatim in its JSON, or "" to match any."""
    texts = (part.text[:2000] for part in message.parts if not part.is_immutable)
    runs: list[str] = [run for text in texts for run in _WORD_RUN.findall(text)]
    return max(runs, key=len, default="")


def _select_quotation_samples(texts: Iterable[str]) -> list[str]:
    """Return the pieces of `texts` most likely to be quoted: identifiers, then long phrases."""
    ranks: dict[str, tuple[bool, int]] = {}
    for text in texts:
        runs = (run for run in _WORD_RUN.findall(text) if len(run) >= _MIN_PHRASE_LENGTH)
        ranks |= {run: (False, len(run)) for run in runs}
        ranks |= {word: (True, len(word)) for word in _DISTINCTIVE_WORD.findall(text)}
    return heapq.nlargest(MAX_QUOTATION_SAMPLES, ranks, key=ranks.__getitem__)


def _contains_text(view: View, fingerprints: Collection[TextFingerprint]) -> bool:
    texts = [
        view.checkpoint.text if view.checkpoint else "",
        *(note.text for note in view.inserted_messages),
    ]
    if any(redact_text(text, fingerprints) != text for text in texts):
        return True
    return redact_tiers(view.tiers, fingerprints, ()) != view.tiers
