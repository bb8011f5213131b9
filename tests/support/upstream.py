"""A mock provider for all three APIs, which validates requests as the real providers do."""

import hashlib
import json
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.provider import assert_valid, count_tokens, find_blocks
from tests.support.provider_rules import (
    assert_alternating,
    assert_codex_rules,
    assert_system_placement,
)

SUMMARY = "Goal: check the orders\nProgress: batches were read\n- the model wrote this tier"
CODEX_HEADER = "x-openai-internal-codex-responses-lite"
Call = namedtuple("Call", "method path headers data body api")
MockResponse = namedtuple("Answer", "status content headers", defaults=({},))
APIS = {"/chat/completions": "chat", "/responses": "responses", "/messages": "messages"}


def is_summary(call):
    return bool(call.api) and b"Pause the work." in call.data


def extract_history(body):
    history = body.get("messages", body.get("input"))
    return [{"role": "user", "content": history}] if isinstance(history, str) else history


def count_request_tokens(body):
    system = body.get("system") or body.get("instructions")
    return count_tokens(
        {"messages": extract_history(body), "system": system, "tools": body.get("tools")}
    )


def remove_fields(value, *names):
    if isinstance(value, dict):
        return {key: remove_fields(item, *names) for key, item in value.items() if key not in names}
    return [remove_fields(item, *names) for item in value] if isinstance(value, list) else value


def compute_signature(body, message_count):
    """Return a hash of the system prompt, the tools and the first `message_count` messages."""
    contents = [
        [b for b in m["content"] if b["type"] != "thinking"]
        if isinstance(m["content"], list)
        else [{"type": "text", "text": m["content"]}]
        for m in body["messages"][:message_count]
    ]
    prefix = remove_fields([body.get("system"), body.get("tools"), contents], "cache_control")
    return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()[:12]


def check_chat(call):
    assert_valid(call.body)
    assert all(m["role"] != "system" for m in call.body["messages"][1:]), "late system message"
    if any(name in call.body["model"] for name in ("gemma", "mistral")):
        assert_alternating(call.body["messages"])
    if "deepseek" in call.body["model"] and call.body.get("tools"):
        replies = [m for m in call.body["messages"] if m["role"] == "assistant"]
        assert all("reasoning_content" in m for m in replies), "must be passed back to the API"


def check_messages(call):
    body, messages = call.body, call.body["messages"]
    assert_valid(body)
    assert call.headers["anthropic-version"]
    assert body["max_tokens"] > 0
    assert {m["role"] for m in messages} <= {"user", "assistant", "system"}
    assert messages[-1]["role"] != "assistant"
    assert_system_placement(messages)
    assert call.data.count(b'"cache_control"') <= 4
    ids = [block["id"] for m in messages for block in find_blocks(m, "tool_use")]
    assert len(ids) == len(set(ids))
    for index, message in enumerate(messages):
        results = find_blocks(message, "tool_result")
        assert not results or message["content"][: len(results)] == results
        for block in find_blocks(message, "thinking"):
            is_bound = block["signature"] == compute_signature(body, index)
            assert is_bound, "The block is bound to a different conversation"


def check_responses(call):
    assert not call.body.keys() & {"messages", "system", "max_tokens", "max_completion_tokens"}
    if CODEX_HEADER in call.headers:
        assert_codex_rules(call)
    items, pending_call_ids = extract_history(call.body), []
    json.dumps(items, ensure_ascii=False).encode()
    for previous, item, following in zip([{}, *items], items, [*items[1:], {}], strict=False):
        item_type, item_id = item.get("type", "message"), item.get("id", "")
        assert "items" not in item
        if item_type == "reasoning":
            assert following.get("id") == f"msg_{item_id[3:]}", (
                "provided without its required following"
            )
        elif item_type == "message" and item_id and item["role"] == "assistant":
            assert previous.get("id") == f"rs_{item_id[4:]}", (
                "provided without its required reasoning"
            )
            assert item["phase"] == "commentary"
        elif item_type.endswith("_call"):
            pending_call_ids.append(item["call_id"])
        elif item_type.endswith("_output"):
            assert item["call_id"] in pending_call_ids, (
                "No tool call found for function call output"
            )
            pending_call_ids.remove(item["call_id"])
        if item_type == "message" and isinstance(item["content"], list):
            type_prefix = "output_" if item["role"] == "assistant" else "input_"
            assert all(part["type"].startswith(type_prefix) for part in item["content"])
    assert not pending_call_ids or call.body.get("previous_response_id"), "No tool output found"


def build_chat_reply(body, text, call_id, tokens):
    message = {"role": "assistant", "content": text, "reasoning_content": "Think first."}
    if call_id:
        function = {"name": "run", "arguments": '{"command": "orders report"}'}
        message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
    common_fields = {"id": "c", "created": 1, "model": body["model"], "object": "chat.completion"}
    usage = {"prompt_tokens": tokens, "completion_tokens": 9, "total_tokens": tokens + 9}
    stop = {"index": 0, "finish_reason": "tool_calls" if call_id else "stop"}
    calls = [tool_call | {"index": 0} for tool_call in message.get("tool_calls", ())]
    deltas = [{"role": "assistant", "content": ""}, remove_fields(message, "role", "tool_calls")]
    deltas += [{"tool_calls": calls}] if calls else []
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks.append({"choices": [stop | {"delta": {}}]})
    chunks += [{"choices": [], "usage": usage}] if body.get("stream_options") else []
    events = [common_fields | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]
    return common_fields | {"choices": [stop | {"message": message}], "usage": usage}, [
        *events,
        "[DONE]",
    ]


