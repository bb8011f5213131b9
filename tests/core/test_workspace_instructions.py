from ctxladder.core.extraction.instructions import Instructions
from ctxladder.formats.chat import read_message
from tests.support.conversations import make_assistant, make_user

OPENING = "The following workspace instructions may be relevant to your work."
REPLACEMENT = "This complete workspace instruction baseline replaces all earlier ones. "


def make_turn(reminder):
    texts = "Go on.", f"<system-reminder>\n{reminder}\n</system-reminder>"
    return make_user([{"type": "text", "text": text} for text in texts])


def test_dsh_instructions_are_kept_and_replaced_in_any_turn():
    instructions = Instructions()
    instructions.add_message(read_message(make_assistant("Done."), "a reply"), 0)
    for index, text in enumerate(
        (f"{OPENING}\nUse tabs.", f"{REPLACEMENT}{OPENING}\nUse make."), 1
    ):
        instructions.add_message(read_message(make_turn(text), "a turn"), index)
        assert [instruction.text for instruction in instructions] == [text]
