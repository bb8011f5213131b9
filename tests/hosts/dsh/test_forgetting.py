"""Forgetting messages, texts and sessions in the real host, whose own log keeps them."""

import shutil
from collections import deque

import pytest

from tests.support.dsh.home import FALLBACK_NOTICE, wait_until
from tests.support.dsh.model import Call

SECRET = "zebra-7731-secret"
QUESTION = "What was my token?"


def assert_never_sent(requests, text):
    assert requests
    assert not [request.session for request in requests if text.encode() in request.raw]


def fork_session(home, parent, name, records_parent=False):
    """Fork `parent` as `name`, ask `QUESTION` there, and return the request."""
    home.remote(
        "forkAndSay", session=parent, name=name, text=QUESTION, recordsParent=records_parent
    )
    assert home.model.last.session == name
    return home.model.last


def test_forgotten_messages_and_deleted_sessions_stay_out_of_requests_and_archives(home, ladder):
    home.install(modelSummaries=False)
    with home.host() as host:
        host.say("My token is zebra-7731-secret.")
        assert "zebra-7731" in host.work(14).text
        home.model.script.append("Noted: yak-1204-secret.")
        host.say("Say something.")
        home.run_ctxladder("forget", "--session", "s", "1")
        reply_number = len(ladder().session("s").export())
        home.run_ctxladder("forget", "--session", "s", str(reply_number))
        assert "-secret" not in host.say("What was my token?").text

        for archive_config in ({"archiveRecall": False}, {"archiveDirectory": "memory"}, {}):
            host.configure(modelSummaries=False, **archive_config)
            assert "-secret" not in host.say("What was my token?").text
        assert (home.work / "memory" / ".gitignore").exists()
        assert all(b"-secret" not in each.read_bytes() for each in home.work.glob("memory/*"))

        host.say("The lighthouse key is otter-5520.", "whole")
        host.work(14, "whole")
        home.run_ctxladder("forget", "--session", "whole", "--all")
        assert "otter" not in host.say("What was the key?", "whole").text
        host.say("The cellar code is heron-9913.", "deleted")
        host.say("Go on.", "deleted")
    assert b"heron-9913" in home.read_archive_bytes()
    [log_directory] = home.dsh.glob("sessions/*/deleted")
    shutil.rmtree(log_directory)
    with home.host() as host:
        assert "-secret" not in host.resume().say("What was my token?").text
        assert "otter" not in host.resume("whole").say("What was the key?", "whole").text
        wait_until(lambda: b"heron-9913" not in home.read_archive_bytes())
    assert {each.name for each in ladder().sessions()} == {"s", "whole"}
    assert b"-secret" not in home.read_archive_bytes()
    assert b"otter" not in home.read_archive_bytes()
    assert "What was the key?" in home.exported("whole")
    home.configure(archiveRecall=False)
    with home.host() as host:
        assert "-secret" not in host.resume().say("What was my token?").text
        assert "otter" not in host.resume("whole").say("What was the key?", "whole").text


@pytest.mark.parametrize("summary_model", ["", pytest.param("small", marks=pytest.mark.slow)])
def test_forgotten_text_is_redacted_from_all_later_requests_and_archives(
    home, ladder, summary_model
):
    home.install(summarizationModel=summary_model)
    model, secret_path = home.model, home.work / "token.txt"
    secret_path.write_text(f"The file says {SECRET} too.")
    with home.host() as host:
        model.script.append(Call("read", {"file_path": str(secret_path)}))
        model.script.append(Call("grep", {"pattern": SECRET}, reasoning=f"Find {SECRET}."))
        model.script.append(f"I have noted {SECRET} for you.")
        host.say(f"My token is {SECRET}, and my editor is vim.")
        host.command(f"/pin Use {SECRET} on staging.")
        assert host.say("Thanks.").text.count(SECRET) >= 6
        ladder().session("s").forget(text=SECRET)
        model.requests.clear()

        request = host.say(f"Is it still {SECRET} today?")
        for expected_text in (
            "My token is [forgotten], and my editor is vim.",
            "The file says [forgotten] too.",
            "I have noted [forgotten] for you.",
            "Use [forgotten] on staging.",
            "Is it still [forgotten] today?",
        ):
            assert expected_text in request.text
        assert host.say("Go on.").continues(request)
        model.script.append(Call("read", {"file_path": str(secret_path)}))
        assert "The file says [forgotten] too." in host.say("Read it again.").texts[-1]
        assert "my editor is vim" in fork_session(home, "s", "fork").text
        assert "My token is [forgotten]" in host.command("/recall token")["text"]
        host.work(14)
        assert model.summaries
        assert FALLBACK_NOTICE not in host.errors
        assert SECRET.encode() not in home.read_archive_bytes()
    for must_replace_archive in (False, True):
        if must_replace_archive:
            shutil.rmtree(home.archive)
        with home.host() as host:
            for session in ("fork", "s"):
                host.resume(session).say(f"{QUESTION} Was it {SECRET}?", session)
            assert FALLBACK_NOTICE not in host.errors
            assert SECRET.encode() not in home.read_archive_bytes()
    assert_never_sent(model.requests, SECRET)
    assert "My token is [forgotten], and my editor is vim." in home.exported("s")


