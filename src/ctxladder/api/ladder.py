"""The library's entry point."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from ctxladder.api.catalog import SearchHit, SessionFilter
from ctxladder.api.host import HostSession, SessionStore
from ctxladder.api.session import Session
from ctxladder.api.session_archive import SessionArchive
from ctxladder.api.session_cache import SessionCache
from ctxladder.api.summarizers import FunctionSummarizer
from ctxladder.archive.base import SessionOverview
from ctxladder.core.errors import ArchiveError, InputError, SettingsError
from ctxladder.core.settings import load_settings
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.core.times import TimeValue, parse_time
from ctxladder.engine.deletion import DeletionReport
from ctxladder.engine.lineage import SessionIdentity
from ctxladder.engine.summaries import CircuitBreaker

CACHED_SESSION_COUNT = 64


class Ladder:
    """Settings, an archive and a summarizer, shared by any number of sessions and threads.

    Args:
        model: The model's name, which gives the window if the `window` setting does not.
        summarizer: A function, synchronous or asynchronous, that gets the messages of a summary
            request and those other fields that it accepts, such as `max_tokens`. It returns text
            or a provider's response. Without one, code extracts the summaries.
        handles: Print references with the handles that `ctxladder mcp` needs to follow them.
        **settings: Any setting. Others come from `CTXLADDER_*` variables, or the defaults.

    Raises:
        SettingsError: A setting is unknown or out of range.
    """

    def __init__(
        self,
        *,
        model: str | None = None,
        summarizer: Callable[..., Any] | None = None,
        handles: bool = False,
        **settings: object,
    ) -> None:
        if summarizer is not None and not callable(summarizer):
            raise SettingsError("summarizer", f"must be callable, not {summarizer!r}")
        self.settings = load_settings(settings, os.environ)
        self.store = SessionStore(self.settings)
        self.store.apply_retention(self.settings)
        self._model = model or ""
        self._has_handles = handles
        self._summarizer = self._breaker = None
        if summarizer is not None:  # an endpoint that fails for one session fails for all
            self._summarizer = FunctionSummarizer(summarizer, self.store.runner)
            self._breaker = CircuitBreaker()
        self._sessions = SessionCache[HostSession](CACHED_SESSION_COUNT)

    def session(self, name: str, owner: str | None = None, parent: str | None = None) -> Session:
        """Return the conversation `name`: new, in memory, or resumed from the archive.

        Args:
            name: Any text that is unique in the archive.
            owner: The person whose conversation it is. By default it is its own owner.
            parent: The name of the session that it is forked from, whose owner it shares.

        Raises:
            InputError: The session or `parent` has another owner, or `parent` does not exist.
        """
        return self.get_host_session(name, owner, parent)

    def get_host_session(
        self, name: str, owner: str | None = None, parent: str | None = None
    ) -> HostSession:
        """Return what `session` does, typed for a host that is built on a `Ladder`."""
        _check_name("a session's name", name)
        identity = SessionIdentity(name, owner, parent)
        if (owner, parent) != (None, None):
            self._register_session(identity)
        session = self._sessions.get_or_create(name, lambda: self._create_session(identity))
        if (owner, parent) != (None, None):
            try:
                session.update_identity(identity)
            except InputError:
                # The archive accepted `identity`, so the cached session has been deleted.
                self._sessions.remove(name)
                return self._sessions.get_or_create(name, lambda: self._create_session(identity))
        return session

    def sessions(
        self, *, owner: str | None = None, since: TimeValue | None = None
    ) -> list[SessionOverview]:
        """Return the sessions in the archive, the most recently used first.

        `owner` and `since` select sessions as they do for `search`.
        """
        return self.store.catalog.list_sessions(_create_filter(owner, since))

    def search(
        self,
        query: str,
        *,
        owner: str | None = None,
        since: TimeValue | None = None,
        exact: bool = False,
    ) -> list[SearchHit]:
        """Return excerpts from all sessions: the best first, or with `exact` every occurrence.

        Args:
            query: Words or a question; with `exact`, a verbatim text.
            owner: Search only this owner's sessions. By default it searches every owner's.
            since: An age, as "30d" or a `timedelta`, or a date or time. Older messages are skipped.
            exact: Match `query` character for character.
        """
        catalog, session_filter = self.store.catalog, _create_filter(owner, since)
        if exact:
            return list(catalog.iterate_exact_hits(query, session_filter))
        return catalog.search_sessions(query, session_filter, self.settings.recall_max_bytes)

    def forget(
        self,
        *,
        text: str | None = None,
        owner: str | None = None,
        older_than: TimeValue | None = None,
        dry_run: bool = False,
    ) -> DeletionReport:
        """Permanently replace `text` in every session, and in whatever is sent later.

        Without `text`, forget the sessions of `owner`, or those last used before `older_than`, or
        those that meet both. Returns what was changed; with `dry_run`, what would be. Raises
        `InputError` for a bad argument, and `ArchiveError` if the archive cannot be written.
        """
        if (text is None) == ((owner, older_than) == (None, None)):
            raise InputError("give either text to forget, or an owner or older_than")
        if text is not None:
            return self.store.forget_text(text, dry_run)
        return self.store.catalog.forget_sessions(_create_filter(owner, None, older_than), dry_run)

    def open_handle(self, handle: str) -> SessionArchive:
        """Return a conversation up to where `handle` was printed, or raise `InputError`."""
        return self.store.open_handle(handle, self.settings)

    def close(self) -> None:
        """Abandon the summaries in progress, and close the archive."""
        for session in self._sessions.list_values():
            session.close()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _register_session(self, identity: SessionIdentity) -> None:
        for label, value in (("owner", identity.owner), ("parent", identity.parent)):
            if value is not None:
                _check_name(label, value)
        if not self.settings.enabled:
            return
        with suppress(ArchiveError):  # the first step registers it, or reports the failure
            names = (identity.name, identity.parent or "")
            if identity.parent and all(self.store.count_messages(n) is None for n in names):
                raise InputError(f"the archive has no parent session {identity.parent!r}")
            self.store.register_session(identity)

    def _create_session(self, identity: SessionIdentity) -> HostSession:
        return self.store.create_session(
            identity,
            self.settings,
            breaker=self._breaker,
            summarizer=self._summarizer,
            model=self._model,
            has_handles=self._has_handles,
        )


def _create_filter(
    owner: str | None, since: TimeValue | None, before: TimeValue | None = None
) -> SessionFilter:
    if owner is not None:
        _check_name("owner", owner)
    times = (None if value is None else parse_time(value, time.time()) for value in (since, before))
    since_time, before_time = times
    return SessionFilter(None, None if owner is None else [owner], since_time, before_time)


def _check_name(label: str, value: object) -> None:
    if not isinstance(value, str) or not value or value != replace_lone_surrogates(value):
        raise InputError(f"{label} must be non-empty text, not {value!r}")
