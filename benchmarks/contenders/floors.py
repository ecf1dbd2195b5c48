"""What it costs just to move the same bytes: in memory, to a disk, or through one TCP stream."""

import os
import socket
import threading
import zlib
from contextlib import ExitStack
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

from benchmarks.data import Array, WrongResultError
from benchmarks.task import Task
from benchmarks.trial import Place, Server, Trial

_SEND, _CHECK = b"s", b"c"


def _as_bytes(arrays: list[list[Array]]) -> list[Array]:
    return [array.reshape(-1).view(np.uint8) for copies in arrays for array in copies]


class Copy(Trial):
    """Copies each input to its output."""

    def allocate(self) -> None:
        super().allocate()
        self.sources, self.targets = _as_bytes(self.inputs), _as_bytes(self.outputs)

    def step(self) -> None:
        for source, target in zip(self.sources, self.targets, strict=True):
            target[:] = source

    def check(self, steps: int) -> None:
        if not all(map(np.array_equal, self.sources, self.targets)):
            raise WrongResultError("the bytes that arrived are not those that were sent")


class Disk(Copy):
    """For a save, writes one file and syncs it. For a load, reads that file from the page cache."""

    def __init__(self, task: Task, place: Place) -> None:
        super().__init__(task, place)
        self._path = place.folder / "bytes"
        self._saves = task.call.startswith("save")

    def stage(self, step: int) -> None:
        super().stage(step)
        if not self._saves:
            self._write()

    def renew(self) -> None:
        if self._saves:  # freeing the old file is no part of writing one
            self._path.unlink()

    def step(self) -> None:
        if self._saves:
            self._write()
        else:
            self._read()

    def finish(self) -> None:
        if self._saves:
            self._read()

    def _write(self) -> None:
        with self._path.open("wb") as file:
            file.writelines(source.data for source in self.sources)
            file.flush()
            os.fsync(file.fileno())

    def _read(self) -> None:
        with self._path.open("rb") as file:
            for target in self.targets:
                file.readinto(target.data)


class Stream(Copy):
    """Sends the inputs one way, and waits to hear that they have arrived."""

    @staticmethod
    def serve(task: Task, host: str, folder: Path, cleanup: ExitStack) -> Server:
        listener = cleanup.enter_context(socket.create_server((host, 0)))
        size = task.nbytes * task.devices
        threading.Thread(target=_receive, args=(listener, size), daemon=True).start()
        return Server(os.getpid(), {"address": listener.getsockname()})

    def __init__(self, task: Task, place: Place) -> None:
        super().__init__(task, place)
        assert place.server is not None
        self._socket = place.cleanup.enter_context(
            socket.create_connection(**place.server.settings)
        )
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def step(self) -> None:
        self._socket.sendall(_SEND)
        for source in self.sources:
            self._socket.sendall(source.data)
        if self._socket.recv(1) != _SEND:
            raise ConnectionError("the receiver has gone")

    def check(self, steps: int) -> None:
        self._socket.sendall(_CHECK)
        sent = zlib.crc32(np.concatenate(self.sources).data)
        if int.from_bytes(self._socket.recv(4, socket.MSG_WAITALL)) != sent:
            raise WrongResultError("the bytes that arrived are not those that were sent")


def _receive(listener: socket.socket, size: int) -> None:
    buffer = bytearray(size)
    with listener.accept()[0] as peer, peer.makefile("rb") as stream:
        while request := stream.read(1):
            if request == _SEND:
                stream.readinto(buffer)
                peer.sendall(_SEND)
            else:
                peer.sendall(zlib.crc32(buffer).to_bytes(4))
