"""The working set: changed files, the to-do list, and the outcomes of recent commands.

It lists only what successful tool calls establish. It holds no file text, because a command or
another process can change a file without any record in the log.
"""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ctxladder.core.extraction.actions import (
    Action,
    FileChange,
    Outcome,
    Verb,
    get_argument,
    normalize_keys,
)
from ctxladder.core.extraction.shell import split_commands
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.text import TokenBudget, escape_frame_tags, truncate_to_line

MAX_FILE_COUNT = 400
MAX_TODO_COUNT = 100
MAX_CALL_COUNT = 8
_TAGS = "<working-set>", "</working-set>"
_PHRASE_BY_VERB = {
    Verb.WRITE: "written",
    Verb.EDIT: "edited",
    Verb.DELETE: "deleted",
    Verb.MOVE: "moved",
}
_COMMAND_DECORATION = re.compile(r"\Acd \S+ && | 2>&1| \| (?:head|tail)(?: -n)? ?-?\d*\Z")
_REVERT = re.compile(r"\bgit (?:checkout|restore)\b")
_REVERT_ALL = re.compile(r"\bgit (?:reset --hard|(?:checkout|restore)(?: \S+)* \.(?!\S))")
_STASH = re.compile(r"\bgit stash(?: ([a-z]+))?")
_CLEAN = re.compile(r"\bgit clean -\w*f")
_CREATION = re.compile(r"\b(?:cp|touch|mkdir|tee|ln) |(?<![\d&=-])>")
_ROOT = re.compile(r"/|[A-Za-z]:/")
_DRIVE = re.compile(r"\A([A-Za-z]):/")


@dataclass(slots=True)
class _CallRecord:
    index: int
    label: str
    phrase: str  # the name of the phrase for its outcome
    excerpt: str


