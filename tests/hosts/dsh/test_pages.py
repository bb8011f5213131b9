"""The figures of the settings page, the tab and the commands, against the requests sent."""

from asyncio import Event

import pytest

from ctxladder.core.tokens import estimate_tokens
from ctxladder.hosts.dsh.words import LANGUAGES, load_strings
from tests.support.conversations import generate_prose
from tests.support.dsh.bundle import SUMMARY_USAGE, make_message
from tests.support.dsh.home import wait_until

PRICES = "input=0.3 cached=0.03 output=1.2"


def count_tokens(text):
    """Count like a provider whose tokenizer differs from the estimate."""
    return round(1.15 * estimate_tokens(text))


@pytest.fixture(autouse=True)
def _report_usage(bundle):
    bundle.count_tokens, bundle.system_prompt = count_tokens, generate_prose(1000)


def assert_meter_predicts_next_request(bundle):
    tokens = bundle.call_method("meter")["tokens"]
    bundle.run_turn("Thanks.")
    assert tokens == pytest.approx(bundle.request_sizes[-1], rel=0.05)


def test_economy_preview_is_the_trigger_at_which_the_conversation_compacts(bundle):
    bundle.route = {"model": "m", "window": 1_000_000}
    bundle.config |= {"retainTokens": 2000, "maxSummaryTokens": 1000}
    economy = {"mode": "economy", "prices": PRICES, "modelSummaries": True}
    assert bundle.call_page_method("preview", **economy)["threshold"] is None  # growth is unknown
    bundle.run_long_turns(8)
    preview = bundle.call_page_method("preview", **economy)
    costly_output = economy | {"prices": PRICES.replace("1.2", "12")}
    assert bundle.call_page_method("preview", **costly_output)["threshold"] > preview["threshold"]
    assert PRICES in preview["prices"]
    assert f"cheapest to compact at {preview['threshold']:,} tokens" in preview["reason"]

    bundle.config |= economy | {"summaryWaitSeconds": 600}
    bundle.portal.call(bundle.summary_release.set)
    assert bundle.call_method("meter")["threshold"] == preview["threshold"]
    while not (meter := bundle.call_method("meter"))["sleeps"]:
        assert bundle.call_page_method("status")["threshold"] == meter["threshold"]
        bundle.run_long_turns(1)
    assert max(bundle.request_sizes) == pytest.approx(preview["threshold"], rel=0.15)


def test_totals_include_an_unapplied_summary_after_a_restart_and_a_model_change(bundle):
    bundle.config["modelSummaries"] = True
    bundle.portal.call(bundle.summary_release.set)

    def get_history():
        return bundle.call_method("overview")["history"]

    while not bundle.call_method("meter")["sleeps"]:
        bundle.run_long_turns(1)
    bundle.summary_release = Event()  # so that no step can apply the second summary
    while len(bundle.summary_calls) < 2:
        bundle.run_turn("Go on.", generate_prose(100, len(bundle.events)))
    bundle.portal.call(bundle.summary_release.set)
    wait_until(lambda: get_history()["summaryCalls"] == 2)
    assert bundle.call_method("meter")["sleeps"] == 1
    history = get_history()
    summary_tokens = 2 * sum(SUMMARY_USAGE.values())
    assert history["tokens"]["spent"] == sum(bundle.request_sizes) + summary_tokens
    bundle.restart_child()
    assert get_history() == history
    bundle.route = {"model": "other", "window": 16_000}
    assert get_history() == history


@pytest.mark.parametrize("is_settled", [False, True])
@pytest.mark.parametrize("reference", ["#1", "#22"], ids=["compacted", "in view"])
def test_forgetting_keeps_the_meter_true_and_adds_no_compaction(bundle, reference, is_settled):
    bundle.run_turn(f"Remember this. {generate_prose(600)}")
    bundle.run_long_turns(11)
    overview = bundle.call_method("overview")
    assert (int(reference[1:]) > overview["cut"]) == (reference == "#22")
    bundle.config["auto"] = False
    bundle.call_method("forget", reference=reference)
    if is_settled:
        bundle.apply_plan(bundle.call_method("settle"))
    assert_meter_predicts_next_request(bundle)
    assert_meter_predicts_next_request(bundle)
    assert bundle.call_method("overview")["reports"] == overview["reports"]


def test_long_pin_is_listed_whole_and_unpinning_it_adds_no_compaction(bundle):
    text = f"{generate_prose(500)} Ship on Fridays only."
    bundle.run_turn("Hello.")
    assert text in bundle.run_command(f"/pin {text}")["text"]
    bundle.run_long_turns(8)
    overview = bundle.call_method("overview")
    assert [pin["text"] for pin in overview["pins"]] == [text]
    bundle.config["auto"] = False
    bundle.run_command("/unpin 1")
    assert_meter_predicts_next_request(bundle)
    assert "Fridays" not in bundle.render_surface()
    assert bundle.call_method("overview")["reports"] == overview["reports"]


