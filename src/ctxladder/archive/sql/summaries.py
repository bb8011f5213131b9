"""Queries on the summary that a session's processes share. `Archive` documents the methods."""

import msgspec

from ctxladder.archive.base import SessionRecord, StoredSummary
from ctxladder.archive.sql import bodies
from ctxladder.archive.sql.database import Database
from ctxladder.core.view import Tier


def delete_summary(database: Database, session_id: int) -> None:
    """A shared transaction may call this: a summary's body has its token, so it is unique."""
    body_rows = database.query("SELECT body FROM summaries WHERE session = ?", session_id)
    database.execute("DELETE FROM summaries WHERE session = ?", session_id)
    bodies.erase_unreferenced(database, (body_id for (body_id,) in body_rows))


class SummaryQueries:
    _database: Database

    def load_summary(self, session_id: int) -> StoredSummary | None:
        database = self._database
        rows = database.query(
            "SELECT token, start, stop, link, policy, has_mutable_suffix,"
            f" CASE WHEN state = 'pending' AND expiry <= {database.current_time_sql}"
            " THEN 'abandoned' ELSE state END FROM summaries WHERE session = ?",
            session_id,
        )
        return next(iter(database.validate_rows(rows, list[StoredSummary])), None)

    def load_summary_tier(self, session_id: int, token: bytes) -> Tier | None:
        sql = "SELECT json, seal FROM summaries JOIN bodies ON id = body"
        condition = "WHERE session = ? AND token = ?"
        for data, checksum in self._database.query(f"{sql} {condition}", session_id, token):
            if checksum == bodies.compute_checksum(data):
                return self._database.decode_json(data, tuple[bytes, Tier])[1]
        return None

    def claim_summary(
        self,
        session: SessionRecord,
        summary: StoredSummary,
        previous_token: bytes | None,
        lease_seconds: float,
    ) -> bool:
        database = self._database
        with database.begin(is_shared=True):
            if not database.execute(
                "UPDATE sessions SET revision = revision"
                f" WHERE id = ? AND {database.revision_offset_sql} + deletion_revision = ?",
                *(session.id, session.deletion_revision),
            ):
                return False
            stored = self.load_summary(session.id)
            if stored and stored.token != previous_token:
                return False
            delete_summary(database, session.id)
            database.execute(
                "INSERT INTO summaries (session, token, start, stop, link, policy,"
                " has_mutable_suffix, state, expiry)"
                f" VALUES (?, ?, ?, ?, ?, ?, ?, ?, {database.current_time_sql} + ?)",
                *(session.id, *summary, lease_seconds),
            )
            return True

    def renew_summary_lease(self, session_id: int, token: bytes, lease_seconds: float) -> None:
        with self._database.begin(is_shared=True):
            self._database.execute(
                f"UPDATE summaries SET expiry = {self._database.current_time_sql} + ?"
                " WHERE session = ? AND token = ?",
                *(lease_seconds, session_id, token),
            )

    def save_summary_result(self, session_id: int, token: bytes, tier: Tier | None) -> None:
        database, condition = self._database, "WHERE session = ? AND token = ?"
        with database.begin(is_shared=True):
            database.execute("UPDATE sessions SET revision = revision WHERE id = ?", session_id)
            for old_body_ids in database.query(
                f"SELECT body FROM summaries {condition}", session_id, token
            ):
                data = msgspec.json.encode((token, tier)) if tier else None
                database.execute(
                    f"UPDATE summaries SET state = ?, body = ?, seal = ? {condition}",
                    "finished" if data else "failed",
                    bodies.add_body(database, "summary", data) if data else None,
                    *(bodies.compute_checksum(data), session_id, token),
                )
                bodies.erase_unreferenced(database, old_body_ids)
