"""The adapters' requests follow the providers' rules for citations and images."""

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pydantic_ai import Agent
from pydantic_ai import messages as ai

from ctxladder.langchain import LadderMiddleware
from ctxladder.pydantic_ai import LadderCapability
from tests.hosts.frameworks import test_langchain, test_pydantic_ai
from tests.support.conversations import generate_prose
from tests.support.provider import build_reply, serve_provider
from tests.support.provider_rules import assert_citations_resolve, find_objects
from tests.support.upstream import build_responses_reply

CHECKPOINT = "<ladder-checkpoint>"
REPORT = generate_prose(600)


def make_citation(index):
    return {
        "type": "char_location",
        "cited_text": "Late.",
        "document_index": index,
        "document_title": f"d{index}",
        "start_char_index": 0,
        "end_char_index": 5,
    }


def reply_with_text(path, _):
    status, body = build_reply(path, "Done.")
    return status, body | {"id": "m", "type": "message", "model": "claude-haiku-4-5"}


@pytest.mark.parametrize("output_version", ["v0", "v1"])
@pytest.mark.parametrize(
    "document",
    [
        {"type": "document", "source": {"type": "text", "data": REPORT}},
        {"type": "text-plain", "mime_type": "text/plain", "text": REPORT},
        {"type": "file", "source_type": "text", "text": REPORT},
    ],
    ids=lambda block: block["type"],
)
def test_langchain_drops_only_stale_citations(document, output_version):
    metadata, messages = {"model_provider": "anthropic"}, []
    for n in range(16):
        block = {"type": "text", "text": "Late.", "citations": [make_citation(n)]}
        reply = AIMessage([block], response_metadata=metadata)
        if output_version == "v1":
            reply = AIMessage(
                reply.content_blocks, response_metadata=metadata | {"output_version": "v1"}
            )
        messages += [HumanMessage([document | {"title": f"d{n}"}]), reply]
    model = test_langchain.create_anthropic_model("http://127.0.0.1")
    for stop, has_citations in (2, True), (len(messages), False):
        middleware = LadderMiddleware(window=8000, model_summaries=False)
        history = [*messages[:stop], HumanMessage("Go on.")]
        sent = model._get_request_payload(test_langchain.capture_sent_messages(history, middleware))
        assert_citations_resolve(sent["messages"])
        assert bool(find_objects(sent, "char_location")) == has_citations


def test_pydantic_ai_sends_no_document_citations():
    history = []
    for n in range(16):
        document = ai.BinaryContent(REPORT.encode(), media_type="text/plain")
        details = {
            "provider_name": "anthropic",
            "provider_details": {"citations": [make_citation(n)]},
        }
        history += [
            ai.ModelRequest([ai.UserPromptPart([document])]),
            ai.ModelResponse([ai.TextPart("Late.", **details)], provider_name="anthropic"),
        ]
    with serve_provider(reply_with_text) as (url, requests):
        capability = LadderCapability(window=8000, model_summaries=False)
        agent = Agent(test_pydantic_ai.create_anthropic_model(url), capabilities=[capability])
        agent.run_sync("Go on.", message_history=history)
    assert CHECKPOINT in str(requests[-1][2])
    assert not find_objects(requests[-1][2], "char_location")


def test_langchain_blank_screenshot_counts_toward_image_limit():
    def respond(_, body):
        if len(find_objects(body, "computer_call_output")) > 10:
            return 400, {"error": {"message": "Too many images in request. Max is 10."}}
        return 200, build_responses_reply(body, "Done.", "", 0)[0] | {"usage": None}

    messages = [HumanMessage("Check each page.")]
    for n in range(30):
        call = {"type": "computer_call", "call_id": f"c{n}", "action": {"type": "screenshot"}}
        kwargs = {"tool_call_id": f"c{n}", "additional_kwargs": {"type": "computer_call_output"}}
        messages += [AIMessage([call]), ToolMessage(f"https://shop.example/{n}.png", **kwargs)]
    with serve_provider(respond) as (url, requests):
        middleware = LadderMiddleware(window=1_000_000, model_summaries=False)
        agent = create_agent(test_langchain.create_responses_model(url), middleware=[middleware])
        agent.invoke({"messages": messages})
    assert len(requests) == 2
    assert "https://shop.example/29.png" in str(requests[-1][2])


@pytest.mark.parametrize("output_version", ["responses/v1", "v1"])
def test_langchain_retains_tool_search_and_configuration_update(output_version):
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    tools = [{"type": "function", "name": "deploy"}]
    search = [
        {"type": "tool_search_call", "id": "s", "arguments": {}, "execution": "server"},
        {"type": "tool_search_output", "id": "t", "tools": tools, "execution": "server"},
    ]
    metadata = {"model_provider": "openai"}
    reply = AIMessage(search, response_metadata=metadata)
    if output_version == "v1":
        reply = AIMessage(
            reply.content_blocks, response_metadata=metadata | {"output_version": "v1"}
        )
    messages = [HumanMessage([update, {"type": "text", "text": "Find a tool."}]), reply]
    for _ in range(16):
        messages += [HumanMessage("Go on."), AIMessage(REPORT)]
    middleware = LadderMiddleware(window=8000, model_summaries=False)
    history = test_langchain.capture_sent_messages([*messages, HumanMessage("Deploy.")], middleware)
    sent = test_langchain.create_responses_model("http://127.0.0.1")._get_request_payload(history)
    assert CHECKPOINT in str(sent)
    assert find_objects(sent, "configuration_update") == [update]
    assert [item["tools"] for item in find_objects(sent, "tool_search_output")] == [tools]
