"""Asking Codex whether its ChatGPT workspace is bound to a region.

Codex applies such a binding only to its default base URL, so a proxy would remove it.
"""

import json
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from ctxladder.formats.json_values import Json
from ctxladder.hosts.launcher.client import get_table

TIMEOUT_SECONDS = 20  # Codex's own timeout for the lookup is 15
_MESSAGES = (
    {
        "id": 0,
        "method": "initialize",
        "params": {"clientInfo": {"name": "ctxladder", "version": "1"}},
    },
    {"method": "initialized"},
    {"id": 1, "method": "account/read", "params": {}},
)


def has_regional_routing(
    command: Sequence[str], environment: Mapping[str, str], chatgpt_url: str
) -> bool:
    """Return whether Codex would send its requests to another host or region than `chatgpt_url`."""
    routing = get_table(_read_account(command, environment), "workspaceRouting")
    origin = str(routing.get("backendOrigin") or chatgpt_url)
    is_other_host = urlsplit(origin).hostname != urlsplit(chatgpt_url).hostname
    return is_other_host or routing.get("accountRoutingOverride") not in (None, "NO_CONSTRAINT")


def _read_account(command: Sequence[str], environment: Mapping[str, str]) -> Json:
    """Return the app server's result for `account/read`, or {} if it gives none."""
    with subprocess.Popen(
        [*command, "app-server"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        bufsize=0,
    ) as process:
        assert process.stdin
        assert process.stdout
        timer = threading.Timer(TIMEOUT_SECONDS, process.terminate)
        timer.start()
        try:
            with suppress(BrokenPipeError, ValueError):
                process.stdin.write("".join(f"{json.dumps(m)}\n" for m in _MESSAGES).encode())
                for message in map(json.loads, process.stdout):
                    if isinstance(message, dict) and message.get("id") == 1:
                        return get_table(message, "result")
            return {}
        finally:
            process.communicate()  # the server exits at the end of its input
            timer.cancel()
            timer.join()
