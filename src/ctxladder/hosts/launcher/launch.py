"""One run, from the client's name to its exit status."""

import logging
import os
import secrets
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from ctxladder.api.ladder import Ladder
from ctxladder.core.errors import SettingsError
from ctxladder.core.settings import ENV_PREFIX, Settings, load_settings
from ctxladder.hosts.launcher import DEFAULT_MODE
from ctxladder.hosts.launcher.claude import ClaudeCode
from ctxladder.hosts.launcher.client import Client, Gateway, exempt_loopback
from ctxladder.hosts.launcher.codex import Codex
from ctxladder.hosts.launcher.monitor import RunMonitor
from ctxladder.hosts.launcher.plugin_clients import Dsh, OpenCode, Pi, PluginClient
from ctxladder.hosts.launcher.process import ChildProcess
from ctxladder.hosts.launcher.server import POLICY, GatewayApp
from ctxladder.hosts.proxy.app import open_listener
from ctxladder.hosts.proxy.upstream import Upstream

CLIENTS: dict[str, type[Client]] = {
    client.name: client for client in (ClaudeCode, Codex, OpenCode, Pi, Dsh)
}
_MODE_SETTINGS = ("mode", "context_limit", "context_ratio_percent", "newest_fraction")


def load_run_settings(overrides: Mapping[str, object], environment: Mapping[str, str]) -> Settings:
    """Return the settings, with `DEFAULT_MODE` unless the user gave a mode or its parameter."""
    has_mode = any(
        overrides.get(name) or environment.get(ENV_PREFIX + name.upper()) for name in _MODE_SETTINGS
    )
    return load_settings(
        overrides if has_mode else {**overrides, "mode": DEFAULT_MODE}, environment
    )


def exec_client(name: str, arguments: Sequence[str]) -> NoReturn:
    """Replace this process with the client `name`, without a proxy."""
    executable = CLIENTS[name].find_executable(os.environ)
    command = [*executable.command, *arguments]
    os.execve(command[0], command, {**os.environ, **executable.variables})


def create_client(name: str, arguments: Sequence[str]) -> Client:
    """Return the client `name`. Raises `LadderError` if it is missing or cannot be proxied."""
    client = CLIENTS[name](arguments, os.environ)
    os.environ.update(client.environment)  # the proxy takes the client's route to the provider
    # A plugin names the URL later, but invalid proxy variables must fail before the client starts.
    url = "https://localhost" if isinstance(client, PluginClient) else client.get_upstream_url({})
    try:
        Upstream(url)
    except SettingsError as error:
        raise client.make_refusal(f"its base URL {error.problem}") from None
    return client


def run_client(client: Client, settings: Settings, log_path: Path | None) -> tuple[int, RunMonitor]:
    """Run `client` behind a private proxy. Return its exit code and the record of the run.

    The proxy is a thread of this process, so it cannot outlive it. Nothing is printed.
    """
    monitor, secret = RunMonitor(client, settings), secrets.token_hex(16)
    _redirect_logging(monitor, log_path)
    with (
        Ladder(**msgspec.structs.asdict(settings)) as ladder,
        open_listener("127.0.0.1", 0, POLICY) as listener,
        tempfile.TemporaryDirectory(prefix="ctxladder-run-") as directory,
    ):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}"
        app = GatewayApp(client, ladder, monitor, secret)
        invocation = client.build_invocation(Gateway(url, settings.archive_recall, Path(directory)))
        variables = {**exempt_loopback(client.environment), **invocation.variables}
        child = ChildProcess(invocation.command, client.environment | variables)
        with app.serve_in_thread(listener):
            exit_code = child.wait_for_exit()
            logging.getLogger("ctxladder").removeHandler(monitor)  # summaries are now cancelled
    return exit_code, monitor


def _redirect_logging(monitor: RunMonitor, log_path: Path | None) -> None:
    """Keep every library's log and warnings off the client's screen."""
    handler = logging.FileHandler(log_path, encoding="utf-8") if log_path else logging.NullHandler()
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("ctxladder").setLevel(logging.INFO)
    logging.getLogger("ctxladder").addHandler(monitor)
