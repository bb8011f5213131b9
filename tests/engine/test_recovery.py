"""Calibration from reported usage, and recovery from provider errors."""

import time

import pytest

from ctxladder import InputError
from tests.support.conversations import (
    generate_history,
    generate_prose,
    list_requests,
    make_anthropic_step,
    make_assistant,
    make_user,
)
from tests.support.provider import count_tokens, find_blocks

OVERFLOW_ERRORS = {
    "deepseek": "This model's maximum context length is 6000 tokens. However, you requested 9500"
    " tokens (9000 in the messages, 500 in the completion).",
    "openai": "Input tokens exceed the configured limit of 6,000 tokens. Your messages resulted in"
    " 9,000 tokens.",
    "anthropic": "prompt is too long: 9000 tokens > 6000 maximum",
    "older anthropic": "input length and `max_tokens` exceed context limit: 9000 + 500 > 6000",
    "vllm": "The decoder prompt (length 9000) is longer than the maximum model length of 6000.",
    "llama.cpp": {"type": "exceed_context_size_error", "n_prompt_tokens": 9000, "n_ctx": 6000},
}


@pytest.mark.parametrize("window", [0, 100_000])
@pytest.mark.parametrize("provider_name", OVERFLOW_ERRORS)
def test_overflow_error_persists_window_for_model(ladder, provider_name, window):
    session, messages = ladder(window=window).session("s"), generate_history(24)
    assert session.prepare(messages) == messages
    assert session.recover(RuntimeError(OVERFLOW_ERRORS[provider_name]))
    assert count_tokens(session.prepare(messages, reply_tokens=500)) < 5500
    assert session.last.sleep.cause == "overflow"
    restarted = ladder(window=window).session("s")
    restarted.prepare(generate_history(26))
    assert restarted.last.budget.limit_tokens == 6000
    restarted.prepare(generate_history(26), model="gpt-4o")
    assert restarted.last.budget.limit_tokens == (window or 128_000)


@pytest.mark.parametrize(
    "messages", [generate_history(24), [make_user(generate_prose(8000))]], ids=["steps", "paste"]
)
def test_overflow_without_counts_shrinks_three_retries_then_stops(ladder, messages):
    session = ladder(window=0).session("s")
    sizes = [count_tokens(session.prepare(messages))]
    while session.recover("Your input exceeds the context window of this model"):
        sizes.append(count_tokens(session.prepare(messages)))
    assert len(sizes) == 4
    assert sizes == sorted(set(sizes), reverse=True)


def test_rate_limit_error_is_not_recoverable(ladder):
    assert not ladder().session("s").recover(RuntimeError("Rate limit reached: 9000 tokens > 6000"))


@pytest.mark.parametrize(
    "make_usage",
    [
        lambda n: n,
        lambda n: {"prompt_tokens": n, "completion_tokens": 7},
        lambda n: {
            "input_tokens": 9,
            "cache_read_input_tokens": n - 9,
            "cache_creation_input_tokens": None,
        },
    ],
)
def test_usage_calibrates_for_denser_tokenizer(ladder, make_usage):
    session, usage, token_counts = ladder(context_limit=6000).session("s"), None, []
    for history in list_requests(generate_history(40, word_count=150)):
        outgoing = session.prepare(history, usage=usage)
        assert session.prepare(history, usage=usage) == outgoing, "a retry repeats the usage"
        token_counts.append(int(count_tokens(outgoing) * 1.5))
        usage = make_usage(token_counts[-1])
    assert 4800 < max(token_counts) <= 6000


def test_implausibly_low_usage_is_ignored(ladder):
    session = ladder(mode="absolute").session("s")
    assert (
        max(
            count_tokens(session.prepare(history, usage=500))
            for history in list_requests(generate_history(40))
        )
        <= 7400
    )


def test_unknown_usage_format_raises_input_error(ladder):
    with pytest.raises(InputError, match="prompt_tokens"):
        ladder().session("s").prepare([make_user("Hello")], usage={"total": 3})


def test_thinking_binding_error_permanently_drops_thinking(ladder):
    messages = [make_user("Go."), *make_anthropic_step("ok", "t1", "First the log.")]
    body = {"messages": messages, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    session = ladder().session("s")
    assert session.prepare_request(body) == body
    assert session.recover("messages.1.content.0: The block is bound to a different conversation")
    assert not find_blocks(session.prepare_request(body)["messages"][1], "thinking")
    next_body = body | {"messages": [*messages, make_assistant("Done."), make_user("Thanks.")]}
    assert not find_blocks(
        ladder().session("s").prepare_request(next_body)["messages"][1], "thinking"
    )


def test_overflow_recovers_from_large_underestimate(ladder):
    session, messages = ladder(window=32_000).session("s"), generate_history(20)
    session.prepare(messages)
    assert session.recover("prompt is too long: 48000 tokens > 32000 maximum")
    assert count_tokens(session.prepare(messages)) < count_tokens(messages) * 28 / 48


def test_implausibly_high_usage_does_not_fail_step(ladder):
    assert ladder().session("s").prepare(generate_history(6), usage=900_000)[-1]["role"] == "tool"


def test_inferred_window_expires(ladder, monkeypatch):
    session = ladder(window=100_000).session("s")
    assert session.recover("request_too_large")
    session.prepare(generate_history(20))
    assert "the window is taken to be" in session.last.notices[0]
    expired_time = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: expired_time)
    session.prepare(generate_history(21))
    assert session.last.budget.limit_tokens == 100_000
