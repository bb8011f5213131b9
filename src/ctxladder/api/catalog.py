"""Operations on many sessions of an archive: listing, searching and forgetting them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ctxladder.archive.base import Archive, SessionFilter, SessionOverview
from ctxladder.core.errors import InputError
from ctxladder.core.localization import PromptFormatter, detect_text_language
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.engine import deletion, owners
from ctxladder.engine.deletion import DeletionReport
from ctxladder.recall import archive_search
from ctxladder.recall.archive_search import ProgressTracker, SearchHit
from ctxladder.recall.hits import format_hits, pack_hits
from ctxladder.recall.titles import read_title

__all__ = ["SearchHit", "SessionCatalog", "SessionFilter"]


class SessionCatalog:
    """An operator's view, across all owners. No method creates a missing archive."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive

    def list_sessions(self, session_filter: SessionFilter) -> list[SessionOverview]:
        """Return the matching sessions with their titles, the most recently used first."""
        return [
            replace(overview, title=self.read_title(overview.name))
            for overview in self._archive.list_overviews(session_filter)
        ]

    def read_title(self, session_name: str) -> str:
        """Return the start of the user's first request that is not forgotten, or ""."""
        return read_title(self._archive, session_name)

    def find_owners(self, name: str) -> list[str]:
        """Return the owners that have sessions and are `name`, or have that `x-ctxladder-user`."""
        name = replace_lone_surrogates(name)
        return owners.find_owners_by_name(self._archive, name) if self._archive.exists else []

    def find_credential_owners(self, credentials: Sequence[str]) -> list[str]:
        """Return the owners whose requests to the proxy had exactly these `credentials`."""
        if not self._archive.exists:
            return []
        return owners.find_owners_by_credentials(self._archive, credentials)

    def search_sessions(
        self,
        query: str,
        session_filter: SessionFilter,
        max_bytes: int,
        track_progress: ProgressTracker = iter,
    ) -> list[SearchHit]:
        """Return the best hits that `format_recall` fits in `max_bytes`, best first.

        `track_progress` wraps the sessions that are not indexed yet, while they are indexed.
        """
        _check_query(query)
        if not self._archive.exists:
            return []
        pairs = archive_search.iterate_hits(self._archive, session_filter, query, track_progress)
        return pack_hits((hit for hit, _ in pairs), max_bytes, _create_formatter(query))

    def iterate_exact_hits(self, text: str, session_filter: SessionFilter) -> Iterator[SearchHit]:
        """Yield every verbatim occurrence of `text`, from the most recently used session on."""
        _check_query(text)
        if self._archive.exists:
            for hit, _ in archive_search.iterate_exact_hits(self._archive, session_filter, text):
                yield hit

    def format_recall(self, query: str, hits: Sequence[SearchHit]) -> str:
        """Return `hits` formatted for a model, in the language of `query`; or "" for no hits."""
        return format_hits(hits, _create_formatter(query)) if hits else ""

    def forget_sessions(
        self, session_filter: SessionFilter, dry_run: bool = False
    ) -> DeletionReport:
        """Forget each matching session, as `session.forget()` does."""
        if session_filter.before is not None and session_filter.before > time.time():
            raise InputError("older_than is in the future, so it would match the sessions in use")
        if not self._archive.exists:
            return DeletionReport()
        return deletion.forget_sessions(self._archive, session_filter, dry_run)


def _check_query(query: object) -> None:
    if not isinstance(query, str):
        raise InputError(f"a query must be text, not {type(query).__name__}")


def _create_formatter(query: str) -> PromptFormatter:
    return PromptFormatter(detect_text_language(query))
