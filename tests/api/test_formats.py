"""The library's formats: OpenAI Responses, the `time` field, and unsupported formats."""

import json
from operator import is_

import openai
import pytest
from click.testing import CliRunner

from ctxladder import Endpoint, InputError
from ctxladder.cli import ctxladder
from tests.support.conversations import generate_history, make_user
from tests.support.upstream import SUMMARY, build_responses_reply

OUTPUT = "\n".join(f"order {index} was shipped to depot {index * 7}" for index in range(80))
QUESTION = {"role": "user", "content": [{"type": "input_text", "text": "Check the orders."}]}


def make_result(call_id):
    return {"type": "function_call_output", "call_id": call_id, "output": OUTPUT}


def generate_items(turn_count):
    items = [QUESTION]
    for call_id in map(str, range(turn_count)):
        reply, _ = build_responses_reply({"model": "m"}, "Next batch.", call_id, 0)
        items += [*reply["output"], make_result(call_id)]
    return items


@pytest.mark.parametrize(
    ("summarizer_name", "expected_api", "passes_own_output"),
    [
        ("responses", "responses", False),
        ("responses", "responses", True),
        ("chat", "chat", False),
        ("endpoint", "responses", True),
        ("anthropic_endpoint", "messages", False),
    ],
)
def test_responses_loop_compacts(
    ladder, provider, summarizer_name, expected_api, passes_own_output
):
    client = openai.OpenAI(base_url=provider.url, api_key="k")
    summarizer = {
        "responses": client.responses.create,
        "chat": client.chat.completions.create,
        "endpoint": Endpoint(provider.url),
        "anthropic_endpoint": Endpoint(provider.url, api="anthropic"),
    }[summarizer_name]
    session = ladder(summarizer=summarizer).session("s")
    fields = {"model": "gpt-4o", "instructions": "Be brief.", "tools": session.tools("responses")}
    items, usage, provider.window = [QUESTION], None, 8000
    for _ in range(12):
        body = session.prepare_request(fields | {"input": items}, usage=usage, wait=True)
        response = client.responses.create(**body)
        items, usage = body["input"] if passes_own_output else items, response.usage
        items = [*items, *response.output, make_result(response.output[-1].call_id)]
    assert (provider.validation_errors, provider.overflows) == ([], [])
    assert {call.api for call in provider.summaries} == {expected_api}
    assert "the model wrote this tier" in session.last.checkpoint.text
    assert len(session.export()) == 23


def test_unedited_items_are_returned_as_same_objects(ladder):
    items = generate_items(2)
    items[3] = openai.types.responses.ResponseFunctionToolCall(**items[3])
    outgoing = ladder().session("s").prepare(items)
    assert len(outgoing) == len(items)
    assert all(map(is_, outgoing, items))


def test_format_is_detected_after_text_only_turn(ladder):
    session = ladder().session("s")
    items = [make_user("Check the orders."), *generate_items(1)[1:]]
    session.prepare(items[:1])
    assert session.prepare(items) == items
    assert len(session.export(all_branches=True)) == 3


def test_remember_archives_items(ladder):
    session = ladder().session("s")
    session.remember(generate_items(2))
    assert "depot 553" in session.search("depot 553", exact=True)


def test_responses_summarizer_accepts_chat_history(ladder, provider):
    client = openai.OpenAI(base_url=provider.url, api_key="k")
    session = ladder(model="gpt-4o", summarizer=client.responses.create).session("s")
    session.prepare(generate_history(12), compact=True, wait=True)
    assert provider.summaries
    assert not provider.validation_errors


def test_server_side_history_is_rejected(ladder):
    with pytest.raises(InputError, match="previous_response_id"):
        ladder().session("s").prepare_request({"input": "Next.", "previous_response_id": "r"})


@pytest.mark.parametrize("history", [generate_history(12), generate_items(4)])
def test_time_is_archived_but_not_sent(ladder, history):
    sent_messages = []
    session = ladder(summarizer=lambda items: sent_messages.extend(items) or SUMMARY).session("s")
    messages = [message | {"time": "2026-03-01"} for message in history]
    outgoing = session.prepare(messages, compact=True, wait=True)
    assert sent_messages
    assert not any("time" in message for message in outgoing + sent_messages)
    assert all("time" in message for message in messages + session.export())


def test_compact_command_reads_and_writes_responses():
    body = {"instructions": "Be brief.", "input": generate_items(12)}
    arguments = ["compact", "--session", "s", "--window", "8k"]
    outgoing = json.loads(CliRunner().invoke(ctxladder, arguments, json.dumps(body)).stdout)
    assert outgoing.keys() == body.keys()
    assert "<ladder-checkpoint>" in outgoing["input"][0]["content"]
    assert outgoing["input"][-4:] == body["input"][-4:]


@pytest.mark.parametrize(
    ("format_name", "value"),
    [
        ("Gemini", {"contents": [{"parts": [{"text": "Hi"}]}]}),
        ("Gemini", [{"role": "model", "parts": [{"text": "Hi"}]}]),
        ("Bedrock Converse", {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}),
        ("Cohere", {"message": "Hi", "chat_history": []}),
        ("Cohere", [{"role": "CHATBOT", "message": "Hi"}]),
        ("LangChain", [{"type": "human", "data": {"content": "Hi"}}]),
        ("LangChain", [{"lc": 1, "type": "constructor", "kwargs": {}}]),
        ("Pydantic AI", [{"kind": "request", "parts": []}]),
        ("Vercel AI SDK", [{"role": "user", "parts": [{"type": "text", "text": "Hi"}]}]),
        ("ShareGPT", [{"from": "human", "value": "Hi"}]),
    ],
)
def test_unsupported_format_is_named(ladder, format_name, value):
    session, expected = ladder().session("s"), f"the {format_name} format is not supported: "
    with pytest.raises(InputError, match=expected):
        (session.prepare if isinstance(value, list) else session.prepare_request)(value)
    result = CliRunner().invoke(ctxladder, ["replay", "--window", "8k", "-"], json.dumps(value))
    assert expected in str(result.exception)


def test_langchain_objects_are_named(ladder):
    from langchain_core.messages import HumanMessage

    with pytest.raises(InputError, match=r"LangChain format .* ctxladder\.langchain"):
        ladder().session("s").prepare([HumanMessage("Hi")])
