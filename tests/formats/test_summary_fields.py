"""The fields of a summary request, by model and by the SDK's arguments."""

import pytest

from ctxladder import Endpoint
from ctxladder.formats.request import read_envelope
from tests.support.conversations import generate_history
from tests.support.provider import build_reply, serve_provider
from tests.support.upstream import SUMMARY


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("claude-opus-5-5", {"max_tokens": 900}),
        ("us.anthropic.claude-fable-5-1", {"max_tokens": 900}),
        ("claude-haiku-4-5", {"max_tokens": 500}),
        ("claude-3-5-sonnet-20241022", {"max_tokens": 500}),
        ("deepseek-flash", {"max_tokens": 500, "thinking": {"type": "disabled"}}),
        ("deepseek-r1-distill-llama-70b", {"max_tokens": 900}),
        ("deepseek-ai/DeepSeek-V3.2", {"max_tokens": 900}),
    ],
)
def test_default_thinking_is_disabled_or_gets_an_allowance(model, expected):
    assert read_envelope({}, model).make_summary_fields(500, 900, "") == {"model": model} | expected


def test_summary_request_copies_sdk_arguments_but_no_output_format(ladder):
    extra_body = {"enable_thinking": False, "guided_json": {"type": "object"}}
    body = {"messages": generate_history(12), "betas": ["a", "b"], "extra_body": extra_body}
    with serve_provider(lambda path, _: build_reply(path, SUMMARY)) as (url, requests):
        session = ladder(summarizer=Endpoint(url, api="anthropic")).session("s")
        session.prepare_request(body, compact=True, wait=True)
        session = ladder(summarizer=Endpoint(url, api="openai")).session("t")
        session.prepare_request(body, compact=True, wait=True)
    assert requests[0][1]["anthropic-beta"] == "a,b"
    assert requests[-1][2]["enable_thinking"] is False
    assert not requests[-1][2].keys() & {"betas", "extra_body", "guided_json"}
