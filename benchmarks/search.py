"""Search over 2,000 sessions, and the delay that a huge request causes for another client."""

import http.client
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle, groupby, islice

from common import (
    format_table,
    load_script,
    load_transcripts,
    measure_milliseconds,
    parse_data_directory,
)
from proxy import HEADERS, ROUTE, run_ladder_proxy, run_mock_upstream

from ctxladder import Ladder
from ctxladder.api.catalog import SessionFilter

SESSION_COUNT, CODING_SESSION_LENGTH = 2000, 30
CODING_QUERY_COUNT, CODING_QUERY_WORDS = 100, 12
LOG_LINE_COUNT = 200_000
SMALL_REQUEST_INTERVAL_SECONDS = 0.02


def archive_sessions(ladder, conversations, coding_messages):
    """Archive each day of each conversation as a session, and fill up with coding sessions."""
    session_count = 0
    for conversation in conversations:
        for _, messages in groupby(conversation["messages"], lambda message: message["time"][:10]):
            ladder.session(f"chat-{session_count}", conversation["id"]).remember(list(messages))
            session_count += 1
    source = cycle(coding_messages)
    for index in range(session_count, SESSION_COUNT):
        messages = [{"role": "user", "content": f"Task {index}."}]
        messages += islice(source, CODING_SESSION_LENGTH - 1)
        ladder.session(f"code-{index}", f"developer-{index % 50}").remember(messages)


def recall_text(ladder, query, owner=None):
    catalog, session_filter = ladder.store.catalog, SessionFilter(owners=owner and [owner])
    hits = catalog.search_sessions(query, session_filter, ladder.settings.recall_max_bytes)
    return catalog.format_recall(query, hits)


def measure_questions(ladder, scorer, conversations, has_owner):
    times, hits = [], []
    for conversation in conversations:
        texts, owner = [], conversation["id"] if has_owner else None
        for question in conversation["questions"]:
            start_time = time.perf_counter()
            texts.append(recall_text(ladder, question["question"], owner))
            times.append(1000 * (time.perf_counter() - start_time))
        hits += [score.hit for score in scorer.score_conversation(conversation, texts)]
    return f"{statistics.fmean(hits):.1%}", *format_quantiles(times)


def format_quantiles(times):
    quantiles = statistics.quantiles(times, n=20)
    return f"{quantiles[9]:.0f} ms", f"{quantiles[18]:.0f} ms"


def measure_search(data_directory):
    scorer = load_script(data_directory / "recall" / "score.py")
    path = data_directory / "recall" / "longmemeval_pooled.jsonl.gz"
    conversations = list(scorer.read_jsonl(path))
    coding_messages = [
        message for history in load_transcripts(data_directory).values() for message in history[1:]
    ]
    replies = [
        " ".join(words[:CODING_QUERY_WORDS])
        for message in coding_messages
        if message["role"] == "assistant" and (words := str(message["content"] or "").split())
    ]
    with tempfile.TemporaryDirectory() as directory:
        with Ladder(archive_directory=directory) as ladder:
            archive_sessions(ladder, conversations, coding_messages)
        with Ladder(archive_directory=directory) as ladder:
            queries = random.Random(0).sample(replies, CODING_QUERY_COUNT)
            times = [measure_milliseconds(recall_text, ladder, query) for query in queries]
            rows = [
                (label, *measure_questions(ladder, scorer, conversations, has_owner))
                for label, has_owner in (("Chat questions", False), ("With `--owner`", True))
            ]
            rows.append(("Sentences of the coding sessions", "", *format_quantiles(times)))
            heading = f"{SESSION_COUNT:,} sessions, {ladder.store.measure_size() >> 20} MiB"
    return format_table((heading, "All evidence found", "Median", "p95"), rows)


def encode_request(*messages):
    return json.dumps({"model": "m", "messages": messages}).encode()


def post_request(port, body, key):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", ROUTE, body, HEADERS | {"authorization": f"Bearer {key}"})
    with connection.getresponse() as response:
        assert response.status == 200, response.read()
        response.read()


def generate_log_requests():
    """Return a request that ends with a huge log, and one with a question, which indexes it."""
    rng = random.Random(1)
    log = "\n".join(
        f"10:{index % 60:02} INFO worker-{index % 16} request id={rng.getrandbits(48):x}"
        f" path=/api/v1/orders/{index} status=200 ms={rng.randrange(900)}"
        for index in range(LOG_LINE_COUNT)
    )
    call = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "Read the log."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": log},
        {"role": "assistant", "content": "I read it."},
        {"role": "user", "content": "Which request failed?"},
    ]
    return encode_request(*history[:3]), encode_request(*history)


def measure_interference():
    bodies = (encode_request({"role": "user", "content": f"Question {n}"}) for n in count())
    rows, large_bodies = [], generate_log_requests()
    with (
        run_mock_upstream() as (upstream_port, _),
        run_ladder_proxy(upstream_port, 32_000) as (port, _),
        ThreadPoolExecutor(1) as executor,
    ):
        post_request(port, next(bodies), "large")
        idle_times = [
            measure_milliseconds(post_request, port, next(bodies), "small") for _ in range(21)
        ]
        for label, body in zip(("Archived", "Indexed"), large_bodies, strict=True):
            large_request = executor.submit(measure_milliseconds, post_request, port, body, "large")
            delays = []
            while len(delays) < 2 or not large_request.done():
                duration = measure_milliseconds(post_request, port, next(bodies), "small")
                delays.append(duration - statistics.median(idle_times))
                time.sleep(SMALL_REQUEST_INTERVAL_SECONDS)
            figures = large_request.result(), statistics.median(delays), max(delays)
            rows.append((label, *(f"{figure:,.0f} ms" for figure in figures)))
    headings = "Its request", "Added to another key's, median", "At most"
    return format_table((f"A log of {LOG_LINE_COUNT:,} lines", *headings), rows)


def main(data_directory):
    return f"{measure_search(data_directory)}\n\n{measure_interference()}"


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
