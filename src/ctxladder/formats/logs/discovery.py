"""Find the logs in a directory, or in the directories where the installed clients keep them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ctxladder.core.errors import InputError
from ctxladder.formats.logs import opencode_database
from ctxladder.formats.logs.dsh import LOG_FILE_GLOB, get_dsh_home

_FORMAT_SUFFIXES = (".json", ".jsonl")
_COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd")
_DATABASE_GLOB = "opencode*.db"


@dataclass(frozen=True)
class LogSource:
    """A possible conversation, which has not been parsed.

    Attributes:
        name: The argument for `read_document`: a path, or `DATABASE#ID` for an OpenCode session.
        modified_time: In Unix seconds.
    """

    name: str
    modified_time: float


def get_log_locations() -> list[tuple[Path, str]]:
    """Return each client's log directory, with a glob pattern for the logs in it."""
    home = Path.home()
    pi_directory = _get_directory("PI_CODING_AGENT_DIR", home / ".pi" / "agent") / "sessions"
    gemini_directory = _get_directory("GEMINI_CLI_HOME", home) / ".gemini" / "tmp"
    opencode_directory = _get_directory("XDG_DATA_HOME", home / ".local" / "share") / "opencode"
    database_path = opencode_directory / (os.environ.get("OPENCODE_DB") or _DATABASE_GLOB)
    return [
        (_get_directory("CLAUDE_CONFIG_DIR", home / ".claude") / "projects", "*/**/*.jsonl"),
        (_get_directory("CODEX_HOME", home / ".codex") / "sessions", "**/rollout-*.jsonl*"),
        (database_path.parent, database_path.name),
        (_get_directory("PI_CODING_AGENT_SESSION_DIR", pi_directory), "**/*.jsonl"),
        (gemini_directory, "*/chats/**/*.json*"),
        (get_dsh_home() / "sessions", f"*/*/{LOG_FILE_GLOB}"),
    ]


def find_installed_logs() -> list[LogSource]:
    """Return the logs of all supported clients, including their sub-agents', newest first."""
    paths = (
        path
        for directory, pattern in get_log_locations()
        for path in directory.glob(pattern)
        if _has_log_suffix(path) or path.name == pattern or path.match(_DATABASE_GLOB)
    )
    return _list_sources(paths)


def find_logs(name: str) -> list[LogSource] | None:
    """Return the possible conversations in the directory or OpenCode database `name`, newest first.

    Return None if `name` is neither. A directory is searched recursively, without hidden entries
    and `node_modules`. Its JSON files are included whether or not they are conversations.
    """
    path = Path(name)
    with suppress(OSError):  # `read_document` reports it
        if path.is_dir():
            return _list_sources(_walk_directory(path))
        if opencode_database.is_database(path):
            return _list_sources([path])
    return None


def _get_directory(variable_name: str, default: Path) -> Path:
    configured = os.environ.get(variable_name, "").strip()
    return Path(os.path.expanduser(configured)) if configured else default  # noqa: PTH111


def _has_log_suffix(path: Path) -> bool:
    suffix = path.suffix.lower()
    inner_suffix = Path(path.stem).suffix.lower() if suffix in _COMPRESSION_SUFFIXES else suffix
    return inner_suffix in _FORMAT_SUFFIXES


def _walk_directory(root: Path) -> Iterator[Path]:
    for directory, directory_names, file_names in os.walk(root):
        directory_names[:] = [
            name for name in directory_names if not name.startswith(".") and name != "node_modules"
        ]
        paths = (Path(directory, name) for name in file_names if not name.startswith("."))
        yield from (path for path in paths if _has_log_suffix(path) or path.match(_DATABASE_GLOB))


def _list_sources(paths: Iterable[Path]) -> list[LogSource]:
    sources = [source for path in paths for source in _expand_path(path)]
    return sorted(sources, key=lambda source: (-source.modified_time, source.name))


def _expand_path(path: Path) -> list[LogSource]:
    """Return the sessions of a database, or else the file. `read_document` reports any error."""
    try:
        # Gemini CLI copies a resumed `.json` chat to `.jsonl`, and keeps both.
        is_superseded = path.match("session-*.json") and path.with_suffix(".jsonl").exists()
        if is_superseded or not path.is_file():
            return []
        if not _has_log_suffix(path):
            with suppress(InputError):
                prefix = f"{path}{opencode_database.SESSION_SEPARATOR}"
                sessions = opencode_database.list_sessions(path).items()
                return [LogSource(f"{prefix}{key}", time) for key, time in sessions]
        return [LogSource(str(path), path.stat().st_mtime)]
    except OSError:
        return [LogSource(str(path), 0)]
