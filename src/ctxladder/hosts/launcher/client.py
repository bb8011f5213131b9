"""What the launcher needs to know about a coding agent."""

import json
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ctxladder.core.errors import LadderError
from ctxladder.formats.json_values import Json

MCP_SERVER_NAME = "ctxladder"
MCP_PATH = "/ctxladder/mcp"
QUERY_TIMEOUT_SECONDS = 30


class MissingClientError(LadderError):
    """The client's executable was not found."""


@dataclass(frozen=True)
class Gateway:
    """The private proxy, as a client's configuration refers to it."""

    url: str  # its path is a secret
    has_tools: bool
    directory: Path  # for generated files: private, and deleted on exit

    @property
    def mcp_url(self) -> str:
        return self.url + MCP_PATH

    def write_json(self, name: str, value: object) -> str:
        """Write `value` to the file `name` in the private directory, and return its path."""
        path = self.directory / name
        path.write_text(json.dumps(value), "utf-8")
        return str(path)


@dataclass(frozen=True)
class Invocation:
    """A command line, and the environment variables to add for it."""

    command: list[str]
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ClientWindow:
    """The limits that a client works to for one model, in tokens. 0 means unknown."""

    window_tokens: int = 0
    threshold_tokens: int = 0  # the request size at which the client compacts by itself


class Client(ABC):
    """One invocation of a coding agent. A subclass's constructor reads the client's settings.

    Constructors raise `LadderError` if the client is missing, or if it could not be proxied.
    """

    name: ClassVar[str]
    install_command: ClassVar[str]
    base_path = ""  # follows the gateway's URL in the client's base URL, and is not forwarded

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self.arguments = list(arguments)
        executable = self.find_executable(environment)
        self.command = executable.command
        self.environment = {**environment, **executable.variables}

    @classmethod
    def find_executable(cls, environment: Mapping[str, str]) -> Invocation:
        """Return the invocation of the client by itself, or raise `MissingClientError`."""
        if not (path := shutil.which(cls.name, path=environment.get("PATH"))):
            raise MissingClientError(
                f"{cls.name} is not on PATH; to install it: {cls.install_command}"
            )
        return Invocation([path])

    @abstractmethod
    def build_invocation(self, gateway: Gateway) -> Invocation:
        """Return the invocation that sends the client's model requests to `gateway`."""

    @abstractmethod
    def get_upstream_url(self, headers: Mapping[str, str]) -> str:
        """Return the base URL that a request with `headers` would have used without the proxy."""

    @abstractmethod
    def get_window(
        self, model: str, headers: Mapping[str, str], reported_tokens: int
    ) -> ClientWindow:
        """Return the limits for `model`. `reported_tokens` is its plugin's window, or 0."""

    def query_output(self, *arguments: str) -> str:
        """Run the client off the terminal with `arguments`. Return its output, or "" on failure."""
        try:
            return subprocess.check_output(
                [*self.command, *arguments],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=self.environment,
                encoding="utf-8",
                errors="replace",
                timeout=QUERY_TIMEOUT_SECONDS,
                start_new_session=True,
            )
        except (OSError, subprocess.SubprocessError):
            return ""

    def make_refusal(self, cause: str) -> LadderError:
        """Return the error for a configuration under which requests would bypass the proxy."""
        return LadderError(f"{self.name} cannot be proxied: {cause}")

    def has_option(self, *names: str) -> bool:
        return any(find_options(self.arguments, *names))

    def get_option(self, *names: str) -> str | None:
        """Return the value of the last occurrence of an option, or None."""
        values = [value for _, value in find_options(self.arguments, *names)]
        return values[-1] if values else None


def find_options(arguments: Sequence[str], *names: str) -> Iterator[tuple[slice, str]]:
    """Yield the position and value of each option in `names` that precedes any `--`.

    The forms are `--name VALUE`, `--name=VALUE` and `-nVALUE`. A flag's value is meaningless.
    """
    for index, argument in enumerate(arguments):
        name, _, value = argument.partition("=")
        if argument == "--":
            return
        if argument in names:
            yield slice(index, index + 2), "".join(arguments[index + 1 : index + 2])
        elif name in names:
            yield slice(index, index + 1), value
        elif argument[:2] in names:
            yield slice(index, index + 1), argument[2:]


def read_config_file(path: Path, parse_text: Callable[[str], Any] = json.loads) -> Json:
    """Return the object in a client's file, or {} if it is missing or empty.

    Raises:
        LadderError: The file is invalid. It may name a base URL, so it cannot be ignored.
    """
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return parse_config(data.decode(json.detect_encoding(data), "replace"), str(path), parse_text)


def parse_config(text: str, source: str, parse_text: Callable[[str], Any] = json.loads) -> Json:
    """Return the object in `text`, or raise a `LadderError` that names `source`."""
    try:
        value = parse_text(text) if text.strip() else {}
    except ValueError as error:
        raise LadderError(f"{source} is not valid: {error}") from None
    if not isinstance(value, dict):
        raise LadderError(f"{source} is not valid: expected an object")
    return value


def get_table(config: Json, *keys: str) -> Json:
    """Return the nested object at `keys`, or {} if a key is missing or has another type."""
    for key in keys:
        config = value if isinstance(value := config.get(key), dict) else {}
    return config


def merge_tables(base: Json, override: Json) -> Json:
    """Return `base` updated with `override`, merging nested objects."""
    return base | {
        key: merge_tables(get_table(base, key), value) if isinstance(value, dict) else value
        for key, value in override.items()
    }


def read_token_count(value: object) -> int:
    """Return a client's setting such as 200000 or "200k" as a count, or 0 if it is not one."""
    match = re.fullmatch(r"(\d{1,9})([km]?)", str(value).strip().lower())
    return int(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]] if match else 0


def is_enabled(value: object) -> bool:
    """Return whether an environment variable's `value` turns a feature on."""
    return str(value).strip().lower() in ("1", "true", "yes", "on")


def exempt_loopback(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep requests for the gateway away from the user's HTTP proxy."""
    if not any(re.fullmatch(r"(?i)(https?|all)_proxy", name) for name in environment):
        return {}
    hosts = environment.get("no_proxy") or environment.get("NO_PROXY")
    value = hosts if hosts == "*" else ",".join(filter(None, (hosts, "127.0.0.1")))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), value)
