"""Which text in a user-role message or a tool result the user typed.

Clients do not escape the files and output that they relay, so relayed text can contain any tag
or phrase. A marker of user text is therefore trusted only at an offset that relayed text cannot
occupy, and a wrapper extends to the last closing tag. Ambiguous text is not the user's.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from ctxladder.core.client_text import (
    CLIENT_COMPACTION_NAME,
    is_client_prompt,
    is_model_written,
    is_relay_notice,
)
from ctxladder.core.messages import HOST_STATE_NAME, InjectionKind, Message, Part, PartKind, Segment
from ctxladder.core.text import CHECKPOINT_TAG, NOTE_DELIMITER, RECALL_TAG, replace_lone_surrogates

# Tool names are compared whole, after `_normalize_name`.
_QUESTION_TOOLS = frozenset(
    "askuser askuserquestion askuserquestions askuserinput askhuman askfollowup"
    " askfollowupquestion requestuserinput".split()
)
# These names also fit a data accessor, so the call must have a `_QUESTION_ARGUMENT`.
_AMBIGUOUS_QUESTION_TOOLS = frozenset({"userinput", "getuserinput", "question", "human"})
_QUESTION_ARGUMENT = re.compile(r'"(?:questions?|prompt)"\s*:')
# Cline, Roo Code and Kilo Code return the user's reply to these in one of `_USER_TAGS`.
_REPLY_TOOLS = frozenset(
    "askfollowupquestion attemptcompletion planmoderespond planmoderesponse".split()
)
# The client writes the start of these tools' results, so no file or page can imitate a refusal.
_REFUSABLE_TOOLS = frozenset(
    "edit multiedit write notebookedit editfile writefile applypatch enterplanmode exitplanmode"
    " writetofile replaceinfile applydiff insertcontent searchandreplace switchmode"
    " updatetodolist".split()
)
# The same holds for these in Cline and its forks, but not for other tools of the same name.
_CLINE_REFUSABLE_TOOLS = frozenset({"executecommand", "searchfiles", "browseraction"})

_CONTEXT_NAMES = ("harness", "system", HOST_STATE_NAME, CLIENT_COMPACTION_NAME)
_CONTEXT_OPENINGS = (
    CHECKPOINT_TAG,
    RECALL_TAG,
    "<pinned ",
    "<environment_context>",
    "<user_instructions>",
    "# AGENTS.md instructions for ",
    "Base directory for this skill: ",
    "<skill>\n<name>",
    "Current runtime context. This snapshot",
    "Current runtime context: none. Earlier",
)
_APPENDED_NOTE = re.compile(f"{NOTE_DELIMITER}(?:{RECALL_TAG}|<pinned )")
_LOCAL_COMMAND_CAVEAT = "<local-command-caveat>"  # Claude Code ran the next block's command itself
_DSH_SUMMARY_TAG = "compacted-summary"  # encloses several blocks
_ENVIRONMENT_TAG = "<environment_details>"

_USER_TAGS = "task|feedback|answer|user_message|user_query|userRequest"
_USER_OPENING = re.compile(rf"\s*+<({_USER_TAGS})>")
_CLINE_HEADER = re.compile(r"\s*+\[([\w.-]++)(?:\]| .*?\]) Result:", re.DOTALL)
_CLINE_REFUSAL = re.compile(
    r"\s*+The user (?:denied|approved) this operation(?: and|\. The user) provided the following"
    r" (?:feedback|context):"
)
_CLINE_REPLY_PREFACE = re.compile(
    r"\s*+(?:The user has provided feedback on the results\.[^\n<]*+"
    r"|\[The user has switched to ACT MODE[^\n<]*+\s*+The user also provided[^\n<]*+)?"
)
# What precedes user text in a block that is not a tool result.
_CLINE_PREFACE = re.compile(
    r"\s*+(?:(?:\[TASK RESUMPTION\][^<]*?)?"
    r"(?:New instructions for task continuation|New message to respond to with [^\n:]{0,200}+):"
    r"|The user provided the following feedback:|You seem to be having trouble proceeding\.[^\n<]*+"
    r"|The user has provided feedback on the results\.[^\n<]*+)"
)
_CLINE_NOTICE = re.compile(
    r"\s*+(?:\[TASK RESUMPTION\]|\[ERROR\] You did not use a tool|\[NOTE\] Some previous"
    r"|Tool \[\w+\] was not executed|Skipping tool \[|# (?:task_progress|TODO LIST UPDATE) )"
)
_CLAUDE_REFUSAL = re.compile(r"The user doesn't want[^\n]{0,300}?the user said:")
_CLAUDE_REFUSAL_SUFFIX = "\n\nNote: The user's next message"

# The start of a result that has no closing marker, and so extends to the end of the message.
_RESULT_HEADER = re.compile(
    r"""[\s#*\[]*+(?:
        (?:observation(?:\ \d+)?|stdout|stderr|(?:tool|function|command|code|execution|action)
            [ _](?:call[ _]|execution[ _])?(?:results?|outputs?|responses?|logs|error))
        (?:\ (?:of|for|from)\ [^\n:]{1,100}|\ ?[(\[][^\n:]{1,100}|\ `[^\n:]{1,100})?
        [ *]*+(?:[:\]\n]|\Z)
        |(?:result|output)\ (?:of|from)\ [^\n:]{0,100}(?:tool|function|`)[^\n:]{0,100}:
        |(?:tool|function)\ [^\s]{1,100}\ (?:returned|result|output)[^\n:]{0,30}:
        |exitcode:\ -?\d|call\ id:\ |```(?:tool_)?(?:output|result)
        |\{\s*+"(?:tool(?:_name|_call_id|_result|_response|_output)?|observation)"\s*+:
        |(?-i:[a-z]++_\w++\ for\ '[^\n]*'\]|I\ ran\ this\ command:
            |I\ added\ these\ files\ to\ the\ chat
            |I\ have\ \*added\ these\ files|Called\ the\ \w+\ tool\ with)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_ATTACHMENT_HEADER = re.compile(r"^--- Content from referenced (?:files|context) ---", re.MULTILINE)

_TAG = re.compile(r"<(/?)([A-Za-z][\w:-]{0,60}+)(?:\s[^<>]{0,1000}+)?>")
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A tag is a wrapper if the last word of its name is in one of these sets.
_OUTPUT_WORDS = frozenset(
    "result results response responses output outputs observation stdout stderr returncode"
    " notification".split()
)
_ATTACHMENT_WORDS = frozenset(
    "reminder attachment attachments file files content contents document documents selection"
    " diagnostics data info context caveat".split()
)
# Wrappers that are recognized in mid-line too, and whatever their last word.
_CLIENT_TAGS = frozenset(
    "system-reminder system_reminder environment_details file_content folder_content url_content"
    " git_working_state git_commit tool_result tool_response tool_use_error turn_aborted"
    " reminderInstructions".split()
)

_TEXT_CALL = re.compile(
    r"^[ *]*Action(?: \d+)?[ *]*:[ *]*(?P<action>[\w.-]+)[ *]*(?:[\[(]|\s+[ *]*Action Input)"
    r"|<function=(?P<function>[\w.-]+)>"
    r'|^[ {]*"(?:tool|tool_name|action)": ?"(?P<json>[\w. -]+)",\s*'
    r'"(?:action_input|tool_input|arguments|args|parameters|input)"'
    r"|</(?P<tag>tool|invoke|bash|(?:tool|function)_(?:calls?|use|code)|(?:read|write|edit|replace"
    r"|apply|run|execute|search|list|fetch|get|use|web|browser)(?:_\w+)?)>\s*\Z",
    re.MULTILINE,
)
_FINAL_ACTIONS = frozenset({"finish", "finalanswer"})
TEXT_CALL_SCAN_LENGTH = 20_000  # characters at the end of an assistant message


def attribute_parts(parts: Sequence[Part], name: str) -> None:
    """Set `injected` and `segments` on the parts of a user-role message with this `name`."""
    text_parts = [part for part in parts if part.kind is PartKind.TEXT]
    if name == "tool":
        for part in text_parts:
            part.injected = InjectionKind.OUTPUT
    else:
        texts = [_remove_appended_notes(part.text) for part in text_parts]
        scanner = _BlockScanner(texts)
        for index, part in enumerate(text_parts):
            note = Segment(len(texts[index]), len(part.text), InjectionKind.CONTEXT)
            notes = [note] if note.start < note.stop else []
            _set_segments(part, [*scanner.scan_block(index), *notes])
            if name in _CONTEXT_NAMES:
                is_output = part.injected is InjectionKind.OUTPUT
                part.injected = InjectionKind.OUTPUT if is_output else InjectionKind.CONTEXT
                part.segments = ()
    has_output = name == "tool" or any(part.injected is InjectionKind.OUTPUT for part in text_parts)
    for part in parts:
        if part.kind is PartKind.MEDIA and (has_output or part.text):
            part.injected = InjectionKind.OUTPUT if has_output else InjectionKind.ATTACHMENT


def attribute_reply(message: Message, previous_prose: str) -> Message:
    """`message` as tool output, if the assistant's `previous_prose` is a tool call in text.

    This covers text protocols whose results have no marker. Otherwise returns `message` itself.
    """
    if not message.has_user_text or not _has_text_call(previous_prose):
        return message
    first_text = message.get_parts(PartKind.TEXT)[0].text
    if _CLINE_HEADER.match(first_text) or _CLINE_PREFACE.match(first_text):
        return message
    parts = tuple(
        part
        if part.kind is PartKind.RESULT
        else replace(part, injected=InjectionKind.OUTPUT, segments=())
        for part in message.parts
    )
    return replace(message, parts=parts)


def is_question_call(call: Part) -> bool:
    """Whether the result of `call` is the user's answer."""
    name = _normalize_name(call.name)
    if name in _AMBIGUOUS_QUESTION_TOOLS:
        return bool(_QUESTION_ARGUMENT.search(call.text))
    return name in _QUESTION_TOOLS


def extract_user_reply(tool_name: str, text: str, is_answer: bool) -> str:
    """The user's answer or reason for a refusal in the tool result `text`, or "".

    `is_answer` says that the call asked the user a question and did not fail.
    """
    name = _normalize_name(tool_name)
    header = _CLINE_HEADER.match(text)
    start = header.end() if header and header[1] == tool_name else 0
    if segment := _find_cline_reply(name, text, start):
        return segment.get_prose(text).strip()
    if name in _REFUSABLE_TOOLS | _CLINE_REFUSABLE_TOOLS and (reason := _parse_json_refusal(text)):
        return reason
    if name in _REFUSABLE_TOOLS | _QUESTION_TOOLS and (refusal := _CLAUDE_REFUSAL.match(text)):
        text = text[refusal.end() :].partition(_CLAUDE_REFUSAL_SUFFIX)[0]
    elif not is_answer or start:
        return ""
    segments = _split_wrappers(text, 0)
    return "".join(each.get_prose(text) for each in segments if not each.injected).strip()


class _BlockScanner:
    """Attributes the text blocks of one message, in order."""

    def __init__(self, texts: list[str]) -> None:
        self._texts = texts
        self._has_environment = any(_ENVIRONMENT_TAG in text for text in texts)
        self._pending_tool: str | None = None  # set if the previous block was only a header
        self._remainder: InjectionKind | None = None  # the origin of all later unmarked blocks
        self._is_cline = False
        self._wrapper_stop = 0  # the index after the last block of a multi-block wrapper
        self._last_closing = {
            tag[2]: index
            for index, text in enumerate(texts if len(texts) > 1 else ())
            for tag in _TAG.finditer(text)
            if tag[1]
        }

    def scan_block(self, index: int) -> list[Segment]:
        text = self._texts[index]
        if self._pending_tool is not None:
            tool, self._pending_tool = self._pending_tool, None
            return _surround(_find_cline_reply(tool, text, 0), text, InjectionKind.OUTPUT)
        if index < self._wrapper_stop:
            return _surround(None, text, InjectionKind.OUTPUT)
        if self._remainder and text[:200].lstrip().startswith(_ENVIRONMENT_TAG):
            return _surround(None, text, InjectionKind.ATTACHMENT)
        if (self._is_cline or not self._remainder) and (segments := self._scan_cline(text)):
            self._is_cline, self._remainder = True, InjectionKind.OUTPUT
            return segments
        if self._remainder:
            return _surround(None, text, self._remainder)
        if text[:200].lstrip().startswith(_CONTEXT_OPENINGS) or is_client_prompt(text):
            return _surround(None, text, InjectionKind.CONTEXT)
        if is_model_written(text):
            self._wrapper_stop = self._last_closing.get(_DSH_SUMMARY_TAG, index) + 1
            return _surround(None, text, InjectionKind.OUTPUT)
        if (
            index
            and self._texts[index - 1].startswith(_LOCAL_COMMAND_CAVEAT)
            and text.startswith("<command-name>")
        ):
            return _surround(None, text, InjectionKind.ATTACHMENT)
        if _RESULT_HEADER.match(text) or is_relay_notice(text):
            self._remainder = InjectionKind.OUTPUT
            return _surround(None, text, InjectionKind.OUTPUT)
        return self._scan_unmarked(index)

    def _scan_cline(self, text: str) -> list[Segment]:
        if header := _CLINE_HEADER.match(text):
            tool = _normalize_name(header[1])
            if text.rstrip().endswith("] Result:"):
                self._pending_tool = tool if header.end() == len(text.rstrip()) else ""
            return _surround(
                _find_cline_reply(tool, text, header.end()), text, InjectionKind.OUTPUT
            )
        preface = _CLINE_PREFACE.match(text)
        if preface and (segment := _match_user_tag(text, preface.end())):
            return _surround(segment, text, InjectionKind.ATTACHMENT)
        return _surround(None, text, InjectionKind.ATTACHMENT) if _CLINE_NOTICE.match(text) else []

    def _scan_unmarked(self, index: int) -> list[Segment]:
        text = self._texts[index]
        tagged = _match_user_tag(text, 0)
        if tagged and (self._has_environment or "(see below for " in tagged.get_prose(text)):
            self._is_cline, self._remainder = True, InjectionKind.ATTACHMENT
            return _surround(tagged, text, InjectionKind.ATTACHMENT)
        if header := _ATTACHMENT_HEADER.search(text):
            self._remainder = InjectionKind.ATTACHMENT
            attachment = Segment(header.start(), len(text), InjectionKind.ATTACHMENT)
            prefix = text[: header.start()]
            return [*_split_wrappers(prefix, 0), attachment] if prefix.strip() else [attachment]
        segments = _split_wrappers(text, tagged.stop if tagged else 0)
        if segments and segments[-1].injected:
            self._extend_wrapper(index)
        return [tagged, *segments] if tagged else segments

    def _extend_wrapper(self, index: int) -> None:
        """If the block leaves a wrapper open, the wrapper includes the blocks up to its end."""
        text = self._texts[index].strip()
        tags = [tag for tag in _TAG.finditer(text) if _classify_tag(tag[2])]
        if tags and not (tags[-1][1] and tags[-1][2] == tags[0][2]):
            closing_index = self._last_closing.get(tags[0][2], -1)
            if closing_index > index:
                self._wrapper_stop = closing_index + 1
            elif text == tags[0][0]:
                self._wrapper_stop = len(self._texts)


def _split_wrappers(text: str, start: int) -> list[Segment]:
    """`text[start:]` as user text around one range, from the first wrapper to the last."""
    tags = [tag for tag in _TAG.finditer(text, start) if _classify_tag(tag[2])]
    last_closing = {tag[2]: tag.end() for tag in tags if tag[1]}
    first_offset = len(text) - len(text[start:].lstrip())
    wrapper_start, wrapper_stop, origin = len(text), 0, None
    for tag in tags:
        if tag[1] or tag[0].endswith("/>"):
            continue
        is_closed = last_closing.get(tag[2], 0) > tag.start()
        is_client_tag = tag[2] in _CLIENT_TAGS
        starts_line = text[tag.start() - 1 : tag.start()] == "\n"
        if origin is None:
            is_leading = tag.start() == first_offset
            if not is_leading and sum((is_closed, is_client_tag, starts_line)) < 2:
                continue
            wrapper_start, origin = tag.start(), _classify_tag(tag[2])
            if is_leading and origin is InjectionKind.OUTPUT:  # clients append notes to a result
                return [Segment(start, len(text), origin)]
        elif not is_closed and not is_client_tag:
            continue
        wrapper_stop = max(wrapper_stop, last_closing[tag[2]] if is_closed else len(text))
    if origin is None:
        return [Segment(start, len(text))] if text[start:].strip() or not start else []
    before = [Segment(start, wrapper_start)] if text[start:wrapper_start].strip() else []
    after = [Segment(wrapper_stop, len(text))] if text[wrapper_stop:].strip() else []
    if after and (tagged := _match_user_tag(text, wrapper_stop)):
        after = [tagged] if tagged.stop >= len(text.rstrip()) else after
    return [*before, Segment(wrapper_start, wrapper_stop, origin), *after]


def _classify_tag(name: str) -> InjectionKind | None:
    last_word = "".join(_NAME_WORD.findall(name)[-1:]).lower()
    if last_word in _OUTPUT_WORDS:
        return InjectionKind.OUTPUT
    return (
        InjectionKind.ATTACHMENT if name in _CLIENT_TAGS or last_word in _ATTACHMENT_WORDS else None
    )


def _match_user_tag(text: str, start: int) -> Segment | None:
    """A user tag at `start`. It ends at its first closing tag, since attached files follow it."""
    opening = _USER_OPENING.match(text, start)
    if not opening or (stop := text.find(f"</{opening[1]}>", opening.end())) < 0:
        return None
    return Segment(opening.start(1) - 1, stop + len(f"</{opening[1]}>"), tag=opening[1])


def _find_cline_reply(tool: str, text: str, start: int) -> Segment | None:
    """The user's text in a result of the normalized `tool`, whose body begins at `start`."""
    preface = None
    if tool in _REPLY_TOOLS:
        preface = _CLINE_REPLY_PREFACE.match(text, start)
    elif tool in _REFUSABLE_TOOLS or tool in _CLINE_REFUSABLE_TOOLS:
        preface = _CLINE_REFUSAL.match(text, start)
    return _match_user_tag(text, preface.end()) if preface else None


def _parse_json_refusal(text: str) -> str:
    """Roo Code's form of a refusal. After an approval, the tool's output follows the object."""
    if not text.startswith(('{"status":"denied"', '{"status":"approved"')):
        return ""
    try:
        feedback = json.JSONDecoder().raw_decode(text)[0].get("feedback")
    except (ValueError, RecursionError):
        return ""
    return replace_lone_surrogates(feedback).strip() if isinstance(feedback, str) else ""


def _remove_appended_notes(text: str) -> str:
    """Return `text` without the recall and pin notes that an earlier step appended to it."""
    has_note = text.endswith(("</recalled>", "</pinned>"))
    return text[: match.start()] if has_note and (match := _APPENDED_NOTE.search(text)) else text


def _surround(user_segment: Segment | None, text: str, origin: InjectionKind) -> list[Segment]:
    """Segments for `text`, in which all but `user_segment` has this `origin`."""
    if user_segment is None:
        return [Segment(0, len(text), origin)]
    before = Segment(0, user_segment.start, origin)
    after = Segment(user_segment.stop, len(text), origin)
    return [each for each in (before, user_segment, after) if text[each.start : each.stop].strip()]


def _set_segments(part: Part, segments: list[Segment]) -> None:
    if all(segment.injected for segment in segments):
        part.injected = segments[0].injected
    elif segments != [Segment(0, len(part.text))]:
        # Segments are contiguous: the whitespace between two belongs to the later one.
        stops = [*(segment.stop for segment in segments[:-1]), len(part.text)]
        part.segments = tuple(
            replace(segment, start=start, stop=stop)
            for segment, start, stop in zip(segments, [0, *stops], stops, strict=False)
        )


def _has_text_call(prose: str) -> bool:
    if prose.endswith(("?", "？")):
        return False
    calls = list(_TEXT_CALL.finditer(prose[-TEXT_CALL_SCAN_LENGTH:]))
    if not calls or "Final Answer:" in calls[-1].string[calls[-1].end() :]:
        return False
    name = _normalize_name(next(filter(None, calls[-1].groups())))
    return name not in _FINAL_ACTIONS | _QUESTION_TOOLS | _REPLY_TOOLS


def _normalize_name(tool_name: str) -> str:
    return re.sub(r"[ _-]", "", tool_name).lower()
