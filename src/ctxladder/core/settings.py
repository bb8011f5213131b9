"""Every setting, with its default, range and help. CLI flags and variable names derive from it."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from ctxladder.core.errors import SettingsError
from ctxladder.core.prices import PRICES_EXAMPLE, parse_count, parse_rates

ENV_PREFIX = "CTXLADDER_"
SECRET_SETTINGS = frozenset({"archive_url"})  # left out of `repr`, error messages and forms


def _create_meta(description: str, **constraints: Any) -> Meta:
    return Meta(description=description, **constraints)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The validated settings. Build them with `load_settings`.

    `repr(settings)` is hashed into the keys of stored plans, so the class name and the fields'
    names and order must not change.
    """

    enabled: Annotated[bool, _create_meta("Off: pass every request through unchanged.")] = True
    auto: Annotated[bool, _create_meta("Off: compact only on request.")] = True
    mode: Annotated[
        Literal["ladder", "absolute", "ratio", "economy"],
        _create_meta("What triggers a compaction."),
    ] = "ladder"
    window: Annotated[
        int,
        _create_meta("The model's context window in tokens; 0 looks it up by model name.", ge=0),
    ] = 0
    newest_fraction: Annotated[
        float,
        _create_meta(
            "Ladder mode: the growth between compactions, as a fraction of the window.",
            gt=0,
            le=0.95,
        ),
    ] = 1 / 3
    context_limit: Annotated[
        int,
        _create_meta("Absolute mode: the maximum request size in tokens; 0 sets no limit.", ge=0),
    ] = 0
    context_ratio_percent: Annotated[
        int,
        _create_meta(
            "Ratio mode: the maximum request size, in percent of the window.", ge=5, le=95
        ),
    ] = 80
    prices: Annotated[
        str,
        _create_meta(
            f"Dollars per million tokens, as in '{PRICES_EXAMPLE}'; empty looks them up by model."
        ),
    ] = ""
    cache_lifetime_seconds: Annotated[
        int,
        _create_meta(
            "How long the provider caches an unused prompt; 0 looks it up by model.", ge=0
        ),
    ] = 0
    retain_tokens: Annotated[
        int, _create_meta("The tokens of recent messages that a compaction leaves verbatim.", ge=0)
    ] = 16_000
    max_rounds: Annotated[
        int, _create_meta("The maximum number of passes in one compaction.", ge=1, le=10)
    ] = 3
    tier_count: Annotated[
        int, _create_meta("The maximum number of tiers; older ones are merged.", ge=1, le=12)
    ] = 6
    min_tier_tokens: Annotated[
        int, _create_meta("Old tiers are merged until each has this budget on average.", ge=50)
    ] = 200
    max_summary_tokens: Annotated[
        int, _create_meta("The cap on all tiers together, and on a summary call's output.", ge=256)
    ] = 8192
    min_compaction_tokens: Annotated[
        int, _create_meta("The minimum size of a span to compact.", ge=0)
    ] = 512
    model_summaries: Annotated[bool, _create_meta("Off: always extract, and call no model.")] = True
    summarization_provider: Annotated[
        str, _create_meta("The provider for summaries; empty means the conversation's own.")
    ] = ""
    summarization_model: Annotated[
        str, _create_meta("The model for summaries; empty means the conversation's own.")
    ] = ""
    summary_instructions: Annotated[
        str, _create_meta("What every summary must keep, in addition to the defaults.")
    ] = ""
    summary_wait_seconds: Annotated[
        float, _create_meta("The timeout for a step's wait for a summary.", ge=0, le=600)
    ] = 60
    archive_recall: Annotated[
        bool, _create_meta("Off: keep state in memory, write no text to disk, print no references.")
    ] = True
    archive_directory: Annotated[
        str, _create_meta("The archive's directory; empty means the user's data directory.")
    ] = ""
    archive_url: Annotated[
        str,
        _create_meta(
            "The URL of a PostgreSQL database to use instead of the directory."
            f" Prefer {ENV_PREFIX}ARCHIVE_URL."
        ),
    ] = ""
    archive_max_bytes: Annotated[
        int, _create_meta("Warn when the archive exceeds this size; 0 never warns.", ge=0)
    ] = 0
    recall_max_bytes: Annotated[
        int,
        _create_meta(
            "The maximum size of the text that recall adds, in UTF-8 bytes.", ge=512, le=32_768
        ),
    ] = 4096
    auto_recall: Annotated[
        bool, _create_meta("Off: add no excerpts to requests. The archive and its tools stay on.")
    ] = True
    search_other_sessions: Annotated[
        bool, _create_meta("On: the model's archive tools also reach the owner's other sessions.")
    ] = False
    archive_retention_days: Annotated[
        int,
        _create_meta("Delete sessions unused for this many days; 0 keeps them.", ge=0, le=36_500),
    ] = 0

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        names = (name for name in self.__struct_fields__ if name not in SECRET_SETTINGS)
        return [(name, getattr(self, name)) for name in names]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"Settings({fields})"


