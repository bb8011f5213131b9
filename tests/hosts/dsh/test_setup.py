"""Tests of `ctxladder dsh`, verified against the real dsh wherever a result depends on it."""

import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx2
import pytest
from click.testing import CliRunner
from deepseek_harness_runtime import bundled_runtime_path

from ctxladder.cli import ctxladder
from ctxladder.core.errors import LadderError
from ctxladder.formats.logs.dsh import get_dsh_home
from ctxladder.hosts.dsh.bundle import build_bundle_files
from ctxladder.hosts.dsh.setup import files, installer
from ctxladder.hosts.dsh.setup.executables import (
    DshExecutable,
    build_environment,
    find_supported_executable,
    is_version_in_range,
)
from ctxladder.hosts.dsh.setup.patches import JsExpression, append_rows, read_rows, remove_rows
from ctxladder.hosts.dsh.setup.profiles import BUILTIN_PROFILE_BUNDLES
from tests.support.dsh.home import MODULE_HOOKS_OPTION

COMPRESSOR, MEMORY_LADDER = "dsh-context-compressor", "dsh-memory-ladder"
CONFLICTING_PLUGIN_PATCHES = {
    COMPRESSOR: f"- insert: [{{id: context-compressor, name: {COMPRESSOR},"
    " config: {enabled: true, mode: absolute, contextLimit: 0, maxRounds: 3}}]\n",
    MEMORY_LADDER: "- {id: compaction-basic, disabled: true}\n"
    f"- insert: [{{id: memory-ladder, name: {MEMORY_LADDER}, config: {{}}}}]\n",
}
USER_PATCH = """\
# 我的设置
- id: context-compressor   # the trigger
  config:
      contextLimit: 120000
      retainTokens: !!js Number(process.env.TAIL ?? 9000)

- {id: memory-ladder, config: {tierCount: 4, archiveRecall: false, recallMaxBytes: 7}}
# the end"""
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs a shell script, a symlink or a pty")


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """Yield a temporary dsh home path, with telemetry disabled and the model URL on loopback."""
    monkeypatch.setenv("DSH_HOME", str(tmp_path / "dsh 的 home"))
    monkeypatch.setenv("DSH_TELEMETRY_MODE", "DISABLED")
    monkeypatch.setenv("DSH_TELEMETRY_DISABLED", "1")
    with socket.socket() as model_socket:  # bound but not listening, so connections are refused
        model_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("DEEPSEEK_BASE_URL", f"http://127.0.0.1:{model_socket.getsockname()[1]}")
        yield get_dsh_home()


