"""Computing loss reports from the archive, one batch of messages at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence

from ctxladder.archive.branch import Branch, iterate_messages, parse_stored
from ctxladder.core.messages import Message
from ctxladder.core.report import CompactionReport, Loss, LossAnalyzer
from ctxladder.core.view import View


def compute_losses(branch: Branch) -> list[Loss]:
    analyzer = LossAnalyzer(_BranchSource(branch), 0)
    return [analyzer.compute_loss(*compaction) for compaction in _iterate_compactions(branch)]


def compute_loss(branch: Branch, compaction_time: float) -> Loss | None:
    for report, before, after in _iterate_compactions(branch, lambda r: r.time == compaction_time):
        return LossAnalyzer(_BranchSource(branch), before.cut).compute_loss(report, before, after)
    return None


def _iterate_compactions(
    branch: Branch, is_selected: Callable[[CompactionReport], bool] = lambda _: True
) -> Iterator[tuple[CompactionReport, View, View]]:
    """Yield each compaction's report, with the views before and after it."""
    previous_id = None
    for plan_id, report in branch.load_reports().items():
        if report and is_selected(report):
            before = View() if previous_id is None else branch.archive.load_view(previous_id)
            yield report, before, branch.archive.load_view(plan_id)
        previous_id = plan_id


class _BranchSource:
    def __init__(self, branch: Branch) -> None:
        self._branch = branch

    def read_messages(
        self, positions: Sequence[int], mentioning: Collection[str] = ()
    ) -> Iterator[tuple[int, Message]]:
        archive, session_id = self._branch.archive, self._branch.session_id
        branch_hashes = self._branch.prefix_hashes
        hashes = [branch_hashes[index] for index in positions if index < len(branch_hashes)]
        if mentioning:
            hashes = archive.search_messages(session_id, mentioning, among=hashes)
        for stored in iterate_messages(archive, session_id, hashes):
            yield stored.log_index, parse_stored(stored)
