"""Read-only access to the SQLite database in which OpenCode stores its sessions."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ctxladder.core.errors import InputError
from ctxladder.formats.json_values import Json

SESSION_SEPARATOR = "#"  # as in `opencode.db#ses_1`
_SQLITE_HEADER = b"SQLite format 3\0"


def is_database(path: Path) -> bool:
    """Return whether `path` is a regular file in SQLite's format."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def split_session_name(name: str) -> tuple[Path, str] | None:
    """Return the database and session id in `name`, or None if it does not name a database.

    The session id is empty if `name` is the path of the database itself.
    """
    if is_database(Path(name)):
        return Path(name), ""
    path, _, session_id = name.rpartition(SESSION_SEPARATOR)
    return (Path(path), session_id) if is_database(Path(path)) else None


def list_sessions(path: Path) -> dict[str, float]:
    """Return the Unix time of the last update of each session in the database, by session id."""
    with _connect(path) as connection:
        rows = connection.execute("SELECT id, time_updated / 1000.0 FROM session")
        return {session_id: updated_time or 0.0 for session_id, updated_time in rows}


def export_session(path: Path, session_id: str, max_bytes: int) -> Json:
    """Return the session as `opencode export` prints it. An empty id selects the only session.

    Raises `InputError` if there is no such session, or its parts exceed `max_bytes`.
    """
    if not session_id:
        session_ids = list(list_sessions(path))
        if len(session_ids) != 1:
            raise InputError(
                f"contains {len(session_ids)} OpenCode sessions; "
                f"select one as {path}{SESSION_SEPARATOR}ID"
            )
        session_id = session_ids[0]
    with _connect(path) as connection:
        connection.execute("BEGIN")  # one snapshot, because OpenCode may be writing

        def select_rows(query: str) -> list[Any]:
            return list(connection.execute(query, (session_id,)))

        sessions = select_rows("SELECT directory, parent_id, revert FROM session WHERE id = ?")
        if not sessions:
            raise InputError("the database has no OpenCode session with this id")
        [(size,)] = select_rows("SELECT total(length(data)) FROM part WHERE session_id = ?")
        if size > max_bytes:
            raise InputError(f"larger than the limit of {max_bytes >> 20} MiB")
        part_rows = select_rows(
            "SELECT message_id, data FROM part WHERE session_id = ? ORDER BY id"
        )
        message_rows = select_rows(
            "SELECT id, data FROM message WHERE session_id = ? ORDER BY time_created, id"
        )
        parts_by_message = defaultdict(list)
        for message_id, data in part_rows:
            parts_by_message[message_id].append(json.loads(data))
        directory, parent_id, revert = sessions[0]
        info = {"id": session_id, "directory": directory, "parentID": parent_id}
        return {
            "info": info | {"revert": json.loads(revert or "null")},
            "messages": [
                {"info": json.loads(data) | {"id": key}, "parts": parts_by_message[key]}
                for key, data in message_rows
            ],
        }


@contextmanager
def _connect(path: Path) -> Iterator[Any]:
    import sqlite3  # slow to import

    # Without a write-ahead log OpenCode is not running, and `mode=ro` would create one.
    path = path.resolve()
    options = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{options}", uri=True)) as connection:
            yield connection
    except (sqlite3.Error, TypeError) as error:
        raise InputError(f"cannot be read as an OpenCode database: {error}") from None
