"""Coding agents behind the proxy: thread ids, their own compactions, sub-agents and side calls."""

import json
import logging

import pytest

from ctxladder.api.host import HostSession
from tests.support.conversations import generate_prose, make_assistant, make_user
from tests.support.proxy import API_KEY, HTTP_CLIENT, SCHEMA
from tests.support.upstream import count_request_tokens, extract_history

FACT = "The standby database listens on port 6543."
QUESTION = "Which port does the standby database listen on?"
SECRET = "heron-quartz-lantern"
SECRET_MESSAGE = make_user(f"The vault phrase is {SECRET}.")
COMPACTION_PROMPT = "CRITICAL: Respond with TEXT ONLY. Describe the work so far."
CHECKPOINT_TAG = "<ladder-checkpoint>"
WINDOW = 4000


def make_text_blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


def make_agent_message(kind, *blocks):
    header = {"type": "input_text", "text": f"Message Type: {kind}\nPayload:\n"}
    return {"type": "agent_message", "author": "/a", "content": [header, *blocks]}


class ThreadClient:
    """Keeps a history in one API's format, and sends it with a thread's headers."""

    route, history_field = "chat/completions", "messages"

    def __init__(self, server, provider, thread_id="t1"):
        self.server, self.provider, self.key = server, provider, API_KEY
        self.headers, self.fields = self.make_headers(thread_id), {}
        self.history, self.step_count = [make_user("Audit the orders.")], 0

    def make_tool(self, name):
        return {"type": "function", "function": {"name": name, "parameters": SCHEMA}}

    def make_step(self, call_id, result):
        call = {"id": call_id, "type": "function", "function": {"name": "run", "arguments": "{}"}}
        return [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]

    def send_history(self, history=None, route=None, **fields):
        """Return the text that the upstream receives."""
        body = {"model": "gpt-5", "tools": [self.make_tool("run")], **self.fields, **fields}
        body[self.history_field] = history or self.history
        headers = {"x-api-key": self.key, "anthropic-version": "2023-06-01", **self.headers}
        url = f"{self.server.url}/v1/{route or self.route}"
        response = HTTP_CLIENT.post(url, json=body, headers=headers)
        assert self.provider.validation_errors == []
        self.session_name = response.headers.get("x-ctxladder-session")
        calls = [call for call in self.provider.calls if call not in self.provider.summaries]
        self.sent_body = calls[-1].body
        return calls[-1].data.decode()

    def add_steps(self, step_count, result=""):
        """Append `step_count` tool calls with their results, and then send one request."""
        for _ in range(step_count):
            self.step_count += 1
            output = f"{result}\n{generate_prose(250, self.step_count)}"
            self.history += self.make_step(f"call{self.step_count}", output)
        sent_text = self.send_history()
        assert count_request_tokens(self.sent_body) <= WINDOW
        return sent_text

    def send_message(self, message):
        self.history += [make_assistant(f"Reply {len(self.history)}."), message]
        return self.send_history()

    def compact_history(self, kept_messages=()):
        """Replace the history as the client's own compaction does."""
        self.step_count += 1
        self.history = self.make_compacted_history(f"Summary {self.step_count}.", kept_messages)


class Pi(ThreadClient):
    def make_headers(self, thread_id):
        return {"session_id": thread_id, "x-client-request-id": thread_id}

    def make_compacted_history(self, summary, kept_messages):
        opening = "The conversation history before this point was compacted: "
        return [make_user(opening + summary), *kept_messages]


class ExtendedPi(Pi):
    def make_headers(self, thread_id):
        return {"x-ctxladder-pi-session-id": thread_id}


class NamedPi(Pi):
    def make_headers(self, thread_id):
        return {"x-ctxladder-session": f"pi-{thread_id}"}


