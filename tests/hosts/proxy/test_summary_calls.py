"""A summary call is valid wherever the live request is."""

import httpx2
import pytest

from ctxladder.api.endpoint import read_summary_response
from ctxladder.core.errors import SummaryError
from ctxladder.formats.request import read_envelope
from tests.support.conversations import generate_prose, make_assistant, make_user
from tests.support.provider import extract_text
from tests.support.proxy import AGENTS, HTTP_CLIENT, ChatAgent
from tests.support.upstream import CODEX_HEADER, encode_event

MODEL_LINE = "the model wrote this tier"


def test_codex_back_end_accepts_summary_calls(proxy, provider):
    url, items = f"{proxy().url}/v1/responses", []
    fields = {"model": "gpt-6", "stream": True, "store": False, "parallel_tool_calls": False}
    for n in range(16):
        items.append(make_user(f"Show batch {n}."))
        HTTP_CLIENT.post(url, json=fields | {"input": items}, headers={CODEX_HEADER: "true"})
        items.append(make_assistant(generate_prose(300, n)))
    assert not provider.validation_errors
    assert any(MODEL_LINE in extract_text(call.body) for call in provider.turns)


@pytest.mark.parametrize("api", AGENTS)
@pytest.mark.parametrize("stream", [False, True])
def test_summary_call_streams_if_the_client_does(proxy, provider, api, stream):
    AGENTS[api](proxy().url, stream).run_steps(16)
    assert {bool(call.body.get("stream")) for call in provider.summaries} == {stream}
    assert any(MODEL_LINE in extract_text(call.body) for call in provider.turns)


def test_mistral_accepts_summary_calls(proxy, provider):
    ChatAgent(proxy().url, model="mistral-large-latest").run_steps(16)
    assert provider.summaries
    assert not provider.validation_errors


@pytest.mark.parametrize(
    ("last_event", "expected_error"),
    [("[DONE]", "ended before"), ({"error": {"message": "bad key k3y"}}, "bad key …")],
)
def test_incomplete_stream_is_a_retryable_error(last_event, expected_error):
    events = [{"choices": [{"delta": {"content": "Goal: a"}}]}, last_event]
    response = httpx2.Response(200, content=b"".join(map(encode_event, events)))
    with pytest.raises(SummaryError, match=expected_error) as raised:
        read_summary_response(response, ["k3y"])
    assert raised.value.is_retryable


def test_summary_fields_keep_effort_but_no_output_format():
    envelope = read_envelope({"output_config": {"effort": "low", "format": {"type": "x"}}}, "m")
    assert envelope.make_summary_fields(500, 900, "")["output_config"] == {"effort": "low"}
    assert "output_config" not in envelope.make_summary_fields(500, 900, "other")


@pytest.mark.parametrize(
    ("model", "expected_limit"),
    [
        ("openai/gpt-5", {"max_completion_tokens": 900}),
        ("azure/o3-mini", {"max_completion_tokens": 900}),
        ("google/gemini-2.5-pro", {"max_tokens": 900}),
        ("gemini-2.0-flash", {"max_tokens": 500}),
        ("openai/gpt-4o", {"max_tokens": 500}),
    ],
)
def test_reasoning_models_get_an_allowance(model, expected_limit):
    fields = read_envelope({}, model).make_summary_fields(500, 900, "")
    assert fields == {"model": model} | expected_limit
