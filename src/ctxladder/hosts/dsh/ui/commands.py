"""The slash commands."""

import re
import unicodedata

from ctxladder.core.errors import InputError, LadderError
from ctxladder.core.text import strip_control_characters, truncate_middle
from ctxladder.formats.json_values import Json
from ctxladder.hosts.dsh.conversation import Conversation
from ctxladder.hosts.dsh.ui.snapshot import ContextSnapshot
from ctxladder.hosts.dsh.ui.tab import find_matches, list_pins
from ctxladder.hosts.dsh.words import format_string, localize_error

MAX_RECALL_RESULTS = 10
MAX_RECALL_TOKENS = 8000  # of the messages that /recall prints for a reference
_REFERENCE = re.compile(r"#\d{1,9}(?:-#?\d{1,9})?")


class _UsageError(LadderError):
    """Its message is the key of the string to display."""


def run_command(conversation: Conversation, name: str, argument: str, language: str) -> Json:
    """Run the command `name`, and return dsh's command result."""
    handlers = {"recall": _run_recall, "pin": _run_pin, "unpin": _run_unpin, "ladder": _run_ladder}
    argument = argument.strip()
    if _REFERENCE.fullmatch(ascii_argument := unicodedata.normalize("NFKC", argument)):
        argument = ascii_argument  # a Chinese input method may type full-width characters
    try:
        return {"kind": "success", "text": handlers[name](conversation, argument, language)}
    except _UsageError as error:
        return {"kind": "error", "text": format_string(language, str(error))}
    except InputError as error:
        cause = localize_error(language, name, error)
        return {"kind": "error", "text": format_string(language, "refused", cause=cause)}


def _run_recall(conversation: Conversation, query: str, language: str) -> str:
    if not query:
        raise _UsageError("no_query")
    if not conversation.settings.archive_recall:
        raise _UsageError("no_archive")
    session = conversation.sync_session()
    if _REFERENCE.fullmatch(query):
        excerpts = session.read_originals(query)
    else:
        excerpts = [excerpt for excerpt, _ in find_matches(session, query)[:MAX_RECALL_RESULTS]]
    text = "\n\n".join(
        f"{excerpt.label()} {excerpt.day}\n{strip_control_characters(excerpt.text).strip()}"
        for excerpt in excerpts
    )
    return truncate_middle(
        text or format_string(language, "no_match"),
        MAX_RECALL_TOKENS,
        lambda count: format_string(language, "not_shown", count=count),
    )


def _run_pin(conversation: Conversation, text: str, language: str) -> str:
    """Pin `text` unless it is empty, and return the list of pins."""
    session = conversation.sync_session()
    if text:
        session.pin(text)
    lines = [
        " ".join(filter(None, (f"{pin['id']}.", pin["reference"], pin["text"])))
        for pin in list_pins(session)
    ]
    return "\n".join([format_string(language, "pins" if lines else "no_pins"), *lines])


def _run_unpin(conversation: Conversation, target: str, language: str) -> str:
    """Remove the pin whose id is `target`, or the pins of the message that it refers to."""
    session = conversation.sync_session()
    if _REFERENCE.fullmatch(target):
        pin_ids = [pin.id for pin in session.pins() if pin.reference == target]
    elif target.isdecimal() and len(target) <= 9:
        pin_ids = [int(target)]
    else:
        raise _UsageError("which_pin")
    if not pin_ids:
        raise _UsageError("not_pinned")
    for pin_id in pin_ids:
        session.unpin(pin_id)
    return _run_pin(conversation, "", language)


def _run_ladder(conversation: Conversation, _: str, language: str) -> str:
    snapshot = ContextSnapshot.measure(conversation)
    meter = snapshot.build_meter(language)
    mode = format_string(language, f"mode_{conversation.settings.mode}")
    heading_key = "context_of" if meter["limit"] else "context"
    lines = [format_string(language, heading_key, **meter, mode=mode)]
    lines += (f"{part['tokens']:>9,}  {part['label']}" for part in snapshot.list_parts(language))
    if reports := conversation.session.list_compactions():
        sizes = {"before": reports[-1].tokens_before, "after": reports[-1].tokens_after}
        lines.append(format_string(language, "sleeps", count=len(reports), **sizes))
    if meter["noRoom"]:
        lines.append(format_string(language, "not_enforced", cause=meter["noRoom"]))
    elif snapshot.result.reason:
        lines.append(snapshot.result.reason.said_in(language))
    return "\n".join([*lines, *meter["warnings"], *meter["remarks"]])
