"""Codex. It keeps its own provider, so that `resume` finds the threads of a plain `codex`."""

import json
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ctxladder.core.errors import LadderError
from ctxladder.formats.json_values import Json
from ctxladder.hosts.launcher.client import (
    MCP_SERVER_NAME,
    Client,
    ClientWindow,
    Gateway,
    Invocation,
    find_options,
    get_table,
    merge_tables,
    read_config_file,
    read_token_count,
)
from ctxladder.hosts.launcher.codex_account import has_regional_routing

API_URL = "https://api.openai.com/v1"
CHATGPT_URL = "https://chatgpt.com/backend-api"
SYSTEM_DIRECTORY = Path("/etc/codex")
BUILTIN_PROVIDER = "openai"
DEFAULT_WINDOW_TOKENS = 272_000  # for a model that is not in its catalog
COMPACTION_PERCENT = 90
_BACKEND_PATH = "/backend-api/codex"  # Codex disables some features for any other base URL
_ROUTING_KEYS = ("model_provider", "model_providers", "openai_base_url")
_WINDOW_KEYS = ("model_context_window", "model_auto_compact_token_limit")
_CONFIG_OPTIONS = ("-c", "--config")


class Codex(Client):
    """The upstream is chosen for each request, because the user can log in after the start."""

    name = "codex"
    install_command = "npm install -g @openai/codex"

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        super().__init__(arguments, environment)
        default_home = Path(environment.get("HOME") or Path.home(), ".codex")
        self._home = Path(environment.get("CODEX_HOME") or default_home)
        self._config: Json = {}
        for layer in self._read_layers():
            self._config = merge_tables(self._config, layer)
        self._provider_name = str(self._config.get("model_provider") or BUILTIN_PROVIDER)
        provider = get_table(self._config, "model_providers", self._provider_name)
        self._check_route(provider)
        is_builtin = self._provider_name == BUILTIN_PROVIDER
        base_url = self._config.get("openai_base_url") if is_builtin else provider.get("base_url")
        self._base_url = str(base_url or "").strip().rstrip("/")
        if not self._base_url or self._base_url.endswith(_BACKEND_PATH):
            self.base_path = _BACKEND_PATH
        self._chatgpt_url = str(self._config.get("chatgpt_base_url") or CHATGPT_URL).rstrip("/")
        if not self._base_url and self._has_regional_login():
            raise self.make_refusal(
                "its ChatGPT workspace has data residency, which Codex does not apply to a proxy"
            )

    def build_invocation(self, gateway: Gateway) -> Invocation:
        url, name = json.dumps(gateway.url + self.base_path), self._provider_name
        if name == BUILTIN_PROVIDER:
            overrides = [f"openai_base_url={url}"]
        elif "." in name:  # an override's key cannot be quoted
            overrides = [f"model_providers={{{json.dumps(name)}={{base_url={url}}}}}"]
        else:
            overrides = [f"model_providers.{name}.base_url={url}"]
        if gateway.has_tools:
            overrides += self._build_mcp_overrides(gateway.mcp_url)
        # Overrides that follow a subcommand replace those before it, so these follow the user's.
        positions = [position for position, _ in find_options(self.arguments, *_CONFIG_OPTIONS)]
        index, arguments = positions[-1].stop if positions else 0, self.arguments.copy()
        arguments[index:index] = [part for override in overrides for part in ("-c", override)]
        return Invocation([*self.command, *arguments])

    def get_upstream_url(self, headers: Mapping[str, str]) -> str:
        if self._base_url or "chatgpt-account-id" not in headers:
            return self._base_url or API_URL
        return f"{self._chatgpt_url}/codex"

    def get_window(
        self, model: str, headers: Mapping[str, str], reported_tokens: int
    ) -> ClientWindow:
        """Codex reserves nothing for the reply, so its threshold serves as the window."""
        slugs = [slug for slug in self._catalog if model.rpartition("/")[2].startswith(slug)]
        entry = self._catalog[max(slugs, key=len)] if slugs else {}
        configured_tokens, limit_tokens = map(read_token_count, map(self._config.get, _WINDOW_KEYS))
        window_tokens = configured_tokens or read_token_count(entry.get("context_window"))
        window_tokens = window_tokens or DEFAULT_WINDOW_TOKENS
        limits = (
            window_tokens * COMPACTION_PERCENT // 100,
            read_token_count(entry.get("max_context_window")) * COMPACTION_PERCENT // 100,
            limit_tokens or read_token_count(entry.get("auto_compact_token_limit")),
        )
        threshold_tokens = min(filter(None, limits), default=0)
        return ClientWindow(threshold_tokens, threshold_tokens)

    @cached_property
    def _catalog(self) -> dict[str, Json]:
        """The models by slug: the user's catalog, or the one last fetched over the bundled one."""
        models: list[Any] = []
        if not (path := self._config.get("model_catalog_json")):
            with suppress(ValueError, LookupError, TypeError):
                models += json.loads(self.query_output("debug", "models", "--bundled"))["models"]
        with suppress(OSError, LadderError):
            path = self._home / Path(str(path or "models_cache.json")).expanduser()
            models += read_config_file(path).get("models") or []
        return {str(model.get("slug")): model for model in models if isinstance(model, dict)}

    def _has_regional_login(self) -> bool:
        is_stored_in_file = self._config.get("cli_auth_credentials_store", "file") == "file"
        may_be_logged_in = not is_stored_in_file or (self._home / "auth.json").exists()
        return may_be_logged_in and has_regional_routing(
            self.command, self.environment, self._chatgpt_url
        )

    def _build_mcp_overrides(self, url: str) -> list[str]:
        """An override is merged with a server of the same name, so the user's is disabled."""
        key = f"mcp_servers.{MCP_SERVER_NAME}"
        server = (
            f"{{url={json.dumps(url)},required=true,startup_timeout_sec=60,"
            'default_tools_approval_mode="approve",omit_tools_from=["deferred"]}'
        )
        if MCP_SERVER_NAME in get_table(self._config, "mcp_servers"):
            return [f"{key}.enabled=false", f"{key}_run={server}"]
        return [f"{key}={server}"]

    def _read_layers(self) -> Iterator[Json]:
        """Yield the configuration that applies, in ascending order of precedence."""
        yield _read_toml(SYSTEM_DIRECTORY / "config.toml")
        user_config = {}
        if not self.has_option("--ignore-user-config"):
            yield (user_config := _read_toml(self._home / "config.toml"))
        if profile := self.get_option("-p", "--profile"):
            yield _read_toml(self._home / f"{profile}.config.toml")
        yield from self._read_project_layers(get_table(user_config, "projects"))
        for _, override in find_options(self.arguments, *_CONFIG_OPTIONS):
            yield _parse_override(override)
        for name in ("managed_config.toml", "requirements.toml"):
            layer = _read_toml(path := SYSTEM_DIRECTORY / name)
            for key in filter(layer.get, _ROUTING_KEYS):
                raise self.make_refusal(f"{path} sets {key}, and overrides all else")
            yield layer

    def _read_project_layers(self, projects: Json) -> Iterator[Json]:
        """Yield a trusted project's windows and servers. Codex ignores a project's provider."""
        directory = Path(self.get_option("-C", "--cd") or ".").resolve()
        is_trusted = False
        for parent in reversed((directory, *directory.parents)):
            trust_level = get_table(projects, str(parent)).get("trust_level")
            is_trusted = trust_level == "trusted" if trust_level else is_trusted
            if is_trusted and parent / ".codex" != self._home:
                layer = _read_toml(parent / ".codex" / "config.toml")
                yield {key: layer[key] for key in (*_WINDOW_KEYS, "mcp_servers") if key in layer}

    def _check_route(self, provider: Json) -> None:
        for name in filter(self.has_option, ("--remote", "--cloud")):
            raise self.make_refusal(f"{name} runs the session outside this process")
        name = "--oss" if self.has_option("--oss") else f"the provider {self._provider_name!r}"
        if self._provider_name.startswith("amazon-bedrock") or "aws" in provider:
            raise self.make_refusal(f"{name} signs its requests, so they cannot be edited")
        if name == "--oss" or not (provider or self._provider_name == BUILTIN_PROVIDER):
            raise self.make_refusal(
                f"{name} has no base_url; define a provider under [model_providers] in config.toml"
            )


def _read_toml(path: Path) -> Json:
    return read_config_file(path, tomllib.loads)


def _parse_override(override: str) -> Json:
    """Parse `a.b=VALUE`. As in Codex, a value that is not TOML is a string."""
    path, _, text = override.partition("=")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text.strip().strip("\"'")
    first_key, *other_keys = path.strip().split(".")
    for key in reversed(other_keys):
        value = {key: value}
    return {first_key: value}
