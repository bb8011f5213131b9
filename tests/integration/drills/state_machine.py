"""Random operations on conversations that share an archive, checked against a simple model.

Every text has a unique marker, such as `mk12z`. A request may contain only the markers of its own
history and pins and of the pins that it inherited, and none that its session has forgotten.
"""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ctxladder import Ladder
from ctxladder.api.host import StepInput, StepOptions
from ctxladder.api.summarizers import FunctionSummarizer
from tests.support.conversations import (
    generate_prose,
    make_anthropic_step,
    make_assistant,
    make_tool_step,
    make_user,
)
from tests.support.provider import assert_valid, count_tokens, extract_text, find_blocks

REPLY_TOKENS = 200
MAX_CONVERSATIONS = 6
OWNERS = (None, None, "alice", "bob")
WINDOW_BY_MODEL = {"small": 1800, "medium": 2600, "large": 4000}
SETTING_VALUES = {
    "mode": ["ladder", "ladder", "ratio", "absolute", "economy"],
    "context_limit": [0, 1600],
    "retain_tokens": [0, 16_000],
    "max_rounds": [1, 3],
    "newest_fraction": [0.1, 1 / 3, 0.95],
    "tier_count": [1, 6],
    "model_summaries": [False, True],
}
CONFIRMATION = "yes"  # the one text that is typed repeatedly
PLACEHOLDER = make_user("[forgotten]")
_MARKER_PATTERN = re.compile(r"mk\d+z")
_FILLER_GENERATORS = (
    lambda word_count: generate_prose(word_count, word_count),
    lambda word_count: "仓库的货物已经入库，请核对数量。\n" * (word_count // 12),
    lambda count: "".join(f"def item_{n}(x):\n    return x + {n}\n" for n in range(count // 14)),
)


def find_markers(value):
    return set(_MARKER_PATTERN.findall(extract_text(value)))


def summarize_markers(messages, **_):
    """Repeat every marker that was shown, those of pins too, as a real model might."""
    markers = " ".join(sorted(find_markers(messages)))
    return f"Goal: audit the orders\nProgress: under way\n- {markers}"


@dataclass(eq=False)
class Conversation:
    """The client's side. It keeps its whole history, and resends what was forgotten."""

    name: str
    history: list
    is_anthropic: bool
    model: str
    owner: str | None = None
    parent: "Conversation | None" = None
    own_pins: set = field(default_factory=set)
    history_by_pin: dict = field(default_factory=dict)  # own and inherited, by marker
    forgotten_markers: set = field(default_factory=set)
    forgotten_messages: list = field(default_factory=list)  # compared by identity
    seen_markers: set = field(default_factory=set)  # on any branch
    began_as_output: bool = False  # so it may never have been given some thinking blocks
    last_request: list = field(default_factory=list)
    covered_count: int = 0  # how many messages of the history that request stands for

    def descends_from(self, other):
        return self is other or bool(self.parent and self.parent.descends_from(other))

    def has_forgotten(self, message):
        return any(message is forgotten for forgotten in self.forgotten_messages)

    def list_banned_markers(self):
        return self.forgotten_markers | find_markers(self.forgotten_messages)


class StateMachine:
    def __init__(self, seed, archive_directory):
        self.counts = Counter()
        self._random, self._archive_directory = random.Random(seed), archive_directory
        self._conversations, self._ladder, self._marker_count = [], None, 0
        self._archive_wide_markers = set()
        self._settings = self._choose_settings()

    def run_operations(self, operation_count=26):
        weights = {
            self.append_turns: 12,
            self.edit_message: 2,
            self.rewind_history: 1,
            self.drop_oldest_turns: 1,
            self.create_fork: 3,
            self.copy_opening: 2,
            self.start_conversation: 1,
            self.add_pin: 2,
            self.forget_message: 2,
            self.forget_text: 2,
            self.restart_ladder: 1,
            self.change_model: 1,
            self.change_settings: 1,
        }
        operations = self._random.choices(list(weights), list(weights.values()), k=operation_count)
        self._open_ladder()
        try:
            self.start_conversation(None)
            for operation in operations:
                self.counts[operation.__name__] += 1
                operation(self._random.choice(self._conversations))
            for conversation in self._conversations:
                self._check_export(conversation)
        finally:
            self._ladder.close()
        return self.counts + Counter(conversations=len(self._conversations))

    def start_conversation(self, _):
        choose = self._random.choice
        history, model = [make_user(self._generate_text())], choose(list(WINDOW_BY_MODEL))
        self._add_conversation(history, choose([False, True]), model, owner=choose(OWNERS))

    def append_turns(self, conversation):
        for _ in range(self._random.randint(1, 3)):
            conversation.history += self._generate_turn(conversation)
        if self._random.random() < 0.3:
            conversation.history += [make_assistant(self._generate_text()), make_user(CONFIRMATION)]
        self._send_request(conversation)

    def edit_message(self, conversation):
        index = self._random.choice(_find_user_indexes(conversation.history))
        conversation.history[index] = make_user(self._generate_text())
        self._send_request(conversation, is_rewritten=True)

    def rewind_history(self, conversation):
        conversation.history = self._choose_prefix(conversation)
        self._send_request(conversation, is_rewritten=True)

    def drop_oldest_turns(self, conversation):
        history = conversation.history
        starts = [index for index in _find_user_indexes(history) if find_markers(history[index])]
        conversation.history = history[self._random.choice(starts) :]
        self._send_request(conversation, is_rewritten=True)

    def create_fork(self, parent):
        history, output = self._choose_start(parent)
        self._add_conversation(
            history,
            parent.is_anthropic,
            parent.model,
            output,
            owner=parent.owner,
            parent=parent,
            history_by_pin={
                marker: prefix
                for marker, prefix in parent.history_by_pin.items()
                if history[: len(prefix)] == prefix
            },
            forgotten_markers=set(parent.forgotten_markers),
            forgotten_messages=list(parent.forgotten_messages),
        )

    def copy_opening(self, source):
        """Start an unrelated conversation with the same messages. It must inherit nothing."""
        history, output = self._choose_start(source)
        owner = self._random.choice(OWNERS)
        if owner != source.owner or source.forgotten_markers or source.forgotten_messages:
            output = []
        self._add_conversation(history, source.is_anthropic, source.model, output, owner=owner)

    def add_pin(self, conversation):
        marker = self._create_marker()
        self._get_session(conversation).pin(f"Keep {marker} in mind.")
        conversation.history_by_pin[marker] = list(conversation.history)
        conversation.own_pins.add(marker)
        self._send_request(conversation)

    def forget_message(self, conversation):
        history = conversation.history
        index = self._random.choice(_find_user_indexes(history))
        if index == len(history) - 1 and not find_markers(history[index]):
            return  # until it is answered, any equal message counts as a copy of it
        self._get_session(conversation).forget(f"#{index + 1}")
        for descendant in self._list_descendants(conversation):
            descendant.forgotten_messages.append(history[index])
        self._check_files(find_markers(history[index]))
        self._send_request(conversation)

    def forget_text(self, conversation):
        marker = self._random.choice(sorted(conversation.seen_markers))
        if self._random.random() < 0.25:
            self._ladder.forget(text=marker)
            self._archive_wide_markers.add(marker)
            affected = self._conversations
        else:
            self._get_session(conversation).forget(text=marker)
            affected = self._list_descendants(conversation)
        for each in affected:
            each.forgotten_markers.add(marker)
        self._check_files({marker})
        self._send_request(conversation)

    def restart_ladder(self, conversation):
        self._open_ladder()
        self._send_request(conversation)

    def change_model(self, conversation):
        conversation.model = self._random.choice(list(WINDOW_BY_MODEL))
        self._send_request(conversation)

    def change_settings(self, conversation):
        self._settings = self._choose_settings()
        self.restart_ladder(conversation)

    def _add_conversation(self, history, is_anthropic, model, output=(), **fields):
        if len(self._conversations) < MAX_CONVERSATIONS:
            name = f"c{len(self._conversations)}"
            conversation = Conversation(name, history, is_anthropic, model, **fields)
            conversation.forgotten_markers |= self._archive_wide_markers
            conversation.last_request, conversation.began_as_output = list(output), bool(output)
            conversation.covered_count = len(history) if output else 0
            self._conversations.append(conversation)
            self._send_request(conversation)

    def _get_session(self, conversation):
        parent_name = conversation.parent and conversation.parent.name
        return self._ladder.session(conversation.name, conversation.owner, parent_name)

    def _send_request(self, conversation, is_rewritten=False):
        session, messages = self._get_session(conversation), conversation.history
        if conversation.covered_count and not is_rewritten and self._random.random() < 0.5:
            messages = conversation.last_request + messages[conversation.covered_count :]
        window_tokens = WINDOW_BY_MODEL[conversation.model]
        body = {"model": conversation.model, "messages": messages, "max_tokens": REPLY_TOKENS}
        summarizer = FunctionSummarizer(summarize_markers, self._ladder.store.runner)
        options = StepOptions(window_tokens=window_tokens)
        result = session.run_step(StepInput(body, summarizer, options=options))
        session.wait()
        conversation.last_request = result.body["messages"]
        conversation.covered_count = len(conversation.history)
        assert_valid(result.body)
        assert count_tokens(result.body) + REPLY_TOKENS <= window_tokens, "over the window"
        assert result.tokens <= result.budget.limit_tokens, "over the limit"
        self._check_markers(conversation, session)
        self.counts.update(requests=1, compactions=bool(result.sleep))

    def _check_markers(self, conversation, session):
        name, history = conversation.name, conversation.history
        allowed_markers = find_markers(history) | conversation.history_by_pin.keys()
        conversation.seen_markers |= allowed_markers
        sent_markers = find_markers(conversation.last_request)
        assert not sent_markers - allowed_markers, f"{name} sends another conversation's text"
        assert not sent_markers & conversation.list_banned_markers(), f"{name} sends forgotten text"
        pinned_markers = find_markers([pin.text for pin in session.pins()])
        assert conversation.own_pins - conversation.forgotten_markers <= pinned_markers
        if history[-1]["content"] == CONFIRMATION and not conversation.has_forgotten(history[-1]):
            typed = (m for m in reversed(conversation.last_request) if m["content"][:1] != "<")
            text_before_notes = next(typed)["content"].partition("\n\n<")[0]
            assert text_before_notes == CONFIRMATION, f"{name} drops a new message"

    def _check_export(self, conversation):
        """Nothing was deleted except what this conversation or an ancestor has forgotten."""
        exported = self._get_session(conversation).export()
        for message, stored in zip(conversation.history, exported, strict=True):
            if conversation.has_forgotten(message):
                assert stored == PLACEHOLDER
            elif (markers := find_markers(message)) & conversation.forgotten_markers:
                assert find_markers(stored) == markers - conversation.forgotten_markers
            elif conversation.began_as_output:
                assert _remove_thinking(stored) == _remove_thinking(message)
            else:
                assert stored == message

    def _check_files(self, markers):
        """A marker is in no file once every conversation that has seen it has forgotten it."""
        for conversation in self._conversations:
            markers = markers - (conversation.seen_markers - conversation.list_banned_markers())
        data = b"".join(path.read_bytes() for path in Path(self._archive_directory).iterdir())
        assert not [marker for marker in markers if marker.encode() in data], "still on disk"
        self.counts.update(erased_markers=len(markers))

    def _list_descendants(self, ancestor):
        return [each for each in self._conversations if each.descends_from(ancestor)]

    def _open_ladder(self):
        if self._ladder:
            self._ladder.close()
        self._ladder = Ladder(archive_directory=self._archive_directory, **self._settings)

    def _choose_settings(self):
        return {name: self._random.choice(values) for name, values in SETTING_VALUES.items()}

    def _choose_prefix(self, conversation):
        history = conversation.history
        stops = [index for index, message in enumerate(history) if message["role"] == "assistant"]
        return history[: self._random.choice([*stops, len(history)])]

    def _choose_start(self, source):
        """Return a history that starts as that of `source`, and perhaps its output for it."""
        if self._random.random() < 0.3:
            return list(source.history), source.last_request
        history = self._choose_prefix(source)
        if len(history) - 1 in _find_user_indexes(history) and self._random.random() < 0.5:
            history[-1] = make_user(self._generate_text())
        return history, []

    def _generate_turn(self, conversation):
        if self._random.random() < 0.4:
            return [make_assistant(self._generate_text()), make_user(self._generate_text())]
        if conversation.is_anthropic:
            thinking = self._random.choice([None, generate_prose(30) + self._create_marker()])
            return make_anthropic_step(self._generate_text(), f"t{self._marker_count}", thinking)
        content = self._random.choice(["", self._generate_text()])
        path = json.dumps(self._create_marker())
        return make_tool_step(self._generate_text(), "write", content=content, path=path)

    def _create_marker(self):
        self._marker_count += 1
        return f"mk{self._marker_count}z"

    def _generate_text(self):
        word_count = self._random.choice([0, 10, 40, 40, 150, 150, 300, 300, 600, 2000])
        filler = self._random.choice(_FILLER_GENERATORS)(word_count)
        return f"Which order is {self._create_marker()}? {filler}"


def _remove_thinking(message):
    has_thinking = find_blocks(message, "thinking")
    return message | {"content": message["content"][1:]} if has_thinking else message


def _find_user_indexes(history):
    return [
        index
        for index, message in enumerate(history)
        if message["role"] == "user" and isinstance(message["content"], str)
    ]
