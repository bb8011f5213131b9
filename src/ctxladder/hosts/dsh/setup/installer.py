"""Install the plugin's bundle in a profile, uninstall it, or pack it for `dsh plugin add`."""

import gzip
import io
import json
import os
import re
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ctxladder.core.errors import InputError
from ctxladder.hosts.dsh.bundle import NAME, build_bundle_files, get_version
from ctxladder.hosts.dsh.setup import files
from ctxladder.hosts.dsh.setup.conflicting_plugins import TakeoverPlan, plan_takeover
from ctxladder.hosts.dsh.setup.patches import Splice, append_rows, read_rows, remove_rows
from ctxladder.hosts.dsh.setup.profiles import (
    BASE_BUNDLE,
    BUILTIN_PROFILE_BUNDLES,
    BUNDLE_SOURCE_PATH,
    HEADLESS_BUNDLE,
    WEB_APP_BUNDLE,
    Manifest,
    Profile,
)

_LOCKFILE_DEPENDENCY = re.compile(rf"(?m)^ {{6}}{NAME}:\r?\n(?: {{8}}.*\n)+")
_LOCKFILE_PACKAGE = re.compile(rf"(?m)^\r?\n  '?{NAME}@.*\n(?: {{4}}.*\n)*")
_LOCKFILE_EMPTY_DEPENDENCIES = re.compile(r"(?m)^(  \.:)\r?\n {4}dependencies:(?=\r?\n(?! {6}))")
_LOCKFILE_EMPTY_SECTION = re.compile(r"(?m)^\r?\n(?:packages|snapshots):\r?\n(?!\r?\n  )")


class _UndoRecord(msgspec.Struct):
    """The changes that installs made to a profile.

    It is stored in the profile as `undo.json`, so the encoded field names must not change.

    Attributes:
        manifest_before: The text of the manifest without the plugin.
        manifest_after: The text of the manifest that the last install wrote.
        created_paths: The files and directories created, relative to the profile directory.
        disabled_bundles: The conflicting bundles that a takeover disabled.
        splices: The edits to the patch file, oldest first.
    """

    manifest_before: str = ""
    manifest_after: str = ""
    created_paths: list[str] = msgspec.field(default_factory=list, name="created")
    disabled_bundles: list[str] = msgspec.field(default_factory=list, name="switched_off")
    splices: list[Splice] = []


@dataclass(frozen=True)
class UninstallResult:
    """The bundles that an uninstall re-enabled, and whether ctxladder's settings row remains."""

    reenabled_bundles: list[str]
    has_settings_row: bool


def is_installed(profile: Profile) -> bool:
    """Return whether the plugin is fully or partially installed in `profile`."""
    if not profile.manifest_path.exists():
        return False
    return (
        profile.source_directory.parent.exists()
        or os.path.lexists(profile.bundle_directory)
        or f'"{NAME}"'.encode() in profile.manifest_path.read_bytes()
    )


def install_plugin(profile: Profile, take_over: bool) -> str:
    """Install or upgrade the plugin in `profile`. If `take_over`, also apply the takeover plan.

    Return "installed", "updated" or "up to date". Raise `LadderError` if the profile is locked or
    one of its files is invalid.
    """
    bundle = build_bundle_files(sys.executable)
    profile.directory.mkdir(parents=True, exist_ok=True)
    with files.lock_file(profile.manifest_path):
        record = _read_undo_record(profile)
        _create_missing_files(profile, record)
        manifest = Manifest(profile.manifest_path)
        status = "installed"
        if NAME in manifest.bundles:
            changed_files = files.find_changed_files(profile.bundle_directory, bundle)
            status = "updated" if changed_files else "up to date"
        plan = plan_takeover(profile) if take_over else TakeoverPlan()
        patch_text = files.read_text(profile.patch_path)
        if plan.patch_rows:
            patch_text, splice = append_rows(patch_text, plan.patch_rows)
            record.splices.append(splice)
        record.manifest_before = _render_manifest_without_plugin(profile, record)
        record.disabled_bundles = list(
            dict.fromkeys(record.disabled_bundles + plan.bundles_to_disable)
        )
        record.manifest_after = _render_manifest_with_plugin(profile, manifest, plan)
        _write_undo_record(profile, record)
        files.replace_directory(profile.source_directory, bundle)
        files.replace_directory(profile.bundle_directory, bundle)
        files.write_text(profile.patch_path, patch_text)
        # The manifest enables the plugin, so it is written last.
        files.write_text(profile.manifest_path, record.manifest_after)
    return status


def uninstall_plugin(profile: Profile) -> UninstallResult:
    """Revert the changes of `install_plugin` in `profile`, preserving the user's later edits.

    Raise `LadderError` if the profile is locked or one of its files is invalid.
    """
    with files.lock_file(profile.manifest_path):
        record = _read_undo_record(profile)
        bundles_before = Manifest(profile.manifest_path).bundles
        manifest_text = _render_manifest_without_plugin(profile, record)
        patch_text = files.read_text(profile.patch_path)
        if record.splices:
            read_rows(profile.patch_path)  # raises if the file cannot be edited safely
        for splice in reversed(record.splices):
            patch_text = remove_rows(patch_text, splice)
        files.write_text(profile.manifest_path, manifest_text)
        files.write_text(profile.patch_path, patch_text)
        _remove_lockfile_entries(profile.directory / "pnpm-lock.yaml")
        files.remove_directory(profile.bundle_directory)
        files.remove_directory(profile.source_directory.parent)
    bundles_after = Manifest(profile.manifest_path).bundles
    _remove_created_files(profile, record)
    reenabled_bundles = [
        name
        for name in record.disabled_bundles
        if name in bundles_after and name not in bundles_before
    ]
    return UninstallResult(reenabled_bundles, has_settings_row=f"id: {NAME}" in patch_text)


