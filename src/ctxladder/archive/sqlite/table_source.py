"""Reading all tables as of one moment, to copy them to another back end."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ctxladder.archive.sqlite.connection import SqliteDatabase
from ctxladder.core.errors import ArchiveError

_UNERASED_CONDITIONS = {"bodies": "WHERE hash != id", "segments": "WHERE session IS NOT NULL"}


class SqliteTableSource:
    """Implements `TableSource`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._data_version = self._read_data_version()
        connection.execute("BEGIN")

    def read_rows(self, table: str, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
        condition = _UNERASED_CONDITIONS.get(table, "")
        return self._connection.execute(f"SELECT {', '.join(columns)} FROM {table} {condition}")

    def read_last_id(self, table: str) -> int:
        sql = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = ?"
        return int(self._connection.execute(sql, (table,)).fetchone()[0])

    def check_unchanged(self) -> None:
        self._connection.rollback()
        if self._read_data_version() != self._data_version:
            raise ArchiveError(
                "the archive changed while it was being copied, so the copy was discarded;"
                " stop the programs that use it, and migrate again"
            )

    def _read_data_version(self) -> int:
        return int(self._connection.execute("PRAGMA data_version").fetchone()[0])


@contextmanager
def open_table_source(database: SqliteDatabase) -> Iterator[SqliteTableSource]:
    with database.connect() as connection:
        try:
            yield SqliteTableSource(connection)
        finally:
            connection.rollback()
