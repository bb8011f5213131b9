"""Converting a view of the log to outgoing messages."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import takewhile
from typing import Any, cast

from ctxladder.archive.base import Alias
from ctxladder.core.messages import Role, hash_digest
from ctxladder.core.text import NOTE_DELIMITER
from ctxladder.core.view import Context, InsertMessage, Placement, View
from ctxladder.engine.history import HistoryResolver
from ctxladder.formats import roles
from ctxladder.formats.chat import ChatMessage, make_user_message, read_message, render_message
from ctxladder.formats.json_values import Json
from ctxladder.formats.provider_state import remove_indexed_citations

# A message, its log index, and whether it is inserted after that index.
_Outgoing = tuple[Json, int, bool]


def render_messages(
    context: Context, history: HistoryResolver, raw_inputs: Sequence[Any]
) -> list[Json]:
    """Return the messages to send. An unedited one is the caller's object from `raw_inputs`."""
    renderer = _Renderer(context, history, raw_inputs)
    messages = [raw for raw, _, _ in renderer.iterate_checkpoint()]
    for indexes, is_edited in context.split_at_edits():
        if not is_edited and (input_slice := history.find_unchanged_inputs(indexes)):
            messages += raw_inputs[input_slice]
        else:
            messages += (raw for raw, _, _ in renderer.iterate_messages(indexes))
    return messages


def render_prefix(context: Context, history: HistoryResolver, cut: int) -> list[Json]:
    """Return the outgoing messages that stand for the originals before `cut`."""
    return [raw for raw, index, _ in _iterate_outgoing(context, history) if index < cut]


def compute_aliases(context: Context, history: HistoryResolver) -> dict[bytes, Alias]:
    """Return what maps the rendered view back to the originals, by outgoing prefix hash."""
    log, aliases = history.log, {}
    outgoing_hash, previous_index = history.hash_seed, -1
    edited_indexes = {*context.view.stubs, *(note.index for note in context.view.inserted_messages)}
    for raw, index, is_inserted in _iterate_outgoing(context, history):
        message = log[index]
        if is_inserted or index in edited_indexes or message.signed_tokens:
            message = read_message(raw, "a message")
        outgoing_hash = hash_digest(outgoing_hash, message.digest)
        original_hash = log.prefix_hashes[index]
        is_edited = history.compute_hash(index, message.digest) != original_hash
        if index != previous_index + 1 or is_edited:
            aliases[outgoing_hash] = Alias(original_hash, index, is_inserted, log.loader.session_id)
        previous_index = index
    return aliases


def _iterate_outgoing(context: Context, history: HistoryResolver) -> Iterator[_Outgoing]:
    renderer = _Renderer(context, history)
    yield from renderer.iterate_checkpoint()
    yield from renderer.iterate_messages(context.visible_messages)


@dataclass
class _Renderer:
    context: Context
    history: HistoryResolver
    raw_inputs: Sequence[Any] = ()

    def iterate_checkpoint(self) -> Iterator[_Outgoing]:
        """Yield the checkpoint, if any, with the cache marker of a compacted message."""
        view = self.context.view
        if view.checkpoint:
            marker = self.history.find_hidden_marker(self.context.tokens_by_index.__contains__)
            yield make_user_message(view.checkpoint.text, marker), view.cut - 1, True

    def iterate_messages(self, indexes: Iterable[int]) -> Iterator[_Outgoing]:
        """Yield the visible messages at `indexes`, with their separators and notes."""
        context, view = self.context, self.context.view
        for index in indexes:
            message = cast("ChatMessage", context.visible_messages[index])
            if index in view.separated_indexes:
                role = "assistant" if message.role is Role.USER else "user"
                earlier_indexes = takewhile(index.__gt__, context.visible_messages)
                previous_index = max(earlier_indexes, default=view.cut - 1)
                yield _make_separator(role, context), previous_index, True
            input_index = None if message.forgotten else self._input_indexes.get(index)
            given = None if input_index is None else self.history.inputs[input_index]
            raw = _render_original(view, index, message, given)
            if notes := self._notes_by_index.get(index):
                yield from _attach_notes(raw, index, notes, context)
            elif self.raw_inputs and input_index is not None and given and raw is given.raw:
                yield self.raw_inputs[input_index], index, False
            else:
                yield raw, index, False

    @cached_property
    def _input_indexes(self) -> dict[int, int]:
        return self.history.map_to_inputs(next(iter(self.context.visible_messages)))

    @cached_property
    def _notes_by_index(self) -> dict[int, list[InsertMessage]]:
        notes_by_index = defaultdict(list)
        for note in self.context.view.inserted_messages:
            notes_by_index[note.index].append(note)
        return notes_by_index


def _render_original(
    view: View, index: int, original: ChatMessage, given: ChatMessage | None
) -> Json:
    """Return the message at `index` under `view`, without notes; `given.raw` if it is unedited.

    `given` is the caller's version of it, which has the current cache markers.
    """
    stubs = view.stubs.get(index, {})
    message = given if given and _is_equivalent(given, original, stubs) else original
    drop_thinking = index < view.drop_thinking_before_index and message.signed_tokens > 0
    is_edited = stubs or drop_thinking or message.sanitized or message.original_digest
    raw: Json = message.raw
    if message is not given or is_edited:
        raw = render_message(message, stubs, drop_thinking)
    if given and message.has_user_text and given.cache_marker != message.cache_marker:
        raw = roles.replace_cache_marker(raw, given.cache_marker)
    has_stale_citations = message.provider_state.has_citations and view.drops_citations(index)
    return remove_indexed_citations(raw) if has_stale_citations else raw


def _is_equivalent(given: ChatMessage, original: ChatMessage, stubs: Collection[int]) -> bool:
    """Return whether `given` differs from `original` at most in the parts that `stubs` replace."""
    if not stubs:
        return given.digest == original.digest
    return len(given.parts) == len(original.parts) and all(
        index in stubs or part.text == original.parts[index].text
        for index, part in enumerate(given.parts)
    )


def _attach_notes(
    raw: Json, index: int, notes: Sequence[InsertMessage], context: Context
) -> Iterator[_Outgoing]:
    """Yield the message `raw` and its `notes`."""
    texts = {each: [note.text for note in notes if note.placement is each] for each in Placement}
    yield reduce(roles.append_note, texts[Placement.APPENDED], raw), index, False
    yield from ((make_user_message(text), index, True) for text in texts[Placement.SEPARATE])
    if text := NOTE_DELIMITER.join(texts[Placement.AFTER_SEPARATOR]):
        yield _make_separator("assistant", context), index, True
        yield make_user_message(text), index, True


def _make_separator(role: str, context: Context) -> Json:
    return roles.make_separator(role, (each.raw for each in context.visible_messages.values()))
