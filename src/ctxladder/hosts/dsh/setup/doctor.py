"""The read-only checks of `ctxladder dsh doctor`, for dsh itself and for each profile."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

import msgspec

from ctxladder.api.host import SessionStore
from ctxladder.core.errors import ArchiveError, InputError
from ctxladder.hosts.dsh.bundle import HOST_VERSIONS, NAME, build_bundle_files, get_version
from ctxladder.hosts.dsh.config import read_config
from ctxladder.hosts.dsh.setup.conflicting_plugins import CONFLICTING_PACKAGES, plan_takeover
from ctxladder.hosts.dsh.setup.executables import (
    DSH_INSTALL_COMMAND,
    PROXY_SUGGESTION,
    find_executables,
    query_version,
)
from ctxladder.hosts.dsh.setup.files import find_changed_files
from ctxladder.hosts.dsh.setup.host_support import check_host_support
from ctxladder.hosts.dsh.setup.installer import is_installed
from ctxladder.hosts.dsh.setup.patches import JsExpression
from ctxladder.hosts.dsh.setup.profile_config import (
    BUILTIN_ENGINE_ID,
    OFFICIAL_PACKAGE_PREFIX,
    PluginEntry,
    ProfileConfig,
    find_setting_error,
    get_config_fields,
    suggest_setting_key,
)
from ctxladder.hosts.dsh.setup.profiles import (
    BUNDLE_SOURCE_PATH,
    Manifest,
    Profile,
    format_install_command,
    select_profiles,
)
from ctxladder.hosts.dsh.stores import find_write_error

CheckName = Literal["host", "profile", "bundle", "python", "settings", "archive", "rivals"]

_COMPACTION_PACKAGE_PATTERN = re.compile(r"compact|context-?(compress|prun)")
_RELOCATE_ARCHIVE_FIX = "set archiveDirectory to another directory"


class Finding(msgspec.Struct, frozen=True):
    """One result of a check. `--json` prints the encoded field names and the literal values.

    Attributes:
        check: The check that produced it. "rivals" is the check for conflicting plugins.
        status: The severity. Only "fault" makes the command fail.
        message: What the check detected.
        fix: The command or instruction that resolves it, or "".
        profile_name: The affected profile, or "" if it is not specific to one.
    """

    check: CheckName
    status: Literal["ok", "warning", "fault"]
    message: str
    fix: str = msgspec.field(default="", name="mend")
    profile_name: str = msgspec.field(default="", name="profile")


def run_checks(home: Path, profile_names: Sequence[str]) -> list[Finding]:
    """Return the findings for dsh and for `profile_names`, or for all profiles if it is empty.

    A profile without the plugin is a fault only if it is in `profile_names`, or if no profile has
    the plugin. Raise `InputError` for an unknown name.
    """
    profiles = select_profiles(home, profile_names)
    findings = list(_check_executables(home))
    if not profile_names and not any(map(is_installed, profiles)):
        message = f"no profile in {home} has the plugin"
        return [*findings, Finding("bundle", "fault", message, "ctxladder dsh install")]
    for profile in profiles:
        if is_installed(profile):
            profile_findings = list(_check_profile(profile))
        elif profile_names or profile.manifest_path.exists():
            fix = format_install_command(profile)
            profile_findings = [
                Finding("bundle", "fault" if profile_names else "warning", "not installed", fix)
            ]
        else:
            continue
        findings += [
            msgspec.structs.replace(finding, profile_name=profile.name)
            for finding in profile_findings
        ]
    return findings


def _check_executables(home: Path) -> Iterator[Finding]:
    """Check that dsh is installed and that each installation has a supported version."""
    executables = list(find_executables())
    if Profile(home, "desktop").manifest_path.exists():
        fix = f"verify that About DeepSeek Harness shows a version in {HOST_VERSIONS}"
        yield Finding("host", "warning", "the desktop app's version cannot be detected", fix)
    elif not executables:
        yield Finding("host", "fault", "no working dsh executable was found", DSH_INSTALL_COMMAND)
    for executable in executables:
        support = check_host_support(executable)
        if support.is_supported:
            yield Finding("host", "ok" if support.is_tested else "warning", support.description)
        else:
            fix = f"{DSH_INSTALL_COMMAND}; or, {PROXY_SUGGESTION}"
            yield Finding("host", "fault", support.description, fix)


def _check_profile(profile: Profile) -> Iterator[Finding]:
    """Run all checks on `profile`. An invalid or unreadable file ends them with a fault."""
    try:
        manifest = Manifest(profile.manifest_path)
        yield from _check_bundle(profile, manifest)
        profile_config = ProfileConfig(profile, manifest.bundles)
        if entry := profile_config.find_entry(NAME):
            yield from _check_settings(entry, profile_config)
            yield from _check_archive(entry)
        yield from _check_conflicts(profile, profile_config)
    except InputError as error:
        yield Finding("profile", "fault", str(error), "correct the file; dsh cannot start with it")
    except OSError as error:
        message = f"{error.filename}: {error.strerror}"
        yield Finding("profile", "fault", message, "make the file readable")


def _check_bundle(profile: Profile, manifest: Manifest) -> Iterator[Finding]:
    """Check that the bundle is enabled, current and unmodified, then check its interpreter."""
    fix = format_install_command(profile)
    directory = profile.resolve_package(NAME) or profile.bundle_directory
    try:
        metadata = json.loads((directory / "generated.json").read_bytes())
        bundle_version, python_path = str(metadata["version"]), str(metadata["python"])
    except (OSError, ValueError, LookupError, TypeError):
        yield Finding("bundle", "fault", "the bundle's files are missing or corrupt", fix)
        return
    expected_files = build_bundle_files(python_path)
    uses_source_directory = manifest.dependencies.get(NAME) == f"file:{BUNDLE_SOURCE_PATH}"
    if NAME not in manifest.bundles:
        yield Finding("bundle", "fault", "installed, but disabled", fix)
    elif bundle_version != get_version():
        message = f"the bundle is version {bundle_version}, but ctxladder is {get_version()}"
        yield Finding("bundle", "warning", message, fix)
    elif changed_files := find_changed_files(directory, expected_files):
        yield Finding("bundle", "fault", f"changed or missing: {', '.join(changed_files)}", fix)
    elif NAME not in manifest.dependencies:
        message = "not among the profile's dependencies, so `dsh plugin add` can delete it"
        yield Finding("bundle", "warning", message, fix)
    elif uses_source_directory and find_changed_files(profile.source_directory, expected_files):
        message = f"{profile.source_directory} is corrupt, and `dsh plugin add` copies from it"
        yield Finding("bundle", "fault", message, fix)
    else:
        yield Finding("bundle", "ok", f"{NAME} {bundle_version}")
    yield _check_python(python_path, bundle_version, fix)


def _check_python(python_path: str, bundle_version: str, fix: str) -> Finding:
    """Check that `python_path` can run the plugin's child process at `bundle_version`."""
    succeeded, output = query_version(python_path, "-P", "-m", "ctxladder.hosts.dsh.child")
    if not succeeded:
        return Finding("python", "fault", f"{python_path} cannot run ctxladder: {output}", fix)
    if output != bundle_version:
        message = f"{python_path} has ctxladder {output}, but the bundle is {bundle_version}"
        return Finding("python", "fault", message, fix)
    return Finding("python", "ok", python_path)


