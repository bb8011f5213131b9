"""The settings page and the Ladder tab, in the real web host and a real browser."""

import json
import os
import re
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from ctxladder.hosts.dsh.setup.patches import read_rows
from tests.support.dsh.home import wait_until
from tests.support.dsh.model import Call
from tests.support.dsh.web import CHROMIUM_OFFLINE_FLAGS, CHROMIUM_PATH, WebUi, run_web_server

pytestmark = pytest.mark.skipif(
    not (CHROMIUM_PATH or os.environ.get("REQUIRE_BROWSER")), reason="needs chromium on the PATH"
)
CHECKPOINT_TAG = "<ladder-checkpoint>"
HTML_TEXT = '<img src=x onerror="window.ran=1"><b>bold</b>'
SECRET = "zebra-7731"
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_OFFLINE_FLAGS)


@pytest.fixture
def open_ui(chromium, home):
    """A function that opens a page. The test fails if any page has an uncaught exception."""
    opened_uis = []

    def open_page(url, language="en", **page_options):
        opened_uis.append(WebUi(chromium, home, url, language, **page_options))
        return opened_uis[-1]

    yield open_page
    for ui in opened_uis:
        ui.page.close()
    assert not [error for ui in opened_uis for error in ui.page_errors]


@pytest.fixture
def ui(open_ui, home):
    with run_web_server(home) as url:
        yield open_ui(url)


def get_generated_path(home):
    return home.dsh / "profiles/web/node_modules/ctxladder/generated.json"


def read_generated(home):
    return json.loads(get_generated_path(home).read_text("utf-8"))


def write_plugin_config(home, **config):
    """Replace the plugin's row in the profile's patch file, as a user's editor would."""
    path = home.dsh / "profiles/web/cordis.patch.yml"
    other_rows = [row for row in read_rows(path) if row["id"] != "ctxladder"]
    path.write_text(json.dumps([*other_rows, {"id": "ctxladder", "config": config}]))


def open_first_search_result(ui, query):
    ui.submit_field("Search the archive", query)
    ui.tab.locator(".ctxl-result", has_text=query).first.click()
    expect(ui.dialog.locator("mark")).to_have_text(query)


def list_message_links(group):
    expect(group).to_be_visible()
    return group.get_by_role("button").all_inner_texts()


def assert_routes_reject_unauthenticated_and_cross_origin_requests(chromium, ui):
    anonymous_client = chromium.new_page().request
    assert anonymous_client.get(f"{ui.api_url}/status").status == 401
    assert anonymous_client.post(f"{ui.api_url}/search", data={}).status == 401
    headers = {"origin": "http://elsewhere.invalid"}
    assert ui.page.request.post(f"{ui.api_url}/forget", headers=headers).status == 403


def test_pages_follow_the_settings_the_model_and_the_connection(chromium, ui, home):
    assert_routes_reject_unauthenticated_and_cross_origin_requests(chromium, ui)
    meter, tab = ui.page.locator(".ctxl-meter"), ui.tab
    ui.run_command("/compact nothing yet")
    write_plugin_config(home, mode="absolute", contextLimit=5000)
    wait_until(lambda: ui.get_status()["noRoom"])
    assert ui.get_status()["problems"] == []
    ui.run_turn("Hello.")
    expect(meter).to_have_text("Limit not enforced")
    ui.open_tab()
    assert ui.get_status()["problems"]

    write_plugin_config(home, auto=False)
    expect(tab.get_by_role("status").first).to_contain_text("Automatic compaction is off")
    expect(tab.get_by_role("alert")).to_have_count(0)
    assert ui.get_status()["problems"] == []

    ui.select_model("Vast")
    expect(tab).to_contain_text("of 1,000,000 tokens")
    wait_until(lambda: ui.get_status()["window"] == 1_000_000)

    tab.get_by_label("Text to pin").fill("Typed text.")
    ui.page.context.set_offline(True)
    expect(tab).to_contain_text("The connection to dsh is lost")
    expect(meter).not_to_have_text("Limit not enforced")
    ui.page.context.set_offline(False)
    expect(tab).not_to_contain_text("The connection to dsh is lost")
    expect(tab.get_by_label("Text to pin")).to_have_value("Typed text.")

    write_plugin_config(home, enabled=False)
    ui.open_settings()
    page = ui.page.locator(".ctxl-settings")
    expect(page.get_by_role("status").first).to_contain_text("Context Ladder is off")
    ui.page.set_viewport_size({"width": 375, "height": 740})
    assert page.evaluate("page => page.clientWidth > 300 && page.scrollWidth <= page.clientWidth")


