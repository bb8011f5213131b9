"""Find the dsh executables on this machine, check their versions, and launch one."""

import operator
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from ctxladder.core.errors import LadderError
from ctxladder.formats.logs.dsh import get_dsh_home
from ctxladder.hosts.dsh.bundle import HOST_VERSIONS
from ctxladder.hosts.dsh.setup.profiles import Profile

DSH_INSTALL_COMMAND = "pip install deepseek-harness-sdk==0.2.1rc2"
PROXY_SUGGESTION = "to use ctxladder as a proxy instead, run: ctxladder run dsh"
_WHEEL_MODULE = "deepseek_harness_runtime"
_WHEEL_PRELOAD_PATH = Path(__file__).with_name("wheel-preload.cjs")
_NON_WHEEL_SUFFIXES = (".js", ".mjs", ".cmd")  # the launchers of npm and the desktop app
_VERSION_TIMEOUT_SECONDS = 60
_VERSION_PATTERN = r"(\d+)\.(\d+)\.(\d+)(?:-([\w.-]+))?(?:\+[\w.-]+)?"
_COMPARISON_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class DshExecutable:
    """A dsh installation: the command that starts it, its location for display, and its version."""

    command: tuple[str, ...]
    location: str
    version: str

    @property
    def is_supported(self) -> bool:
        return is_version_in_range(self.version, HOST_VERSIONS)


def find_executables() -> Iterator[DshExecutable]:
    """Yield the `dsh` on PATH, then that of the wheel in this Python environment.

    Skip a duplicate version. Also skip a command that does not print a semantic version, because
    unrelated programs are named `dsh` too.
    """
    candidates: list[tuple[tuple[str, ...], str]] = []
    executable_path = shutil.which("dsh")
    if executable_path:
        candidates.append(((executable_path,), executable_path))
    if find_spec(_WHEEL_MODULE):
        script = f"from {_WHEEL_MODULE} import main; main()"
        candidates.append(((sys.executable, "-P", "-c", script), "the Python wheel"))
    seen_versions = set()
    for command, location in candidates:
        succeeded, output = query_version(*command)
        if succeeded and re.fullmatch(_VERSION_PATTERN, output) and output not in seen_versions:
            seen_versions.add(output)
            yield DshExecutable(command, location, output)


def find_supported_executable() -> DshExecutable:
    """Return the first executable with a supported version. Raise `LadderError` if none has."""
    reason = "dsh is not installed"
    for executable in find_executables():
        if executable.is_supported:
            return executable
        reason = (
            f"dsh is version {executable.version}, but the plugin requires {HOST_VERSIONS};"
            f" {PROXY_SUGGESTION}"
        )
    raise LadderError(f"{reason}; to install the tested dsh, run: {DSH_INSTALL_COMMAND}")


@cache
def query_version(*command: str) -> tuple[bool, str]:
    """Run `command` with `--version`.

    Return True and the last line of stdout on success. On failure, return False and either the
    last line of stderr or the reason that the process did not complete.
    """
    try:
        process = subprocess.run(
            [*command, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"DSH_HOME": str(get_dsh_home())},
            timeout=_VERSION_TIMEOUT_SECONDS,
        )
    except OSError as error:
        return False, error.strerror or str(error)
    except subprocess.TimeoutExpired:
        return False, f"timed out after {_VERSION_TIMEOUT_SECONDS} s"
    output = process.stderr if process.returncode else process.stdout
    return not process.returncode, output.strip().rpartition("\n")[2]


def is_version_in_range(version: str, version_range: str) -> bool:
    """Return whether `version` satisfies every comparison in `version_range`.

    Only the syntax that the bundle uses is supported, such as `>=1.2.3-rc.1 <2.0.0-0`.
    """
    return all(
        _COMPARISON_OPERATORS.get(symbol, operator.eq)(
            _parse_version(version), _parse_version(bound)
        )
        for symbol, bound in re.findall(r"([<>]?=?)(\S+)", version_range)
    )


def _parse_version(version: str) -> tuple[object, ...]:
    """Return a key for `version` that sorts by semantic version precedence."""
    *numbers, prerelease = re.findall(_VERSION_PATTERN, version)[0]
    prerelease_key = [
        (0, int(identifier), "") if identifier.isdigit() else (1, 0, identifier)
        for identifier in prerelease.split(".")
    ]
    return (*map(int, numbers), not prerelease, prerelease_key)


def build_environment(executable: DshExecutable, home: Path) -> dict[str, str]:
    """Return the environment variables with which to start `executable`.

    The wheel's dsh does not start without `DSH_HOME`, and its web UI needs `wheel-preload.cjs`.
    """
    environment = os.environ | {"DSH_HOME": str(home)}
    if Path(executable.command[0]).resolve().suffix.lower() not in _NON_WHEEL_SUFFIXES:
        escaped_path = str(_WHEEL_PRELOAD_PATH).replace("\\", "\\\\").replace('"', '\\"')
        user_options = os.environ.get("NODE_OPTIONS", "")
        environment["NODE_OPTIONS"] = f'{user_options} --require "{escaped_path}"'
    return environment


def exec_dsh(executable: DshExecutable, profile: Profile, arguments: Sequence[str]) -> NoReturn:
    """Replace this process with `executable`, running `profile` with `arguments`."""
    command = [*executable.command, "--profile", profile.name, *arguments]
    environment = build_environment(executable, profile.home)
    if sys.platform == "win32":  # Windows has no exec: wait for dsh, and let it handle Ctrl-C
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)
