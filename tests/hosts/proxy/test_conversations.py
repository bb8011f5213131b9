"""Sessions, compaction and window lookup, with the official SDKs and a validating upstream."""

import asyncio
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import openai
import pytest
from mcp import Client

from ctxladder.hosts.mcp import make_server
from ctxladder.hosts.proxy import conversations
from tests.support.conversations import (
    SYSTEM_MESSAGE,
    generate_history,
    generate_prose,
    list_requests,
    make_assistant,
    make_user,
)
from tests.support.provider import extract_text
from tests.support.proxy import AGENTS, API_KEY, HTTP_CLIENT, ChatAgent, MessagesAgent
from tests.support.upstream import (
    MockResponse,
    build_chat_reply,
    build_messages_reply,
    count_request_tokens,
    extract_history,
    is_summary,
)

parametrize_api = pytest.mark.parametrize("api", AGENTS)
parametrize_stream = pytest.mark.parametrize("stream", [False, True])
OVERFLOW_ERROR = {
    "code": "context_length_exceeded",
    "message": "maximum context length is 3000 tokens",
}


def get_last_request_text(provider):
    return extract_text(extract_history(provider.turns[-1].body))


@parametrize_api
@parametrize_stream
def test_agent_runs_past_three_windows_without_overflow(proxy, provider, ladder, api, stream):
    provider.window = 3000
    AGENTS[api](
        proxy(window=3000).url, stream, model="deepseek-x" if api == "chat" else "m"
    ).run_steps(32)
    assert provider.validation_errors == provider.overflows == []
    assert len(provider.turns) == 32
    assert "Never touch ledger_2019.csv" in get_last_request_text(provider)
    assert "the model wrote this tier" in get_last_request_text(provider)
    for call in provider.summaries:
        assert call.api == api
        assert API_KEY in (call.headers["authorization"] or call.headers["x-api-key"])
    [session] = ladder().sessions()
    originals = ladder().session(session.name).export()
    assert count_request_tokens({"messages": originals}) > 3 * 3000
    assert all(
        f"report_{n}\n{generate_prose(250, n)}" in extract_text(originals) for n in range(1, 32)
    )


@parametrize_api
def test_prompt_prefix_changes_only_at_compactions(proxy, provider, api):
    server = proxy(window=8000, model_summaries=False)
    AGENTS[api](server.url).run_steps(16)
    sent_requests = [
        extract_text(extract_history(call.body)).replace("\nephemeral", "")
        for call in provider.turns
    ]
    prefix_change_count = sum(
        not current.startswith(previous) for previous, current in pairwise(sent_requests[1:])
    )
    assert 0 < prefix_change_count == server.read_metric("sleeps_total")


@parametrize_api
@parametrize_stream
def test_overflow_is_retried_without_a_client_error(proxy, provider, api, stream):
    provider.window = 2500
    server = proxy(window=0)
    AGENTS[api](server.url, stream).run_steps(14)
    assert provider.validation_errors == []
    assert server.read_metric("retries_total") == len(provider.overflows) == 1


def build_chat_stream(*events):
    return MockResponse(
        200, [b": keep-alive\n\n", build_chat_reply({"model": "m"}, "", "", 9)[1][0], *events]
    )


@pytest.mark.parametrize(
    "error_response",
    [
        build_chat_stream({"error": OVERFLOW_ERROR}),
        build_chat_stream(b'data: {"error": {"code": "context_le', b'ngth_exceeded"}}\r\n\r\n'),
        build_chat_stream(b'error: {"type": "exceed_context_size_error", "n_ctx": 3000}\n\n'),
        MockResponse(200, [{"type": "response.failed", "response": {"error": OVERFLOW_ERROR}}]),
        MockResponse(200, [{"type": "error", **OVERFLOW_ERROR}]),
        MockResponse(200, {"error": OVERFLOW_ERROR}),
        MockResponse(200, {"content": [], "stop_reason": "model_context_window_exceeded"}),
        MockResponse(500, {"error": {"type": "exceed_context_size_error", "n_ctx": 3000}}),
        MockResponse(413, {"error": {"type": "request_too_large"}}),
    ],
)
def test_each_overflow_error_format_is_retried(proxy, provider, error_response):
    provider.script = lambda call: error_response if len(provider.calls) == 1 else None
    response = proxy(window=10**5, model_summaries=False).post_chat(
        generate_history(10), stream=True
    )
    first, second = provider.turns
    assert len(second.data) < len(first.data)
    assert "Next batch." in response.text
    assert "error" not in response.text


