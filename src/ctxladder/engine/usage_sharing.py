"""Passing a provider's usage report to the process that serves the session's next request."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ctxladder.archive.base import Archive
from ctxladder.core.errors import ArchiveError
from ctxladder.engine.measurement import Usage

_executor = ThreadPoolExecutor(1, "ctxladder-usage")  # one thread keeps the writes in order


def save_usage_later(archive: Archive, name: str, usage: Usage) -> None:
    """Return at once. If the write fails, the token estimate is only corrected later."""

    def save_usage() -> None:
        if archive.is_open and usage.message_count and usage.prefix_hash:
            with suppress(ArchiveError):
                archive.save_usage(
                    name, usage.prompt_tokens, usage.message_count, usage.prefix_hash
                )

    _executor.submit(save_usage)


def load_usage(archive: Archive, name: str) -> Usage | None:
    with suppress(ArchiveError):
        if row := archive.load_usage(name):
            return Usage(*row)
    return None
