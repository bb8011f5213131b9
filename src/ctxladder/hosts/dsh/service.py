"""The RPC methods that the bundle calls."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from anyio.to_thread import run_sync
from msgspec.structs import replace

from ctxladder.api.host import OmissionError, SessionArchive, SessionCache, SessionStore
from ctxladder.core.errors import InputError, NoRoomError
from ctxladder.core.settings import Settings
from ctxladder.formats.json_values import Json
from ctxladder.hosts.dsh.config import read_config
from ctxladder.hosts.dsh.conversation import Conversation, PendingPlan, ResendRequiredError
from ctxladder.hosts.dsh.rpc import RpcFunction
from ctxladder.hosts.dsh.stores import StoreRegistry, sweep_deleted_sessions
from ctxladder.hosts.dsh.ui import commands, tab
from ctxladder.hosts.dsh.ui.settings_page import StatusTracker
from ctxladder.hosts.dsh.ui.snapshot import ContextSnapshot
from ctxladder.hosts.dsh.words import localize_error

MAX_CACHED_CONVERSATIONS = 64  # the bundle resends an evicted one
READ_LOCK_TIMEOUT_SECONDS = 0.3
TAB_SEARCH_MAX_BYTES = 32_768
_READ_METHODS = ("loss", "search", "original")  # they only read the archive
_STATUS_METHODS = ("finish", "compact", "settle", "meter", "overview", "forget")


class Service:
    """Runs on one event loop, and does all blocking work in worker threads."""

    def __init__(self, call_host: RpcFunction) -> None:
        self._call_host = call_host
        self._stores = StoreRegistry()
        self._status = StatusTracker()
        self._conversations = SessionCache[Conversation](
            MAX_CACHED_CONVERSATIONS, on_evict=Conversation.cancel_summary
        )
        self._cached_config: tuple[Json, Settings] | None = None

    async def handle_request(self, method: str, params: Json) -> Any:
        """Return the result of `method`.

        A method on a conversation returns `{"value": result}`, or `{"behind": True}` if the
        bundle must send that conversation again from its first event.
        """
        match method:
            case "close":
                if conversation := self._conversations.remove(params["id"]):
                    conversation.cancel_summary()
                return None
            case "preview":
                config = params["config"] | params["staged"]
                return await run_sync(
                    self._status.preview_config, config, params, params["language"]
                )
        settings = self._load_settings(params["config"])
        match method:
            case "sweep":
                self._stores.get_store(settings, params.get("cwd", ""))
                if root := params.get("root"):
                    await run_sync(sweep_deleted_sessions, self._stores.list_stores(), Path(root))
                return None
            case "status":
                return self._status.build_status(settings, params, params["language"])
        try:
            return {"value": await self._handle_conversation_request(method, params, settings)}
        except ResendRequiredError:
            return {"behind": True}
        except InputError as error:
            raise InputError(localize_error(params["language"], method, error)) from None
        except NoRoomError as error:
            raise NoRoomError(localize_error(params["language"], "step", error)) from None

    def _load_settings(self, config: Json) -> Settings:
        if not self._cached_config or self._cached_config[0] != config:
            self._cached_config = config, read_config(config)
            self._stores.stop_retention()
        return self._cached_config[1]

    async def _handle_conversation_request(
        self, method: str, params: Json, settings: Settings
    ) -> Any:
        update, header = params["news"], params["news"]["header"]
        conversation = self._conversations.get_or_create(
            header["id"], lambda: Conversation(header, self._call_host)
        )
        store = self._stores.get_store(settings, header.get("cwd", ""))
        if not update["auto"]:
            settings = replace(settings, auto=False)
        conversation.pending_updates.append(update)
        # A read need not wait for a step that is waiting for its summary.
        is_read = method in _READ_METHODS
        if await _acquire_lock(conversation.lock, READ_LOCK_TIMEOUT_SECONDS if is_read else None):
            try:
                result = await self._run_locked(conversation, method, params, settings, store)
            except OmissionError as error:
                conversation.handle_omission(error)
                raise ResendRequiredError from None
            finally:
                conversation.lock.release()
            if not is_read:
                return result
        read_settings = replace(settings, recall_max_bytes=TAB_SEARCH_MAX_BYTES)
        archive = store.open_archive(conversation.name, read_settings)
        return await run_sync(_read_archive, archive, method, params)

    async def _run_locked(
        self,
        conversation: Conversation,
        method: str,
        params: Json,
        settings: Settings,
        store: SessionStore,
    ) -> Any:
        def run_method() -> Any:
            conversation.apply_updates(store, params["news"]["until"])
            if method == "news":  # one page of a long log
                return None
            conversation.open_session(settings, store)
            return self._begin_method(conversation, method, params)

        result = await run_sync(run_method)  # in one call, since each thread switch delays a step
        if isinstance(result, PendingPlan):
            result = await conversation.wait_for_plan(result)
        if method in _STATUS_METHODS and conversation.log.originals:
            await run_sync(self._status.record_conversation, conversation)
        return result

    def _begin_method(self, conversation: Conversation, method: str, params: Json) -> Any:
        """Return the result of `method`, or a `PendingPlan` if it must wait for a summary."""
        match method:
            case "step":
                return conversation.begin_step(params["incoming"])
            case "recover":
                return _recover_from_failure(conversation, params["failure"])
            case "compact" | "settle" if not conversation.log.originals:
                return None
            case "compact" | "settle":
                return conversation.begin_step(
                    is_in_turn=False, compact=method == "compact", focus=params.get("focus", "")
                )
        return self._call_session_method(conversation, method, params)

    def _call_session_method(self, conversation: Conversation, method: str, params: Json) -> Any:
        """Run a method that is not a step. It must be fast, since the next step waits for it."""
        language = params["language"]
        if method == "command":
            return commands.run_command(conversation, params["name"], params["text"], language)
        # This is all that "finish" needs: no step follows a turn's last reply to archive it.
        session = conversation.sync_session()
        match method:
            case "tool":
                return session.call_tool(params["name"], params["arguments"])
            case "meter":
                return ContextSnapshot.measure(conversation).build_meter(language)
            case "overview":
                return tab.build_overview(ContextSnapshot.measure(conversation), language)
            case "part":
                snapshot = ContextSnapshot.measure(conversation)
                return {"text": snapshot.render_part(params["name"], language)}
            case "pin":
                session.pin(params["text"])
            case "unpin":
                session.unpin(params["pin"])
            case "restore":
                session.pin_temporarily(params["reference"])
            case "forget":
                return self._forget_content(conversation, params)
        return None

    def _forget_content(self, conversation: Conversation, params: Json) -> Any:
        reference, text = params.get("reference"), params.get("text")
        if reference is None and text is None:  # `forget` would delete the whole session
            raise InputError("give a reference or text to forget")
        is_dry_run = bool(params.get("dryRun"))
        reference = None if reference is None else str(reference)
        report = conversation.session.forget(reference, text=text, dry_run=is_dry_run)
        if not is_dry_run:  # their titles may quote it
            self._status.remove_conversations(matches.session for matches in report.removed)
        return msgspec.to_builtins(report)


async def _acquire_lock(lock: asyncio.Lock, timeout_seconds: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            return await lock.acquire()
    return False


def _recover_from_failure(conversation: Conversation, failure: Json) -> Json | PendingPlan | None:
    """Return a new plan, or None if compaction cannot fix `failure` or has repeatedly failed to."""
    status = "request_too_large" if failure.get("status") == 413 else ""
    error_text = f"{failure['code']} {status} {failure['message']}"
    return conversation.begin_step() if conversation.session.recover(error_text) else None


def _read_archive(archive: SessionArchive, method: str, params: Json) -> Json | None:
    if method == "loss":
        loss = archive.inspect_compaction(params["time"])
        return tab.encode_loss(loss) if loss else None
    if method == "search":
        return tab.search_archive(archive, params["query"], params["exact"])
    match_range = params.get("match") or (0, 0)
    return tab.read_original(archive, params["reference"], params["offset"], match_range)
