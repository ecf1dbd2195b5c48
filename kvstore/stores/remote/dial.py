"""Opens a lane to a server that has welcomed this worker."""

import socket
from collections.abc import Callable

from kvstore.stores.remote.lifeline import Lifeline
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import limits, messages
from kvstore.wire.buffers import SharedHeap
from kvstore.wire.hosts import host_id
from kvstore.wire.lanes import ATTACH, GrpcLane, Lane, SocketLane

_CONNECT_SECONDS = 2
# Cuts a lane that silently stops carrying bytes, so that it is resumed on a new connection.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": limits.PING_TIMEOUT_SECONDS,
    "TCP_KEEPINTVL": limits.PING_SECONDS,
    "TCP_USER_TIMEOUT": 2000 * limits.PING_TIMEOUT_SECONDS,
}


def dial(kind: str, lifeline: Lifeline, acknowledged: int, heap: Callable[[], SharedHeap]) -> Lane:
    """A lane that has sent its greeting. Raises OSError if it cannot be opened."""
    welcome, endpoint = lifeline.welcome, lifeline.endpoint
    greeting = ATTACH.pack(welcome.session, acknowledged)
    if kind == "grpc":
        lane = GrpcLane(pb.Reply)
        metadata = [*endpoint.metadata(), (messages.ATTACH_METADATA, greeting)]
        try:
            exchange = lifeline.channel.stream_stream(f"/{messages.SERVICE}/Exchange")
            call = exchange(lane.outgoing(), metadata=metadata)
        except ValueError as error:  # the lifeline is replacing its channel
            lane.close()
            raise OSError(str(error)) from None
        lane.listen(call, call.cancel)
        return lane

    if kind == "shm":
        if welcome.host != host_id():  # whoever has that socket's name here would get our memory
            raise OSError("the server is on another host")
        connection = socket.socket(socket.AF_UNIX)
    else:
        host = endpoint.address.host
        connection = socket.create_connection((host, welcome.lane_port), _CONNECT_SECONDS)
    try:
        if kind == "shm":
            connection.settimeout(_CONNECT_SECONDS)
            connection.connect(f"\0{welcome.unix_socket}")
            socket.send_fds(connection, [greeting], [heap().descriptor])
        else:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _TCP_OPTIONS.keys() & vars(socket).keys():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _TCP_OPTIONS[name])
            if endpoint.tls_context is not None:
                connection = endpoint.tls_context.wrap_socket(connection, server_hostname=host)
            connection.sendall(greeting)
    except BaseException:
        connection.close()
        raise
    return SocketLane(connection, pb.Reply)
