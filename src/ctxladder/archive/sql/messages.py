"""Queries on messages and the branches that they form. `Archive` documents the methods."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from ctxladder.archive.base import ROOT_HASH, SessionRecord, StoredMessage
from ctxladder.archive.sql import bodies
from ctxladder.archive.sql.database import Database
from ctxladder.core.messages import format_reference

_MESSAGE_FORMAT = "chat"
_SUFFIX_LENGTH = 8  # hashes that `count_stored_anywhere` checks in its first query
_MAX_TIMESTAMP = 1e11


class EncodedMessage(NamedTuple):
    stored: StoredMessage
    data: bytes
    data_hash: bytes
    checksum: int


def encode_messages(messages: Iterable[StoredMessage]) -> list[EncodedMessage]:
    """Call this before the transaction, because a large message would block other writers."""
    encoded = []
    for message in messages:
        data = bodies.encode_json(message.raw)
        checksum = bodies.compute_checksum(message.prefix_hash, data)
        encoded.append(EncodedMessage(message, data, bodies.hash_data(data), checksum))
    return encoded


def insert_messages(
    database: Database, session_id: int, messages: Sequence[EncodedMessage]
) -> None:
    """A message that the session already holds keeps its first form. Lock the session first."""
    sql = "SELECT link FROM entries WHERE session = ? AND link IN"
    stored_rows = database.query_in(sql, (each.stored.prefix_hash for each in messages), session_id)
    stored_hashes = {prefix_hash for (prefix_hash,) in stored_rows}
    body_rows, entry_rows = [], []
    for (prefix_hash, parent_hash, index, archived_at, _), data, data_hash, checksum in messages:
        if prefix_hash not in stored_hashes:
            body_rows.append((data_hash, _MESSAGE_FORMAT, data))
            entry_rows.append(
                (session_id, prefix_hash, parent_hash, index, data_hash, archived_at, checksum)
            )
    # Sorted, so that concurrent transactions that insert the same bodies cannot deadlock.
    database.execute_many(bodies.INSERT_BODY, sorted(body_rows))
    database.execute_many(
        "INSERT INTO entries (session, link, parent, position, body, time, seal)"
        " VALUES (?, ?, ?, ?, (SELECT id FROM bodies WHERE hash = ?), ?, ?)",
        entry_rows,
    )


class MessageQueries:
    _database: Database

    def read_messages(self, session_id: int, prefix_hashes: Iterable[bytes]) -> list[StoredMessage]:
        hashes = set(prefix_hashes)
        sql = (
            "SELECT link, parent, position, time, json, seal"
            " FROM entries LEFT JOIN bodies ON id = body WHERE session = ? AND link IN"
        )
        rows = list(self._database.query_in(sql, hashes, session_id))
        if len(rows) != len(hashes):
            self._raise_unless_deleted(session_id)
        return sorted(map(self._decode_message, rows), key=lambda message: message.log_index)

    def read_branch(self, session_id: int, head_hash: bytes, start_index: int = 0) -> list[bytes]:
        # A subquery, because PostgreSQL may run a join by scanning the session for each message.
        rows = self._database.query(
            """WITH RECURSIVE path AS (
                   SELECT link, parent, position FROM entries WHERE session = ?1 AND link = ?2
                   UNION ALL
                   SELECT path.parent, (
                       SELECT parent FROM entries
                       WHERE session = ?1 AND link = path.parent AND position = path.position - 1
                   ), path.position - 1 FROM path WHERE position > ?3 AND parent IS NOT NULL)
               SELECT link, position FROM path WHERE parent IS NOT NULL""",
            session_id,
            head_hash,
            start_index,
        )
        is_complete = rows[-1][1] in range(start_index + 1) if rows else head_hash == ROOT_HASH
        if not is_complete:
            self._raise_unless_deleted(session_id)
        return [prefix_hash for prefix_hash, _ in reversed(rows)]

    def read_branch_start(self, session: SessionRecord, max_count: int) -> list[bytes]:
        count = min(max_count, session.message_count)
        sql = "SELECT position, link FROM entries WHERE session = ? AND position < ? ORDER BY 1"
        rows = self._database.query(sql, session.id, count)
        if [index for index, _ in rows] == list(range(count)):  # no other branch starts here
            return [prefix_hash for _, prefix_hash in rows]
        return self.read_branch(session.id, session.head_hash)[:count]

    def list_hashes(self, session_id: int, order: Literal["time", "index"]) -> list[bytes]:
        columns = "time, position" if order == "time" else "position, time"
        sql = f"SELECT link FROM entries WHERE session = ? ORDER BY {columns}"
        return [prefix_hash for (prefix_hash,) in self._database.query(sql, session_id)]

    def count_stored(self, session_id: int, prefix_hashes: Sequence[bytes], start: int = 0) -> int:
        def is_missing(prefix_hash: bytes) -> bool:
            sql = "SELECT 1 FROM entries WHERE session = ? AND link = ?"
            return not self._database.query(sql, session_id, prefix_hash)

        return bisect_left(prefix_hashes, True, lo=start, key=is_missing)

    def count_stored_anywhere(self, prefix_hashes: Sequence[bytes]) -> int:
        def count_hashes(hashes: Sequence[bytes]) -> int:
            terms = " + CAST(EXISTS (SELECT 1 FROM entries WHERE link = ?) AS INTEGER)" * len(
                hashes
            )
            return int(self._database.query(f"SELECT 0{terms}", *hashes)[0][0])

        # Usually all but the last few are stored.
        start = max(0, len(prefix_hashes) - _SUFFIX_LENGTH)
        if count := count_hashes(prefix_hashes[start:]):
            return start + count
        return bisect_left(prefix_hashes, True, 0, start, key=lambda h: not count_hashes([h]))

    def search_messages(
        self, session_id: int, texts: Collection[str], among: Sequence[bytes] | None = None
    ) -> list[bytes]:
        condition, patterns = bodies.build_search_condition(self._database, texts)
        sql = (
            "SELECT position, link FROM entries LEFT JOIN bodies ON id = body"
            f" WHERE session = ? AND ({condition} OR json IS NULL)"
        )
        if among is None:
            rows = self._database.query(sql, session_id, *patterns)
        else:
            rows = list(self._database.query_in(f"{sql} AND link IN", among, session_id, *patterns))
        ordered = sorted(self._database.validate_rows(rows, list[tuple[int, bytes]]))
        return [prefix_hash for _, prefix_hash in ordered]

    def find_successors(self, session_id: int, hashes: Iterable[bytes]) -> dict[bytes, bytes]:
        sql = "SELECT time, parent, link FROM entries WHERE session = ? AND parent IN"
        rows = sorted(self._database.query_in(sql, hashes, session_id))
        return {parent_hash: prefix_hash for _, parent_hash, prefix_hash in rows}

    def find_by_hash_prefix(self, hash_prefix: bytes) -> list[tuple[str, bytes, int]]:
        return self._database.query(
            "SELECT name, link, position FROM entries CROSS JOIN sessions"
            " WHERE session = sessions.id AND link BETWEEN ? AND ? ORDER BY updated DESC",
            hash_prefix,
            hash_prefix + b"\xff" * 32,
        )

    def find_copies(self, session_id: int, hashes: Iterable[bytes]) -> list[tuple[str, int]]:
        sql = """SELECT other.name, copy.position FROM entries AS original
                 CROSS JOIN entries AS copy CROSS JOIN sessions AS own CROSS JOIN sessions AS other
                 WHERE original.session = ? AND copy.body = original.body
                 AND own.id = original.session AND other.id = copy.session AND other.id != own.id
                 AND (other.owner = own.owner OR own.parent IN (other.id, other.parent))
                 AND original.link IN"""
        return sorted(set(self._database.query_in(sql, hashes, session_id)))

    def get_archive_time(self, session_id: int, prefix_hash: bytes) -> float | None:
        sql = "SELECT time FROM entries WHERE session = ? AND link = ?"
        rows = self._database.query(sql, session_id, prefix_hash)
        return float(rows[0][0]) if rows else None

    def get_latest_archive_time(self, session_id: int, before: float) -> float:
        sql = "SELECT coalesce(max(time), 0) FROM entries WHERE session = ? AND time < ?"
        return float(self._database.query(sql, session_id, before)[0][0])

    def replace_message(self, session_id: int, prefix_hash: bytes, raw: Any) -> None:
        key, condition = (session_id, prefix_hash), "WHERE session = ? AND link = ?"
        with self._database.begin():
            [old_body_ids] = self._database.query(f"SELECT body FROM entries {condition}", *key)
            data = bodies.encode_json(raw)
            body_id = bodies.add_body(self._database, _MESSAGE_FORMAT, data)
            statement = f"UPDATE entries SET body = ?, seal = ? {condition}"
            checksum = bodies.compute_checksum(prefix_hash, data)
            self._database.execute(statement, body_id, checksum, *key)
            bodies.erase_unreferenced(self._database, old_body_ids)

    def _decode_message(self, row: tuple[Any, ...]) -> StoredMessage:
        prefix_hash, parent_hash, index, archived_at, data, checksum = row
        has_valid_time = isinstance(archived_at, int | float) and 0 <= archived_at < _MAX_TIMESTAMP
        if not (isinstance(index, int) and has_valid_time):
            raise self._database.create_damage_error("a message has an invalid index or time")
        if checksum != bodies.compute_checksum(prefix_hash, data):
            cause = f"message {format_reference(index)} does not match its checksum"
            raise self._database.create_damage_error(cause)
        return StoredMessage(prefix_hash, parent_hash, index, archived_at, bodies.decode_json(data))

    def _raise_unless_deleted(self, session_id: int) -> None:
        if self._database.query("SELECT 1 FROM sessions WHERE id = ?", session_id):
            raise self._database.create_damage_error("messages are missing")
