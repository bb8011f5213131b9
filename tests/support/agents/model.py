"""A scripted model for real clients: `Upstream`'s validation, with streams that they accept."""

import json
import re
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass

import zstandard

from tests.support.provider import extract_text
from tests.support.upstream import (
    SUMMARY,
    VALIDATORS,
    MockResponse,
    Upstream,
    compute_signature,
    extract_history,
    is_summary,
    remove_fields,
)

BYTES_PER_TOKEN = 4
SUBAGENT_HEADERS = (
    "x-claude-code-agent-id",
    "x-codex-parent-thread-id",
    "x-opencode-parent-session-id",
)
_COMPACTION_PROMPT = re.compile(r"<summary>|compaction_trigger|<conversation>")

# `arguments` is a string for a custom tool.
ToolCall = namedtuple("ToolCall", "name arguments namespace", defaults=(None,))


@dataclass
class Exchange:
    """One request. `kind` is "step", "subagent", "summary", "compaction" or "title"."""

    kind: str
    call: object
    segments: list  # the cacheable units, in order

    @property
    def text(self):
        return "\n".join(self.segments)

    @property
    def tokens(self):
        return count_tokens(self.segments)


def count_tokens(segments):
    return sum(len(segment.encode()) for segment in segments) // BYTES_PER_TOKEN


