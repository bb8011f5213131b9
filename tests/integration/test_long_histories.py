"""Compacted messages are evicted from memory without changing any request."""

import asyncio
import gc
import json
import os
import random
import shutil
import sqlite3
import threading
import tracemalloc
from contextlib import closing, suppress
from itertools import accumulate

import pytest

from ctxladder.api.host import OmissionError, OmittedPrefix
from ctxladder.core.extraction import user_messages
from ctxladder.core.messages import hash_prefix
from ctxladder.core.settings import load_settings
from ctxladder.engine import extraction_cache
from ctxladder.formats.api_formats import API_FORMATS_BY_PATH
from ctxladder.formats.chat import read_message
from ctxladder.hosts.proxy.auth import AccessPolicy, Client
from ctxladder.hosts.proxy.handler import IncomingRequest, RequestEditor
from ctxladder.hosts.proxy.hooks import ProxyHooks
from ctxladder.hosts.proxy.threads import ClientThread
from ctxladder.hosts.proxy.upstream import Upstream
from tests.support.conversations import (
    SYSTEM_MESSAGE,
    generate_history,
    generate_prose,
    list_requests,
    make_assistant,
    make_tool_step,
    make_user,
)
from tests.support.dsh.home import wait_until
from tests.support.provider import extract_text
from tests.support.upstream import extract_history

CHECKPOINT = "<ladder-checkpoint>"
CACHE_MARKER = {"cache_control": {"type": "ephemeral"}}


def prepare_with_omission(session, history, omitted_count):
    """Omit a prefix, as a host does. Return the request and whether the omission was accepted."""
    parsed_messages = [read_message(message, "") for message in history[:omitted_count]]
    *_, prefix_hash = accumulate(parsed_messages, hash_prefix, initial=b"")
    marker = next(
        (message.cache_marker for message in parsed_messages if message.cache_marker), None
    )
    with suppress(OmissionError):
        if omitted_count:
            return session.prepare(
                [
                    SYSTEM_MESSAGE,
                    OmittedPrefix(omitted_count, prefix_hash, marker),
                    *history[omitted_count:],
                ]
            ), True
    return session.prepare([SYSTEM_MESSAGE, *history]), False


def generate_turn(rng, n):
    text = rng.choice([f"Look at batch {n}.", f"请核对第{n}批货物的数量。" * 9, "The same again."])
    blocks = [{"type": "text", "text": text, **(CACHE_MARKER if rng.random() < 0.1 else {})}]
    if rng.random() < 0.3:
        return [make_assistant("Done."), make_user(blocks)]
    return make_tool_step(
        generate_prose(rng.choice([50, 300, 1500]), n), call_id=f"c{n}", command=f"report {n}"
    )


@pytest.mark.parametrize("seed", range(8))
def test_omitted_prefix_gives_same_requests(ladder, tmp_path, seed):
    rng, history, cut, accepted_count = random.Random(seed), [make_user("Begin.")], 0, 0
    directories = [tmp_path / name for name in ("whole", "omitting")]
    settings = {"window": 3000, "mode": rng.choice(["ladder", "economy"]), "model": "gpt-4o"}

    def open_sessions():
        return [
            ladder(archive_directory=directory, **settings).session("a")
            for directory in directories
        ]

    sessions = open_sessions()
    for n in range(70):
        reference, action = f"#{rng.randint(1, len(history))}", rng.randrange(24) if n > 5 else None
        if action == 0:
            history = [*history[: rng.randrange(len(history))], make_user(f"An edit, {n}.")]
        elif action == 1:
            sessions = open_sessions()
        for session, directory in zip(sessions, directories, strict=True):
            if action == 2:
                session.forget(reference)
            elif action == 3:
                session.pin(message=reference)
            elif action == 4:
                shutil.rmtree(directory)
        history += generate_turn(rng, n)
        expected = sessions[0].prepare([SYSTEM_MESSAGE, *history])
        actual, is_accepted = prepare_with_omission(sessions[1], history, min(cut, len(history)))
        assert actual == expected
        cut, accepted_count = sessions[1].last.view.cut, accepted_count + is_accepted
    assert sessions[1].export() == sessions[0].export()
    assert accepted_count > 30


def measure_bytes_per_step(run_step, step_count):
    """Return the memory retained per step, after a warm-up that fills the extraction state."""
    tracemalloc.start()
    try:
        for n in range(step_count):
            if n == step_count // 3:
                gc.collect()
                baseline_bytes = tracemalloc.get_traced_memory()[0]
            run_step(n)
        gc.collect()
        return (tracemalloc.get_traced_memory()[0] - baseline_bytes) / (
            step_count - step_count // 3
        )
    finally:
        tracemalloc.stop()


