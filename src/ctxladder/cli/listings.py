"""Render the archive's contents. Control characters are stripped from archived text."""

import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

import click
import msgspec

from ctxladder.api.host import SessionOverview
from ctxladder.api.session import Session
from ctxladder.core.excerpts import Excerpt
from ctxladder.core.messages import format_reference, format_span_reference
from ctxladder.core.planner import Cause
from ctxladder.core.report import Loss
from ctxladder.core.text import strip_control_characters, truncate_to_line
from ctxladder.formats.files import format_json_line

MAX_LISTED_NAMES = 15
NO_MATCH_MESSAGE = "Nothing matches."
_CAUSE_DESCRIPTIONS = {
    Cause.TRIGGER: "the trigger was reached",
    Cause.CEILING: "the request would not have fitted",
    Cause.MANUAL: "it was requested",
    Cause.OVERFLOW: "the provider reported an overflow",
    Cause.THINKING: "the provider rejected old thinking blocks",
    Cause.EXTERNAL_COMPACTION: "the host had already compacted",
}


def get_line_width() -> int:
    """Return the column at which to wrap text."""
    return max(40, min(shutil.get_terminal_size().columns, 110))


def print_json_lines(values: Iterable[Any]) -> None:
    for value in values:
        click.echo(format_json_line(value))


def print_recalled_text(text: str) -> None:
    """Print `text`, or a notice on stderr if it is empty."""
    click.echo(strip_control_characters(text) or NO_MATCH_MESSAGE, err=not text)


def print_sessions(sessions: Sequence[SessionOverview], as_json: bool, is_filtered: bool) -> None:
    if as_json:
        print_json(sessions)
        return
    if not sessions:
        click.secho(NO_MATCH_MESSAGE if is_filtered else "The archive is empty.", dim=True)
    has_several_owners = len({session.owner for session in sessions} - {None}) > 1
    for session in sessions:
        counts = {"message": session.messages, "compaction": session.sleeps, "pin": session.pins}
        details = [
            session.client,
            session.project_directory,
            f"owner {session.owner}" if has_several_owners and session.owner else "",
        ]
        period = dict.fromkeys(map(_format_time, (session.created, session.updated)))
        sizes = (f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count)
        click.secho(truncate_to_line(session.name, 200), fg="cyan")
        if session.title:
            click.secho(f"  {truncate_to_line(session.title, get_line_width() - 2)}", bold=True)
        for line in (details, [" to ".join(period), ", ".join(sizes)]):
            if text := " · ".join(filter(None, line)):
                click.echo(f"  {truncate_to_line(text, 300)}")


def print_excerpts(excerpts: Sequence[Excerpt], as_json: bool) -> None:
    if as_json:
        print_json(list(map(serialize_excerpt, excerpts)))
        return
    if not excerpts:
        click.echo(NO_MATCH_MESSAGE, err=True)
    for excerpt in excerpts:
        print_excerpt(excerpt)


def print_excerpt(excerpt: Excerpt) -> None:
    click.secho(f"{excerpt.label()} {excerpt.day}", bold=True)
    click.echo(textwrap.indent(strip_control_characters(excerpt.text).strip("\n"), "  ") + "\n")


def print_pins(session: Session, as_json: bool) -> None:
    pins = [(pin, session.read_pin_text(pin)) for pin in session.pins()]
    if as_json:
        print_json([{"id": pin.id, "reference": pin.reference, "text": text} for pin, text in pins])
        return
    if not pins:
        click.echo("No pins.")
    for pin, text in pins:
        prefix = f"({pin.reference}) " if pin.reference else ""
        click.echo(f"{pin.id}. {prefix}{truncate_to_line(text, 200)}")


def print_losses(losses: Sequence[Loss], include_all_names: bool, as_json: bool) -> None:
    """Print each compaction, with the files and names that it took out of view."""
    if as_json:
        print_json(losses)
        return
    if not losses:
        click.echo("The session has not been compacted, so everything is still in view.")
    max_name_count = None if include_all_names else MAX_LISTED_NAMES
    for number, loss in enumerate(losses, 1):
        report = loss.sleep
        location = f"at {format_reference(report.at - 1)}, {_format_time(report.time)}"
        click.secho(
            f"Compaction {number} {location}: {_CAUSE_DESCRIPTIONS[report.cause]}", bold=True
        )
        _print_field("Tokens", f"{report.tokens_before:,} before, {report.tokens_after:,} after")
        if report.author:
            author = "written by the model" if report.author == "model" else "extracted by code"
            _print_field(
                "Compacted", f"{format_span_reference(*report.folded)}; its tier was {author}"
            )
        _print_field("Truncated", " ".join(map(format_reference, report.shortened)))
        for line in loss.rejected_lines:
            _print_field("Rejected", truncate_to_line(line, 300))
        for line in loss.dropped_lines[:max_name_count]:
            _print_field("Dropped", truncate_to_line(line, 300))
        if omitted_count := len(loss.dropped_lines[max_name_count or len(loss.dropped_lines) :]):
            _print_field("Dropped", f"and {omitted_count:,} more")
        _print_field("Files gone", _format_names(loss.files, max_name_count))
        _print_field("Names gone", _format_names(loss.names, max_name_count))
        click.echo()


def print_json(value: Any) -> None:
    print_json_lines([msgspec.to_builtins(value)])


def serialize_excerpt(excerpt: Excerpt) -> dict[str, object]:
    return {
        "reference": format_reference(excerpt.position),
        "role": excerpt.span.role,
        "name": excerpt.speaker,
        "date": excerpt.day,
        "start": excerpt.span.start,
        "stop": excerpt.span.stop,
        "text": excerpt.text,
    }


def _format_names(references_by_name: dict[str, str], max_count: int | None) -> str:
    """Return the first `max_count` names, grouped by the reference of their message."""
    names_by_reference = defaultdict(list)
    for name, reference in islice(references_by_name.items(), max_count):
        names_by_reference[reference].append(name)
    groups = [
        f"{', '.join(names)} ({reference})" for reference, names in names_by_reference.items()
    ]
    if max_count and len(references_by_name) > max_count:
        groups.append(f"and {len(references_by_name) - max_count:,} more")
    return "; ".join(groups)


def _print_field(label: str, text: str) -> None:
    """Print `text` wrapped beside `label`, or nothing if `text` is empty."""
    if text:
        click.echo(
            textwrap.fill(
                strip_control_characters(text),
                get_line_width(),
                initial_indent=f"  {label:<14}",
                subsequent_indent=" " * 16,
                break_on_hyphens=False,
            )
        )


def _format_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"
