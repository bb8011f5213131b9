"""Plan a takeover: disable the compaction plugins that ctxladder replaces and migrate settings."""

from dataclasses import dataclass, field

from ctxladder.hosts.dsh.bundle import NAME
from ctxladder.hosts.dsh.setup.patches import Row, read_rows
from ctxladder.hosts.dsh.setup.profile_config import (
    BUILTIN_ENGINE_ID,
    PluginEntry,
    ProfileConfig,
    find_setting_error,
    get_config_fields,
)
from ctxladder.hosts.dsh.setup.profiles import Manifest, Profile

_COMPRESSOR_PACKAGE = "dsh-context-compressor"
# The setting keys to migrate, by package. The compressor's `enabled` is excluded: it controls only
# a trigger, whereas ctxladder's `enabled` controls the whole plugin.
_MIGRATED_KEYS = {
    _COMPRESSOR_PACKAGE: "mode contextLimit contextRatioPercent retainTokens maxRounds".split(),
    "dsh-memory-ladder": """auto newestFraction tierCount minTierTokens maxSummaryTokens
        minCompactionTokens summarizationProvider summarizationModel archiveRecall
        archiveDirectory archiveMaxBytes recallMaxBytes""".split(),
}
CONFLICTING_PACKAGES = frozenset(_MIGRATED_KEYS)


@dataclass
class TakeoverPlan:
    """The changes that a takeover would make to one profile.

    Attributes:
        conflicting_packages: The conflicting plugins that are active in the profile.
        packages_to_disable: Those that the takeover can disable without a manual step.
        enables_builtin_engine: Whether the takeover re-enables dsh's built-in engine.
        migrated_settings: The settings to copy into ctxladder's config.
        bundles_to_disable: The bundles to remove from the manifest's bundle list.
        patch_rows: The rows to append to the profile's patch file.
        notices: Messages for the user about the settings migration.
        manual_steps: Instructions for changes that the profile's own files cannot express.
    """

    conflicting_packages: list[str] = field(default_factory=list)
    packages_to_disable: list[str] = field(default_factory=list)
    enables_builtin_engine: bool = False
    migrated_settings: Row = field(default_factory=dict)
    bundles_to_disable: list[str] = field(default_factory=list)
    patch_rows: list[Row] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    manual_steps: list[str] = field(default_factory=list)


def plan_takeover(profile: Profile) -> TakeoverPlan:
    """Return the takeover plan for `profile`, which is empty if no plugin conflicts.

    No file is modified. Raise `InputError` if the manifest or a patch file is invalid.
    """
    bundles = Manifest(profile.manifest_path).bundles if profile.manifest_path.exists() else []
    profile_config = ProfileConfig(profile, bundles)
    is_engine_disabled = profile_config.find_patch_disabling_engine() is not None
    entries = [
        entry
        for entry in profile_config.entries
        if entry.package_name in CONFLICTING_PACKAGES
        and (entry.is_enabled or (is_engine_disabled and entry.package_name in bundles))
    ]
    packages = list(dict.fromkeys(entry.package_name for entry in entries))
    plan = TakeoverPlan(conflicting_packages=packages)
    if packages:
        plan.bundles_to_disable = [name for name in bundles if name in packages]
        plan.packages_to_disable = list(packages)
        remaining_bundles = [name for name in bundles if name not in packages]
        _override_user_rows(plan, ProfileConfig(profile, remaining_bundles))
        plan.enables_builtin_engine = is_engine_disabled and not plan.manual_steps
        for entry in entries:
            _migrate_settings(plan, entry)
        _add_settings_row(plan, _read_existing_settings(profile))
    return plan


def _override_user_rows(plan: TakeoverPlan, remaining_config: ProfileConfig) -> None:
    """Add to `plan` a patch row or a manual step for each conflicting row that the user wrote.

    Such rows still apply in `remaining_config`, which excludes the conflicting bundles.
    """
    home_patch_path = remaining_config.home_patch_path
    for entry in remaining_config.entries:
        if entry.package_name in CONFLICTING_PACKAGES and entry.is_enabled:
            path = entry.source_paths.get("disabled", entry.source_paths["name"])
            if path == home_patch_path or not entry.is_patchable or "id" not in entry.row:
                plan.manual_steps.append(f"set `disabled: true` on {entry.package_name} in {path}")
                plan.packages_to_disable = [
                    name for name in plan.packages_to_disable if name != entry.package_name
                ]
            else:
                plan.patch_rows.append({"id": entry.row["id"], "disabled": True})
    disabling_path = remaining_config.find_patch_disabling_engine()
    removal_step = f"remove the row that disables {BUILTIN_ENGINE_ID} from {disabling_path}"
    if disabling_path == home_patch_path:
        plan.manual_steps.append(removal_step)
    elif disabling_path and not plan.manual_steps:  # only one engine may be enabled at a time
        plan.patch_rows.append({"id": BUILTIN_ENGINE_ID, "disabled": False})
    elif disabling_path:
        plan.manual_steps.append(f"then {removal_step}")


def _migrate_settings(plan: TakeoverPlan, entry: PluginEntry) -> None:
    """Copy into `plan` each valid setting of `entry` that differs from ctxladder's default."""
    config = entry.config
    if entry.package_name == _COMPRESSOR_PACKAGE:
        config = config | {"mode": _convert_compressor_mode(entry)}
        if config["mode"] == "ladder":
            plan.notices.append(f"{entry.package_name} has no active trigger, so mode is ladder")
    for key in _MIGRATED_KEYS[entry.package_name]:
        if error := find_setting_error(key, config.get(key)):
            plan.notices.append(f"a setting of {entry.package_name} is not migrated: {error}")
        elif config.get(key) not in (None, get_config_fields()[key].default):
            plan.migrated_settings[key] = config[key]
    if plan.migrated_settings.keys() & {"contextLimit", "contextRatioPercent"}:
        plan.migrated_settings.setdefault("mode", "ladder")


def _convert_compressor_mode(entry: PluginEntry) -> object:
    """Return the compressor's mode, or "ladder" if it is disabled or has no trigger."""
    mode = entry.config.get("mode") or "absolute"
    has_trigger = mode != "absolute" or entry.config.get("contextLimit")
    is_enabled = entry.is_enabled and entry.config.get("enabled") is not False
    return mode if is_enabled and has_trigger else "ladder"


def _read_existing_settings(profile: Profile) -> Row:
    """Return ctxladder's config from the patch file of `profile`.

    `ProfileConfig` cannot supply it, because the bundle that it patches may not be installed yet.
    """
    rows = read_rows(profile.patch_path)
    config_rows = [row for row in rows if row.get("id") == NAME and "config" in row]
    return PluginEntry(config_rows[-1]).config if config_rows else {}


def _add_settings_row(plan: TakeoverPlan, existing_settings: Row) -> None:
    """Add a patch row with the migrated settings to `plan`. `existing_settings` take precedence.

    The row repeats `existing_settings`, because a later row replaces the whole config.
    """
    plan.migrated_settings = {
        key: value for key, value in plan.migrated_settings.items() if key not in existing_settings
    }
    if plan.migrated_settings:
        plan.patch_rows.append({"id": NAME, "config": existing_settings | plan.migrated_settings})
