"""`ctxladder show`."""

from typing import Any

import click

from ctxladder.cli.options import archive_option, session_option


@click.command("show")
@click.argument("reference")
@session_option
@click.option("--json", "as_json", is_flag=True, help="Print the originals exactly, as JSON Lines.")
@archive_option
def run_show(reference: str, session_name: str, as_json: bool, **settings: Any) -> None:
    """Print the message 12, or the range 12-30, in full."""
    from ctxladder.cli.listings import print_excerpts, print_json_lines
    from ctxladder.cli.runtime import open_session

    with open_session(session_name, settings) as session:
        if as_json:
            print_json_lines(session.export(reference))
        else:
            print_excerpts(session.read_originals(reference), as_json)


COMMANDS = (run_show,)
