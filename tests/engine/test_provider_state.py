"""A compaction keeps the state that a provider reads from the history."""

import pytest

from tests.support.conversations import (
    generate_prose,
    list_requests,
    make_anthropic_step,
    make_assistant,
    make_user,
)
from tests.support.provider import assert_valid, extract_text
from tests.support.provider_rules import (
    assert_system_placement,
    assert_turn_starts_with_thinking,
    find_objects,
)
from tests.support.proxy import HTTP_CLIENT


def generate_steps(start, stop):
    steps = (make_anthropic_step(generate_prose(300, n), f"c{n}") for n in range(start, stop))
    return [message for step in steps for message in step]


def make_reference(name):
    return {"type": "tool_reference", "tool_name": name}


def replay_requests(ladder, history, **fields):
    """Return each outgoing list of messages, and check that resending the output is equivalent."""
    resending_session, session = (ladder(window=4000).session("a") for _ in range(2))
    fields, outputs, sent_count = {"model": "claude-opus-5-5", **fields}, [[]], 0
    for messages in list_requests(history):
        resent = fields | {"messages": outputs[-1] + messages[sent_count:]}
        outputs.append(resending_session.prepare_request(resent)["messages"])
        assert outputs[-1] == session.prepare_request(fields | {"messages": messages})["messages"]
        assert_valid(outputs[-1])
        assert_system_placement(outputs[-1])
        sent_count = len(messages)
    assert session.last.checkpoint
    assert session.export() == history
    return outputs[1:]


def test_citations_never_index_another_document(ladder):
    history = []
    for n in range(12):
        source = {"type": "text", "media_type": "text/plain", "data": generate_prose(300, n)}
        citation = {"type": "char_location", "document_index": n, "document_title": f"d{n}"}
        history += [
            make_user([{"type": "document", "title": f"d{n}", "source": source}]),
            make_assistant([{"type": "text", "text": "Late.", "citations": [citation]}]),
        ]
    outputs = replay_requests(ladder, [*history, make_user("Go on.")])
    assert find_objects(outputs[1], "char_location")


def test_running_call_stays_until_its_final_result_is_compacted(ladder):
    call, result = make_anthropic_step("Started.", "build")
    result["content"][0]["status"] = "running"
    history = [make_user("Build it."), call, result, *generate_steps(0, 16)]
    history[-1]["content"].append(result["content"][0] | {"status": "completed", "content": "OK"})
    outputs = replay_requests(ladder, history + generate_steps(16, 30))
    assert outputs[17][1:3] == [call, result]
    assert call not in outputs[-1]


@pytest.mark.parametrize("overlap_step_count", [1, 3])
def test_overlapping_running_calls_are_compacted(ladder, overlap_step_count):
    history = [make_user("Start the server, and build each package."), *generate_steps(0, 40)]
    results = [message["content"][0] for message in history[2::2]]
    for n, message in enumerate(history[2::2]):
        results[n]["status"] = "running"
        if n > overlap_step_count:  # the first call never ends
            message["content"].append(results[n - overlap_step_count] | {"status": "completed"})
            message["content"][-1]["content"] = "Built."
    history[6]["content"].append(results[0] | {"content": "Listening."})
    for sent in replay_requests(ladder, history)[8:]:
        statuses = {b["tool_use_id"]: b["status"] for b in find_objects(sent, "tool_result")}
        assert list(statuses.values()).count("running") == overlap_step_count + 1
        assert "Listening." in extract_text(sent)
    assert len(sent) < 24


def test_only_last_search_for_each_deferred_tool_is_retained(ladder):
    history = [make_user("File tickets.")]
    for n, names in enumerate((["ticket"], ["mail"], ["ticket"])):
        history += make_anthropic_step(list(map(make_reference, names)), f"search{n}")
    sent = replay_requests(ladder, history + generate_steps(0, 20))[-1]
    assert sent[1:5] == history[3:]


@pytest.mark.parametrize("search_count", [1, 8])
def test_notice_counts_unloaded_tools(ladder, search_count):
    history = [make_user("File tickets.")]
    for n in range(search_count):
        text_block = {"type": "text", "text": generate_prose(150, n)}
        history += make_anthropic_step([make_reference(f"tool{n}"), text_block], f"search{n}")
    session = ladder(window=4000).session("a")
    sent = session.prepare(history + generate_steps(0, 12))
    unloaded_count = search_count - len(find_objects(sent, "tool_reference"))
    notices = [str(notice) for notice in session.last.notices if "deferred" in str(notice)]
    assert len(notices) == bool(unloaded_count) == (search_count > 1)
    assert all(f"unloaded {unloaded_count} of" in notice for notice in notices)


