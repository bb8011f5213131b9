"""`ctxladder export`."""

from collections import deque
from dataclasses import asdict
from typing import Any

import click

from ctxladder.cli.options import archive_option
from ctxladder.cli.selection_options import owner_option
from ctxladder.core.errors import ArchiveError


@click.command("export")
@click.option("--session", "session_name", metavar="ID", help="The session's name.")
@owner_option
@click.option(
    "--all", "is_every_owner", is_flag=True, help="Accept every owner that --owner matches."
)
@click.option("--all-branches", is_flag=True, help="Include abandoned branches.")
@archive_option
def run_export(
    session_name: str | None,
    owner_values: tuple[str, ...],
    is_every_owner: bool,
    all_branches: bool,
    **settings: Any,
) -> None:
    """Print a session's originals as JSON Lines, or with --owner one line for each session.

    If the archive is damaged, it prints a session's intact messages and exits with status 1.
    """
    if (session_name is None) == (not owner_values):
        raise click.UsageError("give either --session ID or --owner NAME")
    if session_name is None:
        _export_owners(owner_values, is_every_owner, settings)
    else:
        _export_session(session_name, all_branches, settings)


def _export_owners(values: tuple[str, ...], is_every_owner: bool, settings: dict[str, Any]) -> None:
    """Print all that a person wrote or was sent, so abandoned branches and pins are included."""
    from ctxladder.api.catalog import SessionFilter
    from ctxladder.cli.listings import print_json_lines
    from ctxladder.cli.runtime import open_archive
    from ctxladder.cli.selection import resolve_owners

    with open_archive(settings) as ladder:
        catalog = ladder.store.catalog
        owners = resolve_owners(catalog, values, is_ambiguity_allowed=is_every_owner)
        for overview in catalog.list_sessions(SessionFilter(owners=owners)):
            session = ladder.store.open_archive(overview.name, ladder.settings)
            pins = [pin.text for pin in session.pins() if pin.reference is None]
            messages = session.export(all_branches=True)
            print_json_lines([asdict(overview) | {"pins": pins, "messages": messages}])


def _export_session(session_name: str, all_branches: bool, settings: dict[str, Any]) -> None:
    from ctxladder.cli.listings import print_json_lines
    from ctxladder.cli.runtime import open_session

    with open_session(session_name, settings) as session:
        try:
            # A first pass detects damage, which changes what is printed.
            deque(session.iterate_export(all_branches=all_branches), maxlen=0)
        except ArchiveError as error:
            damaged_count = total_count = 0
            for message in session.iterate_salvage():
                total_count += 1
                if message is None:
                    damaged_count += 1
                else:
                    print_json_lines([message])
            counts = f"{damaged_count:,} of the branch's {total_count:,} messages"
            raise ArchiveError(f"{counts} could not be printed: {error}") from None
        print_json_lines(session.iterate_export(all_branches=all_branches))


COMMANDS = (run_export,)
