"""The proxy as an HTTP server: forwarding, access control, failures and the command."""

import ast
import asyncio
import gzip
import http.client
import json
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest
import zstandard

from ctxladder.api.host import HostSession
from ctxladder.hosts.proxy.upstream import describe_http_error
from tests.support.conversations import generate_history, generate_prose, list_requests, make_user
from tests.support.provider import extract_text
from tests.support.proxy import API_KEY, HTTP_CLIENT, ChatAgent
from tests.support.upstream import MockResponse, build_chat_reply, encode_event

SERVE_COMMAND = [sys.executable, "-m", "ctxladder", "serve"]
EVENTS = build_chat_reply({"model": "m"}, "First words", "", 9)[1]


@pytest.mark.parametrize(
    ("route", "data"),
    [
        (
            "chat/completions",
            '{ "messages":[{"content":"caf\\u00e9","role":"user"}],"model":"m","n":1.0}',
        ),
        (
            "messages?beta=true",
            '{"model":"m",\n"max_tokens":9,"messages":[{"role":"user","content":"é"}]}',
        ),
        ("responses", '{"model": "m", "input": "Hello",  "instructions": null}'),
        (
            "responses",
            json.dumps({"input": generate_history(30)[1:2] * 900, "previous_response_id": "r"}),
        ),
        ("responses", json.dumps({"input": generate_history(30)[1:2] * 900, "conversation": "c"})),
        ("responses", json.dumps({"input": [{"id": "rs_1"}, *generate_history(30)[1:2] * 900]})),
        ("messages/count_tokens", json.dumps({"messages": generate_history(30)})),
        ("threads/t/messages", '{"role": "user", "content": "Hello"}'),
        ("files/a%2Fb?x=1&x=%20", "\x00 not JSON"),
    ],
    ids=lambda value: value[:24],
)
def test_unedited_request_is_forwarded_byte_for_byte(proxy, provider, caplog, route, data):
    provider.script = lambda call: MockResponse(200, b'{ "raw" :  "spacing" }')
    headers = {"x-api-key": API_KEY, "anthropic-beta": "a,b", "user-agent": "test-agent"}
    response = HTTP_CLIENT.post(f"{proxy().url}/v1/{route}", content=data, headers=headers)
    [call] = provider.calls
    assert (call.path, call.data) == (f"/v1/{route}", data.encode())
    assert {name: call.headers[name] for name in headers} == headers
    assert call.headers["host"] in provider.url
    assert response.content == b'{ "raw" :  "spacing" }'
    assert not caplog.text


@pytest.mark.parametrize(("base", "path"), [("/v1/", "/v1/models"), ("/api", "/api/v1/models")])
def test_other_routes_relay_response_headers_and_store_no_cookies(proxy, provider, base, path):
    headers = [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("content-encoding", "gzip")]
    provider.script = lambda call: MockResponse(200, gzip.compress(b'{"data": []}'), headers)
    url = proxy(provider.url + base).url
    for _ in range(2):
        response = httpx2.get(f"{url}/v1/models", trust_env=False)
    assert response.json() == {"data": []}
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert [(call.path, call.headers["cookie"]) for call in provider.calls] == [(path, None)] * 2


def test_rate_limit_error_and_headers_are_relayed_without_retry(proxy, provider):
    rate_limit_headers = {
        "retry-after": "7",
        "x-should-retry": "false",
        "x-ratelimit-remaining-tokens": "0",
    }
    error = {"error": {"message": "This request exceeds the limit of 3000 tokens a minute"}}
    provider.script = lambda call: MockResponse(429, error, rate_limit_headers)
    with pytest.raises(openai.RateLimitError) as raised:
        ChatAgent(proxy().url).run_steps(1)
    assert raised.value.response.json() == error
    assert {
        name: raised.value.response.headers[name] for name in rate_limit_headers
    } == rate_limit_headers
    assert len(provider.calls) == 1


def test_non_overflow_stream_error_is_relayed_without_retry(proxy, provider):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    provider.script = lambda call: MockResponse(200, [{"type": "ping"}, error])
    client = anthropic.Anthropic(base_url=proxy().url, api_key=API_KEY, http_client=HTTP_CLIENT)
    with pytest.raises(anthropic.APIStatusError, match="Overloaded"):
        list(
            client.messages.create(model="m", max_tokens=9, messages=[make_user("Hi")], stream=True)
        )
    assert len(provider.calls) == 1


def open_stream(server):
    body = {"model": "m", "messages": generate_history(1), "stream": True}
    return HTTP_CLIENT.stream("POST", f"{server.url}/v1/chat/completions", json=body)


