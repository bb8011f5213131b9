"""The question test, with scripted replies. This checks the harness, not any policy."""

import gzip
import importlib
import json
import re
from pathlib import Path

import pytest

from ctxladder.core.errors import SummaryError
from ctxladder.replay.baselines import DshStockPolicy
from ctxladder.replay.recording import read_recording
from tests.support.provider import build_reply, extract_text, serve_provider

SUMMARY = "Goal: write the report\nProgress: some sources are read"
QUESTION = "In which currency must costs be reported?"


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("questions")


@pytest.fixture
def run_command(benchmark, tmp_path):
    """Also writes a data directory, in which `short` is the start of the research story."""
    messages, questions = benchmark.generate_story("research")
    for name in ("transcripts", "questions"):
        (tmp_path / name).mkdir()
    transcript = json.dumps({"messages": messages[:55]}).encode()
    (tmp_path / "transcripts" / "short.json.gz").write_bytes(gzip.compress(transcript))
    (tmp_path / "questions" / "short.json").write_text(json.dumps(questions))
    return lambda name, *arguments: benchmark.run_command([name, str(tmp_path), *arguments])


@pytest.fixture
def create_run(run_command, tmp_path):
    options = "--transcripts", "short", "--window", "10000", "--policies"
    return lambda *policies: run_command("init", str(tmp_path), *options, *policies)


def reply_to_request(text):
    """Only a reader that has recall notes answers, and the grader accepts any answer."""
    if "Reference:" in text:
        grades = re.sub(r"(?m)^([A-Z]): UNKNOWN$", r"\1=wrong", text.partition("\n\n[1]")[2])
        return "[1]" + re.sub(r"(?m)^([A-Z]): .*$", r"\1=right", grades)
    if "= QUESTIONS =" in text:
        answer = "an answer" if "for that question only" in text else "UNKNOWN"
        return "\n".join(f"[{number}] {answer}" for number in range(1, 21))
    return SUMMARY


def write_replies(output, reply=reply_to_request):
    for path in re.findall(r"PENDING (.*)", output):
        text = Path(path).read_text("utf-8")
        Path(re.search(r"(?m)^.*\.reply\.txt$", text)[0]).write_text(reply(text), "utf-8")


def read_requests(directory):
    return "".join(path.read_text("utf-8") for path in directory.rglob("*.request.txt"))


def test_file_mode_scores_every_policy_and_separates_the_roles(create_run, run_command, tmp_path):
    create_run("model", "nomodel", "stock")
    while "PENDING" in (output := run_command("score")):
        write_replies(output)
    assert "| ctxladder | 0% (0 of 20) | 100% (20 of 20) |" in output
    assert "| dsh stock | 0% (0 of 20) |  |" in output
    assert run_command("next", "short", "model").startswith("DONE")
    summarizers, readers, graders = (
        read_requests(tmp_path / role) for role in ("summarizers", "readers", "graders")
    )
    assert QUESTION not in summarizers
    assert "compaction" in read_requests(tmp_path / "summarizers" / "short.stock")
    assert QUESTION in readers
    assert "In euros, never kroner." not in readers
    assert not re.search("ctxladder|stock|recall", graders.partition("reply.txt")[2])
    assert max(map(len, (summarizers + readers).splitlines())) <= 1500
    assert "WRONG, dsh stock: UNKNOWN" in (tmp_path / "misses" / "short.md").read_text("utf-8")


def test_incomplete_reply_is_reported_and_not_scored(create_run, run_command):
    create_run("nomodel")
    write_replies(run_command("score"), lambda _: "[1] euros")
    assert re.match(r"INVALID .*reply.txt: no line for the questions \[2, 3", run_command("score"))


def test_endpoint_run_stops_at_a_failed_call_and_resumes(create_run, run_command, monkeypatch):
    failures = [(402, {"error": "no balance"})]

    def respond(*request):
        text = reply_to_request(extract_text(request[-1]["messages"]))
        return failures.pop() if failures else build_reply("/chat/completions", text)

    create_run("model")
    with serve_provider(respond) as (url, _):
        monkeypatch.setenv("CTXLADDER_ENDPOINT", url)
        monkeypatch.setenv("CTXLADDER_MODEL", "test-model")
        with pytest.raises(SummaryError, match="402"):
            run_command("score")
        assert "| ctxladder | 0% (0 of 20) | 100% (20 of 20) |" in run_command("score")


@pytest.mark.parametrize("name", ["research", "roleplay"])
def test_story_compacts_three_times_at_32k(benchmark, name):
    messages, questions = benchmark.generate_story(name)
    recording = read_recording({"messages": messages})
    steps = DshStockPolicy.from_window(32_000).run_steps(recording, lambda **_: SUMMARY)
    assert sum(len(requests) - 1 for requests in steps) >= 3
    assert len(questions) == 20
    assert benchmark.generate_story(name)[0] == messages
