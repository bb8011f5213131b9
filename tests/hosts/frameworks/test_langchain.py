"""The middleware, in real agents, through LangChain's own OpenAI and Anthropic models."""

import asyncio
import gc

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from ctxladder import SettingsError
from ctxladder.api.ladder import CACHED_SESSION_COUNT
from ctxladder.hosts.frameworks.langchain.transcript import LangChainTranscript
from ctxladder.langchain import LadderMiddleware
from tests.support.conversations import generate_prose
from tests.support.provider import count_tokens, extract_text, serve_provider
from tests.support.scripted_agent import (
    TASK,
    assert_compacted_and_recalled,
    generate_report,
    serve_script,
)

THREAD_CONFIG = {"configurable": {"thread_id": "t1"}}
TASK_INPUT = {"messages": [{"role": "user", "content": TASK}]}


def create_openai_model(url, **kwargs):
    return ChatOpenAI(
        **{"model": "gpt-4o", "base_url": url, "api_key": "k", "max_retries": 0} | kwargs
    )


def create_anthropic_model(url, **kwargs):
    defaults = {"model": "claude-haiku-4-5", "max_tokens": 500, "max_retries": 0} | kwargs
    return ChatAnthropic(base_url=url, api_key="k", **defaults)


def create_responses_model(url):
    return create_openai_model(url, model="gpt-5", use_responses_api=True)


parametrize_models = pytest.mark.parametrize(
    "create_model", [create_openai_model, create_anthropic_model]
)


def create_test_agent(model, *middleware, **kwargs):
    return create_agent(
        model, [generate_report], system_prompt="Be brief.", middleware=middleware, **kwargs
    )


class RecordingModel(GenericFakeChatModel):
    """A fake model that records the messages of each call."""

    received: list = []  # noqa: RUF012

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *arguments, **kwargs):
        self.received.append(messages)
        return super()._generate(messages, *arguments, **kwargs)


def capture_sent_messages(messages, middleware=None, config=THREAD_CONFIG):
    """Run one step on `messages`, and return what the model got after the system prompt."""
    model = RecordingModel(messages=iter(["Done."]))
    middleware = middleware or LadderMiddleware(window=8000, model_summaries=False)
    create_test_agent(model, middleware).invoke({"messages": messages}, config)
    return model.received[0][1:]


@pytest.mark.parametrize(
    ("create_model", "is_async"),
    [(create_openai_model, False), (create_anthropic_model, True), (create_responses_model, True)],
)
def test_agent_compacts_and_recalls_from_the_archive(create_model, is_async):
    middleware = LadderMiddleware(window=8000)
    with serve_script(steps=12) as script:
        agent = create_test_agent(
            create_model(script.url), middleware, checkpointer=InMemorySaver()
        )
        state = (
            asyncio.run(agent.ainvoke(TASK_INPUT, THREAD_CONFIG))
            if is_async
            else agent.invoke(TASK_INPUT, THREAD_CONFIG)
        )
    assert_compacted_and_recalled(script, state["messages"][-1].text)
    assert not script.rejected_requests
    results = [
        message.content for message in state["messages"] if message.name == "generate_report"
    ]
    assert results == [generate_report(index) for index in range(12)]
    assert middleware.ladder.session("t1").export("#3")[0]["content"] == generate_report(0)


@parametrize_models
def test_overflow_is_compacted_and_retried(create_model):
    with serve_script(window=5000) as script:
        state = create_test_agent(create_model(script.url), LadderMiddleware()).invoke(TASK_INPUT)
    assert 1 <= len(script.rejected_requests) <= 2
    assert "zq0zq" in state["messages"][-1].text


def test_other_errors_are_not_retried():
    with serve_provider(lambda *_: (401, {"error": {"message": "wrong key"}})) as (
        url,
        http_requests,
    ):
        with pytest.raises(Exception, match="wrong key"):
            create_test_agent(create_openai_model(url), LadderMiddleware()).invoke(TASK_INPUT)
        assert len(http_requests) == 1


