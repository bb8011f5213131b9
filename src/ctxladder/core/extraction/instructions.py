"""Standing text that the client injected: project instructions, the environment and skills."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from ctxladder.core import client_text
from ctxladder.core.extraction.actions import Action, Outcome, get_argument, join_path
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import HOST_STATE_NAME, InjectionKind, Message, PartKind, Role
from ctxladder.core.text import (
    CHECKPOINT_TAG,
    RECALL_TAG,
    TokenBudget,
    escape_attribute,
    escape_frame_tags,
    truncate_middle,
)
from ctxladder.core.tokens import estimate_tokens

MAX_INSTRUCTION_COUNT = 40  # of each kind
MAX_NOTICE_COUNT = 3
MIN_TRUNCATED_TOKENS = 150  # with less space, an instruction is only named
_TAGS = "<client-instructions>", "</client-instructions>"

_SKILL_TOOLS = frozenset({"skill", "loadskill", "useskill", "activateskill", "readskill"})
_SKILL_OPENING = re.compile(
    r"Base directory for this skill: (?:.*[/\\])?(.+)|<skill>\s*<name>([^<]+)"
    r"|<skill(?:_content)? name=\"([^\"]+)"
)
_PROJECT_OPENING = re.compile(
    r"# (AGENTS\.md) instructions|<(user_instructions)>"
    r"|Contents of (\S*(?:CLAUDE|AGENTS)[\w.]*\.md)"
    r"|(?:As you answer the user's questions[^\n]*\n\s*)?# (claudeMd)"
    r"|(?:This complete workspace instruction baseline replaces [^.]*\. )?"  # dsh
    r"(?:The following|No) (workspace instructions) "
)
_ENVIRONMENT = re.compile(r"<environment_context>.*?</environment_context>\s*\Z", re.DOTALL)
_REMINDER = re.compile(r"\s*<system[-_]reminder>\s*(.*?)\s*</system[-_]reminder>", re.DOTALL)
# Reminders that relay a file or a tool's output, and notices that apply to one turn only.
_NON_STANDING_OPENING = re.compile(
    r"Called the |Result of calling |The user (?:opened|selected)|Note: |\[Request interrupted"
    r"|<turn_aborted>|<local-command-|Caveat: |This is a reminder that your todo|\[forgotten"
    rf"|The (?:TodoWrite|task) tools? ha|{CHECKPOINT_TAG}|{RECALL_TAG}|<pinned "
)
# Claude Code appends the instructions of a subdirectory to the result that first reads from it.
_NESTED_PROJECT_FILE = re.compile(
    r"^<system-reminder>\s*Contents of (\S+)([/\\](?:CLAUDE|AGENTS)[\w.]*\.md)", re.MULTILINE
)
_PLAN_MODE_NAME = "plan mode"
_COMMAND = re.compile(
    r"(?:<command-message>[^<]*</command-message>\s*)?(?:<command-name>)?(/[\w:-]+)"
)
_INCOMPLETE_TAG = re.compile(r'<client-text kind="(\w+)"(?: name="([^"]*)")? incomplete>')
_RENDERED_INSTRUCTION = re.compile(
    r'^<client-text kind="(\w+)"(?: name="([^"]*)")?[^>]*>\n(.*?)\n</client-text>$',
    re.DOTALL | re.MULTILINE,
)


class InstructionKind(StrEnum):
    """The kinds of standing text, in descending priority."""

    TASK = "task"  # what started a conversation that has no user, such as a sub-agent's
    MODE = "mode"  # the client's latest notice that plan mode has started or ended
    ENVIRONMENT = "environment"
    PROJECT = "project"
    SYSTEM = "system"  # a system message after the start of the conversation
    SKILL = "skill"  # or an expanded command
    NOTICE = "notice"  # any other text from the client


@dataclass(frozen=True, eq=False)
class Instruction:
    """Standing text from the message at `index`. `text` is empty if only its name is known."""

    index: int
    kind: InstructionKind
    name: str
    text: str

    @cached_property
    def tokens(self) -> int:
        return estimate_tokens(self.text)


class Instructions:
    """The current version of each instruction."""

    def __init__(self) -> None:
        self._instructions: dict[tuple[str, str], Instruction] = {}  # oldest first
        self._has_dialogue = False
        self._has_reply = False
        self._is_reinjecting = False  # from a client's compaction to the user's next message
        self._command_name = ""  # if the previous message invoked a command

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self._instructions.values())

    def add_message(self, message: Message, index: int) -> None:
        """Record the standing text in `message`, which is at `index`."""
        if message.name == client_text.CLIENT_COMPACTION_NAME:
            # After its own compaction, a client injects the other kinds again.
            items = self._instructions.items()
            kept_kinds = InstructionKind.TASK, InstructionKind.SKILL
            self._instructions = {key: each for key, each in items if each.kind in kept_kinds}
            self._is_reinjecting = True
        elif message.role is Role.SYSTEM and message.authored_text:
            self._add_system_text(message.authored_text, index)
        elif message.role is Role.USER and message.name != HOST_STATE_NAME:
            for part in message.get_parts(PartKind.TEXT):
                for segment in part.get_segments():
                    if segment.injected in (InjectionKind.CONTEXT, InjectionKind.ATTACHMENT):
                        text = segment.get_prose(part.text).strip()
                        self._add_injected_text(text, segment.injected, index)
        command = _COMMAND.match(message.authored_text) if message.has_user_text else None
        self._command_name = command[1] if command else ""
        if message.has_user_text and not self._has_dialogue:
            self._demote_tasks()
        self._has_reply |= message.role is Role.ASSISTANT
        self._is_reinjecting &= not message.has_user_text
        self._has_dialogue |= self._has_reply or message.has_user_text

    def add_file_read(self, path: str, result_text: str, index: int) -> None:
        """Record the instruction files in `result_text`. It is tool output, so only their paths."""
        skills = (each for each in self if each.kind is InstructionKind.SKILL)
        if path.endswith("/SKILL.md") and not any(path in each.text[:500] for each in skills):
            self._add(Instruction(index, InstructionKind.SKILL, path, ""))
        for directory, name in _NESTED_PROJECT_FILE.findall(result_text):
            is_known = (InstructionKind.PROJECT, directory + name) in self._instructions
            if path.startswith(f"{join_path('', directory)}/") and not is_known:
                self._add(Instruction(index, InstructionKind.PROJECT, directory + name, ""))

    def update_plan_mode(self, action: Action, outcome: Outcome, text: str, index: int) -> None:
        """Apply the tool result `text`. Only the client's own tool can start plan mode."""
        tool_name = "" if outcome.has_failed else action.normalized_tool
        if tool_name == "enterplanmode" and outcome.output.startswith("Entered plan mode"):
            self._add(Instruction(index, InstructionKind.MODE, _PLAN_MODE_NAME, text.strip()))
        elif is_plan_approval(action, outcome) or client_text.has_plan_mode_end(text):
            self._instructions.pop((InstructionKind.MODE, _PLAN_MODE_NAME), None)

    def add_result(self, action: Action, outcome: Outcome, index: int) -> bool:
        """Record the skill that `action` loaded, and return whether it loaded one."""
        if outcome.has_failed or action.normalized_tool not in _SKILL_TOOLS:
            return False
        if not outcome.output.startswith("Launching skill"):  # else the next message has its text
            name = get_argument(action.arguments, "name", "skill", "skillname") or action.text
            self._add(Instruction(index, InstructionKind.SKILL, name, outcome.output.strip()))
        return True

    def import_checkpoint(self, text: str, index: int) -> None:
        """Record the instructions in `text`, a checkpoint that this archive does not know."""
        for kind, name, body in _RENDERED_INSTRUCTION.findall(text):
            if kind in tuple(InstructionKind):
                self._add(Instruction(index, InstructionKind(kind), name, body))

    def render(self, max_tokens: int, target_tokens: int, formatter: PromptFormatter) -> str:
        """Return the <client-instructions> element within `max_tokens`, or "" if it is empty.

        Notices, and skills other than the newest, are included only within `target_tokens`.
        """
        kinds = list(InstructionKind)
        ranked = sorted(self, key=lambda each: (kinds.index(each.kind), -each.index))
        skills = [each for each in ranked if each.kind is InstructionKind.SKILL and each.text]
        budget = TokenBudget(max_tokens)
        budget.try_reserve(*_TAGS)
        elements: dict[Instruction, str] = {}
        for instruction in ranked:  # names first, so that a long text displaces no other's name
            element = _format_element(instruction, "", formatter)
            if instruction.name and budget.try_reserve(element):
                elements[instruction] = element
        for instruction in (each for each in ranked if each.text):
            is_optional = instruction.kind is InstructionKind.NOTICE or instruction in skills[1:]
            stub_tokens = estimate_tokens(elements.get(instruction, ""))
            available_tokens = budget.remaining_tokens + stub_tokens
            if is_optional:
                available_tokens -= max(0, max_tokens - target_tokens)
            text = instruction.text
            if instruction.tokens + 30 > available_tokens:
                if is_optional or available_tokens < MIN_TRUNCATED_TOKENS:
                    continue
                format_marker = formatter.create_marker_formatter(instruction.index)
                text = truncate_middle(text, int(available_tokens * 0.95) - 80, format_marker)
            element = _format_element(instruction, text, formatter)
            if budget.try_replace(elements.get(instruction, ""), element):
                elements[instruction] = element
        lines = [elements[each] for each in self if each in elements]
        return "\n".join([_TAGS[0], *lines, _TAGS[1]]) if lines else ""

    def _demote_tasks(self) -> None:
        """The user started this conversation, so earlier text may be another program's summary."""
        instructions, self._instructions = list(self), {}
        for each in instructions:
            is_task = each.kind is InstructionKind.TASK
            self._add(replace(each, kind=InstructionKind.NOTICE) if is_task else each)

    def _add_system_text(self, text: str, index: int) -> None:
        """A system message may join several reminders, of which only plan mode is replaced."""
        if (offset := client_text.find_plan_mode_change(text)) is not None:
            text, mode_text = text[:offset].strip(), text[offset:]
            self._add(Instruction(index, InstructionKind.MODE, _PLAN_MODE_NAME, mode_text))
        if text and not client_text.is_passing_reminder(text):
            self._add(Instruction(index, InstructionKind.SYSTEM, "", text))

    def _add_injected_text(self, text: str, origin: InjectionKind, index: int) -> None:
        """Only text at the start of a block is trusted, since a relayed file can imitate it."""
        offset = 0
        while reminder := _REMINDER.match(text, offset):
            body, offset = reminder[1], reminder.end()
            if _NON_STANDING_OPENING.match(body):
                return
            instruction = _match_named_instruction(body, index)
            if client_text.find_plan_mode_change(body) == 0:
                instruction = Instruction(index, InstructionKind.MODE, _PLAN_MODE_NAME, body)
            if instruction or not self._has_reply or self._is_reinjecting:
                self._add(instruction or Instruction(index, InstructionKind.PROJECT, "", body))
        if offset or _NON_STANDING_OPENING.match(text) or client_text.is_client_prompt(text):
            return
        if origin is InjectionKind.CONTEXT and (environment := _ENVIRONMENT.search(text)):
            self._add(Instruction(index, InstructionKind.ENVIRONMENT, "context", environment[0]))
            text = text[: environment.start()].strip()
        if instruction := _match_named_instruction(text, index):
            self._add(instruction)
        elif text and origin is InjectionKind.CONTEXT:
            kind = InstructionKind.NOTICE if self._has_dialogue else InstructionKind.TASK
            kind = InstructionKind.SKILL if self._command_name else kind
            self._add(Instruction(index, kind, self._command_name, text))

    def _add(self, instruction: Instruction) -> None:
        """Replace any earlier version: one with the same name, or else the same first line."""
        kind, text = instruction.kind, instruction.text
        identity = instruction.name or (
            re.sub(r"\d+", "", text[:200].partition("\n")[0])
            if kind is InstructionKind.NOTICE or len(text) < 200
            else text[:200]
        )
        previous = self._instructions.get((kind, identity))
        if previous and previous.text == text:
            return  # an unchanged instruction keeps its bytes and its position
        self._instructions.pop((kind, identity), None)
        self._instructions[kind, identity] = instruction
        keys = [key for key in self._instructions if key[0] == kind]
        if kind is InstructionKind.NOTICE and len(keys) > MAX_NOTICE_COUNT:
            del self._instructions[keys[0]]
        elif len(keys) > MAX_INSTRUCTION_COUNT:
            del self._instructions[keys[1]]  # the first is usually the client's configuration


