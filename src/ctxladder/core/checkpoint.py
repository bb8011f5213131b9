"""Builds a checkpoint, and divides its token budget among the sections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ctxladder.core.attribution import attribute_reply
from ctxladder.core.budget import MIN_SUMMARY_TOKENS, SUMMARY_SPAN_FRACTION, Budget
from ctxladder.core.extraction.instructions import InstructionKind
from ctxladder.core.extraction.state import ExtractionState
from ctxladder.core.extraction.statements import extract_tier
from ctxladder.core.extraction.user_messages import MessageKind, MessageSelection
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import MESSAGE_OVERHEAD_TOKENS, Role, format_reference
from ctxladder.core.notes import (
    add_tier,
    attribute_notes,
    prune_tiers,
    render_notes,
    render_status,
    render_tiers,
)
from ctxladder.core.pins import Pin, render_pins, select_hidden_pins
from ctxladder.core.settings import Settings
from ctxladder.core.text import CHECKPOINT_TAG
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Checkpoint, Context, NoteOrigin, Section, Tier

# Required text is pins, the pending request, instructions and plans. Each cap is a fraction of
# the tokens that are not yet allocated.
PINS_FRACTION = 0.7
SUMMARY_RESERVE_FRACTION = 0.35  # withheld from the other required text, if summaries need it
INSTRUCTIONS_RESERVE_FRACTION = 0.5  # withheld from the pending request, if instructions need it
PLAN_RESERVE_FRACTION = 0.4  # withheld from instructions, if plans need it
# Fractions of the target size.
OPTIONAL_INSTRUCTIONS_FRACTION = 0.35
MIN_SHARED_FRACTION = 0.7  # what the other sections share, however long the required text is
USER_MESSAGES_EXCESS_FRACTION = 0.45  # what they may use beyond their share
# Fractions of the shared tokens. Tiers get the remainder.
STATUS_FRACTION = 0.25
NOTES_FRACTION = 0.45
WORKING_SET_FRACTION = 0.12
USER_MESSAGES_FRACTION = 0.2
USER_MESSAGES_WITHOUT_NOTES_FRACTION = 0.45
MAX_USER_MESSAGES_FRACTION = 0.6  # if tiers do not need the remainder
MIN_WORKING_SET_TOKENS = 250
# Extracted sentences are less dense than a model's notes, and no summary call is paid for them.
EXTRACTION_SIZE_FACTOR = 1.5


@dataclass(frozen=True)
class CheckpointBuilder:
    """Builds the checkpoint that replaces a prefix of `context`."""

    context: Context
    extraction_state: ExtractionState
    budget: Budget
    settings: Settings
    formatter: PromptFormatter
    pins: Sequence[Pin]
    focus: str = ""

    def build_checkpoint(
        self, cut: int, summary: Tier | None, max_tokens: int, target_tokens: int
    ) -> Checkpoint:
        """Return the checkpoint for the messages before `cut`.

        Args:
            cut: The index of the first message that the checkpoint does not replace.
            summary: The new tier, or None to extract one.
            max_tokens: The size limit. Only the enclosing tags and fixed phrases can exceed it.
            target_tokens: The preferred size. Only required text can exceed it.
        """
        self.extraction_state.read_up_to(self.context.log, cut)
        preferred_tokens = self.budget.checkpoint_target_tokens
        if not summary and not any(tier.is_model_written for tier in self.context.view.tiers):
            preferred_tokens = min(int(preferred_tokens * EXTRACTION_SIZE_FACTOR), max_tokens)
        tiers = self._build_tiers(cut, summary, preferred_tokens)
        pin_ids = tuple(pin.id for pin in select_hidden_pins(self.pins, cut))
        target_tokens = min(target_tokens, preferred_tokens)
        render_tokens = max_tokens
        while True:
            sections = self._render_sections(
                cut, tiers, render_tokens, min(target_tokens, render_tokens)
            )
            text = "\n".join(section.text for section in sections)
            tokens = estimate_tokens(text) + MESSAGE_OVERHEAD_TOKENS
            if tokens <= max_tokens or render_tokens <= 0:
                return Checkpoint(tuple(sections), tiers, tokens, pin_ids)
            render_tokens -= tokens - max_tokens + max_tokens // 50 + 1

    def _build_tiers(self, cut: int, summary: Tier | None, target_tokens: int) -> tuple[Tier, ...]:
        """Return the existing tiers, preceded by a new one if `cut` advances the current cut.

        A summary that ignores the format is stored in addition to an extracted tier. A status
        alone follows the format if an earlier summary had notes or facts: the span had nothing new.
        """
        view, log = self.context.view, self.context.log
        tiers = view.tiers
        if cut == view.cut:
            return tiers
        max_tokens = min(target_tokens, self.settings.max_summary_tokens)
        has_items = any(
            tier and tier.is_model_written and (tier.lines or tier.notes)
            for tier in (summary, *tiers)
        )
        if not (summary and summary.status and has_items):
            span_tokens = int(self.context.count_tokens_before(cut) * SUMMARY_SPAN_FRACTION)
            extracted = extract_tier(
                self.extraction_state.replies,
                range(view.cut, cut),
                max(min(span_tokens, max_tokens // 2), MIN_SUMMARY_TOKENS),
                f"{self.focus} {self.settings.summary_instructions}",
                self.formatter,
            )
            tiers = add_tier(tiers, extracted, has_user_text=False)
        if summary:
            stop = max(cut, summary.seen_message_count)
            summary = attribute_notes(summary, partial(self._iterate_sources, cut, stop))
            has_user_text = any(
                message.index >= view.cut for message in self.extraction_state.user_messages
            ) or any(message.has_user_text for message in log[cut:stop])
            tiers = add_tier(tiers, summary, has_user_text)
        return prune_tiers(tiers, max_tokens)

    def _iterate_sources(self, cut: int, stop: int) -> Iterator[tuple[NoteOrigin, int, str]]:
        """Yield the texts that a summary of the messages before `stop` may quote."""
        state, log = self.extraction_state, self.context.log
        for index in range(cut, stop):
            previous = log[index - 1]
            reply = previous.authored_text if previous.role is Role.ASSISTANT else ""
            if (message := attribute_reply(log[index], reply)).has_user_text:
                yield NoteOrigin.USER, index, message.authored_text
        for each in reversed(list(state.user_messages)):
            if each.kind is not MessageKind.PROPOSAL:
                yield NoteOrigin.USER, each.index, each.text
        for instruction in state.instructions:
            if instruction.kind is not InstructionKind.NOTICE:
                yield NoteOrigin.INSTRUCTIONS, instruction.index, instruction.text
        for index in range(self.context.view.cut, stop):
            if log[index].role is not Role.ASSISTANT:
                yield NoteOrigin.TOOL, index, log[index].text

    def _render_sections(
        self, cut: int, tiers: tuple[Tier, ...], max_tokens: int, target_tokens: int
    ) -> list[Section]:
        """Return the non-empty sections. Those that change least come first, for the cache."""
        formatter = self.formatter
        opening = _create_section(
            "opening", f"{CHECKPOINT_TAG}\n{formatter.format_phrase('opening')}"
        )
        frame_tokens = opening.tokens + self._render_archive_link(cut, cut).tokens
        frame_tokens += MESSAGE_OVERHEAD_TOKENS
        selection = MessageSelection(self.extraction_state.user_messages, formatter)
        instructions, pins = self._render_required_text(
            cut, tiers, selection, max_tokens - frame_tokens
        )
        used_tokens = frame_tokens + instructions.tokens + pins.tokens
        used_tokens += estimate_tokens(selection.render())
        shared_tokens = min(
            max(target_tokens - used_tokens, int(target_tokens * MIN_SHARED_FRACTION)),
            max_tokens - used_tokens,
            2 * self.settings.max_summary_tokens,
        )
        excess_tokens = min(
            int(target_tokens * USER_MESSAGES_EXCESS_FRACTION),
            max_tokens - used_tokens - shared_tokens,
        )
        shared_sections, first_summarized_index = self._render_shared_sections(
            cut, tiers, selection, shared_tokens, excess_tokens
        )
        link = self._render_archive_link(cut, first_summarized_index)
        sections = [opening, instructions, pins, *shared_sections, link]
        return [section for section in sections if section.text]

    def _render_required_text(
        self, cut: int, tiers: tuple[Tier, ...], selection: MessageSelection, max_tokens: int
    ) -> tuple[Section, Section]:
        """Return the instructions and pins. Add the pending request and plans to `selection`."""
        state, formatter, log = self.extraction_state, self.formatter, self.context.log
        is_pending = state.is_request_pending(log[cut:])
        pending = state.user_messages.list_pending() if is_pending else []
        plans = [each for each in state.user_messages.list_plans(is_pending) if each not in pending]
        pending_tokens = sum(message.tokens + 40 for message in pending)
        pin_tokens = min(
            int(max_tokens * PINS_FRACTION), max(max_tokens - pending_tokens, max_tokens // 4)
        )
        hidden_pins = select_hidden_pins(self.pins, cut)
        pins = _create_section("pins", render_pins(hidden_pins, log, pin_tokens, formatter))
        max_tokens -= pins.tokens

        summary_tokens = MIN_WORKING_SET_TOKENS + sum(
            estimate_tokens(" ".join([*tier.lines, *tier.status, *(n.text for n in tier.notes)]))
            for tier in tiers
            if tier.is_model_written
        )
        max_tokens -= min(summary_tokens, int(max_tokens * SUMMARY_RESERVE_FRACTION))
        instruction_tokens = sum(instruction.tokens + 40 for instruction in state.instructions)
        reserved_tokens = min(instruction_tokens, int(max_tokens * INSTRUCTIONS_RESERVE_FRACTION))
        selection.add_required(pending, max_tokens - reserved_tokens)

        remaining_tokens = max_tokens - estimate_tokens(selection.render())
        plan_tokens = sum(message.tokens + 40 for message in plans)
        reserved_tokens = min(plan_tokens, int(remaining_tokens * PLAN_RESERVE_FRACTION))
        optional_tokens = int(self.budget.checkpoint_target_tokens * OPTIONAL_INSTRUCTIONS_FRACTION)
        instructions = _create_section(
            "instructions",
            state.instructions.render(
                remaining_tokens - reserved_tokens, optional_tokens, formatter
            ),
        )
        selection.add_required(plans, remaining_tokens - instructions.tokens)
        return instructions, pins

    def _render_shared_sections(
        self,
        cut: int,
        tiers: tuple[Tier, ...],
        selection: MessageSelection,
        max_tokens: int,
        excess_tokens: int,
    ) -> tuple[list[Section], int]:
        """Return the sections from the user's words to the status, and the oldest tier's start.

        If there are notes, the user's words can exceed `max_tokens` by `excess_tokens`.
        """
        formatter, settings = self.formatter, self.settings
        status = _create_section(
            "status", render_status(tiers, cut, int(max_tokens * STATUS_FRACTION), formatter)
        )
        notes = _create_section(
            "notes", render_notes(tiers, int(max_tokens * NOTES_FRACTION), formatter)
        )
        working_set_tokens = max(
            int(max_tokens * WORKING_SET_FRACTION), min(MIN_WORKING_SET_TOKENS, max_tokens // 4)
        )
        working_set = _create_section(
            "working set", self.extraction_state.working_set.render(working_set_tokens, formatter)
        )
        remaining_tokens = max_tokens - status.tokens - notes.tokens - working_set.tokens

        fraction = USER_MESSAGES_FRACTION if notes.text else USER_MESSAGES_WITHOUT_NOTES_FRACTION
        line_tokens = sum(estimate_tokens(line) + 4 for tier in tiers for line in tier.lines)
        user_tokens = min(
            max(int(max_tokens * fraction), remaining_tokens - line_tokens - 20 * len(tiers)),
            int(max_tokens * MAX_USER_MESSAGES_FRACTION),
            remaining_tokens,
        )
        required_tokens = estimate_tokens(selection.render())
        selection.add_remaining(user_tokens + (excess_tokens if notes.text else 0))
        user_words = _create_section("user's words", selection.render())
        remaining_tokens -= min(user_words.tokens - required_tokens, user_tokens)

        tier_tokens = min(remaining_tokens, settings.max_summary_tokens)
        tier_count = max(1, min(settings.tier_count, tier_tokens // settings.min_tier_tokens))
        elements = render_tiers(tiers, tier_tokens, tier_count, formatter)
        tier_sections = [
            _create_section(f"tier {depth}", text) for depth, (_, text) in enumerate(elements)
        ]
        sections = [user_words, notes, *reversed(tier_sections), working_set, status]
        return sections, elements[-1][0] if elements else 0

    def _render_archive_link(self, cut: int, first_summarized_index: int) -> Section:
        """Return the closing section, which tells the model what the archive holds.

        If `first_summarized_index` is not 0, it adds that no tier covers the earlier messages.
        """
        closing_tag = "</ladder-checkpoint>"
        if not self.formatter.include_references:
            return _create_section("link", closing_tag)
        text = self.formatter.format_phrase(
            "link", first=format_reference(0), last=format_reference(cut - 1)
        )
        if first_summarized_index:
            text += " " + self.formatter.format_phrase(
                "link_untold", oldest=format_reference(first_summarized_index)
            )
        if (prefix := self.formatter.archive_tool_prefix) is not None:
            text += " " + self.formatter.format_phrase("link_tools", prefix=prefix)
        text += self.formatter.format_handle(cut - 1)
        return _create_section("link", f"<archive-link>{text}</archive-link>\n{closing_tag}")


def _create_section(name: str, text: str) -> Section:
    return Section(name, text, estimate_tokens(text))
