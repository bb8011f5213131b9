"""Compaction in the real host.

Each test resumes its session after a restart, because dsh validates a log more strictly when it
opens one than when it writes it.
"""

import json

import pytest

from tests.support.dsh.home import FALLBACK_NOTICE, OVERLAY, wait_until
from tests.support.dsh.model import SUMMARY_TEXT, Call, ErrorReply

CHECKPOINT = "<ladder-checkpoint>"


def test_background_summaries_reuse_the_cached_prefix(home):
    home.install()
    model = home.model
    with home.host() as host:
        host.say("Never touch the billing service.")
        for _ in range(9):
            host.work(3)
            wait_until(lambda: all(each.answered for each in model.summaries))
        previous_request = model.last
        assert not host.errors
    assert SUMMARY_TEXT.splitlines()[-1].removeprefix("- ") in previous_request.text
    assert "Never touch the billing service." in previous_request.text
    assert max(map(model.tokens, model.steps)) < 32768 - 2048
    for summary in model.summaries:
        assert summary.headers["x-api-key"] == "scripted-key"
        assert summary.body["thinking"] == {"type": "disabled"}
        assert any(step.continues(summary, ignored_block_count=1) for step in model.steps)
    pairs = zip(model.steps, model.steps[1:], strict=False)
    cache_breaks = [later for earlier, later in pairs if not later.continues(earlier)]
    assert 2 <= len(cache_breaks) <= len(model.summaries)
    assert "service-0-44 " in home.exported("s")
    assert json.loads(home.exported("s").splitlines()[-1])["content"] == "Read 3 notes."
    assert home.resume_after_restart().continues(previous_request)

    home.run_ctxladder("dsh", "uninstall")
    assert CHECKPOINT in home.resume_after_restart().text


def test_no_request_exceeds_an_absolute_limit(home, ladder):
    home.install(mode="absolute", contextLimit=14_000)
    model, paste = (
        home.model,
        "".join(f"第{n}条：仓库的湿度是百分之{n % 97}。" for n in range(3000)),
    )
    model.summary_seconds = 0.2
    with home.host() as host:
        host.say(f"先看这份记录。{paste}请总结。")
        assert "请总结。" in model.last.text
        host.work(8)
        host.work(1, lines=1500)
        model.script.append(" ".join(f"word{n}" for n in range(9000)))
        host.say("Say a lot.")
        code = "\n".join(f"value_{n} = {n} * 7" for n in range(4000))
        model.script.append(Call("write", {"file_path": "big.py", "content": code}))
        host.say("Write a big file.")
        assert "shortened to fit" in model.last.text
        host.say(paste)
        host.work(6, first_line=paste[:1500])
        assert FALLBACK_NOTICE not in host.errors
    home.resume_after_restart()
    assert max(map(model.tokens, model.requests)) <= 14_000
    archived_session = ladder().session("s")
    assert archived_session.export("#1")[0]["content"] == f"先看这份记录。{paste}请总结。"
    assert archived_session.search("value_3999 = ", exact=True)
    assert archived_session.search("word8999", exact=True)


@pytest.mark.slow
def test_config_and_model_changes_apply_to_the_next_request(home):
    home.install(mode="ratio", modelSummaries=False)
    model = home.model
    with home.host() as host:
        assert CHECKPOINT not in host.work(12).text
        host.configure(mode="ratio", contextRatioPercent=50, modelSummaries=False)
        assert model.tokens(host.say("Go on.")) < 32768 // 2

        host.configure(auto=False)
        previous_request = model.last
        assert host.work(12).continues(previous_request)
        host.configure(mode="absolute", modelSummaries=False)
        home.remote("route", session="s", model="small")
        request = host.say("x y z " * 4000)
        assert request.body["model"] == "small"
        assert model.tokens(request) < 16_000 - 2048

        home.remote("route", session="s", model="wordy")
        assert host.say("Go on.").body["max_tokens"] == 32768 // 4
        home.remote("route", session="s", model="vast")
        assert host.say("Go on.").body["max_tokens"] == 2048
        assert "archive_search" in json.dumps(model.last.body["tools"])
        host.configure(enabled=False)
        assert "archive_search" not in json.dumps(host.say("Go on.").body["tools"])
    assert not model.summaries
    home.resume_after_restart()


