"""Recognizing and replacing a forgotten text without storing it."""

import hashlib
import os
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from ctxladder.core.view import Checkpoint, Tier, View

REDACTION_MARKER = "[forgotten]"


@dataclass(frozen=True)
class TextFingerprint:
    """A salted hash of a text. It can confirm a guess, and does not contain the text.

    `probe` is a one-byte hash of the first, middle and last byte. It is computed for every
    offset of the searched data at once, so that only about 1 offset in 256 needs the full hash.
    """

    salt: bytes
    byte_count: int
    probe: int
    text_hash: bytes

    @classmethod
    def create(cls, text: str) -> "TextFingerprint":
        data = encode_text(text)
        salt = time.time_ns().to_bytes(8) + os.urandom(8)  # so that salts sort by creation time
        unkeyed = cls(salt, len(data), 0, b"")
        probe = unkeyed._compute_probes(data)[0]
        return cls(unkeyed.salt, len(data), probe, unkeyed._hash_data(data))

    def find_offsets(self, data: bytes) -> Iterator[int]:
        """Yield the offset of each occurrence in `data`, overlapping ones included."""
        if len(data) < self.byte_count:
            return
        probes, offset = self._compute_probes(data), -1
        while (offset := probes.find(self.probe, offset + 1)) >= 0:
            if self._hash_data(data[offset : offset + self.byte_count]) == self.text_hash:
                yield offset

    @cached_property
    def _translation_tables(self) -> list[bytes]:
        random_bytes = hashlib.shake_256(self.salt).digest(3 * 256)
        return [random_bytes[start : start + 256] for start in (0, 256, 512)]

    def _compute_probes(self, data: bytes) -> bytes:
        offset_count, probes = len(data) - self.byte_count + 1, 0
        starts = (0, self.byte_count // 2, self.byte_count - 1)
        for start, table in zip(starts, self._translation_tables, strict=True):
            probes ^= int.from_bytes(data[start : start + offset_count].translate(table))
        return probes.to_bytes(offset_count)

    def _hash_data(self, data: bytes) -> bytes:
        return hashlib.blake2b(data, digest_size=16, salt=self.salt).digest()


def redact_text(
    text: str, fingerprints: Collection[TextFingerprint], marker: str = REDACTION_MARKER
) -> str:
    """Replace each forgotten text in `text` with `marker`. Return `text` itself if it has none."""
    data = encode_text(text)
    spans = find_spans(data, fingerprints)
    if not spans:
        return text
    starts, stops = zip(*spans, strict=True)
    kept_pieces = (data[a:b] for a, b in zip((0, *stops), (*starts, None), strict=True))
    return marker.encode().join(kept_pieces).decode(errors="surrogatepass")


def find_spans(data: bytes, fingerprints: Collection[TextFingerprint]) -> list[tuple[int, int]]:
    """Return the (start, stop) offsets of the forgotten texts, with overlapping ones merged."""
    spans: list[tuple[int, int]] = []
    for start, stop in sorted(
        (offset, offset + fingerprint.byte_count)
        for fingerprint in fingerprints
        for offset in fingerprint.find_offsets(data)
    ):
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(spans[-1][1], stop)
        else:
            spans.append((start, stop))
    return spans


def redact_tier(tier: Tier, fingerprints: Collection[TextFingerprint]) -> Tier:
    def redact_lines(lines: Iterable[str]) -> tuple[str, ...]:
        # Joined, so that a text of several lines is found too.
        return tuple(filter(None, redact_text("\n".join(lines), fingerprints).split("\n")))

    if not fingerprints:
        return tier
    return replace(
        tier,
        lines=redact_lines(tier.lines),
        next_step=redact_text(tier.next_step, fingerprints),
        rejected_lines=redact_lines(tier.rejected_lines),
        notes=tuple(
            replace(note, text=redact_text(note.text, fingerprints)) for note in tier.notes
        ),
        status=redact_lines(tier.status),
    )


def redact_tiers(
    tiers: Iterable[Tier], fingerprints: Collection[TextFingerprint], indexes: Collection[int]
) -> tuple[Tier, ...]:
    """Redact `tiers`, given that the messages at `indexes` held a forgotten text.

    A tier that code extracted from one of those messages is dropped, because extraction
    truncates lines and a fragment of the text cannot be recognized.
    """
    sorted_indexes = sorted(indexes)
    kept_tiers = (
        tier
        for tier in tiers
        if tier.is_model_written or not tier.depends_on_messages(sorted_indexes)
    )
    return tuple(redact_tier(tier, fingerprints) for tier in kept_tiers)


def redact_view(
    view: View, fingerprints: Collection[TextFingerprint], indexes: Collection[int]
) -> View:
    """Remove a forgotten text from `view`. The next step rebuilds its checkpoint and notes."""
    checkpoint = view.checkpoint and Checkpoint.create_unrendered(
        redact_tiers(view.tiers, fingerprints, indexes)
    )
    stubs = {index: parts for index, parts in view.stubs.items() if index not in indexes}
    return replace(view, checkpoint=checkpoint, stubs=stubs, inserted_messages=())


def encode_text(text: str) -> bytes:
    """Return the bytes that fingerprints are made from and searched in."""
    return text.encode(errors="surrogatepass")
