"""Labeling an excerpt of a tool call or result with the call's file or command."""

import re
from collections.abc import Iterable
from dataclasses import replace

from ctxladder.archive.branch import Original
from ctxladder.core.excerpts import Excerpt
from ctxladder.core.extraction.actions import parse_tool_call
from ctxladder.core.messages import Part, PartKind, Role
from ctxladder.core.passages import Passage, Span
from ctxladder.core.text import truncate_to_line
from ctxladder.recall.keys import is_prose

CALL_LOOKBACK = 40  # messages before a result in which its call is looked for
MAX_SOURCE_CHARACTERS = 70
_LEADING_DIRECTORIES = re.compile(r"(?<![^\s'\"])[\w~.:-]*(?:/[\w.@-]+)+(?=(?:/[\w.@-]+){2})")
_DIRECTORY_CHANGE = re.compile(r"\Acd \S+ && ")


def create_labeled_excerpt(original: Original, span: Span) -> Excerpt:
    """Return the excerpt at `span`, with its `source` if it is part of a call or a result."""
    excerpt = original.create_excerpt(span)
    for part_span, part in original.readable.parts:
        if not part_span.start <= span.start < part_span.stop:
            continue
        # The start of a call shows its own name and arguments.
        is_unnamed_call = part.kind is PartKind.CALL and span.start > part_span.start
        if (is_unnamed_call or part.kind is PartKind.RESULT) and (
            call := _find_call(original, part.call_id)
        ):
            return replace(excerpt, source=_describe_call(call))
    return excerpt


def create_passage_excerpt(original: Original, passage: Passage) -> Excerpt:
    if is_prose(passage.key):
        return original.create_excerpt(passage.span)
    return create_labeled_excerpt(original, passage.span)


def list_excerpt_indexes(passages: Iterable[Passage]) -> set[int]:
    """Return the log indexes that `create_passage_excerpt` usually reads for `passages`."""
    indexes = set()
    for passage in passages:
        indexes.add(passage.message_index)
        if passage.role == Role.TOOL and passage.message_index:
            indexes.add(passage.message_index - 1)  # its call
    return indexes


def _find_call(original: Original | None, call_id: str) -> Part | None:
    for _ in range(CALL_LOOKBACK):
        if not original:
            break
        for call in original.message.get_parts(PartKind.CALL):
            if call.call_id == call_id:
                return call
        original = original.load_previous()
    return None


def _describe_call(call: Part) -> str:
    target = _DIRECTORY_CHANGE.sub("", parse_tool_call(call).target[:500])
    target = _LEADING_DIRECTORIES.sub("…", target)
    description = target if target.startswith(call.name) else f"{call.name} {target}"
    return truncate_to_line(description, MAX_SOURCE_CHARACTERS)
