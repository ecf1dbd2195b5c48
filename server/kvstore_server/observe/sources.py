"""The two ways to ask a server for its status.

The Status RPC needs the server's address and token, which nobody is told when a launcher has
started it. So each server also answers on an abstract Unix socket, which leaves nothing behind and
is listed by the kernel. Each end of it talks only to its own user.
"""

import os
import re
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvstore.errors import AuthenticationError, ServerError
from kvstore.settings import Address
from kvstore.stores.remote.lifeline import Endpoint
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages
from kvstore.wire.lanes import import_grpc

ANSWER_SECONDS = 5

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


class Source(NamedTuple):
    address: str
    ask: Callable[[], pb.ServerStatus]  # raises a KVStoreError


def named(address: Address, token: str | None, tls: Path | None) -> Source:
    return Source(str(address), partial(_ask_by_rpc, Endpoint(address, token, tls)))


def on_this_host() -> list[Source]:
    """This user's servers."""
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    found = re.findall(rf" @({_prefix()}/([!-~]+)/[0-9a-f]+)$", sockets, re.MULTILINE)
    return [Source(address, partial(_ask_by_socket, name)) for name, address in sorted(set(found))]


def offer(address: Address, status: Callable[[], pb.ServerStatus]) -> None:
    """Be found by `on_this_host`, for as long as this process lives."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{_prefix()}/{ascii(str(address))[1:-1][-64:]}/{secrets.token_hex(4)}")
    listener.listen()

    def answer() -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:  # out of descriptors, for now
                time.sleep(1)
                continue
            with connection, suppress(OSError, CancelledError):
                if _is_own_user(connection):
                    connection.settimeout(ANSWER_SECONDS)
                    connection.sendall(status().SerializeToString())

    threading.Thread(target=answer, name="kvstore-status", daemon=True).start()


def _ask_by_rpc(endpoint: Endpoint) -> pb.ServerStatus:
    with endpoint.channel() as channel:
        call = channel.unary_unary(
            f"/{messages.SERVICE}/Status",
            pb.StatusRequest.SerializeToString,
            pb.ServerStatus.FromString,
        )
        try:
            status: pb.ServerStatus = call(pb.StatusRequest(), ANSWER_SECONDS, endpoint.metadata())
        except import_grpc().RpcError as error:
            raise endpoint.explain(error) from None
    return status


def _ask_by_socket(name: str) -> pb.ServerStatus:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(ANSWER_SECONDS)
        try:
            connection.connect(f"\0{name}")
            if is_own := _is_own_user(connection):
                reply = b"".join(iter(partial(connection.recv, 1 << 16), b""))
        except OSError as error:
            raise ServerError(f"the server does not answer: {error}") from None
    if not is_own:
        raise AuthenticationError("the server belongs to another user")
    if not reply:
        raise ServerError("the server is stopping, or too busy to answer")
    return pb.ServerStatus.FromString(reply)


def _prefix() -> str:
    return f"kvstore-status-{os.geteuid()}"


def _is_own_user(connection: socket.socket) -> bool:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(packed)[1] == os.geteuid())
