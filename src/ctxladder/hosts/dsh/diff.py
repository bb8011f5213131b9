"""The difference between dsh's surface and a view, and its encoding for the bundle.

Only the difference is sent, so a plan that was stored but never applied is applied next time.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from ctxladder.core.localization import PromptFormatter
from ctxladder.core.messages import Part, PartKind, Role
from ctxladder.core.redaction import REDACTION_MARKER, TextFingerprint
from ctxladder.core.text import escape_frame_tags, replace_lone_surrogates
from ctxladder.core.view import View
from ctxladder.formats import dsh
from ctxladder.formats.blocks import make_text_block
from ctxladder.formats.chat import read_message
from ctxladder.formats.json_values import Json, dump_json
from ctxladder.formats.redaction import redact_json
from ctxladder.hosts.dsh.event_log import (
    CATALOG_SOURCE_KIND,
    INSTRUCTIONS_SOURCE_KIND,
    EventLog,
    Node,
    NodeKind,
    Original,
    create_node,
    select_non_message_nodes,
)

_PLUGIN_SOURCE = {"kind": dsh.PLUGIN_SOURCE_KIND}


@dataclass(frozen=True)
class Change:
    """`node` replaces `old_nodes`, or is appended if there are none."""

    node: Node
    old_nodes: tuple[Node, ...] = ()

    @property
    def replaced_seqs(self) -> list[int]:
        return [node.seq for node in self.old_nodes if node.seq is not None]


@dataclass(frozen=True)
class Surface:
    """dsh's nodes followed by the incoming ones, and the originals that they represent."""

    nodes: Sequence[Node]
    non_message_nodes: Sequence[Node]  # a subsequence of `nodes`
    originals: Mapping[int, Original]  # by index, without the evicted ones; not redacted
    message_count: int  # including the evicted ones
    forgotten_indexes: Collection[int] = ()
    fingerprints: Collection[TextFingerprint] = ()

    @classmethod
    def from_log(cls, log: EventLog, incoming: Sequence[Json], system_prompt: str) -> "Surface":
        nodes, originals, count = log.surface[:], dict(log.originals.cached), len(log.originals)
        if system_prompt and not nodes:
            nodes.append(Node(NodeKind.PROMPT, 0, 0, "system", _make_blocks(system_prompt)))
        for incoming_index, message in enumerate(incoming):
            nodes.append(replace(create_node(message, count), incoming_index=incoming_index))
            if nodes[-1].kind is NodeKind.MESSAGE:
                originals[count] = log.convert_message(message)
                count += 1
        added_nodes = select_non_message_nodes(nodes[len(log.surface) :])
        return cls(nodes, log.non_message_nodes + added_nodes, originals, count)

    def render_fixed_prompt(self, system_prompt: str, prompts_accumulate: bool) -> str:
        """Return the system prompts and persistent messages of the next request.

        With `prompts_accumulate`, a changed `system_prompt` follows the earlier ones.
        """
        texts = [
            (node.role, dsh.join_block_text(node.blocks))
            for node in self.non_message_nodes
            if node.kind is NodeKind.PROMPT and node.blocks
        ]
        prompts = [text for role, text in texts if role == "system"]
        if system_prompt and [system_prompt] != prompts[-1:]:
            prompts = [*prompts, system_prompt] if prompts_accumulate else [system_prompt]
        return "\n".join([*prompts, *(text for role, text in texts if role == "user")])

    def compute_changes(self, view: View) -> list[Change]:
        """Return the changes that make this surface equal to `view`."""
        nodes, changes = self.nodes, []
        start = stop = sum(node.role == "system" for node in nodes[:1])
        if view.checkpoint:
            stop = bisect_right(nodes, view.cut, start, key=lambda node: node.stop)
            blocks = _make_blocks(view.checkpoint.text)
            checkpoint = Node(NodeKind.CHECKPOINT, 0, view.cut, "user", blocks, tiers=view.tiers)
            if compacted := tuple(nodes[start:stop]):
                changes += [Change(checkpoint, compacted), *self._reappend_persistent(compacted)]
        changes += self._diff_messages(nodes[stop:], view)
        changes += self._diff_insertions(nodes[:stop], view)
        return [c for c in changes if [old.blocks for old in c.old_nodes] != [c.node.blocks]]

    def render_transcript(self, indexes: range, view: View) -> str:
        """Return the messages at `indexes`, as `view` edits them, in <said> elements."""
        elements: list[str] = []
        for index in indexes:
            stubs, is_forgotten = view.stubs.get(index, {}), self._is_forgotten(index, view)
            message = read_message(self._redact_original(index).chat, "a message")
            for part_index, part in enumerate(message.parts):
                stub_text = stubs[part_index].text if part_index in stubs else None
                texts = _label_authors(
                    part, message.role, REDACTION_MARKER if is_forgotten else stub_text
                )
                elements += (
                    f"<said {author}>{escape_frame_tags(text)}</said>" for author, text in texts
                )
        return "\n".join(elements)

    def _reappend_persistent(self, compacted_nodes: Sequence[Node]) -> list[Change]:
        """Append again the persistent messages, such as AGENTS.md, among `compacted_nodes`.

        dsh does so too, but one step late for all except its runtime context.
        """
        if not any(node.source for node in compacted_nodes):
            return []
        return [
            Change(replace(node, start=self.message_count, stop=self.message_count, seq=None))
            for node in _select_effective_nodes(self.nodes)
            if node.seq is not None and node in compacted_nodes
        ]

    def _diff_messages(self, nodes: Sequence[Node], view: View) -> Iterator[Change]:
        stop = 0  # the nodes before it are done
        for index in sorted({*view.stubs, *view.redacted_indexes}):
            start = bisect_right(nodes, index, key=lambda node: node.stop)
            if not stop <= start < len(nodes) or nodes[start].kind is not NodeKind.MESSAGE:
                continue
            node, stop = nodes[start], start + 1
            if self.originals[node.start].chat["role"] == "assistant":
                while stop < len(nodes) and nodes[stop].role == "tool":
                    stop += 1
                yield self._replace_with_transcript(nodes[start:stop], view)
            else:
                yield Change(replace(node, blocks=self._edit_blocks(index, view)), (node,))

    def _diff_insertions(self, skipped_nodes: Sequence[Node], view: View) -> Iterator[Change]:
        """Empty the obsolete insertions, since dsh removes no node, and append the new ones."""
        missing_counts = Counter(insertion.text for insertion in view.inserted_messages)
        skipped_ids = set(map(id, skipped_nodes))
        for node in self.non_message_nodes:
            if node.kind is NodeKind.INSERTION and id(node) not in skipped_ids:
                missing_counts[text := dsh.join_block_text(node.blocks)] -= 1
                if missing_counts[text] < 0:
                    yield Change(replace(node, blocks=[]), (node,))
        count = self.message_count
        for text in missing_counts.elements():
            yield Change(Node(NodeKind.INSERTION, count, count, "user", _make_blocks(text)))

    def _edit_blocks(self, index: int, view: View) -> list[Json]:
        """Return the content of the user message or tool result at `index` under `view`."""
        if self._is_forgotten(index, view):
            return _make_blocks(REDACTION_MARKER)
        stubs, original = view.stubs.get(index, {}), self._redact_original(index)
        if stubs and original.chat["role"] == "tool":
            return _make_blocks(stubs[0].text)
        return [
            _make_blocks(stubs[part_index].text)[0] if part_index in stubs else block
            for part_index, block in enumerate(original.blocks)
        ]

    def _replace_with_transcript(self, nodes: Sequence[Node], view: View) -> Change:
        """Replace a reply and its tool results with a user message, since dsh edits no reply."""
        start, stop = nodes[0].start, nodes[-1].stop
        preface = PromptFormatter().format_phrase("retold")
        blocks = _make_blocks(f"{preface}\n{self.render_transcript(range(start, stop), view)}")
        return Change(Node(NodeKind.MESSAGE, start, stop, "user", blocks), tuple(nodes))

    def _redact_original(self, index: int) -> Original:
        original = self.originals[index]
        if not self.fingerprints:
            return original
        return Original(*(redact_json(value, self.fingerprints) for value in original))

    def _is_forgotten(self, index: int, view: View) -> bool:
        """Return whether the whole message is replaced, as opposed to a text in it.

        A redaction that no known fingerprint explains replaces the whole message.
        """
        if index not in view.redacted_indexes:
            return False
        is_unexplained = self._redact_original(index).chat == self.originals[index].chat
        return is_unexplained or index in self.forgotten_indexes