def test_persistent_overflow_is_returned_to_the_client(proxy, provider):
    provider.script = lambda call: MockResponse(400, {"error": {"code": "context_length_exceeded"}})
    server = proxy(window=10**5, model_summaries=False)
    with pytest.raises(openai.BadRequestError) as raised:
        ChatAgent(server.url).openai.chat.completions.create(
            model="m", messages=generate_history(20)
        )
    assert raised.value.code == "context_length_exceeded"
    sent_requests = [call.data for call in provider.calls]
    assert 1 < len(set(sent_requests)) == len(sent_requests) <= 4


@parametrize_stream
def test_reply_text_that_mentions_overflow_is_not_retried(proxy, provider, stream):
    response_body, events = build_chat_reply(
        {"model": "m"}, "prompt is too long: 9 tokens > 5 maximum", "", 9
    )
    provider.script = lambda call: MockResponse(200, events if stream else response_body)
    assert "too long" in proxy(window=10**5).post_chat(generate_history(10), stream=stream).text
    assert len(provider.calls) == 1


@parametrize_api
@parametrize_stream
def test_reported_usage_corrects_the_estimate(proxy, provider, api, stream):
    provider.window, provider.token_ratio = 4000, 1.8
    AGENTS[api](proxy(context_ratio_percent=90, model_summaries=False).url, stream).run_steps(11)
    assert provider.overflows == []
    assert "<ladder-checkpoint>" in get_last_request_text(provider)


@parametrize_api
def test_session_survives_a_restart_and_system_prompt_changes(proxy, provider, ladder, api):
    first = proxy()
    agent = AGENTS[api](first.url).run_steps(10)
    first.stop()
    agent.url = proxy().url
    for minute in range(3):
        agent.system = f"You look after a small web shop. It is 09:0{minute}."
        agent.run_steps(1)
        assert f"09:0{minute}" in provider.turns[-1].data.decode()
        assert "the model wrote this tier" in get_last_request_text(provider)
    assert len(ladder().sessions()) == 1
    assert all("bound to a different" in error for error in provider.validation_errors)


def test_conversations_with_a_shared_prefix_get_separate_sessions(proxy, provider, ladder):
    server = proxy(model_summaries=False)
    shared_prefix = [
        SYSTEM_MESSAGE,
        make_user("Sample question."),
        make_assistant("Sample answer."),
        make_user("Begin."),
    ]
    conversations_by_seed = [
        list_requests(shared_prefix + generate_history(8, seed=seed)[2:])[1:] for seed in (1, 2, 3)
    ]
    names = [set(), set(), set()]
    for histories in zip(*conversations_by_seed, strict=True):
        for seed, history in enumerate(histories, 1):
            name = server.get_session_name(history)
            names[seed - 1] |= {name} if len(history) > len(shared_prefix) else set()
            assert set(re.findall(r"report_(\d)_", get_last_request_text(provider))) <= {str(seed)}
    assert [len(name_set) for name_set in names] == [1, 1, 1]
    for (name,), conversation in zip(names, conversations_by_seed, strict=True):
        assert ladder().session(name).export(all_branches=True) == conversation[-1][1:]


def test_questions_after_a_few_shot_prefix_get_separate_sessions(proxy):
    server, shared_prefix = (
        proxy(),
        [make_user("Sample question."), make_assistant("Sample answer.")],
    )
    assert (
        len(
            {
                server.get_session_name([*shared_prefix, make_user(f"Question {n}")])
                for n in range(3)
            }
        )
        == 3
    )