def _check_settings(entry: PluginEntry, profile_config: ProfileConfig) -> list[Finding]:
    """Return the problems in the plugin's row, or one "ok" finding if there are none."""
    setting_count = len(entry.config)
    message = f"{setting_count} set, all valid" if setting_count else "the defaults"
    problems = list(_find_settings_problems(entry, profile_config))
    return problems or [Finding("settings", "ok", message)]


def _find_settings_problems(entry: PluginEntry, profile_config: ProfileConfig) -> Iterator[Finding]:
    config_path = entry.source_paths.get("config")
    location = f"the {NAME} row of {config_path}"
    if not isinstance(entry.row.get("config"), dict | JsExpression | None):
        message = "config must be a mapping, so the plugin will not load"
        yield Finding("settings", "fault", message, f"correct {location}")
    for key, value in entry.config.items():
        if key not in get_config_fields():
            suggested_key = suggest_setting_key(key)
            action = f"rename it to {suggested_key} in" if suggested_key else "remove it from"
            message = f"{key} is not a setting, and is ignored"
            yield Finding("settings", "warning", message, f"{action} {location}")
        elif error := find_setting_error(key, value):
            message = f"{error}, so the plugin will not load"
            yield Finding("settings", "fault", message, f"correct or remove it in {location}")
    if not entry.is_enabled:
        fix = f"remove `disabled` from the {NAME} row of {entry.source_paths['disabled']}"
        yield Finding("settings", "fault", "the plugin's row is disabled", fix)
    if entry.config.get("enabled") is False:
        message = "enabled is false, so dsh compacts as if the plugin were absent"
        yield Finding("settings", "warning", message, f"remove it from {location}")
    if config_path == profile_config.home_patch_path:
        message = f"{config_path} overrides the profile, so the settings page cannot save"
        yield Finding("settings", "warning", message, "move the row into the profile's patch file")


