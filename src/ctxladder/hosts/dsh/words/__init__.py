"""The strings that dsh displays, in one TOML file for each language."""

import tomllib
from functools import cache
from pathlib import Path

from ctxladder.core.localization import Notice

LANGUAGES = ("en", "zh")


@cache
def load_strings(language: str) -> dict[str, dict[str, str]]:
    """Return the tables `card` (plugin list), `host` and `page` (JavaScript), and `child`."""
    return tomllib.loads(Path(__file__).with_name(f"{language}.toml").read_text("utf-8"))


def format_string(language: str, key: str, **values: object) -> str:
    return load_strings(language)["child"][key].format(**values)


def localize_error(language: str, action: str, error: Exception) -> str:
    """Return `error` in `language`.

    Most engine errors exist only in English, so other languages have a generic one per `action`.
    """
    if isinstance(notice := error.args[0], Notice):
        return notice.said_in(language)
    return load_strings(language)["child"].get(f"cannot_{action}", str(error))
