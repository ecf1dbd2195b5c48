"""Reused memory for payloads: private to this process, or shared with servers on this host."""

import fcntl
import math
import mmap
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from kvstore.arrays.dtypes import DType, HostArray
from kvstore.arrays.intake import address_of
from kvstore.errors import ProtocolError
from kvstore.kernels import cpu

# Address space, not memory: pages exist only once they are touched.
SHARED_BYTES = 128 << 30

_BYTE = np.dtype(np.uint8)


def _size_class(nbytes: int) -> int:
    return 1 << max(nbytes - 1, mmap.PAGESIZE - 1).bit_length()


class Buffer:
    """Memory that goes back to its pool when nothing refers to this object any more."""

    __slots__ = ("__weakref__", "_block", "_pool", "address", "memory")

    def __init__(self, pool: "Pool", block: tuple[memoryview, int], nbytes: int) -> None:
        self._pool = pool
        self._block = block
        self.memory = block[0][:nbytes]
        self.address = block[1]

    def __del__(self) -> None:
        self._pool.give_back(self._block)


class Pool:
    """Blocks in powers of two. The last one returned is the next one lent, being still in cache."""

    def __init__(
        self,
        allocate: Callable[[int], HostArray] = lambda nbytes: cpu.zeros((nbytes,), _BYTE),
        keep_bytes: int = 128 << 20,
    ) -> None:
        self.lent_bytes = 0
        self._allocate = allocate
        self._room = keep_bytes
        self._free: defaultdict[int, list[tuple[memoryview, int]]] = defaultdict(list)

    def take(self, nbytes: int) -> Buffer:
        size = _size_class(nbytes)
        if free := self._free[size]:
            block = free.pop()
            self._room += size
        else:
            array = self._allocate(size)
            block = array.data, address_of(array)
        self.lent_bytes += size
        return Buffer(self, block, nbytes)

    def give_back(self, block: tuple[memoryview, int]) -> None:
        size = len(block[0])
        self.lent_bytes -= size
        if size <= self._room:
            self._room -= size
            self._free[size].append(block)


class SharedMemory:
    """A mapped memfd. It has no name, so it goes with the last process that holds it.

    Nor does it count against the size of /dev/shm.
    """

    def __init__(self, descriptor: int) -> None:
        # A file that shrank under the mapping would crash whoever read it.
        if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ProtocolError("shared memory must be sealed against shrinking")
        self.size = min(os.fstat(descriptor).st_size, SHARED_BYTES)
        self._mapping = mmap.mmap(descriptor, self.size)
        self._mapping.madvise(mmap.MADV_DONTDUMP)
        self.address = address_of(np.frombuffer(self._mapping, _BYTE, 1))


class SharedHeap(SharedMemory):
    """A worker's shared memory, from which it allocates arrays."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("kvstore", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, SHARED_BYTES)
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        super().__init__(self.descriptor)
        self._owner = os.getpid()
        self._is_abandoned = False
        self._lock = threading.Lock()
        self._used = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        """An array for the caller, whose memory is released with it and its last view."""
        return self._allocate(math.prod(shape), dtype, is_payload=False).reshape(shape)

    def array(self, count: int, dtype: DType = _BYTE) -> HostArray:
        """Room for payloads, released in the same way until `abandon`."""
        return self._allocate(count, dtype, is_payload=True)

    def offset_of(self, address: int) -> bytes:
        """An address in this memory, as a header names it."""
        return (address - self.address).to_bytes(8, "little")

    def abandon(self) -> None:
        """Release no more payloads: a server may yet read a push from them."""
        self._is_abandoned = True

    def _allocate(self, count: int, dtype: DType, is_payload: bool) -> HostArray:
        size = _size_class(count * dtype.itemsize)
        with self._lock:
            if self._free[size]:
                offset = self._free[size].pop()
            elif self._used + size <= self.size:
                offset, self._used = self._used, self._used + size
            else:
                raise MemoryError(f"no room for {size} more bytes of shared memory")
        array = np.frombuffer(self._mapping, dtype, count, offset)
        weakref.finalize(array, self._release, offset, size, is_payload).atexit = False
        return array

    def _release(self, offset: int, size: int, is_payload: bool) -> None:
        # A forked child must not free its parent's pages.
        if os.getpid() == self._owner and not (is_payload and self._is_abandoned):
            self._mapping.madvise(mmap.MADV_REMOVE, offset, size)
            self._free[size].append(offset)