def run_cli(*arguments, expected_exit_code=0):
    result = CliRunner().invoke(ctxladder, ["dsh", *arguments], catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def run_dsh(*arguments):
    process = subprocess.run([bundled_runtime_path(), *arguments], capture_output=True, timeout=120)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def dump_config(home, name):
    """Return the rows that dsh itself computes for the profile `name`, by id."""
    dump_path = home.parent / "dump.yml"
    dump_path.write_bytes(run_dsh("--profile", name, "--dump-config").stdout)
    return {row["id"]: row for row in read_rows(dump_path)}


def snapshot_directory(directory):
    """Map each path under `directory` to its content, or to False if it is not a file."""
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def edit_manifest(directory, modify):
    manifest = json.loads((directory / "package.json").read_bytes())
    modify(manifest)
    (directory / "package.json").write_text(json.dumps(manifest, indent=2) + "\n")


def read_bundles(directory):
    return json.loads((directory / "package.json").read_bytes())["dsh"]["profile"]["bundles"]


def write_package(directory, name, patch):
    directory.mkdir(parents=True)
    manifest = {"name": name, "version": "1.0.0", "dsh": {"bundle": {"patch": "./p.yml"}}}
    (directory / "package.json").write_text(json.dumps(manifest))
    (directory / "p.yml").write_text(patch)


def create_profile(home, name="work", base_profile="sdk", conflicting_plugins=(), patch="[]\n"):
    """Create a profile and return its directory. Its manifest has tabs, CRLF and non-ASCII text."""
    directory = home / "profiles" / name
    directory.mkdir(parents=True)
    manifest = {
        "dsh": {
            "profile": {"bundles": [*BUILTIN_PROFILE_BUNDLES[base_profile], *conflicting_plugins]}
        },
        "note": "我的",
    }
    (directory / "package.json").write_bytes(
        json.dumps(manifest, indent="\t", ensure_ascii=False).replace("\n", "\r\n").encode()
    )
    (directory / "cordis.patch.yml").write_bytes(patch.encode())
    for plugin_name in conflicting_plugins:
        write_package(
            directory / "node_modules" / plugin_name,
            plugin_name,
            CONFLICTING_PLUGIN_PATCHES[plugin_name],
        )
    return directory


def get_doctor_problems(*arguments, expected_exit_code):
    """Run `doctor --json` and return its warnings and faults."""
    report = json.loads(
        run_cli("doctor", "--json", *arguments, expected_exit_code=expected_exit_code)
    )
    assert report["ok"] is (expected_exit_code == 0)
    return [finding for finding in report["findings"] if finding["status"] != "ok"]


def test_install_creates_same_profiles_as_dsh_and_uninstall_removes_them(
    home, monkeypatch, tmp_path
):
    run_cli("install")
    assert get_doctor_problems(expected_exit_code=0) == []
    installed_rows = {name: dump_config(home, name) for name in BUILTIN_PROFILE_BUNDLES}
    monkeypatch.setenv("DSH_HOME", str(tmp_path / "reference"))
    for name, rows in installed_rows.items():
        assert rows == dump_config(home, name) | {
            "ctxladder": {"id": "ctxladder", "name": "ctxladder"}
        }
        workspace_paths = (
            root / "profiles" / name / "pnpm-workspace.yaml" for root in (home, get_dsh_home())
        )
        assert len({path.read_text() for path in workspace_paths}) == 1
    monkeypatch.setenv("DSH_HOME", str(home))
    run_cli("uninstall")
    assert snapshot_directory(home) == {}
    assert "not installed" in run_cli("uninstall")


@pytest.mark.parametrize(
    ("variable_value", "expected"),
    [("", ".dsh"), ("  ", ".dsh"), ("~", ""), ("~\\a", "a"), ("a/../b", "b")],
)
def test_dsh_home_resolves_blank_tilde_and_relative_values(
    monkeypatch, tmp_path, variable_value, expected
):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("DSH_HOME", variable_value)
    monkeypatch.chdir(tmp_path)
    assert get_dsh_home() == tmp_path / expected


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [("wbe", "no profile"), ("../x", "no profile"), ("desktop", "open the")],
)
def test_install_rejects_unknown_profile_before_writing(home, name, expected_error):
    with pytest.raises(LadderError, match=expected_error):
        run_cli("install", "--profile", "web", "--profile", name)
    assert not home.exists()


def test_install_includes_custom_and_desktop_profiles_and_continues_after_failure(home):
    invalid_directory = create_profile(home, "broken", patch="- id: [\n")
    directories = [
        create_profile(home, name, base_profile="web") for name in ("desktop", "my 工作")
    ]
    original_snapshot = snapshot_directory(home)
    with pytest.raises(LadderError, match=r"^broken: .*cordis.patch.yml, line 2,"):
        run_cli("install")
    assert [read_bundles(directory)[-1] for directory in directories] == ["ctxladder"] * 2
    assert "ctxladder" not in read_bundles(invalid_directory)
    assert "ctxladder" in dump_config(home, "my 工作")
    (directories[1] / "cordis.yml").unlink()
    run_cli("uninstall")
    assert snapshot_directory(home) == original_snapshot


def test_upgrade_replaces_whole_bundle_and_preserves_settings(home, monkeypatch):
    directory = create_profile(home, patch="- {id: ctxladder, config: {maxRounds: 5}}\n")
    original_snapshot = snapshot_directory(home)
    with monkeypatch.context() as patcher:
        old_bundle = build_bundle_files("/gone/python") | {"host/old.js": b""}
        patcher.setattr(installer, "build_bundle_files", lambda _: old_bundle)
        run_cli("install", "--profile", "work")
    assert list(directory.rglob("old.js"))
    [fault] = get_doctor_problems(expected_exit_code=1)
    assert (fault["check"], fault["mend"]) == ("python", "ctxladder dsh install --profile work")
    assert "updated" in run_cli("install", "--profile", "work")
    assert "up to date" in run_cli("install", "--profile", "work")
    assert not list(directory.rglob("old.js"))
    assert get_doctor_problems(expected_exit_code=0) == []
    assert "your settings remain" in run_cli("uninstall")
    assert snapshot_directory(home) == original_snapshot


