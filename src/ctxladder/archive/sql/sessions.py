"""Queries on sessions. `Archive` documents the methods."""

import time
from collections.abc import Iterable
from typing import Any

import msgspec

from ctxladder.archive.base import (
    EXPIRED_TIME,
    ROOT_HASH,
    SessionFilter,
    SessionOrigin,
    SessionOverview,
    SessionRecord,
)
from ctxladder.archive.sql import bodies
from ctxladder.archive.sql.database import Database
from ctxladder.archive.sql.filters import build_session_condition
from ctxladder.archive.sql.plans import DELETION_REPORT_PREFIX, IS_COMPACTION_SQL
from ctxladder.archive.sql.summaries import delete_summary
from ctxladder.core.budget_calculator import Calibration


def increment_revision(database: Database, session_id: int, is_deletion: bool = False) -> None:
    database.execute(
        "UPDATE sessions SET revision = revision + 1, deletion_revision = deletion_revision + ?"
        " WHERE id = ?",
        is_deletion,
        session_id,
    )


class SessionQueries:
    _database: Database

    def load_session(self, name: str) -> SessionRecord | None:
        return next(iter(self._select_sessions("name = ?", name)), None)

    def load_session_by_id(self, session_id: int) -> SessionRecord | None:
        return next(iter(self._select_sessions("id = ?", session_id)), None)

    def create_session(
        self,
        name: str,
        owner: str | None,
        is_anonymous: bool,
        host_keys: Iterable[tuple[str, str]] = (),
    ) -> SessionRecord:
        calibration = msgspec.json.encode(Calibration())
        with self._database.begin(is_shared=True):
            self._database.execute(
                "INSERT INTO sessions (name, created, updated, head, length, calibration,"
                " revision, owner, is_anonymous)"
                " VALUES (?1, ?2, ?2, ?3, 0, ?4, 0, ?5, ?6) ON CONFLICT DO NOTHING",
                *(name, time.time(), ROOT_HASH, calibration, owner, is_anonymous),
            )
            if record := self.load_session(name):
                for kind, key in host_keys:
                    self.add_host_key(record.id, kind, key)
                return record
        raise self._database.create_damage_error("the index of its sessions is inconsistent")

    def update_lineage(self, session_id: int, owner: str | None, parent_id: int | None) -> None:
        with self._database.begin():
            statement = "UPDATE sessions SET owner = ?, parent = ? WHERE id = ?"
            self._database.execute(statement, owner, parent_id, session_id)
            increment_revision(self._database, session_id)

    def increment_revision(self, session_id: int, is_deletion: bool = False) -> None:
        with self._database.begin(is_shared=not is_deletion):
            increment_revision(self._database, session_id, is_deletion)
            if is_deletion:
                delete_summary(self._database, session_id)

    def list_overviews(self, session_filter: SessionFilter | None = None) -> list[SessionOverview]:
        if not self._database.exists:
            return []
        condition, parameters = build_session_condition(session_filter or SessionFilter())
        rows = self._database.query(
            f"""SELECT id, name, length,
                    (SELECT count(*) FROM plans WHERE session = sessions.id
                        AND {IS_COMPACTION_SQL}),
                    (SELECT count(*) FROM pins WHERE session = sessions.id AND state != 'removed'),
                    created, updated, owner
                FROM sessions WHERE updated != ? AND {condition} ORDER BY updated DESC, id""",
            *(DELETION_REPORT_PREFIX, EXPIRED_TIME, *parameters),
        )
        origins = self.load_origins(row[0] for row in rows)
        return [SessionOverview(*row, *origins.get(session_id, ())) for session_id, *row in rows]

    def find_sessions(self, session_filter: SessionFilter) -> list[SessionRecord]:
        condition, parameters = build_session_condition(session_filter)
        return self._select_sessions(condition, *parameters, order="updated DESC, id")

    def set_session_times(self, session_id: int, created: float, updated: float) -> None:
        with self._database.begin(is_shared=True):
            statement = "UPDATE sessions SET created = ?, updated = ? WHERE id = ?"
            self._database.execute(statement, created, updated, session_id)

    def list_sessions(self) -> list[SessionRecord]:
        return self._select_sessions("TRUE")

    def list_anonymous_sessions(self, owner: str) -> list[SessionRecord]:
        return self._select_sessions("owner = ? AND is_anonymous = 1", owner)

    def list_descendants(self, session_id: int) -> list[SessionRecord]:
        return self._select_sessions(
            """id IN (WITH RECURSIVE forks AS (
                          SELECT id FROM sessions WHERE parent = ?
                          UNION SELECT sessions.id FROM sessions JOIN forks ON parent = forks.id)
                      SELECT id FROM forks)""",
            session_id,
        )

    def find_anonymous_sessions(
        self, owner: str, prefix_hash: bytes, limit: int
    ) -> list[tuple[SessionRecord, float]]:
        rows = self._database.query(
            f"SELECT {self._format_columns()}, time FROM entries CROSS JOIN sessions"
            " WHERE id = session AND link = ?1 AND owner = ?2 AND is_anonymous = 1"
            " AND length > position ORDER BY head = ?1 DESC, length, updated DESC LIMIT ?3",
            prefix_hash,
            owner,
            limit,
        )
        return [(self._decode_session(row[:-1]), row[-1]) for row in rows]

    def load_origins(self, session_ids: Iterable[int]) -> dict[int, SessionOrigin]:
        sql = "SELECT session, json FROM origins JOIN bodies ON id = body WHERE session IN"
        return {
            session_id: self._database.decode_json(data, SessionOrigin)
            for session_id, data in self._database.query_in(sql, session_ids)
        }

    def save_origin(self, session_id: int, origin: SessionOrigin) -> None:
        database = self._database
        with database.begin(is_shared=True):
            old_rows = database.query("SELECT body FROM origins WHERE session = ?", session_id)
            body_id = bodies.add_body(database, "origin", bodies.encode_json(origin))
            is_stored = database.execute(
                "INSERT INTO origins SELECT id, ?1 FROM sessions WHERE id = ?2"
                " ON CONFLICT (session) DO UPDATE SET body = ?1",
                *(body_id, session_id),
            )
            if old_rows or not is_stored:
                with database.begin():
                    bodies.erase_unreferenced(database, [body_id, *(each for (each,) in old_rows)])

    def save_usage(self, name: str, tokens: int, message_count: int, head_hash: bytes) -> None:
        with self._database.begin(is_derived=True):
            self._database.execute(
                "INSERT INTO usages SELECT id, ?1, ?2, ?3 FROM sessions WHERE name = ?4"
                " ON CONFLICT (session) DO UPDATE SET tokens = ?1, length = ?2, link = ?3",
                *(tokens, message_count, head_hash, name),
            )

    def load_usage(self, name: str) -> tuple[int, int, bytes] | None:
        sql = "SELECT tokens, usages.length, link FROM sessions JOIN usages ON session = id"
        rows = self._database.query(f"{sql} WHERE name = ?", name)
        return next(iter(self._database.validate_rows(rows, list[tuple[int, int, bytes]])), None)

    def add_host_key(self, session_id: int, kind: str, key: str) -> None:
        with self._database.begin(is_shared=True):
            self._database.execute(
                "INSERT INTO host_keys SELECT id, ?, ? FROM sessions WHERE id = ?"
                " ON CONFLICT DO NOTHING",
                *(kind, key, session_id),
            )

    def list_host_keys(self, kind: str) -> dict[int, list[str]]:
        keys: dict[int, list[str]] = {}
        sql = "SELECT session, key FROM host_keys WHERE kind = ?"
        for session_id, key in self._database.query(sql, kind):
            keys.setdefault(session_id, []).append(key)
        return keys

    def list_session_host_keys(self, session_id: int) -> list[tuple[str, str]]:
        return self._database.query("SELECT kind, key FROM host_keys WHERE session = ?", session_id)

    def find_sessions_by_host_key(self, kind: str, key: str) -> list[SessionRecord]:
        condition = "id IN (SELECT session FROM host_keys WHERE kind = ? AND key = ?)"
        return self._select_sessions(condition, kind, key)

    def _format_columns(self) -> str:
        offset = self._database.revision_offset_sql
        return (
            "id, name, owner, sessions.parent, is_anonymous, head, length, calibration,"
            f" {offset} + revision, {offset} + deletion_revision"
        )

    def _select_sessions(
        self, condition: str, *parameters: object, order: str = "id"
    ) -> list[SessionRecord]:
        sql = f"SELECT {self._format_columns()} FROM sessions WHERE {condition} ORDER BY {order}"
        return list(map(self._decode_session, self._database.query(sql, *parameters)))

    def _decode_session(self, row: tuple[Any, ...]) -> SessionRecord:
        session_id, name, owner, parent_id, is_anonymous, head_hash, count, data, *revisions = row
        calibration = self._database.decode_json(data, Calibration)
        lineage = owner, parent_id, bool(is_anonymous)
        return SessionRecord(session_id, name, *lineage, head_hash, count, calibration, *revisions)