@dataclass(frozen=True)
class SettingField:
    """The metadata of one setting, from which hosts build a CLI flag or a form field."""

    name: str
    annotation: Any
    default: object

    @property
    def type(self) -> Any:
        """The value type, without its constraints."""
        return get_args(self.annotation)[0]

    @property
    def meta(self) -> Meta:
        """The help text and the numeric bounds."""
        meta: Meta = get_args(self.annotation)[1]
        return meta

    @property
    def range_description(self) -> str:
        """The valid values, as a phrase for error messages."""
        if get_origin(self.type) is Literal:
            return "one of " + ", ".join(get_args(self.type))
        if self.name == "prices":
            return f"dollars for a million tokens, as in '{PRICES_EXAMPLE}'"
        if self.type in (bool, str):
            return "true or false" if self.type is bool else "text"
        meta = self.meta
        noun = "a whole number" if self.type is int else "a number"
        lower_bound = f"above {meta.gt}" if meta.ge is None else f"from {meta.ge}"
        return f"{noun} {lower_bound}" + ("" if meta.le is None else f" up to {meta.le}")

    def parse_value(self, raw_value: object) -> object:
        """Return `raw_value` converted to this setting's type, or raise SettingsError."""
        value = os.fspath(raw_value) if isinstance(raw_value, os.PathLike) else raw_value
        if self.name == "archive_directory" and re.match(r"postgres[\w+]*:/", str(value)):
            raise SettingsError(self.name, "must be a directory; pass a URL as archive_url")
        try:
            if isinstance(value, str) and self.type is not str:
                value = _parse_text(value.strip().lower(), self.type, self.name)
            if isinstance(value, str) and self.name == "prices":
                parse_rates(value)
            return msgspec.convert(value, self.annotation, strict=False)
        except (ValueError, ArithmeticError, msgspec.ValidationError):
            shown = type(raw_value).__name__ if self.name in SECRET_SETTINGS else repr(raw_value)
            problem = f"must be {self.range_description}, not {shown}"
            raise SettingsError(self.name, problem) from None


@cache
def get_setting_fields() -> dict[str, SettingField]:
    """Return the metadata of every setting, by name, in declaration order."""
    hints, defaults = get_type_hints(Settings, include_extras=True), Settings()
    return {
        name: SettingField(name, hints[name], getattr(defaults, name))
        for name in Settings.__struct_fields__
    }


def to_camel_case(name: str) -> str:
    """Convert a snake_case setting name to camelCase, which dsh uses."""
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))


def _parse_text(text: str, value_type: object, name: str) -> object:
    if value_type is int:
        return parse_count(text.removesuffix("%") if name.endswith("_percent") else text)
    if value_type is float:
        return float(Fraction(text))
    if value_type is bool:
        return {"on": True, "yes": True, "off": False, "no": False}.get(text, text)
    return text


def load_settings(overrides: Mapping[str, object], environment: Mapping[str, str]) -> Settings:
    """Return the settings from `overrides`, then `CTXLADDER_*` variables, then the defaults.

    An override of None and an empty variable count as unset.

    Raises:
        SettingsError: If a name in `overrides` is unknown, or a value is invalid.
    """
    fields_by_name = get_setting_fields()
    for name in overrides.keys() - fields_by_name.keys():
        matches = difflib.get_close_matches(name, fields_by_name, n=1)
        raise SettingsError(name, "is not a setting" + (f"; try {matches[0]}" if matches else ""))
    variables = {
        name: environment.get(ENV_PREFIX + name.upper()) or None for name in fields_by_name
    }
    values: dict[str, Any] = {}
    for source in (variables, overrides):
        layer = {
            name: fields_by_name[name].parse_value(value)
            for name, value in source.items()
            if value is not None
        }
        if layer.get("archive_directory"):  # a directory argument overrides a URL variable
            values["archive_url"] = ""
        values |= _infer_mode(layer) | layer
    return Settings(**values)


def _infer_mode(values: Mapping[str, object]) -> dict[str, object]:
    """Return the `mode` that a limit or a ratio implies, or {} if there is nothing to infer."""
    limit, ratio = values.get("context_limit"), values.get("context_ratio_percent")
    if "mode" in values or not (limit or ratio):
        return {}
    if limit and ratio:
        raise SettingsError("mode", "must be given when both a limit and a ratio are")
    return {"mode": "absolute" if limit else "ratio"}