def test_retry_and_edit_keep_the_session_and_a_fork_reuses_compactions(proxy, provider):
    server, conversation = proxy(), generate_history(12)
    [name] = {server.get_session_name(history) for history in list_requests(conversation)}
    previous_data = provider.turns[-1].data
    assert server.get_session_name(conversation) == name
    assert provider.turns[-1].data == previous_data
    suffix = [make_assistant("Done."), make_user("Now the parcels to Lisbon.")]
    assert server.get_session_name([*conversation, *suffix]) == name
    assert server.get_session_name([*conversation, suffix[0], make_user("No, to Porto.")]) == name
    assert "Lisbon" not in get_last_request_text(provider)
    fork = server.get_session_name(
        [*conversation[:-4], make_assistant("Stopping."), make_user("Why?")]
    )
    assert fork != name
    assert "the model wrote this tier" in get_last_request_text(provider)
    assert not re.search("Porto|report_0_11", get_last_request_text(provider))


def test_client_that_rewrites_its_last_message_keeps_one_session(proxy):
    server = proxy()
    histories = enumerate(list_requests(generate_history(10))[1:])
    assert (
        len({server.get_session_name([*h, make_user(f"It is 09:0{n}.")]) for n, h in histories})
        == 1
    )


def test_session_header_selects_the_session(proxy, provider):
    server, session_headers = proxy(), {"x-ctxladder-session": "ticket-42"}
    name = server.get_session_name(generate_history(2), headers=session_headers)
    assert name.startswith("ticket-42@")
    assert "x-ctxladder-session" not in provider.calls[-1].headers
    assert (
        server.get_session_name(generate_history(2, seed=5), headers={"x-ctxladder-session": name})
        == name
    )
    assert (
        server.get_session_name(generate_history(2), headers=session_headers, key="another") != name
    )
    assert server.get_session_name(generate_history(3, seed=5)) != name
    assert (
        server.post_chat(
            generate_history(2), headers={"x-ctxladder-session": "n" * 201}
        ).status_code
        == 400
    )


