"""The archive under faults, and conversations that share it."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from ctxladder import ArchiveError
from ctxladder.archive.sql.search_index import SqlSearchIndex
from ctxladder.archive.sqlite import connection
from tests.integration.drills.state_machine import StateMachine
from tests.support.conversations import generate_history, replay_history
from tests.support.provider import build_reply, count_tokens, serve_provider
from tests.support.proxy import API_KEY, RunningProxy

if os.name == "posix":
    from tests.integration.drills import storage

requires_posix = pytest.mark.skipif(
    os.name != "posix", reason="signals, limits and modes are POSIX"
)


@pytest.fixture
def archive_directory(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def other_connection(archive_directory):
    """Another program's connection to the archive."""
    archive_directory.mkdir()
    with closing(
        sqlite3.connect(archive_directory / "archive.sqlite3", isolation_level=None)
    ) as database:
        yield database


@requires_posix
@pytest.mark.parametrize("seed", range(6))
def test_a_kill_loses_nothing_and_changes_no_request(seed, tmp_path):
    assert storage.kill_process(seed, tmp_path)["kills"] == 1


@requires_posix
@pytest.mark.parametrize("seed", [1, 3])
def test_full_disk_compacts_no_unarchived_message(seed, tmp_path):
    assert storage.fill_disk(seed, tmp_path)["refused"]


@requires_posix
def test_damage_is_harmless_or_reported(tmp_path_factory):
    results = [
        storage.damage_file(seed, tmp_path_factory.mktemp("damage")) for seed in [*range(20), 149]
    ]
    assert sum(each["detected"] for each in results) > 10


@requires_posix
def test_a_read_only_archive_can_be_read():
    assert storage.use_read_only()


@requires_posix
def test_eight_processes_share_an_archive(tmp_path):
    assert storage.share_archive(0, tmp_path, step_count=6)["requests"] == 8 * 2 * 7


@pytest.mark.parametrize("seed", [*range(10), 74, 210, 455, 847, 893, 1079, 1556])
def test_state_machine_finds_no_leak_loss_or_overflow(seed, tmp_path):
    assert StateMachine(seed, tmp_path).run_operations()["compactions"]


@pytest.mark.parametrize("body_format", ["chat", "checkpoint"])
def test_changed_byte_raises_archive_error(ladder, other_connection, body_format):
    replay_history(ladder().session("s"), generate_history(20))
    other_connection.execute(
        "UPDATE bodies SET json = CAST(replace(json, 'batch', 'botch') AS BLOB) WHERE format = ?",
        (body_format,),
    )
    with pytest.raises(
        ArchiveError, match=r"is damaged .*does not match its checksum.*restore a copy"
    ):
        ladder().session("s").inspect()


def test_export_prints_the_intact_messages_of_a_damaged_archive(ladder, other_connection):
    ladder().session("s").remember(generate_history(5))
    other_connection.execute(
        "UPDATE bodies SET json = CAST(replace(json, 'report_0_1', 'x') AS BLOB)"
    )
    command = [sys.executable, "-m", "ctxladder", "export", "--session", "s"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert list(map(json.loads, process.stdout.splitlines())) == [
        *generate_history(5)[1:5],
        *generate_history(5)[6:],
    ]
    assert process.returncode == 1
    assert re.fullmatch(r"ctxladder: 1 of .* 11 messages .*message #5 .*\n", process.stderr)


@requires_posix
def test_the_proxy_forwards_past_a_damaged_archive_and_then_recovers(archive_directory, caplog):
    archive_directory.mkdir()
    (archive_directory / "archive.sqlite3").write_bytes(b"junk" * 999)
    with serve_provider(lambda path, _: build_reply(path, "Done.")) as (url, requests):
        proxy = RunningProxy(url, model_summaries=False)
        assert proxy.post_chat(generate_history(20)).is_success
        shutil.rmtree(archive_directory)
        assert proxy.post_chat(generate_history(20)).is_success
        proxy.stop()
    assert [count_tokens(body) > 4000 for *_, body in requests] == [True, False]
    assert "move its directory aside" in caplog.text
    assert API_KEY not in caplog.text


def test_lock_timeout_is_shortened_until_a_write_succeeds(ladder, other_connection, monkeypatch):
    monkeypatch.setattr(connection, "LOCK_TIMEOUT_SECONDS", 0.1)
    running = ladder()
    session = running.session("s")
    session.prepare(generate_history(2))
    other_connection.execute("BEGIN IMMEDIATE")
    assert session.prepare(generate_history(12)) == generate_history(12)
    assert "close the program that holds it" in session.last.notices[0]
    assert running.store._archive._database.query("PRAGMA busy_timeout") == [(5,)]
    with pytest.raises(ArchiveError, match="locked"):
        session.prepare(generate_history(30))
    other_connection.execute("ROLLBACK")
    assert count_tokens(session.prepare(generate_history(30))) < 8000
    assert running.store._archive._database.query("PRAGMA busy_timeout") == [(100,)]
    assert session.export() == generate_history(30)[1:]


@requires_posix
@pytest.mark.parametrize("event", ["deleted", "file moved", "restored"])
def test_running_ladder_follows_a_deleted_or_replaced_archive(
    ladder, archive_directory, tmp_path, event
):
    with ladder() as first:
        first.session("s").prepare(generate_history(3))
    shutil.copytree(archive_directory, tmp_path / "copy")
    session = ladder().session("s")
    replay_history(session, generate_history(15))
    if event == "file moved":
        (archive_directory / "archive.sqlite3").replace(tmp_path / "copy" / "archive.sqlite3")
    else:
        shutil.rmtree(archive_directory)
    if event == "restored":
        (tmp_path / "copy").rename(archive_directory)
    session.prepare(generate_history(30))
    assert ladder().session("s").export() == generate_history(30)[1:]
    if event == "file moved":
        assert (
            ladder(archive_directory=tmp_path / "copy").session("s").export()
            == generate_history(15)[1:]
        )


@pytest.mark.parametrize("method_name", ["read_chunks", "read_passages"])
def test_recall_survives_a_concurrent_deletion(ladder, monkeypatch, method_name):
    session, others = ladder().session("s"), [ladder().session("s")]
    session.remember(generate_history(5))
    read_rows = getattr(SqlSearchIndex, method_name)

    def read_rows_after_deletion(*arguments):
        while others:
            others.pop().forget("#1")
        return read_rows(*arguments)

    monkeypatch.setattr(SqlSearchIndex, method_name, read_rows_after_deletion)
    assert "report_0_3" in session.recall("report_0_3")
    assert not others


def test_commit_waits_while_another_process_checkpoints(ladder, archive_directory, monkeypatch):
    """A commit and a checkpoint at the same time can corrupt SQLite up to 3.51.2."""
    monkeypatch.setattr(connection, "LOCK_TIMEOUT_SECONDS", 0.05)
    session = ladder().session("s")
    session.prepare(generate_history(1))
    with closing(sqlite3.connect(archive_directory / "archive.sqlite3-lock")) as mutex:
        mutex.execute("BEGIN IMMEDIATE")  # as a commit or a checkpoint holds it
        session.prepare(generate_history(2))
        assert session.export() == generate_history(1)[1:]
    session.prepare(generate_history(2))
    assert session.export() == generate_history(2)[1:]
