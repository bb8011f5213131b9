"""The fault drills at full length. `--scale 0.05` runs a twentieth of them."""

import argparse
import logging
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from common import format_table

sys.path.append(str(Path(__file__).parents[1]))

from tests.integration.drills import fuzz, limits, storage, summarizers
from tests.integration.drills.state_machine import StateMachine


def _run_state_machine(seed, directory):
    return StateMachine(seed, directory).run_operations()


def _run_faulty_summarizer(seed, directory):
    counts = summarizers.run_faulty_summarizer(list(summarizers.FAULTY_REPLIES)[seed], directory)
    assert counts["calls"] <= 6
    return counts + Counter(kinds=1)


def _run_history_rewriting_client(_, directory):
    return summarizers.run_history_rewriting_client(directory) + Counter(runs=1)


def _read_oversized_file(seed, directory):
    _, seconds = limits.read_oversized_file(list(limits.OVERSIZED_FILE_WRITERS)[seed], directory)
    return Counter(files=1, seconds=seconds)


_REJECTED_TEMPLATE = "{rejected:,} refused in one line"
_CALLS_TEMPLATE = "{calls} calls in {requests:,} requests, with {compactions} compactions"
# Title, function, counter key, target count, and template of the last column.
DRILLS = [
    ("Killed", storage.kill_process, "kills", 200, "{in_a_compaction} in a step that compacts"),
    ("Full disk", storage.fill_disk, "disks", 50, "{refused} steps refused until it had space"),
    (
        "Damaged archive",
        storage.damage_file,
        "files",
        1000,
        "{detected:,} reported, the rest harmless",
    ),
    ("Read-only archive", lambda *_: storage.use_read_only(), "archives", 1, ""),
    ("Eight processes", storage.share_archive, "rounds", 10, "{requests:,} requests"),
    (
        "Bad summarizer",
        _run_faulty_summarizer,
        "kinds",
        len(summarizers.FAULTY_REPLIES),
        _CALLS_TEMPLATE,
    ),
    ("History rewritten at each step", _run_history_rewriting_client, "runs", 1, _CALLS_TEMPLATE),
    (
        "State machine",
        _run_state_machine,
        "conversations",
        10_000,
        "{requests:,} requests, {compactions:,} compactions",
    ),
    ("Fuzzed requests and logs", fuzz.fuzz_file, "inputs", 10_000, _REJECTED_TEMPLATE),
    ("Fuzzed Responses requests", fuzz.fuzz_responses_request, "inputs", 5000, _REJECTED_TEMPLATE),
    ("Fuzzed replies and streams", fuzz.fuzz_replies, "inputs", 20_000, ""),
    (
        "Past a limit",
        _read_oversized_file,
        "files",
        len(limits.OVERSIZED_FILE_WRITERS),
        "{seconds:.1f} CPU s in all",
    ),
]


def _run_drill(title, drill, unit, target_count, template):
    counts, failed_seeds, seed = Counter(), [], 0
    while counts[unit] + len(failed_seeds) < target_count:
        with tempfile.TemporaryDirectory() as directory:
            try:
                counts += drill(seed, directory)
            except Exception:
                print(f"{title}, seed {seed}:\n{traceback.format_exc()}", file=sys.stderr)
                failed_seeds.append(seed)
        seed += 1
    failures = f"{len(failed_seeds)}, first at seed {failed_seeds[0]}" if failed_seeds else 0
    unit_text = unit.removesuffix("s") if counts[unit] == 1 else unit
    return title, f"{counts[unit]:,} {unit_text}", failures, template.format_map(counts)


def main(_data_directory=None, scale=1.0, only=""):
    logging.getLogger("ctxladder").setLevel(logging.ERROR)
    rows = [
        _run_drill(title, drill, unit, max(1, round(count * scale)), template)
        for title, drill, unit, count, template in DRILLS
        if only.lower() in title.lower()
    ]
    return format_table(["Drill", "Passed", "Failed", "Seen"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="the fraction of each drill to run"
    )
    parser.add_argument("--only", default="", help="run the drills with this in their title")
    print(main(**vars(parser.parse_args())))
