"""Provider constraints: thinking, images, cache markers, unknown fields and invalid input."""

import base64
import copy
import json
import struct

import pytest
from anthropic.types import TextBlock
from openai.types.chat import ChatCompletionMessage

from ctxladder import InputError
from tests.support.conversations import (
    generate_history,
    generate_prose,
    list_requests,
    make_anthropic_step,
    make_assistant,
    make_tool_step,
    make_user,
    replay_history,
)
from tests.support.provider import assert_valid, extract_text, find_blocks

THINKING_BUDGET_FIELDS = {
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "max_tokens": 1400,
}
CACHE_MARKER = {"cache_control": {"type": "ephemeral"}}


def generate_tool_loop(step_count, has_thinking):
    steps = [
        make_anthropic_step(generate_prose(300, n), f"t{n}", has_thinking(n) and f"Step {n}.")
        for n in range(step_count)
    ]
    return [make_user("Audit the orders."), *(message for step in steps for message in step)]


def generate_png_base64(width, height):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + b"\x08\0\0\0\0"
    return base64.b64encode(header + bytes(range(256)) * 200).decode()


def test_thinking_is_sent_only_after_its_original_prefix(ladder):
    session, prefix_by_signature, thinking_block_count = ladder().session("s"), {}, 0
    for n, history in enumerate(list_requests(generate_tool_loop(30, lambda _: True))):
        outgoing = session.prepare(history)
        for index, message in enumerate(outgoing):
            for block in find_blocks(message, "thinking"):
                assert outgoing[:index] == prefix_by_signature[block["signature"]]
                thinking_block_count += 1
        prefix_by_signature[f"sig-t{n}"] = outgoing
    assert session.last.checkpoint
    assert thinking_block_count > 30


def test_budgeted_thinking_retains_first_block_of_open_turn(ladder):
    session, messages = ladder().session("s"), generate_tool_loop(30, lambda n: n == 0)
    for history in list_requests(messages)[1:]:
        outgoing = session.prepare_request({"messages": history} | THINKING_BUDGET_FIELDS)[
            "messages"
        ]
        assert_valid(outgoing)
        assert outgoing[1] == messages[1]
    assert len(outgoing) < 20
    assert (
        ladder()
        .session("s")
        .prepare_request({"messages": outgoing} | THINKING_BUDGET_FIELDS)["messages"]
        == outgoing
    )


def test_deepseek_thinking_is_always_retained(ladder):
    outgoing = (
        ladder()
        .session("s")
        .prepare(generate_tool_loop(30, lambda _: True), model="deepseek-flash")
    )
    assert len(outgoing) < 20
    assert all(find_blocks(message, "thinking") for message in outgoing[1::2])


def test_server_tool_result_stays_with_its_call(ladder):
    call = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "x"}}
    result = {
        "type": "web_search_tool_result",
        "tool_use_id": "s1",
        "content": [{"x": generate_prose(900)}],
    }
    prefix = [make_user("Search."), make_assistant(generate_prose(2500)), make_user("More.")]
    suffix = [make_assistant([call]), make_assistant([result]), make_user("And?")]
    assert ladder().session("s").prepare(prefix + suffix)[1:] == suffix


