"""A GPU's backend: one stream, on which sweeps run as generated CUDA kernels."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import cuda
from kvstore.arrays.dtypes import NAMES, DType, HostArray, Indices, widened
from kvstore.arrays.intake import Array, address_of
from kvstore.errors import DeviceError
from kvstore.kernels import cuda_source
from kvstore.kernels.cuda_source import TILE, WARP, WARPS_PER_BLOCK, Arguments, Variant
from kvstore.kernels.sweep import SIZE, Sweep

_NOT_READY = 600  # cudaErrorNotReady
_WORD = 8
_FEWEST_WORDS = 1 << 15
_MOST_WORDS_IN_FLIGHT = 1 << 22
_NO_WORDS = np.empty(0, np.int64)


class Encoded(NamedTuple):
    """A sweep as the kernel takes it."""

    variant: Variant
    arrays: tuple[Indices, ...]  # those that `Arguments` starts with
    numbers: tuple[int, ...]  # those that it ends with
    tiles: int

    @property
    def blocks(self) -> int:
        return -(-self.tiles // WARPS_PER_BLOCK)

    def arguments(self, address: int) -> Arguments:
        """For the arrays end to end at `address`, followed by the sums."""
        addresses = []
        for array in self.arrays:
            addresses.append(address if len(array) else 0)
            address += _WORD * len(array)
        return Arguments(*addresses, address, *self.numbers)  # type: ignore[call-arg]


def encode(sweep: Sweep) -> Encoded:
    (table, dtype, _), sources, outs, divisor, rules, base, source_dtype = sweep
    tile_ends = ((table[SIZE] + (TILE - 1)) // TILE).cumsum()
    positions: dict[Any, int] = {}
    choice, programs, scalars, width = _NO_WORDS, _NO_WORDS, _NO_WORDS, 0
    if rules is not None and rules.rules:
        choice = _NO_WORDS if rules.choice is None else rules.choice
        numbers = [positions.setdefault(rule.program, len(positions)) for rule in rules.rules]
        programs = np.array(numbers, np.int64)
        width = max(len(rule.scalars) for rule in rules.rules)
        width += width % 2  # whole words
        rows = [rule.scalars + (0.0,) * (width - len(rule.scalars)) for rule in rules.rules]
        scalars = np.array(rows, widened(dtype)).ravel().view(np.int64)
    source_name = NAMES[dtype if source_dtype is None else source_dtype]
    return Encoded(
        Variant(NAMES[dtype], source_name, tuple(positions), bool(rules and rules.master)),
        (table.ravel(), tile_ends, *sources, *outs, choice, programs, scalars),
        (len(tile_ends), width, base, divisor),
        int(tile_ends[-1]) if len(tile_ends) else 0,
    )


def pinned_bytes(nbytes: int) -> HostArray:
    """Page-locked host memory, which every GPU's copies and kernels can reach."""
    memory: HostArray = importlib.import_module("cupyx").empty_pinned(max(nbytes, 1), np.uint8)
    return memory


def has_happened(event: Any) -> bool:
    runtime = cuda.cupy().cuda.runtime
    return _is_success(runtime, runtime.eventQuery(event.ptr), "a GPU")


def _is_success(runtime: Any, status: int, subject: str) -> bool:
    """CuPy's own `done` takes a crashed GPU for a busy one."""
    if status not in (0, _NOT_READY):
        raise GpuCrash(
            f"{subject} has failed: {runtime.CUDARuntimeError(status)}. Any kernel of this process "
            "may be the cause; CUDA_LAUNCH_BLOCKING=1 shows which"
        )
    return status == 0


class GpuCrash(DeviceError):
    """CUDA can do no more work on that GPU in this process."""


