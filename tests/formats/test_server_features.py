"""Requests with server-side history, server-side tools or deferred tools."""

import pytest

from ctxladder.formats.api_formats import find_api_format
from ctxladder.formats.request import read_envelope
from ctxladder.formats.responses import read_usage
from tests.support.conversations import generate_prose, make_assistant, make_user
from tests.support.proxy import parse_wire_body

MESSAGES_FORMAT = find_api_format("/v1/messages")
RESPONSES_FORMAT = find_api_format("/v1/responses")


def make_server_compacted_body(summary):
    return {
        "messages": [
            make_assistant([{"type": "compaction", "content": summary}]),
            make_user("Go on."),
        ]
    }


@pytest.mark.parametrize(
    ("fields", "is_parsed"),
    [
        ({"thread": {"type": "continue", "previous_message_id": "m"}}, False),
        ({"thread": {"type": "create"}}, True),
        ({"compaction": {"type": "summarize"}}, False),
        (make_server_compacted_body("The orders were checked."), False),
        (make_server_compacted_body(None), True),
    ],
)
def test_request_with_server_side_history_is_not_parsed(fields, is_parsed):
    assert (
        bool(parse_wire_body(MESSAGES_FORMAT, {"messages": [make_user("Hello")]} | fields))
        == is_parsed
    )


def test_summary_request_keeps_mcp_servers_and_disables_tools():
    def build_summary_request(api_format, fields):
        body = read_envelope(fields, "m").make_summary_fields(500, 500, "") | {
            "messages": [make_user("Sum.")]
        }
        return api_format.write_summary_request(body)

    servers = [{"type": "url", "name": "shop", "url": "https://shop.example/mcp"}]
    tools = [{"type": "mcp_toolset", "mcp_server_name": "shop"}]
    sent = build_summary_request(MESSAGES_FORMAT, {"mcp_servers": servers, "tools": tools})
    assert (sent["mcp_servers"], sent["tool_choice"]) == (servers, {"type": "none"})
    assert (
        build_summary_request(RESPONSES_FORMAT, {"tools": [{"type": "mcp"}]})["tool_choice"]
        == "none"
    )
    assert "tool_choice" not in build_summary_request(MESSAGES_FORMAT, {"tools": [{"name": "run"}]})


def test_deferred_tools_add_no_tokens():
    loaded, deferred = {"name": "run"}, {"description": generate_prose(5000), "defer_loading": True}
    without_deferred, with_deferred = (
        read_envelope({"tools": tools}, "m") for tools in ([loaded], [loaded, deferred])
    )
    assert with_deferred.fixed_tokens == without_deferred.fixed_tokens > 0


def test_usage_counts_only_first_iteration():
    first_iteration = {"type": "message", "input_tokens": 10, "cache_read_input_tokens": 900}
    iterations = [first_iteration, first_iteration | {"input_tokens": 4000}]
    totals = {"input_tokens": 4010, "cache_read_input_tokens": 1800}
    assert read_usage(totals | {"iterations": iterations}) == 910