def test_stream_is_relayed_before_it_ends(proxy, provider):
    content_received, wait_results = threading.Event(), []

    def generate_events():
        yield from EVENTS[:2]
        wait_results.append(content_received.wait(20))
        yield from EVENTS[2:]

    provider.script, received = lambda call: MockResponse(200, generate_events()), b""
    with open_stream(proxy()) as response:
        for chunk in response.iter_raw():
            received += chunk
            if b"First words" in received:
                content_received.set()
    assert wait_results == [True]
    assert received == b"".join(map(encode_event, EVENTS))


@pytest.mark.parametrize("has_content", [False, True])
def test_client_disconnect_cancels_the_upstream_call(proxy, provider, has_content):
    request_received, connection_closed = threading.Event(), threading.Event()

    def wait_for_disconnect():
        request_received.set()
        if not provider.connection.recv(1):
            connection_closed.set()

    def generate_events():
        yield from EVENTS[:2]
        wait_for_disconnect()

    provider.script = lambda call: (
        MockResponse(200, generate_events()) if has_content else wait_for_disconnect()
    )
    server = proxy()
    client = http.client.HTTPConnection(server.url.removeprefix("http://"))
    client.request("POST", "/v1/chat/completions", json.dumps({"messages": generate_history(1)}))
    assert request_received.wait(20)
    client.close()
    assert connection_closed.wait(20)
    assert server.read_metric("hangups_total") == 1


def test_interrupted_stream_is_an_error_for_the_client(proxy, provider, caplog):
    def generate_events():
        yield from EVENTS[:2]
        raise ConnectionError

    provider.script = lambda call: MockResponse(200, generate_events())
    with pytest.raises(httpx2.RemoteProtocolError), open_stream(proxy()) as response:
        response.read()
    assert "was interrupted" in caplog.text


def test_unreachable_upstream_returns_502(proxy):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        response = proxy(f"http://127.0.0.1:{unused_socket.getsockname()[1]}", window=0).post_chat(
            generate_history(1)
        )
    assert response.status_code == 502
    assert (
        response.json()["error"]["message"] == "ctxladder: no response from 127.0.0.1: ConnectError"
    )


def test_untrusted_certificate_is_named():
    error = httpx2.ConnectError("")
    error.__cause__ = OSError()
    error.__cause__.__context__ = ssl.SSLCertVerificationError()
    assert "SSL_CERT_FILE" in describe_http_error(error)


@pytest.mark.parametrize("failure", ["bug", "archive", "input", "no room"])
def test_request_is_forwarded_unchanged_if_the_step_fails(
    proxy, provider, monkeypatch, tmp_path, caplog, failure
):
    messages = generate_history(20)
    if failure == "bug":
        monkeypatch.setattr(HostSession, "begin_step", lambda *_, **__: {}[API_KEY])
    elif failure == "archive":
        (tmp_path / "archive").write_text("a file instead of the directory")
    elif failure == "input":
        messages[3] = messages[3] | {"content": 5}
    else:
        messages[0] = {"role": "system", "content": extract_text(messages)}
    response = proxy(model_summaries=False).post_chat(messages)
    assert response.status_code == 200
    assert [call.data for call in provider.calls] == [response.request.content]
    assert "the engine failed, so the request is not compacted" in caplog.text
    assert API_KEY not in caplog.text


def test_disabled_proxy_forwards_without_creating_an_archive(proxy, provider, tmp_path):
    response = proxy(enabled=False).post_chat(generate_history(20))
    assert [call.data for call in provider.calls] == [response.request.content]
    assert not (tmp_path / "archive").exists()


@pytest.mark.parametrize(
    ("name", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress)]
)
def test_compressed_request_is_compacted_and_size_limited(proxy, provider, name, compress):
    url = f"{proxy(max_body_bytes=2**20, model_summaries=False).url}/v1/chat/completions"
    data, headers = (
        json.dumps({"model": "m", "messages": generate_history(20)}),
        {"content-encoding": name},
    )
    assert (
        HTTP_CLIENT.post(url, content=compress(data.encode()), headers=headers).status_code == 200
    )
    assert "<ladder-checkpoint>" in extract_text(provider.calls[0].body)
    assert "content-encoding" not in provider.calls[0].headers
    assert HTTP_CLIENT.post(url, content=compress(b" " * 2**21), headers=headers).status_code == 413


def test_unpaired_surrogate_is_replaced(proxy, provider):
    data = json.dumps({"model": "m", "messages": [make_user("half \ud83d")]})
    assert HTTP_CLIENT.post(f"{proxy().url}/v1/chat/completions", content=data).status_code == 200
    assert provider.calls[0].body["messages"] == [make_user("half \ufffd")]


