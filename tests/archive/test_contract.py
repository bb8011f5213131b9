"""The `Archive` protocol, on every back end."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctxladder.archive.base import (
    ROOT_HASH,
    Alias,
    ConflictError,
    NewPlan,
    PlanKey,
    SessionChanges,
    StoredMessage,
    StoredSummary,
)
from ctxladder.archive.sqlite import SqliteArchive
from ctxladder.core.occurrences import Occurrence
from ctxladder.core.pins import Pin
from ctxladder.core.redaction import TextFingerprint
from ctxladder.core.settings import Settings
from ctxladder.core.view import Checkpoint, Tier, View
from tests.support.conversations import make_user

TIER = Tier(0, 2, ("[1] The parcel left on Monday.",), seen_message_count=2)
VIEW = View(checkpoint=Checkpoint.create_unrendered((TIER,)))


@pytest.fixture
def open_archive(archive_url, tmp_path):
    """A factory for connections to one archive. Each stands for another process."""
    archives = []

    def create_archive():
        if archive_url:
            from ctxladder.archive.postgres import PostgresArchive

            archives.append(PostgresArchive(archive_url))
        else:
            archives.append(SqliteArchive(Settings(archive_directory=str(tmp_path / "archive"))))
        return archives[-1]

    yield create_archive
    for each in archives:
        each.close()


@pytest.fixture
def archive(open_archive):
    return open_archive()


def append_texts(archive, session, texts, archived_at=100.0, start=None):
    """Commit `texts` after `start` messages, by default after the head. Return the new record."""
    hashes = archive.read_branch(session.id, session.head_hash)[:start]
    messages = []
    for text in texts:
        parent_hash = hashes[-1] if hashes else ROOT_HASH
        prefix_hash = hash_text(text)
        raw = make_user(text)
        messages.append(StoredMessage(prefix_hash, parent_hash, len(hashes), archived_at, raw))
        hashes.append(prefix_hash)
    changes = SessionChanges(session.id, hashes[-1], len(hashes), session.calibration, messages)
    archive.commit_changes(changes, session.revision)
    return archive.load_session_by_id(session.id)


def hash_text(text):
    return text.encode(errors="replace")[:16].ljust(16, b"\0")


def create_session(archive, name, texts, owner=None, is_anonymous=False):
    return append_texts(archive, archive.create_session(name, owner, is_anonymous), texts)


def add_plan(archive, session_id, aliases=None):
    session = archive.load_session_by_id(session_id)
    key = PlanKey(session.message_count - 1, 0, session.head_hash, b"policy", session.head_hash)
    head = session.head_hash, session.message_count, session.calibration
    changes = SessionChanges(session_id, *head, plan=NewPlan(key, VIEW, None, aliases or {}))
    archive.commit_changes(changes, session.revision)
    return archive.list_plans(session_id)[-1]


def list_texts(archive, session):
    stored = archive.read_messages(session.id, archive.list_hashes(session.id, "index"))
    return [message.raw["content"] for message in stored]


def run_concurrently(function, count):
    barrier = threading.Barrier(count)

    def run_after_barrier(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(count) as executor:
        return list(executor.map(run_after_barrier, range(count)))


def test_archive_is_created_on_first_use(archive):
    assert archive.list_overviews() == []
    assert not archive.exists
    assert not archive.is_open
    create_session(archive, "a", ["one"])
    archive.check_integrity()
    assert archive.exists
    assert archive.is_open
    assert archive.measure_size() > 0


def test_concurrent_first_uses_create_one_schema_secret_and_session(open_archive):
    archives = [open_archive() for _ in range(6)]

    def use_archive(index):
        return archives[index].load_secret(), archives[index].create_session("a", None, False).id

    assert len(set(run_concurrently(use_archive, len(archives)))) == 1


def test_any_text_is_stored_unchanged(archive):
    texts = ["nul \0 byte", "\uffff0 \uffff", "中文 🙂", "'; DROP TABLE pins; -- ?1 $1 %s \\"]
    for text in texts:
        session = create_session(archive, text, [text, "lone \ud800"], owner=text)
        archive.add_host_key(session.id, "kind", text)
        assert (session.name, session.owner) == (text, text)
        assert archive.find_sessions_by_host_key("kind", text) == [session]
        assert list_texts(archive, session) == [text, "lone \ud800"]
        assert archive.search_messages(session.id, [text]) == [hash_text(text)]
    assert sorted(archive.list_host_keys("kind").values()) == sorted([text] for text in texts)


def test_branches_share_their_prefix(archive):
    first = create_session(archive, "a", ["one", "two", "three"])
    second = append_texts(archive, first, ["other"], archived_at=200.0, start=1)
    one, two, three, other = map(hash_text, ["one", "two", "three", "other"])
    assert archive.read_branch(first.id, first.head_hash) == [one, two, three]
    assert archive.read_branch(first.id, second.head_hash, 1) == [other]
    assert archive.read_branch_start(second, 1) == [one]
    assert archive.read_branch_start(second, 20) == [one, other]
    assert archive.list_hashes(first.id, "time") == [one, two, three, other]
    assert archive.list_hashes(first.id, "index") == [one, two, other, three]
    assert archive.count_stored(first.id, [one, two, b"unknown"]) == 2
    assert archive.count_stored_anywhere([one, other, b"unknown"]) == 2
    assert archive.find_successors(first.id, [one, three]) == {one: other}
    assert archive.find_by_hash_prefix(b"thr") == [("a", three, 2)]
    assert archive.search_messages(first.id, ["o"], among=[two, other]) == [other, two]
    assert archive.get_archive_time(first.id, other) == 200
    assert archive.get_latest_archive_time(first.id, before=200) == 100


def test_message_keeps_its_first_form(archive):
    session = create_session(archive, "a", ["the same sixteen bytes"])
    append_texts(archive, session, ["the same sixteen letters"], start=0)
    assert list_texts(archive, session) == ["the same sixteen bytes"]


def test_only_one_concurrent_commit_of_a_revision_succeeds(open_archive):
    archives = [open_archive() for _ in range(4)]
    create_session(archives[0], "a", ["one"])
    sessions = [each.load_session("a") for each in archives]

    def commit_text(index):
        try:
            return append_texts(archives[index], sessions[index], [f"writer {index}"])
        except ConflictError:
            return None

    assert len(list(filter(None, run_concurrently(commit_text, len(archives))))) == 1
    assert len(list_texts(archives[0], sessions[0])) == 2


def test_sessions_store_the_same_texts_concurrently_in_opposite_orders(archive):
    texts = [f"text {number}" for number in range(300)]
    orders = [texts, texts[::-1]]
    sessions = run_concurrently(lambda n: create_session(archive, f"s{n}", orders[n]), 2)
    assert [list_texts(archive, session) for session in sessions] == orders


def test_failed_transaction_writes_nothing(archive):
    session = create_session(archive, "a", ["one"])

    def fail_after_writing():
        with archive.create_transaction():
            archive.delete_session(session.id)
            create_session(archive, "b", ["two"])
            raise KeyError

    with pytest.raises(KeyError):
        fail_after_writing()
    assert archive.list_sessions() == [session]
    assert list_texts(archive, session) == ["one"]


def test_anonymous_sessions_are_found_only_by_their_owner(archive):
    longer = create_session(archive, "a", ["one", "two"], "ann", is_anonymous=True)
    shorter = create_session(archive, "b", ["one"], "ann", is_anonymous=True)
    create_session(archive, "named", ["one"], "ann")
    create_session(archive, "other", ["one"], "bob", is_anonymous=True)
    matches = archive.find_anonymous_sessions("ann", hash_text("one"), 8)
    assert matches == [(shorter, 100), (longer, 100)]
    assert archive.list_anonymous_sessions("ann") == [longer, shorter]
    assert archive.find_copies(longer.id, [hash_text("one")]) == [("b", 0), ("named", 0)]


def test_deleted_session_passes_its_forks_to_its_parent(archive):
    root, middle, leaf = (create_session(archive, name, ["shared", name]) for name in "abc")
    archive.update_lineage(middle.id, None, root.id)
    archive.update_lineage(leaf.id, None, middle.id)
    assert [each.name for each in archive.list_descendants(root.id)] == ["b", "c"]
    archive.delete_session(middle.id)
    assert archive.load_session("c").parent_id == root.id
    assert list_texts(archive, leaf) == ["shared", "c"]
    assert archive.read_messages(middle.id, [hash_text("shared")]) == []
    assert archive.create_session("b", None, False).id > leaf.id


def test_plans_and_aliases_are_stored_copied_and_replaced(archive):
    source = create_session(archive, "a", ["one", "two"], "ann")
    target = create_session(archive, "b", ["one", "two"])
    alias = Alias(source.head_hash, 1, True, source.id)
    plan = add_plan(archive, source.id, {b"outgoing": alias})
    archive.copy_plans(target.id, [plan.id])
    archive.copy_aliases(source.id, target.id, {source.head_hash})
    assert archive.find_aliases("ann", [b"outgoing"]) == {b"outgoing": [alias]}
    copied_alias = alias._replace(session_id=target.id)
    assert archive.find_aliases(None, [b"outgoing"]) == {b"outgoing": [copied_alias]}
    assert archive.search_plans(source.id, ["Monday"]) == {plan.id}
    archive.replace_view(plan.id, View())
    assert archive.search_plans(source.id, ["Monday"]) == set()
    assert archive.load_view(archive.list_plans(target.id)[0].id) == VIEW
    archive.delete_session(source.id)
    with pytest.raises(ConflictError):
        archive.load_view(plan.id)


def test_pins_keep_their_ids(archive):
    source, target = (create_session(archive, name, ["one"]) for name in "ab")
    head_hash = source.head_hash
    assert archive.add_pin(source.id, head_hash, 0, None, is_temporary=True) == 1
    assert archive.list_pins(source.id, [head_hash]) == [Pin(1, position=0, is_temporary=True)]
    plan = add_plan(archive, source.id)
    assert archive.add_pin(source.id, head_hash, 0, "Use euros.", is_temporary=False) == 2
    assert archive.add_pin(source.id, head_hash, 0, None, is_temporary=False) == 1
    assert archive.map_pins_to_last_plan(source.id) == {1: 0, 2: plan.id}
    assert archive.copy_pins(source.id, target.id, {head_hash}) == {1, 2}
    archive.remove_message_pin(source.id, head_hash)
    archive.replace_pin_text(source.id, 2, "Use yen.")
    assert not archive.remove_pin(source.id, 1)
    assert archive.list_pins(source.id, [head_hash]) == [Pin(2, text="Use yen.")]
    expected_pins = [Pin(1, position=0), Pin(2, text="Use euros.")]
    assert archive.list_pins(target.id, [head_hash]) == expected_pins


def test_records_of_deletions_are_never_reverted(archive):
    session = create_session(archive, "a", ["one"], "ann", is_anonymous=True)
    forgotten = Occurrence(session.head_hash, b"digest", None, None, b"deletion")
    archive.add_occurrences(session.id, [forgotten])
    archive.add_occurrences(session.id, [forgotten._replace(next_digest=b"n", deletion_id=None)])
    assert archive.list_anonymous_occurrences("ann") == [forgotten._replace(next_digest=b"n")]
    fingerprint = TextFingerprint.create("hunter2")
    archive.add_fingerprints("scope", [fingerprint, fingerprint])
    assert archive.list_fingerprints(["scope", "other"]) == [fingerprint]
    for deleted_at in (1.5, 1799000000.25):
        archive.add_tombstone("a", deleted_at)
        assert archive.get_tombstone_time("a") == deleted_at


def make_summary(token):
    return StoredSummary(token, 0, 2, b"last", b"policy", has_mutable_suffix=0)


def test_only_one_concurrent_claim_of_a_summary_succeeds(open_archive):
    archives = [open_archive() for _ in range(4)]
    session_id = create_session(archives[0], "a", ["one", "two"]).id

    def claim_summary(index):
        session = archives[index].load_session("a")
        return archives[index].claim_summary(session, make_summary(b"%d" % index), None, 600)

    results = run_concurrently(claim_summary, len(archives))
    assert results.count(True) == 1
    assert archives[0].load_summary(session_id) == make_summary(b"%d" % results.index(True))


def test_summary_is_abandoned_when_its_lease_expires(archive):
    session = create_session(archive, "a", ["one", "two"])
    assert archive.claim_summary(session, make_summary(b"first"), None, -1)
    assert archive.load_summary(session.id).state == "abandoned"
    archive.renew_summary_lease(session.id, b"first", 600)
    assert archive.load_summary(session.id).state == "pending"
    assert archive.claim_summary(session, make_summary(b"second"), b"first", -1)
    archive.save_summary_result(session.id, b"first", None)
    archive.save_summary_result(session.id, b"second", TIER)
    assert archive.load_summary(session.id).state == "finished"
    assert archive.load_summary_tier(session.id, b"second") == TIER
    assert archive.load_summary_tier(session.id, b"first") is None


def test_deletion_removes_the_summary_and_rejects_earlier_claims(archive):
    session = create_session(archive, "a", ["one", "two"])
    archive.claim_summary(session, make_summary(b"first"), None, 600)
    archive.increment_revision(session.id, is_deletion=True)
    archive.save_summary_result(session.id, b"first", TIER)
    assert not archive.claim_summary(session, make_summary(b"second"), None, 600)
    assert archive.load_summary(session.id) is None
