"""The `ctxladder` command. A command imports the engine when it runs, to keep `--help` fast."""

import atexit
import gc
import io
import sys
from functools import partial
from importlib import import_module

import click

from ctxladder.cli.commands import MODULE_NAMES
from ctxladder.cli.options import format_flag
from ctxladder.core.errors import LadderError, SettingsError

# For a command that ends soon, fewer garbage collections save time. Servers need short pauses.
GC_ALLOCATION_THRESHOLD = 50_000
_SERVER_COMMANDS = ("mcp", "run", "serve")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="ctxladder")
@click.pass_context
def ctxladder(context: click.Context) -> None:
    """Keep an LLM agent's conversation under a limit, and lose nothing."""
    if context.invoked_subcommand not in _SERVER_COMMANDS:
        context.call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
        gc.set_threshold(GC_ALLOCATION_THRESHOLD)
        atexit.register(gc.freeze)  # skips the collections at exit


for module_name in MODULE_NAMES:
    for command in import_module(f"{__name__}.commands.{module_name}").COMMANDS:
        ctxladder.add_command(command)


def main() -> None:
    """Run the command in `sys.argv`. An expected error is printed as one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        ctxladder.main(prog_name="ctxladder", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.Abort:
        _exit_with_error("interrupted", 130)
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except SettingsError as error:
        _exit_with_error(f"{format_flag(error.setting)} {error.problem}", 2)
    except LadderError as error:
        _exit_with_error(str(error), 1)
    except OSError as error:
        _exit_with_error(f"{error.filename or 'output'}: {error.strerror}", 1)


def _exit_with_error(message: str, exit_code: int) -> None:
    from ctxladder.cli.warning import warn

    warn(" ".join(message.splitlines()))
    sys.exit(exit_code)
