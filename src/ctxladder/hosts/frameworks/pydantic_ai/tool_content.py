"""Recognize `ToolReturn.content`, which enters the history as an ordinary user prompt.

The reply that made the call stores a digest of the content. For a call that ran without this
capability there is no digest, and the content is inferred from its position and timestamp.
"""

from hashlib import sha256
from typing import Any

from pydantic_ai import messages as ai

_DIGESTS_KEY = "ctxladder_tool_content"
_EXECUTED_KEY = "ctxladder_executed_calls"
# Pydantic AI creates a tool's return part and its content part together.
MAX_CONTENT_DELAY_SECONDS = 2.0
_OUTPUT_TOOL_RETURNS = ("Final result processed.", "Output tool not used", "Tool not executed")


def record_execution(reply: ai.ModelResponse, call_id: str) -> None:
    """Record that any content of the call `call_id` has been passed to `mark_content`."""
    metadata = reply.metadata or {}
    reply.metadata = metadata | {_EXECUTED_KEY: [*metadata.get(_EXECUTED_KEY, ()), call_id]}


def find_unmarked_content(reply: ai.ModelResponse, request: ai.ModelRequest) -> set[int]:
    """Return the indexes in `request.parts` of prompts that may be an unrecorded call's content."""
    executed_call_ids = (reply.metadata or {}).get(_EXECUTED_KEY, ())
    return_times, indexes = [], set[int]()
    # A call has one content part, unless nested calls put capability parts in between.
    is_nested = any(isinstance(part, ai.CapabilityPart) for part in request.parts)
    for index, part in enumerate(request.parts):
        if isinstance(part, ai.ToolReturnPart):
            is_output = isinstance(part.content, str) and part.content.startswith(
                _OUTPUT_TOOL_RETURNS
            )
            if (
                part.tool_call_id not in executed_call_ids
                and part.outcome == "success"
                and not is_output
            ):
                return_times.append(part.timestamp.timestamp())
        elif isinstance(part, ai.UserPromptPart) and not is_marked(reply, part):
            delays = (abs(part.timestamp.timestamp() - time) for time in return_times)
            is_adjacent = any(delay <= MAX_CONTENT_DELAY_SECONDS for delay in delays)
            if is_adjacent and (is_nested or len(indexes) < len(return_times)):
                indexes.add(index)
    return indexes


def mark_content(reply: ai.ModelResponse, content: Any) -> None:
    """Record in `reply` that `content` is the output of one of its calls."""
    metadata = reply.metadata or {}
    reply.metadata = metadata | {
        _DIGESTS_KEY: [*metadata.get(_DIGESTS_KEY, ()), _compute_digest(content)]
    }


def is_marked(reply: ai.ModelResponse, part: Any) -> bool:
    """Return whether `part` is a prompt whose content `mark_content` has recorded in `reply`."""
    digests = (reply.metadata or {}).get(_DIGESTS_KEY)
    return bool(
        digests and isinstance(part, ai.UserPromptPart) and _compute_digest(part.content) in digests
    )


def _compute_digest(content: Any) -> str:
    items = [content] if isinstance(content, str) else content
    texts = (item.content if isinstance(item, ai.TextContent) else item for item in items)
    text = "".join(item for item in texts if isinstance(item, str))
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
