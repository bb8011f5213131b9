"""Proxies that share an archive, on SQLite and on a private PostgreSQL server.

The upstream is scripted, on loopback. Needs the test extra, `cliffcompaction`, and PostgreSQL.
"""

import asyncio
import http.client
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, pairwise
from pathlib import Path

import httpx2
import msgspec
import proxy
import psutil
from common import format_table, list_reply_indexes, load_transcripts, parse_data_directory

from ctxladder import Ladder

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.conversations import generate_history, list_requests
from tests.support.postgres import PostgresServer
from tests.support.upstream import Upstream

SESSION_COUNT, MESSAGES_PER_SESSION = 2000, 10
LATENCY_MESSAGE_COUNT, LATENCY_CONVERSATION_COUNT = 1000, 4
TURN_STEP_COUNT, TURN_INTERVAL_SECONDS = 40, 0.1
USER_COUNT, REQUESTS_PER_USER_HOUR = 1000, 100
TURN_HEADINGS = (
    f"{TURN_STEP_COUNT + 1} requests, served in turn by",
    "Prefix breaks",
    "Summary calls",
)
LATENCY_HEADINGS = (
    f"Added latency at {LATENCY_MESSAGE_COUNT:,} messages",
    "Empty archive",
    "To SQLite's",
    "To cliffcompaction's",
    f"With {SESSION_COUNT:,} sessions",
    "To empty",
)
STREAM_HEADINGS = (
    f"{proxy.CONCURRENCY} streams over two proxies",
    "Requests",
    "Errors",
    "Mix-ups",
    "Compactions",
    "Proxy CPU per request",
    "Database CPU per request",
    "Archive per byte of history",
)


@contextmanager
def run_proxies(upstream_url, window, archives):
    """Yield the port and the pid of one proxy for each of `archives`, which are settings."""
    with ExitStack() as stack:
        servers = []
        for settings in archives:
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
            options = f"--upstream={upstream_url}", f"--window={window}", *flags, "--port"
            command = sys.executable, "-m", "ctxladder", "serve", *options
            servers.append(stack.enter_context(proxy.run_server(*command)))
        yield servers


def measure_turns(create_sqlite, create_postgres):
    requests = list_requests(generate_history(TURN_STEP_COUNT))
    for label, archives in {
        "One proxy": [create_sqlite()],
        "Two, with separate archives": [create_sqlite(), create_sqlite()],
        "Two, on one SQLite file": [create_sqlite()] * 2,
        "Two, on PostgreSQL": [create_postgres()] * 2,
    }.items():
        with Upstream() as upstream, run_proxies(upstream.url, 8000, archives) as servers:
            for (port, _), messages in zip(cycle(servers), requests):
                time_request(port, messages)
                time.sleep(TURN_INTERVAL_SECONDS)
            upstream.shutdown()
        sent = [call.body["messages"] for call in upstream.turns]
        break_count = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(sent))
        yield label, break_count, len(upstream.summaries)


def fill_archive(settings, histories):
    """Add `SESSION_COUNT` sessions whose messages are all distinct. Return `settings`."""
    with Ladder(window=128_000, **settings) as ladder:
        for number in range(SESSION_COUNT):
            messages = histories[number % len(histories)][1 : MESSAGES_PER_SESSION + 1]
            ladder.get_host_session(f"filler-{number}").sync_history(
                make_distinct(messages, number)
            )
    return settings


