"""Each client's route, window and command line, from its settings. No process or socket is used."""

import json
from pathlib import Path

import pytest

from ctxladder.core.errors import LadderError
from ctxladder.hosts.launcher import claude, codex
from ctxladder.hosts.launcher.client import ClientWindow, Gateway, exempt_loopback
from ctxladder.hosts.launcher.launch import CLIENTS, load_run_settings

GATEWAY_URL = "http://127.0.0.1:1/secret"


@pytest.fixture
def create_client(tmp_path, monkeypatch):
    """A factory that writes `files` under a temporary root, with `home`, `project` and `etc`."""
    for name in ("bin", "project"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(claude, "MANAGED_DIRECTORY", tmp_path / "etc")
    monkeypatch.setattr(codex, "SYSTEM_DIRECTORY", tmp_path / "etc")

    def create(name, *arguments, files=None, **variables):
        (tmp_path / "bin" / name).touch(0o755)
        for file_name, content in (files or {}).items():
            (tmp_path / file_name).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / file_name).write_text(text, "utf-8")
        environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path / "home"), **variables}
        return CLIENTS[name](arguments, environment)

    return create


@pytest.fixture
def gateway(tmp_path):
    return Gateway(GATEWAY_URL, True, tmp_path)


def make_route(host):
    return {"env": {"ANTHROPIC_BASE_URL": f"https://{host}.test"}}


def test_claude_upstream_follows_the_precedence_of_its_settings(create_client):
    def get_host(*arguments, files=None):
        variables = make_route("shell")["env"]
        client = create_client("claude", "-p", *arguments, files=files, **variables)
        return client.get_upstream_url({}).removeprefix("https://").removesuffix(".test")

    assert create_client("claude").get_upstream_url({}) == "https://api.anthropic.com"
    assert get_host() == "shell"
    saved_on_windows = "\ufeff" + json.dumps(make_route("user"), indent=2).replace("\n", "\r\n")
    assert get_host(files={"home/.claude/settings.json": saved_on_windows}) == "user"
    assert get_host(files={"project/.claude/settings.json": make_route("project")}) == "project"
    assert get_host(files={"project/.claude/settings.local.json": make_route("local")}) == "local"
    assert get_host("--setting-sources", "user") == "user"
    assert get_host(f"--settings={json.dumps(make_route('flag'))}") == "flag"


def test_claude_route_from_a_project_requires_trust(create_client, tmp_path):
    files = {"project/.claude/settings.json": make_route("project")}
    with pytest.raises(LadderError, match="not trusted yet"):
        create_client("claude", files=files)
    state = {"projects": {str(tmp_path / "project"): {"hasTrustDialogAccepted": True}}}
    client = create_client("claude", files={"home/.claude.json": state})
    assert client.get_upstream_url({}) == "https://project.test"


@pytest.mark.parametrize(
    ("directory", "expected_host"),
    [("project/src", "root"), ("worktree", "root"), ("unlinked", "cwd")],
)
def test_claude_reads_the_local_settings_of_the_main_checkout(
    create_client, tmp_path, monkeypatch, directory, expected_host
):
    git_directory = tmp_path / "project/.git/worktrees/worktree"
    files = {
        "project/.claude/settings.local.json": make_route("root"),
        f"{directory}/.claude/settings.local.json": make_route("cwd"),
        git_directory / "gitdir": f"{tmp_path}/worktree/.git\n",
        "worktree/.git": f"gitdir: {git_directory}\n",
        "unlinked/.git": f"gitdir: {git_directory}\n",
    }
    (tmp_path / directory).mkdir()
    monkeypatch.chdir(tmp_path / directory)
    client = create_client("claude", "-p", files=files)
    assert client.get_upstream_url({}) == f"https://{expected_host}.test"


def test_claude_keeps_the_users_flag_settings(create_client, gateway):
    settings = {"env": {"A": "1"}, "permissions": {"allow": ["Read"]}, "model": "sonnet"}
    client = create_client("claude", "--settings", json.dumps(settings), "--", "--settings")
    *_, path, separator, prompt = client.build_invocation(gateway).command
    assert (separator, prompt) == ("--", "--settings")
    assert json.loads(Path(path).read_text()) == {
        "env": {"A": "1", "ANTHROPIC_BASE_URL": GATEWAY_URL},
        "permissions": {"allow": ["Read", "mcp__ctxladder"]},
        "model": "sonnet",
    }


@pytest.mark.parametrize(
    ("model", "arguments", "headers", "expected_tokens"),
    [
        ("claude-opus-5-6", [], {}, 400_000),
        ("claude-opus-4-8", [], {}, 400_000),
        ("claude-opus-4-6", [], {}, 200_000),
        ("claude-sonnet-4-5-20250929", [], {"anthropic-beta": "context-1m-2025-08-07"}, 400_000),
        ("claude-opus-5-6", ["--autocompact", "150k"], {}, 150_000),
        ("claude-opus-5-6", ["--settings", '{"autoCompactWindow": 600000}'], {}, 600_000),
    ],
)
def test_claude_window(create_client, model, arguments, headers, expected_tokens):
    window = create_client("claude", *arguments).get_window(model, headers, 0)
    assert window == ClientWindow(expected_tokens, expected_tokens - 33_000)


