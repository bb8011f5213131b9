"""Snapshots of an `EventLog`, so that a new process need not replay the compacted events.

Each checkpoint stores a snapshot of the log as it was just before that checkpoint. A snapshot has
no message text: it lists the events that are still in use, and the bundle sends those. Of the data
that grows with the log, it holds only what was added since the previous snapshot.

A snapshot is a cache. If it is missing or unusable, the whole log is replayed, to the same state.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import msgspec

from ctxladder.formats import dsh
from ctxladder.formats.json_values import Json
from ctxladder.hosts.dsh.event_log import (
    EventLog,
    Node,
    NodeKind,
    OriginalList,
    RequestUsage,
    create_node,
)

FORMAT_VERSION = 1


class _Key(msgspec.Struct, array_like=True):
    """All that a replay depends on, other than the events. A fork has another key."""

    format_version: int
    log_version: int | None
    session_id: str
    created_at_ms: float
    deletion_time_ms: float


class _NodeRecord(msgspec.Struct, array_like=True):
    seq: int | None
    kind: str  # the name of a `NodeKind`
    start: int
    stop: int


class _Snapshot(msgspec.Struct, rename="camel", kw_only=True):
    key: _Key

    # The bundle reads these four.
    previous_seq: int | None  # of the checkpoint that holds the previous snapshot
    next_seq: int  # where the replay continues
    event_seqs: list[int]  # the events that `restore_log` needs
    token_count: int  # of all originals

    # What was added since the previous snapshot, and then the lengths of the whole lists.
    compacted_seqs: list[int]
    compacted_token_counts: list[int]
    usages: list[RequestUsage]
    summary_calls: list[Json]
    lengths: tuple[int, int, int]  # of the compacted originals, the usages and the summary calls

    prefix_hash: bytes  # of the last compacted original
    tail_seqs: list[int]  # of the other originals
    nodes: list[_NodeRecord]  # of those that the checkpoint replaces, only the first and the last
    first_inherited_id: str
    first_own_id: str
    task_seq: int | None
    placeholder_count: int


def encode_snapshot(log: EventLog, replaced_seqs: Sequence[int]) -> Json | None:
    """Return the snapshot for a checkpoint that replaces the nodes `replaced_seqs` of `log`."""
    replaced, omitted = set(replaced_seqs), set(replaced_seqs[1:-1])
    cut = max(node.stop for node in log.surface if node.seq in replaced)
    remaining_nodes = [node for node in log.surface if node.seq not in replaced]
    if cut < max(1, log.compacted_count) or any(node.tiers for node in remaining_nodes):
        return None
    previous_seq, (original_start, usage_start, call_start) = _find_previous_snapshot(log)
    seqs, token_counts = log.originals.seqs, log.originals.token_counts
    node_seqs = (node.seq for node in remaining_nodes if node.seq is not None)
    snapshot = _Snapshot(
        key=_create_key(log),
        previous_seq=previous_seq,
        next_seq=log.next_seq,
        event_seqs=sorted({*seqs[cut:], *node_seqs}),
        token_count=sum(token_counts),
        compacted_seqs=list(seqs[original_start:cut]),
        compacted_token_counts=list(token_counts[original_start:cut]),
        usages=log.usages[usage_start:],
        summary_calls=log.summary_calls[call_start:],
        lengths=(cut, len(log.usages), len(log.summary_calls)),
        prefix_hash=log.originals.get_prefix_hash(cut - 1),
        tail_seqs=list(seqs[cut:]),
        nodes=[
            _NodeRecord(node.seq, node.kind.name, node.start, node.stop)
            for node in log.surface
            if node.seq not in omitted
        ],
        first_inherited_id=next(iter(log.inherited_ids), ""),
        first_own_id=log.first_own_id,
        task_seq=log.task_seq,
        placeholder_count=log.placeholder_count,
    )
    encoded: Json = msgspec.to_builtins(snapshot)
    return encoded


def restore_log(empty_log: EventLog, encoded: list[Json], events: list[Json]) -> EventLog | None:
    """Return the log at the last of the snapshots `encoded`, or None if they are unusable.

    `events` are those that it lists. The caller must replay the rest, through its checkpoint.
    """
    try:
        snapshots = msgspec.convert(encoded, list[_Snapshot])
        if any(snapshot.key != _create_key(empty_log) for snapshot in snapshots):
            return None
        return _build_log(empty_log, snapshots, {event["seq"]: event for event in events})
    except (LookupError, ValueError):  # which includes `msgspec.ValidationError`
        return None


def _create_key(log: EventLog) -> _Key:
    header, deletion_time_ms = log.header, log.deletions.session_time_ms
    return _Key(
        FORMAT_VERSION, header.get("version"), header["id"], log.created_at_ms, deletion_time_ms
    )


def _find_previous_snapshot(log: EventLog) -> tuple[int | None, tuple[int, int, int]]:
    """Return the seq and the `lengths` of the snapshot that a new one can extend."""
    if log.last_snapshot:
        seq, encoded = log.last_snapshot
        try:
            snapshot = msgspec.convert(encoded, _Snapshot)
        except msgspec.ValidationError:  # another version of the plugin wrote it
            return None, (0, 0, 0)
        if snapshot.key == _create_key(log):
            return seq, snapshot.lengths
    return None, (0, 0, 0)


def _build_log(
    empty_log: EventLog, snapshots: list[_Snapshot], events_by_seq: dict[int, Json]
) -> EventLog:
    last = snapshots[-1]
    originals = OriginalList.from_evicted(
        chain.from_iterable(snapshot.compacted_seqs for snapshot in snapshots),
        chain.from_iterable(snapshot.compacted_token_counts for snapshot in snapshots),
        last.prefix_hash,
    )
    log = EventLog(
        empty_log.header,
        empty_log.deletions,
        next_seq=last.next_seq,
        originals=originals,
        usages=[usage for snapshot in snapshots for usage in snapshot.usages],
        summary_calls=[call for snapshot in snapshots for call in snapshot.summary_calls],
        compacted_count=len(originals),
        inherited_ids=[last.first_inherited_id] if last.first_inherited_id else [],
        first_own_id=last.first_own_id,
        placeholder_count=last.placeholder_count,
        is_restored=True,
    )
    if (len(originals), len(log.usages), len(log.summary_calls)) != last.lengths:
        raise ValueError(f"the snapshots do not add up to the lengths {last.lengths}")
    for seq in last.tail_seqs:
        event = events_by_seq[seq]
        log.task_seq = last.task_seq if last.task_seq is not None and last.task_seq < seq else None
        originals.append(log.convert_message(_get_message(event), event["time"]), seq)
    log.task_seq = last.task_seq
    used_events: dict[int | None, Json] = {seq: events_by_seq[seq] for seq in last.event_seqs}
    log.set_surface([_build_node(record, used_events.get(record.seq)) for record in last.nodes])
    return log


def _build_node(record: _NodeRecord, event: Json | None) -> Node:
    """A node that the checkpoint replaces has no `event`, and needs no content."""
    node = Node(NodeKind[record.kind], record.start, record.stop, "user", [], record.seq)
    if event is None:
        return node
    message = _get_message(event)
    source = create_node(message, record.start).source if event["surfaceOp"] == "append" else {}
    return replace(node, role=message["role"], blocks=message["content"], source=source)


def _get_message(event: Json) -> Json:
    if message := dsh.get_event_message(event):
        return message
    raise ValueError(f"the event {event['seq']} has no message")
