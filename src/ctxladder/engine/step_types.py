"""The input and the result of a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ctxladder.core.budget import Budget
from ctxladder.core.budget_calculator import BudgetCalculator
from ctxladder.core.localization import Notice
from ctxladder.core.report import CompactionReport
from ctxladder.core.view import Checkpoint, ExternalCompaction, View
from ctxladder.engine.measurement import Usage
from ctxladder.engine.summaries import Summarizer
from ctxladder.formats.json_values import Json


@dataclass(frozen=True)
class StepOptions:
    compact: bool = False  # compact now, whatever the trigger
    wait: bool = False  # wait for a summary that is due, instead of compacting late
    window_tokens: int = 0  # of the model that the host routes to; the setting overrides it
    external_compaction: ExternalCompaction | None = None  # how far the host's own log is compacted
    is_sent: bool = True  # the result goes to the model, which uses up temporary pins
    focus: str = ""  # what the summary must keep; implies `compact`
    include_handle: bool = False  # set `StepResult.handle`
    include_messages: bool = True  # False if the host applies `StepResult.view` itself
    has_immutable_messages: bool = False  # so the same object need not be compared again
    is_auxiliary: bool = False  # the reply is not a turn, so compact only to fit
    archive_tool_prefix: str | None = None  # precedes `archive_search`, if the model has that tool


@dataclass(frozen=True)
class StepInput:
    """`body` is an OpenAI Chat or Anthropic Messages request, and may hold an `OmittedPrefix`."""

    body: Mapping[str, Any]
    summarizer: Summarizer | None = None  # makes the summary calls that this step starts
    usage: Usage | None = None
    options: StepOptions = field(default_factory=StepOptions)


@dataclass(frozen=True)
class StepResult:
    """What a step measured and did. `session.last` is the latest one."""

    body: Json = field(repr=False)  # the request to send
    tokens: int  # its estimated size, in the provider's tokens
    round_tokens: int  # the estimated size of the messages after the checkpoint
    calculator: BudgetCalculator
    view: View  # for a host that keeps its own log
    notices: tuple[Notice, ...] = ()
    sleep: CompactionReport | None = None  # the report of the compaction, if there was one
    reason: Notice | None = None  # why it compacted, or why not
    handle: str = ""  # opens the archived part of this step's history, if the options ask for it

    @property
    def budget(self) -> Budget | None:
        """The limits that the step worked within, or None while no limit is known."""
        return self.calculator.budget

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint in the request, or None before the first compaction."""
        return self.view.checkpoint

    @property
    def trigger_tokens(self) -> int | None:
        """The request size, in the provider's tokens, at which the next compaction is due."""
        return self.calculator.compute_trigger_tokens(
            self.checkpoint.tokens if self.checkpoint else 0
        )
