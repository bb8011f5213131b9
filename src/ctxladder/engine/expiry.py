"""Deleting the sessions that have not been used for `archive_retention_days`."""

import logging
import threading
import time

from ctxladder.archive.base import Archive
from ctxladder.core.errors import ArchiveError
from ctxladder.engine.deletion import expire_sessions

SECONDS_PER_DAY = 86_400
SWEEP_INTERVAL_SECONDS = 3600
logger = logging.getLogger("ctxladder")


class RetentionSweeper:
    """Sweeps when the retention period is set or changed, and then in a background thread."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._retention_days = 0
        self._is_closed = threading.Event()
        self._thread: threading.Thread | None = None

    def set_retention(self, retention_days: int, in_background: bool = False) -> None:
        """0 keeps every session. Unless `in_background`, the first sweep ends before it returns."""
        if retention_days == self._retention_days:
            return
        self.close()
        self._retention_days = retention_days
        if not retention_days:
            return
        self._is_closed.clear()
        if not in_background:
            self._sweep_archive()
        self._thread = threading.Thread(
            target=self._run_sweeps, args=(in_background,), name="ctxladder-retention", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Cancel a sweep in progress, and wait for its current transaction."""
        self._is_closed.set()
        if self._thread:
            self._thread.join()

    def _run_sweeps(self, is_due: bool) -> None:
        while is_due or not self._is_closed.wait(SWEEP_INTERVAL_SECONDS):
            self._sweep_archive()
            is_due = False

    def _sweep_archive(self) -> None:
        try:
            if self._archive.exists:
                cutoff_time = time.time() - self._retention_days * SECONDS_PER_DAY
                expire_sessions(self._archive, cutoff_time, self._is_closed.is_set)
        except ArchiveError as error:
            logger.warning("archive_retention_days could not be applied: %s", error)