def test_replace_directory_restores_old_directory_when_rename_fails(tmp_path, monkeypatch):
    files.replace_directory(tmp_path / "b", {"a.js": b"old"})
    original_snapshot, rename = snapshot_directory(tmp_path), Path.rename

    def fail_rename_of_new_directory(path, target):
        if path.name == "new":
            raise PermissionError
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail_rename_of_new_directory)
    with pytest.raises(PermissionError):
        files.replace_directory(tmp_path / "b", {"a.js": b"new"})
    assert snapshot_directory(tmp_path) == original_snapshot


def test_undo_record_keeps_stored_key_names(home):
    directory = create_profile(home, conflicting_plugins=[COMPRESSOR], patch=USER_PATCH)
    run_cli("install", "--profile", "work", "--take-over")
    record = json.loads((directory / ".ctxladder" / "undo.json").read_bytes())
    assert list(record) == [
        "manifest_before",
        "manifest_after",
        "created",
        "switched_off",
        "splices",
    ]
    assert [list(splice) for splice in record["splices"]] == [["rows", "old", "new"]]


def test_install_fails_without_changes_when_manifest_is_locked(home, monkeypatch):
    (create_profile(home) / "package.json.lock").write_text("1\n")
    original_snapshot = snapshot_directory(home)
    monkeypatch.setattr(files, "LOCK_TIMEOUT_SECONDS", 0)
    with pytest.raises(LadderError, match="locked by another process"):
        run_cli("install", "--profile", "work")
    assert snapshot_directory(home) == original_snapshot


def test_install_keeps_conflicting_plugin_enabled_without_take_over_flag(home):
    directory = create_profile(home, conflicting_plugins=[MEMORY_LADDER])
    assert "--take-over" in run_cli("install", "--profile", "work")
    assert read_bundles(directory)[-2:] == [MEMORY_LADDER, "ctxladder"]
    [fault] = get_doctor_problems(expected_exit_code=1)
    assert fault["mend"] == "ctxladder dsh install --profile work --take-over"


@posix_only
@pytest.mark.parametrize(("answer", "expected_enabled"), [(b"y\n", False), (b"n\n", True)])
def test_install_prompts_for_takeover_on_terminal(home, answer, expected_enabled):
    directory = create_profile(
        home, conflicting_plugins=[COMPRESSOR, MEMORY_LADDER], patch=USER_PATCH
    )
    controller_fd, terminal_fd = os.openpty()
    os.write(controller_fd, answer)
    command = [sys.executable, "-m", "ctxladder", "dsh", "install", "--profile", "work"]
    subprocess.run(
        command, stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd, check=True, timeout=120
    )
    output = b""
    while b"Take over?" not in output and select.select([controller_fd], [], [], 10)[0]:
        output += os.read(controller_fd, 10_000)
    os.close(controller_fd)
    os.close(terminal_fd)
    assert b"Take over?" in output
    assert b"set contextLimit: 120000" in output
    assert (MEMORY_LADDER in read_bundles(directory)) is expected_enabled


@pytest.mark.parametrize("base_profile", ["sdk", "web"])
def test_takeover_migrates_settings_and_uninstall_restores_profile(home, base_profile):
    create_profile(
        home,
        base_profile=base_profile,
        conflicting_plugins=[COMPRESSOR, MEMORY_LADDER],
        patch=USER_PATCH,
    )
    dump_config(home, "work")
    original_snapshot = snapshot_directory(home)
    output = run_cli("install", "--profile", "work", "--take-over")
    assert "recallMaxBytes must be" in output
    assert f"- disable {MEMORY_LADDER}" in output
    run_cli("install", "--profile", "work", "--take-over")
    rows = dump_config(home, "work")
    assert rows["ctxladder"]["config"] == {
        "mode": "absolute",
        "contextLimit": 120000,
        "retainTokens": JsExpression("Number(process.env.TAIL ?? 9000)"),
        "tierCount": 4,
        "archiveRecall": False,
    }
    assert not rows.keys() & {"context-compressor", "memory-ladder"}
    assert rows["compaction-basic"].get("disabled", False) is (base_profile == "web")
    assert get_doctor_problems(expected_exit_code=0) == []
    run_cli("uninstall")
    assert snapshot_directory(home) == original_snapshot