def test_credentials_are_isolated_and_never_stored_or_logged(proxy, provider, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ctxladder")
    server, conversation, session_headers = (
        proxy(),
        generate_history(10),
        {"x-ctxladder-session": "same"},
    )
    secret_history = [
        *conversation[:4],
        make_assistant("The vault code is kestrel_7731."),
        make_user("Go on."),
        *conversation[4:],
    ]
    question = [make_assistant("Done."), make_user("What is the vault code?")]
    for history in list_requests(secret_history + question):
        server.post_chat(history, headers=session_headers)
    assert "kestrel_7731" in get_last_request_text(provider)
    provider.calls.clear()
    provider.script = lambda call: (
        is_summary(call) and MockResponse(401, {"error": "bad key sk-two-22"})
    )
    server.post_chat(conversation + question, key="sk-two-22", headers=session_headers)
    server.post_chat(secret_history + question, key="sk-two-22")
    assert {call.headers["authorization"] for call in provider.calls} == {"Bearer sk-two-22"}
    assert "kestrel_7731" not in provider.turns[0].data.decode()
    assert "the model wrote this tier" not in get_last_request_text(provider)
    server.stop()
    stored_bytes = b"".join(path.read_bytes() for path in (tmp_path / "archive").iterdir())
    assert "HTTP 401" in caplog.text
    for key in (API_KEY, "sk-two-22"):
        assert key.encode() not in stored_bytes
        assert key not in caplog.text


def test_summary_request_copies_routing_fields(proxy, provider):
    routing_fields = {
        "provider": {"zdr": True},
        "inference_geo": "us",
        "cache_salt": "s",
        "user": "u",
    }
    proxy().post_chat(generate_history(14), **routing_fields, stop=["."])
    [summary] = provider.summaries
    assert routing_fields.items() <= summary.body.items()
    assert "stop" not in summary.body


def test_circuit_breaker_opens_only_for_the_failing_credential(proxy, provider):
    server = proxy()
    provider.script = lambda call: (
        is_summary(call) and "no-credit" in call.headers["authorization"] and MockResponse(402, {})
    )
    for seed in range(5):
        server.post_chat(generate_history(14, seed=seed), key="no-credit")
    assert len(provider.summaries) == 3
    server.post_chat(generate_history(14))
    assert "the model wrote this tier" in get_last_request_text(provider)


@pytest.mark.parametrize(
    ("path", "header"),
    [("", "x-api-key"), ("", "api-key"), ("", "ocp-apim-subscription-key"), ("?key=", "x-other")],
)
def test_credential_is_detected_in_common_headers_and_the_query(proxy, path, header):
    url, body = (
        f"{proxy().url}/v1/chat/completions",
        {"model": "m", "messages": generate_history(1)},
    )

    def get_session_name_for(key, attempt):
        headers = {header: key, "idempotency-key": attempt, "cookie": attempt}
        response = HTTP_CLIENT.post(url + (path and path + key), json=body, headers=headers)
        return response.headers["x-ctxladder-session"]

    assert (
        get_session_name_for("a", "1")
        == get_session_name_for("a", "2")
        != get_session_name_for("b", "2")
    )


def test_cache_eviction_changes_no_request_and_discards_no_summary(proxy, provider):
    outcomes = []
    for max_cache_bytes in (2**26, 0):
        # Handles are random, and so are their token counts, so the archive is disabled.
        server = proxy(
            max_cache_bytes=max_cache_bytes, context_ratio_percent=80, archive_recall=False
        )
        provider.calls.clear()
        for histories in zip(
            *(list_requests(generate_history(16, seed=n)) for n in (1, 2)), strict=True
        ):
            for history in histories:
                server.post_chat(history, key=str(max_cache_bytes))
        sent_requests = [call.data for call in provider.turns]
        outcomes.append((sent_requests, server.read_metric('sleeps_total{author="model"')))
        assert 0 < len(provider.summaries) <= outcomes[-1][1] + 2
    assert outcomes[0] == outcomes[1]


def test_steps_waiting_for_summaries_do_not_block_other_sessions(proxy, provider):
    server, summary_barrier, release_event = proxy(), threading.Barrier(5), threading.Event()

    def block_summary(call):
        if is_summary(call):
            summary_barrier.wait(20)
            release_event.wait(20)

    provider.script = block_summary
    with ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(server.post_chat, generate_history(14, seed=seed)) for seed in range(4)
        ]
        summary_barrier.wait(20)
        assert server.post_chat(generate_history(1, seed=9)).is_success
        assert not any(future.done() for future in futures)
        release_event.set()
    assert server.read_metric('sleeps_total{author="model"') == 4


@pytest.mark.parametrize("blocked_call", ["summary", "window lookup"])
def test_queued_requests_of_one_session_hold_no_worker_thread(proxy, provider, blocked_call):
    provider.listings = {"/v1/models": {"data": [{"id": "m", "context_window": 4000}]}}
    server, release_event = proxy(window=0), threading.Event()

    def block_call(call):
        is_blocked = is_summary(call) if blocked_call == "summary" else call.method == "GET"
        if is_blocked and API_KEY in call.headers["authorization"]:
            release_event.wait(20)

    provider.script, headers = block_call, {"x-ctxladder-session": "queued"}
    with ThreadPoolExecutor(6) as pool:
        futures = [
            pool.submit(server.post_chat, generate_history(14), headers=headers) for _ in range(6)
        ]
        while server.read_metric("requests_in_flight") < 6:
            assert not any(future.done() for future in futures)
        assert server.post_chat(generate_history(1), key="another").is_success
        assert not any(future.done() for future in futures)
        release_event.set()
    assert all(future.result().is_success for future in futures)
    assert len(provider.summaries) == server.read_metric('sleeps_total{author="model"') == 1


@pytest.mark.parametrize("archive_recall", [True, False])
def test_least_recently_used_conversations_are_evicted(
    proxy, provider, monkeypatch, archive_recall
):
    monkeypatch.setattr(conversations, "MAX_CACHED_CONVERSATIONS", 2)
    server = proxy(archive_recall=archive_recall)
    names = [server.get_session_name(generate_history(12, seed=seed)) for seed in range(4)]
    assert server.read_metric("warm_conversations") == 2
    assert (server.get_session_name(generate_history(13)) == names[0]) == archive_recall
    assert "<ladder-checkpoint>" in get_last_request_text(provider)


