"""The archive's file: its location, permissions, connection, locks and transactions."""

import os
import sqlite3
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ctxladder.archive.sql.database import Database
from ctxladder.archive.sqlite import errors, migrations
from ctxladder.core.errors import ArchiveError

FILE_NAME = "archive.sqlite3"
LOCK_TIMEOUT_SECONDS = 10
REPEATED_TIMEOUT_FRACTION = 0.05  # of the lock timeout, from a timeout until a write succeeds
_MAX_PARAMETERS = 500
_PAGE_BYTES = 4096


class SqliteDatabase(Database):
    """One connection, opened on first use. Threads take turns on it.

    SQLite up to 3.51.2 can corrupt a file in WAL mode if one connection starts a checkpoint
    while another commits and resets the log (sqlite.org/wal.html, "The WAL-Reset Bug"). So every
    commit and checkpoint holds an inter-process mutex: a transaction on a second, empty database.
    Automatic checkpoints run inside a commit, and the one at closing has an exclusive lock.
    """

    revision_offset_sql = "(open_count() << 40)"  # how often the file has been opened
    current_time_sql = "(julianday('now') - 2440587.5) * 86400"
    contains_sql = "instr(json, ?)"

    def __init__(self, path: Path | None, is_in_project: bool, lock_timeout: float | None) -> None:
        """`path` None is a database in memory. With `is_in_project`, it is added to .gitignore."""
        self.path = path
        self._is_in_project = is_in_project
        self._lock_timeout = lock_timeout or LOCK_TIMEOUT_SECONDS
        self._connection: sqlite3.Connection | None = None
        self._mutex_connection: sqlite3.Connection | None = None
        self._file_identity: tuple[int, int] | None = None  # of the file that is open
        self._open_count = 0
        self._has_timed_out = False
        self._was_writable = True  # when it was opened
        self._is_snapshot = False  # a migrated copy, in memory, of a read-only file
        self._thread_lock = threading.RLock()

    @property
    def exists(self) -> bool:
        return self.path is None or os.path.exists(self.path)  # noqa: PTH110

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection, and convert any failure to `ArchiveError`."""
        with self._thread_lock:
            try:
                self._close_if_replaced()
                self._connection = self._connection or self._open_connection()
                yield self._connection
            except (sqlite3.Error, OSError) as error:
                if errors.get_result_code(error) == sqlite3.SQLITE_READONLY:
                    self._file_identity = None  # reopen: a read-only connection stays read-only
                raise errors.convert_error(self.path, error) from error
            except UnicodeDecodeError as error:  # SQLite's message quotes the damaged bytes
                raise self.create_damage_error("its tables cannot be read") from error

    @contextmanager
    def begin(
        self, is_durable: bool = False, is_derived: bool = False, is_shared: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """SQLite has one writer. Derived data may be written to a read-only file's snapshot."""
        with self.connect() as connection:
            if connection.in_transaction:
                yield connection
                return
            if self._is_snapshot and not is_derived:
                raise PermissionError("it is read-only")
            if is_durable:
                connection.execute("PRAGMA synchronous = FULL")
            try:
                with self._hold_mutex():
                    self._acquire_write_lock(connection)
                    self._set_timed_out(False, connection)
                    with connection:
                        yield connection
            finally:
                if is_durable:
                    connection.execute("PRAGMA synchronous = NORMAL")

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with self.connect() as connection:
            return connection.execute(sql, parameters).fetchall()

    def query_in(self, sql: str, values: Iterable[object], *parameters: object) -> Iterator[Any]:
        remaining = iter(values)
        while batch := list(islice(remaining, _MAX_PARAMETERS)):
            yield from self.query(f"{sql} ({','.join('?' * len(batch))})", *parameters, *batch)

    def execute(self, sql: str, *parameters: object) -> int:
        with self.connect() as connection:
            return connection.execute(sql, parameters).rowcount

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.connect() as connection:
            connection.executemany(sql, rows)

    def erase_bodies(self, body_ids: Collection[int], byte_count: int) -> None:
        """Keep each row as an empty one. Its space returns when `purge` rebuilds the file.

        `PRAGMA secure_delete` zeroes a deleted row. But a deletion can also rebalance a B-tree,
        which leaves stale copies of neighboring rows in the unused part of a page, where a later
        deletion does not reach them. Appending a row and shrinking a row never rebalance.
        """
        self.execute_many("UPDATE bodies SET hash = id, json = x'' WHERE id = ?", zip(body_ids))
        self._count_erased(byte_count)

    def erase_segments(self, segment_ids: Collection[int]) -> None:
        """As `erase_bodies` does. The overflow pages of a large row are free at once."""
        sql = "SELECT min(length(term_filter) + length(dictionary), ?) FROM segments WHERE id IN"
        sizes = self.query_in(sql, segment_ids, _PAGE_BYTES)
        self._count_erased(sum(size for (size,) in sizes))
        self.execute_many(
            "UPDATE segments SET session = NULL, term_filter = x'', dictionary = x'' WHERE id = ?",
            zip(segment_ids),
        )

    def _count_erased(self, byte_count: int) -> None:
        self.execute(
            "INSERT INTO erased VALUES (1, ?1) ON CONFLICT (id) DO UPDATE"
            " SET byte_count = byte_count + ?1",
            byte_count,
        )

    def create_damage_error(self, cause: object) -> ArchiveError:
        return errors.create_damage_error(self.path, cause)

    def run_maintenance(self, sql: str) -> list[Any]:
        """Run a statement that writes but is not allowed in a transaction."""
        with self.connect() as connection, self._hold_mutex():
            return connection.execute(sql).fetchall()

    def truncate_log(self) -> None:
        """Empty the write-ahead log, which holds old versions of pages."""
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        # SQLite waits for readers and writers, but not for another program's checkpoint.
        while self.run_maintenance("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            if time.monotonic() > deadline:
                raise ArchiveError(
                    f"another program is reading {self.path}, so deleted text may remain in its"
                    " write-ahead log; close that program and forget again"
                )
            time.sleep(0.02)

    def close(self) -> None:
        with self._thread_lock:
            for connection in filter(None, (self._connection, self._mutex_connection)):
                connection.close()
            self._connection = self._mutex_connection = None

    @contextmanager
    def _hold_mutex(self) -> Iterator[None]:
        if not self.path or self._is_snapshot:
            yield
            return
        mutex = self._mutex_connection = self._mutex_connection or self._open_mutex(self.path)
        self._acquire_write_lock(mutex)
        try:
            yield
        finally:
            mutex.rollback()

    def _open_mutex(self, archive_path: Path) -> sqlite3.Connection:
        path = Path(f"{archive_path}-lock")
        # Never open an existing file: closing it would release this process's POSIX locks on it.
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
        mutex = self._connect_sqlite(str(path))
        mutex.execute("PRAGMA journal_mode = OFF")
        return mutex

    def _acquire_write_lock(self, connection: sqlite3.Connection) -> None:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if errors.get_result_code(error) == sqlite3.SQLITE_BUSY:
                self._set_timed_out(True, connection)
            raise

    def _set_timed_out(self, has_timed_out: bool, connection: sqlite3.Connection) -> None:
        """Shorten the timeout, so that a lock that is never released costs one long wait."""
        if has_timed_out != self._has_timed_out:
            self._has_timed_out = has_timed_out
            seconds = self._lock_timeout * (REPEATED_TIMEOUT_FRACTION if has_timed_out else 1)
            for each in filter(None, {connection, self._connection, self._mutex_connection}):
                each.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")

    def _close_if_replaced(self) -> None:
        """Close a file that was moved, deleted or replaced, or that has become writable."""
        connection = self._connection
        if not connection or connection.in_transaction:
            return
        has_become_writable = not self._was_writable and _is_writable(self.path)
        if has_become_writable or _get_file_identity(self.path) != self._file_identity:
            if self._mutex_connection:  # it has written, and its log may not have moved along
                with suppress(sqlite3.Error), self._hold_mutex():
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self.close()

    def _connect_sqlite(self, address: str) -> sqlite3.Connection:
        return sqlite3.connect(
            address, self._lock_timeout, isolation_level=None, check_same_thread=False, uri=True
        )

    def _open_connection(self) -> sqlite3.Connection:
        if self.path:
            self._create_file(self.path)
        self._file_identity, self._is_snapshot = _get_file_identity(self.path), False
        self._open_count += 1
        self._has_timed_out, self._was_writable = False, _is_writable(self.path)
        connection = self._connect_sqlite(_format_address(self.path))
        try:
            is_current = migrations.check_format(connection, self.path)
            if not is_current and not self._was_writable:
                with closing(connection) as source:
                    connection, self._is_snapshot = self._connect_sqlite(":memory:"), True
                    source.backup(connection)
            self._configure_connection(connection, is_current)
        except BaseException:
            connection.close()
            self.close()
            raise
        return connection

    def _configure_connection(self, connection: sqlite3.Connection, is_current: bool) -> None:
        connection.create_function("open_count", 0, self._open_count.__int__)
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA temp_store = MEMORY")  # no text in a temporary file
        if not is_current:
            with self._hold_mutex():
                migrations.upgrade_format(connection)
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = NORMAL")
        with suppress(sqlite3.OperationalError):  # if it is locked, the next to open it does this
            connection.execute("PRAGMA journal_mode = WAL")

    def _create_file(self, path: Path) -> None:
        if path.exists():
            return
        is_new_directory = not path.parent.exists()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._is_in_project:  # first, so that no crash leaves an archive for git to find
            with path.with_name(".gitignore").open("a", encoding="utf-8") as ignore_file:
                ignore_file.write("*\n" if is_new_directory else f"\n/{FILE_NAME}*\n")
        path.touch(mode=0o600)  # SQLite gives its side files the same mode


def _get_file_identity(path: Path | None) -> tuple[int, int] | None:
    try:
        status = path.stat() if path else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    return (status.st_dev, status.st_ino) if status else None


def _is_writable(path: Path | None) -> bool:
    return not path or (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK))


def _format_address(path: Path | None) -> str:
    """SQLite opens a file in a read-only directory, such as a backup, only as `immutable`."""
    if path is None:
        return ":memory:"
    is_immutable = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    return f"{path.as_uri()}?immutable=1" if is_immutable else str(path)
