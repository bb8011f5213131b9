"""The lines that `ctxladder run` prints after its client has exited."""

from ctxladder.core.prices import format_dollars
from ctxladder.core.text import truncate_to_line
from ctxladder.hosts.launcher.costs import Totals
from ctxladder.hosts.launcher.monitor import RunMonitor

MAX_WARNING_COUNT = 3
MAX_WARNING_LENGTH = 400


def format_run_report(monitor: RunMonitor) -> list[str]:
    """Return any warnings, and then one line on the compactions and one on the cost."""
    warnings = [truncate_to_line(text, MAX_WARNING_LENGTH) for text in monitor.warnings]
    lines = warnings[:MAX_WARNING_COUNT]
    if omitted_count := len(warnings) - len(lines):
        lines.append(f"{_format_count(omitted_count, 'more warning')}; --log FILE records all")
    if models := monitor.list_bypassing_models():
        lines.append(
            f"requests for {', '.join(models)} were not compacted: only the Messages, Responses"
            " and Chat Completions APIs over HTTP can be proxied"
        )
    if not monitor.request_count:
        return lines or ["no model request went through the proxy"]
    actual, baseline = monitor.ledger.compute_actual(), monitor.ledger.compute_baseline()
    return [*lines, _format_compactions(monitor), _format_saving(actual, baseline)]


def _format_compactions(monitor: RunMonitor) -> str:
    reports = monitor.compactions
    line = _format_count(len(reports), "compaction")
    line += f" in {_format_count(monitor.request_count, 'request')}"
    if moved_tokens := sum(max(0, r.tokens_before - r.tokens_after) for r in reports):
        line += f", which took {moved_tokens:,} tokens out of the context"
    return line


def _format_saving(actual: Totals, baseline: Totals) -> str:
    if not actual.tokens:
        return "no estimate of the saving: the provider reported no usage"
    if actual.dollars is None or baseline.dollars is None:
        spent, alone = float(actual.tokens), float(baseline.tokens)
        amounts = [f"{abs(amount):,.0f} tokens" for amount in (alone - spent, spent, alone)]
        basis = "for dollars, give --prices"
    else:
        spent, alone = actual.dollars, baseline.dollars
        amounts = [format_dollars(abs(amount)) for amount in (alone - spent, spent, alone)]
        basis = "at API prices"
    if round(alone - spent, 6) == 0:
        return f"no saving or extra cost: {amounts[1]} ({basis})"
    label = "saving" if alone > spent else "extra cost"
    return f"estimated {label} {amounts[0]}: {amounts[1]} instead of {amounts[2]} ({basis})"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
