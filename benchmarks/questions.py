"""The question test: can a model answer questions about a conversation from its compacted request?

Each conversation is replayed under each policy, with a model as the summarizer. A second model
reads the final request and answers the questions, unaided and with automatic recall. A third
grades the answers, shuffled and without labels.

Every model call is a request file in RUN/summarizers, RUN/readers or RUN/graders, which names the
file for its reply. Give each role to a different agent, with access to its own directory only.
With CTXLADDER_ENDPOINT, CTXLADDER_MODEL and optionally CTXLADDER_API_KEY, that endpoint writes the
replies. Either way a run is resumable, and a reply is reused while its request is unchanged.
"""

import argparse
import gzip
import json
import logging
import os
import random
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from string import ascii_uppercase

from common import format_table
from question_policies import (
    POLICY_LABELS,
    StoredSummarizer,
    capture_stock_prompt,
    replay_ctxladder,
    replay_stock,
)
from question_requests import (
    ReplyPendingError,
    ReplyStore,
    format_grader_request,
    format_reader_request,
    parse_entries,
    parse_grades,
)
from question_stories import generate_story, list_story_names

from ctxladder import Endpoint, LadderError

CONFIG_FILE = "config.json"
UNAIDED, WITH_RECALL = "unaided", "recall"


@dataclass(frozen=True)
class GradedAnswer:
    transcript: str
    policy: str
    condition: str  # UNAIDED or WITH_RECALL
    question: dict
    text: str
    is_right: bool


class Run:
    """One run, whose whole state is in `run_directory`."""

    def __init__(self, run_directory, endpoint=None, model=""):
        self.directory = run_directory.resolve()
        self.config = json.loads((self.directory / CONFIG_FILE).read_text("utf-8"))
        self.pending = []  # a line for each request that has no valid reply
        self.replays = defaultdict(list)  # by policy
        self._store = ReplyStore(self.directory, endpoint, model)

    def replay_chain(self, transcript, policy):
        """Return the `Replay`, or raise `ReplyPendingError` at the first missing summary."""
        messages, questions = load_transcript(Path(self.config["data"]), transcript)
        summarizer = StoredSummarizer(self._store, f"{transcript}.{policy}")
        window = self.config["window"]
        if policy == "stock":
            return replay_stock(messages, summarizer, window, self.config["stock_prompt"])
        return replay_ctxladder(
            messages, questions, summarizer if policy == "model" else None, window
        )

    def score_transcript(self, transcript):
        """Return the graded answers, or none if a request is added to `pending`."""
        _, questions = load_transcript(Path(self.config["data"]), transcript)
        pending_count, answers = len(self.pending), {}
        for policy in self.config["policies"]:
            if replay := self._collect_pending(self.replay_chain, transcript, policy):
                self.replays[policy].append(replay)
                answers |= self._get_answers(transcript, policy, replay, questions)
        if len(self.pending) > pending_count:
            return []
        return self._collect_pending(self._grade_answers, transcript, questions, answers) or []

    def _get_answers(self, transcript, policy, replay, questions):
        conditions = {UNAIDED: None} | ({WITH_RECALL: replay.notes} if replay.notes else {})
        return {
            (policy, condition): self._collect_pending(
                self._store.get_reply,
                f"readers/{transcript}.{policy}.{condition}/answers",
                format_reader_request(replay.final_request, questions, notes),
                parse_reply=partial(parse_entries, entry_count=len(questions)),
            )
            for condition, notes in conditions.items()
        }

    def _grade_answers(self, transcript, questions, answers):
        rng, candidates = random.Random(transcript), []
        for texts in zip(*answers.values(), strict=True):
            distinct_texts = sorted(set(texts))
            rng.shuffle(distinct_texts)
            candidates.append(dict(zip(ascii_uppercase, distinct_texts, strict=False)))
        grades = self._store.get_reply(
            f"graders/{transcript}/grades",
            format_grader_request(questions, candidates),
            parse_reply=partial(parse_grades, candidates=candidates),
        )
        return [
            GradedAnswer(transcript, *key, question, text, is_right_by_text[text])
            for key, texts in answers.items()
            for question, text, is_right_by_text in zip(questions, texts, grades, strict=True)
        ]

    def _collect_pending(self, function, *arguments, **keywords):
        try:
            return function(*arguments, **keywords)
        except ReplyPendingError as error:
            self.pending.append(str(error))
            return None


def list_transcripts(data_directory):
    paths = sorted((data_directory / "questions").glob("*.json"))
    return [*(path.stem for path in paths), *list_story_names()]


def load_transcript(data_directory, name):
    """Return the messages and the questions."""
    if name in list_story_names():
        return generate_story(name)
    compressed = (data_directory / "transcripts" / f"{name}.json.gz").read_bytes()
    questions_text = (data_directory / "questions" / f"{name}.json").read_text("utf-8")
    return json.loads(gzip.decompress(compressed))["messages"], json.loads(questions_text)