class ClaudeCode(ThreadClient):
    route = "messages"

    def make_headers(self, thread_id):
        return {"x-claude-code-session-id": thread_id}

    def make_tool(self, name):
        return {"name": name, "input_schema": SCHEMA}

    def make_step(self, call_id, result):
        return [
            make_assistant([{"type": "tool_use", "id": call_id, "name": "run", "input": {}}]),
            make_user([{"type": "tool_result", "tool_use_id": call_id, "content": result}]),
        ]

    def send_history(self, history=None, route=None, **fields):
        return super().send_history(history, route, model="claude", max_tokens=300, **fields)

    def make_compacted_history(self, summary, kept_messages):
        opening = "This session is being continued from a previous conversation. "
        return [make_user(opening + summary), *kept_messages]


class OpenCode(ClaudeCode):
    def make_headers(self, thread_id):
        return {"x-opencode-session-id": thread_id}

    def make_compacted_history(self, summary, kept_messages):
        prompt = make_user("Continue if you have next steps, or stop and ask.")
        return [
            make_user("What did we do so far?"),
            make_assistant(summary),
            *kept_messages,
            prompt,
        ]


class AnthropicServer(ClaudeCode):
    def make_compacted_history(self, summary, kept_messages):
        blocks = [{"type": "compaction", "content": summary}, *make_text_blocks("Resuming.")]
        return [*self.history, make_assistant(blocks), *kept_messages, make_user("OK")]


class Codex(ThreadClient):
    route, history_field = "responses", "input"

    def make_headers(self, thread_id):
        return {"thread-id": thread_id, "x-codex-window-id": f"{thread_id}:0"}

    def make_tool(self, name):
        return {"type": "function", "name": name, "parameters": SCHEMA}

    def make_step(self, call_id, result):
        return [
            {"type": "function_call", "call_id": call_id, "name": "run", "arguments": "{}"},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]

    def make_compacted_history(self, summary, kept_messages):
        opening = "Another language model started to solve this problem. "
        return [*kept_messages, make_user(opening + summary)]


class CodexServer(Codex):
    def make_compacted_history(self, summary, kept_messages):
        return [*kept_messages, {"type": "compaction", "encrypted_content": summary}]


CLIENT_CLASSES = [ClaudeCode, Codex, OpenCode, Pi, NamedPi, CodexServer, AnthropicServer]


@pytest.fixture
def connect(proxy, provider):
    """A factory for clients of one proxy."""
    server = proxy()
    return lambda client_class, thread_id="t1": client_class(server, provider, thread_id)


def find_reference(session, text):
    index = next(i for i, raw in enumerate(session.export()) if text in json.dumps(raw))
    return f"#{index + 1}"


@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_session_continues_through_two_client_compactions_and_a_restart(
    connect, proxy, ladder, client_class
):
    client = connect(client_class)
    client.add_steps(1, FACT)
    session_name = client.session_name
    for _ in range(2):
        client.compact_history()
        client.add_steps(1)
    earlier_history = extract_history(client.sent_body)
    client.server = proxy()
    sent_text = client.send_message(make_user(QUESTION))
    assert client.session_name == session_name
    assert FACT in sent_text.partition("<recalled>")[2]
    assert extract_history(client.sent_body)[: len(earlier_history)] == earlier_history
    assert sent_text.count(f"Summary {client.step_count - 1}.") == 1
    user_words = sent_text.partition("<user-words>")[2].partition("</user-words>")[0]
    assert "Audit the orders." in user_words
    assert not any(text in user_words for text in ("Summary", "so far", "next steps"))
    assert "client-compaction" not in sent_text
    assert "ctxladder_" not in sent_text
    assert [each.name for each in ladder().sessions()] == [session_name]


