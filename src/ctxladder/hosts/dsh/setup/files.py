"""Atomic updates and locking for files that a running dsh may be reading."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ctxladder.core.errors import InputError, LadderError

LOCK_TIMEOUT_SECONDS = 10


def read_text(path: Path) -> str:
    """Return the text of `path` with its line endings preserved, or "" if it does not exist.

    Raise `InputError` if the file is not UTF-8.
    """
    try:
        return path.read_bytes().decode()
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8, so dsh cannot read it; save it as UTF-8") from None


def write_text(path: Path, text: str) -> None:
    """Replace the content of `path` atomically, or delete the file if `text` is empty.

    A write follows symlinks and preserves the file mode.
    """
    if text == read_text(path):
        return
    if not text:
        path.unlink()
        return
    target_path = path.resolve()
    with _create_temporary_sibling(target_path) as temporary_directory:
        new_path = temporary_directory / "new"
        new_path.touch(mode=0o600)
        new_path.write_bytes(text.encode())
        if target_path.exists():
            shutil.copymode(target_path, new_path)
        new_path.replace(target_path)


def find_changed_files(directory: Path, expected_files: Mapping[str, bytes]) -> list[str]:
    """Return the relative paths in `expected_files` that are missing or differ in `directory`."""
    return [
        name
        for name, content in expected_files.items()
        if not (directory / name).is_file() or (directory / name).read_bytes() != content
    ]


def replace_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace `directory` with one that contains `files`, unless they are already up to date.

    The whole directory is renamed into position, so old and new files never mix. If the rename
    fails, the old directory is restored.
    """
    if not find_changed_files(directory, files) and not directory.is_symlink():
        return
    with _create_temporary_sibling(directory) as temporary_directory:
        new_directory, old_directory = temporary_directory / "new", temporary_directory / "old"
        for name, content in files.items():
            (new_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (new_directory / name).write_bytes(content)
        try:
            with suppress(FileNotFoundError):
                directory.rename(old_directory)
            new_directory.rename(directory)
        finally:
            if os.path.lexists(old_directory) and not directory.exists():
                old_directory.rename(directory)


def remove_directory(directory: Path) -> None:
    """Delete `directory` recursively, if it exists. For a symlink, delete only the link."""
    if os.path.lexists(directory):
        with _create_temporary_sibling(directory) as temporary_directory:
            directory.rename(temporary_directory / "old")


def remove_directory_if_empty(directory: Path) -> None:
    """Delete `directory` if it exists and is empty. Ignore errors."""
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold the lock that dsh uses to edit a profile: `<path>.lock`, containing the owner's PID.

    Raise `LadderError` if the lock is not acquired within `LOCK_TIMEOUT_SECONDS`.
    """
    lock_path = path.with_name(f"{path.name}.lock")
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        with suppress(FileExistsError), lock_path.open("xb") as file:
            file.write(b"%d\n" % os.getpid())
            break
        if time.monotonic() >= deadline:
            raise LadderError(
                f"{path.name} is locked by another process; if none is running, delete {lock_path}"
            )
        time.sleep(0.05)
    try:
        yield
    finally:
        lock_path.unlink(missing_ok=True)


@contextmanager
def _create_temporary_sibling(path: Path) -> Iterator[Path]:
    """Yield a temporary directory next to `path`, so that renames stay on one file system."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".ctxladder-", dir=path.parent) as temporary_directory:
        yield Path(temporary_directory)
