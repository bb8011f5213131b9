"""Creating the tables, in their own schema, and configuring a connection to use them."""

from typing import Any

from psycopg import Connection

from ctxladder.archive.postgres.dialect import translate_schema
from ctxladder.archive.sql.schema import FORMAT_VERSION, read_schema
from ctxladder.core.errors import ArchiveUnavailableError

WRITE_LOCK_KEY = int.from_bytes(b"ctxl")  # the advisory lock that every write transaction takes
IDLE_TRANSACTION_TIMEOUT_SECONDS = 60  # after which the server releases a stalled process's locks
# A crash, a failover and a restored base backup all empty an unlogged table, and a restored dump
# gives it another OID. Each of them can lose commits that a process has cached.
REVISION_OFFSET = (
    "coalesce((SELECT (value + tableoid::BIGINT) % (1 << 22) << 40 FROM epoch WHERE id = 1), 0)"
)
_OWN_TABLES = f"""
    CREATE TABLE format_version (version INTEGER NOT NULL);
    INSERT INTO format_version VALUES ({FORMAT_VERSION});
    CREATE UNLOGGED TABLE epoch (id INTEGER PRIMARY KEY, value BIGINT NOT NULL);"""
# ANALYZE copies sample values to `pg_statistic`, where no deletion would reach them.
_DISABLE_TEXT_STATISTICS = """
    SELECT format('ALTER TABLE %I ALTER %I SET STATISTICS 0', relname, attname)
    FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
    WHERE relnamespace = 'ctxladder'::regnamespace AND relkind = 'r'
    AND atttypid IN ('text'::regtype, 'bytea'::regtype)
    AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND attnum = ANY (indkey))"""


def list_tables(connection: Connection[Any]) -> list[str]:
    sql = "SELECT tablename::TEXT FROM pg_tables WHERE schemaname = 'ctxladder'"
    return [name for (name,) in connection.execute(sql)]


def configure_session(connection: Connection[Any], lock_timeout_seconds: float) -> None:
    """The queries are written for index lookups in nested loops, whatever the statistics say."""
    connection.execute(
        f"""SET search_path = ctxladder; SET default_transaction_isolation = 'read committed';
            SET lock_timeout = {lock_timeout_seconds * 1000:.0f};
            SET idle_in_transaction_session_timeout = '{IDLE_TRANSACTION_TIMEOUT_SECONDS}s';
            SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
            SET enable_material = off; SET join_collapse_limit = 1; SET jit = off""".encode()
    )


def initialize_epoch(connection: Connection[Any]) -> None:
    connection.execute("INSERT INTO epoch VALUES (1, random() * (1 << 22)) ON CONFLICT DO NOTHING")


def upgrade_schema(connection: Connection[Any], location: str) -> None:
    """Create the tables if there are none. Concurrent processes wait for the first one."""
    if not (tables := list_tables(connection)):
        with connection.transaction():
            connection.execute(f"SELECT pg_advisory_xact_lock({WRITE_LOCK_KEY})".encode())
            if not list_tables(connection):
                _create_tables(connection, location)
        tables = list_tables(connection)
    if "format_version" not in tables:
        raise ArchiveUnavailableError(
            f"the schema ctxladder of {location} is not an archive; choose another database"
        )
    [(version,)] = connection.execute("SELECT max(version) FROM format_version")
    if version != FORMAT_VERSION:
        raise ArchiveUnavailableError(
            f"the archive {location} has format {version}; upgrade ctxladder"
        )


def _create_tables(connection: Connection[Any], location: str) -> None:
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise ArchiveUnavailableError(
            f"the database {location} has the encoding {encoding}; create it with ENCODING 'UTF8'"
        )
    # Not IF NOT EXISTS, which needs the CREATE privilege even if an administrator made the schema.
    if not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'ctxladder'").fetchall():
        connection.execute("CREATE SCHEMA ctxladder")
    connection.execute((translate_schema(read_schema()) + _OWN_TABLES).encode())
    for (statement,) in connection.execute(_DISABLE_TEXT_STATISTICS).fetchall():
        connection.execute(statement)
