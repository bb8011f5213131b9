"""A scripted model on loopback. It fetches reports, then searches the archive for the first."""

import json
from contextlib import contextmanager

from tests.support.conversations import generate_prose
from tests.support.provider import (
    assert_valid,
    count_tokens,
    extract_text,
    find_blocks,
    serve_provider,
)

SUMMARY = "Goal: read the reports\nProgress: several are read\nNext: go on\n- Nothing is amiss."
SUMMARY_INSTRUCTION = "Pause the work"  # identifies a summary request
TASK = "Read every report, then tell me the first one's code."


def generate_report(number: int) -> str:
    """Fetch a report."""
    return (
        f"{generate_prose(300, number)}\nIts code is zq{number}zq.\n{generate_prose(300, -number)}"
    )


class Script:
    """A request handler that enforces its window and each provider's rules.

    It calls the report tool `steps` times, and reports its token count times `usage_factor`.
    """

    def __init__(self, steps, window, usage_factor):
        self.steps, self.window, self.usage_factor = steps, window, usage_factor
        self.requests, self.summaries, self.rejected_requests, self.validation_errors = (
            [],
            [],
            [],
            [],
        )

    def __call__(self, path, body):
        is_responses = path.endswith("/responses")
        try:
            body = _convert_responses_request(body) if is_responses else body
            _validate_request(body)
        except Exception as error:
            self.validation_errors.append((repr(error), body))
            return 400, {"error": {"type": "invalid_request_error", "message": repr(error)}}
        tokens, is_anthropic = count_tokens(body), path.partition("?")[0].endswith("/messages")
        if tokens > self.window:
            self.rejected_requests.append(body)
            return 400, _build_overflow_error(is_anthropic, tokens, self.window)
        build_reply = (
            _build_anthropic_reply
            if is_anthropic
            else _build_responses_reply
            if is_responses
            else _build_chat_reply
        )
        return 200, build_reply(body, *self._choose_reply(body), int(tokens * self.usage_factor))

    def _choose_reply(self, body):
        """Return the reply's text, and its tool call as (id, name, arguments) or None."""
        if SUMMARY_INSTRUCTION in extract_text(body["messages"][-1]):
            self.summaries.append(body)
            return SUMMARY, None
        self.requests.append(body)
        step_index = len(self.requests) - 1
        if step_index < self.steps:
            return "", (f"call_{step_index}", "generate_report", {"number": step_index})
        if step_index == self.steps:
            return "", (f"call_{step_index}", "archive_search", {"query": "zq0zq", "exact": True})
        return f"Found: {extract_text(body['messages'][-1])}", None


@contextmanager
def serve_script(steps=10, window=8000, usage_factor=1):
    script = Script(steps, window, usage_factor)
    with serve_provider(script) as (script.url, _):
        yield script
    assert not script.validation_errors


def _validate_request(body):
    messages = [{"content": None} | message for message in body["messages"]]
    assert_valid(messages)
    assert not any(message.keys() & {"index", "time", "is_error"} for message in messages)
    thinking = body.get("thinking") or {}
    if thinking.get("type") == "enabled":
        assert 1024 <= thinking["budget_tokens"] < body["max_tokens"]
        if find_blocks(messages[-1], "tool_result"):
            first_reply = next(m for m in messages if m["role"] == "assistant")
            assert first_reply["content"][0].get("signature"), "the open turn starts with thinking"


def _convert_responses_request(body):
    """Convert a Responses request to chat messages. Each call must follow its reasoning."""
    items, messages = body.pop("input"), []
    for previous_item, item in zip([{}, *items], items, strict=False):
        match item.get("type", "message"):
            case "function_call":
                assert previous_item.get("encrypted_content") == f"e{item['call_id']}"
                call = {"id": item["call_id"], "function": {"arguments": item["arguments"]}}
                messages.append({"role": "assistant", "tool_calls": [call]})
            case "function_call_output":
                result = {"tool_call_id": item["call_id"], "content": item["output"]}
                messages.append({"role": "tool"} | result)
            case "message":
                messages.append(item | {"role": item["role"].replace("developer", "system")})
    return body | {"messages": messages, "system": body.get("instructions")}


def _build_overflow_error(is_anthropic, tokens, window):
    if is_anthropic:
        text = f"prompt is too long: {tokens} tokens > {window} maximum"
        return {"type": "error", "error": {"type": "invalid_request_error", "message": text}}
    text = (
        f"This model's maximum context length is {window} tokens."
        f" However, your messages resulted in {tokens} tokens."
    )
    return {"error": {"message": text, "code": "context_length_exceeded"}}


def _build_chat_reply(body, text, call, tokens):
    message = {"role": "assistant", "content": text or None}
    if call:
        function = {"name": call[1], "arguments": json.dumps(call[2])}
        message["tool_calls"] = [{"id": call[0], "type": "function", "function": function}]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
    usage = {"prompt_tokens": tokens, "completion_tokens": 9, "total_tokens": tokens + 9}
    envelope = {
        "id": f"r{tokens}",
        "object": "chat.completion",
        "created": 1,
        "model": body["model"],
    }
    return envelope | {"choices": [choice], "usage": usage}


def _build_responses_reply(body, text, call, tokens):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [{"type": "message", "id": f"msg_{tokens}", "role": "assistant", "content": content}]
    if call:
        reasoning = {"id": f"rs_{call[0]}", "summary": [], "encrypted_content": f"e{call[0]}"}
        call_fields = {"call_id": call[0], "name": call[1], "arguments": json.dumps(call[2])}
        output = [
            {"type": "reasoning"} | reasoning,
            {"type": "function_call", "id": f"fc_{call[0]}"} | call_fields,
        ]
    usage = {"input_tokens": tokens, "output_tokens": 9, "total_tokens": tokens + 9}
    envelope = {
        "id": f"resp_{tokens}",
        "object": "response",
        "created_at": 1,
        "model": body["model"],
    }
    return envelope | {"status": "completed", "output": output, "usage": usage}


def _build_anthropic_reply(body, text, call, tokens):
    content = [{"type": "text", "text": text}]
    if call:
        content = [{"type": "tool_use", "id": call[0], "name": call[1], "input": call[2]}]
        if (body.get("thinking") or {}).get("type") == "enabled":
            content.insert(0, {"type": "thinking", "thinking": "On.", "signature": f"s{call[0]}"})
    usage = {"input_tokens": 5, "cache_read_input_tokens": tokens - 5, "output_tokens": 9}
    envelope = {"id": f"m{tokens}", "type": "message", "role": "assistant", "model": body["model"]}
    stop_reason = "tool_use" if call else "end_turn"
    return envelope | {"content": content, "stop_reason": stop_reason, "usage": usage}


def assert_compacted_and_recalled(script, answer):
    """Assert that a model's summary, extending a live request, was used, and recall worked."""
    assert "Its code is zq0zq." in answer
    last_request_text = extract_text(script.requests[-1])
    assert "Nothing is amiss." in last_request_text
    assert TASK in last_request_text
    assert "handle=" not in last_request_text
    summary_request = script.summaries[0]
    assert summary_request["tools"] == script.requests[0]["tools"]
    assert summary_request.get("system") == script.requests[0].get("system")
    prefix = summary_request["messages"][:-2]
    assert any(request["messages"][: len(prefix)] == prefix for request in script.requests)
