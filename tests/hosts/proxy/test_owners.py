"""How credentials, `x-ctxladder-user` and `--single-user` determine a session's owner."""

import hashlib
import logging
import sqlite3
from contextlib import closing

import pytest

from tests.support.conversations import generate_history, list_requests, make_assistant, make_user
from tests.support.proxy import API_KEY, HTTP_CLIENT

ALICE, BOB = {"x-ctxladder-user": "alice@example.com"}, {"x-ctxladder-user": "bob@example.com"}
PIN_TEXT = "The vault code is kestrel_7731."


def test_owner_suffix_is_derived_as_in_format_1_archives(proxy, tmp_path):
    name = proxy().get_session_name([make_user("hi")])
    with closing(sqlite3.connect(tmp_path / "archive" / "archive.sqlite3")) as connection:
        [(salt,)] = connection.execute("SELECT value FROM secret")
    credential_hash = hashlib.sha256(f"['{API_KEY}']".encode()).digest()
    seed = hashlib.scrypt(credential_hash, salt=salt, n=2**13, r=8, p=1, dklen=32)
    assert name.endswith(f"@{seed[:8].hex()}")


@pytest.mark.parametrize("single_user", [False, True])
def test_user_header_divides_the_owner(proxy, provider, ladder, single_user):
    server, history = proxy(single_user=single_user), generate_history(2)
    session_header = {"x-ctxladder-session": "shared"}
    name = server.get_session_name(history, headers=ALICE | session_header)
    ladder().session(name).pin(PIN_TEXT)
    for headers in (BOB | session_header, session_header, BOB | {"x-ctxladder-session": name}):
        assert server.get_session_name(history, headers=headers) != name
        assert PIN_TEXT.encode() not in provider.turns[-1].data
    assert server.get_session_name(history, headers=ALICE | session_header) == name
    assert PIN_TEXT.encode() in provider.turns[-1].data


def test_user_header_does_not_replace_the_credential(proxy):
    server, history = proxy(), generate_history(2)
    names = {server.get_session_name(history, key=key, headers=ALICE) for key in ("a", "b")}
    assert len(names) == 2


def test_user_header_is_not_forwarded_stored_or_logged(proxy, provider, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ctxladder")
    server = proxy(window=0)
    name = server.get_session_name(generate_history(30), headers=ALICE, model="gpt-4")
    server.stop()
    assert provider.summaries
    assert name in caplog.text
    stored_bytes = b"".join(path.read_bytes() for path in (tmp_path / "archive").iterdir())
    assert b"alice@" not in stored_bytes
    assert "alice@" not in caplog.text + "".join(str(call.headers) for call in provider.calls)


@pytest.mark.parametrize("values", [[b""], [b"u" * 201], ["é".encode()], [b"alice", b"bob"]])
def test_invalid_user_header_returns_400(proxy, provider, values):
    response = HTTP_CLIENT.post(
        f"{proxy().url}/v1/chat/completions",
        json={"model": "m", "messages": [make_user("hi")]},
        headers=[(b"x-ctxladder-user", value) for value in values],
    )
    assert response.status_code == 400
    assert "x-ctxladder-user" in response.json()["error"]["message"]
    assert provider.calls == []


def test_single_user_keeps_the_session_and_calls_with_the_current_key(proxy, provider):
    provider.listings = {"/v1/models": {"data": [{"id": "m", "context_window": 4000}]}}
    server = proxy(single_user=True, window=0)
    first_history, *later_histories = list_requests(generate_history(14))
    name = server.get_session_name(first_history, key="old")
    provider.calls.clear()
    for history in later_histories:
        assert server.get_session_name(history, key="new") == name
    assert provider.summaries
    assert provider.calls[0].path == "/v1/models"
    assert {call.headers["authorization"] for call in provider.calls} == {"Bearer new"}


def test_single_user_sessions_are_not_those_of_clients_without_credentials(proxy):
    body = {"model": "m", "messages": generate_history(1)}
    urls = [f"{proxy(single_user=flag).url}/v1/chat/completions" for flag in (True, False)]
    names = {HTTP_CLIENT.post(url, json=body).headers["x-ctxladder-session"] for url in urls}
    assert len(names) == 2


def test_single_user_rejects_a_non_loopback_host_header_despite_a_token(proxy):
    headers = {"x-ctxladder-token": "t0ken", "host": "other.example"}
    response = proxy(single_user=True, token="t0ken").post_chat([make_user("hi")], headers=headers)
    assert response.status_code == 403


def test_pin_does_not_reach_a_new_conversation_with_the_same_first_message(proxy, provider, ladder):
    server, greeting = proxy(), [make_user("hi")]
    name = server.get_session_name(greeting)
    ladder().session(name).pin(PIN_TEXT)
    for history in (greeting, [*greeting, make_assistant("Hello."), make_user("A new topic.")]):
        assert server.get_session_name(history) != name
        assert provider.turns[-1].body["messages"] == history
