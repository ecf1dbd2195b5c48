"""The host's backend: runs sweeps with numba, on several threads when they are large."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays.dtypes import DType, HostArray, Indices, widened
from kvstore.arrays.intake import address_of
from kvstore.kernels.cpu_formula import compiled
from kvstore.kernels.cpu_sweep import MASTER, STREAM, kernel
from kvstore.kernels.native import LINE_BYTES
from kvstore.kernels.sweep import SIZE, Sweep
from kvstore.kernels.trace import Rule

_THREAD_BYTES = 2 << 20  # less work than this does not repay waking a thread
_STREAM_BYTES = 8 << 20
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_MAX_THREADS = min(_CORES, 8)  # memory is saturated well before a large host runs out of cores

_NO_INDICES = np.empty(0, np.int64)
_NO_GRID = np.empty((0, 0))


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "kvstore-sweep")


os.register_at_fork(after_in_child=_pool.cache_clear)


def zeros(shape: tuple[int, ...], dtype: DType) -> HostArray:
    """A new array that starts on a cache line. Untouched pages cost no memory."""
    nbytes = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(nbytes + LINE_BYTES, np.uint8)
    start = -address_of(memory) % LINE_BYTES
    return memory[start : start + nbytes].view(dtype).reshape(shape)


def active() -> AbstractContextManager[None]:
    return nullcontext()


def write(target: HostArray, source: HostArray) -> None:
    target[...] = source


def read(source: HostArray) -> HostArray:
    return source


def run(sweep: Sweep, stream: bool = False) -> None:
    """Do a sweep. `stream` says that it is a piece of one too large for the cache."""
    _run(sweep, _NO_GRID, stream)


def measure(sweep: Sweep) -> NDArray[np.float64]:
    assert sweep.rules is not None
    width = max(len(rule.program.squared) for rule in sweep.rules.rules)
    sums = np.zeros((sweep.segments.table.shape[1], width))
    _run(sweep, sums, False)
    return sums


@lru_cache(maxsize=64)
def _link(rules: tuple[Rule, ...], dtype: DType) -> tuple[Indices, NDArray[np.float64]]:
    functions = [compiled(rule.program, widened(dtype)).address for rule in rules]
    width = max(len(rule.scalars) for rule in rules)
    scalars = [rule.scalars + (0.0,) * (width - len(rule.scalars)) for rule in rules]
    return np.array(functions, np.int64), np.array(scalars, np.float64)


def _run(sweep: Sweep, sums: NDArray[np.float64], stream: bool) -> None:
    (table, dtype, nbytes), sources, outs, divisor, rules, base, source_dtype = sweep
    options = STREAM if stream or nbytes >= _STREAM_BYTES else 0
    functions, scalars, choice = _NO_INDICES, _NO_GRID, _NO_INDICES
    if rules is not None:
        functions, scalars = _link(rules.rules, dtype)
        options |= MASTER if rules.master else 0
        if rules.choice is not None:
            choice = rules.choice
    function = kernel(dtype, dtype if source_dtype is None else source_dtype)
    rest = (base, *sources, *outs, divisor, functions, scalars, choice, sums, options)
    if nbytes < 2 * _THREAD_BYTES or _MAX_THREADS == 1:
        function(table, 0, table.shape[1], *rest)
    else:
        _run_threaded(function, table, min(_MAX_THREADS, nbytes // _THREAD_BYTES), rest)


def _run_threaded(function: Any, table: Indices, threads: int, rest: tuple[Any, ...]) -> None:
    ends = np.cumsum(table[SIZE])
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, threads) // threads, "right").tolist()
    mine, *others = pairwise([0, *cuts, len(ends)])
    futures = []
    try:
        for share in others:
            try:
                futures.append(_pool().submit(function, table, *share, *rest))
            except RuntimeError:  # pools stop before atexit handlers run
                function(table, *share, *rest)
        function(table, *mine, *rest)
    finally:
        wait(futures)  # even on Ctrl-C: the threads are writing to the caller's arrays
