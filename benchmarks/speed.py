"""Latency of a warm step, of LangChain's check, and of a compaction. Needs `langchain`."""

import gc
import json
import statistics
from itertools import accumulate, cycle, islice
from pathlib import Path

from common import (
    format_table,
    list_reply_indexes,
    load_transcripts,
    measure_milliseconds,
    open_temporary_session,
    parse_data_directory,
)
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models.fake_chat_models import FakeListChatModel
from langchain_core.messages import convert_to_messages

from ctxladder.core.tokens import estimate_tokens

STEP_COUNT = 40
SPAN_TOKENS = 100_000


def join_histories(histories, message_count):
    """Concatenate `histories`, repeating them to reach `message_count` messages."""
    return list(
        islice(cycle(message for history in histories for message in history[1:]), message_count)
    )


def time_warm_step(messages, reparse=False, **settings):
    """Return the median ms of the steps that archive new messages without compacting."""
    times = []
    with open_temporary_session(**settings) as session:
        for step in list_reply_indexes(messages)[-STEP_COUNT:]:
            history = json.loads(json.dumps(messages[:step])) if reparse else messages[:step]
            elapsed = measure_milliseconds(session.prepare, history)
            times += [] if session.last.sleep else [elapsed]
    return statistics.median(times[1:])


def time_langchain_check(messages):
    middleware = SummarizationMiddleware(
        FakeListChatModel(responses=[""]), trigger=("tokens", 10**9)
    )
    state = {"messages": convert_to_messages(messages)}
    return statistics.median(
        measure_milliseconds(middleware.before_model, state, None) for _ in range(9)
    )


def time_compaction(messages):
    """Return the ms to compact about SPAN_TOKENS tokens, or None if `messages` has fewer."""
    cumulative_tokens = list(
        accumulate(estimate_tokens(json.dumps(message, ensure_ascii=False)) for message in messages)
    )
    with open_temporary_session(window=1_000_000) as session:
        for step in (
            index
            for index in list_reply_indexes(messages)
            if cumulative_tokens[index] > SPAN_TOKENS
        ):
            session.prepare(messages[:step])
            if session.last.tokens > SPAN_TOKENS + session.last.budget.tail_tokens:
                gc.collect()  # so that the benchmark's own garbage is not timed
                return measure_milliseconds(session.prepare, messages[:step], compact=True)
    return None


def main(data_directory: Path) -> str:
    histories, rows = load_transcripts(data_directory), []
    for message_count in (100, 1000, 10_000):
        messages = join_histories(histories.values(), message_count)
        times = [
            time_warm_step(messages, window=128_000),
            time_warm_step(messages, window=128_000, reparse=True),
            time_warm_step(messages, window=10**9),
            time_warm_step(messages, mode="economy", model="deepseek-flash"),
            time_langchain_check(messages),
        ]
        rows.append((f"{message_count:,}", *(f"{ms:.2f} ms" for ms in times)))
    headings = (
        "Warm step, 128k window",
        "History parsed afresh",
        "Nothing compacted",
        "Economy mode",
    )
    times = list(filter(None, map(time_compaction, histories.values())))
    return (
        f"{format_table(('Messages', *headings, 'LangChain, check alone'), rows)}\n\n"
        f"A compaction: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms."
    )


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
