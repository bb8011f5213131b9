"""Edits, and the view that they produce from a log.

The log of original messages is append-only. A plan is a list of edits that refer to messages by
log index. The view is the accumulated result of those edits, and determines what the model sees.

The structs are stored as JSON. `field(name=...)` and `tag=...` fix their stored names: msgspec
ignores unknown keys, so a changed name would silently decode as the default.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import assert_never
from zlib import crc32

from msgspec import Struct, field
from msgspec.structs import replace

from ctxladder.core.messages import Message


class NoteOrigin(StrEnum):
    """Where code found a note's quotation. The values are stored."""

    USER = "user"
    INSTRUCTIONS = "instructions"
    TOOL = "tool"
    SUMMARY = "summary"  # nowhere: the note is only the summarizer's statement


class SummaryNote(Struct, frozen=True):
    """A line that stays in the checkpoint until a later summary drops its `number`.

    Attributes:
        kind: "rule", "decision" or "open".
        source_index: The index of the message that it quotes, if code found one.
    """

    number: int
    kind: str
    text: str
    origin: NoteOrigin = NoteOrigin.SUMMARY
    source_index: int | None = None


class Tier(Struct, frozen=True):
    """A summary of the messages in `range(start, stop)`.

    Attributes:
        lines: The facts, most important first. A model's facts start with a number, as in "[7] ".
        next_step: A line that is rendered only while this is the newest tier.
        seen_message_count: How many messages the summarizer read; 0 for an extracted tier.
        rejected_lines: Model output that was dropped for citing names absent from the log.
        notes: The notes that this summary added, and that no later one has dropped.
        status: The goal and progress, which are rendered before `next_step`.
        dropped_numbers: The numbers of the earlier notes and facts that this summary dropped.
        last_number: The highest number given to a note or a fact so far.
    """

    start: int
    stop: int
    lines: tuple[str, ...]
    next_step: str = ""
    seen_message_count: int = field(default=0, name="saw")
    rejected_lines: tuple[str, ...] = field(default=(), name="rejected")
    notes: tuple[SummaryNote, ...] = ()
    status: tuple[str, ...] = ()
    dropped_numbers: tuple[int, ...] = ()
    last_number: int = 0

    @property
    def is_model_written(self) -> bool:
        """Whether a model wrote this tier, as opposed to extraction."""
        return self.seen_message_count > 0

    def depends_on_messages(self, sorted_indexes: Sequence[int]) -> bool:
        """Return whether this tier may contain text from a message at one of `sorted_indexes`."""
        if sorted_indexes and sorted_indexes[0] < self.seen_message_count:
            return True
        return bisect_left(sorted_indexes, self.start) < bisect_left(sorted_indexes, self.stop)


_KINDS_BY_SECTION_NAME = {
    "instructions": "instructions",
    "pins": "pins",
    "user's words": "words",
    "notes": "notes",
    "working set": "working",
    "status": "status",
}


class Section(Struct, frozen=True):
    """One rendered part of a checkpoint. `name` is stored, and appears in reports."""

    name: str
    text: str
    tokens: int

    @property
    def kind(self) -> str:
        """A value of `_KINDS_BY_SECTION_NAME`, "tier", or "frame" for the enclosing text."""
        if self.name.startswith("tier "):
            return "tier"
        return _KINDS_BY_SECTION_NAME.get(self.name, "frame")


def compute_text_hash(text: str) -> int:
    """Return the hash of a name or a line in `TextHashes`."""
    return crc32(text.encode(errors="replace"))


class TextHashes(Struct, frozen=True):
    """Hashes of the names and tier lines that a checkpoint showed before a deletion erased it."""

    names: tuple[int, ...] = ()
    lines: tuple[int, ...] = ()


