"""`ctxladder recall`."""

from typing import Any

import click

from ctxladder.cli.options import archive_option, json_option, recall_limit_option
from ctxladder.cli.selection_options import optional_session_option, owner_option, since_option


@click.command("recall")
@click.argument("question", nargs=-1, required=True)
@optional_session_option
@since_option
@owner_option
@json_option
@recall_limit_option
@archive_option
def run_recall(
    question: tuple[str, ...],
    session_name: str | None,
    since: float | None,
    owner_values: tuple[str, ...],
    as_json: bool,
    **settings: Any,
) -> None:
    """Print what recall gives a model for QUESTION, from all sessions or from one."""
    from ctxladder.cli.hit_output import search_archive
    from ctxladder.cli.listings import print_excerpts, print_recalled_text
    from ctxladder.cli.runtime import open_session

    if session_name is None or since is not None or owner_values:
        search_archive(
            " ".join(question),
            session_name,
            owner_values,
            since,
            settings,
            "json" if as_json else "recalled",
        )
        return
    with open_session(session_name, settings) as session:
        if as_json:
            print_excerpts(session.excerpts(" ".join(question)), as_json)
        else:
            print_recalled_text(session.recall(" ".join(question)))


COMMANDS = (run_recall,)
