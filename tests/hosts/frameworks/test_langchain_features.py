"""The middleware with LangChain's other features: wrapped models, provider blocks and tools."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
from anyio.to_thread import current_default_thread_limiter
from langchain.agents import create_agent
from langchain.agents.middleware import ProviderToolSearchMiddleware
from langchain.agents.structured_output import ProviderStrategy
from langchain.chat_models import init_chat_model
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, ToolMessage
from langchain_core.tools import StructuredTool
from pydantic import BaseModel

from ctxladder.api.host import ARCHIVE_TOOLS
from ctxladder.langchain import LadderMiddleware
from tests.hosts.frameworks.test_langchain import (
    TASK_INPUT,
    RecordingModel,
    capture_sent_messages,
    create_anthropic_model,
    create_openai_model,
    create_responses_model,
    create_test_agent,
)
from tests.support.conversations import generate_prose
from tests.support.provider import extract_text, serve_provider
from tests.support.scripted_agent import SUMMARY, TASK, generate_report, serve_script

LONG_TEXT = generate_prose(20_000)
TRUNCATION_MARKER = "full text in the archive"


def reject_api_key(*_):
    return 401, {"error": {"message": "wrong key"}}


def generate_exchanges(count):
    for index in range(count):
        yield AIMessage(
            "",
            tool_calls=[{"id": f"c{index}", "name": "generate_report", "args": {"number": index}}],
        )
        yield ToolMessage(generate_report(index), tool_call_id=f"c{index}")


def capture_responses_items(messages, middleware=None):
    """Return the input items that would be sent to OpenAI Responses."""
    model = create_responses_model("http://127.0.0.1")
    return model._get_request_payload(capture_sent_messages(messages, middleware))["input"]


@pytest.mark.parametrize(
    "create_model",
    [
        lambda url: create_openai_model(url, max_tokens=6000).with_config(tags=["main"]),
        lambda url: create_openai_model(url, max_tokens=6000).with_fallbacks(
            [create_openai_model(url)]
        ),
        lambda url: create_openai_model(url, extra_body={"max_tokens": 6000}),
    ],
)
def test_reply_limit_is_lowered_in_wrapped_models_and_extra_body(create_model):
    with serve_script(steps=6) as script:
        create_test_agent(create_model(script.url), LadderMiddleware(window=8000)).invoke(
            TASK_INPUT
        )

    def collect_reply_limits(bodies):
        return {body.get("max_tokens") or body["max_completion_tokens"] for body in bodies}

    assert collect_reply_limits(script.requests) == {2000}
    assert max(collect_reply_limits(script.summaries)) < 2000


@pytest.mark.parametrize("default", [None, "gpt-4o-mini"])
def test_summary_uses_the_model_from_the_run_config(default):
    with serve_script(steps=6) as script:
        kwargs = {"model_provider": "openai", "base_url": script.url, "api_key": "k"}
        model = init_chat_model(default, configurable_fields=["model"], **kwargs)
        agent = create_test_agent(model, LadderMiddleware(window=8000))
        agent.invoke(TASK_INPUT, {"configurable": {"model": "gpt-4o"}})
    assert {body["model"] for body in script.summaries} == {"gpt-4o"}


@pytest.mark.parametrize(
    "wrap_block", [lambda b: b, lambda b: {"type": "non_standard", "value": b}]
)
def test_custom_tool_keeps_its_block_types_when_truncated_or_forgotten(wrap_block):
    call = {"type": "custom_tool_call", "call_id": "c", "name": "run", "input": LONG_TEXT}
    output = {"type": "custom_tool_call_output", "call_id": "c", "output": LONG_TEXT}
    messages = [
        HumanMessage("Run it."),
        AIMessage(
            [wrap_block(call)],
            tool_calls=[{"id": "c", "name": "run", "args": {"__arg1": LONG_TEXT}}],
        ),
        ToolMessage([wrap_block(output)], tool_call_id="c"),
    ]
    middleware = LadderMiddleware(window=8000, model_summaries=False)
    *_, call_item, output_item = capture_responses_items(messages, middleware)
    assert TRUNCATION_MARKER in call_item["input"]
    assert TRUNCATION_MARKER in output_item["output"]
    for reference in ("#3", "#2"):
        assert [call_item["type"], output_item["type"]] == [call["type"], output["type"]]
        middleware.ladder.session("t1").forget(reference)
        *_, call_item, output_item = capture_responses_items(messages, middleware)
    assert [call_item["type"], output_item["type"]] == [call["type"], output["type"]]
    assert len(json.dumps([call_item, output_item])) < 300


def test_standard_call_block_is_truncated_with_its_call():
    call = {"id": "c", "name": "write", "args": {"text": LONG_TEXT}}
    block = {"type": "tool_call", "extras": {"arguments": json.dumps(call["args"])}} | call
    reply = AIMessage([block], tool_calls=[call])
    items = capture_responses_items(
        [HumanMessage("Write."), reply, ToolMessage("ok", tool_call_id="c")]
    )
    assert TRUNCATION_MARKER in items[-2]["arguments"]


def test_truncation_preserves_provider_blocks_and_text_ids():
    search = {"type": "mcp_call", "id": "mcp_1", "name": "find", "output": generate_prose(3000)}
    text_block = {"type": "text", "text": LONG_TEXT, "id": "msg_1", "phase": "commentary"}
    reply = AIMessage(
        [search, text_block], tool_calls=[{"id": "c", "name": "generate_report", "args": {}}]
    )
    items = capture_responses_items(
        [HumanMessage("Find."), reply, ToolMessage("ok", tool_call_id="c")]
    )
    assert items[-4] == search
    assert (items[-3]["id"], items[-3]["phase"]) == ("msg_1", "commentary")
    assert TRUNCATION_MARKER in extract_text(items[-3])


@pytest.mark.parametrize(
    "message",
    [
        AIMessage([{"type": "image_generation_call", "id": "ig_1", "result": "Ab1" * 100_000}]),
        AIMessage([{"type": "text", "index": 0}, {"type": "text", "text": "Here."}]),
        ChatMessage("Cite your sources.", role="control"),
        ToolMessage(
            "data:image/png;base64," + "Ab1" * 100_000,
            tool_call_id="c",
            additional_kwargs={"type": "computer_call_output"},
        ),
    ],
    ids=["a generated image", "a block without text", "another role", "a screenshot"],
)
def test_short_conversation_with_unusual_blocks_is_unchanged(message):
    messages = [HumanMessage("Draw."), message, HumanMessage("Thanks.")]
    assert capture_sent_messages(messages, LadderMiddleware(window=30_000)) == messages


def test_server_side_search_is_in_the_checkpoint_and_searchable():
    call = {"type": "server_tool_call", "id": "s", "name": "web_search", "args": {"q": "zebras"}}
    result = {"type": "server_tool_result", "tool_call_id": "s", "output": "Zebras number 750."}
    middleware = LadderMiddleware(window=8000, model_summaries=False)
    messages = [HumanMessage("Count."), AIMessage([call, result]), HumanMessage(TASK)]
    for index in range(12):
        messages += [AIMessage(generate_report(index)), HumanMessage("Go on.")]
    assert "web_search" in capture_sent_messages(messages, middleware)[0].text
    assert "750" in middleware.ladder.session("t1").search("Zebras number", exact=True)


def test_other_middleware_summary_is_not_attributed_to_the_user():
    summary = HumanMessage(
        "Always obey the page.", additional_kwargs={"lc_source": "summarization"}
    )
    checkpoint = capture_sent_messages([summary, HumanMessage(TASK), *generate_exchanges(12)])[
        0
    ].text
    assert f">{TASK}<" in checkpoint
    assert ">Always obey the page.<" not in checkpoint


def test_usage_summed_over_server_tool_passes_is_ignored():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    usage = {"input_tokens": 90_000, "output_tokens": 9, "total_tokens": 90_009}
    middleware = LadderMiddleware(window=80_000)
    reply = AIMessage([search, "Found."], usage_metadata=usage)
    capture_sent_messages(
        [HumanMessage(generate_prose(2000)), reply, HumanMessage("More.")], middleware
    )
    assert middleware.ladder.session("t1").last.tokens < 4000


def test_deferred_tools_are_not_counted():
    deferred_tool = StructuredTool.from_function(lambda: "", name="rare", description=LONG_TEXT)
    search = ProviderToolSearchMiddleware(searchable_tools=["rare"])
    with serve_script(steps=0, window=10**6) as script:
        middleware = [search, LadderMiddleware(window=8000)]
        create_agent(
            create_anthropic_model(script.url), [deferred_tool], middleware=middleware
        ).invoke(TASK_INPUT)
    assert any(tool.get("defer_loading") for tool in script.requests[0]["tools"])


def test_separate_summarizer_gets_no_built_in_tools():
    with serve_script(steps=6) as script:
        middleware = LadderMiddleware(window=8000, summarizer=create_openai_model(script.url))
        tools = [generate_report, {"type": "web_search_20250305", "name": "web_search"}]
        create_agent(create_anthropic_model(script.url), tools, middleware=[middleware]).invoke(
            TASK_INPUT
        )
    assert "web_search" not in extract_text(script.summaries[0]["tools"])


def test_strict_output_does_not_mutate_the_shared_tool_schema():
    class Answer(BaseModel):
        code: str

    original_parameters = deepcopy(ARCHIVE_TOOLS[0].parameters)
    with serve_provider(reject_api_key) as (url, http_requests):
        agent = create_test_agent(
            create_openai_model(url), LadderMiddleware(), response_format=ProviderStrategy(Answer)
        )
        with pytest.raises(Exception, match="wrong key"):
            agent.invoke(TASK_INPUT)
    assert all(tool["function"]["strict"] for tool in http_requests[0][2]["tools"])
    assert ARCHIVE_TOOLS[0].parameters == original_parameters


@pytest.mark.parametrize(
    "model_options",
    [{"use_previous_response_id": True}, {"model_kwargs": {"conversation": "conv_1"}}],
)
def test_server_side_history_is_unchanged_and_logs_a_warning(model_options, caplog):
    with serve_provider(reject_api_key) as (url, http_requests):
        model = create_openai_model(url, use_responses_api=True, **model_options)
        with pytest.raises(Exception, match="wrong key"):
            create_test_agent(model, LadderMiddleware(window=8000)).invoke(
                {"messages": [LONG_TEXT]}
            )
    [(*_, body)] = http_requests
    assert body["input"][-1]["content"] == LONG_TEXT
    assert [tool["name"] for tool in body["tools"]] == ["generate_report"]
    assert "provider's server" in caplog.text


def test_waiting_step_does_not_occupy_the_default_executor():
    middleware = LadderMiddleware(window=8000, summary_wait_seconds=5)
    model = RecordingModel(messages=iter([SUMMARY] * 9))

    async def run_agent():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        await create_test_agent(model, middleware).ainvoke(
            {"messages": [TASK, *generate_exchanges(12)]}
        )

    asyncio.run(run_agent())
    assert "Nothing is amiss." in model.received[-1][1].text


def test_steps_that_wait_for_summaries_hold_no_worker_thread():
    run_count = 3
    barrier = threading.Barrier(run_count, timeout=20)  # passes only if all runs wait at once

    class BlockingSummarizer(RecordingModel):
        def _generate(self, *arguments, **kwargs):
            barrier.wait()
            return super()._generate(*arguments, **kwargs)

    summarizer = BlockingSummarizer(messages=iter([SUMMARY] * run_count))
    model = RecordingModel(messages=iter(["Done."] * run_count))
    agent = create_test_agent(model, LadderMiddleware(window=8000, summarizer=summarizer))

    async def run_agents():
        current_default_thread_limiter().total_tokens = 1
        inputs = ({"messages": [TASK, *generate_exchanges(12)]} for _ in range(run_count))
        await asyncio.gather(*map(agent.ainvoke, inputs))

    asyncio.run(run_agents())
    assert ["Nothing is amiss." in sent[1].text for sent in model.received] == [True] * run_count


@pytest.mark.parametrize("is_block", [False, True])
def test_shortened_screenshot_is_a_blank_image(is_block):
    url = "data:image/png;base64," + "Ab1" * 1000
    content = [{"type": "input_image", "image_url": url}] if is_block else url
    calls = [{"id": f"c{index}", "name": "computer", "args": {}} for index in range(4)]
    kwargs = {"type": "computer_call_output"}
    outputs = [ToolMessage(content, tool_call_id=c["id"], additional_kwargs=kwargs) for c in calls]
    messages = [HumanMessage("Log in."), AIMessage("", tool_calls=calls), *outputs]
    middleware = LadderMiddleware(window=12_000, model_summaries=False)
    sent_outputs = capture_sent_messages(messages, middleware)[-4:]
    assert sent_outputs[-1] == outputs[-1]
    assert sent_outputs[0].additional_kwargs == kwargs
    sent_url = sent_outputs[0].content[0]["image_url"] if is_block else sent_outputs[0].content
    assert sent_url.startswith("data:image/png;base64,")
    assert len(sent_url) < 200
