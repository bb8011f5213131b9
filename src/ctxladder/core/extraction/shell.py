"""Splits a shell script into simple commands. It handles quoting, but expands nothing."""

import re
from collections.abc import Iterator

MAX_SCRIPT_CHARACTERS = 5000

_TOKEN = re.compile(r"""#.*+|(?:"[^"]*+"|'[^']*+'|[^\s;&|"']|(?<=>)&)++|&&|\|\||[;|\n]""")
_OPERATORS = frozenset({"&&", "||", ";", "|", "\n"})
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? ?["'\\]?(\w++)["']?(.*+)\n""")
_BLOCK_DEPTH_CHANGES = dict.fromkeys(("if", "for", "while", "until", "case"), 1) | dict.fromkeys(
    ("fi", "done", "esac"), -1
)
_BLOCK_KEYWORDS = frozenset({"then", "else", "do"})


def split_commands(script: str) -> Iterator[tuple[list[str], bool]]:
    """Yield the words of each simple command, and whether the script can succeed without it.

    Comments and here-documents are skipped. Of the rest, only `MAX_SCRIPT_CHARACTERS` are read.
    """
    script = _remove_here_documents(script).replace("\\\n", " ")
    if len(script) > MAX_SCRIPT_CHARACTERS:
        script = script[:MAX_SCRIPT_CHARACTERS].rpartition("\n")[0]
    chain: list[list[str]] = [[]]  # the commands that `&&`, `||` and `|` connect
    has_alternative, depth, previous_token = False, 0, ""
    for token in [*_TOKEN.findall(script), ";"]:
        if token[0] == "#" or (token == "\n" and previous_token in ("&&", "||", "|")):
            continue
        previous_token = token
        if token not in _OPERATORS:
            if chain[-1] or token not in _BLOCK_KEYWORDS:
                chain[-1].append(token)
        elif token in (";", "\n"):
            for words in filter(None, chain):
                depth += _BLOCK_DEPTH_CHANGES.get(words[0], 0)
                yield words, has_alternative or depth > 0
            chain, has_alternative = [[]], False
        else:
            has_alternative |= token == "||"
            chain.append([])


def unquote_word(word: str) -> str:
    """Return `word` without its quotation marks."""
    return word.replace('"', "").replace("'", "")


def _remove_here_documents(script: str) -> str:
    """Return `script` without here-documents."""
    offset = 0
    while opening := _HERE_DOCUMENT.search(script, offset, MAX_SCRIPT_CHARACTERS):
        terminator = re.compile(rf"^\t*{opening[1]}$", re.MULTILINE).search(script, opening.end())
        remainder = script[terminator.end() :] if terminator else ""
        offset = opening.start()
        script = script[:offset] + opening[2] + remainder
    return script
