"""The compaction policy: which edits to apply to a context, and which summary to request."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from msgspec.structs import replace

from ctxladder.core import cuts
from ctxladder.core.budget import Budget, Pressure
from ctxladder.core.checkpoint import CheckpointBuilder
from ctxladder.core.cuts import ThinkingRule, plan_thinking_drop
from ctxladder.core.extraction.state import ExtractionState
from ctxladder.core.limits import NO_LIMITS, RequestLimits
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import Role
from ctxladder.core.pins import Pin
from ctxladder.core.retention import find_retained_indexes, plan_call_omissions, plan_citation_drop
from ctxladder.core.roles import find_separated_indexes
from ctxladder.core.settings import Settings
from ctxladder.core.summary import SummaryRequest, build_summary_request
from ctxladder.core.truncation import truncate_to_fit, truncate_tool_results
from ctxladder.core.view import (
    Checkpoint,
    Context,
    DropThinking,
    Edit,
    ExternalCompaction,
    RedactMessage,
    ReplacePrefix,
    Tier,
    TruncatePart,
)

# Truncating tool results suffices if it frees this fraction of what replacing the prefix would.
SUFFICIENT_TRUNCATION_FRACTION = 0.8
# A tool result of at most this size never counts as oversized.
MIN_OVERSIZED_TOKENS = 1000
# The checkpoint's target growth, as a fraction of the tokens that it newly replaces.
CHECKPOINT_GROWTH_FRACTION = 2 / 3
# Forced truncation aims at this fraction of the available tokens, because the token estimate is
# least accurate for very large texts.
TRUNCATION_TARGET_FRACTION = 0.85
# To fit long user messages, the checkpoint may shrink to this fraction of the available tokens.
MIN_CHECKPOINT_FRACTION = 0.1


class Cause(StrEnum):
    """Why a compaction ran. The values are stored, and appear in reports and metrics."""

    TRIGGER = "trigger"  # the mode's trigger was reached
    CEILING = "ceiling"  # the request exceeded the hard limit, in a mode with a soft trigger
    MANUAL = "manual"  # the caller requested it
    OVERFLOW = "overflow"  # the provider rejected the request as too long
    FORGET = "forget"  # a message was forgotten, or the checkpoint needed rebuilding
    EXTERNAL_COMPACTION = "handover"  # the host had compacted beyond the stored cut
    THINKING = "thinking"  # the provider rejected thinking signed for an older prefix


@dataclass(frozen=True)
class SummaryStatus:
    """The status of a requested summary of the start of the newest round.

    Attributes:
        is_pending: Whether the summarizer is still running.
        tier: The result, or None if the summary is pending or has failed.
        is_stale: Whether the summarized messages have changed since the request.
    """

    is_pending: bool
    tier: Tier | None = None
    is_stale: bool = False


@dataclass(frozen=True)
class PlannerInput:
    """Everything that a plan depends on.

    Attributes:
        get_extraction_state: Called lazily, because most plans render no text.
        get_formatter: Called lazily, for the same reason.
        thinking_rule: The provider's requirement for signed thinking.
        requires_alternation: Whether the model may reject a user message that follows no reply.
        forced_cause: If set, act on this cause regardless of pressure.
        already_compacted: Whether a compaction has already run for this same request.
        summary_status: The status of the latest summary request, if there is one.
        can_summarize: Whether a summarizer is available.
        has_mutable_suffix: Whether this client rewrites the last messages of its requests.
        wait_for_summary: Whether to wait for a summary instead of deferring the compaction.
        external_compaction: A compaction that the host has already applied.
        is_cache_expired: Whether the prompt cache has expired, in which case a summary call
            would pay the uncached rate for its whole input.
        focus: What the summary of this compaction must keep.
    """

    context: Context
    budget: Budget
    settings: Settings
    get_extraction_state: Callable[[], ExtractionState]
    get_formatter: Callable[[], PromptFormatter]
    pins: Sequence[Pin] = ()
    thinking_rule: ThinkingRule = ThinkingRule.PREFIX_BOUND
    requires_alternation: bool = False
    limits: RequestLimits = NO_LIMITS
    forced_cause: Cause | None = None
    already_compacted: bool = False
    summary_status: SummaryStatus | None = None
    can_summarize: bool = False
    has_mutable_suffix: bool = False
    wait_for_summary: bool = False
    external_compaction: ExternalCompaction | None = None
    is_cache_expired: bool = False
    focus: str = ""


@dataclass(frozen=True)
class Plan:
    """The planner's decision for one step.

    The caller applies `edits`, then submits `summary_request`. If `must_wait` is set, it waits
    for the summary and plans again. `cause` is None if no compaction was due.
    """

    cause: Cause | None = None
    edits: tuple[Edit, ...] = ()
    summary_request: SummaryRequest | None = None
    must_wait: bool = False


def make_plan(planner_input: PlannerInput) -> Plan:
    """Return the plan for `planner_input`. Performs no I/O and calls no model."""
    return _Planner(planner_input, planner_input.context, planner_input.summary_status).build_plan()


@dataclass
class _Planner:
    """The mutable state of one `make_plan` call. `context` always has `edits` applied."""

    inputs: PlannerInput
    context: Context
    summary_status: SummaryStatus | None  # set to None once it has been consumed
    edits: list[Edit] = field(default_factory=list)
    summary_cut: int = 0  # the cut of a compaction that needs a summary first, or 0
    must_wait: bool = False

    def build_plan(self) -> Plan:
        sync_cause = (
            Cause.EXTERNAL_COMPACTION if self._apply_external_compaction() else Cause.FORGET
        )
        self._redact_forgotten()
        if self.inputs.limits.is_exceeded_by(self.context):
            sync_cause = sync_cause if self.edits else Cause.OVERFLOW
            self._apply_edits(self.inputs.limits.plan_media_removal(self.context, self.formatter))
            if not self.inputs.forced_cause and self.inputs.limits.find_image_cut(self.context):
                self.inputs = dataclasses.replace(self.inputs, forced_cause=Cause.OVERFLOW)
        has_sync_edits, cause = bool(self.edits), self._determine_cause()
        if cause is Cause.THINKING:
            self._apply_edits([DropThinking(len(self.context.log))])
        if cause:
            self._run_compaction()
        if cause and not self.must_wait and self._compute_pressure() is Pressure.HARD:
            self._enforce_hard_limit()
        if (
            cause
            and not self.must_wait
            and (cut := self.inputs.limits.find_image_cut(self.context))
        ):
            max_tokens = self.inputs.budget.checkpoint_tokens
            self._apply_edits([self._build_replacement(cut, None, max_tokens)])
        self._apply_edits(plan_citation_drop(self.inputs.context, self.edits))
        self._apply_edits(plan_thinking_drop(self.context, self.edits, self.inputs.thinking_rule))
        if self.summary_cut:
            summary_request = self._build_summary_request(self.summary_cut)
            if self.must_wait and not summary_request:  # the later edits made it impossible
                return make_plan(dataclasses.replace(self.inputs, can_summarize=False))
        else:
            summary_request = self._build_early_summary_request()
        cause = cause or (sync_cause if has_sync_edits else None)
        return Plan(cause, tuple(self.edits), summary_request, self.must_wait)

    def _apply_external_compaction(self) -> bool:
        """Advance the cut to the host's cut, and return whether it moved.

        The host's tiers go into an unrendered checkpoint, which `_redact_forgotten` then renders.
        If they end before that cut, a tier is extracted for the remaining messages.
        """
        external = self.inputs.external_compaction
        if not external or external.cut <= self.context.view.cut:
            return False
        tiers = external.tiers
        if tiers and self.context.view.cut < tiers[0].stop <= external.cut:
            self._apply_edits([ReplacePrefix(tiers[0].stop, Checkpoint.create_unrendered(tiers))])
        if self.context.view.cut < external.cut:
            max_tokens = self.inputs.budget.checkpoint_tokens
            self._apply_edits([self._build_replacement(external.cut, None, max_tokens)])
        return True

    def _redact_forgotten(self) -> None:
        """Redact newly forgotten messages, and rebuild the checkpoint if it is unrendered."""
        view = self.context.view
        self._apply_edits([RedactMessage(index) for index in self.context.unredacted_indexes])
        if view.checkpoint and not view.checkpoint.sections:
            max_tokens = self.inputs.budget.checkpoint_tokens
            self._apply_edits([self._build_replacement(view.cut, None, max_tokens)])

    @cached_property
    def formatter(self) -> PromptFormatter:
        return self.inputs.get_formatter()

    def _apply_edits(self, edits: Sequence[Edit]) -> None:
        self.edits += edits
        before, self.context = self.context, self.context.apply_edits(edits)
        if any(isinstance(edit, ReplacePrefix) for edit in edits):
            self._apply_edits(plan_call_omissions(before, self.context))

    def _compute_pressure(self) -> Pressure:
        cut = self.context.view.cut
        if 0 < cut < len(self.context.log) and cuts.is_tool_response(self.context, cut):
            # A fallback cut at the end of the log removed a call whose result has now arrived.
            return Pressure.HARD
        return self.inputs.budget.compute_pressure(self.context)

    def _determine_cause(self) -> Cause | None:
        """Return why a compaction is due, or None if none is."""
        inputs, pressure = self.inputs, self._compute_pressure()
        if inputs.forced_cause or not inputs.settings.auto:
            return inputs.forced_cause
        if pressure is Pressure.HARD:
            return Cause.TRIGGER if inputs.budget.round_limit_tokens is None else Cause.CEILING
        return Cause.TRIGGER if pressure is Pressure.SOFT and not inputs.already_compacted else None

    def _run_compaction(self) -> None:
        """Run up to `max_rounds` passes, until pressure is below SOFT or a summary is needed."""
        is_forced = self.inputs.forced_cause not in (None, Cause.THINKING)
        for _ in range(self.inputs.settings.max_rounds):
            pressure = Pressure.HARD if is_forced else self._compute_pressure()
            edit_count = len(self.edits)
            if pressure >= Pressure.SOFT:
                self._run_pass(pressure, is_forced)
            if len(self.edits) == edit_count or self.must_wait:
                return
            is_forced = False

    def _run_pass(self, pressure: Pressure, is_forced: bool) -> None:
        """Take the first applicable action.

        In order: defer to a pending summary, apply a finished summary, truncate tool results,
        request a summary, or replace the prefix using an extracted tier.
        """
        inputs = self.inputs
        is_urgent = pressure is Pressure.HARD or inputs.wait_for_summary
        if self.summary_status and self.summary_status.is_pending and not inputs.is_cache_expired:
            self.must_wait = is_urgent
            return
        status, self.summary_status = self.summary_status, None
        if status and status.tier and self._try_apply_summary(status.tier):
            return
        truncations, cut = self._choose_truncations_and_cut(is_forced)
        if truncations and not is_forced and self._is_truncation_sufficient(truncations, cut):
            self._apply_edits(truncations)
        elif cut and self._should_replace_prefix(cut, pressure):
            skip_summary = (
                status or (inputs.summary_status and is_urgent) or inputs.is_cache_expired
            )
            if inputs.can_summarize and not skip_summary and self._try_fit_summary(cut, is_urgent):
                self.summary_cut, self.must_wait = cut, is_urgent
            else:
                self._try_replace_prefix(cut, None, truncations)

    def _choose_truncations_and_cut(self, is_forced: bool) -> tuple[list[TruncatePart], int | None]:
        """Return the tool result truncations, and the cut to use once they are applied."""
        context, budget = self.context, self.inputs.budget
        truncations = self._plan_result_truncations()
        tail_tokens = (
            min(budget.tail_tokens, context.round_tokens // 3) if is_forced else budget.tail_tokens
        )
        max_step_tokens = budget.available_tokens - budget.checkpoint_tokens
        truncated = context.apply_edits(truncations)
        cut = self._choose_min_tail_cut(truncated)
        return truncations, cut or cuts.choose_cut(truncated, tail_tokens, max_step_tokens)

    def _plan_result_truncations(self) -> list[TruncatePart]:
        """Return edits that truncate the oversized, unpinned tool results the model has seen."""
        threshold_tokens = max(self.inputs.budget.margin_tokens // 2, MIN_OVERSIZED_TOKENS)
        pinned_indexes = {pin.position for pin in self.inputs.pins}
        stop = cuts.find_last_reply_index(self.context)
        truncations = truncate_tool_results(self.context, stop, threshold_tokens, self.formatter)
        return [edit for edit in truncations if edit.index not in pinned_indexes]

    def _requires_min_tail(self) -> bool:
        """Return whether `tail_tokens` is a minimum. It never is if forced or at HARD pressure."""
        inputs = self.inputs
        return (
            inputs.budget.tail_is_minimum
            and not inputs.forced_cause
            and self._compute_pressure() < Pressure.HARD
        )

    def _choose_min_tail_cut(self, context: Context) -> int | None:
        """Return a cut that leaves the minimum tail, or None if none is required or possible."""
        if not self._requires_min_tail():
            return None
        return cuts.choose_cut_with_min_tail(context, self.inputs.budget.tail_tokens)

    def _is_truncation_sufficient(
        self, truncations: Sequence[TruncatePart], cut: int | None
    ) -> bool:
        """Return whether `truncations` alone free enough tokens to leave the prefix in place."""
        context, budget = self.context, self.inputs.budget
        truncated = context.apply_edits(truncations)
        freed_tokens = context.tokens - truncated.tokens
        replaceable_tokens = context.round_tokens - budget.tail_tokens if cut else 0
        return (
            freed_tokens >= SUFFICIENT_TRUNCATION_FRACTION * replaceable_tokens
            and budget.compute_pressure(truncated) < Pressure.SOFT
        )

    def _should_replace_prefix(self, cut: int, pressure: Pressure) -> bool:
        """Return whether the messages before `cut` are large enough to justify a compaction."""
        span_tokens = self.context.count_tokens_before(cut)
        if span_tokens < self.inputs.settings.min_compaction_tokens:
            return False
        # If one large step is most of the round, defer: the next step can replace it as well.
        return pressure is Pressure.HARD or span_tokens >= self.context.round_tokens // 3

    def _try_apply_summary(self, tier: Tier) -> bool:
        """Replace the prefix using the model's `tier`, and return whether that succeeded.

        The cut is the latest legal one up to `tier.stop` that keeps the minimum tail, or else
        the last reply.
        """
        min_tail_cut = self._choose_min_tail_cut(self.context)
        # An oversized tool result may be the reason that no cut leaves a tail of the right size.
        lacks_min_tail_cut = self._requires_min_tail() and not min_tail_cut
        should_truncate = lacks_min_tail_cut or self.inputs.forced_cause
        truncations = self._plan_result_truncations() if should_truncate else []
        min_tail_cut = min_tail_cut or self._choose_min_tail_cut(
            self.context.apply_edits(truncations)
        )
        max_cut = min(tier.stop, min_tail_cut or cuts.find_last_reply_index(self.context))
        cut = max(
            (index for index in cuts.find_legal_cuts(self.context) if index <= max_cut), default=0
        )
        return bool(cut) and self._try_replace_prefix(cut, replace(tier, stop=cut), truncations)

    def _try_replace_prefix(
        self, cut: int, tier: Tier | None, truncations: Sequence[TruncatePart]
    ) -> bool:
        """Replace the messages before `cut` if that shrinks the context, and return whether it did.

        On success, the `truncations` in the tail are applied too.
        """
        context = self.context
        replacement = self._build_replacement(cut, tier, self.inputs.budget.checkpoint_tokens)
        if context.apply_edits([replacement]).tokens >= context.tokens:
            return False
        self._apply_edits([*(edit for edit in truncations if edit.index >= cut), replacement])
        return True

    def _build_replacement(self, cut: int, tier: Tier | None, max_tokens: int) -> ReplacePrefix:
        """Return the edit that replaces the messages before `cut` with a new checkpoint.

        The checkpoint has at most `max_tokens`. If `tier` is None, its new tier is extracted.
        """
        inputs, context = self.inputs, self.context
        builder = CheckpointBuilder(
            context,
            inputs.get_extraction_state(),
            inputs.budget,
            inputs.settings,
            self.formatter,
            inputs.pins,
            inputs.focus,
        )
        max_search_tokens = inputs.budget.checkpoint_tokens // 2
        retained = find_retained_indexes(context, cut, inputs.thinking_rule, max_search_tokens)
        # Anthropic would merge a user message into a retained tool result, so it starts no turn.
        separates_turns = bool(retained) and (
            inputs.thinking_rule is ThinkingRule.REQUIRED_AT_TURN_START
        )
        alternates = inputs.requires_alternation or separates_turns
        separated = find_separated_indexes(context.log, cut, retained, alternates)
        span_tokens = context.count_tokens_before(cut)
        growth_tokens = int(span_tokens * CHECKPOINT_GROWTH_FRACTION)
        target_tokens = context.checkpoint_tokens + growth_tokens if span_tokens else max_tokens
        return ReplacePrefix(
            cut, builder.build_checkpoint(cut, tier, max_tokens, target_tokens), retained, separated
        )

    def _build_summary_request(self, cut: int) -> SummaryRequest | None:
        inputs = self.inputs
        return build_summary_request(
            self.context, cut, inputs.budget, inputs.settings, self.formatter, inputs.focus
        )

    def _try_fit_summary(self, cut: int, is_urgent: bool) -> bool:
        """Return whether a summary request can be built for the messages before `cut`.

        If `is_urgent` and the span is too long for one request, first replace its start using an
        extracted tier, so that the model summarizes only the rest.
        """
        if is_urgent and not self._build_summary_request(cut):
            budget, context = self.inputs.budget, self.context
            tail_tokens = (
                context.round_tokens
                - context.count_tokens_before(cut)
                + budget.available_tokens // 3
            )
            if (earlier_cut := cuts.choose_cut(context, tail_tokens, 0)) and earlier_cut < cut:
                self._try_replace_prefix(earlier_cut, None, [])
        return self._build_summary_request(cut) is not None

    def _build_early_summary_request(self) -> SummaryRequest | None:
        """Return a summary request if the context is within `tail_tokens` of the trigger.

        The messages that arrive while the summarizer runs then become the tail.
        """
        inputs, log = self.inputs, self.context.log
        if self.summary_status and not self.summary_status.is_stale:
            return None
        if (
            not inputs.can_summarize
            or inputs.wait_for_summary
            or inputs.is_cache_expired
            or not inputs.settings.auto
        ):
            return None
        if not log or log[-1].role is Role.ASSISTANT:
            return None
        if self._compute_pressure() is not Pressure.NEAR:
            return None
        cut = cuts.find_last_reply_index(self.context) if inputs.has_mutable_suffix else len(log)
        return self._build_summary_request(cut)

    def _enforce_hard_limit(self) -> None:
        """Escalate until the context fits.

        In order: replace all but the tail, shrink the checkpoint, truncate message parts, cut at
        the last legal index inside the log, and finally replace the whole log.
        """
        budget = self.inputs.budget
        target_tokens = int(budget.available_tokens * TRUNCATION_TARGET_FRACTION)
        if cut := cuts.choose_cut(
            self.context, budget.tail_tokens, budget.available_tokens - budget.checkpoint_tokens
        ):
            self._try_replace_prefix(cut, None, [])
        self._shrink_checkpoint()
        if self._compute_pressure() is not Pressure.HARD:
            return
        truncations = truncate_to_fit(self.context, target_tokens, self.formatter)
        untruncated, edit_count = self.context, len(self.edits)
        self._apply_edits(truncations)
        for cut in cuts.find_legal_cuts(untruncated)[-2:]:
            if self._compute_pressure() is Pressure.HARD:
                self.context, self.edits = untruncated, self.edits[:edit_count]
                self._apply_edits([self._build_replacement(cut, None, budget.checkpoint_tokens)])
                if self.context.tokens > budget.available_tokens:
                    self._apply_edits(truncate_to_fit(self.context, target_tokens, self.formatter))

    def _shrink_checkpoint(self) -> None:
        """Rebuild a checkpoint that exceeds its budget, or that displaces long user text."""
        context, budget = self.context, self.inputs.budget
        user_tokens = sum(
            tokens
            for index, tokens in context.tokens_by_index.items()
            if context.log[index].has_user_text
        )
        max_tokens = budget.checkpoint_tokens
        remaining_tokens = budget.available_tokens - context.round_tokens
        is_mostly_user_text = user_tokens > context.round_tokens / 2
        if (
            is_mostly_user_text
            and remaining_tokens >= budget.available_tokens * MIN_CHECKPOINT_FRACTION
        ):
            max_tokens = min(max_tokens, remaining_tokens)
        if context.checkpoint_tokens > max_tokens:
            self._apply_edits([self._build_replacement(context.view.cut, None, max_tokens)])
