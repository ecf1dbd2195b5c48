"""Loopback proxies that cut a connection at a chosen byte."""

import copy
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, Self
from unittest import mock

from kvstore.stores.remote import link
from kvstore.stores.remote.dial import dial


def free_port() -> int:
    """A port below the ephemeral ones, so that no connection takes it while a server restarts."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Cutter:
    """Counts the bytes that its proxies carry, and says where a connection must end."""

    def __init__(self) -> None:
        self.cuts = 0
        self.carried = {"up": 0, "down": 0}  # "up" is towards the server
        self._due: tuple[str, int] | None = None
        self._lock = threading.Lock()

    def cut_after(self, nbytes: int, direction: str) -> None:
        """Let `nbytes` more pass in that direction, and cut the connection that brings the next."""
        with self._lock:
            self._due = direction, self.carried[direction] + nbytes

    def admit(self, nbytes: int, direction: str) -> int:
        """How many of `nbytes` may pass."""
        with self._lock:
            if self._due is not None and self._due[0] == direction:
                room = self._due[1] - self.carried[direction]
                if room < nbytes:
                    nbytes, self._due, self.cuts = room, None, self.cuts + 1
            self.carried[direction] += nbytes
            return nbytes


class Proxy:
    """Forwards to a loopback port, or to an abstract Unix socket along with its descriptors."""

    def __init__(self, target: int | str, cutter: Cutter | None = None) -> None:
        self.cutter = cutter or Cutter()
        self._target: Any
        if isinstance(target, int):
            self._target = "127.0.0.1", target
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.port: int = self._listener.getsockname()[1]
        else:
            self._target, self.name = f"\0{target}", f"proxy-{secrets.token_hex(8)}"
            self._listener = socket.create_server(f"\0{self.name}", family=socket.AF_UNIX)
        self._open: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _shut(self._listener, *list(self._open))

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with near, socket.socket(near.family) as far, suppress(OSError):
            far.connect(self._target)
            for end in (near, far) if near.family == socket.AF_INET else ():
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open.add(near)
            down = threading.Thread(target=self._pump, args=(far, near, "down"), daemon=True)
            down.start()
            self._pump(near, far, "up")
            down.join()
            self._open.discard(near)

    def _pump(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        with suppress(OSError):
            while True:
                data, descriptors, _, _ = socket.recv_fds(source, 1 << 18, 1)
                passed = data[: self.cutter.admit(len(data), direction)]
                sent = socket.send_fds(sink, [passed], descriptors) if descriptors else 0
                for descriptor in descriptors:
                    os.close(descriptor)
                sink.sendall(passed[sent:])
                if not data or len(passed) < len(data):
                    break
        _shut(source, sink)


@contextmanager
def shared_lanes_through(cutter: Cutter) -> Iterator[None]:
    """Send this process's shm lanes through proxies. No option redirects a Unix socket."""
    proxies: dict[str, Proxy] = {}

    def dial_proxy(kind: str, lifeline: Any, *rest: Any) -> Any:
        if kind == "shm":
            welcome = copy.copy(lifeline.welcome)
            if (name := welcome.unix_socket) not in proxies:
                proxies[name] = stack.enter_context(Proxy(name, cutter))
            welcome.unix_socket = proxies[name].name
            lifeline = SimpleNamespace(welcome=welcome, endpoint=lifeline.endpoint)
        return dial(kind, lifeline, *rest)

    with ExitStack() as stack, mock.patch.object(link, "dial", dial_proxy):
        yield


def _shut(*ends: socket.socket) -> None:
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
