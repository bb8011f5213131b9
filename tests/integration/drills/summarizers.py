"""Summarizer faults over a long conversation, and the number of calls that each one causes."""

import threading
from collections import Counter

from ctxladder import Ladder
from tests.support.conversations import generate_history, generate_prose, list_requests, make_user
from tests.support.provider import assert_valid, count_tokens, extract_text

WINDOW = 8000
SUMMARY = "Goal: audit the orders\nProgress: under way\nNext: the next batch\n- late parcels recur"
TOOL_CALL = {"id": "c", "function": {"name": "run", "arguments": "{}"}}


class RateLimitError(Exception):
    status_code = 429


class UnreadableResponse:
    def model_dump(self, **_):
        raise RuntimeError("no")


def _make_completion(finish_reason="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish_reason}]}


HANG = object()
FAULTY_REPLIES = {
    "hangs": HANG,
    "fails": RuntimeError("boom"),
    "exits": SystemExit(1),
    "rate-limits": RateLimitError("slow down"),
    "empty reply": "",
    "only reasoning": _make_completion(content="", reasoning_content=SUMMARY),
    "truncated reply": _make_completion("length", content=SUMMARY[:40]),
    "tool call": _make_completion(content=None, tool_calls=[TOOL_CALL]),
    "oversized reply": generate_prose(9000),
    "unknown paths": "- see app/ghost.py\n- and /srv/ghost/run.sh",
    "unreadable object": UnreadableResponse(),
    "many blank lines": "Sure!" + "\n" * 20_000 + "Bye.",
}


def run_faulty_summarizer(name, directory, step_count=60):
    reply, calls, release = FAULTY_REPLIES[name], [], threading.Event()

    def summarize(messages):
        calls.append(len(messages))
        if isinstance(reply, BaseException):
            raise reply
        return release.wait() if reply is HANG else reply

    timeout_setting = {"summary_wait_seconds": 0.05} if reply is HANG else {}
    with Ladder(
        window=WINDOW, archive_directory=directory, summarizer=summarize, **timeout_setting
    ) as ladder:
        counts = _run_requests(ladder.session("s"), list_requests(generate_history(step_count)))
    release.set()
    return counts + Counter(calls=len(calls))


def run_history_rewriting_client(directory, step_count=80):
    """Rewrite an earlier message at each step, so that every background summary becomes stale."""
    calls, histories = [], list_requests(generate_history(step_count))
    for n, history in enumerate(histories[3:], 3):
        user_indexes = [
            index for index, message in enumerate(history[:-3]) if message["role"] == "user"
        ]
        history[user_indexes[-1]] = make_user(f"It is 9:{n:02}. Carry on with the orders.")

    def summarize(messages):
        calls.append(len(messages))
        return SUMMARY

    with Ladder(window=8 * WINDOW, archive_directory=directory, summarizer=summarize) as ladder:
        return _run_requests(ladder.session("s"), histories, 8 * WINDOW) + Counter(calls=len(calls))


def _run_requests(session, histories, window=WINDOW):
    counts = Counter()
    for history in histories:
        sent = session.prepare(history)
        session.wait()
        assert_valid(sent)
        assert count_tokens(sent) <= window
        assert "ghost" not in extract_text(sent)
        compaction = session.last.sleep
        counts.update(requests=1, compactions=bool(compaction))
    assert session.export() == histories[-1][1:]
    return counts
