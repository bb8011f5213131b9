"""Recall hit rate on chat sets and coding transcripts, compared with plain FTS5."""

import re
import sqlite3
import statistics
from bisect import bisect_left
from itertools import cycle

from common import (
    format_table,
    load_script,
    load_transcripts,
    measure_milliseconds,
    open_temporary_session,
    parse_data_directory,
)

MAX_BYTES = 4096
FAR_DISTANCE_TOKENS = 32_000 / 3
CHAT_SETS = {
    "locomo": MAX_BYTES,
    "longmemeval_pooled": MAX_BYTES,
    "memorybank_cn": 1024,
    "ladder_cases": MAX_BYTES,
}
CODE_SYSTEMS = (
    "ctxladder",
    "FTS5 on messages",
    "FTS5 on pieces",
    "ctxladder, asked for the lines themselves",
    "the best pieces",
)


class PlainFts:
    """BM25 over the question's words, with Porter stems, packed best first."""

    def __init__(self, chunk_length):
        self.connection, self.chunk_length = sqlite3.connect(":memory:"), chunk_length
        self.connection.execute("CREATE VIRTUAL TABLE t USING fts5 (text, tokenize = porter)")

    def add_text(self, text):
        """Split `text` at line ends into chunks of about `chunk_length` characters."""
        chunks = re.findall(rf"(?s).{{1,{self.chunk_length}}}[^\n]*", text)
        self.connection.executemany("INSERT INTO t VALUES (?)", ((chunk,) for chunk in chunks))

    def list_chunks(self):
        return [text for (text,) in self.connection.execute("SELECT text FROM t")]

    def recall(self, question):
        query = " OR ".join(f'"{word}"' for word in set(re.findall(r"[^\W_]+", question)))
        selected, remaining_bytes = [], MAX_BYTES - 110
        for (text,) in self.connection.execute(
            "SELECT text FROM t(?) ORDER BY rank LIMIT 200", (query or '""',)
        ):
            if (size := len(text.encode()) + 24) <= remaining_bytes:
                selected.append(text)
                remaining_bytes -= size
        return "\n".join(selected)


def score_chat_set(scorer, path, max_bytes):
    hits = []
    for conversation in scorer.read_jsonl(path):
        with open_temporary_session(recall_max_bytes=max_bytes) as session:
            session.remember(conversation["messages"])
            texts = [session.recall(question["question"]) for question in conversation["questions"]]
        hits += [score.hit for score in scorer.score_conversation(conversation, texts, max_bytes)]
    return hits


def find_far_repeats(scorer, messages):
    """Find the replies that repeat lines last seen over FAR_DISTANCE_TOKENS earlier.

    Yield the number of messages beyond that distance, the latest assistant text, and the lines.
    """
    last_offset_by_line, token_offsets, assistant_text = {}, [0], ""
    for message in messages:
        content, calls = scorer.content(message), scorer.call_text(message)
        assistant_text = content if content and message["role"] == "assistant" else assistant_text
        current_offset = token_offsets[-1]
        if far_lines := {
            line
            for line in scorer.quotes(calls)
            if current_offset - last_offset_by_line.get(line, current_offset) > FAR_DISTANCE_TOKENS
        }:
            yield (
                bisect_left(token_offsets, current_offset - FAR_DISTANCE_TOKENS) - 1,
                assistant_text,
                far_lines,
            )
        token_offsets.append(current_offset + scorer.estimate_tokens(scorer.wire(message)))
        last_offset_by_line |= dict.fromkeys(
            scorer.quotes(f"{content}\n{calls}"), token_offsets[-1]
        )


