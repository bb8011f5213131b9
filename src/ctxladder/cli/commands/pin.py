"""`ctxladder pin`."""

from typing import Any

import click

from ctxladder.cli.options import archive_option, json_option, session_option


@click.command("pin", short_help="Keep text or a message in view, or list the pins.")
@click.argument("text", nargs=-1)
@session_option
@click.option("--message", "reference", metavar="REFERENCE", help="Pin this message.")
@click.option(
    "--remove", "pin_id", type=click.IntRange(1, 10**9), metavar="PIN", help="Remove this pin."
)
@json_option
@archive_option
def run_pin(
    text: tuple[str, ...],
    session_name: str,
    reference: str | None,
    pin_id: int | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Keep TEXT or a message in every checkpoint until it is unpinned, and list the pins."""
    from ctxladder.cli.listings import print_pins
    from ctxladder.cli.runtime import open_session

    with open_session(session_name, settings) as session:
        if pin_id:
            session.unpin(pin_id)
        if reference:
            session.pin(message=reference)
        if text:
            session.pin(" ".join(text))
        print_pins(session, as_json)


COMMANDS = (run_pin,)
