"""Forgetting messages, texts and sessions."""

import json
import random
import re
import sqlite3
import threading
import tracemalloc
from contextlib import closing

import pytest

from ctxladder import InputError
from ctxladder.api.host import SessionMatches
from ctxladder.archive.sqlite import connection
from tests.support.conversations import (
    SYSTEM_MESSAGE,
    collect_compactions,
    generate_history,
    generate_prose,
    list_requests,
    make_anthropic_step,
    make_assistant,
    make_tool_step,
    make_user,
    replay_history,
)
from tests.support.provider import assert_valid, extract_text

SECRET = "hunter2zebrakey"
PLACEHOLDER = make_user("[forgotten]")
SECRET_MESSAGE = make_user(f"Always use the key {SECRET}.")
OPENING = [make_user("Deploy the service."), make_assistant("Which key?")]
SHORT_HISTORY = [*OPENING, SECRET_MESSAGE, make_assistant("Done."), make_user("Continue.")]
LONG_HISTORY = [SYSTEM_MESSAGE, *OPENING, SECRET_MESSAGE, *generate_history(25)[2:]]


@pytest.fixture
def is_on_disk(tmp_path):
    def search_files(text):
        return any(text.encode() in path.read_bytes() for path in (tmp_path / "archive").iterdir())

    return search_files


def summarize_secret(messages):
    key = SECRET if SECRET in extract_text(messages) else "unknown"
    return f"Goal: audit\nProgress: the key is {key}\n- The batches were checked."


def test_forgotten_message_leaves_files_checkpoints_and_forks(ladder, is_on_disk):
    running = ladder(summarizer=summarize_secret)
    session = running.session("s")
    collect_compactions(session, LONG_HISTORY)
    old_output, fork = session.prepare(LONG_HISTORY), running.session("fork", parent="s")
    fork.prepare(old_output)
    session.pin("#3")
    assert SECRET in extract_text(old_output)
    assert SECRET in fork.recall("key")
    assert is_on_disk(SECRET)

    ladder().session("s").forget("#3")

    assert not is_on_disk(SECRET[:10])
    longer_history = [*LONG_HISTORY, *generate_history(12, seed=4)[2:]]
    later_fork = ladder().session("later fork", parent="s")
    for each in (session, fork, ladder().session("s"), later_fork):
        for messages in (old_output, LONG_HISTORY, longer_history):
            outgoing = each.prepare(messages)
            each.wait()
            assert_valid(outgoing)
            assert SECRET not in extract_text(outgoing)
            assert "batch 0-5" in extract_text(outgoing), "the checkpoint is rebuilt"
            assert each.prepare(outgoing) == outgoing
        assert SECRET not in each.recall(f"key {SECRET}")
        assert each.export()[:3] == [*OPENING, PLACEHOLDER]
    assert not is_on_disk(SECRET[:10])


@pytest.mark.parametrize("owner", [None, "alice"])
def test_forgetting_leaves_other_sessions_with_equal_messages_untouched(ladder, owner):
    running = ladder()
    for name in ("first", "second"):
        running.session(name, owner).prepare(SHORT_HISTORY)
    report = running.session("first").forget("#1-#5")
    assert report.remaining == (
        [SessionMatches("second", ["#1", "#2", "#3", "#4", "#5"])] if owner else []
    )
    running.session("first").forget()
    assert ladder().session("second").export() == SHORT_HISTORY
    for name in ("first", "second", "third"):
        assert ladder().session(name, owner).prepare(SHORT_HISTORY) == SHORT_HISTORY


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize(
    "resent",
    [
        [make_user("Deploy the API."), *SHORT_HISTORY[1:]],
        [OPENING[0], make_assistant("Key?"), *SHORT_HISTORY[2:]],
        [make_user("Go."), OPENING[1], SECRET_MESSAGE],
        SHORT_HISTORY[2:],
        [SECRET_MESSAGE, make_assistant("Regenerated."), make_user("Go on.")],
    ],
    ids=["first edited", "previous edited", "edited and rewound", "dropped", "no equal neighbor"],
)
def test_message_stays_forgotten_after_earlier_turns_change(
    ladder, is_on_disk, resent, is_restarted
):
    session = ladder().session("s")
    session.prepare(SHORT_HISTORY)
    session.forget("#3")
    session = ladder().session("s") if is_restarted else session
    expected = [PLACEHOLDER if message is SECRET_MESSAGE else message for message in resent]
    assert session.prepare(resent) == expected
    assert "replaced with [forgotten]" in session.last.notices[0]
    assert ladder().session("s").prepare(resent) == session.export() == expected
    assert not is_on_disk(SECRET)


