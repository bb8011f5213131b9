"""Running a child process as if it were this one: the same terminal, signals and exit status."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from signal import Signals
from typing import NoReturn

# The terminal sends these to the whole foreground process group, which includes the child.
_TERMINAL_SIGNALS = {Signals.SIGINT, Signals.SIGQUIT, Signals.SIGTSTP, Signals.SIGWINCH}
_FORWARDED_SIGNALS = {Signals.SIGTERM, Signals.SIGHUP, Signals.SIGUSR1, Signals.SIGUSR2}
_AWAITED_SIGNALS = {*_TERMINAL_SIGNALS, *_FORWARDED_SIGNALS, Signals.SIGCHLD}
_PR_SET_PDEATHSIG = 1  # from prctl.h


class ChildProcess:
    """A child in this process's group. Create it on the main thread, before any other thread."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        # A signal that is ignored is discarded, and for SIGCHLD so is the exit status.
        signal.signal(Signals.SIGCHLD, lambda *_: None)
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
        self._process = subprocess.Popen(
            command,
            env=environment,
            close_fds=False,  # for arguments such as /dev/fd/63
            preexec_fn=partial(_prepare_child, previous_mask, os.getpid()),
        )

    def wait_for_exit(self) -> int:
        """Relay signals until the child ends. Return its status, or its signal's number negated."""
        pid = self._process.pid
        while True:
            changed_pid, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
            if not changed_pid:
                if number := _wait_for_signal(pid):
                    os.kill(pid, number)
            elif os.WIFSTOPPED(status):
                _stop_until_continued()
                os.kill(pid, Signals.SIGCONT)
            else:
                self._process.returncode = exit_code = os.waitstatus_to_exitcode(status)
                return exit_code


def exit_with_status(exit_code: int) -> NoReturn:
    """End this process as its child ended, so that a shell sees the same status or signal."""
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-exit_code})
        signal.raise_signal(-exit_code)
    sys.exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _prepare_child(signal_mask: set[int | Signals], parent_pid: int) -> None:
    """Run in the child before exec. On Linux it gets SIGTERM if the parent is killed."""
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(Signals.SIGTERM))
    if os.getppid() != parent_pid:
        os._exit(1)


def _wait_for_signal(child_pid: int) -> int:
    """Wait for a signal. Return its number if the child has not received it too, or else 0."""
    if sys.platform == "darwin":  # it has no sigwaitinfo
        number = signal.sigwait(_AWAITED_SIGNALS)
        return number if number in _FORWARDED_SIGNALS else 0
    info = signal.sigwaitinfo(_AWAITED_SIGNALS)
    is_from_terminal = info.si_code > 0 and info.si_signo in _TERMINAL_SIGNALS
    is_shared = is_from_terminal or info.si_pid == child_pid
    return 0 if is_shared or info.si_signo == Signals.SIGCHLD else info.si_signo


def _stop_until_continued() -> None:
    """Stop as the child has, so that the shell regains the terminal."""
    signal.raise_signal(Signals.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {Signals.SIGTSTP})  # returns after SIGCONT
    signal.pthread_sigmask(signal.SIG_BLOCK, {Signals.SIGTSTP})
