"""Getting summaries from a model in the background: scheduling, retry and the circuit breaker."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Protocol

from ctxladder.archive.base import StoredSummary
from ctxladder.core.errors import ArchiveError, LadderError, SummaryError
from ctxladder.core.localization import Notice
from ctxladder.core.planner import SummaryStatus
from ctxladder.core.redaction import redact_tier
from ctxladder.core.settings import Settings
from ctxladder.core.summary import SourceTextLoader, SummaryRequest, parse_summary
from ctxladder.core.text import redact_credentials, truncate_to_line
from ctxladder.core.view import Context, Tier, View
from ctxladder.engine.log import MessageLog
from ctxladder.engine.render import render_prefix
from ctxladder.engine.request import OmissionError, Request
from ctxladder.engine.state import SessionState
from ctxladder.engine.summary_sharing import RemoteSummaryTask, SummaryLease
from ctxladder.formats.chat import read_message, render_message
from ctxladder.formats.json_values import Json, copy_json, dump_json, sanitize_json
from ctxladder.formats.provider_errors import read_recoverable_error
from ctxladder.formats.responses import read_reply
from ctxladder.formats.roles import append_user_turn

SUMMARY_TIMEOUT_SECONDS = 600
RETRY_DELAY_SECONDS = 0.5
FAILURE_THRESHOLD = 3
MIN_COOLDOWN_SECONDS, MAX_COOLDOWN_SECONDS = 120, 3600
CITATION_LOOKBACK = 1000  # compacted messages, so that validation does not grow with the history
_RETRYABLE_STATUS_CODES = (408, 409, 429)


@dataclass(frozen=True)
class SummaryCall:
    """One call to the model."""

    body: Json  # a private copy: the live request up to the cut, then the instruction
    request: SummaryRequest  # for a host that builds the messages from its own log


class Summarizer(Protocol):
    def submit_request(self, call: SummaryCall) -> Future[Any]:
        """Start `call` without blocking. Any thread may call this.

        The result is text, a message, or a provider's response. An exception is retried once,
        unless it is a non-retryable `SummaryError` or has a permanent HTTP `status_code`.
        """


def is_retryable_status(status_code: object) -> bool:
    if not isinstance(status_code, int):
        return True
    return status_code in _RETRYABLE_STATUS_CODES or status_code >= 500


class CircuitBreaker:
    """Opens after consecutive failures. Each further failure doubles the cooldown."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._failure_count = 0
        self._open_until = 0.0

    @property
    def is_open(self) -> bool:
        return self._failure_count >= FAILURE_THRESHOLD and self._clock() < self._open_until

    def record_result(self, is_success: bool) -> None:
        with self._lock:
            self._failure_count = 0 if is_success else self._failure_count + 1
            exponent = min(max(self._failure_count - FAILURE_THRESHOLD, 0), 10)
            cooldown_seconds = min(MIN_COOLDOWN_SECONDS * 2**exponent, MAX_COOLDOWN_SECONDS)
            self._open_until = self._clock() + cooldown_seconds