def make_large_step(n):
    return make_tool_step(
        f"report {n}\n" + "the order was checked\n" * 900, call_id=f"c{n}"
    )  # 20 kB


def test_library_evicts_compacted_text(ladder):
    session, sent = ladder(window=32_000).session("a"), [make_user("Begin.")]

    def run_step(n):
        sent[:] = session.prepare(sent + make_large_step(n))

    assert measure_bytes_per_step(run_step, 90) < 4000
    assert session.export("#3") == make_large_step(0)[1:]


TOOL_CHANGE = {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "run"}}]}


@pytest.mark.parametrize("retained_messages", [[], [TOOL_CHANGE]])
def test_proxy_evicts_compacted_text(provider, retained_messages):
    settings = load_settings({"window": 32_000, "model_summaries": False}, os.environ)
    policy = AccessPolicy("", frozenset(), 2**26)
    editor = RequestEditor(settings, Upstream(provider.url), policy, 2**26, ProxyHooks())
    api_format = API_FORMATS_BY_PATH["/chat/completions"]
    client = Client([], b"", b"", "", "", ClientThread(""))
    prefix = [make_user("Begin."), *retained_messages]
    tool_messages = [message for n in range(90) for message in make_large_step(n)]

    def run_step(n):
        data = json.dumps({"messages": prefix + tool_messages[: 2 + 2 * n]}).encode()
        sent = runner.run(editor.edit_request(IncomingRequest(api_format, None, client, "", data)))
        assert json.loads(sent.data or data)["messages"][1 : len(prefix)] == retained_messages

    with asyncio.Runner() as runner, closing(editor):
        assert measure_bytes_per_step(run_step, 90) < 4000


def corrupt_first_result(archive_directory):
    with closing(sqlite3.connect(archive_directory / "archive.sqlite3")) as connection, connection:
        connection.execute("UPDATE entries SET seal = 0 WHERE position = 2")


@pytest.mark.parametrize("damage_archive", [shutil.rmtree, corrupt_first_result])
def test_proxy_restores_missing_messages_from_request(proxy, provider, tmp_path, damage_archive):
    first_proxy, requests = proxy(model_summaries=False), list_requests(generate_history(40, 100))
    for history in requests[:21]:
        first_proxy.post_chat(history)
    damage_archive(tmp_path / "archive")
    for running_proxy, later_requests in (
        (first_proxy, requests[21:30]),
        (proxy(model_summaries=False), requests[30:]),
    ):
        for history in later_requests:
            running_proxy.post_chat(history).raise_for_status()
            assert len(extract_history(provider.turns[-1].body)) < 32
    assert "batch 0-0 " in extract_text(extract_history(provider.turns[-1].body))


def test_corrupt_compacted_message_does_not_fail_steps(ladder, tmp_path):
    session = ladder(window=4000, mode="economy", model="gpt-4o").session("a")
    sent = generate_history(20)
    for n in range(30):
        if n == 5:
            corrupt_first_result(tmp_path / "archive")
        sent = session.prepare(sent + make_tool_step(generate_prose(300, n), call_id=f"d{n}"))
    assert session.last.view.cut > 80


def test_summary_may_cite_compacted_message(ladder):
    summary = "Goal: audit\nProgress: on\n- old_ledger was fine\n- new_ledger was fine"
    session, sent = ladder(summarizer=lambda messages: summary).session("a"), []
    initial_history = [
        make_user("Begin."),
        *make_tool_step("old_ledger is in order"),
        *generate_history(300, 20)[1:],
    ]
    for n in range(30):
        sent = session.prepare(
            (sent or initial_history) + make_tool_step(generate_prose(300, n), call_id=f"d{n}"),
            wait=True,
        )
    tier = session.last.checkpoint.tiers[0]
    assert tier.rejected_lines == ("new_ledger was fine",)
    assert "old_ledger was fine" in "\n".join(tier.lines)


def test_citation_check_is_limited_to_lookback(ladder, monkeypatch):
    monkeypatch.setattr("ctxladder.engine.summaries.CITATION_LOOKBACK", 20)
    summary = "Goal: audit\nProgress: on\n- oslo_stock is the task\n- it was in long_gone"
    session = ladder(summarizer=lambda messages: summary).session("a")
    injected_message = {"role": "user", "name": "host-state", "content": "It is in long_gone."}
    sent = session.prepare(
        [make_user("Audit oslo_stock."), injected_message, *generate_history(300, 20)[1:]]
    )
    for n in range(30):
        sent = session.prepare(
            sent + make_tool_step(generate_prose(300, n), call_id=f"d{n}"), wait=True
        )
    tier = session.last.checkpoint.tiers[0]
    assert "oslo_stock is the task" in "\n".join(tier.lines)
    assert tier.rejected_lines == ("it was in long_gone",)


