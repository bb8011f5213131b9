"""`ctxladder forget`."""

from typing import Any

import click

from ctxladder.cli.options import archive_option, json_option
from ctxladder.cli.selection_options import owner_option, time_option


@click.command("forget", short_help="Permanently remove a text, a message or sessions.")
# Variadic, because click's error for extra arguments would print the rest of an unquoted text.
@click.argument("references", metavar="[REFERENCE]", nargs=-1)
@click.option(
    "--text",
    metavar="TEXT",
    help="Replace this text wherever it is stored. Pass - to read it from standard input, "
    "which keeps it out of the shell's history.",
)
@click.option(
    "--session",
    "session_name",
    metavar="ID",
    help="The session's name. Without it, --text covers the whole archive.",
)
@click.option(
    "--all",
    "is_whole_session",
    is_flag=True,
    help="Forget the whole session; or with --owner, every owner that it matches.",
)
@owner_option
@time_option("--older-than", "Forget the sessions that were last used before WHEN.")
@click.option("--dry-run", is_flag=True, help="List what would change, and change nothing.")
@json_option
@archive_option
def run_forget(
    references: tuple[str, ...],
    text: str | None,
    session_name: str | None,
    is_whole_session: bool,
    owner_values: tuple[str, ...],
    older_than: float | None,
    dry_run: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Permanently remove a text, the message or range REFERENCE, or whole sessions.

    To remove a secret, use --text: other messages may quote the message that introduced it.
    The command does not prompt, and never prints the text.
    """
    from ctxladder.api.catalog import SessionFilter
    from ctxladder.cli.deletion_output import DeletionTarget, print_deletion
    from ctxladder.cli.runtime import open_archive, open_session
    from ctxladder.cli.selection import read_standard_input, resolve_owners

    if dry_run:
        settings["archive_retention_days"] = 0
    if owner_values or older_than is not None:
        if references or text is not None or session_name is not None:
            raise click.UsageError(
                "--owner and --older-than take no REFERENCE, --text or --session"
            )
        with open_archive(settings) as ladder:
            catalog = ladder.store.catalog
            owners = resolve_owners(catalog, owner_values, is_ambiguity_allowed=is_whole_session)
            report = catalog.forget_sessions(
                SessionFilter(owners=owners, before=older_than), dry_run
            )
        print_deletion(report, DeletionTarget(None, None, is_text=False), dry_run, as_json)
        return
    if text is not None and references:
        raise click.UsageError("--text takes one argument and no REFERENCE; put the text in quotes")
    # A shell reads an unquoted #12 as a comment, so no argument must not mean the whole session.
    if len(references) + (text is not None) + is_whole_session != 1:
        raise click.UsageError(
            "give one of: a message's number, as in `forget 12`; --text TEXT; "
            "--owner NAME; --older-than 30d; or --all for the session"
        )
    if text is None and session_name is None:
        raise click.UsageError("--session is required, except with --text")
    reference = references[0] if references else None
    text = read_standard_input("--text") if text == "-" else text
    if session_name is None:
        with open_archive(settings) as ladder:
            report = ladder.forget(text=text or "", dry_run=dry_run)
    else:
        with open_session(session_name, settings) as session:
            report = session.forget(reference, text=text, dry_run=dry_run)
    target = DeletionTarget(session_name, reference, is_text=text is not None)
    print_deletion(report, target, dry_run, as_json)


COMMANDS = (run_forget,)