def select_replacements(changes: Sequence[Change], is_in_turn: bool) -> list[Change]:
    """Return the changes to logged nodes that may be applied now.

    dsh cannot reopen a session in which a tool result was replaced outside a turn.
    """
    return [c for c in changes if c.replaced_seqs and (is_in_turn or c.node.role != "tool")]


def ensure_new_message(replacements: list[Change], surface: Surface, view: View) -> list[Change]:
    """Return `replacements` with at least one new message, which can hold a deletion record.

    If there is none, the first user-role node is replaced by a copy. The request stays the same.
    """
    if any(change.node.seq is None for change in replacements):
        return replacements
    kinds = (NodeKind.MESSAGE, NodeKind.CHECKPOINT) if view.checkpoint else (NodeKind.MESSAGE,)
    for node in surface.nodes:
        if node.kind in kinds and node.role == "user" and node.blocks and node.seq is not None:
            edited = next((c.node for c in replacements if c.old_nodes[0] is node), node)
            others = (change for change in replacements if change.old_nodes[0] is not node)
            return [Change(replace(edited, seq=None, tiers=view.tiers), (node,)), *others]
    return replacements


def encode_replacement(change: Change, checkpoint_data: Json, deletion_record: Json) -> Json:
    """Encode a change to logged nodes. A new message stores the plugin's data in its source."""
    node = change.node
    encoded: Json = {"seqs": change.replaced_seqs, "content": node.blocks}
    if node.kind is NodeKind.CHECKPOINT:
        data = {"tiers": msgspec.to_builtins(node.tiers)} | checkpoint_data | deletion_record
        return encoded | {"how": "fold", "source": {dsh.PLUGIN_DATA_FIELD: data}}
    if node.seq is None:
        source = _PLUGIN_SOURCE | {dsh.PLUGIN_DATA_FIELD: deletion_record}
        return encoded | {"how": "retell", "source": source}
    return encoded | {"how": "shorten"}


