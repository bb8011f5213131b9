"""Building the index: batches, merges, concurrent writers and erasure."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ctxladder.archive.base import StoredMessage
from ctxladder.archive.branch import Original
from ctxladder.archive.sql import bodies
from ctxladder.core.terms import normalize_words
from ctxladder.recall import indexing, segments
from tests.support.conversations import (
    DATA_DIRECTORY,
    load_data,
    make_assistant,
    make_tool_step,
    make_user,
)

LOG_TEXT = "\n".join(f"INFO worker request order{index} status=200" for index in range(1500))
LOG_HISTORY = [make_user("Read the log."), *make_tool_step(LOG_TEXT)]
TIMEOUT_SECONDS = 60


def read_database(tmp_path, sql):
    with closing(sqlite3.connect(tmp_path / "archive" / "archive.sqlite3")) as database:
        return database.execute(sql).fetchall()


def run_before_batch(monkeypatch, batch_number, action):
    """Call `action` once, after the text of that batch has been read."""
    encode_batch, batches = indexing._encode_batch, []

    def encode_after_action(batch, first_sequence_number):
        batches.append(batch)
        if len(batches) == batch_number:
            action()
        return encode_batch(batch, first_sequence_number)

    monkeypatch.setattr(indexing, "BATCH_PASSAGE_COUNT", 20)
    monkeypatch.setattr(indexing, "_encode_batch", encode_after_action)
    return batches


@pytest.mark.parametrize(
    ("module", "function_name"),
    [(bodies, "encode_json"), (indexing, "split_words"), (segments, "merge_segments")],
)
def test_other_client_is_served_while_a_large_request_is_processed(
    proxy, monkeypatch, module, function_name
):
    """The large request is suspended in each phase whose duration grows with its size."""
    server, function = proxy(), getattr(module, function_name)
    is_suspended, may_continue = threading.Event(), threading.Event()

    def call_after_suspension(*arguments):
        is_large = function_name == "merge_segments" or "order700 " in str(arguments)
        if is_large and not is_suspended.is_set():
            is_suspended.set()
            assert may_continue.wait(TIMEOUT_SECONDS)
        return function(*arguments)

    monkeypatch.setattr(indexing, "BATCH_PASSAGE_COUNT", 20)
    monkeypatch.setattr(module, function_name, call_after_suspension)
    history = [*LOG_HISTORY, make_assistant("I read it."), make_user("What about order700?")]
    with ThreadPoolExecutor(1) as executor:
        large_request = executor.submit(server.post_chat, history, "large")
        try:
            assert is_suspended.wait(TIMEOUT_SECONDS)
            assert server.get_session_name([make_user("Hello.")], key="small")
            assert not large_request.done()
        finally:
            may_continue.set()
        assert large_request.result().status_code == 200


def test_long_message_is_indexed_in_batches_and_resumes_after_a_failure(
    ladder, monkeypatch, tmp_path
):
    def raise_interrupt():
        raise KeyboardInterrupt

    batches = run_before_batch(monkeypatch, 3, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        ladder().session("s").remember(LOG_HISTORY)
    assert read_database(tmp_path, "SELECT passages, messages FROM indexed") == [(40, 2)]
    for index in (0, 700, 1499):
        assert f"order{index} " in ladder().session("s").recall(f"order{index}")
    assert max(map(len, batches)) == 20
    rows = read_database(tmp_path, "SELECT size FROM passages WHERE position = 2")
    assert sum(size for (size,) in rows) == len(LOG_TEXT)


def test_batch_is_discarded_if_another_process_indexed_first(ladder, archive_url, monkeypatch):
    other_session = ladder().session("s")
    run_before_batch(monkeypatch, 2, lambda: other_session.recall("order1"))
    session = ladder().session("s")
    session.remember(LOG_HISTORY)
    assert session.recall("order700").count("order700 ") == 1


def test_batch_is_discarded_if_its_text_was_forgotten(ladder, archive_url, monkeypatch):
    other_ladder = ladder()
    run_before_batch(monkeypatch, 1, lambda: other_ladder.forget(text="kestrel"))
    session = ladder().session("s")
    session.remember([make_user("The vault code is kestrel.")])
    assert session.recall("kestrel") == ""
    assert "[forgotten]" in session.recall("vault")


def test_small_batches_are_merged(ladder, tmp_path):
    session = ladder().session("s")
    for index in range(40):
        session.remember([make_user(f"Parcel {index} has the label zone{index}.")])
    assert len(read_database(tmp_path, "SELECT id FROM segments WHERE session = 1")) <= 5
    for index in range(40):
        assert session.excerpts(f"zone{index}")[0].position == index


def test_forgetting_erases_term_hashes_and_no_other_index(ladder, tmp_path):
    running, words = ladder(), [f"kestrel{letter}x" for letter in "abcdefghijklmnop"]
    for index in range(20):  # interleaved, so that merges move the sessions' rows
        running.session("secret").remember([make_user(f"{index} {' '.join(words)}")])
        running.session("other").remember([make_user(f"Parcel {index} is late.")])
    term_hashes = [segments.hash_term(term) for term in normalize_words(words)]

    def count_stored_hashes():
        data = b"".join(path.read_bytes() for path in (tmp_path / "archive").glob("*[3l]"))
        return sum(segments.encode_postings([each]) in data for each in term_hashes)

    other_segments = read_database(tmp_path, "SELECT * FROM segments WHERE session = 2")
    assert count_stored_hashes() == len(words)
    running.session("secret").forget()
    assert count_stored_hashes() <= 1  # four bytes can match by chance
    assert read_database(tmp_path, "SELECT * FROM segments WHERE session > 0") == other_segments


def test_text_without_parsing_equals_the_parsed_text():
    names = [f"cases/{path.name}" for path in (DATA_DIRECTORY / "cases").glob("0[159]*.json")]
    cases = [load_data(name) for name in names]
    messages = [message for case in cases for message in case["request"]["messages"]]
    messages += [make_user("a\ud800b"), make_user(""), *make_tool_step("ok", text="Running it.")]
    for raw in messages:
        original = Original(StoredMessage(b"", b"", 0, 0, raw), lambda: None)
        assert original.text == original.readable.text
