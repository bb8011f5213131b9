"""Render a comparison as one HTML page, with no scripts and no external resources."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil, floor, log10
from pathlib import Path

import jinja2

from ctxladder.core.prices import format_dollars
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.replay import report
from ctxladder.replay.comparison import Comparison
from ctxladder.replay.replayer import ReplayResult, RequestPart

MAX_COMPACTION_ROWS = 200  # per mode and conversation
MAX_CHART_BUCKETS = 700  # per series

# The legend's label for each part of a compacted request, by CSS class.
PART_LABELS = {
    "fixed": "System, tools and frame",
    "user": "Instructions, pins and user's words",
    "tier": "Notes, tiers and status",
    "working": "Working set",
    "round": "Verbatim",
}
# Any other `RequestPart.kind` is its own CSS class.
_CSS_CLASS_BY_KIND = {
    "frame": "fixed",
    "words": "user",
    "pins": "user",
    "instructions": "user",
    "notes": "tier",
    "status": "tier",
}


@dataclass(frozen=True)
class LineChart:
    """A chart's geometry, in percent of the plot area so that it scales with the page.

    The origin is the top left corner. A tick is a coordinate and its label.
    """

    title: str
    polylines: dict[str, str]  # the SVG `points` attribute, by series label
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    limit_y: float | None  # the line that marks the window; None if it is outside the plot


@dataclass(frozen=True)
class CompactionRow:
    """One compaction, as the page lists it."""

    request_number: int  # 1-based
    tokens_before: int
    tokens_after: int
    reason: str
    segments: list[tuple[str, str, int]]  # CSS class, name and token count


@dataclass(frozen=True)
class ConversationSection:
    """The page's section for one conversation."""

    file_name: str
    charts: list[LineChart]
    compactions_by_mode: dict[str, list[CompactionRow]]


def render_page(comparison: Comparison) -> str:
    """Return the HTML document for `comparison`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_count"] = "{:,}".format
    results, file_count = comparison.results.values(), len(comparison.file_names)
    page = environment.get_template("page.html").render(
        input_lines=report.describe_inputs(comparison),
        warnings=report.list_warnings(comparison),
        recommendation=report.recommend_mode(comparison),
        headings=report.list_headings(comparison),
        rows=[(result, report.format_row(result, comparison)) for result in results],
        max_cost=max(result.total_cost for result in results) or 1,
        legend=report.format_legend(comparison),
        conversations=[_build_section(comparison, index) for index in range(file_count)],
        part_labels=PART_LABELS,
        max_compaction_rows=MAX_COMPACTION_ROWS,
        limitations=report.list_limitations(comparison),
    )
    return replace_lone_surrogates(page)


def _build_section(comparison: Comparison, file_index: int) -> ConversationSection:
    token_series, cost_series = {}, {}
    for label, result in comparison.results.items():
        token_series[label] = result.metrics[file_index].request_tokens
        cost_series[label] = list(accumulate(result.metrics[file_index].step_costs))
    window = comparison.configs[file_index].window
    charts = [
        _build_line_chart("Context, in tokens", token_series, _format_token_tick, window),
        _build_line_chart("Cost so far", cost_series, _format_cost_tick),
    ]
    compactions_by_mode = {
        result.label: _build_compaction_rows(result.replays[file_index])
        for result in comparison.mode_results
    }
    file_name = Path(comparison.file_names[file_index]).name
    return ConversationSection(file_name, charts, compactions_by_mode)


def _build_compaction_rows(replay: ReplayResult) -> list[CompactionRow]:
    return [
        CompactionRow(
            request_number,
            compaction.tokens_before,
            compaction.tokens_after,
            compaction.reason["en"],
            _build_bar_segments(parts),
        )
        for compaction, (request_number, parts) in zip(
            replay.compactions, replay.compacted_requests.items(), strict=True
        )
    ]


def _build_bar_segments(parts: list[RequestPart]) -> list[tuple[str, str, int]]:
    """Return one segment per part, except that all fixed parts merge into the first segment."""
    segments = [(_CSS_CLASS_BY_KIND.get(kind, kind), name, tokens) for kind, name, tokens in parts]
    fixed_tokens = sum(tokens for css_class, _, tokens in segments if css_class == "fixed")
    variable_segments = (segment for segment in segments if segment[0] != "fixed")
    return [("fixed", PART_LABELS["fixed"].lower(), fixed_tokens), *variable_segments]


def _build_line_chart(
    title: str,
    series: Mapping[str, Sequence[float]],
    format_tick: Callable[[float], str],
    limit: float = 0,
) -> LineChart:
    """Plot each of `series` against the request number, and mark `limit` if it is in range."""
    max_value, point_count = max(map(max, series.values())) or 1, max(map(len, series.values()))
    y_interval = _round_tick_interval(max_value / 5)
    x_interval = max(1, int(_round_tick_interval(point_count / 6)))
    y_max, x_max = ceil(max_value / y_interval) * y_interval, max(1, point_count - 1)
    y_values = (y_interval * index for index in range(round(y_max / y_interval) + 1))
    request_numbers = sorted({1, *range(x_interval, point_count + 1, x_interval)})
    return LineChart(
        title,
        {label: _format_polyline(values, x_max, y_max) for label, values in series.items()},
        [(100 - 100 * value / y_max, format_tick(value)) for value in y_values],
        [(100 * (number - 1) / x_max, f"{number:,}") for number in request_numbers],
        100 - 100 * limit / y_max if 0 < limit <= y_max else None,
    )


def _round_tick_interval(interval: float) -> float:
    """Round `interval` up to 1, 2 or 5 times a power of ten."""
    magnitude: float = 10 ** floor(log10(interval))
    return next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= interval)


def _format_polyline(values: Sequence[float], x_max: int, y_max: float) -> str:
    """Return the SVG `points` attribute for `values`.

    A long series is downsampled to each bucket's minimum and maximum, which preserves the peak
    and the drop at each compaction.
    """
    bucket_size, sampled_indexes = ceil(len(values) / MAX_CHART_BUCKETS), {0, len(values) - 1}
    for start_index in range(0, len(values), bucket_size):
        bucket = range(start_index, min(start_index + bucket_size, len(values)))
        sampled_indexes |= {select(bucket, key=values.__getitem__) for select in (min, max)}
    coordinates = (
        (100 * index / x_max, 100 - 100 * values[index] / y_max)
        for index in sorted(sampled_indexes)
    )
    return " ".join(f"{x:.2f},{y:.2f}" for x, y in coordinates)


def _format_token_tick(tokens: float) -> str:
    if tokens >= 1e6:
        return f"{tokens / 1e6:g}M"
    return f"{tokens / 1000:g}k" if tokens >= 1000 else f"{tokens:g}"


def _format_cost_tick(cost: float) -> str:
    return f"${cost:,.0f}" if round(cost, 9) % 1 == 0 else format_dollars(cost)
