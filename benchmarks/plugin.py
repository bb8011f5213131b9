"""The dsh plugin compared with stock compaction, in the real dsh with a mock model."""

import random
import re
import statistics
import sys
import tempfile
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from common import format_table
from planted import CASES, generate_distractors
from scripted_notes import STOCK_SUMMARY_TOKENS, write_notes

from ctxladder.replay.baselines import generate_stub_summary

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.dsh.home import Home
from tests.support.dsh.model import Call

CONTEXT_LIMIT = 16_000
CACHED_PRICE, OUTPUT_PRICE = 0.02, 4  # card B, in units of the fresh input price
CALL_TOKENS = 40  # the output of a step


@contextmanager
def run_host(has_plugin, **config):
    with tempfile.TemporaryDirectory() as directory:
        home = Home(directory)
        if has_plugin:
            home.install(**config)
        with home.host() as host:
            yield home, host
        home.model.close()


def measure_gaps(steps):
    """Return the ms from each reply to the next request, and whether the prefix changed."""
    return [
        (1000 * (current.at - previous.answered), not current.continues(previous))
        for previous, current in pairwise(steps)
    ]


def measure_compaction_wait(has_plugin):
    """Run 60 reads of about 1,000 tokens, 0.3 s apart, with a summarizer that takes 2 s."""
    with run_host(has_plugin) as (home, host):
        home.model.step_seconds, home.model.summary_seconds = 0.3, 2
        home.model.summary = "Goal: read\nProgress: some\n" + "- a remembered fact\n" * 60
        for _ in range(6):
            host.work(10)
        step_gaps = measure_gaps(home.model.steps)
    median_gap = statistics.median(gap for gap, is_compaction in step_gaps if not is_compaction)
    delays = [gap - median_gap for gap, is_compaction in step_gaps if is_compaction]
    median_delay = statistics.median(delays)
    return f"{median_delay:,.0f} / {max(delays):,.0f} ms ({len(delays)} compactions)"


def measure_bill(has_plugin):
    """Return the cost of 120 reads of about 1,000 tokens in fresh input tokens, summaries included.

    The cache is ideal: it holds the longest prefix that any earlier request had.
    """
    with run_host(has_plugin) as (home, host):
        model = home.model

        def summarize(request):
            if not has_plugin:
                return generate_stub_summary(STOCK_SUMMARY_TOKENS)
            lines = re.findall(r"the build of .*? port \d+", request.text)
            return write_notes(request.text, lines[::-1])

        model.summary, model.step_seconds = summarize, 0.1
        for _ in range(12):
            host.work(10)
    cost = 0
    for index, request in enumerate(model.requests):
        prefix = max(map(request.list_common_prefix, model.requests[:index]), key=len, default=())
        cached_tokens = sum(model.count(text) + 3 for text in prefix)
        output_tokens = model.count(summarize(request)) if request.is_summary else CALL_TOKENS
        cost += model.tokens(request) - cached_tokens * (1 - CACHED_PRICE)
        cost += output_tokens * OUTPUT_PRICE
    return cost


def count_requests_over_limit(has_plugin):
    """Send oversized results, user messages, replies and calls, in English and Chinese."""
    rng = random.Random(1)
    with run_host(has_plugin, mode="absolute", contextLimit=CONTEXT_LIMIT) as (home, host):
        model = home.model
        model.summary_seconds = 0.5
        for cases in CASES.values():
            large_text = "\n".join(generate_distractors(cases, rng, 1500))
            host.say(large_text)
            host.work(8, first_line=large_text[:2000])
            host.work(1, first_line=large_text)
            model.script.append(
                Call("write", {"file_path": f"{len(model.steps)}", "content": large_text})
            )
            model.script.append(large_text)
            host.say("Write it down, then say it.")
        sizes = list(map(model.tokens, model.steps))
    return f"{sum(size > CONTEXT_LIMIT for size in sizes)} of {len(sizes)}"


def measure_fact_recall(has_plugin):
    """Put half of the facts in user messages and half in files. No summary contains any."""
    rng, hits = random.Random(2), []
    with run_host(has_plugin) as (home, host):
        for language, cases in CASES.items():
            for fact_index, (fact, _, _) in enumerate(cases["facts"]):
                lines = generate_distractors(cases, rng, 60)
                lines.insert(rng.randrange(60), fact if fact_index % 2 else "")
                path = home.work / f"{language}{fact_index}.txt"
                path.write_text("\n".join(lines), "utf-8")
                home.model.script.append(Call("read", {"file_path": str(path)}))
                host.say(
                    f"{'' if fact_index % 2 else fact}\n{cases['request'].format(n=fact_index)}",
                    language,
                )
            host.work(40, language)
            for _, question, answer in cases["facts"]:
                hits.append(answer in host.say(question, language).text)
    return f"{sum(hits) / len(hits):.0%} of {len(hits)}"


def main(_data_directory=None):
    rows = [
        [label, measure(True), measure(False)]
        for label, measure in (
            ("The agent's wait at a compaction, median / longest", measure_compaction_wait),
            (f"Requests over an `absolute` limit of {CONTEXT_LIMIT:,}", count_requests_over_limit),
            ("Planted facts that reach the model when asked for", measure_fact_recall),
        )
    ]
    rows.append(["The bill on card B", f"{measure_bill(True) / measure_bill(False):.2f}", "1.00"])
    return format_table(["", "ctxladder", "Stock dsh"], rows)


if __name__ == "__main__":
    print(main())