def format_report(answers, replays):
    """Return the Markdown tables. `replays` has each policy's replays."""
    groups = defaultdict(list)
    for answer in answers:
        groups[answer.policy, answer.condition].append(answer)
    policy_rows = [
        (
            POLICY_LABELS[policy],
            *(_format_score(groups.get((policy, each))) for each in (UNAIDED, WITH_RECALL)),
            f"{mean(replay.checkpoint_tokens for replay in results):,.0f}",
            sum(replay.compaction_count for replay in results),
            sum(len(replay.summary_reply_tokens) for replay in results),
            f"{sum(sum(replay.summary_reply_tokens) for replay in results):,}",
            sum(replay.fallback_count for replay in results),
        )
        for policy, results in replays.items()
    ]
    headings = ["Policy", "Unaided", "With recall", "Checkpoint tokens (mean)", "Compactions"]
    headings += ["Summary calls", "Summary reply tokens", "Rejected summaries"]
    return "\n\n".join(
        [
            format_table(headings, policy_rows),
            _format_breakdown(groups, lambda answer: answer.question["kind"]),
            _format_breakdown(groups, lambda answer: answer.transcript),
        ]
    )


def format_misses(answers):
    """Return each question that has a wrong answer, with all its answers."""
    by_question, lines = defaultdict(list), []
    for answer in answers:
        by_question[answer.question["id"]].append(answer)
    for group in by_question.values():
        if not all(answer.is_right for answer in group):
            template = "## {id} ({kind})\n\n{question}\n\nReference: {answer}\n\nRequired: {must}\n"
            lines.append(template.format_map(group[0].question))
            for answer in group:
                label = _format_label(answer.policy, answer.condition)
                lines.append(f"- {'right' if answer.is_right else 'WRONG'}, {label}: {answer.text}")
            lines.append("")
    return "\n".join(lines)


def _format_label(policy, condition):
    return POLICY_LABELS[policy] + (", with recall" if condition == WITH_RECALL else "")


def _format_score(answers):
    if not answers:
        return ""
    right_count = sum(answer.is_right for answer in answers)
    return f"{right_count / len(answers):.0%} ({right_count} of {len(answers)})"


def _format_breakdown(groups, get_column):
    columns = sorted({get_column(answer) for group in groups.values() for answer in group})
    rows = [
        [_format_label(*key)]
        + [_format_score([a for a in group if get_column(a) == column]) for column in columns]
        for key, group in groups.items()
    ]
    return format_table(["Policy", *columns], rows)


def create_run(arguments):
    config = {
        "data": str(arguments.data.resolve()),
        "window": arguments.window,
        "transcripts": _select_names(arguments.transcripts, list_transcripts(arguments.data)),
        "policies": arguments.policies,
        "stock_prompt": capture_stock_prompt() if "stock" in arguments.policies else "",
    }
    arguments.run.mkdir(parents=True, exist_ok=True)
    (arguments.run / CONFIG_FILE).write_text(json.dumps(config, indent=2), "utf-8")
    return f"Transcripts: {' '.join(config['transcripts'])}"


def advance_chain(arguments):
    run = _open_run(arguments.run)
    _select_names([arguments.transcript], run.config["transcripts"])
    try:
        replay = run.replay_chain(arguments.transcript, arguments.policy)
    except ReplyPendingError as error:
        return str(error)
    return f"DONE after {len(replay.summary_reply_tokens)} summary calls"


def advance_run(arguments):
    run, answers = _open_run(arguments.run), []
    for transcript in _select_names(arguments.transcripts, run.config["transcripts"]):
        if graded := run.score_transcript(transcript):
            answers += graded
            (run.directory / "misses").mkdir(exist_ok=True)
            misses_path = run.directory / "misses" / f"{transcript}.md"
            misses_path.write_text(format_misses(graded), "utf-8")
    if run.pending:
        return "\n".join(run.pending)
    return f"{format_report(answers, run.replays)}\n\nMisses: {run.directory / 'misses'}"


def _select_names(selected, available):
    if unknown := sorted(set(selected or ()) - set(available)):
        sys.exit(f"questions: unknown transcripts {unknown}; expected some of {available}")
    return selected or available


def _open_run(run_directory):
    if not (run_directory / CONFIG_FILE).exists():
        sys.exit(f"questions: {run_directory} has no {CONFIG_FILE}; run `init` first")
    url, model = os.environ.get("CTXLADDER_ENDPOINT"), os.environ.get("CTXLADDER_MODEL")
    if not (url and model):
        return Run(run_directory)
    return Run(run_directory, Endpoint(url, api_key=os.environ.get("CTXLADDER_API_KEY", "")), model)


def run_command(argv=None):
    """Return the command's output."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def add_command(name, handler, help_text):
        command = commands.add_parser(name, help=help_text)
        command.add_argument("run", type=Path, help="the run directory, outside the project")
        command.set_defaults(handler=handler)
        return command

    init = add_command("init", create_run, "configure a run, and capture dsh's summary prompt")
    init.add_argument("data", type=Path, help="the benchmark data directory; see docs/figures.md")
    init.add_argument("--transcripts", nargs="+")
    init.add_argument("--policies", nargs="+", choices=POLICY_LABELS, default=[*POLICY_LABELS])
    init.add_argument("--window", type=int, default=32_000)
    chain = add_command("next", advance_chain, "write one chain's next summary request")
    chain.add_argument("transcript")
    chain.add_argument("policy", choices=("model", "stock"))
    score = add_command("score", advance_run, "list the pending requests, or print the scores")
    score.add_argument("--transcripts", nargs="+")
    arguments = parser.parse_args(argv)
    return arguments.handler(arguments)


if __name__ == "__main__":
    logging.getLogger("ctxladder").setLevel(logging.ERROR)
    try:
        print(run_command())
    except LadderError as error:
        sys.exit(f"questions: {error}")