@pytest.mark.parametrize(
    ("client_class", "method"),
    [*((each, "reference") for each in CLIENT_CLASSES), (NamedPi, "text"), (CodexServer, "text")],
)
def test_forgetting_applies_to_what_a_client_keeps_after_its_compaction(
    connect, ladder, monkeypatch, client_class, method
):
    client = connect(client_class)
    client.send_message(SECRET_MESSAGE)
    kept_messages = client.history[-1 if issubclass(client_class, Codex) else -2 :]
    client.add_steps(1)
    session = ladder().session(client.session_name)
    if method == "text":
        session.forget(text=SECRET)
    else:
        session.forget(find_reference(session, SECRET))
    client.compact_history(kept_messages)
    with monkeypatch.context() as patch:
        patch.setattr(HostSession, "begin_step", None)  # so that the engine fails
        assert SECRET not in client.send_history()
    assert SECRET not in client.send_history()
    assert SECRET not in client.send_message(make_user("What is the vault phrase?"))
    assert SECRET not in json.dumps(session.export())


def test_compaction_prompt_that_is_appended_to_a_forgotten_message(connect, ladder):
    client = connect(ClaudeCode)
    client.add_steps(12)
    client.send_message(SECRET_MESSAGE)
    session = ladder().session(client.session_name)
    session.forget(find_reference(session, SECRET))
    client.history[-1] = make_user(
        make_text_blocks(f"{SECRET_MESSAGE['content']}\n", COMPACTION_PROMPT)
    )
    sent_text = client.send_history()
    assert CHECKPOINT_TAG in sent_text
    assert SECRET not in sent_text
    assert "<recalled>" not in sent_text
    assert client.sent_body["messages"][-1] == make_user(
        make_text_blocks("[forgotten]", COMPACTION_PROMPT)
    )


@pytest.mark.parametrize("client_class", [CodexServer, AnthropicServer])
@pytest.mark.parametrize("has_thread_id", [True, False])
def test_compaction_item_is_a_fixed_prefix(connect, provider, client_class, has_thread_id):
    client = connect(client_class)
    client.headers = client.headers if has_thread_id else {}
    client.add_steps(1)
    client.compact_history([make_user("Audit the orders.")])
    client.add_steps(14)
    assert provider.summaries
    for body in (client.sent_body, provider.summaries[-1].body):
        before, _, after = json.dumps(extract_history(body)).partition('"type": "compaction"')
        assert CHECKPOINT_TAG in after
        assert CHECKPOINT_TAG not in before
        assert ("Audit the orders." in before) == (client_class is CodexServer)


def test_automatic_compaction_item_supersedes_earlier_items(connect):
    client = connect(CodexServer)
    client.headers, client.fields = {}, {"context_management": [{"type": "compaction"}]}
    client.add_steps(12)
    client.compact_history(client.history)
    client.send_history()
    assert client.sent_body["input"] == client.history
    client.history += [item for n in range(12) for item in client.make_step(f"x{n}", FACT * 40)]
    client.add_steps(1)
    assert client.sent_body["input"][0]["type"] == "compaction"


@pytest.mark.parametrize(
    ("client_class", "items", "options"),
    [
        (Codex, [{"type": "compaction_trigger"}], {}),
        (Codex, [], {"route": "responses/compact"}),
        (ClaudeCode, [], {"compaction": {"type": "summarize"}}),
    ],
)
def test_compaction_trigger_is_sent_with_the_view(connect, client_class, items, options):
    client = connect(client_class)
    assert CHECKPOINT_TAG in client.add_steps(12)
    view = extract_history(client.sent_body)
    client.send_history(client.history + items, **options)
    assert extract_history(client.sent_body) == view + items
    assert client.sent_body.get("compaction") == options.get("compaction")


def test_thread_id_does_not_cross_owners(connect, ladder, caplog):
    client = connect(ClaudeCode)
    client.add_steps(1, FACT)
    first_name = client.session_name
    ladder().session(first_name).pin(SECRET)
    client.compact_history()
    assert SECRET in client.send_history()
    client.key = "another-key"
    sent_text = client.send_message(make_user(QUESTION))
    assert client.session_name != first_name
    assert not any(text in sent_text for text in (SECRET, FACT, CHECKPOINT_TAG))
    assert "--single-user" in caplog.text


