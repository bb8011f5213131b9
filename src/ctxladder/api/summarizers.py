"""Adapting a program's function, synchronous or asynchronous, to the `Summarizer` protocol."""

import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ctxladder.core.errors import SummaryError
from ctxladder.engine.summaries import SummaryCall
from ctxladder.formats.api_formats import flatten_summary_request
from ctxladder.formats.conversion import (
    convert_summary_to_responses,
    is_responses_body,
    remove_timestamps,
)
from ctxladder.formats.json_values import Json

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from anyio.from_thread import BlockingPortal


@dataclass(eq=False)
class _Job:
    awaitable: Awaitable[Any]
    loop: "AbstractEventLoop | None"  # None: the private loop
    result: Future[Any] = field(default_factory=Future)
    start_lock: threading.Lock = field(default_factory=threading.Lock)  # held once it has started
    task: Future[None] | None = None

    async def run_once(self) -> None:
        if self.start_lock.acquire(blocking=False):
            try:
                value = await self.awaitable
            except BaseException as error:  # also a cancellation, which the caller retries
                self.fail(error)
            else:
                with suppress(InvalidStateError):
                    self.result.set_result(value)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.result.set_exception(error)


class CoroutineRunner:
    """Runs summary coroutines on the program's event loop, or else on a private one.

    An async HTTP client belongs to one loop, so the program's own is preferred. It cannot be used
    while it is not running, or while a synchronous step is blocking it.
    """

    def __init__(self) -> None:
        self._default_loop = get_running_loop()
        self._blocked_loops: set[AbstractEventLoop] = set()
        self._jobs: set[_Job] = set()
        self._portal: BlockingPortal | None = None
        self._exit_stack = ExitStack()
        self._lock = threading.RLock()

    def record_running_loop(self) -> None:
        self._default_loop = get_running_loop() or self._default_loop

    def submit_awaitable(
        self, awaitable: Awaitable[Any], loop: "AbstractEventLoop | None" = None
    ) -> Future[Any]:
        """Run `awaitable` on `loop`, by default the one in which a step last ran."""
        with self._lock:
            loop = loop or self._default_loop
            is_usable = loop and loop.is_running() and loop not in self._blocked_loops
            job = _Job(awaitable, loop if is_usable else None)
            self._jobs.add(job)
            job.result.add_done_callback(lambda _: self._jobs.discard(job))
            self._start_job(job)
        return job.result

    @contextmanager
    def release_blocked_loop(self) -> Iterator[None]:
        """Enclose a blocking wait. Jobs leave the caller's loop, and any loop that has stopped."""
        blocked_loop = get_running_loop()
        with self._lock:
            self._blocked_loops.update(filter(None, [blocked_loop]))
            for job in list(self._jobs):
                if job.loop and (job.loop is blocked_loop or not job.loop.is_running()):
                    self._move_job(job)
        try:
            yield
        finally:
            self._blocked_loops.discard(blocked_loop)

    def close(self) -> None:
        with self._lock:
            portal, self._portal = self._portal, None
        if portal:
            portal.call(portal.stop, True)
            self._exit_stack.close()

    def _move_job(self, job: _Job) -> None:
        if not job.start_lock.locked():
            job.loop = None
            self._start_job(job)
            return
        job.fail(SummaryError("the event loop is blocked or stopped; use aprepare in async code"))
        if job.task:
            job.task.cancel()

    def _start_job(self, job: _Job) -> None:
        import asyncio  # slow to import, as is anyio

        from anyio.from_thread import start_blocking_portal

        if job.loop:
            job.task = asyncio.run_coroutine_threadsafe(job.run_once(), job.loop)
            return
        self._portal = self._portal or self._exit_stack.enter_context(start_blocking_portal())
        job.task = self._portal.start_task_soon(job.run_once)


class FunctionSummarizer:
    """Calls a function with the request's messages, and the other fields that it accepts."""

    def __init__(self, function: Callable[..., Any], runner: CoroutineRunner) -> None:
        self._function = function
        self._runner = runner

    def submit_request(self, call: SummaryCall) -> Future[Any]:
        """The thread ends when the function returns, so an awaited reply does not hold it."""
        response: Future[Any] = Future()

        def forward_result(source: Future[Any]) -> None:
            if (error := source.exception()) is not None:
                response.set_exception(error)
            elif isinstance(result := source.result(), Future):
                result.add_done_callback(forward_result)
            else:
                response.set_result(result)

        submit_in_thread(lambda: self._call_function(call.body)).add_done_callback(forward_result)
        return response

    def _call_function(self, body: Json) -> Any:
        arguments, keywords = _bind_arguments(self._function, remove_timestamps(body))
        result = self._function(*arguments, **keywords)
        if inspect.isawaitable(result):
            return self._runner.submit_awaitable(result)
        return result


def submit_in_thread(function: Callable[[], Any]) -> Future[Any]:
    """Call `function` on a daemon thread, so that it cannot keep the program from exiting."""
    future: Future[Any] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="ctxladder-summary", daemon=True).start()
    return future


def get_running_loop() -> "AbstractEventLoop | None":
    """Return the calling thread's event loop, without importing asyncio."""
    with suppress(KeyError, AttributeError, RuntimeError):
        loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
        return loop
    return None


def _convert_request(body: Json, parameter_names: set[str]) -> tuple[Json, str]:
    """Return `body` in the format that `parameter_names` imply, and the name of its history field.

    `messages` implies a chat format, and `input` with `max_output_tokens` OpenAI Responses. Any
    other function gets the conversation's own format.
    """
    is_responses = is_responses_body(body)
    if "messages" in parameter_names:
        return flatten_summary_request("openai", body) if is_responses else body, "messages"
    if is_responses or {"input", "max_output_tokens"} <= parameter_names:
        return convert_summary_to_responses(body), "input"
    return body, "messages"


def _bind_arguments(function: Callable[..., Any], body: Json) -> tuple[list[Any], Json]:
    parameters: Mapping[str, inspect.Parameter] = {}
    with suppress(ValueError):  # a built-in function may have no signature
        parameters = inspect.signature(function).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    keyword_kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    names = {name for name, parameter in parameters.items() if parameter.kind in keyword_kinds}
    accepts_any_name = inspect.Parameter.VAR_KEYWORD in kinds
    body, history_field = _convert_request(body, names)
    is_history_keyword = history_field in names or kinds == {inspect.Parameter.VAR_KEYWORD}
    arguments = [] if is_history_keyword else [body.pop(history_field)]
    if "max_tokens" in names and "max_output_tokens" in body.keys() - names:
        body["max_tokens"] = body.pop("max_output_tokens")
    if "max_tokens" in names and "max_completion_tokens" in body.keys() - names:
        body["max_tokens"] = body.pop("max_completion_tokens")
    keywords = {name: value for name, value in body.items() if accepts_any_name or name in names}
    if "extra_body" in names and (other_names := body.keys() - keywords.keys() - {"provider"}):
        keywords["extra_body"] = {name: body[name] for name in other_names}
    return arguments, keywords
