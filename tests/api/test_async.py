"""`aprepare` and `aprepare_request`: results, concurrency, ordering, cancellation and deletion."""

import asyncio
import threading

import pytest
from anyio.to_thread import current_default_thread_limiter

from tests.support.conversations import (
    generate_history,
    generate_prose,
    list_requests,
    make_anthropic_step,
    make_assistant,
    make_user,
)
from tests.support.provider import assert_valid, extract_text

SUMMARY = "Goal: audit the orders\nProgress: under way\nNext: the next batch\n- late parcels recur"
SECRET = "tangerine4711"
TIMEOUT_SECONDS = 60  # reached only when a test fails


class GatedSummarizer:
    """An async summarizer that replies once `gate` is set, and quotes `SECRET` if it sees it."""

    def __init__(self):
        self.gate = asyncio.Event()
        self.prompts = []
        self._started_calls = asyncio.Semaphore(0)

    async def __call__(self, messages):
        self.prompts.append(prompt := extract_text(messages))
        self._started_calls.release()
        await self.gate.wait()
        return f"{SUMMARY}\n- the code is {SECRET}" if SECRET in prompt else SUMMARY

    async def wait_for_suspended_steps(self, step_count=1):
        """Return once `step_count` calls have started and no worker thread is in use."""
        for _ in range(step_count):
            await self._started_calls.acquire()
        while current_default_thread_limiter().borrowed_tokens:
            await asyncio.sleep(0.001)


def run_with_timeout(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT_SECONDS))


async def summarize_async(messages):
    return SUMMARY


@pytest.fixture
def create_session_pair(ladder, tmp_path):
    """A factory for two sessions with the same settings and separate archives."""

    def create_sessions(**settings):
        directories = tmp_path / "sync", tmp_path / "async"
        return [ladder(archive_directory=path, **settings).session("s") for path in directories]

    return create_sessions


SUMMARIZERS = pytest.mark.parametrize(
    "summarizer", [None, lambda _: SUMMARY, summarize_async], ids=["none", "sync", "async"]
)


@SUMMARIZERS
def test_aprepare_returns_same_messages_as_prepare(create_session_pair, summarizer):
    sync_session, async_session = create_session_pair(summarizer=summarizer)
    tools = [{"type": "function", "function": {"name": "run", "description": generate_prose(500)}}]
    options = {"tools": tools, "reply_tokens": 500, "model": "gpt-4o", "wait": True}
    steps = [
        (history, options | {"compact": index == 8, "usage": 3000 if index == 4 else None})
        for index, history in enumerate(list_requests(generate_history(30)))
    ]
    expected = [
        (sync_session.prepare(history, **arguments), sync_session.last.tokens)
        for history, arguments in steps
    ]

    async def run_steps():
        return [
            (await async_session.aprepare(history, **arguments), async_session.last.tokens)
            for history, arguments in steps
        ]

    assert run_with_timeout(run_steps()) == expected
    assert async_session.last.checkpoint
    assert ("late parcels recur" in async_session.last.checkpoint.text) == bool(summarizer)


@SUMMARIZERS
def test_aprepare_request_returns_same_body_as_prepare_request(create_session_pair, summarizer):
    sync_session, async_session = create_session_pair(summarizer=summarizer)
    messages = [make_user("Audit the orders.")]
    for index in range(20):
        messages += make_anthropic_step(generate_prose(300, index), f"t{index}")
    fields = {"system": "Be brief.", "max_tokens": 6000, "top_k": 3}
    bodies = [fields | {"messages": history} for history in list_requests(messages)]
    expected = [sync_session.prepare_request(body, wait=True) for body in bodies]

    async def run_steps():
        return [await async_session.aprepare_request(body, wait=True) for body in bodies]

    assert run_with_timeout(run_steps()) == expected
    assert async_session.last.checkpoint


def test_disabled_ladder_returns_messages_unchanged(ladder):
    session, history = ladder(enabled=False).session("s"), generate_history(30)
    assert run_with_timeout(session.aprepare(history)) == history


