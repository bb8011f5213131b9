"""What a compaction must retain or drop because the provider reads state from the history."""

from collections.abc import Iterator, Sequence

from ctxladder.core import client_text, cuts
from ctxladder.core.messages import Part, PartKind, Role
from ctxladder.core.view import (
    Context,
    DropCitations,
    Edit,
    RedactMessage,
    ReplacePrefix,
    Stub,
    TruncatePart,
)

Step = tuple[int, ...]  # the indexes of a reply and its tool results, or of one other message
OMISSION_TEXT = ""  # the stub text of a part that is not sent at all


def find_retained_indexes(
    context: Context, cut: int, rule: cuts.ThinkingRule, max_search_tokens: int
) -> tuple[int, ...]:
    """Return the indexes before `cut` that must stay visible, in order.

    The steps that loaded deferred tools may use at most `max_search_tokens` together.
    """
    steps = _split_into_steps(context, cut)
    indexes = {
        *cuts.find_retained_thinking_step(context, cut, rule),
        *cuts.find_tool_change_indexes(context, cut),
        *_find_setting_indexes(context, steps),
    }
    indexes.update(*_select_search_steps(context, steps, max_search_tokens))
    indexes.update(_find_superseding_mode_index(context, cut, indexes))
    while True:
        retained_indexes = _add_running_calls(context, cut, steps, indexes)
        missing_indexes = set()
        if rule is cuts.ThinkingRule.REQUIRED_AT_TURN_START:
            missing_indexes = _find_turn_start_indexes(context, cut, steps, retained_indexes)
        if missing_indexes <= retained_indexes:
            return tuple(sorted(retained_indexes))
        indexes |= missing_indexes


def plan_call_omissions(before: Context, after: Context) -> list[Edit]:
    """Return edits that omit what a retained step has of a finished long-running call.

    Such a call is omitted if `after` hides the call itself or its final result.
    """
    retained_indexes = after.view.retained_indexes
    if not retained_indexes:
        return []
    indexes_by_id = _index_long_calls(before)
    hidden_ids = {
        call_id
        for call_id, indexes in indexes_by_id.items()
        if not {indexes[0], indexes[-1]} <= after.visible_messages.keys()
    }
    parts = [entry for index in retained_indexes for entry in _iterate_sent_parts(after, index)]
    sent_ids = {part.call_id for _, _, part in parts if part.kind is PartKind.CALL}
    return [
        TruncatePart(index, part_index, Stub(OMISSION_TEXT, part.tokens))
        for index, part_index, part in parts
        if part.call_id in hidden_ids
        # Forgetting a message removes its stubs, so its result must be omitted again.
        or (after.log[index].role is Role.USER and part.call_id not in sent_ids)
    ]


def count_unloaded_tools(before: Context, after: Context) -> int:
    """Return how many deferred tools are loaded in `before` but not in `after`."""
    return len(_collect_loaded_tools(before) - _collect_loaded_tools(after))


def _collect_loaded_tools(context: Context) -> set[str]:
    return {
        name
        for index, message in context.visible_messages.items()
        if message.provider_state.loaded_tools
        and not all(
            part_index in context.view.stubs.get(index, ())
            for part_index, part in enumerate(message.parts)
            if part.kind is PartKind.RESULT
        )
        for name in message.provider_state.loaded_tools
    }


def plan_citation_drop(before: Context, edits: Sequence[Edit]) -> list[Edit]:
    """Return at most one edit, which drops the citations whose indexes `edits` invalidate.

    A citation counts documents from the start of the request that it answered. Replies to
    different views therefore count differently, and no single renumbering corrects them all.
    """
    start = min(_iterate_removed_sources(before, edits), default=None) if edits else None
    return [] if start is None or before.view.drops_citations(start) else [DropCitations(start)]


def _iterate_removed_sources(before: Context, edits: Sequence[Edit]) -> Iterator[int]:
    """Yield the indexes of the messages from which `edits` may remove a citable source."""
    messages = before.visible_messages
    has_citations = any(message.provider_state.has_citations for message in messages.values())
    source_indexes = {
        index
        for index, message in messages.items()
        # A placeholder does not show whether its original had a source.
        if message.provider_state.has_sources or (message.forgotten and has_citations)
    }
    for edit in edits:
        if isinstance(edit, ReplacePrefix):
            hidden_indexes = source_indexes.difference(edit.retained_indexes)
            yield from (index for index in hidden_indexes if index < edit.cut)
        elif isinstance(edit, TruncatePart | RedactMessage) and edit.index in source_indexes:
            yield edit.index


