"""Handles, which let an agent follow a reference without knowing its session's name.

A handle is a session's name and a prefix hash, signed with the archive's secret. It opens that
session up to that message and no further, so it is safe to copy: a fork that inherits one, in a
checkpoint or in a tool call, can read only what it shares with its parent.
"""

import hmac
import re
from dataclasses import replace

from ctxladder.archive.base import Archive, SessionRecord
from ctxladder.core.errors import InputError

HINT_BYTES = 2  # of the prefix hash itself, to look it up by
SIGNATURE_BYTES = 10
_HANDLE_PATTERN = re.compile(rf"\b[0-9a-f]{{{2 * (HINT_BYTES + SIGNATURE_BYTES)}}}\b")


def create_handle(archive: Archive, session_name: str, prefix_hash: bytes) -> str:
    return _sign_hash(archive.load_secret(), session_name, prefix_hash)


def resolve_handle(archive: Archive, text: str, preferred_name: str = "") -> SessionRecord:
    """Return the record of a session, with its head at the message that a handle names.

    If the session `preferred_name` has the same history, it is returned instead of the one that
    printed the handle, because it has its own deletions.
    """
    if (match := _HANDLE_PATTERN.search(text.lower())) and archive.exists:
        handle, secret = match[0], archive.load_secret()
        rows = archive.find_by_hash_prefix(bytes.fromhex(handle)[:HINT_BYTES])
        for name, prefix_hash, index in rows:
            # The handles in checkpoints of archive format 1 were signed without a name.
            signatures = (_sign_hash(secret, each, prefix_hash) for each in (name, ""))
            if any(hmac.compare_digest(signature, handle) for signature in signatures):
                has_preferred = (preferred_name, prefix_hash, index) in rows
                if record := archive.load_session(preferred_name if has_preferred else name):
                    return replace(record, head_hash=prefix_hash, message_count=index + 1)
    raise InputError("no conversation has this handle; copy the one beside the reference")


def _sign_hash(secret: bytes, session_name: str, prefix_hash: bytes) -> str:
    signature = hmac.digest(secret, prefix_hash + session_name.encode(), "sha256")
    return (prefix_hash[:HINT_BYTES] + signature[:SIGNATURE_BYTES]).hex()
