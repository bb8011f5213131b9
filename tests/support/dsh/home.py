"""A temporary dsh home directory, and the dsh processes that run in it."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
from deepseek_harness import DeepSeekHarness

from ctxladder.hosts.dsh.words import load_strings

from .model import Call, Model

OVERLAY = Path(__file__).with_name("overlay.yml")
MODULE_HOOKS_OPTION = f'--require "{OVERLAY.with_name("module-hooks.cjs").as_posix()}"'
# The text of the notice that a step failed, up to its first parameter.
FALLBACK_NOTICE = load_strings("en")["host"]["stepFailed"].partition("{")[0]


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {timeout_seconds} s"
        time.sleep(0.05)
    return result


class Home:
    def __init__(self, root):
        self.root, self.model = Path(root), Model()
        self.dsh, self.work = self.root / "dsh home", self.root / "work"
        self.archive = self.root / "archive"
        self.work.mkdir(parents=True)
        self.file_count = 0
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.root),
            "LANG": "en_US.UTF-8",
            "LC_ALL": "",
            "DSH_HOME": str(self.dsh),
            "DSH_TELEMETRY_MODE": "DISABLED",
            "DSH_TELEMETRY_DISABLED": "1",
            "DEEPSEEK_BASE_URL": self.model.url,
            "DEEPSEEK_API_KEY": "scripted-key",
            "CTXLADDER_ARCHIVE_DIRECTORY": str(self.archive),
            "REMOTE_PORT_FILE": str(self.root / "remote-port"),
        }

    def run_command(self, *command):
        process = subprocess.run(
            command,
            env=os.environ | self.environment,
            cwd=self.work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )
        assert process.returncode == 0, process.stderr
        return process

    def run_ctxladder(self, *arguments):
        return self.run_command(sys.executable, "-m", "ctxladder", *arguments).stdout

    def install(self, profile="sdk", **config):
        self.run_ctxladder("dsh", "install", "--profile", profile, "--skip-host-check")
        if config:
            self.configure(profile, **config)

    def configure(self, profile="sdk", **config):
        """Write `config` as the settings page saves it."""
        patch = self.dsh / "profiles" / profile / "cordis.patch.yml"
        patch.write_text(json.dumps([{"id": "ctxladder", "config": config}]))

    def exported(self, session):
        return self.run_ctxladder("export", "--session", session)

    def read_archive_bytes(self):
        return b"".join(path.read_bytes() for path in self.archive.iterdir())

    def remote(self, action, **params):
        port = (self.root / "remote-port").read_text()
        url, body = f"http://127.0.0.1:{port}", {"action": action, **params}
        outcome = httpx2.post(url, json=body, timeout=60, trust_env=False).json()
        assert "error" not in outcome, outcome["error"]
        return outcome["value"]

    def children(self):
        """Return the pids of the plugin's Python processes."""
        pids = []
        for child in psutil.Process(self.remote("pid")).children():
            with suppress(psutil.NoSuchProcess):
                pids += [child.pid] if "ctxladder.hosts.dsh.child" in child.cmdline() else []
        return pids

    def script_reads(self, count, lines=45, first_line=""):
        """Script `count` reads of new files, of about 22 tokens a line, and then a reply."""
        for file_index in range(self.file_count, self.file_count + count):
            rows = (
                f"note {file_index} line {n}: the build of service-{file_index}-{n} listens on port"
                f" {10_000 + file_index * 100 + n}.\n"
                for n in range(lines)
            )
            path = self.work / f"note{file_index}.txt"
            path.write_text(first_line + "".join(rows), "utf-8")
            self.model.script.append(Call("read", {"file_path": str(path)}))
        self.model.script.append(f"Read {count} notes.")
        self.file_count += count

    def resume_after_restart(self, session="s"):
        """Start dsh again, continue `session`, and return its next request."""
        with self.host() as host:
            request = host.resume(session).say("Go on.", session)
            assert FALLBACK_NOTICE not in host.errors
            return request

    @contextmanager
    def host(self, model="deepseek-flash", profile="sdk", **environment):
        with DeepSeekHarness(
            dsh_home=str(self.dsh),
            cwd=str(self.work),
            profile=profile,
            model=model,
            patches=(str(OVERLAY),),
            env=self.environment | environment,
            request_timeout_seconds=120,
            initialize_timeout_seconds=120,
        ) as harness:
            yield Host(self, harness)
        assert not self.model.faults


class Host:
    def __init__(self, home, harness):
        self.home, self.harness, self.model = home, harness, home.model

    def say(self, text, session="s", finish_reason="completed"):
        """Run a turn with `text` as its input, and return its last request."""
        result = self.harness.run(text, session_id=session)
        assert result.finish_reason == finish_reason, (result.events[-3:], self.errors)
        # A sub-agent that finishes can start a turn in another session at any time.
        return [request for request in self.model.steps if request.session == session][-1]

    def work(self, file_count, session="s", **options):
        self.home.script_reads(file_count, **options)
        return self.say(f"Read the next {file_count} notes.", session)

    def resume(self, session="s"):
        self.harness.resume_session(session)
        return self

    def command(self, line, session="s"):
        return self.home.remote("command", session=session, line=line)

    def configure(self, **config):
        self.home.remote("configure", config=config)

    @property
    def errors(self):
        return "\n".join(self.harness.client._stderr_lines)
