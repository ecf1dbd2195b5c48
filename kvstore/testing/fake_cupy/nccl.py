"""`cupy.cuda.nccl`: communicators, groups and the checks on each call's arguments."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import index
from typing import Any

import ml_dtypes
import numpy as np

from kvstore.testing.fake_cupy.collectives import Call, Clique, Rank, launch
from kvstore.testing.fake_cupy.machine import Machine, active
from kvstore.testing.fake_cupy.memory import Address, Span, require_pointers
from kvstore.testing.fake_cupy.ordering import GpuMisuse, join

available = True

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)
NCCL_CHAR, NCCL_INT = NCCL_INT8, NCCL_INT32
NCCL_HALF, NCCL_FLOAT, NCCL_DOUBLE = NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64

FALLIBLE_CALLS = (
    *("get_unique_id", "initAll", "NcclCommunicator", "groupStart", "groupEnd"),
    *("allReduce", "reduce", "broadcast", "bcast", "reduceScatter", "allGather", "send", "recv"),
    "check_async_error",
)

_DTYPES = [
    *map(np.dtype, ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8")),
    np.dtype(ml_dtypes.bfloat16),
]
_INVALID_ARGUMENT, _INVALID_USAGE = 4, 5
_ERRORS = {
    1: "UNHANDLED_CUDA_ERROR: unhandled cuda error",
    2: "SYSTEM_ERROR: unhandled system error",
    3: "INTERNAL_ERROR: internal error",
    4: "INVALID_ARGUMENT: invalid argument",
    5: "INVALID_USAGE: invalid usage",
    6: "REMOTE_ERROR: remote process exited or there was a network error",
}


class NcclError(RuntimeError):
    def __init__(self, status: int) -> None:
        super().__init__(f"NCCL_ERROR_{_ERRORS[status]}")
        self.status = status


@dataclass
class _Group:
    depth: int = 0
    calls: list[Call] = field(default_factory=list)
    ranks: set[Rank] = field(default_factory=set)
    status: int = 0


@contextmanager
def _nccl_call(
    machine: Machine, name: str, rank: Rank | None = None, not_in_group: str | None = None
) -> Iterator[None]:
    """Counts the call, fails it if a test asked, and spoils what a failure spoils."""
    with machine.call(not_in_group):
        machine.counters.nccl_calls[name] += 1
        group = machine.thread.group
        try:
            for fault in [fault for fault in machine.faults if fault.call in (None, name)]:
                fault.after -= 1
                if fault.after < 0:
                    machine.faults.remove(fault)
                    raise fault.error
            yield
        except NcclError as error:
            if group:
                group.status = group.status or error.status
            if error.status != _INVALID_ARGUMENT:
                for involved in filter(None, [rank, *(group.ranks if group else ())]):
                    involved.clique.failed = True
            raise


def get_version() -> int:
    return 23007


def get_build_version() -> int:
    return 22501


def get_unique_id() -> bytes:
    with _nccl_call(active(), "get_unique_id"):
        return os.urandom(128)


def groupStart() -> None:
    machine = active()
    with _nccl_call(machine, "groupStart"):
        if machine.thread.group is None:
            machine.thread.group = _Group()
            machine.open_groups += 1
        machine.thread.group.depth += 1


def groupEnd() -> None:
    machine = active()
    group = machine.thread.group
    with machine.lock:
        try:
            with _nccl_call(machine, "groupEnd"):
                if group is None:
                    raise NcclError(_INVALID_USAGE)
                if group.depth == 1 and group.status:
                    raise NcclError(group.status)
                if group.depth == 1 and group.calls:
                    machine.counters.nccl_groups += 1
                    launch(machine, group.calls)
        finally:
            if group:
                group.depth -= 1
            if group and group.depth == 0:
                machine.thread.group = None
                machine.open_groups -= 1
                for rank in group.ranks:
                    rank.grouping_thread = None


def _clique(machine: Machine, key: object, size: int, one_thread: bool) -> Clique:
    if key not in machine.cliques:
        machine.cliques[key] = Clique(size, one_thread)
        machine.final_checks.append(machine.cliques[key].check_teardown)
    clique: Clique = machine.cliques[key]
    return clique


def _destroy(machine: Machine, rank: Rank) -> None:
    was_closed, rank.closed = rank.closed, True
    if not was_closed and join(machine.host, rank.launched) is not machine.host:
        raise GpuMisuse(f"rank {rank.number} was destroyed with work pending: sync or abort first")


class NcclCommunicator:
    """Those from `initAll` are driven by one thread. Each constructed one has a thread."""

    _machine: Machine
    _rank: Rank

    def __init__(self, ndev: int, commId: bytes, rank: int, config: None = None) -> None:
        if not isinstance(commId, bytes):
            raise TypeError(f"commId must be bytes, got {type(commId)}")
        ndev, rank, machine = index(ndev), index(rank), active()
        with _nccl_call(machine, "NcclCommunicator", None, "communicator creation"):
            if not 0 <= rank < ndev:
                raise NcclError(_INVALID_ARGUMENT)
            clique = _clique(machine, commId, ndev, one_thread=False)
            if clique.size != ndev or rank in clique.ranks:
                raise GpuMisuse(f"rank {rank} of {ndev} does not fit the ranks that share its id")
            own = clique.ranks[rank] = Rank(clique, rank, machine.thread.device)
            machine.lock.notify_all()
            if not machine.lock.wait_for(lambda: len(clique.ranks) == ndev, machine.hang_after):
                raise GpuMisuse(f"rank {rank} would hang: only {sorted(clique.ranks)} joined")
            if len({member.device for member in clique.ranks.values()}) < ndev:
                raise NcclError(_INVALID_USAGE)
            self._machine, self._rank = machine, own

    @staticmethod
    def initAll(devices: int | list[int]) -> list["NcclCommunicator"]:
        if not isinstance(devices, int | list):
            raise ValueError('"devices" should be an int or a list of int')
        ids = list(range(devices) if isinstance(devices, int) else map(index, devices))
        machine = active()
        with _nccl_call(machine, "initAll", None, "communicator creation"):
            if not ids or not all(0 <= device < machine.devices for device in ids):
                raise NcclError(_INVALID_ARGUMENT)
            # NCCL 2.30 lets ranks share a GPU on request.
            if len(set(ids)) < len(ids) and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
                raise NcclError(_INVALID_USAGE)
            clique = _clique(machine, object(), len(ids), one_thread=True)
            communicators = [NcclCommunicator.__new__(NcclCommunicator) for _ in ids]
            for number, communicator in enumerate(communicators):
                clique.ranks[number] = Rank(clique, number, ids[number])
                communicator._machine, communicator._rank = machine, clique.ranks[number]
            return communicators

    def __del__(self) -> None:
        if hasattr(self, "_rank") and not self._rank.closed:
            machine, rank = self._machine, self._rank
            machine.release("communicator destruction", lambda: _destroy(machine, rank))

    def destroy(self) -> None:
        with self._machine.call("communicator destruction"):
            _destroy(self._machine, self._rank)

    def abort(self) -> None:
        with self._machine.call("communicator destruction"):
            self._rank.aborted |= not self._rank.closed
            self._rank.closed = True
            self._machine.lock.notify_all()

    def device_id(self) -> int:
        return self._open_rank().device

    def rank_id(self) -> int:
        return self._open_rank().number

    def size(self) -> int:
        return self._open_rank().clique.size

    def check_async_error(self) -> None:
        with _nccl_call(self._machine, "check_async_error", self._rank):
            self._open_rank()

    def allReduce(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, stream: int
    ) -> None:
        self._issue("allReduce", sendbuf, recvbuf, count, datatype, stream, op=index(op))

    def reduce(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, root: int, stream: int
    ) -> None:
        self._issue("reduce", sendbuf, recvbuf, count, datatype, stream, index(op), index(root))

    def broadcast(
        self, sendbuff: int, recvbuff: int, count: int, datatype: int, root: int, stream: int
    ) -> None:
        self._issue("broadcast", sendbuff, recvbuff, count, datatype, stream, root=index(root))

    def bcast(self, buff: int, count: int, datatype: int, root: int, stream: int) -> None:
        self._issue("bcast", buff, buff, count, datatype, stream, root=index(root))

    def reduceScatter(
        self, sendbuf: int, recvbuf: int, recvcount: int, datatype: int, op: int, stream: int
    ) -> None:
        self._issue("reduceScatter", sendbuf, recvbuf, recvcount, datatype, stream, op=index(op))

    def allGather(self, sendbuf: int, recvbuf: int, count: int, datatype: int, stream: int) -> None:
        self._issue("allGather", sendbuf, recvbuf, count, datatype, stream)

    def send(self, sendbuf: int, count: int, datatype: int, peer: int, stream: int) -> None:
        self._issue("send", sendbuf, 0, count, datatype, stream, root=index(peer))

    def recv(self, recvbuf: int, count: int, datatype: int, peer: int, stream: int) -> None:
        self._issue("recv", 0, recvbuf, count, datatype, stream, root=index(peer))

    def _open_rank(self) -> Rank:
        if self._rank.closed:
            raise NcclError(_INVALID_ARGUMENT)
        return self._rank

    def _issue(
        self,
        name: str,
        send: int,
        recv: int,
        count: int,
        datatype: int,
        stream: int,
        op: int | None = None,
        root: int | None = None,
    ) -> None:
        require_pointers(send, recv, stream)
        count, datatype = index(count), index(datatype)
        if count < 0:
            raise OverflowError("can't convert negative value to size_t")
        machine = active()
        with _nccl_call(machine, name, self._rank):
            rank, group = self._open_rank(), machine.thread.group
            self._claim(machine, group)
            size = rank.clique.size
            if not (0 <= datatype < len(_DTYPES) and 0 <= (op or 0) <= NCCL_AVG):
                raise NcclError(_INVALID_ARGUMENT)
            if not 0 <= (root or 0) < size:
                raise NcclError(_INVALID_ARGUMENT)
            queue = machine.queue(stream, rank.device)
            if queue.device != rank.device:
                raise GpuMisuse(f"{name} on GPU {rank.device} was given {queue.name}")
            if count == 0 and name not in ("send", "recv"):
                return
            # How many times `count` this rank sends and receives.
            is_root = int(root == rank.number)
            sent, received = {
                "allReduce": (1, 1),
                "reduce": (1, is_root),
                "broadcast": (is_root, 1),
                "bcast": (is_root, 1),
                "reduceScatter": (size, 1),
                "allGather": (1, size),
                "send": (1, 0),
                "recv": (0, 1),
            }[name]
            dtype = _DTYPES[datatype]
            source = self._buffer(name, send, sent * count, dtype, op)
            target = self._buffer(name, recv, received * count, dtype, op)
            call = Call(rank, queue, name, count, dtype, op, root, source, target)
            if group:
                group.calls.append(call)
            elif rank.clique.one_thread and size > 1:
                raise GpuMisuse(f"{name} outside a group would hang a thread that drives all ranks")
            else:
                launch(machine, [call])

    def _claim(self, machine: Machine, group: _Group | None) -> None:
        rank = self._rank
        if machine is not self._machine:
            raise GpuMisuse("this communicator belongs to another fake_gpus block")
        if rank.clique.failed:
            raise GpuMisuse("a communicator was used after a fatal error: abort and rebuild it")
        if rank.grouping_thread not in (None, threading.current_thread()):
            raise GpuMisuse(f"two threads are using the communicator of rank {rank.number}")
        if group:
            rank.grouping_thread = threading.current_thread()
            group.ranks.add(rank)

    def _buffer(
        self, name: str, address: int, count: int, dtype: np.dtype[Any], op: int | None
    ) -> Span | None:
        if count == 0:
            return None
        user = f"{name} on GPU {self._rank.device}"
        span = self._machine.memory.span(index(address), count * dtype.itemsize, user)
        if span.allocation.device != self._rank.device:
            raise GpuMisuse(f"{user} was given a buffer that is not on that device")
        if isinstance(address, Address):
            if not address.contiguous:
                raise GpuMisuse(f"{user} was given an array that is not contiguous")
            held = {address.dtype}
        else:
            # A computed address may point at any view of its block, or into raw bytes.
            held = {dtype if seen == np.uint8 else seen for seen in span.allocation.dtypes}
        held = {np.empty(0, seen).real.dtype if seen.kind == "c" else seen for seen in held}
        moves_bytes = op is None and dtype.itemsize == 1
        if dtype not in held and not moves_bytes:
            raise GpuMisuse(f"{user} was told {dtype}, but the array holds {held.pop()}")
        return span
