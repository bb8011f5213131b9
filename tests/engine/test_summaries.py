"""Summaries from a scripted model: scheduling, validation, retry and the circuit breaker."""

import asyncio
import threading

import anthropic
import openai
import pytest

from ctxladder import Endpoint
from ctxladder.api.host import CircuitBreaker, SessionIdentity, submit_in_thread
from tests.support.conversations import (
    collect_compactions,
    generate_history,
    generate_prose,
    list_requests,
    load_data,
    make_anthropic_step,
    make_assistant,
    make_user,
    replay_history,
)
from tests.support.provider import (
    assert_valid,
    build_reply,
    count_tokens,
    extract_text,
    serve_provider,
)

SUMMARY = "Goal: audit the orders\nProgress: under way\nNext: the next batch\n- late parcels recur"


@pytest.fixture(autouse=True)
def _disable_retry_delay(monkeypatch):
    monkeypatch.setattr("ctxladder.engine.summaries.RETRY_DELAY_SECONDS", 0)


class ScriptedSummarizer:
    """Returns or raises `replies` in order, then repeats the last one."""

    def __init__(self, *replies):
        self.replies, self.calls = replies, []

    def __call__(self, messages, **fields):
        self.calls.append({"messages": messages, **fields})
        reply = self.replies[min(len(self.calls), len(self.replies)) - 1]
        if isinstance(reply, Exception):
            raise reply
        return reply


def test_summary_request_extends_sent_request_and_is_ready_before_compaction(ladder):
    summarizer = ScriptedSummarizer(SUMMARY)
    session, sent, compactions = ladder(window=30_000, summarizer=summarizer).session("s"), [], []
    for history in list_requests(generate_history(90)):
        sent.append(session.prepare(history))
        compactions += [session.last.sleep] if session.last.sleep else []
        session.wait()
    assert {(compaction.author, compaction.waited) for compaction in compactions} == {("model", 0)}
    assert len(compactions) <= len(summarizer.calls) <= len(compactions) + 1
    assert all(call["messages"][:-2] in sent for call in summarizer.calls)
    assert all(1000 <= call["max_tokens"] <= 1200 for call in summarizer.calls), (
        "a tenth of the span"
    )
    checkpoint = session.last.checkpoint.text
    assert checkpoint.count("late parcels recur") > 2
    assert checkpoint.count("Next: the next batch") == 1, "an old tier's next step is stale"


def test_slow_summary_delays_compaction_without_blocking_steps(ladder):
    release = threading.Event()
    session = ladder(summarizer=lambda _: release.wait(60) and SUMMARY).session("s")
    assert replay_history(session, generate_history(11))[-1] == generate_history(11)
    release.set()
    session.wait()
    session.prepare(generate_history(12))
    assert session.last.sleep.author == "model"


def test_summary_wait_at_ceiling_times_out(ladder, caplog):
    release = threading.Event()
    instance = ladder(summarizer=lambda _: release.wait(60), summary_wait_seconds=0.05)
    assert (
        max(map(count_tokens, replay_history(instance.session("s"), generate_history(40)))) <= 7000
    )
    assert "no reply after waiting 0.05 s" in caplog.text
    release.set()


