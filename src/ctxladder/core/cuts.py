"""Cut rules: where a log may be cut, which cut to choose, and what providers require to remain.

A cut is a log index. The checkpoint replaces the messages before it; the rest are the tail.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum
from functools import partial
from itertools import takewhile

from msgspec.structs import replace

from ctxladder.core.messages import PartKind, Role
from ctxladder.core.view import (
    Context,
    DropThinking,
    Edit,
    RedactMessage,
    ReplacePrefix,
    TruncatePart,
)

_TOOL_CHANGE_PART_NAMES = ("tool_addition", "tool_removal", "additional_tools")


def find_legal_cuts(context: Context) -> list[int]:
    """Return the indexes after the current cut that separate no tool call from its result.

    A result pairs with the nearest earlier unanswered call of its id, because some servers reuse
    one id at every step. The last item is always `len(log)`, as a fallback, unless no message
    follows the current cut.
    """
    log, start = context.log, context.view.cut
    open_calls_by_id: defaultdict[str, list[int]] = defaultdict(list)
    result_index_by_call_index: dict[int, int] = {}
    for index in range(start, len(log)):
        for part in log[index].parts:
            if part.kind is PartKind.CALL:
                open_calls_by_id[part.call_id].append(index)
            elif part.kind is PartKind.RESULT and open_calls_by_id[part.call_id]:
                result_index_by_call_index[open_calls_by_id[part.call_id].pop()] = index
    cuts, last_result_index = [], start
    for index in range(start + 1, len(log)):
        last_result_index = max(last_result_index, result_index_by_call_index.get(index - 1, start))
        if index > last_result_index and not is_tool_response(context, index):
            cuts.append(index)
    return [*cuts, len(log)] if len(log) > start else []


def is_tool_response(context: Context, index: int) -> bool:
    """Return whether the message at `index` holds the result of a call in an earlier message."""
    message = context.log[index]
    return message.role is not Role.ASSISTANT and bool(message.get_parts(PartKind.RESULT))


def find_tool_change_indexes(context: Context, cut: int) -> list[int]:
    """Return the indexes of visible system messages before `cut` that add or remove tools.

    A summary cannot replace these messages, so they are retained.
    """
    log = context.log
    return [
        index
        for index in context.tokens_by_index
        if index < cut
        and log[index].role is Role.SYSTEM
        and any(part.name in _TOOL_CHANGE_PART_NAMES for part in log[index].parts)
    ]


def find_last_reply_index(context: Context) -> int:
    """Return the index where the last reply starts, or the current cut if no reply follows it.

    The model has not yet seen the messages after that reply.
    """
    log, start = context.log, context.view.cut
    indexes = range(len(log) - 1, start - 1, -1)
    return next((index for index in indexes if _is_reply_start(context, index)), start)


def choose_cut(context: Context, tail_tokens: int, max_step_tokens: int) -> int | None:
    """Return the earliest cut that leaves at most `tail_tokens`, or else the latest candidate.

    Cuts before a reply are preferred: the checkpoint is a user message, and some chat templates
    require roles to alternate. Other cuts are candidates only if the last reply and what follows
    it exceed both `tail_tokens` and `max_step_tokens`. The end of the log is never a candidate,
    nor is a cut after an unanswered user message. Return None if there is no candidate.
    """
    tail_tokens_by_cut = _compute_tail_tokens(context)
    unanswered_index = _find_unanswered_user_index(context)
    cuts = [cut for cut in find_legal_cuts(context)[:-1] if cut <= unanswered_index]
    reply_cuts = [cut for cut in cuts if _is_reply_start(context, cut)]
    if reply_cuts and tail_tokens_by_cut[reply_cuts[-1]] <= max(tail_tokens, max_step_tokens):
        cuts = reply_cuts
    fitting_cuts = (cut for cut in cuts if tail_tokens_by_cut[cut] <= tail_tokens)
    return next(fitting_cuts, cuts[-1] if cuts else None)


def choose_cut_with_min_tail(context: Context, min_tokens: int) -> int | None:
    """Return the latest cut before a reply that leaves 1 to 1.5 times `min_tokens`, or None."""
    # Inserted messages do not count, because `ReplacePrefix` removes them.
    tail_tokens_by_cut = _compute_tail_tokens(
        Context(context.log, replace(context.view, inserted_messages=()))
    )
    cuts = (cut for cut in reversed(find_legal_cuts(context)[:-1]) if _is_reply_start(context, cut))
    max_tokens = 1.5 * min_tokens
    return next((cut for cut in cuts if min_tokens <= tail_tokens_by_cut[cut] <= max_tokens), None)


def _find_unanswered_user_index(context: Context) -> int:
    """Return the index of the last user text if only host-injected messages follow it.

    Otherwise return `len(log)`.
    """
    log = context.log
    for index in range(len(log) - 1, context.view.cut - 1, -1):
        if log[index].has_user_text:
            return index
        if log[index].role not in (Role.USER, Role.SYSTEM) or log[index].get_parts(PartKind.RESULT):
            break
    return len(log)


def _compute_tail_tokens(context: Context) -> dict[int, int]:
    """Return, for each visible index, the tokens that a cut at that index would leave."""
    tail_tokens_by_cut, remaining_tokens = {}, context.round_tokens
    for index, tokens in context.tokens_by_index.items():
        tail_tokens_by_cut[index] = remaining_tokens
        remaining_tokens -= tokens
    return tail_tokens_by_cut


def _is_reply_start(context: Context, index: int) -> bool:
    """Return whether `index` is the first of one or more consecutive assistant messages."""
    log = context.log
    follows_assistant = index > 0 and log[index - 1].role is Role.ASSISTANT
    return log[index].role is Role.ASSISTANT and not follows_assistant


class ThinkingRule(Enum):
    """A provider's requirement for the signed thinking blocks in a request."""

    # A block is valid only while everything before it is unchanged.
    PREFIX_BOUND = "bound"
    # In addition, the current tool-use turn must start with its block.
    REQUIRED_AT_TURN_START = "budgeted"
    # Every block must be sent back, regardless of other changes.
    ALWAYS_REQUIRED = "replayed"


