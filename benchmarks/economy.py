"""The cost of economy mode, compared with dsh's stock policy and the best fixed limit."""

from functools import cache, partial
from itertools import chain
from pathlib import Path

from common import (
    format_table,
    load_script,
    load_transcripts,
    parse_data_directory,
    replay_requests,
)

from ctxladder.core.prices import format_prices_setting
from ctxladder.formats.models import get_list_prices
from ctxladder.replay.baselines import DshStockPolicy, generate_stub_summary, replay_full_history
from ctxladder.replay.recording import read_recording

WINDOW = 1_000_000
MODELS = ("deepseek-flash", "deepseek-v4-pro", "gpt-6.2-sol", "gpt-6-luna", "claude-sonnet-5-5")
LIMITS = (24_000, 32_000, 48_000, 64_000, 80_000, 96_000, 128_000, 160_000, 200_000, 256_000)
TINY_LIMIT = 16_000  # retains fewer tokens than economy mode's minimum
MAX_SIZE_SUMMARY = partial(generate_stub_summary, WINDOW)
STOCK_SUMMARY = partial(generate_stub_summary, 2000)


class UsageCounter:
    """Counts requests as the data's scorer does, with an ideal cache."""

    def __init__(self, scorer):
        self._scorer, self._count_tokens = scorer, cache(scorer.estimate_tokens)

    def count_usage(self, messages, requests):
        """Return the prompt, cached and output token counts of each request."""
        scorer, count_tokens, prefix_tree = self._scorer, self._count_tokens, {}
        serialized_by_id = {id(message): scorer.wire(message) for message in messages}
        usages = []
        for request in requests:
            serialized = [
                serialized_by_id.get(id(message)) or scorer.wire(message)
                for message in request["messages"]
            ]
            prompt_tokens = sum(map(count_tokens, serialized)) + scorer.FRAMING * len(serialized)
            output_tokens = request.get("output_tokens") or count_tokens(
                serialized_by_id[id(messages[request["step"]])]
            )
            usages.append(
                (
                    prompt_tokens,
                    scorer.cached_tokens(prefix_tree, serialized, count_tokens),
                    output_tokens,
                )
            )
        return usages

    def run_ladder(self, histories, summarizer, **settings):
        runs = (
            self.count_usage(
                history, replay_requests(history, summarizer, window=WINDOW, **settings)
            )
            for history in histories
        )
        return list(chain.from_iterable(runs))

    def run_baseline(self, histories, policy):
        runs = (
            self.count_usage(history, chain(*policy(read_recording({"messages": history}))))
            for history in histories
        )
        return list(chain.from_iterable(runs))


def compute_cost(model, usage):
    return sum(get_list_prices(model).compute_cost(*request) for request in usage)


def make_economy_settings(model):
    """Pass prices but no model name, which would add reasoning tokens to each summary."""
    return {"mode": "economy", "prices": format_prices_setting(get_list_prices(model))}


def compare_on_joined_history(counter, histories):
    joined_histories = [
        [histories[0][0], *(message for history in histories for message in history[1:])]
    ]
    model = MODELS[0]
    unpruned_policy, default_policy = (
        partial(stock.run_steps, summarizer=STOCK_SUMMARY)
        for stock in (
            DshStockPolicy(678_464, 160_000, prune_results=False),
            DshStockPolicy.from_window(WINDOW),
        )
    )
    usages = {
        "Stock: a compaction at 678k that keeps 160k": counter.run_baseline(
            joined_histories, unpruned_policy
        ),
        "Stock as shipped: prunes first, keeps 119k": counter.run_baseline(
            joined_histories, default_policy
        ),
        "`ladder`, scripted summaries": counter.run_ladder(joined_histories, MAX_SIZE_SUMMARY),
        "`economy`, scripted summaries": counter.run_ladder(
            joined_histories, MAX_SIZE_SUMMARY, **make_economy_settings(model)
        ),
        "`economy`, no model": counter.run_ladder(
            joined_histories, None, **make_economy_settings(model)
        ),
    }
    costs = {name: compute_cost(model, usage) for name, usage in usages.items()}
    unpruned_cost, default_cost = list(costs.values())[:2]
    rows = (
        (
            name,
            f"${total_cost:.2f}",
            f"{total_cost / unpruned_cost:.2f}",
            f"{total_cost / default_cost:.2f}",
            f"{max(usages[name])[0]:,}",
        )
        for name, total_cost in costs.items()
    )
    return format_table(("Policy", "Cost", "Of stock", "Of stock as shipped", "Peak tokens"), rows)


def compare_with_fixed_limits(counter, histories):
    full_history_usage, rows = counter.run_baseline(histories, replay_full_history), []
    for tier_source, summarizer in (("scripted", MAX_SIZE_SUMMARY), ("extracted", None)):
        usage_by_limit = {
            limit: counter.run_ladder(histories, summarizer, context_limit=limit)
            for limit in LIMITS
        }
        tiny_limit_usage = counter.run_ladder(histories, summarizer, context_limit=TINY_LIMIT)
        for model in MODELS:
            total_cost = compute_cost(
                model, counter.run_ladder(histories, summarizer, **make_economy_settings(model))
            )
            min_cost, best_limit = min(
                (compute_cost(model, usage), limit) for limit, usage in usage_by_limit.items()
            )
            ratios = (
                f"{total_cost / other_cost:.2f}"
                for other_cost in (
                    min_cost,
                    compute_cost(model, full_history_usage),
                    compute_cost(model, tiny_limit_usage),
                )
            )
            rows.append(
                (f"`{model}`", tier_source, f"${total_cost:.2f}", f"{best_limit // 1000}k", *ratios)
            )
    headings = "Prices", "Tiers", "Economy", "Best fixed limit", "Of that limit", "Of full history"
    return format_table((*headings, f"Of a {TINY_LIMIT // 1000}k limit"), rows)


def main(data_directory: Path) -> str:
    counter = UsageCounter(load_script(data_directory / "yardstick.py"))
    histories = list(load_transcripts(data_directory).values())
    return "\n\n".join(
        (
            f"The transcripts as one conversation, at a 1M window and {MODELS[0]}'s prices:",
            compare_on_joined_history(counter, histories),
            f"Pooled over the single transcripts, against {len(LIMITS)} fixed limits"
            f" from {LIMITS[0] // 1000}k to {LIMITS[-1] // 1000}k:",
            compare_with_fixed_limits(counter, histories),
        )
    )


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
