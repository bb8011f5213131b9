"""dsh profiles: their paths, their initial files and their `package.json` manifests."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ctxladder.core.errors import InputError
from ctxladder.hosts.dsh.bundle import NAME
from ctxladder.hosts.dsh.setup.files import read_text

PATCH_FILE_NAME = "cordis.patch.yml"
BASE_BUNDLE = "@deepseek-ai/dsh-base"
WEB_APP_BUNDLE = "@deepseek-ai/dsh-web-app"
HEADLESS_BUNDLE = "@deepseek-ai/dsh-headless"
BUILTIN_PROFILE_BUNDLES = {
    "web": [BASE_BUNDLE, WEB_APP_BUNDLE],
    "headless": [BASE_BUNDLE, HEADLESS_BUNDLE],
    "sdk": [BASE_BUNDLE, "@deepseek-ai/dsh-sdk-app"],
    "sdk-minimal": ["@deepseek-ai/dsh-sdk-minimal"],
    "acp": [BASE_BUNDLE, "@deepseek-ai/dsh-acp-app"],
}
# pnpm may delete a package that the manifest does not declare. The manifest therefore declares
# the plugin as a `file:` dependency on a second copy of the bundle, at this path in the profile.
BUNDLE_SOURCE_PATH = f".{NAME}/bundle"


@dataclass(frozen=True)
class Profile:
    """The profile `name` in the dsh home directory `home`. It need not exist on disk."""

    home: Path
    name: str

    @property
    def directory(self) -> Path:
        return self.home / "profiles" / self.name

    @property
    def manifest_path(self) -> Path:
        return self.directory / "package.json"

    @property
    def patch_path(self) -> Path:
        return self.directory / PATCH_FILE_NAME

    @property
    def source_directory(self) -> Path:
        """The copy of the plugin's bundle that pnpm installs from."""
        return self.directory / BUNDLE_SOURCE_PATH

    @property
    def bundle_directory(self) -> Path:
        """The copy of the plugin's bundle that dsh loads."""
        return self.directory / "node_modules" / NAME

    def resolve_package(self, package_name: str) -> Path | None:
        """Return the directory that Node resolves `package_name` to from this profile, or None."""
        for directory in (self.directory, *self.directory.parents):
            package_directory = directory / "node_modules" / package_name
            if (package_directory / "package.json").is_file():
                return package_directory
        return None

    def build_initial_files(self) -> dict[Path, str]:
        """Return, by path, the files that dsh creates when a built-in profile first starts.

        dsh creates them only if the profile has no manifest, so the installer must create all.
        """
        manifest = {
            "name": f"dsh-profile-{self.name}",
            "private": True,
            "dependencies": {},
            "dsh": {"profile": {"bundles": BUILTIN_PROFILE_BUNDLES[self.name]}},
        }
        return {
            self.patch_path: "# Your own changes to this profile: a list of patch rows.\n[]\n",
            self.directory / "pnpm-workspace.yaml": (
                "packages:\n  - .\n\nnodeLinker: hoisted\nautoInstallPeers: false\n"
            ),
            self.manifest_path: json.dumps(manifest, indent=2) + "\n",
        }


def select_profiles(home: Path, profile_names: Sequence[str]) -> list[Profile]:
    """Return the profiles in `profile_names`, or all profiles in `home` if it is empty.

    Built-in profiles are available even if dsh has not created them yet. Raise `InputError` for
    an unknown name.
    """
    directory_names = sorted(
        path.parent.name for path in (home / "profiles").glob("*/package.json")
    )
    existing_names = [name for name in directory_names if name != "node_modules"]
    available_names = list(dict.fromkeys([*BUILTIN_PROFILE_BUNDLES, *existing_names]))
    for name in profile_names:
        if name.lower() == "desktop" and "desktop" not in available_names:
            raise InputError(f"{home} has no desktop profile; open the desktop app once, then quit")
        if name not in available_names:
            raise InputError(
                f"{home} has no profile {name!r}; available profiles: {', '.join(available_names)}"
            )
    return [Profile(home, name) for name in dict.fromkeys(profile_names or available_names)]


def format_install_command(profile: Profile) -> str:
    """Return the command that installs the plugin in `profile`, quoted for this OS's shell."""
    name = profile.name
    quoted_name = subprocess.list2cmdline([name]) if os.name == "nt" else shlex.quote(name)
    return f"ctxladder dsh install --profile {quoted_name}"


class _ProfileSection(msgspec.Struct):
    bundles: list[str] = []


class _BundleSection(msgspec.Struct):
    patch: str | list[str] = []


class _DshSection(msgspec.Struct):
    profile: _ProfileSection = msgspec.field(default_factory=_ProfileSection)
    bundle: _BundleSection = msgspec.field(default_factory=_BundleSection)


class _ManifestSchema(msgspec.Struct):
    """The keys of `package.json` that this package reads."""

    dependencies: dict[str, str] = {}
    dsh: _DshSection = msgspec.field(default_factory=_DshSection)


class Manifest:
    """A profile's or a bundle's `package.json`.

    To edit it, modify `bundles` and `dependencies`, then call `render_text`.

    Attributes:
        data: The JSON as parsed, without edits.
        bundles: The bundles that a profile enables, in load order.
        dependencies: Version specifiers by package name.
        patch_paths: The patch files that a bundle declares.
    """

    def __init__(self, path: Path, text: str | None = None) -> None:
        """Parse `text`, or the file at `path` if it is None. Raise `InputError` if invalid."""
        self._text = read_text(path) if text is None else text
        try:
            self.data: dict[str, Any] = json.loads(self._text.removeprefix("\ufeff"))
            validated = msgspec.convert(self.data, _ManifestSchema)
        except (ValueError, msgspec.ValidationError) as error:
            raise InputError(f"{path} is not a valid manifest: {error}") from None
        self.bundles = list(validated.dsh.profile.bundles)
        self.dependencies = dict(validated.dependencies)
        patch = validated.dsh.bundle.patch
        patch_names = [patch] if isinstance(patch, str) else patch
        self.patch_paths = [path.parent / name for name in patch_names]

    def render_text(self, keep_empty_dependencies: bool = True) -> str:
        """Return the edited JSON, with the original indentation and line endings.

        Return the original text if nothing changed. An empty `dependencies` key is removed
        unless `keep_empty_dependencies` is true.
        """
        data = json.loads(json.dumps(self.data))
        if self.dependencies != data.get("dependencies", {}):
            data["dependencies"] = self.dependencies
        if not (self.dependencies or keep_empty_dependencies):
            data.pop("dependencies", None)
        if self.bundles != data.get("dsh", {}).get("profile", {}).get("bundles", []):
            data.setdefault("dsh", {}).setdefault("profile", {})["bundles"] = self.bundles
        if data == self.data:
            return self._text
        indent_match = re.search(r"\n([ \t]+)", self._text)
        indent = indent_match[1] if indent_match else 2
        text = json.dumps(data, indent=indent, ensure_ascii=False) + "\n"
        return text.replace("\n", "\r\n") if "\r\n" in self._text else text
