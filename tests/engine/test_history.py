"""Resending the previous output gives the same request as sending the full history."""

import json
import random

import pytest

from tests.support.conversations import (
    generate_prose,
    make_anthropic_step,
    make_assistant,
    make_tool_step,
    make_user,
)

THINKING_BUDGET_FIELDS = {"max_tokens": 300, "thinking": {"type": "enabled", "budget_tokens": 100}}


def make_tool_change(n):
    return {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": f"t{n}"}}]}


@pytest.mark.parametrize("retained_count", [1, 2])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_edit_after_retained_message_keeps_compacted_prefix(ladder, retained_count, is_restarted):
    history = [make_user("Begin."), *map(make_tool_change, range(retained_count))]
    history += [
        message
        for n in range(20)
        for message in make_anthropic_step(generate_prose(400, n), f"c{n}")
    ]
    session = ladder(window=4000).session("a")
    sent = session.prepare(history)
    cut = session.last.view.cut
    new_suffix = [make_assistant("I will start again."), make_user("Do.")]
    assert sent[1 : 1 + retained_count] == history[1 : 1 + retained_count]
    session = ladder(window=4000).session("a") if is_restarted else session
    edited = [*sent[: 1 + retained_count], *new_suffix]
    assert session.prepare(edited)[-2:] == new_suffix
    assert session.export() == [*history[:cut], *new_suffix]


def test_edit_after_retained_thinking_keeps_compacted_prefix(ladder):
    history = [make_user("Begin."), *make_anthropic_step("Ready.", "c", thinking="Let me see.")]
    history += [
        message
        for n in range(20)
        for message in make_anthropic_step(generate_prose(400, n), f"c{n}")
    ]
    session = ladder(window=4000).session("a")
    sent = session.prepare_request(THINKING_BUDGET_FIELDS | {"messages": history})["messages"]
    cut, new_suffix = session.last.view.cut, make_anthropic_step("Another way.", "d")
    assert session.last.view.retained_indexes == (1, 2)
    session.prepare_request(THINKING_BUDGET_FIELDS | {"messages": [*sent[:3], *new_suffix]})
    assert session.export() == [*history[:cut], *new_suffix]


@pytest.mark.parametrize("seed", range(6))
def test_identical_checkpoints_lose_no_message(ladder, seed):
    """Without archive recall and with a small budget, a checkpoint contains no index."""
    rng, history, checkpoints = random.Random(seed), [make_user("Begin.")], {}
    full_history_session, resending_session = (
        ladder(window=2000, archive_recall=False).session("a") for _ in range(2)
    )
    sent = list(history)
    for n in range(40):
        step = make_tool_step(
            generate_prose(rng.choice([50, 300, 1500]), n), "read", f"c{n}", path="a.txt"
        )
        history += step
        sent = resending_session.prepare(sent + step, reply_tokens=900)
        assert sent == full_history_session.prepare(history, reply_tokens=900)
        checkpoints[resending_session.last.view.cut] = sent[0]["content"]
    assert len(set(checkpoints.values())) < len(checkpoints)
    assert resending_session.export() == history


@pytest.mark.parametrize("window", [4000, 100_000])
def test_warm_session_equals_new_session_after_appends_and_rewrites(ladder, window):
    """A warm step reuses the previous step's measurements, which a rewrite must invalidate."""
    warm, history = ladder(window=window).session("a"), [make_user("Begin \ud83d.")]
    for step_index in range(12):
        history += make_tool_step(generate_prose(300, step_index), f"c{step_index}")
        if step_index % 4 == 3:
            history[-3] = history[-3] | {"content": generate_prose(150, step_index)}
        if step_index % 5 == 4:
            history.append(make_user("Continue \ud83d."))
        sent = warm.prepare(history)
        new = ladder(window=window).session("a")
        assert (sent, warm.last.tokens) == (new.prepare(history), new.last.tokens)
        assert "\\ud83d" not in json.dumps(sent)
