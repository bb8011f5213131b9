"""Runs the benchmarks, and writes each one's tables between its markers in the docs."""

import argparse
import re
from importlib import import_module
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_BLOCK = r"(?s)(<!-- {0} -->\n).*?(<!-- end -->)"


def find_pages():
    """Return the page that contains each benchmark's marker, by benchmark name."""
    names_by_page = {
        page: re.findall(r"<!-- (\w+) -->", page.read_text("utf-8"))
        for page in DOCS_DIRECTORY.glob("*.md")
    }
    return {name: page for page, names in names_by_page.items() for name in names if name != "end"}


def main():
    page_by_name = find_pages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data directory; see docs/figures.md")
    parser.add_argument(
        "names", nargs="*", help=f"some of {', '.join(page_by_name)}; otherwise all"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - page_by_name.keys():
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    for name in arguments.names or page_by_name:
        tables = import_module(name).main(arguments.data)
        print(f"{name}\n\n{tables}\n", flush=True)
        text = page_by_name[name].read_text("utf-8")
        updated_text = re.sub(
            _BLOCK.format(name), lambda match, new=tables: f"{match[1]}{new}\n{match[2]}", text
        )
        page_by_name[name].write_text(updated_text, "utf-8")


if __name__ == "__main__":
    main()