def test_hundreds_of_waiting_steps_hold_no_threads(ladder):
    session_count, history = 200, generate_history(9, word_count=150)
    existing_threads = set(threading.enumerate())

    def has_exited(thread):
        thread.join(TIMEOUT_SECONDS / 10)
        return not thread.is_alive()

    async def run_sessions():
        summarizer = GatedSummarizer()
        instance = ladder(window=4000, summarizer=summarizer)
        sessions = [instance.session(f"s{index}") for index in range(session_count)]
        tasks = [asyncio.create_task(session.aprepare(history, wait=True)) for session in sessions]
        assert current_default_thread_limiter().total_tokens < session_count

        await summarizer.wait_for_suspended_steps(session_count)
        assert await instance.session("other").aprepare(history[:2]) == history[:2]
        new_threads = set(threading.enumerate()) - existing_threads
        assert all(
            has_exited(thread) for thread in new_threads if thread.name == "ctxladder-summary"
        )
        assert not any(task.done() for task in tasks)

        summarizer.gate.set()
        await asyncio.gather(*tasks)
        return [session.last.sleep.author for session in sessions]

    assert run_with_timeout(run_sessions()) == ["model"] * session_count


def test_concurrent_steps_of_one_session_run_in_call_order(ladder, tmp_path):
    histories = [generate_history(12)]
    for index in range(2):
        histories.append([*histories[-1], make_assistant("Done."), make_user(f"Next, {index}.")])
    reference = ladder(archive_directory=tmp_path / "sync", summarizer=lambda _: SUMMARY)
    expected = [reference.session("s").prepare(history, wait=True) for history in histories]

    async def run_steps():
        summarizer, finished_indexes = GatedSummarizer(), []
        session = ladder(summarizer=summarizer).session("s")

        async def run_step(index):
            outgoing = await session.aprepare(histories[index], wait=index == 0)
            finished_indexes.append(index)
            return outgoing

        tasks = [asyncio.create_task(run_step(index)) for index in range(len(histories))]
        await summarizer.wait_for_suspended_steps()
        assert finished_indexes == []
        summarizer.gate.set()
        assert await asyncio.gather(*tasks) == expected
        assert finished_indexes == list(range(len(histories)))
        assert session.export() == histories[-1][1:]

    run_with_timeout(run_steps())


def test_cancelled_step_leaves_session_and_summary_usable(ladder):
    history = generate_history(12)

    async def run_steps():
        summarizer = GatedSummarizer()
        session = ladder(summarizer=summarizer).session("s")
        task = asyncio.create_task(session.aprepare(history, wait=True))
        await summarizer.wait_for_suspended_steps()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

        summarizer.gate.set()
        outgoing = await session.aprepare(history, wait=True)
        assert_valid(outgoing)
        assert "late parcels recur" in extract_text(outgoing)
        assert len(summarizer.prompts) == 1
        assert session.export() == history[1:]

    run_with_timeout(run_steps())


def test_cancelling_queued_step_keeps_later_steps_in_order(ladder):
    history = generate_history(12)
    next_history = [*history, make_assistant("Done."), make_user("Continue.")]

    async def run_steps():
        summarizer = GatedSummarizer()
        session = ladder(summarizer=summarizer).session("s")
        first = asyncio.create_task(session.aprepare(history, wait=True))
        second, third = (asyncio.create_task(session.aprepare(next_history)) for _ in range(2))
        await summarizer.wait_for_suspended_steps()
        second.cancel()
        await asyncio.wait([second])
        await ladder().session("other").aprepare(history)  # lets a released step run
        await summarizer.wait_for_suspended_steps(0)
        assert not third.done()

        summarizer.gate.set()
        assert await third == [*await first, *next_history[-2:]]

    run_with_timeout(run_steps())


@pytest.mark.parametrize("is_same_ladder", [True, False], ids=["same ladder", "other ladder"])
@pytest.mark.parametrize(
    "forget_secret",
    [
        lambda instance: instance.session("s").forget("#3"),
        lambda instance: instance.forget(text=SECRET),
    ],
    ids=["by reference", "by text"],
)
def test_forget_during_wait_applies_to_waiting_step(ladder, forget_secret, is_same_ladder):
    history = generate_history(12)
    history[3]["content"] += f"\nThe code is {SECRET}."

    async def run_step():
        summarizer = GatedSummarizer()
        instance = ladder(summarizer=summarizer)
        session = instance.session("s")
        task = asyncio.create_task(session.aprepare(history, wait=True))
        await summarizer.wait_for_suspended_steps()
        assert SECRET in summarizer.prompts[0]

        await asyncio.to_thread(forget_secret, instance if is_same_ladder else ladder())
        summarizer.gate.set()
        outgoing = await task
        assert_valid(outgoing)
        assert session.last.checkpoint
        assert SECRET not in extract_text([outgoing, session.export(), summarizer.prompts[1:]])
        assert SECRET not in extract_text(await ladder().session("s").aprepare(history))

    run_with_timeout(run_step())
