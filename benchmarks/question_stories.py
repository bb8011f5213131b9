"""Generates the question test's long conversations from the scripts in tests/data/questions.

A script has hand-written turns, which the questions are about, and a grammar for the filler
between them. In the grammar, `{name}` expands to a random entry of the list `name`, and `{Name}`
to the same entry for a whole turn. No filler sentence occurs twice.
"""

import json
import random
import re
import tomllib
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).parents[1] / "tests" / "data" / "questions"
MAX_EXPANSION_ATTEMPTS = 200


def list_story_names():
    return sorted(path.stem for path in SCRIPT_DIRECTORY.glob("*.toml"))


def generate_story(name):
    """Return the messages and the questions of the script `name`. The result is deterministic."""
    script = tomllib.loads((SCRIPT_DIRECTORY / f"{name}.toml").read_text("utf-8"))
    grammar = _Grammar(script["grammar"], random.Random(name))
    messages = [{"role": "system", "content": script["system"]}]
    for scripted_turn in script["turns"]:
        grammar.rules |= scripted_turn.get("grammar", {})
        filler_count = scripted_turn.get("filler_count", script["filler_count"])
        for turn in [scripted_turn, *[script["filler"]] * filler_count]:
            messages += _build_turn(grammar.expand_turn(turn), f"call_{len(messages)}")
    questions = [
        {"id": f"{name}-{number}", **question}
        for number, question in enumerate(script["questions"], 1)
    ]
    return messages, questions


class _Grammar:
    def __init__(self, rules, rng):
        self.rules = rules
        self._rng = rng
        self._bindings = {}
        self._used_sentences = set()

    def expand_turn(self, turn):
        self._bindings = {}
        return {key: self._expand_text(text) for key, text in turn.items() if isinstance(text, str)}

    def _expand_text(self, text):
        """Besides names, expand `{name*3}` to three new sentences and `{2-9}` to a number."""
        return re.sub(r"\{(?:(\d+)-(\d+)|(\w+)(?:\*(\d+))?)\}", self._expand_match, text)

    def _expand_match(self, match):
        low, high, name, sentence_count = match.groups()
        if low:
            return str(self._rng.randint(int(low), int(high)))
        if sentence_count:
            return " ".join(self._create_sentence(name) for _ in range(int(sentence_count)))
        if name.islower():
            return self._expand_rule(name)
        if name not in self._bindings:
            self._bindings[name] = self._expand_rule(name.lower())
        return self._bindings[name]

    def _expand_rule(self, name):
        return self._expand_text(self._rng.choice(self.rules[name]))

    def _create_sentence(self, name):
        for _ in range(MAX_EXPANSION_ATTEMPTS):
            sentence = self._expand_rule(name)
            if sentence not in self._used_sentences:
                self._used_sentences.add(sentence)
                return sentence[0].upper() + sentence[1:]
        raise ValueError(f"the rule {name!r} has too few distinct expansions")


def _build_turn(turn, call_id):
    messages = [{"role": "user", "content": turn["user"]}]
    if "url" in turn:
        function = {"name": "fetch_page", "arguments": json.dumps({"url": turn["url"]})}
        call = {"id": call_id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": turn["page"]})
    return [*messages, {"role": "assistant", "content": turn["assistant"]}]
