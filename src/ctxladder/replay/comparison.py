"""Run every policy on every conversation, in worker processes and without calling a model.

A policy is either a mode of the engine or a baseline. A trial is one policy on one conversation.
"""

import logging
import multiprocessing
import os
import signal
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from ctxladder.api.host import SessionIdentity, SessionStore, create_pricing
from ctxladder.api.summarizers import FunctionSummarizer
from ctxladder.core.budget import MIN_SUMMARY_TOKENS
from ctxladder.core.economy import Pricing
from ctxladder.core.errors import InputError, LadderError
from ctxladder.core.prices import format_prices_setting
from ctxladder.core.settings import load_settings
from ctxladder.formats.json_values import dump_json
from ctxladder.replay.baselines import (
    DshStockPolicy,
    generate_stub_summary,
    replay_full_history,
    replay_sliding_window,
)
from ctxladder.replay.config import ModelConfig
from ctxladder.replay.metrics import PolicyEvaluator, PolicyMetrics, ReuseIndex
from ctxladder.replay.recording import Recording
from ctxladder.replay.replayer import Replayer, ReplayResult, StepRequests, SummaryRecorder

AS_RECORDED = "as recorded"
FULL_HISTORY = "full history"
SLIDING_WINDOW = "sliding window"
DSH_STOCK = "dsh stock"
BASELINE_LABELS = FULL_HISTORY, SLIDING_WINDOW, DSH_STOCK
MAX_SUMMARY_TOKENS = 2500
MAX_WORKERS = 8

# Takes the total step count. The context manager yields a callback for the completed step count.
ProgressFactory = Callable[[int], AbstractContextManager[Callable[[int], object]]]

_worker_step_counter: Any = None  # in a worker process: the shared count of completed steps


@dataclass(frozen=True)
class PolicyResult:
    """The results of one policy. Each list has one entry per conversation."""

    label: str
    windows: list[int]
    settings: Mapping[str, object] | None  # None for a baseline
    metrics: list[PolicyMetrics]
    replays: list[ReplayResult]  # for a baseline, these contain no requests

    @property
    def total_cost(self) -> float:
        """The cost of all conversations, in dollars."""
        return sum(cost for metrics in self.metrics for cost in metrics.step_costs)

    @property
    def peak_tokens(self) -> int:
        """The size of the largest agent request."""
        return max(max(metrics.request_tokens) for metrics in self.metrics)

    @property
    def overflow_count(self) -> int:
        """The number of requests that exceed the window, which a provider would reject."""
        if self.label == AS_RECORDED:
            return 0
        return sum(
            tokens > window
            for metrics, window in zip(self.metrics, self.windows, strict=True)
            for tokens in metrics.request_tokens
        )

    @property
    def counts(self) -> Counter[str]:
        """`PolicyMetrics.counts`, summed over the conversations."""
        return sum((metrics.counts for metrics in self.metrics), Counter())

    @property
    def compaction_count(self) -> int:
        """The engine's own count; for a baseline, the requests that do not extend the last one."""
        if self.settings:
            return sum(len(replay.compactions) for replay in self.replays)
        return self.counts["rewrites"]

    def compute_retention(self, *kinds: str) -> float | None:
        """Return the fraction of reused items that were in view, or None if none was reused.

        `kinds` selects the items: "names", "lines" or both. It is unknown for recorded requests.
        """
        if self.label == AS_RECORDED:
            return None
        counts = self.counts
        reused_count = sum(counts[kind] for kind in kinds)
        in_view_count = sum(counts[f"{kind} in view"] for kind in kinds)
        return in_view_count / reused_count if reused_count else None


@dataclass(frozen=True)
class Comparison:
    """The results of all policies. Each sequence has one entry per conversation."""

    configs: Sequence[ModelConfig]
    file_names: Sequence[str]
    recordings: Sequence[Recording]
    results: dict[str, PolicyResult]  # by policy label
    errors: dict[str, str]  # the first error of each policy that failed, by label

    @property
    def configs_by_model(self) -> dict[str, ModelConfig]:
        """The distinct configs, by model name."""
        return {config.model: config for config in self.configs}

    @property
    def base_config(self) -> ModelConfig:
        """The config from which the modes' settings and the reuse distance are derived."""
        return _select_base_config(self.configs)

    @property
    def reference_result(self) -> PolicyResult:
        """What the clients' logs record, or else the full history."""
        return self.results.get(AS_RECORDED) or self.results[FULL_HISTORY]

    @property
    def mode_results(self) -> list[PolicyResult]:
        """The results of the engine's modes, without the baselines."""
        return [result for result in self.results.values() if result.settings]


def compare_policies(
    configs: Sequence[ModelConfig],
    file_names: Sequence[str],
    recordings: Sequence[Recording],
    open_progress: ProgressFactory,
) -> Comparison:
    """Run every policy on each of `recordings`, using the config at the same index.

    A policy that fails on any conversation is listed in `errors` instead of `results`.

    Raises:
        InputError: Every mode of the engine failed.
    """
    base_config, windows = _select_base_config(configs), [config.window for config in configs]
    policies = {**base_config.build_mode_settings(), **dict.fromkeys(BASELINE_LABELS)}
    conversations = [
        (config, recording, ReuseIndex(recording, base_config.reuse_distance_tokens))
        for config, recording in zip(configs, recordings, strict=True)
    ]
    trials = [
        _Trial(label, settings, *conversation)
        for label, settings in policies.items()
        for conversation in conversations
    ]
    trial_results, results, errors = iter(_run_trials(trials, open_progress)), {}, {}
    for label, settings in policies.items():
        file_results = [(name, next(trial_results)) for name in file_names]
        if messages := [f"{name}: {result.error}" for name, result in file_results if result.error]:
            errors[label] = messages[0]
        else:
            metrics = [result.metrics for _, result in file_results]
            replays = [result.replay for _, result in file_results]
            results[label] = PolicyResult(label, windows, settings, metrics, replays)
    if any(recording.recorded.usages for recording in recordings):
        recorded_metrics = [
            _measure_recorded_requests(*conversation) or full_metrics
            for conversation, full_metrics in zip(
                conversations, results[FULL_HISTORY].metrics, strict=True
            )
        ]
        recorded = replace(results[FULL_HISTORY], label=AS_RECORDED, metrics=recorded_metrics)
        results = {AS_RECORDED: recorded, **results}
    comparison = Comparison(configs, file_names, recordings, results, errors)
    if not comparison.mode_results:
        raise InputError(errors["ladder"])
    return comparison