class Checkpoint(Struct, frozen=True):
    """The user message that replaces all messages before the cut.

    Attributes:
        sections: The rendered text, in order. Empty if the checkpoint must be rebuilt.
        tiers: Newest first, including the lines that no longer fit in `sections`.
        tokens: The estimated size of the message.
        pins: The ids of the pins that it includes.
        hashes: Set if a deletion has erased `sections`. Loss reports use it instead.
    """

    sections: tuple[Section, ...]
    tiers: tuple[Tier, ...]
    tokens: int
    pins: tuple[int, ...] = ()
    hashes: TextHashes | None = None

    @classmethod
    def create_unrendered(cls, tiers: tuple[Tier, ...]) -> "Checkpoint":
        """Return a checkpoint with `tiers` and no sections. The next plan renders it."""
        return cls((), tiers, 0)

    @property
    def text(self) -> str:
        """The text of all sections, joined by newlines."""
        return "\n".join(section.text for section in self.sections)


class Stub(Struct, frozen=True):
    """The text that is sent instead of one message part, and the tokens that this saves."""

    text: str
    saved_tokens: int = field(name="saved")


class ReplacePrefix(Struct, frozen=True, tag="Fold"):
    """Replace the old checkpoint and every message before `cut` with `checkpoint`.

    The messages at `retained_indexes` precede `cut` but stay visible, because the provider
    requires them. A separator precedes each message at `separated_indexes`.
    """

    cut: int
    checkpoint: Checkpoint
    retained_indexes: tuple[int, ...] = ()
    separated_indexes: tuple[int, ...] = ()


class TruncatePart(Struct, frozen=True, tag="Shorten"):
    """Replace part `part_index` of the message at `index` with `stub`."""

    index: int
    part_index: int
    stub: Stub


class DropThinking(Struct, frozen=True, tag="Unsign"):
    """Drop the signed thinking of every message before index `stop`."""

    stop: int


class DropCitations(Struct, frozen=True, tag="DropCitations"):
    """Drop the citations that refer to a source by index, from the message at `start` on."""

    start: int


class Placement(StrEnum):
    """How a note is sent. The values are stored."""

    SEPARATE = "separate"  # as a user message of its own
    APPENDED = "appended"  # at the end of the user message that it follows
    AFTER_SEPARATOR = "after_separator"  # as a user message, after an assistant separator


class InsertMessage(Struct, frozen=True, tag="Note"):
    """Insert user-role text after the message at `index`, until the next `ReplacePrefix`."""

    index: int = field(name="position")
    text: str
    tokens: int
    pin_ids: tuple[int, ...] = field(default=(), name="pins")
    placement: Placement = Placement.SEPARATE


class RedactMessage(Struct, frozen=True, tag="Blank"):
    """Replace the forgotten message at `index` with the placeholder that the log now holds."""

    index: int


Edit = ReplacePrefix | TruncatePart | DropThinking | DropCitations | InsertMessage | RedactMessage