@parametrize_models
def test_usage_corrects_the_estimate(create_model):
    middleware = LadderMiddleware()
    with serve_script(steps=4, usage_factor=1.5) as script:
        create_test_agent(create_model(script.url), middleware).invoke(TASK_INPUT, THREAD_CONFIG)
    reported = 1.5 * count_tokens(script.requests[-1])
    assert middleware.ladder.session("t1").last.tokens == pytest.approx(reported, rel=0.1)


def test_thinking_budget_stays_valid_under_a_lowered_reply_limit():
    thinking = {"type": "enabled", "budget_tokens": 5000}
    with serve_script() as script:
        model = create_anthropic_model(script.url, thinking=thinking, max_tokens=6000)
        state = create_test_agent(model, LadderMiddleware(window=8000)).invoke(TASK_INPUT)
    assert "zq0zq" in state["messages"][-1].text
    assert "<ladder-checkpoint>" in extract_text(script.requests[-1])
    assert {request["max_tokens"] for request in script.requests} == {2000}
    assert model.max_tokens == 6000


def test_separate_summarizer_is_used_and_not_streamed():
    summarizer = RecordingModel(
        messages=iter(["Goal: read\nProgress: some\nNext: on\n- Calm."] * 9)
    )
    with serve_script() as script:
        model = create_openai_model(script.url, disable_streaming=True)
        agent = create_test_agent(model, LadderMiddleware(window=8000, summarizer=summarizer))
        streamed = [chunk.text for chunk, _ in agent.stream(TASK_INPUT, stream_mode="messages")]
    assert "Calm." in extract_text(script.requests[-1])
    assert not script.summaries
    assert "Calm" not in "".join(streamed)


def test_archive_tool_reads_its_own_branch_after_a_restart():
    saver, approval = InMemorySaver(), HumanInTheLoopMiddleware({"archive_search": True})
    with serve_script(steps=2) as script:
        model = create_openai_model(script.url)
        create_test_agent(model, LadderMiddleware(), approval, checkpointer=saver).invoke(
            TASK_INPUT, THREAD_CONFIG
        )
        capture_sent_messages([HumanMessage("Another user, the same thread id: zq0zq is private.")])
        agent = create_test_agent(model, LadderMiddleware(), approval, checkpointer=saver)
        state = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD_CONFIG)
    assert "Its code is zq0zq." in state["messages"][-1].text
    assert "private" not in state["messages"][-1].text


def test_sub_agent_has_its_own_session():
    middleware = LadderMiddleware(window=8000)

    def delegate() -> str:
        """Ask a colleague."""
        inner = create_test_agent(RecordingModel(messages=iter(["Fine."])), middleware)
        state = inner.invoke({"messages": [HumanMessage("How is it?", id="m1")]})
        return state["messages"][-1].text

    call = AIMessage("", tool_calls=[{"id": "c", "name": "delegate", "args": {}}])
    outer = create_agent(
        RecordingModel(messages=iter([call, "Done."])), [delegate], middleware=[middleware]
    )
    outer.invoke(TASK_INPUT, THREAD_CONFIG)
    assert {session.name for session in middleware.ladder.sessions()} == {"t1", "t1/m1"}


