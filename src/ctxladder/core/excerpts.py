"""Formatting of archived text for a model, labeled with its reference, role and date."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import Message, format_reference
from ctxladder.core.passages import Span
from ctxladder.core.text import RECALL_TAG, escape_frame_tags, truncate_to_line

_LABEL_LIKE_PATTERN = re.compile(r"\[(?=\s*#\s*\d|\d{4}-\d\d-\d\d\])")
_LABEL_PATTERN = re.compile(r"\[#(\d{1,9}) \w")


@dataclass(frozen=True)
class Excerpt:
    """A span of the archived message at log index `position`."""

    position: int
    span: Span
    speaker: str
    day: date
    whole: str  # the full text of the message, which `span` indexes
    source: str = ""  # for a tool call or result: the tool, and its file or command

    @property
    def text(self) -> str:
        """The text of the span."""
        return self.whole[self.span.start : self.span.stop]

    @cached_property
    def name(self) -> str:
        """The speaker's name, truncated and without label delimiters."""
        return truncate_to_line(re.sub(r"[][<>=]", " ", self.speaker), 40)

    def label(self, include_name: bool = True) -> str:
        """Return the bracketed label. It has offsets only if the span is part of the message."""
        fields = [format_reference(self.position), self.span.role]
        fields += [self.name] if include_name and self.name else []
        if self.span.stop - self.span.start < len(self.whole):
            fields.append(f"{self.span.start}-{self.span.stop}")
        source_suffix = self.source and f": {re.sub(r'[][<>]', ' ', self.source)}"
        return f"[{' '.join(fields)}{source_suffix}]"

    @cached_property
    def safe_text(self) -> str:
        """The text, escaped so that it cannot close `<recalled>` or spoof another label."""
        return _LABEL_LIKE_PATTERN.sub("&#91;", escape_frame_tags(self.text)).strip("\n")

    def quote(self, include_name: bool) -> str:
        """Return the label followed by the escaped text."""
        return self.label(include_name) + ("\n" if "\n" in self.safe_text else " ") + self.safe_text


def find_quoted_indexes(message: Message) -> set[int]:
    """Return the indexes of the messages that `message` quotes, as archive tool results do."""
    recalled_texts = (part.text for part in message.parts if RECALL_TAG in part.text[:200])
    return parse_label_indexes("\n".join(recalled_texts))


def parse_label_indexes(text: str) -> set[int]:
    """Return the log indexes in the excerpt labels of `text`."""
    return {int(number) - 1 for number in _LABEL_PATTERN.findall(text)}


def merge_adjacent_excerpts(excerpts: Iterable[Excerpt]) -> list[Excerpt]:
    """Return `excerpts` oldest first, with adjacent spans of the same message merged."""
    merged: list[Excerpt] = []
    for excerpt in sorted(excerpts, key=lambda excerpt: (excerpt.position, excerpt.span.start)):
        previous = merged[-1] if merged else None
        is_same_source = (
            previous
            and (previous.position, previous.span.role) == (excerpt.position, excerpt.span.role)
            and (previous.source == excerpt.source or not previous.source)
        )
        if previous and is_same_source and excerpt.span.start <= previous.span.stop + 1:
            merged[-1] = replace(
                previous,
                span=replace(previous.span, stop=max(excerpt.span.stop, previous.span.stop)),
            )
        else:
            merged.append(excerpt)
    return merged


def format_excerpts(
    excerpts: Iterable[Excerpt], formatter: PromptFormatter, footer: str = ""
) -> str:
    """Return `excerpts` as one `<recalled>` element, oldest first.

    Each date appears once, above its excerpts. A name that is the only one for its role appears
    once, in the header. A source appears once for each message.
    """
    merged = merge_adjacent_excerpts(excerpts)
    speakers = dict.fromkeys((excerpt.span.role, excerpt.name) for excerpt in merged)
    roles = [role for role, _ in speakers]
    unique_names = {role: name for role, name in speakers if name and roles.count(role) == 1}
    legend = "".join(f" {role}={name}" for role, name in unique_names.items())
    lines, current_day = [RECALL_TAG + formatter.format_phrase("recalled") + legend], None
    labeled_sources: set[tuple[int, str]] = set()
    for excerpt in merged:
        is_repeated = excerpt.source and (excerpt.position, excerpt.source) in labeled_sources
        labeled_sources.add((excerpt.position, excerpt.source))
        shown = replace(excerpt, source="") if is_repeated else excerpt
        quote = shown.quote(include_name=excerpt.span.role not in unique_names)
        lines += [quote] if excerpt.day == current_day else [f"[{excerpt.day}]", quote]
        current_day = excerpt.day
    return "\n".join([*lines, f"{footer}</recalled>"])