class View(Struct, frozen=True):
    """The accumulated result of all edits to a log.

    Attributes:
        cut: The index of the first message that `checkpoint` does not replace.
        retained_indexes: Messages before `cut` that stay visible.
        stubs: Truncated parts, by message index and then by part index.
        drop_thinking_before_index: Messages before this index are sent without signed thinking.
        inserted_messages: User messages added since the last `ReplacePrefix`.
        redacted_indexes: Forgotten messages that have been replaced with a placeholder.
        separated_indexes: Messages that follow a separator, which keeps the role order valid.
        drop_citations_from_index: Messages from this index on are sent without citations by index.
    """

    cut: int = 0
    checkpoint: Checkpoint | None = None
    retained_indexes: tuple[int, ...] = field(default=(), name="spared")
    stubs: dict[int, dict[int, Stub]] = {}
    drop_thinking_before_index: int = field(default=0, name="unsigned")
    inserted_messages: tuple[InsertMessage, ...] = field(default=(), name="notes")
    redacted_indexes: tuple[int, ...] = field(default=(), name="blanked")
    separated_indexes: tuple[int, ...] = field(default=(), name="separated")
    drop_citations_from_index: int | None = field(default=None, name="uncited")

    @property
    def tiers(self) -> tuple[Tier, ...]:
        """The checkpoint's tiers, newest first."""
        return self.checkpoint.tiers if self.checkpoint else ()

    @property
    def max_referenced_index(self) -> int:
        """The highest log index that this view depends on, or -1 for an empty view."""
        inserted = (insertion.index for insertion in self.inserted_messages)
        summarized = (tier.seen_message_count - 1 for tier in self.tiers)
        return max(
            self.cut - 1,
            self.drop_thinking_before_index - 1,
            *self.stubs,
            *self.redacted_indexes,
            *self.separated_indexes,
            *inserted,
            *summarized,
        )

    @property
    def pin_ids(self) -> set[int]:
        """The ids of the pins in the checkpoint and in the inserted messages."""
        inserted_ids = (
            pin_id for insertion in self.inserted_messages for pin_id in insertion.pin_ids
        )
        return {*inserted_ids, *(self.checkpoint.pins if self.checkpoint else ())}

    def drops_citations(self, index: int) -> bool:
        """Return whether the message at `index` is sent without its citations by index."""
        start = self.drop_citations_from_index
        return start is not None and index >= start

    def remove_derived_text(self, indexes: Collection[int]) -> "View":
        """Return a copy without any text that may derive from the messages at `indexes`.

        The checkpoint is left unrendered, and the next step rebuilds it.
        """
        checkpoint, sorted_indexes = self.checkpoint, sorted(indexes)
        if checkpoint:
            tiers = tuple(
                tier for tier in self.tiers if not tier.depends_on_messages(sorted_indexes)
            )
            checkpoint = Checkpoint.create_unrendered(tiers)
        stubs = {key: parts for key, parts in self.stubs.items() if key not in indexes}
        return replace(self, checkpoint=checkpoint, stubs=stubs, inserted_messages=())

    def apply_edit(self, edit: Edit) -> "View":
        """Return a copy with `edit` applied."""
        match edit:
            case ReplacePrefix(cut, checkpoint, retained, separated):
                stubs = {
                    index: parts
                    for index, parts in self.stubs.items()
                    if index >= cut or index in retained
                }
                redacted = tuple(
                    index for index in self.redacted_indexes if index >= cut or index in retained
                )
                return replace(
                    self,
                    cut=cut,
                    checkpoint=checkpoint,
                    retained_indexes=retained,
                    stubs=stubs,
                    inserted_messages=(),
                    redacted_indexes=redacted,
                    separated_indexes=separated,
                )
            case TruncatePart(index, part_index, stub):
                parts = self.stubs.get(index, {}) | {part_index: stub}
                return replace(self, stubs=self.stubs | {index: parts})
            case DropThinking(stop):
                return replace(
                    self, drop_thinking_before_index=max(stop, self.drop_thinking_before_index)
                )
            case DropCitations(start):
                return replace(self, drop_citations_from_index=start)
            case InsertMessage():
                return replace(self, inserted_messages=(*self.inserted_messages, edit))
            case RedactMessage(index):
                return replace(self, redacted_indexes=(*self.redacted_indexes, index))
            case _:
                assert_never(edit)


