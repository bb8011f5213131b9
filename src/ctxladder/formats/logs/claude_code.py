"""Reader for Claude Code session logs: a tree of records, with one record per reply block."""

from typing import Any

from ctxladder.formats.blocks import make_text_block
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.metadata import LogMetadata, RecordedUsage, get_string, sum_token_counts
from ctxladder.formats.logs.transcript_builder import (
    AmbiguousRoleError,
    TranscriptBuilder,
    TranscriptEntry,
    get_text_prefix,
    has_unknown_content_block,
    is_message,
    make_image_block,
    simplify_content,
)

_REPLY_BLOCK_TYPES = ("text", "tool_use", "server_tool_use", "mcp_tool_use")
_INPUT_FIELDS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_HOUR_SECONDS = 3600
_CONTEXT_PREFIXES = ("[Request interrupted by user", "<local-command-caveat>")
_OUTPUT_PREFIXES = (
    "<bash-stdout>",
    "<bash-stderr>",
    "<local-command-stdout>",
    "<local-command-stderr>",
    "<task-notification>",
)


class ClaudeCodeLogReader:
    """Reads the main thread, or the sub-agents' side threads if the log has nothing else."""

    client = "Claude Code"

    def __init__(self) -> None:
        self.metadata = LogMetadata("claude")
        self._main_thread, self._side_thread = _Thread(), _Thread()
        self._seen_uuids: set[str] = set()

    def read_record(self, record: Json) -> None:
        if record.get("uuid") not in self._seen_uuids:  # a resumed session repeats records
            self._seen_uuids.update(filter(None, [record.get("uuid")]))
            is_side = record.get("isSidechain") or record.get("parent_tool_use_id")
            (self._side_thread if is_side else self._main_thread).read_record(record)

    def has_skipped_content(self, record: Json) -> bool:
        match record:
            case {"type": "assistant", "message": {"content": content}}:
                return has_unknown_content_block(content, _REPLY_BLOCK_TYPES)
            case {"type": "user" | "api-request-blob"} | {"message": {"role": "system"}}:
                return False  # a blob is a copy of a message, as it was sent
        return is_message(record.get("message"))

    def build_body(self) -> Json:
        thread = self._main_thread if self._main_thread.transcript.entries else self._side_thread
        self.metadata.is_subagent = thread is self._side_thread
        session_id, record = get_string(thread.last_record.get("sessionId")), thread.last_record
        if self.metadata.is_subagent and (agent_id := get_string(record.get("agentId"))):
            session_id = f"{session_id}/{agent_id}"
        self.metadata.fill_identity(session_id, thread.project_directory)
        self.metadata.requests = thread.transcript.list_requests()
        return {"model": thread.model, "messages": list(thread.transcript.iter_messages())}


