"""Read a command's input file, and open a ladder, a session or a replay.

This module imports the engine, so commands import it inside their functions to keep `--help` fast.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ctxladder.api.ladder import Ladder
from ctxladder.api.session import Session
from ctxladder.cli.warning import warn
from ctxladder.core.errors import InputError
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.formats.files import Document, format_json_line, read_document
from ctxladder.formats.models import get_context_window, make_missing_window_error

if TYPE_CHECKING:
    from ctxladder.replay.replayer import ReplayResult


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


def read_input(path: str) -> Document:
    """Read the conversation at `path` ("-" for stdin), and print any parser warning to stderr."""
    document = read_document(path)
    if document.warning:
        warn(f"{document.name}: {document.warning}")
    return document


def open_ladder(
    settings: dict[str, Any], model: object, summarizer: Callable[..., Any] | None, quiet: bool
) -> Ladder:
    """Return a Ladder for `model` that logs to stderr, unless `quiet` is set.

    Raises:
        SettingsError: Neither the window nor an absolute limit is known. Unlike a long-running
            host, a command cannot learn the window from a later overflow error.
    """
    logging.getLogger("ctxladder").handlers = [logging.NullHandler() if quiet else _StderrHandler()]
    model_name = str(model or "")
    ladder = Ladder(model=model_name, summarizer=summarizer, **settings)
    resolved_settings = ladder.settings
    has_limit = resolved_settings.mode == "absolute" and resolved_settings.context_limit
    if resolved_settings.enabled and not (
        resolved_settings.window or has_limit or get_context_window(model_name)
    ):
        raise make_missing_window_error(model_name)
    return ladder


@contextmanager
def open_archive(settings: dict[str, Any]) -> Iterator[Ladder]:
    """Yield a Ladder whose archive exists. A wrong location must not give an empty result."""
    with Ladder(**settings) as ladder:
        if problem := describe_missing_archive(ladder):
            raise InputError(problem)
        yield ladder


def describe_missing_archive(ladder: Ladder) -> str:
    """Return why `ladder` has no archive to read, or "" if it has one."""
    if not ladder.settings.archive_recall:
        return "there is no archive while `archive_recall` is off"
    return "" if ladder.store.exists else f"there is no archive at {ladder.store.location}"


def require_session(ladder: Ladder, name: str) -> None:
    """Raise `InputError` if there is no such session. A typo must not give an empty result."""
    if ladder.store.count_messages(replace_lone_surrogates(name)) is None:
        raise InputError(f"the archive has no session {name!r}; see `ctxladder sessions`")


@contextmanager
def open_session(name: str, settings: dict[str, Any]) -> Iterator[Session]:
    """Yield the archived session `name`, or raise `InputError`."""
    with open_archive(settings) as ladder:
        require_session(ladder, name)
        yield ladder.session(name)


@contextmanager
def open_replay(
    document: Document,
    settings: dict[str, Any],
    model: str | None = None,
    summarizer: Callable[..., Any] | None = None,
    session_name: str | None = None,
    log_path: str | None = None,
) -> Iterator[tuple["ReplayResult", Session]]:
    """Replay all of `document`, and yield the result with its session still open.

    Args:
        document: The conversation.
        settings: Keyword arguments for `Ladder`.
        model: Overrides the document's model.
        summarizer: Writes the summaries. Without one, tiers are extracted.
        session_name: The session in the user's archive. Without one, the archive is temporary.
        log_path: The file to which each request is written, or "-" for stdout.
    """
    import tempfile

    from ctxladder.cli.output import track_replay_progress
    from ctxladder.replay.recording import read_recording
    from ctxladder.replay.replayer import Replayer, SummaryRecorder

    body = document.body | ({"model": model} if model else {})
    with document.prefix_errors_with_name():
        replayer = Replayer(read_recording(body))
    recorder = SummaryRecorder(summarizer) if summarizer else None
    with ExitStack() as stack:
        if not session_name:
            temp_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="ctxladder-"))
            settings = settings | {"archive_directory": temp_directory, "archive_url": ""}
        ladder = stack.enter_context(open_ladder(settings, body.get("model"), recorder, quiet=True))
        session = ladder.session(session_name or "replay")
        log_file = stack.enter_context(_open_log(log_path, document.name)) if log_path else None
        for requests in track_replay_progress(replayer.run_steps(session, recorder), len(replayer)):
            if log_file:
                log_file.writelines(format_json_line(request) + "\n" for request in requests)
        replayer.archive_remaining_messages(session)
        yield replayer.result, session


@contextmanager
def _open_log(log_path: str, input_path: str) -> Iterator[IO[str]]:
    """Open `log_path` for writing: stdout for "-", and with gzip for a name that ends in ".gz".

    Raises:
        InputError: `log_path` and `input_path` are the same file.
    """
    import gzip

    if log_path == "-":
        yield sys.stdout
        return
    path = Path(log_path)
    if path.exists() and Path(input_path).exists() and path.samefile(input_path):
        raise InputError(f"--requests {log_path} would overwrite the conversation")
    open_file: Callable[..., IO[str]] = gzip.open if log_path.endswith(".gz") else open
    with open_file(log_path, "wt", encoding="utf-8") as log_file:
        yield log_file
