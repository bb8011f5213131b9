"""The readiness route, and the drain after SIGTERM."""

import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx2
import pytest

from tests.support.conversations import make_user
from tests.support.proxy import HTTP_CLIENT
from tests.support.upstream import MockResponse

TIMEOUT_SECONDS = 60


@contextmanager
def open_stream_at_sigterm(provider, drain_seconds):
    """Yield a server that is draining, the rest of its one stream, and an event that ends that."""
    may_finish = threading.Event()

    def generate_events():
        yield {"choices": [{"index": 0, "delta": {"content": "first"}}]}
        may_finish.wait(TIMEOUT_SECONDS)
        yield "[DONE]"

    provider.script = lambda call: MockResponse(200, generate_events())
    command = [sys.executable, "-m", "ctxladder", "serve", "--upstream", provider.url]
    command += ["--port", "0", "--window", "4k", "--drain-seconds", str(drain_seconds)]
    body = {"model": "m", "stream": True, "messages": [make_user("hi")]}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"listening on (\S+),", process.stderr.readline())[1]
            with HTTP_CLIENT.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
                lines = response.iter_lines()
                assert "first" in next(lines)
                process.send_signal(signal.SIGTERM)
                assert "draining; open requests: 1" in process.stderr.readline()
                yield process, int(url.rpartition(":")[2]), lines, may_finish
        finally:
            may_finish.set()
            process.kill()


def wait_until_refused(port):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionError:
            return
    pytest.fail(f"port {port} still accepts connections after {TIMEOUT_SECONDS} s")


def test_sigterm_stops_listening_and_lets_a_stream_finish(provider, ladder):
    with open_stream_at_sigterm(provider, TIMEOUT_SECONDS) as (process, port, lines, may_finish):
        wait_until_refused(port)
        may_finish.set()
        assert "data: [DONE]" in list(lines)
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert [each.messages for each in ladder().sessions()] == [1]


def test_stream_is_interrupted_after_drain_seconds(provider):
    with open_stream_at_sigterm(provider, 0) as (process, _, lines, _):
        with pytest.raises(httpx2.TransportError):
            list(lines)
        assert process.wait(TIMEOUT_SECONDS) == 0
        assert "Traceback" not in process.stderr.read()


def test_readiness_follows_the_archive_and_needs_no_token(proxy, provider, tmp_path, caplog):
    blocking_file = tmp_path / "archive"
    blocking_file.write_text("not a directory")
    url = proxy(token="t0ken").url
    response = HTTP_CLIENT.get(f"{url}/ctxladder/ready")
    assert (response.status_code, response.json()) == (503, {"status": "archive unavailable"})
    assert str(blocking_file) in caplog.text
    assert HTTP_CLIENT.get(f"{url}/ctxladder/health").is_success
    blocking_file.unlink()
    assert HTTP_CLIENT.get(f"{url}/ctxladder/ready").json() == {"status": "ready"}
    assert provider.calls == []