class _Thread:
    """The transcript of the main thread, or of the side threads."""

    def __init__(self) -> None:
        self.transcript = TranscriptBuilder()
        self.model = self.project_directory = ""
        self.last_record: Json = {}  # a fork's first records have the session id of its parent
        self._replies_by_id: dict[str, TranscriptEntry] = {}  # replies since the last prompt
        self._prompt_indexes: dict[tuple[Any, Any], int] = {}  # by (session id, parent uuid)

    def read_record(self, record: Json) -> None:
        if record.get("type") in ("user", "assistant"):
            self.last_record = record
            self.project_directory = self.project_directory or get_string(record.get("cwd"))
        match record:
            case {
                "type": "user" | "assistant" as kind,
                "message": {"role": "user" | "assistant" as role},
            } if kind != role:
                raise AmbiguousRoleError("type and message.role do not match")
            case {"isApiErrorMessage": True} | {"message": {"model": "<synthetic>"}}:
                pass
            case {"type": "assistant"}:
                self._read_assistant_message(record["message"], record.get("timestamp"))
            case {"type": "user", "isCompactSummary": True} if self.transcript.entries:
                self.transcript.add_compaction(None)
            case {"type": "user"}:
                self._read_user_record(record, _normalize_blocks(record["message"]["content"]))
            case {"attachment": {"type": "queued_command", "prompt": prompt} as queued}:
                # The user typed this while the agent was working.
                content = _convert_content(_normalize_blocks(prompt))
                self.transcript.add_message(
                    "user", content, record.get("timestamp"), _get_speaker_name(queued, content)
                )

    def _read_assistant_message(self, message: Json, time: Any) -> None:
        self.model = message.get("model") or self.model
        existing_reply = self._replies_by_id.get(message.get("id", ""))
        reply = existing_reply or self.transcript.add_message("assistant", None, time)
        reply.usage = _read_usage(message) or reply.usage  # each record of a reply repeats it
        if "id" in message:
            self._replies_by_id[message["id"]] = reply
        for block in _normalize_blocks(message["content"]):
            match block["type"]:
                case "text":
                    reply.append_text("content", block["text"])
                case "thinking":
                    reply.append_text("reasoning_content", block["thinking"])
                case "tool_use":
                    self.transcript.add_tool_call(reply, block["id"], block["name"], block["input"])

    def _read_user_record(self, record: Json, blocks: list[Json]) -> None:
        time = record.get("timestamp")
        for block in (block for block in blocks if block["type"] == "tool_result"):
            output = _convert_content(_normalize_blocks(block.get("content") or ""))
            self.transcript.add_tool_result(
                block["tool_use_id"], output, time, bool(block.get("is_error"))
            )
        user_blocks = [block for block in blocks if block["type"] != "tool_result"]
        if any(block.keys() >= {"tool_use_id", "content"} for block in user_blocks):
            raise AmbiguousRoleError("a tool result has an unknown type")
        if content := _convert_content(user_blocks):
            speaker = _get_speaker_name(record, content)
            if not speaker and user_blocks == blocks and "parentUuid" in record:
                self._rewind((record.get("sessionId"), record["parentUuid"]))
            self.transcript.add_message("user", content, time, speaker)

    def _rewind(self, parent: tuple[Any, Any]) -> None:
        """Register a prompt; if `parent` already has one, discard that and all later entries."""
        entries = self.transcript.entries
        start_index = self._prompt_indexes.setdefault(parent, len(entries))
        if start_index < len(entries):
            del entries[start_index:]
            self._prompt_indexes = {
                key: index for key, index in self._prompt_indexes.items() if index <= start_index
            }
        self._replies_by_id.clear()


def _read_usage(message: Json) -> RecordedUsage | None:
    if not isinstance(usage := message.get("usage"), dict):
        return None
    has_hour_ttl = sum_token_counts(usage.get("cache_creation"), "ephemeral_1h_input_tokens")
    return RecordedUsage(
        get_string(message.get("model")),
        sum_token_counts(usage, *_INPUT_FIELDS),
        sum_token_counts(usage, "cache_read_input_tokens"),
        sum_token_counts(usage, "cache_creation_input_tokens"),
        sum_token_counts(usage, "output_tokens"),
        _HOUR_SECONDS if has_hour_ttl else 0,
        is_output_partial=not message.get("stop_reason"),
    )


def _get_speaker_name(record: Json, content: str | list[Json]) -> str:
    """Return the `name` for a user message: "tool", "harness", or "" for user input."""
    prefix = get_text_prefix(content)
    if prefix.startswith(_OUTPUT_PREFIXES):
        return "tool"
    is_context = record.get("isMeta") or record.get("isCompactSummary")
    return "harness" if is_context or prefix.startswith(_CONTEXT_PREFIXES) else ""


def _normalize_blocks(content: str | list[Json]) -> list[Json]:
    return [make_text_block(content)] if isinstance(content, str) else content


def _convert_content(blocks: list[Json]) -> str | list[Json]:
    return simplify_content(list(map(_convert_block, blocks)))


def _convert_block(block: Json) -> Json:
    match block:
        case {"type": "image", "source": {"data": data, "media_type": media_type}}:
            return make_image_block(f"data:{media_type};base64,{data}")
    return block
