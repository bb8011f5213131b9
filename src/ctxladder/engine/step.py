"""One step: sync the history, archive it, plan, store the plan, and only then return a request.

A step never blocks on a summary. `begin_step` returns a `PendingStep` instead, and the caller
waits for its future in whatever way suits it before calling `finish_step`.
"""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from msgspec import structs

from ctxladder.archive.base import ConflictError
from ctxladder.core.budget_calculator import (
    BudgetCalculator,
    Calibration,
    ErrorKind,
    RecoverableError,
)
from ctxladder.core.cuts import plan_thinking_drop
from ctxladder.core.errors import ArchiveError, ArchiveUnavailableError, NoRoomError
from ctxladder.core.extraction.instructions import list_incomplete_instructions
from ctxladder.core.localization import Notice, PromptFormatter, detect_conversation_language
from ctxladder.core.messages import format_reference
from ctxladder.core.pins import Pin, remove_unpinned_text
from ctxladder.core.planner import Cause, Plan, PlannerInput, SummaryStatus, make_plan
from ctxladder.core.redaction import redact_tiers
from ctxladder.core.report import (
    CompactionReport,
    build_compaction_report,
    explain_compaction,
    explain_no_compaction,
)
from ctxladder.core.retention import count_unloaded_tools, plan_citation_drop
from ctxladder.core.roles import assign_placement
from ctxladder.core.settings import Settings
from ctxladder.core.view import Context, ExternalCompaction, RedactMessage, View
from ctxladder.engine import measurement
from ctxladder.engine.handles import create_handle
from ctxladder.engine.insertions import plan_insertions, reserve_recall_tokens
from ctxladder.engine.render import render_messages
from ctxladder.engine.request import OmissionError, Request, RequestParser, parse_conversation
from ctxladder.engine.state import SessionState
from ctxladder.engine.step_types import StepInput, StepResult
from ctxladder.engine.summaries import CircuitBreaker, Summarizer, SummaryScheduler
from ctxladder.formats.chat import render_message
from ctxladder.formats.json_values import Json, dump_json
from ctxladder.formats.provider_errors import read_recoverable_error
from ctxladder.formats.roles import requires_alternation

MAX_CONSECUTIVE_RECOVERIES = 3
MAX_NOTICE_REFERENCES = 5
MAX_WAITS = 3  # for summaries in one step; after that, the tier is extracted

# The other kinds set `RequestLimits`, which the planner enforces at every step.
_FORCED_CAUSES = {
    ErrorKind.CONTEXT_OVERFLOW: Cause.OVERFLOW,
    ErrorKind.SIGNED_THINKING: Cause.THINKING,
}

_T = TypeVar("_T")


@dataclass(frozen=True)
class PendingStep:
    """A step that needs a summary. Wait for `future`, for at most `timeout_seconds`."""

    future: Future[None]
    timeout_seconds: float
    resume: Callable[[], "StepResult | PendingStep"] = field(repr=False)


@dataclass
class _Step:
    """What stays the same when a step starts again after a conflict."""

    input: StepInput
    request: Request
    summarizer: Summarizer | None
    error: RecoverableError | None = None  # with which the provider refused the previous request
    waited_seconds: float = 0.0
    wait_count: int = 0

    @property
    def forced_cause(self) -> Cause | None:
        if self.error:
            return _FORCED_CAUSES.get(self.error.kind)
        options = self.input.options
        return Cause.MANUAL if options.compact or options.focus else None


@dataclass
class _Attempt:
    """One attempt at a step, based on one revision of the session."""

    step: _Step
    before: Context  # under the stored view
    after: Context  # under the edits so far
    calculator: BudgetCalculator
    notices: list[Notice]
    pins: list[Pin] = field(default_factory=list)
    plan: Plan = field(default_factory=Plan)
    planner_input: PlannerInput | None = None  # None while no limit is known
    report: CompactionReport | None = None
    reason: Notice | None = None


