"""The size of automatic recall in the coding transcripts, and its hit rate on chat questions."""

from itertools import islice

from common import (
    format_table,
    get_recall_note,
    load_script,
    load_transcripts,
    open_temporary_session,
    parse_data_directory,
)

from ctxladder.replay.recording import read_recording
from ctxladder.replay.replayer import Replayer

CODING_WINDOW, CHAT_WINDOW = 32_000, 16_000
CHAT_SETS = ("locomo", "longmemeval_pooled")
CHAT_CONVERSATION_COUNT = 3  # of each set


def measure_note_sizes(messages):
    """Yield the note's size in bytes, or 0, for each request that follows the user's text."""
    recording = read_recording({"messages": messages})
    with open_temporary_session(window=CODING_WINDOW) as session:
        for (request,) in Replayer(recording).run_steps(session):
            if recording.log[request["step"] - recording.system_message_count - 1].has_user_text:
                yield len(get_recall_note(request["messages"]).encode())


def score_chat_set(scorer, path):
    """Yield whether each question's evidence is in the compacted request or in its note."""
    for conversation in islice(scorer.read_jsonl(path), CHAT_CONVERSATION_COUNT):
        with open_temporary_session(window=CHAT_WINDOW) as session:
            request = session.prepare(conversation["messages"], compact=True)
            visible_text = "\n".join(message["content"] for message in request)
            notes = [
                get_recall_note(
                    session.prepare([*request, {"role": "user", "content": each["question"]}])
                )
                for each in conversation["questions"]
            ]
        texts = [f"{visible_text}\n{note}" for note in notes]
        yield from (score.hit for score in scorer.score_conversation(conversation, texts, 10**9))


def main(data_directory):
    transcripts = load_transcripts(data_directory).values()
    sizes = [size for messages in transcripts for size in measure_note_sizes(messages)]
    size_row = len(sizes), sum(map(bool, sizes)), f"{sum(sizes) / len(sizes):,.0f}"
    scorer, chat_rows = load_script(data_directory / "recall" / "score.py"), []
    for name in CHAT_SETS:
        hits = list(score_chat_set(scorer, data_directory / "recall" / f"{name}.jsonl.gz"))
        chat_rows.append((f"`{name}`", len(hits), f"{sum(hits) / len(hits):.1%}"))
    return "\n\n".join(
        (
            format_table(("User turns", "With a note", "Recall bytes for each turn"), [size_row]),
            format_table(("Set", "Questions", "All evidence in the request"), chat_rows),
        )
    )


if __name__ == "__main__":
    print(main(parse_data_directory(__doc__)))