def encode_amendments(changes: Sequence[Change]) -> list[Json]:
    """Encode the changes to incoming messages. Each stores its original, for the prefix hash."""
    amendments = []
    for change in changes:
        content = [] if change.replaced_seqs else change.node.blocks
        for node in change.old_nodes:
            if node.seq is None and node.kind is NodeKind.MESSAGE:
                source = {dsh.PLUGIN_DATA_FIELD: {"original": node.blocks}}
                amendments.append(
                    {"index": node.incoming_index, "content": content, "source": source}
                )
                content = []
    return amendments


def encode_additions(changes: Sequence[Change], kind: NodeKind) -> list[Json]:
    """Encode the appended nodes of one `kind`."""
    nodes = (c.node for c in changes if not c.old_nodes and c.node.kind is kind)
    return [{"content": node.blocks, "source": node.source or _PLUGIN_SOURCE} for node in nodes]


def encode_prefix(surface: Surface, view: View, cut: int) -> list[Json]:
    """Encode the request under `view` up to index `cut`. A logged message is sent as its `seq`."""
    changes = surface.compute_changes(view)
    changes_by_node_id = {id(node): change for change in changes for node in change.old_nodes}
    messages = []
    for node in (*surface.nodes, *(change.node for change in changes if not change.old_nodes)):
        change = changes_by_node_id.get(id(node))
        if node.stop <= cut and (not change or node is change.old_nodes[0]):
            messages.append(_encode_node(change.node if change else node, bool(change)))
    return messages


def _encode_node(node: Node, is_changed: bool) -> Json:
    if node.seq is None:
        return {"role": node.role, "content": node.blocks}
    return {"seq": node.seq} | ({"content": node.blocks} if is_changed else {})


def _select_effective_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Return the newest skill catalog, and the newest baseline instructions with their updates."""
    pending_kinds, selected = {INSTRUCTIONS_SOURCE_KIND, CATALOG_SOURCE_KIND}, []
    for node in reversed(nodes):
        if (source_kind := node.source.get("kind")) in pending_kinds:
            selected.append(node)
            if source_kind == CATALOG_SOURCE_KIND or node.source.get("baseline"):
                pending_kinds.remove(source_kind)
    return selected[::-1]


def _label_authors(part: Part, role: Role, replacement: str | None) -> list[tuple[str, str]]:
    """Return the attributes and text of each segment of `part`, or of its `replacement`.

    Segment offsets do not apply to a replacement, so it is the host's if any segment is.
    """
    if part.kind is PartKind.CALL:
        attributes = f"by=assistant calling={escape_frame_tags(dump_json(part.name))}"
        return [(attributes, part.text if replacement is None else replacement)]
    segments = part.get_segments()
    if replacement is None:
        texts = [(bool(each.injected), each.get_prose(part.text)) for each in segments]
    else:
        texts = [(any(each.injected for each in segments), replacement)]
    return [("by=host" if is_injected else f"by={role}", text) for is_injected, text in texts]


def _make_blocks(text: str) -> list[Json]:
    return [make_text_block(replace_lone_surrogates(text))]
