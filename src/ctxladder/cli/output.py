"""Render replays, comparisons and their progress in the terminal."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from math import ceil
from typing import TYPE_CHECKING

import click
import msgspec
from rich import box
from rich.console import Console, Group
from rich.progress import Progress, track
from rich.table import Table
from rich.text import Text

from ctxladder.cli.warning import warn
from ctxladder.core.messages import format_reference, format_span_reference
from ctxladder.core.report import CompactionReport
from ctxladder.core.text import strip_control_characters
from ctxladder.formats.files import format_json_line
from ctxladder.formats.json_values import Json
from ctxladder.replay.replayer import ReplayResult, StepRequests

if TYPE_CHECKING:
    from ctxladder.replay.comparison import Comparison

CHART_ROW_COUNT = 8
MAX_BAR_WIDTH = 40
_BLOCK_CHARACTERS = " ▁▂▃▄▅▆▇█"  # indexed by height, in eighths of a row


def track_replay_progress(steps: StepRequests, step_count: int) -> Iterable[list[Json]]:
    """Yield `steps`, and show a progress bar on stderr if that is a terminal."""
    console = Console(stderr=True)
    return track(
        steps,
        "Replaying",
        total=step_count,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


@contextmanager
def open_comparison_progress(step_count: int) -> Iterator[Callable[[int], object]]:
    """Show a progress bar on stderr if that is a terminal, and yield a callback that updates it."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Comparing", total=step_count)
        yield lambda completed_count: progress.update(task, completed=completed_count)


def print_replay(
    result: ReplayResult, as_json: bool, include_checkpoint: bool, **extra_fields: str
) -> None:
    """Print a replay's request sizes, compactions, final ladder and totals.

    With `as_json`, print one JSON object that also contains `extra_fields`.
    """
    checkpoint_text = result.checkpoint.text if result.checkpoint and include_checkpoint else ""
    if as_json:
        json_report = {
            "totals": result.compute_totals(),
            "requests": result.request_sizes,
            "sleeps": result.compactions,
            "ladder": result.get_tokens_by_part(),
            "notices": list(map(str, result.notices)),
        } | ({"checkpoint": checkpoint_text} if include_checkpoint else {})
        click.echo(format_json_line(msgspec.to_builtins(json_report | extra_fields)))
        return
    console = Console(highlight=False, markup=False)
    compactions = (
        _build_compaction_table(result.compactions) if result.compactions else "None was needed."
    )
    for title, body in (
        ("Context size at each request, in tokens", _build_size_chart(result, console.width)),
        (
            "Compactions",
            Group(compactions, Text(result.reason, "dim")) if result.reason else compactions,
        ),
        ("The ladder at the last request", _build_ladder_table(result)),
        ("Totals, in estimated tokens", _build_totals_table(result)),
    ):
        console.print(title, style="bold")
        console.print(body)
        console.print()
    for notice in result.notices:
        warn(notice)
    if checkpoint_text:
        click.echo(strip_control_characters(checkpoint_text))


def print_comparison(comparison: "Comparison") -> None:
    """Print a comparison's inputs, policy table, warnings, limitations and recommendation."""
    # Imported here so that `replay` and `demo` do not load the comparison modules.
    from ctxladder.replay import report

    console = Console(highlight=False, markup=False, emoji=False)
    recommendation = report.recommend_mode(comparison)
    headings = [heading.replace(" ", "\n", 1) for heading in report.list_headings(comparison)]
    table = _create_table(*headings, right_aligned=tuple(range(1, len(headings))))
    for label, result in comparison.results.items():
        is_prominent = result.settings or result is comparison.reference_result
        style = "bold green" if label == recommendation.label else "" if is_prominent else "dim"
        table.add_row(*report.format_row(result, comparison), style=style)
    console.print(
        strip_control_characters("\n".join(report.describe_inputs(comparison))), end="\n\n"
    )
    console.print(table)
    console.print(f"\n{report.format_legend(comparison)}", style="dim")
    for warning in report.list_warnings(comparison):
        console.print(strip_control_characters(warning), style="yellow")
    console.print("\nLimitations", style="bold")
    bullet_list = Table.grid(padding=(0, 1))
    for limitation in report.list_limitations(comparison):
        bullet_list.add_row("-", limitation)
    console.print(bullet_list)
    console.print(f"\nRecommended: {recommendation.label}", style="bold")
    console.print(recommendation.reason)
    for syntax, snippet in recommendation.format_snippets().items():
        console.print(f"  {syntax:12}{strip_control_characters(snippet)}", soft_wrap=True)
    if commands := recommendation.format_commands():
        console.print("\nTo use it, start your client with:", style="bold")
        for command in commands:
            console.print(f"  {strip_control_characters(command)}", soft_wrap=True)


