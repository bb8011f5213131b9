"""A progress bar for commands that work through many sessions."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def track_progress(items: Sequence[_T], description: str) -> Iterable[_T]:
    """Yield `items`, and show a progress bar on stderr if that is a terminal."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console  # slow to import
    from rich.progress import track

    return track(items, description, console=Console(stderr=True), transient=True)
