"""`ctxladder inspect`."""

from typing import Any

import click

from ctxladder.cli.options import archive_option, json_option, session_option


@click.command("inspect", short_help="Show each compaction, and what it took out of view.")
@session_option
@click.option(
    "--all", "include_all_names", is_flag=True, help="List every name, not just the first few."
)
@json_option
@archive_option
def run_inspect(session_name: str, include_all_names: bool, as_json: bool, **settings: Any) -> None:
    """Show each compaction, and what it took out of view."""
    from ctxladder.cli.listings import print_losses
    from ctxladder.cli.runtime import open_session

    with open_session(session_name, settings) as session:
        print_losses(session.inspect(), include_all_names, as_json)


COMMANDS = (run_inspect,)
