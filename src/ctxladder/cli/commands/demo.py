"""`ctxladder demo`."""

import click

from ctxladder.cli.options import checkpoint_option, json_option

DEMO_SETTINGS = {
    "window": 12_000,
    "mode": "ladder",
    "enabled": True,
    "archive_recall": True,
    "recall_max_bytes": 1024,
}
INTRODUCTION = (
    "A coding agent finds out why a service delivers some webhooks twice, and fixes it.\n"
    "Its conversation grows to twice a 12,000-token window. No model is called."
)
RECALL_QUERY = "Which port does the staging replica listen on?"


@click.command("demo", short_help="Run a bundled conversation through the engine.")
@checkpoint_option
@json_option
def run_demo(include_checkpoint: bool, as_json: bool) -> None:
    """Run a bundled conversation through the engine, and recall a fact that compaction removed.

    It needs no API key or network, and does not modify your archive.
    """
    from ctxladder.cli.output import print_replay
    from ctxladder.cli.runtime import open_replay
    from ctxladder.formats.files import read_document
    from ctxladder.replay.recording import DEMO_PATH

    with open_replay(read_document(str(DEMO_PATH)), DEMO_SETTINGS) as (result, session):
        excerpts = session.recall(RECALL_QUERY)
    if as_json:
        print_replay(result, as_json, include_checkpoint, question=RECALL_QUERY, recalled=excerpts)
        return
    click.echo(f"{INTRODUCTION}\n")
    print_replay(result, as_json, include_checkpoint)
    click.echo(f"\nNothing is lost. {RECALL_QUERY}\nFrom the archive:\n{excerpts}")


COMMANDS = (run_demo,)
