"""Every release opens the archives of every earlier format. The fixtures are never regenerated.

Beside each is what it held when it was written: a parent and its fork, with compactions, a
scripted model's tiers, pins, a forgotten message and a recall note.
"""

import itertools
import os
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from ctxladder import InputError, Ladder
from ctxladder.archive.sqlite.migrations import FORMAT_VERSION
from tests.support.conversations import (
    DATA_DIRECTORY,
    generate_history,
    load_data,
    make_assistant,
    make_user,
)
from tests.support.provider import extract_text


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def contents(request, tmp_path):
    shutil.copytree(DATA_DIRECTORY / f"archive-{request.param}", tmp_path / "archive")
    return load_data(f"archive-{request.param}/contents.json")


@pytest.mark.parametrize("name", ["parent", "fork"])
def test_archive_opens_with_all_its_contents(ladder, contents, name):
    session, expected = ladder(window=200_000).session(name), contents[name]
    assert session.export() == expected["originals"]
    assert [[pin.id, pin.text, pin.position] for pin in session.pins()] == expected["pins"]
    # The stored reports without an author are those of deletions, which are not compactions.
    assert [loss.sleep.author for loss in session.inspect()] == [*filter(None, expected["sleeps"])]
    compaction_counts = {overview.name: overview.sleeps for overview in ladder().sessions()}
    assert compaction_counts[name] == len(session.inspect())
    assert "report_0_1" in session.recall("report_0_1")
    assert session.prepare(expected["history"]) == expected["request"]
    assert session.prepare(expected["request"]) == expected["request"]


def test_session_continues_from_its_last_request(ladder, contents):
    session, expected = ladder().session("parent"), contents["parent"]
    assert all(text in extract_text(expected["request"]) for text in ("late parcels", "<recalled>"))
    new_messages = [
        make_assistant("It was fine."),
        make_user("Next week, then."),
        *generate_history(20, seed=9)[2:],
    ]
    outgoing_text = extract_text(session.prepare(expected["request"] + new_messages))
    assert session.last.sleep
    assert "Prices are in euros." in outgoing_text
    assert session.export() == expected["originals"] + new_messages
    assert "4821" in extract_text(expected["history"])
    assert "4821" not in extract_text(
        [session.prepare(expected["history"] + new_messages), session.export()]
    )


@pytest.fixture
def format_1_directory(tmp_path):
    return shutil.copytree(DATA_DIRECTORY / "archive-1", tmp_path / "archive")


def describe_schema(directory):
    with closing(sqlite3.connect(directory / "archive.sqlite3")) as database:
        return database.execute(
            "SELECT object.name, info.name, info.type FROM sqlite_master AS object"
            " LEFT JOIN pragma_table_info(object.name) AS info ORDER BY 1, info.cid"
        ).fetchall()


def test_deletion_applies_to_edited_history(ladder, contents):
    history = contents["parent"]["history"]
    edited_history = [history[0], make_user("Hello."), make_assistant("Hi."), *history[1:4]]
    outgoing = ladder().session("parent").prepare(edited_history)
    assert outgoing[3] == make_user("[forgotten]")


def test_format_1_deletion_no_longer_reaches_unrelated_sessions(ladder, format_1_directory):
    opening = load_data("archive-1/contents.json")["parent"]["history"][:2]
    assert ladder().session("unrelated").prepare(opening) == opening


def test_format_2_keeps_owners_forks_and_forgotten_texts(ladder, tmp_path):
    shutil.copytree(DATA_DIRECTORY / "archive-2", tmp_path / "archive")
    with pytest.raises(InputError, match="another owner"):
        ladder().session("fork", owner="bob")
    outgoing = ladder().session("fork").prepare([make_user("See report_0_2")])
    assert outgoing[0]["content"].startswith("See [forgotten]\n\n<pinned")
    assert [each.session for each in ladder().session("parent").forget("#2").removed] == [
        "parent",
        "fork",
    ]


def test_migrated_schema_equals_a_new_one(ladder, format_1_directory, tmp_path):
    for directory in (format_1_directory, tmp_path / "new"):
        ladder(archive_directory=directory).session("s").pin("A pin.")
    assert describe_schema(format_1_directory) == describe_schema(tmp_path / "new")


@pytest.mark.parametrize(
    ("prefix", "is_anonymous"), [("auto-3f9c2a71d0be", True), ("auto-deploy", False)]
)
def test_proxy_sessions_get_their_owner_from_their_name(
    ladder, format_1_directory, prefix, is_anonymous
):
    name = f"{prefix}@5be1c07a94d2e8b3"
    with closing(sqlite3.connect(format_1_directory / "archive.sqlite3")) as database, database:
        database.execute("UPDATE sessions SET name = ? WHERE name = 'parent'", (name,))
        [(head_hash,)] = database.execute("SELECT head FROM sessions WHERE name = ?", (name,))
        hashes = [head_hash] * len(load_data("archive-1/contents.json")["parent"]["originals"])
    continued_name = ladder().store.find_continued_session("@5be1c07a94d2e8b3", hashes, [1])
    assert continued_name == (name if is_anonymous else None)


def migrate_until_killed(directory, statement_number):
    connect, statement_counter = sqlite3.connect, itertools.count(1)

    def kill_at_statement(_):
        if next(statement_counter) == statement_number:
            signal.raise_signal(signal.SIGKILL)

    def connect_with_trace(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA cache_size = 1")  # so that uncommitted pages reach the disk
        database.set_trace_callback(kill_at_statement)
        return database

    sqlite3.connect = connect_with_trace
    yield Ladder(archive_directory=directory).sessions()


@pytest.mark.skipif(os.name != "posix", reason="signals are POSIX")
def test_migration_survives_a_kill_at_any_point(ladder, tmp_path):
    from tests.integration.drills.processes import Child

    expected = load_data("archive-1/contents.json")["parent"]
    for statement_number in itertools.count(1, 9):
        directory = shutil.copytree(DATA_DIRECTORY / "archive-1", tmp_path / f"{statement_number}")
        has_finished = Child(migrate_until_killed, directory, statement_number).results()
        with ladder(window=200_000, archive_directory=directory) as reopened:
            assert reopened.session("parent").export() == expected["originals"]
            assert reopened.session("parent").prepare(expected["history"]) == expected["request"]
        if has_finished:
            break
    assert statement_number > 80


def test_read_only_format_1_archive_is_readable_and_not_modified(
    ladder, format_1_directory, monkeypatch
):
    monkeypatch.setattr(os, "access", lambda *_: False)  # modes do not restrict root
    expected = load_data("archive-1/contents.json")["parent"]
    session = ladder().session("parent")
    assert session.export() == expected["originals"]
    assert "report_0_1" in session.recall("report_0_1")
    session.prepare([make_user("A new branch.")])
    assert "writable" in session.last.notices[0]
    original_data = (DATA_DIRECTORY / "archive-1" / "archive.sqlite3").read_bytes()
    assert [path.read_bytes() for path in format_1_directory.glob("archive*")] == [original_data]