def test_takeover_overrides_user_rows_and_uninstall_preserves_later_edits(home):
    patch = CONFLICTING_PLUGIN_PATCHES[MEMORY_LADDER].replace("{}", "{tierCount: 4, auto: false}")
    patch += "- {id: ctxladder, config: {tierCount: 2}}\n"
    directory = create_profile(home, conflicting_plugins=[COMPRESSOR], patch=patch)
    run_cli("install", "--profile", "work", "--take-over")
    rows = dump_config(home, "work")
    assert rows["memory-ladder"]["disabled"] is True
    assert rows["compaction-basic"]["disabled"] is False
    assert rows["ctxladder"]["config"] == {"tierCount": 2, "auto": False}
    patch_path = directory / "cordis.patch.yml"
    user_rows = "# mine\n- id: x\n  disabled: !!js a ? b:c # why\n"
    patch_path.write_text(
        patch_path.read_text().replace("auto: false\n", "auto: true\n") + user_rows
    )
    edit_manifest(directory, lambda manifest: manifest["dsh"]["profile"]["bundles"].append("other"))
    run_cli("install", "--profile", "work")
    assert f"{COMPRESSOR} is re-enabled" in run_cli("uninstall")
    edited_row = "- id: ctxladder\n  config:\n    tierCount: 2\n    auto: true\n"
    assert patch_path.read_text() == patch + edited_row + user_rows
    assert read_bundles(directory) == [*BUILTIN_PROFILE_BUNDLES["sdk"], COMPRESSOR, "other"]
    assert json.loads((directory / "package.json").read_bytes()).keys() == {"dsh", "note"}


def test_uninstall_does_not_reenable_deleted_plugin(home):
    directory = create_profile(home, conflicting_plugins=[MEMORY_LADDER])
    run_cli("install", "--profile", "work", "--take-over")
    shutil.rmtree(directory / "node_modules" / MEMORY_LADDER)
    run_cli("uninstall")
    assert read_bundles(directory) == BUILTIN_PROFILE_BUNDLES["sdk"]


def test_takeover_prints_manual_step_for_conflict_in_home_patch(home):
    create_profile(home)
    (home / "cordis.patch.yml").write_text(CONFLICTING_PLUGIN_PATCHES[MEMORY_LADDER])
    output = run_cli("install", "--profile", "work", "--take-over")
    assert f"set `disabled: true` on {MEMORY_LADDER} in {home / 'cordis.patch.yml'}" in output
    assert "- disable" not in output
    assert [finding["check"] for finding in get_doctor_problems(expected_exit_code=1)] == ["rivals"]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "# top\n[] # none\n# end\n",
        "\ufeff[]\n",
        "\ufeff- id: a\n",
        "--- []\n",
        "[\n  # none yet\n]\n",
        "[{id: a}, # one\n {id: b},\n]\n",
        "---\n  - id: a\n    config: |\n      - text\n...\n",
        "- &a {id: a, config: !!js 1 + 1}\n- *a",
        USER_PATCH,
    ],
)
def test_append_and_remove_rows_round_trip_preserves_patch_text(tmp_path, text, line_ending):
    def parse_rows(text):
        (tmp_path / "p.yml").write_bytes(text.encode() or b"[]")
        return read_rows(tmp_path / "p.yml")

    text = text.replace("\n", line_ending)
    rows = [
        {"id": "x", "disabled": True},
        {"id": "y", "config": {"k": JsExpression("a ? 'b' : {c}")}},
    ]
    patched_text, splice = append_rows(text, rows)
    assert parse_rows(patched_text) == parse_rows(text) + rows
    assert remove_rows(patched_text, splice) == text
    reformatted_text = patched_text.replace("disabled: true", "disabled:  true")
    assert reformatted_text != patched_text
    restored_text = remove_rows(reformatted_text, splice)
    assert parse_rows(restored_text) == parse_rows(text)
    assert re.findall(r"#[\w ]*", restored_text) == re.findall(r"#[\w ]*", text)