def make_completion(finish_reason="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish_reason}]}


TOOL_CALL = {"id": "c", "function": {"name": "run", "arguments": "{}"}}
BAD_REPLIES = {
    "error": (RuntimeError("boom"), "RuntimeError: boom"),
    "null": (None, "empty"),
    "blank": (" \n", "empty"),
    "inline reasoning": ("<think>Let me see", "only reasoning"),
    "reasoning": (make_completion(content="", reasoning_content=SUMMARY), "only reasoning"),
    "truncated": (make_completion("length", content=SUMMARY), "cut off"),
    "truncated, Anthropic format": ({"content": SUMMARY, "stop_reason": "max_tokens"}, "cut off"),
    "tool call": (make_completion(content=SUMMARY, tool_calls=[TOOL_CALL]), "called a tool"),
    "tool call as text": ('<tool_call>{"name": "run"}</tool_call>', "called a tool"),
    "conversational reply": ("Sure! I'll look at the next batch now.", "carried on"),
    "story continuation": ("门开了，你看见一个老人。", "carried on"),
    "error as text": ("Error: rate limit exceeded", "neither notes nor"),
    "too long": (generate_prose(9000), "no smaller"),
    "unknown path": ("- see app/ghost.py", "never mentions"),
    "wrong type": (42, "neither text nor"),
}


@pytest.mark.parametrize("reply_name", BAD_REPLIES)
def test_invalid_reply_falls_back_to_extraction(ladder, reply_name):
    reply, expected_reason = BAD_REPLIES[reply_name]
    session = ladder(summarizer=ScriptedSummarizer(reply)).session("s")
    outgoing = session.prepare(generate_history(12), wait=True)
    assert_valid(outgoing)
    assert session.last.sleep.author == "extraction"
    assert expected_reason in session.last.notices[0]


def test_failed_call_is_retried_once(ladder):
    session = ladder(summarizer=ScriptedSummarizer(TimeoutError(), SUMMARY)).session("s")
    session.prepare(generate_history(12), wait=True)
    assert session.last.sleep.author == "model"


def test_lines_citing_unknown_identifiers_are_dropped(ladder):
    lines = ["- report_0_1 is fine, e.g. its and/or rule", "- fix loadGhost", "- see 9fceb02d0ae5"]
    session = ladder(summarizer=ScriptedSummarizer("\n".join([SUMMARY, *lines]))).session("s")
    outgoing = extract_text(session.prepare(generate_history(12), wait=True))
    assert [line[2:] in outgoing for line in lines] == [True, False, False]


def test_consecutive_failures_open_circuit_breaker(ladder, caplog):
    summarizer = ScriptedSummarizer(RuntimeError("boom"))
    assert (
        len(collect_compactions(ladder(summarizer=summarizer).session("s"), generate_history(60)))
        > 6
    )
    assert len(summarizer.calls) == 6
    assert "keeps failing" in caplog.text


def test_circuit_breaker_doubles_cooldown_and_resets_on_success():
    now = [0]
    breaker = CircuitBreaker(lambda: now[0])
    open_states = []
    for is_success, elapsed_seconds in [
        (0, 0),
        (0, 0),
        (0, 100),
        (0, 200),
        (0, 481),
        (1, 0),
        (0, 0),
    ]:
        breaker.record_result(bool(is_success))
        now[0] += elapsed_seconds
        open_states.append(breaker.is_open)
    assert open_states == [False, False, True, True, False, False, False]


def test_summary_of_abandoned_branch_is_discarded(ladder):
    summarizer = ScriptedSummarizer(SUMMARY)
    session = ladder(summarizer=summarizer).session("s")
    assert collect_compactions(session, generate_history(7)) == []
    assert summarizer.calls, "an unused summary must exist before the branch changes"
    assert "late parcels" not in extract_text(session.prepare(generate_history(10, seed=3)))
    assert session.last.sleep.author == "extraction"


def test_oversized_history_makes_one_call_within_window(ladder):
    summarizer = ScriptedSummarizer(SUMMARY)
    session = ladder(summarizer=summarizer).session("s")
    assert "late parcels recur" in extract_text(session.prepare(generate_history(120)))
    [call] = summarizer.calls
    assert_valid(call)
    assert count_tokens(call) + call["max_tokens"] <= 8000


def test_model_summaries_off_makes_no_call(ladder):
    summarizer = ScriptedSummarizer(SUMMARY)
    assert collect_compactions(
        ladder(summarizer=summarizer, model_summaries=False).session("s"), generate_history(20)
    )
    assert summarizer.calls == []


def test_chinese_conversation_gets_chinese_instruction(ladder):
    summarizer = ScriptedSummarizer("目标：查案\n进展：过半\n下一步：上船\n- 老葛是哑巴")
    session = ladder(summarizer=summarizer).session("s")
    session.prepare(load_data("roleplay.json")["messages"][:20], wait=True)
    assert "请用对话所用的语言" in summarizer.calls[0]["messages"][-1]["content"]
    assert "] 老葛是哑巴" in session.last.checkpoint.text


def test_summary_request_omits_tool_choice_and_stream(ladder):
    summarizer = ScriptedSummarizer(SUMMARY)
    body = {
        "messages": generate_history(12),
        "model": "deepseek-flash",
        "tool_choice": "required",
        "stream": True,
    }
    ladder(summarizer=summarizer, summarization_model="deepseek-mini").session("s").prepare_request(
        body, wait=True
    )
    [call] = summarizer.calls
    assert call.keys() == {"messages", "model", "max_tokens", "thinking"}
    assert (call["model"], call["thinking"]) == ("deepseek-mini", {"type": "disabled"})


async def _summarize_async(messages):
    return SUMMARY


def build_anthropic_body():
    steps = [
        message
        for n in range(12)
        for message in make_anthropic_step(generate_prose(300, n), f"t{n}")
    ]
    return {
        "system": "Be brief.",
        "messages": [make_user("Audit."), *steps, make_assistant("So."), make_user("On.")],
    }


@pytest.mark.parametrize(
    ("create_client", "body", "expected_path"),
    [
        (
            lambda url: openai.OpenAI(base_url=url, api_key="k").chat.completions.create,
            {"messages": generate_history(12)},
            "/chat/completions",
        ),
        (
            lambda url: openai.AsyncOpenAI(base_url=url, api_key="k").chat.completions.create,
            {"messages": generate_history(12)},
            "/chat/completions",
        ),
        (
            lambda url: anthropic.Anthropic(base_url=url, api_key="k").messages.create,
            build_anthropic_body(),
            "/v1/messages",
        ),
        (Endpoint, {"messages": generate_history(12)}, "/v1/chat/completions"),
        (Endpoint, build_anthropic_body(), "/v1/messages"),
        (
            lambda url: Endpoint(f"{url}/anthropic"),
            {"messages": generate_history(12)},
            "/anthropic/v1/messages",
        ),
        (
            lambda url: Endpoint(f"{url}/v1/", api="openai"),
            build_anthropic_body(),
            "/v1/chat/completions",
        ),
    ],
)
def test_sdk_clients_and_endpoints_work_as_summarizers(ladder, create_client, body, expected_path):
    with serve_provider(lambda path, _: build_reply(path, SUMMARY)) as (url, requests):
        session = ladder(model="test-model", summarizer=create_client(url)).session("s")
        assert "late parcels recur" in extract_text(session.prepare_request(body, wait=True))
    [(path, _, sent)] = requests
    assert path == expected_path
    assert_valid(sent)
    roles = {message["role"] for message in sent["messages"]}
    assert (
        roles <= {"user", "assistant"}
        if expected_path.endswith("/messages")
        else "system" not in sent
    )


def test_async_function_works_as_summarizer(ladder):
    assert "late parcels" in extract_text(
        ladder(summarizer=_summarize_async).session("s").prepare(generate_history(12), wait=True)
    )


@pytest.mark.parametrize(("status", "call_count"), [(401, 1), (400, 1), (429, 2), (503, 2)])
def test_only_transient_errors_are_retried_and_key_is_not_logged(
    ladder, caplog, status, call_count
):
    with serve_provider(lambda *_: (status, {"error": "bad key sk-secret"})) as (url, requests):
        ladder(summarizer=Endpoint(url, api_key="sk-secret")).session("s").prepare(
            generate_history(12), wait=True
        )
    assert [headers["authorization"] for _, headers, _ in requests] == [
        "Bearer sk-secret"
    ] * call_count
    assert f"HTTP {status}" in caplog.text
    assert "sk-secret" not in caplog.text


@pytest.mark.parametrize("in_thread", [True, False])
def test_async_summarizer_uses_caller_loop_unless_it_is_blocked(ladder, in_thread):
    loops = []

    async def summarize(messages):
        loops.append(asyncio.get_running_loop())
        return SUMMARY

    async def run_agent():
        session = ladder(summarizer=summarize).session("s")
        if in_thread:
            await asyncio.to_thread(session.prepare, generate_history(12), wait=True)
        else:
            session.prepare(generate_history(12), wait=True)
        return session.last.sleep.author, loops[0] is asyncio.get_running_loop()

    assert asyncio.run(run_agent()) == ("model", in_thread)


@pytest.mark.parametrize("role", ["user", "system"])
def test_ephemeral_trailing_message_does_not_invalidate_summaries(ladder, role):
    summarizer, authors = ScriptedSummarizer(SUMMARY), []
    session = ladder(window=30_000, summarizer=summarizer).session("s")
    for n, history in enumerate(list_requests(generate_history(90))):
        session.prepare([*history, {"role": role, "content": f"It is 9:{n:02}."}])
        authors += [session.last.sleep.author] if session.last.sleep else []
        session.wait()
    assert authors == ["model"] * len(authors)
    assert 3 <= len(authors) <= len(summarizer.calls) <= 8


class SystemPromptSummarizer:
    """A `Summarizer` whose summary quotes the system prompt."""

    def __init__(self):
        self.system_prompts = []

    def submit_request(self, call):
        self.system_prompts.append(system_prompt := call.body["messages"][0]["content"])
        return submit_in_thread(lambda: f"{SUMMARY}\n- {system_prompt}")


@pytest.mark.parametrize("is_anonymous", [False, True])
def test_summary_is_not_shared_across_system_prompts(ladder, is_anonymous):
    """Only anonymous sessions of one owner reuse each other's summaries."""
    instance, summarizer = ladder(), SystemPromptSummarizer()
    system_prompts = ["Tenant A", "Tenant A", "Tenant B"]
    for index, system_prompt in enumerate(system_prompts):
        identity = SessionIdentity(f"s{index}", "owner", is_anonymous=is_anonymous)
        session = instance.store.create_session(identity, instance.settings, summarizer=summarizer)
        system_message = {"role": "system", "content": system_prompt}
        sent = extract_text(session.prepare([system_message, *generate_history(12)[1:]], wait=True))
        assert f"] {system_prompt}" in sent
    assert "Tenant A" not in sent
    assert summarizer.system_prompts == (system_prompts[1:] if is_anonymous else system_prompts)