@pytest.mark.parametrize(
    "listings",
    [
        {
            "/v1/models": {
                "data": [{"id": "x", "max_model_len": 9}, {"id": "gpt-4o", "max_model_len": 3000}]
            }
        },
        {"/v1/models": {"data": [{"id": "gpt-4o", "context_window": 3000}]}},
        {
            "/v1/models": {"data": [{"id": "a.gguf", "owned_by": "llamacpp"}]},
            "/props": {"default_generation_settings": {"n_ctx": 3000}},
        },
        {
            "/v1/models": {"data": [{"id": "gpt-4o:latest", "owned_by": "library"}]},
            "/api/ps": {"models": [{"name": "gpt-4o:latest", "context_length": 3000}]},
        },
    ],
)
def test_listed_window_overrides_the_model_table(proxy, provider, listings):
    provider.listings = listings
    server = proxy(window=0, model_summaries=False)
    for _ in range(2):
        server.post_chat(generate_history(12), model="gpt-4o")
        assert count_request_tokens(provider.turns[-1].body) < 3000
    lookups = [call for call in provider.calls if call.method == "GET"]
    assert len(lookups) == len(listings)
    assert lookups[0].headers["authorization"] == f"Bearer {API_KEY}"


def test_window_is_read_from_the_anthropic_model_route(proxy, provider):
    provider.listings, provider.window = {"/v1/models/m": {"max_input_tokens": 3000}}, 3000
    MessagesAgent(proxy(window=0).url).run_steps(12)
    assert provider.overflows == []


def test_ollama_window_lookup_repeats_until_the_model_is_loaded(proxy, provider):
    model_listing = {"data": [{"id": "m", "owned_by": "library"}]}
    provider.listings = {"/v1/models": model_listing, "/api/ps": {"models": []}}
    server = proxy(window=0, model_summaries=False)
    server.post_chat(generate_history(1))
    provider.listings["/api/ps"] = {"models": [{"name": "m", "context_length": 3000}]}
    server.post_chat(generate_history(12))
    assert count_request_tokens(provider.turns[-1].body) < 3000


def test_window_setting_overrides_the_model_table_fallback(proxy, provider):
    proxy(window=10**5).post_chat(generate_history(30), model="gpt-4")
    assert [len(call.body["messages"]) for call in provider.calls] == [len(generate_history(30))]
    assert count_request_tokens(provider.turns[-1].body) > 8192 / 2
    proxy(window=0, model_summaries=False).post_chat(generate_history(30), model="gpt-4")
    assert count_request_tokens(provider.turns[-1].body) < 8192 / 2


@parametrize_api
def test_checkpoint_handle_opens_only_its_conversation_through_mcp(proxy, provider, ladder, api):
    server = proxy()
    server.post_chat(generate_history(14, seed=7))
    AGENTS[api](server.url).run_steps(12)
    handle = re.search(r"handle=(\w+)", get_last_request_text(provider))[1]

    async def call_tool(name, **arguments):
        async with Client(make_server(ladder())) as client:
            return (await client.call_tool(name, {"handle": handle, **arguments})).content[0].text

    assert generate_prose(250, 1).strip() in asyncio.run(call_tool("archive_read", reference="#3"))
    assert "report_7" not in asyncio.run(
        call_tool("archive_search", query="report_7_1", exact=True)
    )


def test_overflow_after_streamed_content_is_not_retried(proxy, provider):
    events = build_messages_reply({"model": "m"}, "The first half", "", 9)[1]
    events[-2]["delta"] = {"stop_reason": "model_context_window_exceeded"}
    provider.script = lambda call: MockResponse(200, events)
    assert "The first half" in proxy(window=10**5).post_chat(generate_history(10), stream=True).text
    assert len(provider.calls) == 1
