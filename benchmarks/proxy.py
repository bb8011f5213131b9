"""The proxy: latency compared with cliffcompaction, 200 concurrent streams, and retention.

The upstream is scripted, on loopback. Needs the proxy extra and `cliffcompaction`, and Linux.
"""

import asyncio
import http.client
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import httpx2
import msgspec
from common import (
    format_table,
    list_reply_indexes,
    load_script,
    load_transcripts,
    open_temporary_session,
    parse_data_directory,
)

ROUTE = "/v1/chat/completions"
HEADERS = {"content-type": "application/json", "authorization": "Bearer benchmark"}
STEP_COUNT = 21
CONCURRENCY, BATCH_COUNT, TURN_COUNT, REPLIES_PER_TURN = 200, 4, 3, 16
STREAM_CHUNKS, CHUNK_SECONDS = 20, 0.1
LATENCY_HEADINGS = (
    "Messages",
    "Request",
    "No proxy",
    "ctxladder adds",
    "cliffcompaction adds",
    "Ratio",
)
CONCURRENCY_HEADINGS = (
    f"Conversations, {CONCURRENCY} at a time",
    "Errors",
    "Mix-ups",
    "Compactions so far",
    "Memory",
    "Peak memory",
)
RETENTION_HEADINGS = (
    "Through",
    "Window",
    "User's text",
    "Cost A",
    "Cost B",
    "Over, invalid or missing",
)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_server(*command):
    """Run `command` with a free port as its last argument. Yield the port and the pid."""
    port = find_free_port()
    with subprocess.Popen([*command, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while is_starting(process, port):
                time.sleep(0.1)
            yield port, process.pid
        finally:
            process.terminate()


def is_starting(process, port):
    assert process.poll() is None, f"{process.args} has exited"
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def run_mock_upstream():
    benchmark_directory = str(Path(__file__).parent)
    uvicorn_options = "--log-level", "error", "--lifespan", "off", "--timeout-keep-alive", "600"
    return run_server(
        sys.executable,
        "-m",
        "uvicorn",
        "--app-dir",
        benchmark_directory,
        *uvicorn_options,
        "proxy:serve_upstream",
        "--port",
    )


@contextmanager
def run_ladder_proxy(upstream_port, window, *flags):
    with tempfile.TemporaryDirectory() as directory:
        command = sys.executable, "-m", "ctxladder", "serve", "--archive-directory", directory
        options = "--upstream", f"http://127.0.0.1:{upstream_port}", "--window", str(window), *flags
        with run_server(*command, *options, "--port") as server:
            yield server


def run_peer_proxy(upstream_port, window):
    executable = str(Path(sys.executable).with_name("cliff"))
    options = (
        "--openai-upstream",
        f"http://127.0.0.1:{upstream_port}",
        "--threshold",
        str(window * 4 // 5),
    )
    return run_server(executable, "serve", *options, "--port")


async def serve_upstream(scope, receive, send):
    """An ASGI app that echoes the request, streams its markers, or returns a summary."""
    chunks = [await receive()]
    while chunks[-1].get("more_body"):
        chunks.append(await receive())
    body, query = b"".join(chunk["body"] for chunk in chunks), scope["query_string"]
    is_summary = b"Pause the work." in body[-4000:]
    is_stream = query == b"stream" and not is_summary
    content_type = b"text/event-stream" if is_stream else b"application/json"
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-type", content_type)]}
    )
    markers = (
        " ".join(sorted(set(re.findall(r"mark_\d+_", body.decode())))) if query == b"stream" else ""
    )
    for _ in range(STREAM_CHUNKS if is_stream else 0):
        event = (
            b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": markers}}]}).encode()
        )
        await send({"type": "http.response.body", "body": event, "more_body": True})
        await asyncio.sleep(CHUNK_SECONDS)
    message = {"content": f"Goal: carry on\nProgress: some\n- work was done {markers}"}
    response_body = (
        body if query == b"echo" else json.dumps({"choices": [{"message": message}]}).encode()
    )
    await send(
        {"type": "http.response.body", "body": b"data: [DONE]\n\n" if is_stream else response_body}
    )


def post_messages(connection, messages, query=""):
    """Return the elapsed milliseconds and the response body."""
    body = msgspec.json.encode({"model": "m", "messages": messages})
    start_time = time.perf_counter()
    connection.request("POST", ROUTE + query, body, HEADERS)
    response = connection.getresponse()
    response_body = response.read()
    assert response.status == 200, response_body
    return (time.perf_counter() - start_time) * 1000, response_body


def build_requests(histories, first_index, count):
    """Return requests of about `count` messages, concatenating from `histories[first_index]`."""
    message_cycle = cycle(
        message
        for history in histories[first_index:] + histories[:first_index]
        for message in history[1:]
    )
    messages = list(islice(message_cycle, 2 * count))
    step_indexes = sorted(list_reply_indexes(messages), key=lambda step: abs(step - count))[
        :STEP_COUNT
    ]
    return [messages[:step] for step in sorted(step_indexes)]


def time_steps(ports, requests):
    """Time each request on every port. The first request is a warm-up, and is not counted."""
    for port in ports:
        post_messages(http.client.HTTPConnection("127.0.0.1", port), requests[0])
    connections = [http.client.HTTPConnection("127.0.0.1", port) for port in ports]
    return [
        [post_messages(connection, messages)[0] for connection in connections]
        for messages in requests[1:]
    ]


def measure_latency(histories, port):
    for message_count, conversation_count in ((100, len(histories)), (1000, 4), (10_000, 1)):
        times, sizes = [], []
        with (
            run_ladder_proxy(port, 128_000) as (ladder_port, _),
            run_peer_proxy(port, 128_000) as (peer_port, _),
        ):
            for first_index in range(conversation_count):
                requests = build_requests(histories, first_index, message_count)
                times += time_steps((port, ladder_port, peer_port), requests)
                sizes.append(len(msgspec.json.encode(requests[STEP_COUNT // 2])) / 1e6)
        direct_ms, ladder_ms, peer_ms = map(statistics.median, zip(*times, strict=True))
        cells = (f"{ms:.1f} ms" for ms in (direct_ms, ladder_ms - direct_ms, peer_ms - direct_ms))
        ratio = max(0, ladder_ms - direct_ms) / (peer_ms - direct_ms)
        yield f"{message_count:,}", f"{statistics.median(sizes):.1f} MB", *cells, f"{ratio:.2f}"


async def run_conversation(client, history, conversation_index):
    """Return whether all replies were complete and had only this conversation's marker."""
    marker = f"mark_{conversation_index}_"
    # All conversations share this prefix and the API key.
    messages = [{"role": "user", "content": "Begin."}, {"role": "assistant", "content": "Ready."}]
    messages += [{"role": "user", "content": f"This is {marker}"}, *history[1:]]
    for step in list_reply_indexes(messages)[REPLIES_PER_TURN::REPLIES_PER_TURN][:TURN_COUNT]:
        body = msgspec.json.encode({"model": "m", "stream": True, "messages": messages[:step]})
        response = (await client.post(f"{ROUTE}?stream", content=body)).raise_for_status()
        if re.findall(r"mark_\d+_", response.text) != [marker] * STREAM_CHUNKS:
            return False
    return True


def read_memory_megabytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


async def measure_concurrency(histories, port):
    rows = []
    with run_ladder_proxy(port, 32_000) as (ladder_port, pid):
        options = {"limits": httpx2.Limits(max_keepalive_connections=0), "timeout": 300}
        url = f"http://127.0.0.1:{ladder_port}"
        async with httpx2.AsyncClient(base_url=url, headers=HEADERS, **options) as client:
            for batch_index in range(BATCH_COUNT):
                indexes = range(batch_index * CONCURRENCY, (batch_index + 1) * CONCURRENCY)
                conversations = (
                    run_conversation(client, histories[n % len(histories)], n) for n in indexes
                )
                results = await asyncio.gather(*conversations, return_exceptions=True)
                metrics = (await client.get("/ctxladder/metrics")).text
                errors = sum(isinstance(result, Exception) for result in results)
                errors += sum_metric(metrics, 'requests_total.*"failed"')
                memory = (f"{read_memory_megabytes(pid, field)} MB" for field in ("VmRSS", "VmHWM"))
                compaction_count = sum_metric(metrics, "sleeps_total")
                rows.append((indexes.stop, errors, results.count(False), compaction_count, *memory))
    return rows


def sum_metric(metrics, name):
    return round(sum(map(float, re.findall(rf"(?m)^ctxladder_{name}.* (\S+)$", metrics))))


def replay_through_library(messages, window):
    with open_temporary_session(window=window) as session:
        yield from (
            (step, session.prepare(messages[:step])) for step in list_reply_indexes(messages)
        )


def replay_through_proxy(messages, port):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for step in list_reply_indexes(messages):
        yield step, json.loads(post_messages(connection, messages[:step], "?echo")[1])["messages"]


def measure_retention(histories, port, scorer, window=32_000):
    full_history_scores = scorer.report(
        [scorer.score(messages, scorer.full_history(messages), 1) for messages in histories]
    )
    with run_ladder_proxy(port, window, "--no-model-summaries") as (ladder_port, _):
        hosts = (
            ("Library", replay_through_library, window),
            ("Proxy", replay_through_proxy, ladder_port),
        )
        for label, replay, argument in hosts:
            logs = (
                (
                    {"step": n, "purpose": "agent", "messages": sent}
                    for n, sent in replay(messages, argument)
                )
                for messages in histories
            )
            scores = scorer.report(
                [
                    scorer.score(messages, log, window)
                    for messages, log in zip(histories, logs, strict=True)
                ]
            )
            costs = (
                f"{scores[price_key] / full_history_scores[price_key]:.3f}"
                for price_key in ("cost_a", "cost_b")
            )
            faults = scores["over"] + scores["invalid"] + scores["missing"]
            yield (
                label,
                f"{window:,}",
                f"{scores['user']:.1%}",
                *costs,
                faults,
            )


def main(data_directory):
    histories = list(load_transcripts(data_directory).values())
    with run_mock_upstream() as (port, _):
        tables = (
            format_table(LATENCY_HEADINGS, measure_latency(histories, port)),
            format_table(CONCURRENCY_HEADINGS, asyncio.run(measure_concurrency(histories, port))),
            format_table(
                RETENTION_HEADINGS,
                measure_retention(histories, port, load_script(data_directory / "yardstick.py")),
            ),
        )
    return "\n\n".join(tables)


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
