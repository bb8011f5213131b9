"""The archive tools as an MCP server."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from ctxladder.api.host import ERROR_PREFIX, Tool, list_archive_tools
from ctxladder.api.ladder import Ladder
from ctxladder.core.errors import InputError, LadderError
from ctxladder.hosts.extras import require_extra
from ctxladder.prompts import load_phrases

with require_extra("mcp"):
    from mcp import types
    from mcp.server.lowlevel import Server
    from mcp.server.stdio import stdio_server


def make_server(ladder: Ladder, session_name: str | None = None) -> Server[Any]:
    """Return a server for the session `session_name`. Without one, each call must pass a handle."""
    tools = [
        _convert_tool(tool if session_name else _add_handle_parameter(tool))
        for tool in list_archive_tools(ladder.settings)
    ]

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        text = await asyncio.to_thread(
            _call_archive_tool, ladder, session_name, call.name, call.arguments or {}
        )
        content = types.TextContent(type="text", text=text)
        return types.CallToolResult(content=[content], is_error=text.startswith(ERROR_PREFIX))

    return Server(
        "ctxladder", version=version("ctxladder"), on_list_tools=list_tools, on_call_tool=call_tool
    )


async def serve_stdio(server: Server[Any]) -> None:
    """Run `server` on standard input and output until the client disconnects."""
    async with stdio_server() as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())


def _call_archive_tool(
    ladder: Ladder, session_name: str | None, name: str, arguments: Mapping[str, Any]
) -> str:
    try:
        if session_name:
            return ladder.session(session_name).call_tool(name, arguments)
        if not arguments.get("handle"):
            raise InputError(load_phrases("mcp")["no_handle"])
        return ladder.open_handle(str(arguments["handle"])).call_tool(name, arguments)
    except LadderError as error:
        return f"{ERROR_PREFIX}{error}"


def _add_handle_parameter(tool: Tool) -> Tool:
    handle = {"handle": {"type": "string", "description": load_phrases("mcp")["handle"]}}
    schema = tool.parameters
    properties, required = handle | schema["properties"], [*handle, *schema["required"]]
    return replace(tool, parameters=schema | {"properties": properties, "required": required})


def _convert_tool(tool: Tool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.parameters,
        annotations=types.ToolAnnotations(read_only_hint=True, open_world_hint=False),
    )
