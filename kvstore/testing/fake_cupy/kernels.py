"""`cupy.RawKernel`. CUDA source cannot run here, so each kernel needs an emulator in Python."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import index
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kvstore.testing.fake_cupy.arrays import ndarray
from kvstore.testing.fake_cupy.machine import Machine, active
from kvstore.testing.fake_cupy.memory import HostArray
from kvstore.testing.fake_cupy.ordering import GpuMisuse, Work
from kvstore.testing.fake_cupy.runtime import CUDARuntimeError
from kvstore.testing.fake_cupy.streams import Stream

# A C type, less its qualifiers and sign, as NumPy's kind and width.
_SCALARS = {
    "bool": "b1",
    "char": "i1",
    "short": "i2",
    "": "i4",
    "int": "i4",
    "long": "i8",
    "long long": "i8",
    "size_t": "i8",
    "__half": "f2",
    "float": "f4",
    "double": "f8",
    **{f"{sign}int{8 * width}_t": f"i{width}" for sign in ("", "u") for width in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class Launch:
    """One run of a kernel, as its emulator sees it. Arrays in `args` have become addresses."""

    name: str
    source: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[Any, ...]
    _machine: Machine
    _work: Work

    def read(self, address: int, count: int, dtype: DTypeLike = np.uint8) -> HostArray:
        """Declare that the kernel reads `count` elements at `address`, and view them."""
        view = self._access(index(address), index(count), np.dtype(dtype), writes=False)
        view.flags.writeable = False
        return view

    def write(self, address: int, count: int, dtype: DTypeLike = np.uint8) -> HostArray:
        """Declare that the kernel writes (and may read) these elements, and view them."""
        return self._access(index(address), index(count), np.dtype(dtype), writes=True)

    def _access(self, address: int, count: int, dtype: np.dtype[Any], writes: bool) -> HostArray:
        if count == 0:
            return np.empty(0, dtype)
        machine, stamp = self._machine, self._work.stamp
        span = machine.memory.span(address, count * dtype.itemsize, stamp)
        here, there = stamp.queue.device, span.allocation.device
        if span.allocation.made_at > self._work.issued_at:
            raise GpuMisuse(f"{stamp} uses memory that was allocated after its launch")
        if there not in (None, here) and (here, there) not in machine.peers:
            raise GpuMisuse(f"{stamp} uses memory on GPU {there} with peer access off")
        if address % dtype.alignment:
            raise GpuMisuse(f"{stamp} uses {dtype} at the misaligned address {address:#x}")
        span.touch(self._work, writes)
        if there is not None and there != here:
            link = (here, there) if writes else (there, here)
            machine.counters.peer_bytes[link] += span.stop - span.start
        if writes:
            span.allocation.written_at = next(machine.ticks)
        return span.data.view(dtype)


Emulator = Callable[[Launch], None]
_emulators: dict[str, Emulator] = {}


def emulator(name: str) -> Callable[[Emulator], Emulator]:
    """Register the decorated function to run in place of the kernels called `name` (a glob).

    It is called when the stream reaches the launch. It must declare each range with
    `Launch.read` or `Launch.write` before it touches it.
    """

    def register(function: Emulator) -> Emulator:
        _emulators[name] = function
        return function

    return register


class RawKernel:
    def __init__(
        self, code: str, name: str, options: tuple[str, ...] = (), **settings: Any
    ) -> None:
        if not isinstance(options, tuple):
            raise TypeError(f"options must be a tuple, got {type(options)}")
        self.code, self.name, self.options = code, name, options
        self._parameters: list[str] | None = None

    def compile(self, log_stream: object = None) -> None:
        code = re.sub(r"//[^\n]*|/\*.*?\*/", " ", self.code, flags=re.DOTALL)
        found = re.search(rf"__global__[^;{{]*?\b{re.escape(self.name)}\s*\(([^)]*)\)", code)
        if found is None or 'extern "C"' not in code[: found.start()]:
            raise ValueError(f'the source has no extern "C" __global__ function {self.name!r}')
        self._parameters = [part.strip() for part in found[1].split(",") if part.strip()]

    def __call__(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        args: tuple[Any, ...],
        *,
        shared_mem: int = 0,
        stream: Stream | None = None,
    ) -> None:
        if not all(isinstance(argument, tuple) for argument in (grid, block, args)):
            raise TypeError("grid, block and args must be tuples")
        grid, block = tuple(map(index, grid)), tuple(map(index, block))
        if min(grid + block) < 1 or math.prod(block) > 1024 or max(grid[1:], default=1) > 65535:
            raise CUDARuntimeError(1)
        machine = active()
        with machine.call("a kernel"):
            queue = machine.current_queue() if stream is None else machine.queue(stream.ptr)
            if queue.device != machine.thread.device:
                raise GpuMisuse(f"{self.name} was launched on {queue.name} under another device")
            values, emulate = self._pack(args), self._emulator()

            def run(work: Work) -> None:
                try:
                    emulate(Launch(self.name, self.code, grid, block, values, machine, work))
                except Exception as error:
                    raise GpuMisuse(f"the emulator of {work.stamp} failed: {error!r}") from error

            machine.counters.kernels += 1
            machine.enqueue(queue, f"kernel {self.name}", run)

    def _emulator(self) -> Emulator:
        for pattern, emulate in reversed(_emulators.items()):
            if fnmatchcase(self.name, pattern):
                return emulate
        raise GpuMisuse(
            f"kernel {self.name!r} has no emulator: fake GPUs cannot run CUDA source. "
            "Register one with kvstore.testing.emulator"
        )

    def _pack(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """CuPy passes each argument by its own type, whatever the kernel declares."""
        if self._parameters is None:
            self.compile()
        parameters = self._parameters or []
        if len(args) != len(parameters):
            raise GpuMisuse(f"{self.name} takes {len(parameters)} arguments, got {len(args)}")
        values = []
        for parameter, argument in zip(parameters, args, strict=True):
            value = argument.data.ptr if isinstance(argument, ndarray) else argument
            if not isinstance(value, int | float | np.generic):
                raise TypeError(f"Unsupported type {type(argument)}")
            dtype = np.asarray(value).dtype
            passed = f"{dtype.kind.replace('u', 'i')}{dtype.itemsize}"
            is_misplaced_array = isinstance(argument, ndarray) and "*" not in parameter
            if is_misplaced_array or passed != _expected(parameter):
                got = "an array" if isinstance(argument, ndarray) else dtype
                raise GpuMisuse(f"{self.name} declares `{parameter}` but was passed {got}")
            values.append(value)
        return tuple(values)


def _expected(parameter: str) -> str:
    if "*" in parameter:
        return "i8"
    words = [word for word in parameter.split()[:-1] if word not in ("const", "signed", "unsigned")]
    if " ".join(words) not in _SCALARS:
        raise GpuMisuse(f"fake GPUs cannot check `{parameter}`: use a built-in C type")
    return _SCALARS[" ".join(words)]
