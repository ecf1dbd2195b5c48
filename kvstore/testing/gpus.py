"""`fake_gpus`, and the handles that a test holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from numpy.typing import ArrayLike, DTypeLike

from kvstore.errors import InvalidArgumentError
from kvstore.testing.fake_cupy import functions, modules, nccl
from kvstore.testing.fake_cupy.arrays import ndarray
from kvstore.testing.fake_cupy.machine import Counters, Fault, Machine
from kvstore.testing.fake_cupy.ordering import GpuMisuse
from kvstore.testing.fake_cupy.streams import Device, Stream, get_current_stream
from kvstore.testing.fake_cupy.tensor import ForeignTensor


class FakeGpu(Device):
    """One device. As with a `cupy.cuda.Device`, `with gpu:` makes it the current one."""

    def array(self, host: ArrayLike, dtype: DTypeLike | None = None) -> ndarray:
        """A copy of `host`. Its upload is pending on this device's current stream."""
        with self:
            return functions.array(host, dtype)

    def tensor(self, host: ArrayLike, requires_grad: bool = False) -> ForeignTensor:
        """A copy of `host` that belongs to another framework, pending on a stream of its own."""
        with self, Stream(non_blocking=True) as stream:
            return ForeignTensor(functions.array(host), stream, requires_grad)


class FakeGpus(tuple[FakeGpu, ...]):
    """The devices of one `fake_gpus` block, and the means to watch and disturb them."""

    _machine: Machine

    @property
    def counters(self) -> Counters:
        """What has been issued since the block began, or since `reset_counters`."""
        return self._machine.counters

    @property
    def misuses(self) -> list[GpuMisuse]:
        """The misuses so far. The block raises the first as it ends, unless this is cleared."""
        return self._machine.misuses

    def reset_counters(self) -> None:
        self._machine.counters = Counters()

    def fail_nccl(
        self, call: str | None = None, *, after: int = 0, status: int = 2
    ) -> nccl.NcclError:
        """Let `after` NCCL calls named `call` (by default, any) pass, and fail the next one.

        Returns the very error that will be raised. Every status but 4 is fatal to the
        communicators involved.
        """
        if call is not None and call not in nccl.FALLIBLE_CALLS:
            raise InvalidArgumentError(
                f"cannot fail NCCL call {call!r}; choose from {', '.join(nccl.FALLIBLE_CALLS)}"
            )
        error = nccl.NcclError(status)
        self._machine.faults.append(Fault(call, after, error))
        return error

    def stall_nccl(self) -> None:
        """Make the next NCCL launch stay unfinished until its communicators are aborted."""
        self._machine.stall_next_launch = True

    def crash(self, device: int) -> None:
        """Make every query of this device's streams and events report an illegal address."""
        self._machine.crashed.add(device)

    @contextmanager
    def steady_state(self, syncs_per_stream: int = 1) -> Iterator[Counters]:
        """Reset the counters, and assert that the block behaves like a warmed-up step.

        It must not allocate, wait more than `syncs_per_stream` times for any stream, or leave
        another device or stream current.
        """
        before = self._current()
        self.reset_counters()
        counters = self.counters
        yield counters
        problems = [
            f"{count} host syncs on {stream}"
            for stream, count in counters.syncs.items()
            if count > syncs_per_stream
        ]
        if counters.allocations:
            problems.append(f"{counters.allocations} allocations")
        if self._current() != before:
            problems.append("the current device or stream was left changed")
        if problems:
            raise AssertionError("not a steady state: " + "; ".join(problems))

    def _current(self) -> tuple[int, list[int]]:
        return Device().id, [get_current_stream(gpu.id).ptr for gpu in self]


@contextmanager
def fake_gpus(
    n: int, peer_access: bool = True, seed: int = 0, *, hang_after: float = 10.0
) -> Iterator[FakeGpus]:
    """Stand in for CuPy and NCCL, with `n` devices, in every thread until the block ends.

    `peer_access` says whether the devices can map each other's memory. `seed` fixes the order in
    which the collectives of a group run. A wait for another thread's rank counts as a hang after
    `hang_after` seconds. Leaving the block runs all pending work and raises the first `GpuMisuse`.
    """
    if not isinstance(n, Integral) or n < 1:
        raise InvalidArgumentError(f"the number of fake GPUs must be a positive integer, got {n!r}")
    machine = Machine(int(n), peer_access, seed, hang_after)
    with modules.installed(), machine.running():
        gpus = FakeGpus(FakeGpu(device) for device in range(n))
        gpus._machine = machine
        yield gpus
