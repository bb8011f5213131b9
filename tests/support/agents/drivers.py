"""How to configure each real client for a scripted provider, and how to call its tools."""

import json
import os
import re
import shutil
import subprocess
import sys
from base64 import urlsafe_b64encode
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

from .model import ToolCall

# The pinned clients, which `.ci/run` installs. No client on PATH is ever used.
INSTALL_DIRECTORY = Path(
    os.environ.get("TEST_CLIENTS_DIRECTORY") or Path(__file__).parents[3] / ".ci"
)
API_KEY = "sk-scripted"
TURN_TIMEOUT_SECONDS = 600


class Driver:
    """A client with an empty environment and a new home directory, in a network namespace."""

    name = ""
    executable_pattern = ""  # under node_modules
    rules_file = "AGENTS.md"
    context_limit = 30_000
    tool_prefix = ""

    def __init__(self, root, namespace_prefix, model):
        self.model, self._namespace_prefix = model, namespace_prefix
        self.home, self.project = root / "home", root / "project"
        self.log_path, bin_directory = root / "proxy.log", root / "bin"
        for directory in (self.home, self.project / ".git", bin_directory, root / "tmp"):
            directory.mkdir(parents=True)
        programs = {name: shutil.which(name) for name in ("node", "sh", "bash", "cat", "env")}
        programs |= {"rg": find_installed_file("@openai/codex-*/vendor/*/codex-path/rg")}
        for name, path in (programs | {self.name: self.find_executable()}).items():
            if path:
                (bin_directory / name).symlink_to(path)
        self.environment = {
            "PATH": str(bin_directory),
            "HOME": str(self.home),
            "TMPDIR": str(root / "tmp"),
            "LANG": "C.UTF-8",
            "CTXLADDER_ARCHIVE_DIRECTORY": str(root / "archive"),
        }
        self.config_files = {}
        self.configure_client()

    @classmethod
    def find_executable(cls):
        return find_installed_file(cls.executable_pattern)

    def write_config(self, name, value):
        path, text = self.home / name, value if isinstance(value, str) else json.dumps(value)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        self.config_files[path] = text

    def build_command(self, arguments, options=()):
        launcher = [sys.executable, "-m", "ctxladder", "run", "--log", self.log_path, *options]
        return list(map(str, [*self._namespace_prefix, *launcher, self.name, *arguments]))

    def run_turn(self, prompt, actions=(), options=None, arguments=()):
        """Start the client, which continues the conversation if there is one."""
        self.model.actions["step"].extend(actions)
        options = ["--context-limit", self.context_limit] if options is None else options
        arguments = [*self.build_arguments(bool(self.model.exchanges)), *arguments, prompt]
        process = subprocess.run(
            self.build_command(arguments, options),
            cwd=self.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TURN_TIMEOUT_SECONDS,
        )
        assert not self.model.validation_errors, self.model.validation_errors[0]
        assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
        assert not any(self.model.actions.values()), process.stdout[-2000:]
        return process

    def run_compacting_turn(self, prompt):
        """Make the client compact by itself. `--window` keeps the proxy from acting first."""
        options = ["--window", "200k", "--context-limit", self.context_limit]
        return self.run_turn(prompt, options=options, arguments=self.lower_threshold())

    def build_search_call(self, arguments):
        return ToolCall(f"{self.tool_prefix}archive_search", arguments)

    def build_delegation_calls(self, task):
        return []


class ClaudeDriver(Driver):
    name = "claude"
    executable_pattern = "@anthropic-ai/claude-code-linux-*[0-9]/claude"
    rules_file = "CLAUDE.md"
    context_limit = 40_000
    tool_prefix = "mcp__ctxladder__"

    def configure_client(self):
        """The base URL is in the user's settings, which override the environment."""
        self.write_config(".claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": self.model.url}})
        self.environment |= {
            "ANTHROPIC_API_KEY": API_KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
            "CLAUDE_CODE_MAX_RETRIES": "0",
            "ENABLE_CLAUDEAI_MCP_SERVERS": "false",
        }

    def build_arguments(self, is_resumed):
        return ["--permission-mode", "manual", "-p", *["--continue"] * is_resumed]

    def run_compacting_turn(self, prompt):
        return self.run_turn("/compact")

    def build_read_call(self, path):
        return ToolCall("Read", {"file_path": str(path)})

    def build_delegation_calls(self, task):
        arguments = {"description": "Audit", "prompt": task, "run_in_background": False}
        return [ToolCall("Agent", arguments)]


