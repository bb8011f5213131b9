"""The archives that dsh's sessions use, and the removal of sessions that dsh has deleted."""

import glob
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ctxladder.api.host import SessionStore
from ctxladder.core.errors import ArchiveError
from ctxladder.core.settings import Settings

LOG_DIRECTORY_KEY = "log-directory"  # the kind of host key that locates a session's dsh log
LOCK_TIMEOUT_SECONDS = 3  # below the bundle's call timeout, so that it receives the lock error


class StoreRegistry:
    """One `SessionStore` for each archive path."""

    def __init__(self) -> None:
        self._stores: dict[Path | None, SessionStore] = {}
        self._stores_by_arguments: dict[tuple[Settings, str], SessionStore] = {}

    def get_store(self, settings: Settings, working_directory: str) -> SessionStore:
        """Return the store for `settings`. A relative directory gives each project its own."""
        if not (store := self._stores_by_arguments.get((settings, working_directory))):
            store = SessionStore(settings, working_directory, LOCK_TIMEOUT_SECONDS)
            store = self._stores.setdefault(store.path, store)
            self._stores_by_arguments[settings, working_directory] = store
        store.apply_retention(settings, in_background=True)
        return store

    def stop_retention(self) -> None:
        """Call it when the settings change. `get_store` resumes it for the stores still in use."""
        for store in self._stores.values():
            store.apply_retention(Settings(archive_retention_days=0))

    def list_stores(self) -> list[SessionStore]:
        return list(self._stores.values())


def find_write_error(path: Path) -> str:
    """Return why the archive file `path` cannot be written, or "". It creates nothing."""
    try:
        with suppress(FileNotFoundError):
            path.stat()  # raises for a parent that is a file, and for an invalid name
            if not os.access(path, os.W_OK):
                return "the file is read-only"
        ancestor = next(parent for parent in path.parents if os.path.lexists(parent))
        # Permission bits do not apply to root, nor show a file system that takes no new files.
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        return error.strerror or str(error)
    except ValueError as error:
        return str(error)
    return ""


def sweep_deleted_sessions(stores: Iterable[SessionStore], sessions_directory: Path) -> None:
    """Delete the sessions whose logs have left `sessions_directory`. dsh has no deletion event."""
    for store in stores:
        with suppress(ArchiveError, OSError):  # the next step reports the error
            directories_by_id = store.list_host_keys(LOG_DIRECTORY_KEY) if store.exists else {}
            if deleted_ids := [
                session_id
                for session_id, directories in directories_by_id.items()
                if all(_is_log_deleted(Path(each), sessions_directory) for each in directories)
            ]:
                store.delete_sessions(deleted_ids)


def _is_log_deleted(log_directory: Path, sessions_directory: Path) -> bool:
    """Return False for a log that was moved, or is in another dsh home, which may be unmounted."""
    return (
        log_directory.is_relative_to(sessions_directory)
        and not log_directory.exists()
        and not any(sessions_directory.glob(f"*/{glob.escape(log_directory.name)}"))
    )
