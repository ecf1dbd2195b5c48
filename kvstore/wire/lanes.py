"""Lanes carry frames, a header and then raw bytes, and know nothing of what they mean.

Both ends use the same classes. No method blocks: the owner polls `fileno` and calls `receive`,
and `flush` while `is_backed_up`.
"""

import contextlib
import os
import queue
import socket
import ssl
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from kvstore.errors import ProtocolError
from kvstore.wire.limits import MAX_HEADER_BYTES, SESSION_BYTES

ATTACH = struct.Struct(f"<{SESSION_BYTES}sQ")  # a session, and how many replies it has received

_LENGTH = struct.Struct("<I")
_READ_AHEAD = 8192  # small, since a large payload's first bytes have to be copied out of it
_MAX_VECTORS = 512
_GRPC_PIECE = 1 << 20
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class LaneCut(Exception):
    """The connection ended. A new lane can resume the session."""


class Receiver(Protocol):
    def place(self, header: Any) -> Sequence[memoryview]:
        """Check a header, and say where the payload that follows it is to go, if one does."""

    def accept(self, header: Any) -> None:
        """The frame last placed is whole."""


class Lane(Protocol):
    kind: str
    is_backed_up: bool

    def fileno(self) -> int: ...

    def send(self, header: bytes, payload: Sequence[memoryview] = ()) -> None:
        """Queue a frame. Its payload must stay as it is until the other end has it."""

    def flush(self) -> None: ...

    def receive(self, receiver: Receiver) -> None:
        """Take in some of what has arrived."""

    def close(self) -> None: ...


class Bell:
    """Wakes a thread that is polling."""

    def __init__(self) -> None:
        self._near, self._far = socket.socketpair()
        self._near.setblocking(False)
        self._far.setblocking(False)

    def fileno(self) -> int:
        return self._near.fileno()

    def ringer(self) -> int:
        """A descriptor that rings when it is written to."""
        return self._far.fileno()

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # full, and so ringing already; or closed
            self._far.send(b"!")

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._near.recv(4096)

    def close(self) -> None:
        self._near.close()
        self._far.close()


def _parse(message_type: Any, data: Any) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise ProtocolError(f"a header is not a valid {message_type.__name__}: {error}") from None


def _consume(views: deque[memoryview], count: int) -> None:
    while views and count >= len(views[0]):
        count -= len(views.popleft())
    if count:
        views[0] = views[0][count:]


def _fill(views: deque[memoryview], data: memoryview) -> int:
    """Copy the start of `data` into `views`, and return how much of it they took."""
    taken = 0
    while views and taken < len(data):
        count = min(len(views[0]), len(data) - taken)
        views[0][:count] = data[taken : taken + count]
        taken += count
        _consume(views, count)
    return taken


