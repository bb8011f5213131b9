"""Report a missing optional dependency, with the extra that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from ctxladder.core.errors import LadderError


class MissingExtraError(LadderError, ImportError):
    """An optional dependency is missing or too old."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Enclose imports, and convert an `ImportError` to a `MissingExtraError` for `extra`."""
    try:
        yield
    except ImportError as error:
        hint = f'this needs the {extra} extra: in the ctxladder clone, pip install ".[{extra}]"'
        raise MissingExtraError(f"{hint} ({error})") from None
