"""Converting storage failures to errors that name the cause and the remedy."""

import errno
import sqlite3
from pathlib import Path

from ctxladder.core.errors import ArchiveError, ArchiveLockedError

_FREE_SPACE = "free some space on its disk"
MAKE_WRITABLE = "make it and its directory writable, or choose another archive directory"
_REMEDY_BY_RESULT_CODE = {
    sqlite3.SQLITE_BUSY: "close the program that holds it, or wait for that to finish",
    sqlite3.SQLITE_FULL: _FREE_SPACE,
    sqlite3.SQLITE_IOERR: "check that its disk works and has free space",
    sqlite3.SQLITE_READONLY: MAKE_WRITABLE,
    sqlite3.SQLITE_CANTOPEN: MAKE_WRITABLE,
}
_REMEDY_BY_ERRNO = {errno.ENOSPC: _FREE_SPACE, errno.EDQUOT: _FREE_SPACE}


def get_result_code(error: BaseException) -> int:
    """Return SQLite's primary result code, or 0."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def convert_error(path: Path | None, error: sqlite3.Error | OSError) -> ArchiveError:
    result_code = get_result_code(error)
    if result_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return create_damage_error(path, error)
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        remedy = _REMEDY_BY_ERRNO.get(error.errno or 0, MAKE_WRITABLE)
    else:
        cause = str(error)
        remedy = _REMEDY_BY_RESULT_CODE.get(result_code, "if this persists, move it aside")
    error_class = ArchiveLockedError if result_code == sqlite3.SQLITE_BUSY else ArchiveError
    return error_class(f"cannot use the archive {path}: {cause}; {remedy}")


def create_damage_error(path: Path | None, cause: object) -> ArchiveError:
    return ArchiveError(
        f"the archive {path} is damaged ({cause});"
        " restore a copy, or move its directory aside to start a new archive"
    )
