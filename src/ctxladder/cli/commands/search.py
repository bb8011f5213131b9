"""`ctxladder search`."""

from typing import Any

import click

from ctxladder.cli.options import archive_option, json_option, recall_limit_option
from ctxladder.cli.selection_options import optional_session_option, owner_option, since_option


@click.command("search")
@click.argument("words", nargs=-1, required=True)
@optional_session_option
@since_option
@owner_option
@click.option("--exact", is_flag=True, help="Find every verbatim occurrence of WORDS.")
@json_option
@recall_limit_option
@archive_option
def run_search(
    words: tuple[str, ...],
    session_name: str | None,
    since: float | None,
    owner_values: tuple[str, ...],
    exact: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Search the originals of all sessions, or of one, best match first."""
    from ctxladder.cli.hit_output import search_archive
    from ctxladder.cli.listings import print_excerpts
    from ctxladder.cli.runtime import open_session

    if session_name is None or since is not None or owner_values:
        search_archive(
            " ".join(words),
            session_name,
            owner_values,
            since,
            settings,
            "json" if as_json else "text",
            exact,
        )
        return
    with open_session(session_name, settings) as session:
        print_excerpts(session.excerpts(" ".join(words), exact=exact), as_json)


COMMANDS = (run_search,)
