"""Choosing the archive's back end, and copying an archive from one to the other."""

from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from ctxladder.archive.base import Archive
from ctxladder.archive.sqlite import SqliteArchive
from ctxladder.core.errors import InputError, SettingsError
from ctxladder.core.settings import Settings

if TYPE_CHECKING:
    from ctxladder.archive.postgres import PostgresArchive


class ArchiveCopy(NamedTuple):
    """Where an archive was copied to, and how much it holds."""

    location: str
    session_count: int
    message_count: int


def create_archive(
    settings: Settings, working_directory: str, lock_timeout: float | None
) -> Archive:
    """Open nothing yet. Raise `SettingsError` if `settings.archive_url` cannot be used."""
    if settings.archive_url and settings.archive_recall:
        return _create_postgres_archive(settings.archive_url, lock_timeout)
    return SqliteArchive(settings, working_directory, lock_timeout)


def copy_to_postgres(source: Archive, target_url: str) -> ArchiveCopy:
    with closing(_create_postgres_archive(target_url, None)) as target:
        if not (isinstance(source, SqliteArchive) and source.exists):
            raise InputError(f"there is no SQLite archive at {source.location}")
        source.check_integrity()
        with source.open_table_source() as tables:
            row_counts = target.import_archive(tables)
        return ArchiveCopy(target.location, row_counts["sessions"], row_counts["entries"])


def _create_postgres_archive(url: str, lock_timeout: float | None) -> "PostgresArchive":
    try:
        from ctxladder.archive.postgres import PostgresArchive
    except ImportError as error:
        hint = 'in the ctxladder clone, pip install ".[postgres]"'
        cause = str(error).partition("\n")[0]
        raise SettingsError("archive_url", f"needs the postgres extra: {hint} ({cause})") from None
    return PostgresArchive(url, lock_timeout)