def test_truncation_preserves_reasoning_metadata_and_artifacts():
    image = {"type": "image", "base64": "A" * 400_000, "mime_type": "image/png"}
    arguments = {"path": "a.txt", "text": generate_prose(20_000)}
    call_block = {
        "type": "function_call",
        "call_id": "c",
        "name": "write",
        "arguments": str(arguments),
    }
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e"}
    call = AIMessage(
        [reasoning, call_block],
        tool_calls=[{"id": "c", "name": "write", "args": arguments}],
        additional_kwargs={"signature": "kept"},
    )
    messages = [
        HumanMessage(["Describe this.", image]),
        call,
        ToolMessage(
            [{"type": "text", "text": generate_prose(20_000)}], tool_call_id="c", artifact=object()
        ),
    ]
    assert capture_sent_messages(messages[:1]) == messages[:1]
    *_, truncated, result = capture_sent_messages(messages)
    assert truncated.content[0] == reasoning
    assert truncated.additional_kwargs == {"signature": "kept"}
    assert truncated.tool_calls[0]["args"]["path"] == "a.txt"
    for text in (truncated.tool_calls[0]["args"]["text"], truncated.content[1]["arguments"]):
        assert "full text in the archive at #2" in text
    assert "full text in the archive at #3" in result.content
    assert result.artifact is messages[2].artifact
    assert call.tool_calls[0]["args"]["text"] == generate_prose(20_000)


def test_forgotten_messages_in_the_state_are_not_sent():
    middleware = LadderMiddleware(window=8000)
    call = AIMessage("", tool_calls=[{"id": "c", "name": "login", "args": {"key": "hunter2"}}])
    messages = [HumanMessage("Log in."), call, ToolMessage("hunter2 works", tool_call_id="c")]
    capture_sent_messages(messages, middleware)
    middleware.ladder.session("t1").forget("#2-#3")
    _, placeholder, result = sent = capture_sent_messages(messages, middleware)
    assert "hunter2" not in repr(sent)
    assert placeholder.tool_calls[0]["id"] == result.tool_call_id == "c"


def test_message_mutated_in_place_is_measured_again():
    middleware, messages = LadderMiddleware(window=8000), [HumanMessage("Short.", id="1")]
    capture_sent_messages(messages, middleware)
    messages[0].content = generate_prose(20_000)
    assert (
        "full text in the archive at #1" in capture_sent_messages(messages, middleware)[-1].content
    )


def test_structured_output_schema_is_counted():
    class Answer(BaseModel):
        __doc__ = generate_prose(1000)
        code: str

    middleware = LadderMiddleware(window=8000)
    call = AIMessage("", tool_calls=[{"id": "c", "name": "Answer", "args": {"code": "x"}}])
    agent = create_test_agent(
        RecordingModel(messages=iter([call])), middleware, response_format=Answer
    )
    assert agent.invoke(TASK_INPUT, THREAD_CONFIG)["structured_response"] == Answer(code="x")
    assert middleware.ladder.session("t1").last.tokens > 1000


def test_disabled_middleware_leaves_requests_unchanged():
    sent = []
    for middleware in ([], [LadderMiddleware(window=1000, enabled=False)]):
        with serve_script(steps=3) as script:
            create_test_agent(create_openai_model(script.url), *middleware).invoke(TASK_INPUT)
        sent.append(script.requests)
    assert sent[0] == sent[1]


@pytest.mark.parametrize("settings", [{"summarizer": print}, {"summarization_model": "x"}])
def test_summarizer_must_be_a_chat_model(settings):
    with pytest.raises(SettingsError, match="summarizer"):
        LadderMiddleware(**settings)


def make_thread_config(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def test_async_summary_is_not_streamed():
    async def collect_stream(agent):
        return [chunk.text async for chunk, _ in agent.astream(TASK_INPUT, stream_mode="messages")]

    with serve_script() as script:
        model = create_openai_model(script.url, disable_streaming=True)
        agent = create_test_agent(model, LadderMiddleware(window=8000))
        streamed_text = "".join(asyncio.run(collect_stream(agent)))
    assert "Nothing is amiss." in extract_text(script.requests[-1])
    assert "zq0zq" in streamed_text
    assert "Nothing is amiss." not in streamed_text


def test_forgotten_text_is_redacted_in_reasoning_and_server_tool_blocks():
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [{"text": "Try hunter2."}]}
    search = {"type": "server_tool_call", "id": "s", "name": "web_search", "args": {"q": "hunter2"}}
    reply = AIMessage(
        [reasoning, search, "hunter2 works."], additional_kwargs={"reasoning_content": "hunter2?"}
    )
    messages = [HumanMessage("Log in with hunter2."), reply, HumanMessage("Go on.")]
    middleware = LadderMiddleware(window=8000)
    capture_sent_messages(messages, middleware)
    middleware.ladder.forget(text="hunter2")
    sent = capture_sent_messages(messages, middleware)
    assert "hunter2" not in repr(sent)
    assert [message.text for message in sent[:2]] == [
        "Log in with [forgotten].",
        "[forgotten] works.",
    ]
    assert sent[1].content[0]["id"] == "rs_1"
    assert repr(reply).count("hunter2") == 4