def _check_archive(entry: PluginEntry) -> Iterator[Finding]:
    """Check the configured archive. Yield nothing if an archive setting is invalid or `!!js`."""
    keys = ("archiveRecall", "archiveDirectory", "archiveMaxBytes")
    archive_config = {key: entry.config.get(key) for key in keys}
    if any(
        isinstance(value, JsExpression) or find_setting_error(key, value)
        for key, value in archive_config.items()
    ):
        return
    settings = read_config(archive_config)
    with closing(SessionStore(settings)) as store:
        try:
            yield _check_store(store, settings.archive_max_bytes)
        except ArchiveError as error:
            fix = f"move or rename the file, or {_RELOCATE_ARCHIVE_FIX}"
            yield Finding("archive", "fault", str(error), fix)


def _check_store(store: SessionStore, max_bytes: int) -> Finding:
    """Check that `store` is writable and within `max_bytes` (0 for no limit).

    A missing archive is not created. Raise `ArchiveError` if it is corrupt.
    """
    path = store.path
    if path is None:
        return Finding("archive", "ok", "disabled, because archiveRecall is false")
    if cause := find_write_error(path):
        fix = f"make it a writable directory, or {_RELOCATE_ARCHIVE_FIX}"
        message = f"cannot write the archive in {path.parent}: {cause}"
        return Finding("archive", "fault", message, fix)
    if not store.exists:
        return Finding("archive", "ok", f"{path}, created on first use")
    store.check_integrity()
    description = f"{path}, {store.measure_size() / 1e6:,.1f} MB"
    if 0 < max_bytes < store.measure_size():
        fix = "increase archiveMaxBytes, or run `ctxladder forget` on old sessions"
        return Finding("archive", "warning", f"{description}, exceeds archiveMaxBytes", fix)
    return Finding("archive", "ok", description)


def _check_conflicts(profile: Profile, profile_config: ProfileConfig) -> list[Finding]:
    """Return the conflicts with other compaction plugins, or one "ok" finding if there are none."""
    return list(_find_conflicts(profile, profile_config)) or [Finding("rivals", "ok", "none")]


def _find_conflicts(profile: Profile, profile_config: ProfileConfig) -> Iterator[Finding]:
    plan = plan_takeover(profile)
    takeover_steps = [f"{format_install_command(profile)} --take-over", *plan.manual_steps]
    for name in plan.conflicting_packages:
        yield Finding("rivals", "fault", f"{name} is also enabled", "; ".join(takeover_steps))
    if not plan.conflicting_packages and (path := profile_config.find_patch_disabling_engine()):
        message = f"the built-in engine, which the plugin requires, is disabled by {path}"
        fix = f"remove the {BUILTIN_ENGINE_ID} row from that file, or disable the file's plugin"
        yield Finding("rivals", "fault", message, fix)
    for entry in profile_config.entries:
        name = entry.package_name
        is_known = name.startswith(OFFICIAL_PACKAGE_PREFIX) or name in CONFLICTING_PACKAGES
        if entry.is_enabled and not is_known and _COMPACTION_PACKAGE_PATTERN.search(name):
            fix = f"if it does, disable it on the Plugins page or in {entry.source_paths['name']}"
            yield Finding("rivals", "warning", f"{name} may compact too", fix)
