"""Time and memory of each command, on small, large and Chinese input, up to ten million tokens."""

import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import cycle, islice, pairwise
from pathlib import Path

from common import format_table, list_reply_indexes, load_transcripts, parse_data_directory
from planted import CASES, generate_turn

from ctxladder.core.tokens import estimate_tokens

SIZES = (100_000, 1_000_000, 10_000_000)
SHORT_REPLY_COUNT = 4  # in each short conversation
QUESTION = "Which port does the billing service listen on? 计费服务监听哪个端口？"
# A child's peak memory starts from its parent's, so its parent must be small.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_process(*arguments, **environment):
    """Return the seconds and peak megabytes of a new Python process."""
    command = sys.executable, "-c", MEASURE_SCRIPT, sys.executable, *arguments
    report = subprocess.check_output(command, env=os.environ | environment).split()
    return float(report[0]), int(report[1]) // 1024


def measure_command(arguments, archive_directory):
    """Return the time and peak memory of a command, as a table cell."""
    seconds, megabytes = measure_process(
        "-m", "ctxladder", *arguments, CTXLADDER_ARCHIVE_DIRECTORY=archive_directory
    )
    return f"{seconds:.1f} s, {megabytes} MB"


def take_messages(messages, max_tokens):
    """Return about `max_tokens` tokens of `messages`, ending before an assistant message."""
    history, token_count = [], 0
    for message in messages:
        if token_count > max_tokens and message["role"] == "assistant":
            break
        history.append(message)
        token_count += estimate_tokens(json.dumps(message, ensure_ascii=False))
    return history


def generate_chinese_messages():
    rng = random.Random(0)
    for turn_index in range(10**9):
        yield from generate_turn(CASES["zh"], rng, turn_index)


def measure_commands(messages):
    with tempfile.TemporaryDirectory() as directory:
        history_path, session_option = Path(directory, "history.json"), ("--session", "s")
        history_path.write_text(json.dumps(messages))
        for arguments in (
            ("replay", history_path, "--window", "128k"),
            ("compact", history_path, "--window", "128k", *session_option),
            ("recall", QUESTION, *session_option),
            ("recall", QUESTION, *session_option),
            ("inspect", *session_option),
            ("export", *session_option),
            ("forget", "2", *session_option),
        ):
            yield measure_command(arguments, directory)


def generate_short_conversations(histories):
    """Yield consecutive pieces of `histories`, each after a request of its own."""
    pieces = (
        history[start:stop]
        for history in histories.values()
        for start, stop in pairwise(list_reply_indexes(history)[::SHORT_REPLY_COUNT])
    )
    for number, piece in enumerate(cycle(pieces)):
        yield [{"role": "user", "content": f"Continue with task {number}."}, *piece]


def measure_other_commands(histories, factor):
    """Yield the label and result of each command, on `factor` times the input in its label."""
    with tempfile.TemporaryDirectory() as directory:
        long_path, log_directory = Path(directory, "long.json"), Path(directory, "logs")
        messages = (message for history in histories.values() for message in history[1:])
        long_history = take_messages(messages, 100_000 * factor)
        long_path.write_text(json.dumps(long_history))
        log_directory.mkdir()
        conversations = islice(generate_short_conversations(histories), 100 * factor)
        for number, conversation in enumerate(conversations):
            (log_directory / f"{number}.json").write_text(json.dumps(conversation))
        window_option, session_option = ("--window", "128k"), ("--session", "s")
        for label, arguments in (
            ("`compare`, 100k tokens", ("compare", long_path, *window_option)),
            (
                "`compare`, 10 short conversations",
                ("compare", log_directory, "--recent", str(10 * factor), *window_option),
            ),
            ("`import`, 100 short conversations", ("import", log_directory)),
            ("`import`, the same again", ("import", log_directory)),
            ("`sessions`, of those", ("sessions",)),
            ("`forget --text`, a common word in those", ("forget", "--text", "function")),
            ("`forget --older-than`, all of those", ("forget", "--older-than", "0h")),
            ("`import`, 100k tokens", ("import", long_path)),
            ("", ("replay", long_path, *window_option, *session_option)),
            (
                "`forget`, a quarter of 100k replayed tokens",
                ("forget", f"1-{len(long_history) // 4}", *session_option),
            ),
        ):
            result = measure_command(arguments, directory)
            if label:
                yield label, result


def main(data_directory):
    histories, rows = load_transcripts(data_directory), []
    for label, source, sizes in (
        (
            "Coding",
            lambda: cycle(message for history in histories.values() for message in history[1:]),
            SIZES,
        ),
        ("Chinese", generate_chinese_messages, SIZES[:2]),
    ):
        rows += [(f"{label}, {n:,}", *measure_commands(take_messages(source(), n))) for n in sizes]
    headings = (
        "`replay`",
        "`compact`",
        "First `recall`",
        "`recall`",
        "`inspect`",
        "`export`",
        "`forget`",
    )
    largest_path = max(
        (data_directory / "transcripts").glob("*.json.gz"), key=lambda path: path.stat().st_size
    )
    process_rows = [
        (
            label,
            f"{1000 * min(measure_process(*arguments)[0] for _ in range(repeat_count)):,.0f} ms",
        )
        for label, arguments, repeat_count in (
            ("`python -c pass`", ("-c", "pass"), 9),
            ("`import ctxladder`", ("-c", "import ctxladder"), 9),
            ("`from ctxladder import Ladder`", ("-c", "from ctxladder import Ladder"), 9),
            ("`ctxladder --help`", ("-m", "ctxladder", "--help"), 9),
            (
                "`compare`, 400k tokens, 1M window",
                ("-m", "ctxladder", "compare", largest_path, "--window", "1m"),
                1,
            ),
            (
                "`compare`, 400k tokens, 32k window",
                ("-m", "ctxladder", "compare", largest_path, "--window", "32k"),
                1,
            ),
        )
    ]
    small, large = (dict(measure_other_commands(histories, factor)) for factor in (1, 10))
    other_rows = [(label, small[label], large[label]) for label in small]
    tables = (
        format_table(("Tokens", *headings), rows),
        format_table(("Command and input", "That input", "Ten times as much"), other_rows),
        format_table(("A fresh process", "Time"), process_rows),
    )
    return "\n\n".join(tables)


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
