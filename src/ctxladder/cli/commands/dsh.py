"""The commands that set up the DeepSeek Harness plugin.

`ctxladder --help` imports this module, so functions import their dependencies when they run.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from ctxladder.cli.options import json_option
from ctxladder.core.errors import LadderError

if TYPE_CHECKING:
    from ctxladder.hosts.dsh.setup.conflicting_plugins import TakeoverPlan
    from ctxladder.hosts.dsh.setup.doctor import Finding
    from ctxladder.hosts.dsh.setup.executables import DshExecutable
    from ctxladder.hosts.dsh.setup.profiles import Profile

_STATUS_COLORS = {"ok": "green", "warning": "yellow", "fault": "red"}

profiles_option = click.option(
    "--profile",
    "profile_names",
    metavar="NAME",
    multiple=True,
    help="A dsh profile; may be repeated. Defaults to all profiles.",
)
take_over_option = click.option(
    "--take-over/--no-take-over",
    default=None,
    help="Whether to replace dsh-context-compressor and dsh-memory-ladder, without prompting.",
)


@click.group()
def dsh() -> None:
    """Set up the DeepSeek Harness plugin.

    Profiles are read from DSH_HOME, which defaults to ~/.dsh.
    """


@dsh.command("install")
@profiles_option
@take_over_option
@click.option(
    "--skip-host-check",
    is_flag=True,
    help="Install although the dsh on PATH cannot run the plugin, as when you use another dsh.",
)
def run_install(
    profile_names: tuple[str, ...], take_over: bool | None, skip_host_check: bool
) -> None:
    """Install or upgrade the plugin. Settings are kept."""
    from ctxladder.formats.logs.dsh import get_dsh_home
    from ctxladder.hosts.dsh.bundle import get_version
    from ctxladder.hosts.dsh.setup.executables import find_executables
    from ctxladder.hosts.dsh.setup.profiles import select_profiles

    home = get_dsh_home()
    profiles = select_profiles(home, profile_names)
    if not skip_host_check and set(profile_names) != {"desktop"}:  # the app has its own dsh
        _require_host_support(next(find_executables(), None), has_override=True)
    _print_line(f"ctxladder {get_version()} for dsh, in {home}")
    _apply_to_profiles(profiles, lambda profile: _install_in_profile(profile, take_over))
    _print_line("Restart dsh if it is running. To start its web UI: ctxladder dsh web")
    if not os.environ.get("DSH_HOME", "").strip():
        _print_line(f"The Python wheel's own `dsh` command and SDK need DSH_HOME set to {home}")


@dsh.command("uninstall")
@profiles_option
def run_uninstall(profile_names: tuple[str, ...]) -> None:
    """Undo the install. Conversations and the archive are kept."""
    from ctxladder.formats.logs.dsh import get_dsh_home
    from ctxladder.hosts.dsh.setup.installer import is_installed
    from ctxladder.hosts.dsh.setup.profiles import select_profiles

    home = get_dsh_home()
    profiles = list(filter(is_installed, select_profiles(home, profile_names)))
    if not profiles:
        selection = ", ".join(profile_names) or "any profile"
        _print_line(f"ctxladder is not installed in {selection} of {home}")
        return
    _apply_to_profiles(profiles, _uninstall_from_profile)
    _print_line("Conversations and the archive are kept. Restart dsh if it is running.")


@dsh.command("doctor")
@profiles_option
@json_option
def run_doctor(profile_names: tuple[str, ...], as_json: bool) -> None:
    """Check the installation, and show how to fix each fault."""
    from ctxladder.formats.files import format_json_line
    from ctxladder.formats.logs.dsh import get_dsh_home
    from ctxladder.hosts.dsh.setup.doctor import run_checks

    home = get_dsh_home()
    findings = run_checks(home, profile_names)
    fault_count = sum(finding.status == "fault" for finding in findings)
    if as_json:
        report = {"ok": not fault_count, "home": str(home), "findings": findings}
        click.echo(format_json_line(msgspec.to_builtins(report)))
    else:
        _print_findings(findings, home)
        _print_line(f"\n{fault_count or 'No'} fault{'' if fault_count == 1 else 's'}.")
    if fault_count:
        sys.exit(1)


@dsh.command(
    "web", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]}
)
@click.option("--profile", "profile_name", metavar="NAME", default="web", help="The profile. [web]")
@take_over_option
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run_web(profile_name: str, take_over: bool | None, arguments: tuple[str, ...]) -> None:
    """Install the plugin and start dsh's web UI.

    ARGUMENTS are passed to dsh, as in: ctxladder dsh web --port 8080 --no-open
    """
    from ctxladder.formats.logs.dsh import get_dsh_home
    from ctxladder.hosts.dsh.bundle import get_version
    from ctxladder.hosts.dsh.setup.executables import exec_dsh, find_supported_executable
    from ctxladder.hosts.dsh.setup.profiles import select_profiles

    [profile] = select_profiles(get_dsh_home(), [profile_name])
    executable = find_supported_executable()
    _require_host_support(executable, has_override=False)
    _print_line(f"ctxladder {get_version()} for dsh {executable.version}, in {profile.home}")
    _install_in_profile(profile, take_over)
    exec_dsh(executable, profile, arguments)


@dsh.command("pack")
@click.argument("output", type=click.Path(path_type=Path), default=".")
@click.option(
    "--python",
    "python_path",
    metavar="PATH",
    help="The Python interpreter that has ctxladder where dsh runs. [the current one]",
)
def run_pack(output: Path, python_path: str | None) -> None:
    """Write the plugin as a .tgz for `dsh plugin add`.

    OUTPUT is a file or a directory, and defaults to the current directory.
    """
    from ctxladder.hosts.dsh.setup.installer import pack_bundle

    click.echo(pack_bundle(output, python_path or sys.executable))


def _require_host_support(executable: DshExecutable | None, has_override: bool) -> None:
    """Raise `LadderError` if `executable` cannot run the plugin, and warn if that is uncertain."""
    from ctxladder.cli.warning import warn
    from ctxladder.hosts.dsh.bundle import HOST_VERSIONS
    from ctxladder.hosts.dsh.setup.executables import PROXY_SUGGESTION
    from ctxladder.hosts.dsh.setup.host_support import check_host_support

    if not executable:
        warn(f"no dsh was found, so its version is not checked; it must be {HOST_VERSIONS}")
        return
    support = check_host_support(executable)
    if not support.is_supported:
        override = "; to install it for another dsh, add --skip-host-check" if has_override else ""
        raise LadderError(
            f"{support.description}. Nothing was installed{override}; {PROXY_SUGGESTION}"
        )
    if not support.is_tested:
        warn(support.description)


def _apply_to_profiles(profiles: Sequence[Profile], action: Callable[[Profile], None]) -> None:
    """Call `action` on every profile, then raise one `LadderError` that lists any failures."""
    failures = []
    for profile in profiles:
        try:
            action(profile)
        except LadderError as error:
            failures.append(f"{profile.name}: {error}")
        except OSError as error:
            path = error.filename or profile.directory
            failures.append(f"{profile.name}: {path}: {error.strerror}")
    if failures:
        raise LadderError("; ".join(failures))


def _install_in_profile(profile: Profile, take_over: bool | None) -> None:
    """Install the plugin in `profile` and print the result.

    If another plugin conflicts and `take_over` is None, prompt on a terminal; otherwise warn.
    """
    from ctxladder.cli.warning import warn
    from ctxladder.hosts.dsh.setup.conflicting_plugins import plan_takeover
    from ctxladder.hosts.dsh.setup.installer import install_plugin
    from ctxladder.hosts.dsh.setup.profiles import format_install_command

    plan = plan_takeover(profile)
    conflicts = " and ".join(plan.conflicting_packages)
    should_prompt = conflicts and take_over is None and sys.stdin.isatty() and sys.stdout.isatty()
    if should_prompt:
        _print_line(
            f"The profile {profile.name} has {conflicts}. Taking over, until an uninstall, would:"
        )
        _print_takeover_plan(plan)
        take_over = click.confirm("Take over?", default=True)
    status = install_plugin(profile, bool(take_over))
    _print_line(f"  {profile.name:<12} {status}")
    if take_over and not should_prompt:
        _print_takeover_plan(plan)
    if conflicts and not take_over:
        command = f"{format_install_command(profile)} --take-over"
        warn(f"{conflicts} will compact too; to take over: {command}")
    for step in plan.manual_steps if take_over else ():
        warn(f"to finish taking over, {step}")


def _uninstall_from_profile(profile: Profile) -> None:
    from ctxladder.hosts.dsh.setup.installer import uninstall_plugin

    result = uninstall_plugin(profile)
    messages = ["uninstalled", *(f"{name} is re-enabled" for name in result.reenabled_bundles)]
    if result.has_settings_row:
        messages.append(f"your settings remain in {profile.patch_path}")
    _print_line(f"  {profile.name:<12} {'; '.join(messages)}")


def _print_takeover_plan(plan: TakeoverPlan) -> None:
    steps = [f"disable {name}" for name in plan.packages_to_disable]
    if plan.enables_builtin_engine:
        steps.append("re-enable the built-in engine")
    for key, value in plan.migrated_settings.items():
        steps.append(f"set {key}: {_format_yaml_scalar(value)}")
    for step in steps + plan.notices:
        _print_line(f"    - {step}")


def _format_yaml_scalar(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _print_findings(findings: Sequence[Finding], home: Path) -> None:
    """Print `findings` by profile. Profiles with identical findings share one heading."""
    from ctxladder.core.text import strip_control_characters

    findings_by_profile: dict[str, list[Finding]] = {}
    for finding in findings:
        unattributed_finding = msgspec.structs.replace(finding, profile_name="")
        findings_by_profile.setdefault(finding.profile_name, []).append(unattributed_finding)
    names_by_findings: dict[tuple[Finding, ...], list[str]] = {}
    for name, profile_findings in findings_by_profile.items():
        names_by_findings.setdefault(tuple(profile_findings), []).append(name)
    for shared_findings, names in names_by_findings.items():
        heading = f"\nProfile{'s' if names[1:] else ''} {', '.join(names)}" if names[0] else home
        click.secho(strip_control_characters(str(heading)), bold=True)
        for finding in shared_findings:
            status = click.style(f"{finding.status:<8}", fg=_STATUS_COLORS[finding.status])
            click.echo(f"  {status} {finding.check:<9}{strip_control_characters(finding.message)}")
            if finding.fix:
                _print_line(f"{'':20}To fix: {finding.fix}")


def _print_line(text: str) -> None:
    from ctxladder.core.text import strip_control_characters

    click.echo(strip_control_characters(text))


COMMANDS = (dsh,)
