"""Decide whether the plugin can work with a dsh executable."""

import json
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ctxladder.hosts.dsh.bundle import HOST_VERSIONS, NAME, TESTED_HOST_VERSION
from ctxladder.hosts.dsh.setup.executables import DshExecutable, build_environment
from ctxladder.hosts.dsh.setup.installer import install_plugin
from ctxladder.hosts.dsh.setup.profiles import Profile

_PROBE_TIMEOUT_SECONDS = 60
_TELEMETRY_OFF = {"DSH_TELEMETRY_MODE": "DISABLED", "DSH_TELEMETRY_DISABLED": "1"}


@dataclass(frozen=True)
class HostSupport:
    """Whether the plugin can work with a dsh, and a sentence that says so."""

    is_supported: bool
    is_tested: bool
    description: str


def check_host_support(executable: DshExecutable) -> HostSupport:
    """Compare the version. For an untested one, also start dsh and run the start-up checks."""
    host = f"dsh {executable.version} ({executable.location})"
    if not executable.is_supported:
        description = f"{host} will not load the plugin, which requires {HOST_VERSIONS}"
        return HostSupport(False, False, description)
    if executable.version == TESTED_HOST_VERSION:
        return HostSupport(True, True, host)
    if failure := _probe_host(executable):
        return HostSupport(False, False, f"{host} cannot run the plugin: {failure}")
    outcome = "passed the" if failure == "" else "did not report the outcome of the"
    description = f"{host} is untested, and {outcome} plugin's start-up checks"
    return HostSupport(True, False, description)


def _probe_host(executable: DshExecutable) -> str | None:
    """Run js/host/probe.js in a temporary home. Return its failure, "" for none, or None."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        profile, result_path = Profile(Path(directory), "sdk"), Path(directory, "result.json")
        install_plugin(profile, take_over=False)
        row = {"id": "probe", "name": f"{NAME}/probe", "config": {"resultPath": str(result_path)}}
        profile.patch_path.write_text(
            json.dumps([{"id": NAME, "disabled": True}, {"insert": [row]}])
        )
        with subprocess.Popen(
            [*executable.command, "--profile", profile.name],
            cwd=directory,
            env=build_environment(executable, profile.home) | _TELEMETRY_OFF,
            stdin=subprocess.PIPE,  # dsh exits at the end of its input
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_PROBE_TIMEOUT_SECONDS)
            process.kill()
        return (
            str(json.loads(result_path.read_bytes())["failure"]) if result_path.exists() else None
        )