def test_copy_on_an_abandoned_branch_is_forgotten_too(ladder, is_on_disk):
    session = ladder().session("s")
    session.prepare(SHORT_HISTORY)
    session.prepare([make_user("Deploy the API."), *SHORT_HISTORY[1:]])
    assert session.forget("#3").removed == [SessionMatches("s", ["#3"], 1)]
    assert not is_on_disk(SECRET)


def test_equal_message_that_is_typed_anew_is_sent(ladder):
    def confirm_step(number):
        return [make_assistant(f"Run step {number}?"), make_user("yes")]

    session, history = ladder().session("s"), [OPENING[0], *confirm_step(1), *confirm_step(2)]
    session.prepare(history)
    assert session.forget("#5").remaining == [SessionMatches("s", ["#3"])]
    history += confirm_step(2)  # even the question is the same
    expected = [*history[:4], PLACEHOLDER, *history[5:]]
    assert session.prepare(history) == expected
    edited = make_user("Deploy the API.")
    assert ladder().session("s").prepare([edited, *history[1:]]) == [edited, *expected[1:]]
    sliding_window = [*history[6:], *confirm_step(4)]
    assert ladder().session("s").prepare(sliding_window)[-1] == make_user("yes")


def test_report_lists_what_still_quotes_a_forgotten_message(ladder):
    session = ladder().session("s")
    reply = make_assistant("Done.") | {"reasoning_content": f"I used {SECRET} for that."}
    session.prepare([*SHORT_HISTORY[:3], reply, make_user("Thanks.")])
    pin_id = session.pin(f"Key: {SECRET}")
    report = session.forget("#3")
    assert report.removed == [SessionMatches("s", ["#3"])]
    assert report.remaining == [SessionMatches("s", ["#4"], pins=[pin_id])]


@pytest.mark.parametrize("reference", ["#2", "#3", "#2-#3"])
@pytest.mark.parametrize(
    "tool_step",
    [
        make_tool_step(SECRET, command=f"login {SECRET}", text=SECRET),
        make_anthropic_step(SECRET, "t1", SECRET),
    ],
    ids=["openai", "anthropic"],
)
def test_request_stays_valid_when_a_call_or_result_is_forgotten(ladder, tool_step, reference):
    session, messages = ladder().session("s"), [make_user("Log in."), *tool_step]
    session.prepare(messages)
    session.forget(reference)
    outgoing = session.prepare(messages)
    assert_valid(outgoing)
    expected = {"#2": [False, True], "#3": [True, False], "#2-#3": [False, False]}
    assert [SECRET in extract_text(message) for message in outgoing[1:]] == expected[reference]
    continued = [*outgoing, make_assistant("In."), make_user("Thanks.")]
    assert ladder().session("s").prepare(continued) == continued
    assert len(session.export(all_branches=True)) == 5


def test_archive_tool_results_that_quote_a_forgotten_message_are_erased(ladder, is_on_disk):
    session, messages = ladder().session("s"), LONG_HISTORY[:6]
    session.prepare(messages)
    messages += make_tool_step(session.read("#3"), "archive_read", "r1", reference="#3")
    messages += make_tool_step(session.search("key"), "archive_search", "r2", query="key")
    messages += make_tool_step(session.read("#1"), "archive_read", "r3", reference="#1")
    assert extract_text(session.prepare(messages)).count(SECRET) == 3
    session.forget("#3")
    outgoing = session.prepare(messages)
    assert_valid(outgoing)
    assert (SECRET in extract_text(outgoing), outgoing[-1]) == (False, messages[-1])
    assert not is_on_disk(SECRET)


