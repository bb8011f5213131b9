"""The context windows that Claude Code works to, as `/context` shows them in version 2.1.359."""

import re

STANDARD_WINDOW_TOKENS = 200_000
EXTENDED_WINDOW_TOKENS = 400_000
MAX_WINDOW_TOKENS = 1_000_000
COMPACTION_BUFFER_TOKENS = 33_000
_STANDARD_WINDOW_MODEL = re.compile(r"claude-(?:3|[a-z]+-4(?:-[0-6]\b|-20|$))")


def has_standard_window(model: str) -> bool:
    """Return whether `model` gets `STANDARD_WINDOW_TOKENS` unless the user asks for more."""
    return bool(_STANDARD_WINDOW_MODEL.match(model))


def infer_window(model: str, peak_tokens: int) -> int:
    """Return the default window for `model`, or a larger one if `peak_tokens` exceeds it."""
    if has_standard_window(model) and peak_tokens <= STANDARD_WINDOW_TOKENS:
        return STANDARD_WINDOW_TOKENS
    return EXTENDED_WINDOW_TOKENS if peak_tokens <= EXTENDED_WINDOW_TOKENS else MAX_WINDOW_TOKENS
