"""Forgotten messages and texts never reach the upstream, with or without a successful step."""

import gzip
import json
import sqlite3
from contextlib import closing, contextmanager

import pytest

from ctxladder.api.host import HostSession, SessionStore
from ctxladder.core.errors import ArchiveLockedError
from tests.support.conversations import generate_prose, make_assistant, make_user
from tests.support.proxy import API_KEY, HTTP_CLIENT

SECRET = "sk-live-Zq81XvTT44kLm0aa"
SECRET_MESSAGE = make_user(f"The key is {SECRET}")
HISTORY = [
    make_user("Deploy the service."),
    make_assistant("Which key?"),
    SECRET_MESSAGE,
    make_assistant("Done."),
    make_user("Continue."),
]
NEXT_HISTORY = [*HISTORY, make_assistant("Deployed."), make_user("Check the logs.")]
EDITED_HISTORY = [make_user("Deploy the API service."), *NEXT_HISTORY[1:]]
ROUTES = ["chat/completions", "messages", "responses"]

parametrize_route = pytest.mark.parametrize("route", ROUTES)
parametrize_method = pytest.mark.parametrize("method", ["reference", "text"])
parametrize_name = pytest.mark.parametrize("name", ["", "ticket"], ids=["anonymous", "named"])


class ProxyClient:
    """Sends histories through a proxy, and forgets `SECRET` through a second connection."""

    def __init__(self, server, provider, ladder):
        self.server, self._provider, self._ladder = server, provider, ladder
        self.name = ""

    def post_data(self, route, data, key=API_KEY, headers=None):
        all_headers = {"x-api-key": key, "anthropic-version": "2023-06-01", **(headers or {})}
        all_headers |= {"x-ctxladder-session": self.name} if self.name else {}
        return HTTP_CLIENT.post(f"{self.server.url}/v1/{route}", content=data, headers=all_headers)

    def post_history(self, route, history, key=API_KEY, **fields):
        body = (
            {"input": history} if "responses" in route else {"messages": history, "max_tokens": 9}
        )
        return self.post_data(route, json.dumps({"model": "m"} | body | fields, indent=1), key)

    def forward_history(self, route, history, **options):
        """Return the text of the one request that the upstream receives for `history`."""
        self._provider.calls.clear()
        self.post_history(route, history, **options)
        [call] = self._provider.calls
        return call.data.decode()

    def forget_secret(self, route, method, name=""):
        self.name = name
        generation_route = next(prefix for prefix in ROUTES if route.startswith(prefix))
        response = self.post_history(generation_route, HISTORY)
        session_name = response.raise_for_status().headers["x-ctxladder-session"]
        session = self._ladder().session(session_name)
        if method == "text":
            session.forget(text=SECRET)
        else:
            session.forget("#3")
        return session_name


@pytest.fixture
def client(proxy, provider, ladder, monkeypatch):
    monkeypatch.setattr("ctxladder.archive.sqlite.connection.LOCK_TIMEOUT_SECONDS", 0.2)
    return ProxyClient(proxy(model_summaries=False), provider, ladder)


@contextmanager
def hold_write_lock(tmp_path):
    path = tmp_path / "archive" / "archive.sqlite3"
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def inject_error(monkeypatch, target, method_name, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(target, method_name, raise_error)


def assert_redacted(text):
    assert SECRET not in text
    assert "[forgotten]" in text
    assert "Check the logs." in text


@parametrize_route
@parametrize_method
@parametrize_name
def test_resent_history_is_redacted_upstream_and_on_disk(
    client, provider, tmp_path, route, method, name
):
    client.forget_secret(route, method, name)
    for history in (NEXT_HISTORY, EDITED_HISTORY, NEXT_HISTORY[2:]):
        assert_redacted(client.forward_history(route, history))
    assert provider.validation_errors == []
    client.server.stop()
    stored_bytes = b"".join(path.read_bytes() for path in (tmp_path / "archive").iterdir())
    assert b"Check the logs." in stored_bytes
    assert SECRET.encode() not in stored_bytes


@parametrize_route
@parametrize_method
@parametrize_name
@pytest.mark.parametrize("failure", ["bug", "lock", "no room", "invalid item"])
def test_request_is_redacted_when_its_step_fails(
    client, monkeypatch, tmp_path, route, method, name, failure
):
    client.forget_secret(route, method, name)
    histories = [NEXT_HISTORY, EDITED_HISTORY, NEXT_HISTORY[2:]]
    if failure == "lock":
        with hold_write_lock(tmp_path):
            for history in histories:
                assert_redacted(client.forward_history(route, history))
        return
    prefix, suffix = [], []
    if failure == "bug":
        inject_error(monkeypatch, HostSession, "begin_step", KeyError())
    elif failure == "no room":
        prefix = [{"role": "system", "content": generate_prose(5000)}]
    else:
        suffix = [{"role": "user", "content": 5}]
    for history in histories:
        text = client.forward_history(route, prefix + history + suffix)
        assert_redacted(text)
        assert all(json.dumps(item) in text for item in prefix + suffix)
    api = route.partition("/")[0]
    assert client.server.read_metric(f'requests_total{{api="{api}",outcome="failed"}}') == 3


@parametrize_method
@parametrize_name
@pytest.mark.parametrize(
    "route", ["messages/count_tokens", "responses/input_tokens", "responses/compact"]
)
def test_token_counting_and_compact_routes_are_redacted(client, ladder, route, method, name):
    client.forget_secret(route, method, name)
    for history in (NEXT_HISTORY, EDITED_HISTORY, NEXT_HISTORY[2:]):
        assert_redacted(client.forward_history(route, history))
    assert [session.messages for session in ladder().sessions()] == [len(HISTORY)]


@parametrize_method
@parametrize_name
@pytest.mark.parametrize(
    ("route", "fields", "items"),
    [
        ("responses", {"previous_response_id": "r"}, []),
        ("responses", {}, [{"type": "compaction", "encrypted_content": "gAAA"}, {"id": "rs_1"}]),
        ("messages", {"compaction": {"type": "summarize"}}, []),
        ("messages", {}, [make_assistant([{"type": "compaction", "content": "A summary."}])]),
    ],
)
def test_server_side_history_is_redacted(client, route, fields, items, method, name):
    client.forget_secret(route, method, name)
    text = client.forward_history(route, items + NEXT_HISTORY[2:], **fields)
    assert_redacted(text)
    body = json.loads(text)
    assert fields.items() <= body.items()
    assert body.get("input", body.get("messages"))[: len(items)] == items


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("responses", {"previous_response_id": "r", "input": [SECRET_MESSAGE]}),
        ("messages", {"messages": [make_assistant([{"type": "compaction", "content": SECRET}])]}),
        ("threads/t/messages", SECRET_MESSAGE),
        ("chat/completions", [SECRET_MESSAGE]),
    ],
)
def test_text_forgotten_archive_wide_is_removed_from_any_json(
    client, provider, ladder, route, body
):
    ladder().forget(text=SECRET)
    data = json.dumps(body)
    client.post_data(route, gzip.compress(data.encode()), headers={"content-encoding": "gzip"})
    [call] = provider.calls
    assert json.loads(call.data) == json.loads(data.replace(SECRET, "[forgotten]"))
    assert "content-encoding" not in call.headers