@posix_only
def test_install_preserves_file_mode_and_symlink_targets(home, tmp_path):
    directory = create_profile(home, conflicting_plugins=[COMPRESSOR], patch=USER_PATCH)
    target_path = (directory / "cordis.patch.yml").rename(tmp_path / "dotfile.yml")
    target_path.chmod(0o640)
    (directory / "cordis.patch.yml").symlink_to(target_path)
    write_package(tmp_path / "checkout", "ctxladder", "[]")
    (directory / "node_modules" / "ctxladder").symlink_to(tmp_path / "checkout")
    run_cli("install", "--profile", "work", "--take-over")
    assert "id: ctxladder" in target_path.read_text()
    assert target_path.stat().st_mode & 0o777 == 0o640
    assert {path.name for path in (tmp_path / "checkout").iterdir()} == {"package.json", "p.yml"}


@pytest.mark.parametrize(
    ("patch", "expected_status", "expected_text"),
    [
        ("{id: ctxladder, config: {contextLimit: 32k}}", "fault", "must be a whole number"),
        ("{id: ctxladder, config: {mode: fast}}", "fault", "one of ladder"),
        ("{id: ctxladder, config: [1]}", "fault", "must be a mapping"),
        ("{id: ctxladder, config: {context_limit: 9}}", "warning", "rename it to contextLimit"),
        ("{id: ctxladder, disabled: true}", "fault", "remove `disabled`"),
        ("{id: compaction-basic, disabled: true}", "fault", "built-in engine"),
        ("insert: [{id: c, name: dsh-fast-compact}]", "warning", "may compact too"),
        ("{id: ctxladder", "fault", "not a valid patch file"),
    ],
)
def test_doctor_reports_problem_in_edited_patch_file(home, patch, expected_status, expected_text):
    directory = create_profile(home)
    run_cli("install", "--profile", "work")
    (directory / "cordis.patch.yml").write_text(f"- {patch}\n")
    [finding] = get_doctor_problems(expected_exit_code=int(expected_status == "fault"))
    assert (finding["profile"], finding["status"]) == ("work", expected_status)
    assert expected_text in finding["message"] + finding["mend"]


@pytest.mark.parametrize(
    "corrupt_profile",
    [
        lambda directory: shutil.rmtree(directory / "node_modules"),
        lambda directory: shutil.rmtree(directory / ".ctxladder"),
        lambda directory: (directory / "node_modules/ctxladder/client.js").write_text("{"),
        lambda directory: edit_manifest(
            directory, lambda manifest: manifest["dsh"]["profile"]["bundles"].pop()
        ),
    ],
)
def test_doctor_fix_command_repairs_corrupt_installation(home, corrupt_profile):
    directory = create_profile(home)
    run_cli("install", "--profile", "work")
    corrupt_profile(directory)
    [fault] = get_doctor_problems(expected_exit_code=1)
    run_cli(*fault["mend"].split()[2:])
    assert "No faults" in run_cli("doctor")


def test_doctor_reports_corrupt_archive_and_does_not_create_missing_one(tmp_path):
    assert [finding["mend"] for finding in get_doctor_problems(expected_exit_code=1)] == [
        "ctxladder dsh install"
    ]
    run_cli("install", "--profile", "sdk")
    assert get_doctor_problems(expected_exit_code=0) == []
    assert not (tmp_path / "archive").exists()
    (tmp_path / "archive").mkdir()
    (tmp_path / "archive" / "archive.sqlite3").write_text("not a database, " * 20)
    assert [finding["check"] for finding in get_doctor_problems(expected_exit_code=1)] == [
        "archive"
    ]


