"""The archive tools' access to the other sessions of a session's owner."""

from collections.abc import Collection

from ctxladder.archive.base import Archive, SessionFilter, SessionRecord
from ctxladder.archive.branch import Branch, Original
from ctxladder.core.errors import InputError
from ctxladder.core.localization import PromptFormatter
from ctxladder.core.redaction import TextFingerprint, redact_text
from ctxladder.recall import archive_search, lookup
from ctxladder.recall.archive_search import SearchHit
from ctxladder.recall.hits import format_hits, pack_hits


class OtherSessions:
    """A session without a named owner has none. What it has forgotten is withheld from it."""

    def __init__(
        self, archive: Archive, reader: SessionRecord, fingerprints: Collection[TextFingerprint]
    ) -> None:
        """`fingerprints` are those of the texts that `reader` has forgotten."""
        self._fingerprints = fingerprints
        self._archive = archive
        self._reader = reader
        occurrences = archive.list_occurrences(reader.id)
        self._forgotten_digests = {each.digest for each in occurrences if each.deletion_id}

    def search_sessions(
        self, query: str, is_exact: bool, max_bytes: int, formatter: PromptFormatter
    ) -> str:
        """Return the formatted hits, or "" if there are none."""
        if self._reader.owner is None:
            return ""
        session_filter = SessionFilter(owners=[self._reader.owner], excluded_id=self._reader.id)
        iterate = archive_search.iterate_exact_hits if is_exact else archive_search.iterate_hits
        hits = (
            hit
            for hit, original in iterate(self._archive, session_filter, query)
            if not self._is_withheld(original)
        )
        packed = pack_hits(hits, max_bytes, formatter)
        return format_hits(packed, formatter) if packed else ""

    def read_page(
        self, session_id: int, reference: str, offset: int, formatter: PromptFormatter
    ) -> str:
        """Another owner's session gives the same `InputError` as one that does not exist."""
        record = self._archive.load_session_by_id(session_id)
        if not record or record.owner is None or record.owner != self._reader.owner:
            raise InputError(f"there is no session @{session_id}")
        hashes = self._archive.read_branch(record.id, record.head_hash)
        branch = Branch(self._archive, record.id, hashes)
        excerpts, footer = lookup.select_page(
            branch, reference, offset, formatter, f"@{session_id}"
        )
        withheld_indexes = {
            original.stored.log_index
            for original in branch.read_originals(excerpt.position for excerpt in excerpts)
            if self._is_withheld(original)
        }
        hits = (
            SearchHit(record.name, excerpt, session_id)
            for excerpt in excerpts
            if excerpt.position not in withheld_indexes
        )
        return format_hits(hits, formatter, footer)

    def _is_withheld(self, original: Original) -> bool:
        """A message is withheld whole, because an excerpt could hold a part of a forgotten text."""
        text = original.readable.text
        is_forgotten = original.message.digest in self._forgotten_digests
        return is_forgotten or redact_text(text, self._fingerprints) != text
