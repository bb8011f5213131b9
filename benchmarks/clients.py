"""The cost of each mode under `ctxladder run`, at the coding agents' own windows and prices."""

from functools import partial
from pathlib import Path

from common import (
    format_table,
    load_script,
    load_transcripts,
    parse_data_directory,
    replay_requests,
)
from economy import (
    MAX_SIZE_SUMMARY,
    STOCK_SUMMARY,
    UsageCounter,
    compute_cost,
    make_economy_settings,
)

from ctxladder.core.tokens import estimate_tokens
from ctxladder.replay.baselines import DshStockPolicy

FIXED_PROMPT_TOKENS = 16_000  # what Claude Code reports for its system prompt and tools
# The client, its default model, the window under `run`, and where the client compacts by itself.
CLIENTS = (
    ("Claude Code", "claude-opus-5-6", 400_000, 367_000),
    ("Codex", "gpt-6.3-astra", 244_800, 244_800),
)


def add_fixed_prompt(history):
    """Replace the transcript's one-line system prompt with one of FIXED_PROMPT_TOKENS."""
    line = "Follow the conventions of the repository.\n"
    content = line * (FIXED_PROMPT_TOKENS // estimate_tokens(line))
    return [{"role": "system", "content": content}, *history[1:]]


def measure_client(counter, histories, client, model, window, threshold_tokens):
    """Return a table row for the client's own compaction, and one for each mode."""
    own_policy = DshStockPolicy(threshold_tokens, retained_tokens=0, prune_results=False)
    run_own_policy = partial(own_policy.run_steps, summarizer=STOCK_SUMMARY)
    usages = {"The client alone": [counter.run_baseline([h], run_own_policy) for h in histories]}
    for settings in ({"mode": "ladder"}, make_economy_settings(model)):
        replay = partial(replay_requests, summarizer=MAX_SIZE_SUMMARY, window=window, **settings)
        usages[f"`{settings['mode']}`"] = [counter.count_usage(h, replay(h)) for h in histories]
    costs = {label: [compute_cost(model, run) for run in runs] for label, runs in usages.items()}
    own_costs = costs["The client alone"]
    for label, runs in usages.items():
        ratios = [cost / own_cost for cost, own_cost in zip(costs[label], own_costs, strict=True)]
        yield (
            f"{client}, `{model}`",
            label,
            f"${sum(costs[label]):.2f}",
            f"{sum(costs[label]) / sum(own_costs):.2f}",
            f"{max(ratios):.2f}",
            f"{max(map(max, runs))[0]:,}",
        )


def main(data_directory: Path) -> str:
    counter = UsageCounter(load_script(data_directory / "yardstick.py"))
    histories = list(map(add_fixed_prompt, load_transcripts(data_directory).values()))
    rows = [row for client in CLIENTS for row in measure_client(counter, histories, *client)]
    headings = "Client", "Policy", "Cost", "Of the client alone", "Worst session", "Peak tokens"
    return format_table(headings, rows)


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