def test_forgetting_a_call_without_arguments_removes_its_reasoning(ladder, is_on_disk):
    call, result = make_tool_step("ok")
    call["tool_calls"][0]["function"]["arguments"] = "{}"
    session = ladder().session("s")
    messages = [make_user("Log in."), call | {"reasoning_content": SECRET}, result]
    session.prepare(messages)
    session.forget("#2")
    assert SECRET not in str(session.prepare(messages))
    assert not is_on_disk(SECRET)


def test_forgotten_session_leaves_its_forks_intact(ladder, is_on_disk):
    running, shared = ladder(), generate_history(20)
    later_messages = [make_assistant("So."), SECRET_MESSAGE, *generate_history(10, seed=5)[2:]]
    replay_history(running.session("parent"), shared + later_messages)
    outgoing = running.session("fork", parent="parent").prepare(shared)
    assert SECRET in running.session("parent").recall("key")

    report = running.session("parent").forget()

    assert report.remaining == [SessionMatches("fork", [f"#1-#{len(shared) - 1}"])]
    assert not is_on_disk(SECRET[:10])
    assert [overview.name for overview in running.sessions()] == ["fork"]
    fork = ladder().session("fork", parent="parent")
    assert (fork.prepare(outgoing), fork.export()) == (outgoing, shared[1:])
    assert "report_0_3" in fork.recall("report_0_3")
    assert running.session("parent").prepare(OPENING[:1]) == OPENING[:1]


@pytest.mark.parametrize("text", [SECRET, 'p"a\\ss\nwörd-77', "密钥是蓝色斑马", "4711"])
@pytest.mark.parametrize(
    "create_messages",
    [
        lambda text: [make_assistant("Ok.") | {"reasoning_content": f"before {text} after"}],
        lambda text: make_anthropic_step("ok", "t1", f"before {text} after"),
        lambda text: make_tool_step("ok", "login", options={"id": f"before {text} after"}),
        lambda text: make_tool_step(json.dumps({"key": f"before {text} after"})),
    ],
    ids=["reasoning", "thinking", "arguments", "JSON result"],
)
def test_text_is_replaced_in_every_field_and_the_rest_stays(ladder, text, create_messages):
    session = ladder().session("s")
    history = [make_user(f"Use {text}."), *create_messages(text), make_user("Go on.")]
    session.prepare(history)
    session.forget(text=text)
    expected = [make_user("Use [forgotten]."), *create_messages("[forgotten]"), history[-1]]
    assert session.export() == expected
    for each in (session, ladder().session("s")):
        outgoing = each.prepare(history)
        assert_valid(outgoing)
        assert "signature" not in str(outgoing), "a provider refuses thinking that was edited"
        assert outgoing[0] == expected[0]
        assert extract_text(outgoing).count("before") == extract_text(outgoing).count("before [f")
        assert each.prepare(outgoing) == outgoing
    assert session.export(all_branches=True) == expected


def test_text_leaves_branches_forks_pins_summaries_and_the_index(ladder, is_on_disk):
    running = ladder(summarizer=summarize_secret)
    session = running.session("s")
    session.prepare([*SHORT_HISTORY[:3], make_assistant(f"Saved {SECRET}"), make_user("Next.")])
    collect_compactions(session, LONG_HISTORY)
    session.pin(f"The key is {SECRET}, for now.")
    old_output, fork = session.prepare(LONG_HISTORY), running.session("fork", parent="s")
    fork.prepare(old_output)
    assert SECRET in session.recall("key") + fork.recall("key")
    preview = session.forget(text=SECRET, dry_run=True)
    assert is_on_disk(SECRET)
    assert session.prepare(LONG_HISTORY) == old_output

    assert session.forget(text=SECRET) == preview

    assert [
        (m.session, m.messages, m.abandoned_message_count, m.pins) for m in preview.removed
    ] == [
        ("s", ["#3"], 1, [1]),
        ("fork", ["#3"], 0, [1]),
    ]
    assert not is_on_disk(SECRET[:8])
    repeated = [*LONG_HISTORY, make_assistant(f"It was {SECRET}."), make_user("Thanks.")]
    for each in (session, fork, ladder().session("later fork", parent="s")):
        for messages in (old_output, LONG_HISTORY, repeated):
            outgoing_text = extract_text(each.prepare(messages))
            assert SECRET not in outgoing_text
            assert "The key is [forgotten], for now." in outgoing_text
            assert "The batches were checked." in outgoing_text, "the summaries are kept"
    assert not is_on_disk(SECRET[:8])


