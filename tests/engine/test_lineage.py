"""Owners and forks: what passes from one session to another, and what never does."""

import pytest

from ctxladder import InputError
from ctxladder.api.host import SessionIdentity, StepInput
from ctxladder.api.summarizers import FunctionSummarizer
from tests.support.conversations import (
    generate_history,
    list_requests,
    make_assistant,
    make_user,
    replay_history,
)
from tests.support.provider import extract_text

PRIVATE_TEXT = "Moreau-7431"
HISTORY = generate_history(25)


def summarize_private_text(messages, tools=None):
    name = PRIVATE_TEXT if PRIVATE_TEXT in extract_text([messages, tools]) else "unknown"
    return f"Goal: audit the orders\nProgress: the customer is {name}"


def build_tools(customer_name):
    function = {"name": "list_orders", "description": f"Of {customer_name}.", "parameters": {}}
    return [{"type": "function", "function": function}]


def test_fork_at_any_step_gets_the_request_that_its_parent_had(ladder):
    running = ladder()
    outputs = replay_history(running.session("parent"), HISTORY)
    for index, (history, expected) in enumerate(zip(list_requests(HISTORY), outputs, strict=True)):
        for kind, messages in (("history", history), ("output", expected)):
            fork = running.session(f"{kind}-{index}", parent="parent")
            assert fork.prepare(messages) == expected
            assert fork.export() == history[1:]


def test_fork_does_not_get_a_pin_made_after_its_branch_point(ladder):
    parent, earlier_history = ladder().session("parent"), list_requests(HISTORY)[20]
    replay_history(parent, HISTORY)
    parent.pin(PRIVATE_TEXT)
    assert PRIVATE_TEXT in extract_text(parent.prepare(earlier_history))
    fork = ladder().session("fork", parent="parent")
    assert PRIVATE_TEXT not in extract_text(fork.prepare(earlier_history))


def test_fork_keeps_its_own_pin_beside_an_inherited_one_with_the_same_id(ladder):
    parent = ladder().session("parent")
    parent.prepare(generate_history(2))
    parent.pin("Ship on Fridays.")
    replay_history(parent, HISTORY)
    fork = ladder().session("fork", parent="parent")
    fork.pin("Bill in euros.")
    outgoing_text = extract_text(fork.prepare(HISTORY))
    assert "Bill in euros." in outgoing_text
    assert "Ship on Fridays." in outgoing_text


@pytest.mark.parametrize("owner", [None, "shop"])
def test_equal_history_inherits_neither_pins_nor_summaries(ladder, owner):
    running = ladder(summarizer=summarize_private_text)
    first = running.session("first", owner)
    first.pin(f"Pinned: {PRIVATE_TEXT}")
    outputs = replay_history(first, HISTORY, tools=build_tools(PRIVATE_TEXT), wait=True)
    assert extract_text(outputs[-1]).count(PRIVATE_TEXT) > 1
    second = running.session("second", owner)
    outgoing = second.prepare(HISTORY, tools=build_tools("Stone"), wait=True)
    assert (PRIVATE_TEXT in extract_text(outgoing), second.pins()) == (False, [])


def test_session_given_another_output_gets_only_the_originals_behind_it(ladder):
    source, history = ladder().session("source"), list_requests(HISTORY)[20]
    output = source.prepare(history)
    source.pin(PRIVATE_TEXT)
    source.prepare(HISTORY)
    session = ladder().session("copy")
    for _ in range(2):
        assert PRIVATE_TEXT not in extract_text(session.prepare(output))
        assert (session.export(all_branches=True), session.pins()) == (history[1:], [])


@pytest.mark.parametrize("owner", [None, "bob"])
def test_output_of_a_named_owner_opens_no_originals_to_another(ladder, owner):
    output = ladder().session("source", "alice").prepare(HISTORY)
    session = ladder().session("copy", owner)
    session.prepare(output)
    assert session.export() == output[1:]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (("a", "bob"), "'a' belongs to another owner"),
        (("fork", "bob"), "'fork' belongs to another owner"),
        (("new", "bob", "a"), "parent session 'a' belongs to another owner"),
        (("new", None, "missing"), "no parent session 'missing'"),
        (("a", None, "fork"), "fork of itself or of its own fork"),
        (("fork", None, "b"), "not a fork of 'b'"),
        (("new", ""), "owner must be non-empty text"),
    ],
)
def test_contradicting_owner_or_parent_raises(ladder, arguments, expected_error):
    running = ladder()
    running.session("a", "alice")
    running.session("b", "alice")
    running.session("fork", parent="a")
    for each in (running, ladder()):
        with pytest.raises(InputError, match=expected_error):
            each.session(*arguments)
    assert {overview.name for overview in running.sessions()} == {"a", "b", "fork"}


def test_parent_that_is_recorded_late_passes_on_its_deletions(ladder):
    running, history = ladder(), [make_user("One 4821."), make_assistant("Two."), make_user("77x")]
    for name in ("parent", "fork"):
        running.session(name).prepare(history)
    running.session("parent").forget("#3")
    running.session("parent").forget(text="4821")
    expected = [make_user("One [forgotten]."), history[1], make_user("[forgotten]")]
    fork = running.session("fork", parent="parent")
    assert fork.export() == fork.prepare(history) == expected


@pytest.mark.parametrize(
    ("difference", "is_reused"),
    [(None, True), ("owner", False), ("tools", False), ("reasoning", False), ("pin", False)],
)
def test_anonymous_session_reuses_a_compaction_only_with_identical_inputs(
    ladder, difference, is_reused
):
    running, calls = ladder(), []

    def summarize(messages):
        calls.append(messages)
        return "Goal: audit the orders\nProgress: under way"

    def run_session(name, owner="alice", customer="Stone", reasoning="Think.", pin=""):
        identity = SessionIdentity(name, owner, is_anonymous=True)
        summarizer = FunctionSummarizer(summarize, running.store.runner)
        session = running.store.create_session(identity, running.settings)
        if pin:
            session.pin(pin)
        history = [*HISTORY[:2], HISTORY[2] | {"reasoning_content": reasoning}, *HISTORY[3:]]
        body = {"messages": history, "tools": build_tools(customer)}
        return session.run_step(StepInput(body, summarizer))

    variations = {"owner": {"owner": "bob"}, "tools": {"customer": PRIVATE_TEXT}}
    variations |= {"reasoning": {"reasoning": PRIVATE_TEXT}, "pin": {"pin": PRIVATE_TEXT}}
    assert run_session("first", **variations.get(difference, {})).sleep.author == "model"
    assert (run_session("second").sleep is None) == is_reused


def test_handle_opens_its_own_session_and_not_another_with_equal_messages(ladder):
    running = ladder(handles=True)
    history = [make_user(f"My name is {PRIVATE_TEXT}."), *HISTORY[2:]]
    running.session("first").prepare(history)
    running.session("first").forget("#1")
    output_text = extract_text(running.session("first").prepare(history))
    running.session("second").prepare(history)
    assert PRIVATE_TEXT not in running.open_handle(output_text.partition("handle=")[2]).read("#1")
