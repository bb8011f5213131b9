"""Queries on pins. `Archive` documents the methods."""

from collections.abc import Collection, Sequence

from ctxladder.archive.sql import bodies
from ctxladder.archive.sql.database import Database
from ctxladder.archive.sql.sessions import increment_revision
from ctxladder.core.pins import Pin

_ACTIVE_PINS = "FROM pins WHERE session = ? AND state != 'removed'"


class PinQueries:
    _database: Database

    def list_pins(self, session_id: int, prefix_hashes: Sequence[bytes]) -> list[Pin]:
        text_column = "(SELECT json FROM bodies WHERE id = body)"
        sql = f"SELECT id, link, position, state = 'temporary', {text_column} {_ACTIVE_PINS}"
        rows, pins = self._database.query(sql, session_id), []
        for pin_id, prefix_hash, index, is_temporary, data in sorted(rows):
            if data is not None:
                pins.append(Pin(pin_id, text=self._database.decode_json(data, str)))
            elif list(prefix_hashes[index : index + 1]) == [prefix_hash]:
                pins.append(Pin(pin_id, position=index, is_temporary=bool(is_temporary)))
        return pins

    def map_pins_to_last_plan(self, session_id: int) -> dict[int, int]:
        sql = "SELECT id, last_plan FROM pins WHERE session = ?"
        return dict(self._database.query(sql, session_id))

    def add_pin(
        self, session_id: int, prefix_hash: bytes, index: int, text: str | None, is_temporary: bool
    ) -> int:
        database, state = self._database, "temporary" if is_temporary else "permanent"
        with database.begin(is_durable=True, is_shared=True):
            increment_revision(database, session_id)
            body_id = self._add_pin_body(text)
            condition = "body = ?" if body_id else "body IS NULL AND link = ?"
            sql = f"SELECT id {_ACTIVE_PINS} AND {condition}"
            for (pin_id,) in database.query(sql, session_id, body_id or prefix_hash):
                if not is_temporary:
                    statement = "UPDATE pins SET state = ? WHERE session = ? AND id = ?"
                    database.execute(statement, state, session_id, pin_id)
                return int(pin_id)
            sql = "SELECT coalesce(max(id), 0) + 1 FROM pins WHERE session = ?"
            [(pin_id,)] = database.query(sql, session_id)
            database.execute(
                "INSERT INTO pins"
                " VALUES (?, ?, ?, ?, ?, ?, (SELECT coalesce(max(id), 0) FROM plans))",
                *(session_id, pin_id, prefix_hash, index, body_id, state),
            )
            return int(pin_id)

    def remove_pin(self, session_id: int, pin_id: int) -> bool:
        return self._update_pin(session_id, pin_id, None, "removed")

    def replace_pin_text(self, session_id: int, pin_id: int, text: str) -> None:
        self._update_pin(session_id, pin_id, text, "permanent")

    def remove_message_pin(self, session_id: int, prefix_hash: bytes) -> None:
        sql = f"SELECT id {_ACTIVE_PINS} AND link = ? AND body IS NULL"
        for (pin_id,) in self._database.query(sql, session_id, prefix_hash):
            self.remove_pin(session_id, pin_id)

    def copy_pins(self, source_id: int, target_id: int, hashes: Collection[bytes]) -> set[int]:
        """A pin whose id the target already uses for a different pin gets a new id."""
        sql = "SELECT id, link, position, body, state FROM pins WHERE session = ? ORDER BY id"
        with self._database.begin():
            target_pins = {pin_id: row for pin_id, *row in self._database.query(sql, target_id)}
            source_rows = self._database.query(sql, source_id)
            source_pins = {pin_id: row for pin_id, *row in source_rows if row[0] in hashes}
            for pin_id, row in source_pins.items():
                if row in target_pins.values():
                    continue
                new_id = max(*target_pins, *source_pins) + 1 if pin_id in target_pins else pin_id
                statement = "INSERT INTO pins VALUES (?, ?, ?, ?, ?, ?, 0)"
                self._database.execute(statement, target_id, new_id, *row)
                target_pins[new_id] = row
        return {pin_id for pin_id, row in source_pins.items() if target_pins.get(pin_id) == row}

    def _update_pin(self, session_id: int, pin_id: int, text: str | None, state: str) -> bool:
        with self._database.begin(is_durable=True):
            rows = self._database.query(
                f"SELECT body {_ACTIVE_PINS} AND id = ?", session_id, pin_id
            )
            if not rows:
                return False
            self._database.execute(
                "UPDATE pins SET body = ?, state = ? WHERE session = ? AND id = ?",
                *(self._add_pin_body(text), state, session_id, pin_id),
            )
            bodies.erase_unreferenced(self._database, rows[0])
            increment_revision(self._database, session_id)
            return True

    def _add_pin_body(self, text: str | None) -> int | None:
        return bodies.add_body(self._database, "pin", bodies.encode_json(text)) if text else None