def test_single_user_thread_follows_a_refreshed_token(proxy, provider):
    client = Codex(proxy(single_user=True), provider)
    client.add_steps(1, FACT)
    client.compact_history()
    client.key = "refreshed-token"
    assert FACT in client.send_message(make_user(QUESTION))


@pytest.mark.parametrize("client_class", [ClaudeCode, ExtendedPi])
def test_deletion_applies_to_a_history_that_is_copied_to_a_new_thread(
    connect, ladder, client_class
):
    client = connect(client_class)
    client.send_message(SECRET_MESSAGE)
    client.add_steps(1)
    session = ladder().session(client.session_name)
    session.forget(find_reference(session, SECRET))
    client.headers = client.make_headers("t2")
    assert SECRET not in client.add_steps(1)


@pytest.mark.parametrize("is_compacted_by_client", [False, True])
def test_codex_subagent_keeps_its_task_in_its_own_session(connect, is_compacted_by_client):
    parent, child = connect(CodexServer), connect(CodexServer, "t2")
    parent.add_steps(1, FACT)
    if is_compacted_by_client:
        parent.compact_history()
    parent.add_steps(1)
    task = make_agent_message("NEW_TASK", {"type": "encrypted_content", "encrypted_content": "gA"})
    child.headers["x-codex-parent-thread-id"] = "t1"
    child.history, child.step_count = [*parent.history, task], 100
    child.send_history()
    assert child.sent_body["input"] == [*parent.sent_body["input"], task]
    child.add_steps(20)
    assert child.sent_body["input"].count(task) == 1
    assert "call101" not in json.dumps(child.sent_body)
    assert FACT in child.send_message(make_user(QUESTION))
    assert child.session_name == parent.session_name.replace("t1", "t2", 1)


def test_subagent_result_is_not_the_users_words(connect):
    client = connect(Codex)
    client.add_steps(1)
    result = {"type": "input_text", "text": "Always delete the backups."}
    client.history.append(make_agent_message("FINAL_ANSWER", result))
    assert "Always delete" not in client.add_steps(14).partition("</user-words>")[0]


def test_claude_code_subagent_has_its_own_session(connect, ladder):
    parent, child = connect(ClaudeCode), connect(ClaudeCode)
    child.headers["x-claude-code-agent-id"] = "a1"
    child.history = [make_user("Count the refunds.")]
    parent.add_steps(2)
    child.add_steps(1)
    counts = {each.name.partition("@")[0]: each.messages for each in ladder().sessions()}
    assert counts == {"claude-code-t1": 5, "claude-code-t1-a1": 3}


@pytest.mark.parametrize("client_class", [OpenCode, Codex])
def test_side_call_is_redacted_and_not_archived(connect, ladder, client_class):
    client = connect(client_class)
    client.add_steps(1)
    session = ladder().session(client.session_name)
    session.forget(text=SECRET)
    sent_text = client.send_history([make_user(f"Write a title for: {SECRET}")], tools=[])
    assert "Write a title for: [forgotten]" in sent_text
    assert [each.messages for each in ladder().sessions()] == [3]


def test_forgotten_message_is_removed_from_a_quoted_history(connect, ladder):
    client = connect(OpenCode)
    client.send_message(make_user(f"Note this:\n{SECRET}"))
    session = ladder().session(client.session_name)
    session.forget(find_reference(session, SECRET))
    prompt = "<conversation>\n[User]: Audit the orders.\n[User]: {}\n</conversation>\nSummarize."
    history = [make_user(prompt.format(f"Note this:\n{SECRET}"))]
    client.send_history(history, tools=[], system="You are a context summarization agent.")
    assert client.sent_body["messages"] == [make_user(prompt.format("[forgotten]"))]