def pack_bundle(output_path: Path, python_path: str) -> Path:
    """Write the bundle as a reproducible `.tgz` for `dsh plugin add`; return its absolute path.

    `output_path` is the file to write, or an existing directory to write it in. `python_path` is
    the interpreter that the plugin will start.
    """
    path = output_path / f"{NAME}-{get_version()}.tgz" if output_path.is_dir() else output_path
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tarball:
        for name, content in sorted(build_bundle_files(python_path).items()):
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(content)
            tarball.addfile(member, io.BytesIO(content))
    path.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))
    return path.absolute()


def _get_undo_record_path(profile: Profile) -> Path:
    return profile.source_directory.with_name("undo.json")


def _read_undo_record(profile: Profile) -> _UndoRecord:
    path = _get_undo_record_path(profile)
    try:
        return msgspec.json.decode(files.read_text(path) or "{}", type=_UndoRecord)
    except msgspec.DecodeError:
        raise InputError(f"{path} is corrupt; delete it and try again") from None


def _write_undo_record(profile: Profile, record: _UndoRecord) -> None:
    files.write_text(_get_undo_record_path(profile), msgspec.json.encode(record).decode())


def _create_missing_files(profile: Profile, record: _UndoRecord) -> None:
    """Create the initial files of a profile that has no manifest, and list them in `record`.

    Also list `node_modules` if it is missing, because writing the bundle will create it.
    """
    initial_files = {} if profile.manifest_path.exists() else profile.build_initial_files()
    required_paths = (*initial_files, profile.bundle_directory.parent)
    missing_paths = [path for path in required_paths if not path.exists()]
    record.created_paths += [path.name for path in missing_paths]
    for path, text in initial_files.items():
        if path in missing_paths:
            files.write_text(path, text)


def _remove_created_files(profile: Profile, record: _UndoRecord) -> None:
    """Delete `node_modules` and the profile itself if the install created them.

    Keep either one if files have since been added to it or modified.
    """
    created_paths = record.created_paths
    if profile.bundle_directory.parent.name in created_paths:
        files.remove_directory_if_empty(profile.bundle_directory.parent)
    is_builtin = profile.name in BUILTIN_PROFILE_BUNDLES
    if profile.manifest_path.name not in created_paths or not is_builtin:
        return
    created_files = {
        path: text
        for path, text in profile.build_initial_files().items()
        if path.name in created_paths
    }
    generated_path = profile.directory / "cordis.yml"  # dsh rewrites it at every start
    if set(profile.directory.iterdir()) <= {*created_files, generated_path} and all(
        files.read_text(path) == text for path, text in created_files.items()
    ):
        files.remove_directory(profile.directory)
        files.remove_directory_if_empty(profile.directory.parent)


def _render_manifest_with_plugin(profile: Profile, manifest: Manifest, plan: TakeoverPlan) -> str:
    """Add the plugin to `manifest`, remove the bundles that `plan` disables; return the text."""
    legacy_headless_bundles = [BASE_BUNDLE, WEB_APP_BUNDLE, HEADLESS_BUNDLE]
    if profile.name == "headless" and manifest.bundles == legacy_headless_bundles:
        # dsh migrates this list only on an exact match, which adding the plugin would prevent.
        manifest.bundles = BUILTIN_PROFILE_BUNDLES["headless"]
    manifest.bundles = [name for name in manifest.bundles if name not in plan.bundles_to_disable]
    if NAME not in manifest.bundles:
        manifest.bundles.append(NAME)
    manifest.dependencies[NAME] = f"file:{BUNDLE_SOURCE_PATH}"
    return manifest.render_text()


def _render_manifest_without_plugin(profile: Profile, record: _UndoRecord) -> str:
    """Return the text of the manifest with the changes in `record` reverted.

    Return the original text if nothing has changed since the install. Otherwise remove the plugin
    from the current manifest, and reinsert in their original order the disabled bundles that are
    still installed.
    """
    current = Manifest(profile.manifest_path)
    original = Manifest(profile.manifest_path, record.manifest_before or "{}")
    restorable_bundles = [name for name in record.disabled_bundles if profile.resolve_package(name)]
    are_all_restorable = restorable_bundles == record.disabled_bundles
    if are_all_restorable and current.data == json.loads(record.manifest_after or "0"):
        return record.manifest_before
    current.dependencies.pop(NAME, None)
    current.bundles = [name for name in current.bundles if name != NAME]
    for index, name in enumerate(original.bundles):
        if name in restorable_bundles and name not in current.bundles:
            predecessor_indexes = [
                current.bundles.index(predecessor)
                for predecessor in original.bundles[:index]
                if predecessor in current.bundles
            ]
            current.bundles.insert(max(predecessor_indexes, default=-1) + 1, name)
    had_dependencies_key = "dependencies" in (original.data or current.data)
    return current.render_text(keep_empty_dependencies=had_dependencies_key)


def _remove_lockfile_entries(path: Path) -> None:
    """Remove the plugin from the pnpm lockfile at `path`.

    Any `dsh plugin` command run after an install adds it there. A lockfile that lists a dependency
    missing from the manifest makes `--frozen-lockfile` installs fail.
    """
    text, match_count = _LOCKFILE_DEPENDENCY.subn("", files.read_text(path))
    if match_count:
        text = _LOCKFILE_EMPTY_DEPENDENCIES.sub(r"\1 {}", _LOCKFILE_PACKAGE.sub("", text))
        files.write_text(path, _LOCKFILE_EMPTY_SECTION.sub("", text))
