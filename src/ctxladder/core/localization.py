"""Localized text: notices for the user, and phrases for the model's checkpoints and stubs."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Self

from ctxladder.core.messages import Message, Role, format_reference
from ctxladder.prompts import load_notices, load_phrases


class Notice(str):
    """A message for the user, in English.

    It keeps its template `key` and `values`, so that a host can format it in another language.
    """

    key: str
    values: dict[str, object]

    @classmethod
    def from_template(cls, key: str, **values: object) -> Self:
        """Return the notice for the template `key`, formatted with `values`."""
        notice = cls(load_notices()[key]["en"].format(**values))
        notice.key, notice.values = key, values
        return notice

    def said_in(self, language: str) -> str:
        """Return the notice's text in `language`, which is "en" or "zh"."""
        return load_notices()[self.key][language].format(**self.values)

    def format_all_languages(self) -> dict[str, str]:
        """Return the notice's text in every supported language, by language code."""
        return {language: self.said_in(language) for language in load_notices()[self.key]}


_HAN = re.compile(r"[\u4e00-\u9fff]")
_KANA = re.compile(r"[\u3040-\u30ff]")
_WORD = re.compile(r"[^\W\d\u4e00-\u9fff]+")

# Returns the handle that grants access to the conversation up to a log index.
HandleFactory = Callable[[int], str]


@dataclass(frozen=True)
class PromptFormatter:
    """Formats the text that ctxladder sends to the model.

    Attributes:
        language: The language code of the phrases.
        include_references: Whether to cite messages, which is useful only with an archive.
        create_handle: Set if the host prints handles after references.
        archive_tool_prefix: What precedes `archive_search` in the model's name for that tool,
            or None if the model is not known to have it.
    """

    language: str = "en"
    include_references: bool = True
    create_handle: HandleFactory | None = None
    archive_tool_prefix: str | None = None

    def format_phrase(self, phrase: str, **values: object) -> str:
        """Return the template named `phrase`, formatted with `values`."""
        return load_phrases(self.language)[phrase].format(**values)

    def format_citation(self, index: int) -> str:
        """Return a suffix such as " (#12)" that cites `index`, or "" without references."""
        return f" ({format_reference(index)})" if self.include_references else ""

    def format_handle(self, index: int) -> str:
        """Return the " handle=..." suffix for references up to `index`, or "" without handles."""
        return f" handle={self.create_handle(index)}" if self.create_handle else ""

    def format_archive_hint(self, index: int) -> str:
        """Return a clause that locates a truncated message's original, or "" without references."""
        location = format_reference(index) + self.format_handle(index)
        return self.format_phrase("where", reference=location) if self.include_references else ""

    def create_marker_formatter(self, index: int) -> Callable[[int], str]:
        """Return a function from an omitted character count to the truncation marker at `index`."""
        return lambda count: self.format_phrase(
            "gap", count=count, where=self.format_archive_hint(index)
        )


def select_recent_dialogue(newest_first: Iterable[Message]) -> list[Message]:
    """Return the newest 12 user and assistant messages that have authored text, newest first."""
    dialogue = (
        message
        for message in newest_first
        if message.role in (Role.USER, Role.ASSISTANT) and message.authored_text
    )
    return list(islice(dialogue, 12))


def detect_conversation_language(newest_first: Iterable[Message]) -> str:
    """Return "zh" if the recent dialogue is mostly Chinese, otherwise "en"."""
    return detect_text_language(
        " ".join(message.authored_text[:300] for message in select_recent_dialogue(newest_first))
    )


def detect_text_language(text: str) -> str:
    """Return "zh" if the start of `text` is mostly Chinese (not Japanese), otherwise "en"."""
    sample = text[:4000]
    han_count, kana_count = len(_HAN.findall(sample)), len(_KANA.findall(sample))
    return "zh" if han_count > len(_WORD.findall(sample)) and han_count > 10 * kana_count else "en"
