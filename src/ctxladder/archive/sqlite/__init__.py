"""The SQLite back end: one file, which several processes may share."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from ctxladder.archive.sql import SqlArchive
from ctxladder.archive.sql.schema import TableSource
from ctxladder.archive.sqlite.connection import FILE_NAME, SqliteDatabase
from ctxladder.archive.sqlite.table_source import open_table_source
from ctxladder.core.settings import Settings

REBUILD_FRACTION = 0.5  # of the file: `purge` rebuilds it once this much has been erased


class SqliteArchive(SqlArchive):
    """Implements `Archive`."""

    _database: SqliteDatabase

    def __init__(
        self, settings: Settings, working_directory: str = "", lock_timeout: float | None = None
    ) -> None:
        """A relative `settings.archive_directory` is resolved against `working_directory`."""
        self.path: Path | None = None
        is_in_project = False
        if settings.archive_recall:
            configured = settings.archive_directory or _get_user_data_directory()
            directory = Path(os.path.expanduser(configured))  # noqa: PTH111
            self.path = Path(working_directory, directory).absolute() / FILE_NAME
            is_in_project = not directory.is_absolute()
        self.location = str(self.path or "memory")
        self._database = SqliteDatabase(self.path, is_in_project, lock_timeout)

    def open_table_source(self) -> AbstractContextManager[TableSource]:
        return open_table_source(self._database)

    def measure_size(self) -> int:
        sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(self._database.query(sql)[0][0])

    def check_integrity(self) -> None:
        [(result,)] = self._database.query("PRAGMA quick_check(1)")
        if result != "ok":
            raise self._database.create_damage_error(" ".join(result.split()))

    def purge(self) -> None:
        """Rebuilding costs no more than the deletions that made it due; see `erase_bodies`."""
        [(erased_bytes,)] = self._database.query("SELECT total(byte_count) FROM erased")
        try:
            if erased_bytes > REBUILD_FRACTION * self.measure_size():
                with self._database.begin() as connection:
                    connection.execute("DELETE FROM bodies WHERE hash = id")
                    connection.execute("DELETE FROM segments WHERE session IS NULL")
                self._database.run_maintenance("VACUUM")
                self._database.run_maintenance("DELETE FROM erased")
        finally:
            self._database.truncate_log()


def _get_user_data_directory() -> str:
    import platformdirs  # slow to import

    return platformdirs.user_data_dir("ctxladder", appauthor=False)
