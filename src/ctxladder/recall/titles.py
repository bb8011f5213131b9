"""A session's title. It is read from the messages each time, so it obeys every deletion."""

from contextlib import suppress

from ctxladder.archive.base import Archive
from ctxladder.archive.branch import Branch
from ctxladder.core.errors import ArchiveError
from ctxladder.core.redaction import REDACTION_MARKER
from ctxladder.core.terms import is_acknowledgement
from ctxladder.core.text import truncate_to_line

MAX_TITLE_CHARACTERS = 100
MAX_TITLE_INDEX = 20  # of the message that supplies it


def read_title(archive: Archive, session_name: str) -> str:
    """Return the start of the user's first request, or "" if there is none or it is damaged."""
    with suppress(ArchiveError):
        if not (record := archive.load_session(session_name)):
            return ""
        branch = Branch(archive, record.id, archive.read_branch_start(record, MAX_TITLE_INDEX))
        for index in range(len(branch.prefix_hashes)):
            for original in branch.read_originals([index]):
                message = original.attributed_message
                text = message.authored_text if message.has_user_text else ""
                if text not in ("", REDACTION_MARKER) and not is_acknowledgement(text):
                    return truncate_to_line(text, MAX_TITLE_CHARACTERS)
    return ""