def _measure_recorded_requests(
    config: ModelConfig, recording: Recording, reuse_index: ReuseIndex
) -> PolicyMetrics | None:
    if not recording.recorded.usages:
        return None
    evaluator = PolicyEvaluator(recording, reuse_index, config.prices_by_model)
    return evaluator.measure_recorded_requests(config.prices)


def _select_base_config(configs: Sequence[ModelConfig]) -> ModelConfig:
    """Return the config with the smallest window, because a limit that fits it fits them all."""
    return min(configs, key=lambda config: config.window)


@dataclass(frozen=True)
class _TrialResult:
    metrics: PolicyMetrics
    replay: ReplayResult
    error: str = ""  # empty on success


@dataclass(frozen=True)
class _Trial:
    """One policy on one conversation."""

    label: str
    settings: Mapping[str, object] | None  # None for a baseline
    config: ModelConfig
    recording: Recording
    reuse_index: ReuseIndex

    def measure_policy(self) -> _TrialResult:
        """Run the policy in a worker, and return its metrics or the message of its LadderError."""
        config, replayer = self.config, Replayer(self.recording)
        steps, pricing = self._run_baseline(), Pricing(config.prices, config.prices)
        evaluator = PolicyEvaluator(self.recording, self.reuse_index, config.prices_by_model)
        if self.settings:
            settings = {**config.overrides, **self.settings}
            steps = self._run_engine(replayer, evaluator, settings)
            pricing = create_pricing(
                config.settings, config.model, config.prices, has_summarizer=True
            )
        try:
            metrics = evaluator.measure_steps(_count_completed_steps(steps), pricing)
        except LadderError as error:
            return _TrialResult(PolicyMetrics(), replayer.result, str(error))
        return _TrialResult(metrics, replayer.result)

    def _run_baseline(self) -> StepRequests:
        if self.label == DSH_STOCK:
            policy = DshStockPolicy.from_window(self.config.window)
            return policy.run_steps(self.recording, _simulate_summary)
        if self.label == SLIDING_WINDOW:
            return replay_sliding_window(self.recording, self.config.window)
        return replay_full_history(self.recording)

    def _run_engine(
        self, replayer: Replayer, evaluator: PolicyEvaluator, settings: dict[str, Any]
    ) -> StepRequests:
        config, recorder = self.config, SummaryRecorder(_simulate_summary)
        settings |= {"enabled": True, "auto": True, "window": config.window}
        settings["prices"] = format_prices_setting(config.prices)
        settings["cache_lifetime_seconds"] = int(config.prices.cache_lifetime_seconds)
        resolved_settings = load_settings(settings, os.environ)
        # Such a store is in memory. The session still has its own `archive_recall`.
        store = SessionStore(structs.replace(resolved_settings, archive_recall=False))
        summarizer = FunctionSummarizer(recorder, store.runner)
        identity = SessionIdentity("compare")
        session = store.create_session(identity, resolved_settings, summarizer=summarizer)
        with closing(store), closing(session):
            yield from replayer.run_steps(session, recorder, lambda: evaluator.last_request_tokens)


def _simulate_summary(**body: Any) -> str:
    """Return a stub summary about a tenth the size of the prompt, up to MAX_SUMMARY_TOKENS."""
    target_tokens = len(dump_json(body["messages"])) // 40  # at 4 characters per token
    token_limit = min(MAX_SUMMARY_TOKENS, max(MIN_SUMMARY_TOKENS, target_tokens))
    return generate_stub_summary(token_limit, **body)


def _run_trials(trials: Sequence[_Trial], open_progress: ProgressFactory) -> list[_TrialResult]:
    """Run `trials` in a process pool, and return their results in the same order.

    `open_progress` is entered after the workers have started, so it can safely start a thread.
    """
    step_counter = multiprocessing.Value("q", 0)
    step_count = sum(len(trial.recording.full_tokens_by_step) for trial in trials)
    worker_count = min(os.cpu_count() or 1, len(trials), MAX_WORKERS)
    with (
        multiprocessing.Pool(worker_count, _initialize_worker, (step_counter,)) as pool,
        open_progress(step_count) as report_progress,
    ):
        async_result = pool.map_async(_Trial.measure_policy, trials, chunksize=1)
        while not async_result.ready():
            async_result.wait(0.1)
            report_progress(step_counter.value)
        return async_result.get()


def _initialize_worker(step_counter: Any) -> None:
    global _worker_step_counter
    _worker_step_counter = step_counter
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process terminates its workers
    logging.getLogger("ctxladder").disabled = True


def _count_completed_steps(steps: StepRequests) -> StepRequests:
    """Yield `steps` unchanged, and increment the shared step counter after each one."""
    for requests in steps:
        yield requests
        with _worker_step_counter.get_lock():
            _worker_step_counter.value += 1
