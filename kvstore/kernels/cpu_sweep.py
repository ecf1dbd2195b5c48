"""The sweep as a numba kernel. It works a block at a time, so that only one pass leaves L1."""

from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from kvstore.arrays.dtypes import BFLOAT16, FLOAT16, DType, widened
from kvstore.kernels.native import (
    LINE_BYTES,
    call,
    fence,
    move_bytes,
    narrow,
    pointer,
    prefetch,
    stack_bytes,
    stream_line,
    variant,
    widen,
)
from kvstore.kernels.sweep import ASSIGN, OFFSET, ROW, SIZE, STATE, STRIDE, VALUE

# Bits of the kernel's `options`.
MASTER = 1  # see `Rules.master`
STREAM_OUTS = 2  # write them around the cache, which spares reading them first
STREAM_VALUE = 4  # likewise, where it is assigned

_BLOCK = 512
_BLOCK_BYTES = 8 * _BLOCK
_LOOK_AHEAD = 8  # segments

_BITS: dict[DType, Any] = {FLOAT16: np.uint16, BFLOAT16: np.int16}
_inline = numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True)


@_inline
def _convert(target: Any, element: Any, source: Any, count: int) -> None:
    for i in range(count):
        target[i] = narrow(widen(source[i]), element)


@_inline
def _add(total: Any, element: Any, left: Any, right: Any, count: int) -> None:
    for i in range(count):
        total[i] = narrow(widen(left[i]) + widen(right[i]), element)


@_inline
def _accumulate(total: Any, element: Any, source: Any, count: int) -> None:
    for i in range(count):
        total[i] = narrow(total[i] + widen(source[i]), element)


@_inline
def _copy(target: int, source: int, nbytes: int, stream: bool) -> None:
    if target == source:
        return
    head = -target % LINE_BYTES
    if not stream or nbytes < head + 4 * LINE_BYTES:
        move_bytes(target, source, nbytes)
        return
    tail = nbytes - (nbytes - head) % LINE_BYTES
    if head:
        move_bytes(target, source, head)
    for offset in range(head, tail, LINE_BYTES):
        stream_line(target + offset, source + offset)
    if tail < nbytes:
        move_bytes(target + tail, source + tail, nbytes - tail)


@_inline
def _prefetch(address: int, nbytes: int) -> None:
    for line in range(address, address + min(nbytes, 8 * LINE_BYTES), LINE_BYTES):
        prefetch(line)


@cache
def kernel(dtype: DType, source_dtype: DType) -> Any:
    """The sweep for values of `dtype`.

    `functions` and `scalars` have a row for each rule, and `choice` is empty if the first rule
    serves all segments. If `sums` has rows, the rules only measure.
    """
    Stored, Source = _BITS.get(dtype, dtype.type), _BITS.get(source_dtype, source_dtype.type)
    Wide = widened(dtype).type
    size, source_size, wide_size = dtype.itemsize, source_dtype.itemsize, widened(dtype).itemsize
    is_half, sources_are_wide = size < wide_size, source_dtype == widened(dtype)
    sources_are_stored = source_dtype == dtype

    def sweep(  # type: ignore[no-untyped-def]
        segments, first, stop, base, source_starts, sources, out_starts, outs,
        divisor, functions, scalars, choice, sums, options,
    ):  # fmt: skip
        total, widened_weight = stack_bytes(_BLOCK_BYTES), stack_bytes(_BLOCK_BYTES)
        rounded = stack_bytes(_BLOCK_BYTES)
        totals = pointer(total, Wide)
        stream, stream_value = bool(options & STREAM_OUTS), bool(options & STREAM_VALUE)
        master = bool(options & MASTER)
        for segment in range(first, stop):
            length, row = segments[SIZE, segment], segments[ROW, segment]
            offset, stride = segments[OFFSET, segment], segments[STRIDE, segment]
            source, source_stop, out, out_stop = 0, 0, 0, 0
            if len(sources):
                source, source_stop = source_starts[row], source_starts[row + 1]
            if len(outs):
                out, out_stop = out_starts[row], out_starts[row + 1]
            rule = choice[segment] if len(choice) else len(functions) - 1
            alone = source_stop == source + 1 and divisor == 1

            ahead = segment + _LOOK_AHEAD
            if length < _BLOCK and ahead < stop:  # scattered rows, which hardware cannot foresee
                _prefetch(base + segments[VALUE, ahead], length * size)
                if rule != ASSIGN:
                    _prefetch(segments[STATE, ahead], length * wide_size)
                if len(sources):
                    _prefetch(sources[source_starts[segments[ROW, ahead]]], length * source_size)

            # A plain copy needs no scratch space, so it takes larger blocks.
            only_copies = source == source_stop or (alone and rule == ASSIGN and sources_are_stored)
            block = 16 * _BLOCK if only_copies else _BLOCK
            for start in range(0, length, block):
                count = min(block, length - start)
                value = base + segments[VALUE, segment] + start * size
                result = value
                if source < source_stop:
                    skip = (offset + start) * source_size
                    summed = sources[source] + skip
                    if not only_copies and not (alone and sources_are_wide):
                        left = pointer(summed, Source)
                        if source_stop == source + 1:
                            _convert(totals, Wide, left, count)
                        else:
                            right = pointer(sources[source + 1] + skip, Source)
                            _add(totals, Wide, left, right, count)
                        for other in range(source + 2, source_stop):
                            _accumulate(totals, Wide, pointer(sources[other] + skip, Source), count)
                        if divisor != 1:
                            for i in range(count):
                                totals[i] = totals[i] / Wide(divisor)
                        summed = total

                    if rule == ASSIGN:
                        if len(sums):
                            break
                        result = summed
                        if is_half and not only_copies:
                            _convert(pointer(rounded, Stored), Stored, pointer(summed, Wide), count)
                            result = rounded
                        _copy(value, result, count * size, stream_value)
                    else:
                        weight, state = value, segments[STATE, segment] + start * wide_size
                        if is_half and master:
                            weight, state = state, state + stride
                        elif is_half:
                            weight = widened_weight
                            _convert(pointer(weight, Wide), Wide, pointer(value, Stored), count)
                        numbers = np.int64(scalars.ctypes.data) + rule * scalars.strides[0]
                        squares = np.int64(sums.ctypes.data) + segment * sums.strides[0]
                        arguments = (count, summed, weight, state, stride, numbers, squares)
                        call(functions[rule], arguments)
                        if is_half and not len(sums):
                            _convert(pointer(value, Stored), Stored, pointer(weight, Wide), count)
                for target in range(out, out_stop):
                    _copy(outs[target] + (offset + start) * size, result, count * size, stream)
        if stream or stream_value:
            fence()

    line, number, grid = types.int64[::1], types.int64, types.float64[:, ::1]
    signature = types.void(
        types.int64[:, ::1], number, number, number, line, line, line, line,
        number, line, grid, line, grid, number,
    )  # fmt: skip
    compiler = numba.njit(signature, nogil=True, cache=True, error_model="numpy")
    return compiler(variant(sweep, f"sweep_{dtype}_from_{source_dtype}")).get_overload(signature)
