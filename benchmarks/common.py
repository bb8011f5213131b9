"""Shared benchmark helpers: loading the external data, timing, and Markdown tables."""

import argparse
import gzip
import json
import runpy
import tempfile
import time
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

from ctxladder import Ladder
from ctxladder.core.text import RECALL_TAG
from ctxladder.replay.recording import read_recording
from ctxladder.replay.replayer import Replayer, SummaryRecorder


def parse_data_directory(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the data directory; see docs/figures.md")
    return parser.parse_args().data


def load_script(path):
    """Load a scoring script from the data directory."""
    return SimpleNamespace(**runpy.run_path(str(path)))


def load_transcripts(data_directory):
    paths = sorted((data_directory / "transcripts").glob("*.json.gz"))
    return {
        path.name.split(".")[0]: json.loads(gzip.decompress(path.read_bytes()))["messages"]
        for path in paths
    }


def list_reply_indexes(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def get_recall_note(request):
    """Return the recall note that is appended to the last message of `request`, or ""."""
    _, tag, text = request[-1]["content"].partition(RECALL_TAG)
    return tag + text


@contextmanager
def open_temporary_session(**settings):
    """Yield a session whose archive is in a temporary directory."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Ladder(archive_directory=directory, **settings) as ladder,
    ):
        yield ladder.session("benchmark")


def replay_requests(messages, summarizer=None, **settings):
    """Yield every request of a replay of `messages`, in the scorer's format."""
    recorder = summarizer and SummaryRecorder(summarizer)
    with open_temporary_session(summarizer=recorder, **settings) as session:
        replayer = Replayer(read_recording({"messages": messages}))
        yield from chain.from_iterable(replayer.run_steps(session, recorder))


def measure_milliseconds(function, *arguments, **keywords):
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return (time.perf_counter() - start_time) * 1000


def format_table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)