def test_settings_are_validated_and_apply_only_once_saved(open_ui, home):
    with run_web_server(home) as url:
        ui = open_ui(url)
        dialog, get_field, save_button = ui.dialog, ui.get_setting_field, ui.get_button("Save")

        # The fixed prompt is known before the first message.
        ui.open_settings()
        expect(get_field("newestFraction")).to_have_value("1/3")
        ui.select_mode("Absolute")
        get_field("contextLimit").fill("5000")
        expect(dialog.get_by_role("alert")).to_contain_text("leave no room")
        ui.close_dialog()
        assert CHECKPOINT_TAG not in ui.run_file_reads(7, "Start here.").text

        # Closing the dialog discards an edit.
        ui.open_settings()
        expect(dialog.get_by_role("row", name="Start here")).to_contain_text("32,768")
        expect(get_field("contextLimit")).to_have_count(0)
        ui.select_mode("Absolute")
        get_field("contextLimit").fill("15k")
        expect(dialog.get_by_text("tail is lowered from 16,000")).to_be_visible()
        ui.close_dialog()
        assert ui.get_status()["mode"] == "ladder"

        # An invalid value blocks saving.
        ui.open_settings()
        expect(save_button).to_be_disabled()
        for mode, name, invalid_text, expected_message, valid_text in [
            ("Ladder", "newestFraction", "3/1", "such as 1/3", "1/3"),
            ("Economy", "prices", "cheap", "Enter dollars per million tokens", ""),
            ("Ratio", "contextRatioPercent", "96", "Enter a whole number from 5 to 95.", "60"),
            ("Absolute", "contextLimit", "60%", "select the Ratio mode", "20k"),
            ("Absolute", "contextLimit", "20.000", "such as 20000", "20 000"),
            ("Absolute", "contextLimit", "200", "leave no room", "15,000"),
        ]:
            ui.select_mode(mode)
            get_field(name).fill(invalid_text)
            expect(dialog.get_by_text(expected_message)).to_be_visible()
            expect(save_button).to_be_disabled()
            get_field(name).fill(valid_text)
            expect(dialog.get_by_text(expected_message)).to_have_count(0)
        expect(save_button).to_be_enabled()

        # The field of another mode stays while its invalid value is corrected.
        get_field("contextLimit").fill("abc")
        ui.select_mode("Ratio")
        expect(dialog.get_by_text("60% of 32,768 is 19,660 tokens.")).to_be_visible()
        get_field("contextLimit").select_text()
        ui.page.keyboard.type("15000")
        expect(get_field("contextLimit")).to_have_value("15000")
        ui.select_mode("Absolute")

        # Every setting has a control, except the four that belong to other modes.
        dialog.get_by_text("Advanced").click()
        controls = ui.page.locator(".ctxl-settings :is(input, [role=switch], [role=tablist])")
        assert controls.count() == len(read_generated(home)["fields"]) - 4

        # A save that conflicts with another writer is explained, and can be repeated.
        dialog.get_by_role("switch", name="Have a model write summaries").click()
        write_plugin_config(home, maxRounds=5)
        expect(get_field("maxRounds")).to_have_value("5")
        save_button.click()
        expect(dialog.get_by_text("changed in another tab")).to_be_visible()
        save_button.click()
        wait_until(lambda: ui.get_status()["limit"] == 15_000)
        expect(dialog.get_by_text("Overridden")).to_have_count(4)
        ui.select_mode("Ratio")
        expect(get_field("contextRatioPercent")).to_have_value("60")
        ui.close_dialog()
        assert home.model.tokens(home.model.last) > 15_000
        assert home.model.tokens(ui.run_turn("Go on.")) < 15_000
        assert CHECKPOINT_TAG in ui.run_file_reads(5).text

        ui.open_settings()
        dialog.get_by_role("button", name="Reset to default").first.click()
        save_button.click()
        wait_until(lambda: ui.get_status()["mode"] == "ladder")

    # The checkpoint outlasts both the limit that caused it and the host.
    with run_web_server(home) as url:
        ui = open_ui(url)
        ui.open_session("Start here")
        assert CHECKPOINT_TAG in ui.run_turn("Again.").text


@pytest.mark.slow
def test_limit_applies_to_a_custom_preset_and_a_preset_without_engine_is_reported(ui, home):
    ui.run_turn("In the standard preset.")
    ui.open_settings()
    ui.select_mode("Absolute")
    ui.get_setting_field("contextLimit").fill("15,000")
    ui.get_button("Save").click()
    wait_until(lambda: ui.get_status()["limit"] == 15_000)
    ui.close_dialog()

    long_reply = " ".join(f"word{number}" for number in range(9000))
    assert home.model.count(long_reply) > 15_000
    ui.create_session("Own")
    ui.run_turn("In my own preset.", reply=long_reply)
    assert home.model.tokens(ui.run_turn("Go on.")) < 15_000

    ui.create_session("Engineless")
    ui.run_turn("With no engine.")
    ui.open_settings()
    expect(ui.dialog.get_by_text("“engineless” has no compaction engine")).to_be_visible()


