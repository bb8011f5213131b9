"""`ctxladder compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ctxladder.cli.options import json_option, setting_options
from ctxladder.core.errors import InputError

_CONVERSATION_SUFFIXES = (".json", ".jsonl", ".gz", ".zst", ".zstd", ".db")


@click.command("compare", short_help="Show what each mode would save on your conversations.")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option(
    "--recent",
    "recent_count",
    metavar="N",
    type=click.IntRange(1, 1_000_000),
    help="Read only the N newest conversations. [all in a directory; 10 with no PATH]",
)
@click.option(
    "--html",
    "html_path",
    metavar="OUT",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write an HTML report with charts to OUT.",
)
@json_option
@click.option("--model", metavar="NAME", help="The model, overriding the one in each file.")
@setting_options(
    "window",
    "prices",
    "cache_lifetime_seconds",
    "newest_fraction",
    "context_limit",
    "context_ratio_percent",
    "retain_tokens",
    "max_summary_tokens",
    "model_summaries",
    "summarization_model",
    "archive_recall",
)
def run_compare(
    paths: tuple[str, ...],
    recent_count: int | None,
    html_path: Path | None,
    as_json: bool,
    model: str | None,
    **settings: Any,
) -> None:
    """Replay conversations under each mode, and compare its cost with what their client spent.

    A PATH is a conversation, a client's log, or a directory of them. With no PATH it reads standard
    input, or if that has no data, the newest logs of Claude Code, Codex, dsh, Gemini CLI, OpenCode
    and pi. It calls no model, and does not modify your archive.
    """
    from ctxladder.cli.compare_inputs import prepare_conversations, read_documents
    from ctxladder.cli.output import open_comparison_progress, print_comparison
    from ctxladder.formats.files import format_json_line
    from ctxladder.replay.comparison import compare_policies
    from ctxladder.replay.report import build_json_report

    if html_path:
        _validate_html_path(html_path, paths)
    conversations = prepare_conversations(read_documents(paths, recent_count), model, settings)
    configs, names, recordings = zip(*conversations, strict=True)
    comparison = compare_policies(configs, names, recordings, open_comparison_progress)
    if html_path:  # first, because a closed standard output ends the command
        from ctxladder.replay.page import render_page

        html_path.write_text(render_page(comparison), encoding="utf-8")
        click.echo(f"ctxladder: wrote {click.format_filename(html_path)}", err=True)
    if as_json:
        click.echo(format_json_line(build_json_report(comparison)))
    else:
        print_comparison(comparison)


def _validate_html_path(path: Path, input_paths: Sequence[str]) -> None:
    """Raise InputError if the directory of `path` is missing, or `path` may be a conversation."""
    if not path.parent.is_dir():
        raise InputError(f"--html {path}: there is no directory {path.parent}")
    if path.exists() and any(Path(file).exists() and path.samefile(file) for file in input_paths):
        raise InputError(f"--html {path} would overwrite a conversation")
    if path.exists() and path.suffix.lower() in _CONVERSATION_SUFFIXES:
        raise InputError(
            f"--html {path} looks like a conversation; pass an output path such as out.html"
        )


COMMANDS = (run_compare,)
