"""Deleting sessions by age and by owner."""

import threading
import time

import pytest

from ctxladder import InputError
from ctxladder.engine import deletion, expiry
from tests.support.conversations import make_assistant, make_user

HISTORY = [make_user("The vault code is kestrel."), make_assistant("Noted."), make_user("Go on.")]


def set_age(running, name, days):
    archive, timestamp = running.store.archive, time.time() - days * expiry.SECONDS_PER_DAY
    archive.set_session_times(archive.load_session(name).id, timestamp, timestamp)


def create_session(running, name, age_days, **identity):
    running.session(name, **identity).remember([make_user(f"This is {name}.")])
    set_age(running, name, age_days)


def list_names(running):
    return sorted(overview.name for overview in running.sessions())


def test_retention_deletes_unused_sessions_on_opening(ladder, archive_url, tmp_path):
    running = ladder()
    create_session(running, "stale-osprey", 31)
    create_session(running, "recent", 29)
    create_session(running, "resumed", 31)
    running.session("resumed").remember([make_user("I am back.")])
    assert len(list_names(ladder())) == 3
    assert list_names(ladder(archive_retention_days=30)) == ["recent", "resumed"]
    for path in (tmp_path / "archive").glob("*[3l]"):
        assert b"This is stale-osprey" not in path.read_bytes()


def test_retention_repeats_in_the_background(ladder, monkeypatch):
    expire_sessions, is_deleted = expiry.expire_sessions, threading.Event()
    running = ladder()
    create_session(running, "s", 0)

    def expire_and_notify(archive, *arguments):
        expire_sessions(archive, *arguments)
        if not archive.load_session("s"):
            is_deleted.set()

    monkeypatch.setattr(expiry, "SWEEP_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(expiry, "expire_sessions", expire_and_notify)
    assert list_names(ladder(archive_retention_days=1)) == ["s"]
    set_age(running, "s", 2)
    assert is_deleted.wait(60)


def test_closing_cancels_a_background_sweep(ladder, monkeypatch):
    running, delete_sessions, is_started = ladder(), deletion._delete_sessions, threading.Event()
    create_session(running, "first", 2)
    create_session(running, "second", 3)
    sweeper = expiry.RetentionSweeper(running.store.archive)

    def delete_after_close(*arguments):
        is_started.set()
        sweeper._is_closed.wait(60)
        delete_sessions(*arguments)

    monkeypatch.setattr(deletion, "_delete_sessions", delete_after_close)
    sweeper.set_retention(1, in_background=True)
    assert is_started.wait(60)
    sweeper.close()
    assert list_names(running) == ["second"]


@pytest.mark.parametrize("target", [{"reference": "#1"}, {"text": "kestrel"}])
def test_expired_session_keeps_its_deletions(ladder, archive_url, target):
    running = ladder()
    session = running.session("s", owner="alice")
    session.prepare(HISTORY)
    session.forget(**target)
    set_age(running, "s", 31)
    assert list_names(ladder(archive_retention_days=30)) == []
    assert running.search("Noted", exact=True) == []
    outgoing = session.prepare(HISTORY)
    assert "kestrel" not in str(outgoing)
    assert session.export()[1:] == outgoing[1:] == HISTORY[1:]
    assert list_names(ladder(archive_retention_days=30)) == ["s"]


def test_forgetting_by_owner_and_age(ladder, archive_url):
    running = ladder()
    create_session(running, "alice-old", 40, owner="alice")
    create_session(running, "alice-new", 1, owner="alice")
    create_session(running, "bob-old", 40, owner="bob")
    create_session(running, "unowned", 1)

    def forget_sessions(**options):
        return [matches.session for matches in running.forget(**options).removed]

    assert forget_sessions(owner="alice", dry_run=True) == ["alice-new", "alice-old"]
    assert forget_sessions(owner="alice", older_than="30d") == ["alice-old"]
    assert forget_sessions(older_than="30d") == ["bob-old"]
    assert forget_sessions(owner="alice") == ["alice-new"]
    assert list_names(running) == ["unowned"]


@pytest.mark.parametrize("options", [{}, {"owner": ""}, {"text": "a", "owner": "alice"}])
def test_forgetting_needs_exactly_one_target(ladder, options):
    running = ladder()
    create_session(running, "s", 1, owner="alice")
    with pytest.raises(InputError):
        running.forget(**options)
    assert list_names(running) == ["s"]
