"""Maintains and renders the notes and tiers that summaries add to a checkpoint."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import format_reference, format_span_reference
from ctxladder.core.text import TokenBudget, escape_frame_tags
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Checkpoint, NoteOrigin, SummaryNote, Tier, compute_text_hash

MIN_QUOTATION_BYTES = 10  # a shorter quotation must be a whole message
TIER_TAG_TOKENS = 16
_NOTE_TAGS = "<work-notes>", "</work-notes>"
_LINE_NUMBER = re.compile(r"\[(\d{1,9})\] ")
# The longest span between quotation marks comes first, since a quotation may contain them.
_QUOTATIONS = tuple(
    re.compile(rf"[\"“„«「『]({body})[\"”“»」』]") for body in (".+", r"[^\"”“»」』]+")
)

# Yields (origin, log index, text) for each text that a note may quote, most trusted first.
SourceLoader = Callable[[], Iterable[tuple[NoteOrigin, int, str]]]


def get_last_number(tiers: Iterable[Tier]) -> int:
    """Return the highest number that any of `tiers` has given to a note or a line."""
    return max((tier.last_number for tier in tiers), default=0)


def attribute_notes(tier: Tier, load_sources: SourceLoader) -> Tier:
    """Return `tier` with the origin of each note whose first quotation occurs in a source."""
    notes = list(tier.notes)
    pending = {rank: _list_quotations(note.text) for rank, note in enumerate(notes)}
    pending = {rank: quotations for rank, quotations in pending.items() if quotations}
    for origin, index, text in load_sources() if pending else ():
        source = _normalize_text(text)
        for rank, quotations in list(pending.items()):
            if any(_is_quoted(fragments, source) for fragments in quotations):
                notes[rank] = replace(notes[rank], origin=origin, source_index=index)
                del pending[rank]
        if not pending:
            break
    return replace(tier, notes=tuple(notes))


def add_tier(tiers: Sequence[Tier], new_tier: Tier, has_user_text: bool) -> tuple[Tier, ...]:
    """Return `new_tier` followed by `tiers`, without the notes and lines that it drops.

    The user's rules can be dropped only if the new span `has_user_text`, so that tool output
    cannot revoke them. A note that repeats an existing one is not added.
    """
    dropped_numbers = set(new_tier.dropped_numbers)

    def is_note_retained(note: SummaryNote) -> bool:
        is_protected = note.kind == "rule" and note.origin is NoteOrigin.USER and not has_user_text
        return is_protected or note.number not in dropped_numbers

    older_tiers = [
        replace(
            tier,
            notes=tuple(filter(is_note_retained, tier.notes)),
            lines=tuple(each for each in tier.lines if _get_number(each) not in dropped_numbers),
        )
        for tier in tiers
    ]
    known_texts = {_normalize_text(note.text) for tier in older_tiers for note in tier.notes}
    notes = tuple(note for note in new_tier.notes if _normalize_text(note.text) not in known_texts)
    last_number = get_last_number([new_tier, *tiers])
    return replace(new_tier, notes=notes, last_number=last_number), *older_tiers


def prune_tiers(tiers: Sequence[Tier], max_tokens: int) -> tuple[Tier, ...]:
    """Bound the stored size: keep `max_tokens` of notes and as much of lines, and no empty tier.

    The tiers of the newest span are unchanged.
    """
    budget = TokenBudget(max_tokens)
    notes = {note for _, note in _rank_notes(tiers) if budget.try_reserve(note.text)}
    pruned_tiers = [
        tier
        if tier.stop == tiers[0].stop
        else replace(
            tier,
            lines=lines,
            notes=tuple(note for note in tier.notes if note in notes),
            status=(),
            next_step="",
            rejected_lines=(),
        )
        for tier, lines in zip(tiers, _select_lines(tiers, max_tokens), strict=True)
    ]
    return tuple(
        tier for tier in pruned_tiers if tier.lines or tier.notes or tier.stop == tiers[0].stop
    )


def render_notes(tiers: Sequence[Tier], max_tokens: int, formatter: PromptFormatter) -> str:
    """Return the <work-notes> element within `max_tokens`, or "" if it would be empty."""
    budget, lines = TokenBudget(max_tokens), {}
    budget.try_reserve(*_NOTE_TAGS)
    for tier, note in _rank_notes(tiers):
        if budget.try_reserve(line := _format_note(note, tier, formatter)):
            lines[tier.start, note.number] = line
    ordered_lines = [lines[key] for key in sorted(lines)]
    return "\n".join([_NOTE_TAGS[0], *ordered_lines, _NOTE_TAGS[1]]) if lines else ""


def render_tiers(
    tiers: Sequence[Tier], max_tokens: int, max_count: int, formatter: PromptFormatter
) -> list[tuple[int, str]]:
    """Return the start index and text of at most `max_count` <tier> elements, newest first.

    The last element holds the lines of all remaining tiers.
    """
    tag_tokens = TIER_TAG_TOKENS * min(max_count, len(tiers))
    selections = zip(tiers, _select_lines(tiers, max_tokens - tag_tokens), strict=True)
    non_empty = [(tier, lines) for tier, lines in selections if lines]
    groups = [list(group) for _, group in groupby(non_empty, key=lambda each: each[0].stop)]
    if len(groups) > max_count:
        groups[max_count - 1 :] = [[each for group in groups[max_count - 1 :] for each in group]]
    elements = []
    for group in groups:
        start, stop = group[-1][0].start, group[0][0].stop
        span = f' of="{format_span_reference(start, stop)}"' if formatter.include_references else ""
        lines = [
            escape_frame_tags(line)
            for tier, lines in reversed(group)
            for line in (lines if tier.is_model_written else sorted(lines, key=_get_cited_number))
        ]
        elements.append((start, "\n".join([f"<tier{span}>", *lines, "</tier>"])))
    return elements


def render_status(
    tiers: Sequence[Tier], cut: int, max_tokens: int, formatter: PromptFormatter
) -> str:
    """Return the <work-status> element of the tier that ends at `cut`, or "" if there is none."""
    tier = next((t for t in tiers if t.stop == cut and (t.status or t.next_step)), None)
    if not tier:
        return ""
    reference = format_reference(max(tier.stop, tier.seen_message_count) - 1)
    tag = f'<work-status at="{reference}">' if formatter.include_references else "<work-status>"
    budget = TokenBudget(max_tokens)
    budget.try_reserve(tag, "</work-status>")
    all_lines = [escape_frame_tags(line) for line in (*tier.status, tier.next_step) if line]
    lines = [line for line in all_lines if budget.try_reserve(line)]
    return "\n".join([tag, *lines, "</work-status>"]) if lines else ""


def list_dropped_lines(before: Checkpoint | None, after: Checkpoint | None) -> list[str]:
    """Return the notes and tier lines that a compaction removed from view, or never showed.

    This includes those that the summarizer dropped and those that did not fit.
    """
    old_tiers, new_tiers = before.tiers if before else (), after.tiers if after else ()
    old_cut = max((tier.stop for tier in old_tiers), default=0)
    if after and not after.sections:  # a deletion may have removed tiers that `before` still has
        old_tiers = tuple(
            old for old in old_tiers if any(new.start <= old.start < new.stop for new in new_tiers)
        )
    old_lines = set(list_shown_lines(before) if before else ())
    candidates = [each for each in _iterate_items(old_tiers) if each[1] in old_lines]
    candidates += _iterate_items(tier for tier in new_tiers if tier.stop > old_cut)
    new_text = (after.text or "\n".join(list_shown_lines(after))) if after else ""
    return [prefix + text for prefix, text in candidates if text not in new_text]


def list_tier_lines(checkpoint: Checkpoint) -> list[str]:
    """Return the text of every note and line of the checkpoint's tiers."""
    return [text for _, text in _iterate_items(checkpoint.tiers)]


