"""Formatting hits from several sessions for a model, and the references that lead back to them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ctxladder.core.excerpts import Excerpt, merge_adjacent_excerpts
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.text import RECALL_TAG, truncate_to_line
from ctxladder.recall.archive_search import SearchHit

MAX_SKIPPED_HITS = 5  # that do not fit, before packing stops
MAX_NAME_CHARACTERS = 120
_SESSION_REFERENCE = re.compile(r"\W*@(\d{1,15})(#.*)", re.DOTALL)
_LABEL_LIKE_PATTERN = re.compile(r"\[(?=\s*@\s*\d)")


def split_session_reference(text: str) -> tuple[int, str] | None:
    """Return 41 and "#12" for `@41#12`, or None for a reference that names no session."""
    match = _SESSION_REFERENCE.fullmatch(text)
    return (int(match[1]), match[2]) if match else None


def pack_hits(
    hits: Iterable[SearchHit], max_bytes: int, formatter: PromptFormatter
) -> list[SearchHit]:
    """Return the first `hits` that take at most `max_bytes` when formatted."""

    def is_within_limit(selection: Sequence[SearchHit]) -> bool:
        return len(format_hits(selection, formatter).encode()) <= max_bytes

    packed, skipped_count = list[SearchHit](), 0
    for hit in hits:
        shown = hit
        while not packed and shown.excerpt.text and not is_within_limit([shown]):
            span = shown.excerpt.span  # even the best hit may not fit
            span = replace(span, stop=span.start + (span.stop - span.start) * 9 // 10)
            shown = replace(shown, excerpt=replace(shown.excerpt, span=span))
        if shown.excerpt.text and is_within_limit([*packed, shown]):
            packed.append(shown)
        elif (skipped_count := skipped_count + 1) == MAX_SKIPPED_HITS:
            break
    return packed


def format_hits(hits: Iterable[SearchHit], formatter: PromptFormatter, footer: str = "") -> str:
    """Return one `<recalled>` element, with each session's excerpts under its name.

    A label starts with its session's id, so it is never taken for one of the reader's own messages.
    """
    excerpts_by_session = defaultdict[tuple[int, str], list[Excerpt]](list)
    for hit in hits:
        excerpts_by_session[hit.session_id, hit.session].append(hit.excerpt)
    lines = [RECALL_TAG + formatter.format_phrase("recalled_sessions")]
    for (session_id, name), excerpts in excerpts_by_session.items():
        safe_name = truncate_to_line(re.sub(r"[][<>]", " ", name), MAX_NAME_CHARACTERS)
        current_day = None
        for excerpt in merge_adjacent_excerpts(excerpts):
            if excerpt.day != current_day:
                lines.append(f"[@{session_id} {excerpt.day} session {safe_name}]")
                current_day = excerpt.day
            quote = _LABEL_LIKE_PATTERN.sub("&#91;", excerpt.quote(include_name=True))
            lines.append(f"[@{session_id}{quote[1:]}")
    return "\n".join([*lines, f"{footer}</recalled>"])
