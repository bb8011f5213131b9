"""The docs' examples run, their links resolve, and their tables are complete."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest

from ctxladder.cli import ctxladder
from ctxladder.core.settings import get_setting_fields
from tests.support.conversations import generate_history, make_assistant
from tests.support.provider import build_reply, serve_provider
from tests.support.scripted_agent import TASK, generate_report, serve_script

ROOT = Path(__file__).parents[2]


PAGES = [
    path.relative_to(ROOT).as_posix() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
]
LIBRARY_PAGES = ["README.md", "README.zh.md", "docs/library.md", "docs/recall.md"]
RECIPE_IMPORT_PATTERN = r"(?m)^(?:from|import) (agents|litellm|langgraph)\b"


def extract_examples(page, language="python"):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"))


def test_every_page_with_python_examples_is_tested():
    proxy_page = "docs/proxy.md"  # run by tests/hosts/proxy
    assert set(filter(extract_examples, PAGES)) == {*LIBRARY_PAGES, "docs/adapters.md", proxy_page}


@pytest.mark.parametrize("page", LIBRARY_PAGES)
def test_library_examples_run(ladder, page):
    examples = extract_examples(page)
    # test_recipes.py runs the examples that import a framework.
    examples = [text for text in examples if not re.search(RECIPE_IMPORT_PATTERN, text)]
    with serve_provider(lambda path, _: build_reply(path, "Done.")) as (url, _):
        namespace = {
            "client": openai.OpenAI(base_url=url, api_key="k"),
            "anthropic_client": anthropic.Anthropic(base_url=url, api_key="k"),
            "session": ladder().session("docs"),
            "messages": generate_history(3),
            "tools": [],
            "my_tools": [],
            "key": "k",
        }
        for example in examples:
            exec(example, namespace)
    assert namespace["outgoing"] == generate_history(3)


def test_adapter_examples_run(ladder):
    from langchain_openai import ChatOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    langchain, pydantic, pinning = extract_examples("docs/adapters.md")
    with serve_script(steps=1) as script:
        model = ChatOpenAI(model="gpt-4o", base_url=script.url, api_key="k")
        namespace = {"model": model, "tools": [generate_report], "question": TASK}
        exec(langchain, namespace)
        assert "zq0zq" in namespace["state"]["messages"][-1].text
        script.requests.clear()
        provider = OpenAIProvider(base_url=script.url, api_key="k")
        namespace["model"] = namespace["cheaper_model"] = OpenAIChatModel(
            "gpt-4o", provider=provider
        )
        exec(pydantic, namespace)
        assert "zq0zq" in namespace["result"].output
        exec(pinning, namespace)
    assert {overview.name: overview.pins for overview in ladder().sessions()} == {
        "t-42": 0,
        "c-42": 1,
    }


def run_shell(script, directory):
    """Run `script` with a `ctxladder` command and `directory` as its home. Return stdout."""
    preamble = 'set -e; ctxladder() { "$PYTHON" -m ctxladder "$@"; }\n'
    variables = {
        "PYTHON": sys.executable,
        "HOME": str(directory),
        "DSH_HOME": str(directory / "dsh"),
    }
    variables |= {"DSH_TELEMETRY_MODE": "DISABLED", "DSH_TELEMETRY_DISABLED": "1"}
    process = subprocess.run(
        ["bash", "-c", preamble + script],
        cwd=directory,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_command_examples_run(tmp_path):
    messages = generate_history(50)
    messages[12]["content"] = "The password is hunter2. The replica uses port 6543."
    (tmp_path / "chat.json").write_text(json.dumps([*messages, make_assistant("Done.")]))
    (tmp_path / "request.json").write_text(json.dumps({"messages": messages}))
    output = run_shell("".join(extract_examples("docs/commands.md", "sh")), tmp_path)
    assert all(text in output for text in ("<ladder-checkpoint>", "port 6543", "1. Prices are in"))
    assert json.loads((tmp_path / "outgoing.json").read_text())["messages"][-1] == messages[-1]
    assert "hunter2" not in run_shell("ctxladder export --session shop", tmp_path)


def test_compare_example_runs(tmp_path):
    project = tmp_path / ".claude" / "projects" / "my-project"
    project.mkdir(parents=True)
    (project / "a.jsonl").write_text(
        "\n".join(map(json.dumps, [*generate_history(2), make_assistant("Done.")]))
    )
    assert "Recommended" in run_shell("".join(extract_examples("docs/compare.md", "sh")), tmp_path)
    assert "<svg" in (tmp_path / "savings.html").read_text("utf-8")


def test_dsh_install_example_runs_without_web_server(tmp_path):
    [example] = extract_examples("docs/dsh-install.md", "sh")
    assert "No faults." in run_shell(re.sub(r"(?m)^ctxladder dsh web.*", "", example), tmp_path)


def read_prose(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text("utf-8"))


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings in `path`."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(ROOT / page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert not broken_links


def test_every_command_is_documented():
    documented_commands = re.findall(
        r"(?m)^\| `([a-z]+)[ `]", (ROOT / "docs" / "commands.md").read_text("utf-8")
    )
    assert sorted(documented_commands) == ctxladder.list_commands(None)


def test_every_setting_is_documented():
    table = (ROOT / "docs" / "settings.md").read_text("utf-8")
    assert re.findall(r"(?m)^\| `(\w+)`", table) == list(get_setting_fields())
