"""The `bodies` table, which holds all text, and how text is erased from it."""

import hashlib
import json
import zlib
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from ctxladder.archive.sql.database import Database

MAX_SEARCH_PATTERNS = 200  # with more, every row counts as a possible match
INSERT_BODY = "INSERT INTO bodies (hash, format, json) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"


def encode_json(value: Any) -> bytes:
    """Encode as UTF-8, keeping unpaired surrogates as escapes."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def decode_json(data: bytes) -> Any:
    """Invert `encode_json`. msgspec is faster, but rejects unpaired surrogates and NaN."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)


def compute_checksum(*pieces: bytes | None) -> int:
    """SQLite does not detect a changed byte within a value, so rows carry this checksum."""
    return zlib.crc32(b"".join([piece for piece in pieces if isinstance(piece, bytes)]))


def hash_data(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def add_body(database: Database, body_format: str, data: bytes) -> int:
    """Store `data` unless it is stored already, and return its id."""
    data_hash = hash_data(data)
    database.execute(INSERT_BODY, data_hash, body_format, data)
    for (body_id,) in database.query("SELECT id FROM bodies WHERE hash = ?", data_hash):
        return int(body_id)
    raise database.create_damage_error("the index of its texts is inconsistent")


def erase_unreferenced(database: Database, body_ids: Iterable[int | None]) -> None:
    """Erase those of `body_ids` that no message, plan or pin refers to."""
    sql = """SELECT id, length(json) FROM bodies
             WHERE NOT EXISTS (SELECT 1 FROM entries WHERE body = bodies.id)
             AND NOT EXISTS (SELECT 1 FROM plans WHERE view = bodies.id)
             AND NOT EXISTS (SELECT 1 FROM plans WHERE checkpoint = bodies.id)
             AND NOT EXISTS (SELECT 1 FROM origins WHERE body = bodies.id)
             AND NOT EXISTS (SELECT 1 FROM summaries WHERE body = bodies.id)
             AND NOT EXISTS (SELECT 1 FROM pins WHERE body = bodies.id) AND id IN"""
    if byte_counts := dict(database.query_in(sql, set(filter(None, body_ids)))):
        database.erase_bodies(byte_counts.keys(), sum(byte_counts.values()))


def build_search_condition(database: Database, texts: Collection[str]) -> tuple[str, list[bytes]]:
    """Return a condition on `bodies.json`, and its parameters, that holds if it may have a text.

    A text can be escaped up to three times: as a tool's JSON output, in a call's arguments, and
    in the stored JSON. A summary stores its lines apart, so only the longest line is searched.
    """
    spellings = {max(text.splitlines() or [text], key=len) for text in texts}
    for _ in range(2):
        spellings |= {
            json.dumps(spelling, ensure_ascii=is_ascii)[1:-1]
            for spelling in spellings
            for is_ascii in (False, True)
        }
    patterns = sorted({encode_json(spelling)[1:-1] for spelling in spellings})
    if len(patterns) > MAX_SEARCH_PATTERNS or b"" in patterns:
        return "TRUE", []
    return f"({' OR '.join([database.contains_sql] * len(patterns)) or 'FALSE'})", patterns
