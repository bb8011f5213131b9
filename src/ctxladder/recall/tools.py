"""The two archive tools, defined once for every host."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ctxladder.core.errors import InputError
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.settings import Settings
from ctxladder.formats.api_formats import ApiName
from ctxladder.formats.json_values import Json

ERROR_PREFIX = "Error: "  # starts the result of a failed call


class SearchArguments(msgspec.Struct):
    query: str
    exact: bool | None = None


class ReadArguments(msgspec.Struct):
    reference: str | int
    offset: int | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json  # a JSON Schema

    def build_definition(self, api: ApiName) -> Json:
        header = {"name": self.name, "description": self.description}
        if api == "anthropic":
            return header | {"input_schema": self.parameters}
        if api == "responses":  # its default, strict mode, makes every parameter required
            return {"type": "function", **header, "parameters": self.parameters, "strict": False}
        return {"type": "function", "function": header | {"parameters": self.parameters}}


def _create_tool(verb: str, **parameter_types: str) -> Tool:
    """The first parameter is required. Descriptions come from the prompt templates."""
    formatter = PromptFormatter()
    properties = {
        name: {"type": json_type, "description": formatter.format_phrase(f"{verb}_{name}")}
        for name, json_type in parameter_types.items()
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return Tool(f"archive_{verb}", formatter.format_phrase(f"{verb}_tool"), schema)


SEARCH_TOOL = _create_tool("search", query="string", exact="boolean")
READ_TOOL = _create_tool("read", reference="string", offset="integer")
ARCHIVE_TOOLS = (SEARCH_TOOL, READ_TOOL)


def list_archive_tools(settings: Settings) -> Sequence[Tool]:
    """Return the tools, described according to `search_other_sessions`."""
    if not settings.search_other_sessions:
        return ARCHIVE_TOOLS
    suffix = PromptFormatter().format_phrase("other_sessions")
    return [replace(tool, description=f"{tool.description} {suffix}") for tool in ARCHIVE_TOOLS]


def list_enabled_tools(settings: Settings) -> Sequence[Tool]:
    return list_archive_tools(settings) if settings.enabled and settings.archive_recall else ()


def parse_tool_arguments(
    name: str, arguments: str | Mapping[str, Any]
) -> SearchArguments | ReadArguments:
    if name not in (SEARCH_TOOL.name, READ_TOOL.name):
        raise InputError(f"{name!r} is not an archive tool")
    try:
        values = json.loads(arguments) if isinstance(arguments, str) else arguments
        if name == SEARCH_TOOL.name:
            return msgspec.convert(values, SearchArguments, strict=False)
        return msgspec.convert(values, ReadArguments, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"wrong arguments: {error}") from None
