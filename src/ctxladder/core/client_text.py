"""Text that a coding agent writes in the user's role, recognized by its first words."""

import re

# Names the message that stands in the log where a client replaced its history with a summary.
CLIENT_COMPACTION_NAME = "client-compaction"
# OpenCode sends this as the first user message, and its summary as the reply.
SUMMARY_QUESTION = "What did we do so far?"

_SUMMARY = re.compile(
    r"\s*+(?:This session is being continued from a previous conversation"  # Claude Code
    r"|Another language model started to solve this problem"  # Codex
    r"|The conversation history before this point was compacted"  # pi
    r"|This is an automatically generated checkpoint condensing)"  # dsh
)
_BRANCH_SUMMARY_OPENING = "The following is a summary of a branch that this conversation"  # pi
_RELAY_NOTICE = re.compile(  # dsh; the blocks after it are another agent's or a job's output
    r"Background subagent \S+ (?:finished|was stopped|ran out of room|declined|failed|ended)"
    r"|Agent \S+ sent a message: |background job \S+ \(|## Referenced sessions\n"
)
_AUXILIARY_PROMPT = re.compile(
    r"\s*+(?:CRITICAL: Respond with TEXT ONLY\.|Your task is to create a detailed summary of th"
    r"|\[SUGGESTION MODE:|The user stepped away and is coming back\."
    r"|<system-reminder>\s*+This is a side question from the user\."  # all Claude Code
    r"|You are performing a CONTEXT CHECKPOINT COMPACTION"  # Codex
    r"|You are now acting as a compaction engine)"  # dsh
)
_CONTINUATION_PROMPT = re.compile(
    r"\s*+(?:Continue if you have next steps, or stop and ask"  # OpenCode
    r"|Continue from where you left off\. (?:Note: this session|This session|The user may have))"
)
_PASSING_REMINDER = re.compile(  # Claude Code
    r"\s*+(?:<system-reminder>\s*+)?(?:The user hasn['’]t heard from you"
    r"|The (?:TodoWrite|task) tools? ha|This is a reminder that your todo"
    r"|The user (?:opened the file|selected the lines) )"
)
# Claude Code announces plan mode once, and its end. The last alternative is OpenCode's wording.
_PLAN_MODE_END = r"## Exited Plan Mode|Your operational mode has changed from plan to build"
_PLAN_MODE_CHANGE = re.compile(
    rf"^(?:Plan mode is active\. |## Re-entering Plan Mode|{_PLAN_MODE_END})", re.MULTILINE
)
_NESTED_PLAN_MODE_END = re.compile(rf"^<system-reminder>\s*+(?:{_PLAN_MODE_END})", re.MULTILINE)


def is_client_summary(text: str) -> bool:
    """Return whether `text` is the summary with which a client has replaced its history."""
    return bool(_SUMMARY.match(text))


def is_model_written(text: str) -> bool:
    """Return whether `text` is a client's summary of its history or of an abandoned branch."""
    return is_client_summary(text) or text.startswith(_BRANCH_SUMMARY_OPENING)


def is_relay_notice(text: str) -> bool:
    """Return whether `text` introduces the output of a sub-agent, a job or another session."""
    return bool(_RELAY_NOTICE.match(text))


def is_auxiliary_prompt(text: str) -> bool:
    """Return whether `text` asks for a summary or a suggestion, which is not a turn."""
    return bool(_AUXILIARY_PROMPT.match(text))


def is_client_prompt(text: str) -> bool:
    """Return whether `text` is an auxiliary prompt, or a client's request to resume the work."""
    return is_auxiliary_prompt(text) or bool(_CONTINUATION_PROMPT.match(text))


def is_passing_reminder(text: str) -> bool:
    """Return whether the system message `text` applies only to the next reply."""
    return bool(_PASSING_REMINDER.match(text))


def find_plan_mode_change(text: str) -> int | None:
    """Return the offset of the first line of `text` that starts or ends plan mode, or None."""
    change = _PLAN_MODE_CHANGE.search(text)
    return change.start() if change else None


def has_plan_mode_end(result_text: str) -> bool:
    """Return whether a tool's `result_text` has a reminder that plan mode has ended.

    A client appends its reminders, each on a new line. Elsewhere the tag is the tool's own output.
    """
    ends_with_reminder = result_text.rstrip().endswith("</system-reminder>")
    return ends_with_reminder and bool(_NESTED_PLAN_MODE_END.search(result_text))
