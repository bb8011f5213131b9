"""Bringing the search index up to date with a branch.

A batch is tokenized and encoded outside any transaction, so other writers wait only while its rows
are inserted. It is discarded if text was deleted, or another batch was added, meanwhile.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ctxladder.archive.base import (
    Archive,
    IndexEntry,
    IndexSummary,
    NewSegment,
    SearchIndex,
    SegmentInfo,
)
from ctxladder.archive.branch import READ_BATCH_SIZE, Branch, Original
from ctxladder.core.errors import ArchiveError
from ctxladder.core.extraction.actions import parse_tool_call
from ctxladder.core.messages import PartKind
from ctxladder.core.passages import Passage, PassageKind, Span, split_passages
from ctxladder.core.terms import list_index_terms, split_words
from ctxladder.recall import segments
from ctxladder.recall.corrections import list_correction_terms
from ctxladder.recall.index_reader import discard_cache
from ctxladder.recall.keys import MAX_PASSAGE_COUNT, make_passage_key
from ctxladder.recall.postings import load_dictionaries, read_ranges
from ctxladder.recall.query import format_date_terms
from ctxladder.recall.sources import CALL_LOOKBACK

BATCH_PASSAGE_COUNT = 1500  # in one transaction; a long message takes several
MAX_SPEAKERS = 50
MAX_INDEX_READ_ATTEMPTS = 20


class _Source(NamedTuple):
    """A passage that is not indexed yet."""

    original: Original
    span: Span
    kind: PassageKind
    speaker: str
    call_target: str  # the file or command of the call that it belongs to
    is_last: bool  # of its message


def update_index(branch: Branch) -> None:
    archive, session_id, hashes = branch.archive, branch.session_id, branch.prefix_hashes
    has_changed = False
    while archive.search_index.count_indexed(session_id, hashes) < len(hashes):
        if not (record := archive.load_session_by_id(session_id)):
            return
        _add_batches(branch, record.deletion_revision)
        has_changed = True
    if has_changed:
        for run in segments.plan_merges(archive.search_index.list_segments(session_id)):
            with suppress(segments.StaleSegmentError):
                _merge_segments(archive.search_index, run)


def delete_index(archive: Archive, session_id: int) -> None:
    """Delete the session's index, and release its cached text."""
    archive.search_index.delete_session(session_id)
    discard_cache(archive, session_id)


def discard_if_damaged(search_index: SearchIndex, error: segments.StaleSegmentError) -> None:
    """A segment that could not be read and still exists is damaged, so its index is rebuilt."""
    if error.segment in search_index.list_segments(error.segment.session_id):
        search_index.delete_session(error.segment.session_id)


def _add_batches(branch: Branch, deletion_revision: int) -> None:
    """Index the rest of `branch`, or stop at the first conflict with another writer."""
    search_index, session_id = branch.archive.search_index, branch.session_id
    summary = search_index.load_summary(session_id)
    sources = _iterate_sources(branch, bool(summary.passage_count))
    while batch := list(islice(sources, BATCH_PASSAGE_COUNT)):
        if summary.passage_count + len(batch) > MAX_PASSAGE_COUNT:
            raise ArchiveError(
                f"the session has over {MAX_PASSAGE_COUNT:,} passages, too many to index;"
                " continue in a new session"
            )
        entries, segment = _encode_batch(batch, summary.passage_count)
        speakers = dict.fromkeys([*summary.speakers, *(source.speaker for source in batch)])
        new_summary = IndexSummary(
            summary.passage_count + len(batch),
            summary.message_count + sum(source.is_last for source in batch),
            list(filter(None, speakers))[:MAX_SPEAKERS],
        )
        with search_index.create_transaction(session_id):
            record = branch.archive.load_session_by_id(session_id)
            if not record or record.deletion_revision != deletion_revision:
                return
            if search_index.load_summary(session_id) != summary:
                return
            search_index.add_passages(session_id, entries, segment, new_summary)
        summary = new_summary


