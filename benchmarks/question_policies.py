"""Replays a conversation under each policy of the question test, up to its final request."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common import get_recall_note
from question_requests import ReplyPendingError, format_summary_request

from ctxladder import Ladder, LadderError
from ctxladder.core.errors import SummaryError
from ctxladder.core.tokens import estimate_tokens
from ctxladder.replay.baselines import DshStockPolicy
from ctxladder.replay.recording import read_recording
from ctxladder.replay.replayer import Replayer

POLICY_LABELS = {"model": "ctxladder", "nomodel": "ctxladder, no summarizer", "stock": "dsh stock"}


@dataclass(frozen=True)
class Replay:
    """The result of one conversation under one policy."""

    final_request: list[dict]
    notes: list[str] | None  # each question's automatic recall note; None for stock
    checkpoint_tokens: int
    compaction_count: int
    summary_reply_tokens: list[int]  # for each call
    fallback_count: int = 0  # compactions that used extraction although there is a summarizer


class StoredSummarizer:
    """A summarizer that gets its replies from a `ReplyStore`."""

    def __init__(self, store, chain_name):
        self.reply_tokens = []
        self.is_enabled = True
        self._store = store
        self._chain_name = chain_name
        self._error = None

    def __call__(self, **body):
        if not self.is_enabled or self._error:
            raise SummaryError("the summarizer is disabled", is_retryable=False)
        name = f"summarizers/{self._chain_name}/{len(self.reply_tokens) + 1:02}"
        try:
            reply = self._store.get_reply(name, format_summary_request(body["messages"]), body)
        except (ReplyPendingError, LadderError) as error:
            self._error = error
            raise
        self.reply_tokens.append(estimate_tokens(reply))
        return reply

    def raise_error(self):
        """Raise the error of a failed call, which the engine would hide by using extraction."""
        if self._error:
            raise self._error


def capture_stock_prompt():
    """Return the summary prompt of the installed dsh, run against a scripted model on loopback."""
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support.dsh.home import Home

    with tempfile.TemporaryDirectory() as directory:
        home = Home(directory)
        try:
            with home.host() as host:
                host.work(6)
                host.command("/compact")
        finally:
            home.model.close()
    return home.model.summaries[-1].texts[-1]


def replay_stock(messages, summarizer, window, summary_prompt):
    # The extra reply adds a step, whose request ends with the last of `messages`.
    recording = read_recording({"messages": [*messages, {"role": "assistant", "content": "."}]})
    policy = DshStockPolicy.from_window(window)
    *_, last_step = policy.run_steps(recording, summarizer, summary_prompt)
    reply_tokens = summarizer.reply_tokens
    checkpoint_tokens = reply_tokens[-1] if reply_tokens else 0
    return Replay(
        last_step[-1]["messages"], None, checkpoint_tokens, len(reply_tokens), reply_tokens
    )


def replay_ctxladder(messages, questions, summarizer, window):
    """`summarizer` may be None. It is disabled before the first question is sent."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Ladder(
            window=window,
            summarizer=summarizer,
            summary_wait_seconds=600,
            archive_directory=directory,
        ) as ladder,
    ):
        session = ladder.session("questions")
        replayer = Replayer(read_recording({"messages": messages}))
        for _ in replayer.run_steps(session):
            if summarizer:
                summarizer.raise_error()
        final_request = session.prepare(messages, wait=True)
        session.wait()
        if summarizer:
            summarizer.raise_error()
            summarizer.is_enabled = False
        last_step = session.last
        reports = [*replayer.result.compactions, *filter(None, [last_step.sleep])]
        notes = [_ask_question(session, final_request, q["question"]) for q in questions]
    return Replay(
        final_request,
        notes,
        last_step.checkpoint.tokens if last_step.checkpoint else 0,
        len(reports),
        summarizer.reply_tokens if summarizer else [],
        sum(report.author == "extraction" for report in reports) if summarizer else 0,
    )


def _ask_question(session, request, question):
    """Ask `question` on its own branch, and return its recall note."""
    return get_recall_note(session.prepare([*request, {"role": "user", "content": question}]))
