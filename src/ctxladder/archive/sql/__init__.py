"""The queries and record mapping that the SQLite and PostgreSQL back ends share."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ctxladder.archive.base import ConflictError, SessionChanges
from ctxladder.archive.sql.deletions import DeletionQueries, insert_occurrences
from ctxladder.archive.sql.messages import MessageQueries, encode_messages, insert_messages
from ctxladder.archive.sql.pins import PinQueries
from ctxladder.archive.sql.plans import PlanQueries, insert_plan
from ctxladder.archive.sql.search_index import SqlSearchIndex
from ctxladder.archive.sql.sessions import SessionQueries
from ctxladder.archive.sql.summaries import SummaryQueries


class SqlArchive(
    SessionQueries, MessageQueries, PlanQueries, PinQueries, SummaryQueries, DeletionQueries
):
    """The part of `Archive` that needs only a `Database`. Each base class has a group of tables."""

    @property
    def search_index(self) -> SqlSearchIndex:
        return SqlSearchIndex(self._database)

    @property
    def exists(self) -> bool:
        return self._database.exists

    @property
    def is_open(self) -> bool:
        return self._database.is_open

    @contextmanager
    def create_transaction(
        self, is_durable: bool = False, session_id: int | None = None
    ) -> Iterator[None]:
        with self._database.begin(is_durable, is_shared=session_id is not None):
            if session_id is not None:
                statement = "UPDATE sessions SET revision = revision WHERE id = ?"
                self._database.execute(statement, session_id)
            yield

    def commit_changes(self, changes: SessionChanges, expected_revision: int) -> int:
        database, session_id, plan = self._database, changes.session_id, changes.plan
        head = changes.head_hash, changes.message_count, msgspec.json.encode(changes.calibration)
        messages = encode_messages(changes.messages)
        with database.begin(is_durable=bool(plan and plan.report), is_shared=True):
            if not database.execute(
                "UPDATE sessions SET updated = ?, head = ?, length = ?, calibration = ?,"
                " revision = revision + 1"
                f" WHERE id = ? AND {database.revision_offset_sql} + revision = ?",
                *(time.time(), *head, session_id, expected_revision),
            ):
                self._check_revision_changed(session_id, expected_revision)
                raise ConflictError("another writer has changed the session")
            insert_messages(database, session_id, messages)
            if changes.occurrences:
                insert_occurrences(database, session_id, changes.occurrences)
            if plan:
                insert_plan(database, session_id, plan)
        return expected_revision + 1

    def load_secret(self) -> bytes:
        database = self._database
        if not (rows := database.query("SELECT value FROM secret")):
            with database.begin(is_durable=True, is_shared=True):
                statement = "INSERT INTO secret VALUES (1, ?) ON CONFLICT DO NOTHING"
                database.execute(statement, os.urandom(32))
                rows = database.query("SELECT value FROM secret")
        return bytes(rows[0][0])

    def close(self) -> None:
        self._database.close()

    def _check_revision_changed(self, session_id: int, expected_revision: int) -> None:
        """A row that reads as unchanged and cannot be updated would make a caller retry forever."""
        record = self.load_session_by_id(session_id)
        if record and record.revision == expected_revision:
            raise self._database.create_damage_error("a session cannot be updated")
