"""A scripted summarizer whose replies have a real one's format and length, for cost benchmarks."""

import re
from itertools import chain, repeat

from ctxladder.core.tokens import estimate_tokens

TOKENS_PER_WORD = 1.7  # of the word limit in the summary prompt
STOCK_SUMMARY_TOKENS = 2300


def write_notes(prompt, lines):
    """Return a summary for `prompt` that has one note for each of `lines`, up to the limit."""
    token_limit = TOKENS_PER_WORD * int(re.findall(r"at most (\d+) words", prompt)[-1])
    open_note_numbers = re.findall(r"\[(\d+)\] open", prompt)
    reply = (
        "Goal: finish the current request of the user, as the last message describes it\n"
        f"Progress: {' '.join(lines[:2])}\n"
        "Next: run the tests and then report the result to the user\n"
        f"drop: {', '.join(open_note_numbers)}"
    )
    kinds = chain(("rule", "open", "decision"), repeat("fact"))
    for kind, line in zip(kinds, lines, strict=False):
        if estimate_tokens(reply) > token_limit:
            break
        reply += f"\n{kind}: {line.strip()}"
    return reply


def summarize_messages(messages, **_):
    """Summarize with the newest sentence-like lines of the replies and results in `messages`."""
    texts = [(m["role"], m["content"]) for m in messages if isinstance(m.get("content"), str)]
    lines = [
        line
        for role, text in texts
        if role in ("assistant", "tool")
        for line in text.splitlines()
        if 60 < len(line) < 260 and len(line.split()) > 9
    ]
    return write_notes("\n".join(text for role, text in texts if role == "user"), lines[::-1])
