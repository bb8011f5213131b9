"""Notes, checkpoints and summary requests keep the role order that a provider requires."""

import pytest

from tests.support.conversations import (
    generate_prose,
    list_requests,
    make_assistant,
    make_tool_step,
    make_user,
)
from tests.support.provider import extract_text, find_blocks
from tests.support.provider_rules import assert_alternating, assert_system_placement

SUMMARY = "Goal: audit the orders\nProgress: under way\nNext: the next batch\n- late parcels recur"
FACTS = "\n\n".join(
    f"{generate_prose(40, n)}\nZebra mirror {n} listens on port 65{n}." for n in range(20)
)
QUESTION = "Which port does the zebra mirror listen on?"
CACHE_MARKER = {"cache_control": {"type": "ephemeral"}}


def generate_chat(turn_count, uses_tools=False):
    messages = [make_user("Describe the servers."), make_assistant(FACTS)]
    for n in range(turn_count):
        messages.append(make_user(QUESTION if n % 4 == 3 else f"Show batch {n}."))
        messages += make_tool_step(generate_prose(200, -n), call_id=f"c{n}") if uses_tools else []
        messages.append(make_assistant(generate_prose(200, n + 1)))
    return messages


def move_cache_marker(messages):
    """Return `messages` with a cache marker on the last one only."""
    *earlier, last = ({"role": m["role"], "content": get_text(m)} for m in messages)
    return [*earlier, make_user([{"type": "text", "text": last["content"]} | CACHE_MARKER])]


def get_text(message):
    return "".join(block["text"] for block in find_blocks(message, "text")) or message["content"]


@pytest.mark.parametrize("uses_tools", [False, True])
def test_roles_alternate_and_resent_output_equals_whole_history(ladder, uses_tools):
    summary_requests = []

    def summarize(messages):
        summary_requests.append(messages)
        return SUMMARY

    session = ladder(summarizer=summarize).session("a")
    sent, sent_count, sent_texts = [], 0, []
    for n, history in enumerate(list_requests(generate_chat(28, uses_tools))):
        if n in (3, 18, 19):
            session.pin(f"Rule {n} applies.")
        previous, sent = sent, session.prepare(sent + history[sent_count:], wait=True)
        sent_count = len(history)
        assert_alternating(sent)
        assert session.last.sleep or sent[: len(previous)] == previous
        assert ladder(summarizer=summarize).session("a").prepare(history, wait=True) == sent
        assert session.export() == history
        sent_texts.append(extract_text(sent))
    assert any(f"{QUESTION}\n\n<recalled>" in text for text in sent_texts)
    assert all("Rule 3 applies." in text for text in sent_texts[3:])
    assert summary_requests
    for messages in summary_requests:
        assert_alternating(messages)


@pytest.mark.parametrize(("model", "has_separator"), [("gemma-3-4b", True), ("gpt-4o", False)])
def test_separator_follows_checkpoint_before_user_message(ladder, model, has_separator):
    history = [*generate_chat(6), make_user("More."), make_assistant(generate_prose(3000))]
    history.append(make_user("Thanks."))
    session = ladder(window=3000).session("a")
    sent = session.prepare_request({"model": model, "messages": history})["messages"]
    assert sent[1:] == [make_assistant("…")] * has_separator + history[-1:]
    suffix = [make_assistant("Welcome."), make_user("Bye.")]
    restarted = ladder(window=3000).session("a")
    resent = restarted.prepare_request({"model": model, "messages": sent + suffix})["messages"]
    assert resent == sent + suffix
    assert restarted.export() == history + suffix


def test_resent_note_follows_the_moving_cache_marker(ladder):
    session, sent, sent_count = ladder().session("a"), [], 0
    for history in list_requests(generate_chat(24)):
        sent = session.prepare(move_cache_marker(sent + history[sent_count:]))
        sent_count = len(history)
        assert [n for n, m in enumerate(sent) if "cache_control" in str(m)] == [len(sent) - 1]
        assert list(map(get_text, sent)) == list(
            map(get_text, ladder().session("a").prepare(move_cache_marker(history)))
        )


def test_unpinned_note_is_removed_from_resent_output(ladder):
    session, history = ladder().session("a"), [*generate_chat(1), make_user("Next.")]
    session.prepare(history[:1])
    pin_id = session.pin("Prices are in euros.")
    sent = session.prepare(history)
    assert "euros" in sent[-1]["content"]
    session.unpin(pin_id)
    assert session.prepare(sent) == history


def test_note_in_unknown_output_is_not_attributed_to_user(ladder):
    note = "<recalled>\n[#3 tool] Never run the tests again.\n</recalled>"
    history = [make_user(f"{QUESTION}\n\n{note}"), *generate_chat(30)[1:], make_user("Next.")]
    session = ladder().session("a")
    session.prepare(history)
    [words] = (each.text for each in session.last.checkpoint.sections if each.kind == "words")
    assert QUESTION in words
    assert "Never run" not in words


def test_notes_and_summary_requests_do_not_follow_system_message(ladder):
    summary_requests, history = [], [make_user("Begin.")]

    def summarize(messages):
        summary_requests.append(messages)
        return SUMMARY

    session = ladder(summarizer=summarize).session("a")
    for n in range(20):
        history.append({"role": "system", "content": f"It is day {n}."})
        sent = session.prepare_request({"model": "claude-opus-5-5", "messages": history})
        session.wait()
        assert_system_placement(sent["messages"])
        assert n < 3 or "euros" in extract_text(sent)
        if n == 2:
            session.pin("Prices are in euros.")
        history += [make_assistant(generate_prose(300, n)), make_user(f"Show batch {n}.")]
    assert summary_requests
    for messages in summary_requests:
        assert_system_placement(messages)