def test_retried_step_discards_summary_of_forgotten_message(ladder):
    def summarize(messages):
        calls.append(messages)
        return "Goal: audit\nProgress: on\n- " + (
            "4711" if "4711" in extract_text(messages) else "none"
        )

    calls, history = [], [make_user("Begin."), *make_tool_step("The safe opens with 4711.")]
    session = ladder(summarizer=summarize).session("a")
    for n in range(40):
        history += make_tool_step(generate_prose(300, n), call_id=f"d{n}")
        session.prepare([SYSTEM_MESSAGE, *history])
        session.wait()
        if calls:
            break
    assert "4711" in extract_text(calls[0])
    ladder().session("a").forget("#3")
    assert not prepare_with_omission(session, history, 1)[1]
    for n in range(10):
        history += make_tool_step(generate_prose(300, n), call_id=f"e{n}")
        assert "4711" not in extract_text(session.prepare([SYSTEM_MESSAGE, *history], wait=True))
    assert session.last.checkpoint


@pytest.mark.parametrize("is_edited", [False, True])
def test_prefetched_extraction_gives_same_checkpoint(ladder, tmp_path, is_edited):
    history, checkpoints = generate_history(700, 20), []
    for is_restarted in (False, True):
        directory = tmp_path / str(is_restarted)
        session = ladder(archive_directory=directory).session("a")
        sent = session.prepare(history)
        if is_restarted:
            session = ladder(archive_directory=directory).session("a")
            session.prepare(session.prepare(sent))
            state = session._state.extraction_cache._state
            wait_until(lambda state=state: state.next_index > 0)
        input_messages = (
            [SYSTEM_MESSAGE, make_user("Another start."), *history[2:]] if is_edited else sent
        )
        checkpoints.append(
            session.prepare(input_messages + generate_history(9, seed=1)[1:], compact=True)
        )
    assert checkpoints[0] == checkpoints[1]


def list_prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "ctxladder-extraction"]


def create_restarted_ladder(ladder, names, step_count):
    """Return a restarted ladder whose sessions have long histories and no extraction state."""
    original_ladder, restarted_ladder = ladder(), ladder()
    for name in names:
        sent = original_ladder.session(name).prepare(generate_history(300, 10))
        for _ in range(step_count):
            restarted_ladder.session(name).prepare(sent)
    return restarted_ladder


def test_first_step_starts_no_prefetch(ladder, monkeypatch):
    monkeypatch.setattr(extraction_cache, "PREFETCH_DELAY_SECONDS", 60)
    existing_threads = set(list_prefetch_threads())
    create_restarted_ladder(ladder, "a", step_count=1)
    assert set(list_prefetch_threads()) <= existing_threads


def test_queued_prefetch_does_not_reopen_closed_archive(ladder, tmp_path, monkeypatch):
    monkeypatch.setattr("ctxladder.api.ladder.CACHED_SESSION_COUNT", 1)
    with extraction_cache._PREFETCH_LOCK:
        restarted_ladder = create_restarted_ladder(ladder, "ab", step_count=2)
        gc.collect()  # frees the evicted first session
        restarted_ladder.close()
        shutil.rmtree(tmp_path / "archive")
        assert len(list_prefetch_threads()) >= 2
    wait_until(lambda: not list_prefetch_threads())
    assert not (tmp_path / "archive").exists()


def test_rule_and_first_request_survive_user_message_eviction(ladder, monkeypatch):
    monkeypatch.setattr(user_messages, "MAX_MESSAGE_COUNT", 50)
    user_texts = [f"Order {n} went out with the late parcel." for n in range(400)]
    user_texts[0], user_texts[7] = (
        "Audit the Oslo warehouse.",
        f"{generate_prose(900)} Never email a supplier.",
    )
    history = [
        message for text in user_texts for message in (make_user(text), make_assistant("Noted."))
    ]
    checkpoint = (
        ladder(window=4000).session("a").prepare([*history, make_user("Go on.")])[0]["content"]
    )
    user_section = checkpoint.partition("</user-words>")[0]
    assert all(text in user_section for text in (user_texts[0], "Never email a supplier."))


@pytest.mark.slow
def test_dsh_resends_log_after_archive_is_deleted(home):
    home.install(modelSummaries=False)
    with home.host() as host:
        before = host.work(260, lines=4)
        assert CHECKPOINT in before.text
    with home.host() as host:
        assert host.resume().say("Go on.").continues(before)
        shutil.rmtree(home.archive)
        assert CHECKPOINT in host.work(12).text
        assert "service-0-3 " in host.command("/recall service-0-3")["text"]
        assert "ctxladder" not in host.errors
    exported = home.exported("s")
    assert all(f"service-{number}-0 " in exported for number in range(272))
