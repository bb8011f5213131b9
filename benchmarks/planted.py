"""How often a fact, inserted early among distractors, is in the request that asks for it."""

import json
import random
import tomllib
from pathlib import Path

from common import format_table, open_temporary_session

LOCATIONS = ("user", "user's paste", "tool output", "assistant")
WINDOWS = (16_000, 64_000)
CASES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def generate_distractors(cases, rng, count):
    def generate_line():
        words = {name: rng.choice(cases[name]) for name in "abc"}
        return rng.choice(cases["distractors"]).format(n=rng.randrange(1000, 9000), **words)

    return [generate_line() for _ in range(count)]


def generate_turn(cases, rng, turn_index, location="", fact=""):
    """Return one turn full of distractors, with `fact` inserted at `location`."""

    def generate_text(count, text_location):
        lines = generate_distractors(cases, rng, count)
        lines.insert(rng.randrange(count + 1), fact if location == text_location else "")
        return "\n".join(filter(None, lines))

    user_text = (
        generate_text(25, "user's paste")
        if location == "user's paste"
        else generate_text(1, "user")
    )
    function = {"name": "bash", "arguments": json.dumps({"command": f"./batch {turn_index}"})}
    call = {"id": f"c{turn_index}", "type": "function", "function": function}
    reply = f"{cases['reply'].format(n=turn_index)}\n{generate_text(2, 'assistant')}"
    return [
        {"role": "user", "content": f"{user_text}\n{cases['request'].format(n=turn_index)}"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": generate_text(80, "tool output")},
        {"role": "assistant", "content": reply},
    ]


def find_missed_questions(cases, location, window):
    """Ask all questions after one long conversation. Yield those whose answer is not sent."""
    rng, facts, history = random.Random(window), cases["facts"], []
    with open_temporary_session(window=window) as session:
        for turn_index in range(len(facts) + 40):
            fact_arguments = (location, facts[turn_index][0]) if turn_index < len(facts) else ()
            *turn_messages, reply = generate_turn(cases, rng, turn_index, *fact_arguments)
            session.prepare(history := history + turn_messages)
            history.append(reply)
        for _, question, answer in rng.sample(facts, len(facts)):
            history.append({"role": "user", "content": question})
            if answer not in json.dumps(session.prepare(history), ensure_ascii=False):
                yield question
            history.append({"role": "assistant", "content": "…"})


def main(_data_directory=None):
    rows = []
    for name, cases in CASES.items():
        count = len(cases["facts"]) * len(WINDOWS)
        missed_by_location = (
            [
                question
                for window in WINDOWS
                for question in find_missed_questions(cases, location, window)
            ]
            for location in LOCATIONS
        )
        rows.append(
            (
                f"`{name}`",
                count,
                *(f"{1 - len(questions) / count:.0%}" for questions in missed_by_location),
            )
        )
    return format_table(("Cases", "Questions", *map(str.capitalize, LOCATIONS)), rows)


if __name__ == "__main__":
    print(main())
