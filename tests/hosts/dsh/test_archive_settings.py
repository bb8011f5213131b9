"""The settings `archiveRetentionDays` and `searchOtherSessions`, through the child's methods."""

import re
import threading

import pytest

from tests.engine.test_expiry import create_session, list_names, set_age
from tests.support.dsh.bundle import make_message
from tests.support.dsh.home import wait_until

FACT = "The cellar code is heron-9913."


def apply_config(bundle, **config):
    """Do what the bundle does when the settings are saved."""
    bundle.config |= config
    bundle.call_page_method("sweep")


@pytest.fixture
def list_retention_threads(bundle):
    """Return a function that lists the retention threads that the test has started."""
    earlier_threads = set(threading.enumerate())
    yield lambda: [
        thread
        for thread in set(threading.enumerate()) - earlier_threads
        if thread.name == "ctxladder-retention"
    ]
    apply_config(bundle, archiveRetentionDays=0)


def test_retention_applies_only_while_it_is_saved_and_the_plugin_is_enabled(
    bundle, ladder, list_retention_threads
):
    archive = ladder()
    create_session(archive, "stale", 31)
    create_session(archive, "recent", 29)
    bundle.call_page_method("preview", archiveRetentionDays=1)
    apply_config(bundle, archiveRetentionDays=1, enabled=False)
    assert not list_retention_threads()
    assert list_names(archive) == ["recent", "stale"]
    apply_config(bundle, archiveRetentionDays=30, enabled=True)
    wait_until(lambda: list_names(archive) == ["recent"])
    assert list_retention_threads()
    apply_config(bundle, archiveRetentionDays=0)
    assert not list_retention_threads()


@pytest.mark.usefixtures("list_retention_threads")
@pytest.mark.parametrize("is_restarted", [False, True])
def test_expired_conversation_is_archived_again_without_what_it_forgot(
    bundle, ladder, is_restarted
):
    bundle.run_turn("My token is zebra-7731.", FACT)
    bundle.run_long_turns(10)
    bundle.call_method("forget", reference="#1")
    set_age(archive := ladder(), "s", 31)
    if is_restarted:
        bundle.restart_child()
    apply_config(bundle, archiveRetentionDays=30)
    wait_until(lambda: not list_names(archive))
    assert FACT in bundle.run_turn("What is the cellar code?")
    assert "zebra" not in bundle.run_turn("What is my token?")
    assert list_names(archive) == ["s"]
    assert "zebra" not in str(archive.session("s").export())


def test_only_the_tools_read_other_conversations_and_only_while_that_is_enabled(bundle, ladder):
    def call_tool(name, **arguments):
        return bundle.call_method("tool", name=name, arguments=arguments)

    bundle.append_event(make_message(FACT))
    bundle.submit_call("finish", 0, 1, "other").result()
    bundle.events.clear()
    ladder().session("of another owner").remember([{"role": "user", "content": "cellar code 55"}])
    bundle.run_long_turns(10)
    assert FACT not in call_tool("archive_search", query="cellar code")

    apply_config(bundle, searchOtherSessions=True)
    results = call_tool("archive_search", query="cellar code")
    assert FACT in results
    assert "code 55" not in results
    reference = re.search(r"@\d+#1", results)[0]
    assert FACT in call_tool("archive_read", reference=reference)
    assert FACT not in bundle.run_turn("What is the cellar code?")

    apply_config(bundle, searchOtherSessions=False)
    assert FACT not in call_tool("archive_search", query="cellar code")
    assert FACT not in call_tool("archive_read", reference=reference)
