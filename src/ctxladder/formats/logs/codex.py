"""Reader for Codex rollouts: OpenAI Responses items, among events that mostly duplicate them."""

from dataclasses import replace
from typing import Any

from ctxladder.formats.blocks import make_text_block
from ctxladder.formats.json_values import Json, dump_json
from ctxladder.formats.logs.metadata import LogMetadata, RecordedUsage, get_string, sum_token_counts
from ctxladder.formats.logs.transcript_builder import (
    AmbiguousRoleError,
    TranscriptBuilder,
    TranscriptEntry,
    get_text_prefix,
    is_message,
    make_image_block,
    simplify_content,
)

_CONTEXT_PREFIXES = (
    "# AGENTS.md instructions",
    "<environment_context>",
    "<user_instructions>",
    "<skill>",
    "<turn_aborted>",
)
_CALL_FIELDS = {"arguments", "input", "action", "output"}
_OUTPUT_PREFIXES = ("<subagent_notification>", "<user_shell_command>")


class CodexLogReader:
    """Reads a Codex rollout, omitting the turns that the user rolled back."""

    client = "Codex"

    def __init__(self) -> None:
        self.metadata = LogMetadata("codex")
        self._transcript = TranscriptBuilder()
        self._last_reply: TranscriptEntry | None = None
        self._last_usage: RecordedUsage | None = None
        self._unassigned_usage: RecordedUsage | None = None
        self._usage_precedes_reply = False  # as in early versions
        self._model = ""
        self._instructions = ""
        self._user_turn_indexes: list[int] = []  # indexes into the transcript's entries

    def read_record(self, record: Json) -> None:
        time = record.get("timestamp")
        match record.get("type"), record.get("payload"):
            case "session_meta", dict(session):
                self._read_session(session)
            case "token_usage_record", {"usage": usage}:
                self._assign_usage(_read_usage(usage, self._model))
            case "turn_context", {"model": str(model)}:
                self._model = model
            case "response_item", dict(item):
                self._read_item(item, time)
            case "compacted", dict(summary) if not self._user_turn_indexes:
                # After a user turn, the summarized messages are already in the transcript.
                self._transcript.add_message("user", summary.get("message"), time, "harness")
                for item in summary.get("replacement_history") or ():
                    self._read_item(item, time)
            case "compacted", dict():
                self._transcript.add_compaction(self._unassigned_usage)
                self._unassigned_usage = None
            case "event_msg", dict(event):
                self._read_event(event)
            case str(), None:  # early versions wrote items without a payload wrapper
                self._read_item(record, None)

    def has_skipped_content(self, record: Json) -> bool:
        is_unwrapped = record.get("payload") is None
        item = record if is_unwrapped else record["payload"]
        if not isinstance(item, dict):
            return False
        item_type = str(item.get("type"))
        is_known = item_type == "message" or (
            "call_id" in item and item_type.endswith(("_call", "_output"))
        )
        if is_unwrapped or record.get("type") == "response_item":
            is_call_or_result = "call_id" in item and bool(item.keys() & _CALL_FIELDS)
            return not is_known and (is_message(item) or is_call_or_result)
        return is_known

    def build_body(self) -> Json:
        entries = self._transcript.entries
        system = {"role": "system", "content": self._instructions}
        # Recent versions also log the instructions as the first message.
        if any(self._transcript.iter_messages()) and entries[0].message != system:
            entries.insert(0, TranscriptEntry(system))
        self.metadata.requests = self._transcript.list_requests()
        return {"model": self._model, "messages": list(self._transcript.iter_messages())}

    def _read_session(self, session: Json) -> None:
        """Read a `session_meta` payload. In a fork, the parent's follows the thread's own."""
        match session:
            case {"source": {"subagent": _}} if not self.metadata.session_id:
                self.metadata.is_subagent = True
        match session:
            case {"base_instructions": {"text": str(text)}}:
                self._instructions = self._instructions or text
        if not self.metadata.session_id:
            parent_id = session.get("forked_from_id") or session.get("parent_thread_id")
            self.metadata.parent_id = get_string(parent_id)
        self.metadata.fill_identity(session.get("id"), session.get("cwd"))

    def _read_event(self, event: Json) -> None:
        match event:
            case {"type": "token_count", "info": {"last_token_usage": usage}}:
                self._assign_usage(_read_usage(usage, self._model))
            case {"type": "task_started"}:
                self.metadata.window_tokens = sum_token_counts(event, "model_context_window")
            case {"type": "thread_rolled_back", "num_turns": int(turn_count)} if turn_count > 0:
                self._roll_back(turn_count)

    def _assign_usage(self, usage: RecordedUsage) -> None:
        """Assign `usage` to its reply. Several records can repeat the usage of one request."""
        if not usage.prompt_tokens or (
            self._last_usage and replace(self._last_usage, model=usage.model) == usage
        ):
            return
        self._usage_precedes_reply |= not self._last_reply and not self._last_usage
        self._last_usage, self._unassigned_usage = usage, None
        if self._last_reply and not self._last_reply.usage and not self._usage_precedes_reply:
            self._last_reply.usage = usage
        else:
            self._unassigned_usage = usage

    def _read_item(self, item: Json, time: Any) -> None:
        match item:
            case {"type": "message"} if _validate_role(item) == "assistant":
                self._get_or_add_reply(time).append_text("content", _join_text(item["content"]))
            case {"type": "message"}:
                self._add_input_message(item["role"], _convert_content(item["content"]), time)
            case {"type": "agent_message", "content": list(blocks)}:  # from another agent
                self._transcript.add_message("user", _join_text(blocks), time, "tool")
            case {"type": "reasoning"}:
                reasoning = _join_text(item.get("content") or item.get("summary") or [])
                self._get_or_add_reply(time).append_text("reasoning_content", reasoning)
            case {"type": str(item_type), "call_id": str(call_id)} if item_type.endswith("_call"):
                name = item.get("name") or item_type.removesuffix("_call")
                self._transcript.add_tool_call(
                    self._get_or_add_reply(time), call_id, name, _get_arguments(item)
                )
            case {"type": str(item_type), "call_id": str(call_id)} if item_type.endswith("_output"):
                self._transcript.add_tool_result(
                    call_id, _convert_output(item.get("output", item.get("tools"))), time
                )

    def _add_input_message(self, role: str, content: str | list[Json], time: Any) -> None:
        transcript, prefix = self._transcript, get_text_prefix(content)
        if role != "user" and all(
            entry.message["role"] == "system" for entry in transcript.entries
        ):
            transcript.add_message("system", content, None)
        elif role != "user" or prefix.startswith(_CONTEXT_PREFIXES):
            transcript.add_message("user", content, time, "harness")
        elif prefix.startswith(_OUTPUT_PREFIXES):
            transcript.add_message("user", content, time, "tool")
        else:
            self._user_turn_indexes.append(len(transcript.entries))
            transcript.add_message("user", content, time)

    def _get_or_add_reply(self, time: Any) -> TranscriptEntry:
        """Return the last entry if it is a reply without tool results, or else add a reply."""
        match self._transcript.entries:
            case [*_, last] if last.message["role"] == "assistant" and not last.results:
                return last
        reply = self._last_reply = self._transcript.add_message("assistant", None, time)
        reply.usage = self._unassigned_usage if self._usage_precedes_reply else None
        self._unassigned_usage = None
        return reply

    def _roll_back(self, turn_count: int) -> None:
        if removed_indexes := self._user_turn_indexes[-turn_count:]:
            del self._transcript.entries[removed_indexes[0] :]
            del self._user_turn_indexes[-turn_count:]


