"""What only the PostgreSQL back end has: its URL, schema and locks, and `migrate`."""

import shutil
import sqlite3
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import rich.pretty
from click.testing import CliRunner

from ctxladder import ArchiveError, Ladder, SettingsError
from ctxladder.archive.sqlite.table_source import SqliteTableSource
from ctxladder.cli import ctxladder
from ctxladder.hosts.dsh.config import build_config_schema
from tests.support.conversations import (
    DATA_DIRECTORY,
    generate_history,
    load_data,
    make_user,
    replay_history,
)

HISTORY = generate_history(20)


def format_traceback(raised):
    """Return the messages of the whole exception chain, without source lines."""
    lines = traceback.format_exception(raised.value)
    return "".join(line for line in lines if not line.startswith("  File"))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:osprey@quill@127.0.0.1/db",
        "postgresql://ann:osprey/quill@127.0.0.1/db",
        "postgresql://ann:osprey%quill@127.0.0.1/db",
        "postgresql://ann:osprey/db",
        "postgresql://127.0.0.1/db?password=osprey&quill",
        "postgresql://127.0.0.1?password=osprey@quill",
        "mysql://ann:osprey@127.0.0.1/db",
        b"postgresql://ann:osprey@127.0.0.1/db",
    ],
)
def test_invalid_url_is_rejected_without_being_quoted(url):
    with pytest.raises(SettingsError, match=r"^archive_url must") as raised:
        Ladder(archive_url=url)
    assert not any(word in format_traceback(raised) for word in ("osprey", "quill"))


def test_password_is_not_shown_or_stored(postgres_url, postgres_server, ladder, caplog):
    caplog.set_level("DEBUG")
    instance = ladder()
    replay_history(instance.session("s"), HISTORY)
    with pytest.raises(ArchiveError, match="password authentication failed") as raised:
        ladder(archive_url=postgres_url.replace("staple", "stable")).session("s").prepare(HISTORY)
    texts = repr(instance.settings), rich.pretty.pretty_repr(instance.settings), caplog.text
    assert "horse" not in "".join([*texts, instance.store.location, format_traceback(raised)])
    assert b"horse" not in postgres_server.dump_bytes(postgres_url)
    assert "archiveUrl" not in build_config_schema()
    assert repr(instance.settings) == repr(ladder(archive_url="").settings), "repr is hashed"


def test_missing_extra_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ctxladder.archive.postgres", None)
    with pytest.raises(SettingsError, match=r'pip install "\.\[postgres\]"'):
        Ladder(archive_url="postgresql://127.0.0.1/db")


def test_temporary_and_disabled_archives_do_not_use_the_database(postgres_url, ladder, tmp_path):
    ladder(archive_directory=tmp_path / "other").session("s").prepare(HISTORY)
    ladder(archive_recall=False).session("s").prepare(HISTORY)
    assert not ladder().store.exists


@pytest.mark.parametrize(
    ("statement", "expected_error"),
    [
        ("UPDATE format_version SET version = 99", "has format 99; upgrade ctxladder"),
        ("DROP TABLE format_version", "is not an archive"),
        ("UPDATE bodies SET json = 'null'", "does not match its checksum"),
    ],
)
def test_unusable_schema_is_reported(
    postgres_url, postgres_server, ladder, statement, expected_error
):
    ladder().session("s").prepare(HISTORY[:2])
    postgres_server.run_sql(statement, postgres_url)
    with pytest.raises(ArchiveError, match=expected_error):
        ladder().store.check_integrity()