def test_foreign_origins_large_bodies_and_path_traversal_are_rejected(proxy, provider):
    server = proxy(origins=["https://chat.example"], max_body_bytes=2**20)
    for headers, status in [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://localhost.other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "other.example"}, 403),
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "https://chat.example", "sec-fetch-site": "cross-site"}, 200),
    ]:
        assert server.post_chat(generate_history(1), headers=headers).status_code == status
    for content in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        response = HTTP_CLIENT.post(f"{server.url}/v1/messages", content=content)
        assert response.status_code == 413
        assert "1 MiB" in response.json()["error"]["message"]
    assert HTTP_CLIENT.get(f"{server.url}/v1/%2e%2e/admin").status_code == 400
    assert len(provider.calls) == 2


def test_token_is_required_except_for_the_health_route(proxy, provider):
    server = proxy(token="t0ken")
    assert server.post_chat(generate_history(1)).status_code == 401
    assert (
        server.post_chat(generate_history(1), headers={"x-ctxladder-token": "wrong"}).status_code
        == 401
    )
    assert HTTP_CLIENT.get(f"{server.url}/ctxladder/metrics").status_code == 401
    assert HTTP_CLIENT.get(f"{server.url}/ctxladder/health").json() == {"status": "ok"}
    assert server.post_chat(
        generate_history(1), headers={"x-ctxladder-token": "t0ken", "host": "box"}
    ).is_success
    [call] = provider.calls
    assert "t0ken" not in str(call.headers)


def test_concurrent_conversations_are_isolated(proxy, provider, ladder):
    server = proxy()

    def run_conversation(seed):
        for history in list_requests(
            [*generate_history(1)[:2], *generate_history(7, seed=seed)[2:]]
        ):
            assert "Next batch." in server.post_chat(history, stream=True, user=str(seed)).text

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(run_conversation, range(12)))
    for call in provider.calls:
        seeds = set(re.findall(r"report_(\d+)_", call.data.decode()))
        assert len(seeds | {call.body.get("user")} - {None}) <= 1
    assert [session.messages for session in ladder().sessions()].count(
        len(generate_history(7)) - 1
    ) == 12


def test_code_examples_in_the_docs_run(proxy, provider, monkeypatch):
    markdown = (Path(__file__).parents[3] / "docs" / "proxy.md").read_text("utf-8")
    markdown = markdown.replace("http://127.0.0.1:8484", proxy(model_summaries=False).url)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, API_KEY)
    names = {
        "model": "m",
        "messages": [make_user(generate_prose(6000))],
        "question": generate_prose(6000),
    }
    for example in re.findall(r"(?s)```python\n(.*?)```", markdown):
        if coroutine := eval(
            compile(example, "docs", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names
        ):
            asyncio.run(coroutine)
    assert [call.api for call in provider.calls] == [
        "chat",
        "responses",
        "messages",
        "chat",
        "chat",
    ]
    assert all(b"characters left out" in call.data for call in provider.calls)


def test_serve_command_logs_compactions_and_exits_on_sigint(provider):
    arguments = ["--upstream", provider.url, "--port", "0", "--window", "4k"]
    with subprocess.Popen(
        [*SERVE_COMMAND, *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = re.search(r"listening on (http://127.0.0.1:\d+)", process.stderr.readline())[1]
            ChatAgent(url, stream=True).run_steps(12)
            metrics = HTTP_CLIENT.get(f"{url}/ctxladder/metrics").text
        finally:
            process.send_signal(signal.SIGINT)
        lines = process.stderr.read().splitlines()
    compaction_count = sum(map(float, re.findall(r"(?m)^ctxladder_sleeps_total.* (\S+)$", metrics)))
    assert process.returncode == 0
    assert len(lines) == compaction_count > 0
    assert re.search(
        r"compaction in auto-\S+ \(trigger\): [\d,]+ -> [\d,]+ tokens, compacted #1-", lines[0]
    )


def test_serve_command_reports_invalid_options_in_one_line(provider):
    used_port = ["--upstream", provider.url, "--port", str(provider.server_port)]
    for arguments, expected_message in [
        (["--upstream", "api.example.com"], "--upstream must be a URL"),
        ([*used_port, "--host", "0.0.0.0"], "--token is required to listen on"),
        (
            [*used_port, "--host", "0.0.0.0", "--token", "t0ken", "--single-user"],
            "--host must be a loopback address with --single-user",
        ),
        (used_port, "already in use"),
    ]:
        result = subprocess.run(
            [*SERVE_COMMAND, *arguments], capture_output=True, text=True, timeout=60
        )
        [line] = result.stderr.splitlines()
        assert result.returncode
        assert expected_message in line
