"""The version and the statements of the schema."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

FORMAT_VERSION = 2


class TableSource(Protocol):
    """The shared tables of an archive, as of one moment."""

    def read_rows(self, table: str, columns: Sequence[str]) -> Iterator[Sequence[Any]]: ...

    def read_last_id(self, table: str) -> int:
        """Return the greatest id that `table` must never assign again, or 0."""

    def check_unchanged(self) -> None:
        """End the reading. Raise `ArchiveError` if the archive was written meanwhile."""


def list_shared_tables() -> list[str]:
    """Return the names of the tables, each after those that it refers to."""
    return re.findall(r"CREATE TABLE (\w+)", read_schema())


def read_schema(*back_end_paths: Path) -> str:
    """Return the shared statements, then those in `back_end_paths`, without comments."""
    paths = Path(__file__).with_name("schema.sql"), *back_end_paths
    return re.sub("--.*", "", "".join(path.read_text("utf-8") for path in paths))