def test_commands_accept_a_message_reference(bundle):
    bundle.run_turn("Hello.", "The cellar code is heron.")
    bundle.run_long_turns(8)
    for reference in ("#2", "＃２"):
        assert bundle.run_command(f"/recall {reference}")["text"].endswith("code is heron.")
    assert "there is no #999" in bundle.run_command("/recall #999")["text"]
    bundle.run_command("/pin #2")
    assert "not pinned" in bundle.run_command("/unpin #1")["text"]
    assert bundle.run_command("/unpin #2")["text"].startswith("No pins")


def test_restored_message_is_shown_after_a_restart_until_the_next_compaction(bundle):
    bundle.run_turn("Hello.", "The cellar code is heron.")
    bundle.run_long_turns(8)
    bundle.apply_plan(bundle.call_method("compact"))
    bundle.call_method("restore", reference="#2")
    bundle.restart_child()
    assert "<pinned #2" in bundle.run_turn("Thanks.")
    bundle.restart_child()
    overview = bundle.call_method("overview")
    assert (overview["shown"], overview["pins"]) == ([1], [])
    bundle.run_long_turns(6)
    assert "<pinned #2" not in bundle.render_surface()
    assert bundle.call_method("overview")["shown"] == []


def test_preview_and_status_follow_the_selected_model(bundle):
    bundle.route = {"model": "tiny", "window": 2500}
    bundle.run_turn("Hello.")
    assert bundle.call_page_method("preview", mode="ratio", contextRatioPercent=30)["refusal"]
    bundle.route = {"model": "vast", "window": 100_000}
    preview = bundle.call_page_method("preview", mode="ratio", contextRatioPercent=30)
    assert (preview["refusal"], preview["window"], preview["limit"]) == (None, 100_000, 30_000)


@pytest.mark.parametrize(
    "config", [{"enabled": False}, {"auto": False}, {"mode": "absolute", "contextLimit": 900}]
)
def test_status_has_no_trigger_while_no_limit_is_enforced(bundle, config):
    bundle.run_turn("Hello.")
    assert bundle.call_page_method("status")["conversations"][0]["threshold"]
    bundle.config |= config
    status = bundle.call_page_method("status")
    assert status["threshold"] is status["conversations"][0]["threshold"] is None
    assert bool(status["noRoom"]) == ("contextLimit" in config)


def test_every_limit_that_can_be_saved_before_a_conversation_is_enforced(bundle):
    def find_refusal(limit):
        return bundle.call_page_method("preview", mode="absolute", contextLimit=limit)["refusal"]

    assert "leave no room" in find_refusal(count_tokens(bundle.system_prompt))["reason"]
    lowest_limit = next(limit for limit in range(1000, 8000, 50) if not find_refusal(limit))
    bundle.config |= {"mode": "absolute", "contextLimit": lowest_limit}
    bundle.run_long_turns(6)
    assert max(bundle.request_sizes) <= lowest_limit


@pytest.mark.parametrize("name", ["file/archive", "x" * 300, "a\0b"], ids=["file", "long", "nul"])
def test_archive_directory_that_cannot_be_created_is_refused(bundle, tmp_path, name):
    (tmp_path / "file").touch()
    refusal = bundle.call_page_method("preview", archiveDirectory=f"{tmp_path}/{name}")["refusal"]
    assert refusal["setting"] == "archiveDirectory"
    assert "cannot be written" in refusal["reason"]
    assert not bundle.call_page_method("preview", archiveDirectory=f"{tmp_path}/a/b")["refusal"]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_lowered_limit_and_tail_are_reported(bundle):
    bundle.config |= {"mode": "absolute", "contextLimit": 20_000, "retainTokens": 5000}
    bundle.run_long_turns(1)
    limit_warning, tail_warning = bundle.call_method("overview")["warnings"]
    assert "lowered from 20,000 to 8,000 tokens" in limit_warning
    assert "tail is lowered from 5,000" in tail_warning
    assert bundle.call_page_method("preview")["warnings"] == [limit_warning, tail_warning]
    assert tail_warning in bundle.run_command("/ladder")["text"]


def test_only_the_first_message_from_the_parent_is_the_task_of_a_subagent(bundle):
    bundle.header = {"parentSession": "parent"}
    source = {"kind": "agent-message", "senderSessionId": "parent"}
    for text in ("Audit the ledger, and never edit it.", "Here is some relayed text."):
        bundle.append_event(make_message(text, **source))
        bundle.append_event(make_message("Noted.", "assistant"))
    bundle.run_long_turns(8)
    user_words = bundle.call_method("part", name="words")["text"]
    assert "Audit the ledger, and never edit it." in user_words
    assert "relayed" not in user_words


def test_languages_have_the_same_page_strings_and_one_chinese_term_for_each_concept():
    for table in ("host", "page"):
        assert len({frozenset(load_strings(each)[table]) for each in LANGUAGES}) == 1
    chinese_text = str([list(table.values()) for table in load_strings("zh").values()])
    rejected_synonyms = ["存档", "置顶", "查找", "阈值", "百分比", "长度", "移除", "轮数", "本轮"]
    assert [term for term in rejected_synonyms if term in chinese_text] == []
