"""Statements and transactions on PostgreSQL."""

import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg_pool import PoolClosed

from ctxladder.archive.postgres.dialect import translate_statement
from ctxladder.archive.postgres.pool import Connection, ReconnectingPool
from ctxladder.archive.postgres.schema import REVISION_OFFSET, WRITE_LOCK_KEY
from ctxladder.archive.sql.database import Database
from ctxladder.core.errors import ArchiveError, ArchiveLockedError, ArchiveUnavailableError

LOCK_TIMEOUT_SECONDS = 10
_LOCK_SHARED = f"SELECT pg_advisory_xact_lock_shared({WRITE_LOCK_KEY});"
_LOCK_EXCLUSIVE = f"SELECT pg_advisory_xact_lock({WRITE_LOCK_KEY});"
_ENABLE_FLUSH = (
    "SELECT set_config('synchronous_commit', 'on', true)"
    " WHERE current_setting('synchronous_commit') = 'off';"
)
_DISABLE_FLUSH = "SET LOCAL synchronous_commit = off;"


class _ThreadState(threading.local):
    connection: Connection | None = None  # of the thread's transaction
    is_shared = False


class PostgresDatabase(Database):
    """Steps of different sessions write concurrently. A deletion excludes all other writers."""

    revision_offset_sql = REVISION_OFFSET
    contains_sql = "position(? IN json) > 0"
    current_time_sql = "date_part('epoch', clock_timestamp())"

    def __init__(self, url: str, lock_timeout: float | None) -> None:
        self._pool = ReconnectingPool(url, lock_timeout or LOCK_TIMEOUT_SECONDS)
        self._thread_state = _ThreadState()
        self._is_open = False
        self.location = self._pool.location

    @property
    def exists(self) -> bool:
        with self._convert_errors():
            return self._pool.has_tables()

    @property
    def is_open(self) -> bool:
        return self._is_open

    @contextmanager
    def begin(
        self, is_durable: bool = False, is_derived: bool = False, is_shared: bool = False
    ) -> Iterator[Connection]:
        state, is_shared = self._thread_state, is_shared or is_derived
        if connection := state.connection:
            if state.is_shared and not is_shared:
                self.execute(_LOCK_EXCLUSIVE)
                state.is_shared = False
            yield connection
            return
        flush = _ENABLE_FLUSH if is_durable else _DISABLE_FLUSH if is_derived else ""
        script = f"BEGIN; {flush} {_LOCK_SHARED if is_shared else _LOCK_EXCLUSIVE}"
        with self._convert_errors(), self._start_statement(script, ()) as cursor:
            connection = state.connection = cursor.connection
            state.is_shared = is_shared
            try:
                yield connection
                if connection.info.transaction_status != TransactionStatus.INTRANS:
                    raise psycopg.OperationalError("a statement of the transaction has failed")
                connection.commit()
            finally:
                state.connection = None

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with self._convert_errors():
            if connection := self._thread_state.connection:
                return _execute_statement(connection, sql, parameters).fetchall()
            with self._start_statement(sql, parameters) as cursor:
                return cursor.fetchall()

    def query_in(self, sql: str, values: Iterable[object], *parameters: object) -> Iterator[Any]:
        """Look each value up. With `= ANY`, outdated statistics can lead to a session's scan."""
        if array := list(dict.fromkeys(values)):
            lookups = f"LATERAL ({sql} (requested.item) OFFSET 0) AS found"
            items = f"unnest(${len(parameters) + 1}) AS requested (item)"
            yield from self.query(f"SELECT found.* FROM {items}, {lookups}", *parameters, array)

    def execute(self, sql: str, *parameters: object) -> int:
        with self._convert_errors():
            return _execute_statement(self._require_transaction(), sql, parameters).rowcount

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        if row_list := list(rows):
            with self._convert_errors():
                cursor = self._require_transaction().cursor()
                cursor.executemany(translate_statement(sql), row_list)

    def erase_bodies(self, body_ids: Collection[int], byte_count: int) -> None:
        self.execute("DELETE FROM bodies WHERE id = ANY (?)", list(body_ids))

    def create_damage_error(self, cause: object) -> ArchiveError:
        return ArchiveError(f"the archive {self.location} is damaged ({cause}); restore a backup")

    def close(self) -> None:
        self._is_open = False
        self._pool.close()

    def _require_transaction(self) -> Connection:
        assert self._thread_state.connection, "a write needs a transaction"
        return self._thread_state.connection

    @contextmanager
    def _start_statement(
        self, sql: str, parameters: Sequence[object]
    ) -> Iterator[psycopg.Cursor[Any]]:
        """Run a statement that writes nothing, and keep its connection for the enclosed block.

        It is retried once if the server has closed the connection, as after a restart.
        """
        self._is_open = True
        for can_retry in (True, False):
            with ExitStack() as stack:
                connection = None
                try:
                    connection = stack.enter_context(self._pool.acquire_connection())
                    stack.callback(_roll_back, connection)
                    cursor = _execute_statement(connection, sql, parameters)
                except psycopg.Error as error:
                    is_lost = connection.closed if connection else isinstance(error, PoolClosed)
                    if can_retry and is_lost:
                        continue
                    raise
                yield cursor
                return

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """No failure of the server shows that nothing is forgotten, so each is "unavailable"."""
        try:
            yield
        except psycopg.errors.LockNotAvailable:
            raise ArchiveLockedError(
                f"cannot use the archive {self.location}: it is locked;"
                " wait for the deletion or maintenance that holds it to finish"
            ) from None
        except psycopg.Error as error:
            # The other fields of a server's error can quote stored values.
            cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
            message = f"cannot use the archive {self.location}: {' '.join(cause.split())}"
            raise ArchiveUnavailableError(message) from None


def _execute_statement(
    connection: Connection, sql: str, parameters: Sequence[object]
) -> psycopg.Cursor[Any]:
    is_script = sql.endswith(";")  # the binary protocol takes only one statement
    return connection.execute(translate_statement(sql), parameters or None, binary=not is_script)


def _roll_back(connection: Connection) -> None:
    if connection.pgconn.transaction_status != TransactionStatus.IDLE:
        with suppress(psycopg.Error):
            connection.rollback()
