"""The numbers that every contender is given.

Each array repeats a random *period* of prime length, so NumPy can work out the right answer for
one period, and a gigabyte is cheap to fill and to check in full.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.task import Task

Array = NDArray[Any]

PERIOD = 4099
_TOLERANCES = {"float32": 2e-4, "float16": 2e-3, "bfloat16": 1.6e-2}


class WrongResultError(Exception):
    """A contender's result differs from NumPy's."""


@functools.cache
def _noise(*seed: int) -> Array:
    """Multiples of 1/64, whose sums are exact in any order. It holds its period twice."""
    return np.tile(np.random.RandomState(list(seed)).randint(-64, 64, PERIOD) / 64, 2)


def _period(task: Task, key: int, noise: Array) -> Array:
    start = key * 1237 % PERIOD
    return noise[start : start + min(PERIOD, math.prod(task.shapes[key]))]


def weight(task: Task, key: int) -> Array:
    """The period of a key's first value."""
    return _period(task, key, _noise(0))


def gradient(task: Task, key: int, sender: int, step: int) -> Array:
    """The period of what one device pushes. Senders are numbered through all workers."""
    period = _period(task, key, _noise(1, sender, step))
    # With one odd term no sum is zero, where a sign would be a matter of rounding.
    return period + 1 / 128 if sender == 0 else period


@functools.cache
def row_ids(task: Task, sender: int, step: int) -> Array:
    """Distinct sorted rows, drawn by Zipf's law, with the popular ones spread over the table."""
    height = task.shapes[0][0]
    waits = np.random.RandomState([2, sender, step]).exponential(size=height)
    ranks = np.argpartition(waits * np.arange(1, height + 1), task.rows)[: task.rows]
    return np.sort(ranks.astype(np.int64) * 7919 % height)


def row_gradient(task: Task, sender: int, step: int) -> Array:
    return np.resize(gradient(task, 0, sender, step), (task.rows, task.shapes[0][1]))


def _split(flat: Array, length: int) -> tuple[Array, Array]:
    whole = len(flat) - len(flat) % length
    return flat[:whole].reshape(-1, length), flat[whole:]


def fill(array: Array, period: Array) -> Array:
    """Repeat `period` through a contiguous array, and return the array."""
    repeats, tail = _split(array.reshape(-1), len(period))
    repeats[:] = period.astype(array.dtype)
    tail[:] = period[: len(tail)]
    return array


def check(task: Task, subject: str, got: Array, period: Array) -> None:
    """Raise unless all of `got` repeats `period`, to within rounding."""
    repeats, tail = _split(got.reshape(-1).astype(np.float32, copy=False), len(period))
    extremes = [repeats.min(axis=0), repeats.max(axis=0)] if len(repeats) > 1 else [repeats[0]]
    for values in filter(len, [*extremes, tail]):
        expected = period[: len(values)]
        close = abs(values - expected) <= _TOLERANCES[task.dtype] * (1 + abs(expected))
        if not close.all():
            at = close.argmin()
            raise WrongResultError(f"{subject}: expected {expected[at]}, got {values[at]}")
