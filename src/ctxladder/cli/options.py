"""Options that several commands share. A setting's option is derived from its field."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import click

from ctxladder.core.settings import ENV_PREFIX, SettingField, get_setting_fields

if TYPE_CHECKING:
    from ctxladder.api.endpoint import Endpoint

Command = TypeVar("Command", bound=Callable[..., Any])
API_KEY_VARIABLE = f"{ENV_PREFIX}API_KEY"
_METAVARS = {int: "N", float: "X", str: "TEXT"}

session_option = click.option(
    "--session", "session_name", metavar="ID", required=True, help="The session's name."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
checkpoint_option = click.option(
    "--checkpoint",
    "include_checkpoint",
    is_flag=True,
    help="Also print the last checkpoint, as the model reads it.",
)


def format_flag(setting_name: str) -> str:
    return "--" + setting_name.replace("_", "-")


def setting_options(*names: str, **defaults: object) -> Callable[[Command], Command]:
    """Add an option for each setting in `names`, or for all. `load_settings` validates values.

    `defaults` are shown in the help, for a command that applies its own.
    """

    def add_options(command: Command) -> Command:
        for name in reversed(names or get_setting_fields()):
            field = get_setting_fields()[name]
            command = _create_option(replace(field, default=defaults.get(name, field.default)))(
                command
            )
        return command

    return add_options


def _create_option(field: SettingField) -> Callable[[Command], Command]:
    flag, description = format_flag(field.name), field.meta.description
    if field.type is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=description)
    default = f"{field.default:.3g}" if isinstance(field.default, float) else field.default
    metavar = _METAVARS.get(field.type) or "|".join(get_args(field.type))
    return click.option(
        flag, metavar=metavar, help=f"{description} [{default}]" if default else description
    )


def model_options(command: Command) -> Command:
    """Add --model, and the summarizer's --endpoint and --api."""
    options = (
        click.option("--model", metavar="NAME", help="The model, overriding the one in FILE."),
        click.option(
            "--endpoint",
            metavar="URL",
            envvar=f"{ENV_PREFIX}ENDPOINT",
            help=f"The URL of a model that writes summaries. Its key is {API_KEY_VARIABLE}.",
        ),
        click.option(
            "--api",
            type=click.Choice(["openai", "responses", "anthropic"]),
            envvar=f"{ENV_PREFIX}API",
            help="The endpoint's format. By default it is inferred from the URL or from FILE.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def create_endpoint(url: str | None, api: Any) -> "Endpoint | None":
    """Return the summarizer for --endpoint and --api, or None without a `url`."""
    from ctxladder.api.endpoint import Endpoint

    return Endpoint(url, api=api, api_key=os.environ.get(API_KEY_VARIABLE, "")) if url else None


archive_option = setting_options("archive_directory", "archive_url")
recall_limit_option = setting_options("recall_max_bytes")
