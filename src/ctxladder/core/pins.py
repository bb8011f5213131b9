"""Pins: texts or messages that stay visible to the model until they are unpinned."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ctxladder.core.attribution import attribute_reply
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import MESSAGE_OVERHEAD_TOKENS, Message, Role, format_reference
from ctxladder.core.passages import Span, extract_message_text
from ctxladder.core.text import escape_frame_tags, truncate_middle
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Checkpoint, Context, InsertMessage, View

PIN_OVERHEAD_TOKENS = 16  # the <pinned> tags and their attributes
_TEXT_PIN_ATTRIBUTES = "by=user"
_MESSAGE_PIN_TAG = re.compile(r"<pinned #(\d+) by=")


@dataclass(frozen=True)
class Pin:
    """Either a pinned `text`, or the pinned message at log index `position`."""

    id: int
    text: str = ""
    position: int | None = None
    is_temporary: bool = False  # removed as soon as a request has shown it

    @property
    def reference(self) -> str | None:
        """The pinned message's reference, such as "#12", or None for pinned text."""
        return None if self.position is None else format_reference(self.position)


def select_hidden_pins(pins: Iterable[Pin], cut: int) -> list[Pin]:
    """Return the pins that need rendering: pinned text, and pinned messages before `cut`."""
    return [pin for pin in pins if pin.position is None or pin.position < cut]


def render_pins(
    pins: Sequence[Pin], log: Sequence[Message], max_tokens: int, formatter: PromptFormatter
) -> str:
    """Return `pins` as <pinned> elements, in their original order, within `max_tokens`.

    Short pins are rendered in full. If not all fit, the long ones are truncated to equal shares
    of the remaining tokens.
    """
    sections = [(pin, *section) for pin in pins for section in _split_by_author(pin, log)]
    elements, remaining_tokens = {}, max_tokens
    for rank, index in enumerate(sorted(range(len(sections)), key=lambda i: len(sections[i][2]))):
        pin, author, text = sections[index]
        pin_tokens = remaining_tokens // (len(sections) - rank) - PIN_OVERHEAD_TOKENS
        format_marker = (
            formatter.create_marker_formatter(pin.position)
            if pin.position is not None
            else lambda _: "…"
        )
        content = escape_frame_tags(truncate_middle(text, pin_tokens, format_marker))
        element = f"<pinned {_format_attributes(pin, author, formatter)}>{content}</pinned>"
        if (element_tokens := estimate_tokens(element + "\n")) <= remaining_tokens:
            elements[index] = element
            remaining_tokens -= element_tokens
    return "\n".join(elements[index] for index in sorted(elements))


def plan_pin_insertion(
    pins: Sequence[Pin], context: Context, max_tokens: int, formatter: PromptFormatter
) -> list[InsertMessage]:
    """Return at most one edit, which appends the pins that the view does not include yet.

    Appending keeps the cached prefix valid. The next compaction moves them into the checkpoint.
    """
    view, log = context.view, context.log
    rendered_ids = view.pin_ids
    new_pins = [pin for pin in select_hidden_pins(pins, view.cut) if pin.id not in rendered_ids]
    if not new_pins or len(log) <= view.cut or log[-1].role is Role.ASSISTANT:
        return []
    text = render_pins(new_pins, log, max_tokens - MESSAGE_OVERHEAD_TOKENS, formatter)
    tokens, pin_ids = (
        estimate_tokens(text) + MESSAGE_OVERHEAD_TOKENS,
        tuple(pin.id for pin in new_pins),
    )
    return [InsertMessage(len(log) - 1, text, tokens, pin_ids)] if text else []


def remove_unpinned_text(context: Context, pins: Sequence[Pin]) -> Context:
    """Return `context` without pinned text that is no longer in `pins`.

    Unpinned text is a revoked instruction, so it is removed at once. An unpinned message is only
    a record, and stays until the next compaction. An affected checkpoint is left unrendered, and
    the next plan rebuilds it.
    """
    view = context.view
    if view.pin_ids <= (active_ids := {pin.id for pin in pins}):
        return context

    def is_outdated(text: str, rendered_ids: Sequence[int]) -> bool:
        active_count = sum(pin.id in rendered_ids for pin in pins if pin.text)
        return (
            not active_ids.issuperset(rendered_ids)
            and text.count(f"<pinned {_TEXT_PIN_ATTRIBUTES}>") > active_count
        )

    checkpoint, insertions = view.checkpoint, view.inserted_messages
    if checkpoint and is_outdated(checkpoint.text, checkpoint.pins):
        checkpoint = Checkpoint.create_unrendered(checkpoint.tiers)
    insertions = tuple(edit for edit in insertions if not is_outdated(edit.text, edit.pin_ids))
    new_view = replace(view, checkpoint=checkpoint, inserted_messages=insertions)
    return context if new_view == view else Context(context.log, new_view)


def find_pinned_indexes(view: View) -> set[int]:
    """Return the indexes of the messages that `view` shows as pins, including removed pins."""
    sections = view.checkpoint.sections if view.checkpoint else ()
    texts = [section.text for section in sections if section.kind == "pins"]
    texts += (insertion.text for insertion in view.inserted_messages if insertion.pin_ids)
    return {int(number) - 1 for text in texts for number in _MESSAGE_PIN_TAG.findall(text)}


def _split_by_author(pin: Pin, log: Sequence[Message]) -> list[tuple[str, str]]:
    """Return (author, text) pairs, with the user's text apart from all other text."""
    if pin.position is None:
        return [(Role.USER, pin.text)]
    message = log[pin.position]
    if pin.position and message.has_user_text and log[pin.position - 1].role is Role.ASSISTANT:
        message = attribute_reply(message, log[pin.position - 1].authored_text)
    message_text = extract_message_text(message)
    spans_by_is_user: dict[bool, list[Span]] = {}
    for span, _ in message_text.parts:
        spans_by_is_user.setdefault(span.role == Role.USER, []).append(span)
    sections = []
    for spans in spans_by_is_user.values():
        roles = {span.role for span in spans}
        text = "\n".join(message_text.text[span.start : span.stop] for span in spans)
        sections.append((roles.pop() if len(roles) == 1 else Role.TOOL, text))
    return sections or [(Role.TOOL, "")]


def _format_attributes(pin: Pin, author: str, formatter: PromptFormatter) -> str:
    """Return the attributes of a <pinned> tag: the message's reference, if any, and author."""
    if pin.position is None:
        return _TEXT_PIN_ATTRIBUTES
    return (
        f"{format_reference(pin.position)} by={author}"
        if formatter.include_references
        else f"by={author}"
    )
