"""When a compaction is triggered, and what it retains."""

import pytest

from ctxladder import NoRoomError
from tests.support.conversations import (
    SYSTEM_MESSAGE,
    collect_compactions,
    generate_history,
    generate_prose,
    list_requests,
    make_assistant,
    make_tool_step,
    make_user,
    replay_history,
)
from tests.support.provider import assert_valid, count_tokens, extract_text


def test_messages_below_trigger_are_returned_by_identity(ladder):
    messages = generate_history(4)
    outgoing = ladder().session("s").prepare(messages)
    assert outgoing is not messages
    assert all(sent is original for sent, original in zip(outgoing, messages, strict=True))


def test_ladder_mode_limits_newest_round_to_its_fraction(ladder):
    session = ladder(window=30_000, archive_recall=False).session("s")
    results = [
        session.prepare(history) and session.last for history in list_requests(generate_history(90))
    ]
    assert 12_000 < max(result.round_tokens for result in results) < 12_500
    tail_sizes = [result.round_tokens for result in results if result.sleep]
    assert len(tail_sizes) >= 3
    assert all(1900 < tokens <= 2500 for tokens in tail_sizes)


@pytest.mark.parametrize(
    ("settings", "expected_tokens"),
    [
        ({"window": 64_000}, 3000),
        ({"window": 120_000}, 5000),
        ({"window": 120_000, "retain_tokens": 9000}, 9000),
    ],
)
def test_default_tail_is_a_smaller_fraction_of_a_large_window(ladder, settings, expected_tokens):
    session = ladder(**settings).session("s")
    session.prepare(generate_history(170))
    assert expected_tokens - 600 < session.last.round_tokens <= expected_tokens


@pytest.mark.parametrize(
    "limit_setting",
    [{"context_limit": 6000}, {"context_ratio_percent": 6}],
    ids=["absolute", "ratio"],
)
def test_context_limit_is_approached_but_never_exceeded(ladder, limit_setting):
    sizes = [
        count_tokens(sent)
        for sent in replay_history(
            ladder(window=100_000, **limit_setting).session("s"), generate_history(50)
        )
    ]
    assert 4800 < max(sizes) <= 6000


def test_absolute_mode_without_limit_respects_ceiling(ladder):
    session = ladder(mode="absolute").session("s")
    sizes = [
        count_tokens(sent)
        for sent in replay_history(session, generate_history(40), reply_tokens=1000)
    ]
    assert 5500 < max(sizes) <= 7000


def test_tool_definitions_count_against_window(ladder):
    tools = [{"type": "function", "function": {"name": "run", "description": generate_prose(4000)}}]
    session = ladder(mode="absolute").session("s")
    assert (
        max(
            count_tokens({"messages": request, "tools": tools})
            for request in replay_history(session, generate_history(20), tools=tools)
        )
        < 7000
    )


def test_oversized_system_prompt_raises_no_room_error(ladder):
    messages = [{"role": "system", "content": generate_prose(7500)}, make_user("Hello")]
    with pytest.raises(NoRoomError, match=r"system prompt and tools \(\d,\d+ tokens\)"):
        ladder().session("s").prepare(messages)


def test_reply_limit_above_half_window_is_lowered(ladder):
    thinking = {"type": "enabled", "budget_tokens": 5000}
    body = {"messages": [make_user("Hello")], "max_tokens": 6000, "thinking": thinking}
    outgoing = ladder().session("s").prepare_request(body)
    assert (outgoing["max_tokens"], outgoing["thinking"]["budget_tokens"]) == (2000, 1024)


def test_large_result_is_truncated_without_checkpoint(ladder):
    large_result = f"HEAD\n{generate_prose(3200)}\nTAIL"
    messages = [
        SYSTEM_MESSAGE,
        make_user("Check the log."),
        *make_tool_step(large_result),
        *make_tool_step("ok", call_id="c2"),
    ]
    session = ladder().session("s")
    first_request, second_request = replay_history(session, messages)[1:]
    assert first_request[3]["content"] == large_result, "a result that fits is sent in full once"
    stub = second_request[3]["content"]
    assert (stub[:4], stub[-4:], "archive at #3" in stub) == ("HEAD", "TAIL", True)
    assert session.last.checkpoint is None