def test_tab_shows_context_savings_and_compactions_without_rendering_html(ui, home):
    tab, model = ui.tab, home.model
    model.summary += '\nrule: "Keep this"'
    skill_path = home.dsh / "skills/review/SKILL.md"
    skill_path.parent.mkdir(parents=True)
    skill_path.write_text("---\nname: review\ndescription: Review.\n---\nSort the ports.\n")
    ui.run_turn(f"Keep this: {HTML_TEXT} and the token {SECRET}.")
    ui.open_tab()
    expect(tab.get_by_text("No compactions yet")).to_be_visible()
    ui.get_button("Compact now").click()
    expect(tab.get_by_text("too little to compact")).to_be_visible()

    model.script.append(Call("skill", {"name": "review"}))
    model.script.append(Call("write", {"file_path": "plan.md", "content": "Read the notes."}))
    request = ui.run_file_reads(24)
    ladder_text = home.remote("command", session=request.session, line="/ladder")["text"]
    for label in ("Instructions", "Your messages", "Notes", "Tier 0", "Working set", "Status"):
        assert label in ladder_text
        tab.get_by_role("button", name=label).click()
        assert tab.get_by_role("region", name=label).inner_text() in request.text
    expect(tab.get_by_text("Tokens saved")).to_be_visible()
    expect(tab.get_by_text(re.compile(r"^\$(\d+\.\d\d|0\.0+[1-9]\d) \("))).to_be_visible()
    expect(tab.locator(".ctxl-marker").first).to_be_visible()
    tab.get_by_role("button", name="Your messages").press("Enter")
    user_messages = tab.get_by_role("region", name="Your messages")
    expect(user_messages).to_contain_text(HTML_TEXT)
    assert user_messages.inner_text() in request.text
    tab.locator(".ctxl-compaction summary").last.click()
    expect(tab.get_by_text("summarized by the model")).to_be_visible()
    open_first_search_result(ui, SECRET)
    expect(ui.dialog).to_contain_text(HTML_TEXT)
    assert ui.page.evaluate("window.ran") is None

    ui.close_dialog()
    ui.run_file_reads(3)
    ui.run_command("/compact the refund policy")
    wait_until(lambda: "the refund policy" in model.summaries[-1].text)


@pytest.mark.slow
def test_compaction_removes_a_restored_message_and_keeps_a_pin(ui):
    archived_text, pinned_text = "service-0-30 listens", "Read this. " * 20 + "Ship on Fridays."
    assert archived_text not in ui.run_file_reads(24).text
    ui.open_tab()
    open_first_search_result(ui, "service-0-30")
    ui.get_button("Put back in view").click()
    expect(ui.dialog.get_by_text("sees it again")).to_be_visible()
    ui.close_dialog()
    assert archived_text in ui.run_turn("Go on.").text
    open_first_search_result(ui, "service-0-30")
    expect(ui.dialog).to_contain_text(re.compile(r"· in view(?! from)"))
    ui.close_dialog()

    ui.submit_field("Text to pin", pinned_text)
    ui.get_button("Show more").click()
    expect(ui.tab.get_by_role("listitem").filter(has_text=pinned_text)).to_be_visible()
    expect(ui.get_button("Unpin")).to_have_count(1)
    ui.run_file_reads(5)
    compaction_count = ui.get_status()["conversations"][0]["sleeps"]
    ui.get_button("Compact now").click()
    expect(ui.tab.get_by_text(f"Compaction {compaction_count + 1}", exact=True)).to_be_visible()
    request = ui.run_turn("Go on.")
    assert archived_text not in request.text
    assert pinned_text in request.text
    ui.get_button("Unpin").click()
    expect(ui.get_button("Unpin")).to_have_count(0)


@pytest.mark.slow
def test_forgotten_message_leaves_the_checkpoint_also_after_a_restart(open_ui, home):
    with run_web_server(home) as url:
        ui = open_ui(url)
        ui.run_turn(f"Keep this: the token {SECRET}.")
        request = ui.run_file_reads(24)
        assert CHECKPOINT_TAG in request.text
        assert SECRET in request.text
        ui.open_tab()
        open_first_search_result(ui, SECRET)
        ui.get_button("Forget…").click()
        ui.get_button("Forget permanently").click()
        expect(ui.dialog).to_contain_text("[forgotten]")
        expect(ui.dialog).to_contain_text("No quotation of this message was found.")
        ui.close_dialog()
        assert "zebra" not in ui.run_turn("What was the token?").text

    with run_web_server(home) as url:
        ui = open_ui(url)
        ui.open_session("Keep this")
        assert "zebra" not in ui.run_turn("Go on.").text


