"""The streams and communicators of one store, and the only place where it waits for a GPU."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from kvstore.arrays import cuda
from kvstore.arrays.intake import HOST
from kvstore.comm.communicator import Communicator
from kvstore.comm.copies import Copies
from kvstore.comm.nccl import Nccl, NcclFailure
from kvstore.comm.team import Team
from kvstore.errors import DeviceError, WaitTimeoutError
from kvstore.kernels.cuda import CudaBackend, GpuCrash, has_happened

NCCL = "nccl"  # in place of a strategy

_GRACE_SECONDS = 2.0  # for queued work to finish after an error or a Ctrl-C
_SPIN_SECONDS = 0.001
_OWN_THREAD = "kvstore-calls"  # the one that runs a store's asynchronous calls

_ranks_per_gpu = 1


class Gpus:
    """It touches no GPU until it is asked for a rank. One thread at a time may use it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.failure: str | None = None  # why queued work had to be abandoned, if it had
        self._ranks: dict[tuple[int, int], CudaBackend] = {}
        self.nccls: dict[object, Nccl] = {}  # these are checked, aborted and closed from here
        self._teams: dict[tuple[tuple[int, ...], str, int], Team] = {}
        self._has_moved_thread = False

    def rank(self, device: int, nth: int = 0) -> CudaBackend:
        if not self._has_moved_thread and threading.current_thread().name.startswith(_OWN_THREAD):
            # A thread starts on GPU 0, and going back there would make a context on that GPU.
            cuda.cupy().cuda.Device(device).use()
            self._has_moved_thread = True
        if (device, nth) not in self._ranks:
            self._ranks[device, nth] = CudaBackend(device, self.wait)
        return self._ranks[device, nth]

    def ranks(self, devices: Sequence[int]) -> list[CudaBackend]:
        """The rank of each column that is on a GPU."""
        return [self.rank(*place) for place in places_of(devices) if place[0] != HOST]

    def team(self, devices: tuple[int, ...], strategy: str, arity: int = 2) -> Team:
        """The team for columns on these GPUs. Those that share a GPU are summed there first."""
        team = self._teams.get((devices, strategy, arity))
        if team is None:
            places = places_of(devices)
            # NCCL keeps one communicator for a set of GPUs, in whatever order they come.
            members = tuple(sorted(set(places)) if strategy == NCCL else dict.fromkeys(places))
            ranks = [self.rank(*place) for place in members]
            communicator: Communicator | None = None
            if len(ranks) > 1 and strategy == NCCL:
                communicator = self.nccls.setdefault(members, Nccl(ranks))
            elif len(ranks) > 1:
                communicator = Copies(ranks, strategy, arity)
            columns = [[n for n, place in enumerate(places) if place == own] for own in members]
            team = self._teams[devices, strategy, arity] = Team(ranks, columns, communicator)
        return team

    def has_nccl(self, devices: Sequence[int]) -> bool:
        """Whether these GPUs have an NCCL communicator already."""
        return tuple(sorted(set(places_of(devices)))) in self.nccls

    def follow(self, devices: Sequence[int], streams: Mapping[int, Any], owners: Any) -> None:
        """Put these columns' ranks after the caller's streams, and keep the arrays alive."""
        for rank in dict.fromkeys(self.ranks(devices)):
            rank.follow(streams[rank.device])
            rank.hold(owners)

    def finish(self) -> None:
        """Wait for all queued work."""
        for rank in self._ranks.values():
            rank.synchronize()

    def wait_for(self, events: Sequence[Any]) -> None:
        pending = list(events)

        def is_done() -> bool:
            while pending and has_happened(pending[-1]):
                pending.pop()
            return not pending

        self.wait(is_done)

    def wait(self, is_done: Callable[[], bool]) -> None:
        """Poll, since a blocking CUDA call would not see a timeout, a Ctrl-C or a dead rank."""
        start = time.monotonic()
        # Spinning holds the GIL, which a background thread should leave to the training loop.
        spin = _SPIN_SECONDS if threading.current_thread() is threading.main_thread() else 0
        while not is_done():
            waited = time.monotonic() - start
            if waited > self.timeout:
                busy = sorted({rank.device for rank in self._ranks.values() if rank.is_busy})
                raise WaitTimeoutError(f"GPUs {busy} did not finish within {self.timeout:g} s")
            if waited > spin:
                time.sleep(min(waited / 20, 0.01))
                for communicator in self.nccls.values():
                    communicator.check()

    @contextmanager
    def working(self) -> Iterator[None]:
        """A block that queues or waits. If it raises, it leaves nothing running."""
        self.check()
        try:
            yield
        except BaseException as error:
            self._recover(error)
            if type(error).__name__ in ("CUDARuntimeError", "CUDADriverError"):
                raise DeviceError(f"CUDA failed: {error}") from error
            raise

    def check(self) -> None:
        if self.failure is not None:
            raise DeviceError(
                f"GPU work was abandoned part way ({self.failure}), so its results cannot be "
                "trusted; create a new store and load a checkpoint"
            )

    def hurry(self) -> None:
        """From any thread: from now on, wait only as long as healthy work could need."""
        self.timeout = min(self.timeout, _GRACE_SECONDS)

    def close(self) -> None:
        try:
            if self.failure is None:
                with self.working():
                    self.finish()
        finally:
            for communicator in self.nccls.values():
                communicator.close()
            self._ranks, self.nccls, self._teams = {}, {}, {}

    def _recover(self, error: BaseException) -> None:
        """Let queued work finish if it can. NCCL work that is aborted leaves garbage behind."""
        connected = [nccl for nccl in self.nccls.values() if nccl.is_connected]
        is_idle = False
        try:
            if not any(nccl.has_failed_in_flight for nccl in connected):
                is_idle = not isinstance(error, WaitTimeoutError) and self._drains()
        finally:  # a second Ctrl-C ends the grace
            if isinstance(error, GpuCrash) or (connected and not is_idle):
                self.failure = f"{type(error).__name__}: {error}"
            if not is_idle or isinstance(error, NcclFailure):
                for nccl in connected:
                    nccl.abort()
        if connected and not is_idle:
            self._drains()

    def _drains(self) -> bool:
        deadline = time.monotonic() + _GRACE_SECONDS
        busy = [rank for rank in self._ranks.values() if rank.is_busy]
        try:
            while busy := [rank for rank in busy if not rank.is_idle()]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.001)
        except GpuCrash:
            return False
        self.finish()
        return True


def places_of(devices: Sequence[int]) -> list[tuple[int, int]]:
    """For each column, its device and which of that device's ranks takes it."""
    seen: Counter[int] = Counter()
    places = []
    for device in devices:
        places.append((device, seen[device] % _ranks_per_gpu))
        seen[device] += 1
    return places


@contextmanager
def ranks_per_gpu(count: int) -> Iterator[None]:
    """For tests and benchmarks: arrays on one card go through all that `count` cards would."""
    global _ranks_per_gpu
    usual, _ranks_per_gpu = _ranks_per_gpu, count
    try:
        yield
    finally:
        _ranks_per_gpu = usual
