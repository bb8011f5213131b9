"""Limits other than tokens: the number of images in a request, and its size in bytes.

They are learned from a provider's errors, and never change the token window.
"""

import dataclasses
import json
from dataclasses import dataclass

from msgspec import Struct, field
from msgspec.structs import replace

from ctxladder.core.budget import Budget
from ctxladder.core.cuts import choose_cut
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import Part
from ctxladder.core.truncation import PartKey, build_media_stub
from ctxladder.core.view import Context, TruncatePart

# Without a usable stated limit, the limit is this fraction of the rejected request.
BACKOFF_FACTOR = 0.75
# Media is removed down to this fraction of a limit, so that the next requests share a prefix.
TARGET_FRACTION = 2 / 3
# The fraction of a stated byte limit that is used; the client's serialization is unknown.
STATED_BYTES_FRACTION = 0.95
FIXED_BYTES_PER_TOKEN = 4  # of the system prompt and tools
MIN_AVAILABLE_TOKENS = 1000  # a byte limit never lowers the budget below this


class RequestLimits(Struct, frozen=True):
    """The limits that errors have revealed; 0 is no limit. This struct is stored as JSON."""

    max_image_count: int = field(default=0, name="images")
    max_bytes: int = field(default=0, name="bytes")  # of the messages after the system prompt
    learned_at: float = 0  # the Unix timestamp of the last such error

    def apply_image_error(self, stated_count: int, context: Context, now: float) -> "RequestLimits":
        """Return a copy that the rejected `context` exceeds, unless it has at most one image."""
        image_count = _measure_context(context).image_count
        return replace(self, max_image_count=_lower(stated_count, image_count), learned_at=now)

    def apply_size_error(
        self, stated_bytes: int, fixed_tokens: int, context: Context, now: float
    ) -> "RequestLimits":
        """Return a copy that the rejected `context` exceeds."""
        max_bytes = int(stated_bytes * STATED_BYTES_FRACTION) - fixed_tokens * FIXED_BYTES_PER_TOKEN
        byte_count = _measure_context(context).byte_count
        return replace(self, max_bytes=_lower(max_bytes, byte_count), learned_at=now)

    def is_exceeded_by(self, context: Context) -> bool:
        return bool(self.learned_at) and self._is_exceeded(_measure_context(context), 1)

    def restrict_budget(self, budget: Budget, context: Context) -> Budget:
        """Return `budget`, lowered so that text of the density in `context` fits `max_bytes`."""
        if not (self.max_bytes and context.tokens):
            return budget
        parts = _list_media_parts(context).values()
        text_bytes = _measure_context(context).byte_count - sum(p.media_bytes for p in parts)
        max_tokens = max(
            context.tokens * self.max_bytes // max(text_bytes, 1), MIN_AVAILABLE_TOKENS
        )
        if max_tokens >= budget.available_tokens:
            return budget
        ratio = max_tokens / budget.available_tokens
        return dataclasses.replace(
            budget,
            available_tokens=max_tokens,
            summary_available_tokens=max_tokens,
            tail_tokens=min(budget.tail_tokens, max_tokens // 4),
            checkpoint_tokens=int(budget.checkpoint_tokens * ratio),
        )

    def plan_media_removal(
        self, context: Context, formatter: PromptFormatter
    ) -> list[TruncatePart]:
        """Return edits that replace the oldest media with markers, down to `TARGET_FRACTION`.

        The newest part is removed only if that alone makes `context` fit the limits.
        """
        size, parts, edits = _measure_context(context), _list_media_parts(context), []
        newest_key = max(parts, default=None)
        for key, part in parts.items():
            is_newest = key == newest_key
            if not self._is_exceeded(size, 1 if is_newest else TARGET_FRACTION):
                break
            image_count = 0 if part.requires_image else part.image_count
            reduced_size = _RequestSize(
                size.image_count - image_count, size.byte_count - part.media_bytes
            )
            is_limited = self.max_bytes or image_count
            if is_limited and not (is_newest and self._is_exceeded(reduced_size, 1)):
                edits.append(TruncatePart(*key, build_media_stub(part, key[0], formatter)))
                size = reduced_size
        return edits

    def find_image_cut(self, context: Context) -> int | None:
        """Return a cut that leaves `TARGET_FRACTION` of `max_image_count`, if that is exceeded.

        This removes the images that no marker can replace, such as a computer call's screenshots.
        """
        if not 0 < self.max_image_count < _measure_context(context).image_count:
            return None
        image_count = tail_tokens = 0
        for index, tokens in reversed(context.tokens_by_index.items()):
            image_count += _count_images(context, index)
            if image_count > self.max_image_count * TARGET_FRACTION:
                break
            tail_tokens += tokens
        return choose_cut(context, tail_tokens, context.round_tokens)

    def _is_exceeded(self, size: "_RequestSize", fraction: float) -> bool:
        return (
            0 < self.max_image_count * fraction < size.image_count
            or 0 < self.max_bytes * fraction < size.byte_count
        )


NO_LIMITS = RequestLimits()


@dataclass
class _RequestSize:
    image_count: int
    byte_count: int


def _lower(stated_limit: int, rejected_size: int) -> int:
    """Return `stated_limit` if it explains the rejection, or else a guess below the size."""
    if 0 < stated_limit < rejected_size:
        return stated_limit
    return int(rejected_size * BACKOFF_FACTOR)


def _count_bytes(text: str) -> int:
    """Return the size of `text` in the serialization that `Message.byte_count` assumes."""
    return len(json.dumps(text))


def _measure_context(context: Context) -> _RequestSize:
    view = context.view
    texts = [view.checkpoint.text if view.checkpoint else ""]
    texts += (note.text for note in view.inserted_messages)
    size = _RequestSize(0, sum(map(_count_bytes, texts)))
    for index, message in context.visible_messages.items():
        size.byte_count += message.byte_count
        size.image_count += _count_images(context, index)
        for part_index, part in enumerate(message.parts):
            if stub := view.stubs.get(index, {}).get(part_index):
                text_bytes = _count_bytes(part.text) - _count_bytes(stub.text)
                size.byte_count -= part.media_bytes + text_bytes
    return size


def _count_images(context: Context, index: int) -> int:
    stubs = context.view.stubs.get(index, {})
    return sum(
        part.image_count
        for part_index, part in enumerate(context.visible_messages[index].parts)
        if part.requires_image or part_index not in stubs
    )


def _list_media_parts(context: Context) -> dict[PartKey, Part]:
    """Return the visible parts whose media is still sent and can be removed, oldest first."""
    return {
        (index, part_index): part
        for index, message in context.visible_messages.items()
        for part_index, part in enumerate(message.parts)
        if part.media_tokens
        and not part.is_immutable
        and part_index not in context.view.stubs.get(index, ())
    }
