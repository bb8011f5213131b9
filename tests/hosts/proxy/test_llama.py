"""The proxy with llama.cpp's server and a real model. Skipped unless both variables are set:

TEST_LLAMA_SERVER=llama-server TEST_LLAMA_MODEL=model.gguf pytest tests/hosts/proxy/test_llama.py
"""

import os
import socket
import subprocess
import time
from contextlib import suppress

import anthropic
import httpx2
import openai
import pytest

from tests.support.conversations import generate_prose, make_assistant, make_user
from tests.support.proxy import HTTP_CLIENT

SERVER, MODEL = map(os.environ.get, ("TEST_LLAMA_SERVER", "TEST_LLAMA_MODEL"))
WINDOW = 2048

pytestmark = pytest.mark.skipif(not (SERVER and MODEL), reason="needs llama.cpp and a model")


@pytest.fixture(scope="module")
def llama():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --ctx-size {WINDOW} --parallel 1 --threads 1"
    with subprocess.Popen([SERVER, "--model", MODEL, *options.split()]) as process:
        try:
            while not is_ready(f"http://127.0.0.1:{port}"):
                assert process.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def is_ready(url):
    with suppress(httpx2.TransportError):
        return HTTP_CLIENT.get(f"{url}/health").is_success
    return False


def create_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_chat_runs_past_three_windows_without_retries(llama, proxy):
    server, messages, token_count = proxy(llama, window=0), [], 0
    while token_count <= 3 * WINDOW:
        messages.append(make_user(f"Note this down: {generate_prose(200, len(messages))}"))
        with create_client(server.url).chat.completions.stream(
            model="m", messages=messages, max_tokens=12, stream_options={"include_usage": True}
        ) as stream:
            text = "".join(event.delta for event in stream if event.type == "content.delta")
        messages.append(make_assistant(text))
        full_text = " ".join(message["content"] for message in messages)
        token_count = len(
            HTTP_CLIENT.post(f"{llama}/tokenize", json={"content": full_text}).json()["tokens"]
        )
    with pytest.raises(openai.BadRequestError) as direct_error:
        create_client(llama).chat.completions.create(model="m", messages=messages[:-1])
    assert direct_error.value.type == "exceed_context_size_error"
    assert server.read_metric("sleeps_total") >= 3
    assert server.read_metric("retries_total") == 0


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_overflow_error_lowers_an_incorrect_window(llama, proxy, api):
    server = proxy(llama, window=10**5, model_summaries=False)
    messages = [(make_assistant if n % 2 else make_user)(generate_prose(200, n)) for n in range(13)]
    if api == "chat":
        create = create_client(server.url).chat.completions.create
        events = create(model="m", messages=messages, max_tokens=4, stream=True)
    elif api == "responses":
        items = [message | {"type": "message"} for message in messages]
        create = create_client(server.url).responses.create
        events = create(model="m", input=items, max_output_tokens=4, stream=True)
    else:
        create = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create
        events = create(model="m", messages=messages, max_tokens=4, stream=True)
    assert list(events)
    assert server.read_metric("retries_total") == 1