@pytest.mark.parametrize(
    ("block", "expected_tokens"),
    [
        (
            {"type": "image", "source": {"type": "base64", "data": generate_png_base64(560, 280)}},
            200,
        ),
        (
            {
                "type": "image",
                "source": {"type": "base64", "data": generate_png_base64(9000, 9000)},
            },
            4784,
        ),
        ({"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}, 4784),
        (
            {
                "type": "image_url",
                "image_url": {"url": f"data:;base64,{generate_png_base64(1024, 1024)}"},
            },
            1024,
        ),
        ({"type": "image_url", "image_url": {"url": "https://example.com", "detail": "low"}}, 85),
    ],
)
def test_image_tokens_follow_provider_formula(ladder, block, expected_tokens):
    session = ladder(window=100_000).session("s")
    session.prepare([make_user([block])])
    assert session.last.tokens == expected_tokens + 4


def test_oversized_images_are_replaced_by_reference(ladder):
    image = {"type": "image", "source": {"type": "base64", "data": generate_png_base64(1900, 1900)}}
    messages = [make_user([image, image, {"type": "text", "text": "Compare these."}])]
    session = ladder().session("s")
    outgoing = session.prepare(messages)
    assert "archive at #1" in extract_text(outgoing)
    assert outgoing[0]["content"][2]["text"] == "Compare these."
    assert session.export() == messages


def test_moving_cache_markers_are_preserved_without_resetting_state(ladder):
    unmarked_session, marked_session = ladder().session("plain"), ladder().session("marked")
    for history in list_requests(generate_tool_loop(25, lambda _: False)):
        marked_history = copy.deepcopy(history)
        marked_history[0]["content"] = [
            {"type": "text", "text": marked_history[0]["content"]} | CACHE_MARKER
        ]
        marked_history[-1]["content"][-1] |= CACHE_MARKER
        outgoing = marked_session.prepare(marked_history)
        assert outgoing[-1] == marked_history[-1]
        assert json.dumps(outgoing).count("cache_control") == min(2, len(marked_history))
        assert len(outgoing) == len(unmarked_session.prepare(history))
    assert outgoing[0]["content"][0]["text"].startswith("<ladder-checkpoint>")


def test_unknown_fields_survive_truncation(ladder):
    call, result = make_tool_step(generate_prose(20_000))
    body = {"messages": [make_user("Go."), call, result | {"x_trace": [1]}], "top_k": 3}
    outgoing = ladder().session("s").prepare_request(body)
    assert (outgoing["top_k"], outgoing["messages"][-1]["x_trace"]) == (3, [1])
    assert len(outgoing["messages"][-1]["content"]) < len(result["content"])


def test_lone_surrogates_are_replaced_in_request_but_archived_unchanged(ladder):
    messages = [make_user("a\ud83d"), *make_tool_step("b\udce6", command="echo \ud83d")]
    session = ladder().session("s")
    outgoing = session.prepare_request({"system": "c\ud83d", "messages": messages})
    assert_valid(outgoing)
    arguments = outgoing["messages"][1]["tool_calls"][0]["function"]["arguments"]
    assert (outgoing["system"], json.loads(arguments)["command"]) == ("c\ufffd", "echo \ufffd")
    assert session.export() == messages


def test_sdk_objects_are_accepted_as_messages(ladder):
    replies = [
        ChatCompletionMessage(role="assistant", content="One."),
        make_assistant([TextBlock(type="text", text="Two.")]),
    ]
    messages = [make_user("Count."), replies[0], make_user("On."), replies[1], make_user("On.")]
    session = ladder().session("s")
    assert session.prepare(messages) == messages
    assert session.export()[1::2] == [
        make_assistant("One."),
        make_assistant([{"type": "text", "text": "Two."}]),
    ]


def test_orphan_tool_result_does_not_break_other_messages(ladder):
    orphan = {"role": "tool", "tool_call_id": "lost", "content": "nobody asked"}
    session = ladder().session("s")
    messages = [*generate_history(20), orphan, *make_tool_step("ok")]
    outgoing = replay_history(session, messages)[-1]
    assert session.last.checkpoint
    assert_valid([message for message in outgoing if message != orphan])
    assert session.export() == messages[1:]


def make_nested_list(depth):
    return [make_nested_list(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        ([], "no messages"),
        ("Hello", "no messages"),
        (["Hello"], r"messages\[0\] must be an object"),
        ([make_user("a"), {"role": "robot"}], r'messages\[1\].role must be one of .* is "robot"'),
        ([{"content": "a"}], r"messages\[0\].role .* missing"),
        ([make_user(7)], r"messages\[0\].content must be text, but is 7"),
        ([make_user([{"type": "text"}])], r"messages\[0\].content\[0\].text must be text"),
        (
            [make_assistant("") | {"tool_calls": [{}]}],
            r"tool_calls\[0\].function must be an object",
        ),
        ([make_user(b"a")], r"messages\[0\] contains a bytes"),
        ([make_user("a") | {"x": make_nested_list(200)}], "nested more than 100"),
    ],
)
def test_invalid_input_error_names_json_path_and_preserves_state(ladder, messages, expected_error):
    session, valid_history = ladder().session("s"), generate_history(20)
    expected = session.prepare(valid_history)
    with pytest.raises(InputError, match=expected_error):
        session.prepare(messages)
    assert session.prepare(valid_history) == expected
    assert session.export() == valid_history[1:]


def test_dsh_image_attachment_is_counted_by_dimensions(ladder):
    icon = {"type": "image", "attachment": {"attachmentId": "a", "width": 64, "height": 64}}
    messages = [{"role": "user", "content": [icon] * 6}]
    assert ladder().session("s").prepare(messages) == messages


@pytest.mark.parametrize(
    "tool_change",
    [
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "deploy"}}]},
        {
            "role": "developer",
            "items": [{"type": "additional_tools", "tools": [{"name": "deploy"}]}],
        },
    ],
)
def test_tool_addition_survives_every_compaction(ladder, tool_change):
    session, messages = ladder().session("s"), generate_history(60)
    messages.insert(2, tool_change)
    sent = messages[:3]
    for index in range(3, len(messages), 2):
        sent = session.prepare(sent + messages[index : index + 2])
        assert sent.count(tool_change) == 1
    assert len(session.inspect()) > 1
    assert ladder().session("s").prepare(messages) == sent
