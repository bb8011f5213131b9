"""What the shared queries need from a database.

Statements are written once, in the SQL that SQLite and PostgreSQL have in common:

- Parameters are `?` or `?N`, as in SQLite.
- A flag is an integer column, so a condition is `flag = 1`.
- `ON CONFLICT` replaces `INSERT OR`, and `DO UPDATE` qualifies the old row's columns.
- `CROSS JOIN`, which fixes SQLite's join order, has its condition in `WHERE`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import msgspec

from ctxladder.core.errors import ArchiveError

_T = TypeVar("_T")


class Database(ABC):
    """Opens on first use, is safe to share between threads, and raises `ArchiveError`.

    A statement runs in the calling thread's transaction, if there is one.
    """

    # An integer expression that changes whenever committed writes may have been lost. It is added
    # to every revision, so that a cached session never matches a restored or replaced archive.
    revision_offset_sql: str
    current_time_sql: str  # in Unix seconds; all the processes of an archive share this clock
    contains_sql: str  # the condition that the column `json` contains the bytes of one parameter

    @property
    @abstractmethod
    def exists(self) -> bool: ...

    @property
    @abstractmethod
    def is_open(self) -> bool: ...

    @abstractmethod
    def begin(
        self, is_durable: bool = False, is_derived: bool = False, is_shared: bool = False
    ) -> AbstractContextManager[object]:
        """Run a write transaction, or join the current one.

        By default it excludes all other writers. With `is_shared` it may overlap other shared
        transactions, so it must erase no body, and must lock the row of a session that it
        changes. `is_durable` flushes it and all earlier commits to disk. `is_derived` marks data
        that can be rebuilt, and implies `is_shared`.
        """

    @abstractmethod
    def query(self, sql: str, *parameters: object) -> list[Any]: ...

    @abstractmethod
    def query_in(self, sql: str, values: Iterable[object], *parameters: object) -> Iterator[Any]:
        """Run `sql`, which ends in IN, for any number of `values`. `parameters` precede them."""

    @abstractmethod
    def execute(self, sql: str, *parameters: object) -> int:
        """Run a write in the current transaction, and return the number of changed rows."""

    @abstractmethod
    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Run a write for each of `rows`, in the current transaction."""

    @abstractmethod
    def erase_bodies(self, body_ids: Collection[int], byte_count: int) -> None:
        """Remove rows of `bodies`, which hold `byte_count` bytes, in the current transaction."""

    def erase_segments(self, segment_ids: Collection[int]) -> None:
        """Remove rows of `segments`, in the current transaction."""
        self.execute_many("DELETE FROM segments WHERE id = ?", list(zip(segment_ids)))

    @abstractmethod
    def create_damage_error(self, cause: object) -> ArchiveError: ...

    @abstractmethod
    def close(self) -> None: ...

    def decode_json(self, data: bytes, value_type: type[_T]) -> _T:
        try:
            return msgspec.json.decode(data, type=value_type)
        except (ValueError, TypeError, msgspec.DecodeError) as error:
            raise self.create_damage_error(error) from error

    def validate_rows(self, rows: object, rows_type: type[_T]) -> _T:
        """Check types, because damage can leave a value of any type in any column."""
        try:
            return msgspec.convert(rows, rows_type)
        except msgspec.ValidationError as error:
            raise self.create_damage_error(error) from error
