"""The archive in the real host: recall, tools, commands, forks and external compactions."""

import json
import shlex
import sys
from collections import deque

import pytest

from tests.hosts.dsh.test_compaction import CHECKPOINT
from tests.support.dsh.home import wait_until
from tests.support.dsh.model import Call

QUESTION = "Which port does the build of service-0-7 listen on?"
ANSWER = "service-0-7 listens on port 10007"


def record_child_input(home):
    """Return the path of a file that receives all that the bundle sends to the next child."""
    input_path, script_path = home.root / "child-input", home.root / "python"
    tee_command = shlex.join(["tee", str(input_path)])
    script_path.write_text(f'#!/bin/sh\n{tee_command} | {shlex.quote(sys.executable)} "$@"\n')
    script_path.chmod(0o700)
    [path] = home.dsh.glob("profiles/**/ctxladder/generated.json")
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | {"python": str(script_path)}))
    return input_path


def test_recall_archive_tools_and_slash_commands_return_originals(home):
    home.install(modelSummaries=False)
    model = home.model
    with home.host() as host:
        host.say("Hello.")
        assert "Ship on Fridays" in host.command("/pin Ship on Fridays only.")["text"]
        previous_request = host.work(24)
        assert ANSWER not in previous_request.text
        assert "Ship on Fridays only." in previous_request.text
        question_request = host.say(QUESTION)
        assert ANSWER in question_request.texts[-1]
        assert host.say("Thanks.").continues(question_request)

        model.script.append(Call("archive_search", {"query": "service-1-9 ", "exact": True}))
        assert "port 10109" in host.say("Look it up.").texts[-1]
        model.script.append(Call("archive_read", {"reference": "#1"}))
        assert "Hello." in host.say("Read the first.").texts[-1]

        assert ANSWER in host.command("/recall service-0-7")["text"]
        assert host.command("/recall")["kind"] == "error"
        assert "2. #1 Hello." in host.command("/pin #1")["text"]
        assert "there is no #999" in host.command("/pin #999")["text"]
        assert "Fridays" not in host.command("/unpin 1")["text"]
        assert "Your messages" in host.command("/ladder")["text"]
        host.work(14)
        assert "<recalled>" not in model.last.text
        assert "Fridays" not in model.last.text
        previous_request = model.last
    input_path = record_child_input(home)
    with home.host(LANG="zh_CN.UTF-8") as host:
        assert host.resume().say("Go on.").continues(previous_request)
        assert "你的消息" in host.command("/ladder")["text"]
    child_input = input_path.read_text("utf-8")
    assert "Read 14 notes." in child_input
    assert "note 1 line 20:" not in child_input  # a restart sends no compacted message


def test_fork_inherits_the_archive_and_subagent_has_its_own(home):
    home.install(modelSummaries=False)
    model = home.model
    with home.host() as host:
        host.work(24)
        host.command("/pin Ship on Fridays only.")
        previous_request = host.say("Go on.")
        home.remote("forkAndSay", session="s", name="fork", text=QUESTION)
        assert model.last.continues(previous_request)
        assert ANSWER in model.last.text
        host.say("The vault code is quince-4471.")
        assert "quince" not in host.command("/recall vault code", "fork")["text"]
        assert "Fridays" in host.command("/pin", "fork")["text"]
        for is_enabled in (True, False):
            host.configure(modelSummaries=False, searchOtherSessions=is_enabled)
            model.script.append(Call("archive_search", {"query": "vault code"}))
            home.remote("forkAndSay", session="fork", name=f"fork-{is_enabled}", text="Search.")
            assert ("quince-4471" in model.last.texts[-1]) == is_enabled

        task = {"description": "Read", "prompt": "Read notes."}
        model.scripts_by_session["s"] = deque([Call("subagent", task)])
        home.script_reads(14)
        host.say("Delegate.")
        wait_until(lambda: not model.script)
        subagent_request = [each for each in model.steps if each.session != "s"][-1]
        assert CHECKPOINT in subagent_request.text
    assert "service-24-0 " in home.exported(subagent_request.session)
    assert "service-24-0 " not in home.exported("s")
    home.resume_after_restart("fork")


@pytest.mark.slow
def test_first_step_adopts_a_stock_engine_compaction(home):
    home.model.summary = "## Notes\n- the stock engine saw the notes"
    with home.host() as host:
        host.say("Never touch the billing service.")
        stock_request = host.work(24)
        assert "<compacted-summary>" in stock_request.text
        assert ANSWER not in stock_request.text
    home.install(modelSummaries=False, mode="ratio")
    with home.host() as host:
        request = host.resume().say(QUESTION)
        assert not host.errors
    assert ANSWER in request.text
    assert "Never touch the billing service." in request.text
    assert "the stock engine saw the notes" in request.text
    assert home.resume_after_restart().continues(request)


def test_tiers_survive_a_restart_without_an_archive(home):
    home.install(archiveRecall=False, mode="absolute", contextLimit=16_000)
    with home.host() as host:
        previous_request = host.work(14)
    assert "the notes list services" in previous_request.text
    assert "archive_search" not in str(previous_request.body["tools"])
    assert "the notes list services" in home.resume_after_restart().text
    assert not home.archive.exists()
