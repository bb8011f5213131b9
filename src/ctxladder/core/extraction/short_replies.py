"""Relates a short user message to the assistant's reply that precedes it."""

import re

from ctxladder.core.terms import is_acknowledgement
from ctxladder.core.text import is_question, split_sentences, truncate_to_line
from ctxladder.core.tokens import estimate_tokens

MINIMAL_REPLY_WORDS, MINIMAL_REPLY_TOKENS = 3, 8  # such a reply cannot be a whole request
SHORT_REPLY_TOKENS = 16  # such a reply may approve a list of steps
ANSWER_TOKENS = 32  # such a reply needs the question that it answers
OPTION_REPLY_TOKENS = 80  # such a reply may select an option by its label
MAX_CONTEXT_CHARACTERS = 700
MAX_QUESTION_CHARACTERS = 400
MAX_STATEMENT_CHARACTERS = 200
MAX_PROMPT_CHARACTERS = 50  # of a request to choose that has no question mark
MAX_LISTED_OPTIONS = 5

_OPTION_LABEL = re.compile(r"(?<![A-Za-z0-9_./-])([A-F1-9]|[a-f](?=[.)]|\Z))(?![A-Za-z0-9_-]|\.\w)")
# An option that is only a label, such as a heading, includes the next line.
_OPTION_LINE = re.compile(
    r"^[ |#*(-]*+(?:[^\W\d]{2,10} ?)?([A-Fa-f1-9])(?:[*.:：]*+ *+\n++|\**(?:[.):：、]| [-–—(|])).*",
    re.MULTILINE,
)
_LIST_ITEM = re.compile(
    r"[#* ]*(?:[-*•] |\w[.)] |\w[、）]|[^\W\d]{2,10} ?[A-F1-9一二三四五]\**[.:：])"
)


def is_continuation(text: str, previous_reply: str) -> bool:
    """Return whether `text` continues the user's earlier request instead of replacing it.

    `previous_reply` ended the assistant's turn, or is "" if `text` interrupts that turn.
    """
    if not previous_reply or _is_minimal(text):
        return True
    return is_question(previous_reply) and estimate_tokens(text[:1000]) <= ANSWER_TOKENS


def find_reply_context(text: str, previous_reply: str) -> str:
    """Return the options and questions in `previous_reply` that the short reply `text` answers."""
    tokens = estimate_tokens(text[:1000])
    if not previous_reply or tokens > OPTION_REPLY_TOKENS:
        return ""
    labels = {label.upper() for label in _OPTION_LABEL.findall(text)}
    # If several lists use a label, `text` may mean any of them.
    matches = _OPTION_LINE.finditer(previous_reply[-6000:]) if labels else ()
    options = [match[0][:250] for match in matches if match[1].upper() in labels]
    if options:
        ending = _find_closing_questions(previous_reply, has_options=True)
    elif tokens <= ANSWER_TOKENS:
        ending = _find_closing_questions(previous_reply, has_options=False)
        is_choice = _is_minimal(text) or (tokens <= SHORT_REPLY_TOKENS and bool(ending))
        if is_choice and not is_question(text):
            if not is_acknowledgement(text):
                options = _find_closing_list(previous_reply)
            last_sentences = _find_last_sentences(previous_reply)
            ending = last_sentences if options else ending or last_sentences
    else:
        return ""
    ending = _keep_end(ending, MAX_QUESTION_CHARACTERS)
    options = options[-2 * MAX_LISTED_OPTIONS :]
    option_characters = (MAX_CONTEXT_CHARACTERS - len(ending)) // max(len(options), 1) - 3
    options = [truncate_to_line(option, option_characters) for option in options]
    return " … ".join(filter(None, [*options, ending])).replace("**", "")


def _is_minimal(text: str) -> bool:
    return is_acknowledgement(text) or (
        len(text[:200].split()) <= MINIMAL_REPLY_WORDS
        and estimate_tokens(text[:200]) <= MINIMAL_REPLY_TOKENS
    )


def _find_closing_questions(reply: str, has_options: bool) -> str:
    """Return the end of `reply` from the first of its closing questions: any may be the subject."""
    sentences = split_sentences(reply[-1500:])[-5:]
    start = next((i for i, sentence in enumerate(sentences) if is_question(sentence)), None)
    if start is None:
        return ""
    needs_previous = not has_options and len(sentences[start]) < 30
    return " ".join(sentences[max(0, start - needs_previous) :])


def _find_closing_list(reply: str) -> list[str]:
    """Return the items of a list that only a question or a short prompt follows."""
    *lines, last_line = [line for line in reply[-3000:].splitlines() if line.strip()] or [""]
    items: list[str] = []
    for line in reversed(lines):
        if _LIST_ITEM.match(line) and not line[0].isspace():
            items.insert(0, line)
        elif not line[0].isspace():
            break
    max_characters = MAX_STATEMENT_CHARACTERS if is_question(last_line) else MAX_PROMPT_CHARACTERS
    is_prompt = len(last_line) <= max_characters and not _LIST_ITEM.match(last_line)
    return items if is_prompt and 2 <= len(items) <= MAX_LISTED_OPTIONS else []


def _find_last_sentences(reply: str) -> str:
    """Return the last sentence, after those of its paragraph that fit in the limit."""
    sentences = split_sentences(reply[-1500:].rstrip().rpartition("\n")[2])
    while len(sentences) > 1 and sum(map(len, sentences)) > MAX_STATEMENT_CHARACTERS:
        del sentences[0]
    return " ".join(sentences)


def _keep_end(text: str, max_characters: int) -> str:
    """Return the end of `text` within `max_characters`, marked if it is truncated."""
    return text if len(text) <= max_characters else f"…{text[1 - max_characters :]}"
