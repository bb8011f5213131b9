"""A network namespace with only loopback. Run as a script, this is the process that holds it."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class NamespaceError(Exception):
    """This machine cannot create a network namespace."""


@contextmanager
def open_namespace():
    """Yield a command prefix that enters a new namespace, and a socket that listens in it."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        raise NamespaceError("unshare and nsenter are not installed")
    is_root = os.geteuid() == 0
    parent_socket, child_socket = socket.socketpair()
    command = ["unshare", "--net", *([] if is_root else ["--map-current-user", "--keep-caps"])]
    with child_socket:
        holder = subprocess.Popen(
            [*command, sys.executable, "-I", __file__], stdin=child_socket, stderr=subprocess.PIPE
        )
    with holder, parent_socket:
        _, descriptors, *_ = socket.recv_fds(parent_socket, 1, 1)
        if not descriptors:
            raise NamespaceError(holder.stderr.read().decode().strip().rpartition("\n")[2])
        prefix = [shutil.which("nsenter"), "--target", str(holder.pid), "--net"]
        prefix += [] if is_root else ["--user", "--preserve-credentials"]
        with socket.socket(fileno=descriptors[0]) as listener:
            yield prefix, listener


def hold_namespace():
    """Send a listening socket over standard input, and wait until that is closed."""
    if (names := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        sys.exit(f"expected only the interface lo, found {names}")
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    channel, listener = socket.socket(fileno=0), socket.create_server(("127.0.0.1", 0))
    socket.send_fds(channel, [b"1"], [listener.fileno()])
    channel.recv(1)


if __name__ == "__main__":
    hold_namespace()
