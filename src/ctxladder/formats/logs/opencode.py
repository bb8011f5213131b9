"""Reader for an OpenCode session, in the shape that `opencode export` prints."""

from typing import Any

from ctxladder.formats.blocks import make_text_block
from ctxladder.formats.json_values import Json
from ctxladder.formats.logs.metadata import (
    LogMetadata,
    RecordedUsage,
    get_string,
    parse_number,
    sum_token_counts,
)
from ctxladder.formats.logs.transcript_builder import (
    AmbiguousRoleError,
    TranscriptBuilder,
    TranscriptEntry,
    make_image_block,
    simplify_content,
)
from ctxladder.formats.request import read_timestamp

_KNOWN_PART_TYPES = ("text", "reasoning", "tool")


class OpenCodeLogReader:
    """Reads one session, including what its compactions and its pruning replaced."""

    client = "OpenCode"

    def __init__(self) -> None:
        self.metadata = LogMetadata("opencode")
        self._transcript = TranscriptBuilder()
        self._model = ""

    def read_record(self, record: Json) -> None:
        session = record["info"]
        if self.metadata.session_id:
            raise AmbiguousRoleError("it is a second session; expected one session in a file")
        self.metadata.fill_identity(session["id"], session.get("directory"))
        self.metadata.is_subagent = bool(session.get("parentID"))
        first_reverted_id = (session.get("revert") or {}).get("messageID")
        for message in record["messages"]:
            info, parts = message["info"], message["parts"]
            if first_reverted_id and info["id"] == first_reverted_id:
                break
            if info["role"] == "assistant":
                self._read_assistant_message(info, parts)
            elif info["role"] == "user" and "tokens" not in info:
                self._read_user_message(parts, _get_time(info, "created"))
            else:
                raise AmbiguousRoleError("a message's role is unknown or inconsistent")

    def has_skipped_content(self, record: Json) -> bool:
        return any(
            part["type"] not in _KNOWN_PART_TYPES and ("text" in part or "callID" in part)
            for message in record["messages"]
            for part in message["parts"]
        )

    def build_body(self) -> Json:
        self.metadata.requests = self._transcript.list_requests()
        return {"model": self._model, "messages": list(self._transcript.iter_messages())}

    def _read_user_message(self, parts: list[Json], time: Any) -> None:
        """Add the text that OpenCode inserted, such as an attached file, apart from the user's."""
        text_parts = [part for part in parts if part["type"] == "text" and not part.get("ignored")]
        inserted_text = "\n".join(part["text"] for part in text_parts if part.get("synthetic"))
        blocks = [make_text_block(part["text"]) for part in text_parts if not part.get("synthetic")]
        self._transcript.add_message("user", simplify_content(blocks + _list_images(parts)), time)
        self._transcript.add_message("user", inserted_text, time, "tool")

    def _read_assistant_message(self, info: Json, parts: list[Json]) -> None:
        model, time = get_string(info.get("modelID")), _get_time(info, "created")
        if info.get("summary") is True:
            self._transcript.add_compaction(_read_usage(info.get("tokens"), model))
            return
        self._model = model or self._model
        reply = self._transcript.add_message("assistant", None, time)
        reply.usage = _read_usage(info.get("tokens"), model)
        has_step = False
        for part in parts:
            match part["type"]:
                case "step-start":  # early versions put all steps of a turn in one message
                    if has_step:
                        reply = self._transcript.add_message("assistant", None, time)
                    has_step = True
                case "step-finish":
                    reply.usage = _read_usage(part.get("tokens"), model)
                case "text":
                    reply.append_text("content", part["text"])
                case "reasoning":
                    reply.append_text("reasoning_content", part["text"])
                case "tool":
                    self._read_tool_part(reply, part)

    def _read_tool_part(self, reply: TranscriptEntry, part: Json) -> None:
        state, call_id = part["state"], part["callID"]
        self._transcript.add_tool_call(reply, call_id, part["tool"], state.get("input") or {})
        time = _get_time(state, "end")
        if state["status"] == "completed":
            images = _list_images(state.get("attachments") or [])
            output = simplify_content([make_text_block(state["output"]), *images])
            self._transcript.add_tool_result(call_id, output, time)
        elif state["status"] == "error":
            self._transcript.add_tool_result(call_id, state["error"], time, failed=True)


def _list_images(parts: list[Json]) -> list[Json]:
    return [
        make_image_block(part["url"])
        for part in parts
        if part["type"] == "file" and part["mime"].startswith("image/")
    ]


def _get_time(value: Json, event_name: str) -> float | None:
    return read_timestamp({"time": parse_number((value.get("time") or {}).get(event_name))})


def _read_usage(tokens: Any, model: str) -> RecordedUsage:
    """Convert `tokens`, whose `input` excludes the cache and whose `output` excludes reasoning."""
    cache = tokens.get("cache") if isinstance(tokens, dict) else None
    return RecordedUsage(
        model,
        sum_token_counts(tokens, "input") + sum_token_counts(cache, "read", "write"),
        sum_token_counts(cache, "read"),
        sum_token_counts(cache, "write"),
        sum_token_counts(tokens, "output", "reasoning"),
    )