def list_shown_lines(checkpoint: Checkpoint) -> list[str]:
    """Return those of `list_tier_lines` that the checkpoint shows, or showed before a deletion."""
    text, hashes = checkpoint.text, set(checkpoint.hashes.lines if checkpoint.hashes else ())
    lines = list_tier_lines(checkpoint)
    return [line for line in lines if line in text or compute_text_hash(line) in hashes]


def _iterate_items(tiers: Iterable[Tier]) -> Iterator[tuple[str, str]]:
    """Yield a label and the rendered text of each note and line."""
    for tier in tiers:
        for note in tier.notes:
            yield f"[{note.number}] {note.kind}: ", escape_frame_tags(note.text)
        yield from (("", escape_frame_tags(line)) for line in tier.lines)


def _select_lines(tiers: Sequence[Tier], max_tokens: int) -> list[tuple[str, ...]]:
    """Return the first lines of each tier that together fit in `max_tokens`.

    If not all fit, a tier's share halves each time its age doubles. An extracted tier's share
    falls more slowly, because no notes preserve its lasting statements.
    """
    candidates = []
    ages = {stop: age for age, stop in enumerate(dict.fromkeys(t.stop for t in tiers), 1)}
    for depth, tier in enumerate(tiers):
        offset_tokens, weight = 0, ages[tier.stop] ** (1 if tier.is_model_written else 0.5)
        for line in tier.lines:
            tokens = estimate_tokens(escape_frame_tags(line) + "\n")
            candidates.append(((offset_tokens + tokens / 2) * weight, depth, tokens, line))
            offset_tokens += tokens
    selected: list[list[str]] = [[] for _ in tiers]
    full_depths = set()
    for _, depth, tokens, line in sorted(candidates):
        if depth not in full_depths and tokens <= max_tokens:
            selected[depth].append(line)
            max_tokens -= tokens
        elif selected[depth]:
            full_depths.add(depth)
    return list(map(tuple, selected))