def build_messages_reply(body, text, call_id, tokens):
    content = [{"type": "text", "text": text}]
    if call_id:
        signature = compute_signature(body, len(body["messages"]))
        content.insert(0, {"type": "thinking", "thinking": "Think first.", "signature": signature})
        content.append({"type": "tool_use", "id": call_id, "name": "run", "input": {}})
    usage = {"input_tokens": 3, "cache_read_input_tokens": tokens - 3, "output_tokens": 1}
    common_fields = {"id": "m", "type": "message", "role": "assistant", "model": body["model"]}
    stop = {"stop_reason": "tool_use" if call_id else "end_turn"}
    events = [{"type": "message_start", "message": common_fields | {"content": [], "usage": usage}}]
    for index, block in enumerate(content):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": 9}})
    return common_fields | stop | {"content": content, "usage": usage}, [
        *events,
        {"type": "message_stop"},
    ]


def build_responses_reply(body, text, call_id, tokens):
    contents = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "role": "assistant", "content": contents, "phase": "commentary"}
    output = [
        {"type": "reasoning", "id": f"rs_{call_id}", "summary": [], "encrypted_content": "gAAA"},
        message | {"id": f"msg_{call_id}", "status": "completed"},
    ]
    if call_id:
        output.append(
            {"type": "function_call", "call_id": call_id, "name": "run", "arguments": "{}"}
        )
    common_fields = {"id": "r", "object": "response", "model": body["model"], "error": None}
    response_body = common_fields | {
        "status": "completed",
        "output": output,
        "usage": {"input_tokens": tokens},
    }
    events = [
        {"type": "response.created", "response": common_fields | {"output": [], "usage": None}}
    ]
    events += [{"type": "response.output_item.done", "item": item} for item in output]
    return response_body, [*events, {"type": "response.completed", "response": response_body}]


VALIDATORS = {"chat": check_chat, "messages": check_messages, "responses": check_responses}
REPLY_BUILDERS = {
    "chat": build_chat_reply,
    "messages": build_messages_reply,
    "responses": build_responses_reply,
}


def build_overflow_error(call, tokens, limit):
    """Return the API's own error. Responses gives no counts, and streams it after a 200."""
    contents = {
        "chat": f"Input tokens exceed the configured limit of {limit} tokens."
        f" Your messages resulted in {tokens} tokens.",
        "messages": f"prompt is too long: {tokens} tokens > {limit} maximum",
        "responses": "Your input exceeds the context window of this model.",
    }
    error = {"type": "invalid_request_error", "message": contents[call.api]}
    if call.api == "responses" and call.body.get("stream"):
        created = build_responses_reply(call.body, "", "", 0)[1][0]
        return MockResponse(200, [created, {"type": "error", "error": error}])
    return MockResponse(400, {"type": "error", "error": error})


def encode_event(event):
    if isinstance(event, bytes):
        return event
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


class Upstream(ThreadingHTTPServer):
    """`script(call)` may return a `MockResponse` with an object, bytes, or events to stream.

    `turns` are the API calls that are not summary requests.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.window, self.token_ratio = 10**6, 1.0
        self.script, self.listings = lambda call: None, {}
        self.calls, self.validation_errors, self.overflows = [], [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def turns(self):
        return [call for call in self.calls if call.api and not is_summary(call)]

    @property
    def summaries(self):
        return list(filter(is_summary, self.calls))

    def build_response(self, call):
        if not call.api:
            listing = self.listings.get(call.path.partition("?")[0])
            return (
                MockResponse(200, listing)
                if listing
                else MockResponse(404, {"error": "no such route"})
            )
        try:
            VALIDATORS[call.api](call)
        except (AssertionError, ValueError, KeyError) as error:
            self.validation_errors.append(repr(error))
            return MockResponse(
                400, {"error": {"type": "invalid_request_error", "message": str(error)}}
            )
        tokens = int(count_request_tokens(call.body) * self.token_ratio)
        if tokens > self.window:
            self.overflows.append(call)
            return build_overflow_error(call, tokens, self.window)
        text = SUMMARY if is_summary(call) else "Next batch."
        has_tool_call = call.body.get("tools") and not is_summary(call)
        call_id = f"c{len(self.calls)}" if has_tool_call else ""
        response_body, events = REPLY_BUILDERS[call.api](call.body, text, call_id, tokens)
        if CODEX_HEADER in call.headers:
            response_body["output"] = []  # its items are only in their own events
        return MockResponse(200, events if call.body.get("stream") else response_body)

    def handle_error(self, request, client_address):
        """Ignore the error: the proxy may disconnect at any time."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_call(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        route = self.path.partition("?")[0]
        api = next((name for suffix, name in APIS.items() if route.endswith(suffix)), None)
        try:
            body = json.loads(data)
        except ValueError:
            body, api = None, None
        call = Call(self.command, self.path, self.headers, data, body, api)
        self.server.calls.append(call)
        self.server.connection = self.connection
        status, content, headers = self.server.script(call) or self.server.build_response(call)
        self.send_response(status)
        for name, value in headers.items() if isinstance(headers, dict) else headers:
            self.send_header(name, value)
        if isinstance(content, dict | bytes):
            self._send_body(content if isinstance(content, bytes) else json.dumps(content).encode())
        else:
            self._send_stream(content)

    do_GET = do_POST = do_DELETE = handle_call  # noqa: N815

    def _send_body(self, data):
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _send_stream(self, events):
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for data in map(encode_event, events):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
