"""Step latency of each adapter, compared with LangChain's middleware. Needs both extras."""

import asyncio
import statistics
import tempfile
import time
from itertools import cycle, islice
from types import SimpleNamespace

from common import format_table, load_transcripts, measure_milliseconds, parse_data_directory
from langchain.agents.middleware import (
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    ModelRequest,
    ModelResponse,
    SummarizationMiddleware,
)
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import AIMessage, convert_to_messages
from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.models.test import TestModel

from ctxladder.langchain import LadderMiddleware
from ctxladder.pydantic_ai import LadderCapability

STEP_COUNT = 20
UNREACHABLE_TOKENS = 10**9
MODEL = FakeListChatModel(responses=[""])
PYDANTIC_MODEL = TestModel()
SESSION_NAME = "bench"
REPLY = ModelResponse([AIMessage("")])
RUNTIME = SimpleNamespace(execution_info=SimpleNamespace(thread_id=SESSION_NAME, checkpoint_ns=""))


def list_step_indexes(messages):
    return [index for index, message in enumerate(messages) if message.type == "ai"][-STEP_COUNT:]


def time_model_call(middleware, messages):
    request = ModelRequest(model=MODEL, messages=messages, runtime=RUNTIME)
    return measure_milliseconds(middleware.wrap_model_call, request, lambda _: REPLY)


async def time_pydantic_call(capability, history):
    run = SimpleNamespace(conversation_id=SESSION_NAME)
    request = ModelRequestContext(
        messages=history,
        model=PYDANTIC_MODEL,
        model_settings=None,
        model_request_parameters=ModelRequestParameters(),
    )
    start_time = time.perf_counter()
    await (await capability.for_run(run)).prepare_model_request(run, request)
    return (time.perf_counter() - start_time) * 1000


async def time_steps(messages, directory):
    """Return each column's median ms, over the steps in which no adapter compacts.

    All columns are timed at each step in turn, so a change of load affects them alike. Neither of
    LangChain's middlewares reaches its trigger.
    """
    adapters = compacting, uncompacting, capability = [
        create_adapter(
            window=window, model_summaries=False, archive_directory=f"{directory}/{name}"
        )
        for name, create_adapter, window in (
            ("compacting", LadderMiddleware, 128_000),
            ("uncompacting", LadderMiddleware, UNREACHABLE_TOKENS),
            ("pydantic", LadderCapability, 128_000),
        )
    ]
    summarization = SummarizationMiddleware(MODEL, trigger=("tokens", UNREACHABLE_TOKENS))
    editing = ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=UNREACHABLE_TOKENS)])
    pydantic_history, rows = list(map(convert_to_pydantic, messages)), []
    with compacting.ladder, uncompacting.ladder, capability.ladder:
        for step in list_step_indexes(messages):
            history = messages[:step]
            row = (
                time_model_call(compacting, history),
                time_model_call(uncompacting, history),
                await time_pydantic_call(capability, pydantic_history[:step]),
                measure_milliseconds(summarization.before_model, {"messages": history}, None),
                time_model_call(editing, history),
            )
            if not any(each.ladder.session(SESSION_NAME).last.sleep for each in adapters):
                rows.append(row)
    return [statistics.median(column) for column in zip(*rows[1:], strict=True)]


def convert_to_pydantic(message):
    if message.type == "ai":
        calls = [
            ai.ToolCallPart(tool_call["name"], tool_call["args"], tool_call["id"])
            for tool_call in message.tool_calls
        ]
        return ai.ModelResponse([ai.TextPart(message.content), *calls])
    if message.type == "tool":
        return ai.ModelRequest([ai.ToolReturnPart("tool", message.content, message.tool_call_id)])
    return ai.ModelRequest([ai.UserPromptPart(message.content)])


def main(data_directory):
    histories, rows = load_transcripts(data_directory).values(), []
    for message_count in (100, 1000, 10_000):
        messages = convert_to_messages(
            islice(
                cycle(message for history in histories for message in history[1:]), message_count
            )
        )
        with tempfile.TemporaryDirectory() as directory:
            times = asyncio.run(time_steps(messages, directory))
        rows.append((f"{message_count:,}", *(f"{ms:.2f} ms" for ms in times)))
    headings = (
        "LangChain, 128k window",
        "LangChain, nothing compacted",
        "Pydantic AI, 128k window",
    )
    return format_table(
        ("Messages", *headings, "SummarizationMiddleware", "ContextEditingMiddleware"), rows
    )


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
