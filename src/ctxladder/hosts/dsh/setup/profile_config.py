"""Compute a profile's effective configuration, and validate the plugin's settings.

Both reproduce what dsh does, without running it. dsh's own bundles are inside its executable and
cannot be read. Of their rows, only the built-in compaction engine is relevant and is modeled.
"""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from ctxladder.core.errors import InputError, SettingsError
from ctxladder.core.settings import SettingField, to_camel_case
from ctxladder.hosts.dsh.config import list_plugin_settings
from ctxladder.hosts.dsh.setup.patches import JsExpression, Row, read_rows
from ctxladder.hosts.dsh.setup.profiles import (
    BASE_BUNDLE,
    PATCH_FILE_NAME,
    WEB_APP_BUNDLE,
    Manifest,
    Profile,
)

BUILTIN_ENGINE_ID = "compaction-basic"
OFFICIAL_PACKAGE_PREFIX = "@deepseek-ai/"


@dataclass
class PluginEntry:
    """A plugin's row after all patches have been applied.

    Attributes:
        row: The merged row.
        source_paths: For each key of `row`, the patch file that set it last.
        is_patchable: False for a row inside a preset, which patches cannot target.
    """

    row: Row
    source_paths: dict[str, Path] = field(default_factory=dict)
    is_patchable: bool = True

    @property
    def package_name(self) -> str:
        """The npm package in the row's `name`, without any subpath."""
        segments = str(self.row.get("name", "")).split("/")
        return "/".join(segments[: 2 if segments[0].startswith("@") else 1])

    @property
    def is_enabled(self) -> bool:
        return self.row.get("disabled") is not True

    @property
    def config(self) -> Row:
        """The row's `config`, or {} if it is not a mapping."""
        config = self.row.get("config")
        return config if isinstance(config, dict) else {}


class ProfileConfig:
    """The plugin entries that `profile` loads when `bundles` are enabled.

    Patch files apply in dsh's order: each bundle's, the profile's, then the home directory's.
    """

    def __init__(self, profile: Profile, bundles: list[str]) -> None:
        self.bundles = bundles
        self.home_patch_path = profile.home / PATCH_FILE_NAME
        self.entries: list[PluginEntry] = []
        self._builtin_engine = PluginEntry(
            {"id": BUILTIN_ENGINE_ID, "name": f"{OFFICIAL_PACKAGE_PREFIX}dsh-{BUILTIN_ENGINE_ID}"}
        )
        for bundle_name in bundles:
            for path, rows in _read_bundle_patches(profile, bundle_name):
                self._apply_patches(path, rows)
        for path in (profile.patch_path, self.home_patch_path):
            self._apply_patches(path, read_rows(path))

    def find_entry(self, row_id: object) -> PluginEntry | None:
        """Return the last patchable entry whose `id` is `row_id`, or None."""
        for entry in reversed((self._builtin_engine, *self.entries)):
            if entry.is_patchable and entry.row.get("id") == row_id:
                return entry
        return None

    def find_patch_disabling_engine(self) -> Path | None:
        """Return the patch file that disables the built-in engine, if the profile requires it.

        A web app profile does not: that bundle disables the row itself, and each preset has its
        own engine.
        """
        is_required = BASE_BUNDLE in self.bundles and WEB_APP_BUNDLE not in self.bundles
        engine = self._builtin_engine
        return engine.source_paths["disabled"] if is_required and not engine.is_enabled else None

    def _apply_patches(self, path: Path, patches: list[Row]) -> None:
        for patch in patches:
            if patch.get("insert"):
                self._insert_entries(path, patch["insert"], is_patchable=True)
                continue
            target = self.find_entry(patch.get("id"))
            if target is None:
                self._insert_entries(path, patch.get("config"), is_patchable=False)
            elif patch.get("name") in (None, target.row.get("name")):
                changes = {key: patch[key] for key in patch.keys() - {"id", "name"}}
                target.row |= changes
                target.source_paths |= dict.fromkeys(changes, path)

    def _insert_entries(self, path: Path, rows: Any, is_patchable: bool) -> None:
        """Add an entry for each of `rows`, recursively. A mapping is a preset's config."""
        if isinstance(rows, dict):
            rows, is_patchable = rows.get("plugins"), False
        for row in rows if isinstance(rows, list) else ():
            if isinstance(row, dict) and "name" in row:
                self.entries.append(PluginEntry(dict(row), dict.fromkeys(row, path), is_patchable))
                self._insert_entries(path, row.get("config"), is_patchable)


def _read_bundle_patches(profile: Profile, bundle_name: str) -> Iterator[tuple[Path, list[Row]]]:
    """Yield the path and rows of each patch file of a bundle. Like dsh, skip an invalid bundle."""
    is_official = bundle_name.startswith(OFFICIAL_PACKAGE_PREFIX)
    directory = None if is_official else profile.resolve_package(bundle_name)
    try:
        paths = Manifest(directory / "package.json").patch_paths if directory else []
        yield from [(path, read_rows(path)) for path in paths]
    except InputError:
        return


@cache
def get_config_fields() -> dict[str, SettingField]:
    """Return the definitions of the plugin's settings, by camelCase config key."""
    return {
        to_camel_case(name): setting_field for name, setting_field in list_plugin_settings().items()
    }


def find_setting_error(key: str, value: object) -> str | None:
    """Return an error message if `value` is invalid for the setting `key`, or else None.

    Validation is as strict as dsh's schema. Null and `!!js` values are accepted unchecked.
    """
    if value is None or isinstance(value, JsExpression):
        return None
    setting_field = get_config_fields()[key]
    normalized_value = int(value) if isinstance(value, float) and value.is_integer() else value
    try:
        setting_field.parse_value(msgspec.convert(normalized_value, setting_field.annotation))
    except (msgspec.ValidationError, SettingsError):
        return f"{key} must be {setting_field.range_description}, not {value!r}"
    return None


def suggest_setting_key(unknown_key: object) -> str | None:
    """Return the setting key most similar to `unknown_key`, or None if none is similar."""
    return next(iter(difflib.get_close_matches(str(unknown_key), get_config_fields(), n=1)), None)