class SummaryTask:
    """One summary, with at most two calls. It holds no thread while a call is in flight."""

    def __init__(
        self,
        summarizer: Summarizer,
        breaker: CircuitBreaker,
        call: SummaryCall,
        load_source_texts: SourceTextLoader,
        lease: SummaryLease | None,
    ) -> None:
        self.start, self.cut, self.focus = call.request.start, call.request.cut, call.request.focus
        self.tier: Tier | None = None
        self.failure_reason = ""
        self.completion: Future[None] = Future()  # done on success, failure or cancellation
        self._summarizer = summarizer
        self._breaker = breaker
        self._load_source_texts: SourceTextLoader = load_source_texts
        self._deadline = time.monotonic() + SUMMARY_TIMEOUT_SECONDS
        self._lock = threading.Lock()
        self._lease = lease
        if lease:
            lease.renew_until(self._deadline)
        self._submit_call(call, can_retry=True)

    @property
    def is_done(self) -> bool:
        with self._lock:  # so that it is true once another process can see the result
            return self.completion.done()

    def check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            self.finish(None, f"no reply in {SUMMARY_TIMEOUT_SECONDS} s")

    def time_out(self, waited_seconds: float) -> None:
        """Fail the task, unless it has finished."""
        self.finish(None, f"no reply after waiting {waited_seconds:g} s")

    def finish(self, tier: Tier | None, failure_reason: str = "") -> None:
        """Without a tier or a reason this cancels: a call in flight runs on and is ignored."""
        with self._lock:
            if not self.completion.done():
                self.tier, self.failure_reason = tier, failure_reason
                self._load_source_texts = tuple  # releases the copy of the log
                if tier or failure_reason:
                    self._breaker.record_result(is_success=tier is not None)
                try:
                    if self._lease:
                        self._lease.release(tier, is_failure=bool(failure_reason))
                finally:
                    self.completion.set_result(None)

    def _submit_call(self, call: SummaryCall, can_retry: bool) -> None:
        def start_handler(response: Future[Any]) -> None:
            # Validation reads the archive, so it must not run on an event loop.
            arguments = response, call, can_retry
            threading.Thread(
                target=self._handle_response, args=arguments, name="ctxladder-summary", daemon=True
            ).start()

        try:
            response = self._summarizer.submit_request(replace(call, body=sanitize_json(call.body)))
        except Exception as error:  # a summarizer's failure never fails a step
            response = Future()
            response.set_exception(error)
        response.add_done_callback(start_handler)

    def _handle_response(self, response: Future[Any], call: SummaryCall, can_retry: bool) -> None:
        if self.completion.done():
            return
        try:
            reply = read_reply(_get_result(response))
            self.finish(parse_summary(reply, call.request, self._load_source_texts))
        except SummaryError as error:
            if can_retry and (next_call := self._prepare_retry(call, error)):
                self._submit_call(next_call, can_retry=False)
            else:
                self.finish(None, redact_credentials(str(error)))
        except Exception as error:  # a step may be waiting, so the task must finish
            self.finish(None, f"the reply could not be read: {type(error).__name__}")

    def _prepare_retry(self, call: SummaryCall, error: SummaryError) -> SummaryCall | None:
        recoverable = read_recoverable_error(error)
        if recoverable and recoverable.is_thinking_error:
            messages = list(map(_drop_thinking, call.body["messages"]))
            call = replace(call, body=call.body | {"messages": messages})
        elif error.is_retryable:
            with suppress(TimeoutError):
                self.completion.result(RETRY_DELAY_SECONDS)
        else:
            return None
        return None if self.completion.done() else call


