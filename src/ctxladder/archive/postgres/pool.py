"""The connection pool, which is opened on demand and replaced after a failure."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolTimeout

from ctxladder.archive.postgres import schema
from ctxladder.archive.postgres.dialect import create_adapters
from ctxladder.archive.postgres.url import format_location, parse_url

MAX_CONNECTIONS = 10
Connection = psycopg.Connection[Any]


class ReconnectingPool:
    """Raises `psycopg.Error`.

    `ConnectionPool` reconnects in the background with a growing delay, and meanwhile makes each
    caller wait for its timeout. So a pool that has lost a connection is discarded, and the next
    caller connects directly: that fails at once with the cause, or succeeds as soon as it can.
    """

    def __init__(self, url: str, timeout_seconds: float) -> None:
        parameters = parse_url(url)
        self.location = format_location(parameters)
        self._timeout_seconds = timeout_seconds
        self._arguments: dict[str, Any] = parameters | {
            "autocommit": True,
            "cursor_factory": psycopg.RawCursor,
            "context": create_adapters(),
        }
        self._lock = threading.Lock()
        self._pool: ConnectionPool[Connection] | None = None
        self._process_id = 0  # that opened `_pool`
        self._last_error: psycopg.Error | None = None  # of an attempt to open it

    @contextmanager
    def acquire_connection(self) -> Iterator[Connection]:
        pool = self._get_pool()
        try:
            connection = pool.getconn()
        except PoolTimeout:
            self._discard_pool(pool)
            raise
        try:
            yield connection
        except psycopg.errors.UndefinedTable:  # the schema was dropped
            self._discard_pool(pool)
            raise
        finally:
            if connection.closed:
                self._discard_pool(pool)
            pool.putconn(connection)

    def has_tables(self) -> bool:
        """Return whether the archive has been created, without creating it."""
        if self._pool:
            return True
        with psycopg.connect(**self._arguments) as connection:
            return bool(schema.list_tables(connection))

    def close(self) -> None:
        if pool := self._pool:
            self._discard_pool(pool)

    def _get_pool(self) -> ConnectionPool[Connection]:
        previous_error = self._last_error
        with self._lock:
            # A forked process must not use its parent's sockets.
            if self._pool and self._process_id == os.getpid():
                return self._pool
            if self._last_error and self._last_error is not previous_error:
                raise self._last_error  # threads that waited for one attempt do not repeat it
            try:
                self._pool, self._process_id = self._open_pool(), os.getpid()
            except psycopg.Error as error:
                self._last_error = error
                raise
            return self._pool

    def _open_pool(self) -> ConnectionPool[Connection]:
        with psycopg.connect(**self._arguments) as connection:
            schema.configure_session(connection, self._timeout_seconds)
            schema.upgrade_schema(connection, self.location)
            schema.initialize_epoch(connection)
        pool = ConnectionPool[Connection](
            kwargs=self._arguments,
            min_size=1,
            max_size=MAX_CONNECTIONS,
            open=True,
            configure=partial(_configure_connection, self._timeout_seconds),
            name="ctxladder",
            timeout=self._timeout_seconds,
            num_workers=1,
        )
        weakref.finalize(self, _close_pool, weakref.ref(pool), os.getpid())
        return pool

    def _discard_pool(self, pool: ConnectionPool[Connection]) -> None:
        with self._lock:
            if self._pool is pool:
                self._pool = None
        _close_pool(weakref.ref(pool), self._process_id)


def _configure_connection(timeout_seconds: float, connection: Connection) -> None:
    schema.configure_session(connection, timeout_seconds)
    schema.initialize_epoch(connection)


def _close_pool(reference: weakref.ref[ConnectionPool[Connection]], process_id: int) -> None:
    """A connection that is in use is closed when it is returned."""
    if (pool := reference()) and process_id == os.getpid():
        pool.close()