@dataclass(frozen=True)
class Context:
    """A log together with a view of it. The log excludes the leading system prompt.

    All token counts are estimates.
    """

    log: Sequence[Message]
    view: View

    @cached_property
    def visible_messages(self) -> dict[int, Message]:
        """The original of each visible message, by index, in log order."""
        log, view = self.log, self.view
        messages = {index: log[index] for index in view.retained_indexes}
        messages.update(enumerate(log[view.cut :], view.cut))
        return messages

    @cached_property
    def tokens_by_index(self) -> dict[int, int]:
        """The tokens of each visible message after edits, by index, in log order.

        An inserted message counts toward the message that it follows.
        """
        view = self.view
        token_counts = {index: message.tokens for index, message in self.visible_messages.items()}
        for index, stubs in view.stubs.items():
            # A stored stub may have been measured against a higher estimate of its part.
            parts = self.log[index].parts
            token_counts[index] -= sum(
                min(stub.saved_tokens, parts[part_index].tokens)
                for part_index, stub in stubs.items()
            )
        for insertion in view.inserted_messages:
            token_counts[insertion.index] += insertion.tokens
        for index in (*view.retained_indexes, *range(view.cut, view.drop_thinking_before_index)):
            if index < view.drop_thinking_before_index:
                token_counts[index] -= self.visible_messages[index].signed_tokens
        return token_counts

    @cached_property
    def round_tokens(self) -> int:
        """The tokens of the newest round, which is everything after the checkpoint."""
        return sum(self.tokens_by_index.values())

    @property
    def checkpoint_tokens(self) -> int:
        """The tokens of the checkpoint, or 0 if there is none."""
        return self.view.checkpoint.tokens if self.view.checkpoint else 0

    @property
    def tokens(self) -> int:
        """The tokens of the checkpoint and the newest round together."""
        return self.checkpoint_tokens + self.round_tokens

    def count_tokens_before(self, cut: int) -> int:
        """Return the tokens of the visible messages before index `cut`."""
        return sum(tokens for index, tokens in self.tokens_by_index.items() if index < cut)

    def count_part_tokens(self, index: int, part_index: int) -> int:
        """Return the tokens of one part of the message at `index`, after any truncation."""
        stub = self.view.stubs.get(index, {}).get(part_index)
        return max(0, self.log[index].parts[part_index].tokens - (stub.saved_tokens if stub else 0))

    @property
    def is_stale(self) -> bool:
        """Whether the checkpoint is unrendered, or a forgotten message is not yet redacted."""
        checkpoint = self.view.checkpoint
        return bool(checkpoint and not checkpoint.sections) or bool(self.unredacted_indexes)

    @cached_property
    def unredacted_indexes(self) -> list[int]:
        """The indexes of visible messages whose redaction the view does not record."""
        return [
            index
            for index, message in self.visible_messages.items()
            if (message.forgotten or message.original_digest)
            and index not in self.view.redacted_indexes
        ]

    def has_signed_thinking(self, index: int) -> bool:
        """Return whether the message at `index` is still sent with signed thinking."""
        return index >= self.view.drop_thinking_before_index and self.log[index].signed_tokens > 0

    def split_at_edits(self) -> Iterator[tuple[range, bool]]:
        """Yield the visible indexes as ranges, each with whether its messages may be edited."""
        view, stop = self.view, len(self.log)
        citation_start = view.drop_citations_from_index
        edited_indexes = {
            *view.stubs,
            *view.separated_indexes,
            *view.redacted_indexes,
            *self.unredacted_indexes,
            *(note.index for note in view.inserted_messages),
            *range(view.cut, view.drop_thinking_before_index),
            *range(stop if citation_start is None else citation_start, stop),
        }
        yield from ((range(index, index + 1), True) for index in view.retained_indexes)
        start = view.cut
        for index in sorted(each for each in edited_indexes if view.cut <= each < stop):
            if start < index:
                yield range(start, index), False
            start = index + 1
            yield range(index, start), True
        if start < stop:
            yield range(start, stop), False

    def extend_to_end(self) -> "Context":
        """Return a context that includes the messages appended to `log` since this one read it.

        It equals a new context, but does not read the earlier messages again.
        """
        start = max(self.view.cut, next(reversed(self.visible_messages), -1) + 1)
        appended, extended = Context(self.log, View(start)), Context(self.log, self.view)
        vars(extended).update(
            visible_messages=self.visible_messages | appended.visible_messages,
            tokens_by_index=self.tokens_by_index | appended.tokens_by_index,
            unredacted_indexes=self.unredacted_indexes + appended.unredacted_indexes,
        )
        return extended

    def apply_edits(self, edits: Iterable[Edit]) -> "Context":
        """Return the context with `edits` applied in order, or `self` if there are none."""
        view = self.view
        for edit in edits:
            view = view.apply_edit(edit)
        return self if view is self.view else Context(self.log, view)


@dataclass(frozen=True)
class ExternalCompaction:
    """A compaction that a host has already applied to its own log.

    The host can no longer send the messages before `cut`. `tiers` is its summary of them.
    """

    cut: int
    tiers: tuple[Tier, ...] = ()

    def remove_dependent_tiers(self, forgotten_indexes: Collection[int]) -> "ExternalCompaction":
        """Return a copy without the tiers that may quote a message in `forgotten_indexes`."""
        sorted_indexes = sorted(forgotten_indexes)
        tiers = (tier for tier in self.tiers if not tier.depends_on_messages(sorted_indexes))
        return ExternalCompaction(self.cut, tuple(tiers))
