"""Collectives across worker processes: by a schedule on their peers, or by NCCL."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

import numpy as np

from kvstore.arrays import cuda
from kvstore.arrays.dtypes import HostArray
from kvstore.arrays.intake import address_of, memory_at
from kvstore.comm.communicator import Span
from kvstore.comm.nccl import Nccl
from kvstore.comm.peers import Peers
from kvstore.comm.schedules import Operation, Step, schedule
from kvstore.errors import DeviceError
from kvstore.kernels import cpu
from kvstore.kernels.cuda import CudaBackend
from kvstore.kernels.sweep import Operands, Segments, Sweep

_PIECE_BYTES = 1 << 20  # stays in cache


def piece_bytes(size: int, strategy: str | None) -> int:
    """How much to sum at a time. A ring, and so an engine, cuts that again for each rank."""
    return _PIECE_BYTES * (min(size, 16) if size > 2 and strategy in (None, "ring") else 1)


def run_schedule(peers: Peers, operation: Operation, strategy: str, array: HostArray) -> None:
    """A collective on a flat array, in place. Rank 0 is the root."""
    plan = schedule(operation, strategy, peers.size)
    for step in _own_steps(operation, strategy, peers.size, peers.rank):
        sends, receives = [], []
        sums: dict[tuple[int, int], dict[int, int]] = {}  # for each piece, its terms by rank
        for source, target, chunk, adds in step:
            extent = plan.extent(chunk, len(array))
            piece = array[extent.start : extent.stop].view(np.uint8)
            if source == peers.rank:
                sends.append((target, piece))
                continue
            if adds:
                own = address_of(piece)
                terms = sums.setdefault((own, len(extent)), {peers.rank: own})
                piece, terms[source] = peers.scratch(("term", source), len(piece))
            receives.append((source, piece))
        peers.exchange(sends, receives)
        for (own, size), terms in sums.items():
            sources = Operands.row([terms[rank] for rank in sorted(terms)])
            cpu.run(Sweep(Segments.build(array.dtype, [size], value=own), sources))


@cache
def _own_steps(operation: Operation, strategy: str, size: int, rank: int) -> list[Step]:
    steps = schedule(operation, strategy, size).steps
    own = [tuple(move for move in step if rank in (move.source, move.target)) for step in steps]
    return [step for step in own if step]


class ThroughHost:
    """Sums one GPU of each worker by way of pinned memory and a schedule."""

    takes_any_memory = True

    def __init__(self, gpu: CudaBackend, peers: Peers, strategy: str) -> None:
        self._gpu, self._peers, self._strategy = gpu, peers, strategy

    def run(self, operation: Operation, spans: Sequence[Span]) -> None:
        assert operation == "all_reduce"
        gpu, step = self._gpu, piece_bytes(self._peers.size, self._strategy)
        stage = gpu.scratch("across", step, pinned=True)
        for dtype, size, _, (source,), (target,) in spans:
            for start in range(0, size * dtype.itemsize, step):
                nbytes = min(step, size * dtype.itemsize - start)
                gpu.copy(stage, source + start, nbytes)
                gpu.synchronize()
                piece = np.frombuffer(memory_at(stage, nbytes), dtype)
                run_schedule(self._peers, operation, self._strategy, piece)
                gpu.copy(target + start, stage, nbytes)


def join_nccl(gpu: CudaBackend, peers: Peers) -> Nccl:
    """A communicator with one GPU of each worker. Every worker makes this call."""
    nccl = cuda.nccl()
    own = nccl.get_unique_id() if peers.rank == 0 else b""
    name = peers.gather(np.frombuffer(bytearray(own), np.uint8))[0].tobytes()
    joined: Future[Any] = Future()

    def join() -> None:
        try:
            with cuda.cupy().cuda.Device(gpu.device):
                joined.set_result(nccl.NcclCommunicator(peers.size, name, peers.rank))
        except BaseException as error:
            joined.set_exception(error)

    # The constructor waits for all ranks, with no timeout and deaf to Ctrl-C.
    threading.Thread(target=join, name="kvstore-nccl", daemon=True).start()
    check = peers.patience()
    while not wait([joined], timeout=0.05).done:
        check()
    try:
        handle = joined.result()
    except nccl.NcclError as error:
        raise DeviceError(
            f"NCCL cannot join GPU {gpu.device} of rank {peers.rank} to the other workers: "
            f"{error}. Each needs a GPU of its own; workers that share one can give a strategy, "
            "which sums on the host. Set NCCL_DEBUG=WARN for NCCL's reasons"
        ) from error
    return Nccl([gpu], lambda: [handle])
