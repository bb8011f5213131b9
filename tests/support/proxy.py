"""A proxy on a background thread, and agents that call it with the official SDKs."""

import asyncio
import json
import os
import threading
from contextlib import suppress

import anthropic
import httpx2
import openai

from ctxladder.core.settings import load_settings
from ctxladder.formats.api_formats import ServerSideHistoryError
from ctxladder.hosts.proxy.app import ProxyApp, create_server, open_listener, serve_requests
from ctxladder.hosts.proxy.auth import AccessPolicy
from ctxladder.hosts.proxy.request_cache import parse_request
from ctxladder.hosts.proxy.upstream import Upstream
from tests.support.conversations import SYSTEM_MESSAGE, generate_prose, make_user

API_KEY = "sk-test-4f1c9a7be2"
HTTP_CLIENT = httpx2.Client(trust_env=False, timeout=30)
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}


class RunningProxy:
    """A proxy for the upstream at `url`, served on a loopback port by a background thread."""

    def __init__(
        self,
        url,
        token="",
        origins=(),
        max_body_bytes=2**26,
        max_cache_bytes=2**26,
        single_user=False,
        **overrides,
    ):
        settings = load_settings({"window": 4000, **overrides}, os.environ)
        policy = AccessPolicy(token, frozenset(origins), max_body_bytes, single_user)
        app = ProxyApp(Upstream(url), settings, policy, max_cache_bytes)
        listener = open_listener("127.0.0.1", 0, policy)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server = create_server(app)
        coroutine = serve_requests(self._server, app, listener)
        self._thread = threading.Thread(target=asyncio.run, args=(coroutine,), daemon=True)
        self._thread.start()

    def post_chat(self, messages, key=API_KEY, headers=None, **fields):
        all_headers = {"authorization": f"Bearer {key}", **(headers or {})}
        body = {"model": "m", "messages": messages, **fields}
        return HTTP_CLIENT.post(f"{self.url}/v1/chat/completions", json=body, headers=all_headers)

    def get_session_name(self, messages, **options):
        return self.post_chat(messages, **options).raise_for_status().headers["x-ctxladder-session"]

    def read_metric(self, name):
        lines = HTTP_CLIENT.get(f"{self.url}/ctxladder/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith(f"ctxladder_{name}")
        )

    def stop(self, wait=True):
        self._server.should_exit = True
        if wait:
            self._thread.join()


class Agent:
    """Keeps its whole history as SDK objects, and returns a result for every tool call."""

    def __init__(self, url, stream=False, model="m"):
        self.url, self.stream, self.model = url, stream, model
        self.system = SYSTEM_MESSAGE["content"]
        self.history = [make_user("Check the orders. Never touch ledger_2019.csv.")]
        self.step_count = 0

    def run_steps(self, step_count):
        for _ in range(step_count):
            self.step_count += 1
            self.run_step(f"report_{self.step_count}\n{generate_prose(250, self.step_count)}")
        return self

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=API_KEY, http_client=HTTP_CLIENT)


class ChatAgent(Agent):
    def run_step(self, result):
        completions = self.openai.chat.completions
        request = {
            "model": self.model,
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}],
        }
        if self.stream:
            with completions.stream(**request, stream_options={"include_usage": True}) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = completions.create(**request).choices[0].message
        tool_result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}
        self.history += [message, tool_result]


class ResponsesAgent(Agent):
    def run_step(self, result):
        response = self.openai.responses.create(
            model=self.model,
            instructions=self.system,
            input=self.history,
            tools=[{"type": "function", "name": "run", "parameters": SCHEMA}],
            max_output_tokens=300,
            store=False,
            stream=self.stream,
        )
        if self.stream:
            events = list(response)
            assert [event.type for event in events].count("response.created") == 1
            response = events[-1].response
        call_id = response.output[-1].call_id
        tool_result = {"type": "function_call_output", "call_id": call_id, "output": result}
        self.history += [*response.output, tool_result]


class MessagesAgent(Agent):
    """Its cache marker moves to the newest message at every step."""

    def run_step(self, result):
        client = anthropic.Anthropic(base_url=self.url, api_key=API_KEY, http_client=HTTP_CLIENT)
        *earlier_messages, last = self.history
        content = last["content"]
        [block] = [{"type": "text", "text": content}] if isinstance(content, str) else content
        request = {
            "model": self.model,
            "system": self.system,
            "messages": [
                *earlier_messages,
                make_user([block | {"cache_control": {"type": "ephemeral"}}]),
            ],
            "tools": [{"name": "run", "input_schema": SCHEMA}],
            "max_tokens": 300,
        }
        if self.stream:
            with client.messages.stream(**request) as stream:
                content = stream.get_final_message().content
        else:
            content = client.messages.create(**request).content
        tool_result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": result}
        self.history += [{"role": "assistant", "content": content}, make_user([tool_result])]


AGENTS = {"chat": ChatAgent, "responses": ResponsesAgent, "messages": MessagesAgent}


def parse_wire_body(api_format, body):
    """Return `body` as the proxy passes it to the engine, or None if its history is server-side."""
    with suppress(ServerSideHistoryError):
        parsed = parse_request(json.dumps(body).encode(), api_format, [])
        messages = [message for message, _ in parsed.iterate_messages(0)]
        return parsed.fields | {"messages": parsed.system_messages + messages}
