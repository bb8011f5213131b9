"""Measure a policy's requests: what a provider would bill, and how much reused text they retain.

An item (a name or a line) is reused when a reply contains it long after its last occurrence. It is
"in view" if the request for that reply still contains it. The rules that extract items are
deliberately simple, and independent of the rules that select a checkpoint's content.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress, count, pairwise
from operator import ne
from typing import NamedTuple

from ctxladder.core.economy import Pricing
from ctxladder.core.extraction.actions import parse_tool_call
from ctxladder.core.messages import Message, PartKind
from ctxladder.core.prices import TOKENS_PER_RATE_UNIT, Prices
from ctxladder.formats.chat import read_message
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.metadata import RecordedUsage
from ctxladder.formats.request import read_cache_ttl_seconds, read_timestamp
from ctxladder.replay.recording import Recording

MIN_LINE_CHARS = 30
_FILE_EXTENSIONS = (
    "c|cpp|cs|css|csv|go|h|html|java|jsx?|json|log|md|php|py|rb|rs|sh|sql|toml|tsx?|txt|ya?ml"
)
_WORD_PATTERN = re.compile(rf"\w[\w-]{{2,99}}(?:\.(?:{_FILE_EXTENSIONS})\b)?", re.ASCII)
_NAME_PATTERN = re.compile(r"(?=.{6}).*?(?:[a-z][A-Z]|\w_\w|[A-Za-z]\d|\.|\w-\w+-\w)")
_LINE_PREFIX_PATTERN = re.compile(r"[\s+-]*(?:\d+[→\t:|-][\s+-]*)?")  # diff marks, line numbers


class TextItems(NamedTuple):
    """The names and long lines in a message. The field names are keys of `PolicyMetrics.counts`."""

    names: frozenset[str]  # file names, symbols, ids and hashes
    lines: frozenset[str]


def _extract_items(message: Message) -> TextItems:
    text = "\n".join(
        parse_tool_call(part).text if part.kind is PartKind.CALL else part.text
        for part in message.parts
    )
    names = filter(_NAME_PATTERN.match, set(_WORD_PATTERN.findall(text)))
    return TextItems(frozenset(names), frozenset(_iter_long_lines(text)))


def _iter_long_lines(text: str) -> Iterator[str]:
    """Yield the lines that have at least MIN_LINE_CHARS once their prefix is stripped."""
    for line in text.splitlines():
        if len(line) >= MIN_LINE_CHARS and (prefix := _LINE_PREFIX_PATTERN.match(line)):
            content = line[prefix.end() :].rstrip()
            if len(content) >= MIN_LINE_CHARS:
                yield content


class ReuseIndex:
    """The items that each reply reuses from more than `min_distance_tokens` earlier.

    Attributes:
        items_by_step: The reused items in each step's reply.
        items_by_log_index: For each message in `recording.log`, its items that any reply reuses.
    """

    def __init__(self, recording: Recording, min_distance_tokens: int) -> None:
        self.items_by_step: dict[int, TextItems] = {}
        last_offsets: dict[str, int] = {}  # the token offset of each item's latest occurrence
        offset, message_items = 0, list(map(_extract_items, recording.log))
        for index, items in enumerate(message_items, recording.system_message_count):
            if index in recording.full_tokens_by_step:
                cutoff_offset = offset - min_distance_tokens
                reused_groups = (
                    {item for item in group if last_offsets.get(item, offset) < cutoff_offset}
                    for group in items
                )
                self.items_by_step[index] = TextItems(*map(frozenset, reused_groups))
            offset += recording.log[index - recording.system_message_count].tokens
            last_offsets |= dict.fromkeys(items.names | items.lines, offset)
        self._all_reused_items = frozenset(
            item for items in self.items_by_step.values() for group in items for item in group
        )
        self.items_by_log_index = [self._filter_reused_items(items) for items in message_items]

    def find_reused_items(self, message: Message) -> frozenset[str]:
        """Return the items in `message` that any reply reuses."""
        return self._filter_reused_items(_extract_items(message))

    def _filter_reused_items(self, items: TextItems) -> frozenset[str]:
        return (items.names | items.lines) & self._all_reused_items


class _MeasuredMessage(NamedTuple):
    raw: Json
    tokens: int
    reused_items: frozenset[str]


@dataclass(frozen=True)
class _Prompt:
    """A request's messages after the system prompt, with totals that the next request reuses."""

    token_offsets: list[int]  # the size of each prefix, starting with the fixed prompt alone
    messages: list[_MeasuredMessage] = field(default_factory=list)
    raws: list[Json] = field(default_factory=list)
    reused_items: frozenset[str] = frozenset()

    @property
    def tokens(self) -> int:
        return self.token_offsets[-1]

    def find_message(self, index: int, raw: Json) -> _MeasuredMessage | None:
        """Return the message at `index` if it equals `raw`. Summary requests have no `time`."""
        if index < len(self.raws) and self.raws[index] | {"time": 0} == raw | {"time": 0}:
            return self.messages[index]
        return None

    def replace_suffix(self, start: int, added: list[_MeasuredMessage]) -> "_Prompt":
        """Return a copy that has `added` instead of the messages from index `start` on."""
        messages = self.messages[:start] + added
        if start < len(self.messages):
            reused_items = frozenset[str]().union(*(each.reused_items for each in messages))
        else:
            reused_items = self.reused_items.union(*(each.reused_items for each in added))
        offsets = accumulate((each.tokens for each in added), initial=self.token_offsets[start])
        raws = self.raws[:start] + [each.raw for each in added]
        return _Prompt([*self.token_offsets[:start], *offsets], messages, raws, reused_items)

    def count_shared_messages(self, other: "_Prompt") -> int:
        """Return the length of the prefix that both prompts have."""
        return _count_common_prefix(self.messages, other.messages)

    def count_shared_tokens(self, other: "_Prompt") -> int:
        """Return the size of that prefix, including the fixed prompt."""
        return self.token_offsets[self.count_shared_messages(other)]


