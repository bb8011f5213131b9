"""Baseline policies to compare the engine with, and a stub summarizer that calls no model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self
from zlib import crc32

from ctxladder.core.cuts import choose_cut
from ctxladder.core.messages import PartKind
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Context, Stub, View
from ctxladder.formats.chat import ChatMessage, make_user_message, read_message, render_message
from ctxladder.formats.json_values import Json
from ctxladder.formats.request import read_reply_limit
from ctxladder.formats.responses import read_reply
from ctxladder.replay.recording import Recording
from ctxladder.replay.replayer import StepRequests

TRIGGER_FRACTION = 0.8  # of the window

# The defaults of compaction-basic and its pruner in DeepSeek Harness (dsh) 0.2.1.
DSH_REPLY_TOKENS = 256_000
DSH_HEADROOM_TOKENS = 65_536
DSH_RETAINED_FRACTION = 0.16
PRUNE_THRESHOLD_CHARS = 8192
PRUNE_HEAD_CHARS = 4096
PRUNE_TAIL_CHARS = 1024

# These strings are billed, so editing them changes the reported costs.
SUMMARY_PROMPT = (
    "Summarise the conversation so far for whoever carries it on: the user's requests and standing "
    "rules, decisions, facts and values as they now stand, the work done and the next step."
)
_STUB_SUMMARY_HEADER = "Goal: carry on\nProgress: some\n"
_STUB_SUMMARY_LINE = "- thing {} of batch {} was noted about the work\n"


def generate_stub_summary(token_limit: int, **body: Any) -> str:
    """Return filler text that has the length of a summary, but no information.

    Its length is about `token_limit` tokens, or the reply limit of the request `body` if lower.
    Its lines are distinct, because a checkpoint drops repeated lines and would then be too cheap.
    """
    token_count = min(read_reply_limit(body) or token_limit, token_limit)
    # The messages before the instruction differ between the calls of one conversation.
    batch_number = 100 + crc32(repr(body.get("messages", [])[-3:]).encode()) % 900
    line_count = token_count // estimate_tokens(_STUB_SUMMARY_LINE.format(100, batch_number))
    lines = (_STUB_SUMMARY_LINE.format(index, batch_number) for index in range(line_count))
    return _STUB_SUMMARY_HEADER + "".join(lines)


def replay_full_history(recording: Recording) -> StepRequests:
    """Yield, for each step, a request with every earlier message."""
    for step in recording.full_tokens_by_step:
        yield [_build_agent_request(step, recording.messages[:step])]


def replay_sliding_window(recording: Recording, window: int) -> StepRequests:
    """Yield, for each step, the newest messages that fit in TRIGGER_FRACTION of `window`."""
    available_tokens = int(window * TRIGGER_FRACTION) - recording.fixed_tokens
    retained: list[ChatMessage] = []
    for step, new_messages in _iter_new_messages(recording):
        retained += new_messages
        if _count_tokens(retained) > available_tokens:
            retained = retained[_find_cut_index(retained, available_tokens) :]
        yield [_build_agent_request(step, _build_prompt(recording, retained))]


@dataclass(frozen=True)
class DshStockPolicy:
    """A simulation of dsh's built-in policy.

    At `threshold_tokens` it prunes long tool results. If the request is still at the threshold,
    it summarizes all but the newest `retained_tokens`.
    """

    threshold_tokens: int
    retained_tokens: int
    prune_results: bool = True

    @classmethod
    def from_window(cls, window: int) -> Self:
        """Return the policy with dsh's defaults for a context of `window` tokens.

        If dsh's reply and headroom reserves would take over half the window, both are omitted.
        """
        trigger_tokens = int(window * TRIGGER_FRACTION)
        threshold_tokens = min(trigger_tokens, window - DSH_REPLY_TOKENS - DSH_HEADROOM_TOKENS)
        if threshold_tokens < window // 2:
            return cls(trigger_tokens, int(window * DSH_RETAINED_FRACTION))
        return cls(threshold_tokens, int((window - DSH_REPLY_TOKENS) * DSH_RETAINED_FRACTION))

    def run_steps(
        self,
        recording: Recording,
        summarizer: Callable[..., Any],
        summary_prompt: str = SUMMARY_PROMPT,
    ) -> StepRequests:
        """Yield, for each step, the call to `summarizer` if any, and then the agent's request."""
        available_tokens = self.threshold_tokens - recording.fixed_tokens
        retained: list[ChatMessage] = []
        for step, new_messages in _iter_new_messages(recording):
            retained, summary_requests = retained + new_messages, []
            if self.prune_results and _count_tokens(retained) >= available_tokens:
                retained = list(map(_prune_tool_results, retained))
            if (
                _count_tokens(retained) >= available_tokens
                and (cut_index := _find_cut_index(retained, self.retained_tokens)) > 1
            ):
                prompt = _build_prompt(recording, retained[:cut_index])
                prompt.append(make_user_message(summary_prompt))
                summary = read_reply(summarizer(messages=prompt)).text
                retained = [
                    read_message(make_user_message(summary), "a summary"),
                    *retained[cut_index:],
                ]
                summary_fields = {"purpose": "summary", "output_tokens": estimate_tokens(summary)}
                summary_requests.append(_build_agent_request(step, prompt) | summary_fields)
            agent_request = _build_agent_request(step, _build_prompt(recording, retained))
            yield [*summary_requests, agent_request]


def _prune_tool_results(message: ChatMessage) -> ChatMessage:
    """Return `message` with each result over PRUNE_THRESHOLD_CHARS reduced to its head and tail."""
    stubs = {
        index: Stub(f"{part.text[:PRUNE_HEAD_CHARS]}\n[pruned]\n{part.text[-PRUNE_TAIL_CHARS:]}", 0)
        for index, part in enumerate(message.parts)
        if part.kind is PartKind.RESULT and len(part.text) > PRUNE_THRESHOLD_CHARS
    }
    return read_message(render_message(message, stubs, False), "a result") if stubs else message


def _iter_new_messages(recording: Recording) -> Iterator[tuple[int, list[ChatMessage]]]:
    """Yield each step with the messages appended since the previous step."""
    start_index = 0
    for step in recording.full_tokens_by_step:
        stop_index = step - recording.system_message_count
        yield step, recording.log[start_index:stop_index]
        start_index = stop_index


def _find_cut_index(messages: list[ChatMessage], retained_tokens: int) -> int:
    """Return a legal cut that leaves at most `retained_tokens`, or else only the newest step.

    Return 0 if there is no legal cut.
    """
    return choose_cut(Context(messages, View()), retained_tokens, 0) or 0


def _count_tokens(messages: list[ChatMessage]) -> int:
    return sum(message.tokens for message in messages)


def _build_prompt(recording: Recording, messages: list[ChatMessage]) -> list[Json]:
    """Return the system messages of `recording`, followed by the raw form of `messages`."""
    system_messages = recording.messages[: recording.system_message_count]
    return system_messages + [message.raw for message in messages]


def _build_agent_request(step: int, messages: list[Json]) -> Json:
    return {"step": step, "purpose": "agent", "messages": messages}
