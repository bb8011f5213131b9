"""Exact search, and reading messages by reference."""

from dataclasses import replace

from ctxladder.archive.branch import Branch
from ctxladder.core.errors import InputError
from ctxladder.core.excerpts import Excerpt, format_excerpts
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import format_reference, parse_reference
from ctxladder.core.passages import Span
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.recall.sources import create_labeled_excerpt

CONTEXT_CHARACTERS = 160  # on each side of an exact match
PAGE_MESSAGE_COUNT = 50
PAGE_BYTES = 8192
_LABEL_BYTES = 30


def find_exact_matches(branch: Branch, text: str) -> list[Excerpt]:
    """Return the first match in each part of each message, newest first."""
    text = replace_lone_surrogates(text)
    if not text.strip():
        return []
    hashes = set(branch.archive.search_messages(branch.session_id, [text]))
    indexes = (i for i, prefix_hash in enumerate(branch.prefix_hashes) if prefix_hash in hashes)
    excerpts = []
    for original in branch.read_originals(indexes):
        for span in original.spans:
            if (offset := original.readable.text.find(text, span.start, span.stop)) >= 0:
                start = max(span.start, offset - CONTEXT_CHARACTERS)
                stop = min(span.stop, offset + len(text) + CONTEXT_CHARACTERS)
                excerpts.append(create_labeled_excerpt(original, Span(start, stop, span.role)))
    return excerpts[::-1]


def format_within_limit(excerpts: list[Excerpt], max_bytes: int, formatter: PromptFormatter) -> str:
    """Format as many of `excerpts` as fit, from the first, with a count of the rest."""
    text = ""
    for count in range(1, len(excerpts) + 1):
        omitted_count = len(excerpts) - count
        footer = (
            formatter.format_phrase("more_matches", count=omitted_count) if omitted_count else ""
        )
        longer_text = format_excerpts(excerpts[:count], formatter, footer)
        if text and len(longer_text.encode()) > max_bytes:
            break
        text = longer_text
    return text


def read_whole_messages(branch: Branch, reference_text: str) -> list[Excerpt]:
    originals = branch.read_originals(parse_reference(reference_text, len(branch.prefix_hashes)))
    return [original.create_excerpt(span) for original in originals for span in original.spans]


def read_page(branch: Branch, reference_text: str, offset: int, formatter: PromptFormatter) -> str:
    """Format about PAGE_BYTES of the referenced messages, and say where the next page starts."""
    excerpts, footer = select_page(branch, reference_text, offset, formatter)
    return format_excerpts(excerpts, formatter, footer)


def select_page(
    branch: Branch, reference_text: str, offset: int, formatter: PromptFormatter, prefix: str = ""
) -> tuple[list[Excerpt], str]:
    """Return a page, and a footer with the next page's reference after `prefix`, or ""."""
    indexes, free_bytes = parse_reference(reference_text, len(branch.prefix_hashes)), PAGE_BYTES
    excerpts: list[Excerpt] = []
    next_page = (indexes[PAGE_MESSAGE_COUNT], 0) if len(indexes) > PAGE_MESSAGE_COUNT else None
    for original in branch.read_originals(indexes[:PAGE_MESSAGE_COUNT]):
        text, index = original.readable.text, original.stored.log_index
        start = offset if index == indexes.start else 0
        if not 0 <= start <= len(text):
            raise InputError(
                f"{format_reference(index)} has {len(text)} characters, so no offset {offset}"
            )
        page = text[start : start + free_bytes].encode()[:free_bytes].decode(errors="ignore")
        stop, free_bytes = start + len(page), max(0, free_bytes - len(page.encode()) - _LABEL_BYTES)
        spans = (
            replace(s, start=max(s.start, start), stop=min(s.stop, stop)) for s in original.spans
        )
        excerpts += [original.create_excerpt(s) for s in spans if s.start < s.stop or not text]
        if stop < len(text):
            next_page = index, stop
            break
    if next_page is None:
        return excerpts, ""
    next_index, next_offset = next_page
    last_suffix = f"-{format_reference(indexes[-1])}" if next_index < indexes[-1] else ""
    footer = formatter.format_phrase(
        "more", reference=prefix + format_reference(next_index) + last_suffix, offset=next_offset
    )
    return excerpts, footer
