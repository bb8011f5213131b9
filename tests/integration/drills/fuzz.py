"""Mutated input for every parser, which must accept it or raise a one-line error."""

import copy
import gzip
import json
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import zstandard

from ctxladder import InputError, Ladder, NoRoomError
from ctxladder.core.errors import SummaryError
from ctxladder.formats.api_formats import convert_to_dialect, find_api_format
from ctxladder.formats.files import read_document
from ctxladder.formats.provider_errors import read_recoverable_error
from ctxladder.formats.responses import read_reply, read_usage
from ctxladder.hosts.proxy.response import ResponseInspector
from tests.formats import test_logs
from tests.formats import test_openai_items as responses
from tests.support.conversations import (
    SYSTEM_MESSAGE,
    generate_prose,
    make_anthropic_step,
    make_assistant,
    make_tool_step,
    make_user,
)
from tests.support.provider import build_reply
from tests.support.proxy import parse_wire_body

LONG_TEXT = generate_prose(1500)
PNG_BASE64 = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501
CACHE_MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
OPENAI_REQUEST = {
    "model": "deepseek-chat",
    "max_tokens": 100,
    "tools": [{"type": "function", "function": {"name": "run", "parameters": {}}}],
    "messages": [
        SYSTEM_MESSAGE,
        make_user(
            [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG_BASE64}"}}]
        ),
        *make_tool_step(LONG_TEXT, "write", path="a.py", content=LONG_TEXT),
        make_assistant("Which?")
        | {"reasoning_content": "Hm.", "time": 1_772_359_200, "name": "Ada"},
        make_user("Never mind."),
        make_assistant(None)
        | {"function_call": {"name": "run", "arguments": {"command": LONG_TEXT}}},
        {"role": "function", "name": "run", "content": "ok", "time": "2026-03-01"},
    ],
}
ANTHROPIC_REQUEST = {
    "model": "claude-haiku-4-5",
    "system": [{"type": "text", "text": "Work."} | CACHE_MARKER],
    "thinking": {"type": "enabled", "budget_tokens": 100},
    "messages": [
        make_user(
            [{"type": "image", "source": {"type": "base64", "data": PNG_BASE64}} | CACHE_MARKER]
        ),
        *make_anthropic_step([{"type": "text", "text": LONG_TEXT} | CACHE_MARKER], "a", "Hm."),
        make_assistant([{"type": "text", "text": "Read it?", "citations": []}]),
        make_user([{"type": "document", "source": {"type": "text", "data": LONG_TEXT}}]),
        *make_anthropic_step(LONG_TEXT, "b", "So."),
    ],
}
FILE_RECORDS = [
    test_logs.CLAUDE_RECORDS,
    test_logs.CODEX_RECORDS,
    test_logs.make_dsh_records("s"),
    [OPENAI_REQUEST],
    [ANTHROPIC_REQUEST],
]
USAGE = {"input_tokens": 9, "prompt_tokens": 9, "cache_read_input_tokens": 9}
REPLIES = [
    build_reply("/messages", "Done.")[1],
    build_reply("/chat/completions", "Done.")[1] | {"usage": USAGE},
    {"output": responses.make_tool_exchange("shell")[1:3], "status": "completed", "usage": USAGE},
    {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
    {"type": "message_start", "message": {"usage": USAGE}},
    {"type": "response.failed", "response": {"error": {"message": "x"}, "usage": USAGE}},
    {"error": {"message": "prompt is too long: 9000 tokens > 8000 maximum"}},
]
EDGE_CASE_VALUES = [
    *(None, True, False, 0, -1, 1.5, 10**30, 10**400, 1e308, float("nan"), float("inf")),
    *("", " ", "x", "\ud83d", "\x00\x1b[2J\x9b", "{", "[]", "null", LONG_TEXT, "9" * 5000),
    *("0001-01-01T00:00:00+23:59", "[" * 150 + "]" * 150, '{"a":' * 150 + '"\\ud83d"' + "}" * 150),
    *([], {}, [None], [[]], [{}], ["x"], {"type": []}, {"type": "text"}, [{"type": {}}]),
]


def mutate_json(value, rng):
    """Return a copy of `value` with up to four entries deleted, inserted or replaced."""
    root = json.loads(json.dumps([value]))
    for _ in range(rng.choice([1, 1, 2, 4])):
        slots = list(_iterate_slots(root))
        (container, key), (other_container, other_key) = rng.choice(slots), rng.choice(slots)
        mutation, other_value = rng.randrange(6), copy.deepcopy(other_container[other_key])
        if mutation == 0 and container is not root:
            del container[key]
        elif mutation == 1 and isinstance(container, list):
            container.insert(key, other_value)
        elif mutation == 1 and isinstance(other_key, str):
            container[other_key] = other_value
        else:
            container[key] = (
                other_value if mutation == 2 else copy.deepcopy(rng.choice(EDGE_CASE_VALUES))
            )
    return root[0]


def _iterate_slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _iterate_slots(value[key])


def _corrupt_bytes(data, rng):
    offset = rng.randrange(len(data) + 1)
    return data[:offset] + rng.randbytes(rng.randrange(4)) + rng.choice([b"", data[offset + 1 :]])


def fuzz_file(seed, directory):
    """Read a mutated request or client log from a file, and compact it."""
    rng, path = random.Random(seed), Path(directory, "input")
    records = mutate_json(rng.choice(FILE_RECORDS), rng)
    data = "\n".join(map(json.dumps, records if isinstance(records, list) else [records])).encode()
    data = rng.choice([bytes, bytes, bytes, gzip.compress, zstandard.compress])(data)
    path.write_bytes(_corrupt_bytes(data, rng) if rng.random() < 0.1 else data)
    return _count_outcome(lambda: _compact_request(read_document(str(path)).body, rng))


def fuzz_responses_request(seed, _):
    rng, api_format = random.Random(seed), find_api_format("/responses")
    items = [
        *responses.make_tool_exchange(rng.choice(list(responses.CALLS_AND_OUTPUTS))),
        make_assistant("So."),
        make_user("On."),
    ]
    body = mutate_json({"input": _truncate_strings(items)}, rng)

    def convert_request():
        if parsed_body := parse_wire_body(api_format, body):
            json.dumps(api_format.write_request(_compact_request(parsed_body, rng)))

    return _count_outcome(convert_request)


def _truncate_strings(value):
    if isinstance(value, dict):
        return {key: _truncate_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_truncate_strings, value))
    return value[: len(LONG_TEXT)] if isinstance(value, str) else value


