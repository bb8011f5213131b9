"""A replica of one dsh session, built from its events.

dsh's log is append-only, and each event has a sequence number (`seq`). The *surface* is the list
of messages that dsh sends to the model; an event appends to it or replaces a range of it.
"""

import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from ctxladder.api.host import OmittedPrefix
from ctxladder.core.messages import hash_prefix
from ctxladder.core.redaction import REDACTION_MARKER, TextFingerprint
from ctxladder.core.summary import split_tier_lines
from ctxladder.core.view import Tier
from ctxladder.formats import dsh
from ctxladder.formats.chat import read_message
from ctxladder.formats.json_values import Json

# dsh keeps these in effect through user-role messages. They count as part of the fixed prompt.
INSTRUCTIONS_SOURCE_KIND, CATALOG_SOURCE_KIND = "agent-instructions", "skill-catalog"
_PERSISTENT_SOURCE_KINDS = ("runtime-context", INSTRUCTIONS_SOURCE_KIND, CATALOG_SOURCE_KIND)
_CHECKPOINT_SOURCE_KIND = "compact-checkpoint"
_STOCK_SUMMARY_TAGS = "<compacted-summary>", "</compacted-summary>"
_HASH_BYTES = 16


class NodeKind(Enum):
    PROMPT = auto()  # the system prompt, a change of tools, or a persistent message
    MESSAGE = auto()  # an original, whole or edited
    INSERTION = auto()  # pins or recalled excerpts
    CHECKPOINT = auto()


@dataclass(frozen=True)
class Node:
    """One message on the surface. It represents the originals in `range(start, stop)`."""

    kind: NodeKind
    start: int
    stop: int
    role: str
    blocks: list[Json]
    seq: int | None = None  # None until dsh has logged it
    tiers: tuple[Tier, ...] = ()
    source: Json = field(default_factory=dict)  # set only for a persistent message
    incoming_index: int = 0  # among the messages that dsh is about to append


def create_node(message: Json, index: int) -> Node:
    """Return the node for a dsh `message` that is appended after `index` originals."""
    node = Node(NodeKind.MESSAGE, index, index + 1, message["role"], message["content"])
    if dsh.get_source_kind(message) in _PERSISTENT_SOURCE_KINDS:
        return replace(node, kind=NodeKind.PROMPT, stop=index, source=message["source"])
    if dsh.is_conversation_message(message):
        return node
    kind = NodeKind.INSERTION if node.role == "user" else NodeKind.PROMPT
    return replace(node, kind=kind, stop=index)


def select_non_message_nodes(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.kind is not NodeKind.MESSAGE]


class Original(NamedTuple):
    chat: Json  # in OpenAI Chat format
    blocks: list[Json]  # in dsh's format


class OriginalList:
    """A session's original messages. An evicted one keeps only its seq, size and prefix hash."""

    def __init__(self) -> None:
        self.cached: dict[int, Original] = {}  # by index, in order
        self.seqs = array("q")
        self.token_counts = array("q")
        self._packed_hashes = bytearray()
        self._evicted_count = 0

    @classmethod
    def from_evicted(
        cls, seqs: Iterable[int], token_counts: Iterable[int], prefix_hash: bytes
    ) -> "OriginalList":
        """Return a list of evicted messages. Only the last one's `prefix_hash` is known."""
        originals = cls()
        originals.seqs.extend(seqs)
        originals.token_counts.extend(token_counts)
        originals._packed_hashes += prefix_hash.rjust(len(originals) * _HASH_BYTES, b"\0")
        originals._evicted_count = len(originals)
        return originals

    def __len__(self) -> int:
        return len(self.seqs)

    def append(self, original: Original, seq: int) -> None:
        message = read_message(original.chat, "a message")
        self._packed_hashes += hash_prefix(bytes(self._packed_hashes[-_HASH_BYTES:]), message)
        self.cached[len(self)] = original
        self.seqs.append(seq)
        self.token_counts.append(message.tokens)

    def get_prefix_hash(self, index: int) -> bytes:
        return bytes(self._packed_hashes[index * _HASH_BYTES : (index + 1) * _HASH_BYTES])

    def evict_messages(self, stop: int) -> None:
        """Drop the messages before index `stop` from memory. The archive must have them."""
        if stop > self._evicted_count:
            self._evicted_count = stop
            self.cached = {index: each for index, each in self.cached.items() if index >= stop}

    def build_history(
        self, originals: Mapping[int, Original] | None = None
    ) -> list[OmittedPrefix | Json]:
        """Return the engine's input. `originals` replaces `cached`, to add incoming messages."""
        messages = [original.chat for original in (originals or self.cached).values()]
        if not (count := self._evicted_count):
            return [*messages]
        return [OmittedPrefix(count, self.get_prefix_hash(count - 1)), *messages]


