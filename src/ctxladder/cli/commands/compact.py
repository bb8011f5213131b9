"""`ctxladder compact`."""

from typing import Any

import click

from ctxladder.cli.options import create_endpoint, model_options, session_option, setting_options


@click.command("compact", short_help="Read one request and print the one to send.")
@click.argument("file", default="-")
@session_option
@click.option("--force", is_flag=True, help="Compact now, regardless of the trigger.")
@click.option("--focus", default="", help="What the summary must keep. Implies --force.")
@click.option("--usage", type=click.IntRange(0), metavar="N", help="Prompt tokens last reported.")
@click.option("--error", metavar="TEXT", help="The provider's error for this same request.")
@model_options
@setting_options()
def run_compact(
    file: str,
    session_name: str,
    force: bool,
    focus: str,
    usage: int | None,
    error: str | None,
    model: str | None,
    endpoint: str | None,
    api: str | None,
    **settings: Any,
) -> None:
    """Read one request from FILE or standard input, and print the one to send in the same format.

    The original messages are archived. With --endpoint, the command waits for the summary.
    """
    from ctxladder.cli.runtime import open_ladder, read_input

    document = read_input(file)
    body = document.body | ({"model": model} if model else {})
    with open_ladder(
        settings, body.get("model"), create_endpoint(endpoint, api), quiet=False
    ) as ladder:
        session = ladder.session(session_name)
        if error and not session.recover(error):
            raise click.ClickException("--error is not an error that compaction can recover from")
        with document.prefix_errors_with_name():
            outgoing = session.prepare_request(
                body, usage=usage, compact=force, wait=True, focus=focus
            )
    click.echo(document.serialize_body(outgoing))


COMMANDS = (run_compact,)
