"""A recorded conversation, parsed once for any number of replays."""

from dataclasses import dataclass, field
from pathlib import Path

from ctxladder.api.host import RequestParser, parse_conversation
from ctxladder.core.errors import InputError
from ctxladder.core.messages import Role
from ctxladder.formats.chat import ChatMessage
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.metadata import RecordedUsage

DEMO_PATH = Path(__file__).with_name("demo.jsonl")


class NoReplyError(InputError):
    """The conversation is valid, but has no assistant reply and therefore no step to replay."""


@dataclass(frozen=True)
class RecordedHistory:
    """What a client's log records of its requests.

    Attributes:
        usages: By step. A step may have none.
        compactions: The usage of each summary request, if it is logged, by the following step.
        token_scale: The recorded tokens per estimated token.
    """

    usages: dict[int, RecordedUsage] = field(default_factory=dict)
    compactions: dict[int, RecordedUsage | None] = field(default_factory=dict)
    token_scale: float = 1.0


@dataclass(frozen=True)
class Recording:
    """A parsed conversation.

    A step is one request of the agent. It is identified by the index in `messages` of the
    assistant reply to that request.
    """

    body: Json
    system_message_count: int  # also the index in `messages` of `log[0]`
    log: list[ChatMessage]  # the parsed messages after the system prompt
    fixed_tokens: int  # the system prompt and tool definitions
    full_tokens_by_step: dict[int, int]  # the size of each request without compaction
    recorded: RecordedHistory = field(default_factory=RecordedHistory)
    client: str = ""  # the command of the client that wrote the log

    @property
    def messages(self) -> list[Json]:
        """The raw messages, including the system prompt."""
        messages: list[Json] = self.body["messages"]
        return messages


def read_recording(body: Json) -> Recording:
    """Parse every message of the request `body`, so that invalid input cannot abort a replay.

    Raises:
        InputError: A message is invalid.
        NoReplyError: The conversation has no assistant reply.
    """
    request = RequestParser().parse_request(body)
    messages, system_message_count = parse_conversation(request), len(request.system_messages)
    full_tokens_by_step, total_tokens = {}, request.fixed_tokens
    for index, message in enumerate(messages, system_message_count):
        if message.role is Role.ASSISTANT and index:
            full_tokens_by_step[index] = total_tokens
        total_tokens += message.tokens
    if not full_tokens_by_step:
        raise NoReplyError(
            "nothing to replay: the conversation has no assistant reply; try `compact`"
        )
    return Recording(
        body, system_message_count, messages, request.fixed_tokens, full_tokens_by_step
    )
