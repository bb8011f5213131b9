"""Hashing a checkpoint that a deletion erases, so that its loss report stays the same."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import accumulate

from msgspec.structs import replace

from ctxladder.archive.base import Archive
from ctxladder.archive.branch import READ_BATCH_SIZE
from ctxladder.core.errors import ArchiveError
from ctxladder.core.notes import list_shown_lines, list_tier_lines
from ctxladder.core.redaction import encode_text
from ctxladder.core.report import extract_shown_names
from ctxladder.core.view import Checkpoint, TextHashes, compute_text_hash
from ctxladder.formats.json_values import dump_json

MAX_NAME_SEARCHES = 200  # each scans the session; the remaining names count as erased


class CheckpointHasher:
    """Hashes the checkpoints of one session, once its messages have been erased or redacted.

    It keeps no hash of an erased line, or of a name that only erased text contained.
    """

    def __init__(
        self,
        archive: Archive,
        session_id: int,
        branch_hashes: Sequence[bytes],
        erased_names: Collection[str],
        redact_text: Callable[[str], str] = str,
    ) -> None:
        self._archive, self._session_id, self._redact_text = archive, session_id, redact_text
        self._branch_hashes = branch_hashes
        self._erased_names_by_hash = {compute_text_hash(name): name for name in erased_names}
        self._first_index_by_name: dict[str, int] = {}
        self._batches: dict[int, tuple[bytes, list[int]]] = {}  # by start index

    def add_hashes(self, old: Checkpoint, new: Checkpoint, anchor_index: int) -> Checkpoint:
        """Return the unrendered checkpoint `new`, with the hashes of the text that `old` showed."""
        name_hashes = set(old.hashes.names if old.hashes else ())
        name_hashes.update(map(compute_text_hash, extract_shown_names(self._redact_text(old.text))))
        name_hashes -= {
            name_hash
            for name_hash in name_hashes & self._erased_names_by_hash.keys()
            if self._find_first_mention(self._erased_names_by_hash[name_hash]) > anchor_index
        }
        lines = set(map(self._redact_text, list_shown_lines(old))) & set(list_tier_lines(new))
        line_hashes = tuple(sorted(map(compute_text_hash, lines)))
        return replace(new, hashes=TextHashes(tuple(sorted(name_hashes)), line_hashes))

    def _find_first_mention(self, name: str) -> int:
        """Return the index of the first message that contains `name`, or the message count."""
        indexes, message_count = self._first_index_by_name, len(self._branch_hashes)
        if name not in indexes and len(indexes) < MAX_NAME_SEARCHES:
            indexes[name] = message_count
            for start in range(0, message_count, READ_BATCH_SIZE):
                data, end_offsets = self._load_batch(start)
                if (offset := data.find(encode_text(name))) >= 0:
                    indexes[name] = start + bisect_right(end_offsets, offset)
                    break
        return indexes.get(name, message_count)

    def _load_batch(self, start: int) -> tuple[bytes, list[int]]:
        """Return the JSON of the messages from index `start` on, and the offset after each.

        Searching it takes a tenth of the time of a query. A damaged batch is empty.
        """
        if start not in self._batches:
            hashes, texts = self._branch_hashes[start : start + READ_BATCH_SIZE], []
            with suppress(ArchiveError):
                messages = self._archive.read_messages(self._session_id, hashes)
                texts = [encode_text(dump_json(stored.raw)) for stored in messages]
            self._batches[start] = b"".join(texts), list(accumulate(map(len, texts)))
        return self._batches[start]