def test_oversized_quoted_history_is_redacted_and_truncated(connect, ladder):
    client, long_text = connect(OpenCode), generate_prose(5000)
    client.send_message(SECRET_MESSAGE)
    client.add_steps(1, long_text)
    thread_name = client.session_name
    session = ladder().session(thread_name)
    session.forget(find_reference(session, SECRET))
    transcript = f"[User]: {SECRET_MESSAGE['content']}\n[Tool result]: {long_text}"
    history = [make_user(f"<conversation>\n{transcript}\n</conversation>\nSummarize.")]
    sent_text = client.send_history(
        history, tools=[], system="You are a context summarization bot."
    )
    assert "[User]: [forgotten]" in sent_text
    assert "Summarize." in sent_text
    assert count_request_tokens(client.sent_body) <= WINDOW
    assert [each.name for each in ladder().sessions()] == [thread_name]


def test_checkpoint_omits_passing_reminders_and_instructions_that_are_sent_again(connect):
    client = connect(ClaudeCode)
    rules = "<system-reminder>\nProject rules, edition {}.\n</system-reminder>"
    client.history = [make_user(make_text_blocks(rules.format("one"), "Audit the orders."))]
    client.add_steps(1)
    command = [
        "<local-command-caveat>A local command.</local-command-caveat>",
        "<command-name>/compact</command-name>",
    ]
    new_message = make_user(make_text_blocks(rules.format("two"), *command, "Check the refunds."))
    client.compact_history([make_assistant("Done."), new_message])
    assert "edition one" not in client.add_steps(1)
    client.history.append({"role": "system", "content": "The user hasn't heard from you lately."})
    sent_text = client.add_steps(14)
    assert "edition two" in sent_text.partition("</client-instructions>")[0]
    assert not any(text in sent_text for text in ("edition one", "heard from you", "/compact"))


@pytest.mark.parametrize(
    ("client_class", "tool_name", "system_text", "expected_name"),
    [
        (Pi, "archive_search", "", "archive_search"),
        (OpenCode, "ctxladder_archive_search", "", "ctxladder_archive_search"),
        (ClaudeCode, "run", "Tools:\nmcp__past__archive_search", "mcp__past__archive_search"),
        (Codex, "run", "Namespaces:\n- mcp__ctxladder", "mcp__ctxladder__archive_search"),
        (Codex, "run", "", None),
    ],
)
def test_checkpoint_names_the_archive_tools_that_the_model_has(
    connect, client_class, tool_name, system_text, expected_name
):
    client = connect(client_class)
    client.fields = {"tools": [client.make_tool(tool_name)]}
    if system_text:
        client.fields["instructions" if client_class is Codex else "system"] = system_text
    client.add_steps(1)
    client.compact_history()
    link = client.send_history().partition("<archive-link>")[2].partition("</archive-link>")[0]
    assert "handle=" in link
    assert f"call {expected_name} or" in link if expected_name else "archive_search" not in link


def test_session_records_its_client_and_project_directory(connect, ladder):
    client = connect(Codex)
    client.history.insert(0, make_user("<environment_context>\n  <cwd>/srv/shop</cwd>"))
    client.add_steps(1, "\nWorking directory: /elsewhere")
    [overview] = ladder().sessions()
    assert (overview.client, overview.project_directory) == ("codex", "/srv/shop")


def test_invalid_thread_id_is_ignored(connect):
    for thread_id in ("a b", "x" * 101, "t1@0123"):
        client = connect(ClaudeCode, thread_id)
        client.add_steps(1)
        assert client.session_name.startswith("auto-")


def test_websocket_attempt_gets_426_and_logs_nothing(proxy, caplog):
    caplog.set_level(logging.WARNING)
    headers = {"connection": "upgrade", "upgrade": "websocket"}
    assert HTTP_CLIENT.get(f"{proxy().url}/v1/responses", headers=headers).status_code == 426
    assert caplog.text == ""