@dataclass
class PolicyMetrics:
    """The measurements of one policy on one conversation.

    Attributes:
        request_tokens: The size of each agent request.
        step_costs: The cost of each step in dollars, including its summary calls.
        counts: "summary calls"; "rewrites", the requests that do not extend the previous one;
            the reused "names" and "lines"; and of those, "names in view" and "lines in view".
    """

    request_tokens: list[int] = field(default_factory=list)
    step_costs: list[float] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


class PolicyEvaluator:
    """Computes `PolicyMetrics` for the requests that a policy makes on `recording`.

    The simulated prompt cache holds the previous agent request and the current step's earlier
    requests. The former expires if the time between two steps exceeds the cache lifetime. If
    the log records usage, the former instead misses what the client's request missed.

    Attributes:
        last_request_tokens: The size of the latest agent request, or None if it is an estimate.
    """

    def __init__(
        self,
        recording: Recording,
        reuse_index: ReuseIndex,
        prices_by_model: Mapping[str, Prices] | None = None,
    ) -> None:
        """`prices_by_model` applies to the steps whose recorded usage names one of its models."""
        self._recording, self._reuse_index = recording, reuse_index
        self._prices_by_model = prices_by_model or {}
        self.last_request_tokens: int | None = None
        usages = self._usages = recording.recorded.usages
        self._has_cache = not usages or any(usage.cached_tokens for usage in usages.values())
        self._has_cache_writes = any(usage.cache_write_tokens for usage in usages.values())
        self._previous_usages = {
            step: usages.get(previous_step)
            for previous_step, step in pairwise(recording.full_tokens_by_step)
            if step not in recording.recorded.compactions
        }
        self._requested_cache_seconds = read_cache_ttl_seconds(recording.body, recording.messages)
        input_messages = recording.messages[recording.system_message_count :]
        self._originals_by_id = {
            id(raw): _MeasuredMessage(raw, message.tokens, reused_items)
            for message, input_message, reused_items in zip(
                recording.log, input_messages, reuse_index.items_by_log_index, strict=True
            )
            for raw in (input_message, message.raw)
        }

    def measure_steps(self, steps: Iterable[list[Json]], pricing: Pricing) -> PolicyMetrics:
        """Return the metrics of `steps`, one list of request records per step, under `pricing`."""
        metrics = PolicyMetrics()
        cache_seconds = max(pricing.prices.cache_lifetime_seconds, self._requested_cache_seconds)
        previous_prompt = _Prompt([self._recording.fixed_tokens])
        previous_time = None
        for requests in steps:
            step = requests[0]["step"]
            step_time = read_timestamp(self._recording.messages[step - 1])
            has_expired = (
                step_time is not None
                and previous_time is not None
                and step_time - previous_time > cache_seconds
            )
            previous_time, is_first_step = step_time, not metrics.step_costs
            cached_prompt = None if is_first_step else previous_prompt
            step_prompts: list[_Prompt] = []
            metrics.step_costs.append(0.0)
            for request in requests:
                prompt = self._measure_prompt(request["messages"], previous_prompt, cached_prompt)
                cached_tokens = self._has_cache * max(
                    self._count_carried_tokens(step, prompt, cached_prompt, has_expired),
                    max(map(prompt.count_shared_tokens, step_prompts), default=0),
                )
                step_prompts.append(prompt)
                if request["purpose"] == "summary":
                    self._add_summary_request(metrics, pricing, request, prompt, cached_tokens)
                else:
                    self._add_agent_request(metrics, pricing, request, prompt, cached_tokens)
                    prefix_length = prompt.count_shared_messages(previous_prompt)
                    metrics.counts["rewrites"] += prefix_length < len(previous_prompt.messages)
                    previous_prompt = prompt
        return metrics

    def measure_recorded_requests(self, prices: Prices) -> PolicyMetrics:
        """Return the sizes and costs that the log records. What was in view is not measured.

        A step without usage is taken to extend the previous request, and to hit the cache.
        """
        metrics, recording = PolicyMetrics(), self._recording
        compactions = recording.recorded.compactions
        prompt_tokens = previous_full_tokens = 0
        for step, full_tokens in recording.full_tokens_by_step.items():
            cached_tokens = prompt_tokens * self._has_cache
            prompt_tokens += full_tokens - previous_full_tokens
            previous_full_tokens = full_tokens
            if usage := self._usages.get(step):
                prompt_tokens, cached_tokens = usage.prompt_tokens, usage.cached_tokens
            output_tokens = self._count_output_tokens(step)
            cost = self._compute_cost(usage, prices, prompt_tokens, cached_tokens, output_tokens)
            if summary := compactions.get(step):
                token_counts = summary.prompt_tokens, summary.cached_tokens, summary.output_tokens
                cost += self._compute_cost(summary, prices, *token_counts)
                metrics.counts["summary calls"] += 1
            metrics.request_tokens.append(prompt_tokens)
            metrics.step_costs.append(cost)
        metrics.counts["rewrites"] = len(compactions)
        return metrics

    def _count_carried_tokens(
        self, step: int, prompt: _Prompt, previous_prompt: _Prompt | None, has_expired: bool
    ) -> int:
        """Return the tokens of `prompt` that were cached before `step`."""
        usage, previous_usage = self._usages.get(step), self._previous_usages.get(step)
        if previous_prompt is None:  # another session may have cached the fixed prompt
            return usage.cached_tokens if usage else 0
        prefix_tokens = prompt.count_shared_tokens(previous_prompt)
        if not usage or not previous_usage:
            return 0 if has_expired else prefix_tokens
        if usage.cached_tokens <= max(
            self._recording.fixed_tokens, previous_usage.prompt_tokens // 2
        ):
            return min(prefix_tokens, usage.cached_tokens)  # the conversation was evicted
        if prefix_tokens < previous_prompt.tokens:
            return prefix_tokens
        # Only its end was missed. The count is negative if the provider cached its reply too.
        missed_tokens = previous_usage.prompt_tokens - usage.cached_tokens
        return max(prefix_tokens - missed_tokens, 0)

    def _count_output_tokens(self, step: int) -> int:
        recording, usage = self._recording, self._usages.get(step)
        reply = recording.log[step - recording.system_message_count]
        if not usage:
            return reply.tokens
        if not usage.is_output_partial:
            return usage.output_tokens
        return max(usage.output_tokens, sum(part.tokens for part in reply.parts))

    def _compute_cost(
        self,
        usage: RecordedUsage | None,
        default_prices: Prices,
        prompt_tokens: int,
        cached_tokens: int,
        output_tokens: int,
    ) -> float:
        """Return the cost of a request that takes the place of the one that had `usage`."""
        if not usage or not (prices := self._prices_by_model.get(usage.model)):
            return default_prices.compute_cost(prompt_tokens, cached_tokens, output_tokens)
        # `compute_cost` bills all uncached input as a cache write, so deduct what was not written.
        unwritten_tokens = prompt_tokens - cached_tokens
        if self._has_cache_writes:
            recorded_tokens = usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens
            unwritten_tokens = min(unwritten_tokens, recorded_tokens)
        rates = prices.get_rates(prompt_tokens)
        surcharge = (rates.cache_write - rates.uncached) / TOKENS_PER_RATE_UNIT
        cost = prices.compute_cost(prompt_tokens, cached_tokens, output_tokens)
        return cost - max(unwritten_tokens, 0) * surcharge

    def _add_agent_request(
        self,
        metrics: PolicyMetrics,
        pricing: Pricing,
        request: Json,
        prompt: _Prompt,
        cached_tokens: int,
    ) -> None:
        step, prompt_tokens = request["step"], prompt.tokens
        self.last_request_tokens = prompt_tokens if self._usages else None
        metrics.request_tokens.append(prompt_tokens)
        metrics.step_costs[-1] += self._compute_cost(
            self._usages.get(step),
            pricing.prices,
            prompt_tokens,
            cached_tokens,
            self._count_output_tokens(step),
        )
        for kind, reused in self._reuse_index.items_by_step[step]._asdict().items():
            in_view_count = len(reused & prompt.reused_items)
            metrics.counts.update({kind: len(reused), f"{kind} in view": in_view_count})

    def _add_summary_request(
        self,
        metrics: PolicyMetrics,
        pricing: Pricing,
        request: Json,
        prompt: _Prompt,
        cached_tokens: int,
    ) -> None:
        metrics.step_costs[-1] += self._compute_cost(
            self._usages.get(request["step"]) if pricing.summary_is_cached else None,
            pricing.summary_prices or pricing.prices,
            prompt.tokens,
            cached_tokens if pricing.summary_is_cached else 0,
            request["output_tokens"],
        )
        metrics.counts["summary calls"] += 1

    def _measure_prompt(
        self, messages: list[Json], previous: _Prompt, cached: _Prompt | None
    ) -> _Prompt:
        """Measure the messages after the system prompt and after the prefix of `previous`.

        An edited message is not parsed again if `previous` or `cached` has it at the same index.
        """
        raws = messages[self._recording.system_message_count :]
        start = _count_common_prefix(raws, previous.raws)
        added = [
            self._originals_by_id.get(id(raw))
            or previous.find_message(index, raw)
            or (cached and cached.find_message(index, raw))
            or self._measure_edited_message(raw)
            for index, raw in enumerate(raws[start:], start)
        ]
        return previous.replace_suffix(start, added)

    def _measure_edited_message(self, raw: Json) -> _MeasuredMessage:
        message = read_message(raw, "a message")
        tokens = round(message.tokens * self._recording.recorded.token_scale)
        return _MeasuredMessage(raw, tokens, self._reuse_index.find_reused_items(message))


def _count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading items that are equal in both sequences."""
    if first[: len(second)] == second:  # the usual case, and faster
        return len(second)
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
