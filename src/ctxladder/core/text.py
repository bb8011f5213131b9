"""Splitting, truncating, escaping and sanitizing text."""

import re
import string
from collections.abc import Callable
from operator import add

from ctxladder.core.tokens import estimate_tokens

CHECKPOINT_TAG = "<ladder-checkpoint>"
RECALL_TAG = "<recalled>"
NOTE_DELIMITER = "\n\n"  # precedes a note that is appended to a user message

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0d-\x1f\x7f-\x9f]")
_INVISIBLE = re.compile(rf"{_CONTROL.pattern}|[\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
# Every tag that delimits a section of our prompts.
_FRAME_TAG = re.compile(
    r"<(?=\s*+/?\s*+(?:ladder-checkpoint|user-words|said|pinned|tier|working-set|archive-link"
    r"|recalled|client-instructions|client-text|work-notes|work-status)(?![\w-]))",
    re.IGNORECASE,
)
_AFTER_BRACKET = re.compile(r"<[^<>]*+")
_CREDENTIAL = re.compile(
    r"(?:\b[Bb]earer |\b[sprg]k[-_]|(?i:key|token|secret|password|sig)=)[^\s'\"&,]+"
    r"|(?<=://)[^\s/@]+(?=@)"  # a user and password
    r"|(?<![\w-])(?=[\w-]*\d)[\w-]*[A-Za-z0-9]{16}[\w-]*",
    re.ASCII,
)
_CODE_BLOCK = re.compile(r"^ *```.*?(?:^ *```|\Z)", re.DOTALL | re.MULTILINE)
_SENTENCE_END = re.compile(
    r"([.!?。！？](?:(?<=[.!?])[\"')\]*”]{0,2}(?= [^a-z\d])|(?<![.!?])[！？]*[”」』）]?))"
)
_ABBREVIATIONS = frozenset(
    [*"Mr Mrs Ms Dr St vs No al e.g i.e".split(), *string.ascii_uppercase, *map(str, range(30))]
)
_UNSPACED_RUN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
_SPACED_WORD = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
MAX_REJECTION_COUNT = 20


class TokenBudget:
    """Tracks the tokens that remain while lines are selected."""

    def __init__(self, max_tokens: int) -> None:
        self.remaining_tokens = max_tokens
        self._rejection_count = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether further lines are unlikely to fit."""
        return self.remaining_tokens < 4 or self._rejection_count > MAX_REJECTION_COUNT

    def try_reserve(self, *lines: str) -> bool:
        """Subtract the tokens of `lines` if they fit, and return whether they did."""
        return self.try_replace("", "\n".join(lines))

    def try_replace(self, reserved_text: str, text: str) -> bool:
        """Reserve `text` instead of `reserved_text` if it fits, and return whether it did."""
        tokens = estimate_tokens(text + "\n")
        tokens -= estimate_tokens(reserved_text + "\n") if reserved_text else 0
        if tokens > self.remaining_tokens:
            self._rejection_count += 1
            return False
        self.remaining_tokens -= tokens
        return True


def split_sentences(text: str) -> list[str]:
    """Return the sentences outside code blocks, each an exact substring of `text`."""
    sentences = []
    for line in (_CODE_BLOCK.sub("", text) if "```" in text else text).splitlines():
        pieces, sentence = _SENTENCE_END.split(line), ""
        for body, ending in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
            sentence += body + ending
            if not (ending == "." and body[-5:].rpartition(" ")[2] in _ABBREVIATIONS):
                sentences.append(sentence.strip())
                sentence = ""
    return list(filter(None, sentences))


def is_question(text: str) -> bool:
    """Return whether `text` ends with a question mark."""
    return text.rstrip('*"”」) \n').endswith(("?", "？", "؟"))


def extract_terms(text: str) -> set[str]:
    """Return the lowercase words of `text`; for Chinese, Japanese and Korean, its bigrams."""
    lowercase_text = text.lower()
    terms = set(_SPACED_WORD.findall(lowercase_text))
    for run in () if text.isascii() else _UNSPACED_RUN.findall(lowercase_text):
        terms.update(map(add, run, run[1:]))
    return terms


def replace_lone_surrogates(text: str) -> str:
    """Replace unpaired surrogates, which providers refuse, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def escape_frame_tags(text: str) -> str:
    """Escape our section tags in `text`, also those with invisible characters inside."""
    text = _FRAME_TAG.sub("&lt;", text)
    return (
        _AFTER_BRACKET.sub(_escape_masked_tag, text)
        if "<" in text and _INVISIBLE.search(text)
        else text
    )


def escape_attribute(value: str, max_characters: int) -> str:
    """Return `value` on one line, safe to put between double quotes in one of our tags."""
    line = escape_frame_tags(truncate_to_line(value, max_characters))
    return line.replace('"', "'").replace(">", "&gt;")


def _escape_masked_tag(match: re.Match[str]) -> str:
    return f"&lt;{match[0][1:]}" if _FRAME_TAG.match(_INVISIBLE.sub("", match[0])) else match[0]


def strip_system_reminders(text: str) -> str:
    """Remove the <system-reminder> elements that a client has added to `text`."""
    if "</system-reminder>" not in text:
        return text
    first, *rest = text.split("<system-reminder>")
    pieces = [piece.partition("</system-reminder>") for piece in rest]
    return first + "".join(
        after if closing_tag else f"<system-reminder>{body}" for body, closing_tag, after in pieces
    )


def strip_control_characters(text: str) -> str:
    """Remove terminal escapes and control characters."""
    return _CONTROL.sub("", text)


def redact_credentials(text: str) -> str:
    """Mask anything like a key in `text`, another program's error that may quote a request."""
    return _CREDENTIAL.sub("…", text)


def truncate_to_line(text: str, max_characters: int) -> str:
    """Return at most `max_characters` of `text` on one line, without terminal escapes."""
    line = " ".join(strip_control_characters(text[: max_characters * 8]).split())
    return line if len(line) <= max_characters else line[: max_characters - 1].rstrip() + "…"


def truncate_middle(text: str, max_tokens: int, format_marker: Callable[[int], str]) -> str:
    """Keep a head and a tail within `max_tokens`, around `format_marker(omitted characters)`."""
    tokens, max_tokens = estimate_tokens(text), max(max_tokens, 0)
    if tokens <= max_tokens:
        return text
    kept_length = len(text) * max_tokens // tokens
    while True:
        head, tail = _split_head_and_tail(text, kept_length)
        result = f"{head}\n{format_marker(len(text) - len(head) - len(tail))}\n{tail}".strip("\n")
        tokens = estimate_tokens(result)
        if tokens <= max_tokens or not kept_length:
            return result
        kept_length = int(kept_length * min(0.95, max_tokens / tokens))


def _split_head_and_tail(text: str, kept_length: int) -> tuple[str, str]:
    """Take two thirds from the start and one from the end, in whole lines where those are short."""
    head, tail = text[: kept_length * 2 // 3], text[len(text) - kept_length // 3 :]
    if (end := head.rfind("\n")) > len(head) * 0.7:
        head = head[:end]
    if 0 <= (start := tail.find("\n")) < len(tail) * 0.3:
        tail = tail[start + 1 :]
    return head, tail
