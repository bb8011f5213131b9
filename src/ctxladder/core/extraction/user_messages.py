"""The user's messages, which a checkpoint quotes verbatim."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import chain

from ctxladder.core.extraction.short_replies import (
    MAX_CONTEXT_CHARACTERS,
    SHORT_REPLY_TOKENS,
    find_reply_context,
    is_continuation,
)
from ctxladder.core.extraction.statements import Reply, count_cues
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import format_reference
from ctxladder.core.terms import extract_query_terms, is_acknowledgement
from ctxladder.core.text import (
    TokenBudget,
    escape_attribute,
    escape_frame_tags,
    extract_terms,
    is_question,
    split_sentences,
    truncate_middle,
)
from ctxladder.core.tokens import estimate_tokens

# The limits on retained messages, which are many times what a checkpoint shows.
MAX_MESSAGE_COUNT, MAX_TOTAL_CHARACTERS = 1000, 500_000
MAX_ANALYZED_CHARACTERS = 20_000  # of one message
LONG_MESSAGE_TOKENS = 200
MAX_CONTINUATION_COUNT = 4  # later messages, over which a request remains pending
MIN_TRUNCATED_TOKENS, MAX_TRUNCATED_TOKENS = 100, 400
RARE_TERM_MESSAGE_COUNT = 3  # a term in at most this many messages identifies a topic
DUPLICATE_TERM_FRACTION = 0.8
RECENT_MESSAGE_COUNT = 5
_TAGS = "<user-words>", "</user-words>"

# Raises the rank of a message. It matters only if no summarizer recorded the rule as a note.
_RULE_HINT = re.compile(
    r"\b(?:never|always|from now on|going forward|must|do not|don['’]?t|remember|rules?|forbidden"
    r"|not allowed|whenever|every time|call me|avoid|prefer|make sure|no longer)\b"
    r"|不要|不许|不准|不得|禁止|请勿|务必|永远|始终|一律|从现在|今后|以后|记住|规则|必须|只能|每次|别再",
    re.IGNORECASE,
)
_QUALIFIER = re.compile(r"(?:That|But|However|Except|Unless|Only)\b|但|不过|除非|那是")
_OUTLINE_LINE = re.compile(r"^ {0,3}(?:#{1,4} |\d{1,2}[.)、] ?\D|[-*] )", re.MULTILINE)
_RENDERED_MESSAGE = re.compile(
    r"^<said([^>]*)>([^<]*+(?:<(?!/said>)[^<]*+)*+)</said>$", re.MULTILINE
)
_RENDERED_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


class MessageKind(Enum):
    TYPED = auto()
    TOOL_ANSWER = auto()  # the user's answer or refusal, inside a tool result
    APPROVED_PLAN = auto()  # the assistant's plan, which the user approved through a tool
    PROPOSAL = auto()  # the assistant's list of steps, to which the user gave a short reply


@dataclass(eq=False)
class UserMessage:
    """Text from the message at `index`.

    Attributes:
        attributes: Rendered in the opening tag, unless empty.
        final_reply: The start of the reply that ended this message's turn, or "".
        is_continuation: Whether it continues the previous typed message's request.
        is_reopened: Whether `final_reply` ended with a question whose answer is being acted on.
    """

    index: int
    text: str
    attributes: dict[str, str] = field(default_factory=dict)
    kind: MessageKind = MessageKind.TYPED
    final_reply: str = ""
    is_continuation: bool = False
    is_reopened: bool = False

    @cached_property
    def tokens(self) -> int:
        return estimate_tokens(" ".join([self.text, *self.attributes.values()]))

    @cached_property
    def terms(self) -> frozenset[str]:
        """The terms without numbers, so that messages from one template are near-duplicates."""
        text = f"{self.text[:MAX_ANALYZED_CHARACTERS]} {self.attributes.get('answering', '')}"
        return frozenset(extract_terms(re.sub(r"\d+", " ", text)))

    @cached_property
    def topic_terms(self) -> frozenset[str]:
        """The terms that are not stop words."""
        terms = extract_query_terms(self.text[:2000])
        return frozenset(term for term, weight in terms.items() if weight == 1 and len(term) > 1)

    @cached_property
    def cue_count(self) -> int:
        return count_cues(self.text[:1000])

    @cached_property
    def is_request(self) -> bool:
        return self.kind is MessageKind.TYPED and not is_acknowledgement(self.text)

    @cached_property
    def is_plan(self) -> bool:
        """Whether it is an approved plan, or a long message with headings or list items."""
        if self.kind is not MessageKind.TYPED:
            return self.kind is MessageKind.APPROVED_PLAN
        return self.tokens > LONG_MESSAGE_TOKENS and len(_OUTLINE_LINE.findall(self.text)) >= 4

    @cached_property
    def rule_sentences(self) -> list[str]:
        """The sentences that match `_RULE_HINT`, each with a qualifier that follows it."""
        text = (
            self.text[:MAX_ANALYZED_CHARACTERS] + "\n" + self.text[MAX_ANALYZED_CHARACTERS:][-2000:]
        )
        sentences = split_sentences(text) if _RULE_HINT.search(text) else []
        return [
            f"{sentence} {following}" if _QUALIFIER.match(following) else sentence
            for sentence, following in zip(sentences, [*sentences[1:], ""], strict=False)
            if len(sentence) <= 400 and _RULE_HINT.search(sentence) and not is_question(sentence)
        ][:20]


class UserMessages:
    """The user's messages in log order. An exact repeat replaces its earlier occurrence."""

    def __init__(self) -> None:
        self._messages: dict[tuple[str, ...], UserMessage] = {}
        self._added_count = self._added_characters = 0  # since the last pruning
        self._turn: list[UserMessage] = []  # the messages that the assistant is responding to
        self._has_turn_reply = False

    def __iter__(self) -> Iterator[UserMessage]:
        return iter(self._messages.values())

    def add_typed_text(
        self, index: int, text: str, attributes: dict[str, str], reply: Reply | None
    ) -> None:
        """Record `text`. `reply` is the assistant's message that it follows, if there is one."""
        previous_reply = reply.text if reply else ""
        context = find_reply_context(text, previous_reply)
        is_short = estimate_tokens(text[:200]) <= SHORT_REPLY_TOKENS and not is_question(text)
        has_steps = is_short and len(_OUTLINE_LINE.findall(previous_reply)) >= 3
        if reply and has_steps and (is_question(previous_reply) or is_acknowledgement(text)):
            proposal_attributes = {"by": "assistant", "role": "proposal"}
            self.add(
                UserMessage(reply.index, previous_reply, proposal_attributes, MessageKind.PROPOSAL)
            )
        message = UserMessage(index, text, attributes | {"answering": context})
        final_reply = previous_reply if reply and reply.is_final else ""
        message.is_continuation = is_continuation(text, final_reply)
        is_turn_over = any(each.final_reply for each in self._turn)
        if message.is_continuation and is_question(final_reply) and not is_question(text):
            # The question may have been a request for details, so the work may not be done.
            for each in self._turn:
                each.is_reopened = bool(each.final_reply)
            self._turn = self._turn[-MAX_CONTINUATION_COUNT:]
        elif self._has_turn_reply and (message.is_request or is_turn_over):
            self._turn = []
        self._turn, self._has_turn_reply = [*self._turn[-20:], message], False
        self.add(message)

    def record_reply(self, final_text: str) -> None:
        """Record an assistant message: its text if it ends the turn, or "" if work continues."""
        self._has_turn_reply = True
        # After a question, a new request ends the turn, but an acknowledgement continues it.
        final_reply = "" if is_question(final_text) and len(final_text) < 200 else final_text[:300]
        for message in self._turn:
            if not message.is_reopened:
                message.final_reply = final_reply
            elif final_text:
                message.is_reopened = False

    def add(self, message: UserMessage) -> None:
        key = (message.text, *message.attributes.values())
        self._messages.pop(key, None)
        self._messages[key] = message
        self._added_count += 1
        self._added_characters += len(message.text)
        if self._added_count > MAX_MESSAGE_COUNT or self._added_characters > MAX_TOTAL_CHARACTERS:
            self._prune_messages()

    def import_checkpoint(self, text: str, index: int) -> None:
        """Record the user's words in `text`, a checkpoint that this archive does not know."""
        section = text.partition(f"\n{_TAGS[0]}\n")[2].partition(f"\n{_TAGS[1]}")[0]
        for tag, body in _RENDERED_MESSAGE.findall(section):
            attributes = dict(_RENDERED_ATTRIBUTE.findall(tag))
            kind = MessageKind.TOOL_ANSWER if "via" in attributes else MessageKind.TYPED
            if attributes.get("by") == "assistant":
                kind = MessageKind.APPROVED_PLAN if "via" in attributes else MessageKind.PROPOSAL
            self.add(UserMessage(index, body, attributes, kind))

    def list_pending(self) -> list[UserMessage]:
        """Return the last request, the last message, and the longest that they continue."""
        messages = [each for each in self if each.kind is not MessageKind.PROPOSAL]
        request = next((each for each in reversed(messages) if each.is_request), None)
        typed = [each for each in messages if each.kind is MessageKind.TYPED]
        continued = typed[-1:]
        for message in reversed(typed[-1 - MAX_CONTINUATION_COUNT : -1]):
            if not continued[-1].is_continuation:
                break
            continued.append(message)
        longest = max(continued, key=lambda each: len(each.text), default=None)
        return list(dict.fromkeys(filter(None, (request, *messages[-1:], longest))))

    def list_plans(self, is_pending: bool) -> list[UserMessage]:
        """Return the newest plan, a proposal that is being carried out, and the first message."""
        messages, pending = list(self), self.list_pending()
        plans = [each for each in messages if each.is_plan][-1:]
        if is_pending and pending:
            start = max(messages.index(pending[0]) - 1, 0)
            plans += [each for each in messages[start:] if each.kind is MessageKind.PROPOSAL][-1:]
        first = [each for each in messages[:1] if each.is_plan or each.tokens < 500]
        return list(dict.fromkeys(plans + first))

    def _prune_messages(self) -> None:
        retained = {*self.list_pending(), *self.list_plans(is_pending=True)}
        remaining_characters = MAX_TOTAL_CHARACTERS
        for message in _rank_messages(list(self), keep_duplicates=True)[:MAX_MESSAGE_COUNT]:
            if len(message.text) <= remaining_characters:
                remaining_characters -= len(message.text)
                retained.add(message)
        self._messages = {key: each for key, each in self._messages.items() if each in retained}
        self._added_count = self._added_characters = 0