def count_shared_segments(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def split_segments(body):
    """Return the text of the tools, the system prompt and each message, as a cache compares it."""
    history = [
        item | {"content": [{"type": "text", "text": item["content"]}]}
        if isinstance(item.get("content"), str)
        else item
        for item in extract_history(body)
    ]
    units = [body.get("tools"), body.get("system") or body.get("instructions"), *history]
    return list(map(extract_text, remove_fields(units, "cache_control")))


class ScriptedModel(Upstream):
    """Answers each step with the next action for its kind: text, a `ToolCall` or a function."""

    def __init__(self, listener):
        self._listener = listener
        self.actions, self.exchanges = defaultdict(deque), []
        self._root_session = None
        super().__init__()

    def server_bind(self):
        self.socket.close()
        self.socket, self.server_port = self._listener, self._listener.getsockname()[1]

    def list_exchanges(self, *kinds):
        return [exchange for exchange in self.exchanges if exchange.kind in kinds]

    def build_response(self, call):
        if call.headers.get("content-encoding") == "zstd":  # Codex, with a ChatGPT login
            data = zstandard.ZstdDecompressor().decompressobj().decompress(call.data)
            call = call._replace(data=data, body=json.loads(data), api="responses")
        if not call.api:
            return super().build_response(call)
        try:
            VALIDATORS[call.api](call)
        except (AssertionError, ValueError, KeyError) as error:
            self.validation_errors.append(repr(error))
            return MockResponse(400, {"error": {"message": repr(error)}})
        exchange = Exchange(self._classify_call(call), call, split_segments(call.body))
        shared_counts = (
            count_shared_segments(exchange.segments, e.segments) for e in self.exchanges
        )
        cached_tokens = count_tokens(exchange.segments[: max(shared_counts, default=0)])
        self.exchanges.append(exchange)
        identifier = str(next(n for n, e in enumerate(self.exchanges) if e is exchange))
        action = self._choose_action(exchange, identifier)
        build_events = EVENT_BUILDERS[call.api]
        return MockResponse(
            200, build_events(call.body, action, identifier, exchange.tokens, cached_tokens)
        )

    def _classify_call(self, call):
        history = extract_history(call.body)
        last_message = next(item for item in reversed(history) if item.get("role") != "system")
        if is_summary(call):
            return "summary"
        if "x-deepseek-harness-compact" in call.headers or _COMPACTION_PROMPT.search(
            json.dumps(last_message)
        ):
            return "compaction"
        if not (call.body.get("tools") or any("tools" in item for item in history)):
            return "title"
        session = call.headers.get("x-deepseek-harness-session-id")
        self._root_session = self._root_session or session
        is_subagent = session != self._root_session or any(map(call.headers.get, SUBAGENT_HEADERS))
        return "subagent" if is_subagent else "step"

    def _choose_action(self, exchange, identifier):
        if exchange.kind == "summary":
            return SUMMARY
        if exchange.kind == "compaction":
            return f"<summary>The client's summary, number {identifier}.</summary>"
        actions = self.actions[exchange.kind]
        action = actions.popleft() if actions else "Finished."
        return action(exchange) if callable(action) else action


def build_messages_events(body, action, identifier, tokens, cached_tokens):
    blocks, is_call = [], isinstance(action, ToolCall)
    thinking = body.get("thinking", {})
    # `check_messages` binds every thinking block, which is right only for these requests.
    if is_call and thinking.get("type") == "adaptive" and "block_binding" not in thinking:
        signature = compute_signature(body, len(body["messages"]))
        deltas = [
            {"type": "thinking_delta", "thinking": "Think first."},
            {"type": "signature_delta", "signature": signature},
        ]
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if is_call:
        block = {"type": "tool_use", "id": f"toolu_{identifier}", "name": action.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(action.arguments)}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": action}
    usage = {"input_tokens": tokens - cached_tokens, "cache_read_input_tokens": cached_tokens}
    message = {"id": f"msg_{identifier}", "type": "message", "role": "assistant", "content": []}
    message |= {"model": body["model"], "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message}
    for index, (content_block, deltas) in enumerate([*blocks, (block, [delta])]):
        yield {"type": "content_block_start", "index": index, "content_block": content_block}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": "tool_use" if is_call else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 30}}
    yield {"type": "message_stop"}


def build_responses_events(body, action, identifier, tokens, cached_tokens):
    is_call = isinstance(action, ToolCall)
    content = [{"type": "output_text", "text": "Next." if is_call else action, "annotations": []}]
    items = [
        {"type": "reasoning", "id": f"rs_{identifier}", "summary": [], "encrypted_content": "gAAA"},
        {"type": "message", "id": f"msg_{identifier}", "role": "assistant", "content": content}
        | {"phase": "commentary"},
    ]
    if body["input"][-1].get("type") == "compaction_trigger":
        items = [{"type": "compaction", "encrypted_content": f"gBBB{identifier}"}]
    elif is_call:
        call = {"call_id": f"call_{identifier}", "name": action.name, "namespace": action.namespace}
        if isinstance(action.arguments, str):
            items.append(call | {"type": "custom_tool_call", "input": action.arguments})
        else:
            items.append(
                call | {"type": "function_call", "arguments": json.dumps(action.arguments)}
            )
    usage = {"input_tokens": tokens, "output_tokens": 30, "total_tokens": tokens + 30}
    usage["input_tokens_details"] = {"cached_tokens": cached_tokens}
    response = {"id": f"resp_{identifier}", "model": body["model"]}
    yield {"type": "response.created", "response": response}
    yield from ({"type": "response.output_item.done", "item": item} for item in items)
    response = response | {"status": "completed", "output": [], "usage": usage}
    yield {"type": "response.completed", "response": response}


def build_chat_events(body, action, identifier, tokens, cached_tokens):
    delta, finish_reason = {"role": "assistant", "reasoning_content": "Think first."}, "stop"
    if isinstance(action, ToolCall):
        function = {"name": action.name, "arguments": json.dumps(action.arguments)}
        call = {"index": 0, "id": f"call_{identifier}", "type": "function", "function": function}
        delta["tool_calls"], finish_reason = [call], "tool_calls"
    else:
        delta["content"] = action
    usage = {"prompt_tokens": tokens, "completion_tokens": 30}
    usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
    chunk = {"id": f"chat_{identifier}", "model": body["model"], "created": 1}
    yield chunk | {"choices": [{"index": 0, "delta": delta}]}
    yield chunk | {
        "choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}],
        "usage": usage,
    }
    yield "[DONE]"


EVENT_BUILDERS = {
    "chat": build_chat_events,
    "messages": build_messages_events,
    "responses": build_responses_events,
}
