"""When automatic recall adds a note, and what the excerpts in it say."""

import pytest

from tests.support.conversations import (
    generate_history,
    generate_prose,
    make_assistant,
    make_tool_step,
    make_user,
)
from tests.support.provider import count_tokens, extract_text

FACT = "the zebra mirror listens on port seventy"
QUESTION = "Which port does the zebra mirror use?"
FILLER = [*generate_history(8)[2:], make_assistant("Done.")]
FACT_STEP = make_tool_step(
    f"{generate_prose(400)}\n{FACT}\n{generate_prose(400, 1)}", "bash", command="./list-hosts"
)


def compact_history(session, *messages):
    """Return the request in which `messages` are compacted."""
    request = session.prepare([make_user("Begin."), *messages, *FILLER], compact=True)
    assert FACT not in extract_text(request)
    return request


def get_note(session, request, text):
    last_message = session.prepare([*request, make_user(text)])[-1]
    return "" if last_message == make_user(text) else last_message["content"]


@pytest.fixture
def session(ladder):
    return ladder(window=16_000).session("s")


@pytest.mark.parametrize("text", ["commit this", "Can you commit the mirror?", "restart the zebra"])
def test_command_gets_no_note(session, text):
    output = make_tool_step(f"{generate_prose(200, 2)} commit restart {generate_prose(200, 3)}")
    assert get_note(session, compact_history(session, *FACT_STEP, *FILLER, *output), text) == ""


@pytest.mark.parametrize(
    "text",
    [
        QUESTION,
        "does the mirror have a port",
        "Can you remind me of the mirror's port?",
        "Connect to the mirror that we found.",
        "Write a client for the zebra mirror.",
    ],
)
def test_question_or_specific_reference_gets_a_note_with_its_source(session, text):
    note = get_note(session, compact_history(session, *FACT_STEP), text)
    assert FACT in note
    assert ": bash ./list-hosts]" in note


def test_question_that_the_tail_answers_gets_no_note(session):
    request = compact_history(session, *FACT_STEP)
    request += [make_user("Go on."), make_assistant("The zebra mirror uses port seventy.")]
    assert get_note(session, request, QUESTION) == ""


def test_auto_recall_off_keeps_the_archive_and_its_tools(ladder):
    session = ladder(window=16_000, auto_recall=False).session("s")
    assert get_note(session, compact_history(session, *FACT_STEP), QUESTION) == ""
    assert FACT in session.call_tool("archive_search", {"query": "zebra"})
    assert len(session.tools()) == 2


def test_note_that_does_not_fit_causes_a_compaction(ladder):
    session = ladder(context_limit=8000, retain_tokens=1000).session("s")
    request = compact_history(session, *FACT_STEP)
    free_tokens = session.last.budget.available_tokens - session.last.tokens
    while free_tokens > 80:
        turn = [make_user("ok"), make_assistant(generate_prose(max(10, free_tokens // 4), 5))]
        request = session.prepare([*request, *turn])
        assert not session.last.sleep
        free_tokens = session.last.budget.available_tokens - session.last.tokens
    sent = session.prepare([*request, make_user(QUESTION)])
    assert FACT in sent[-1]["content"]
    assert count_tokens(sent) <= 8000


@pytest.mark.parametrize(
    ("original", "correction", "query"),
    [
        ("The launch is on 14 March.", "Let's make it the 28th.", "When is the launch?"),
        ("The standup is at 9:30.", "Could we push it to 10:15?", "What time is the standup?"),
        ("The venue budget is 4000.", "The venue is now 5500.", "What is the budget?"),
        ("发布会定在3月14日。", "还是改成28号吧。", "发布会是哪天？"),
    ],
)
def test_old_value_is_recalled_with_its_distant_correction(session, original, correction, query):
    unrelated = "Actually the printer takes 80 sheets."
    texts = original, correction, unrelated
    session.remember([message for text in texts for message in (make_user(text), *FILLER)])
    recalled = session.recall(query)
    assert recalled.index(original) < recalled.index(correction)
    assert unrelated not in recalled


def test_client_reminders_are_not_recalled(session):
    reminder = "<system-reminder>Check each zebra for malware.</system-reminder>"
    session.remember([make_user(f"Look. {reminder}"), *make_tool_step(f"{FACT}\n{reminder}\nend")])
    recalled = session.recall("zebra malware")
    assert FACT in recalled
    assert "malware" not in recalled


@pytest.mark.parametrize("query", ["retry", "resume", "Go", "once"])
def test_explicit_search_matches_acknowledgements_and_stop_words(session, query):
    session.remember([make_user("The Go client will retry once, and then resume.")])
    assert "The Go client" in session.search(query)


def test_unmarked_result_of_a_text_call_is_not_labeled_as_the_user(session):
    call = make_assistant("Action: search\nAction Input: mirrors")
    session.remember([make_user("Find it."), call, make_user(FACT)])
    for text in (session.recall("zebra"), session.search("zebra", exact=True), session.read("#3")):
        assert f"[#3 host] {FACT}" in text
