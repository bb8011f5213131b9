"""Fit a recording's token estimates to the usage that its log records.

A log omits some of each request: usually the system prompt and tools, and often reminders and
reasoning. The first request gives the size of the fixed prompt, and the growth between two
requests gives the size of the messages between them.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from ctxladder.core.tokens import estimate_tokens
from ctxladder.formats.chat import ChatMessage
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.metadata import RecordedRequest
from ctxladder.replay.recording import RecordedHistory, Recording

# A request below this fraction of the previous one follows a compaction, even an unlogged one.
COMPACTED_FRACTION = 0.8
MIN_TOKEN_SCALE, MAX_TOKEN_SCALE = 0.5, 2.0
_MAX_PADDING_TOKENS = 2_000_000
_PADDING_LINE = "This line stands for prompt text that is not in the log.\n"


def apply_recorded_usage(recording: Recording, requests: Sequence[RecordedRequest]) -> Recording:
    """Return `recording` with the sizes that `requests` imply, or unchanged if none has usage.

    The steps run from the first recorded request to the last. Earlier replies are inherited
    history, as in a fork.
    """
    usages = {
        request.message_index: request.usage
        for request in requests
        if request.usage
        and not request.is_compaction
        and request.message_index in recording.full_tokens_by_step
    }
    if not usages:
        return recording
    first_step, last_step, estimates = min(usages), max(usages), recording.full_tokens_by_step
    steps = [step for step in estimates if first_step <= step <= last_step]
    compactions: dict[int, RecordedRequest] = {}
    for request in requests:
        if request.is_compaction and first_step < request.message_index <= last_step:
            compactions[next(step for step in steps if step >= request.message_index)] = request
    growth_by_span: dict[tuple[int, int], int | None] = {}
    for start, stop in pairwise(usages):
        before, after = usages[start].prompt_tokens, usages[stop].prompt_tokens
        is_logged = any(start < step <= stop for step in compactions)
        is_compacted = is_logged or after < before * COMPACTED_FRACTION
        growth_by_span[start, stop] = None if is_compacted else after - before
        if is_compacted and not is_logged:
            compactions[stop] = RecordedRequest(stop, None, is_compaction=True)

    scale, offset = _compute_scale(growth_by_span, estimates), recording.system_message_count
    first_tokens = usages[first_step].prompt_tokens
    opening_tokens = round(scale * (estimates[first_step] - recording.fixed_tokens))
    fixed_tokens = max(first_tokens - opening_tokens, 0)
    log = _resize_messages(recording.log[: first_step - offset], first_tokens - fixed_tokens)
    deficit_tokens = 0  # a small drop, as when a provider discards old reasoning
    for (start, stop), growth in growth_by_span.items():
        if growth is None:
            growth, deficit_tokens = round(scale * (estimates[stop] - estimates[start])), 0
        messages = recording.log[start - offset : stop - offset]
        log += _resize_messages(messages, max(growth - deficit_tokens, 0))
        deficit_tokens = max(deficit_tokens - growth, 0)
    log += recording.log[len(log) :]

    totals = list(accumulate((message.tokens for message in log), initial=fixed_tokens))
    return Recording(
        _pad_fixed_prompt(recording.body, round(fixed_tokens / scale) - recording.fixed_tokens),
        offset,
        log,
        fixed_tokens,
        {step: totals[step - offset] for step in steps},
        RecordedHistory(usages, {step: item.usage for step, item in compactions.items()}, scale),
    )


def _compute_scale(
    growth_by_span: dict[tuple[int, int], int | None], estimates: dict[int, int]
) -> float:
    """Return the recorded tokens per estimated token, over the spans without a compaction."""
    spans = {span: growth for span, growth in growth_by_span.items() if growth is not None}
    estimated_tokens = sum(estimates[stop] - estimates[start] for start, stop in spans)
    scale = sum(spans.values()) / estimated_tokens if estimated_tokens else 1.0
    return min(max(scale, MIN_TOKEN_SCALE), MAX_TOKEN_SCALE)


def _resize_messages(messages: list[ChatMessage], total_tokens: int) -> list[ChatMessage]:
    """Divide `total_tokens` among `messages` in proportion to their estimates.

    The difference from each estimate is stored as reasoning, which has a size but no text.
    """
    offsets = list(accumulate((message.tokens for message in messages), initial=0))
    edges = [round(total_tokens * offset / max(offsets[-1], 1)) for offset in offsets]
    return [
        replace(message, reasoning_tokens=message.reasoning_tokens + stop - start - message.tokens)
        for message, (start, stop) in zip(messages, pairwise(edges), strict=True)
    ]


def _pad_fixed_prompt(body: Json, token_count: int) -> Json:
    """Add a tool definition of about `token_count` tokens, for the engine to budget around."""
    tokens_per_line = estimate_tokens(_PADDING_LINE * 100) / 100
    line_count = int(min(token_count, _MAX_PADDING_TOKENS) / tokens_per_line)
    if line_count <= 0:
        return body
    function = {"name": "unlogged_prompt", "description": _PADDING_LINE * line_count}
    return body | {"tools": [*body.get("tools", ()), {"type": "function", "function": function}]}
