"""`ctxladder serve`."""

import os
from contextlib import suppress
from typing import Any

import click

from ctxladder.cli.options import setting_options
from ctxladder.core.settings import ENV_PREFIX, load_settings


@click.command(short_help="Run a proxy that keeps any client's conversations under their limit.")
@click.option(
    "--upstream",
    metavar="URL",
    required=True,
    envvar=f"{ENV_PREFIX}UPSTREAM",
    help="The provider's base URL. POST /v1/x is forwarded to URL/v1/x.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=8484,
    help="The port to listen on; 0 selects a free one. [8484]",
)
@click.option(
    "--host",
    metavar="ADDRESS",
    default="127.0.0.1",
    help="The address to listen on. A non-loopback address requires --token. [127.0.0.1]",
)
@click.option(
    "--token",
    metavar="TEXT",
    default="",
    envvar=f"{ENV_PREFIX}TOKEN",
    help=f"The value that clients must send as x-ctxladder-token. Prefer {ENV_PREFIX}TOKEN.",
)
@click.option(
    "--single-user",
    is_flag=True,
    help="Give all credentials one owner, so that a refreshed key keeps its sessions."
    " Requires a loopback --host.",
)
@click.option(
    "--allow-origin",
    metavar="ORIGIN",
    multiple=True,
    help="Allow requests from web pages of this origin, such as https://chat.example.com.",
)
@click.option(
    "--max-body-mib",
    type=click.IntRange(1),
    metavar="N",
    default=64,
    help="Reject a larger request body. [64]",
)
@click.option(
    "--cache-mib",
    type=click.IntRange(0),
    metavar="N",
    default=128,
    help="The approximate memory limit for cached conversations. [128]",
)
@click.option(
    "--drain-seconds",
    type=click.IntRange(0, 86400),
    metavar="N",
    default=25,
    help="After SIGTERM or Ctrl-C, how long open requests may take to finish. [25]",
)
@setting_options()
def serve(
    upstream: str,
    port: int,
    host: str,
    token: str,
    single_user: bool,
    allow_origin: tuple[str, ...],
    max_body_mib: int,
    cache_mib: int,
    drain_seconds: int,
    **settings: Any,
) -> None:
    """Run a proxy between clients and their provider. A client changes only its base URL.

    It compacts OpenAI Chat Completions, OpenAI Responses and Anthropic Messages requests, and
    forwards all others. Summaries are requested with each client's own key and model.
    """
    from ctxladder.hosts.extras import require_extra

    with require_extra("proxy"):
        from ctxladder.hosts.proxy.app import ProxyApp, open_listener, run_server
        from ctxladder.hosts.proxy.auth import AccessPolicy
        from ctxladder.hosts.proxy.upstream import Upstream

    origins = frozenset(origin.strip().rstrip("/").lower() for origin in allow_origin)
    policy = AccessPolicy(token.strip(), origins, max_body_mib << 20, single_user)
    provider = Upstream(upstream)
    app = ProxyApp(provider, load_settings(settings, os.environ), policy, cache_mib << 20)
    with open_listener(host, port, policy) as listener, suppress(KeyboardInterrupt):
        run_server(app, listener, str(provider.url), drain_seconds)


COMMANDS = (serve,)
