"""The capability, in real agents, through Pydantic AI's own OpenAI and Anthropic models."""

import asyncio

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent, ModelHTTPError
from pydantic_ai import messages as ai
from pydantic_ai.exceptions import ModelContextWindowExceededError
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from ctxladder.pydantic_ai import LadderCapability
from tests.support.conversations import generate_prose
from tests.support.provider import count_tokens, extract_text, serve_provider
from tests.support.scripted_agent import (
    SUMMARY,
    TASK,
    assert_compacted_and_recalled,
    generate_report,
    serve_script,
)


def create_openai_model(url):
    return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=url, api_key="k"))


def create_anthropic_model(url):
    provider = AnthropicProvider(base_url=url, api_key="k")
    return AnthropicModel("claude-haiku-4-5", provider=provider, settings={"max_tokens": 500})


def create_responses_model(url):
    return OpenAIResponsesModel("gpt-5.4", provider=OpenAIProvider(base_url=url, api_key="k"))


parametrize_models = pytest.mark.parametrize(
    "create_model", [create_openai_model, create_anthropic_model]
)


def create_test_agent(model, *capabilities, **kwargs):
    prompts = {"system_prompt": "You read reports.", "instructions": "Be brief."}
    return Agent(model, tools=[generate_report], capabilities=capabilities, **prompts, **kwargs)


def run_agent(agent, prompt=TASK, **kwargs):
    return asyncio.run(agent.run(prompt, **{"conversation_id": "c1"} | kwargs))


def create_recording_model(text="Done."):
    received = []

    def respond(messages, _):
        received.append(messages)
        return ai.ModelResponse([ai.TextPart(text)])

    return FunctionModel(respond), received


def capture_sent_parts(history, capability=None):
    model, received = create_recording_model()
    capability = capability or LadderCapability(window=8000, model_summaries=False)
    run_agent(create_test_agent(model, capability), None, message_history=history)
    return [part for message in received[0] for part in message.parts]


def make_exchange(result, call_id="c", **arguments):
    return [
        ai.ModelResponse(
            [ai.ToolCallPart("generate_report", arguments, call_id, id=f"fc_{call_id}")]
        ),
        ai.ModelRequest([ai.ToolReturnPart("generate_report", result, call_id)]),
    ]


@pytest.mark.parametrize(
    "create_model", [create_openai_model, create_anthropic_model, create_responses_model]
)
def test_agent_compacts_and_recalls_from_the_archive(create_model):
    capability = LadderCapability(window=8000)
    with serve_script(steps=12) as script:
        result = run_agent(create_test_agent(create_model(script.url), capability))
    assert_compacted_and_recalled(script, result.output)
    assert not script.rejected_requests
    assert all(
        text in extract_text(script.requests[-1]) for text in ("You read reports.", "Be brief.")
    )
    parts = [part for message in result.all_messages() for part in message.parts]
    results = [
        p.content
        for p in parts
        if p.part_kind == "tool-return" and p.tool_name == "generate_report"
    ]
    assert results == [generate_report(index) for index in range(12)]
    assert capability.ladder.session("c1").export("#3")[0]["content"] == generate_report(0)


def test_overflow_in_every_fallback_model_is_compacted():
    with serve_script(steps=7, window=5000) as script:
        model = FallbackModel(create_openai_model(script.url), create_anthropic_model(script.url))
        result = run_agent(create_test_agent(model, LadderCapability()))
    assert script.rejected_requests
    assert "zq0zq" in result.output


@parametrize_models
def test_overflow_is_compacted_and_retried(create_model):
    with serve_script(window=5000) as script:
        result = run_agent(create_test_agent(create_model(script.url), LadderCapability()))
    assert 1 <= len(script.rejected_requests) <= 2
    assert "zq0zq" in result.output


def test_other_errors_are_not_retried():
    with serve_provider(lambda *_: (401, {"error": {"message": "wrong key"}})) as (
        url,
        http_requests,
    ):
        with pytest.raises(ModelHTTPError, match="wrong key"):
            run_agent(create_test_agent(create_openai_model(url), LadderCapability()))
        assert len(http_requests) == 1


@parametrize_models
def test_usage_corrects_the_estimate(create_model):
    capability = LadderCapability()
    with serve_script(steps=4, usage_factor=1.5) as script:
        run_agent(create_test_agent(create_model(script.url), capability))
    reported = 1.5 * count_tokens(script.requests[-1])
    assert capability.ladder.session("c1").last.tokens == pytest.approx(reported, rel=0.1)


def test_thinking_budget_stays_valid_under_a_lowered_reply_limit():
    settings = {"thinking": "low", "max_tokens": 6000}
    with serve_script() as script:
        model = create_anthropic_model(script.url)
        result = run_agent(
            create_test_agent(model, LadderCapability(window=8000), model_settings=settings)
        )
    assert "zq0zq" in result.output
    assert "<ladder-checkpoint>" in extract_text(script.requests[-1])
    assert {request["max_tokens"] for request in script.requests} == {2000}


def test_summary_is_not_forced_into_the_output_type():
    class Answer(BaseModel):
        code: str

    history = [ai.ModelRequest([ai.UserPromptPart(TASK)])]
    history += [
        message
        for index in range(10)
        for message in make_exchange(generate_report(index), f"c{index}", number=index)
    ]
    with serve_script(steps=99) as script:
        agent = create_test_agent(
            create_openai_model(script.url), LadderCapability(window=8000), output_type=Answer
        )

        async def run_one_step():
            async with agent.iter(message_history=history) as steps:
                async for _ in steps:
                    if script.requests:
                        break

        asyncio.run(run_one_step())
    assert script.requests[0]["tool_choice"] == "required"
    assert script.summaries[0]["tool_choice"] == "auto"
    assert script.summaries[0]["tools"] == script.requests[0]["tools"]


