"""The messages that a step inserts into a request: new pins, and automatic recall."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ctxladder.archive.branch import Branch
from ctxladder.core.attribution import attribute_reply
from ctxladder.core.budget import Budget
from ctxladder.core.budget_calculator import BudgetCalculator
from ctxladder.core.excerpts import format_excerpts
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import MESSAGE_OVERHEAD_TOKENS, Role
from ctxladder.core.pins import Pin, plan_pin_insertion
from ctxladder.core.settings import Settings
from ctxladder.core.terms import is_acknowledgement
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Context, InsertMessage
from ctxladder.engine.state import SessionState
from ctxladder.recall.retrieval import AutomaticRecall, retrieve_excerpts

MIN_RECALL_TOKENS = 300  # recall may use this many, however short the tail is


def plan_insertions(
    state: SessionState,
    context: Context,
    calculator: BudgetCalculator,
    pins: Sequence[Pin],
    create_formatter: Callable[[], PromptFormatter],
) -> list[InsertMessage]:
    settings, budget = calculator.settings, calculator.budget
    question_index = _find_new_question(context, settings) if budget else None
    if question_index is None and not pins:
        return []
    formatter, max_tokens = create_formatter(), settings.max_summary_tokens
    if budget:
        max_tokens = min(budget.available_tokens - context.tokens, budget.checkpoint_tokens)
    insertions = plan_pin_insertion(pins, context, max_tokens, formatter)
    if budget and question_index is not None:
        branch, context = state.load_branch(state.record), context.apply_edits(insertions)
        max_tokens = min(budget.available_tokens - context.tokens, _get_recall_limit(budget))
        insertions += _plan_recall(branch, context, question_index, max_tokens, settings, formatter)
    return insertions


def reserve_recall_tokens(
    state: SessionState,
    context: Context,
    budget: Budget,
    settings: Settings,
    create_formatter: Callable[[], PromptFormatter],
) -> Budget:
    """Return `budget`, reduced by the size of a recall note that would otherwise not fit.

    The planner then compacts one step early. Nothing is reserved beside a long message, which
    might have to be truncated for it.
    """
    max_tokens = _get_recall_limit(budget)
    if not settings.auto or not 0 <= budget.available_tokens - context.tokens < max_tokens:
        return budget
    question_index = _find_new_question(context, settings)
    if question_index is None or context.log[question_index].tokens > max_tokens:
        return budget
    branch, formatter = state.load_branch(state.record), create_formatter()
    notes = _plan_recall(branch, context, question_index, max_tokens, settings, formatter)
    note_tokens = sum(note.tokens for note in notes)
    if budget.checkpoint_tokens + max_tokens + note_tokens > budget.available_tokens:
        return budget
    return replace(budget, available_tokens=budget.available_tokens - note_tokens)


def _get_recall_limit(budget: Budget) -> int:
    """Return a note's maximum tokens, which do not advance the next compaction much."""
    round_tokens = budget.round_limit_tokens or 2 * budget.tail_tokens
    return max(min(budget.tail_tokens, round_tokens // 4), MIN_RECALL_TOKENS)


def _find_new_question(context: Context, settings: Settings) -> int | None:
    """Return the index of an unanswered user message that has no recall note yet."""
    log, view = context.log, context.view
    if not (settings.archive_recall and settings.auto_recall):
        return None
    if not (view.cut or view.stubs):
        return None  # everything is in view
    for index in range(len(log) - 1, view.cut - 1, -1):
        if log[index].has_user_text:
            has_note = any(
                note.index >= index and not note.pin_ids for note in view.inserted_messages
            )
            is_reply = index and log[index - 1].role is Role.ASSISTANT
            message = attribute_reply(log[index], log[index - 1].authored_text if is_reply else "")
            is_request = message.has_user_text and not is_acknowledgement(message.authored_text)
            return index if is_request and not has_note else None
        if log[index].role not in (Role.USER, Role.SYSTEM):
            break
    return None


def _plan_recall(
    branch: Branch,
    context: Context,
    question_index: int,
    max_tokens: int,
    settings: Settings,
    formatter: PromptFormatter,
) -> Sequence[InsertMessage]:
    """Return a note of at most `max_tokens`, or nothing if no hidden passage is relevant."""
    log, view = context.log, context.view

    def is_hidden(index: int) -> bool:
        return index not in context.tokens_by_index or (
            index in view.stubs and index < question_index
        )

    texts = [
        view.checkpoint.text if view.checkpoint else "",
        *(note.text for note in view.inserted_messages),
    ]
    texts += (stub.text for parts in view.stubs.values() for stub in parts.values())
    texts += (log[index].text for index in context.tokens_by_index if index not in view.stubs)
    automatic = AutomaticRecall(question_index, is_hidden, "\n".join(texts))
    query, footer = (
        log[question_index].authored_text,
        formatter.format_handle(question_index).lstrip(),
    )
    max_bytes = settings.recall_max_bytes - len(footer.encode())
    excerpts = retrieve_excerpts(branch, query, max_bytes, formatter, automatic)
    while excerpts:
        text = format_excerpts(excerpts, formatter, footer)
        if (tokens := estimate_tokens(text) + MESSAGE_OVERHEAD_TOKENS) <= max_tokens:
            return [InsertMessage(question_index, text, tokens)]
        excerpts.pop()
        if not excerpts:  # even the best excerpt is too long, so retrieve a part of it
            max_bytes = len(text.encode()) * max_tokens // tokens * 9 // 10 - len(footer.encode())
            excerpts = retrieve_excerpts(branch, query, max_bytes, formatter, automatic)
    return []
