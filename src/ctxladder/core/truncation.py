"""Truncation of message parts: oversized tool results, or any part if a request must fit."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import Message, Part, PartKind
from ctxladder.core.text import replace_lone_surrogates, truncate_middle
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Context, Stub, TruncatePart

MIN_STUB_TOKENS = 40  # slightly more than the truncation marker alone

PartKey = tuple[int, int]  # a message's log index, and the part's index in that message


def truncate_tool_results(
    context: Context, stop: int, threshold_tokens: int, formatter: PromptFormatter
) -> list[TruncatePart]:
    """Return edits that truncate the oversized tool results before index `stop`.

    A result above `threshold_tokens` is truncated to a quarter of that threshold.
    """
    keys = [
        (index, part_index)
        for index, part_index in _list_mutable_parts(context)
        if index < stop
        and context.log[index].parts[part_index].kind is PartKind.RESULT
        and context.count_part_tokens(index, part_index) > threshold_tokens
    ]
    return _truncate_parts(context, keys, threshold_tokens // 4, formatter)


def truncate_to_fit(
    context: Context, target_tokens: int, formatter: PromptFormatter
) -> list[TruncatePart]:
    """Return edits that reduce `context` to `target_tokens`, or as near as truncation can.

    One cap applies to every part, so the largest parts are truncated first and most. User text is
    exempt if the other parts can still keep a readable start and end.
    """
    excess_tokens = context.tokens - target_tokens
    keys = _list_mutable_parts(context)
    non_user_keys = [
        (index, part_index)
        for index, part_index in keys
        if not _is_user_text(context.log[index], part_index)
    ]
    max_tokens = _compute_cap(
        [context.count_part_tokens(*key) for key in non_user_keys], excess_tokens
    )
    if max_tokens >= 2 * MIN_STUB_TOKENS:
        keys = non_user_keys
    else:
        max_tokens = _compute_cap([context.count_part_tokens(*key) for key in keys], excess_tokens)
    edits = _truncate_parts(context, keys, max_tokens, formatter)
    return _remove_unneeded_media_edits(context, edits, excess_tokens)


def build_media_stub(part: Part, index: int, formatter: PromptFormatter) -> Stub:
    """Return a stub with all the text of `part`, and a marker instead of its media."""
    marker = formatter.format_phrase("media_gap", where=formatter.format_archive_hint(index))
    text = f"{part.text}\n{marker}".lstrip("\n")
    return Stub(text, part.tokens - estimate_tokens(text))


def _is_user_text(message: Message, part_index: int) -> bool:
    part = message.parts[part_index]
    return message.has_user_text and part.kind is PartKind.TEXT and not part.injected


def _remove_unneeded_media_edits(
    context: Context, edits: list[TruncatePart], excess_tokens: int
) -> list[TruncatePart]:
    """Remove media edits from `edits`, newest first, while the rest still save `excess_tokens`.

    An image cannot be truncated to a cap, only dropped, which may save more than is needed.
    """

    def count_new_savings(edit: TruncatePart) -> int:
        original_tokens = context.log[edit.index].parts[edit.part_index].tokens
        return edit.stub.saved_tokens - (
            original_tokens - context.count_part_tokens(edit.index, edit.part_index)
        )

    surplus_tokens = sum(map(count_new_savings, edits)) - excess_tokens
    for edit in reversed(edits[:]):
        part = context.log[edit.index].parts[edit.part_index]
        if part.media_tokens and count_new_savings(edit) <= surplus_tokens:
            edits.remove(edit)
            surplus_tokens -= count_new_savings(edit)
    return edits


def _list_mutable_parts(context: Context) -> list[PartKey]:
    """Return the keys of the visible parts that the provider accepts in modified form."""
    return [
        (index, part_index)
        for index in context.tokens_by_index
        for part_index, part in enumerate(context.log[index].parts)
        if not part.is_immutable
    ]


def _compute_cap(token_counts: Sequence[int], excess_tokens: int) -> int:
    """Return the highest cap on `token_counts` that removes `excess_tokens` in total, or 0."""
    descending_counts, total_tokens = [*sorted(token_counts, reverse=True), 0], 0
    for part_count, tokens in enumerate(descending_counts[:-1], 1):
        total_tokens += tokens
        cap_tokens = (total_tokens - excess_tokens) // part_count
        if cap_tokens >= descending_counts[part_count]:
            return cap_tokens
    return 0


def _truncate_parts(
    context: Context, keys: Sequence[PartKey], max_tokens: int, formatter: PromptFormatter
) -> list[TruncatePart]:
    """Return an edit for each part in `keys` that exceeds `max_tokens` and has a smaller stub."""
    max_tokens = max(max_tokens, MIN_STUB_TOKENS)
    edits: list[TruncatePart] = []
    for index, part_index in keys:
        if (current_tokens := context.count_part_tokens(index, part_index)) > max_tokens:
            part = context.log[index].parts[part_index]
            text = _build_stub_text(part, index, max_tokens, formatter)
            if (stub_tokens := estimate_tokens(text)) < current_tokens:
                edits.append(TruncatePart(index, part_index, Stub(text, part.tokens - stub_tokens)))
    return edits


def _build_stub_text(part: Part, index: int, max_tokens: int, formatter: PromptFormatter) -> str:
    """Return the truncated text for `part` of the message at `index`. Media becomes a marker."""
    format_marker = formatter.create_marker_formatter(index)
    if part.kind is PartKind.CALL:
        return _truncate_arguments(part.text, max_tokens, format_marker)
    if not part.media_tokens:
        return truncate_middle(part.text, max_tokens, format_marker)
    media_marker = formatter.format_phrase("media_gap", where=formatter.format_archive_hint(index))
    text = truncate_middle(part.text, max_tokens - estimate_tokens(media_marker), format_marker)
    return f"{text}\n{media_marker}".lstrip("\n")


def _truncate_arguments(
    arguments: str, max_tokens: int, format_marker: Callable[[int], str]
) -> str:
    """Truncate the long strings in a tool call's `arguments`, and return a valid JSON object.

    If `arguments` is not a JSON object or still does not fit, its truncated text is wrapped in one.
    """
    try:
        value = json.loads(arguments)
        for halving_count in range(8) if isinstance(value, dict) else ():
            max_string_tokens = max(int(max_tokens * 0.8) >> halving_count, MIN_STUB_TOKENS // 2)
            truncated = _truncate_strings(value, max_string_tokens, format_marker)
            text = replace_lone_surrogates(json.dumps(truncated, ensure_ascii=False))
            if estimate_tokens(text) <= max(max_tokens, 2 * MIN_STUB_TOKENS):
                return text
    except (ValueError, RecursionError):
        pass
    wrapper = {"shortened": truncate_middle(arguments, max_tokens // 2, format_marker)}
    return json.dumps(wrapper, ensure_ascii=False)


def _truncate_strings(value: Any, max_tokens: int, format_marker: Callable[[int], str]) -> Any:
    """Return a copy of the JSON `value` with each string truncated to `max_tokens`."""
    if isinstance(value, dict):
        return {
            key: _truncate_strings(item, max_tokens, format_marker) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_truncate_strings(item, max_tokens, format_marker) for item in value]
    if isinstance(value, str):
        return min(value, truncate_middle(value, max_tokens, format_marker), key=len)
    return value