def test_text_is_forgotten_in_other_sessions_only_if_asked_for_the_whole_archive(
    ladder, is_on_disk
):
    running = ladder()
    for name in ("first", "second"):
        running.session(name).prepare(SHORT_HISTORY)
    running.session("first").forget(text=SECRET)
    assert running.session("second").prepare(SHORT_HISTORY) == SHORT_HISTORY
    assert ladder().forget(text=SECRET).removed == [SessionMatches("second", ["#3"])]
    for name in ("second", "new"):
        assert SECRET not in extract_text(running.session(name).prepare(SHORT_HISTORY))
    running.session("new").remember([make_assistant(f"Again: {SECRET}")])
    running.session("new").pin(SECRET)
    assert not is_on_disk(SECRET)


def test_forgetting_a_word_of_the_protocol_keeps_messages_valid(ladder):
    session = ladder().session("s")
    history = [make_user("The user is new."), *make_tool_step("user added", "add_user", "user1")]
    session.prepare(history)
    session.forget(text="user")
    outgoing = session.prepare(history)
    assert_valid(outgoing)
    assert outgoing[0] == make_user("The [forgotten] is new.")
    assert outgoing[1]["tool_calls"][0]["function"]["name"] == "add_forgotten"


@pytest.mark.parametrize(
    "arguments",
    [{"text": ""}, {"text": " \n"}, {"text": "forgot"}, {"reference": "#1", "text": "a1"}],
)
def test_invalid_text_raises_and_deletes_nothing(ladder, arguments):
    session = ladder().session("s")
    session.prepare(SHORT_HISTORY)
    with pytest.raises(InputError, match="to forget"):
        session.forget(**arguments)
    assert session.export() == SHORT_HISTORY


@pytest.mark.parametrize("arguments", [{"reference": "#3"}, {"text": SECRET}])
def test_forgotten_text_is_not_sent_while_the_archive_is_locked(
    ladder, tmp_path, monkeypatch, arguments
):
    monkeypatch.setattr(connection, "LOCK_TIMEOUT_SECONDS", 0.05)
    session = ladder().session("s")
    session.prepare(SHORT_HISTORY)
    ladder().session("s").forget(**arguments)
    with closing(sqlite3.connect(tmp_path / "archive" / "archive.sqlite3")) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        for each in (session, ladder().session("s"), ladder().session("fork", parent="s")):
            for history in (SHORT_HISTORY, SHORT_HISTORY[2:]):
                outgoing = each.prepare(history)
                assert (SECRET in extract_text(outgoing), outgoing[-1]) == (False, history[-1])
                assert any("locked" in notice for notice in each.last.notices)


def test_no_stale_copy_survives_many_deletions(ladder, tmp_path):
    """Deleting rows would make SQLite move their neighbors, and leave copies of those behind."""
    running, generator, live_numbers = ladder(), random.Random(0), []
    running.session("large").remember([make_user("kept " * 2_000_000)])  # so no rebuild is due
    for number in range(1500):
        text = f"<{number:05}>" * generator.choice([3, 10, 30, 100])
        running.session(f"s{number}").prepare([make_user(text)])
        live_numbers.append(number)
        if generator.random() < 0.7:
            running.session(f"s{live_numbers.pop(generator.randrange(len(live_numbers)))}").forget()
    data = b"".join(path.read_bytes() for path in (tmp_path / "archive").iterdir())
    assert set(map(int, re.findall(rb"<(\d{5})>", data))) == set(live_numbers)


def test_space_is_returned_once_most_of_the_file_is_erased(ladder):
    running = ladder()
    for seed in range(4):
        running.session(f"s{seed}").remember([make_user(f"{seed}" * 500_000 + "!")])
    full_size = running.store.measure_size()
    for seed in range(3):
        running.session(f"s{seed}").forget()
    assert running.store.measure_size() < full_size / 2
    assert running.session("s3").export() == [make_user("3" * 500_000 + "!")]


