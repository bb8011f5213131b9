"""Prompt templates (one TOML file per language) and user-facing notice templates."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any


@cache
def load_phrases(language: str) -> Mapping[str, str]:
    """Return the prompt templates for `language`, by key.

    Missing keys, such as the tool descriptions, fall back to English.
    """
    templates = _load_toml(language)
    return templates if language == "en" else {**load_phrases("en"), **templates}


@cache
def load_notices() -> Mapping[str, Mapping[str, str]]:
    """Return the notice templates, by key and then by language."""
    return _load_toml("notices")


def _load_toml(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))
