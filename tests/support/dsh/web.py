"""Starts dsh's web UI, and drives it in Chromium."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from itertools import count

from playwright.sync_api import expect

from tests.support.dsh.home import OVERLAY, wait_until

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-gpu",
]
_LOCALES = {"en": "en-US", "zh": "zh-CN"}
_LABELS = {
    "en": {
        "continue": "Continue",
        "menu": "Account menu",
        "settings": "Settings",
        "plugin": "Context Ladder",
    },
    "zh": {"continue": "继续", "menu": "账号菜单", "settings": "设置", "plugin": "上下文阶梯"},
}
_reply_numbers = count(1)


@contextmanager
def run_web_server(home):
    """Run `ctxladder dsh web`, and yield its URL, which includes the access token."""
    log_path = home.root / "web.log"
    patches = "--patch", str(OVERLAY), "--patch", str(OVERLAY.with_name("web.yml"))
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", "ctxladder", "dsh", "web", *patches, "--port", "0", "--no-open"],
            env=os.environ | home.environment,
            cwd=home.work,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
        )
    try:
        match = wait_until(lambda: re.search(r"dsh web: (\S+)\s", log_path.read_text()), 120)
        yield match[1]
    finally:
        process.terminate()
        process.wait()
    assert not home.model.faults


class WebUi:
    """One browser page of dsh's web UI. `page_errors` collects its uncaught exceptions."""

    def __init__(self, chromium, home, url, language="en", **page_options):
        self.home, self.labels = home, _LABELS[language]
        self.api_url = f"{url.split('?')[0]}api/ctxladder"
        page_options = {
            "viewport": {"width": 1280, "height": 860},
            "reduced_motion": "reduce",
        } | page_options
        self.page = chromium.new_page(locale=_LOCALES[language], **page_options)
        self.page.set_default_timeout(120_000)  # dsh loads slowly on a busy machine
        self.page_errors = []
        self.page.on("pageerror", lambda error: self.page_errors.append(str(error)))
        welcome_button = self.get_button(self.labels["continue"])
        self.page.add_locator_handler(welcome_button, lambda button: button.click())
        self.page.goto(url)
        self.composer = self.page.locator("[contenteditable=true]").first
        self.composer.click()
        self.dialog = self.page.get_by_role("dialog")
        self.tab = self.page.locator(".ctxl-tab")

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def get_setting_field(self, name):
        return self.page.locator(f"#ctxladder-{name}")

    def get_status(self):
        return self.page.request.get(f"{self.api_url}/status").json()

    def run_turn(self, text, reply=None):
        """Send `text`, and return the turn's last request. `reply` ends the model's script."""
        model = self.home.model
        model.script.append(reply or f"Reply {next(_reply_numbers)}.")
        self.composer.click()
        self.page.keyboard.insert_text(text)
        self.page.keyboard.press("Enter")
        wait_until(lambda: not model.script and self.home.remote("isIdle"), 120)
        return model.last

    def run_file_reads(self, file_count, text="Read the next notes."):
        """Run a turn in which the model reads `file_count` files. Return its last request."""
        self.home.script_reads(file_count)
        self.home.model.script.pop()  # the final reply, which `run_turn` supplies
        return self.run_turn(text)

    def create_session(self, preset):
        self.get_button("New session").last.click()
        preset_names = re.compile("Standard mode|Own|Engineless")
        self.page.get_by_role("button", name=preset_names).last.click()
        self.page.get_by_role("menuitem", name=re.compile(f"^{preset}")).click()
        expect(self.page.get_by_role("button", name=preset).last).to_be_visible()

    def open_session(self, title):
        self.page.get_by_text(title).first.click()

    def open_settings(self):
        self.get_button(self.labels["menu"]).click()
        self.page.get_by_role("menuitem", name=self.labels["settings"]).click()
        self.get_button(self.labels["plugin"]).click()

    def select_mode(self, name):
        self.dialog.get_by_role("tab", name=name).click()

    def select_model(self, name):
        self.page.get_by_role("button", name=re.compile(r"High$")).first.click()
        self.page.get_by_role("menuitem", name=re.compile("^Model")).click()
        self.page.get_by_text(name, exact=True).last.click()

    def run_command(self, line):
        """Type a slash command that has an argument, or that takes none."""
        self.composer.click()
        self.page.keyboard.type(line)
        self.page.keyboard.press("Enter")

    def close_dialog(self):
        self.page.keyboard.press("Escape")

    def open_tab(self):
        self.page.locator(".ctxl-meter").click()

    def submit_field(self, label, text):
        """Enter `text` in the tab's field with `label`, and submit its form."""
        self.tab.get_by_label(label).fill(text)
        self.page.keyboard.press("Enter")
