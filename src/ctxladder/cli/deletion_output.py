"""Render the report of `ctxladder forget`. It names locations, and never quotes their content."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import click

from ctxladder.api.host import DeletionReport, SessionMatches
from ctxladder.cli.listings import get_line_width, print_json_lines
from ctxladder.core.redaction import REDACTION_MARKER
from ctxladder.core.text import truncate_to_line


@dataclass(frozen=True)
class DeletionTarget:
    """What was to be forgotten: a text, the messages at `reference`, or else sessions."""

    session_name: str | None
    reference: str | None
    is_text: bool


def print_deletion(
    report: DeletionReport, target: DeletionTarget, dry_run: bool, as_json: bool
) -> None:
    """Print what was changed, or with `dry_run` would be, and what may still hold the content."""
    if as_json:
        print_json_lines([{"dry_run": dry_run} | asdict(report)])
        return
    if target.is_text:
        _print_text_deletion(report, target.session_name is None, dry_run)
    elif target.reference is not None:
        _print_message_deletion(report, target.reference, dry_run)
    elif target.session_name is None:
        verb, count = "Would forget" if dry_run else "Forgot", len(report.removed)
        _print_matches(f"{verb} {count:,} {_pluralize('session', count)}:", report.removed)
        _print_matches("Their forks keep their own copies of:", report.remaining)
        if not count:
            click.echo("No session matches.")
    else:
        _print_matches(
            "Would forget the session:" if dry_run else "Forgot the session:", report.removed
        )
        _print_matches("Its forks and duplicates keep their own copies of:", report.remaining)
    if dry_run:
        click.echo("Dry run: nothing was changed.")


def _print_text_deletion(report: DeletionReport, is_whole_archive: bool, dry_run: bool) -> None:
    if report.removed:
        verb = "Would replace" if dry_run else "Replaced"
        _print_matches(f"{verb} the text with {REDACTION_MARKER} in:", report.removed)
    else:
        scope = "the archive" if is_whole_archive else "this session or its forks"
        click.echo(f"Nothing in {scope} holds the text. The match is exact and case-sensitive.")
    if not dry_run:
        click.echo("If it is sent again, it will be replaced.")
    if not is_whole_archive:
        _print_matches("Other sessions have copies of those messages:", report.remaining)
        click.echo("Other sessions may hold the text. To cover them too, omit --session.")


def _print_message_deletion(report: DeletionReport, reference: str, dry_run: bool) -> None:
    label = f"message{'s' if '-' in reference else ''} {truncate_to_line(reference, 40)}"
    if report.removed:
        _print_matches(f"{'Would forget' if dry_run else 'Forgot'} {label}:", report.removed)
    else:
        click.echo(f"Already forgotten: {label}.")
    if report.remaining:
        _print_matches("These may still quote it:", report.remaining)
    elif report.removed:
        click.echo("No quotation of it was found.")
    click.echo("Paraphrases cannot be found. To remove a secret wherever it is quoted, run:")
    click.echo("  ctxladder forget --text -    # reads the text from standard input")


def _print_matches(heading: str, matches_by_session: Sequence[SessionMatches]) -> None:
    """Print `heading` and one entry for each session, or nothing if there is no session."""
    if matches_by_session:
        click.secho(heading, bold=True)
    for matches in matches_by_session:
        line = f"{truncate_to_line(matches.session, 200)}: {_format_matches(matches)}"
        click.echo(
            textwrap.fill(
                line,
                get_line_width(),
                initial_indent="  ",
                subsequent_indent="    ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        )


def _format_matches(matches: SessionMatches) -> str:
    items = []
    if references := " ".join(matches.messages):
        items.append(f"{_pluralize('message', references.count('#'))} {references}")
    if count := matches.abandoned_message_count:
        items.append(f"{count:,} {_pluralize('message', count)} on abandoned branches")
    if pin_ids := matches.pins:
        items.append(f"{_pluralize('pin', len(pin_ids))} {', '.join(map(str, pin_ids))}")
    if count := matches.checkpoint_count:
        items.append(f"{count:,} {_pluralize('checkpoint', count)}")
    return "; ".join(items) or "no messages"


def _pluralize(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"
