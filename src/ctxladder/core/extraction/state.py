"""Reads the log once, and accumulates everything that a checkpoint extracts from it.

The state is a cache: it depends only on the messages read. A restart rebuilds it exactly, so it
is never stored.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from ctxladder.core.attribution import attribute_reply, extract_user_reply
from ctxladder.core.extraction.actions import (
    Action,
    Verb,
    get_argument,
    parse_tool_call,
    parse_tool_result,
)
from ctxladder.core.extraction.instructions import Instructions, is_plan_approval
from ctxladder.core.extraction.short_replies import is_continuation
from ctxladder.core.extraction.statements import Reply
from ctxladder.core.extraction.user_messages import MessageKind, UserMessage, UserMessages
from ctxladder.core.extraction.working_set import WorkingSet
from ctxladder.core.messages import SCAN_BATCH_SIZE, InjectionKind, Message, Part, PartKind, Role
from ctxladder.core.text import CHECKPOINT_TAG

MAX_ANSWER_CHARACTERS = 3000
MAX_REPLY_COUNT = 1000
MAX_REPLY_CHARACTERS = 8000
_UNKNOWN_ACTION = Action(Verb.OTHER, "?", "", "", {})


class ExtractionState:
    """What has been extracted from the messages before `next_index`."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self.next_index = 0
        self.instructions = Instructions()
        self.user_messages = UserMessages()
        self.working_set = WorkingSet()
        self.replies: deque[Reply] = deque(maxlen=MAX_REPLY_COUNT)
        self._previous_reply = ""  # the previous message's text, if the assistant wrote it
        self.unanswered_reply: Reply | None = None  # followed by no user text or tool result yet
        self._open_actions: defaultdict[str, deque[Action]] = defaultdict(deque)  # by call ID

    def rewind(self, index: int) -> None:
        """Discard the state if it depends on the message at `index` or a later one."""
        if index < self.next_index:
            self._clear()

    def read_up_to(self, log: Sequence[Message], stop: int) -> None:
        """Make the state reflect exactly the messages before `stop`."""
        self.rewind(stop)
        while self.next_index < stop:
            for message in log[self.next_index : min(self.next_index + SCAN_BATCH_SIZE, stop)]:
                self._read_message(message, self.next_index)
                self.next_index += 1

    def is_request_pending(self, tail: Sequence[Message]) -> bool:
        """Return whether the messages in `tail`, which follow those read, start no new request."""
        reply = self.unanswered_reply
        final_reply = reply.text if reply and reply.is_final else ""
        for message in tail:
            if message.role is Role.ASSISTANT:
                final_reply = "" if message.get_parts(PartKind.CALL) else message.authored_text
            elif message.has_user_text and not is_continuation(message.authored_text, final_reply):
                return False
        return True

    def _read_message(self, message: Message, index: int) -> None:
        previous_reply, self._previous_reply = self._previous_reply, ""
        if previous_reply:
            message = attribute_reply(message, previous_reply)
        if message.role is Role.ASSISTANT:
            self._read_reply(message, index)
        for part in message.parts:
            if part.kind is PartKind.CALL:
                self._open_actions[part.call_id].append(parse_tool_call(part))
            elif part.kind is PartKind.RESULT:
                self._read_result(part, index)
            elif part.injected is InjectionKind.CONTEXT:
                self._import_checkpoint(part.text, index)
            elif part.injected is InjectionKind.OUTPUT and not message.has_user_text:
                self.user_messages.record_reply("")
                self.unanswered_reply = None
        self.instructions.add_message(message, index)
        if message.role is Role.USER:
            media = message.get_parts(PartKind.MEDIA)
            attachment_count = sum(part.injected is not InjectionKind.OUTPUT for part in media)
            if message.authored_text or attachment_count:
                attributes = {"name": message.name, "attachments": str(attachment_count or "")}
                self.user_messages.add_typed_text(
                    index, message.authored_text, attributes, self.unanswered_reply
                )
                self.unanswered_reply = None

    def _read_reply(self, message: Message, index: int) -> None:
        text, is_final = message.authored_text, not message.get_parts(PartKind.CALL)
        self._open_actions.clear()
        self._previous_reply = text
        self.unanswered_reply = Reply(index, text, is_final)
        self.user_messages.record_reply(text if is_final else "")
        if len(text) > MAX_REPLY_CHARACTERS:
            text = f"{text[: MAX_REPLY_CHARACTERS - 2000]}\n{text[-2000:]}"
        if text:
            self.replies.append(Reply(index, text, is_final))

    def _read_result(self, result: Part, index: int) -> None:
        self.unanswered_reply = None
        open_actions = self._open_actions[result.call_id]
        action = open_actions.popleft() if open_actions else _UNKNOWN_ACTION
        outcome, attributes = parse_tool_result(result, action), {"via": action.tool}
        if action.verb is Verb.READ and not outcome.has_failed:
            self.instructions.add_file_read(action.target, result.text, index)
        self.instructions.update_plan_mode(action, outcome, result.text, index)
        is_answer = action.verb is Verb.ASK and not outcome.has_failed
        if answer := extract_user_reply(action.tool, result.text, is_answer):
            if is_answer and len(answer) < 100:
                attributes["answering"] = action.text[:400]
            text = answer[:MAX_ANSWER_CHARACTERS]
            self.user_messages.add(UserMessage(index, text, attributes, MessageKind.TOOL_ANSWER))
        elif action.normalized_tool == "exitplanmode":
            if is_plan_approval(action, outcome):
                plan = get_argument(action.arguments, "plan") or outcome.output
                attributes |= {"by": "assistant", "role": "approved plan"}
                self.user_messages.add(
                    UserMessage(index, plan, attributes, MessageKind.APPROVED_PLAN)
                )
        elif not self.instructions.add_result(action, outcome, index):
            self.working_set.add_result(action, outcome, index)

    def _import_checkpoint(self, text: str, index: int) -> None:
        """Import `text` if it is a checkpoint, which this archive then does not know."""
        if not text.lstrip().startswith(CHECKPOINT_TAG):
            return
        self.instructions.import_checkpoint(text, index)
        self.user_messages.import_checkpoint(text, index)
        tiers = text.partition("\n<work-notes>\n")[2] or text.partition("\n<tier")[2]
        lines = tiers.partition("\n<working-set>")[0].splitlines()[1:]
        summary = "\n".join(line for line in lines if not line.startswith("<"))
        self.replies.append(Reply(index, summary, is_final=True))
