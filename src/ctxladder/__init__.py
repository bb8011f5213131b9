"""Keeps an LLM agent's conversation under a limit, and loses nothing."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctxladder.api.endpoint import Endpoint
    from ctxladder.api.ladder import Ladder
    from ctxladder.api.session import Session
    from ctxladder.core.errors import (
        ArchiveError,
        InputError,
        LadderError,
        NoRoomError,
        SettingsError,
    )

__all__ = [
    "ArchiveError",
    "Endpoint",
    "InputError",
    "Ladder",
    "LadderError",
    "NoRoomError",
    "Session",
    "SettingsError",
]


def __getattr__(name: str) -> object:
    """Import a name on first use, so that `ctxladder --help` does not load the engine."""
    if name not in __all__:
        raise AttributeError(f"module 'ctxladder' has no attribute {name!r}")
    module_name = "core.errors" if name.endswith("Error") else f"api.{name.lower()}"
    return getattr(import_module(f"ctxladder.{module_name}"), name)
