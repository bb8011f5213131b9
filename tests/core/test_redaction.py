"""Finding a text by its fingerprint."""

from dataclasses import astuple

from hypothesis import given
from hypothesis import strategies as st

from ctxladder.core.redaction import TextFingerprint, redact_text


@given(st.text("ab密", min_size=1, max_size=6), st.text("ab密 ", max_size=60))
def test_fingerprint_finds_exactly_the_occurrences_of_its_text(secret, text):
    data, pattern = text.encode(), secret.encode()
    expected = [offset for offset in range(len(data)) if data.startswith(pattern, offset)]
    assert list(TextFingerprint.create(secret).find_offsets(data)) == expected


def test_overlapping_occurrences_become_one_marker():
    fingerprints = [TextFingerprint.create("aba"), TextFingerprint.create("bac")]
    assert redact_text("x ababac y aba", fingerprints) == "x [forgotten] y [forgotten]"


def test_fingerprints_of_one_text_share_only_its_length():
    first, second = (astuple(TextFingerprint.create("hunter2")) for _ in range(2))
    assert {first[0], first[3]}.isdisjoint(second)