def _split_into_steps(context: Context, cut: int) -> list[Step]:
    log, steps = context.log, list[Step]()
    for index in (index for index in context.visible_messages if index < cut):
        is_adjacent = bool(steps) and steps[-1][-1] == index - 1
        if is_adjacent and (
            cuts.is_tool_response(context, index)
            or log[index - 1].role is log[index].role is Role.ASSISTANT
        ):
            steps[-1] += (index,)
        else:
            steps.append((index,))
    return steps


def _find_setting_indexes(context: Context, steps: Sequence[Step]) -> set[int]:
    """Return the indexes of the steps with the last update of each setting."""
    steps_by_key = {
        key: step
        for step in steps
        for index in step
        for key in context.log[index].provider_state.setting_keys
    }
    return {index for step in steps_by_key.values() for index in step}


def _find_superseding_mode_index(context: Context, cut: int, indexes: set[int]) -> list[int]:
    """Return the last change of plan mode, if a message at `indexes` has an earlier one.

    Retained messages follow the checkpoint, so they would otherwise seem to override it.
    """
    change_indexes = [
        index
        for index, message in context.visible_messages.items()
        if index < cut
        and message.role is Role.SYSTEM
        and client_text.find_plan_mode_change(message.authored_text) is not None
    ]
    return change_indexes[-1:] if indexes.intersection(change_indexes) else []


def _select_search_steps(context: Context, steps: Sequence[Step], max_tokens: int) -> list[Step]:
    """Return the last step that loaded each tool, preferring newer steps within `max_tokens`."""
    selected_steps: list[Step] = []
    loaded_names: set[str] = set()
    for step in reversed(steps):
        names = {name for index in step for name in context.log[index].provider_state.loaded_tools}
        tokens = sum(context.tokens_by_index[index] for index in step)
        if names - loaded_names and tokens <= max_tokens:
            selected_steps.insert(0, step)
            loaded_names |= names
            max_tokens -= tokens
    return selected_steps


def _find_turn_start_indexes(
    context: Context, cut: int, steps: Sequence[Step], retained_indexes: set[int]
) -> set[int]:
    """Return what must also be retained so that the current turn starts with signed thinking.

    If that turn's user message is hidden, the turn starts at the first retained reply.
    """
    turn_start = cuts.find_turn_start(context)
    reply_indexes = [i for i in retained_indexes if context.log[i].role is Role.ASSISTANT]
    if not reply_indexes or turn_start > cut:
        return set()
    signed_steps = [step for step in steps if context.has_signed_thinking(step[0])]
    if turn_start - 1 not in retained_indexes:
        if earlier_steps := [step for step in signed_steps if step[0] <= min(reply_indexes)]:
            return set(earlier_steps[-1])
        return {turn_start - 1} if turn_start else set()
    return set(next((step for step in signed_steps if step[0] >= turn_start), ()))


def _add_running_calls(
    context: Context, cut: int, steps: Sequence[Step], indexes: set[int]
) -> set[int]:
    """Return `indexes` plus the first and last step of each long-running call that is needed.

    A call is needed while it runs, and while the tail or `indexes` has one of its results.
    `plan_call_omissions` removes any other such call from those steps.
    """
    needed_indexes: set[int] = set()
    for call_id, call_indexes in _index_long_calls(context).items():
        last_index = call_indexes[-1]
        is_running = call_id in context.log[last_index].provider_state.running_call_ids
        if is_running or last_index >= cut or not indexes.isdisjoint(call_indexes):
            earlier_indexes = [index for index in call_indexes if index < cut]
            needed_indexes.update(earlier_indexes[:1], earlier_indexes[-1:])
    return indexes.union(*(step for step in steps if not needed_indexes.isdisjoint(step)))


def _index_long_calls(context: Context) -> dict[str, list[int]]:
    """Return the indexes of the call and its results, by the id of each call that ever ran."""
    messages = context.visible_messages
    call_ids = {i for message in messages.values() for i in message.provider_state.running_call_ids}
    indexes_by_id: dict[str, list[int]] = {}
    for index in messages if call_ids else ():
        for _, _, part in _iterate_sent_parts(context, index):
            if part.call_id in call_ids:
                indexes_by_id.setdefault(part.call_id, []).append(index)
    return indexes_by_id


def _iterate_sent_parts(context: Context, index: int) -> Iterator[tuple[int, int, Part]]:
    """Yield `index`, part index and part for each call and result that is not omitted."""
    stubs = context.view.stubs.get(index, {})
    for part_index, part in enumerate(context.log[index].parts):
        is_omitted = part_index in stubs and stubs[part_index].text == OMISSION_TEXT
        if part.kind in (PartKind.CALL, PartKind.RESULT) and not is_omitted:
            yield index, part_index, part
