"""Reader for Gemini CLI chats: one JSON document, or JSON Lines that add and update messages."""

from pathlib import Path
from typing import Any

from ctxladder.formats.blocks import make_text_block
from ctxladder.formats.json_values import Json, dump_json
from ctxladder.formats.logs.metadata import (
    LogMetadata,
    RecordedUsage,
    get_string,
    sum_token_counts,
)
from ctxladder.formats.logs.transcript_builder import (
    AmbiguousRoleError,
    TranscriptBuilder,
    get_text_prefix,
    make_image_block,
    simplify_content,
)

_MESSAGE_TYPES = ("user", "gemini", "info", "warning", "error")
_CONTEXT_PREFIXES = ("<session_context>", "<hook_context>")
_SUMMARY_TAG = "<state_snapshot>"
_FILE_CONTENT_MARKER = "--- Content from referenced files ---"
_COMPACTION: Json = {"type": "compaction"}


class GeminiCliLogReader:
    """Reads a chat's original messages, ignoring the updates that shorten or replace them."""

    client = "Gemini CLI"

    def __init__(self) -> None:
        self.metadata = LogMetadata("gemini")
        self._messages: dict[object, Json] = {}  # by id, in order
        self._new_ids: list[str] = []  # of the messages added since any other kind of record
        self._original_keys: dict[str, object] = {}  # by a copy's id, the key of its original
        self._transcript = TranscriptBuilder()
        self._unanswered_ids: set[str] = set()
        self._model = ""

    def read_record(self, record: Json) -> None:
        match record:
            case {"id": str(message_id)} if "$patch" not in record:
                if message_id not in self._original_keys:
                    self._new_ids += [] if message_id in self._messages else [message_id]
                    self._messages[message_id] = record
                return
            case {"$rewindTo": str(message_id)}:
                self._rewind(self._original_keys.get(message_id, message_id))
            case {"$patch": {"removeIds": [_, *_]}}:
                self._discard_copies([self._messages.pop(key) for key in self._list_copy_ids()])
            case {"$set": {"messages": list(messages)}} if self._messages:
                self._discard_copies(
                    [item for item in messages if item["id"] not in self._messages]
                )
            case {"$set": {"messages": list(messages)}}:
                self._messages |= {message["id"]: message for message in messages}
            case {"sessionId": session_id}:
                self.metadata.fill_identity(session_id, None)
                self.metadata.is_subagent = record.get("kind") == "subagent"
                self._messages |= {item["id"]: item for item in record.get("messages", ())}
        self._new_ids.clear()

    def has_skipped_content(self, record: Json) -> bool:
        return any(
            message.get("content") and message.get("type") not in _MESSAGE_TYPES
            for message in record.get("messages", [record])
        )

    def build_body(self) -> Json:
        for message in self._messages.values():
            if message is _COMPACTION:
                self._transcript.add_compaction(None)
            elif message.get("type") == "gemini":
                self._read_reply(message)
            elif message.get("type") == "user":
                self._read_user_message(message)
        self.metadata.requests = self._transcript.list_requests()
        return {"model": self._model, "messages": list(self._transcript.iter_messages())}

    def _list_copy_ids(self) -> list[str]:
        """Return the ids of the messages that were appended to replace the history.

        After a compaction or a resume, Gemini CLI appends the new history under new ids, and
        then removes the old ids. An original reply differs from a copy in naming its model.
        """
        return [key for key in self._new_ids if "model" not in self._messages[key]]

    def _discard_copies(self, copies: list[Json]) -> None:
        """Map each of `copies` to the latest original with its text, so that it can be rewound."""
        keys_by_text = {_join_text(message): key for key, message in self._messages.items()}
        for copy in copies:
            text = _join_text(copy)
            self._original_keys[copy["id"]] = keys_by_text.get(text) if text else None
            if _SUMMARY_TAG in text and text not in keys_by_text:
                self._messages[object()] = _COMPACTION

    def _rewind(self, first_key: object) -> None:
        while first_key in self._messages:
            self._messages.popitem()

    def _read_reply(self, message: Json) -> None:
        self._model = get_string(message.get("model")) or self._model
        reply = self._transcript.add_message("assistant", None, message.get("timestamp"))
        reply.usage = _read_usage(message.get("tokens"), self._model)
        reply.append_text("content", _join_text(message))
        for thought in message.get("thoughts") or ():
            reply.append_text("reasoning_content", thought["description"])
        parts = _list_parts(message.get("content"))
        calls = [part["functionCall"] for part in parts if "functionCall" in part]
        for call in message.get("toolCalls") or calls:
            self._transcript.add_tool_call(reply, call["id"], call["name"], call.get("args") or {})
            self._unanswered_ids.add(call["id"])
            result_parts = _list_parts(call.get("result"))
            responses = [part for part in result_parts if "functionResponse" in part]
            own_responses = [p for p in responses if p["functionResponse"].get("id") == call["id"]]
            if result_parts:
                self._add_result(
                    call["id"],
                    own_responses if len(responses) > 1 else result_parts,
                    call.get("timestamp"),
                )

    def _read_user_message(self, message: Json) -> None:
        if "toolCalls" in message or "tokens" in message:
            raise AmbiguousRoleError("a user message has the fields of a reply")
        parts, time = _list_parts(message.get("content")), message.get("timestamp")
        if responses := [part for part in parts if "functionResponse" in part]:
            for part in responses:
                if (call_id := part["functionResponse"].get("id")) in self._unanswered_ids:
                    self._add_result(call_id, [part], time)
            return
        # The files that the user mentioned with `@` follow the prompt.
        texts = [part.get("text", "").strip() for part in parts]
        stop = texts.index(_FILE_CONTENT_MARKER) if _FILE_CONTENT_MARKER in texts else len(parts)
        if content := _convert_parts(parts[:stop]):
            prefix = get_text_prefix(content)
            is_context = prefix.startswith((*_CONTEXT_PREFIXES, _SUMMARY_TAG))
            self._transcript.add_message("user", content, time, "harness" if is_context else "")
        if file_content := _convert_parts(parts[stop:]):
            self._transcript.add_message("user", file_content, time, "tool")

    def _add_result(self, call_id: str, parts: list[Json], time: Any) -> None:
        self._unanswered_ids.discard(call_id)
        failed = any("error" in _get_response(part) for part in parts)
        self._transcript.add_tool_result(call_id, _convert_parts(parts), time, failed)


