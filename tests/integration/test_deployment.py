"""Several proxies on one archive, and faults of the database and of a proxy."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from itertools import cycle, pairwise
from pathlib import Path

import httpx2
import pytest

from ctxladder.engine import usage_sharing
from tests.integration.test_docs import extract_examples, run_shell
from tests.support.conversations import generate_history, list_requests
from tests.support.postgres import find_free_port
from tests.support.provider import extract_text
from tests.support.proxy import API_KEY, HTTP_CLIENT
from tests.support.tcp_relay import CommitRelay
from tests.support.upstream import is_summary

SECRET = "tangerine-walrus"
HISTORY = generate_history(22, word_count=200)
HISTORY[3]["content"] += f" The code is {SECRET}."
REQUESTS = list_requests(HISTORY)
MODEL_LINE = "the model wrote this tier"
TIMEOUT_SECONDS = 120


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition is still false after the timeout"
        time.sleep(0.02)


def is_listening(url):
    with suppress(httpx2.TransportError):
        return HTTP_CLIENT.get(f"{url}/ctxladder/health").is_success
    return False


def post_chat(url, messages, key=API_KEY):
    return HTTP_CLIENT.post(
        f"{url}/v1/chat/completions",
        json={"model": "m", "messages": messages},
        headers={"authorization": f"Bearer {key}"},
        timeout=TIMEOUT_SECONDS,
    )


def send_in_turn(urls, requests, key=API_KEY, after_request=None):
    """Return the name of the one session that served all `requests`."""
    names = set()
    for url, messages in zip(cycle(urls), requests):
        names.add(post_chat(url, messages, key).raise_for_status().headers["x-ctxladder-session"])
        if after_request:
            after_request(*names)
    [name] = names
    return name


def assert_complete(instance, provider):
    """Every original is archived, and `SECRET` is in neither the archive nor a request."""
    [overview] = instance.sessions()
    expected = [
        m | {"content": (m["content"] or "").replace(SECRET, "[forgotten]")} for m in HISTORY
    ]
    originals = instance.session(overview.name).export()
    assert [m | {"content": m["content"] or ""} for m in originals] == expected[1:]
    instance.store.check_integrity()
    assert overview.sleeps > 0
    assert MODEL_LINE in extract_text(provider.turns[-1].body)
    assert not any(SECRET.encode() in call.data for call in provider.calls)
    assert not provider.validation_errors


def test_two_proxies_have_the_prefix_breaks_and_summary_calls_of_one(
    archive_url, proxy, provider, ladder
):
    archive, urls = ladder().store._archive, [proxy().url, proxy().url]

    def wait_for_background_work(name):
        session_id = archive.load_session(name).id
        wait_until(lambda: getattr(archive.load_summary(session_id), "state", "") != "pending")
        usage_sharing._executor.submit(int).result()  # waits for the earlier writes

    def count_events(proxy_count):
        provider.calls.clear()
        send_in_turn(urls[:proxy_count], REQUESTS, f"key-{proxy_count}", wait_for_background_work)
        sent = [call.body["messages"] for call in provider.turns]
        break_count = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(sent))
        return break_count, len(provider.summaries)

    expected_counts = count_events(1)
    assert min(expected_counts) >= 3
    assert count_events(2) == expected_counts


def test_proxies_that_alternate_use_reported_usage(proxy, provider):
    provider.token_ratio, provider.window = 2.0, 4000
    send_in_turn([proxy(auto=False).url, proxy(auto=False).url], REQUESTS[:4])
    send_in_turn([proxy().url, proxy().url], REQUESTS[4:])
    assert not provider.overflows


def test_service_resumes_after_a_database_restart(
    postgres_url, postgres_server, proxy, provider, ladder, caplog
):
    urls, unused_url = [proxy().url, proxy().url], proxy().url
    ladder().forget(text=SECRET)
    send_in_turn(urls, REQUESTS[:8])
    postgres_server.stop(is_crash=True)
    try:
        turn_count = len(provider.turns)
        responses = [post_chat(url, REQUESTS[8]) for url in (urls[0], unused_url)]
    finally:
        postgres_server.start()
    assert [response.status_code for response in responses] == [503, 503]
    assert "the archive is unavailable" in responses[0].text
    assert len(provider.turns) == turn_count
    send_in_turn([*urls, unused_url], REQUESTS[8:])
    assert_complete(ladder(), provider)
    assert "horse" not in caplog.text + responses[0].text


@pytest.fixture
def relay(postgres_url, postgres_server):
    with closing(CommitRelay(postgres_server.port)) as instance:
        instance.url = postgres_url.replace(f":{postgres_server.port}/", f":{instance.port}/")
        yield instance


# Prepared statements are sent without their text, so a transaction is recognized by its values.
NEW_MESSAGE, COMPACTION = b"report_0_9\\n", b"<ladder-checkpoint>"


@pytest.mark.parametrize(
    ("marker", "is_committed"), [(NEW_MESSAGE, False), (COMPACTION, False), (COMPACTION, True)]
)
def test_service_resumes_after_a_connection_drops_in_a_commit(
    relay, proxy, provider, ladder, marker, is_committed
):
    ladder().forget(text=SECRET)
    relay.drop_next_commit(marker, is_committed)
    url = proxy(archive_url=relay.url).url
    for messages in REQUESTS:
        post_chat(url, messages).raise_for_status()
    assert relay.drop_count == 1
    assert_complete(ladder(), provider)


@pytest.mark.parametrize("phase", ["summary", "commit"])
def test_another_proxy_continues_after_one_is_killed_in_a_compaction(
    relay, proxy, provider, ladder, phase
):
    ladder().forget(text=SECRET)
    port, was_killed = find_free_port(), threading.Event()
    arguments = f"-m ctxladder serve --window 4000 --port {port} --upstream {provider.url}"
    environment = os.environ | {"CTXLADDER_ARCHIVE_URL": relay.url}

    def kill_proxy():
        was_killed.set()
        process.kill()
        process.wait()

    if phase == "commit":
        relay.drop_next_commit(COMPACTION, False, kill_proxy)
    else:
        provider.script = lambda call: is_summary(call) and not was_killed.is_set() and kill_proxy()
    with ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen([sys.executable, *arguments.split()], env=environment)
        )
        stack.callback(process.kill)
        url, survivor_url = f"http://127.0.0.1:{port}", proxy().url
        wait_until(lambda: is_listening(url))
        for messages in REQUESTS:
            try:
                post_chat(url, messages).raise_for_status()
            except httpx2.TransportError:
                assert was_killed.is_set()
                url = survivor_url
                post_chat(url, messages).raise_for_status()
    assert url == survivor_url
    assert_complete(ladder(), provider)


def test_documented_deployment_runs(postgres_server, provider, ladder, tmp_path, monkeypatch):
    setup, serve, migrate, vacuum = extract_examples("docs/postgres.md", "sh")
    password, host = "osprey-lantern-quill", f"127.0.0.1:{postgres_server.port}"
    url = f"postgresql://ctxladder:{password}@{host}/ctxladder"
    for name, value in {
        "PATH": f"{postgres_server.binary_directory}:{Path(sys.executable).parent}:/usr/bin:/bin",
        "PGHOST": postgres_server.directory,
        "PGPORT": postgres_server.port,
        "PGUSER": "admin",
        "PASSWORD": password,
        "DATABASE_HOST": host,
        "UPSTREAM": provider.url,
        "CTXLADDER_WINDOW": 4000,
    }.items():
        monkeypatch.setenv(name, str(value))
    ladder().session("old").remember(HISTORY[:4])
    output = run_shell(f"{setup}{serve.splitlines()[0]}\n{migrate}", tmp_path)
    assert "Sessions: 1. Messages: 3." in output

    log_path = tmp_path / "proxies.log"
    script = 'ctxladder() { exec "$PYTHON" -m ctxladder "$@"; }\n'
    script += re.sub(r"--port \d+", "--port 0", serve) + "wait"
    environment = os.environ | {"PYTHON": sys.executable}
    with log_path.open("w") as log, ExitStack() as stack:
        shell = subprocess.Popen(
            ["bash", "-c", script], stderr=log, env=environment, process_group=0
        )
        stack.enter_context(shell)
        stack.callback(os.killpg, shell.pid, signal.SIGKILL)
        wait_until(lambda: log_path.read_text().count("forwarding to") == 2)
        send_in_turn(re.findall(r"listening on (\S+),", log_path.read_text()), REQUESTS)
    assert MODEL_LINE in extract_text(provider.turns[-1].body)
    assert password not in output + log_path.read_text()

    def read_table_files():
        postgres_server.run_sql("CHECKPOINT")
        [(oid,)] = postgres_server.run_sql(
            "SELECT oid FROM pg_database WHERE datname = 'ctxladder'"
        )
        paths = (postgres_server.data_directory / "base" / str(oid)).iterdir()
        return b"".join(path.read_bytes() for path in paths)

    postgres_server.run_sql("ANALYZE", url)
    assert SECRET.encode() in read_table_files()
    ladder(archive_url=url).forget(text=SECRET)
    run_shell(f"{serve.splitlines()[0]}\n{vacuum}", tmp_path)
    assert SECRET.encode() not in read_table_files()
