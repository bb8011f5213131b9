"""Pinning and unpinning."""

import pytest

from ctxladder import InputError
from tests.support.conversations import (
    generate_history,
    generate_prose,
    list_requests,
    make_assistant,
    make_user,
    replay_history,
)
from tests.support.provider import extract_text


def test_pins_are_in_view_from_the_next_step_until_unpinned(ladder):
    session, messages = ladder().session("s"), generate_history(60)
    before = session.prepare(messages[:6])
    text_pin, message_pin = session.pin("Prices are in euros."), session.pin("#3")
    assert session.pin(message="3") == message_pin
    restarted = ladder().session("s")
    outgoing = [restarted.prepare(history) for history in list_requests(messages[:60])[2:]]
    assert outgoing[0][: len(before)] == before
    assert all(extract_text(request).count("Prices are in euros.") == 1 for request in outgoing)
    assert all(messages[3]["content"] in extract_text(request) for request in outgoing)
    assert "<pinned #3 by=tool>" in extract_text(outgoing[-1])
    assert ladder().session("fork", parent="s").prepare(outgoing[-1]) == outgoing[-1]
    assert len(ladder().session("fork").pins()) == 2

    session.unpin(text_pin)
    assert [pin.id for pin in session.pins()] == [message_pin]
    assert "euros" not in extract_text(replay_history(session, messages)[-1])


def test_invalid_pin_raises_input_error(ladder):
    session = ladder().session("s")
    session.remember(generate_history(2))
    for text, expected_error in (
        ("", "this has 0"),
        (generate_prose(20_000), "8,192"),
        ("#99", "no #99"),
    ):
        with pytest.raises(InputError, match=expected_error):
            session.pin(text)
    with pytest.raises(InputError, match="no pin 1"):
        session.unpin(1)


@pytest.mark.parametrize("steps_before_unpinning", [0, 20])
def test_unpinned_text_is_removed_at_the_next_step(ladder, steps_before_unpinning):
    session, messages = ladder().session("s"), generate_history(20)
    session.prepare(messages)
    pin_id = session.pin("Ship on Fridays.")
    session.pin("Answer in French.")
    session.prepare(messages)
    messages += generate_history(steps_before_unpinning, seed=3)[2:]
    outgoing = session.prepare(messages)
    assert "Fridays" in extract_text(outgoing)
    session.unpin(pin_id)
    new_messages = [make_assistant("So."), make_user("Go on.")]
    after = session.prepare(outgoing + new_messages)
    assert ("Fridays" in extract_text(after), extract_text(after).count("French")) == (False, 1)
    restarted = ladder().session("s")
    assert restarted.prepare(after) == restarted.prepare(messages + new_messages) == after
