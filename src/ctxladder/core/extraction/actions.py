"""Parses tool calls and their results. Tool names differ by client, so arguments count too."""

import json
import ntpath
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import pairwise
from typing import Any

from ctxladder.core.attribution import is_question_call
from ctxladder.core.extraction.shell import MAX_SCRIPT_CHARACTERS, split_commands, unquote_word
from ctxladder.core.messages import Part
from ctxladder.core.text import replace_lone_surrogates, strip_system_reminders, truncate_to_line

MAX_PATH_CHARACTERS = 300
OUTPUT_EDGE_CHARACTERS = 1500  # at each end of a result, which are searched for errors

# Argument names, in lowercase and without underscores.
_PATH_KEYS = ("filepath", "path", "filename", "file", "targetfile", "notebookpath", "absolutepath")
_COMMAND_KEYS = ("command", "cmd", "script")
_OLD_TEXT_KEYS = frozenset({"oldstring", "oldtext", "oldstr", "oldcontent", "edits", "diff"})

# Words in a tool's name.
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+")
_READ_WORDS = frozenset("read view open cat get show readfile".split())
_SEARCH_WORDS = frozenset("search grep glob find list ls lsp".split())
_EDIT_WORDS = frozenset("edit replace patch insert append update modify multiedit".split())
_WRITE_WORDS = frozenset("write create save put writefile".split())

_READ_ONLY_COMMAND = re.compile(
    r"(?:cd|cat|nl|head|tail|bat|sed -n|Get-Content|type|grep|rg|ag|ls|find|wc|echo|pwd|sort|tree"
    r"|which|true|git (?:grep|diff|log|show|status))(?: |\Z)"
)
_SIDE_EFFECT = re.compile(r"-delete|-exec|(?<![\d&])>")
_FILE_VIEWER = re.compile(r"(?:cat|nl|head|tail|bat|sed -n|Get-Content|type) [^;&<>]*")
_FILE_ARGUMENT = re.compile(r"(?<![^\s'\"])[\w~@./\\:-]*[\w-]\.[A-Za-z]\w{0,5}(?![^\s'\"])")
_OUTPUT_REDIRECTION = re.compile(r"(?<![\d&])(>>?) ?([^\s<>&]+)")
_PATCH_HEADER = re.compile(
    r"^\*\*\* (Add|Update|Delete) File: (.+)(?:\n\*\*\* Move to: (.+))?"
    r"|^--- (?:a/)?(\S+).*\n\+\+\+ (?:b/)?(\S+)",
    re.MULTILINE,
)
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")

_RESULT_PREAMBLE = re.compile(r"(?:[\w ]{1,40}(?:: | code | ID ).{0,60}\n){1,6}Output:\n")
_EXIT_CODE = re.compile(r"\bexit(?:ed)?(?: with)?[ _](?:code|status)\W{0,3}(\d+)", re.IGNORECASE)
_RUNNING_PROCESS = re.compile(r"running (?:with session|in background with) ID:? (\w+)")
_FAILURE_OPENING = re.compile(
    r"\s*(?:<tool_use_error>|Error\b|ERROR:|error:|Could not |Failed to |E(?:NOENT|ACCES|PERM)\b"
    r"|Permission denied|The user (?:doesn't want|denied)|\w+ verification failed"
    r"|(?:cat|sed|nl|head|tail|rm|mv): "
    r'|\{\s*"(?:error"\s*:\s*["{]|(?:ok|success)"\s*:\s*false))'
)
_ERROR_LINE = re.compile(
    r"(?:\b\w*(?:Error|Exception)|\berror(?: TS\d+|\[\w+\])?|\bfatal|\bpanic): |\bFAIL(?:ED)?\b"
    r"|(?<![\w=:.])[1-9]\d* (?:failed|fail|errors?)\b(?!=)|command not found|No such file"
    r"|\.\w+:\d+:\d+: "
)


class Verb(Enum):
    """What a tool call does."""

    READ = auto()
    SEARCH = auto()  # or any other read-only command
    WRITE = auto()
    EDIT = auto()
    DELETE = auto()
    MOVE = auto()
    RUN = auto()
    FETCH = auto()
    ASK = auto()  # the result is the user's answer
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class FileChange:
    """A change to the file or directory at `path`. `destination` is set for `Verb.MOVE`.

    `Verb.OTHER` means that whatever `path` matches may or may not have been removed.
    """

    verb: Verb
    path: str
    destination: str = ""


@dataclass(frozen=True, slots=True)
class Action:
    """A parsed tool call.

    Attributes:
        target: A path, a command, a URL, or else the tool's name and truncated arguments.
        text: All argument values, one per line.
        arguments: By name, in lowercase and without underscores.
        changes: The file changes that the call makes if it succeeds.
    """

    verb: Verb
    target: str
    text: str
    tool: str
    arguments: Mapping[str, Any]
    changes: tuple[FileChange, ...] = ()

    @property
    def normalized_tool(self) -> str:
        """The tool's name in lowercase, without separators."""
        return re.sub(r"[ _-]", "", self.tool).lower()


