"""The settings page: the status of recent conversations, and the preview of unsaved settings."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from threading import Lock

from ctxladder.api.host import SessionStore
from ctxladder.core.errors import SettingsError
from ctxladder.core.report import CompactionReport
from ctxladder.core.settings import Settings, to_camel_case
from ctxladder.formats.json_values import Json
from ctxladder.hosts.dsh.config import read_config
from ctxladder.hosts.dsh.conversation import Conversation
from ctxladder.hosts.dsh.stores import find_write_error
from ctxladder.hosts.dsh.ui.budget import BudgetInputs, describe_budget
from ctxladder.hosts.dsh.ui.snapshot import ContextSnapshot
from ctxladder.hosts.dsh.words import format_string

MAX_RECENT_CONVERSATIONS = 8
MIN_AVAILABLE_TOKENS = 500  # a checkpoint's frame and one truncated step need about this many


@dataclass(frozen=True)
class _ConversationRecord:
    """A conversation as last measured. None of it depends on the settings."""

    title: str
    tokens: int
    inputs: BudgetInputs
    compactions: list[CompactionReport]


class StatusTracker:
    """Caches a record of each recent conversation, so that reading the status waits for no step.

    The `page` of a method is what the bundle knows of a new conversation: its `route`, and if
    possible its fixed `prompt` and its working directory `cwd`.
    """

    def __init__(self) -> None:
        self._records: OrderedDict[str, _ConversationRecord] = OrderedDict()  # newest first
        self._lock = Lock()

    def record_conversation(self, conversation: Conversation) -> None:
        snapshot = ContextSnapshot.measure(conversation)
        record = _ConversationRecord(
            snapshot.extract_title(),
            snapshot.result.tokens,
            snapshot.build_budget_inputs(),
            conversation.session.list_compactions(),
        )
        with self._lock:
            self._records[conversation.name] = record
            self._records.move_to_end(conversation.name, last=False)
            if len(self._records) > MAX_RECENT_CONVERSATIONS:
                self._records.popitem()

    def remove_conversations(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                self._records.pop(name, None)

    def build_status(self, settings: Settings, page: Json, language: str) -> Json:
        with self._lock:
            records = dict(self._records)
        reports = (report for record in records.values() for report in record.compactions[-1:])
        last = max(reports, key=lambda report: report.time, default=None)
        return describe_budget(settings, self._list_inputs(page)[0], language) | {
            "conversations": [_encode_row(*item, settings) for item in records.items()],
            "lastSleep": last
            and {"time": last.time, "before": last.tokens_before, "after": last.tokens_after},
        }

    def preview_config(self, config: Json, page: Json, language: str) -> Json:
        """Return the budget for an unsaved `config`. It must not be saved if `refusal` is set.

        A refusal has the `reason`, and the name of the `setting` if one is at fault.
        """
        try:
            settings = read_config(config)
        except SettingsError as error:
            return {"refusal": {"setting": to_camel_case(error.setting)}}
        all_inputs = self._list_inputs(page)
        refusal = None
        if settings.enabled:
            refusal = _check_room(settings, all_inputs, language)
            refusal = refusal or _check_archive(settings, page.get("cwd") or "", language)
        return describe_budget(settings, all_inputs[0], language) | {"refusal": refusal}

    def _list_inputs(self, page: Json) -> list[BudgetInputs]:
        """Return the recent conversations and then a new one, all on the selected model."""
        with self._lock:
            recent_inputs = [record.inputs for record in self._records.values()]
        return [
            *(replace(each, route=page["route"], is_automatic=True) for each in recent_inputs),
            BudgetInputs.from_prompt(page["route"], page.get("prompt") or {}),
        ]


def _encode_row(name: str, record: _ConversationRecord, settings: Settings) -> Json:
    calculator = record.inputs.create_calculator(settings)
    is_enforced = settings.enabled and calculator.budget and calculator.budget.available_tokens > 0
    trigger_tokens = calculator.compute_trigger_tokens(record.inputs.checkpoint_tokens)
    return {
        "id": name,
        "title": record.title,
        "tokens": record.tokens,
        "window": calculator.window_tokens or None,
        "threshold": trigger_tokens if is_enforced else None,
        "sleeps": len(record.compactions),
    }


def _check_room(settings: Settings, all_inputs: list[BudgetInputs], language: str) -> Json | None:
    """Refuse a limit or a window in `settings` that the fixed prompt of a conversation fills."""
    for inputs in all_inputs:
        calculator = inputs.create_calculator(settings)
        budget = calculator.budget
        is_configured = budget and budget.limit_tokens in (
            calculator.mode_limit_tokens,
            settings.window,
        )
        if budget and is_configured and budget.available_tokens < MIN_AVAILABLE_TOKENS:
            return {"reason": calculator.build_no_room_notice().said_in(language)}
    return None


def _check_archive(settings: Settings, working_directory: str, language: str) -> Json | None:
    path = SessionStore(settings, working_directory).path
    if not (path and (cause := find_write_error(path))):
        return None
    reason = format_string(language, "archive_unwritable", directory=path.parent, cause=cause)
    return {"setting": "archiveDirectory", "reason": reason}