def _compact_request(body, rng):
    mode = rng.choice(["ladder", "economy"])
    with Ladder(window=1500, mode=mode, archive_recall=False) as ladder:
        session = ladder.session("s")
        outgoing = session.prepare_request(body)
        assert session.last.tokens <= 1500
        json.dumps(outgoing["messages"], ensure_ascii=False).encode()
        if exported := session.export():
            convert_to_dialect(rng.choice(["openai", "anthropic"]), outgoing)
            session.read(f"#1-#{len(exported)}")
            session.inspect()
            session.forget(f"#{rng.randint(1, len(exported))}")
            session.prepare_request(body)
        return outgoing


def _count_outcome(read_input):
    error_message = ""
    try:
        read_input()
    except (InputError, NoRoomError) as error:
        error_message = str(error)
    assert len(error_message) < 400, error_message[:400]
    assert error_message.isprintable(), error_message
    return Counter(inputs=1, rejected=bool(error_message))


def fuzz_replies(seed, _):
    """Parse mutated responses. A stream must give the same result for any chunk size."""
    rng = random.Random(seed)
    events = [mutate_json(rng.choice(REPLIES), rng) for _ in range(3)]
    for event in events:
        with suppress(SummaryError):
            read_reply(event)
        with suppress(InputError):
            assert 0 <= read_usage(event.get("usage") if isinstance(event, dict) else event) < 2**40
        recoverable_error = read_recoverable_error(json.dumps(event))
        assert (
            not recoverable_error
            or max(recoverable_error.window_tokens, recoverable_error.prompt_tokens) < 2**40
        )
    line_ending = rng.choice([b"\n", b"\r\n"])
    stream = b"".join(
        b"data: %b%b" % (json.dumps(event).encode(), line_ending * 2) for event in events
    )
    stream = _corrupt_bytes(stream, rng) if rng.random() < 0.3 else stream
    assert _inspect_stream(stream, len(stream) + 1) == _inspect_stream(stream, rng.randint(1, 50))
    return Counter(inputs=1)


def _inspect_stream(stream, chunk_size):
    token_counts = []
    inspector = ResponseInspector(token_counts.append)
    for offset in range(0, len(stream), chunk_size):
        inspector.inspect_chunk(stream[offset : offset + chunk_size])
    return token_counts, inspector.has_content, inspector.upstream_error