def _build_size_chart(result: ReplayResult, terminal_width: int) -> Text:
    """Return a bar chart of request sizes. A column that spans several shows their maximum."""
    sizes = [size.tokens for size in result.request_sizes]
    column_count = max(10, min(terminal_width, 100) - 12)
    if len(sizes) > column_count:
        edges = [len(sizes) * column // column_count for column in range(column_count + 1)]
        bars = [max(sizes[edges[column] : edges[column + 1]]) for column in range(column_count)]
    else:
        bars = [size for size in sizes for _ in range(min(3, column_count // len(sizes)))]
    show_limit = max(sizes) <= result.token_limit <= 3 * max(sizes)
    y_max = result.token_limit if show_limit else max(sizes)
    chart = Text(no_wrap=True)
    if show_limit:
        chart.append(f"{y_max:>9,} ┤{' limit ':┄^{len(bars)}}\n", style="red")
    for row in reversed(range(CHART_ROW_COUNT)):
        is_top_row = row == CHART_ROW_COUNT - 1
        has_label = row == CHART_ROW_COUNT // 2 - 1 or (is_top_row and not show_limit)
        chart.append(f"{y_max * (row + 1) // CHART_ROW_COUNT:>9,} ┤" if has_label else f"{'│':>11}")
        heights = (ceil(bar / y_max * CHART_ROW_COUNT * 8) - row * 8 for bar in bars)
        blocks = "".join(_BLOCK_CHARACTERS[max(0, min(8, height))] for height in heights)
        chart.append(blocks + "\n", style="cyan")
    chart.append(f"{0:>9} └{'─' * len(bars)}\n{'':11}1{len(sizes):>{len(bars) - 1},}")
    return chart


def _build_compaction_table(compactions: list[CompactionReport]) -> Table:
    table = _create_table(
        "At",
        "Cause",
        "Before",
        "After",
        "Compacted",
        "Tier by",
        "Truncated",
        right_aligned=(0, 2, 3),
    )
    for compaction in compactions:
        start_index, stop_index = compaction.folded
        truncated = [format_reference(index) for index in compaction.shortened]
        table.add_row(
            format_reference(compaction.at - 1),
            compaction.cause,
            f"{compaction.tokens_before:,}",
            f"{compaction.tokens_after:,}",
            format_span_reference(start_index, stop_index) if stop_index > start_index else "",
            compaction.author,
            " ".join(truncated) if len(truncated) <= 3 else f"{len(truncated)} messages",
        )
    return table


def _build_ladder_table(result: ReplayResult) -> Table:
    tokens_by_part = result.get_tokens_by_part()
    max_tokens = max(1, *tokens_by_part.values())
    table = _create_table("Part", "Tokens", "", right_aligned=(1,))
    for name, tokens in tokens_by_part.items():
        bar = Text("■" * ceil(tokens / max_tokens * MAX_BAR_WIDTH), "cyan")
        table.add_row(name, f"{tokens:,}", bar)
    return table


def _build_totals_table(result: ReplayResult) -> Table:
    totals = result.compute_totals()
    table = _create_table("", "With ctxladder", "Whole history", "Share", right_aligned=(1, 2, 3))
    for label, key in (("Largest request", "peak_tokens"), ("All requests", "input_tokens")):
        tokens, full_tokens = totals[key], totals[f"{key}_uncompacted"]
        table.add_row(label, f"{tokens:,}", f"{full_tokens:,}", f"{tokens / full_tokens:.0%}")
    table.add_row("Requests", f"{totals['requests']:,}", f"{totals['requests']:,}")
    table.add_row("Compactions", f"{totals['sleeps']:,}")
    return table


def _create_table(*headings: str, right_aligned: tuple[int, ...]) -> Table:
    """Return an empty borderless table. `right_aligned` lists column indexes."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for index, heading in enumerate(headings):
        table.add_column(
            heading, justify="right" if index in right_aligned else "left", no_wrap=True
        )
    return table