def test_sync_runs_send_the_same_request_after_a_restart():
    model, received = create_recording_model(generate_prose(300))
    summarizer, _ = create_recording_model(SUMMARY)
    agent = create_test_agent(model, LadderCapability(window=4000, summarizer=summarizer))
    history = []
    for index in range(12):
        history = agent.run_sync(f"Tell me of day {index}.", message_history=history).all_messages()
    assert "Nothing is amiss." in received[-1][0].parts[1].content
    saved = ai.ModelMessagesTypeAdapter.dump_json(history[:-1])
    restarted = LadderCapability(window=4000, summarizer=summarizer)
    create_test_agent(model, restarted).run_sync(
        message_history=ai.ModelMessagesTypeAdapter.validate_json(saved)
    )
    before, after = ([p.content for m in sent for p in m.parts] for sent in received[-2:])
    assert before == after
    assert len(restarted.ladder.sessions()) == 1


def test_streamed_run_recovers_and_calls_the_archive():
    async def stream_reply(messages, _):
        last = messages[-1].parts[-1]
        if len(repr(messages)) > 30_000:
            raise ModelContextWindowExceededError("local", "in words that only the SDK knows")
        if getattr(last, "tool_name", "") == "archive_read":
            yield last.content
        else:
            yield {0: DeltaToolCall("archive_read", '{"reference": "#3"}')}

    history = [ai.ModelRequest([ai.UserPromptPart(TASK)])]
    history += [
        message
        for index in range(8)
        for message in make_exchange(generate_report(index), f"c{index}", number=index)
    ]
    agent = create_test_agent(
        FunctionModel(stream_function=stream_reply), LadderCapability(model_summaries=False)
    )

    async def stream_answer():
        async with agent.run_stream(message_history=history) as result:
            return await result.get_output()

    assert "zq0zq" in asyncio.run(stream_answer())


def test_truncation_preserves_media_ids_and_other_arguments():
    image = BinaryContent(b"\0" * 300_000, media_type="image/png")
    request = ai.ModelRequest([ai.UserPromptPart(["Describe this.", image, ai.CachePoint()])])
    assert capture_sent_parts([request])[-1].content[1].data == image.data
    history = [
        request,
        *make_exchange({"rows": generate_prose(20_000)}, path="a.txt", text=generate_prose(20_000)),
    ]
    *_, call, result = capture_sent_parts(history)
    assert (call.id, call.args["path"], result.tool_name) == ("fc_c", "a.txt", "generate_report")
    assert "full text in the archive at #2" in call.args["text"]
    assert "full text in the archive at #3" in result.content
    assert history[1].parts[0].args["text"] == generate_prose(20_000)


def test_latest_state_is_sent_after_compaction():
    with serve_script() as script:
        agent = create_test_agent(create_openai_model(script.url), LadderCapability(window=8000))
        agent.state(key="screen", authority="operator")(
            lambda ctx: "the ledger" if ctx.run_step > 1 else "the lobby"
        )
        run_agent(agent)
    last = extract_text(script.requests[-1])
    assert "<ladder-checkpoint>" in last
    assert "the ledger" in last
    assert "the lobby" not in last


def test_forgotten_messages_in_the_history_are_not_sent():
    capability = LadderCapability(window=8000)
    history = [
        ai.ModelRequest([ai.UserPromptPart("Log in.")]),
        *make_exchange("hunter2 ok", k="hunter2"),
    ]
    capture_sent_parts(history, capability)
    capability.ladder.session("c1").forget("#2-#3")
    *_, call, result = parts = capture_sent_parts(history, capability)
    assert "hunter2" not in repr(parts)
    assert (call.tool_name, call.tool_call_id) == (result.tool_name, result.tool_call_id)


def test_tool_arguments_mutated_in_place_are_measured_again():
    capability = LadderCapability(window=8000)
    call_response, result_request = make_exchange("ok", text="Short.")
    history = [ai.ModelRequest([ai.UserPromptPart("Write.")]), call_response, result_request]
    capture_sent_parts(history, capability)
    call_response.tool_calls[0].args["text"] = generate_prose(20_000)
    assert count_tokens(repr(capture_sent_parts(history, capability))) < 8000


def test_disabled_capability_leaves_requests_unchanged():
    sent = []
    for capabilities in ([], [LadderCapability(window=1000, enabled=False)]):
        with serve_script(steps=3) as script:
            run_agent(create_test_agent(create_openai_model(script.url), *capabilities))
        sent.append(script.requests)
    assert sent[0] == sent[1]


def test_forgotten_text_is_redacted_in_thinking_native_tools_and_files():
    document = BinaryContent(b"key: hunter2", media_type="text/plain")
    reply_parts = [
        ai.ThinkingPart("Try hunter2."),
        ai.NativeToolCallPart("web_search", '{"q": "hunter2"}', "s"),
        ai.NativeToolReturnPart("web_search", [{"title": "hunter2"}], "s"),
        ai.TextPart("hunter2 works."),
    ]
    history = [
        ai.ModelRequest([ai.UserPromptPart(["Use hunter2.", document])]),
        ai.ModelResponse(reply_parts),
        *make_exchange("hunter2 ok", key="hunter2"),
    ]
    capability = LadderCapability(window=8000)
    capture_sent_parts(history, capability)
    capability.ladder.forget(text="hunter2")
    parts = capture_sent_parts(history, capability)
    assert "hunter2" not in repr(parts)
    prompt = next(part for part in parts if part.part_kind == "user-prompt")
    assert (prompt.content[0], prompt.content[1].data) == ("Use [forgotten].", b"key: [forgotten]")
    assert "[forgotten] works." in repr(parts)
    assert repr(reply_parts).count("hunter2") == 4