class CudaBackend:
    """Its work is asynchronous, but for `write`, `read` and `measure`.

    `wait(is_done)` blocks until `is_done()`. Its owner decides for how long.
    """

    def __init__(self, device: int, wait: Callable[[Callable[[], bool]], None]) -> None:
        self.device = device
        self.is_busy = False
        self._wait = wait
        self._cupy = cuda.cupy()
        with self._cupy.cuda.Device(device):
            self.stream = self._cupy.cuda.Stream(non_blocking=True)
            self._event = self._cupy.cuda.Event(disable_timing=True)
            self._callers_event = self._cupy.cuda.Event(disable_timing=True)
        self._kernels: dict[Variant, Any] = {}
        self._held: list[Any] = []
        self._scratch: dict[tuple[str, bool], tuple[int, int, Any]] = {}
        # Each launch's tables take the next words of a pinned buffer, and of its twin on the GPU.
        self._words: Indices = _NO_WORDS
        self._host_words = self._device_words = self._words_used = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        self.is_busy = True
        with self._cupy.cuda.Device(self.device), self.stream:
            yield

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """A new array. Only this stream may use it, unless it is kept until a `synchronize`."""
        with self.active():
            return self._cupy.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        with self.active():
            return self._cupy.zeros(shape, dtype)

    def scratch(self, name: str, nbytes: int, pinned: bool = False) -> int:
        """The address of a reused buffer. It moves, and loses its contents, when it grows."""
        address, size, memory = self._scratch.get((name, pinned), (0, -1, None))
        if size < nbytes:
            self.hold(memory)
            size = max(nbytes, size + size // 4, 1)
            if pinned:
                memory = pinned_bytes(size)
                address = address_of(memory)
            else:
                # Straight from cudaMalloc: peers cannot read the memory of every allocator.
                with self.active():
                    memory = self._cupy.cuda.Memory(size)
                address = int(memory.ptr)
            self._scratch[name, pinned] = address, size, memory
        return address

    def hold(self, memory: Any) -> None:
        """Keep `memory` alive until this stream has next been waited for."""
        self.is_busy = True
        self._held.append(memory)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copy between any two addresses, on the host or on any GPU."""
        if nbytes:
            self.is_busy, runtime = True, self._cupy.cuda.runtime
            with self._cupy.cuda.Device(self.device):
                runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self.stream.ptr)

    def write(self, target: Array, source: HostArray) -> None:
        source = np.ascontiguousarray(source, target.dtype)
        self.copy(address_of(target), address_of(source), source.nbytes)
        self.synchronize()

    def read(self, source: Array) -> HostArray:
        self.synchronize()  # the copy would wait too, but with no timeout
        host = np.empty(source.shape, source.dtype)
        self.copy(address_of(host), address_of(source), host.nbytes)
        self.synchronize()
        return host

    def run(self, sweep: Sweep) -> None:
        encoded = encode(sweep)
        if encoded.tiles:
            self._launch(encoded, 0)

    def measure(self, sweep: Sweep) -> NDArray[np.float64]:
        encoded = encode(sweep)
        tile_ends, squares = encoded.arrays[1], encoded.variant.squares
        sums = np.zeros((len(tile_ends), squares))
        if encoded.tiles:
            count = encoded.tiles * squares
            at = self._launch(encoded, count)
            self.copy(self._host_words + _WORD * at, self._device_words + _WORD * at, _WORD * count)
            self.synchronize()
            by_tile = self._words[at : at + count].view(np.float64).reshape(-1, squares)
            counts = np.diff(tile_ends, prepend=0)
            sums[counts > 0] = np.add.reduceat(by_tile, (tile_ends - counts)[counts > 0])
        return sums

    def mark(self, fresh: bool = False) -> Any:
        """An event for the work so far. Unless `fresh`, it holds only until the next mark."""
        with self._cupy.cuda.Device(self.device):
            event = self._cupy.cuda.Event(disable_timing=True) if fresh else self._event
            event.record(self.stream)
        return event

    def wait_for(self, event: Any) -> None:
        """Put later work after `event`, which may be another GPU's."""
        self.is_busy = True
        with self._cupy.cuda.Device(self.device):
            self.stream.wait_event(event)

    def follow(self, stream: Any) -> None:
        """Put later work after all that is now on another stream of this GPU."""
        self.is_busy = True
        api = self._cupy.cuda
        if stream.ptr == api.runtime.streamPerThread:
            # In this thread it may be another stream. The legacy one waits for every thread's.
            stream = api.Stream.null
        with api.Device(self.device):
            self._callers_event.record(stream)
            self.stream.wait_event(self._callers_event)

    def is_idle(self) -> bool:
        runtime = self._cupy.cuda.runtime
        return _is_success(runtime, runtime.streamQuery(self.stream.ptr), f"GPU {self.device}")

    def synchronize(self) -> None:
        if self.is_busy:
            with self._cupy.cuda.Device(self.device):
                self._wait(self.is_idle)
            self.is_busy, self._words_used = False, 0
            self._held.clear()

    def _launch(self, encoded: Encoded, result_words: int) -> int:
        """Returns where the results will be among the words."""
        kernel = self._kernels.get(encoded.variant)
        if kernel is None:
            text = cuda_source.source(encoded.variant)
            kernel = self._cupy.RawKernel(text, cuda_source.NAME, cuda_source.OPTIONS)
            self._kernels[encoded.variant] = kernel
        count = sum(map(len, encoded.arrays))
        at = self._reserve(count + result_words)
        np.concatenate(encoded.arrays, out=self._words[at : at + count])
        tables = self._device_words + _WORD * at
        self.copy(tables, self._host_words + _WORD * at, _WORD * count)
        arguments = tuple(np.array(encoded.arguments(tables), np.int64))
        with self.active():
            kernel((encoded.blocks,), (WARP * WARPS_PER_BLOCK,), arguments)
        return at + count

    def _reserve(self, count: int) -> int:
        if self._words_used > _MOST_WORDS_IN_FLIGHT:
            self.synchronize()
        at = self._words_used
        if at + count > len(self._words):
            size = max(_FEWEST_WORDS, 2 * (at + count))
            self._device_words = self.scratch("tables", _WORD * size)
            self.hold(self._words)
            self._words = pinned_bytes(_WORD * size).view(np.int64)
            self._host_words = address_of(self._words)
        self._words_used += count
        return at