def test_codex_upstream_depends_on_the_login(create_client):
    client = create_client("codex")
    assert client.get_upstream_url({}) == "https://api.openai.com/v1"
    chatgpt_url = client.get_upstream_url({"chatgpt-account-id": "a"})
    assert chatgpt_url == "https://chatgpt.com/backend-api/codex"


def test_codex_overrides_the_provider_of_its_profile(create_client, gateway):
    files = {
        "home/.codex/config.toml": '[model_providers.work]\nbase_url = "https://work.test/v1/"',
        "home/.codex/office.config.toml": 'model_provider = "work"',
    }
    client = create_client("codex", "exec", "-p", "office", "-c", "a=1", "Hello", files=files)
    assert client.get_upstream_url({"chatgpt-account-id": "a"}) == "https://work.test/v1"
    command = client.build_invocation(gateway).command
    assert command[5:8] == ["a=1", "-c", f'model_providers.work.base_url="{GATEWAY_URL}"']
    assert command[-1] == "Hello"


def test_codex_replaces_the_users_own_archive_server(create_client, gateway):
    files = {"home/.codex/config.toml": '[mcp_servers.ctxladder]\ncommand = "ctxladder"'}
    *_, disabling, _, server = create_client("codex", files=files).build_invocation(gateway).command
    assert disabling == "mcp_servers.ctxladder.enabled=false"
    assert server.startswith(f'mcp_servers.ctxladder_run={{url="{gateway.mcp_url}"')


def test_codex_window_is_its_compaction_threshold(create_client):
    catalog = {"models": [{"slug": "large", "context_window": 500_000}]}
    client = create_client("codex", files={"home/.codex/models_cache.json": catalog})
    assert client.get_window("large-2027", {}, 0).window_tokens == 450_000
    assert client.get_window("unlisted", {}, 0).window_tokens == 244_800
    client = create_client("codex", "-cmodel_auto_compact_token_limit=90000")
    assert client.get_window("large", {}, 0).window_tokens == 90_000


def test_opencode_keeps_the_users_inline_configuration(create_client, gateway):
    text = '{"plugin": ["mine"], // a comment\n "mcp": {"docs": {"url": "https://a.test/,}"},}}'
    client = create_client("opencode", OPENCODE_CONFIG_CONTENT=text)
    config = json.loads(client.build_invocation(gateway).variables["OPENCODE_CONFIG_CONTENT"])
    assert config["plugin"][0] == "mine"
    assert config["mcp"]["docs"] == {"url": "https://a.test/,}"}
    assert config["mcp"]["ctxladder"]["url"] == gateway.mcp_url


@pytest.mark.parametrize(
    ("command", "files", "expected_cause"),
    [
        ("claude --bg", {}, "--bg runs the session outside"),
        ("claude", {"etc/managed-settings.json": make_route("it")}, "managed-settings.json sets"),
        ("claude", {"home/.claude/settings.json": "{,}"}, "settings.json is not valid"),
        (
            "claude",
            {"home/.claude/settings.json": {"env": {"CLAUDE_CODE_USE_BEDROCK": 1}}},
            "CLAUDE_CODE_USE_BEDROCK is set",
        ),
        ("codex --oss", {}, "--oss has no base_url"),
        ("codex -c model_provider=amazon-bedrock", {}, "signs its requests"),
        ("codex", {"etc/managed_config.toml": 'openai_base_url = "x"'}, "sets openai_base_url"),
        ("opencode --pure", {}, "disable the plugin"),
    ],
)
def test_a_bypass_is_refused(create_client, command, files, expected_cause):
    with pytest.raises(LadderError, match=expected_cause):
        create_client(*command.split(), files=files)


def test_loopback_is_exempt_from_the_users_http_proxy():
    assert exempt_loopback({}) == {}
    variables = exempt_loopback({"HTTP_PROXY": "http://proxy.test", "NO_PROXY": "a.test"})
    assert variables == {"no_proxy": "a.test,127.0.0.1", "NO_PROXY": "a.test,127.0.0.1"}


def test_economy_is_the_default_unless_a_trigger_is_given():
    assert load_run_settings({"mode": None, "window": "100k"}, {}).mode == "economy"
    assert load_run_settings({"context_limit": "60k"}, {}).mode == "absolute"
    assert load_run_settings({"newest_fraction": "0.5"}, {}).mode == "ladder"
    assert load_run_settings({}, {"CTXLADDER_MODE": "ratio"}).mode == "ratio"