def test_forgetting_a_message_links_its_quotations_and_offers_forgetting_by_text(ui):
    ui.run_turn(f"The token is {SECRET}.", reply=f"I have noted {SECRET} for later.")
    ui.open_tab()

    def forget_opened_message():
        ui.get_button("Forget…").click()
        ui.get_button("Forget permanently").click()
        expect(ui.dialog).to_contain_text("Paraphrases cannot be found")
        expect(ui.dialog).to_contain_text("dsh's own log, which the Chat tab shows, keeps its copy")

    ui.submit_field("Search the archive", SECRET)
    ui.tab.locator(".ctxl-result", has_text="The token is").click()
    forget_opened_message()
    [reference] = list_message_links(ui.dialog.get_by_role("group", name="May still quote"))
    ui.dialog.get_by_role("button", name=reference).click()
    expect(ui.dialog.get_by_role("region", name=reference)).to_contain_text(f"noted {SECRET}")

    forget_opened_message()
    ui.get_button("Forget a text…").click()
    expect(ui.dialog).to_have_count(0)
    expect(ui.tab.get_by_label("Text to forget")).to_be_focused()


def test_forgetting_a_text_previews_then_redacts_and_clears_the_tab(ui, home):
    tab, text_field = ui.tab, ui.tab.get_by_label("Text to forget")
    preview = tab.get_by_role("group", name="Will be changed")
    ui.run_turn(f"The token is {SECRET}.", reply=f"I have noted {SECRET} for later.")
    ui.open_tab()
    ui.submit_field("Text to pin", f"Deploy with {SECRET}.")
    expect(ui.get_button("Unpin")).to_have_count(1)
    ui.submit_field("Search the archive", SECRET)
    expect(tab.locator(".ctxl-result", has_text=SECRET)).to_have_count(2)

    ui.submit_field("Text to forget", "never written")
    expect(tab.get_by_text("Nothing stored for this conversation contains")).to_be_visible()
    ui.get_button("Cancel").click()
    expect(text_field).to_have_value("")

    # A dry run changes nothing, and an edit discards its confirmation.
    ui.submit_field("Text to forget", SECRET)
    references = list_message_links(preview)
    assert len(references) == 2
    expect(preview).to_contain_text("Pins: 1")
    assert home.exported(home.model.last.session).count(SECRET) >= 2
    text_field.fill("token")
    expect(ui.get_button("Forget permanently")).to_have_count(0)

    ui.submit_field("Text to forget", SECRET)
    ui.get_button("Forget permanently").click()
    assert list_message_links(tab.get_by_role("group", name="Changed", exact=True)) == references
    expect(tab).to_contain_text("dsh's own log, which the Chat tab shows, keeps its copy")
    expect(text_field).to_have_value("")
    expect(tab.get_by_label("Search the archive")).to_have_value("")
    expect(tab).to_contain_text("Deploy with [forgotten].")
    expect(tab).not_to_contain_text(SECRET)
    request = ui.run_turn("What was the token?")
    assert SECRET not in request.text
    assert "I have noted [forgotten] for later." in request.text
    assert SECRET not in home.exported(request.session)


@pytest.mark.slow
def test_chinese_tab_fits_a_narrow_screen_and_forgets_a_text(open_ui, home):
    with run_web_server(home) as url:
        ui = open_ui(url, "zh", color_scheme="dark")
        assert SECRET in ui.run_file_reads(24, f"口令是 {SECRET}。").text
        ui.page.set_viewport_size({"width": 375, "height": 800})
        ui.open_tab()
        expect(ui.tab.get_by_text("节省的 token")).to_be_visible()
        ui.submit_field("要遗忘的文本", SECRET)
        expect(ui.tab.get_by_role("group", name="将要更改")).to_contain_text("检查点")
        assert ui.tab.evaluate("tab => tab.scrollWidth <= tab.clientWidth")
        ui.get_button("永久遗忘").click()
        expect(ui.tab.get_by_text("已遗忘这段文本")).to_be_visible()
        request = ui.run_turn("继续。")
        assert SECRET not in request.text
        assert "状态" in home.remote("command", session=request.session, line="/ladder")["text"]


@pytest.mark.slow
def test_meter_and_tab_report_that_python_cannot_start(open_ui, home):
    with run_web_server(home) as url:
        ui = open_ui(url, "zh")
        ui.run_turn("你好。")
        ui.open_tab()
        assert ui.get_status()["running"] is True
        generated = read_generated(home) | {"python": "/moved"}
        get_generated_path(home).write_text(json.dumps(generated))
        for pid in home.children():
            os.kill(pid, signal.SIGKILL)
        expect(ui.page.locator(".ctxl-meter")).to_have_text("上限未生效")
        expect(ui.tab.get_by_role("alert")).to_contain_text("ctxladder dsh install")
        assert ui.get_status()["running"] is False