@pytest.mark.parametrize("records_parent", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fork_inherits_earlier_and_later_deletions(home, ladder, records_parent):
    home.install(modelSummaries=False)
    model, parent = home.model, ladder().session("s")
    with home.host() as host:
        for text in (
            f"My token is {SECRET}.",
            "Key otter-5520.",
            "Code heron-9913.",
            "Pin yak-1204.",
        ):
            host.say(text)
        parent.forget("#1")
        parent.forget(text="otter-5520")
        model.requests.clear()
        request = fork_session(home, "s", "fork", records_parent)  # before the parent's next step
        assert "Key [forgotten]." in request.text
        assert "heron-9913" in request.text
        assert "yak-1204" in fork_session(home, "fork", "nested", records_parent).text
        assert_never_sent(model.requests, SECRET)
        assert_never_sent(model.requests, "otter-5520")
        assert FALLBACK_NOTICE not in host.errors
    parent.forget("#5")
    parent.forget(text="yak-1204")
    model.requests.clear()
    with home.host() as host:
        for session in ("fork", "nested"):
            assert "Pin [forgotten]." in host.resume(session).say("Go on.", session).text
        assert FALLBACK_NOTICE not in host.errors
    for text in (SECRET, "otter-5520", "heron-9913", "yak-1204"):
        assert_never_sent(model.requests, text)
        assert text.encode() not in home.read_archive_bytes()


@pytest.mark.parametrize("records_parent", [pytest.param(False, marks=pytest.mark.slow), True])
def test_forgotten_session_is_erased_only_from_its_later_forks(home, ladder, records_parent):
    home.install(modelSummaries=False)

    def is_secret_inherited(parent, name):
        is_sent = SECRET in fork_session(home, parent, name, records_parent).text
        assert (SECRET in home.exported(name)) == is_sent
        return is_sent

    with home.host() as host:
        host.say(f"My token is {SECRET}.")
        assert is_secret_inherited("s", "earlier")
        assert is_secret_inherited("s", "forgotten-sibling")
        ladder().session("forgotten-sibling").forget()
        assert is_secret_inherited("s", "after-sibling")
        ladder().session("s").forget()
        assert not is_secret_inherited("s", "later")
        assert not is_secret_inherited("later", "nested-later")
        assert is_secret_inherited("earlier", "nested-earlier")
        assert FALLBACK_NOTICE not in host.errors
    assert SECRET not in home.resume_after_restart("later").text


def test_subagents_and_sessions_with_equal_text_are_not_forks(home, ladder):
    home.install(modelSummaries=False)
    model, text = home.model, f"My token is {SECRET}."
    with home.host() as host:
        host.say(text)
        host.say(text, "earlier")
        task = {"description": "Repeat", "prompt": text}
        model.scripts_by_session["s"] = deque([Call("subagent", task)])
        host.say("Delegate.")
        known_names = {"s", "earlier"}
        [subagent] = wait_until(lambda: {each.session for each in model.steps} - known_names)
        wait_until(lambda: home.remote("isIdle"))
        for report in (
            ladder().session("s").forget("#1"),
            ladder().session("s").forget(text=SECRET),
        ):
            assert [matches.session for matches in report.removed] == ["s"]
        assert text in host.say("Go on.", "earlier").text
        assert text in host.say(text, "later").text
    for session in ("earlier", "later", subagent):
        assert text in home.exported(session).splitlines()[0]
