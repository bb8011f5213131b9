"""The process that the bundle starts. It serves RPC on its standard streams until end of input."""

import asyncio
import logging
import os
import signal
import sys

from ctxladder.hosts.dsh.bundle import get_version
from ctxladder.hosts.dsh.rpc import RpcChannel
from ctxladder.hosts.dsh.service import Service


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        print(get_version())
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the host handles Ctrl-C
    logging.getLogger("ctxladder").addHandler(logging.NullHandler())  # notices go to the host
    channel = RpcChannel(sys.stdin.buffer, sys.stdout.buffer)
    sys.stdout = sys.stderr
    channel.send_frame(version=get_version())
    asyncio.run(_serve_and_exit(channel))


async def _serve_and_exit(channel: RpcChannel) -> None:
    await channel.serve_requests(Service(channel.call_host).handle_request)
    os._exit(0)  # do not wait for pending steps; every completed write is already committed


if __name__ == "__main__":
    main()
