"""Passage keys: numbers, unique in a session, that suffice to score a passage without loading it.

From the most significant of 32 bits: 22 of sequence number, 5 of length, 2 of flags and 3 of
`PassageKind`. The last three fields are the feature bits.
"""

import re

from ctxladder.core.passages import TOOL_PASSAGE_KINDS, PassageKind

FEATURE_BITS = 10
KIND_MASK = 7
FEATURE_MASK = (1 << FEATURE_BITS) - 1
LENGTH_UNIT_BYTES = 32
KEY_LIMIT = 1 << 32
MAX_PASSAGE_COUNT = KEY_LIMIT >> FEATURE_BITS
_PASSAGE_KINDS = tuple(PassageKind)
_TOOL_KIND_VALUES = frozenset(map(int, TOOL_PASSAGE_KINDS))

# Flags for prose that describes a change, and for prose that mentions a time.
CHANGE_FLAG, TIME_FLAG = 8, 16
_FLAG_PATTERNS = {
    CHANGE_FLAG: re.compile(
        r"\b(?:actually|instead|no longer|any ?more|chang|switch|updat|revis|mov(?:e|ed|ing) |renam"
        r"|replac|correct|from now on|is now|are now|scratch that|make (?:it|that)|rais|lower|bump)"
        r"|改|换|更新|更正|修订|不再|作废|现在是|调整|変更|変え|변경|바꾸|바꿨|바꿔"
    ),
    TIME_FLAG: re.compile(
        r"\b(?:yesterday|today|tomorrow|tonight|ago|recently|since|(?:last|next|this) "
        r"(?:\w+day|week|month|year|night|summer|winter)|(?:19|20)\d\d\b|(?:year|month|week)s\b)"
        r"|[昨今明前]天|[上下][周个]|[去今明]年|\d[月日号]"
    ),
}


def make_passage_key(sequence_number: int, text: str, kind: PassageKind) -> int:
    """Return the key for the passage `text`, deriving its length and flags."""
    length = min(len(text.encode()) // LENGTH_UNIT_BYTES, 31)
    lowered = "" if kind in TOOL_PASSAGE_KINDS else text.lower()
    flags = sum(flag for flag, pattern in _FLAG_PATTERNS.items() if pattern.search(lowered))
    return sequence_number << FEATURE_BITS | length << 5 | flags | kind


def get_sequence_number(key: int) -> int:
    """Return the passage's sequence number within its session."""
    return key >> FEATURE_BITS


def are_adjacent(first_key: int, second_key: int) -> bool:
    """Return whether the second passage directly follows the first."""
    return (second_key >> FEATURE_BITS) - (first_key >> FEATURE_BITS) == 1


def get_approximate_bytes(key: int) -> int:
    """Return the passage's approximate size: the midpoint of its length bucket."""
    return ((key & FEATURE_MASK) >> 5) * LENGTH_UNIT_BYTES + LENGTH_UNIT_BYTES // 2


def get_passage_kind(key: int) -> PassageKind:
    """Return the `PassageKind` encoded in `key`."""
    return _PASSAGE_KINDS[key & KIND_MASK]


def is_prose(key: int) -> bool:
    """Return whether the passage is neither a tool call nor tool output."""
    return key & KIND_MASK not in _TOOL_KIND_VALUES
