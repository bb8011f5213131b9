"""Log lines and Prometheus metrics."""

import logging
import time
import traceback
from collections.abc import Callable

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.responses import Response

from ctxladder.core.errors import LadderError
from ctxladder.core.messages import format_span_reference
from ctxladder.core.report import CompactionReport
from ctxladder.core.text import truncate_to_line

DEDUPLICATION_SECONDS = 60
_STEP_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)

logger = logging.getLogger("ctxladder.proxy")


class Metrics:
    def __init__(self, count_cached_conversations: Callable[[], float]) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = self._add_counter("requests", "Requests forwarded.", "api", "outcome")
        self.errors = self._add_counter("refusals", "Errors from the proxy itself.", "status")
        self.retries = self._add_counter("retries", "Requests compacted and resent after an error.")
        self.disconnects = self._add_counter("hangups", "Calls cancelled by a client disconnect.")
        self._compactions = self._add_counter("sleeps", "Compactions.", "cause", "author")
        self._freed_tokens = self._add_counter("freed_tokens", "Tokens removed by compactions.")
        self.requests_in_flight = self._add_gauge("requests_in_flight", "Requests in progress.")
        cache_size = self._add_gauge("warm_conversations", "Conversations in memory.")
        cache_size.set_function(count_cached_conversations)
        self.step_seconds = Histogram(
            "ctxladder_step_seconds",
            "Time in the engine, including any wait for a summary.",
            buckets=_STEP_BUCKETS,
            registry=self._registry,
        )

    def record_compaction(self, session_name: str, report: CompactionReport) -> None:
        """Count and log a compaction."""
        self._compactions.labels(report.cause, report.author or "none").inc()
        self._freed_tokens.inc(max(0, report.tokens_before - report.tokens_after))
        details = [f"{report.tokens_before:,} -> {report.tokens_after:,} tokens"]
        if report.author:
            details.append(f"compacted {format_span_reference(*report.folded)} by {report.author}")
        if report.shortened:
            details.append(f"shortened {len(report.shortened)}")
        if report.waited >= 0.05:
            details.append(f"waited {report.waited:.1f} s")
        logger.info("compaction in %s (%s): %s", session_name, report.cause, ", ".join(details))

    def build_response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"ctxladder_{name}", description, labels, registry=self._registry)

    def _add_gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"ctxladder_{name}", description, registry=self._registry)


class DuplicateFilter(logging.Filter):
    """Logs each message once per interval, since the engine repeats a notice for every session."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_messages: set[str] = set()
        self._interval_start = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if time.monotonic() > self._interval_start + DEDUPLICATION_SECONDS:
            self._logged_messages, self._interval_start = set(), time.monotonic()
        is_new = record.getMessage() not in self._logged_messages
        self._logged_messages.add(record.getMessage())
        return is_new


def log_failure(consequence: str, error: Exception) -> None:
    """Log `error`. Only a `LadderError` is quoted: another's message may contain a credential."""
    if isinstance(error, LadderError):
        cause = truncate_to_line(str(error), 300)
    else:
        *_, (frame, line_number) = traceback.walk_tb(error.__traceback__)
        cause = f"{type(error).__name__} in {frame.f_globals['__name__']}, line {line_number}"
    logger.error("the engine failed, so %s: %s", consequence, cause)
