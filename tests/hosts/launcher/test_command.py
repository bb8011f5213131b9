"""`ctxladder run` with a stand-in for the client, which the test controls through its pipes."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from ctxladder.core.errors import LadderError
from ctxladder.hosts.launcher import server
from ctxladder.hosts.proxy.upstream import Upstream
from tests.support.proxy import HTTP_CLIENT, MessagesAgent

STAND_IN = '#!/bin/sh\necho "$ANTHROPIC_BASE_URL"\nread -r exit_code\nexit "$exit_code"\n'


@pytest.fixture
def environment(tmp_path, provider):
    (tmp_path / "claude").write_text(STAND_IN)
    (tmp_path / "claude").chmod(0o755)
    variables = dict.fromkeys(
        ("PATH", "HOME", "TMPDIR", "CTXLADDER_ARCHIVE_DIRECTORY"), str(tmp_path)
    )
    return variables | {"ANTHROPIC_BASE_URL": provider.url}


@contextmanager
def start_launcher(environment, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "ctxladder", "run", *arguments]
    with subprocess.Popen(
        command, env=environment, cwd=environment["HOME"], text=True, **pipes
    ) as process:
        yield process


def test_two_runs_share_an_archive_and_report_separately(environment, provider, tmp_path):
    options = "--window", "4000", "--prices", "input=1 output=1", "claude"
    with (
        start_launcher(environment, *options) as first_process,
        start_launcher(environment, *options) as second_process,
    ):
        first_url = first_process.stdout.readline().strip()
        second_url = second_process.stdout.readline().strip()
        agent = MessagesAgent(first_url, stream=True).run_steps(24)
        agent.url = second_url
        agent.run_steps(1)
        assert "<ladder-checkpoint>" in provider.turns[-1].body["messages"][0]["content"]

        call_count = len(provider.calls)
        origin = first_url.rpartition("/")[0]
        for url in (origin, f"{origin}/{second_url.rpartition('/')[2]}"):
            assert HTTP_CLIENT.post(f"{url}/v1/messages", json={}).status_code == 403
        assert len(provider.calls) == call_count

        output, report = first_process.communicate("5\n", timeout=120)
        second_report = second_process.communicate("0\n", timeout=120)[1]
    assert (first_process.returncode, second_process.returncode, output) == (5, 0, "")
    assert re.fullmatch(
        r"ctxladder: [1-9]\d* compactions in 24 requests, which took .*\n"
        r"ctxladder: estimated saving \$[\d.]+: \$[\d.]+ instead of .*\n",
        report,
    )
    assert " in 1 request" in second_report
    assert not provider.validation_errors
    assert not list(tmp_path.glob("ctxladder-run-*"))


def test_a_missing_client_gets_one_line(environment):
    with start_launcher(environment, "codex", "--help") as process:
        expected_line = "codex is not on PATH; to install it: npm install -g @openai/codex"
        assert process.communicate(timeout=120) == ("", f"ctxladder: {expected_line}\n")
    assert process.returncode == 127


def test_proxy_variables_are_validated(monkeypatch):
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:1")
    Upstream("https://provider.test")
    monkeypatch.setenv("all_proxy", "socks://127.0.0.1:1")
    with pytest.raises(LadderError, match="ALL_PROXY or NO_PROXY is not valid"):
        Upstream("https://provider.test")


def test_disabled_runs_the_client_alone(environment, provider):
    with start_launcher(environment, "--no-enabled", "claude") as process:
        assert process.communicate("0\n", timeout=120) == (f"{provider.url}\n", "")


@pytest.mark.parametrize(
    ("address", "state", "user_offset", "is_allowed"),
    [
        ("0100007F:0800", "01", 0, True),
        ("0100007F:0800", "01", 1, False),
        ("0100007F:0800", "06", 0, False),  # closed
        ("0200007F:0800", "01", 0, False),  # the same port on another address
        ("0100007F:0801", "01", 0, False),  # the peer is not listed, as for an IPv6 socket
    ],
)
def test_the_peer_must_be_the_same_user(
    tmp_path, monkeypatch, address, state, user_offset, is_allowed
):
    rows = [
        "sl local_address rem_address st tx_queue:rx_queue tr:tm->when retrnsmt uid",
        f"0: 0100007F:0400 00000000:0000 0A 0:0 00:0 0 {os.geteuid()} 0",
        f"1: {address} 0100007F:0400 {state} 0:0 00:0 0 {os.geteuid() + user_offset} 0",
    ]
    monkeypatch.setattr(server, "SOCKET_TABLE_PATH", tmp_path / "tcp")
    assert server.is_peer_allowed(("127.0.0.1", 2048), 1024), "the system has no table"
    (tmp_path / "tcp").write_text("\n".join(rows))
    assert server.is_peer_allowed(("127.0.0.1", 2048), 1024) == is_allowed
