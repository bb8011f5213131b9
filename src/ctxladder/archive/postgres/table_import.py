"""Copying the tables of another archive into an empty one, and comparing the two."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from psycopg import sql

from ctxladder.archive.postgres.pool import Connection
from ctxladder.archive.sql.schema import TableSource, list_shared_tables
from ctxladder.core.errors import ArchiveError

_FETCH_ROW_COUNT = 200


def import_tables(connection: Connection, source: TableSource, location: str) -> dict[str, int]:
    """Return the row count of each table. Call it in an exclusive transaction."""
    # The transaction is idle while a source table is hashed, which takes minutes if it is large.
    connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    tables = list_shared_tables()
    for table in tables:
        query = sql.SQL("SELECT 1 FROM {} LIMIT 1").format(sql.Identifier(table))
        if connection.execute(query).fetchall():
            raise ArchiveError(f"the archive {location} is not empty; migrate to a new database")
    row_counts = {table: _import_table(connection, source, table) for table in tables}
    connection.execute(
        sql.SQL("ANALYZE {}").format(sql.SQL(", ").join(map(sql.Identifier, tables)))
    )
    return row_counts


def _import_table(connection: Connection, source: TableSource, table: str) -> int:
    columns = connection.execute(
        "SELECT attname::TEXT, attidentity != '' FROM pg_attribute"
        " WHERE attrelid = $1::regclass AND attnum > 0 ORDER BY attnum",
        [table],
    ).fetchall()
    names, identifier = [name for name, _ in columns], sql.Identifier(table)
    with connection.cursor().copy(sql.SQL("COPY {} FROM STDIN").format(identifier)) as copy:
        for row in source.read_rows(table, names):
            copy.write_row(row)
    for name in (name for name, is_identity in columns if is_identity):
        statement = sql.SQL(
            "SELECT setval(pg_get_serial_sequence($1, $2), greatest(max({}), $3) + 1, false)"
            " FROM {}"
        ).format(sql.Identifier(name), identifier)
        connection.execute(statement, [table, name, source.read_last_id(table)])
    row_count, digest = _hash_rows(source.read_rows(table, names))
    if _hash_rows(_read_rows(connection, identifier)) != (row_count, digest):
        raise ArchiveError(f"the copy of the table {table} differs from its source")
    return row_count


def _read_rows(connection: Connection, table: sql.Identifier) -> Iterator[Sequence[Any]]:
    with connection.cursor("verification", binary=True) as cursor:
        cursor.itersize = _FETCH_ROW_COUNT
        yield from cursor.execute(sql.SQL("SELECT * FROM {}").format(table))


def _hash_rows(rows: Iterable[Sequence[Any]]) -> tuple[int, int]:
    """Return the number of `rows`, and a digest that does not depend on their order."""
    row_count = digest = 0
    for row in rows:
        row_count += 1
        digest += int.from_bytes(hashlib.sha256(repr(tuple(row)).encode()).digest())
    return row_count, digest