def time_request(port, messages):
    """Connect first, since a kept connection may expire while the other proxies are timed."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.connect()
        return proxy.post_messages(connection, messages)[0]


def measure_latency(histories, port, create_sqlite, create_postgres):
    archives = [create_sqlite(), create_postgres()]
    archives += [fill_archive(create(), histories) for create in (create_sqlite, create_postgres)]
    with (
        run_proxies(f"http://127.0.0.1:{port}", 128_000, archives) as servers,
        proxy.run_peer_proxy(port, 128_000) as peer,
    ):
        ports, times = [port, *(each for each, _ in (peer, *servers))], []
        for first_index in range(LATENCY_CONVERSATION_COUNT):
            requests = proxy.build_requests(histories, first_index, LATENCY_MESSAGE_COUNT)
            rows = [[time_request(each, messages) for each in ports] for messages in requests]
            times += rows[1:]  # the first request archives the whole history
    direct_ms, *medians = map(statistics.median, zip(*times, strict=True))
    peer_ms, *added = (median - direct_ms for median in medians)
    for label, empty_ms, full_ms in zip(
        ("SQLite", "PostgreSQL"), added[:2], added[2:], strict=True
    ):
        ratios = f"{empty_ms / added[0]:.2f}", f"{empty_ms / peer_ms:.2f}"
        yield label, f"{empty_ms:.1f} ms", *ratios, f"{full_ms:.1f} ms", f"{full_ms / empty_ms:.2f}"


class AlternatingClient:
    """Sends the requests of one conversation to each proxy in turn."""

    def __init__(self, client, ports):
        self._client, self._ports = client, cycle(ports)
        self.request_count = self.history_bytes = 0

    def post(self, route, content):
        self.request_count, self.history_bytes = self.request_count + 1, len(content)
        return self._client.post(f"http://127.0.0.1:{next(self._ports)}{route}", content=content)


def read_cpu_seconds(pid):
    """Include the children of the process, running or not."""
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))


def make_distinct(history, number):
    """Return `history` with texts that no other conversation has, so that none is a stored copy."""
    return [m | {"content": f"{number} {m['content']}"} for m in history]


async def measure_streams(histories, port, settings, database_pid):
    """Return the row of `STREAM_HEADINGS`, and a capacity estimate."""
    options = {"limits": httpx2.Limits(max_keepalive_connections=0), "timeout": 300}
    with run_proxies(f"http://127.0.0.1:{port}", 32_000, [settings] * 2) as servers:
        ports, pids = zip(*servers, strict=True)
        start_seconds = list(map(read_cpu_seconds, (database_pid, *pids)))
        async with httpx2.AsyncClient(headers=proxy.HEADERS, trust_env=False, **options) as client:
            clients = [
                AlternatingClient(client, ports[:: 1 if number % 2 else -1])
                for number in range(proxy.CONCURRENCY)
            ]
            conversations = (
                proxy.run_conversation(each, make_distinct(histories[n % len(histories)], n), n)
                for n, each in enumerate(clients)
            )
            results = await asyncio.gather(*conversations, return_exceptions=True)
            urls = (f"http://127.0.0.1:{each}/ctxladder/metrics" for each in ports)
            metrics = "".join([(await client.get(url)).text for url in urls])
        database_seconds = read_cpu_seconds(database_pid) - start_seconds[0]
        proxy_seconds = sum(map(read_cpu_seconds, pids)) - sum(start_seconds[1:])
    with Ladder(**settings) as ladder:
        size_ratio = ladder.store.measure_size() / sum(each.history_bytes for each in clients)
        mix_up_count = results.count(False) + abs(len(ladder.sessions()) - len(clients))
    request_count = sum(each.request_count for each in clients)
    error_count = sum(isinstance(result, Exception) for result in results)
    error_count += proxy.sum_metric(metrics, 'requests_total.*"failed"')
    costs = proxy_seconds / request_count, database_seconds / request_count
    counts = request_count, error_count, mix_up_count, proxy.sum_metric(metrics, "sleeps_total")
    row = "PostgreSQL", *counts, *(f"{cost * 1000:.1f} ms" for cost in costs), f"{size_ratio:.2f}"
    return row, format_capacity(histories, *costs, size_ratio)


def format_capacity(histories, proxy_seconds, database_seconds, size_ratio):
    step_count = sum(len(list_reply_indexes(history)) for history in histories)
    step_bytes = len(msgspec.json.encode(histories)) / step_count
    hourly_count = USER_COUNT * REQUESTS_PER_USER_HOUR
    rate = hourly_count / 3600
    return (
        f"An estimate, not a measurement: {USER_COUNT:,} users at {REQUESTS_PER_USER_HOUR} requests"
        f" an hour make {rate:.0f} a second. At those costs, that takes\n"
        f"{rate * proxy_seconds:.1f} CPU cores of proxies and {rate * database_seconds:.1f} of the"
        f" database. A step adds {step_bytes / 1000:.1f} KB of history on average, so the archive\n"
        f"grows by {hourly_count * step_bytes * size_ratio / 1e9:.2f} GB an hour."
    )


def main(data_directory):
    histories = list(load_transcripts(data_directory).values())
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(PostgresServer()) as server,
        proxy.run_mock_upstream() as (port, _),
    ):

        def create_sqlite():
            return {"archive_directory": tempfile.mkdtemp(dir=directory)}

        def create_postgres():
            return {"archive_url": server.create_database()}

        factories = create_sqlite, create_postgres
        turns = format_table(TURN_HEADINGS, measure_turns(*factories))
        latency = format_table(LATENCY_HEADINGS, measure_latency(histories, port, *factories))
        row, capacity = asyncio.run(
            measure_streams(histories, port, create_postgres(), server.process.pid)
        )
    return "\n\n".join([turns, latency, format_table(STREAM_HEADINGS, [row]), capacity])


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