def plan_thinking_drop(context: Context, edits: Sequence[Edit], rule: ThinkingRule) -> list[Edit]:
    """Return at most one edit, which drops the thinking that `edits` invalidate.

    `context` already has `edits` applied. All earlier thinking is dropped too, because providers
    reject a gap in the sequence of blocks.
    """
    changed_indexes = [-1 for edit in edits if isinstance(edit, ReplacePrefix)]
    changed_indexes += [
        edit.index for edit in edits if isinstance(edit, TruncatePart | RedactMessage)
    ]
    if rule is ThinkingRule.ALWAYS_REQUIRED or not changed_indexes:
        return []
    stop = (
        find_turn_start(context)
        if rule is ThinkingRule.REQUIRED_AT_TURN_START
        else len(context.log)
    )
    start = min(changed_indexes)
    stale_indexes = [
        index
        for index in context.tokens_by_index
        if start <= index < stop and context.has_signed_thinking(index)
    ]
    return [DropThinking(stale_indexes[-1] + 1)] if stale_indexes else []


def find_retained_thinking_step(context: Context, cut: int, rule: ThinkingRule) -> tuple[int, ...]:
    """Return the indexes before `cut` to retain so that the current turn starts with thinking.

    They are the turn's last message with signed thinking, and its tool results. The result is
    empty if `rule` has no such requirement, or the tail already meets it.
    """
    if (
        rule is not ThinkingRule.REQUIRED_AT_TURN_START
        or cut == len(context.log)
        or context.has_signed_thinking(cut)
    ):
        return ()
    turn_start = find_turn_start(context)
    signed_indexes = [
        index
        for index in context.tokens_by_index
        if turn_start <= index < cut and context.has_signed_thinking(index)
    ]
    if not signed_indexes:
        return ()
    if signed_indexes[-1] in context.view.retained_indexes:
        retained = context.view.retained_indexes
        later_indexes = retained[retained.index(signed_indexes[-1]) + 1 :]
        return signed_indexes[-1], *takewhile(partial(is_tool_response, context), later_indexes)
    stop = next(index for index in find_legal_cuts(context) if index > signed_indexes[-1])
    return tuple(range(signed_indexes[-1], stop))


def find_turn_start(context: Context) -> int:
    """Return the index after the last visible user message without a tool result, or 0."""
    for index in reversed(context.tokens_by_index):
        message = context.log[index]
        if message.role is Role.USER and not message.get_parts(PartKind.RESULT):
            return index + 1
    return 0