@pytest.mark.slow
def test_disabled_plugin_leaves_requests_byte_identical(home):
    def record_requests(session):
        home.file_count, home.model.requests = 0, []
        with home.host() as host:
            host.work(20, session)
            assert not home.children()
        return [each.raw for each in home.model.requests]

    stock_requests = record_requests("without")
    assert home.model.summaries
    home.install(enabled=False)
    assert record_requests("with") == stock_requests
    assert not home.archive.exists()
    home.resume_after_restart("with")


def test_compact_command_passes_its_focus_to_the_summarizer(home):
    home.install(mode="ratio", summaryInstructions="every ticket number")
    with home.host() as host:
        host.work(5)
        host.work(1, lines=250)
        assert host.command("/compact the refund policy")["text"].startswith("Compacted")
        assert not host.errors
    assert "the refund policy" in home.model.summaries[-1].text
    assert "every ticket number" in home.model.summaries[-1].text


def test_compact_command_and_overflow_errors_shrink_the_request(home):
    home.install(mode="ratio")
    model = home.model
    with home.host() as host:
        host.say("Hello.")
        assert host.command("/compact")["text"] == "No compactable history yet."
        host.work(5)
        tokens_before = model.tokens(host.work(1, lines=250))
        assert host.command("/compact")["text"].startswith("Compacted")
        assert model.tokens(host.say("Go on.")) < tokens_before - 3000
        assert SUMMARY_TEXT.splitlines()[-1].removeprefix("- ") in model.last.text

        for index, error_reply in enumerate(
            [
                ErrorReply("This model's maximum context length is 32768 tokens."),
                ErrorReply("prompt is too long: 33000 tokens > 32768 maximum"),
                ErrorReply("the request exceeds the available context size, try increasing it"),
                ErrorReply("Payload Too Large", status=413),
            ]
        ):
            host.work(8, f"o{index}")
            model.script.append(error_reply)
            retried = host.say("Go on.", f"o{index}")
            assert model.tokens(retried) < model.tokens(model.steps[-2])

        host.work(8, "unrecoverable")
        step_count = len(model.steps)
        model.script.extend([ErrorReply("prompt is too long")] * 10)
        host.say("Go on.", "unrecoverable", finish_reason="error")
        assert len(model.steps) - step_count <= 4
        model.script.clear()
    with home.host() as host:
        for session in ("o0", "o3", "unrecoverable"):
            host.resume(session).say("Go on.", session)
        host.resume().work(6)
    with home.host() as host:
        assert host.resume().command("/compact")["text"].startswith("Compacted")
    home.resume_after_restart()


@pytest.mark.slow
def test_failing_summarizer_falls_back_to_extraction(home):
    home.install(mode="absolute", contextLimit=14_000)
    home.model.summary = ErrorReply("no such model", status=404)
    with home.host() as host:
        assert CHECKPOINT in host.work(24).text
        assert "no such model" in host.errors
    assert len(home.model.summaries) == 3
    home.resume_after_restart()


def test_agents_md_appears_once_in_every_request(home):
    home.install(mode="absolute", contextLimit=20_000, summarizationModel="tiny")
    filler = "".join(f"Rule {n}: keep module {n} tidy.\n" for n in range(200))
    (home.work / "AGENTS.md").write_text(f"NEVER run the migration on prod.\n{filler}")
    model = home.model
    with home.host() as host:
        host.say("x y z " * 30_000)
        assert model.last.texts[0].startswith("x y z")
        host.work(24)
        host.command("/compact")
        host.work(6)
        model.script.append(ErrorReply("prompt is too long"))
        host.say("Go on.")
        assert FALLBACK_NOTICE not in host.errors
    home.resume_after_restart()
    assert [each.text.count("NEVER run") for each in model.steps] == [1] * len(model.steps)
    assert max(map(model.tokens, model.steps)) <= 20_000
    assert SUMMARY_TEXT.splitlines()[-1].removeprefix("- ") in model.last.text
    assert {each.body["model"] for each in model.summaries} == {"tiny"}
    assert max(model.tokens(each) + each.body["max_tokens"] for each in model.summaries) <= 4000


@pytest.mark.slow
def test_headless_profile_compacts_and_resumes(home):
    home.install("headless", modelSummaries=False)
    home.script_reads(14)
    command = "dsh", "--profile", "headless", "--patch", str(OVERLAY)
    assert "Read 14 notes." in home.run_command(*command, "Read the notes.").stdout
    previous_request = home.model.last
    assert CHECKPOINT in previous_request.text
    home.run_command(*command, "--session-id", previous_request.session, "Go on.")
    assert home.model.last.continues(previous_request)
