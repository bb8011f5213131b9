"""The originals of one branch. Only those in use are in memory; the rest load on demand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import overload

from ctxladder.archive.base import Archive, ConflictError
from ctxladder.archive.branch import parse_stored
from ctxladder.core.errors import ArchiveError
from ctxladder.core.localization import select_recent_dialogue
from ctxladder.core.messages import SCAN_BATCH_SIZE, Message
from ctxladder.engine.redactor import Redactor
from ctxladder.engine.request import OmissionError
from ctxladder.formats.chat import ChatMessage


@dataclass
class MessageLoader:
    """Loads a session's archived originals, with a placeholder for each forgotten one."""

    archive: Archive
    session_id: int
    redactor: Redactor
    can_host_resend: bool = False  # then an unreadable message raises `OmissionError`

    def load_messages(self, prefix_hashes: list[bytes]) -> list[ChatMessage]:
        if not self.archive.is_open:  # a thread that outlives its session must not reopen it
            raise ConflictError("the archive has been closed")
        try:
            stored = self.archive.read_messages(self.session_id, prefix_hashes)
        except ArchiveError as error:
            if self.can_host_resend:
                raise OmissionError from error
            raise
        if len(stored) < len(prefix_hashes):
            raise ConflictError("the session was deleted while it was being read")
        return [self.redactor.replace_if_forgotten(m.prefix_hash, parse_stored(m)) for m in stored]


class MessageLog(Sequence[ChatMessage]):
    """A loaded message stays in memory until the next eviction, unless a scan loaded it."""

    def __init__(self, loader: MessageLoader) -> None:
        self.loader = loader
        self.prefix_hashes: list[bytes] = []
        self.forgotten_indexes: set[int] = set()
        self.stored_count = 0  # how many messages, from the first, are known to be archived
        self.rewrite_count = 0  # counts every change except appending, loading and eviction
        self._messages: list[ChatMessage | None] = []
        self._evicted_count = 0
        self._evicted_dialogue: list[Message] | None = []  # None until it is computed

    def __len__(self) -> int:
        return len(self._messages)

    @overload
    def __getitem__(self, index: int) -> ChatMessage: ...
    @overload
    def __getitem__(self, index: slice) -> list[ChatMessage]: ...
    def __getitem__(self, index: int | slice) -> ChatMessage | list[ChatMessage]:
        if isinstance(index, int):
            return self._messages[index] or self._load_messages([index])[index]
        cached = self._messages[index]
        if all(cached):
            return list(filter(None, cached))
        slots = list(zip(range(len(self))[index], cached, strict=True))
        loaded = self._load_messages([i for i, message in slots if not message])
        return [message or loaded[i] for i, message in slots]

    def __reversed__(self) -> Iterator[ChatMessage]:
        return self._iterate_backward(len(self))

    def has_hash(self, index: int, prefix_hash: bytes) -> bool:
        return self.prefix_hashes[index : index + 1] == [prefix_hash]

    def set_message(self, index: int, prefix_hash: bytes, message: ChatMessage) -> None:
        """Append a message, or replace the one with the same prefix hash."""
        message = self.loader.redactor.replace_if_forgotten(prefix_hash, message)
        self.rewrite_count += index < len(self) and self._messages[index] is not message
        self._messages[index : index + 1] = [message]
        self.prefix_hashes[index : index + 1] = [prefix_hash]
        if message.forgotten:
            self.forgotten_indexes.add(index)

    def extend_stored(self, prefix_hashes: Sequence[bytes]) -> None:
        """Append archived messages without loading them."""
        self._messages += [None] * len(prefix_hashes)
        self.prefix_hashes += prefix_hashes

    def truncate(self, length: int) -> None:
        self.stored_count = min(self.stored_count, length)
        if length < len(self):
            self.rewrite_count += 1
            del self._messages[length:], self.prefix_hashes[length:]
            self.forgotten_indexes = {index for index in self.forgotten_indexes if index < length}
            self.evict_messages(min(length, self._evicted_count))

    def evict_messages(self, stop: int) -> None:
        """Drop the archived messages before `stop` from memory."""
        if stop == self._evicted_count:
            return
        evicted, dialogue = self._messages[self._evicted_count : stop], self._evicted_dialogue
        if evicted and all(evicted) and dialogue is not None:
            self._evicted_dialogue = select_recent_dialogue(
                chain(filter(None, reversed(evicted)), dialogue)
            )
        else:
            self._evicted_dialogue = None
        if stop > self._evicted_count:
            self._messages[:stop] = [None] * stop
        self._evicted_count = stop

    def iterate_dialogue(self) -> Iterator[Message]:
        """Yield, newest first, the messages that language detection needs."""
        yield from map(self.__getitem__, reversed(range(self._evicted_count, len(self))))
        if self._evicted_dialogue is None:
            self._evicted_dialogue = select_recent_dialogue(
                self._iterate_backward(self._evicted_count)
            )
        yield from self._evicted_dialogue

    def copy_prefix(self, stop: int) -> "MessageLog":
        """Return a copy that another thread can read while this log changes."""
        copy = MessageLog(self.loader)
        copy._messages, copy.prefix_hashes = self._messages[:stop], self.prefix_hashes[:stop]
        return copy

    def _iterate_backward(self, stop: int) -> Iterator[ChatMessage]:
        for end in range(stop, 0, -SCAN_BATCH_SIZE):
            yield from reversed(self[max(0, end - SCAN_BATCH_SIZE) : end])

    def _load_messages(self, indexes: list[int]) -> dict[int, ChatMessage]:
        messages = self.loader.load_messages([self.prefix_hashes[index] for index in indexes])
        loaded = dict(zip(indexes, messages, strict=True))
        if len(indexes) < SCAN_BATCH_SIZE:
            for index, message in loaded.items():
                self._messages[index] = message
        return loaded