class Engine:
    """Runs the steps of one session. The caller serializes its calls."""

    def __init__(
        self,
        settings: Settings,
        state: SessionState,
        breaker: CircuitBreaker,
        default_model: str,
        has_handles: bool,
    ) -> None:
        self.state = state
        self.scheduler = SummaryScheduler(settings, breaker, state)
        self._settings = settings
        self._default_model = default_model
        self._has_handles = has_handles and settings.archive_recall
        settings_text = f"{settings!r}{self._has_handles}"
        self._settings_hash = hashlib.sha256(settings_text.encode()).digest()[:8]
        self._request_parser = RequestParser(default_model)
        self._error: RecoverableError | None = None  # for the next step to recover from
        self._recovery_count = 0
        self._last_usage: measurement.Usage | None = None

    def begin_step(self, step_input: StepInput) -> StepResult | PendingStep:
        step = self._create_step(step_input)
        step.error = self._error
        return self._run_phase(step, partial(self._attempt_step, step))

    def finish_step(self, pending: PendingStep) -> StepResult | PendingStep:
        """Continue after the wait. If the session has changed meanwhile, the step starts again."""
        return pending.resume()

    def record_error(self, error: object) -> bool:
        """Make the next step recover from a provider's error. Return False if it cannot."""
        recoverable = read_recoverable_error(error)
        if not recoverable or self._recovery_count >= MAX_CONSECUTIVE_RECOVERIES:
            return False
        if not self._settings.auto and not recoverable.is_thinking_error:
            return False
        self._error = recoverable
        return True

    def measure_request(self, step_input: StepInput) -> tuple[StepResult, Context]:
        """Measure a request under the stored view, without compacting or archiving."""
        step = self._create_step(step_input)
        context, calculator = _retry_on_conflict(partial(self._preview_deletions, step))
        calculator = measurement.add_forecast(
            calculator, step.request, context, bool(step.summarizer)
        )
        return _build_result({}, calculator, context, []), context

    def archive_messages(self, step_input: StepInput, may_append: bool) -> None:
        """Archive a whole history; or with `may_append`, perhaps only the next messages."""
        step, state = self._create_step(step_input), self.state

        def attempt_archiving() -> None:
            deletion_count = state.deletion_count
            if not (may_append and state.append_messages(step.request)):
                self._sync_request(step)
                state.save_messages(state.record.calibration)
            if state.deletion_count != deletion_count:
                self.scheduler.cancel_task()

        _retry_on_conflict(attempt_archiving)

    def redact_request(self, step_input: StepInput) -> Json | None:
        """Return the whole history without what is forgotten, or None if nothing is."""
        request = self._create_step(step_input).request
        redacted = _retry_on_conflict(partial(self._redact_history, request))
        return redacted and {**step_input.body, **_build_body(request, None, redacted[1])}

    def evict_messages(self) -> None:
        self.state.evict_messages()
        self._request_parser = RequestParser(self._default_model)

    def close(self) -> None:
        self.scheduler.cancel_task()
        self.state.extraction_cache.stop_prefetch()

    # The phases of a step, in order.

    def _create_step(self, step_input: StepInput) -> _Step:
        options = step_input.options
        request = self._request_parser.parse_request(
            step_input.body, options.window_tokens, options.has_immutable_messages
        )
        summarizer = step_input.summarizer if self._settings.model_summaries else None
        return _Step(step_input, request, summarizer)

    def _run_phase(
        self, step: _Step, phase: Callable[[], StepResult | PendingStep]
    ) -> StepResult | PendingStep:
        """Run `phase`, and after a conflict the whole step again."""
        is_over = True
        try:
            try:
                outcome = phase()
            except ConflictError:
                outcome = _retry_on_conflict(partial(self._attempt_step, step))
            is_over = isinstance(outcome, StepResult)
            return outcome
        except OmissionError:
            is_over = False  # the host repeats this step
            raise
        finally:
            if is_over:
                self._recovery_count = self._recovery_count + 1 if step.error else 0
                self._error, self._last_usage = None, step.input.usage

    def _attempt_step(self, step: _Step) -> StepResult | PendingStep:
        try:
            attempt = self._measure_history(step)
        except ArchiveError as error:
            return self._pass_through(step, error)
        try:
            self._archive_history(attempt)
            self._plan_edits(attempt)
        except ArchiveError as error:
            return self._skip_edits(attempt, error)
        return (
            self._suspend_step(attempt) if attempt.plan.must_wait else self._complete_step(attempt)
        )

    def _measure_history(self, step: _Step) -> _Attempt:
        context, usage = self._sync_request(step), step.input.usage
        if usage and usage.message_count is not None and usage == self._last_usage:
            usage = None  # a host may pass its latest usage at every step
        external = step.input.options.external_compaction
        if external and external.cut > context.view.cut:
            usage = None  # it may be for the host's compacted request, which this view is not
        calculator = measurement.calibrate_calculator(
            self._create_calculator(step.request), self.state, context, usage, step.error
        )
        calculator = measurement.add_forecast(
            calculator, step.request, context, bool(step.summarizer)
        )
        return _Attempt(step, context, context, calculator, calculator.list_notices())

    def _archive_history(self, attempt: _Attempt) -> None:
        state, log = self.state, self.state.log
        if state.redactor.has_deletions:
            new_messages = enumerate(log[log.stored_count :], log.stored_count)
            indexes = [index for index, m in new_messages if m.forgotten or m.original_digest]
            if references := ", ".join(map(format_reference, indexes[-MAX_NOTICE_REFERENCES:])):
                attempt.notices.append(
                    Notice.from_template("forgotten_resent", references=references)
                )
        state.save_messages(attempt.calculator.calibration)
        attempt.calculator = measurement.add_cache_expiry(
            attempt.calculator, state, attempt.step.request, attempt.before
        )

    def _plan_edits(self, attempt: _Attempt) -> None:
        step, calculator, state = attempt.step, attempt.calculator, self.state
        options, forced_cause = step.input.options, step.forced_cause
        attempt.pins = state.list_pins()
        context = attempt.after = remove_unpinned_text(attempt.before, attempt.pins)
        external = options.external_compaction
        if external and external.cut <= context.view.cut:
            external = None
        limits = calculator.calibration.limits
        is_forced = bool(
            forced_cause or context.is_stale or external or limits.is_exceeded_by(context)
        )
        if not (budget := calculator.resolve_budget(context, is_forced)):
            return
        is_cache_expired = bool(calculator.forecast and calculator.forecast.expired_idle_seconds)
        budget = limits.restrict_budget(budget, context)
        get_formatter = partial(self._create_formatter, step)
        attempt.planner_input = PlannerInput(
            context,
            reserve_recall_tokens(state, context, budget, self._settings, get_formatter),
            calculator.effective_settings,
            state.extraction_cache.acquire_state,
            get_formatter,
            attempt.pins,
            thinking_rule=step.request.envelope.thinking,
            requires_alternation=requires_alternation(step.request.envelope.model),
            limits=limits,
            forced_cause=forced_cause,
            already_compacted=options.is_auxiliary or self._has_plan_for(step),
            summary_status=self._get_summary_status(attempt.step, context),
            can_summarize=bool(step.summarizer) and self.scheduler.is_available,
            has_mutable_suffix=self.scheduler.has_mutable_suffix,
            wait_for_summary=options.wait,
            external_compaction=external and self._redact_compaction(external),
            is_cache_expired=is_cache_expired and forced_cause is None,
            focus=options.focus,
        )
        attempt.plan = make_plan(attempt.planner_input)
        if attempt.plan.must_wait and step.wait_count >= MAX_WAITS:
            attempt.plan = make_plan(
                replace(attempt.planner_input, summary_status=None, can_summarize=False)
            )
        attempt.after = context.apply_edits(attempt.plan.edits)

    def _suspend_step(self, attempt: _Attempt) -> PendingStep:
        self._start_summary(attempt)
        task, timeout_seconds = self.scheduler.task, self._settings.summary_wait_seconds
        step, sync_count, started_at = attempt.step, self.state.sync_count, time.monotonic()

        def resume_step() -> StepResult | PendingStep:
            step.waited_seconds += time.monotonic() - started_at
            step.wait_count += 1
            if task:
                task.time_out(timeout_seconds)
            return self._run_phase(step, partial(self._replan_edits, attempt, sync_count))

        future = task.completion if task else _create_done_future()
        return PendingStep(future, timeout_seconds, resume_step)

    def _replan_edits(self, attempt: _Attempt, sync_count: int) -> StepResult:
        assert attempt.planner_input, "only a plan makes a step wait"
        first_plan, context = attempt.plan, attempt.after
        try:
            if not self.state.is_current(sync_count):
                raise ConflictError("the session changed while the step was waiting")
            status = self._get_summary_status(attempt.step, context)
            plan = make_plan(
                replace(
                    attempt.planner_input,
                    context=context,
                    forced_cause=first_plan.cause,
                    summary_status=status,
                )
            )
        except ArchiveError as error:
            raise ConflictError("the archive failed while the step was waiting") from error
        if plan.must_wait:
            raise ConflictError("another process abandoned or replaced the awaited summary")
        attempt.plan = replace(plan, edits=first_plan.edits + plan.edits)
        attempt.after = context.apply_edits(plan.edits)
        return self._complete_step(attempt)

    def _complete_step(self, attempt: _Attempt) -> StepResult:
        calculator = attempt.calculator
        is_for_size = attempt.plan.cause not in (None, Cause.FORGET, Cause.EXTERNAL_COMPACTION)
        if is_for_size and not calculator.fits_budget(attempt.after):
            raise NoRoomError(calculator.build_no_room_notice())
        try:
            self._store_edits(attempt)
        except ArchiveError as error:
            return self._skip_edits(attempt, error)
        try:
            self._insert_messages(attempt)
        except ArchiveError as error:
            attempt.notices.append(Notice.from_template("not_recalled", error=str(error)))
        self._start_summary(attempt)
        return self._render_result(attempt)

    def _store_edits(self, attempt: _Attempt) -> None:
        step, plan, calculator = attempt.step, attempt.plan, attempt.calculator
        before, after = attempt.before, attempt.after
        if not (plan.cause and plan.edits) or plan.cause is Cause.FORGET:  # not a compaction
            if after is not before or self.state.has_stale_aliases:
                self.state.save_plan(after, self._compute_policy_hash(step), None)
            return
        sizes = calculator.count_request_tokens(before), calculator.count_request_tokens(after)
        reason = explain_compaction(plan.cause, calculator, before)
        report = build_compaction_report(
            plan.cause, plan.edits, before, after, sizes, time.time(), step.waited_seconds, reason
        )
        notices = self._list_compaction_notices(attempt, report)
        policy_hash = self._compute_policy_hash(step)
        if report.author == "model" and self.scheduler.policy_hash != policy_hash:
            policy_hash += self.scheduler.policy_hash  # the summary saw another fixed prompt
        self.state.save_plan(after, policy_hash, report)
        attempt.report, attempt.reason = report, reason
        attempt.notices += notices

    def _insert_messages(self, attempt: _Attempt) -> None:
        """Insert new pins and recalled excerpts, then remove the temporary pins that are shown."""
        state, pins = self.state, attempt.pins
        get_formatter = partial(self._create_formatter, attempt.step)
        if insertions := plan_insertions(
            state, attempt.after, attempt.calculator, pins, get_formatter
        ):
            alternates = requires_alternation(attempt.step.request.envelope.model)
            notes = [assign_placement(note, attempt.after, alternates) for note in insertions]
            context = attempt.after.apply_edits(notes)
            state.save_plan(context, self._compute_policy_hash(attempt.step), None)
            attempt.after = context
        for pin in pins if attempt.step.input.options.is_sent else ():
            if pin.is_temporary and pin.id in attempt.after.view.pin_ids:
                state.archive.remove_pin(state.record.id, pin.id)

    def _render_result(self, attempt: _Attempt) -> StepResult:
        step, context, calculator = attempt.step, attempt.after, attempt.calculator
        if not calculator.fits_budget(context):
            attempt.notices.append(Notice.from_template("over_limit"))
        messages = []
        if step.input.options.include_messages:
            messages = render_messages(context, self.state.history, step.request.messages)
        self.state.extraction_cache.start_prefetch(self.state.log, context.view.cut)
        if attempt.plan.edits:
            calculator = measurement.add_forecast(
                calculator, step.request, context, bool(step.summarizer)
            )
        body = {**step.input.body, **_build_body(step.request, calculator, messages)}
        result = _build_result(
            body, calculator, context, attempt.notices, attempt.report, attempt.reason
        )
        log = self.state.log
        if step.input.options.include_handle and log.stored_count:
            with suppress(ArchiveError):
                head_hash = log.prefix_hashes[log.stored_count - 1]
                handle = create_handle(self.state.archive, self.state.identity.name, head_hash)
                return replace(result, handle=handle)
        return result

    # When the archive fails, nothing may leave the context, and nothing forgotten may be sent.

    def _skip_edits(self, attempt: _Attempt, error: ArchiveError) -> StepResult:
        """Send the request under the stored view, because the archive cannot be written."""
        if attempt.before.is_stale:
            return self._pass_through(attempt.step, error)
        if not attempt.calculator.fits_budget(attempt.before):
            raise error
        attempt.after = attempt.before
        attempt.notices.append(Notice.from_template("unarchived", error=str(error)))
        return self._render_result(attempt)

    def _pass_through(self, step: _Step, error: ArchiveError) -> StepResult:
        """Send the request without any stored view, or raise `error` if it does not fit."""
        request = step.request
        if redacted := self._redact_history(request):
            context, messages = redacted
        elif request.omitted_prefix:
            raise OmissionError from error
        else:
            inputs = parse_conversation(request)
            context, messages = (
                Context(inputs, View()),
                [render_message(m, {}, False) for m in inputs],
            )
        calculator = measurement.create_calculator(self._settings, request, Calibration())
        if not calculator.fits_budget(context):
            raise error
        body = {**step.input.body, **_build_body(request, calculator, messages)}
        return _build_result(
            body, calculator, context, [Notice.from_template("unarchived", error=str(error))]
        )

    def _redact_history(self, request: Request) -> tuple[Context, list[Json]] | None:
        """Raises `ArchiveError` if something may be forgotten and the archive cannot say what."""
        state = SessionState(self.state.archive, self.state.identity)
        try:
            context = state.resolve_read_only(request)
        except ArchiveError as error:
            has_deletions = self.state.redactor.has_deletions or state.redactor.has_deletions
            if has_deletions or isinstance(error, ArchiveUnavailableError):
                raise
            return None
        if context is None:
            return None
        edits = [RedactMessage(index) for index in context.unredacted_indexes]
        context = context.apply_edits([*edits, *plan_citation_drop(context, edits)])
        context = context.apply_edits(plan_thinking_drop(context, edits, request.envelope.thinking))
        return context, render_messages(context, state.history, request.messages)

    # Helpers.

    def _sync_request(self, step: _Step) -> Context:
        deletion_count = self.state.deletion_count
        try:
            return self.state.sync_request(step.request, partial(self._compute_policy_hash, step))
        finally:
            if self.state.deletion_count != deletion_count:
                self.scheduler.cancel_task()  # its summary may quote what was deleted

    def _preview_deletions(self, step: _Step) -> tuple[Context, BudgetCalculator]:
        """Return the context once the next step has applied pending deletions and unpins."""
        context, pins = self._sync_request(step), self.state.list_pins()
        context, calculator = (
            remove_unpinned_text(context, pins),
            self._create_calculator(step.request),
        )
        if context.is_stale and (budget := calculator.resolve_budget(context, is_required=True)):
            settings = structs.replace(calculator.effective_settings, auto=False)
            get_state = self.state.extraction_cache.acquire_state
            get_formatter = partial(self._create_formatter, step)
            inputs = PlannerInput(context, budget, settings, get_state, get_formatter, pins)
            context = context.apply_edits(make_plan(inputs).edits)
        return context, calculator

    def _create_calculator(self, request: Request) -> BudgetCalculator:
        return measurement.create_calculator(self._settings, request, self.state.record.calibration)

    def _create_formatter(self, step: _Step) -> PromptFormatter:
        archive, log = self.state.archive, self.state.log

        def format_handle(index: int) -> str:
            return create_handle(archive, self.state.identity.name, log.prefix_hashes[index])

        language = detect_conversation_language(log.iterate_dialogue())
        has_references = self._settings.archive_recall
        handle_factory = format_handle if self._has_handles else None
        tool_prefix = step.input.options.archive_tool_prefix
        return PromptFormatter(language, has_references, handle_factory, tool_prefix)

    def _compute_policy_hash(self, step: _Step) -> bytes:
        """Hash the inputs of a plan other than its messages. A summary may quote any of them."""
        request, prompt_digest = step.request, b""
        if step.summarizer:
            prompt_digest = request.system_digest
            if self.state.identity.is_anonymous:  # only these sessions reuse others' plans
                fields_text = dump_json(request.envelope.make_summary_fields(1, 1, ""))
                prompt_digest += hashlib.sha256(fields_text.encode()).digest()[:16]
        window_tokens = measurement.resolve_window(self._settings, request)
        return b"%b%b%d" % (self._settings_hash, prompt_digest, window_tokens)

    def _has_plan_for(self, step: _Step) -> bool:
        """Return whether the stored view was made for this same request and these settings."""
        plan, hashes = self.state.plan, self.state.log.prefix_hashes
        if not plan or plan.request_hash != hashes[-1]:
            return False
        return plan.policy_hash.startswith(self._compute_policy_hash(step))

    def _get_summary_status(self, step: _Step, context: Context) -> SummaryStatus | None:
        return self.scheduler.get_status(context, step.input.options.focus, bool(step.summarizer))

    def _start_summary(self, attempt: _Attempt) -> None:
        step, summary_request = attempt.step, attempt.plan.summary_request
        if summary_request and step.summarizer:
            policy_hash = self._compute_policy_hash(step)
            self.scheduler.start_task(
                step.summarizer, summary_request, step.request, attempt.after, policy_hash
            )

    def _redact_compaction(self, external: ExternalCompaction) -> ExternalCompaction:
        """The host's log keeps the tiers that it was given before anything was forgotten."""
        log, fingerprints = self.state.log, self.state.redactor.fingerprints
        tiers = external.remove_dependent_tiers(log.forgotten_indexes).tiers
        if fingerprints:
            # An archived message no longer shows whether it was redacted, so assume it.
            tiers = redact_tiers(tiers, fingerprints, range(external.cut))
        return replace(external, tiers=tiers)

    def _list_compaction_notices(self, attempt: _Attempt, report: CompactionReport) -> list[Notice]:
        notices, max_bytes = (
            attempt.calculator.list_compaction_notices(),
            self._settings.archive_max_bytes,
        )
        was_extracted = report.author == "extraction" and attempt.step.summarizer
        if was_extracted and (notice := self.scheduler.explain_extraction()):
            notices.append(notice)
        for index in report.shortened:
            if attempt.after.log[index].has_user_text:
                notices.append(
                    Notice.from_template("words_shortened", reference=format_reference(index))
                )
        for name in sorted(
            _find_incomplete_names(attempt.after) - _find_incomplete_names(attempt.before)
        ):
            notices.append(Notice.from_template("instructions_shortened", name=name))
        if tool_count := count_unloaded_tools(attempt.before, attempt.after):
            notices.append(Notice.from_template("tools_unloaded", count=tool_count))
        if max_bytes and self.state.archive.measure_size() > max_bytes:
            notices.append(Notice.from_template("archive_large", most=max_bytes))
        return notices


def _find_incomplete_names(context: Context) -> set[str]:
    checkpoint = context.view.checkpoint
    return set(list_incomplete_instructions(checkpoint.text if checkpoint else ""))


def _retry_on_conflict(operation: Callable[[], _T]) -> _T:
    while True:
        with suppress(ConflictError):
            return operation()


def _create_done_future() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def _build_body(
    request: Request, calculator: BudgetCalculator | None, messages: list[Json]
) -> Json:
    fields = request.fields
    if calculator and calculator.lowers_reply_limit:
        fields = fields | request.envelope.make_reply_limit_overrides(calculator.reserve_tokens)
    return fields | {"messages": request.system_messages + messages}


def _build_result(
    body: Json,
    calculator: BudgetCalculator,
    context: Context,
    notices: list[Notice],
    report: CompactionReport | None = None,
    reason: Notice | None = None,
) -> StepResult:
    sizes = calculator.count_request_tokens(context), context.round_tokens
    reason = reason or explain_no_compaction(calculator, context)
    return StepResult(body, *sizes, calculator, context.view, tuple(notices), report, reason)
