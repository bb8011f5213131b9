"""The options that select sessions by name, owner or time."""

import time
from collections.abc import Callable

import click

from ctxladder.cli.options import Command
from ctxladder.core.errors import InputError
from ctxladder.core.times import parse_time

optional_session_option = click.option(
    "--session", "session_name", metavar="ID", help="The session's name. By default, all sessions."
)
owner_option = click.option(
    "--owner",
    "owner_values",
    metavar="NAME",
    multiple=True,
    help="An owner, an x-ctxladder-user value, or - to read an API key from standard input.",
)


def time_option(flag: str, description: str) -> Callable[[Command], Command]:
    """Add an option whose value is an age or a date, and which is passed as Unix seconds."""

    def convert_time(_context: object, _parameter: object, value: str | None) -> float | None:
        try:
            return None if value is None else parse_time(value, time.time())
        except InputError as error:
            raise click.BadParameter(str(error)) from None

    help_text = f"{description} WHEN is an age such as 12h or 30d, or a date such as 2027-01-31."
    return click.option(flag, metavar="WHEN", callback=convert_time, help=help_text)


since_option = time_option("--since", "Skip what is older than WHEN.")
