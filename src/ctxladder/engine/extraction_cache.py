"""A session's extraction state, rebuilt in the background after a restart."""

import threading
from contextlib import suppress

from ctxladder.core.errors import LadderError
from ctxladder.core.extraction.state import ExtractionState
from ctxladder.core.messages import SCAN_BATCH_SIZE
from ctxladder.engine.log import MessageLog
from ctxladder.engine.request import OmissionError

PREFETCH_DELAY_SECONDS = 0.1  # lets the request go out, or a command exit, first
_PREFETCH_LOCK = threading.Lock()  # one prefetch at a time, since they compete with steps


class ExtractionCache:
    """The background thread affects when the state is computed, and never its content."""

    def __init__(self) -> None:
        self._state = ExtractionState()
        self._prefetch_stop_index = 0
        self._is_first_step = True
        self._state_lock, self._stop_event = threading.Lock(), threading.Event()

    def acquire_state(self) -> ExtractionState:
        """Stop the prefetch and return the state, which the caller owns until the next one."""
        self.stop_prefetch()
        return self._state

    def invalidate_from(self, index: int) -> None:
        if index < max(self._prefetch_stop_index, self._state.next_index):
            self.acquire_state().rewind(index)
            self._prefetch_stop_index = 0

    def start_prefetch(self, log: MessageLog, stop_index: int) -> None:
        """Skip the first step, since a session that is used only once would not need the state."""
        is_first_step, self._is_first_step = self._is_first_step, False
        backlog = stop_index - max(self._prefetch_stop_index, self._state.next_index)
        if not is_first_step and backlog > SCAN_BATCH_SIZE:
            self.stop_prefetch()
            self._stop_event, self._prefetch_stop_index = threading.Event(), stop_index
            arguments = log.copy_prefix(stop_index), self._stop_event
            threading.Thread(
                target=self._prefetch, args=arguments, name="ctxladder-extraction", daemon=True
            ).start()

    def stop_prefetch(self) -> None:
        self._stop_event.set()
        with self._state_lock:
            pass  # the current batch has finished

    def _prefetch(self, log: MessageLog, stop_event: threading.Event) -> None:
        """Errors are ignored here; the next compaction gets and reports the same error."""
        stop_event.wait(PREFETCH_DELAY_SECONDS)
        with _PREFETCH_LOCK, self._state_lock, suppress(LadderError, OmissionError):
            while not stop_event.is_set() and self._state.next_index < len(log):
                self._state.read_up_to(log, min(self._state.next_index + SCAN_BATCH_SIZE, len(log)))
