"""The bill on recorded coding sessions, compared with dsh's stock policy and other compactors."""

from importlib.metadata import version
from pathlib import Path

import peers
from common import (
    format_table,
    load_script,
    load_transcripts,
    parse_data_directory,
    replay_requests,
)
from scripted_notes import STOCK_SUMMARY_TOKENS, TOKENS_PER_WORD, summarize_messages

STOCK_LABEL = "dsh stock policy †"
POLICIES = {
    "ctxladder †": lambda messages, window: replay_requests(
        messages, summarize_messages, window=window
    ),
    "ctxladder, no model": lambda messages, window: replay_requests(messages, window=window),
    STOCK_LABEL: peers.run_dsh_stock,
}
PEER_POLICIES = {
    "cliffcompaction": peers.run_cliffcompaction,
    "LangChain summarization †": peers.run_langchain_summarization,
    "LangChain context editing": peers.run_langchain_context_editing,
}
POLICIES_BY_WINDOW = {32_000: POLICIES | PEER_POLICIES, 64_000: POLICIES, 128_000: POLICIES}
HEADINGS = (
    "Window",
    "Policy",
    "Bill A",
    "Bill B",
    "Summary calls",
    "User's text",
    "Over, invalid or missing",
)


def generate_rows(scorer, histories):
    for window, policies in POLICIES_BY_WINDOW.items():
        scores_by_label = {
            label: scorer.report([scorer.score(h, policy(h, window), window) for h in histories])
            for label, policy in policies.items()
        }
        stock_scores = scores_by_label[STOCK_LABEL]
        for label, scores in scores_by_label.items():
            fault_count = scores["over"] + scores["invalid"] + scores["missing"]
            yield (
                f"{window // 1000}k",
                label,
                *(f"{scores[key] / stock_scores[key]:.2f}" for key in ("cost_a", "cost_b")),
                scores["summary"],
                f"{scores['user']:.1%}",
                f"{fault_count / (scores['agent'] + scores['summary']):.1%}",
            )


def main(data_directory: Path) -> str:
    scorer = load_script(data_directory / "yardstick.py")
    rows = generate_rows(scorer, load_transcripts(data_directory).values())
    footnote = (
        f"† With a scripted summarizer. Ours writes {TOKENS_PER_WORD} tokens for each word that the"
        f" prompt allows, and a peer's up to {STOCK_SUMMARY_TOKENS:,} tokens. Peers act at 80% of"
        f" the window: cliffcompaction {version('cliffcompaction')}, LangChain"
        f" {version('langchain')}, and our model of dsh 0.2.1's policy."
    )
    return f"{format_table(HEADINGS, rows)}\n\n{footnote}"


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
