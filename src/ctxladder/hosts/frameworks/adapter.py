"""Run one step for each model call of an agent framework.

A framework's `Transcript` converts its history to chat messages, each with its `index`. The step
returns the chat messages to send, and the transcript converts those back. A message that the step
did not edit is sent as the framework's original object.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextvars import Context
from dataclasses import dataclass
from operator import is_
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from anyio.to_thread import run_sync

from ctxladder.api.host import (
    ERROR_PREFIX,
    CoroutineRunner,
    HostSession,
    StepInput,
    StepOptions,
    StepResult,
    SummaryCall,
    Usage,
    list_enabled_tools,
    submit_in_thread,
)
from ctxladder.api.ladder import Ladder
from ctxladder.core.errors import LadderError, SettingsError, SummaryError
from ctxladder.core.redaction import TextFingerprint
from ctxladder.formats.json_values import Json
from ctxladder.hosts.frameworks.content import has_server_tool_use

HANDLE_KEY = "ctxladder_handle"  # in the metadata of a reply that calls a tool

logger = logging.getLogger("ctxladder")


class OutgoingMessage(NamedTuple):
    """A chat message to send, and the transcript's message that it derives from."""

    message: Json
    source: Json | None  # `message` itself if it is unedited; None if the engine created it


class Transcript(Protocol):
    """A framework's history as chat messages."""

    chat_messages: list[Json]

    def restore_messages(
        self, outgoing: Sequence[OutgoingMessage], fingerprints: Sequence[TextFingerprint]
    ) -> list[Any]:
        """Convert `outgoing` to the framework's messages.

        An edited message keeps fields that its chat form lacks or cannot write back, such as
        reasoning. The forgotten texts of `fingerprints` must be redacted in those too.
        """


@dataclass(frozen=True)
class ModelCall:
    """One call to the agent's model."""

    session: HostSession
    transcript: Transcript
    fields: Json  # the request body without its messages
    window_tokens: int  # 0 if the framework does not know it
    prompt_tokens: int  # as reported with the last reply, or 0
    # Takes the framework's messages and the summary request's fields, and returns a chat reply.
    # It must be a coroutine function if the step is asynchronous.
    request_summary: Callable[[list[Any], Json], Any]


@dataclass(frozen=True)
class PreparedCall:
    """What to change in a model call before it is sent."""

    session: HostSession
    messages: list[Any] | None  # the framework's messages; None if they are unchanged
    changed_fields: Json  # a lowered reply limit and thinking budget
    # For a reply that calls tools. With it, the archive tools read the branch that the reply
    # answered, even if the framework renames them or calls them through another tool.
    reply_metadata: Json

    def recover_from_error(self, error: Exception, overflow_type: type[Exception]) -> bool:
        """Report a provider's `error`, and return True if the call should be prepared again.

        The framework raises `overflow_type` for some overflows that the engine cannot recognize.
        """
        if isinstance(error, ExceptionGroup):  # from a chain of fallback models
            return any(self.recover_from_error(e, overflow_type) for e in error.exceptions)
        recover, is_overflow = self.session.recover, isinstance(error, overflow_type)
        return recover(error) or (is_overflow and recover(f"context window exceeded: {error}"))

    async def arecover_from_error(self, error: Exception, overflow_type: type[Exception]) -> bool:
        """`recover_from_error` on a worker thread, because it takes the session's lock."""
        return await run_sync(self.recover_from_error, error, overflow_type)


class _LatestCall(NamedTuple):
    transcript: Transcript
    loop: asyncio.AbstractEventLoop | None  # None for a synchronous call


