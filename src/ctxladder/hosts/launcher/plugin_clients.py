"""OpenCode, pi and dsh, which can change provider at any step.

Each loads a plugin from `js` for this run. The plugin redirects a model request after the client
has chosen its URL and credentials, so none of the client's configuration has to be read here.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ctxladder.hosts.launcher.client import (
    MCP_SERVER_NAME,
    Client,
    ClientWindow,
    Gateway,
    Invocation,
    MissingClientError,
    is_enabled,
    merge_tables,
    parse_config,
)

PLUGIN_DIRECTORY = Path(__file__).with_name("js")
UPSTREAM_HEADER = "x-ctxladder-upstream"
GATEWAY_VARIABLE = "CTXLADDER_RUN_GATEWAY"
_JSONC_TOKEN = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_TRAILING_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|,(?=\s*[]}])')


class PluginClient(Client):
    """A client whose plugin names the upstream of each request and the window of each model."""

    reserve_tokens: int  # the client compacts when less than this remains of the window

    def get_upstream_url(self, headers: Mapping[str, str]) -> str:
        return headers.get(UPSTREAM_HEADER, "")

    def get_window(
        self, model: str, headers: Mapping[str, str], reported_tokens: int
    ) -> ClientWindow:
        return ClientWindow(reported_tokens, max(0, reported_tokens - self.reserve_tokens))

    def build_variables(self, gateway: Gateway) -> dict[str, str]:
        """Return the variable from which the plugin reads its configuration."""
        return {GATEWAY_VARIABLE: json.dumps({"url": gateway.url, "hasTools": gateway.has_tools})}


class OpenCode(PluginClient):
    """Its configuration files are merged with `OPENCODE_CONFIG_CONTENT`, and plugins accumulate."""

    name = "opencode"
    install_command = "npm install -g opencode-ai"
    reserve_tokens = 32_000
    _CONFIG_VARIABLE = "OPENCODE_CONFIG_CONTENT"

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        super().__init__(arguments, environment)
        if self.has_option("--pure") or is_enabled(environment.get("OPENCODE_PURE")):
            raise self.make_refusal("--pure and OPENCODE_PURE disable the plugin that it needs")
        if self.has_option("--attach") or self.arguments[:1] == ["attach"]:
            raise self.make_refusal("attach runs the session outside this process")
        text = environment.get(self._CONFIG_VARIABLE, "")
        text = _TRAILING_COMMA.sub(r"\1", _JSONC_TOKEN.sub(r"\1", text))
        self._config = parse_config(text, self._CONFIG_VARIABLE)

    def build_invocation(self, gateway: Gateway) -> Invocation:
        plugins = [*self._config.get("plugin", ()), (PLUGIN_DIRECTORY / "opencode.js").as_uri()]
        config = self._config | {"plugin": plugins}
        if gateway.has_tools:
            server = {"type": "remote", "url": gateway.mcp_url, "enabled": True, "oauth": False}
            config = merge_tables(config, {"mcp": {MCP_SERVER_NAME: server}})
            rules = config.get("permission", {})
            rules = rules if isinstance(rules, dict) else {"*": rules}
            config["permission"] = rules | {f"{MCP_SERVER_NAME}_archive_*": "allow"}
        variables = self.build_variables(gateway) | {self._CONFIG_VARIABLE: json.dumps(config)}
        return Invocation([*self.command, *self.arguments], variables)


class Pi(PluginClient):
    """It loads an extension from the command line even with `--no-extensions`."""

    name = "pi"
    install_command = "npm install -g @mariozechner/pi-coding-agent"
    reserve_tokens = 16_384
    _SUBCOMMANDS = ("install", "remove", "uninstall", "update", "list", "config")

    def build_invocation(self, gateway: Gateway) -> Invocation:
        is_subcommand = "".join(self.arguments[:1]) in self._SUBCOMMANDS  # it must come first
        options = [] if is_subcommand else ["--extension", str(PLUGIN_DIRECTORY / "pi.js")]
        return Invocation([*self.command, *options, *self.arguments], self.build_variables(gateway))


class Dsh(PluginClient):
    """Any version of dsh. Unlike the full plugin, this one does not touch its log."""

    name = "dsh"
    install_command = "pip install deepseek-harness-sdk"
    reserve_tokens = 65_536
    # The full plugin would compact too, and the pruner would rewrite the history that is archived.
    _DISABLED_ROWS = ("ctxladder", "tool-result-pruner")

    @classmethod
    def find_executable(cls, environment: Mapping[str, str]) -> Invocation:
        from ctxladder.formats.logs.dsh import get_dsh_home
        from ctxladder.hosts.dsh.setup.executables import build_environment, find_executables

        if not (executable := next(find_executables(), None)):
            raise MissingClientError(f"dsh is not installed; to install it: {cls.install_command}")
        return Invocation(list(executable.command), build_environment(executable, get_dsh_home()))

    def build_invocation(self, gateway: Gateway) -> Invocation:
        arguments = self.arguments.copy() or ["web"]
        index = 0 if arguments[0].startswith("-") else 1  # a profile's name must come first
        profile = arguments[0] if index else self.get_option("--profile")
        if profile and arguments[0] != "plugin":
            # dsh prints a warning for a patch of a row that the profile lacks.
            config = self.query_output("--profile", profile, "--dump-config")
            names = [name for name in self._DISABLED_ROWS if f"\n- id: {name}\n" in config]
            row = {"id": "ctxladder-run", "name": str(PLUGIN_DIRECTORY / "dsh.js")}
            patch = [*({"id": name, "disabled": True} for name in names), {"insert": [row]}]
            arguments[index:index] = ["--patch", gateway.write_json("patch.yml", patch)]
        return Invocation([*self.command, *arguments], self.build_variables(gateway))

    def get_window(
        self, model: str, headers: Mapping[str, str], reported_tokens: int
    ) -> ClientWindow:
        """dsh compacts at 80% of the window, or earlier to keep its reserve and the reply's."""
        tokens = min(reported_tokens * 4 // 5, reported_tokens - self.reserve_tokens)
        tokens = max(tokens, reported_tokens // 2)
        return ClientWindow(tokens, tokens)
