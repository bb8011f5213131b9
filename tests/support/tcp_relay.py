"""A TCP relay on loopback, between a test's client and its database, that can drop a commit."""

import socket
import threading
from contextlib import suppress


class CommitRelay:
    def __init__(self, server_port):
        self._server_address = ("127.0.0.1", server_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._fault = None
        self.port = self._listener.getsockname()[1]
        self.drop_count = 0
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_next_commit(self, after, is_committed, callback=None):
        """Close the next connection that sends COMMIT in a transaction with the bytes `after`.

        With `is_committed` the server commits, and only its reply is lost. `callback` runs before
        the client's connection is closed.
        """
        self._fault = after, is_committed, callback

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay_requests, args=(client,), daemon=True).start()

    def _relay_requests(self, client):
        with client, suppress(OSError), socket.create_connection(self._server_address) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            is_muted, transaction = threading.Event(), b""
            arguments = server, client, is_muted
            responder = threading.Thread(target=_relay_responses, args=arguments, daemon=True)
            responder.start()
            while data := client.recv(1 << 16):
                transaction = data if b"BEGIN;" in data else transaction + data
                if b"COMMIT\0" in data and self._fault and self._fault[0] in transaction:
                    (_, is_committed, callback), self._fault = self._fault, None
                    self.drop_count += 1
                    is_muted.set()
                    server.sendall(data if is_committed else b"")
                    server.shutdown(socket.SHUT_WR)
                    responder.join()  # the server has ended the transaction
                    return callback and callback()
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)
        return None


def _relay_responses(server, client, is_muted):
    with suppress(OSError):
        while data := server.recv(1 << 16):
            if not is_muted.is_set():
                client.sendall(data)
        if not is_muted.is_set():
            client.shutdown(socket.SHUT_RDWR)
