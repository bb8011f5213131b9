"""Unit tests for the cut rules, on logs built directly from core messages."""

import pytest

from ctxladder.core.cuts import (
    ThinkingRule,
    choose_cut,
    choose_cut_with_min_tail,
    find_last_reply_index,
    find_legal_cuts,
    find_retained_thinking_step,
    find_tool_change_indexes,
    plan_thinking_drop,
)
from ctxladder.core.messages import InjectionKind, Message, Part, PartKind, Role
from ctxladder.core.view import Context, DropThinking, InsertMessage, Stub, TruncatePart, View

UNLIMITED_TOKENS = 1_000_000


def make_text(role, injected=None):
    return Message(role, (Part(PartKind.TEXT, "Check the orders.", injected=injected),))


def make_call(*call_ids, signed_tokens=0):
    parts = tuple(Part(PartKind.CALL, "{}", name="run", call_id=call_id) for call_id in call_ids)
    return Message(Role.ASSISTANT, parts, signed_tokens=signed_tokens)


def make_result(call_id, role=Role.TOOL):
    return Message(role, (Part(PartKind.RESULT, "order " * 100, call_id=call_id),))


def make_tool_steps(step_count, signed_tokens=0):
    """Return a user message, then calls at indexes 1, 3, … and their results at 2, 4, …"""
    log = [USER]
    for call_id in map(str, range(step_count)):
        log += [make_call(call_id, signed_tokens=signed_tokens), make_result(call_id)]
    return log


def count_tail_tokens(log, cut):
    return sum(message.tokens for message in log[cut:])


USER = make_text(Role.USER)
ASSISTANT = make_text(Role.ASSISTANT)
INJECTED = make_text(Role.USER, InjectionKind.CONTEXT)


@pytest.mark.parametrize("result_role", [Role.TOOL, Role.USER])
def test_legal_cuts_never_separate_a_call_from_its_result(result_role):
    log = [USER, make_call("a"), make_result("a", result_role), ASSISTANT]
    assert find_legal_cuts(Context(log, View())) == [1, 3, 4]


def test_legal_cuts_skip_a_message_between_parallel_results():
    log = [USER, make_call("a", "b"), make_result("a"), USER, make_result("b"), ASSISTANT]
    assert find_legal_cuts(Context(log, View())) == [1, 5, 6]


def test_reused_call_id_pairs_with_the_nearest_call():
    log = [USER, make_call("a"), USER, make_call("a"), make_result("a"), ASSISTANT]
    assert find_legal_cuts(Context(log, View())) == [1, 2, 3, 5, 6]


def test_legal_cuts_exclude_an_orphaned_result():
    assert find_legal_cuts(Context([USER, make_result("a"), ASSISTANT], View())) == [2, 3]


@pytest.mark.parametrize(("current_cut", "expected"), [(3, [5, 7]), (7, [])])
def test_legal_cuts_start_after_the_current_cut(current_cut, expected):
    assert find_legal_cuts(Context(make_tool_steps(3), View(cut=current_cut))) == expected


def test_last_reply_index_is_the_first_of_consecutive_assistant_messages():
    assert (
        find_last_reply_index(Context([USER, ASSISTANT, USER, ASSISTANT, ASSISTANT, USER], View()))
        == 3
    )


def test_last_reply_index_defaults_to_the_current_cut():
    assert find_last_reply_index(Context([USER, ASSISTANT, USER, USER], View(cut=2))) == 2


def test_tool_changes_include_only_system_messages_before_the_cut():
    parts = (Part(PartKind.MEDIA, "", name="tool_addition"),)
    change = Message(Role.SYSTEM, parts)
    log = [USER, change, make_text(Role.SYSTEM), Message(Role.USER, parts), change]
    assert find_tool_change_indexes(Context(log, View()), 4) == [1]


@pytest.mark.parametrize(("extra_tokens", "expected"), [(0, 5), (-1, 7)])
def test_chosen_cut_is_the_earliest_whose_tail_fits(extra_tokens, expected):
    log = make_tool_steps(5)
    tail_tokens = count_tail_tokens(log, 5) + extra_tokens
    assert choose_cut(Context(log, View()), tail_tokens, UNLIMITED_TOKENS) == expected


