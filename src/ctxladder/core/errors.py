"""The exception types. Each message is one line that names the cause."""

import re

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class LadderError(Exception):
    """The base class of all ctxladder exceptions."""


class InputError(LadderError, ValueError):
    """The input is not a valid conversation, or refers to something that does not exist."""

    def __str__(self) -> str:
        """Escape control characters, because the message may quote input to a terminal."""
        return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], super().__str__())


class SettingsError(LadderError, ValueError):
    """A setting is unknown or out of range. `setting` is its name, `problem` the reason."""

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(f"{setting} {problem}")
        self.setting = setting
        self.problem = problem


class NoRoomError(LadderError):
    """The system prompt, tools and reply reserve leave no tokens for the conversation."""


class ArchiveError(LadderError):
    """The archive cannot be read or written."""


class ArchiveUnavailableError(ArchiveError):
    """The archive may be intact, so it may record deletions that cannot be read now."""


class ArchiveLockedError(ArchiveUnavailableError):
    """Another process has held a lock on the archive for longer than the timeout."""


class SummaryError(LadderError):
    """A summary call failed, or its response is invalid. It never propagates out of a step.

    `is_retryable` is whether repeating the same call may succeed.
    """

    def __init__(self, message: str, *, is_retryable: bool = True) -> None:
        super().__init__(message)
        self.is_retryable = is_retryable