@pytest.mark.parametrize(
    "suffix",
    [
        [make_user(generate_prose(40_000))],
        [make_user("Go."), *make_tool_step(generate_prose(40_000))],
        [make_user("Go."), *make_tool_step("ok", path="a.txt", content=generate_prose(40_000))],
        [make_user("Go."), *make_tool_step("ok", rows=list(range(20_000)))],
        [make_user("Go."), make_assistant(generate_prose(40_000)), make_user("And?")],
        [
            make_user("Go."),
            make_assistant("Done.") | {"reasoning_content": generate_prose(40_000)},
            make_user("And?"),
        ],
        [make_user(generate_prose(30, n)) for n in range(2000)],
    ],
    ids=["paste", "result", "argument", "array", "reply", "reasoning", "many"],
)
def test_oversized_input_fits_on_first_request(ladder, suffix):
    messages = [*generate_history(12), make_assistant("Done so far."), *suffix]
    session = ladder().session("s")
    outgoing = session.prepare(messages, reply_tokens=500)
    assert_valid(outgoing)
    assert count_tokens(outgoing) <= 7500
    assert session.export() == messages[1:]


def test_thousand_parallel_calls_fit_window(ladder):
    steps = [make_tool_step(f"row {n}", call_id=f"c{n}") for n in range(1000)]
    calls = make_assistant(None) | {"tool_calls": [call["tool_calls"][0] for call, _ in steps]}
    outgoing = (
        ladder()
        .session("s")
        .prepare([make_user("Count rows."), calls, *(result for _, result in steps)])
    )
    assert_valid(outgoing)
    assert count_tokens(outgoing) < 7000
    assert "Count rows." in extract_text(outgoing)


def test_checkpoint_shrinks_to_fit_long_user_message(ladder):
    chat = [
        message
        for n in range(40)
        for message in (make_user(generate_prose(100, n)), make_assistant(generate_prose(100, -n)))
    ]
    request = make_user(generate_prose(4300, 99))
    session = ladder().session("s")
    assert replay_history(session, [*chat, request])[-1][-1] == request


def test_auto_off_compacts_only_manually(ladder):
    session, messages = ladder(auto=False).session("s"), generate_history(30)
    assert session.prepare(messages) == messages
    assert "over its limit" in session.last.notices[0]
    compacted = session.prepare(messages, compact=True)
    assert session.last.sleep.cause == "manual"
    assert count_tokens(compacted) < 4000
    assert session.prepare(messages) == compacted


def test_span_below_min_compaction_tokens_is_not_compacted(ladder):
    messages = generate_history(6)
    assert (
        ladder(min_compaction_tokens=5000).session("s").prepare(messages, compact=True) == messages
    )
    assert ladder().session("control").prepare(messages, compact=True) != messages


def test_disabled_ladder_changes_nothing_and_creates_no_archive(ladder, tmp_path):
    assert ladder(enabled=False).session("s").prepare(generate_history(60)) == generate_history(60)
    assert not (tmp_path / "archive").exists()


def test_lowered_retain_tokens_is_logged(ladder, caplog):
    collect_compactions(ladder(retain_tokens=7000).session("s"), generate_history(12))
    assert "retain_tokens is lowered to 1,333" in caplog.text


def test_window_is_resolved_from_model(ladder):
    session = ladder(window=0, model="gpt-4o").session("s")
    session.prepare([make_user("Hello")])
    assert session.last.budget.limit_tokens == 128_000
    session.prepare([make_user("Hello")], model="openai/gpt-6-luna")
    assert session.last.budget.limit_tokens == 922_000


def test_unknown_window_disables_auto_compaction_with_notice(ladder):
    session, messages = ladder(window=0, model="home-brew").session("s"), generate_history(40)
    assert session.prepare(messages) == messages
    assert "'home-brew' is unknown; set `window`" in session.last.notices[0]
    assert count_tokens(session.prepare(messages, compact=True)) < count_tokens(messages)


def test_smaller_window_shrinks_checkpoint(ladder):
    messages = generate_history(80)
    replay_history(ladder(window=40_000).session("s"), messages)
    assert (
        count_tokens(ladder(window=2000).session("s").prepare(messages, reply_tokens=500)) <= 1500
    )


def test_oversized_question_before_host_message_is_truncated_not_compacted(ladder):
    note = {"role": "user", "name": "harness", "content": "The time is noon."}
    sent = ladder().session("s").prepare([{"role": "user", "content": "x y z " * 9000}, note])
    assert (sent[0]["content"][:5], sent[1:]) == ("x y z", [note])
