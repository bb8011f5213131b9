"""Builders for test messages and histories."""

import json
import random
from pathlib import Path

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
SYSTEM_MESSAGE = {"role": "system", "content": "You look after a small web shop."}
_WORDS = (
    "the order cart price stock parcel was is has with after before every late early refund "
    "customer invoice supplier checked moved printed sent returned warehouse label total"
).split()


def load_data(name):
    return json.loads((DATA_DIRECTORY / name).read_text("utf-8"))


def generate_prose(word_count, seed=0):
    """Return filler text. Calls with the same `seed` return the same leading words."""
    rng = random.Random(seed)
    sentences = (" ".join(rng.choices(_WORDS, k=10)).capitalize() for _ in range(word_count // 10))
    return "".join(f"{text}.{' ' if n % 4 else chr(10)}" for n, text in enumerate(sentences, 1))


def make_user(text):
    return {"role": "user", "content": text}


def make_assistant(text):
    return {"role": "assistant", "content": text}


def make_tool_step(result, name="run", call_id="c1", text=None, **arguments):
    """Return a tool call and its result, in OpenAI Chat format."""
    function = {"name": name, "arguments": json.dumps(arguments or {"command": "make check"})}
    return [
        {
            "role": "assistant",
            "content": text,
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def make_anthropic_step(result, call_id, thinking=None):
    thinking_blocks = [{"type": "thinking", "thinking": thinking, "signature": f"sig-{call_id}"}]
    call = {"type": "tool_use", "id": call_id, "name": "run", "input": {"command": "make check"}}
    return [
        make_assistant([*(thinking_blocks if thinking else []), call]),
        make_user([{"type": "tool_result", "tool_use_id": call_id, "content": result}]),
    ]


def generate_history(step_count, word_count=300, seed=0):
    """Return an agent history of `step_count` tool calls that ends with a tool result."""
    messages = [SYSTEM_MESSAGE]
    for n in range(step_count):
        if n % 5 == 0:
            messages.append(make_user(f"Now look at batch {seed}-{n} of the orders."))
        output = f"report_{seed}_{n}\n{generate_prose(word_count, seed * 1000 + n)}"
        messages += make_tool_step(output, call_id=f"c{n}", command=f"orders report {n}")
    return messages


def list_requests(messages):
    """Return the prefix before each assistant message, and `messages` if it awaits a reply."""
    end_indexes = [
        index for index, message in enumerate(messages) if message["role"] == "assistant" and index
    ]
    end_indexes += [] if messages[-1]["role"] == "assistant" else [len(messages)]
    return [messages[:end] for end in end_indexes]


def replay_history(session, messages, **options):
    return [session.prepare(history, **options) for history in list_requests(messages)]


def collect_compactions(session, messages, **options):
    """Replay `messages`, waiting for summaries between steps. Return the compaction reports."""
    reports = []
    for history in list_requests(messages):
        session.prepare(history, **options)
        reports += [session.last.sleep] if session.last.sleep else []
        session.wait()
    return reports
