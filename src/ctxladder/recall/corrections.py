"""Finding the later correction of a value, although it may share no term with the query.

"The launch is on 14 March" and "Let's make it the 28th" are related only by the type of their
values. The index has a term for each value type of each correction that the user typed.
"""

import re
from collections.abc import Set
from typing import NamedTuple

from ctxladder.core.passages import Passage
from ctxladder.core.terms import extract_query_terms, split_words

MAX_CORRECTION_CHARACTERS = 600
NEARBY_MESSAGE_COUNT = 6  # within this distance, a correction need not name its subject

VALUE_TYPES = "date", "time", "number"

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
# In order of precedence: the digits of a date are not also a number.
_VALUE_PATTERN = re.compile(
    r"(?=[\d周星]|\b[adfjmnostw]|.曜)"  # the possible starts, tested first for speed
    rf"(?:(?P<date>\b\d\d?(?:st|nd|rd|th)? (?:of )?{_MONTH}\b|\b{_MONTH} \d\d?(?:st|nd|rd|th)?\b"
    r"|\b\d\d?(?:st|nd|rd|th)\b|\d{4}-\d\d-\d\d|\b(?:mon|tues|wednes|thurs|fri|satur|sun)day"
    r"|\d\d? ?[月日号월일]|(?:周|星期)[一二三四五六日天]|.曜日)"
    r"|(?P<time>\d\d?:\d\d|\b\d\d? ?(?:[ap]m|o'clock)\b|\d\d? ?[点時시])"
    r"|(?P<number>(?<![a-z_#\d])\d[\d.,]*))"
)
# A correction whose subject is a pronoun or is omitted.
_IMPLICIT_PATTERN = re.compile(
    r"\b(?:make|change|move|push|switch|set|bump|raise|lower|put) (?:it|that) "
    r"(?:\d|the \d|to |back |at |on |for |\W\d|\w+day|\w+ \d)"
    r"|\b(?:scratch that|i meant|on second thoughts?)\b"
    r"|(?:\A|[那就是，。,\s])(?:[改换][成为到]|(?:推迟|提前|挪)到)|やっぱり|아니,"
)
_EXPLICIT_PATTERN = re.compile(
    r"\b(?:actually|instead|rather|correction|no longer|is now|are now|should (?:be|read)"
    r"|(?:chang|mov|push|switch|rais|lower|bump|postpon|reschedul)\w* (?:\w+ ){0,4}to)\b"
    r"|[改换][成为到]|推迟|提前|更正|変更|변경|바꿔"
)


def find_value_types(text: str) -> set[str]:
    """Return which of `VALUE_TYPES` occur in `text`."""
    return {match.lastgroup or "" for match in _VALUE_PATTERN.finditer(text.lower())}


def format_correction_term(value_type: str) -> str:
    return f"corrects_{value_type}"


def list_correction_terms(text: str) -> list[str]:
    """Return the index terms for the user's `text`: none unless it changes a value."""
    if len(text) > MAX_CORRECTION_CHARACTERS:
        return []
    if not (_IMPLICIT_PATTERN.search(text.lower()) or _EXPLICIT_PATTERN.search(text.lower())):
        return []
    return sorted(map(format_correction_term, find_value_types(text)))


class Correction(NamedTuple):
    """What decides whether a passage corrects another. It holds hashes, and no text."""

    passage: Passage
    is_implicit: bool
    subject_hashes: frozenset[int]

    def may_correct(self, original: Passage, word_hashes: Set[int]) -> bool:
        """`original` has a value of the same type. `word_hashes` are from `hash_words`."""
        distance = self.passage.message_index - original.message_index
        if self.is_implicit or distance <= NEARBY_MESSAGE_COUNT:
            return True
        return 3 * len(self.subject_hashes & word_hashes) >= len(self.subject_hashes) > 0


def parse_correction(passage: Passage, text: str) -> Correction:
    return Correction(passage, bool(_IMPLICIT_PATTERN.search(text.lower())), hash_subject(text))


def hash_words(text: str) -> set[int]:
    return set(map(hash, split_words(text.lower())))


def hash_subject(text: str) -> frozenset[int]:
    """Return the hashes of the words of `text`, except its values and the wording of a change."""
    text = _EXPLICIT_PATTERN.sub(
        lambda match: " ".join(match[0].split()[1:-1]), _VALUE_PATTERN.sub(" ", text.lower())
    )
    return frozenset(
        hash(term) for term, weight in extract_query_terms(text).items() if weight == 1
    )
