"""Device and pinned memory. Both are host memory, and their addresses are real."""

import ctypes
import math
from bisect import bisect_right, insort
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from kvstore.testing.fake_cupy.ordering import GpuMisuse, History, Stamp, Work

HostArray = NDArray[Any]

POISON = 0xFF  # NaN in every float type.
_ALIGNMENT = 512  # That of CuPy's pool.
_QUARANTINE_BYTES = 64 << 20
_MOST_RUNS = 256


def require_pointers(*values: object) -> None:
    """CuPy takes addresses and streams only as Python ints, though counts may be NumPy's."""
    for value in values:
        if not isinstance(value, int):
            raise TypeError(f"a pointer or stream must be a Python int, got {type(value)}")


def bytes_at(address: int, nbytes: int) -> HostArray:
    return np.asarray((ctypes.c_uint8 * nbytes).from_address(address))


def poisoned(nbytes: int) -> HostArray:
    padded = np.full(nbytes + _ALIGNMENT, POISON, np.uint8)
    skip = -padded.ctypes.data % _ALIGNMENT
    return padded[skip:][:nbytes]


class Allocation:
    """A block on a device, or of pinned host memory if `device` is None."""

    def __init__(
        self, data: HostArray, device: int | None, made_at: int, written: Stamp | None = None
    ) -> None:
        self.data = data
        self.device = device
        self.made_at = made_at
        self.written_at = 0
        self.start: int = data.ctypes.data
        self.stop = self.start + data.nbytes
        self.live = True
        self.dtypes: set[np.dtype[Any]] = set()
        self.history = History(self.start, self.stop, written)

    def spans(self, view: HostArray) -> list["Span"]:
        """The bytes of a view: exactly, unless they lie in very many runs."""
        if view.size == 0:
            return []
        low, high = byte_bounds(view)
        run, gaps = view.itemsize, []
        for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
            if stride == run:
                run *= length
            elif stride and length > 1:
                gaps.append((stride, length))
        if math.prod(length for _, length in gaps) > _MOST_RUNS:
            return [Span(self, low, high)]
        starts = [low]
        for stride, length in gaps:
            starts = [start + stride * step for start in starts for step in range(length)]
        return [Span(self, start, start + run) for start in starts]


class Span(NamedTuple):
    """A range of addresses in one allocation."""

    allocation: Allocation
    start: int
    stop: int

    @property
    def data(self) -> HostArray:
        base = self.allocation.start
        return self.allocation.data[self.start - base : self.stop - base]

    def touch(self, work: Work, writes: bool) -> None:
        if not self.allocation.live:
            raise GpuMisuse(f"{work.stamp} uses memory that was freed while it was pending")
        self.allocation.history.record(self.start, self.stop, work, writes)


class AddressSpace:
    """Finds the live allocation behind a raw address."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._live: dict[int, Allocation] = {}
        # Freed blocks are kept a while, so that a stale address does not find a new owner.
        self._quarantine: deque[Allocation] = deque()
        self._quarantined = 0

    def add(self, allocation: Allocation) -> Allocation:
        insort(self._starts, allocation.start)
        self._live[allocation.start] = allocation
        return allocation

    def remove(self, allocation: Allocation) -> None:
        allocation.live = False
        del self._live[allocation.start]
        del self._starts[bisect_right(self._starts, allocation.start) - 1]

    def free(self, allocation: Allocation) -> None:
        self.remove(allocation)
        allocation.data.fill(POISON)
        self._quarantine.append(allocation)
        self._quarantined += allocation.data.nbytes + _ALIGNMENT
        while self._quarantined > _QUARANTINE_BYTES:
            self._quarantined -= self._quarantine.popleft().data.nbytes + _ALIGNMENT

    def find(self, address: int) -> Allocation | None:
        index = bisect_right(self._starts, address)
        allocation = self._live[self._starts[index - 1]] if index else None
        return allocation if allocation and address < allocation.stop else None

    def span(self, address: int, nbytes: int, user: object) -> Span:
        if address == 0:
            raise GpuMisuse(f"{user} uses a null pointer")
        allocation = self.find(address)
        if allocation is None or not address <= address + nbytes <= allocation.stop:
            raise GpuMisuse(
                f"{user} uses {nbytes} bytes at {address:#x}, outside any live allocation "
                "(freed, out of bounds, or host memory that is not pinned)"
            )
        return Span(allocation, address, address + nbytes)


class Address(int):
    """An array's `data.ptr`. It remembers the array's layout, which NCCL takes on trust."""

    dtype: np.dtype[Any]
    contiguous: bool