class MessageSelection:
    """The messages selected for one checkpoint: whole, truncated, or as excerpts."""

    def __init__(self, messages: UserMessages, formatter: PromptFormatter) -> None:
        self._source = messages
        self._messages = [each for each in messages if each.kind is not MessageKind.PROPOSAL]
        self._last_request = next(iter(messages.list_pending()), None)
        self._formatter = formatter
        self._elements: dict[UserMessage, str] = {}
        self._complete: set[UserMessage] = set()
        self._budget = TokenBudget(0)

    def add_required(self, messages: Sequence[UserMessage], max_tokens: int) -> None:
        """Add `messages` within `max_tokens` more tokens, truncating those that do not fit."""
        self._reset_budget(max_tokens)
        oversized = [each for each in messages if not self._try_add(each, each.text)]
        for rank, message in enumerate(oversized):
            self._try_add_truncated(
                message, self._budget.remaining_tokens // (len(oversized) - rank)
            )

    def add_remaining(self, max_tokens: int) -> None:
        """Add the other messages in order of rank, within `max_tokens` more tokens."""
        self._reset_budget(max_tokens)
        messages = self._messages
        total_tokens = sum(each.tokens + 12 for each in messages if each not in self._complete)
        ranked = _rank_messages(messages, keep_duplicates=total_tokens <= max_tokens)
        follow_ups = _find_follow_ups(messages)
        for message in [each for each in messages if each in self._elements]:
            self._try_add_follow_ups(message, follow_ups)
        for message in ranked:
            if self._budget.is_exhausted:
                break
            is_long = message.tokens > LONG_MESSAGE_TOKENS
            text = " … ".join(message.rule_sentences) if is_long else message.text
            if text and message not in self._elements:
                self._try_add_with_follow_ups(message, text, follow_ups)
        long_messages = [
            each
            for each in ranked
            if each.tokens > LONG_MESSAGE_TOKENS and each not in self._complete
        ]
        oversized = [
            each
            for each in long_messages
            if not self._try_add_with_follow_ups(each, each.text, follow_ups)
        ]
        for message in sorted(oversized, key=lambda each: -each.index)[:3]:
            self._try_add_truncated(
                message, min(self._budget.remaining_tokens, MAX_TRUNCATED_TOKENS)
            )

    def render(self) -> str:
        """Return the <user-words> element, or "" if nothing is selected."""
        lines = [self._elements[each] for each in self._source if each in self._elements]
        return "\n".join([_TAGS[0], *lines, _TAGS[1]]) if lines else ""

    def _reset_budget(self, max_tokens: int) -> None:
        self._budget = TokenBudget(max_tokens)
        if not self._elements:
            self._budget.try_reserve(*_TAGS)

    def _try_add_with_follow_ups(
        self, message: UserMessage, text: str, follow_ups: dict[UserMessage, list[UserMessage]]
    ) -> bool:
        """Add `message` only if the later messages that may revoke it fit as well."""
        if text == message.text and message.tokens > self._budget.remaining_tokens + 200:
            return False
        snapshot = dict(self._elements), set(self._complete), self._budget.remaining_tokens
        if self._try_add(message, text) and self._try_add_follow_ups(message, follow_ups):
            return True
        self._elements, self._complete, self._budget.remaining_tokens = snapshot
        return False

    def _try_add_follow_ups(
        self, message: UserMessage, follow_ups: dict[UserMessage, list[UserMessage]]
    ) -> bool:
        for later in follow_ups.get(message, ()):
            text = later.text
            if later.tokens > LONG_MESSAGE_TOKENS:
                sentences = split_sentences(text[:2000])
                related = [each for each in sentences if extract_terms(each) & message.topic_terms]
                text = " … ".join(dict.fromkeys([*related[:2], *later.rule_sentences]))
            if text and later not in self._elements and not self._try_add(later, text):
                return False
        return True

    def _try_add_truncated(self, message: UserMessage, max_tokens: int) -> None:
        """Add the head and tail of `message`, and the rule sentences from between them."""
        current_tokens = estimate_tokens(self._elements.get(message, ""))
        if max_tokens < max(MIN_TRUNCATED_TOKENS, current_tokens + 1):
            return
        rule_budget = TokenBudget(max_tokens // 3)
        rules = list(filter(rule_budget.try_reserve, message.rule_sentences))
        overhead_tokens = estimate_tokens(self._format_element(message, " … ".join(rules))) + 10
        format_marker = self._formatter.create_marker_formatter(message.index)
        text = truncate_middle(
            message.text, int(max_tokens * 0.97) - overhead_tokens, format_marker
        )
        self._try_add(message, " … ".join([text, *(rule for rule in rules if rule not in text)]))

    def _try_add(self, message: UserMessage, text: str) -> bool:
        if message in self._complete:
            return True
        element = self._format_element(message, text)
        if not self._budget.try_replace(self._elements.get(message, ""), element):
            return False
        self._elements[message] = element
        if text == message.text:
            self._complete.add(message)
        return True

    def _format_element(self, message: UserMessage, text: str) -> str:
        words = ["said"]
        words += [format_reference(message.index)] if self._formatter.include_references else []
        attributes = message.attributes
        if message.final_reply and (message is self._last_request or message.is_reopened):
            attributes = attributes | {"outcome": message.final_reply[:160]}
        words += [
            f'{name}="{escape_attribute(value, MAX_CONTEXT_CHARACTERS)}"'
            for name, value in attributes.items()
            if value
        ]
        words += ["handled"] if message.final_reply and not message.is_reopened else []
        words += ["excerpt"] if text != message.text else []
        return f"<{' '.join(words)}>{escape_frame_tags(text)}</said>"


def _rank_messages(messages: Sequence[UserMessage], keep_duplicates: bool) -> list[UserMessage]:
    """Return `messages`, best first: distinctive, short and recent ones.

    Acknowledgements and near-duplicates of later messages come last if `keep_duplicates` is set,
    and are otherwise omitted.
    """
    message_counts = Counter(chain.from_iterable(message.terms for message in messages))
    later_terms: set[str] = set()
    scores, duplicates = {}, []
    for age, message in enumerate(reversed(messages)):
        terms = message.terms
        lowest_counts = sorted(map(message_counts.__getitem__, terms))[:8]
        is_repeat = 1 not in lowest_counts and (
            len(terms & later_terms) >= DUPLICATE_TERM_FRACTION * len(terms)
        )
        is_bare = is_acknowledgement(message.text) and not message.attributes.get("answering")
        later_terms |= terms
        if is_bare or (is_repeat and age >= RECENT_MESSAGE_COUNT and not message.rule_sentences):
            duplicates.append(message)
            continue
        rarity = sum(1 / count for count in reversed(lowest_counts))
        weight = (1 + rarity) * (1 + 4 * bool(message.rule_sentences) + message.cue_count)
        size_tokens = min(message.tokens, LONG_MESSAGE_TOKENS) + 20
        scores[message] = weight / size_tokens**0.5 * (1 + 2 / (1 + age))
    ranked = sorted(scores, key=lambda message: -scores[message])
    return ranked + duplicates if keep_duplicates else ranked


def _find_follow_ups(messages: Sequence[UserMessage]) -> dict[UserMessage, list[UserMessage]]:
    """Return, for each message, the later ones that share the most rare terms with it."""
    messages_by_term: defaultdict[str, list[UserMessage]] = defaultdict(list)
    for message in messages:
        for term in message.topic_terms:
            messages_by_term[term].append(message)
    shared_counts: defaultdict[UserMessage, Counter[UserMessage]] = defaultdict(Counter)
    for related in messages_by_term.values():
        if len(related) <= RARE_TERM_MESSAGE_COUNT:
            for rank, message in enumerate(related[:-1]):
                shared_counts[message].update(related[rank + 1 :])
    return {
        message: sorted(counts, key=lambda later: (-counts[later], -later.index))[:2]
        for message, counts in shared_counts.items()
    }
