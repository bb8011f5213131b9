"""Builds a tier without a model, from the assistant's own statements."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ctxladder.core.localization import PromptFormatter
from ctxladder.core.text import (
    TokenBudget,
    extract_terms,
    is_question,
    split_sentences,
    truncate_to_line,
)
from ctxladder.core.view import Tier

MAX_SENTENCE_CHARACTERS = 400
MIN_TERM_COUNT = 4

_MARKUP = re.compile(r"^(?:[-*+>#]+|\d+[.)])\s+|\*\*")
# A number, code, a URL, or a capitalized word inside a sentence.
_DETAIL = re.compile(
    r"\d[\d,.]*|`[^`]+`|https?://|(?<=[a-z,;] )[A-Z][a-z]{2}|[二三四五六七八九十百千万]+"
)
# The patterns below only adjust the ranking. Other languages are ranked without them.
_ANNOUNCEMENT = re.compile(
    r"(?:(?:Now|Next|First|Then|Finally|Good|Great|Perfect|OK|Okay)\W+)?"
    r"(?:[Ll]et me|[Ll]et['’]s|I['’]ll|I will|I['’]m (?:going|\w+ing)|I (?:also |now )?need to"
    r"|I should|Wait|Hmm)\b|Now \w+ (?:the|to)\b|让我|我[来先]|接下来我|现在我"
)
# One pattern for each kind of lasting statement.
_CUES = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\b(?:because|caus|decid|chose|found|conclu|recommend|confirm|fix|fail|pass|remain|block)"
        r"|因为|原因|决定|结论|建议|发现|表明|修复",  # findings and decisions
        r"\b(?:must|never|only|cannot|requir|forbid)|必须|只有|只能|才能|不得|不许|不可|规矩|凡是",
        r"\b(?:no longer|instead|dead|died|moved|chang|replac|gave)"
        r"|不再|改为|改成|死了|交给|其实|伤",
        r"\b(?:named|called|known as)|名叫|叫做|人称|真名|身份|是个|就是",
        r"\b(?:promis|agree|owe|deadline)|答应|约定|承诺|欠|之前|之内",
        r"\b(?:lives|located|hid|stored)|藏|住在|位于|放在",
    )
)
_CORRECTION = re.compile(r"\d[^.]{0,40}(?:, not|instead of|rather than|，?而?不是) ?\W?\d")


@dataclass(frozen=True, slots=True)
class Reply:
    """The text of the assistant message at `index`. `is_final` if it makes no tool call."""

    index: int
    text: str
    is_final: bool


@dataclass(frozen=True, slots=True)
class _Statement:
    index: int
    text: str
    score: float


def extract_tier(
    replies: Sequence[Reply], span: range, max_tokens: int, focus: str, formatter: PromptFormatter
) -> Tier:
    """Return a tier with the best sentences of the `replies` in `span`, within `max_tokens`.

    Sentences that share terms with `focus` are preferred.
    """
    replies = [reply for reply in replies if reply.index in span]
    next_step = ""
    if replies and (ending := " ".join(split_sentences(replies[-1].text[-1000:])[-2:])):
        text = truncate_to_line(ending, 300) + formatter.format_citation(replies[-1].index)
        next_step = formatter.format_phrase("last_said", text=text)
    budget = TokenBudget(max_tokens)
    lines = []
    for statement in _rank_statements(replies, extract_terms(focus)):
        if budget.is_exhausted:
            break
        line = f"- {statement.text}{formatter.format_citation(statement.index)}"
        if statement.text not in next_step and budget.try_reserve(line):
            lines.append(line)
    return Tier(span.start, span.stop, tuple(lines), next_step)


def count_cues(text: str) -> int:
    """Return how many kinds of lasting statement the wording of `text` suggests."""
    return sum(bool(cue.search(text)) for cue in _CUES) + 3 * bool(_CORRECTION.search(text))


def _rank_statements(replies: Sequence[Reply], focus_terms: set[str]) -> list[_Statement]:
    """Return the sentences that state something new, best first."""
    statements, seen_terms = [], set[str]()
    for reply in replies:
        candidates = []
        for sentence_index, sentence in enumerate(split_sentences(reply.text)):
            text, terms = _MARKUP.sub("", sentence), extract_terms(sentence)
            if len(terms) < MIN_TERM_COUNT or is_question(text) or _ANNOUNCEMENT.match(text):
                continue
            new_fraction = len(terms - seen_terms) / len(terms)
            seen_terms |= terms
            evidence = min(len(_DETAIL.findall(text)), 2) + 2 * count_cues(text)
            evidence += 4 * min(len(terms & focus_terms), 2) + (sentence_index == 0)
            if new_fraction and (evidence or reply.is_final) and not text.endswith((":", "：")):
                score = (1 + evidence) * min(0.25 + new_fraction, 0.75) * (1 + reply.is_final)
                candidates.append((score, text))
        # Each further sentence of a reply scores less, so that one reply cannot fill the tier.
        for rank, (score, text) in enumerate(sorted(candidates, key=lambda each: -each[0])):
            text = truncate_to_line(text, MAX_SENTENCE_CHARACTERS)
            statements.append(_Statement(reply.index, text, score / (1 + rank / 8)))
    return sorted(statements, key=lambda each: (-each.score, -each.index))
