"""What a client's log records besides its messages: its identity, and each request's usage."""

from dataclasses import dataclass
from typing import Any

_MAX_TOKEN_COUNT = 10**10


@dataclass(frozen=True)
class RecordedUsage:
    """The provider's token counts for one request.

    Attributes:
        prompt_tokens: All input, including `cached_tokens` and `cache_write_tokens`.
        output_tokens: All output, including reasoning.
        cache_ttl_seconds: The lifetime of the cache write, or 0 for the provider's default.
        is_output_partial: Whether `output_tokens` may have been logged before the reply ended.
    """

    model: str
    prompt_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    output_tokens: int
    cache_ttl_seconds: int = 0
    is_output_partial: bool = False


@dataclass(frozen=True)
class RecordedRequest:
    """A request of the client: for a reply, or for the summary of its own compaction.

    Attributes:
        message_index: The index of the reply, or of the first message after the compaction.
        usage: None if the log does not record it.
    """

    message_index: int
    usage: RecordedUsage | None
    is_compaction: bool = False


@dataclass
class LogMetadata:
    """The origin of a log. A string is empty if the log does not record it.

    Attributes:
        client: The client's command: claude, codex, dsh, gemini, opencode or pi.
        session_id: The client's id for this thread. A sub-agent's differs from its parent's.
        project_directory: The client's working directory when the session started.
        window_tokens: The context window that the client worked to, or 0.
        parent_id: The `session_id` of the thread that this one was forked or started from.
        has_deletions: Whether the dsh plugin recorded that something in it was forgotten.
        requests: The requests of the conversation, in order, without those of discarded branches.
    """

    client: str
    session_id: str = ""
    project_directory: str = ""
    is_subagent: bool = False
    parent_id: str = ""
    has_deletions: bool = False
    window_tokens: int = 0
    requests: tuple[RecordedRequest, ...] = ()

    def fill_identity(self, session_id: Any, project_directory: Any) -> None:
        """Set each of the two fields that is still empty, if its argument is a string."""
        self.session_id = self.session_id or get_string(session_id)
        self.project_directory = self.project_directory or get_string(project_directory)


def get_string(value: Any) -> str:
    """Return `value` if it is a string, or else ""."""
    return value if isinstance(value, str) else ""


def parse_number(value: Any) -> float | None:
    """Return `value`, a number or its text, as a float; or None if it is neither."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def sum_token_counts(usage: Any, *names: str) -> int:
    """Return the sum of the fields `names` of `usage`. A missing or invalid count is 0."""
    values = map(usage.get, names) if isinstance(usage, dict) else ()
    numbers = filter(None, map(parse_number, values))
    return sum(int(number) for number in numbers if 0 < number < _MAX_TOKEN_COUNT)
