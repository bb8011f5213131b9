"""The question test's model calls: their text, their files, and the parsing of their replies."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from ctxladder import Endpoint
from ctxladder.formats.responses import read_reply

MAX_LINE_CHARS = 1400
DEFAULT_REPLY_TOKENS = 16_000  # includes reasoning

_FILE_HEADER = """\
Use only this file: open no other file, and use nothing from an earlier request.
Read all {line_count} lines, in several parts if necessary, down to END OF REQUEST.
A line that ends in ↩ continues on the next line.
Write the reply, and nothing else, to:
{reply_path}

"""
_SUMMARIZER_TASK = """\
You are the assistant in the conversation below. Reply to its last message in plain text, exactly \
as that message instructs, and call no tool."""
_READER_TASK = """\
You are the assistant in the conversation below. Its older part has been compacted. Answer the \
questions after it from the text alone, each in one to three sentences with the exact names and \
values. If the text does not give an answer, write UNKNOWN instead of guessing."""
_READER_NOTES_TASK = """ \
A question may be followed by excerpts from the archive. Use them for that question only."""
_READER_FORMAT = "Reply with one line for each question, in the format `[1] answer`."
_GRADER_TASK = """\
Grade the candidate answers below. A candidate is right if it states all of "Required", in any \
wording or language, and does not contradict "Reference". It is wrong if it omits a required part, \
gives a superseded value as current, offers alternatives without choosing, or says UNKNOWN. Grade \
each candidate independently. Their order is random.
Reply with one line for each question, with all its candidates, in the format \
`[1] A=right B=wrong`."""


class ReplyPendingError(Exception):
    """A request file has no valid reply yet. The message names the file."""


@dataclass(frozen=True)
class ReplyStore:
    """Caches replies in files. Without an `endpoint`, a missing reply is left to the operator."""

    run_directory: Path
    endpoint: Endpoint | None = None
    model: str = ""

    def get_reply(self, name, text, body=None, parse_reply=str):
        """Return the parsed reply to the request `text`, or raise `ReplyPendingError`.

        The file names are `name` and a hash of `text`, so a changed request needs a new reply.
        The endpoint gets `body`, or by default `text` as one user message.
        """
        undated_text = re.sub(r"\d{4}-\d\d-\d\d", "", text)  # recall prints the replay's date
        digest = hashlib.sha256(undated_text.encode(errors="replace")).hexdigest()[:8]
        request_path = self.run_directory / f"{name}-{digest}.request.txt"
        reply_path = self.run_directory / f"{name}-{digest}.reply.txt"
        if not reply_path.exists():
            _write_request(request_path, reply_path, text)
            if not self.endpoint:
                raise ReplyPendingError(f"PENDING {request_path}")
            body = body or {"messages": [{"role": "user", "content": text}]}
            response = self.endpoint(
                **{"max_tokens": DEFAULT_REPLY_TOKENS, **body, "model": self.model}
            )
            reply_path.write_text(read_reply(response).text.rpartition("</think>")[2], "utf-8")
        try:
            return parse_reply(reply_path.read_text("utf-8"))
        except ValueError as error:
            raise ReplyPendingError(f"INVALID {reply_path}: {error}") from None


def format_summary_request(messages):
    return f"{_SUMMARIZER_TASK}\n\n{_format_messages(messages)}"


def format_reader_request(messages, questions, notes=None):
    """`notes` has the automatic recall note of each question, which may be empty."""
    task = _READER_TASK + (_READER_NOTES_TASK if notes else "")
    entries = [
        f"[{number}] {question['question']}\n{note}".strip()
        for number, (question, note) in enumerate(
            zip(questions, notes or [""] * len(questions), strict=True), 1
        )
    ]
    return "\n\n".join(
        [task, _format_messages(messages), "======== QUESTIONS ========", *entries, _READER_FORMAT]
    )


def format_grader_request(questions, candidates):
    """`candidates` has, for each question, the answers by letter."""
    entries = [
        f"[{number}] {question['question']}\nReference: {question['answer']}\n"
        f"Required: {question['must']}\n"
        + "\n".join(f"{letter}: {answer}" for letter, answer in answers.items())
        for number, (question, answers) in enumerate(zip(questions, candidates, strict=True), 1)
    ]
    return "\n\n".join([_GRADER_TASK, *entries])


def parse_entries(reply, entry_count):
    """Return the texts of the entries `[1]` to `[entry_count]`, or raise `ValueError`."""
    _, *fields = re.split(r"(?m)^[ \t*`]*\[(\d+)\][*:]*", reply)
    entries = dict(zip(map(int, fields[::2]), fields[1::2], strict=True))
    numbers = range(1, entry_count + 1)
    if missing := [number for number in numbers if not entries.get(number, "").strip()]:
        raise ValueError(f"no line for the questions {missing}")
    return [" ".join(entries[number].split()) for number in numbers]


def parse_grades(reply, candidates):
    """Return, for each question, whether each answer is right, or raise `ValueError`."""
    grades, entries = [], parse_entries(reply, len(candidates))
    for number, (entry, answers) in enumerate(zip(entries, candidates, strict=True), 1):
        verdicts = dict(re.findall(r"\b([A-Z]) ?= ?(right|wrong)", entry))
        if missing := sorted(answers.keys() - verdicts.keys()):
            raise ValueError(f"question {number} has no grade for {missing}")
        grades.append({answer: verdicts[letter] == "right" for letter, answer in answers.items()})
    return grades


def _format_messages(messages):
    lines = []
    for message in messages:
        labels = message["role"], message.get("name"), message.get("tool_call_id")
        lines.append(f"======== {' '.join(filter(None, labels))} ========")
        content = message.get("content") or []
        lines += [content] if isinstance(content, str) else [b.get("text", "") for b in content]
        for call in message.get("tool_calls") or ():
            function = call["function"]
            lines.append(f"(tool call {call['id']}) {function['name']} {function['arguments']}")
    return "\n".join(lines)


def _write_request(request_path, reply_path, text):
    lines = [
        "↩\n".join(line[i : i + MAX_LINE_CHARS] for i in range(0, len(line), MAX_LINE_CHARS))
        for line in text.replace("\0", "").splitlines()
    ]
    body = "\n".join([*lines, "", "END OF REQUEST", ""])
    line_count = _FILE_HEADER.count("\n") + body.count("\n")
    header = _FILE_HEADER.format(line_count=line_count, reply_path=reply_path)
    request_path.parent.mkdir(parents=True, exist_ok=True)
    request_path.write_text(header + body, "utf-8", errors="replace")