def test_chosen_cut_keeps_the_last_step_if_no_tail_fits():
    assert choose_cut(Context(make_tool_steps(3), View()), 0, UNLIMITED_TOKENS) == 5


def test_chosen_cut_prefers_a_reply_over_a_user_message():
    log = [USER, ASSISTANT, USER, ASSISTANT, USER]
    assert choose_cut(Context(log, View()), count_tail_tokens(log, 2), UNLIMITED_TOKENS) == 3


@pytest.mark.parametrize(("extra_tokens", "expected"), [(0, 1), (-1, 3)])
def test_last_step_is_split_only_above_max_step_tokens(extra_tokens, expected):
    log = [*make_tool_steps(1), USER]
    max_step_tokens = count_tail_tokens(log, 1) + extra_tokens
    assert choose_cut(Context(log, View()), 0, max_step_tokens) == expected


def test_chosen_cut_keeps_an_unanswered_user_message():
    log = [USER, ASSISTANT, USER, INJECTED, INJECTED]
    assert choose_cut(Context(log, View()), 0, 0) == 2


def test_no_cut_is_chosen_in_a_single_message():
    assert choose_cut(Context([USER], View()), 0, 0) is None


@pytest.mark.parametrize(("extra_tokens", "expected"), [(0, 7), (1, 5)])
def test_min_tail_cut_is_the_latest_that_leaves_the_minimum(extra_tokens, expected):
    log = make_tool_steps(6)
    min_tokens = count_tail_tokens(log, 7) + extra_tokens
    assert choose_cut_with_min_tail(Context(log, View()), min_tokens) == expected


def test_min_tail_cut_is_none_if_every_tail_is_too_large():
    log = make_tool_steps(3)
    assert choose_cut_with_min_tail(Context(log, View()), count_tail_tokens(log, 5) // 2) is None


def test_min_tail_cut_ignores_inserted_messages():
    log = make_tool_steps(3)
    context = Context(log, View()).apply_edits([InsertMessage(6, "pinned text", 5000)])
    assert choose_cut_with_min_tail(context, count_tail_tokens(log, 5)) == 5


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (ThinkingRule.PREFIX_BOUND, [DropThinking(7)]),
        (ThinkingRule.REQUIRED_AT_TURN_START, [DropThinking(4)]),
        (ThinkingRule.ALWAYS_REQUIRED, []),
    ],
)
def test_truncation_drops_later_thinking_according_to_the_rule(rule, expected):
    log = make_tool_steps(2, signed_tokens=50) + make_tool_steps(1, signed_tokens=50)
    edits = [TruncatePart(2, 0, Stub("order", 90))]
    assert plan_thinking_drop(Context(log, View()).apply_edits(edits), edits, rule) == expected


def test_truncation_keeps_thinking_that_precedes_it():
    log = make_tool_steps(2, signed_tokens=50)
    edits = [TruncatePart(4, 0, Stub("order", 90))]
    assert (
        plan_thinking_drop(
            Context(log, View()).apply_edits(edits), edits, ThinkingRule.PREFIX_BOUND
        )
        == []
    )


@pytest.mark.parametrize(
    ("rule", "expected"),
    [(ThinkingRule.REQUIRED_AT_TURN_START, (1, 2)), (ThinkingRule.PREFIX_BOUND, ())],
)
def test_signed_step_is_retained_only_if_the_turn_must_start_with_thinking(rule, expected):
    log = [*make_tool_steps(1, signed_tokens=50), make_call("b"), make_result("b")]
    assert find_retained_thinking_step(Context(log, View()), 3, rule) == expected


def test_no_step_is_retained_if_the_tail_starts_with_thinking():
    log = make_tool_steps(2, signed_tokens=50)
    assert (
        find_retained_thinking_step(Context(log, View()), 3, ThinkingRule.REQUIRED_AT_TURN_START)
        == ()
    )
