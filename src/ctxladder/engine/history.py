"""Mapping the messages that a caller passes to indexes in the log of originals."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import compress, count
from operator import ne

from ctxladder.archive.base import Alias, SessionRecord
from ctxladder.archive.branch import parse_stored
from ctxladder.core.client_text import CLIENT_COMPACTION_NAME
from ctxladder.core.messages import hash_digest
from ctxladder.engine.log import MessageLog
from ctxladder.engine.request import MessageParser, OmissionError, OmittedPrefix, Request
from ctxladder.formats.chat import ChatMessage, read_message
from ctxladder.formats.json_values import Json
from ctxladder.formats.redaction import redact_message


class HistoryResolver:
    """Updates a log from the inputs: the originals, or an earlier output plus new messages.

    Either way the inputs are hashed in order. An input whose hash is an alias was edited or
    inserted by a view, and the alias gives its index among the originals. Originals that are no
    longer among the inputs stay in the archive.
    """

    _inserted_inputs: set[int]

    def __init__(
        self, log: MessageLog, hash_seed: bytes, on_truncate: Callable[[int], None]
    ) -> None:
        """`hash_seed` precedes the first message. `on_truncate` gets the log's new length."""
        self.log = log
        self.hash_seed = hash_seed
        self.output_source_id: int | None = None  # the session whose output the inputs were
        self._archive, self._session_id = log.loader.archive, log.loader.session_id
        self._fingerprints = log.loader.redactor.fingerprints
        self._on_truncate = on_truncate
        self._reset_inputs(None)

    @property
    def inputs(self) -> list[ChatMessage]:
        return self._parser.messages

    @property
    def client_cut(self) -> int:
        """The number of originals that the client has replaced with its own summary, or 0."""
        has_boundary = self.inputs and self.inputs[0].name == CLIENT_COMPACTION_NAME
        return self._input_cut if has_boundary else 0

    def resolve_inputs(self, request: Request, session: SessionRecord) -> None:
        """Make the log equal to the originals that `request` stands for."""
        if request.omitted_prefix != self._omitted_prefix:
            self._reset_inputs(request.omitted_prefix)
        start = self._parse_inputs(request)
        del self._input_digests[start:], self._input_hashes[start:], self._log_indexes[start:]
        self._inserted_inputs = {index for index in self._inserted_inputs if index < start}
        prefix_hash = self._input_hashes[-1] if start else self._base.prefix_hash
        for message in self.inputs[start:]:
            digest = _get_input_digest(message)
            prefix_hash = hash_digest(prefix_hash, digest)
            self._input_digests.append(digest)
            self._input_hashes.append(prefix_hash)
        self._assign_log_indexes(start, self._find_aliases(self._input_hashes[start:], session))

    def evict_messages(self, cut: int) -> None:
        """Drop from memory the originals before `cut` that are not among the inputs."""
        first_index = len(self.log)
        if self._log_indexes:
            first_index = self._log_indexes[0] + (0 in self._inserted_inputs)
        self.log.evict_messages(min(first_index, cut, self.log.stored_count))
        for index, message in self._retained_messages.items():
            self._set_message(index, message)

    def map_to_inputs(self, first_log_index: int) -> dict[int, int]:
        """Map each log index, from `first_log_index` on, to the index of its input."""
        start = bisect_left(self._log_indexes, first_log_index)
        return {
            log_index: input_index
            for input_index, log_index in enumerate(self._log_indexes[start:], start)
            if input_index not in self._inserted_inputs
        }

    def find_unchanged_inputs(self, indexes: range) -> slice | None:
        """Return where the log's messages at `indexes` are among the inputs, ready to send.

        Returns None if any of them is absent, or is given in another form.
        """
        start = bisect_left(self._log_indexes, indexes.start)
        stop = start + len(indexes)
        if any(start <= index < stop for index in self._parser.sanitized_indexes):
            return None
        # Messages compare by identity.
        is_identical = self.inputs[start:stop] == self.log[indexes.start : indexes.stop]
        return slice(start, stop) if is_identical else None

    def find_hidden_marker(self, is_visible: Callable[[int], bool]) -> Json | None:
        """Return the first cache marker on an input whose log index is not visible."""
        hidden = (i for i in self._parser.marker_indexes if not is_visible(self._log_indexes[i]))
        index = min(hidden, default=None)
        return self._base.cache_marker or (
            None if index is None else self.inputs[index].cache_marker
        )

    def compute_hash(self, index: int, digest: bytes) -> bytes:
        """Return the prefix hash that a message with `digest` would have at log index `index`."""
        return hash_digest(self.log.prefix_hashes[index - 1] if index else self.hash_seed, digest)

    def _reset_inputs(self, omitted: OmittedPrefix | None) -> None:
        if omitted and not self.log.has_hash(omitted.message_count - 1, omitted.prefix_hash):
            if not self._archive.count_stored(self._session_id, [omitted.prefix_hash]):
                raise OmissionError
            self._switch_branch(self._archive.read_branch(self._session_id, omitted.prefix_hash))
        self._omitted_prefix, self.log.loader.can_host_resend = omitted, bool(omitted)
        self._base = omitted or OmittedPrefix(0, self.hash_seed)
        self._retained_messages = {
            index: redact_message(read_message(raw, "a message"), self._fingerprints)
            for index, raw in self._base.retained_messages.items()
        }
        self._parser = MessageParser(self._fingerprints)
        # One item for each input. An inserted input has the log index of the message before it.
        self._input_digests: list[bytes] = []
        self._input_hashes: list[bytes] = []
        self._log_indexes: list[int] = []
        self._inserted_inputs = set()

    def _parse_inputs(self, request: Request) -> int:
        """Return how many inputs, from the first, keep their log index."""
        digests = self._input_digests
        unchanged_count = min(len(request.messages), len(digests))
        for index in self._parser.parse_messages(
            request.messages, request.first_index, request.has_immutable_messages
        ):
            message = self.inputs[index]
            if index < unchanged_count and _get_input_digest(message) != digests[index]:
                unchanged_count = index
            elif index < unchanged_count and self._is_original(index):
                self._set_message(self._log_indexes[index], message)  # a cache marker has moved
        if unchanged_count and self._log_indexes[unchanged_count - 1] < self._input_cut:
            return 0  # a later compaction may have written the same checkpoint
        return unchanged_count

    def _is_original(self, input_index: int) -> bool:
        if input_index in self._inserted_inputs:
            return False
        return self._input_digests[input_index] == self.log[self._log_indexes[input_index]].digest

    def _find_aliases(self, hashes: list[bytes], session: SessionRecord) -> dict[bytes, Alias]:
        """An empty session may have been given the output of another with an equal owner."""
        aliases = {}
        for input_hash, rows in self._archive.find_aliases(session.owner, hashes).items():
            own_rows = [alias for alias in rows if alias.session_id == session.id]
            if not own_rows and not session.message_count:
                own_rows = [a for a in rows if a.session_id == session.parent_id] or rows
            if len({alias.prefix_hash for alias in own_rows}) == 1:
                aliases[input_hash] = own_rows[0]
        return aliases

    def _assign_log_indexes(self, start: int, aliases: dict[bytes, Alias]) -> None:
        """The last alias decides the branch, because two compactions can write equal text."""
        hashes = self._input_hashes
        input_indexes = range(start, len(hashes))
        last_alias_index = max((i for i in input_indexes if hashes[i] in aliases), default=-1)
        if aliases:
            self._extend_to_alias(max(aliases.values(), key=lambda alias: alias.log_index))
            self._extend_to_alias(aliases[hashes[last_alias_index]])
        log_index = self._log_indexes[-1] if start else self._base.message_count - 1
        for index in input_indexes:
            alias, message = aliases.get(hashes[index]), self.inputs[index]
            if alias and alias.log_index < len(self.log):
                log_index, is_inserted = alias.log_index, alias.is_inserted
            elif index < last_alias_index and not self._is_next_in_log(log_index, message):
                is_inserted = True  # so the log's own message is sent instead
            else:
                log_index, is_inserted = self._find_next_index(log_index, message), False
                self._set_message(log_index, message)
            self._log_indexes.append(log_index)
            if is_inserted:
                self._inserted_inputs.add(index)
        self._truncate_log(max(log_index + 1, self._input_cut))

    @property
    def _input_cut(self) -> int:
        """The number of originals that a checkpoint among the inputs stands for, or 0."""
        return min(self._log_indexes[0] + 1, len(self.log)) if 0 in self._inserted_inputs else 0

    def _find_next_index(self, log_index: int, message: ChatMessage) -> int:
        """A message after a retained one is either retained too, or the first after the cut."""
        cut = self._input_cut
        is_after_cut = log_index + 1 < cut and not self._is_next_in_log(log_index, message)
        return cut if is_after_cut else log_index + 1

    def _is_next_in_log(self, log_index: int, message: ChatMessage) -> bool:
        index, digest = log_index + 1, _get_input_digest(message)
        return index < len(self.log) and self.log.has_hash(index, self.compute_hash(index, digest))

    def _extend_to_alias(self, alias: Alias) -> None:
        """Make the log lead to `alias`. Another session's originals are copied."""
        self.output_source_id = alias.session_id
        if self.log.has_hash(alias.log_index, alias.prefix_hash):
            return
        hashes = self._archive.read_branch(alias.session_id, alias.prefix_hash)
        if alias.session_id == self._session_id:
            self._switch_branch(hashes)
            return
        for stored in self._archive.read_messages(alias.session_id, hashes):
            message = redact_message(parse_stored(stored), self._fingerprints)
            self._set_message(stored.log_index, message, stored.prefix_hash)

    def _switch_branch(self, hashes: list[bytes]) -> None:
        """Make the log an archived branch of this session, loading only forgotten messages."""
        log = self.log
        unequal_indexes = compress(count(), map(ne, hashes, log.prefix_hashes))
        self._truncate_log(next(unequal_indexes, len(hashes)))
        log.extend_stored(hashes[len(log) :])
        log.stored_count = len(hashes)
        for index in compress(count(), map(log.loader.redactor.occurrences.__contains__, hashes)):
            log.set_message(index, hashes[index], log[index])

    def _set_message(
        self, index: int, message: ChatMessage, prefix_hash: bytes | None = None
    ) -> None:
        log = self.log
        if not prefix_hash:
            is_placeholder = index in log.forgotten_indexes and message.digest == log[index].digest
            prefix_hash = (
                log.prefix_hashes[index]
                if is_placeholder
                else self.compute_hash(index, _get_input_digest(message))
            )
        if not log.has_hash(index, prefix_hash):
            self._truncate_log(index)
        if not log.stored_count <= index < len(log):  # an unarchived message keeps its first form
            log.set_message(index, prefix_hash, message)

    def _truncate_log(self, length: int) -> None:
        self.log.truncate(length)
        self._on_truncate(length)


def _get_input_digest(message: ChatMessage) -> bytes:
    """Prefix hashes cover a message as it was given, so that redaction does not change them."""
    return message.original_digest or message.digest
