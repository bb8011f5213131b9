"""The Ladder tab: its overview, and what it reads from the archive."""

import re
from itertools import pairwise

from ctxladder.api.host import SessionArchive
from ctxladder.core.excerpts import Excerpt
from ctxladder.core.messages import format_reference, format_span_reference
from ctxladder.core.pins import find_pinned_indexes
from ctxladder.core.report import CompactionReport, Loss
from ctxladder.core.terms import extract_query_terms
from ctxladder.core.text import truncate_to_line
from ctxladder.formats.json_values import Json
from ctxladder.hosts.dsh.ui.costs import build_cost_history
from ctxladder.hosts.dsh.ui.snapshot import ContextSnapshot

MAX_SEARCH_RESULTS = 50
MAX_LOSS_NAMES = 60
PAGE_CHARACTERS = 100_000
CHARACTERS_BEFORE_MATCH, CHARACTERS_AFTER_MATCH = 90, 220


def build_overview(snapshot: ContextSnapshot, language: str) -> Json:
    conversation, reason = snapshot.conversation, snapshot.result.reason
    reports, view = enumerate(conversation.session.list_compactions(), 1), snapshot.context.view
    return snapshot.build_meter(language) | {
        "messages": len(snapshot.context.log),
        "cut": view.cut,
        "shown": sorted({*view.retained_indexes, *find_pinned_indexes(view)}),  # despite the cut
        "truncated": sorted(view.stubs),
        "forgotten": conversation.log.list_forgotten_indexes(),
        "archived": conversation.settings.archive_recall,
        "reason": reason.said_in(language) if reason else "",
        "parts": snapshot.list_parts(language),
        "history": build_cost_history(snapshot, language),
        "reports": [_encode_report(number, report, language) for number, report in reports][::-1],
        "pins": list_pins(conversation.session),
    }


def list_pins(archive: SessionArchive) -> list[Json]:
    """Return each pin with its whole text, or with the start of the message that it refers to."""
    return [
        {
            "id": pin.id,
            "reference": pin.reference,
            "text": pin.text or truncate_to_line(archive.read_pin_text(pin), 200),
            "once": pin.is_temporary,
        }
        for pin in archive.pins()
    ]


def encode_loss(loss: Loss) -> Json:
    files, names = list(loss.files.items()), list(loss.names.items())
    return {
        "rejected": loss.rejected_lines,
        "dropped": loss.dropped_lines,
        "files": files[:MAX_LOSS_NAMES],
        "moreFiles": max(0, len(files) - MAX_LOSS_NAMES),
        "names": names[:MAX_LOSS_NAMES],
        "moreNames": max(0, len(names) - MAX_LOSS_NAMES),
    }


def search_archive(archive: SessionArchive, query: str, exact: bool) -> Json:
    matches = find_matches(archive, query, exact)
    results = [
        _encode_heading(excerpt)
        | {"text": _split_snippet(excerpt.whole, match), "match": (match.start, match.stop)}
        for excerpt, match in matches[:MAX_SEARCH_RESULTS]
    ]
    return {"results": results, "more": len(matches) - len(results)}


def find_matches(
    archive: SessionArchive, query: str, exact: bool = False
) -> list[tuple[Excerpt, range]]:
    """Return one excerpt for each matching message, with the offsets of the match.

    Exact matches come first. An excerpt without any query term is returned only if none has one.
    """
    excerpts = archive.excerpts(query.strip(), exact=True)
    excerpts += [] if exact else archive.excerpts(query)
    terms = sorted(extract_query_terms(query), key=len, reverse=True)
    patterns = [re.compile(re.escape(term), re.IGNORECASE) for term in (query.strip(), *terms)]
    candidates = [(excerpt, _find_first_match(excerpt, patterns)) for excerpt in excerpts]
    matches_by_index: dict[int, tuple[Excerpt, range]] = {}
    for excerpt, match in [pair for pair in candidates if pair[1]] or candidates:
        matches_by_index.setdefault(excerpt.position, (excerpt, match))
    return list(matches_by_index.values())


def read_original(
    archive: SessionArchive, reference: str, offset: int, match: tuple[int, int]
) -> Json:
    """Return a page of a message from `offset`, as the text before, in and after `match`."""
    excerpt, *_ = archive.read_originals(reference)
    text, page_stop = (
        excerpt.whole,
        max(offset + PAGE_CHARACTERS, match[1] + CHARACTERS_AFTER_MATCH),
    )
    boundaries = (offset, *(max(offset, boundary) for boundary in match), page_stop)
    segments = [text[start:stop] for start, stop in pairwise(boundaries)]
    next_offset = page_stop if page_stop < len(text) else None
    return _encode_heading(excerpt) | {"text": segments, "next": next_offset}


def _encode_report(number: int, report: CompactionReport, language: str) -> Json:
    return {
        "number": number,
        "time": report.time,
        "reason": report.reason.get(language, ""),
        "before": report.tokens_before,
        "after": report.tokens_after,
        "folded": format_span_reference(*report.folded) if report.author else None,
        "author": report.author,
        "shortened": list(map(format_reference, report.shortened)),
    }


def _encode_heading(excerpt: Excerpt) -> Json:
    return {
        "reference": format_reference(excerpt.position),
        "position": excerpt.position,
        "role": excerpt.span.role,
        "day": str(excerpt.day),
    }


def _find_first_match(excerpt: Excerpt, patterns: list[re.Pattern[str]]) -> range:
    span = excerpt.span
    for pattern in patterns:
        if match := pattern.search(excerpt.whole, span.start, span.stop):
            return range(*match.span())
    return range(span.start, span.start)


def _split_snippet(text: str, match: range) -> list[str]:
    """Return the text before, in and after `match`, with whitespace collapsed."""
    start = max(0, match.start - CHARACTERS_BEFORE_MATCH)
    stop = match.stop + CHARACTERS_AFTER_MATCH
    before = "…" * (start > 0) + text[start : match.start]
    after = text[match.stop : stop] + "…" * (stop < len(text))
    return [re.sub(r"\s+", " ", each) for each in (before, text[match.start : match.stop], after)]
