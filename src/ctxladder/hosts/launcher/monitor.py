"""The launcher's hooks into the proxy: the client's window, and the record of the run."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ctxladder.api.host import Summarizer, SummaryCall
from ctxladder.core.errors import InputError, LadderError
from ctxladder.core.report import CompactionReport
from ctxladder.core.settings import Settings
from ctxladder.formats.json_values import Json
from ctxladder.formats.models import get_context_window, resolve_prices
from ctxladder.formats.request import read_cache_options
from ctxladder.hosts.launcher.client import Client
from ctxladder.hosts.launcher.costs import CostLedger, StepRecord, parse_usage
from ctxladder.hosts.proxy.conversations import CompletedStep
from ctxladder.hosts.proxy.hooks import ProxyHooks
from ctxladder.hosts.proxy.upstream import RequestTemplate


class RunMonitor(ProxyHooks, logging.Handler):
    """Collects the compactions, costs and warnings of one run."""

    def __init__(self, client: Client, settings: Settings) -> None:
        logging.Handler.__init__(self, logging.WARNING)
        self.ledger = CostLedger()
        self.compactions: list[CompactionReport] = []
        self.warnings: dict[str, None] = {}  # an ordered set
        self.reported_windows: dict[str, int] = {}  # by model, from the client's plugin
        self.proxied_models: set[str] = set()  # of the requests that the plugin redirected
        self._client = client
        self._settings = settings
        self._thresholds: dict[str, int] = {}  # by model

    @property
    def request_count(self) -> int:
        return sum(map(len, self.ledger.steps_by_session.values()))

    def list_bypassing_models(self) -> list[str]:
        """Return the models that the client's plugin announced, and that sent no request."""
        return sorted(self.reported_windows.keys() - self.proxied_models)

    def emit(self, record: logging.LogRecord) -> None:
        self.warnings[record.getMessage()] = None

    def choose_window(self, model: str, listed_tokens: int, template: RequestTemplate) -> int:
        """Return the client's window, or the provider's if that is smaller."""
        headers = {name.decode(): value.decode("latin-1") for name, value in template.headers}
        window = self._client.get_window(model, headers, self.reported_windows.get(model, 0))
        self._thresholds[model] = window.threshold_tokens
        candidates = window.window_tokens, listed_tokens or get_context_window(model)
        return min(filter(None, candidates), default=0)

    def wrap_summarizer(self, summarizer: Summarizer) -> Summarizer:
        return _ObservedSummarizer(summarizer, self._record_summary)

    def observe_step(self, step: CompletedStep) -> Callable[[Json], None]:
        result, model = step.result, str(step.result.body.get("model", ""))
        reports: list[CompactionReport] = []
        with suppress(LadderError):  # the step has reported a failure of the archive
            reports = step.session.list_compactions()
        self.compactions += filter(None, [result.sleep])
        cache = read_cache_options(result.body, result.body["messages"][-2:])
        message_tokens = result.round_tokens + (
            result.checkpoint.tokens if result.checkpoint else 0
        )
        record = StepRecord(
            resolve_prices(self._settings, model, cache),
            removed_tokens=sum(max(0, r.tokens_before - r.tokens_after) for r in reports),
            fixed_tokens=max(
                0, result.tokens - round(message_tokens * result.calculator.calibration.scale)
            ),
            threshold_tokens=self._get_threshold(model),
            is_compacted=bool(result.sleep),
        )
        self.ledger.steps_by_session.setdefault((step.session_name, model), []).append(record)
        return partial(_record_usage, record)

    def _get_threshold(self, model: str) -> int:
        """With the `window` setting, `choose_window` is not called."""
        if model in self._thresholds:
            return self._thresholds[model]
        reported_tokens = self.reported_windows.get(model, 0)
        return self._client.get_window(model, {}, reported_tokens).threshold_tokens

    def _record_summary(self, call: SummaryCall, future: Future[Any]) -> None:
        if future.cancelled() or future.exception():
            return
        match future.result():
            case {"usage": dict(usage)}:
                cache = read_cache_options(call.body, call.body["messages"])
                prices = resolve_prices(self._settings, str(call.body.get("model", "")), cache)
                with suppress(InputError):
                    self.ledger.summary_calls.append((prices, parse_usage(usage)))


@dataclass(frozen=True)
class _ObservedSummarizer:
    summarizer: Summarizer
    on_done: Callable[[SummaryCall, Future[Any]], None]

    def submit_request(self, call: SummaryCall) -> Future[Any]:
        future = self.summarizer.submit_request(call)
        future.add_done_callback(partial(self.on_done, call))
        return future


def _record_usage(record: StepRecord, usage: Json) -> None:
    record.usage = parse_usage(usage)