def test_anonymous_session_addressed_by_name_keeps_its_forgotten_texts(client):
    client.name = client.forget_secret("responses", "text")
    assert SECRET not in client.forward_history("responses", SECRET, previous_response_id="r")


@parametrize_route
@parametrize_name
def test_newly_typed_equal_message_is_sent(client, monkeypatch, route, name):
    client.forget_secret(route, "reference", name)
    history = [*NEXT_HISTORY, make_assistant("Which key again?"), SECRET_MESSAGE]
    with monkeypatch.context() as patch:
        inject_error(patch, HostSession, "begin_step", KeyError())
        without_step = client.forward_history(route, history)
    for text in (without_step, client.forward_history(route, history)):
        assert text.count(SECRET) == 1
        assert text.index("[forgotten]") < text.index("Which key again?") < text.index(SECRET)


@parametrize_method
@parametrize_name
@pytest.mark.parametrize("route", ["messages", "messages/count_tokens"])
def test_other_owners_and_conversations_are_forwarded_byte_for_byte(
    client, provider, route, method, name
):
    client.forget_secret(route, method, name)
    responses = [client.post_history(route, NEXT_HISTORY, key="another-key")]
    client.name = name and "another-ticket"
    # All anonymous sessions of one owner share their forgotten texts.
    message = make_user("No secret.") if method == "text" and not name else SECRET_MESSAGE
    unrelated = [make_user("Audit the keys."), make_assistant("List one."), message]
    responses.append(client.post_history(route, unrelated))
    assert [call.data for call in provider.calls[1:]] == [r.request.content for r in responses]


def test_locked_archive_forwards_a_new_session_byte_for_byte(client, provider, tmp_path):
    client.post_history("messages", [make_user("Create the archive.")])
    with hold_write_lock(tmp_path):
        response = client.post_history("messages", HISTORY, key="another-key")
    assert response.is_success
    assert provider.calls[-1].data == response.request.content


@pytest.mark.parametrize(
    ("target", "method_name", "error", "expected_message"),
    [
        (SessionStore, "has_deletions", ArchiveLockedError("locked"), "the archive is locked"),
        (HostSession, "redact_request", KeyError(SECRET), "redaction failed"),
    ],
)
def test_request_that_cannot_be_redacted_returns_503(
    client, provider, monkeypatch, caplog, target, method_name, error, expected_message
):
    client.forget_secret("messages", "reference")
    inject_error(monkeypatch, target, method_name, error)
    response = client.post_history("messages/count_tokens", NEXT_HISTORY)
    assert response.status_code == 503
    assert expected_message in response.json()["error"]["message"]
    assert len(provider.calls) == 1
    assert SECRET not in response.text + caplog.text


@parametrize_name
def test_damaged_archive_returns_503_only_where_deletions_are_known(
    client, provider, tmp_path, name
):
    client.forget_secret("messages", "reference", name)
    assert_redacted(client.forward_history("messages", NEXT_HISTORY))
    (tmp_path / "archive").rename(tmp_path / "moved")
    (tmp_path / "archive").mkdir()
    (tmp_path / "archive" / "archive.sqlite3").write_bytes(b"junk" * 999)
    assert client.post_history("messages", NEXT_HISTORY).status_code == 503
    assert len(provider.calls) == 1
    assert client.post_history("messages", NEXT_HISTORY, key="another-key").is_success


def test_undecodable_body_is_rejected_only_if_something_is_forgotten(client, provider):
    data = json.dumps({"messages": HISTORY})[:-1]
    client.post_data("messages", data)
    assert [call.data for call in provider.calls] == [data.encode()]
    client.forget_secret("messages", "text")
    assert client.post_data("messages", data).status_code == 400
    assert len(provider.calls) == 2
