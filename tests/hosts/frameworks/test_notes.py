"""A note that is appended to a user message reaches the framework's model."""

import pytest
from langchain_core.messages import HumanMessage
from pydantic_ai import messages as ai

from ctxladder.formats.roles import append_note
from ctxladder.hosts.frameworks.adapter import OutgoingMessage
from ctxladder.hosts.frameworks.langchain.transcript import LangChainTranscript
from ctxladder.hosts.frameworks.pydantic_ai.transcript import PydanticTranscript

URL = "https://shop.example/a.png"
LANGCHAIN_IMAGE, PYDANTIC_IMAGE = {"type": "image", "url": URL}, ai.ImageUrl(URL)


def restore_with_note(transcript):
    [source] = transcript.chat_messages
    outgoing = OutgoingMessage(append_note(source, "Note"), source)
    [message] = transcript.restore_messages([outgoing], ())
    return message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Why?", "Why?\n\nNote"),
        (["Why?", LANGCHAIN_IMAGE], ["Why?", LANGCHAIN_IMAGE, {"type": "text", "text": "Note"}]),
    ],
)
def test_langchain_message_gets_note(content, expected):
    assert restore_with_note(LangChainTranscript([HumanMessage(content)], None)).content == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Why?", "Why?\n\nNote"),
        ([PYDANTIC_IMAGE, "Why?"], [PYDANTIC_IMAGE, "Why?\n\nNote"]),
        (["Why?", PYDANTIC_IMAGE], ["Why?", PYDANTIC_IMAGE, "Note"]),
    ],
)
def test_pydantic_ai_prompt_gets_note(content, expected):
    transcript = PydanticTranscript([ai.ModelRequest([ai.UserPromptPart(content)])], None)
    assert restore_with_note(transcript).parts[0].content == expected
