"""What a deletion or an unpin leaves of a session's reports and token counts."""

from dataclasses import replace

import pytest

from ctxladder.core.view import compute_text_hash
from tests.support.conversations import (
    SYSTEM_MESSAGE,
    collect_compactions,
    generate_prose,
    make_assistant,
    make_user,
)

SECRET = "hunter2zebrakey"
TARGETS = [{"reference": "#3"}, {"text": SECRET}]


def generate_ticket_history(turn_count):
    """Return turns that each name a ticket. Message #3 has `SECRET`, and a name that #1 has."""
    messages = [SYSTEM_MESSAGE]
    for index in range(turn_count):
        suffix = f" Use {SECRET} for TICKET-0." if index == 1 else ""
        messages.append(
            make_user(f"Now look at TICKET-{index}.{suffix} {generate_prose(60, index)}")
        )
        messages.append(make_assistant(f"{generate_prose(400, index)} See module_{index}.py."))
    return [*messages, make_user("Continue.")]


def remove_secret(loss):
    return replace(loss, names={name: each for name, each in loss.names.items() if name != SECRET})


@pytest.mark.parametrize("target", TARGETS)
def test_forgetting_adds_no_compaction_and_leaves_earlier_losses_unchanged(ladder, target):
    session, history = ladder().session("s"), generate_ticket_history(40)
    collect_compactions(session, history)
    expected_losses = list(map(remove_secret, session.inspect()))
    assert len(expected_losses) > 3
    session.forget(**target)
    assert SECRET not in str(session.prepare(history))
    assert session.last.sleep is None

    reopened = ladder().session("s")
    assert reopened.inspect() == expected_losses
    assert [reopened.inspect_compaction(each.sleep.time) for each in expected_losses] == (
        expected_losses
    )


@pytest.mark.parametrize("target", TARGETS)
def test_erased_checkpoint_keeps_no_hash_of_a_forgotten_name(ladder, tmp_path, target):
    session = ladder().session("s")
    collect_compactions(session, generate_ticket_history(10))
    assert SECRET in session.last.checkpoint.text
    session.forget(**target)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "archive").iterdir())
    assert b"%d" % compute_text_hash("TICKET-0") in stored
    assert b"%d" % compute_text_hash(SECRET) not in stored


def test_unpinning_adds_no_compaction(ladder):
    session, history = ladder().session("s"), generate_ticket_history(10)
    pin_id = session.pin("Ship on Fridays only.")
    compaction_count = len(collect_compactions(session, history))
    assert "Fridays" in session.last.checkpoint.text
    session.unpin(pin_id)
    assert "Fridays" not in str(session.prepare(history))
    assert len(session.inspect()) == compaction_count
    assert [overview.sleeps for overview in ladder().sessions()] == [compaction_count]