class SummaryScheduler:
    """Runs at most one `SummaryTask` for a session, or follows that of another process."""

    def __init__(self, settings: Settings, breaker: CircuitBreaker, state: SessionState) -> None:
        """`breaker` may be shared by all the sessions that use the same endpoint and key."""
        self.task: SummaryTask | RemoteSummaryTask | None = None
        self.policy_hash = b""  # of the request that the task was started from
        self.has_mutable_suffix = False  # this client rewrites the end of its requests
        self._settings = settings
        self._breaker = breaker
        self._state = state
        self._staleness_breaker = CircuitBreaker()  # for a client that keeps editing its history
        self._last_hash = b""  # of the last message that the task summarizes
        self._stored_token: bytes | None = None  # of the archive's summary, when last read
        self._handled_token = b""  # of the last summary that this started or followed

    @property
    def is_available(self) -> bool:
        return not (self._breaker.is_open or self._staleness_breaker.is_open)

    def get_status(
        self, context: Context, focus: str, has_summarizer: bool
    ) -> SummaryStatus | None:
        """Return the status of the summary of the newest round, if any process has started one."""
        if self.task and self.task.start != context.view.cut:
            self._discard_task()
        if focus and self.task and self.task.focus != focus:
            self.cancel_task()  # that summary was requested without this focus
        if has_summarizer:
            self._sync_task(context.view.cut, may_follow=not focus)
        if not (task := self.task):
            return None
        if self._is_stale(task.cut):
            self.has_mutable_suffix = True
            return SummaryStatus(is_pending=False, is_stale=True)
        if not task.is_done:
            return SummaryStatus(is_pending=True)
        # The model also read the system prompt, which is never redacted.
        fingerprints = self._state.redactor.fingerprints
        return SummaryStatus(
            is_pending=False, tier=task.tier and redact_tier(task.tier, fingerprints)
        )

    def explain_extraction(self) -> Notice | None:
        """Return why a tier was extracted by code although there is a summarizer."""
        if self.task and self.task.failure_reason:
            return Notice.from_template("summary_failed", problem=self.task.failure_reason)
        return Notice.from_template("summariser_resting") if self._breaker.is_open else None

    def start_task(
        self,
        summarizer: Summarizer,
        summary_request: SummaryRequest,
        request: Request,
        context: Context,
        policy_hash: bytes,
    ) -> None:
        """The call repeats the live request up to the cut, so that it hits the provider's cache."""
        history = self._state.history
        settings, log, cut = self._settings, history.log, summary_request.cut
        self._discard_task()
        budget_tokens = summary_request.budget_tokens
        max_tokens = min(
            budget_tokens + summary_request.headroom_tokens, settings.max_summary_tokens
        )
        body: Json = request.envelope.make_summary_fields(
            budget_tokens, max(budget_tokens, max_tokens), settings.summarization_model
        )
        if settings.summarization_provider:
            body["provider"] = settings.summarization_provider
        system_messages = request.system_messages
        prefix = render_prefix(context, history, cut)
        messages = [*system_messages, *append_user_turn(prefix, summary_request.instruction)]
        body["messages"] = copy_json(
            messages, "the request"
        )  # the caller may change its own objects
        fixed_text = dump_json([request.envelope.fields, body["messages"][: len(system_messages)]])
        load_texts = partial(_iterate_source_texts, log.copy_prefix(cut), context.view, fixed_text)
        call = SummaryCall(body, summary_request)
        self._last_hash, self.policy_hash = log.prefix_hashes[cut - 1], policy_hash
        lease = self._claim_summary(summary_request)
        if not self.task:
            self.task = SummaryTask(summarizer, self._breaker, call, load_texts, lease)

    def cancel_task(self) -> None:
        task, self.task = self.task, None
        if task:
            task.finish(None)

    def _claim_summary(self, summary_request: SummaryRequest) -> SummaryLease | None:
        """Return None if the summary cannot be shared, or if `task` now follows another's claim."""
        archive, record, token = self._state.archive, self._state.record, os.urandom(16)
        span = summary_request.start, summary_request.cut, self._last_hash
        summary = StoredSummary(token, *span, self.policy_hash, self.has_mutable_suffix)
        with suppress(ArchiveError):
            if (lease := SummaryLease(archive, record, summary)).acquire(self._stored_token):
                self._stored_token = self._handled_token = token
                return lease
            self._sync_task(summary_request.start, may_follow=not summary_request.focus)
        return None

    def _sync_task(self, start: int, may_follow: bool) -> None:
        """Follow a summary from `start` that another process has started since the last call."""
        archive, session_id = self._state.archive, self._state.record.id
        stored = archive.load_summary(session_id)
        self._stored_token = stored.token if stored else None
        self.has_mutable_suffix |= bool(stored and stored.has_mutable_suffix)
        if stored and stored.start == start and stored.state != "abandoned":
            if may_follow and stored.token != self._handled_token:
                self.cancel_task()
                self.task = RemoteSummaryTask(archive, session_id, stored)
                self._last_hash, self.policy_hash = stored.last_hash, stored.policy_hash
            self._handled_token = stored.token
        if isinstance(task := self.task, RemoteSummaryTask):
            task.update_state(stored)
            if task.is_done and not (task.tier or task.failure_reason):
                self.task, self._handled_token = None, b""  # its process may yet finish it
        elif task:
            task.check_deadline()

    def _discard_task(self) -> None:
        if self.task:
            self._staleness_breaker.record_result(is_success=not self._is_stale(self.task.cut))
        self.cancel_task()

    def _is_stale(self, cut: int) -> bool:
        return not self._state.log.has_hash(cut - 1, self._last_hash)


def _get_result(response: Future[Any]) -> Any:
    try:
        return response.result()
    except SummaryError:
        raise
    except BaseException as error:  # also a cancelled coroutine
        reason = f"{type(error).__name__}: {truncate_to_line(str(error), 200)}"
        is_retryable = is_retryable_status(getattr(error, "status_code", None))
        raise SummaryError(reason, is_retryable=is_retryable) from error


def _drop_thinking(raw: Json) -> Json:
    return render_message(read_message(raw, "a message"), {}, True)


def _iterate_source_texts(log: MessageLog, view: View, fixed_text: str) -> Iterator[str]:
    """Yield all that the summarizer was shown, and the newest of the compacted messages.

    A citation that only an unreadable message could confirm counts as invented.
    """
    yield fixed_text
    start = max(0, view.cut - CITATION_LOOKBACK)
    if start and view.checkpoint:
        yield from (view.checkpoint.text, *(note.text for note in view.inserted_messages))
    with suppress(LadderError, OmissionError):
        recent_messages = islice(reversed(log), len(log) - start)
        for message in chain(recent_messages, (log[index] for index in view.retained_indexes)):
            yield from (text for part in message.parts for text in (part.name, part.text))
