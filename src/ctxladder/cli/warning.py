"""Print warnings and errors to stderr."""

import re
import sys

import click

from ctxladder.core.text import strip_control_characters

_URL_WITH_CREDENTIALS = re.compile(r"postgres[\w+]*://.*(?:@|password=).*")


def warn(text: str) -> None:
    """Print `text` to stderr, after the program's name and without control characters.

    A database URL in `sys.argv` is masked, because errors quote a misplaced argument.
    """
    for match in filter(None, map(_URL_WITH_CREDENTIALS.search, sys.argv)):
        text = text.replace(match[0], "postgresql://...")
    click.echo(f"ctxladder: {strip_control_characters(text)}", err=True)
