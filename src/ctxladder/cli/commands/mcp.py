"""`ctxladder mcp`."""

from typing import Any

import click

from ctxladder.cli.options import setting_options


@click.command("mcp")
@click.option(
    "--session",
    "session_name",
    metavar="ID",
    help="Serve only this session. Without it, each call must pass a handle.",
)
@setting_options("archive_directory", "archive_url", "recall_max_bytes")
def run_mcp(session_name: str | None, **settings: Any) -> None:
    """Serve the archive's search and read tools over MCP.

    The transport is standard input and output.
    """
    import asyncio

    from ctxladder.api.ladder import Ladder
    from ctxladder.cli.warning import warn
    from ctxladder.core.errors import SettingsError
    from ctxladder.hosts.mcp import make_server, serve_stdio

    with Ladder(**settings) as ladder:
        if not ladder.settings.archive_recall:
            raise SettingsError("archive_recall", "is off, so there is no archive to serve")
        if session_name is not None:
            ladder.session(session_name)  # raises for an empty name
        if not ladder.store.exists:
            warn(f"there is no archive at {ladder.store.location} yet")
        elif session_name is not None and ladder.store.count_messages(session_name) is None:
            warn(f"the archive has no session {session_name!r} yet")
        asyncio.run(serve_stdio(make_server(ladder, session_name)))


COMMANDS = (run_mcp,)