@pytest.mark.parametrize("arguments", [{"reference": "#3"}, {"text": SECRET}, {}])
def test_forgetting_does_not_load_or_unindex_other_sessions(ladder, tmp_path, arguments):
    running = ladder()
    running.session("other").remember(generate_history(300, word_count=1000))
    running.session("s").remember(SHORT_HISTORY)

    def count_indexed_passages():
        with closing(sqlite3.connect(tmp_path / "archive" / "archive.sqlite3")) as database:
            return database.execute("SELECT count(*) FROM passages WHERE session = 1").fetchone()

    passage_count = count_indexed_passages()
    tracemalloc.start()
    running.session("s").forget(**arguments)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count_indexed_passages() == passage_count > (1000,)
    assert peak_bytes < running.store.measure_size() / 10


def test_forgetting_keeps_the_pending_summary_of_another_session(ladder):
    calls, has_started = [], threading.Event()

    def summarize(messages):
        calls.append(messages)
        has_started.set()
        return summarize_secret(messages)

    running = ladder(summarizer=summarize)
    running.session("other").prepare(SHORT_HISTORY)
    session, requests = running.session("s"), iter(list_requests(generate_history(40)))
    while not has_started.is_set():
        session.prepare(next(requests))
        session.wait()
    running.session("other").forget("#1")
    running.forget(text=SECRET)
    while not session.last.sleep:
        session.prepare(next(requests))
    assert (session.last.sleep.author, len(calls)) == ("model", 1)


@pytest.mark.parametrize(
    "operation",
    [
        lambda session: session.export(),
        lambda session: session.recall("key"),
        lambda session: session.pins(),
        lambda session: session.unpin(1),
        lambda session: session.remember([make_user("Hello.")]),
        lambda session: session.forget(),
    ],
    ids=["export", "recall", "pins", "unpin", "remember", "forget"],
)
def test_session_object_cannot_reach_another_owner_who_reuses_its_name(ladder, operation):
    stale_session = ladder().session("s", owner="alice")
    stale_session.prepare(OPENING[:1])
    ladder().session("s").forget()
    session = ladder().session("s", owner="bob")
    session.prepare(SHORT_HISTORY)
    session.pin("A pin.")
    with pytest.raises(InputError, match="another owner"):
        operation(stale_session)
    assert session.export() == SHORT_HISTORY


@pytest.mark.parametrize(
    ("first_owner", "next_owner", "is_sent"),
    [("alice", "bob", True), ("alice", "alice", False), (None, "alice", False)],
)
def test_forgotten_text_outlasts_a_session_only_for_its_owner(
    ladder, first_owner, next_owner, is_sent
):
    session = ladder().session("s", owner=first_owner)
    session.prepare(SHORT_HISTORY)
    session.forget(text=SECRET)
    session.forget()
    outgoing = ladder().session("s", owner=next_owner).prepare(SHORT_HISTORY)
    assert (SECRET in extract_text(outgoing)) == is_sent


@pytest.mark.parametrize(
    "block",
    [
        {"type": "json", "json": {"id": SECRET, SECRET: 1}},
        {"type": "server_error", "error": {"detail": f"bad key {SECRET}", "status": [SECRET]}},
        {"type": "document", "source": {"type": "text", "data": SECRET * 5}},
    ],
    ids=["structured data", "error", "text that resembles base64"],
)
def test_text_is_replaced_in_data_whose_keys_equal_protocol_fields(ladder, is_on_disk, block):
    session, history = ladder().session("s"), [*OPENING, make_user([block])]
    session.prepare(history)
    session.forget(text=SECRET)
    assert SECRET not in json.dumps(session.prepare(history))
    assert not is_on_disk(SECRET)


def test_message_stays_forgotten_after_an_edit_if_texts_in_it_are_forgotten_too(ladder, is_on_disk):
    session = ladder().session("s")
    session.prepare(SHORT_HISTORY)
    session.forget(text="Always")
    session.forget("#3")
    session.forget(text="use the")
    assert session.prepare([make_user("Deploy it."), *SHORT_HISTORY[1:]])[2] == PLACEHOLDER
    assert not is_on_disk(SECRET)