def _iterate_sources(branch: Branch, has_index: bool) -> Iterator[_Source]:
    """Yield the passages that are not indexed, and an empty one for a message that has none."""
    search_index, hashes = branch.archive.search_index, branch.prefix_hashes
    start = search_index.count_indexed(branch.session_id, hashes)
    if start == len(hashes):
        return
    skip_count = search_index.count_passages(branch.session_id, hashes[start]) if has_index else 0
    call_targets: dict[str, str] = {}  # by call id
    earlier_indexes = range(max(0, start - CALL_LOOKBACK), start)
    for original in _iterate_originals(branch, start):
        call_targets |= _list_call_targets([original])
        results = original.message.get_parts(PartKind.RESULT)
        if earlier_indexes and any(result.call_id not in call_targets for result in results):
            earlier_targets = _list_call_targets(branch.read_originals(earlier_indexes))
            call_targets, earlier_indexes = earlier_targets | call_targets, range(0)
        message = original.attributed_message
        speaker = message.name if message.authored_text else ""
        passages = [
            (span, kind, "" if part.kind is PartKind.TEXT else call_targets.get(part.call_id, ""))
            for span, kind, part in split_passages(message, original.readable)
        ] or [(Span(0, 0, ""), PassageKind.OUTPUT, "")]
        for index in range(min(skip_count, len(passages) - 1), len(passages)):
            span, kind, target = passages[index]
            yield _Source(original, span, kind, speaker, target, index == len(passages) - 1)
        skip_count = 0


def _list_call_targets(originals: Iterable[Original]) -> dict[str, str]:
    """Return the end of each call's path or command, by call id."""
    return {
        call.call_id: "/".join(parse_tool_call(call).target[:200].split("/")[-3:])
        for original in originals
        for call in original.message.get_parts(PartKind.CALL)
    }


def _iterate_originals(branch: Branch, start: int) -> Iterator[Original]:
    indexes = range(start, len(branch.prefix_hashes))
    for offset in range(0, len(indexes), READ_BATCH_SIZE):
        yield from branch.read_originals(indexes[offset : offset + READ_BATCH_SIZE])


def _encode_batch(
    batch: Iterable[_Source], first_sequence_number: int
) -> tuple[list[IndexEntry], NewSegment]:
    entries, keys_by_word = [], dict[str, bytes]()
    for sequence_number, source in enumerate(batch, first_sequence_number):
        original, span, kind, speaker, call_target, is_last = source
        text = original.readable.text[span.start : span.stop]
        key = make_passage_key(sequence_number, text, kind)
        stored, details = original.stored, (span.role, len(text.encode()), speaker)
        passage = Passage(
            key, stored.log_index, span.start, span.stop, *details, stored.prefix_hash
        )
        entries.append(IndexEntry(passage, is_last))
        if not text:
            continue
        words = split_words(f"{text} {call_target}")
        words.update(format_date_terms(original.day))
        if kind in (PassageKind.STATEMENT, PassageKind.QUESTION):
            words.update(list_correction_terms(text))
        encoded_key = segments.encode_postings([key])
        for word in words:  # bytes, because many lists make the garbage collector hold the GIL
            keys_by_word[word] = keys_by_word.get(word, b"") + encoded_key
    postings: dict[int, bytes] = {}
    other_postings = defaultdict[int, bytes](bytes)  # of further words with the same term
    for word, term in list_index_terms(keys_by_word):
        term_hash, keys = segments.hash_term(term), keys_by_word[word]
        if postings.setdefault(term_hash, keys) is not keys:
            other_postings[term_hash] += keys
    for term_hash, keys in other_postings.items():
        all_keys = segments.decode_postings(postings[term_hash] + keys)
        postings[term_hash] = segments.encode_postings(sorted(set(all_keys)))
    return entries, segments.build_segment(entries[0].passage.key, postings)


def _merge_segments(search_index: SearchIndex, run: Sequence[SegmentInfo]) -> None:
    dictionaries, session_id = load_dictionaries(search_index, run), run[0].session_id
    postings = [
        read_ranges(search_index, [(each, 0, each.posting_count * segments.POSTING_BYTES)])[0]
        for each in run
    ]
    merged = segments.merge_segments(
        run[0].first_key, zip((dictionaries[each] for each in run), postings, strict=True)
    )
    with search_index.create_transaction(session_id):
        if set(run) <= set(search_index.list_segments(session_id)):
            search_index.replace_segments(session_id, [each.id for each in run], merged)
