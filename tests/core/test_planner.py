"""Unit tests for `make_plan`, with explicit budgets and no session or archive."""

from dataclasses import replace

import pytest

from ctxladder.core.budget import Budget
from ctxladder.core.extraction.state import ExtractionState
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import Message, Part, PartKind, Role
from ctxladder.core.pins import Pin
from ctxladder.core.planner import Cause, Plan, PlannerInput, SummaryStatus, make_plan
from ctxladder.core.settings import Settings
from ctxladder.core.view import (
    Context,
    DropThinking,
    ExternalCompaction,
    RedactMessage,
    ReplacePrefix,
    Tier,
    TruncatePart,
    View,
)

BUDGET = Budget(
    limit_tokens=12_000,
    reserve=1000,
    estimated_limit_tokens=12_000,
    available_tokens=10_000,
    summary_available_tokens=20_000,
    round_limit_tokens=5000,
    tail_tokens=1200,
    checkpoint_tokens=3000,
    max_margin_tokens=2400,
)
STEP_TOKENS = 500


def make_step(call_id, tokens=STEP_TOKENS, signed_tokens=0):
    """Return a call and its result, of approximately `tokens` in total."""
    call = Part(PartKind.CALL, '{"command": "make check"}', name="run", call_id=call_id)
    result = Part(PartKind.RESULT, "the cart " * (tokens // 2 - 20), call_id=call_id)
    return [
        Message(Role.ASSISTANT, (call,), signed_tokens=signed_tokens),
        Message(Role.TOOL, (result,)),
    ]


def make_log(*step_tokens, signed_tokens=0):
    """Return a user message, then calls at indexes 1, 3, … and their results at 2, 4, …"""
    log = [Message(Role.USER, (Part(PartKind.TEXT, "Check the orders."),))]
    for step_index, tokens in enumerate(step_tokens):
        log += make_step(str(step_index), tokens, signed_tokens)
    return log


def make_input(log, budget=BUDGET, **settings):
    return PlannerInput(
        Context(log, View()), budget, Settings(**settings), ExtractionState, PromptFormatter
    )


def plan_and_apply(planner_input: PlannerInput) -> tuple[Plan, Context]:
    plan = make_plan(planner_input)
    return plan, planner_input.context.apply_edits(plan.edits)


# One log per pressure level under BUDGET. Two steps fit in its tail.
SMALL_LOG = make_log(*[STEP_TOKENS] * 5)
NEAR_LOG = make_log(*[STEP_TOKENS] * 9)
SOFT_LOG = make_log(*[STEP_TOKENS] * 12)
HARD_LOG = make_log(*[STEP_TOKENS] * 24)


def test_plan_is_empty_and_loads_nothing_below_the_trigger():
    def fail_on_call():
        pytest.fail("an empty plan must not load the extraction state or the formatter")

    context = Context(SMALL_LOG, View())
    planner_input = PlannerInput(context, BUDGET, Settings(), fail_on_call, fail_on_call)
    assert make_plan(replace(planner_input, can_summarize=True)) == Plan()


def test_soft_trigger_without_a_summarizer_extracts_a_tier_and_keeps_the_tail():
    plan, after = plan_and_apply(make_input(SOFT_LOG))
    assert plan.cause is Cause.TRIGGER
    assert after.view.cut == len(SOFT_LOG) - 4
    assert [tier.is_model_written for tier in after.view.tiers] == [False]


@pytest.mark.parametrize(
    ("round_limit_tokens", "expected"), [(5000, Cause.CEILING), (None, Cause.TRIGGER)]
)
def test_hard_limit_cause_depends_on_whether_a_soft_trigger_exists(round_limit_tokens, expected):
    plan = make_plan(make_input(HARD_LOG, replace(BUDGET, round_limit_tokens=round_limit_tokens)))
    assert plan.cause is expected


def test_auto_off_disables_compaction_above_the_hard_limit():
    assert make_plan(make_input(HARD_LOG, auto=False)) == Plan()


def test_forced_compaction_runs_below_the_trigger_and_keeps_at_most_a_third():
    plan, after = plan_and_apply(
        replace(make_input(SMALL_LOG, auto=False), forced_cause=Cause.MANUAL)
    )
    assert plan.cause is Cause.MANUAL
    assert after.view.cut == len(SMALL_LOG) - 2


@pytest.mark.parametrize(("log", "expected"), [(SOFT_LOG, None), (HARD_LOG, Cause.CEILING)])
def test_repeated_request_is_compacted_again_only_above_the_hard_limit(log, expected):
    assert make_plan(replace(make_input(log), already_compacted=True)).cause is expected


def test_span_below_min_compaction_tokens_is_not_compacted():
    assert make_plan(make_input(SOFT_LOG, min_compaction_tokens=9000)).edits == ()


@pytest.mark.parametrize(("has_mutable_suffix", "excluded_count"), [(False, 0), (True, 2)])
def test_early_summary_request_excludes_only_a_mutable_suffix(has_mutable_suffix, excluded_count):
    planner_input = make_input(NEAR_LOG)
    plan = make_plan(
        replace(planner_input, can_summarize=True, has_mutable_suffix=has_mutable_suffix)
    )
    assert (plan.cause, plan.edits, plan.must_wait) == (None, (), False)
    assert plan.summary_request.cut == len(NEAR_LOG) - excluded_count


@pytest.mark.parametrize("is_stale", [False, True])
def test_early_summary_is_requested_again_only_if_stale(is_stale):
    status = SummaryStatus(is_pending=True, is_stale=is_stale)
    plan = make_plan(replace(make_input(NEAR_LOG), can_summarize=True, summary_status=status))
    assert (plan.summary_request is not None) == is_stale


@pytest.mark.parametrize(
    ("log", "wait_for_summary", "expected"),
    [(SOFT_LOG, False, False), (SOFT_LOG, True, True), (HARD_LOG, False, True)],
)
def test_due_summary_is_awaited_only_if_urgent(log, wait_for_summary, expected):
    plan = make_plan(
        replace(make_input(log), can_summarize=True, wait_for_summary=wait_for_summary)
    )
    assert (plan.edits, plan.must_wait) == ((), expected)
    assert plan.summary_request.cut == len(log) - 4


@pytest.mark.parametrize(("log", "expected"), [(SOFT_LOG, False), (HARD_LOG, True)])
def test_pending_summary_is_awaited_only_above_the_hard_limit(log, expected):
    plan = make_plan(
        replace(make_input(log), can_summarize=True, summary_status=SummaryStatus(is_pending=True))
    )
    assert (plan.edits, plan.summary_request, plan.must_wait) == ((), None, expected)


def test_finished_summary_is_applied_at_the_latest_legal_cut():
    tier = Tier(
        0, 18, ("Goal: verify the refunds.",), seen_message_count=18
    )  # index 18 is a tool result
    status = SummaryStatus(is_pending=False, tier=tier)
    _, after = plan_and_apply(
        replace(make_input(SOFT_LOG), can_summarize=True, summary_status=status)
    )
    assert after.view.cut == after.view.tiers[0].stop == 17
    assert "verify the refunds" in after.view.checkpoint.text


def test_failed_summary_falls_back_to_extraction():
    status = SummaryStatus(is_pending=False)
    plan, after = plan_and_apply(
        replace(make_input(SOFT_LOG), can_summarize=True, summary_status=status)
    )
    assert plan.summary_request is None
    assert [tier.is_model_written for tier in after.view.tiers] == [False]


def test_expired_cache_extracts_instead_of_requesting_a_summary():
    plan, after = plan_and_apply(
        replace(make_input(SOFT_LOG), can_summarize=True, is_cache_expired=True)
    )
    assert plan.summary_request is None
    assert [tier.is_model_written for tier in after.view.tiers] == [False]


def test_truncating_one_oversized_result_avoids_a_checkpoint():
    plan, after = plan_and_apply(make_input(make_log(6000, STEP_TOKENS)))
    assert [type(edit) for edit in plan.edits] == [TruncatePart]
    assert list(after.view.stubs) == [2]


def test_pinned_result_is_not_truncated():
    planner_input = replace(make_input(make_log(6000, STEP_TOKENS)), pins=[Pin(1, position=2)])
    assert [type(edit) for edit in make_plan(planner_input).edits] == [ReplacePrefix]


def test_unseen_result_is_kept_in_full_below_the_hard_limit():
    plan = make_plan(make_input(make_log(STEP_TOKENS, 6000)))
    assert (plan.cause, plan.edits) == (Cause.TRIGGER, ())


def test_unseen_result_is_truncated_above_the_hard_limit():
    _, after = plan_and_apply(make_input(make_log(STEP_TOKENS, 30_000)))
    assert list(after.view.stubs) == [4]
    assert after.tokens <= BUDGET.available_tokens


def test_immutable_oversized_message_forces_a_cut_at_the_end_of_the_log():
    part = Part(PartKind.TEXT, "the cart " * 15_000, is_immutable=True)
    log = [*SMALL_LOG, Message(Role.ASSISTANT, (part,))]
    _, after = plan_and_apply(make_input(log))
    assert after.view.cut == len(log)


def test_minimum_tail_moves_the_cut_earlier():
    _, after = plan_and_apply(make_input(SOFT_LOG, replace(BUDGET, tail_is_minimum=True)))
    assert after.view.cut == len(SOFT_LOG) - 6


def test_thinking_error_drops_thinking_without_compacting():
    log = make_log(*[STEP_TOKENS] * 5, signed_tokens=20)
    plan = make_plan(replace(make_input(log), forced_cause=Cause.THINKING))
    assert plan == Plan(Cause.THINKING, (DropThinking(len(log)),))


def test_compaction_drops_the_signed_thinking_in_the_tail():
    log = make_log(*[STEP_TOKENS] * 12, signed_tokens=20)
    assert make_plan(make_input(log)).edits[-1] == DropThinking(len(log) - 1)


def test_forgotten_message_is_redacted_below_the_trigger():
    log = [replace(SMALL_LOG[0], forgotten=True), *SMALL_LOG[1:]]
    assert make_plan(make_input(log)) == Plan(Cause.FORGET, (RedactMessage(0),))


@pytest.mark.parametrize("tier_stop", [5, 3])
def test_external_compaction_reuses_host_tiers_and_extracts_the_rest(tier_stop):
    external = ExternalCompaction(5, (Tier(0, tier_stop, ("Goal: verify the refunds.",)),))
    plan, after = plan_and_apply(replace(make_input(SMALL_LOG), external_compaction=external))
    assert (plan.cause, after.view.cut) == (Cause.EXTERNAL_COMPACTION, 5)
    assert "verify the refunds" in after.view.checkpoint.text
    assert max(tier.stop for tier in after.view.tiers) == 5