def select_oracle_chunks(chunks, lines):
    """Return an upper bound for retrieval: the chunks with the most `lines` per byte."""
    selected, remaining_bytes, missing_lines = [], MAX_BYTES - 110, set(lines)
    chunks = [chunk for chunk in chunks if any(line in chunk for line in lines)]
    while missing_lines and (
        chunks := [chunk for chunk in chunks if len(chunk.encode()) + 24 <= remaining_bytes]
    ):
        selected.append(
            max(chunks, key=lambda chunk: sum(line in chunk for line in missing_lines) / len(chunk))
        )
        remaining_bytes -= len(selected[-1].encode()) + 24
        missing_lines = {line for line in missing_lines if line not in selected[-1]}
        chunks = [chunk for chunk in chunks if any(line in chunk for line in missing_lines)]
    return "\n".join(selected)


def score_transcript(scorer, messages):
    """Yield for each reply, for each far line, whether each of CODE_SYSTEMS retrieved it.

    Only messages beyond FAR_DISTANCE_TOKENS are searched; later ones are still in context.
    """
    baselines, indexed_count = (PlainFts(10**9), PlainFts(500)), 1
    with open_temporary_session() as session:
        for message_count, assistant_text, lines in find_far_repeats(scorer, messages):
            session.remember(messages[:message_count])
            for message in messages[indexed_count:message_count]:
                for retriever in baselines:
                    retriever.add_text(f"{scorer.content(message)}\n{scorer.call_text(message)}")
            indexed_count = message_count
            texts = [retriever.recall(assistant_text) for retriever in (session, *baselines)]
            texts.append(session.recall("\n".join(sorted(lines))))
            texts.append(select_oracle_chunks(baselines[1].list_chunks(), sorted(lines)))
            yield [[line in text for text in texts] for line in lines]


def compute_column_means(rows):
    return [statistics.fmean(column) for column in zip(*rows, strict=True)]


def time_queries(scorer, path, message_count):
    """Return the ms of each question, in one session of `count` distinct messages."""
    conversations = list(scorer.read_jsonl(path))
    message_cycle = cycle(
        message for conversation in conversations for message in conversation["messages"]
    )
    with open_temporary_session() as session:
        for start in range(0, message_count, 1000):
            batch = zip(range(start, start + 1000), message_cycle, strict=False)
            session.remember(
                [
                    message | {"content": f"{message['content']} ({index})"}
                    for index, message in batch
                ]
            )
        return [
            measure_milliseconds(session.recall, question["question"])
            for conversation in conversations
            for question in conversation["questions"]
        ]


def main(data_directory):
    scorer = load_script(data_directory / "recall" / "score.py")
    transcript_scorer = load_script(data_directory / "yardstick.py")
    chat_rows, speed_rows = [], []
    for name, max_bytes in CHAT_SETS.items():
        hits = score_chat_set(scorer, data_directory / "recall" / f"{name}.jsonl.gz", max_bytes)
        chat_rows.append((f"`{name}`", f"{max_bytes:,}", len(hits), f"{sum(hits) / len(hits):.1%}"))
    hits_by_reply = [
        hits
        for history in load_transcripts(data_directory).values()
        for hits in score_transcript(transcript_scorer, history)
    ]
    by_line = [hit for hits in hits_by_reply for hit in hits]
    by_reply = list(map(compute_column_means, hits_by_reply))
    code_rows = [
        (f"{name} ({len(rows):,})", *(f"{fraction:.1%}" for fraction in compute_column_means(rows)))
        for name, rows in (("Each line", by_line), ("Mean over replies", by_reply))
    ]
    for message_count in (10_000, 100_000):
        times = time_queries(
            scorer, data_directory / "recall" / "longmemeval_pooled.jsonl.gz", message_count
        )
        quantiles = statistics.quantiles(times, n=20)
        speed_rows.append(
            (f"{message_count:,}", *(f"{quantiles[index]:.1f} ms" for index in (9, 18)))
        )
    return "\n\n".join(
        (
            format_table(("Set", "Bytes", "Questions", "All evidence recalled"), chat_rows),
            format_table(("Far lines in coding sessions", *CODE_SYSTEMS), code_rows),
            format_table(("Messages in the session", "Query, median", "Query, p95"), speed_rows),
        )
    )


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