@dataclass
class Deletions:
    """What the user has forgotten in a session.

    dsh's log keeps all of it, and would restore it to a new archive. So the plugin stores this
    record in the log too, on the checkpoints and transcripts that it writes.
    """

    session_time_ms: float = 0  # when the whole session was forgotten
    message_seqs: set[int] = field(default_factory=set)
    fingerprints: set[TextFingerprint] = field(default_factory=set)

    def encode_record(self) -> Json:
        record: Json = {
            "forgotten": sorted(self.message_seqs),
            "forgottenUntil": self.session_time_ms,
        }
        if self.fingerprints:
            record["forgottenTexts"] = sorted(
                [each.salt.hex(), each.byte_count, each.probe, each.text_hash.hex()]
                for each in self.fingerprints
            )
        return record


def find_deletion_time(events: Iterable[Json]) -> float:
    """Return the latest `Deletions.session_time_ms` that `events` record, or 0."""
    messages = filter(None, map(dsh.get_event_message, events))
    times = (dsh.get_plugin_data(message).get("forgottenUntil", 0) for message in messages)
    return float(max(times, default=0))


class RequestUsage(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The provider's token counts for one request. Snapshots store the fields in this order."""

    reply_index: int
    model: str
    prompt_tokens: int
    cached_tokens: int
    follows_edit: bool  # the request did not merely append messages to the previous one


@dataclass
class EventLog:
    header: Json = field(default_factory=dict)
    deletions: Deletions = field(default_factory=Deletions)
    next_seq: int = 0
    originals: OriginalList = field(default_factory=OriginalList)
    surface: list[Node] = field(default_factory=list)
    non_message_nodes: list[Node] = field(default_factory=list)  # so that no step scans `surface`
    usages: list[RequestUsage] = field(default_factory=list)
    summary_calls: list[Json] = field(default_factory=list)
    compacted_count: int = 0  # the originals that the plugin's newest checkpoint replaces
    logged_fingerprints: set[TextFingerprint] = field(default_factory=set)
    inherited_ids: list[str] = field(default_factory=list)  # of user-role originals, in order
    first_own_id: str = ""  # of the first user-role original that was not inherited
    task_seq: int | None = None  # of the first message from the user or the parent, not inherited
    placeholder_count: int = 0  # 1 if the first original represents a forgotten session
    last_snapshot: tuple[int, Json] | None = None  # after the seq of the checkpoint that holds it
    is_restored: bool = False  # from a snapshot, which lacks most prefix hashes and inherited ids
    _has_pending_edit: bool = False

    @property
    def created_at_ms(self) -> float:
        """The session's creation time. A fork inherited the events that are older."""
        return float(self.header.get("createdAt", 0))

    def convert_message(self, message: Json, time_ms: float | None = None) -> Original:
        """Return the original for `message`, which follows the logged ones.

        A sub-agent's task counts as the user's text, and later messages from its parent do not.
        """
        is_inherited = time_ms is not None and time_ms < self.created_at_ms
        may_be_task = self.task_seq is None and not is_inherited
        if may_be_task and dsh.is_delegated_task(message, self.header):
            message = message | {"source": message["source"] | {"kind": "user"}}
        return Original(dsh.convert_to_chat(message, time_ms), dsh.get_original_blocks(message))

    def apply_events(self, events: list[Json], stop_seq: int) -> None:
        """Apply the surface events before `stop_seq`, skipping those already applied."""
        for event in events:
            if event["seq"] >= self.next_seq and (message := dsh.get_event_message(event)):
                if event["surfaceOp"] == "append":
                    self._append_message(event, message)
                else:
                    self._replace_range(event, message)
                self.next_seq = event["seq"] + 1
        self.next_seq = max(self.next_seq, stop_seq)

    def list_forgotten_indexes(self) -> list[int]:
        seqs = self.originals.seqs
        located = ((bisect_left(seqs, seq), seq) for seq in sorted(self.deletions.message_seqs))
        return [index for index, seq in located if seq in seqs[index : index + 1]]

    def find_checkpoint(self) -> Node | None:
        """Return the last checkpoint on the surface, whichever engine wrote it."""
        nodes = reversed(self.non_message_nodes)
        return next((node for node in nodes if node.kind is NodeKind.CHECKPOINT), None)

    def set_surface(self, nodes: list[Node]) -> None:
        self.surface, self.non_message_nodes = nodes, select_non_message_nodes(nodes)

    def _append_message(self, event: Json, message: Json) -> None:
        index = len(self.originals)
        node = replace(create_node(message, index), seq=event["seq"])
        is_orphan_result = node.role == "tool" and index == self.placeholder_count
        if node.kind is not NodeKind.MESSAGE:
            self._has_pending_edit |= node.kind is NodeKind.INSERTION
        elif event["time"] <= self.deletions.session_time_ms or is_orphan_result:
            self.originals, self.compacted_count, self.placeholder_count = OriginalList(), 0, 1
            placeholder = {"role": "user", "name": "harness", "content": REDACTION_MARKER}
            self.originals.append(Original(placeholder, []), -1)
            node = replace(node, kind=NodeKind.CHECKPOINT, start=0, stop=1)
        else:
            self._append_original(event, message)
        if node.role == "user" and node.stop > node.start and (message_id := message.get("id")):
            if event["time"] < self.created_at_ms:
                self.inherited_ids.append(message_id)
            else:
                self.first_own_id = self.first_own_id or message_id
        self.surface.append(node)
        self.non_message_nodes += select_non_message_nodes([node])

    def _append_original(self, event: Json, message: Json) -> None:
        index, original = len(self.originals), self.convert_message(message, event["time"])
        self.originals.append(original, event["seq"])
        is_user_text = original.chat["role"] == "user" and "name" not in original.chat
        if self.task_seq is None and is_user_text and event["time"] >= self.created_at_ms:
            self.task_seq = event["seq"]
        self._has_pending_edit |= bool(dsh.get_plugin_data(message))
        if usage := event["data"].get("usage"):
            model = sys.intern(message["source"].get("model", ""))
            token_counts = dsh.read_prompt_tokens(usage), dsh.read_cached_tokens(usage)
            self.usages.append(RequestUsage(index, model, *token_counts, self._has_pending_edit))
            self._has_pending_edit = False

    def _replace_range(self, event: Json, message: Json) -> None:
        seqs = [node.seq for node in self.surface]
        first, last = (seqs.index(event["surfaceOp"][key]) for key in ("startSeq", "endSeq"))
        old_nodes = self.surface[first : last + 1]
        start, stop = min(node.start for node in old_nodes), max(node.stop for node in old_nodes)
        role, blocks = message["role"], message["content"]
        node = Node(old_nodes[0].kind, start, stop, role, blocks, event["seq"])
        source_kind, plugin_data = dsh.get_source_kind(message), dsh.get_plugin_data(message)
        is_external_compaction = len(old_nodes) > 1 and source_kind != dsh.PLUGIN_SOURCE_KIND
        if source_kind == _CHECKPOINT_SOURCE_KIND or is_external_compaction:
            tiers = self._read_tiers(event, message, old_nodes[-1].stop)
            node = replace(node, kind=NodeKind.CHECKPOINT, tiers=tiers)
            self.summary_calls += plugin_data.get("calls", [])
            if snapshot := plugin_data.get("snapshot"):
                self.last_snapshot = event["seq"], snapshot
            if plugin_data and event["time"] > self.deletions.session_time_ms:
                self.compacted_count = stop
        if "forgotten" in plugin_data:
            self._merge_deletion_record(plugin_data)
        elif node.kind is NodeKind.MESSAGE and dsh.join_block_text(blocks) == REDACTION_MARKER:
            # A message that is edited in place keeps its source, and so cannot hold a record.
            self.deletions.message_seqs.add(self.originals.seqs[start])
        self.set_surface([*self.surface[:first], node, *self.surface[last + 1 :]])
        self._has_pending_edit = True

    def _merge_deletion_record(self, record: Json) -> None:
        self.deletions.message_seqs.update(record["forgotten"])
        self.logged_fingerprints.update(
            TextFingerprint(bytes.fromhex(salt), byte_count, probe, bytes.fromhex(text_hash))
            for salt, byte_count, probe, text_hash in record.get("forgottenTexts", ())
        )
        self.deletions.fingerprints |= self.logged_fingerprints

    def _read_tiers(self, event: Json, message: Json, stop: int) -> tuple[Tier, ...]:
        """Return a checkpoint's stored tiers, or another engine's summary as the newest tier."""
        if event["time"] <= self.deletions.session_time_ms:
            return ()
        if plugin_data := dsh.get_plugin_data(message):
            return msgspec.convert(plugin_data["tiers"], tuple[Tier, ...])
        older_tiers = next((node.tiers for node in self.surface if node.tiers), ())
        if self.placeholder_count and not older_tiers:
            return ()  # the summary may quote the forgotten session
        start = older_tiers[0].stop if older_tiers else 0
        if start >= stop:
            start, older_tiers = 0, ()
        opening_tag, closing_tag = _STOCK_SUMMARY_TAGS
        text = dsh.join_block_text(message["content"])
        lines = split_tier_lines(text.rpartition(opening_tag)[2].partition(closing_tag)[0])
        return (Tier(start, stop, tuple(lines), seen_message_count=stop), *older_tiers)