class CodexDriver(Driver):
    name = "codex"
    executable_pattern = "@openai/codex-linux-*/vendor/*/bin/codex"
    context_limit = 34_000

    def configure_client(self):
        features = (
            "apps plugins remote_plugin api_key_model_discovery daemon_updates shell_snapshot"
        )
        lines = [
            f'openai_base_url = "{self.model.url}/v1"',
            f'chatgpt_base_url = "{self.model.url}/backend-api"',
            'sandbox_mode = "danger-full-access"',  # its sandbox needs more than a CI job may have
            "check_for_update_on_startup = false",
            "analytics.enabled = false",
            "feedback.enabled = false",
            'otel.metrics_exporter = "none"',
            *(f"features.{name} = false" for name in features.split()),
            f'projects.{json.dumps(str(self.project))}.trust_level = "trusted"',
        ]
        self.write_config(".codex/config.toml", "\n".join(lines) + "\n")
        self.environment["CODEX_API_KEY"] = API_KEY

    def build_arguments(self, is_resumed):
        return ["exec", "--skip-git-repo-check", *["resume", "--last"] * is_resumed]

    def log_in_with_chatgpt(self, region):
        """Replace the key and base URL with a made-up login, whose back end is the provider."""
        claims = {"exp": 2**32, "https://api.openai.com/auth": {"chatgpt_plan_type": "plus"}}
        token = f"e30.{urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.x"
        tokens = {"id_token": token, "access_token": token, "refresh_token": "", "account_id": "a"}
        login = {"tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}
        self.write_config(".codex/auth.json", login)
        config_text = self.config_files[self.home / ".codex/config.toml"]
        self.write_config(".codex/config.toml", re.sub("openai_base_url.*\n", "", config_text))
        self.environment.pop("CODEX_API_KEY", None)
        account = {"id": "a", "account_routing_override": region}
        account["workspace_backend_origin"] = self.model.url.replace("http:", "https:")
        self.model.listings["/backend-api/wham/accounts/check"] = {"accounts": [account]}

    def lower_threshold(self):
        return ["-c", "model_auto_compact_token_limit=10000"]

    def build_read_call(self, path):
        arguments = json.dumps({"cmd": f"cat {path}", "login": False, "yield_time_ms": 30_000})
        return ToolCall("exec", f"text((await tools.exec_command({arguments})).output)")

    def build_search_call(self, arguments):
        call = f"tools.mcp__ctxladder__archive_search({json.dumps(arguments)})"
        return ToolCall("exec", f"text(await {call})")

    def build_delegation_calls(self, task):
        return [
            ToolCall("spawn_agent", {"task_name": "audit", "message": task}, "collaboration"),
            ToolCall("wait_agent", {"timeout_ms": TURN_TIMEOUT_SECONDS * 1000}, "collaboration"),
        ]


class OpenCodeDriver(Driver):
    name = "opencode"
    executable_pattern = "opencode-linux-*[0-9]/bin/opencode"
    tool_prefix = "ctxladder_"

    def configure_client(self, **provider_fields):
        options = {"baseURL": f"{self.model.url}/v1", "apiKey": API_KEY}
        config = {"$schema": "https://opencode.ai/config.json", "share": "disabled"}
        config |= {"model": "anthropic/claude-sonnet-5-5", "enabled_providers": ["anthropic"]}
        config["permission"] = {"*": "ask", "read": "allow", "task": "allow"}
        config["provider"] = {"anthropic": {"options": options, **provider_fields}}
        self.write_config(".config/opencode/opencode.json", config)
        for feature in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"):
            self.environment[f"OPENCODE_DISABLE_{feature}"] = "1"
        self.environment["npm_config_offline"] = "true"
        self.environment["npm_config_registry"] = f"{self.model.url}/npm"

    def build_arguments(self, is_resumed):
        return ["run", *["--continue"] * is_resumed]

    def run_compacting_turn(self, prompt):
        limit = {"context": 18_000, "output": 4000}
        self.configure_client(models={"claude-sonnet-5-5": {"limit": limit}})
        options = ["--window", "200k", "--context-limit", self.context_limit]
        process = self.run_turn(prompt, options=options)
        self.configure_client()
        return process

    def build_read_call(self, path):
        return ToolCall("read", {"filePath": str(path)})

    def build_delegation_calls(self, task):
        arguments = {"description": "Audit", "prompt": task, "subagent_type": "general"}
        return [ToolCall("task", arguments)]


class PiDriver(Driver):
    name = "pi"
    executable_pattern = "@mariozechner/pi-coding-agent/dist/cli.js"
    context_limit = 25_000

    def configure_client(self):
        provider = {"baseUrl": f"{self.model.url}/v1", "compat": {"supportsDeveloperRole": False}}
        self.write_config(".pi/agent/models.json", {"providers": {"deepseek": provider}})
        self.environment |= {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "DEEPSEEK_API_KEY": API_KEY}

    def build_arguments(self, is_resumed):
        return ["--model", "deepseek/deepseek-v4-flash", *["--continue"] * is_resumed, "-p"]

    def run_compacting_turn(self, prompt):
        path = self.home / ".pi/agent/settings.json"
        path.write_text('{"compaction": {"reserveTokens": 995000, "keepRecentTokens": 1}}')
        process = self.run_turn(prompt)
        path.unlink()
        return process

    def build_read_call(self, path):
        return ToolCall("read", {"path": str(path)})


class DshDriver(Driver):
    name = "dsh"

    @classmethod
    def find_executable(cls):
        """The wheel's dsh, which the test extra installs. It runs only beside the other clients."""
        is_selected = "TEST_CLIENTS_DIRECTORY" in os.environ and find_spec(
            "deepseek_harness_runtime"
        )
        return is_selected and shutil.which("dsh", path=Path(sys.executable).parent)

    def configure_client(self):
        rows = "session-telemetry-otel session-log-deepseek plugin-package-inventory-deepseek"
        patch = [{"id": name, "disabled": True} for name in rows.split()]
        patch.append({"id": "llm-deepseek", "config": {"baseURL": self.model.url}})
        self.write_config(".dsh/cordis.patch.yml", patch)
        self.environment |= {"DSH_TELEMETRY_MODE": "DISABLED", "DSH_TELEMETRY_DISABLED": "1"}
        self.environment["DEEPSEEK_API_KEY"] = API_KEY

    def build_arguments(self, is_resumed):
        if not is_resumed:
            return ["headless"]
        session = self.model.list_exchanges("step")[0].call.headers["x-deepseek-harness-session-id"]
        return ["headless", "--session-id", session]

    def run_compacting_turn(self, prompt):
        [(path, text)] = self.config_files.items()
        row = {"id": "compaction-basic", "config": {"thresholdRatio": 0.012, "retainTokens": 100}}
        path.write_text(json.dumps([*json.loads(text), row]))
        process = self.run_turn(prompt)
        path.write_text(text)
        return process

    def build_read_call(self, path):
        return ToolCall("read", {"file_path": str(path)})

    def build_delegation_calls(self, task):
        arguments = {"description": "Audit", "prompt": task, "run_in_background": False}
        return [ToolCall("subagent", arguments)]


DRIVERS = {d.name: d for d in (ClaudeDriver, CodexDriver, OpenCodeDriver, PiDriver, DshDriver)}


def find_installed_file(pattern):
    """Return a file of an npm package in INSTALL_DIRECTORY or a subdirectory of it, or None."""
    paths = (INSTALL_DIRECTORY.glob(f"{parent}node_modules/{pattern}") for parent in ("", "*/"))
    return next((path for matches in paths for path in matches), None)
