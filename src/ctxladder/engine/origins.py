"""Recording the client and the project directory of a session."""

from ctxladder.archive.base import Archive, SessionOrigin
from ctxladder.core.redaction import redact_text
from ctxladder.core.text import replace_lone_surrogates
from ctxladder.engine.redactor import load_fingerprints

MAX_ORIGIN_CHARACTERS = 1000


def update_origin(archive: Archive, session_id: int, origin: SessionOrigin) -> None:
    """Store the non-empty values of `origin`, without any forgotten text."""

    def merge_with_stored() -> SessionOrigin | None:
        """Return None if there is nothing to store."""
        if not (record := archive.load_session_by_id(session_id)):
            return None
        stored = archive.load_origins([session_id]).get(session_id, SessionOrigin())
        fingerprints = load_fingerprints(archive, record)
        merged = SessionOrigin._make(
            redact_text(replace_lone_surrogates(new or old), fingerprints)[:MAX_ORIGIN_CHARACTERS]
            for new, old in zip(origin, stored, strict=True)
        )
        return None if merged == stored else merged

    if merge_with_stored():
        # Only replacing an origin erases text, and so must exclude other sessions' writers.
        is_first = not archive.load_origins([session_id])
        with archive.create_transaction(session_id=session_id if is_first else None):
            if merged := merge_with_stored():  # again, because a deletion may have come first
                archive.save_origin(session_id, merged)