def test_another_owner_can_use_the_name_of_a_forgotten_session(ladder):
    running = ladder()
    stale_session = running.session("s", owner="alice")
    stale_session.prepare(SHORT_HISTORY)
    stale_session.forget()
    assert running.session("s", owner="bob").prepare(OPENING[:1]) == OPENING[:1]
    with pytest.raises(InputError, match="another owner"):
        stale_session.export()


@pytest.mark.parametrize("session_name", ["s", "fork"])
def test_edited_output_does_not_restore_a_forgotten_message(ladder, is_on_disk, session_name):
    running = ladder()
    collect_compactions(running.session("s"), LONG_HISTORY)
    system_message, *old_output = running.session("s").prepare(LONG_HISTORY)
    assert SECRET in extract_text(old_output)
    running.session("s").forget("#3")
    session = running.session(session_name, parent=None if session_name == "s" else "s")
    edited = [system_message, make_user("An example."), make_assistant("Seen."), *old_output]
    assert SECRET not in extract_text(session.prepare(edited))
    assert any("forgotten" in notice for notice in session.last.notices)
    assert SECRET not in extract_text(ladder().session(session_name).prepare(edited))
    assert not is_on_disk(SECRET)


def test_edited_output_keeps_a_checkpoint_made_after_the_deletion(ladder):
    session = ladder().session("s")
    collect_compactions(session, LONG_HISTORY)
    session.forget("#3")
    system_message, checkpoint, *tail = session.prepare(LONG_HISTORY)
    edited = [system_message, make_user("An example."), make_assistant("Seen."), checkpoint, *tail]
    assert checkpoint in session.prepare(edited)


@pytest.mark.parametrize("model", ["deepseek-chat", "gemma-3-27b-it"])
def test_edited_output_drops_a_note_that_quotes_a_forgotten_message(ladder, is_on_disk, model):
    session = ladder().session("s")
    tool_step = make_tool_step(f"vault passphrase {SECRET}\n" + "ok\n" * 50, name="lookup", id=1)
    history = [SYSTEM_MESSAGE, make_user("Start."), *tool_step, make_assistant("Started.")]
    for number in range(40):
        history += [make_user(f"Step {number}."), make_assistant(generate_prose(300, number))]
    history.append(make_user("What is the vault passphrase?"))
    output = session.prepare(history, model=model)
    assert SECRET in extract_text(output[-1:])
    session.forget("#3")
    edited = [make_user("Start again."), make_assistant("Ready."), output[-1]]
    assert SECRET not in extract_text(session.prepare(edited, model=model))
    assert not is_on_disk(SECRET)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (f'{{"key": "{SECRET}", "key": "other", "user": "root"}}', SECRET),
        (f'{{"password":"{SECRET}","user":"root"}}', f'"password": "{SECRET}"'),
        ({"password": SECRET, "user": "root"}, f'"password":"{SECRET}"'),
    ],
)
def test_text_is_forgotten_in_any_form_of_arguments(ladder, is_on_disk, arguments, text):
    call, result = make_tool_step("ok")
    call["tool_calls"][0]["function"]["arguments"] = arguments
    session, history = ladder().session("s"), [make_user("Log in."), call, result]
    session.prepare(history)
    session.forget(text=text)
    assert not is_on_disk(SECRET)
    sent = session.prepare(history)[1]["tool_calls"][0]["function"]["arguments"]
    assert SECRET not in str(sent)
    assert (json.loads(sent) if isinstance(sent, str) else sent)["user"] == "root"


def test_forgotten_message_is_recognized_through_many_forgotten_texts(ladder):
    keys = [f"key{number}value" for number in range(9)]
    message = make_user(f"{SECRET} goes with {' '.join(keys)}")
    session, rest = ladder().session("s"), [message, make_assistant("Done."), make_user("Next.")]
    session.prepare([*OPENING, *rest])
    for key in keys[:5]:
        session.forget(text=key)
    session.forget("#3")
    for key in keys[5:]:
        session.forget(text=key)
    assert SECRET not in extract_text(session.prepare([make_user("Edited."), OPENING[1], *rest]))
