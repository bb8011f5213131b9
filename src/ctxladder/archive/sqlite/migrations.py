"""Creating the tables, and converting a file of an earlier format."""

import json
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ctxladder.archive.sql.bodies import INSERT_BODY, compute_checksum, encode_json, hash_data
from ctxladder.archive.sql.schema import FORMAT_VERSION, read_schema
from ctxladder.core.errors import ArchiveError, InputError
from ctxladder.core.messages import hash_digest
from ctxladder.formats.chat import read_message

APPLICATION_ID = int.from_bytes(b"ctxl")
_EMPTY_FILE = (0, 0, 0)
_PROXY_SESSION_NAME = re.compile(r"(?:(auto-[0-9a-f]{12})|.*)(@[0-9a-f]{16})", re.DOTALL)


def check_format(connection: sqlite3.Connection, path: Path | None) -> bool:
    """Return whether the file has the current format. Raise if it cannot be upgraded to that."""
    header = application_id, version, _ = _read_header(connection)
    if header != _EMPTY_FILE and application_id != APPLICATION_ID:
        raise ArchiveError(f"{path} is not a ctxladder archive; choose another directory")
    if version > FORMAT_VERSION:
        raise ArchiveError(f"the archive {path} has format {version}; upgrade ctxladder")
    return version == FORMAT_VERSION


def upgrade_format(connection: sqlite3.Connection) -> None:
    """Create or migrate the tables in one transaction, so that a crash leaves the old file."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        header = _read_header(connection)  # again: another process may have done it meanwhile
        if header == _EMPTY_FILE:
            _create_missing_tables(connection)
        elif header[1] == 1:
            _migrate_format_1(connection)
        else:
            return
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _read_header(connection: sqlite3.Connection) -> tuple[int, int, int]:
    """Return the application id, the format version and the number of tables and indexes."""
    header: tuple[int, int, int] = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    return header


def _create_missing_tables(connection: sqlite3.Connection) -> None:
    schema = read_schema(Path(__file__).with_name("schema.sql"))
    schema = re.sub(r"CREATE (TABLE|INDEX)", r"\g<0> IF NOT EXISTS", schema)
    _execute_script(connection, schema)


def _execute_script(connection: sqlite3.Connection, script: str) -> None:
    """Unlike `executescript`, this does not commit the open transaction."""
    for statement in script.split(";"):
        connection.execute(statement)


def _add_body(connection: sqlite3.Connection, body_format: str, data: bytes) -> int:
    data_hash = hash_data(data)
    connection.execute(INSERT_BODY, (data_hash, body_format, data))
    [(body_id,)] = connection.execute("SELECT id FROM bodies WHERE hash = ?", (data_hash,))
    return int(body_id)


def _migrate_format_1(connection: sqlite3.Connection) -> None:
    _execute_script(
        connection,
        """ALTER TABLE sessions ADD owner TEXT;
           ALTER TABLE sessions ADD parent INTEGER;
           ALTER TABLE sessions ADD is_anonymous INTEGER NOT NULL DEFAULT 0;
           ALTER TABLE sessions ADD deletion_revision INTEGER NOT NULL DEFAULT 0;
           ALTER TABLE plans RENAME TO old_plans;
           ALTER TABLE pins RENAME TO old_pins;
           DROP INDEX plans_by_session; DROP INDEX plans_by_policy;
           DROP TABLE words; DROP TABLE passages; DROP TABLE indexed""",
    )
    _create_missing_tables(connection)
    _migrate_owners(connection)
    _migrate_plans(connection)
    _migrate_pins(connection)
    _migrate_forgotten_messages(connection)
    _execute_script(
        connection,
        """INSERT INTO host_keys SELECT session, 'log-directory', store FROM sources;
           DROP TABLE old_plans; DROP TABLE old_pins; DROP TABLE checkpoints;
           DROP TABLE forgotten; DROP TABLE sources""",
    )


def _migrate_owners(connection: sqlite3.Connection) -> None:
    """In format 1, only the proxy had owners: the suffix of a session's name."""
    for session_id, name in connection.execute("SELECT id, name FROM sessions").fetchall():
        if match := _PROXY_SESSION_NAME.fullmatch(name):
            connection.execute(
                "UPDATE sessions SET owner = ?, is_anonymous = ? WHERE id = ?",
                (match[2], bool(match[1]), session_id),
            )


def _migrate_plans(connection: sqlite3.Connection) -> None:
    for *key, view, checkpoint, checksum in connection.execute(
        "SELECT id, session, link, position, policy, request, sleep, view, json, seal"
        " FROM old_plans LEFT JOIN checkpoints ON hash = checkpoint"
    ):
        view_id = _add_body(connection, "view", view)
        checkpoint_id = checkpoint and _add_body(connection, "checkpoint", checkpoint)
        row = (*key, view_id, checkpoint_id, checksum)
        connection.execute("INSERT INTO plans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def _migrate_pins(connection: sqlite3.Connection) -> None:
    for *key, text in connection.execute("SELECT session, id, link, position, text FROM old_pins"):
        body_id = _add_body(connection, "pin", encode_json(text)) if text else None
        state = "removed" if text == "" else "permanent"
        row = (*key, body_id, state)
        connection.execute("INSERT INTO pins VALUES (?, ?, ?, ?, ?, ?, 0)", row)


def _migrate_forgotten_messages(connection: sqlite3.Connection) -> None:
    """Record each message that format 1 treated as forgotten, in each session that holds it.

    A row of `forgotten` covered its link in every session, and its digest in those sessions.
    """
    digests_by_session = defaultdict[int, dict[bytes, bytes]](dict)
    for session_id, prefix_hash, digest in connection.execute(
        "SELECT entries.session, link, digest FROM forgotten JOIN entries USING (link)"
    ):
        digests_by_session[session_id][prefix_hash] = digest
    for session_id, digests in digests_by_session.items():
        query = "SELECT link, parent FROM entries WHERE session = ? ORDER BY time"
        parents: dict[bytes, bytes] = dict(connection.execute(query, (session_id,)))
        successors = {parent: prefix_hash for prefix_hash, parent in parents.items()}
        digests |= _find_repeats(parents, set(digests.values()))
        for prefix_hash, digest in digests.items():
            neighbor_digests = [
                digests.get(neighbor) or _read_digest(connection, session_id, neighbor)
                for neighbor in (parents[prefix_hash], successors.get(prefix_hash, b""))
            ]
            connection.execute(
                "INSERT INTO occurrences VALUES (?, ?, ?, ?, ?, ?)",
                (session_id, prefix_hash, digest, *neighbor_digests, prefix_hash),
            )


def _find_repeats(parents: dict[bytes, bytes], digests: Iterable[bytes]) -> dict[bytes, bytes]:
    return {
        prefix_hash: digest
        for digest in digests
        for prefix_hash, parent_hash in parents.items()
        if hash_digest(parent_hash, digest) == prefix_hash
    }


def _read_digest(
    connection: sqlite3.Connection, session_id: int, prefix_hash: bytes
) -> bytes | None:
    """Return None for a message that is missing or damaged."""
    query = "SELECT json, seal FROM entries JOIN bodies ON id = body WHERE session = ? AND link = ?"
    for data, checksum in connection.execute(query, (session_id, prefix_hash)).fetchall():
        if checksum == compute_checksum(prefix_hash, data):
            with suppress(InputError):
                return read_message(json.loads(data), "an archived message").digest
    return None
