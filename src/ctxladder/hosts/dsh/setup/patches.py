"""Read and edit dsh's YAML patch files.

A patch file is a list of rows. Each row is a mapping that inserts plugins or overrides the keys of
one. Edits splice the text instead of serializing it again, so all other bytes are preserved.
"""

import io
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import SafeRepresenter

from ctxladder.core.errors import InputError
from ctxladder.hosts.dsh.setup.files import read_text

Row = dict[str, Any]
# Stored in patch files, where `remove_rows` matches it exactly.
_MARKER_COMMENT = "# Added by `ctxladder dsh install`; `ctxladder dsh uninstall` takes it out."
_JS_TAG = "tag:yaml.org,2002:js"


@dataclass(frozen=True)
class JsExpression:
    """A `!!js` value, which only dsh can evaluate."""

    source: str

    def __str__(self) -> str:
        return f"!!js {self.source}"


class Splice(msgspec.Struct, frozen=True):
    """An edit that added `rows_yaml` to a patch file by replacing `old_text` with `new_text`.

    It is stored in `undo.json`, so the encoded field names must not change.
    """

    rows_yaml: str = msgspec.field(name="rows")
    old_text: str = msgspec.field(name="old")
    new_text: str = msgspec.field(name="new")


class _Constructor(SafeConstructor):
    pass


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Constructor.add_constructor(_JS_TAG, lambda _, node: JsExpression(node.value))
for _tag_name in ("timestamp", "value"):  # dsh parses these YAML types as strings
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag_name}", lambda _, node: node.value)
_Representer.add_representer(
    JsExpression,
    lambda representer, expression: representer.represent_scalar(_JS_TAG, expression.source),
)


def read_rows(path: Path) -> list[Row]:
    """Return the rows of the patch file at `path`, or [] if it does not exist.

    Raise `InputError` if the file is invalid.
    """
    if not path.exists():
        return []
    text = read_text(path)
    try:
        return _parse_rows(text)
    except (YAMLError, TypeError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}," if mark else path
        reason = getattr(error, "problem", None) or error
        raise InputError(f"{location} is not a valid patch file: {reason}") from None


def append_rows(text: str, rows: list[Row]) -> tuple[str, Splice]:
    """Append `rows` to the patch file `text`, so that they override all earlier rows.

    Return the new text and the splice that `remove_rows` needs to undo the edit.
    """
    sequence_node = _create_yaml().compose(text) if text else None
    rows_yaml = _dump_rows(rows, flow_style=False)
    block = f"{_MARKER_COMMENT}\n{rows_yaml}"
    if sequence_node is None:
        start, end, new_text = 0, 0, block
    elif sequence_node.flow_style and sequence_node.value:
        start = end = sequence_node.value[-1].end_mark.index
        new_text = f", {_dump_rows(rows, flow_style=True).strip()[1:-1]}"
    elif sequence_node.flow_style:
        start, end = sequence_node.start_mark.index, sequence_node.end_mark.index
        bracket_content = text[start + 1 : end - 1]
        separator = "" if text[:start].endswith("\n") or not start else "\n"
        comments = bracket_content if "#" in bracket_content else ""
        new_text = separator + comments + block.rstrip("\n")
    else:
        start = end = sequence_node.end_mark.index
        indent = re.findall(r"(?m)^\ufeff?( *)-(?:\s|$)(?!--)", text)[0]
        separator = "" if text[:start].endswith("\n") else "\n"
        new_text = separator + textwrap.indent(block, indent)
    if "\r\n" in text:
        new_text = re.sub(r"\r?\n", "\r\n", new_text)
    return text[:start] + new_text + text[end:], Splice(rows_yaml, text[start:end], new_text)


def remove_rows(text: str, splice: Splice) -> str:
    """Return the patch file `text` without the rows that `splice` added.

    A row that has been edited since then belongs to the user and is kept. Reverse the splice
    exactly if that yields the expected rows; otherwise delete the rows one at a time.
    """
    if not text or (text == splice.new_text and not splice.old_text):
        return ""
    rows, added_indexes = _parse_rows(text), []
    for row in reversed(_parse_rows(splice.rows_yaml)):
        if row in rows:
            added_indexes.append(len(rows) - 1 - rows[::-1].index(row))
            rows[added_indexes[-1]] = {}
    expected_rows = [row for index, row in enumerate(rows) if index not in added_indexes]
    restored_text = splice.old_text.join(text.rsplit(splice.new_text, 1))
    with suppress(YAMLError, TypeError):
        if splice.new_text in text and _parse_rows(restored_text) == expected_rows:
            return restored_text
    for index in sorted(added_indexes, reverse=True):
        text = _delete_row(text, index)
    return re.sub(rf"(?m)^ *{re.escape(_MARKER_COMMENT)}\r?\n", "", text, count=1)


def _delete_row(text: str, index: int) -> str:
    """Return `text` without the row at `index`. Comments inside a block-style row are kept."""
    sequence_node = _create_yaml().compose(text)
    row_node = sequence_node.value[index]
    start, end = row_node.start_mark.index, _find_end_offset(row_node)
    if sequence_node.flow_style:
        return text[:start] + re.sub(r"^(\s*(?:#.*\s*)*),", r"\1", text[end:])
    start = text.rfind("\n", 0, text.rindex("-", 0, start)) + 1
    comments = "".join(re.findall(r"(?m)(?:^|(?<= ))#.*\n", text[start:end]))
    suffix = re.sub(r"^[ \t]*(\r?\n)?", "", text[end:])
    empty_list = "" if len(sequence_node.value) > 1 else "[]\r\n" if "\r\n" in text else "[]\n"
    return text[:start] + comments + empty_list + suffix


def _find_end_offset(node: Any) -> int:
    """Return the offset at which the content of the YAML `node` ends.

    The `end_mark` of a block node includes the comments that follow it, so use its last leaf.
    """
    while isinstance(node.value, list) and node.value and not node.flow_style:
        last_child = node.value[-1]
        node = last_child[1] if isinstance(last_child, tuple) else last_child
    return int(node.end_mark.index)


def _parse_rows(text: str) -> list[Row]:
    rows = _create_yaml().load(text)
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise TypeError("the top-level value must be a list of mappings, or []")
    return rows


def _dump_rows(rows: list[Row], flow_style: bool) -> str:
    yaml, stream = _create_yaml(), io.StringIO()
    yaml.default_flow_style, yaml.width = flow_style, 10_000
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(rows, stream)
    return stream.getvalue()


def _create_yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    return yaml
