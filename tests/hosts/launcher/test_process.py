"""The terminal, signals and exit status belong to the child."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.dsh.home import wait_until

PARENT = """
import fcntl, os, sys, termios
from ctxladder.hosts.launcher.process import ChildProcess, exit_with_status

if os.isatty(0):  # start a job in the foreground of a new terminal, as a shell does
    import signal
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    if pid := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.setpgid(0, 0)
    os.tcsetpgrp(0, os.getpid())
child = ChildProcess([sys.executable, "-I", "-u", "-c", sys.argv[1]], os.environ)
exit_with_status(child.wait_for_exit())
"""
# It prints its pid, and then each signal's name with whether its parent sent it.
SIGNAL_PRINTER = """
import os, signal
numbers = {signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1}
signal.signal(signal.SIGTSTP, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print(os.getpid())
while (info := signal.sigwaitinfo(numbers)).si_signo != signal.SIGTERM:
    print(signal.Signals(info.si_signo).name, info.si_pid == os.getppid())
raise SystemExit(7)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses sigwaitinfo and prctl")


@contextmanager
def start_signal_printer(stdin=subprocess.DEVNULL):
    """Yield the outermost process, the launcher and its child."""
    command = [sys.executable, "-c", PARENT, SIGNAL_PRINTER]
    with subprocess.Popen(
        command, stdin=stdin, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        child = psutil.Process(int(process.stdout.readline()))
        launcher = child.parent()
        try:
            yield process, launcher, child
        finally:
            for member in (child, launcher):
                with suppress(psutil.NoSuchProcess):
                    member.kill()


@pytest.fixture
def terminal():
    descriptors = pty.openpty()
    yield descriptors
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.mark.parametrize(
    ("source", "expected_code"),
    [
        ("raise SystemExit(3)", 3),
        ("import os; os.kill(os.getpid(), 15)", -15),
        ("import os; os.kill(os.getpid(), 9)", -9),
    ],
)
def test_exit_status_is_the_childs(source, expected_code):
    command = [sys.executable, "-c", PARENT, source]
    assert subprocess.call(command, stdin=subprocess.DEVNULL) == expected_code


def test_signals_for_the_launcher_are_forwarded():
    with start_signal_printer() as (process, launcher, _):
        for number in (signal.SIGINT, signal.SIGHUP):
            launcher.send_signal(number)
            assert process.stdout.readline() == f"{number.name} True\n"
        launcher.terminate()
        assert process.wait() == 7


def test_ctrl_c_reaches_the_child_once(terminal):
    with start_signal_printer(terminal[1]) as (process, launcher, _):
        os.write(terminal[0], b"\x03")
        assert process.stdout.readline() == "SIGINT False\n"
        launcher.send_signal(signal.SIGUSR1)  # a forwarded SIGINT would be delivered before it
        assert process.stdout.readline() == "SIGUSR1 True\n"


@pytest.mark.parametrize("cause", ["ctrl-z", "child alone"])
def test_launcher_stops_and_continues_with_the_child(terminal, cause):
    with start_signal_printer(terminal[1]) as (process, launcher, child):
        if cause == "ctrl-z":
            os.write(terminal[0], b"\x1a")
        else:
            child.suspend()
        wait_until(lambda: launcher.status() == child.status() == psutil.STATUS_STOPPED)
        launcher.resume()
        launcher.terminate()
        assert process.wait() == 7


def test_child_is_terminated_when_the_launcher_is_killed():
    with start_signal_printer() as (process, launcher, _):
        launcher.kill()
        assert process.communicate(timeout=60)[0] == ""  # the child has closed the pipe
