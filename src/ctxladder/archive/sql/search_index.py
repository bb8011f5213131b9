"""Storage of the search index. `SearchIndex` documents the methods, and `recall` the contents."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import msgspec

from ctxladder.archive.base import (
    IndexEntry,
    IndexState,
    IndexSummary,
    NewSegment,
    SegmentInfo,
    SessionFilter,
)
from ctxladder.archive.sql.database import Database
from ctxladder.archive.sql.filters import build_session_condition
from ctxladder.core.passages import Passage

INDEX_VERSION = 5  # increment it when passages, keys or terms change, to rebuild the index
_KEY_BITS = 32  # a passage's id is its session's id, followed by its key
_CHUNK_BITS = 24  # a chunk's id is its segment's id, followed by its number
_KEY_MASK, _CHUNK_MASK = (1 << _KEY_BITS) - 1, (1 << _CHUNK_BITS) - 1
_PASSAGE_COLUMNS = f"id & {_KEY_MASK}, position, start, stop, role, size, speaker, link"
_SELECT_PASSAGES = f"SELECT {_PASSAGE_COLUMNS} FROM passages"


class SqlSearchIndex:
    def __init__(self, database: Database) -> None:
        self._database = database

    def load_summary(self, session_id: int) -> IndexSummary:
        sql = "SELECT passages, messages, speakers FROM indexed WHERE session = ? AND version = ?"
        for *counts, data in self._database.query(sql, session_id, INDEX_VERSION):
            row = *counts, self._database.decode_json(data, list[str])
            return self._database.validate_rows(row, IndexSummary)
        return IndexSummary(0, 0, [])

    def count_indexed(self, session_id: int, prefix_hashes: Sequence[bytes]) -> int:
        def is_missing(prefix_hash: bytes) -> bool:
            return not self._database.query(
                "SELECT 1 FROM indexed CROSS JOIN passages WHERE indexed.session = ?1"
                " AND version = ?2 AND passages.session = ?1 AND link = ?3 AND is_last = 1",
                *(session_id, INDEX_VERSION, prefix_hash),
            )

        # Usually at most the last few are missing, so the search widens from the end.
        start, stop = len(prefix_hashes), len(prefix_hashes)
        while start and is_missing(prefix_hashes[start - 1]):
            start, stop = max(0, start - 4 * (stop - start + 1)), start - 1
        return bisect_left(prefix_hashes, True, start, stop, key=is_missing)

    def count_passages(self, session_id: int, prefix_hash: bytes) -> int:
        sql = "SELECT count(*) FROM passages WHERE session = ? AND link = ?"
        return int(self._database.query(sql, session_id, prefix_hash)[0][0])

    @contextmanager
    def create_transaction(self, session_id: int) -> Iterator[None]:
        with self._database.begin(is_derived=True):
            lock_statement = "UPDATE sessions SET revision = revision WHERE id = ?"
            self._database.execute(lock_statement, session_id)
            yield

    def add_passages(
        self,
        session_id: int,
        entries: Sequence[IndexEntry],
        segment: NewSegment,
        summary: IndexSummary,
    ) -> None:
        database = self._database
        if not self.load_summary(session_id).passage_count:
            self.delete_session(session_id)  # it may have an index of another version
        database.execute_many(
            "INSERT INTO passages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [_encode_passage(session_id, entry) for entry in entries],
        )
        self._insert_segment(session_id, segment)
        database.execute(
            "INSERT INTO indexed VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (session)"
            " DO UPDATE SET passages = ?3, messages = ?4, speakers = ?5",
            *(session_id, INDEX_VERSION, summary.passage_count, summary.message_count),
            msgspec.json.encode(summary.speakers),
        )

    def replace_segments(self, session_id: int, old_ids: Sequence[int], new: NewSegment) -> None:
        self._delete_segments(old_ids)
        self._insert_segment(session_id, new)

    def list_segments(self, session_id: int) -> list[SegmentInfo]:
        rows = self._database.query(
            "SELECT id, session, first_key, posting_count, seal FROM segments"
            " WHERE session = ? ORDER BY first_key",
            session_id,
        )
        return self._database.validate_rows(rows, list[SegmentInfo])

    def list_states(self, session_filter: SessionFilter) -> list[IndexState]:
        condition, parameters = build_session_condition(session_filter)
        rows = self._database.query(
            f"""SELECT id, name, head, updated, coalesce(indexed.passages, 0),
                    version IS NOT NULL AND EXISTS (SELECT 1 FROM passages
                        WHERE session = sessions.id AND link = head AND is_last = 1),
                    coalesce(messages, 0) = length
                FROM sessions LEFT JOIN indexed ON session = id AND version = ?
                WHERE length > 0 AND {condition} ORDER BY updated DESC, id""",
            *(INDEX_VERSION, *parameters),
        )
        values = [(*row[:5], bool(row[5]), bool(row[5] and row[6])) for row in rows]
        return self._database.validate_rows(values, list[IndexState])

    def read_filters(self, session_filter: SessionFilter) -> list[tuple[SegmentInfo, bytes]]:
        condition, parameters = build_session_condition(session_filter)
        rows = self._database.query(
            "SELECT segments.id, session, first_key, posting_count, seal, term_filter"
            f" FROM sessions CROSS JOIN segments WHERE session = sessions.id AND {condition}",
            *parameters,
        )
        segments = self._database.validate_rows([row[:5] for row in rows], list[SegmentInfo])
        return [(segment, row[5]) for segment, row in zip(segments, rows, strict=True)]

    def read_dictionaries(self, segment_ids: Iterable[int]) -> dict[int, bytes]:
        sql = "SELECT id, dictionary FROM segments WHERE id IN"
        return dict(self._database.query_in(sql, segment_ids))

    def read_chunks(self, locations: Iterable[tuple[int, int]]) -> dict[tuple[int, int], bytes]:
        chunk_ids = {segment_id << _CHUNK_BITS | number for segment_id, number in locations}
        rows = self._database.query_in("SELECT id, data FROM postings WHERE id IN", chunk_ids)
        return {(chunk_id >> _CHUNK_BITS, chunk_id & _CHUNK_MASK): data for chunk_id, data in rows}

    def read_passages(self, session_id: int, keys: Iterable[int]) -> list[Passage]:
        passage_ids = [session_id << _KEY_BITS | key for key in keys]
        rows = self._database.query_in(f"{_SELECT_PASSAGES} WHERE size > 0 AND id IN", passage_ids)
        return self._decode_passages(rows)

    def read_passages_across_sessions(
        self, locations: Iterable[tuple[int, int]]
    ) -> dict[tuple[int, int], tuple[Passage, int | None]]:
        rows = self._database.query_in(
            f"""SELECT session, (SELECT body FROM entries
                    WHERE entries.session = passages.session AND entries.link = passages.link),
                {_PASSAGE_COLUMNS} FROM passages WHERE size > 0 AND id IN""",
            (session_id << _KEY_BITS | key for session_id, key in locations),
        )
        values = self._database.validate_rows(
            [(row[0], row[1], row[2:]) for row in rows], list[tuple[int, int | None, Passage]]
        )
        return {(session_id, each.key): (each, body_id) for session_id, body_id, each in values}

    def read_message_passages(
        self, session_id: int, prefix_hashes: Iterable[bytes]
    ) -> list[Passage]:
        sql = f"{_SELECT_PASSAGES} WHERE size > 0 AND session = ? AND link IN"
        rows = self._database.query_in(sql, prefix_hashes, session_id)
        return self._decode_passages(rows)

    def delete_session(self, session_id: int) -> None:
        database = self._database
        with self.create_transaction(session_id):
            rows = database.query("SELECT id FROM segments WHERE session = ?", session_id)
            self._delete_segments([segment_id for (segment_id,) in rows])
            database.execute("DELETE FROM passages WHERE session = ?", session_id)
            database.execute("DELETE FROM indexed WHERE session = ?", session_id)

    def _decode_passages(self, rows: Iterable[Any]) -> list[Passage]:
        """Sort by key, because each database returns rows in its own order."""
        return self._database.validate_rows(sorted(rows, key=itemgetter(0)), list[Passage])

    def _insert_segment(self, session_id: int, segment: NewSegment) -> None:
        self._database.execute(
            "INSERT INTO segments (session, first_key, posting_count, seal, term_filter,"
            " dictionary) VALUES (?, ?, ?, ?, ?, ?)",
            *(session_id, segment.first_key, segment.posting_count, segment.seal),
            *(segment.term_filter, segment.dictionary),
        )
        sql = "SELECT max(id) FROM segments WHERE session = ?"
        [(segment_id,)] = self._database.query(sql, session_id)
        self._database.execute_many(
            "INSERT INTO postings VALUES (?, ?)",
            enumerate(segment.chunks, segment_id << _CHUNK_BITS),
        )

    def _delete_segments(self, segment_ids: Sequence[int]) -> None:
        if segment_ids:
            self._database.execute_many(
                "DELETE FROM postings WHERE id >= ? AND id < ?",
                [(each << _CHUNK_BITS, (each + 1) << _CHUNK_BITS) for each in segment_ids],
            )
            self._database.erase_segments(segment_ids)


def _encode_passage(session_id: int, entry: IndexEntry) -> tuple[object, ...]:
    passage = entry.passage
    location = session_id, passage.prefix_hash, passage.message_index, passage.start, passage.stop
    details = str(passage.role), passage.size_bytes, passage.speaker, int(entry.is_last)
    return session_id << _KEY_BITS | passage.key, *location, *details