@posix_only
@pytest.mark.parametrize("version", ["0.1.5-rc.2", "0.4.0-rc.2"])
def test_unsupported_dsh_on_path_is_reported_and_wheel_is_selected(
    home, monkeypatch, tmp_path, version
):
    (tmp_path / "dsh").write_text(f"#!/bin/sh\necho {version}\n")
    (tmp_path / "dsh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LadderError, match=r"will not load the plugin.* ctxladder run dsh"):
        run_cli("install")
    assert not home.exists()
    run_cli("install", "--profile", "web", "--skip-host-check")
    [fault] = get_doctor_problems(expected_exit_code=1)
    assert fault["message"].startswith(f"dsh {version}")
    assert "ctxladder run dsh" in fault["mend"]
    assert find_supported_executable().location == "the Python wheel"


@posix_only
def test_install_runs_the_start_up_checks_in_an_untested_dsh(home, monkeypatch, tmp_path):
    (tmp_path / "dsh").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo 0.3.0 && exit\n'
        f"NODE_OPTIONS='{MODULE_HOOKS_OPTION}' exec '{bundled_runtime_path()}' \"$@\"\n"
    )
    (tmp_path / "dsh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("REMOVED_EXPORT", "renderPrompt")
    with pytest.raises(LadderError, match=r"lacks dsh-system-prompt\.renderPrompt.* run dsh"):
        run_cli("install", "--profile", "web")
    assert not home.exists()
    monkeypatch.delenv("REMOVED_EXPORT")
    assert "is untested, and passed" in run_cli("install", "--profile", "web")


def test_version_range_uses_semver_precedence():
    matching = ["0.2.1-rc.2", "0.2.1-rc.10", "0.2.1", "0.2.10+build"]
    non_matching = ["0.2.1-rc.1", "0.2.1-beta.9", "0.2.0", "0.3.0-alpha", "0.10.0"]
    versions, version_range = matching + non_matching, ">=0.2.1-rc.2 <0.3.0-0"
    assert [
        version for version in versions if is_version_in_range(version, version_range)
    ] == matching


def test_pack_writes_exactly_the_bundle_files(tmp_path):
    path = Path(run_cli("pack", str(tmp_path), "--python", "/opt/python").strip())
    with tarfile.open(path) as tarball:
        packed_files = {member.name: tarball.extractfile(member).read() for member in tarball}
    assert packed_files == {
        f"package/{name}": data for name, data in build_bundle_files("/opt/python").items()
    }


@pytest.mark.skipif(not shutil.which("pnpm"), reason="`dsh plugin` needs pnpm")
def test_plugin_survives_pnpm_add_and_uninstall_leaves_valid_lockfile(home, tmp_path):
    run_dsh(
        "plugin", "--profile", "web", "add", run_cli("pack", str(tmp_path)).strip(), "--offline"
    )
    assert "ctxladder" in dump_config(home, "web")
    run_cli("install", "--profile", "sdk")
    write_package(tmp_path / "other", "other", "[]")
    run_dsh("plugin", "--profile", "sdk", "add", f"file:{tmp_path / 'other'}", "--offline")
    assert get_doctor_problems(expected_exit_code=0) == []
    run_cli("uninstall")
    for name in ("web", "sdk"):
        run_dsh("plugin", "--profile", name, "install", "--frozen-lockfile", "--offline")
        assert "ctxladder" not in dump_config(home, name)
    assert read_bundles(home / "profiles" / "sdk") == [*BUILTIN_PROFILE_BUNDLES["sdk"], "other"]


def test_preload_script_is_added_for_wheel_but_not_for_npm(home):
    npm_dsh = DshExecutable((str(home / "dsh.cmd"),), "npm", "0.2.1")
    assert build_environment(npm_dsh, home).get("NODE_OPTIONS") == os.environ.get("NODE_OPTIONS")
    wheel_dsh = DshExecutable((sys.executable,), "the Python wheel", "0.2.1")
    assert "wheel-preload.cjs" in build_environment(wheel_dsh, home)["NODE_OPTIONS"]


@posix_only
def test_web_loads_plugins_without_dsh_home_or_dsh_on_path(tmp_path):
    environment = os.environ | {"HOME": str(tmp_path), "PATH": os.defpath}
    del environment["DSH_HOME"]
    command = [sys.executable, "-m", "ctxladder", "dsh", "web", "--port", "0", "--no-open"]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            output = ""
            while not (url_match := re.search(r"http://127\S+token=\S+", output)):
                line = server.stdout.readline()
                assert line, output
                output += line
            page = httpx2.get(url_match[0], follow_redirects=True, trust_env=False, timeout=60).text
        finally:
            server.terminate()
        output += server.stdout.read()
    assert "ctxladder" in page
    assert "workspace-controller" not in output
    assert "ctxladder" in read_bundles(tmp_path / ".dsh" / "profiles" / "web")
