"""Sharing a session's summary through the archive, so that only one process requests it.

That process holds a lease, which it renews until the call ends. If it dies, the lease expires and
another process requests the summary again. If the archive fails, a summary is just not shared.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property

from ctxladder.archive.base import Archive, SessionRecord, StoredSummary
from ctxladder.core.errors import ArchiveError
from ctxladder.core.redaction import redact_tier
from ctxladder.core.view import Tier
from ctxladder.engine.redactor import load_fingerprints

LEASE_SECONDS = 10.0
RENEWAL_INTERVAL_SECONDS = 2.0
POLL_INTERVAL_SECONDS = 0.05


class _PeriodicRunner:
    """Calls each callback until it returns False. Its one thread exists while there are any."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._callbacks: list[Callable[[], bool]] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add_callback(self, callback: Callable[[], bool]) -> None:
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._callbacks = []  # those of a parent process
                self._thread = threading.Thread(
                    target=self._run_callbacks, name="ctxladder-lease", daemon=True
                )
                self._thread.start()
            self._callbacks.append(callback)

    def _run_callbacks(self) -> None:
        while True:
            time.sleep(self._interval_seconds)
            with self._lock:
                callbacks, self._callbacks = self._callbacks, []
                if not callbacks:
                    self._thread = None
                    return
            callbacks = [callback for callback in callbacks if callback()]
            with self._lock:
                self._callbacks += callbacks


_renewal_runner = _PeriodicRunner(RENEWAL_INTERVAL_SECONDS)
_poll_runner = _PeriodicRunner(POLL_INTERVAL_SECONDS)


class SummaryLease:
    """This process's claim on a summary."""

    def __init__(self, archive: Archive, session: SessionRecord, summary: StoredSummary) -> None:
        self._archive = archive
        self._session = session
        self._summary = summary
        self._token = summary.token
        self._is_released = False

    def acquire(self, previous_token: bytes | None) -> bool:
        """Return False if another process came first, or text has been deleted meanwhile."""
        return self._archive.claim_summary(
            self._session, self._summary, previous_token, LEASE_SECONDS
        )

    def renew_until(self, deadline: float) -> None:
        """Keep the lease until it is released, or until `deadline` on the monotonic clock."""

        def renew_lease() -> bool:
            if self._is_released or not self._archive.is_open or time.monotonic() > deadline:
                return False
            with suppress(ArchiveError):
                self._archive.renew_summary_lease(self._session.id, self._token, LEASE_SECONDS)
            return True

        _renewal_runner.add_callback(renew_lease)

    def release(self, tier: Tier | None, is_failure: bool) -> None:
        """Store the result. Without `tier` or `is_failure`, another process may take over."""
        archive, session = self._archive, self._session
        self._is_released = True
        if not archive.is_open:  # a thread that outlives its session must not reopen it
            return
        with suppress(ArchiveError), archive.create_transaction(session_id=session.id):
            if tier or is_failure:
                # The transaction excludes deletions, so no text is forgotten after this read.
                tier = tier and redact_tier(tier, load_fingerprints(archive, session))
                archive.save_summary_result(session.id, self._token, tier)
            else:
                archive.renew_summary_lease(session.id, self._token, -LEASE_SECONDS)


class RemoteSummaryTask:
    """A summary that another process has requested. It has the interface of `SummaryTask`."""

    focus = ""

    def __init__(self, archive: Archive, session_id: int, stored: StoredSummary) -> None:
        self.start, self.cut = stored.start, stored.cut
        self.tier: Tier | None = None
        self.failure_reason = ""
        self.is_done = False  # without a tier or a failure reason, it was abandoned
        self._archive = archive
        self._session_id = session_id
        self._token = stored.token
        self._lock = threading.Lock()
        self._completion: Future[None] = Future()

    @cached_property
    def completion(self) -> Future[None]:
        """Done when the summary is. The archive is polled only once a caller has asked for this."""
        _poll_runner.add_callback(self._poll_archive)
        return self._completion

    def update_state(self, stored: StoredSummary | None) -> None:
        """Apply the session's current row, which may describe another summary or none."""
        if self.is_done:
            return
        state = stored.state if stored and stored.token == self._token else "abandoned"
        if state == "finished":
            self.finish(self._archive.load_summary_tier(self._session_id, self._token))
        elif state != "pending":
            self.finish(None, "the call failed in another process" if state == "failed" else "")

    def time_out(self, waited_seconds: float) -> None:
        """Stop following the summary, unless it has finished."""
        self.finish(None, f"no reply after waiting {waited_seconds:g} s")

    def finish(self, tier: Tier | None, failure_reason: str = "") -> None:
        with self._lock:
            if not self.is_done:
                self.tier, self.failure_reason, self.is_done = tier, failure_reason, True
                self._completion.set_result(None)

    def _poll_archive(self) -> bool:
        try:
            if not self.is_done:
                is_open = self._archive.is_open
                self.update_state(self._archive.load_summary(self._session_id) if is_open else None)
        except ArchiveError:
            self.finish(None)  # the step starts again, and reports the error
        return not self.is_done