def list_incomplete_instructions(checkpoint_text: str) -> list[str]:
    """Return the name, or else the kind, of each instruction whose text did not fit in full."""
    return [name or kind for kind, name in _INCOMPLETE_TAG.findall(checkpoint_text)]


def is_plan_approval(action: Action, outcome: Outcome) -> bool:
    """Return whether `outcome` says that the user approved the plan that `action` submitted."""
    is_submitted = action.normalized_tool == "exitplanmode" and not outcome.has_failed
    return is_submitted and "approved" in outcome.output[:100].lower()


def _match_named_instruction(text: str, index: int) -> Instruction | None:
    for kind, pattern in (
        (InstructionKind.SKILL, _SKILL_OPENING),
        (InstructionKind.PROJECT, _PROJECT_OPENING),
    ):
        if match := pattern.match(text):
            name = next(filter(None, match.groups())).strip()
            return Instruction(index, kind, "CLAUDE.md" if name == "claudeMd" else name, text)
    return None


def _format_element(instruction: Instruction, text: str, formatter: PromptFormatter) -> str:
    """Return the element for `text`, which is all, part or none of the instruction's text."""
    tag = f'<client-text kind="{instruction.kind}"'
    if instruction.name and instruction.kind is not InstructionKind.ENVIRONMENT:
        tag += f' name="{escape_attribute(instruction.name, 200)}"'
    if text and text == instruction.text:
        return f"{tag}>\n{escape_frame_tags(text)}\n</client-text>"
    phrase = "reload_skill" if instruction.kind is InstructionKind.SKILL else "reload_instructions"
    hint = formatter.format_phrase(phrase, cite=formatter.format_citation(instruction.index))
    body = f"{escape_frame_tags(text)}\n{hint}".lstrip()
    state = "incomplete" if instruction.text else "path-only"
    return f"{tag} {state}>\n{body}\n</client-text>"
