"""One dsh session: its event log, and the engine's session that plans for it."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from anyio.to_thread import run_sync

from ctxladder.api.host import (
    HostSession,
    OmissionError,
    PendingStep,
    SessionIdentity,
    SessionStore,
    StepInput,
    StepOptions,
    StepResult,
    Usage,
    await_future,
)
from ctxladder.core.errors import ArchiveError, InputError
from ctxladder.core.localization import Notice
from ctxladder.core.redaction import redact_text
from ctxladder.core.settings import Settings
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.core.tokens import estimate_tokens
from ctxladder.core.view import Checkpoint, Context, ExternalCompaction, ReplacePrefix, Section
from ctxladder.formats import dsh
from ctxladder.formats.json_values import Json
from ctxladder.hosts.dsh import diff, forks, log_snapshot
from ctxladder.hosts.dsh.diff import Change, Surface
from ctxladder.hosts.dsh.event_log import EventLog, NodeKind, find_deletion_time
from ctxladder.hosts.dsh.rpc import RpcFunction
from ctxladder.hosts.dsh.stores import LOG_DIRECTORY_KEY
from ctxladder.hosts.dsh.summarizer import RpcSummarizer
from ctxladder.hosts.dsh.summary_usage import SummaryUsageLog

OWNER = "dsh"  # dsh has one user


class ResendRequiredError(Exception):
    """The bundle must send the session again from its first event."""


@dataclass(frozen=True)
class PendingPlan:
    """A step that waits for a summary, and the arguments for encoding its plan."""

    step: PendingStep
    surface: Surface
    is_in_turn: bool


class Conversation:
    """Hold `lock` to use it. Create it on the event loop, and call blocking methods in a thread.

    `session` and `settings` are set by `open_session`.
    """

    session: HostSession
    settings: Settings

    def __init__(self, header: Json, call_host: RpcFunction) -> None:
        self.name = replace_lone_surrogates(header["id"])
        self.lock = asyncio.Lock()
        self.log = EventLog(header)
        self.route: Json = {}
        self.pending_updates: deque[Json] = deque()  # from the bundle, and not yet applied
        self.is_automatic = True  # False if its preset disables automatic compaction
        self._summary_usage = SummaryUsageLog(self.name)
        self._header = header
        self._call_host = call_host
        self._loop = asyncio.get_running_loop()
        self._prompt: Json = {}
        self._store: SessionStore | None = None  # of `session`; None if that must be reopened
        self._reconciled_version: tuple[tuple[int, int], str] | None = None
        self._log_directory = self._stored_log_directory = ""
        self._is_prefix_archived = True  # the compacted originals, as far as is known
        self._is_archive_readable = True

    def apply_updates(self, store: SessionStore, stop_seq: int) -> None:
        """Apply the queued events, route and prompt. They must reach `stop_seq`."""
        while self.pending_updates:
            self._apply_update(self.pending_updates.popleft(), store)
        if self.log.next_seq < stop_seq:
            raise ResendRequiredError

    def open_session(self, settings: Settings, store: SessionStore) -> None:
        """Make `session` use `settings` and `store`. Call it after `apply_updates`."""
        if self._store is not store or self.settings != settings:
            self._replace_session(settings, store)
        if self.log.originals:
            with suppress(ArchiveError):  # the step reports it
                self._reconcile_archive(store)
                self._store_log_directory(store)

    def handle_omission(self, error: OmissionError) -> None:
        """Discard the log, because the archive lacks evicted originals and dsh must resend them.

        They then stay in memory until they are archived. No step repairs a message that the
        archive cannot read, so after a read error nothing is evicted again.
        """
        self._is_archive_readable &= not isinstance(error.__cause__, ArchiveError)
        self._is_prefix_archived = False
        self._reset_log()

    def sync_session(self) -> HostSession:
        """Archive all that dsh has logged, and return `session`."""
        if self.log.originals:
            self.session.sync_history(self.log.originals.build_history())
            self._collect_deletions()
        return self.session

    def build_surface(self, incoming: Sequence[Json] = ()) -> Surface:
        return Surface.from_log(self.log, incoming, self._prompt.get("system", ""))

    def build_request(self, surface: Surface) -> Json:
        """Return the request that dsh would send next if nothing had been compacted."""
        route, system_prompt = self.route, self._prompt.get("system", "")
        prompts_accumulate = route.get("promptsAccumulate", False)
        fields = {
            "model": route.get("model"),
            "max_tokens": route.get("maxTokens"),
            "reasoning_effort": route.get("reasoningEffort"),
            "system": surface.render_fixed_prompt(system_prompt, prompts_accumulate),
            "tools": self._prompt.get("tools"),
        }
        history = self.log.originals.build_history(surface.originals)
        messages = history or [{"role": "system", "content": ""}]
        return {name: value for name, value in fields.items() if value} | {"messages": messages}

    def measure_context(self) -> tuple[StepResult, Context]:
        """Measure the next request, including an external compaction that no step has adopted."""
        window_tokens = self.route.get("window") or 0
        options = StepOptions(window_tokens=window_tokens, has_immutable_messages=True)
        step_input = self._build_step_input(self.build_surface(), options)
        result, context = self.session.measure_request(step_input)
        self._collect_deletions()
        node = self.log.find_checkpoint()
        if not node or node.stop <= context.view.cut:
            return result, context
        text = redact_text(dsh.join_block_text(node.blocks), self.log.deletions.fingerprints)
        section = Section("tier 0", text, estimate_tokens(text))
        checkpoint = Checkpoint((section,), (), section.tokens)
        context = context.apply_edits([ReplacePrefix(node.stop, checkpoint)])
        calculator = result.calculator
        token_counts = calculator.count_request_tokens(context), context.round_tokens
        return StepResult({}, *token_counts, calculator, context.view), context

    def begin_step(
        self,
        incoming: Sequence[Json] = (),
        *,
        is_in_turn: bool = True,
        compact: bool = False,
        focus: str = "",
    ) -> Json | PendingPlan:
        """Return the changes to dsh's surface and to its `incoming` messages.

        If the step needs a summary first, pass the returned `PendingPlan` to `wait_for_plan`.
        """
        node = self.log.find_checkpoint()
        options = StepOptions(
            compact=compact,
            focus=focus,
            window_tokens=self.route.get("window") or 0,
            external_compaction=ExternalCompaction(node.stop, node.tiers) if node else None,
            is_sent=is_in_turn,
            include_messages=False,
            has_immutable_messages=True,
        )
        surface = self.build_surface(incoming)
        outcome = self.session.begin_step(self._build_step_input(surface, options))
        return self._convert_outcome(outcome, surface, is_in_turn)

    async def wait_for_plan(self, plan: Json | PendingPlan) -> Json:
        """Finish the step that returned `plan`. It holds no thread while it waits."""
        while isinstance(plan, PendingPlan):
            await await_future(plan.step.future, plan.step.timeout_seconds)
            plan = await run_sync(self._finish_step, plan)
        return plan

    def list_summary_calls(self) -> list[Json]:
        """Return the `model` and `usage` of every summary call that has completed."""
        logged_calls = self.log.summary_calls
        return [*logged_calls, *self._summary_usage.list_unlogged_calls(logged_calls)]

    def cancel_summary(self) -> None:
        if self._store:
            self.session.close()

    def _apply_update(self, update: Json, store: SessionStore) -> None:
        deletion_times_ms = [find_deletion_time(update["events"])]
        for each_store in {store, self._store or store}:
            with suppress(ArchiveError):  # the step reports it
                deletion_times_ms.append(1000 * each_store.get_tombstone_time(self.name))
        self._forget_events_until(max(deletion_times_ms))
        self.route, self._prompt = update["route"], update.get("prompt", self._prompt)
        self.is_automatic = update["auto"]
        self._log_directory = update.get("store") or ""
        may_evict = self._is_prefix_archived and self._is_archive_readable
        if (restore := update.get("restore")) and may_evict and not self.log.next_seq:
            snapshots, events = restore["snapshots"], restore["events"]
            self.log = log_snapshot.restore_log(self.log, snapshots, events) or self.log
        if update["from"] <= self.log.next_seq:
            self.log.apply_events(update["events"], update["until"])
            if may_evict:
                self.log.originals.evict_messages(self.log.compacted_count)

    def _forget_events_until(self, time_ms: float) -> bool:
        """Mark the session as forgotten at `time_ms`. Return whether that reset the log."""
        if is_newer := time_ms > self.log.deletions.session_time_ms:
            self.log.deletions.session_time_ms = time_ms
            self._reset_log()
        return is_newer

    def _reset_log(self) -> None:
        self.log = EventLog(self._header, self.log.deletions)
        self.cancel_summary()
        self._store = None

    def _replace_session(self, settings: Settings, store: SessionStore) -> None:
        if self._store and self.log.originals:
            with suppress(ArchiveError, OmissionError):
                self.measure_context()  # collects the deletions from the previous archive
        self.cancel_summary()
        self.session = store.create_session(SessionIdentity(self.name, OWNER), settings)
        self.settings, self._store, self._reconciled_version = settings, store, None

    def _reconcile_archive(self, store: SessionStore) -> None:
        """Give a new, replaced or restored archive the session's parent, log and deletions."""
        session, log = self.session, self.log
        if self._reconciled_version == (session.get_deletion_version(), log.first_own_id):
            return
        is_new = not store.count_messages(self.name)
        if is_new and log.is_restored:  # finding the parent needs the whole log
            raise OmissionError
        if is_new:
            self._inherit_tombstone(store)
        self._register_parent(store, is_new)
        if is_new:  # before the log is archived, so that forgotten text is never written
            session.restore_deletions((), log.deletions.fingerprints)
        self.sync_session()
        session.restore_deletions(log.list_forgotten_indexes(), log.deletions.fingerprints)
        forks.store_message_ids(store, self.name, log)
        self._summary_usage.load_calls(store)
        self._stored_log_directory = ""
        self._reconciled_version = session.get_deletion_version(), log.first_own_id

    def _inherit_tombstone(self, store: SessionStore) -> None:
        """Forget the inherited messages if the parent was forgotten before it was forked."""
        deleted_at = forks.find_parent_tombstone(store, self.name, self._header, self.log)
        if self._forget_events_until(1000 * deleted_at):
            with suppress(ArchiveError):  # the next checkpoint records it too
                store.add_tombstone(self.name, deleted_at)
            raise ResendRequiredError

    def _register_parent(self, store: SessionStore, is_new: bool) -> None:
        parent = forks.get_header_parent(self._header)
        if is_new and not (parent and store.count_messages(parent)):
            parent = forks.find_parent_by_ids(store, self.name, self.log)
        identity = SessionIdentity(self.name, OWNER, parent)
        try:
            store.register_session(identity)
        except InputError:  # it has another parent by now, as after the first was deleted
            store.register_session(replace(identity, parent=None))
        except ArchiveError:
            self.session.update_identity(identity)  # the step must apply the parent's deletions
            raise

    def _store_log_directory(self, store: SessionStore) -> None:
        """Wait until the directory exists: dsh creates it late, and a sweep would misread that."""
        directory = self._log_directory
        if directory and directory != self._stored_log_directory and Path(directory).exists():
            with suppress(InputError):  # the session has just been forgotten
                store.add_host_key(self.name, LOG_DIRECTORY_KEY, directory)
                self._stored_log_directory = directory

    def _collect_deletions(self) -> None:
        """Copy the session's deletions, as of its last sync, to `log.deletions`."""
        indexes, fingerprints = self.session.list_deletions()
        deletions, seqs = self.log.deletions, self.log.originals.seqs
        deletions.message_seqs.update(seqs[index] for index in indexes if index < len(seqs))
        deletions.fingerprints.update(fingerprints)

    def _build_step_input(self, surface: Surface, options: StepOptions) -> StepInput:
        assert self._store, "`open_session` comes first"
        summarizer = RpcSummarizer(
            lambda method, params: self._call_host(method, params | {"session": self.name}),
            self.route,
            partial(_add_deletions, self._add_logged_deletions(surface), self.session),
            partial(self._summary_usage.record_call, self._store),
            self._loop,
        )
        latest = self.log.usages[-1] if self.log.usages else None
        usage = Usage(latest.prompt_tokens, latest.reply_index) if latest else None
        return StepInput(self.build_request(surface), summarizer, usage, options)

    def _add_logged_deletions(self, surface: Surface) -> Surface:
        indexes, fingerprints = self.log.list_forgotten_indexes(), self.log.deletions.fingerprints
        return replace(surface, forgotten_indexes=set(indexes), fingerprints=set(fingerprints))

    def _finish_step(self, plan: PendingPlan) -> Json | PendingPlan:
        outcome = self.session.finish_step(plan.step)
        return self._convert_outcome(outcome, plan.surface, plan.is_in_turn)

    def _convert_outcome(
        self, outcome: StepResult | PendingStep, surface: Surface, is_in_turn: bool
    ) -> Json | PendingPlan:
        if isinstance(outcome, PendingStep):
            return PendingPlan(outcome, surface, is_in_turn)
        self._is_prefix_archived = outcome.view.cut >= self.log.compacted_count
        return self._encode_plan(surface, outcome, is_in_turn)

    def _encode_plan(self, surface: Surface, result: StepResult, is_in_turn: bool) -> Json:
        self._collect_deletions()
        self.session.record_origin("dsh", replace_lone_surrogates(self._header.get("cwd", "")))
        surface = _add_deletions(self._add_logged_deletions(surface), self.session)
        changes = surface.compute_changes(result.view)
        replacements = diff.select_replacements(changes, is_in_turn)
        if self.log.deletions.fingerprints - self.log.logged_fingerprints:
            replacements = diff.ensure_new_message(replacements, surface, result.view)
        return {
            "replacements": list(map(self._encode_replacement, replacements)),
            "amendments": diff.encode_amendments(changes),
            "carried": diff.encode_additions(changes, NodeKind.PROMPT),
            "notes": diff.encode_additions(changes, NodeKind.INSERTION),
            "maxTokens": result.body.get("max_tokens"),
            "notices": _encode_notices(result),
        }

    def _encode_replacement(self, change: Change) -> Json:
        checkpoint_data: Json = {}
        if change.node.kind is NodeKind.CHECKPOINT:
            checkpoint_data = {
                "calls": self._summary_usage.list_unlogged_calls(self.log.summary_calls),
                "snapshot": log_snapshot.encode_snapshot(self.log, change.replaced_seqs),
            }
        return diff.encode_replacement(change, checkpoint_data, self.log.deletions.encode_record())


def _encode_notices(result: StepResult) -> list[Json]:
    """Encode a step's notices. A condition is repeated by every step for as long as it holds."""
    conditions = [*result.calculator.list_notices(), Notice.from_template("over_limit")]
    return [
        {"text": notice.format_all_languages(), "isCondition": notice in conditions}
        for notice in result.notices
    ]


def _add_deletions(surface: Surface, session: HostSession) -> Surface:
    """Return `surface` with the deletions that `session` found at its last sync."""
    indexes, fingerprints = session.list_deletions()
    return replace(
        surface,
        forgotten_indexes={*surface.forgotten_indexes, *indexes},
        fingerprints={*surface.fingerprints, *fingerprints},
    )
