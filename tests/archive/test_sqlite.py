"""Restarts, edits and retries; and the archive as a file."""

import os
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ctxladder import ArchiveError, InputError
from tests.support.conversations import (
    SYSTEM_MESSAGE,
    generate_history,
    list_requests,
    make_assistant,
    make_tool_step,
    make_user,
    replay_history,
)
from tests.support.provider import extract_text


@pytest.fixture
def archive_path(tmp_path):
    return tmp_path / "archive" / "archive.sqlite3"


def execute_sql(archive_path, statement):
    with closing(sqlite3.connect(archive_path)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_edit_removes_the_old_branch_from_the_request(ladder):
    session, messages = ladder().session("s"), generate_history(30)
    old_output = replay_history(session, messages)[-1]
    edited = [
        *messages[:12],
        make_user("Stop: audit the refunds."),
        *generate_history(20, seed=7)[2:],
    ]
    assert "batch 0-10" in extract_text(old_output)
    assert "batch 0-10" not in extract_text(replay_history(session, edited)[-1])
    assert session.export() == edited[1:]
    assert session.export(all_branches=True) == messages[1:] + edited[12:]
    assert session.prepare(messages) == old_output


def test_message_changed_in_place_is_detected(ladder):
    session, messages = ladder().session("s"), generate_history(30)
    session.prepare(messages)
    messages[1]["content"] = "Never refund twice."
    assert "Never refund twice." in extract_text(session.prepare(messages))


def test_changing_system_messages_do_not_change_when_it_compacts(ladder):
    steady, changing = ladder().session("steady"), ladder().session("changing")
    for index, history in enumerate(list_requests(generate_history(25))):
        note = {"role": "system", "content": f"It is 9:{index:02}."}
        changing.prepare([note, *history[1:], note])
        steady.prepare(history)
        assert bool(changing.last.sleep) == bool(steady.last.sleep)


def test_equal_messages_are_stored_once_and_different_reasoning_apart(ladder, archive_path):
    running = ladder()
    for name in ("a", "b"):
        running.session(name).remember(
            [make_user("Hi"), make_assistant("Hello") | {"reasoning_content": name}]
        )
    assert [running.session(name).export()[1]["reasoning_content"] for name in "ab"] == ["a", "b"]
    assert execute_sql(archive_path, "SELECT count(*) FROM bodies") == [(3,)]


def test_two_ladders_alternating_on_a_session_match_one(ladder):
    expected = replay_history(
        ladder(archive_directory=os.environ["CTXLADDER_ARCHIVE_DIRECTORY"] + "2").session("s"),
        generate_history(25),
    )
    sessions = [ladder().session("s"), ladder().session("s")]
    assert [
        sessions[index % 2].prepare(h)
        for index, h in enumerate(list_requests(generate_history(25)))
    ] == expected


def test_many_writers_share_a_new_archive(ladder):
    def run_session(seed):
        session = ladder().session(f"s{seed}")
        replay_history(session, generate_history(15, seed=seed))
        return session.export(), session.last.notices

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_session, range(8))) == [
            (generate_history(15, seed=index)[1:], ()) for index in range(8)
        ]


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX")
def test_files_are_readable_only_by_their_owner(ladder, archive_path):
    ladder().session("s").prepare(generate_history(2))
    modes = {stat.S_IMODE(path.stat().st_mode) for path in archive_path.parent.iterdir()}
    assert (stat.S_IMODE(archive_path.parent.stat().st_mode), modes) == (0o700, {0o600})


def test_relative_directory_gets_a_gitignore(ladder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ladder(archive_directory=".memory").session("s").prepare(generate_history(2))
    assert (tmp_path / ".memory" / ".gitignore").read_text() == "*\n"


def test_without_an_archive_nothing_is_written_or_referred_to(ladder, archive_path):
    session = ladder(archive_recall=False).session("s")
    outgoing = replay_history(session, [*generate_history(25), *make_tool_step("line\n" * 20_000)])[
        -1
    ]
    assert "characters left out" in extract_text(outgoing)
    assert "#" not in extract_text(outgoing)
    assert session.prepare(outgoing) == outgoing
    assert not archive_path.parent.exists()


def test_exceeding_archive_max_bytes_warns_and_continues(ladder, caplog):
    session = ladder(archive_max_bytes=1000).session("s")
    replay_history(session, generate_history(25))
    assert "past archive_max_bytes" in caplog.text
    assert session.export() == generate_history(25)[1:]


def test_unwritable_directory_passes_fitting_requests_and_refuses_others(ladder, tmp_path):
    (tmp_path / "file").touch()
    session = ladder(archive_directory=tmp_path / "file" / "below").session("s")
    assert session.prepare(generate_history(12)) == generate_history(12)
    assert "goes unchanged" in session.last.notices[0]
    with pytest.raises(ArchiveError, match="below"):
        session.prepare(generate_history(30))


def test_failed_write_compacts_nothing_and_a_later_step_recovers(ladder, archive_path):
    session = ladder().session("s")
    session.prepare(generate_history(2))
    execute_sql(
        archive_path,
        "CREATE TRIGGER full BEFORE INSERT ON plans BEGIN SELECT raise(FAIL, 'full'); END",
    )
    assert session.prepare(generate_history(12)) == generate_history(12)
    with pytest.raises(ArchiveError, match="full"):
        session.prepare(generate_history(30))
    execute_sql(archive_path, "DROP TRIGGER full")
    assert len(session.prepare(generate_history(30))) < 20
    assert session.export() == generate_history(30)[1:]


@pytest.mark.parametrize(
    ("damage_file", "expected_error"),
    [
        (lambda path: execute_sql(path, "PRAGMA user_version = 99"), "format 99; upgrade"),
        (lambda path: execute_sql(path, "PRAGMA application_id = 5"), "not a ctxladder archive"),
        (lambda path: path.write_bytes(b"junk" * 999), "not a database"),
    ],
)
def test_unusable_file_is_refused_and_not_modified(
    ladder, archive_path, damage_file, expected_error
):
    with ladder() as first:
        first.session("s").prepare([SYSTEM_MESSAGE, make_user("Hi")])
    damage_file(archive_path)
    before = archive_path.read_bytes()
    with pytest.raises(ArchiveError, match=expected_error):
        ladder().session("s").prepare(generate_history(30))
    assert archive_path.read_bytes() == before


def test_exporting_an_unknown_session_is_an_error(ladder):
    with pytest.raises(InputError, match="no session 'nobody'"):
        ladder().session("nobody").export()
