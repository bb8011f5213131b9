"""`ctxladder import`."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ctxladder.cli.options import archive_option, json_option, setting_options
from ctxladder.core.errors import InputError

if TYPE_CHECKING:
    from ctxladder.formats.logs.discovery import LogSource

_DESCRIPTIONS = {
    "added": "added",
    "updated": "updated",
    "unchanged": "unchanged",
    "live": "skipped: already archived by the proxy or the plugin",
    "forgotten": "skipped: forgotten, in whole or in part",
    "expired": "skipped: older than archive_retention_days",
    "other_owner": "skipped: already imported for another owner",
    "failed": "could not be read",
}


@click.command("import", short_help="Archive coding agents' logs, so that they can be searched.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--owner", metavar="NAME", help="The owner of the new sessions, if it is not you.")
@json_option
@setting_options("archive_retention_days")
@archive_option
def run_import(paths: tuple[str, ...], owner: str | None, as_json: bool, **settings: Any) -> None:
    """Archive and index the logs in each PATH: a file, a directory or an OpenCode database.

    Running it again adds only what is new, and never restores what was forgotten. It exits with
    status 1 if a log could not be read or has another owner, after importing the others.
    """
    from ctxladder.api.importer import LogImporter
    from ctxladder.api.ladder import Ladder
    from ctxladder.cli.listings import print_json
    from ctxladder.cli.progress import track_progress
    from ctxladder.cli.warning import warn
    from ctxladder.formats.logs import NoConversationError

    sources, counts, message_count = _list_sources(paths), Counter[str](), 0
    with Ladder(**settings) as ladder:
        importer = LogImporter(ladder.store, ladder.settings, owner)
        for source in track_progress(sources, "Importing"):
            try:
                result = importer.import_log(source)
            except InputError as error:
                if source.name in paths or not isinstance(error, NoConversationError):
                    warn(str(error))
                    counts["failed"] += 1
                continue
            if result.warning:
                warn(f"{source.name}: {result.warning}")
            counts[result.outcome] += 1
            message_count += result.message_count
    if not counts:
        raise InputError(f"there is no conversation in {', '.join(paths)}")
    if as_json:
        print_json({key: counts[key] for key in _DESCRIPTIONS} | {"messages": message_count})
    else:
        click.echo(f"Imported {message_count:,} message{'s' * (message_count != 1)}. Logs:")
        for key, description in _DESCRIPTIONS.items():
            if counts[key]:
                click.echo(f"{counts[key]:>8,} {description}")
    if counts["failed"] or counts["other_owner"]:
        raise SystemExit(1)


def _list_sources(paths: Iterable[str]) -> list["LogSource"]:
    """Sort by path, in which the clients put a log before those of its forks and sub-agents."""
    from ctxladder.formats.logs.discovery import LogSource, find_logs

    sources = set()
    for path in paths:
        if path == "-":
            raise InputError("import reads files and directories, not standard input")
        if (found := find_logs(path)) is None:
            found = [LogSource(path, Path(path).stat().st_mtime if Path(path).exists() else 0)]
        sources.update(found)
    return sorted(sources, key=lambda source: source.name)


COMMANDS = (run_import,)