class FrameworkAdapter:
    """The framework-independent part of an adapter.

    Args:
        settings: Keyword arguments for `Ladder`.
        has_summarizer: The user gave a model for summaries, other than the agent's.

    Raises:
        SettingsError: A setting is invalid, or names a summary model without `has_summarizer`.
    """

    def __init__(self, settings: Mapping[str, Any], has_summarizer: bool) -> None:
        self.ladder = Ladder(**settings)
        self.tools = list_enabled_tools(self.ladder.settings)
        # An entry is freed when the ladder evicts its session, so it must not refer to it.
        self._latest_calls: WeakKeyDictionary[HostSession, _LatestCall] = WeakKeyDictionary()
        self._has_warned = False
        for name in ("summarization_model", "summarization_provider"):
            if getattr(self.ladder.settings, name) and not has_summarizer:
                raise SettingsError(name, "does not apply here; pass the model as summarizer=")

    def get_previous_transcript(self, session: HostSession) -> Any:
        """Return the transcript of the session's latest call, or None if it is not in memory."""
        latest_call = self._latest_calls.get(session)
        return latest_call.transcript if latest_call else None

    def prepare_call(self, call: ModelCall) -> PreparedCall:
        """Run a step for `call`. It raises what `Session.prepare` does."""
        return _convert_result(call, call.session.run_step(self._create_input(call, None)))

    async def aprepare_call(self, call: ModelCall) -> PreparedCall:
        """`prepare_call` for asyncio. It holds no thread while it waits for a summary."""
        step_input = self._create_input(call, asyncio.get_running_loop())
        return _convert_result(call, await call.session.arun_step(step_input))

    def call_tool(
        self, session_name: str, tool_name: str, arguments: Json, reply_metadata: Json | None
    ) -> str:
        """Run an archive tool for the reply with `reply_metadata`. An error is returned as text."""
        handle = str((reply_metadata or {}).get(HANDLE_KEY))
        try:
            archive = self.ladder.store.open_handle(handle, self.ladder.settings, session_name)
        except LadderError as error:
            return f"{ERROR_PREFIX}{error}"
        return archive.call_tool(tool_name, arguments)

    def warn_about_server_history(self, setting_name: str) -> None:
        """Log once that the model setting `setting_name` prevents compaction."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "with %s the history is on the provider's server, so it is not compacted",
                setting_name,
            )

    def _create_input(self, call: ModelCall, loop: asyncio.AbstractEventLoop | None) -> StepInput:
        self._latest_calls[call.session] = _LatestCall(call.transcript, loop)
        messages = call.transcript.chat_messages
        # With server-side tools, the reported usage is a sum over several model passes.
        has_usage = call.prompt_tokens and not has_server_tool_use(messages)
        return StepInput(
            call.fields | {"messages": messages},
            _CallSummarizer(call, loop, self.ladder.store.runner, self._latest_calls),
            Usage(call.prompt_tokens) if has_usage else None,
            StepOptions(window_tokens=call.window_tokens, include_handle=bool(self.tools)),
        )


@dataclass(frozen=True)
class _CallSummarizer:
    """The `Summarizer` of one model call.

    A summary and its retry use that call's model, prompt and credentials, because a later call
    with the same session name may be another user's.
    """

    model_call: ModelCall
    loop: asyncio.AbstractEventLoop | None  # an async run's HTTP client belongs to its loop
    runner: CoroutineRunner
    latest_calls: Mapping[HostSession, _LatestCall]

    def submit_request(self, call: SummaryCall) -> Future[Any]:
        if not self.loop:
            return submit_in_thread(lambda: self._request_summary(call.body))
        # The run's context variables would route the summary to the agent's stream and callbacks.
        return Context().run(self._submit_to_loop, call.body)

    def _submit_to_loop(self, body: Json) -> Future[Any]:
        async def request_summary() -> Any:
            reply: Awaitable[Json] = self._request_summary(body)
            return await reply

        for loop in filter(None, (self.loop, self.latest_calls[self.model_call.session].loop)):
            if loop.is_running():
                return self.runner.submit_awaitable(request_summary(), loop)
            if not loop.is_closed():  # between two `run_sync` calls; the next one resumes it
                return asyncio.run_coroutine_threadsafe(request_summary(), loop)
        raise SummaryError("the agent's event loop was closed before the summary was ready")

    def _request_summary(self, body: Json) -> Any:
        call, outgoing = self.model_call, []
        for message in body["messages"]:
            source = _find_source(message, call.transcript)
            # These messages are copies, so an unedited one is recognized by equality.
            outgoing.append(OutgoingMessage(message, message if message == source else source))
        messages = call.transcript.restore_messages(outgoing, call.session.get_fingerprints())
        return call.request_summary(messages, body)


def _convert_result(call: ModelCall, result: StepResult) -> PreparedCall:
    transcript, fields = call.transcript, dict(result.body)
    originals, chat_messages = transcript.chat_messages, fields.pop("messages")
    messages = None
    if len(chat_messages) != len(originals) or not all(map(is_, chat_messages, originals)):
        outgoing = [OutgoingMessage(m, _find_source(m, transcript)) for m in chat_messages]
        messages = transcript.restore_messages(outgoing, call.session.get_fingerprints())
    changed_fields = {name: value for name, value in fields.items() if value != call.fields[name]}
    reply_metadata = {HANDLE_KEY: result.handle} if result.handle else {}
    return PreparedCall(call.session, messages, changed_fields, reply_metadata)


def _find_source(message: Json, transcript: Transcript) -> Json | None:
    originals = transcript.chat_messages
    index = message.get("index", len(originals))
    return originals[index] if index < len(originals) else None