def _validate_role(message: Json) -> str:
    """Return the role of `message`; raise `AmbiguousRoleError` if it is unknown or inconsistent.

    The API accepts `output_text` only from the assistant, and `input_text` only from other roles.
    """
    role = str(message["role"])
    if role not in ("assistant", "user", "developer", "system"):
        raise AmbiguousRoleError("role is unknown")
    invalid_type = "input_text" if role == "assistant" else "output_text"
    if any(block.get("type") == invalid_type for block in message["content"]):
        raise AmbiguousRoleError("role and text block type do not match")
    return role


def _read_usage(usage: Any, model: str) -> RecordedUsage:
    """Convert `usage`, whose input includes the cache and whose output includes reasoning."""
    names = "input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens"
    prompt, cached, written, output = (sum_token_counts(usage, name) for name in names)
    return RecordedUsage(model, prompt, cached, written, output)


def _get_arguments(call: Json) -> Any:
    if "input" in call:
        return {"input": call["input"]}
    return call.get("arguments") or call.get("action") or {}


def _convert_output(output: Any) -> str | list[Json]:
    match output:
        case str(text) | {"content": str(text)}:
            return text
        case [{"type": "input_text" | "input_image"}, *_]:
            return _convert_content(output)
    return dump_json(output)


def _join_text(blocks: list[Json]) -> str:
    return "\n".join(block["text"] for block in blocks if "text" in block)


def _convert_content(blocks: list[Json]) -> str | list[Json]:
    return simplify_content(list(map(_convert_block, blocks)))


def _convert_block(block: Json) -> Json:
    if "image_url" in block:
        return make_image_block(block["image_url"])
    return make_text_block(block["text"]) if "text" in block else block
