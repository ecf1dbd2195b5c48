"""A bare numba loop, with no checks and no keys: sum four copies, keep the sum, write four."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.data import Array
from benchmarks.task import CORES, Task
from benchmarks.trial import Place, Trial

_BLOCK = 2048  # elements that stay in the first-level cache between the sum and the copies
_PIECE = 1 << 20  # elements of one job for a thread

Piece = tuple[tuple[Array, ...], Array, tuple[Array, ...]]


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _sum_and_copy(inputs: tuple[Array, ...], value: Array, outputs: tuple[Array, ...]) -> None:
    for start in range(0, len(value), _BLOCK):
        block = slice(start, start + _BLOCK)
        a, b, c, d = inputs[0][block], inputs[1][block], inputs[2][block], inputs[3][block]
        total = value[block]
        for i in range(len(total)):
            total[i] = a[i] + b[i] + c[i] + d[i]
        for output in outputs:
            copy = output[block]
            for i in range(len(total)):
                copy[i] = total[i]


def _run(pieces: list[Piece]) -> None:
    for piece in pieces:
        _sum_and_copy(*piece)


class AllCores(Trial):
    threads = CORES

    def __init__(self, task: Task, place: Place) -> None:
        super().__init__(task, place)
        self._pool = place.cleanup.enter_context(ThreadPoolExecutor(self.threads))
        self._shares: list[list[Piece]] = [[] for _ in range(self.threads)]
        loads = np.zeros(self.threads)
        for inputs, outputs in zip(self.inputs, self.outputs, strict=True):
            value = self.new((inputs[0].size,))
            for start in range(0, len(value), _PIECE):
                cut = slice(start, start + _PIECE)
                sources = tuple(array.reshape(-1)[cut] for array in inputs)
                targets = tuple(array.reshape(-1)[cut] for array in outputs)
                lightest = loads.argmin()
                self._shares[lightest].append((sources, value[cut], targets))
                loads[lightest] += len(value[cut])

    def step(self) -> None:
        others = [self._pool.submit(_run, share) for share in self._shares[1:]]
        _run(self._shares[0])
        for other in others:
            other.result()


class OneCore(AllCores):
    threads = 1
