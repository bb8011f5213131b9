"""A conversation's current context: its size, its parts, and the text of each part."""

from dataclasses import dataclass

from ctxladder.api.host import StepResult
from ctxladder.core.economy import GROWTH_SAMPLE_SIZE
from ctxladder.core.messages import PartKind, format_reference
from ctxladder.core.text import truncate_middle, truncate_to_line
from ctxladder.core.view import Context, Section
from ctxladder.formats.json_values import Json, dump_json
from ctxladder.hosts.dsh.conversation import Conversation
from ctxladder.hosts.dsh.ui.budget import BudgetInputs, describe_limits, encode_parts
from ctxladder.hosts.dsh.words import format_string

MAX_PART_TOKENS = 50_000  # of the displayed text of one part


@dataclass(frozen=True)
class ContextSnapshot:
    conversation: Conversation
    result: StepResult
    context: Context

    @classmethod
    def measure(cls, conversation: Conversation) -> "ContextSnapshot":
        return cls(conversation, *conversation.measure_context())

    def build_meter(self, language: str) -> Json:
        result = self.result
        limits = describe_limits(result.calculator, self.conversation.route, language)
        trigger_tokens = None if limits["noRoom"] else result.trigger_tokens
        return limits | {
            "auto": result.calculator.settings.auto,
            "tokens": result.tokens,
            "window": result.calculator.window_tokens or None,
            "limit": result.budget.limit_tokens if result.budget else None,
            "threshold": trigger_tokens,
            "fullness": trigger_tokens and min(1, result.tokens / max(trigger_tokens, 1)),
            "sleeps": len(self.conversation.session.list_compactions()),
        }

    def build_budget_inputs(self) -> BudgetInputs:
        calculator, conversation = self.result.calculator, self.conversation
        forecast = calculator.forecast
        return BudgetInputs(
            conversation.route,
            calculator.fixed_tokens,
            self.context.checkpoint_tokens,
            forecast.growth_tokens if forecast else self._estimate_growth_tokens(),
            calculator.calibration,
            conversation.is_automatic,
        )

    def extract_title(self) -> str:
        """Return the start of the user's first message."""
        texts = (message.authored_text for message in self.context.log if message.has_user_text)
        return truncate_to_line(next(texts, ""), 80)

    def list_parts(self, language: str) -> list[Json]:
        """Return the request's parts in order, and then the tokens left before the trigger."""
        result, scale = self.result, self.result.calculator.calibration.scale
        tokens_by_name = {
            name: round(scale * sum(section.tokens for section in sections))
            for name, sections in self._group_sections().items()
        }
        tokens_by_name["round"] = round(scale * result.round_tokens)
        fixed_tokens = max(0, result.tokens - sum(tokens_by_name.values()))
        available_tokens = max(0, (result.trigger_tokens or 0) - result.tokens)
        tokens_by_name = {"fixed": fixed_tokens, **tokens_by_name, "room": available_tokens}
        return encode_parts(tokens_by_name, language)

    def render_part(self, name: str, language: str) -> str:
        """Return the text that the model receives for the part `name`."""
        if name == "fixed":
            request = self.conversation.build_request(self.conversation.build_surface())
            texts = [request.get("system", ""), *map(dump_json, request.get("tools", ()))]
        elif name == "round":
            indexes = self.context.tokens_by_index
            texts = [text for index in indexes for text in self._render_message(index)]
        else:
            texts = [section.text for section in self._group_sections().get(name, ())]
        return truncate_middle(
            "\n\n".join(filter(None, texts)),
            MAX_PART_TOKENS,
            lambda count: format_string(language, "not_shown", count=count),
        )

    def _estimate_growth_tokens(self) -> float:
        """Return what economy mode would estimate, without loading the archived messages."""
        log = self.conversation.log
        start = max(0, len(log.originals) - GROWTH_SAMPLE_SIZE)
        reply_count = sum(usage.reply_index >= start for usage in log.usages[-GROWTH_SAMPLE_SIZE:])
        return sum(log.originals.token_counts[start:]) / (reply_count + 1)

    def _group_sections(self) -> dict[str, list[Section]]:
        sections_by_name: dict[str, list[Section]] = {}
        for section in self.result.checkpoint.sections if self.result.checkpoint else ():
            name = section.name if section.kind == "tier" else section.kind
            sections_by_name.setdefault(name, []).append(section)
        return sections_by_name

    def _render_message(self, index: int) -> list[str]:
        """Return the text of the message at `index`, and of each message inserted after it."""
        message, view = self.context.log[index], self.context.view
        stubs, lines = view.stubs.get(index, {}), [f"[{format_reference(index)} {message.role}]"]
        for part_index, part in enumerate(message.parts):
            text = stubs[part_index].text if part_index in stubs else part.text or f"({part.name})"
            lines.append(f"{part.name} {text}" if part.kind is PartKind.CALL else text)
        inserted_texts = (each.text for each in view.inserted_messages if each.index == index)
        return ["\n".join(lines), *inserted_texts]
