"""The recipes in docs/library.md compact a real framework's requests to a mock provider."""

import asyncio
import re
from functools import partial
from unittest.mock import patch

import openai
import pytest

from tests.integration.test_docs import RECIPE_IMPORT_PATTERN, extract_examples
from tests.support.upstream import REPLY_BUILDERS, MockResponse, is_summary

TURN_COUNT = 14
QUESTION = "Check the orders."


def run_command() -> str:
    """Read one batch of orders."""
    return "\n".join(f"order {index} was shipped to depot {index * 7}" for index in range(80))


def load_recipe(package_name, **namespace):
    [recipe] = [
        text
        for text in extract_examples("docs/library.md")
        if package_name in re.findall(RECIPE_IMPORT_PATTERN, text)
    ]
    exec(recipe, namespace)
    return namespace


@pytest.fixture(autouse=True)
def _configure_frameworks(monkeypatch, provider):
    """Disable tracing and downloads, and end the agent's loop after `TURN_COUNT` requests."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    monkeypatch.setenv("LITELLM_MODE", "PRODUCTION")  # does not load a .env file

    def build_response(call):
        response = provider.build_response(call)
        if response.status != 200:
            return response
        body = response.content
        if len(provider.turns) >= TURN_COUNT and not is_summary(call):
            body, _ = REPLY_BUILDERS[call.api](call.body, "Done.", "", 100)
        if call.api == "responses":
            tokens = body["usage"]["input_tokens"]
            body = body | {"usage": body["usage"] | {"output_tokens": 0, "total_tokens": tokens}}
        return MockResponse(200, body)

    provider.window, provider.script = 8000, build_response


def assert_compacted(provider):
    assert (provider.validation_errors, provider.overflows) == ([], [])
    assert len(provider.turns) == TURN_COUNT
    assert b"the model wrote this tier" in provider.turns[-1].data


def run_agents_recipe(provider, create_session):
    """Return the result of the recipe's run. `create_session` takes the OpenAI client."""
    import agents

    agents.set_trace_processors([])
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=provider.url, api_key="k")
    agent = agents.Agent(
        name="auditor",
        instructions="Be brief.",
        model=agents.OpenAIResponsesModel("gpt-4o", client),
        tools=[agents.function_tool(run_command, name_override="run")],
    )
    run_agent = load_recipe("agents", session=create_session(client))["run_agent"]
    return asyncio.run(run_agent(agent, QUESTION))


def test_agents_sdk_recipe_recovers_and_passes_usage(ladder, provider):
    session = ladder(window=100_000).session("agents")
    with patch.object(session, "aprepare_request", wraps=session.aprepare_request) as prepare:
        result = run_agents_recipe(provider, lambda _: session)
    assert result.final_output == "Done."
    assert provider.overflows
    assert not provider.validation_errors
    assert prepare.call_args_list[1].kwargs["usage"] > 0
    call_ids = [item["call_id"] for item in result.to_input_list() if "output" in item]
    assert len(set(call_ids)) == len(call_ids) > 8
    assert len(session.export(all_branches=True)) == 2 * len(call_ids) + 1


def test_agents_sdk_recipe_compacts(ladder, provider):
    result = run_agents_recipe(
        provider,
        lambda client: ladder(model="gpt-4o", summarizer=client.responses.create).session("agents"),
    )
    assert result.final_output == "Done."
    assert_compacted(provider)
    assert {call.api for call in provider.summaries} == {"responses"}


def test_litellm_recipe_compacts(ladder, provider):
    litellm = pytest.importorskip("litellm")
    litellm.telemetry = False
    options = {"model": "openai/gpt-4o", "api_base": provider.url, "api_key": "k"}
    session = ladder(summarizer=partial(litellm.completion, **options)).session("litellm")
    request_reply = load_recipe("litellm", session=session)["request_reply"]
    tools = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]
    messages, usage = [{"role": "user", "content": QUESTION}], None
    for _ in range(TURN_COUNT):
        response = request_reply(messages, tools, usage, **options)
        reply, usage = response.choices[0].message, response.usage
        messages.append(reply)
        for call in reply.tool_calls or ():
            messages.append({"role": "tool", "tool_call_id": call.id, "content": run_command()})
    assert_compacted(provider)


def test_langgraph_recipe_compacts(ladder, provider):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    client = openai.OpenAI(base_url=provider.url, api_key="k")
    graph = load_recipe(
        "langgraph",
        session=ladder(model="gpt-4o", summarizer=client.chat.completions.create).session("graph"),
        model=ChatOpenAI(model="gpt-4o", base_url=provider.url, api_key="k"),
        tools=[tool("run")(run_command)],
    )["graph"]
    state = graph.invoke({"messages": [("user", QUESTION)]}, {"recursion_limit": 100})
    assert len(state["messages"]) == 2 * TURN_COUNT
    assert_compacted(provider)