class WorkingSet:
    """Accumulates the effects of tool calls, in log order."""

    def __init__(self) -> None:
        self._changes: dict[str, FileChange] = {}  # by `_normalize_path`, oldest first
        self._stashed_changes: dict[str, FileChange] = {}
        self._last_change_index = -1
        self._todos: dict[str, tuple[str, str]] = {}  # (status, text) by ID
        self._todo_index = 0
        self._calls: dict[str, _CallRecord] = {}  # by command, oldest first
        self._running_actions: dict[str, Action] = {}  # by process ID

    def add_result(self, action: Action, outcome: Outcome, index: int) -> None:
        """Record that `action` ended with `outcome` in the message at `index`."""
        if process_id := get_argument(action.arguments, "sessionid", "bashid", "shellid"):
            action = self._running_actions.pop(process_id, action)
        if outcome.process_id:
            self._running_actions[outcome.process_id] = action
            _remove_oldest(self._running_actions, MAX_CALL_COUNT)
            self._calls.pop(_COMMAND_DECORATION.sub("", action.target), None)
            return
        if action.verb is Verb.RUN:
            self._remove_uncertain_changes(action, outcome, index)
        if not outcome.has_failed:
            for change in action.changes:
                self._apply_change(change)
                self._last_change_index = index
            if self._update_todos(action, outcome):
                self._todo_index = index
                return
        if action.verb in (Verb.RUN, Verb.OTHER):
            self._add_call(action, outcome, index)

    def render(self, max_tokens: int, formatter: PromptFormatter) -> str:
        """Return the <working-set> element within `max_tokens`, or "" if it would be empty."""
        budget = TokenBudget(max_tokens)
        budget.try_reserve(*_TAGS)
        todo_lines = self._render_todos(budget, formatter)
        # Reserved for the calls, which then also get what the files do not use.
        call_tokens = budget.remaining_tokens // 3
        budget.remaining_tokens -= call_tokens
        file_lines = self._render_files(budget, formatter)
        budget.remaining_tokens += call_tokens
        lines = [*file_lines, *todo_lines, *self._render_calls(budget, formatter)]
        return "\n".join([_TAGS[0], *map(escape_frame_tags, lines), _TAGS[1]]) if lines else ""

    def _remove_uncertain_changes(self, action: Action, outcome: Outcome, index: int) -> None:
        """Remove the records that a command may have invalidated, even if it failed part-way."""
        for change in action.changes if outcome.has_failed else ():
            if change.verb not in (Verb.WRITE, Verb.EDIT):
                self._apply_change(FileChange(Verb.OTHER, change.path))
        command = action.target
        if "git " in command:  # a quoted phrase, such as a commit message, is not a command
            for words, _ in split_commands(command):
                self._apply_git_command(" ".join(word for word in words if " " not in word), index)
        is_revert, may_create = _REVERT.search(command), _CREATION.search(command)
        for key, change in list(self._changes.items()) if is_revert or may_create else ():
            is_absent = change.verb in (Verb.DELETE, Verb.MOVE)
            if (is_revert or is_absent) and posixpath.basename(change.path) in command:
                del self._changes[key]

    def _apply_git_command(self, command: str, index: int) -> None:
        """Apply `command` if it resets, stashes, restores or cleans the whole working tree."""
        if _REVERT_ALL.search(command):
            self._changes, self._last_change_index = {}, index
        for operation in _STASH.findall(command):
            if operation in ("", "push", "save"):
                self._stashed_changes, self._changes = self._changes, {}
                self._last_change_index = index
            elif operation in ("pop", "apply"):
                self._stashed_changes, self._changes = {}, self._stashed_changes | self._changes
                self._last_change_index = index
        if _CLEAN.search(command):
            self._changes = {k: c for k, c in self._changes.items() if c.verb is not Verb.WRITE}

    def _apply_change(self, change: FileChange) -> None:
        """Replace the records that `change` supersedes, including those in a directory."""
        key = _normalize_path(change.path)
        if change.verb is Verb.OTHER:
            self._changes = {
                known_key: known
                for known_key, known in self._changes.items()
                if known.verb in (Verb.DELETE, Verb.MOVE)
                or not (_is_same_path(known_key, key) or _is_matched_by(known_key, key))
            }
            return
        created_key = _normalize_path(change.destination) if change.destination else key
        includes_children = change.verb in (Verb.DELETE, Verb.MOVE)
        for known_key, known in list(self._changes.items()):
            if _is_same_path(known_key, key):
                del self._changes[known_key]
                if len(known_key) > len(key):
                    change = FileChange(change.verb, known.path, change.destination)
                if (known.verb, change.verb) == (Verb.WRITE, Verb.EDIT):
                    change = FileChange(Verb.WRITE, change.path)
            elif (includes_children and _is_matched_by(known_key, key)) or (
                change.verb is not Verb.DELETE
                and known.verb in (Verb.DELETE, Verb.MOVE)
                and _is_matched_by(created_key, known_key)  # that path exists again
            ):
                del self._changes[known_key]
            elif includes_children and _is_same_path(_normalize_path(known.destination), key):
                self._changes[known_key] = FileChange(change.verb, known.path, change.destination)
        self._changes[_normalize_path(change.path)] = change
        _remove_oldest(self._changes, MAX_FILE_COUNT)

    def _update_todos(self, action: Action, outcome: Outcome) -> bool:
        """Apply `action` to the to-do list, and return whether it is a to-do operation."""
        arguments, tool = action.arguments, action.normalized_tool
        items = arguments.get("todos", arguments.get("plan"))
        if isinstance(items, str) and "todos" in arguments:
            checklist = re.findall(r"\[(.)\] *(.+)", items)
            statuses = {"x": "completed", "X": "completed", "-": "in_progress"}
            items = [{"status": statuses.get(mark), "content": text} for mark, text in checklist]
        if isinstance(items, list):
            if not arguments.get("merge"):
                self._todos = {}
            for item in items[:MAX_TODO_COUNT]:
                fields = normalize_keys(item) or {"content": item}
                self._update_todo(get_argument(fields, "id") or f"#{len(self._todos)}", fields)
        elif tool == "taskcreate" and (created := re.search(r"#(\w+)", outcome.output[:200])):
            if all(status == "completed" for status, _ in self._todos.values()):
                self._todos = {}
            self._update_todo(created[1], dict(arguments))
        elif tool == "taskupdate":
            self._update_todo(get_argument(arguments, "taskid", "id"), dict(arguments))
        else:
            return tool in ("tasklist", "taskget", "todoread")
        _remove_oldest(self._todos, MAX_TODO_COUNT)
        return True

    def _update_todo(self, todo_id: str, fields: dict[str, Any]) -> None:
        status, text = self._todos.get(todo_id, ("pending", ""))
        status = truncate_to_line(get_argument(fields, "status"), 20) or status
        text = get_argument(fields, "content", "subject", "step", "title", "text", "task") or text
        text = text or get_argument(fields, "description")
        if text and status != "deleted":
            self._todos[todo_id] = status, truncate_to_line(text, 160)
        else:
            self._todos.pop(todo_id, None)

    def _add_call(self, action: Action, outcome: Outcome, index: int) -> None:
        if outcome.is_certain:
            phrase = "failed" if outcome.has_failed else "ok"
        else:
            phrase = "errors" if outcome.has_failed else "output"
        key = _COMMAND_DECORATION.sub("", action.target)
        excerpt = outcome.select_excerpt(action.verb is Verb.RUN)
        self._calls.pop(key, None)
        self._calls[key] = _CallRecord(index, truncate_to_line(key, 140), phrase, excerpt)
        _remove_oldest(self._calls, MAX_CALL_COUNT)

    def _render_todos(self, budget: TokenBudget, formatter: PromptFormatter) -> list[str]:
        """Return the to-do list. If it does not fit, completed items are omitted first."""
        heading = formatter.format_phrase("plan", cite=formatter.format_citation(self._todo_index))
        lines = [f"- [{status}] {text}" for status, text in self._todos.values()]
        open_lines = [line for line in lines if not line.startswith("- [completed]")]
        if lines and not open_lines:
            lines = [formatter.format_phrase("plan_completed", count=len(lines))]
        if not lines or not budget.try_reserve(heading):
            return []
        selected = {line for line in dict.fromkeys(open_lines + lines) if budget.try_reserve(line)}
        return [heading, *filter(selected.__contains__, lines)] if selected else []

    def _render_files(self, budget: TokenBudget, formatter: PromptFormatter) -> list[str]:
        """Return the most recently changed files, grouped by change and directory."""
        changes = list(reversed(self._changes.values()))
        directories = [posixpath.dirname(each.path) for each in changes if _ROOT.match(each.path)]
        root = posixpath.commonprefix([f"{each}/" for each in directories]).rpartition("/")[0]
        root = root if len(set(directories)) > 1 else ""
        heading = formatter.format_phrase("files_under" if root else "files", root=root)
        if not changes or not budget.try_reserve(heading):
            return []
        names_by_prefix: defaultdict[str, list[str]] = defaultdict(list)
        for change in changes:
            path, destination = (
                each.removeprefix(f"{root}/") if root else each
                for each in (change.path, change.destination)
            )
            directory, separator, name = path.rpartition("/")
            prefix = f"- {formatter.format_phrase(_PHRASE_BY_VERB[change.verb])}: "
            if change.destination:
                name = f"{path} → {destination}"
            else:
                prefix += directory + separator
            if budget.try_reserve(name if prefix in names_by_prefix else prefix + name):
                names_by_prefix[prefix].append(name)
        lines = [
            prefix + (f"{{{', '.join(sorted(names))}}}" if len(names) > 1 else names[0])
            for prefix, names in sorted(names_by_prefix.items())
        ]
        return [heading, *lines] if lines else []

    def _render_calls(self, budget: TokenBudget, formatter: PromptFormatter) -> list[str]:
        """Return the newest calls without gaps, so that no failure lacks a later success."""
        heading = formatter.format_phrase("calls")
        lines: list[str] = []
        for call in reversed(self._calls.values()) if budget.try_reserve(heading) else ():
            outcome = formatter.format_phrase(call.phrase) + formatter.format_citation(call.index)
            if call.index < self._last_change_index:
                outcome += formatter.format_phrase("before_last_change")
            line = f"- {call.label}\n  {outcome}: "
            line += call.excerpt or formatter.format_phrase("no_output")
            if not budget.try_reserve(line):
                break
            lines.append(line)
        return [heading, *reversed(lines)] if lines else []


def _remove_oldest(records: dict[str, Any], max_count: int) -> None:
    while len(records) > max_count:
        del records[next(iter(records))]


def _normalize_path(path: str) -> str:
    """Return a Windows `path` in lowercase and in Git Bash's form, and any other unchanged."""
    return _DRIVE.sub(r"/\1/", path).lower() if _DRIVE.match(path) else path


def _is_same_path(first: str, second: str) -> bool:
    """Return whether the paths are equal, or a relative one is a suffix of an absolute one."""
    shorter, longer = (first, second) if len(first) < len(second) else (second, first)
    if longer[:1] == longer[2:3] == "/":  # a Windows drive
        shorter, longer = shorter.lower(), longer.lower()
    return shorter == longer or (longer.startswith("/") and longer.endswith(f"/{shorter}"))


def _is_matched_by(path: str, pattern: str) -> bool:
    """Return whether `pattern`, a directory or a glob, includes `path`."""
    if path.startswith("/") and not pattern.startswith("/"):
        pattern = f"*/{pattern}"
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")
