"""What the start of a coding agent's request shows: its purpose, its tools and its project."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from ctxladder.core.redaction import REDACTION_MARKER
from ctxladder.formats.json_values import Json
from ctxladder.formats.request_frame import get_role, is_model_output, list_texts

MAX_OPENING_ITEMS = 1000
_SEARCH_TOOL_NAME = "archive_search"
# Claude Code lists each deferred tool in a system message, and Codex only its namespace.
_DEFERRED_TOOL = re.compile(r"\n(?:(mcp__[\w-]+__)archive_search|- (mcp__ctxladder)\b)")
_PROJECT_DIRECTORY = re.compile(
    r"\n *(?:(?:- Primary working|Working|Current working) directory: ([^\n]+)|<cwd>([^<\n]+))"
)
_PI_PROMPT = "operating inside pi, a coding agent"
# OpenCode and pi send the history that they want summarized as one text.
_TRANSCRIPT = re.compile(r"(<conversation>\n)(\[[A-Z].*)(\n</conversation>)", re.DOTALL)
_TRANSCRIPT_LABEL = re.compile(r"\[[A-Z][a-z ]{1,30}\]: ")


def take_opening_items(items: Iterable[Any]) -> list[Any]:
    """Return the items before the second reply, among which a client puts its standing text."""
    opening: list[Any] = []
    reply_count = 0
    for item in items:
        reply_count += is_model_output(item) and not (opening and is_model_output(opening[-1]))
        if reply_count > 1 or len(opening) == MAX_OPENING_ITEMS:
            break
        opening.append(item)
    return opening


def create_system_item(fields: Json) -> Json:
    """Return the system prompt among a request's `fields` as a history item."""
    return {"role": "system", "content": fields.get("system") or fields.get("instructions")}


def is_single_prompt(fields: Json, opening_items: Sequence[Any]) -> bool:
    """Return whether a request has no tool for its client to run, and continues no reply."""
    if any(map(_is_client_tool, _iterate_tools(fields, opening_items))):
        return False
    return not any(map(is_model_output, opening_items[:-1]))  # the last may be a prefill


def has_transcript(opening_items: Sequence[Any]) -> bool:
    """Return whether a request is OpenCode's or pi's for a summary of a quoted history."""
    system_texts = (text for item in opening_items for text in _list_system_texts(item))
    return any(text.startswith("You are a context summarization") for text in system_texts)


def filter_transcripts(value: Any, allowed_lines: Collection[str]) -> Any:
    """Return the JSON `value` with only `allowed_lines` in each quoted history."""
    if isinstance(value, list):
        return [filter_transcripts(item, allowed_lines) for item in value]
    if isinstance(value, dict):
        return {key: filter_transcripts(item, allowed_lines) for key, item in value.items()}
    start = value.find("<conversation>\n") if isinstance(value, str) else -1
    if start < 0 or not (match := _TRANSCRIPT.match(value, start)):
        return value
    lines: list[str] = []
    for line in match[2].splitlines():
        label = label_match[0] if (label_match := _TRANSCRIPT_LABEL.match(line)) else ""
        if (text := line[len(label) :].strip()) and text not in allowed_lines:
            line = label + REDACTION_MARKER
        if not (line == REDACTION_MARKER and lines[-1].endswith(line)):
            lines.append(line)
    return value[: match.start(2)] + "\n".join(lines) + value[match.end(2) :]


def find_archive_tool_prefix(fields: Json, opening_items: Sequence[Any]) -> str | None:
    """Return what precedes `archive_search` in the model's name for it; None if it has none."""
    for tool in _iterate_tools(fields, opening_items):
        function = tool.get("function")
        name = str((function if isinstance(function, dict) else tool).get("name"))
        if name.endswith(_SEARCH_TOOL_NAME) and re.fullmatch(r"[\w.-]{1,128}", name):
            return name.removesuffix(_SEARCH_TOOL_NAME)
        if match := re.search(r"mcp__\w+__(?=archive_search\b)", str(tool.get("description"))):
            return match[0]  # Codex's `exec` describes the tools that its code can call
    for text in (text for item in opening_items for text in _list_system_texts(item)):
        if "mcp__" in text and (match := _DEFERRED_TOOL.search(text)):
            return match[1] or f"{match[2]}__"
    return None


def find_project_directory(opening_items: Sequence[Any]) -> str:
    """Return the working directory that a coding agent tells its model, or ""."""
    for item in opening_items:
        for text in list_texts(item):
            is_environment = _list_system_texts(item) or text.startswith("<environment_context>")
            if is_environment and (match := _PROJECT_DIRECTORY.search(text)):
                return (match[1] or match[2]).strip()
    return ""


def is_pi_request(opening_items: Sequence[Any]) -> bool:
    """Return whether a request has pi's system prompt. Its User-Agent is that of an SDK."""
    texts = (text for item in opening_items for text in _list_system_texts(item))
    return any(_PI_PROMPT in text[:200] for text in texts)


def _list_system_texts(item: Any) -> list[str]:
    return list_texts(item) if get_role(item) in ("system", "developer") else []


def _iterate_tools(fields: Json, items: Sequence[Any]) -> Iterator[Json]:
    """Yield the tools of a request and of its `additional_tools` items, also in namespaces."""
    for parent in (fields, *items):
        tools = parent.get("tools") if isinstance(parent, dict) else None
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type") == "namespace":
                prefix = "" if tool.get("name") == "functions" else f"{tool.get('name')}."
                for member in _iterate_tools(tool, ()):
                    yield member | {"name": f"{prefix}{member.get('name')}"}
            elif isinstance(tool, dict):
                yield tool


def _is_client_tool(tool: Json) -> bool:
    """A tool that the provider runs, such as web search, has a type of its own."""
    return tool.get("type", "function") in ("function", "custom")
