"""The time that the dsh plugin adds to a step and to a restart: the real dsh, with a mock model."""

import argparse
import shutil
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from common import format_table, measure_milliseconds
from plugin import measure_gaps
from soak import STEP_COUNT, STEPS_PER_TURN, make_fact

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.dsh.home import FALLBACK_NOTICE, Home

MESSAGE_COUNT = 1000
WARM_UP_STEPS, MEASURED_STEPS, STEPS_PER_SAMPLE_TURN = 25, 150, 10
PROCESS_PAIR_COUNT, RESTART_COUNT = 3, 5


def create_home(directory, characters_per_token):
    home = Home(directory)
    home.model.count = lambda text: len(text) // characters_per_token
    home.model.count_cached_tokens = lambda _: 0  # it is slow, and no figure here depends on it
    return home


def copy_sessions(source_home, directory, has_plugin):
    """Return a new home with the sessions and the working directory of `source_home`."""
    home = create_home(directory, 4)
    home.work, home.file_count = source_home.work, source_home.file_count
    if has_plugin:
        home.install()
    shutil.copytree(source_home.dsh / "sessions", home.dsh / "sessions")
    return home


def run_sample_turn(host, step_count):
    """Return the milliseconds from each tool call of a turn to the next request."""
    host.model.requests.clear()
    host.work(step_count, lines=5)
    assert FALLBACK_NOTICE not in host.errors
    return [gap for gap, _ in measure_gaps(host.model.steps)]


def measure_step_times(directory):
    """Return the median step with and without the plugin.

    Both continue copies of one session in alternating turns, so a change of load affects both.
    """
    source_home, gaps_by_variant = create_home(directory / "source", 4), ([], [])
    with source_home.host("vast") as host:
        for _ in range(MESSAGE_COUNT // 2 // WARM_UP_STEPS - 1):
            run_sample_turn(host, WARM_UP_STEPS - 1)
    for pair_index in range(PROCESS_PAIR_COUNT):
        with ExitStack() as stack:
            hosts = []
            for has_plugin in (True, False):
                home_directory = directory / f"{pair_index}-{has_plugin}"
                home = copy_sessions(source_home, home_directory, has_plugin)
                hosts.append(stack.enter_context(home.host("vast")).resume())
                run_sample_turn(hosts[-1], WARM_UP_STEPS - 1)
            for _ in range(MEASURED_STEPS // STEPS_PER_SAMPLE_TURN):
                for host, gaps in zip(hosts, gaps_by_variant, strict=True):
                    gaps += run_sample_turn(host, STEPS_PER_SAMPLE_TURN)
    return map(statistics.median, gaps_by_variant)


def measure_first_turn(home):
    with home.host() as host:
        elapsed_ms = measure_milliseconds(host.resume().say, "Go on.")
        assert FALLBACK_NOTICE not in host.errors
    return elapsed_ms


def measure_restart_times(directory):
    """Return the median first turn after a restart, with and without the plugin, as `soak` does."""
    home = create_home(directory / "plugin", 3)
    home.install()
    with home.host() as host:
        for fact_index in range(STEP_COUNT // STEPS_PER_TURN):
            home.model.requests.clear()
            home.script_reads(STEPS_PER_TURN - 1, lines=10)
            host.say(make_fact(fact_index)[0])
    homes = home, copy_sessions(home, directory / "stock", has_plugin=False)
    times = [list(map(measure_first_turn, homes)) for _ in range(RESTART_COUNT)]
    return map(statistics.median, zip(*times, strict=True))


MEASUREMENTS = {
    "step": (f"A whole step at {MESSAGE_COUNT:,} messages", measure_step_times),
    "restart": (f"The first turn after a restart at step {STEP_COUNT:,}", measure_restart_times),
}


def main(_data_directory=None, names=MEASUREMENTS):
    rows = []
    for label, measure_times in map(MEASUREMENTS.get, names):
        with tempfile.TemporaryDirectory() as directory:
            plugin_ms, stock_ms = measure_times(Path(directory))
        added_ms = plugin_ms - stock_ms
        rows.append([label, *(f"{ms:,.1f} ms" for ms in (plugin_ms, stock_ms, added_ms))])
    return format_table(["", "ctxladder", "Stock dsh", "Added"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=MEASUREMENTS, help="by default, both")
    selected_name = parser.parse_args().name
    print(main(names=[selected_name] if selected_name else MEASUREMENTS))
