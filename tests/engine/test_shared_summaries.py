"""Several processes serve one session, and share its summaries through the archive."""

import threading
from concurrent.futures import Future
from itertools import cycle

import pytest

from ctxladder.api.host import PendingStep, SessionIdentity, StepInput, StepOptions
from tests.support.conversations import generate_history, list_requests, make_user
from tests.support.provider import extract_text

SUMMARY = "Goal: audit the orders\nProgress: under way\n- the vault code is tangerine walrus"
REQUESTS = list_requests(generate_history(30))
TIMEOUT_SECONDS = 120


class ManualSummarizer:
    """Each call stays in flight until the test resolves its future."""

    def __init__(self):
        self.futures = []

    def submit_request(self, call):
        self.futures.append(Future())
        return self.futures[-1]


@pytest.fixture
def summarizer():
    return ManualSummarizer()


@pytest.fixture
def open_session(ladder, archive_url, summarizer, monkeypatch):
    """A factory for the session "s". Each result stands for another process."""
    monkeypatch.setattr("ctxladder.engine.summary_sharing.LEASE_SECONDS", 600)
    sessions = []

    def create_session():
        instance = ladder(summary_wait_seconds=TIMEOUT_SECONDS)
        identity = SessionIdentity("s")
        sessions.append(
            instance.store.create_session(identity, instance.settings, summarizer=summarizer)
        )
        return sessions[-1]

    yield create_session
    for session in sessions:
        session.close()


@pytest.fixture
def read_archive(request, archive_url, tmp_path):
    if archive_url:
        return lambda: request.getfixturevalue("postgres_server").dump_bytes(archive_url)
    return lambda: b"".join(path.read_bytes() for path in (tmp_path / "archive").iterdir())


def start_summary(session, summarizer):
    """Step until a summary is in flight. Return the history."""
    for history in REQUESTS:
        session.prepare(history)
        if summarizer.futures:
            return history
    raise AssertionError("no summary was requested")


def begin_compaction(session, history, summarizer):
    return session.begin_step(StepInput({"messages": history}, summarizer, None, StepOptions(True)))


def finish_summary(session, summarizer):
    summarizer.futures[-1].set_result(SUMMARY)
    session.wait()


@pytest.mark.parametrize("has_mutable_suffix", [False, True])
def test_three_processes_send_the_requests_of_one(ladder, archive_url, has_mutable_suffix):
    def serve_requests(name, process_count):
        calls, sent = [], []

        def summarize(messages):
            calls.append(messages)
            return SUMMARY

        sessions = [ladder(summarizer=summarize).session(name) for _ in range(process_count)]
        for session, history in zip(cycle(sessions), REQUESTS):
            reminders = [make_user(f"It is step {len(history)}.")] if has_mutable_suffix else []
            sent.append(session.prepare(history + reminders))
            session.wait()
        return calls, sent

    expected_calls, expected_requests = serve_requests("one", 1)
    assert len(expected_calls) >= 3
    assert serve_requests("three", 3) == (expected_calls, expected_requests)


def test_step_waits_for_the_summary_of_another_process(open_session, summarizer):
    first, second = open_session(), open_session()
    history = start_summary(first, summarizer)
    pending = begin_compaction(second, history, summarizer)
    assert not pending.future.done()
    finish_summary(first, summarizer)
    pending.future.result(TIMEOUT_SECONDS)
    assert "tangerine walrus" in extract_text(second.finish_step(pending).body["messages"])
    assert len(summarizer.futures) == 1


def test_waiting_step_takes_over_an_abandoned_summary(open_session, summarizer):
    first, second = open_session(), open_session()
    pending = begin_compaction(second, start_summary(first, summarizer), summarizer)
    first.close()
    pending.future.result(TIMEOUT_SECONDS)
    pending = second.finish_step(pending)
    assert isinstance(pending, PendingStep)
    assert len(summarizer.futures) == 2
    finish_summary(second, summarizer)
    assert second.finish_step(pending).sleep.author == "model"


def test_failed_summary_is_not_requested_again(open_session, summarizer):
    first, second = open_session(), open_session()
    history = start_summary(first, summarizer)
    error = PermissionError("invalid key")
    error.status_code = 401
    summarizer.futures[0].set_exception(error)
    first.wait()
    result = begin_compaction(second, history, summarizer)
    assert result.sleep.author == "extraction"
    assert "failed in another process" in " ".join(map(str, result.notices))
    assert len(summarizer.futures) == 1


def test_focus_ignores_the_summary_of_another_process(open_session, summarizer):
    first, second = open_session(), open_session()
    history = start_summary(first, summarizer)
    finish_summary(first, summarizer)
    options = StepOptions(focus="the refunds")
    pending = second.begin_step(StepInput({"messages": history}, summarizer, None, options))
    assert isinstance(pending, PendingStep)
    assert len(summarizer.futures) == 2


def test_lease_is_renewed_while_the_call_is_in_flight(open_session, summarizer, monkeypatch):
    was_renewed = threading.Event()
    monkeypatch.setattr(
        "ctxladder.archive.sql.SqlArchive.renew_summary_lease", lambda *_: was_renewed.set()
    )
    start_summary(open_session(), summarizer)
    assert was_renewed.wait(TIMEOUT_SECONDS)


@pytest.mark.parametrize("is_in_flight", [False, True])
@pytest.mark.parametrize("target", [{"text": "tangerine walrus"}, {"reference": "#3"}, {}])
def test_forgetting_reaches_the_shared_summary(
    open_session, summarizer, read_archive, target, is_in_flight
):
    first, second = open_session(), open_session()
    history = start_summary(first, summarizer)
    if not is_in_flight:
        finish_summary(first, summarizer)
        assert b"tangerine walrus" in read_archive()
    second.forget(**target)
    if is_in_flight:
        finish_summary(first, summarizer)
    assert b"tangerine walrus" not in read_archive()
    outcome = begin_compaction(second, history, summarizer)
    if "text" in target:  # no message had it, so the summary is kept
        assert "the vault code is [forgotten]" in extract_text(outcome.body["messages"])
    else:
        assert isinstance(outcome, PendingStep)
        assert len(summarizer.futures) == 2
