"""Choosing sessions from --owner and the time options."""

import re
import sys
from collections.abc import Sequence

from ctxladder.api.catalog import SessionCatalog
from ctxladder.core.errors import InputError

MAX_LISTED_OWNERS = 10


def resolve_owners(
    catalog: SessionCatalog, values: Sequence[str], is_ambiguity_allowed: bool = True
) -> list[str] | None:
    """Return the owners that the values of --owner name, or None if there are no values.

    Raises:
        InputError: A value names no owner; or several, which may be different people.
    """
    owners = []
    for value in values:
        if value == "-":
            label, matches = "this key", catalog.find_credential_owners(_read_credentials())
        else:
            label, matches = "this name", catalog.find_owners(value)  # it may be a misplaced key
        if not matches:
            raise InputError(f"--owner: no session has an owner with {label}")
        if len(matches) > 1 and not is_ambiguity_allowed:
            names = ", ".join(matches[:MAX_LISTED_OWNERS])
            raise InputError(
                f"--owner: {len(matches):,} owners have {label} ({names}); see `ctxladder sessions"
                " --owner`, and name one of them, or add --all for all"
            )
        owners += matches
    return owners or None


def read_standard_input(flag: str) -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{flag}: standard input is not UTF-8") from None


def _read_credentials() -> list[str]:
    """A client that sends several credentials has one on each line."""
    lines = (line.strip() for line in read_standard_input("--owner").splitlines())
    if credentials := [re.sub(r"(?i)\Abearer\s+", "", line) for line in lines if line]:
        return credentials
    raise InputError("--owner -: standard input has no key")