def test_server_side_search_is_retained_with_alternating_roles(ladder):
    references = {"tool_references": [make_reference("ticket")]}
    search = [
        {"type": "server_tool_use", "id": "s", "name": "tool_search_tool_regex", "input": {}},
        {"type": "tool_search_tool_result", "tool_use_id": "s", "content": references},
    ]
    history = [make_user("Find a tool."), make_assistant(search), make_user("Use it.")]
    sent = replay_requests(ladder, history + generate_steps(0, 20))[-1]
    assert sent[1] == history[1]
    assert [message["role"] for message in sent[:4]] == ["user", "assistant"] * 2


def test_retained_search_keeps_thinking_at_start_of_turn(ladder):
    history = [make_user("Begin."), *make_anthropic_step("Ready.", "a", thinking="Let me see.")]
    history += [*make_anthropic_step([make_reference("ticket")], "b"), *generate_steps(0, 20)]
    thinking = {"type": "enabled", "budget_tokens": 100}
    sent = replay_requests(ladder, history, max_tokens=300, thinking=thinking)[-1]
    assert sent[1:5] == history[1:5]


@pytest.mark.parametrize("has_later_turn", [False, True])
def test_retained_running_call_keeps_thinking_at_start_of_turn(ladder, has_later_turn):
    history = [make_user("Begin."), *make_anthropic_step("Ready.", "a", thinking="Let me see.")]
    history += make_anthropic_step("Started.", "server")
    history[-1]["content"][0]["status"] = "running"
    history += generate_steps(0, 6)
    if has_later_turn:
        history += [make_assistant("It runs."), make_user("Test it.")]
        history += make_anthropic_step("Ready.", "b", thinking="Let me see.")
    thinking = {"type": "enabled", "budget_tokens": 100}
    history += generate_steps(6, 24)
    for sent in replay_requests(ladder, history, max_tokens=300, thinking=thinking):
        assert_turn_starts_with_thinking(sent)


@pytest.mark.parametrize(("clear_at", "is_kept"), [("next_user_message", False), ("never", True)])
def test_expired_system_message_is_not_quoted(ladder, clear_at, is_kept):
    instruction = {"role": "system", "content": "Do not call any tools.", "clear_at": clear_at}
    history = [make_user("What is it?"), instruction, make_assistant("A shop."), make_user("Go.")]
    sent = replay_requests(ladder, history + generate_steps(0, 12))[-1]
    assert (instruction["content"] in extract_text(sent)) == is_kept


def test_last_effort_update_is_retained(ladder):
    history = [make_user("Begin.")]
    for n, effort in enumerate(("low", "max")):
        update = {"role": "system", "content": "Go on.", "output_config": {"effort": effort}}
        history += [update, *generate_steps(n, n + 1)]
    sent = replay_requests(ladder, history + generate_steps(2, 20))[-1]
    assert [m["output_config"] for m in sent if "output_config" in m] == [{"effort": "max"}]


def test_responses_updates_and_loaded_tools_are_retained(proxy, provider):
    tool = {"type": "function", "name": "deploy"}
    settings = [{"reasoning": {"effort": "low"}}, {"tools": {"remove": [tool]}}]
    settings.append({"reasoning": {"effort": "high"}})
    updates = [{"type": "configuration_update"} | setting for setting in settings]
    search = [
        {"type": "tool_search_call", "call_id": "s", "arguments": {}},
        {"type": "tool_search_output", "call_id": "s", "tools": [tool | {"name": "mail"}]},
    ]
    items = [make_user("Begin."), *search]
    for n in range(20):
        items += [
            *updates[n : n + 1],
            {"type": "function_call", "call_id": f"c{n}", "name": "run", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{n}", "output": generate_prose(250, n)},
        ]
    url = f"{proxy(model_summaries=False).url}/v1/responses"
    HTTP_CLIENT.post(url, json={"model": "gpt-6", "input": items}).raise_for_status()
    sent = provider.turns[-1].body["input"]
    assert len(sent) < len(items) / 2
    assert find_objects(sent, "configuration_update") == updates[1:]
    assert sent[1:3] == search