def _rank_notes(tiers: Sequence[Tier]) -> list[tuple[Tier, SummaryNote]]:
    """Return the user's rules first, then the other notes, each newest first."""

    def compute_rank(note: SummaryNote) -> tuple[bool, bool, int]:
        is_rule = note.kind == "rule"
        return not (is_rule and note.origin is NoteOrigin.USER), not is_rule, -note.number

    notes = [(tier, note) for tier in tiers for note in tier.notes]
    return sorted(notes, key=lambda each: compute_rank(each[1]))


def _format_note(note: SummaryNote, tier: Tier, formatter: PromptFormatter) -> str:
    labels = []
    if note.origin is not NoteOrigin.SUMMARY or note.kind == "rule":
        labels.append(formatter.format_phrase(f"origin_{note.origin}"))
    if formatter.include_references:
        labels.append(
            format_span_reference(tier.start, tier.stop)
            if note.source_index is None
            else format_reference(note.source_index)
        )
    source = f" ({' '.join(labels)})" if labels else ""
    return f"[{note.number}] {note.kind}{source}: {escape_frame_tags(note.text)}"


def _get_number(line: str) -> int | None:
    match = _LINE_NUMBER.match(line)
    return int(match[1]) if match else None


def _get_cited_number(line: str) -> int:
    match = re.search(r"\(#(\d+)\)\Z", line)
    return int(match[1]) if match else 0


def _list_quotations(text: str) -> list[list[str]]:
    """Return each reading of the first quotation in `text`, as its fragments between ellipses."""
    matches = filter(None, (pattern.search(text) for pattern in _QUOTATIONS))
    readings = (map(_normalize_text, re.split(r"…|\.{3}", match[1])) for match in matches)
    return [fragments for reading in readings if (fragments := list(filter(None, reading)))]


def _is_quoted(fragments: Sequence[str], source: str) -> bool:
    if max(len(fragment.encode()) for fragment in fragments) < MIN_QUOTATION_BYTES:
        return "".join(fragments) == source
    return all(fragment in source for fragment in fragments)


def _normalize_text(text: str) -> str:
    """Remove case, spaces and punctuation, which models do not copy reliably."""
    return re.sub(r"[\W_]+", "", text).casefold()
