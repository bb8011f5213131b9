"""`ctxladder sessions`."""

from typing import Any

import click

from ctxladder.cli.options import archive_option, json_option
from ctxladder.cli.selection_options import owner_option, since_option


@click.command("sessions")
@since_option
@owner_option
@json_option
@archive_option
def run_sessions(
    since: float | None, owner_values: tuple[str, ...], as_json: bool, **settings: Any
) -> None:
    """List the sessions in the archive, the most recently used first."""
    from ctxladder.api.catalog import SessionFilter
    from ctxladder.api.ladder import Ladder
    from ctxladder.cli.listings import print_sessions
    from ctxladder.cli.runtime import describe_missing_archive
    from ctxladder.cli.selection import resolve_owners
    from ctxladder.cli.warning import warn

    with Ladder(**settings) as ladder:
        if problem := describe_missing_archive(ladder):
            warn(problem)  # not an error, because a new installation has none
            if not (as_json or owner_values):
                return
        catalog = ladder.store.catalog
        session_filter = SessionFilter(owners=resolve_owners(catalog, owner_values), since=since)
        print_sessions(
            catalog.list_sessions(session_filter), as_json, is_filtered=since is not None
        )


COMMANDS = (run_sessions,)