class SocketLane:
    """Frames on a TCP or Unix socket. Payloads go between the kernel and their own arrays."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self.kind = "shm" if connection.family == socket.AF_UNIX else "tcp"
        self.is_backed_up = False
        self._socket = connection
        self._is_tls = isinstance(connection, ssl.SSLSocket)
        self._incoming = incoming
        self._outbox: deque[Any] = deque()
        self._buffer = memoryview(bytearray(_READ_AHEAD))
        self._buffered = 0
        self._header: Any = None  # of the frame whose payload is arriving
        self._unfilled: deque[memoryview] = deque()
        connection.setblocking(False)
        if self.kind == "tcp":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:  # unlike TCP's, this buffer does not grow by itself
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, header: bytes, payload: Sequence[memoryview] = ()) -> None:
        self._outbox.append(_LENGTH.pack(len(header)) + header)
        self._outbox.extend(payload)

    def flush(self) -> None:
        outbox = self._outbox
        try:
            while outbox:
                if len(outbox) > 1 and not self._is_tls:
                    _consume(outbox, self._socket.sendmsg(islice(outbox, _MAX_VECTORS)))
                elif (count := self._socket.send(outbox[0])) == len(outbox[0]):
                    outbox.popleft()
                else:
                    _consume(outbox, count)
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            raise LaneCut(str(error)) from None
        self.is_backed_up = bool(outbox)

    def receive(self, receiver: Receiver) -> None:
        while self._read(receiver) and self._is_tls:
            # Polling does not see what TLS has already decrypted.
            if not self._unfilled and not self._socket.pending():  # type: ignore[attr-defined]
                return

    def close(self) -> None:
        self._socket.close()
        self._outbox.clear()
        self._unfilled.clear()

    def _read(self, receiver: Receiver) -> bool:
        unfilled, room = self._unfilled, self._buffer[self._buffered :]
        try:
            if not unfilled:
                count = self._socket.recv_into(room)
            elif self._is_tls:
                count = self._socket.recv_into(unfilled[0])
            else:
                views = [*unfilled, room] if len(unfilled) < _MAX_VECTORS else [unfilled[0]]
                count = self._socket.recvmsg_into(views)[0]
        except _WOULD_BLOCK:
            return False
        except OSError as error:
            raise LaneCut(str(error)) from None
        if not count:
            raise LaneCut("closed by the other end")
        if unfilled:
            of_payload = min(count, sum(map(len, unfilled)))
            _consume(unfilled, of_payload)
            if unfilled:
                return True
            count -= of_payload
            receiver.accept(self._header)
        self._buffered += count
        self._split_frames(receiver)
        return True

    def _split_frames(self, receiver: Receiver) -> None:
        buffer, position, end = self._buffer, 0, self._buffered
        needed = _READ_AHEAD
        while end - position >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer, position)
            if length > MAX_HEADER_BYTES:
                raise ProtocolError(f"a header has {length} bytes; the limit is {MAX_HEADER_BYTES}")
            start = position + _LENGTH.size
            if start + length > end:
                needed = max(needed, _LENGTH.size + length)
                break
            position = start + length
            header = _parse(self._incoming, buffer[start:position])
            if views := receiver.place(header):
                self._header = header
                self._unfilled.extend(filter(len, views))
                position += _fill(self._unfilled, buffer[position:end])
                if self._unfilled:
                    break
            receiver.accept(header)
        self._buffered = end - position
        if needed != len(buffer):
            self._buffer = memoryview(bytearray(needed))
        if self._buffered:
            self._buffer[: self._buffered] = buffer[position:end]


class GrpcLane:
    """Frames as the serialised messages of a gRPC stream, which threads of gRPC's move."""

    kind = "grpc"
    is_backed_up = False

    def __init__(self, incoming: Any) -> None:
        self._incoming = incoming
        self._cancel: Callable[[], object] = lambda: None
        self._bell = Bell()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._inbox: deque[bytes | LaneCut] = deque()
        self._room = threading.Semaphore(32)  # so that a flood waits in gRPC's flow control
        self._is_closed = False
        self._header: Any = None
        self._unfilled: deque[memoryview] = deque()

    def outgoing(self) -> Iterator[bytes]:
        return iter(self._outbox.get, None)

    def end_outgoing(self) -> None:
        self._outbox.put(None)

    def listen(self, messages: Iterable[bytes], cancel: Callable[[], object]) -> None:
        """Start reading the stream. `close` will call `cancel`."""
        self._cancel = cancel
        threading.Thread(target=self._read, args=(messages,), daemon=True).start()

    def fileno(self) -> int:
        return self._bell.fileno()

    def send(self, header: bytes, payload: Sequence[memoryview] = ()) -> None:
        # Serialised messages, end to end, are one message with the fields of both.
        if sum(map(len, payload)) <= _READ_AHEAD:
            self._outbox.put(b"".join([header, *_payload_field(payload)]))
            return
        self._outbox.put(header)
        piece, size = list[memoryview](), 0
        for view in payload:
            for start in range(0, len(view), _GRPC_PIECE):
                piece.append(view[start : start + _GRPC_PIECE])
                size += len(piece[-1])
                if size >= _GRPC_PIECE:
                    self._outbox.put(b"".join(_payload_field(piece)))
                    piece, size = [], 0
        if size:
            self._outbox.put(b"".join(_payload_field(piece)))

    def flush(self) -> None:
        pass

    def receive(self, receiver: Receiver) -> None:
        self._bell.silence()
        while self._inbox:
            message = self._inbox.popleft()
            self._room.release()
            if isinstance(message, LaneCut):
                raise message
            if self._unfilled:
                data = self._payload_of(message)
            else:
                self._header = _parse(self._incoming, message)
                data = memoryview(self._header.payload)
                self._header.payload_size = self._header.payload_size or len(data)
                self._unfilled.extend(filter(len, receiver.place(self._header)))
            if _fill(self._unfilled, data) < len(data):
                raise ProtocolError("a payload is longer than its payload_size")
            if not self._unfilled:
                receiver.accept(self._header)

    def close(self) -> None:
        self._is_closed = True
        self.end_outgoing()
        self._room.release()
        self._cancel()
        self._bell.close()
        self._inbox.clear()

    def _payload_of(self, message: bytes) -> memoryview:
        # Protobuf would copy the bytes twice. A message with only this field needs no parser.
        for prefix in range(2, 6):
            if len(message) > prefix and message[:prefix] == _payload_prefix(len(message) - prefix):
                return memoryview(message)[prefix:]
        return memoryview(_parse(self._incoming, message).payload)

    def _read(self, messages: Iterable[bytes]) -> None:
        cause = "closed by the other end"
        try:
            for message in messages:
                self._room.acquire()
                if self._is_closed:
                    return
                self._inbox.append(message)
                self._bell.ring()
        except Exception as error:
            cause = type(error).__name__
        self._inbox.append(LaneCut(cause))
        self._bell.ring()


def _payload_prefix(size: int) -> bytes:
    """Protobuf's tag for field 1 with a length, and that length as a varint."""
    groups = [size >> shift & 0x7F for shift in range(0, max(size.bit_length(), 1), 7)]
    return bytes([0x0A, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def _payload_field(views: Sequence[memoryview]) -> list[Any]:
    return [_payload_prefix(sum(map(len, views))), *views] if views else []


def import_grpc() -> Any:
    """The `grpc` module, with its fork handlers off unless the user has chosen otherwise.

    A forked child never uses its parent's connections, and the handlers disturb the parent's.
    """
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    import grpc

    return grpc
