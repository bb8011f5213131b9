"""`ctxladder migrate`."""

import os
from contextlib import closing

import click

from ctxladder.cli.options import setting_options
from ctxladder.core.errors import SettingsError
from ctxladder.core.settings import ENV_PREFIX, load_settings

URL_VARIABLE = f"{ENV_PREFIX}ARCHIVE_URL"


@click.command("migrate", short_help="Copy the SQLite archive to PostgreSQL.")
@click.option(
    "--to",
    "target_url",
    metavar="URL",
    required=True,
    envvar=URL_VARIABLE,
    help=f"The URL of a PostgreSQL database whose archive is empty. Prefer {URL_VARIABLE}.",
)
@setting_options("archive_directory")
def run_migrate(target_url: str, archive_directory: str | None) -> None:
    """Copy the SQLite archive to PostgreSQL, and verify the copy.

    Stop the programs that use the archive first. The copy is one transaction, so a failure leaves
    the database empty. The SQLite file is kept.
    """
    from ctxladder.api.host import SessionStore

    overrides = {"archive_directory": archive_directory, "archive_url": "", "archive_recall": True}
    with closing(SessionStore(load_settings(overrides, os.environ))) as store:
        try:
            copy = store.copy_archive(target_url)
        except SettingsError as error:  # it names archive_url, which is not a flag of this command
            raise click.UsageError(f"--to {error.problem}") from None
    click.echo(f"Copied {store.location} to {copy.location}, and verified the copy.")
    click.echo(f"Sessions: {copy.session_count:,}. Messages: {copy.message_count:,}.")
    click.echo(f"Set {URL_VARIABLE} to use it, then delete the file: `forget` will not reach that.")


COMMANDS = (run_migrate,)
