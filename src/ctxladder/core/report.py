"""Reports on a compaction: what it did, why it ran, and what it removed from view."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Protocol

from msgspec import Struct

from ctxladder.core.budget import Pressure
from ctxladder.core.budget_calculator import BudgetCalculator
from ctxladder.core.economy import CompactionCycle, TriggerConstraint, find_cheapest_trigger
from ctxladder.core.extraction.actions import Verb, parse_tool_call
from ctxladder.core.extraction.names import (
    extract_names,
    extract_plain_text,
    get_base_name,
    is_file_name,
    is_serial_name,
)
from ctxladder.core.localization import Notice
from ctxladder.core.messages import Message, PartKind, format_reference
from ctxladder.core.notes import list_dropped_lines
from ctxladder.core.planner import Cause
from ctxladder.core.prices import format_dollars
from ctxladder.core.view import Context, Edit, ReplacePrefix, TruncatePart, View, compute_text_hash


class CompactionReport(Struct, frozen=True):
    """The report of one compaction. Its field names are public and stored.

    Attributes:
        cause: Why the compaction ran.
        time: When it ran, as a Unix timestamp.
        at: The number of messages in the log at that time.
        tokens_before: The estimated size of the whole request before, in provider tokens.
        tokens_after: The same after the compaction.
        folded: The start and stop indexes of the messages moved into the checkpoint.
        author: Of the newest tier: "model", "extraction", or "" if the cut did not move.
        shortened: The indexes of the messages that it truncated and that are still visible.
        waited: The seconds spent waiting for the summary.
        reason: A one-sentence explanation, by language code.
    """

    cause: Cause
    time: float
    at: int
    tokens_before: int
    tokens_after: int
    folded: tuple[int, int]
    author: str
    shortened: tuple[int, ...]
    waited: float
    reason: dict[str, str] = {}


def build_compaction_report(
    cause: Cause,
    edits: Sequence[Edit],
    before: Context,
    after: Context,
    request_tokens: tuple[int, int],
    timestamp: float,
    wait_seconds: float,
    reason: Notice,
) -> CompactionReport:
    """Return the report of the compaction whose `edits` turned `before` into `after`.

    `request_tokens` holds the request's size before and after, in provider tokens.
    """
    replacements = [edit for edit in edits if isinstance(edit, ReplacePrefix)]
    author = ""
    if after.view.cut > before.view.cut:
        author = "model" if replacements[-1].checkpoint.tiers[0].is_model_written else "extraction"
    truncated_indexes = {edit.index for edit in edits if isinstance(edit, TruncatePart)}
    visible_truncated_indexes = tuple(sorted(truncated_indexes & after.view.stubs.keys()))
    compacted_span = before.view.cut, after.view.cut
    return CompactionReport(
        cause,
        timestamp,
        len(after.log),
        *request_tokens,
        compacted_span,
        author,
        visible_truncated_indexes,
        wait_seconds,
        reason.format_all_languages(),
    )


def explain_compaction(cause: Cause, calculator: BudgetCalculator, before: Context) -> Notice:
    """Return a notice that explains why the context `before` was compacted."""
    tokens = calculator.count_request_tokens(before)
    if cause is not Cause.TRIGGER:
        return Notice.from_template(f"slept_{cause}", tokens=tokens)
    if not (calculator.forecast and calculator.cycle):
        has_soft_trigger = calculator.budget and calculator.budget.round_limit_tokens is not None
        return Notice.from_template(
            "slept_round" if has_soft_trigger else "slept_ceiling", tokens=tokens
        )
    if idle_seconds := calculator.forecast.expired_idle_seconds:
        return Notice.from_template("slept_cold", tokens=tokens, minutes=ceil(idle_seconds / 60))
    cycle = calculator.cycle
    if find_cheapest_trigger(cycle).constraint is TriggerConstraint.PRICE_STEP:
        return Notice.from_template(
            "slept_price_step", tokens=tokens, above=_find_next_price_threshold(cycle)
        )
    retention_cost, compaction_cost = (
        cycle.compute_retention_cost(tokens),
        cycle.compute_compaction_cost(tokens),
    )
    break_even_steps = max(2, ceil(compaction_cost / retention_cost) if retention_cost > 0 else 0)
    costs = {"carrying": format_dollars(retention_cost), "sleep": format_dollars(compaction_cost)}
    return Notice.from_template("slept_cheaper", tokens=tokens, steps=break_even_steps, **costs)


def explain_no_compaction(calculator: BudgetCalculator, context: Context) -> Notice:
    """Return a notice that explains why `context` was not compacted, and when it will be."""
    trigger_tokens = calculator.compute_trigger_tokens(context.checkpoint_tokens)
    if not calculator.budget or trigger_tokens is None:
        return Notice.from_template(
            "awake_no_window" if calculator.settings.auto else "awake_manual"
        )
    if calculator.budget.compute_pressure(context) >= Pressure.SOFT:
        return Notice.from_template("awake_late", trigger=trigger_tokens)
    if not (cycle := calculator.cycle):
        return Notice.from_template("awake", trigger=trigger_tokens)
    return Notice.from_template(
        f"awake_{find_cheapest_trigger(cycle).constraint}",
        trigger=trigger_tokens,
        growth=cycle.growth_tokens,
        sleep=format_dollars(cycle.compute_compaction_cost(trigger_tokens)),
        above=_find_next_price_threshold(cycle),
    )


def _find_next_price_threshold(cycle: CompactionCycle) -> int:
    """Return the token threshold of the first price step above the trigger, or 0 if none."""
    trigger_tokens = find_cheapest_trigger(cycle).tokens
    steps = cycle.pricing.prices.steps
    return next((rates.above_tokens for rates in steps if rates.above_tokens > trigger_tokens), 0)


MENTION_BATCH_SIZE = 200  # messages per read, when scanning backward for a last mention
_REFERENCE = re.compile(r"#\d+")
_LINE_NUMBER = re.compile(r"^ *\d+[-:→\t](?!\d)", re.MULTILINE)


@dataclass(frozen=True)
class Loss:
    """What one compaction removed from view. Its field names are public.

    Attributes:
        sleep: The compaction's report.
        rejected_lines: The lines of the model's summary that failed validation.
        files: Each file whose text is no longer visible in full, with the reference of the last
            message that has it. After those, each other file name that is no longer visible, with
            the reference of its last mention.
        names: Each other identifier that is no longer visible, with that of its last mention.
        dropped_lines: The notes and tier lines that the summarizer dropped or that did not fit.
    """

    sleep: CompactionReport
    rejected_lines: tuple[str, ...]
    files: dict[str, str]
    names: dict[str, str]
    dropped_lines: tuple[str, ...]


class MessageSource(Protocol):
    """Read access to the original messages of one branch."""

    def read_messages(
        self, indexes: Sequence[int], name_filter: Collection[str] = (), /
    ) -> Iterable[tuple[int, Message]]:
        """Return `(index, message)` for `indexes`, in order.

        If `name_filter` is not empty, messages that mention none of its names may be skipped.
        """


class LossAnalyzer:
    """Computes the loss of each compaction of a branch, in chronological order.

    A name is lost if it is visible before a compaction and not after it. A file is also lost,
    even if its name remains, when the messages that read or wrote it are compacted or truncated.
    The analyzer reads forward from index `start`, and caches data only for visible messages.
    """

    def __init__(self, source: MessageSource, start: int) -> None:
        self._source = source
        self._start = self._next_index = start
        self._names_by_index: dict[int, set[str]] = {}
        self._last_index_by_name: dict[str, int] = {}
        self._read_paths_by_call_id: dict[str, str] = {}
        self._paths_by_index: dict[int, list[str]] = {}  # the files whose text a message has

    def compute_loss(self, report: CompactionReport, before: View, after: View) -> Loss:
        """Return the loss of the compaction in `report`, which turned `before` into `after`."""
        for index, message in self._source.read_messages(range(self._next_index, report.at)):
            self._names_by_index[index] = extract_message_names(message)
            self._last_index_by_name |= dict.fromkeys(self._names_by_index[index], index)
            self._paths_by_index[index] = self._record_file_paths(message)
        self._next_index = report.at

        lost_names = self._collect_visible_names(before, report.at)
        lost_names |= extract_shown_names(_join_generated_text(before))
        kept_names = self._collect_visible_names(after, report.at)
        kept_names |= _extract_base_names(_join_generated_text(after))
        kept_hashes = _get_name_hashes(after)
        if unresolved_hashes := _get_name_hashes(before) - kept_hashes:
            unresolved_hashes -= set(map(compute_text_hash, kept_names | lost_names))
            lost_names |= self._resolve_name_hashes(unresolved_hashes, report.at)
        lost_names -= kept_names
        if kept_hashes:
            lost_names = {name for name in lost_names if compute_text_hash(name) not in kept_hashes}
        self._names_by_index = {
            index: names for index, names in self._names_by_index.items() if index >= after.cut
        }

        last_indexes = {
            name: self._last_index_by_name[name]
            for name in lost_names
            if name in self._last_index_by_name
        }
        last_indexes |= self._find_earlier_mentions(
            lost_names - last_indexes.keys(), min(self._start, report.at)
        )
        sorted_names = sorted(
            last_indexes, key=lambda name: (is_serial_name(name), last_indexes[name], name)
        )
        references = {name: format_reference(last_indexes[name]) for name in sorted_names}
        has_new_tier = after.tiers and after.tiers[0].stop > before.cut  # unless it was forgotten
        rejected_lines = (
            after.tiers[0].rejected_lines if has_new_tier and report.author == "model" else ()
        )
        files = self._find_lost_files(before, after)
        base_names = set(map(get_base_name, files))
        references = {name: each for name, each in references.items() if name not in base_names}
        files |= {name: each for name, each in references.items() if is_file_name(name)}
        identifiers = {name: each for name, each in references.items() if name not in files}
        dropped_lines = tuple(list_dropped_lines(before.checkpoint, after.checkpoint))
        return Loss(report, rejected_lines, files, identifiers, dropped_lines)

    def _record_file_paths(self, message: Message) -> list[str]:
        """Return the files whose text is in `message`, and record its calls that read a file."""
        paths = []
        for part in message.parts:
            if part.kind is PartKind.CALL:
                action = parse_tool_call(part)
                is_read = action.verb is Verb.READ
                self._read_paths_by_call_id[part.call_id] = action.target if is_read else ""
                paths += [change.path for change in action.changes if change.verb is Verb.WRITE]
            elif part.kind is PartKind.RESULT:
                path = self._read_paths_by_call_id.pop(part.call_id, "")
                paths += [path] if path and not part.failed else []
        return paths

    def _find_lost_files(self, before: View, after: View) -> dict[str, str]:
        """Map each file whose newest text left the view to the reference of that text.

        A file is named by its base name, or by its path if the base name is ambiguous.
        """
        last_indexes = {
            path: index
            for index, paths in self._paths_by_index.items()
            if index >= before.cut
            for path in paths
        }
        self._paths_by_index = {
            index: paths for index, paths in self._paths_by_index.items() if index >= after.cut
        }
        name_counts = Counter(map(get_base_name, last_indexes))
        return {
            path if name_counts[get_base_name(path)] > 1 else get_base_name(path): (
                format_reference(index)
            )
            for path, index in last_indexes.items()
            if index not in before.stubs
            and (
                index in after.stubs or (index < after.cut and index not in after.retained_indexes)
            )
        }

    def _find_earlier_mentions(self, names: set[str], stop: int) -> dict[str, int]:
        """Return the last index before `stop` that mentions each of `names`, where one does.

        This is needed for names that were visible only in the checkpoint.
        """
        last_indexes: dict[str, int] = {}
        while stop and (missing_names := names - last_indexes.keys()):
            start = max(0, stop - MENTION_BATCH_SIZE)
            for index, message in self._source.read_messages(range(start, stop), missing_names):
                mentioned_names = missing_names & extract_message_names(message)
                last_indexes |= dict.fromkeys(mentioned_names, index)
            stop = start
        return last_indexes

    def _resolve_name_hashes(self, name_hashes: set[int], stop: int) -> set[str]:
        """Return the names with `name_hashes` in the messages before index `stop`."""
        names = {
            name for name in self._last_index_by_name if compute_text_hash(name) in name_hashes
        }
        stop = min(stop, self._start)
        while stop and len(names) < len(name_hashes):
            start = max(0, stop - MENTION_BATCH_SIZE)
            for _, message in self._source.read_messages(range(start, stop)):
                candidates = extract_message_names(message)
                names.update(name for name in candidates if compute_text_hash(name) in name_hashes)
            stop = start
        return names

    def _collect_visible_names(self, view: View, message_count: int) -> set[str]:
        """Return the names in the messages that `view` sends without truncation."""
        indexes = [
            index
            for index in (*view.retained_indexes, *range(view.cut, message_count))
            if index not in view.stubs
        ]
        uncached_indexes = [index for index in indexes if index not in self._names_by_index]
        self._names_by_index |= {
            index: extract_message_names(message)
            for index, message in self._source.read_messages(uncached_indexes)
        }
        return set[str]().union(*(self._names_by_index.get(index, ()) for index in indexes))


def extract_shown_names(generated_text: str) -> set[str]:
    """Return the names in the text of a checkpoint or a stub, other than archive references."""
    return _extract_base_names(_REFERENCE.sub("", generated_text))


def _get_name_hashes(view: View) -> set[int]:
    return set(view.checkpoint.hashes.names if view.checkpoint and view.checkpoint.hashes else ())


def _join_generated_text(view: View) -> str:
    """Return the text of the view's stubs and checkpoint."""
    texts = [stub.text for parts in view.stubs.values() for stub in parts.values()]
    return "\n".join([*texts, view.checkpoint.text if view.checkpoint else ""])


def extract_message_names(message: Message) -> set[str]:
    """Return the identifiers and file names in `message`."""
    return _extract_base_names("\n".join(map(extract_plain_text, message.parts)))


def _extract_base_names(text: str) -> set[str]:
    """Return the identifiers and file names in `text`, without directories or line numbers."""
    return {get_base_name(name) for name in extract_names(_LINE_NUMBER.sub("", text))}
