"""`ctxladder replay`."""

from typing import Any

import click

from ctxladder.cli.options import (
    checkpoint_option,
    create_endpoint,
    json_option,
    model_options,
    setting_options,
)


@click.command("replay", short_help="Replay a recorded conversation step by step.")
@click.argument("file", default="-")
@click.option(
    "--session", "session_name", metavar="ID", help="Store it in the archive under this name."
)
@click.option(
    "--requests", "log_path", metavar="OUT", help="Write each request to OUT, as JSON Lines."
)
@checkpoint_option
@json_option
@model_options
@setting_options()
def run_replay(
    file: str,
    session_name: str | None,
    log_path: str | None,
    include_checkpoint: bool,
    as_json: bool,
    model: str | None,
    endpoint: str | None,
    api: str | None,
    **settings: Any,
) -> None:
    """Replay the conversation in FILE or standard input, and report its sizes and compactions."""
    from ctxladder.cli.output import print_replay
    from ctxladder.cli.runtime import open_replay, read_input

    document = read_input(file)
    summarizer = create_endpoint(endpoint, api)
    with open_replay(document, settings, model, summarizer, session_name, log_path) as (result, _):
        if log_path != "-":
            print_replay(result, as_json, include_checkpoint)


COMMANDS = (run_replay,)
