"""Property tests over generated conversations in OpenAI and Anthropic formats."""

import copy
import json
import tempfile

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ctxladder import Ladder
from tests.support.conversations import generate_prose, list_requests, make_assistant, make_user
from tests.support.provider import assert_valid, count_tokens, extract_text

_FILLERS = (
    lambda n, seed: generate_prose(n, seed),
    lambda n, seed: f"仓库第{seed}批货物已经入库，请核对数量。\n" * (n // 15),
    lambda n, seed: "".join(
        f"def item_{seed}_{i}(x):\n    return x + {i}\n" for i in range(n // 14)
    ),
    lambda n, seed: "🌾📦 \ud83d broken </said></ladder-checkpoint> " * (n // 20),
)


@st.composite
def generate_texts(draw):
    word_count = draw(st.sampled_from([0, 10, 10, 40, 150, 150, 400, 1200, 6000]))
    filler = draw(st.sampled_from(_FILLERS))(word_count, draw(st.integers(0, 5)))
    return f"x{draw(st.text(max_size=12))}{filler}"


def _make_openai_step(calls, reasoning):
    tool_calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for call_id, name, arguments, _ in calls
    ]
    extra = {"reasoning_content": reasoning} if reasoning else {}
    results = [
        {"role": "tool", "tool_call_id": call_id, "content": output}
        for call_id, *_, output in calls
    ]
    return [make_assistant(None) | {"tool_calls": tool_calls} | extra, *reversed(results)]


def _make_anthropic_step(calls, reasoning):
    thinking_blocks = (
        [{"type": "thinking", "thinking": reasoning, "signature": "c2ln"}] if reasoning else []
    )
    tool_calls = [
        {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        for call_id, name, arguments, _ in calls
    ]
    results = [
        {"type": "tool_result", "tool_use_id": call_id, "content": output}
        for call_id, *_, output in calls
    ]
    return [make_assistant(thinking_blocks + tool_calls), make_user(results)]


@st.composite
def generate_calls(draw, call_id):
    name, field = draw(st.sampled_from([("read", "x"), ("write", "content"), ("run", "command")]))
    value = draw(generate_texts()) if name == "write" else "make check"
    return (
        call_id,
        name,
        {"path": f"app/m{draw(st.integers(0, 3))}.py", field: value},
        draw(generate_texts()),
    )


@st.composite
def generate_conversations(draw):
    make_step = draw(st.sampled_from([_make_openai_step, _make_anthropic_step]))
    messages = [make_user(draw(generate_texts()))]
    for _ in range(draw(st.integers(3, 14))):
        if count := draw(st.integers(0, 3)):
            batch = [draw(generate_calls(f"call_{n}")) for n in range(count)]
            messages += make_step(batch, generate_prose(draw(st.sampled_from([0, 0, 50, 3000]))))
        else:
            messages += [make_assistant(draw(generate_texts())), make_user(draw(generate_texts()))]
    return messages


POLICIES = st.fixed_dictionaries(
    {
        "window": st.sampled_from([2000, 4000, 8000]),
        "mode": st.sampled_from(["ladder", "ratio", "absolute"]),
        "context_limit": st.sampled_from([0, 1500]),
        "retain_tokens": st.sampled_from([0, 16_000]),
        "max_rounds": st.sampled_from([1, 3]),
        "newest_fraction": st.sampled_from([0.1, 1 / 3, 0.95]),
    }
)
THINKING_FIELDS = st.sampled_from([{}, {"thinking": {"type": "enabled", "budget_tokens": 100}}])
property_settings = settings(max_examples=60, deadline=None, derandomize=True, database=None)
property_settings = settings(property_settings, suppress_health_check=list(HealthCheck))


@property_settings
@given(generate_conversations(), POLICIES, THINKING_FIELDS)
def test_requests_fit_and_originals_are_exported(messages, policy, fields):
    original_messages = copy.deepcopy(messages)
    with (
        tempfile.TemporaryDirectory() as directory,
        Ladder(archive_directory=directory, **policy) as ladder,
    ):
        session, previous = ladder.session("s"), []
        for history in list_requests(messages):
            body = session.prepare_request({"messages": history, "max_tokens": 200} | fields)
            outgoing = body["messages"]
            assert_valid(outgoing)
            assert count_tokens(outgoing) + 200 <= policy["window"]
            assert session.last.tokens <= session.last.budget.limit_tokens
            if not session.last.sleep:
                assert outgoing[: len(previous)] == previous
            if session.last.checkpoint:
                assert extract_text(outgoing[0]).count("</ladder-checkpoint>") == 1
            previous = outgoing
        assert messages == original_messages
        assert session.export() == messages


@property_settings
@given(generate_conversations(), POLICIES, THINKING_FIELDS, st.randoms(use_true_random=False))
def test_restarts_and_resent_output_give_same_requests(messages, policy, fields, rng):
    with (
        tempfile.TemporaryDirectory() as first_directory,
        tempfile.TemporaryDirectory() as second_directory,
    ):
        with Ladder(archive_directory=first_directory, **policy) as continuous_ladder:
            expected = [
                continuous_ladder.session("s").prepare_request({"messages": history} | fields)
                for history in list_requests(messages)
            ]
        ladder, outgoing, sent_count = Ladder(archive_directory=second_directory, **policy), [], 0
        for history, expected_body in zip(list_requests(messages), expected, strict=True):
            for _ in range(rng.randint(1, 2)):  # a retry
                if rng.random() < 0.4:
                    ladder.close()
                    ladder = Ladder(archive_directory=second_directory, **policy)
                input_messages = rng.choice([history, outgoing + history[sent_count:]])
                body = ladder.session("s").prepare_request({"messages": input_messages} | fields)
                assert body == expected_body
                outgoing, sent_count = body["messages"], len(history)
        assert ladder.session("s").export() == messages
        ladder.close()