@dataclass(frozen=True, slots=True)
class Outcome:
    """A parsed tool result.

    Attributes:
        output: The result without the client's preamble.
        is_certain: False if `has_failed` is inferred from the output alone.
        process_id: The ID of a command that is still running, or "".
    """

    has_failed: bool
    output: str
    is_certain: bool = True
    process_id: str = ""

    def select_excerpt(self, is_command: bool) -> str:
        """Return a failure's errors, the end of a command's output, or the start of any other."""
        output, edge = self.output, OUTPUT_EDGE_CHARACTERS
        edges = output if len(output) < 2 * edge else f"{output[:edge]}\n{output[-edge:]}"
        lines = [line for line in edges.splitlines() if any(map(str.isalnum, line))]
        if self.has_failed:
            lines = list(dict.fromkeys(filter(_ERROR_LINE.search, lines)))[:3] or lines[-2:]
        elif is_command and len(output) > 200:
            lines = lines[-2:]
        return truncate_to_line(" | ".join(lines[:12]), 300 if self.has_failed else 200)


def parse_tool_call(call: Part) -> Action:
    """Return what `call` does. Arguments that are not JSON are treated as one value."""
    try:
        parsed = json.loads(call.text)
        text = replace_lone_surrogates("\n".join(_iterate_values(parsed)))
    except (ValueError, RecursionError):
        parsed, text = None, call.text
    arguments = normalize_keys(parsed)
    verb, target, changes = _classify_call(call, arguments, text)
    return Action(verb, target, text, call.name, arguments, changes)


def parse_tool_result(result: Part, action: Action) -> Outcome:
    """Return the outcome of `action`, given its `result`."""
    text = strip_system_reminders(result.text)
    preamble = _RESULT_PREAMBLE.match(text)
    output = text[preamble.end() :] if preamble else text
    if result.failed or _FAILURE_OPENING.match(output):
        return Outcome(True, output)
    if not preamble and action.verb is not Verb.RUN:
        return Outcome(False, output, is_certain=False)
    edges = preamble[0] if preamble else f"{text[:200]}\n{text[-100:]}"
    if process := _RUNNING_PROCESS.search(edges):
        return Outcome(False, output, is_certain=False, process_id=process[1])
    if exit_code := _EXIT_CODE.search(edges):
        return Outcome(exit_code[1] != "0", output)
    return Outcome(bool(_ERROR_LINE.search(output[-300:])), output, is_certain=False)


def normalize_keys(value: Any) -> dict[str, Any]:
    """Return the dict `value` with keys in lowercase and without underscores, or else {}."""
    items = value.items() if isinstance(value, dict) else ()
    return {key.lower().replace("_", ""): item for key, item in items}


def get_argument(arguments: Mapping[str, Any], *keys: str) -> str:
    """Return the first of `keys` that has a value, as text, or ""."""
    value = next((arguments[key] for key in keys if arguments.get(key) not in (None, "")), "")
    if isinstance(value, list):  # a command as a list of words
        value = " ".join(item for item in value if isinstance(item, str))
    return replace_lone_surrogates(str(value)) if isinstance(value, str | int) else ""


def join_path(directory: str, path: str) -> str:
    """Return `path` relative to `directory`, normalized and with forward slashes."""
    if _WINDOWS_ROOT.match(path) or _WINDOWS_ROOT.match(directory) or "\\" in path:
        joined = ntpath.normpath(ntpath.join(directory, path)).replace("\\", "/")
    else:
        joined = posixpath.normpath(posixpath.join(directory, path))
    return truncate_to_line(joined, MAX_PATH_CHARACTERS)


def _classify_call(
    call: Part, arguments: Mapping[str, Any], text: str
) -> tuple[Verb, str, tuple[FileChange, ...]]:
    if is_question_call(call):
        return Verb.ASK, call.name, ()
    directory = get_argument(arguments, "workdir", "cwd")
    command = get_argument(arguments, *_COMMAND_KEYS)
    path = get_argument(arguments, *_PATH_KEYS)
    # Some editor tools take the operation as their `command`.
    operation = command if path and command.isidentifier() else call.name
    words = {word.lower() for word in _NAME_WORD.findall(operation)}
    if changes := tuple(_parse_file_tool(words, arguments, directory, text)):
        return changes[0].verb, changes[0].path, changes
    if path and words & _READ_WORDS:
        return Verb.READ, join_path(directory, path), ()
    if command:
        return _classify_command(command, directory)
    has_body = arguments.keys() & {"body", "data", "json"}
    is_get = not has_body and get_argument(arguments, "method").upper() in ("", "GET")
    if is_get and (url := get_argument(arguments, "url", "uri", "link")):
        return Verb.FETCH, truncate_to_line(url, MAX_PATH_CHARACTERS), ()
    is_search = arguments.keys() & {"pattern", "regex", "glob"} or (path and words & _SEARCH_WORDS)
    target = f"{call.name} {truncate_to_line(call.text, 160)}"
    return Verb.SEARCH if is_search else Verb.OTHER, target, ()


