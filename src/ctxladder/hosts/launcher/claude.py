"""Claude Code. `--settings` overrides its environment and every file except managed settings."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ctxladder.formats.claude_code_windows import (
    COMPACTION_BUFFER_TOKENS,
    EXTENDED_WINDOW_TOKENS,
    MAX_WINDOW_TOKENS,
    STANDARD_WINDOW_TOKENS,
    has_standard_window,
)
from ctxladder.formats.json_values import Json
from ctxladder.hosts.launcher.client import (
    MCP_SERVER_NAME,
    Client,
    ClientWindow,
    Gateway,
    Invocation,
    exempt_loopback,
    find_options,
    get_table,
    is_enabled,
    merge_tables,
    parse_config,
    read_config_file,
    read_token_count,
)

DEFAULT_URL = "https://api.anthropic.com"
URL_VARIABLE = "ANTHROPIC_BASE_URL"
MANAGED_DIRECTORY = Path(
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
)
_PROVIDER_VARIABLES = tuple(
    f"CLAUDE_CODE_USE_{name}"
    for name in "BEDROCK VERTEX FOUNDRY MANTLE GATEWAY ANTHROPIC_AWS ANTHROPIC_GOOGLE_CLOUD".split()
)
_TRANSPORT_VARIABLES = ("ANTHROPIC_UNIX_SOCKET", "CLAUDE_CODE_CLIENT_CERT")
_ROUTING_VARIABLE = re.compile(rf"(?i){URL_VARIABLE}|(?:https?|all|no)_proxy|ssl_cert_(?:file|dir)")
_DETACHING_OPTIONS = ("--bg", "--background", "--cloud", "--desktop", "--environment", "--tmux")


class ClaudeCode(Client):
    """`environment` gets the variables of its settings files that determine a request's route."""

    name = "claude"
    install_command = "npm install -g @anthropic-ai/claude-code"

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        super().__init__(arguments, environment)
        self._flag_settings = self._read_flag_settings()
        self._settings: Json = {"env": dict(environment)}
        for layer in self._read_layers():
            self._settings = merge_tables(self._settings, layer)
        self._variables = {k: str(v) for k, v in get_table(self._settings, "env").items()}
        self._check_route()
        self.environment |= {
            name: value
            for name, value in self._variables.items()
            if _ROUTING_VARIABLE.fullmatch(name)
        }

    def build_invocation(self, gateway: Gateway) -> Invocation:
        variables = {URL_VARIABLE: gateway.url, **exempt_loopback(self.environment)}
        settings = merge_tables(self._flag_settings, {"env": variables})
        options, arguments = [], self.arguments.copy()
        for position, _ in reversed(list(find_options(arguments, "--settings"))):
            del arguments[position]
        if gateway.has_tools:
            server = {"type": "http", "url": gateway.mcp_url, "alwaysLoad": True}
            servers = {"mcpServers": {MCP_SERVER_NAME: server}}
            options += ["--mcp-config", gateway.write_json("mcp.json", servers)]
            rules = get_table(settings, "permissions").get("allow")
            rules = [*(rules if isinstance(rules, list) else ()), f"mcp__{MCP_SERVER_NAME}"]
            settings = merge_tables(settings, {"permissions": {"allow": rules}})
        # This option comes second, because it ends the variadic --mcp-config.
        options += ["--settings", gateway.write_json("settings.json", settings)]
        return Invocation([*self.command, *options, *arguments], variables)

    def get_upstream_url(self, headers: Mapping[str, str]) -> str:
        return self._variables.get(URL_VARIABLE, "").strip() or DEFAULT_URL

    def get_window(
        self, model: str, headers: Mapping[str, str], reported_tokens: int
    ) -> ClientWindow:
        variables, beta_names = self._variables, headers.get("anthropic-beta", "")
        is_standard = has_standard_window(model) and "context-1m" not in beta_names
        model_tokens = MAX_WINDOW_TOKENS
        if is_standard or is_enabled(variables.get("CLAUDE_CODE_DISABLE_1M_CONTEXT")):
            model_tokens = STANDARD_WINDOW_TOKENS
        if "claude" not in model:
            declared_tokens = read_token_count(variables.get("CLAUDE_CODE_MAX_CONTEXT_TOKENS"))
            model_tokens = declared_tokens or model_tokens
        window_tokens = min(model_tokens, self._get_configured_window(model))
        return ClientWindow(window_tokens, max(0, window_tokens - COMPACTION_BUFFER_TOKENS))

    def _get_configured_window(self, model: str) -> int:
        values = (
            self._variables.get("CLAUDE_CODE_AUTO_COMPACT_WINDOW"),
            self.get_option("--autocompact"),
            get_table(self._settings, "modelSettings", model).get("autoCompactWindow"),
            self._settings.get("autoCompactWindow"),
        )
        tokens = next(filter(None, map(read_token_count, values)), EXTENDED_WINDOW_TOKENS)
        return max(100_000, tokens * 1000 if tokens <= 1000 else tokens)  # 200 means 200k

    def _read_flag_settings(self) -> Json:
        value = (self.get_option("--settings") or "{}").strip()
        if value.startswith("{"):
            return parse_config(value, "the value of --settings")
        Path(value).stat()  # raises if the file is missing
        return read_config_file(Path(value))

    def _read_layers(self) -> Iterator[Json]:
        """Yield the settings that apply, in ascending order of precedence."""
        home = Path(self.environment.get("HOME") or Path.home())
        directory = self.environment.get("CLAUDE_CONFIG_DIR")
        user_path = Path(directory or home / ".claude", "settings.json")
        state = read_config_file(Path(directory or home, ".claude.json"))
        sources = "" if self.has_option("--restricted") else self.get_option("--setting-sources")
        sources = "user,project,local" if sources is None else sources
        yield {"env": get_table(state, "env")}
        if "user" in sources:
            yield read_config_file(user_path)
        for source, path in (
            ("project", Path.cwd() / ".claude/settings.json"),
            ("local", Path.cwd() / ".claude/settings.local.json"),
            ("local", _find_local_settings_root(home) / ".claude/settings.local.json"),
        ):
            if source in sources and path != user_path:
                yield self._read_project_layer(path, get_table(state, "projects"))
        yield self._flag_settings
        drop_in_paths = sorted(MANAGED_DIRECTORY.glob("managed-settings.d/*.json"))
        for path in (MANAGED_DIRECTORY / "managed-settings.json", *drop_in_paths):
            layer = read_config_file(path)
            if URL_VARIABLE in get_table(layer, "env"):
                raise self.make_refusal(f"{path} sets {URL_VARIABLE}, and overrides all else")
            yield layer

    def _read_project_layer(self, path: Path, projects: Json) -> Json:
        """Refuse a route from an untrusted project, which would receive the user's key."""
        layer = read_config_file(path)
        is_trusted = self.has_option("-p", "--print") or any(
            get_table(projects, str(directory)).get("hasTrustDialogAccepted")
            for directory in (*_list_project_directories(), _find_main_checkout())
        )
        for name in get_table(layer, "env"):
            if _ROUTING_VARIABLE.fullmatch(name) and not is_trusted:
                raise self.make_refusal(
                    f"{path} sets {name}, and this directory is not trusted yet;"
                    " run claude by itself once to review it"
                )
        return layer

    def _check_route(self) -> None:
        for name, value in self._variables.items():
            is_provider = name in _PROVIDER_VARIABLES and is_enabled(value)
            if is_provider or (name in _TRANSPORT_VARIABLES and value):
                raise self.make_refusal(
                    f"{name} is set, and only a key or login sent to {URL_VARIABLE} is supported"
                )
        for name in filter(self.has_option, _DETACHING_OPTIONS):
            raise self.make_refusal(f"{name} runs the session outside this process")


def _list_project_directories() -> Iterator[Path]:
    """Yield the working directory and its parents, up to the root of its repository."""
    for directory in (Path.cwd(), *Path.cwd().parents):
        yield directory
        if (directory / ".git").exists():
            return


def _find_main_checkout() -> Path:
    """Return the repository's root, or for a worktree the main one's, or the working directory."""
    *_, root = _list_project_directories()
    if not (git_path := root / ".git").exists():
        return Path.cwd()
    with suppress(OSError, ValueError):
        git_directory = (root / git_path.read_text().removeprefix("gitdir:").strip()).resolve()
        # A downloaded `.git` file can name any repository, so that one must link back to it.
        back_link = git_directory / (git_directory / "gitdir").read_text().strip()
        if back_link.resolve() == git_path and git_directory.match(".git/worktrees/*"):
            return git_directory.parents[2]
    return root


def _find_local_settings_root(home: Path) -> Path:
    """Return the main checkout, unless it is `home` or belongs to another user."""
    root = _find_main_checkout()
    paths = filter(os.path.lexists, (root, root / ".git", root / ".claude"))
    is_owned = all(path.lstat().st_uid == os.geteuid() for path in paths)
    return root if is_owned and root != home.resolve() else Path.cwd()
