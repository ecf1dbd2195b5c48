"""The host's backend: runs sweeps with numba, on several threads when they are large."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, lru_cache
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays.dtypes import DType, HostArray, Indices, widened
from kvstore.arrays.intake import address_of
from kvstore.kernels.cpu_formula import compiled
from kvstore.kernels.cpu_sweep import MASTER, STREAM_OUTS, STREAM_VALUE, kernel
from kvstore.kernels.native import LINE_BYTES
from kvstore.kernels.sweep import SIZE, Operands, Sweep
from kvstore.kernels.trace import Rule

_SMALL_BYTES = 256 << 10  # a sweep of less stays in the cache and on one thread, come what may
_THREAD_BYTES = 2 << 20  # less work than this does not repay waking a thread
_SHARES_PER_THREAD = 8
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
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.zeros(nbytes + LINE_BYTES, np.uint8)
    start = -address_of(memory) % LINE_BYTES
    return memory[start : start + nbytes].view(dtype).reshape(shape)


def active() -> AbstractContextManager[None]:
    return nullcontext()


def write(target: HostArray, source: HostArray) -> None:
    target[...] = source


def read(source: HostArray) -> HostArray:
    return source


def measure(sweep: Sweep) -> NDArray[np.float64]:
    assert sweep.rules is not None
    width = max(len(rule.program.squared) for rule in sweep.rules.rules)
    sums = np.zeros((sweep.segments.table.shape[1], width))
    run(sweep, sums=sums)
    return sums


@lru_cache(maxsize=64)
def _link(rules: tuple[Rule, ...], dtype: DType) -> tuple[Indices, NDArray[np.float64]]:
    wide = widened(dtype)
    functions = [compiled(rule.program, wide).address for rule in rules]
    columns = zip_longest(*[rule.scalars for rule in rules], fillvalue=0.0)
    scalars = np.array(list(zip(*columns, strict=True)), np.float64, ndmin=2)
    return np.array(functions, np.int64), scalars


def run(sweep: Sweep, stream: bool = False, sums: NDArray[np.float64] = _NO_GRID) -> None:
    """Do a sweep. `stream` says that its outs are a piece of more than the cache holds."""
    (table, dtype, nbytes), sources, outs, divisor, rules, base, source_dtype = sweep
    options, threads = STREAM_OUTS if stream else 0, 1
    if nbytes >= _SMALL_BYTES:
        readers = _width(outs)
        if nbytes * readers >= _STREAM_BYTES:
            options |= STREAM_OUTS
        if readers or nbytes >= _STREAM_BYTES:  # whoever wants the value soon gets it in an out
            options |= STREAM_VALUE
        work = nbytes * max(1, _width(sources), readers)
        threads = min(_MAX_THREADS, work // _THREAD_BYTES, table.shape[1])
    functions, scalars, choice = _NO_INDICES, _NO_GRID, _NO_INDICES
    if rules is not None:
        functions, scalars = _link(rules.rules, dtype)
        options |= MASTER if rules.master else 0
        if rules.choice is not None:
            choice = rules.choice
    function = kernel(dtype, dtype if source_dtype is None else source_dtype)
    rest = (base, *sources, *outs, divisor, functions, scalars, choice, sums, options)
    if threads < 2:
        function(table, 0, table.shape[1], *rest)
    else:
        _run_threaded(function, table, threads, rest)


def _width(operands: Operands) -> int:
    """The usual number of addresses in a row."""
    return len(operands.addresses) // max(1, len(operands.starts) - 1)


def _run_threaded(function: Any, table: Indices, threads: int, rest: tuple[Any, ...]) -> None:
    """Each thread takes the next share when it is free, so a busy core holds up little."""
    ends, count = table[SIZE].cumsum(), min(_SHARES_PER_THREAD * threads, table.shape[1])
    middles, total = ends - table[SIZE] // 2, ends.item(-1)
    cuts = middles.searchsorted([total * n // count for n in range(1, count)]).tolist()
    shares = pairwise([0, *cuts, len(ends)])

    def work() -> None:
        for first, stop in shares:
            function(table, first, stop, *rest)

    futures = []
    try:
        with suppress(RuntimeError):  # pools stop before atexit handlers run
            for _ in range(threads - 1):
                futures.append(_pool().submit(work))
        work()
    finally:
        work()  # even Ctrl-C leaves no sweep half done, nor a thread in the caller's arrays
        for future in futures:
            if not future.cancel():
                future.result()