def _parse_file_tool(
    words: set[str], arguments: Mapping[str, Any], directory: str, text: str
) -> Iterator[FileChange]:
    """Yield the changes of a tool whose name has `words`. Content alone does not imply a write."""
    path = get_argument(arguments, *_PATH_KEYS)
    source = get_argument(arguments, "source", "sourcepath", "oldpath", "src") or path
    destination = get_argument(arguments, "destination", "destinationpath", "newpath", "dst")
    if source and destination and words & {"move", "rename"}:
        yield FileChange(Verb.MOVE, join_path(directory, source), join_path(directory, destination))
    elif not path:
        if "*** Begin Patch" in text or (text.startswith(("--- ", "diff ")) and "\n@@" in text):
            yield from _parse_patch(text, directory)
    elif words & _EDIT_WORDS or arguments.keys() & _OLD_TEXT_KEYS:
        yield FileChange(Verb.EDIT, join_path(directory, path))
    elif words & _WRITE_WORDS:
        yield FileChange(Verb.WRITE, join_path(directory, path))
    elif words & {"delete", "remove"}:
        yield FileChange(Verb.DELETE, join_path(directory, path))


def _parse_patch(patch: str, directory: str) -> Iterator[FileChange]:
    """Yield the changes of a unified diff, or of a patch with `*** Update File:` headers."""
    for operation, name, destination, old_name, new_name in _PATCH_HEADER.findall(patch):
        is_deletion = operation == "Delete" or new_name == "/dev/null"
        path = join_path(directory, name.strip() or (old_name if is_deletion else new_name))
        if destination:
            yield FileChange(Verb.MOVE, path, join_path(directory, destination.strip()))
        elif is_deletion:
            yield FileChange(Verb.DELETE, path)
        else:
            is_new = operation == "Add" or old_name == "/dev/null"
            yield FileChange(Verb.WRITE if is_new else Verb.EDIT, path)


def _classify_command(command: str, directory: str) -> tuple[Verb, str, tuple[FileChange, ...]]:
    changes: list[FileChange] = []
    is_read_only = len(command) <= MAX_SCRIPT_CHARACTERS and not _SIDE_EFFECT.search(command)
    viewed_paths = []
    for words, is_conditional in split_commands(command):
        line = " ".join(words)
        is_read_only = is_read_only and bool(_READ_ONLY_COMMAND.match(line))
        if words[0] == "cd" and len(words) == 2:
            directory = join_path(directory, unquote_word(words[1]))
        elif _FILE_VIEWER.fullmatch(line):
            viewed_paths += [join_path(directory, name) for name in _FILE_ARGUMENT.findall(line)]
        else:
            changes += (
                replace(change, verb=Verb.OTHER) if is_conditional else change
                for change in _parse_file_command(list(map(unquote_word, words)), directory)
            )
    if not is_read_only:
        return Verb.RUN, command, tuple(changes)
    return (
        (Verb.READ, viewed_paths[0], ()) if len(viewed_paths) == 1 else (Verb.SEARCH, command, ())
    )


def _parse_file_command(words: list[str], directory: str) -> Iterator[FileChange]:
    """Yield the changes of one command. A path may be a glob; one with a variable is skipped."""
    program, *operands = words[1:] if words[0] == "git" and len(words) > 1 else words
    if program == "find" and {"-delete", "rm"} & set(operands):
        names = [name for option, name in pairwise(operands) if option == "-name"]
        patterns = [pattern for name in names for pattern in (name, f"*/{name}")]
        yield from (FileChange(Verb.OTHER, pattern) for pattern in patterns or ["*"])
    paths = [
        word
        for previous, word in pairwise(["", *operands])
        if word and word[0] != "-" and ">" not in word and not previous.endswith(">")
    ]
    if program == "cat" and (redirection := _OUTPUT_REDIRECTION.search(" ".join(words))):
        if _FILE_ARGUMENT.fullmatch(redirection[2]):
            verb = Verb.WRITE if redirection[1] == ">" else Verb.EDIT
            yield FileChange(verb, join_path(directory, redirection[2]))
    elif program == "sed" and any(word.startswith(("-i", "--in-place")) for word in operands):
        for path in filter(_FILE_ARGUMENT.fullmatch, paths[1:]):
            yield FileChange(Verb.EDIT, join_path(directory, path))
    elif {"--cached", "-t", "-n", "--dry-run"} & set(operands) or re.search(
        r"[$`{]", "".join(paths)
    ):
        return
    elif program in ("rm", "Remove-Item"):
        yield from (FileChange(Verb.DELETE, join_path(directory, path)) for path in paths)
    elif program in ("mv", "Move-Item") and len(paths) > 1:
        *sources, target = paths
        for source in sources:
            name = posixpath.basename(source.rstrip("/"))
            is_into_directory = (
                len(sources) > 1
                or target.endswith(("/", "."))
                or ("." in name and "." not in posixpath.basename(target))
            )
            destination = posixpath.join(target, name) if is_into_directory else target
            yield FileChange(
                Verb.MOVE, join_path(directory, source), join_path(directory, destination)
            )


def _iterate_values(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_values(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