def read_project_directory(log_path: Path) -> str:
    """Return the directory that Gemini CLI records beside the `chats` directory of `log_path`."""
    for directory in log_path.absolute().parents[:2]:
        marker_path = directory.parent / ".project_root"
        if directory.name == "chats" and marker_path.is_file():
            return marker_path.read_text("utf-8", "replace").strip()
    return ""


def _list_parts(content: Any) -> list[Json]:
    """Normalize `content`, which is a string, a part, or a list of either."""
    items = content if isinstance(content, list) else [content]
    parts = ({"text": item} if isinstance(item, str) else item for item in items if item)
    return [part for part in parts if part.get("text", "") is not None]


def _join_text(message: Json) -> str:
    parts = _list_parts(message.get("content"))
    return "".join(part.get("text", "") for part in parts if not part.get("thought"))


def _get_response(part: Json) -> Json:
    response: Json = part.get("functionResponse", {}).get("response") or {}
    return response


def _convert_parts(parts: list[Json]) -> str | list[Json]:
    blocks = []
    for part in parts:
        match part, _get_response(part):
            case ({"text": text}, _) | (_, {"output": str(text)} | {"error": str(text)}):
                blocks.append(make_text_block(text))
            case {"inlineData": {"mimeType": media_type, "data": data}}, _:
                is_image, url = media_type.startswith("image/"), f"data:{media_type};base64,{data}"
                blocks.append(
                    make_image_block(url)
                    if is_image
                    else {"type": "file", "file": {"file_data": url}}
                )
            case _, response:
                blocks.append(make_text_block(dump_json(response or part)))
    return simplify_content(blocks)


def _read_usage(tokens: Any, model: str) -> RecordedUsage:
    """Convert `tokens`, whose `input` includes the cache and whose `output` excludes thoughts."""
    return RecordedUsage(
        model,
        sum_token_counts(tokens, "input"),
        sum_token_counts(tokens, "cached"),
        0,
        sum_token_counts(tokens, "output", "thoughts"),
    )
