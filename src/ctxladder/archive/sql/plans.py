"""Queries on plans and aliases. `Archive` documents the methods."""

from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from ctxladder.archive.base import Alias, ConflictError, NewPlan, PlanKey
from ctxladder.archive.sql import bodies
from ctxladder.archive.sql.database import Database
from ctxladder.core.report import CompactionReport
from ctxladder.core.view import Checkpoint, View

_PLAN_COLUMNS = "link, position, policy, request, sleep, view, checkpoint, seal"
# Format 1 also stored a report for a plan that only applied a deletion or removed a pin.
DELETION_REPORT_PREFIX = b'{"cause":"forget"'
IS_COMPACTION_SQL = f"substr(sleep, 1, {len(DELETION_REPORT_PREFIX)}) != ?"  # takes that prefix


def insert_plan(database: Database, session_id: int, plan: NewPlan) -> None:
    key, report = plan.key, plan.report and msgspec.json.encode(plan.report)
    row = key.anchor_hash, key.anchor_index, key.policy_hash, key.request_hash, report
    database.execute(
        f"INSERT INTO plans (session, {_PLAN_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        *(session_id, *row, *_add_view_bodies(database, plan.view)),
    )
    database.execute_many(
        "INSERT INTO aliases (alias, link, position, is_added, session) VALUES (?1, ?2, ?3, ?4, ?5)"
        " ON CONFLICT (alias, session) DO UPDATE SET link = ?2, position = ?3, is_added = ?4",
        ((outgoing_hash, *alias) for outgoing_hash, alias in plan.aliases.items()),
    )


def _add_view_bodies(database: Database, view: View) -> tuple[int, int | None, int]:
    """Return the body ids of a view and its checkpoint, which plans share, and their checksum."""
    checkpoint_id = checkpoint_data = None
    if view.checkpoint:
        checkpoint_data = msgspec.json.encode(view.checkpoint)
        checkpoint_id = bodies.add_body(database, "checkpoint", checkpoint_data)
    view_data = msgspec.json.encode(replace(view, checkpoint=None))
    view_id = bodies.add_body(database, "view", view_data)
    return view_id, checkpoint_id, bodies.compute_checksum(view_data, checkpoint_data)


class PlanQueries:
    _database: Database

    def list_plans(self, session_id: int, min_index: int = 0) -> list[PlanKey]:
        rows = self._database.query(
            "SELECT position, id, link, policy, request FROM plans"
            " WHERE session = ? AND position >= ? ORDER BY 1, 2",
            *(session_id, min_index),
        )
        return self._database.validate_rows(rows, list[PlanKey])

    def load_view(self, plan_id: int, with_checkpoint: bool = True) -> View:
        database = self._database
        for view_data, checkpoint_data, checksum in database.query(
            "SELECT (SELECT json FROM bodies WHERE id = view),"
            " (SELECT json FROM bodies WHERE id = checkpoint), seal FROM plans WHERE id = ?",
            plan_id,
        ):
            if checksum != bodies.compute_checksum(view_data, checkpoint_data):
                raise database.create_damage_error("a checkpoint does not match its checksum")
            view = database.decode_json(view_data, View)
            if not (with_checkpoint and checkpoint_data):
                return view
            return replace(view, checkpoint=database.decode_json(checkpoint_data, Checkpoint))
        # This reads `plans_by_session`, and so finds a row that the table has lost.
        sql = "SELECT 1 FROM plans WHERE session IN (SELECT id FROM sessions) AND id + 0 = ?"
        if database.query(sql, plan_id):
            raise database.create_damage_error("a checkpoint is missing")
        raise ConflictError("the session was deleted while it was being read")

    def load_reports(self, session_id: int) -> dict[int, CompactionReport]:
        sql = f"SELECT id, sleep FROM plans WHERE session = ? AND {IS_COMPACTION_SQL} ORDER BY id"
        rows = self._database.query(sql, session_id, DELETION_REPORT_PREFIX)
        return {
            plan_id: self._database.decode_json(data, CompactionReport) for plan_id, data in rows
        }

    def find_compacted_session(
        self, owner: str, policy_hash: bytes, prefix_hashes: Sequence[bytes]
    ) -> int | None:
        sql = (
            "SELECT position, -plans.id, session FROM plans CROSS JOIN sessions"
            " WHERE sessions.id = session AND owner = ? AND policy = ? AND sleep IS NOT NULL"
            " AND link IN"
        )
        rows = self._database.query_in(sql, prefix_hashes, owner, policy_hash)
        furthest = max(rows, default=None)
        return furthest[2] if furthest else None

    def copy_plans(self, target_id: int, plan_ids: Iterable[int]) -> None:
        with self._database.begin(is_shared=True):
            self._database.execute_many(
                f"INSERT INTO plans (session, {_PLAN_COLUMNS})"
                f" SELECT ?, {_PLAN_COLUMNS} FROM plans WHERE id = ?",
                ((target_id, plan_id) for plan_id in plan_ids),
            )

    def find_aliases(
        self, owner: str | None, prefix_hashes: Sequence[bytes]
    ) -> dict[bytes, list[Alias]]:
        sql = (
            "SELECT alias, link, position, is_added, session FROM aliases CROSS JOIN sessions"
            " WHERE id = session AND (owner = ?1 OR owner IS NULL AND ?1 IS NULL) AND alias IN"
        )
        aliases: dict[bytes, list[Alias]] = {}
        for outgoing_hash, *row in self._database.query_in(sql, prefix_hashes, owner):
            aliases.setdefault(outgoing_hash, []).append(Alias(*row))
        return aliases

    def copy_aliases(self, source_id: int, target_id: int, hashes: Collection[bytes]) -> None:
        sql = "SELECT alias, ?, link, position, is_added FROM aliases WHERE session = ?"
        with self._database.begin(is_shared=True):
            rows = [r for r in self._database.query(sql, target_id, source_id) if r[2] in hashes]
            statement = "INSERT INTO aliases VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
            self._database.execute_many(statement, rows)

    def search_plans(self, session_id: int, texts: Collection[str]) -> set[int]:
        condition, patterns = bodies.build_search_condition(self._database, texts)
        rows = self._database.query(
            "SELECT plans.id FROM plans CROSS JOIN bodies"
            f" WHERE bodies.id IN (view, checkpoint) AND session = ? AND {condition}",
            session_id,
            *patterns,
        )
        return {plan_id for (plan_id,) in rows}

    def replace_view(self, plan_id: int, view: View) -> None:
        with self._database.begin():
            sql = "SELECT view, checkpoint FROM plans WHERE id = ?"
            [old_body_ids] = self._database.query(sql, plan_id)
            self._database.execute(
                "UPDATE plans SET view = ?, checkpoint = ?, seal = ? WHERE id = ?",
                *_add_view_bodies(self._database, view),
                plan_id,
            )
            bodies.erase_unreferenced(self._database, old_body_ids)
