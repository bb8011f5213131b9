"""Round trips of OpenAI Responses items through the engine."""

import json

import pytest

from ctxladder.formats.api_formats import find_api_format
from ctxladder.formats.request import read_envelope
from ctxladder.formats.responses import read_reply
from tests.support.conversations import generate_prose, make_user
from tests.support.provider import extract_text
from tests.support.proxy import parse_wire_body

RESPONSES_FORMAT = find_api_format("/v1/responses")
LONG_TEXT = generate_prose(9000)
IMAGE_URL = "data:image/png;base64," + "QUJD" * 50_000
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"}
CALLS_AND_OUTPUTS = {
    "function": ({"name": "run", "arguments": json.dumps({"text": LONG_TEXT})}, LONG_TEXT),
    "custom_tool": (
        {"name": "patch", "input": LONG_TEXT},
        [{"type": "input_text", "text": LONG_TEXT}],
    ),
    "shell": (
        {"action": {"commands": ["cat orders"]}},
        [{"stdout": LONG_TEXT, "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}],
    ),
    "apply_patch": ({"operation": {"type": "delete_file", "path": "orders"}}, LONG_TEXT),
}


def make_tool_exchange(kind):
    call, output = CALLS_AND_OUTPUTS[kind]
    return [
        make_user("Begin."),
        REASONING,
        {"type": f"{kind}_call", "id": "fc_1", "call_id": "c", **call},
        {"type": f"{kind}_call_output", "call_id": "c", "output": output},
    ]


def prepare_items(session, items):
    return RESPONSES_FORMAT.write_request(
        session.prepare_request(parse_wire_body(RESPONSES_FORMAT, {"input": items}))
    )["input"]


def test_every_item_type_round_trips(ladder):
    output_blocks = [
        {"type": "output_text", "text": "Done."},
        {"type": "refusal", "refusal": "No."},
    ]
    screenshot = {"type": "computer_screenshot", "image_url": IMAGE_URL}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"role": "developer", "type": "additional_tools", "tools": []},
        make_user(
            [
                {"type": "input_image", "image_url": IMAGE_URL},
                {"type": "input_file", "file_id": "f"},
            ]
        ),
        REASONING,
        {"type": "web_search_call", "id": "ws", "action": {"query": "parcels"}},
        {"type": "image_generation_call", "id": "ig", "result": IMAGE_URL[22:]},
        {"type": "message", "role": "assistant", "content": output_blocks, "phase": "commentary"},
        {"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}},
        {"type": "mcp_approval_request", "id": "a", "name": "pay", "arguments": "{}"},
        {"type": "computer_call_output", "call_id": "c", "output": screenshot},
        {"type": "mcp_approval_response", "approval_request_id": "a", "approve": True},
        {"type": "not_invented_yet", "field": 1},
    ]
    body = {"input": items, "instructions": "Work.", "max_output_tokens": 99, "other": 1}
    session = ladder(window=60_000).session("a")
    assert (
        RESPONSES_FORMAT.write_request(
            session.prepare_request(parse_wire_body(RESPONSES_FORMAT, body))
        )
        == body
    )
    assert 9000 < session.last.tokens < 12_000


@pytest.mark.parametrize("kind", CALLS_AND_OUTPUTS)
def test_oversized_item_is_truncated_preserving_structure(ladder, kind):
    items = make_tool_exchange(kind)
    sent = prepare_items(ladder().session("a"), items)
    assert [list(item) for item in sent] == [list(item) for item in items]
    assert sent[1] == REASONING
    assert len(extract_text(sent)) < len(LONG_TEXT)
    assert isinstance(sent[-1]["output"], list if kind == "shell" else str)


@pytest.mark.parametrize("kind", CALLS_AND_OUTPUTS)
def test_forgotten_call_and_output_stay_paired(ladder, kind):
    session = ladder(window=10**6).session("a")
    prepare_items(session, make_tool_exchange(kind))
    session.forget("#2-#3")
    sent = prepare_items(session, make_tool_exchange(kind))
    assert [item.get("type") for item in sent] == [None, f"{kind}_call", f"{kind}_call_output"]
    assert sent[1]["call_id"] == sent[2]["call_id"]
    assert "order" not in extract_text([sent, session.export()])


def test_forgotten_call_loses_keys_of_free_form_objects(ladder):
    action = {"type": "exec", "command": ["ls"], "env": {"hunter2": "1"}}
    items = [
        make_user("Begin."),
        {"type": "local_shell_call", "call_id": "c", "action": action},
        {"type": "local_shell_call_output", "call_id": "c", "output": "Done."},
    ]
    session = ladder().session("a")
    prepare_items(session, items)
    session.forget("#2")
    assert "hunter2" not in json.dumps([prepare_items(session, items), session.export()])


def test_cache_breakpoint_moves_to_checkpoint_as_input_text(ladder):
    marker = {"prompt_cache_breakpoint": {"mode": "explicit"}}
    items = [make_user([{"type": "input_text", "text": "Begin.", **marker}])]
    for n in range(12):
        items += [{"role": "assistant", "content": generate_prose(400, n)}, make_user("Go on.")]
    [block] = prepare_items(ladder().session("a"), items)[0]["content"]
    assert block == {"type": "input_text", "text": block["text"], **marker}
    assert block["text"].startswith("<ladder-checkpoint>")


@pytest.mark.parametrize(("model", "effort"), [("deepseek-flash", "none"), ("gpt-6-luna", "high")])
def test_summary_request_copies_responses_fields(model, effort):
    fields = {"model": model, "instructions": "Work.", "store": False, "input": [make_user("Hi")]}
    live_body = parse_wire_body(
        RESPONSES_FORMAT, fields | {"reasoning": {"effort": "high"}, "stream": True, "text": {}}
    )
    summary_body = read_envelope(live_body, "").make_summary_fields(300, 900, "") | {
        "messages": live_body["messages"]
    }
    max_tokens = 300 if effort == "none" else 900
    expected = fields | {"reasoning": {"effort": effort}, "max_output_tokens": max_tokens}
    assert RESPONSES_FORMAT.write_summary_request(summary_body) == expected


def test_summary_reply_is_parsed_from_response():
    output = [REASONING, {"role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}]
    complete, truncated = (
        read_reply({"output": output, "status": status}) for status in ("completed", "incomplete")
    )
    assert (complete.text, complete.is_truncated, truncated.is_truncated) == ("Hi", False, True)
    assert read_reply({"output": make_tool_exchange("function")[1:3]}).has_tool_call