def test_time_travel_keeps_the_threads_pins_and_deletions():
    middleware, model = LadderMiddleware(window=8000), RecordingModel(messages=iter("abcd"))
    agent = create_test_agent(model, middleware, checkpointer=InMemorySaver())
    agent.invoke({"messages": ["The key is hunter2."]}, THREAD_CONFIG)
    earlier_config = agent.get_state(THREAD_CONFIG).config
    agent.invoke({"messages": ["Take the left path."]}, THREAD_CONFIG)
    session = middleware.ladder.session("t1")
    session.forget("#1")
    session.pin("Use tabs.")
    agent.invoke({"messages": ["Take the right path."]}, earlier_config)
    sent_text = repr(model.received[-1])
    assert "right path" in sent_text
    assert "Use tabs." in sent_text
    assert "hunter2" not in sent_text
    assert "left path" not in sent_text
    assert "left path" in repr(session.export(all_branches=True))


@pytest.mark.parametrize("parent", [None, "t1"])
def test_copied_history_inherits_pins_and_deletions_only_from_a_declared_parent(parent):
    middleware = LadderMiddleware(window=8000)
    messages = [HumanMessage("The key is hunter2."), AIMessage("Noted."), HumanMessage("Go on.")]
    capture_sent_messages(messages, middleware)
    middleware.ladder.session("t1").forget("#1")
    middleware.ladder.session("t1").pin("Use tabs.")
    middleware.ladder.session("copy", parent=parent)
    sent_text = repr(capture_sent_messages(messages, middleware, make_thread_config("copy")))
    assert ("hunter2" in sent_text, "Use tabs." in sent_text) == (not parent, bool(parent))


def test_archive_tool_does_not_read_another_thread_with_the_same_history():
    middleware = LadderMiddleware(window=8000)
    messages = [HumanMessage("The key is hunter2."), AIMessage("Noted."), HumanMessage("Go on.")]
    capture_sent_messages(messages, middleware)
    middleware.ladder.session("t1").forget("#1")
    call = AIMessage(
        "", tool_calls=[{"id": "c", "name": "archive_read", "args": {"reference": "#1"}}]
    )

    def generate_replies():
        middleware.ladder.session("other").remember(
            LangChainTranscript(messages, None).chat_messages
        )
        yield from (call, "Done.")

    agent = create_test_agent(RecordingModel(messages=generate_replies()), middleware)
    result = agent.invoke({"messages": messages}, THREAD_CONFIG)["messages"][-2]
    assert "[forgotten]" in result.text
    assert "hunter2" not in result.text


def test_transcript_is_freed_with_its_evicted_session():
    def has_transcript():
        gc.collect()
        transcripts = (obj for obj in gc.get_objects() if type(obj) is LangChainTranscript)
        return any("Evict me." in extract_text(t.chat_messages) for t in transcripts)

    middleware = LadderMiddleware(window=8000)
    capture_sent_messages([HumanMessage("Evict me.")], middleware)
    assert has_transcript()
    for index in range(CACHED_SESSION_COUNT):
        middleware.ladder.session(f"other-{index}")
    gc.collect()
    assert not has_transcript()
