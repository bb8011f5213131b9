"""Role order: where notes and separators go, so that an edit keeps a request valid.

Some chat templates require user and assistant messages to alternate, and reject a user message
after a tool result. A separator is a message without meaningful content that satisfies them.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from ctxladder.core.messages import Message, Role
from ctxladder.core.view import Context, InsertMessage, Placement


def assign_placement(
    note: InsertMessage, context: Context, requires_alternation: bool
) -> InsertMessage:
    """Return `note` with a valid index and placement.

    It moves before trailing system messages, because Anthropic rejects a user message after one.
    """
    index = note.index
    while index > context.view.cut and context.log[index].role is Role.SYSTEM:
        index -= 1
    message, placement = context.log[index], Placement.SEPARATE
    if message.has_user_text:
        placement = Placement.APPENDED
    elif _needs_separator(message.role, Role.USER, requires_alternation):
        placement = Placement.AFTER_SEPARATOR
    return replace(note, index=index, placement=placement)


def find_separated_indexes(
    log: Sequence[Message], cut: int, retained_indexes: Sequence[int], requires_alternation: bool
) -> tuple[int, ...]:
    """Return the indexes that need a separator before them once the prefix is replaced.

    Messages that are adjacent in `log` never get one.
    """
    separated_indexes = []
    previous_role, adjacent_index = Role.USER, -1  # the checkpoint
    for index in (*retained_indexes, *range(cut, min(cut + 1, len(log)))):
        role = log[index].role
        if index != adjacent_index and _needs_separator(previous_role, role, requires_alternation):
            separated_indexes.append(index)
        previous_role, adjacent_index = role, index + 1
    return tuple(separated_indexes)


def _needs_separator(previous_role: Role, role: Role, requires_alternation: bool) -> bool:
    if previous_role is Role.ASSISTANT:
        return role in (Role.ASSISTANT, Role.SYSTEM)
    return role is Role.USER and (requires_alternation or previous_role is Role.SYSTEM)
