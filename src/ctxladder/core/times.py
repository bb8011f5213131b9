"""Parsing the times that select sessions: an age such as `30d`, or a date."""

import re
from datetime import date, datetime, timedelta

from ctxladder.core.errors import InputError

TimeValue = str | date | timedelta
_AGE = re.compile(r"(\d{1,6}(?:\.\d{1,6})?) ?(h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?|y(?:ears?)?)")
_HOURS_BY_UNIT = {"h": 1, "d": 24, "w": 7 * 24, "y": 365 * 24}
_EARLIEST_TIMESTAMP = 2 * 86_400.0  # every platform can convert it to a local date


def parse_time(value: TimeValue, now: float) -> float:
    """Return Unix seconds for an age before `now`, or for a date or time, by default local."""
    try:
        return max(_convert_time(value, now), _EARLIEST_TIMESTAMP)
    except (ValueError, OverflowError, OSError):
        raise InputError(
            f"{str(value)[:40]!r} is not an age such as 12h, 30d, 8w or 1y, nor a date such as"
            " 2027-01-31"
        ) from None


def _convert_time(value: object, now: float) -> float:
    if isinstance(value, timedelta) and value >= timedelta():
        return now - value.total_seconds()
    if not isinstance(value, str | date):
        raise ValueError
    if match := _AGE.fullmatch(text := str(value).strip().lower()):
        return now - float(match[1]) * _HOURS_BY_UNIT[match[2][0]] * 3600
    return datetime.fromisoformat(text.upper()).timestamp()
