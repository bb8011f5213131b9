"""One conversation, kept under its limit one step at a time."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from ctxladder.api.requests import RequestReader, get_history, get_history_field
from ctxladder.api.session_archive import SessionArchive
from ctxladder.api.summarizers import CoroutineRunner
from ctxladder.core.settings import Settings
from ctxladder.engine.measurement import Usage
from ctxladder.engine.step import Engine, PendingStep
from ctxladder.engine.step_types import StepInput, StepOptions, StepResult
from ctxladder.engine.summaries import Summarizer
from ctxladder.formats.conversion import remove_timestamps
from ctxladder.formats.json_values import Json
from ctxladder.formats.responses import read_usage
from ctxladder.recall.indexing import update_index

QUEUE_GRACE_SECONDS = 5  # beyond `summary_wait_seconds`, for an earlier step to finish

logger = logging.getLogger("ctxladder")


class Session(SessionArchive):
    """A conversation. Get one from `Ladder.session`; it is safe to share between threads.

    `last` is the `StepResult` of the latest step, or None before the first.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        summarizer: Summarizer | None,
        runner: CoroutineRunner,
    ) -> None:
        super().__init__(settings, engine.state)
        self.last: StepResult | None = None
        self._engine = engine
        self._summarizer = summarizer
        self._runner = runner
        self._reader = RequestReader()
        self._queue_lock = threading.Lock()
        self._queue_tail: Future[None] | None = None  # done when the newest step has ended

    def prepare(
        self,
        messages: Sequence[Any],
        *,
        tools: Sequence[Any] | None = None,
        reply_tokens: int | None = None,
        model: str | None = None,
        usage: Any = None,
        compact: bool = False,
        wait: bool = False,
        focus: str = "",
    ) -> list[Json]:
        """Return the messages, or OpenAI Responses items, to send. `messages` is never changed.

        Args:
            messages: The whole history, or the last result followed by the new messages.
            tools: Tool definitions, which count against the window.
            reply_tokens: The reply limit that the request will have.
            model: The model for this request, if it differs from the ladder's.
            usage: What the provider reported with the last reply, or its prompt token count.
            compact: Compact now, whatever the trigger.
            wait: Wait for a summary that is due, instead of compacting late.
            focus: What the summary must keep this once. It implies `compact`.

        Raises:
            InputError: `messages` is not a conversation.
            NoRoomError: The system prompt, tools and reply leave no room for it.
            ArchiveError: The archive cannot be used, and the request does not fit unchanged.
        """
        body = self._reader.build_body(messages, tools, reply_tokens, model)
        return get_history(
            self.prepare_request(body, usage=usage, compact=compact, wait=wait, focus=focus)
        )

    async def aprepare(
        self,
        messages: Sequence[Any],
        *,
        tools: Sequence[Any] | None = None,
        reply_tokens: int | None = None,
        model: str | None = None,
        usage: Any = None,
        compact: bool = False,
        wait: bool = False,
        focus: str = "",
    ) -> list[Json]:
        """`prepare` for asyncio. It blocks neither the event loop nor, while it waits, a thread."""
        body = self._reader.build_body(messages, tools, reply_tokens, model)
        outgoing = await self.aprepare_request(
            body, usage=usage, compact=compact, wait=wait, focus=focus
        )
        return get_history(outgoing)

    def prepare_request(
        self,
        body: Mapping[str, Any],
        *,
        usage: Any = None,
        compact: bool = False,
        wait: bool = False,
        focus: str = "",
    ) -> Json:
        """Return the request to send for `body`: OpenAI Chat or Responses, or Anthropic Messages.

        It also lowers a reply limit above half the window. The other arguments and the errors are
        those of `prepare`.
        """
        if not self._settings.enabled:
            return remove_timestamps(body, get_history_field(body))
        request = self._reader.read_body(body)
        step_input = self._create_input(request.body, usage, compact, wait, focus)
        return request.write_request(self._run_step(step_input).body)

    async def aprepare_request(
        self,
        body: Mapping[str, Any],
        *,
        usage: Any = None,
        compact: bool = False,
        wait: bool = False,
        focus: str = "",
    ) -> Json:
        """`prepare_request` for asyncio; see `aprepare`."""
        if not self._settings.enabled:
            return self.prepare_request(body)
        request = self._reader.read_body(body)
        step_input = self._create_input(request.body, usage, compact, wait, focus)
        return request.write_request((await self._arun_step(step_input)).body)

    def recover(self, error: object) -> bool:
        """Report `error`, with which the provider refused the last request.

        Returns True if the same messages should be prepared and sent again. Returns False if
        compaction cannot fix this error, or has failed to three times in a row.
        """
        with self._lock:
            return self._settings.enabled and self._engine.record_error(error)

    def remember(self, messages: Sequence[Any]) -> None:
        """Archive and index `messages`, a whole history or only the next ones, without compacting.

        Raises `InputError` if they are not messages, and `ArchiveError` if they cannot be stored.
        """
        if not self._settings.enabled:
            return
        request = self._reader.read_body(self._reader.build_body(messages))
        with self._lock:
            self._engine.archive_messages(StepInput(request.body), may_append=True)
            if self._settings.archive_recall:
                update_index(self._load_branch())

    def wait(self) -> None:
        """Wait up to `summary_wait_seconds` for the summary in progress, and then abandon it."""
        if task := self._engine.scheduler.task:
            timeout_seconds = self._settings.summary_wait_seconds
            self._block_on(task.completion, timeout_seconds)
            task.time_out(timeout_seconds)

    def close(self) -> None:
        """Abandon the summary in progress, if any. The session remains usable."""
        self._engine.close()

    def _create_input(
        self, body: Mapping[str, Any], usage: Any, compact: bool, wait: bool, focus: str
    ) -> StepInput:
        self._runner.record_running_loop()
        parsed_usage = None if usage is None else Usage(read_usage(usage))
        return StepInput(
            body, self._summarizer, parsed_usage, StepOptions(compact, wait, focus=focus)
        )

    # The two drivers differ only in how they wait. All decisions are in `Engine`.

    def _run_step(self, step_input: StepInput) -> StepResult:
        with self._enqueue_step() as predecessor:
            if predecessor:
                self._block_on(predecessor, self._queue_timeout_seconds)
            outcome = self._advance_step(step_input)
            while isinstance(outcome, PendingStep):
                self._block_on(outcome.future, outcome.timeout_seconds)
                outcome = self._advance_step(outcome)
            return outcome

    async def _arun_step(self, step_input: StepInput) -> StepResult:
        from anyio.to_thread import run_sync  # slow to import

        with self._enqueue_step() as predecessor:
            if predecessor:
                await await_future(predecessor, self._queue_timeout_seconds)
            outcome = await run_sync(self._advance_step, step_input)
            while isinstance(outcome, PendingStep):
                await await_future(outcome.future, outcome.timeout_seconds)
                outcome = await run_sync(self._advance_step, outcome)
            return outcome

    def _advance_step(self, step: StepInput | PendingStep) -> StepResult | PendingStep:
        with self._lock:
            if isinstance(step, StepInput):
                outcome = self._engine.begin_step(step)
            else:
                outcome = self._engine.finish_step(step)
            if isinstance(outcome, StepResult):
                for notice in outcome.notices:
                    if not (self.last and notice in self.last.notices):
                        logger.warning("%s", notice)
                self.last = outcome
            return outcome

    @property
    def _queue_timeout_seconds(self) -> float:
        """Bounded, since a synchronous step may block the loop that its predecessor needs."""
        return self._settings.summary_wait_seconds + QUEUE_GRACE_SECONDS

    @contextmanager
    def _enqueue_step(self) -> Iterator[Future[None] | None]:
        """Keep steps in order. Yields the future of an earlier step that has not ended, if any."""
        own_end: Future[None] = Future()
        with self._queue_lock:
            predecessor, self._queue_tail = self._queue_tail, own_end
        if predecessor and predecessor.done():
            predecessor = None
        try:
            yield predecessor
        finally:
            if predecessor:
                predecessor.add_done_callback(lambda _: own_end.set_result(None))
            else:
                own_end.set_result(None)

    def _block_on(self, future: Future[None], timeout_seconds: float) -> None:
        with self._runner.release_blocked_loop(), suppress(TimeoutError):
            future.result(timeout_seconds)


async def await_future(future: Future[None], timeout_seconds: float) -> None:
    """Wait until `future` is done or the time is up, without a thread and without cancelling it."""
    import asyncio  # slow to import

    await asyncio.wait([asyncio.wrap_future(future)], timeout=timeout_seconds)
