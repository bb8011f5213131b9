"""Queries that record and perform deletions. `Archive` documents the methods."""

from collections.abc import Iterable
from dataclasses import astuple

from ctxladder.archive.sql import bodies
from ctxladder.archive.sql.database import Database
from ctxladder.archive.sql.summaries import delete_summary
from ctxladder.core.occurrences import Occurrence
from ctxladder.core.redaction import TextFingerprint

_SELECT_OCCURRENCES = "SELECT link, digest, previous_digest, next_digest, deletion FROM occurrences"


def insert_occurrences(
    database: Database, session_id: int, occurrences: Iterable[Occurrence]
) -> None:
    database.execute_many(
        """INSERT INTO occurrences VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (session, link) DO UPDATE
           SET next_digest = coalesce(excluded.next_digest, occurrences.next_digest),
               deletion = coalesce(occurrences.deletion, excluded.deletion)""",
        ((session_id, *occurrence) for occurrence in occurrences),
    )


def _hash_name(name: str) -> bytes:
    return bodies.hash_data(name.encode())


class DeletionQueries:
    _database: Database

    def list_occurrences(self, session_id: int) -> list[Occurrence]:
        rows = self._database.query(f"{_SELECT_OCCURRENCES} WHERE session = ?", session_id)
        return self._database.validate_rows(rows, list[Occurrence])

    def list_anonymous_occurrences(self, owner: str) -> list[Occurrence]:
        rows = self._database.query(
            f"{_SELECT_OCCURRENCES} CROSS JOIN sessions"
            " WHERE id = session AND owner = ? AND is_anonymous = 1",
            owner,
        )
        return self._database.validate_rows(rows, list[Occurrence])

    def add_occurrences(self, session_id: int, occurrences: Iterable[Occurrence]) -> None:
        with self._database.begin():
            insert_occurrences(self._database, session_id, occurrences)

    def list_fingerprints(self, scopes: Iterable[str]) -> list[TextFingerprint]:
        sql = "SELECT salt, byte_count, probe, hash FROM fingerprints WHERE scope IN"
        rows = list(self._database.query_in(sql, map(_hash_name, scopes)))
        valid_rows = self._database.validate_rows(rows, list[tuple[bytes, int, int, bytes]])
        return [TextFingerprint(*row) for row in sorted(set(valid_rows))]

    def add_fingerprints(self, scope: str, fingerprints: Iterable[TextFingerprint]) -> None:
        with self._database.begin():
            self._database.execute_many(
                "INSERT INTO fingerprints VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                ((_hash_name(scope), *astuple(fingerprint)) for fingerprint in fingerprints),
            )

    def delete_session(self, session_id: int) -> None:
        with self._database.begin():
            delete_summary(self._database, session_id)
            body_rows = self._database.query(
                """SELECT body FROM entries WHERE session = ?1
                   UNION ALL SELECT view FROM plans WHERE session = ?1
                   UNION ALL SELECT checkpoint FROM plans WHERE session = ?1
                   UNION ALL SELECT body FROM origins WHERE session = ?1
                   UNION ALL SELECT body FROM pins WHERE session = ?1""",
                session_id,
            )
            self._database.execute(
                "UPDATE sessions SET parent = (SELECT parent FROM sessions WHERE id = ?1)"
                " WHERE parent = ?1",
                session_id,
            )
            self._database.execute("DELETE FROM sessions WHERE id = ?", session_id)
            bodies.erase_unreferenced(self._database, (body_id for (body_id,) in body_rows))

    def add_tombstone(self, key: str, deleted_at: float) -> None:
        with self._database.begin():
            self._database.execute(
                "INSERT INTO tombstones VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET time = ?2",
                _hash_name(key),
                deleted_at,
            )

    def get_tombstone_time(self, key: str) -> float:
        rows = self._database.query("SELECT time FROM tombstones WHERE name = ?", _hash_name(key))
        return float(rows[0][0]) if rows else 0
