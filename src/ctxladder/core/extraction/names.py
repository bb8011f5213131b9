"""Extracts file names, symbols, hashes and identifying numbers, for the loss report."""

import re
import string
from functools import lru_cache
from itertools import chain, filterfalse

from ctxladder.core.extraction.actions import parse_tool_call
from ctxladder.core.messages import Part, PartKind

_NAME_BYTES = (string.ascii_letters + string.digits + "_./-").encode()
_BLANK_OTHERS = bytes(byte if byte in _NAME_BYTES else 32 for byte in range(256))
_EXTENSIONS = frozenset(
    "c cc cfg conf cpp cs css csv dart env ex exs go gradle h hpp html ini ipynb java js json "
    "jsonl jsx kt lock log lua md mdx mjs cjs mod pdf php png proto py r rb rs rst scala scss sh "
    "sql svelte svg swift tex tf toml ts tsv tsx txt vue xlsx xml yaml yml zig".split()
)
# An inner underscore or capital, letters beside digits, or words joined by two hyphens.
_IDENTIFIER = re.compile(r"[^_]_+[^_]|[a-z][A-Z]|[A-Za-z]-?\d|\d[A-Za-z]|-\w+-")
_LINE_NUMBER = re.compile(r"(?<=[a-z])-\d+-(?![\da-f]).*")  # grep's context: main.go-12-text
_QUANTITY = re.compile(r"(?:\d+(?:m?s|px|[kKmMgG][bB]?|st|nd|rd|th)|\d+00|(?:19|20)\d\d|0x\w+)$")
_DIGIT = re.compile(r"\d")
_WINDOWS_PATH = re.compile(r":\\(?<=\b[A-Za-z]:\\)[\w\\.-]+")  # where \t and \n are no escapes
MAX_NAME_CHARACTERS = 80


def extract_names(text: str) -> dict[str, None]:
    """Return the distinct names in `text`, in a deterministic order."""
    text = _WINDOWS_PATH.sub(lambda path: re.sub(r"\\+", "/", path[0]), text)
    data = text.encode().replace(b"\\n", b" ").replace(b"\\t", b" ").replace(b". ", b" ")
    runs = dict.fromkeys(data.translate(_BLANK_OTHERS).split())
    # Most runs are plain words. Filters that run in C keep them from the slow path.
    mixed_case = filterfalse(bytes.istitle, filterfalse(bytes.islower, filter(bytes.isalpha, runs)))
    candidates = chain(filterfalse(bytes.isalpha, runs), mixed_case)
    return dict.fromkeys(chain.from_iterable(map(_extract_run_names, candidates)))


def extract_plain_text(part: Part) -> str:
    """Return a call's argument values without their JSON, or any other part's text."""
    return parse_tool_call(part).text if part.kind is PartKind.CALL else part.text


def get_base_name(path: str) -> str:
    """Return the last component of a POSIX or Windows `path`."""
    return path.rpartition("/")[2].rpartition("\\")[2]


def is_file_name(name: str) -> bool:
    return "." in name


def is_serial_name(name: str) -> bool:
    """Return whether `name` has digits and is not a file name, as generated IDs do."""
    return not is_file_name(name) and bool(_DIGIT.search(name))


@lru_cache(maxsize=1 << 14)
def _extract_run_names(raw: bytes) -> tuple[str, ...]:
    if len(raw) < 4:
        return ()
    *directories, last = _LINE_NUMBER.sub("", raw.decode()).strip("./-").split("/")
    stem, _, extension = last.rpartition(".")
    found = []
    if stem and extension in _EXTENSIONS:
        found.append("/".join([*directories[-1:], last]).lstrip("./"))
    else:
        directories.append(last)
    for word in ".".join(directories).split("."):
        word = word.strip("-")
        if (
            len(word) >= 4
            and (word.isdigit() or _IDENTIFIER.search(word))
            and not _QUANTITY.match(word)
        ):
            found.append(word)
    return tuple(name for name in found if len(name) <= MAX_NAME_CHARACTERS)
