"""`ctxladder run`."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ctxladder.cli.options import setting_options
from ctxladder.core.errors import LadderError
from ctxladder.hosts.launcher import DEFAULT_MODE

CLIENT_NAMES = ("claude", "codex", "opencode", "pi", "dsh")
MISSING_CLIENT_EXIT_CODE = 127  # as in a shell


@click.command(
    "run",
    short_help="Run Claude Code, Codex, OpenCode, pi or dsh behind a private proxy.",
    context_settings={"allow_interspersed_args": False},
)
@click.option(
    "--log",
    "log_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Append the proxy's log to this file.",
)
@setting_options(mode=DEFAULT_MODE)
@click.argument("client_name", metavar="CLIENT", type=click.Choice(CLIENT_NAMES))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run_agent(
    client_name: str, arguments: tuple[str, ...], log_path: Path | None, **overrides: Any
) -> None:
    """Run a coding agent with its own login, and compact its conversations.

    CLIENT is claude, codex, opencode, pi or dsh. Options go before CLIENT, and all that follows it
    is passed on, as in: ctxladder run --context-limit 100k claude --continue
    """
    from ctxladder.cli.warning import warn
    from ctxladder.hosts.extras import require_extra

    if sys.platform == "win32":
        raise LadderError("run needs Linux or macOS; on Windows, use WSL or `ctxladder serve`")
    with require_extra("run"):
        from ctxladder.cli.run_report import format_run_report
        from ctxladder.hosts.launcher.client import MissingClientError
        from ctxladder.hosts.launcher.launch import (
            create_client,
            exec_client,
            load_run_settings,
            run_client,
        )
        from ctxladder.hosts.launcher.process import exit_with_status

    settings = load_run_settings(overrides, os.environ)
    try:
        if not settings.enabled:
            exec_client(client_name, arguments)
        client = create_client(client_name, arguments)
    except MissingClientError as error:
        warn(str(error))
        sys.exit(MISSING_CLIENT_EXIT_CODE)
    exit_code, monitor = run_client(client, settings, log_path)
    with suppress(OSError):  # the terminal may have been closed
        for line in format_run_report(monitor):
            warn(line)
    exit_with_status(exit_code)


COMMANDS = (run_agent,)
