"""Send a recording through a session step by step, and collect statistics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ctxladder.api.session import Session
from ctxladder.core.report import CompactionReport
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Checkpoint
from ctxladder.formats.conversion import read_responses_request
from ctxladder.formats.json_values import Json
from ctxladder.formats.responses import read_reply
from ctxladder.replay.recording import Recording

# Yields one list of request records per step, in the format of `replay --requests`. A record has
# "step", "purpose" ("agent" or "summary") and "messages"; a summary's also has "output_tokens".
StepRequests = Iterator[list[Json]]


@dataclass(frozen=True)
class RequestSize:
    """The size of one agent request. The field names are keys in `replay --json`."""

    step: int  # the index of the reply to this request
    tokens: int
    full_tokens: int  # without compaction


class RequestPart(NamedTuple):
    """The size of one part of a request."""

    kind: str  # a checkpoint section's kind, "fixed" or "round"
    name: str
    tokens: int


@dataclass
class ReplayResult:
    """Statistics of one replay, updated after each step."""

    message_count: int
    request_sizes: list[RequestSize] = field(default_factory=list)
    compactions: list[CompactionReport] = field(default_factory=list)
    # The parts of each request that was compacted, by 1-based request number.
    compacted_requests: dict[int, list[RequestPart]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    # The remaining fields describe the latest request.
    token_limit: int = 0
    fixed_tokens: int = 0
    round_tokens: int = 0
    checkpoint: Checkpoint | None = None
    reason: str = ""

    def list_parts(self) -> list[RequestPart]:
        """Return the parts of the latest request, in order."""
        sections = self.checkpoint.sections if self.checkpoint else ()
        return [
            RequestPart("fixed", "system prompt and tools", self.fixed_tokens),
            *(RequestPart(section.kind, section.name, section.tokens) for section in sections),
            RequestPart("round", "newest round, verbatim", self.round_tokens),
        ]

    def get_tokens_by_part(self) -> dict[str, int]:
        """Return the token count of each part of the latest request, by part name."""
        return {part.name: part.tokens for part in self.list_parts()}

    def compute_totals(self) -> dict[str, int]:
        """Return the "totals" object of `replay --json`."""
        return {
            "messages": self.message_count,
            "requests": len(self.request_sizes),
            "sleeps": len(self.compactions),
            "model_summaries": sum(compaction.author == "model" for compaction in self.compactions),
            "limit": self.token_limit,
            "peak_tokens": max(size.tokens for size in self.request_sizes),
            "peak_tokens_uncompacted": self.request_sizes[-1].full_tokens,
            "input_tokens": sum(size.tokens for size in self.request_sizes),
            "input_tokens_uncompacted": sum(size.full_tokens for size in self.request_sizes),
        }


class SummaryRecorder:
    """A summarizer that delegates to another, and records each call for the request log."""

    def __init__(self, summarizer: Callable[..., Any]) -> None:
        self._summarizer = summarizer
        self._calls: list[Json] = []

    def __call__(self, **body: Any) -> Any:
        messages = (read_responses_request(body).body if "input" in body else body)["messages"]
        call = {"purpose": "summary", "messages": messages, "output_tokens": 0}
        self._calls.append(call)
        response = self._summarizer(**body)
        call["output_tokens"] = estimate_tokens(read_reply(response).text)
        return response

    def drain_calls(self) -> list[Json]:
        """Remove and return the calls recorded so far."""
        calls, self._calls = self._calls, []
        return calls


class Replayer:
    """Replays one recording, and accumulates its statistics in `result`."""

    def __init__(self, recording: Recording) -> None:
        self._body = recording.body
        self._full_tokens_by_step = recording.full_tokens_by_step
        self._final_history: list[Json] = []
        self.result = ReplayResult(len(recording.messages), fixed_tokens=recording.fixed_tokens)

    def __len__(self) -> int:
        """Return the number of steps."""
        return len(self._full_tokens_by_step)

    def run_steps(
        self,
        session: Session,
        recorder: SummaryRecorder | None = None,
        get_usage: Callable[[], int | None] = lambda: None,
    ) -> StepRequests:
        """Prepare each step's request with `session`, and yield it with the calls in `recorder`.

        Each step waits for pending summaries, so a summary is always ready by the next step.
        `get_usage` returns the provider's token count for the previous request, if it is known.
        """
        messages, sent_count = self._body["messages"], 0
        outgoing: list[Json] = []
        for step, full_tokens in self._full_tokens_by_step.items():
            body = self._body | {"messages": outgoing + messages[sent_count:step]}
            outgoing, sent_count = (
                session.prepare_request(body, usage=get_usage())["messages"],
                step,
            )
            if session.last:  # its messages still have `time`, from which pauses are measured
                outgoing = session.last.body["messages"]
            self._record_step(session, step, full_tokens)
            session.wait()
            agent_request = {"purpose": "agent", "messages": outgoing}
            summary_requests = recorder.drain_calls() if recorder else []
            yield [{"step": step} | request for request in (agent_request, *summary_requests)]
        self._final_history = outgoing + messages[sent_count:]

    def archive_remaining_messages(self, session: Session) -> None:
        """Archive the messages after the last request, and index the whole conversation."""
        session.remember(self._final_history)

    def _record_step(self, session: Session, step: int, full_tokens: int) -> None:
        result, last_step = self.result, session.last
        if not last_step:
            result.request_sizes.append(RequestSize(step, full_tokens, full_tokens))
            result.round_tokens = full_tokens - result.fixed_tokens
            return
        result.request_sizes.append(RequestSize(step, last_step.tokens, full_tokens))
        result.round_tokens = last_step.round_tokens
        result.token_limit = last_step.budget.limit_tokens if last_step.budget else 0
        result.checkpoint = last_step.checkpoint
        result.reason = last_step.reason or ""
        if last_step.sleep:
            result.compactions.append(last_step.sleep)
            result.compacted_requests[len(result.request_sizes)] = result.list_parts()
        result.notices += [notice for notice in last_step.notices if notice not in result.notices]
