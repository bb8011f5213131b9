"""Thousands of steps in the real dsh and through the proxy, with periodic kills and restarts."""

import http.client
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import proxy
import psutil
from common import format_table
from plugin import measure_gaps

sys.path.append(str(Path(__file__).parents[1]))
from deepseek_harness.errors import HarnessError

from tests.support.dsh.home import Home

STEP_COUNT, STEPS_PER_RUN, STEPS_PER_TURN = 5000, 250, 25
PAUSE_SECONDS = 3  # after each restart, to simulate a model's latency
HEADINGS = (
    "Steps",
    "Median step",
    "With no proxy",
    "Python's CPU a step",
    "Longest step",
    "Restart",
    "Python's memory",
    "Largest request",
    "Facts recalled",
)


@dataclass
class ProcessRun:
    """Measurements of one process, from its start until it is killed."""

    restart_ms: float = 0  # of the first request
    step_ms: list = field(default_factory=list)
    direct_ms: list = field(default_factory=list)  # the same requests, without the proxy
    request_tokens: list = field(default_factory=list)
    cpu_ms: list = field(default_factory=list)  # Python's CPU time at the end of each turn
    memory_bytes: int = 0

    def time_restart(self, send):
        start_time = time.perf_counter()
        send()
        self.restart_ms = 1000 * (time.perf_counter() - start_time)
        send()
        time.sleep(PAUSE_SECONDS)

    def end_turn(self, process):
        self.cpu_ms.append(1000 * sum(process.cpu_times()[:2]))
        self.memory_bytes = process.memory_info().rss

    @property
    def cpu_ms_per_step(self):
        return (self.cpu_ms[-1] - self.cpu_ms[0]) / (len(self.cpu_ms) - 1) / STEPS_PER_TURN


def make_fact(fact_number):
    """Return a statement, a question about it, and the expected answer."""
    answer = f"{random.Random(fact_number).randrange(16**8):08x}"
    return (
        f"The seal of crate {fact_number} is {answer}.",
        f"What is the seal of crate {fact_number}?",
        answer,
    )


def summarize_runs(runs):
    group_size = max(1, len(runs) // 5)
    for start in range(0, len(runs), group_size):
        group = runs[start : start + group_size]
        step_ms = [ms for run in group for ms in run.step_ms]
        direct_ms = [ms for run in group for ms in run.direct_ms]
        yield [
            f"{start * STEPS_PER_RUN + 1:,} to {(start + group_size) * STEPS_PER_RUN:,}",
            f"{statistics.median(step_ms):.1f} ms",
            f"{statistics.median(direct_ms):.1f} ms" if direct_ms else "",
            f"{statistics.mean(run.cpu_ms_per_step for run in group):.1f} ms",
            f"{max(step_ms):,.0f} ms",
            f"{max(run.restart_ms for run in group):,.0f} ms",
            f"{max(run.memory_bytes for run in group) >> 20} MB",
            f"{max(max(run.request_tokens) for run in group):,}",
            "",
        ]


def soak_dsh(directory, step_count):
    """Each run ends by killing dsh at a random time during an extra turn."""
    home, rng, runs, fact_index = Home(directory), random.Random(0), [], 0
    home.install()
    model = home.model
    model.count = lambda text: len(text) // 3
    for first_step in range(0, step_count, STEPS_PER_RUN):
        runs.append(run := ProcessRun())
        with home.host() as host:
            if first_step:
                run.time_restart(partial(host.resume().say, "Go on."))
                model.requests.clear()
            for fact_index in range(
                first_step // STEPS_PER_TURN, (first_step + STEPS_PER_RUN) // STEPS_PER_TURN
            ):
                home.script_reads(STEPS_PER_TURN - 1, lines=10)
                host.say(make_fact(fact_index)[0])
                run.end_turn(psutil.Process(home.children()[0]))
            run.step_ms = [gap for gap, _ in measure_gaps(model.steps)]
            run.request_tokens = list(map(model.tokens, model.steps))
            home.script_reads(100, lines=10)
            threading.Timer(rng.uniform(0.1, 0.8), psutil.Process(home.remote("pid")).kill).start()
            with suppress(HarnessError):
                host.say("Read on.")
        model.script.clear()
        model.requests.clear()
    with home.host() as host:
        host.resume()
        hit_count = sum(
            answer in host.say(question).text
            for _, question, answer in map(make_fact, range(fact_index + 1))
        )
    rows = list(summarize_runs(runs))
    rows[-1][-1] = f"{hit_count} of {fact_index + 1}"
    return rows


def make_tool_step(step):
    function = {"name": "read", "arguments": json.dumps({"file_path": f"note{step}.txt"})}
    call = {"id": f"c{step}", "type": "function", "function": function}
    lines = (f"note {step} line {n}: service-{step}-{n} is up." for n in range(15))
    return (
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "\n".join(lines)},
    )


def soak_proxy(directory, step_count, upstream_port):
    """The client resends its whole history. Each run ends by killing the proxy."""
    messages = []
    runs = []
    direct_connection = http.client.HTTPConnection("127.0.0.1", upstream_port)
    command = sys.executable, "-m", "ctxladder", "serve", "--archive-directory", directory
    command += "--upstream", f"http://127.0.0.1:{upstream_port}", "--window", "32768", "--port"

    def send_messages(connection, *new_messages):
        messages.extend(new_messages)
        elapsed, sent = proxy.post_messages(connection, messages, "?echo")
        return elapsed, json.dumps(json.loads(sent)["messages"])

    def make_user_turn(text):
        reply = [{"role": "assistant", "content": "Done."}] if messages else []
        return *reply, {"role": "user", "content": text}

    for first_step in range(0, step_count, STEPS_PER_RUN):
        runs.append(run := ProcessRun())
        with proxy.run_server(*command) as (port, pid):
            connection, process = http.client.HTTPConnection("127.0.0.1", port), psutil.Process(pid)
            if first_step:
                run.time_restart(partial(send_messages, connection))
            for step in range(first_step, first_step + STEPS_PER_RUN):
                new_messages = (
                    make_tool_step(step)
                    if step % STEPS_PER_TURN
                    else make_user_turn(make_fact(step)[0])
                )
                elapsed, sent = send_messages(connection, *new_messages)
                run.step_ms.append(elapsed)
                run.direct_ms.append(proxy.post_messages(direct_connection, messages)[0])
                run.request_tokens.append(len(sent) // 3)
                if (step + 1) % STEPS_PER_TURN == 0:
                    run.end_turn(process)
            process.kill()
    with proxy.run_server(*command) as (port, _):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        facts = range(0, step_count, STEPS_PER_TURN)
        hit_count = sum(
            answer in send_messages(connection, *make_user_turn(question))[1]
            for _, question, answer in map(make_fact, facts)
        )
    rows = list(summarize_runs(runs))
    rows[-1][-1] = f"{hit_count} of {len(facts)}"
    return rows


def main(_data_directory=None, step_count=STEP_COUNT):
    with (
        tempfile.TemporaryDirectory() as directory,
        proxy.run_mock_upstream() as (upstream_port, _),
    ):
        rows_by_host = {
            "dsh": soak_dsh(f"{directory}/dsh", step_count),
            "Proxy": soak_proxy(f"{directory}/proxy", step_count, upstream_port),
        }
    return format_table(
        ("Host", *HEADINGS), ([host, *row] for host, rows in rows_by_host.items() for row in rows)
    )


if __name__ == "__main__":
    print(main(step_count=int(sys.argv[1]) if sys.argv[1:] else STEP_COUNT))