def test_database_that_cannot_store_all_text_is_rejected(postgres_server, ladder):
    url = postgres_server.create_database("ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(ArchiveError, match="has the encoding LATIN1"):
        ladder(archive_url=url).session("s").pin("中文")


def test_open_transaction_does_not_block_other_sessions(postgres_url, ladder):
    instance = ladder()
    instance.session("busy").prepare(HISTORY[:2])
    archive, other = instance.store._archive, instance.get_host_session("other")
    session_id = archive.load_session("busy").id
    with archive.create_transaction(session_id=session_id), ThreadPoolExecutor(1) as executor:
        executor.submit(other.prepare, HISTORY).result()
        executor.submit(other.record_origin, "codex", "/project").result()
    assert other.last.sleep
    assert "codex" in [overview.client for overview in instance.sessions()]


def test_messages_that_a_failover_lost_are_archived_again(postgres_url, postgres_server, ladder):
    session = ladder(window=200_000).session("s")
    session.prepare(HISTORY[:6])
    postgres_server.run_sql(
        "DELETE FROM entries WHERE position > 0; TRUNCATE epoch;"
        " UPDATE sessions SET length = 1, head = (SELECT link FROM entries)",
        postgres_url,
    )
    session.prepare(HISTORY)
    assert ladder().session("s").export() == HISTORY[1:]


def test_recall_is_equal_on_both_back_ends(postgres_url, ladder):
    messages = load_data("research.json")["messages"]
    sessions = [ladder(archive_url=url).session("s") for url in ("", postgres_url)]
    for session in sessions:
        session.remember([*messages, make_user("Le café était fermé. 咖啡馆关门了。")])
    queries = [m["content"][:80] for m in messages if m["role"] == "user"] + ["cafe", "咖啡馆"]
    expected, results = ([session.recall(query) for query in queries] for session in sessions)
    assert results == expected
    assert len(set(results)) > 5
    assert "café" in results[-1]


def migrate_archive(url):
    return CliRunner().invoke(ctxladder, ["migrate", "--to", url], catch_exceptions=False).output


@pytest.fixture
def source_path(tmp_path):
    return shutil.copytree(DATA_DIRECTORY / "archive-2", tmp_path / "archive") / "archive.sqlite3"


@pytest.mark.parametrize("version", [1, 2])
def test_migrated_archive_continues_its_sessions(postgres_url, ladder, tmp_path, version):
    shutil.copytree(DATA_DIRECTORY / f"archive-{version}", tmp_path / "archive")
    source = ladder(archive_url="")
    source.session("parent").recall("report_0_1")
    source.session("deleted").remember(HISTORY)
    source.session("deleted").forget()
    owner_seed = source.store.derive_owner_seed(b"key")
    assert "Sessions: 2." in migrate_archive(postgres_url)
    target = ladder(window=200_000)
    assert target.sessions() == source.sessions()
    assert target.store.derive_owner_seed(b"key") == owner_seed
    for name in ("parent", "fork"):
        session, expected = (
            target.session(name),
            load_data(f"archive-{version}/contents.json")[name],
        )
        assert session.export() == expected["originals"]
        assert session.prepare(expected["history"]) == expected["request"]
        assert "report_0_1" in session.recall("report_0_1")
    new_session = ladder().session("new")
    replay_history(new_session, HISTORY)
    assert new_session.export() == HISTORY[1:]


def test_migration_rejects_a_database_with_data(postgres_url, ladder, source_path):
    ladder().session("existing").pin("A pin.")
    with pytest.raises(ArchiveError, match="is not empty"):
        migrate_archive(postgres_url)
    assert [overview.name for overview in ladder().sessions()] == ["existing"]


@pytest.mark.parametrize("fault", ["checksum", "changed", "differs"])
def test_failed_migration_copies_nothing(postgres_url, ladder, source_path, monkeypatch, fault):
    read_rows, tables_read = SqliteTableSource.read_rows, []

    def read_rows_with_fault(self, table, columns):
        rows = list(read_rows(self, table, columns))
        if table == "pins" and table not in tables_read:
            tables_read.append(table)
            if fault == "changed":
                ladder(archive_url="").session("parent").pin("A late pin.")
            return rows[1:] if fault == "differs" else rows
        return rows

    monkeypatch.setattr(SqliteTableSource, "read_rows", read_rows_with_fault)
    if fault == "checksum":
        with closing(sqlite3.connect(source_path)) as connection, connection:
            connection.execute("UPDATE entries SET seal = seal + 1 WHERE position = 3")
    with pytest.raises(ArchiveError, match=fault):
        migrate_archive(postgres_url)
    assert ladder().sessions() == []
