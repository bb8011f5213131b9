"""The real host when the child is killed, suspended, moved or of another version."""

import json
import os
import signal

import psutil
import pytest

from tests.hosts.dsh.test_compaction import CHECKPOINT
from tests.support.dsh.home import wait_until


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_child_has_no_api_key_and_is_restarted_when_killed_or_unresponsive(home):
    home.install(modelSummaries=False)
    with home.host() as host:
        host.work(3)
        [first_pid] = home.children()
        assert "scripted-key" not in psutil.Process(first_pid).environ().values()
        os.kill(first_pid, signal.SIGKILL)
        host.work(1)
        [second_pid] = wait_until(lambda: set(home.children()) - {first_pid})
        host.work(1)
        os.kill(second_pid, signal.SIGSTOP)
        host.work(1)
        assert "no answer in" in host.errors
        [third_pid] = wait_until(lambda: set(home.children()) - {second_pid})
        assert CHECKPOINT in host.work(8).text
    wait_until(lambda: not is_running(third_pid))
    assert all(f"service-{index}-0 " in home.exported("s") for index in range(14))
    home.resume_after_restart()


@pytest.mark.parametrize(
    ("overrides", "expected_notice"),
    [({"python": "/moved/python"}, "cannot start Python"), ({"version": "0.0.0"}, "version 0.0.0")],
)
def test_unusable_child_falls_back_to_the_stock_engine_with_a_notice(
    home, overrides, expected_notice
):
    home.install()
    [path] = home.dsh.glob("profiles/**/ctxladder/generated.json")
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | overrides))
    with home.host() as host:
        assert "<compacted-summary>" in host.work(22).text
        host.work(2)
        assert host.command("/compact")["text"].startswith("Compacted")
        for text in (host.errors, host.command("/ladder")["text"]):
            assert expected_notice in text
            assert "not enforced" in text
            assert "ctxladder dsh install" in text
    home.install()
    assert CHECKPOINT in home.resume_after_restart().text
    assert "service-0-0 " in home.exported("s")
