"""`ctxladder mcp`, through the official client."""

import asyncio
import os
import re
import sys

import pytest
from mcp import Client, StdioServerParameters

from ctxladder.hosts.mcp import make_server
from tests.support.conversations import generate_history
from tests.support.provider import extract_text


def call_tools(server, *calls, mode="auto"):
    """Return the tools that `server` lists, and the (is_error, text) of each call."""

    async def run_client():
        async with Client(server, mode=mode) as client:
            tool_list = await client.list_tools()
            results = [await client.call_tool(*call) for call in calls]
            return tool_list.tools, [
                (result.is_error, result.content[0].text) for result in results
            ]

    return asyncio.run(run_client())


def prepare_and_get_handle(session, messages):
    return re.search(r"handle=(\w+)", extract_text(session.prepare(messages)))[1]


def test_command_follows_a_handle_within_its_session(ladder):
    handle_ladder = ladder(handles=True)
    handle = prepare_and_get_handle(handle_ladder.session("a"), generate_history(20))
    prepare_and_get_handle(handle_ladder.session("b"), generate_history(20, seed=7))
    command = StdioServerParameters(
        command=sys.executable, args=["-m", "ctxladder", "mcp"], env=dict(os.environ)
    )
    tools, (read_result, search_result, other_session_result) = call_tools(
        command,
        ("archive_read", {"handle": handle, "reference": "#3"}),
        ("archive_search", {"handle": handle, "query": "report_0_2"}),
        ("archive_search", {"handle": handle, "query": "report_7_2", "exact": True}),
    )
    assert [tool.input_schema["required"] for tool in tools] == [
        ["handle", "query"],
        ["handle", "reference"],
    ]
    assert not read_result[0]
    assert generate_history(20)[3]["content"].strip() in read_result[1]
    assert "report_0_2" in search_result[1]
    assert other_session_result == (False, "Nothing in the archive matches.")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_named_session_takes_plain_references_and_ignores_handles(ladder, mode):
    handle_ladder = ladder(handles=True)
    handle_ladder.session("a").remember(generate_history(3))
    other_handle = prepare_and_get_handle(handle_ladder.session("b"), generate_history(20, seed=7))
    call = "archive_read", {"reference": "#3", "handle": other_handle}
    tools, [(is_error, text)] = call_tools(make_server(ladder(), "a"), call, mode=mode)
    assert ["handle" in tool.input_schema["properties"] for tool in tools] == [False, False]
    assert not is_error
    assert "report_0_0" in text


def test_invalid_call_returns_a_specific_error(ladder):
    handle_ladder = ladder(handles=True)
    handle = prepare_and_get_handle(handle_ladder.session("a"), generate_history(20))
    calls_by_error = {
        "give the handle": ("archive_read", {"reference": "#3"}),
        "no conversation has this handle": ("archive_read", {"handle": "a", "reference": "#3"}),
        "there is no #900": ("archive_read", {"handle": handle, "reference": "#900"}),
        "missing required field `query`": ("archive_search", {"handle": handle}),
        "not an archive tool": ("archive_forget", {"handle": handle}),
    }
    _, results = call_tools(make_server(handle_ladder), *calls_by_error.values())
    for expected_error, (is_error, text) in zip(calls_by_error, results, strict=True):
        assert is_error
        assert expected_error in text


def test_reading_creates_no_archive(ladder, tmp_path):
    call = "archive_read", {"handle": "0" * 24, "reference": "#1"}
    _, [(is_error, _)] = call_tools(make_server(ladder()), call)
    assert is_error
    assert not (tmp_path / "archive").exists()


def test_unpaired_surrogate_does_not_crash_the_server(ladder):
    ladder().session("a").remember([{"role": "user", "content": "The zebra \ud83d is cut."}])
    arguments = ["-m", "ctxladder", "mcp", "--session", "a"]
    command = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    calls = ("archive_read", {"reference": "#1"}), ("archive_search", {"query": "zebra"})
    _, results = call_tools(command, *calls)
    assert all("The zebra \ufffd is cut." in text for _, text in results)
