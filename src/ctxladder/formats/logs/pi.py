"""Reader for pi session logs: a tree of entries, whose last entry ends the current branch."""

from typing import Any

from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.metadata import (
    LogMetadata,
    RecordedUsage,
    get_string,
    sum_token_counts,
)
from ctxladder.formats.logs.transcript_builder import (
    AmbiguousRoleError,
    TranscriptBuilder,
    has_unknown_content_block,
    is_message,
    make_image_block,
    simplify_content,
)

_KNOWN_ROLES = ("user", "assistant", "toolResult", "bashExecution", "custom", "hookMessage")


class PiLogReader:
    """Reads the current branch of a pi session, including what its compactions replaced."""

    client = "pi"

    def __init__(self) -> None:
        self.metadata = LogMetadata("pi")
        self._entries: list[tuple[Json, int | None]] = []  # each with the index of its parent
        self._indexes_by_id: dict[str, int] = {}
        self._transcript = TranscriptBuilder()
        self._model = ""

    def read_record(self, record: Json) -> None:
        if record.get("type") == "session":
            self.metadata.fill_identity(record.get("id"), record.get("cwd"))
            return
        # Version 1 has no ids. An entry whose parent is missing also follows the previous entry.
        previous_index = len(self._entries) - 1 if self._entries else None
        parent_id = record.get("parentId", "")
        parent_index = (
            None if parent_id is None else self._indexes_by_id.get(parent_id, previous_index)
        )
        if entry_id := record.get("id"):
            self._indexes_by_id[entry_id] = len(self._entries)
        self._entries.append((record, parent_index))

    def has_skipped_content(self, record: Json) -> bool:
        match record:
            case {"type": "message", "message": {"role": "assistant", "content": content}}:
                return has_unknown_content_block(content, ("text", "toolCall"))
            case {"type": "message", "message": {"role": role}} if role in _KNOWN_ROLES:
                return False
        return is_message(record.get("message"))

    def build_body(self) -> Json:
        branch, index = [], len(self._entries) - 1 if self._entries else None
        while index is not None:
            entry, index = self._entries[index]
            branch.append(entry)
        for entry in reversed(branch):
            self._read_entry(entry)
        self.metadata.requests = self._transcript.list_requests()
        return {"model": self._model, "messages": list(self._transcript.iter_messages())}

    def _read_entry(self, entry: Json) -> None:
        transcript, time = self._transcript, entry.get("timestamp")
        match entry.get("type"):
            case "message":
                self._read_message(entry["message"], time)
            case "compaction" if transcript.entries:
                transcript.add_compaction(_read_usage(entry.get("usage"), self._model))
            case "compaction" | "branch_summary":
                transcript.add_message("user", entry["summary"], time, "harness")
            case "custom_message":
                transcript.add_message("user", _convert_content(entry["content"]), time, "harness")

    def _read_message(self, message: Json, time: Any) -> None:
        transcript = self._transcript
        match message["role"]:
            case "user" if "toolCallId" in message or "stopReason" in message:
                raise AmbiguousRoleError("a user message has the fields of another role")
            case "user":
                transcript.add_message("user", _convert_content(message["content"]), time)
            case "assistant" if message.get("stopReason") not in ("error", "aborted"):
                self._read_reply(message, time)  # pi does not resend an incomplete reply
            case "toolResult":
                output, failed = _convert_content(message["content"]), bool(message.get("isError"))
                transcript.add_tool_result(message["toolCallId"], output, time, failed)
            case "bashExecution" if not message.get("excludeFromContext"):
                output = f"$ {message['command']}\n{message['output']}"
                transcript.add_message("user", output, time, "tool")
            case "custom" | "hookMessage":
                content = _convert_content(message["content"])
                transcript.add_message("user", content, time, "harness")

    def _read_reply(self, message: Json, time: Any) -> None:
        self._model = get_string(message.get("model")) or self._model
        reply = self._transcript.add_message("assistant", None, time)
        reply.usage = _read_usage(message.get("usage"), self._model)
        for block in message["content"]:
            match block["type"]:
                case "text":
                    reply.append_text("content", block["text"])
                case "thinking":
                    reply.append_text("reasoning_content", block["thinking"])
                case "toolCall":
                    arguments = block["arguments"]
                    self._transcript.add_tool_call(reply, block["id"], block["name"], arguments)


def _read_usage(usage: Any, model: str) -> RecordedUsage:
    """Convert pi's `usage`, whose `input` excludes cache reads and writes."""
    return RecordedUsage(
        model,
        sum_token_counts(usage, "input", "cacheRead", "cacheWrite"),
        sum_token_counts(usage, "cacheRead"),
        sum_token_counts(usage, "cacheWrite"),
        sum_token_counts(usage, "output"),
    )


def _convert_content(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return simplify_content(list(map(_convert_block, content)))


def _convert_block(block: Json) -> Json:
    if block["type"] == "image":
        return make_image_block(f"data:{block['mimeType']};base64,{block['data']}")
    return block
