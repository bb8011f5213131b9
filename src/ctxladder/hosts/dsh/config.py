"""The settings in dsh's config format: flat, in camelCase, and changeable at run time."""

import os
from collections.abc import Mapping
from typing import get_args

from ctxladder.core.settings import (
    ENV_PREFIX,
    SECRET_SETTINGS,
    SettingField,
    Settings,
    get_setting_fields,
    load_settings,
    to_camel_case,
)
from ctxladder.formats.json_values import Json

ARCHIVE_VARIABLE = f"{ENV_PREFIX}ARCHIVE_DIRECTORY"
_KINDS_BY_TYPE = {bool: "boolean", int: "integer", float: "number", str: "text"}


def list_plugin_settings() -> dict[str, SettingField]:
    """Return the settings by name, without secrets: dsh stores and shows its config as text."""
    fields = get_setting_fields().items()
    return {name: field for name, field in fields if name not in SECRET_SETTINGS}


def build_config_schema() -> dict[str, Json]:
    """Return the field descriptions from which the bundle builds its schema and its form."""
    return {
        to_camel_case(name): _describe_field(field)
        for name, field in list_plugin_settings().items()
    }


def read_config(config: Mapping[str, object]) -> Settings:
    """Convert dsh's `config` to `Settings`.

    `ARCHIVE_VARIABLE` also applies, so that the plugin and the command line use the same archive.
    """
    values = {name: config.get(to_camel_case(name)) for name in list_plugin_settings()}
    values["archive_directory"] = values["archive_directory"] or os.environ.get(ARCHIVE_VARIABLE)
    return load_settings(values, {})


def _describe_field(field: SettingField) -> Json:
    meta = field.meta
    description = {
        "kind": _KINDS_BY_TYPE.get(field.type, "choice"),
        "default": field.default,
        "description": meta.description,
        "choices": get_args(field.type) or None,
        "min": meta.ge,
        "above": meta.gt,
        "max": meta.le,
    }
    return {name: value for name, value in description.items() if value is not None}
