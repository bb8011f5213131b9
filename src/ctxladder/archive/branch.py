"""Reading one branch of a session from the archive, without holding all its messages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial

from ctxladder.archive.base import ROOT_HASH, Archive, StoredMessage, find_newest_plan
from ctxladder.core.attribution import attribute_reply
from ctxladder.core.excerpts import Excerpt
from ctxladder.core.messages import Message, Role
from ctxladder.core.passages import MessageText, Span, extract_message_text
from ctxladder.core.report import CompactionReport
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.formats.chat import ChatMessage, read_message
from ctxladder.formats.request import read_date

READ_BATCH_SIZE = 200  # messages
RECENT_MESSAGE_COUNT = 200  # the newest plan is usually anchored among these


def parse_stored(stored: StoredMessage) -> ChatMessage:
    return read_message(stored.raw, "an archived message")


def iterate_messages(
    archive: Archive, session_id: int, prefix_hashes: Sequence[bytes]
) -> Iterator[StoredMessage]:
    """Yield messages in the order of `prefix_hashes`, reading one batch at a time."""
    for start in range(0, len(prefix_hashes), READ_BATCH_SIZE):
        batch = prefix_hashes[start : start + READ_BATCH_SIZE]
        by_hash = {m.prefix_hash: m for m in archive.read_messages(session_id, batch)}
        yield from filter(None, map(by_hash.get, batch))


@dataclass(frozen=True)
class Original:
    """An archived message, parsed on demand."""

    stored: StoredMessage
    load_previous: Callable[[], "Original | None"]

    @cached_property
    def message(self) -> ChatMessage:
        return parse_stored(self.stored)

    @cached_property
    def attributed_message(self) -> Message:
        """`message`, marked as tool output if it follows a tool call that is written as text."""
        previous = self.load_previous() if self.message.has_user_text else None
        if previous and previous.message.role is Role.ASSISTANT:
            return attribute_reply(self.message, previous.message.authored_text)
        return self.message

    @cached_property
    def readable(self) -> MessageText:
        return extract_message_text(self.attributed_message)

    @cached_property
    def text(self) -> str:
        """`readable.text`, which attribution does not change. Plain prose is not even parsed."""
        match raw := self.stored.raw:
            case {"role": "user" | "assistant", "content": str(text)} if not (
                raw.get("tool_calls") or raw.get("function_call")
            ):
                return replace_lone_surrogates(text)
        return extract_message_text(self.message).text

    @property
    def spans(self) -> list[Span]:
        """One span for each part, or one empty span for an empty message."""
        return [span for span, _ in self.readable.parts] or [Span(0, 0, self.message.role)]

    @cached_property
    def day(self) -> date:
        return read_date(self.stored.raw) or date.fromtimestamp(self.stored.archived_at)

    def create_excerpt(self, span: Span) -> Excerpt:
        name = self.message.name if "name" in self.stored.raw else ""
        return Excerpt(self.stored.log_index, span, name, self.day, self.text)


def read_original(archive: Archive, session_id: int, prefix_hash: bytes) -> Original | None:
    """Read one message without its branch. Return None for `ROOT_HASH` or a deleted session."""
    for stored in archive.read_messages(session_id, [prefix_hash]) if prefix_hash else ():
        previous_hash = stored.parent_hash if stored.log_index else ROOT_HASH
        return Original(stored, partial(read_original, archive, session_id, previous_hash))
    return None


@dataclass(frozen=True)
class Branch:
    """The archived messages of a session along `prefix_hashes`."""

    archive: Archive
    session_id: int
    prefix_hashes: Sequence[bytes]

    def read_originals(self, indexes: Iterable[int]) -> list[Original]:
        hashes = (self.prefix_hashes[index] for index in indexes)
        originals: list[Original] = []
        for stored in self.archive.read_messages(self.session_id, hashes):
            previous_index = stored.log_index - 1
            is_adjacent = originals and originals[-1].stored.log_index == previous_index
            previous = originals[-1] if is_adjacent else None
            originals.append(Original(stored, partial(self._load_one, previous_index, previous)))
        return originals

    def _load_one(self, index: int, loaded: Original | None) -> Original | None:
        if loaded or index < 0:
            return loaded
        return next(iter(self.read_originals([index])), None)

    def load_cut_index(self) -> int:
        """Return the index of the first message that the newest view leaves in the request."""
        hashes = self.prefix_hashes
        for min_index in (len(hashes) - RECENT_MESSAGE_COUNT, 0):
            if plan := find_newest_plan(
                self.archive.list_plans(self.session_id, min_index), hashes
            ):
                return self.archive.load_view(plan.id, with_checkpoint=False).cut
        return 0

    def load_reports(self) -> dict[int, CompactionReport | None]:
        """Map the id of each plan on this branch, oldest first, to its compaction report."""
        plans = self.archive.list_plans(self.session_id)
        reports = self.archive.load_reports(self.session_id)
        return {p.id: reports.get(p.id) for p in plans if p.applies_to(self.prefix_hashes)}
