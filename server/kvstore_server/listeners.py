"""Accepts socket lanes. Nothing reaches the loop until it has shown a session's secret."""

import contextlib
import os
import secrets
import socket
import ssl
import sys
import threading
import time

from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.buffers import SharedMemory
from kvstore.wire.lanes import ATTACH, SocketLane
from kvstore_server.jobs import Jobs
from kvstore_server.loop import Loop

_GREETING_SECONDS = 5
_MAX_GREETINGS = 256  # at once; further connections wait in the backlog


class Listeners:
    def __init__(
        self, loop: Loop, jobs: Jobs, host: str, port: int, tls: ssl.SSLContext | None
    ) -> None:
        self._loop = loop
        self._jobs = jobs
        self._tls = tls
        self._greetings = threading.Semaphore(_MAX_GREETINGS)
        self._sockets: list[socket.socket] = []
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, address in dict.fromkeys((each[0], each[4][0]) for each in found):
            # Like gRPC, take every address of a name, and both families for a wildcard.
            is_wildcard = address in ("0.0.0.0", "::") and socket.has_dualstack_ipv6()
            try:
                listener = socket.create_server(
                    ("::" if is_wildcard else address, port),
                    family=socket.AF_INET6 if is_wildcard else family,
                    backlog=socket.SOMAXCONN,
                    dualstack_ipv6=is_wildcard,
                )
            except OSError:
                if len(found) == 1:
                    raise
            else:
                self._sockets.append(listener)
                port = listener.getsockname()[1]
        if not self._sockets:
            raise OSError(f"no address of {host} is free")
        self.port = port
        self.unix_name = ""
        if sys.platform == "linux":
            # An abstract name leaves no file behind, and is seen only in this network namespace.
            self.unix_name = f"kvstore-{secrets.token_hex(16)}"
            self._sockets.append(socket.socket(socket.AF_UNIX))
            self._sockets[-1].bind(f"\0{self.unix_name}")
            self._sockets[-1].listen(socket.SOMAXCONN)

    def start(self) -> None:
        for listener in self._sockets:
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while self._greetings.acquire():
            try:
                connection, _ = listener.accept()
            except OSError:  # out of descriptors, perhaps
                self._greetings.release()
                time.sleep(0.1)
            else:
                threading.Thread(target=self._greet, args=(connection,), daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        try:
            deadline = time.monotonic() + _GREETING_SECONDS
            connection.settimeout(_GREETING_SECONDS)
            greeting, shared = b"", None
            if connection.family == socket.AF_UNIX:
                greeting, shared = _receive_with_memory(connection)
            elif self._tls is not None:
                connection = self._tls.wrap_socket(connection, server_side=True)
            while len(greeting) < ATTACH.size:
                # For all of it, or a trickle of bytes would hold this place for minutes.
                connection.settimeout(max(deadline - time.monotonic(), 0))
                if not (more := connection.recv(ATTACH.size - len(greeting))):
                    raise ConnectionError
                greeting += more
            secret, acknowledged = ATTACH.unpack(greeting)
            lane = SocketLane(connection, pb.Request)
            self._loop.call(lambda: self._jobs.attach(secret, acknowledged, lane, shared))
        except (OSError, ValueError):
            connection.close()
        finally:
            self._greetings.release()


def _receive_with_memory(connection: socket.socket) -> tuple[bytes, SharedMemory | None]:
    greeting, descriptors, _, _ = socket.recv_fds(connection, ATTACH.size, 1)
    with contextlib.ExitStack() as stack:
        for descriptor in descriptors:
            stack.callback(os.close, descriptor)
        return greeting, SharedMemory(descriptors[0]) if descriptors else None
