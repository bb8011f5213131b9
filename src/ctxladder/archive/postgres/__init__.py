"""The PostgreSQL back end: one database, which processes on several machines may share."""

from pathlib import Path

from ctxladder.archive.branch import iterate_messages
from ctxladder.archive.postgres.connection import PostgresDatabase
from ctxladder.archive.postgres.table_import import import_tables
from ctxladder.archive.sql import SqlArchive
from ctxladder.archive.sql.schema import TableSource


class PostgresArchive(SqlArchive):
    """Implements `Archive`."""

    path: Path | None = None
    _database: PostgresDatabase

    def __init__(self, url: str, lock_timeout: float | None = None) -> None:
        """Raises `SettingsError` if `url` is invalid."""
        self._database = PostgresDatabase(url, lock_timeout)
        self.location = self._database.location

    def measure_size(self) -> int:
        [(byte_count,)] = self._database.query(
            "SELECT sum(pg_total_relation_size(oid)) FROM pg_class"
            " WHERE relnamespace = 'ctxladder'::regnamespace AND relkind = 'r'"
        )
        return int(byte_count)

    def check_integrity(self) -> None:
        """Reading a message or a view verifies its checksum."""
        for session in self.list_sessions():
            self.read_branch(session.id, session.head_hash)
            for _ in iterate_messages(self, session.id, self.list_hashes(session.id, "index")):
                pass
            for plan in self.list_plans(session.id):
                self.load_view(plan.id)

    def purge(self) -> None:
        """Dead rows and the write-ahead log are under the server's control."""

    def import_archive(self, source: TableSource) -> dict[str, int]:
        """Copy and verify all of `source` in one transaction. Return the row counts by table."""
        with self._database.begin(is_durable=True) as connection:
            row_counts = import_tables(connection, source, self.location)
            self.check_integrity()
            source.check_unchanged()
        return row_counts
