"""Checks on whole lists of arrays at compiled speed, where Python would spend microseconds each."""

import numba
import numpy as np
from numba import types

from kvstore.arrays.dtypes import Indices
from kvstore.kernels.native import pointer

# NumPy's ABI fixes these fields of an array object, as words after the object's header.
_HEADER = object.__basicsize__
_DATA, _NDIM, _DIMENSIONS, _DESCR, _FLAGS = 0, 1, 2, 5, 6
READABLE = 0x001 | 0x100  # C-contiguous and aligned
WRITABLE = READABLE | 0x400

_list_size = types.ExternalFunction("PyList_Size", types.int64(types.int64))
_list_item = types.ExternalFunction("PyList_GetItem", types.int64(types.int64, types.int64))
_grid, _line, _word = types.int64[:, ::1], types.int64[::1], types.int64


@numba.njit(types.boolean(_word, _word, _word, _word, _grid, _grid), cache=True)
def scan_arrays(
    values: int, list_type: int, array_type: int, flags: int, expected: Indices, found: Indices
) -> bool:
    """Fill `found` with the addresses of NumPy arrays, if every one is just as expected.

    `values` is the id of a list that holds an array, or a list of arrays, for each row of
    `found`. A row of `expected` is the id of a dtype, the number of dimensions, and each
    dimension. It runs with the GIL held, so nothing that it reads can move.
    """
    rows, columns = found.shape
    if _list_size(values) != rows:
        return False
    for row in range(rows):
        item = _list_item(values, row)
        nested = pointer(item + _HEADER, np.int64)[-1] == list_type
        if columns != (_list_size(item) if nested else 1):
            return False
        for column in range(columns):
            array = (_list_item(item, column) if nested else item) + _HEADER
            words, halves = pointer(array, np.int64), pointer(array, np.int32)
            if words[-1] != array_type or words[_DESCR] != expected[row, 0]:
                return False
            if halves[2 * _FLAGS] & flags != flags or halves[2 * _NDIM] != expected[row, 1]:
                return False
            for axis in range(expected[row, 1]):
                if pointer(words[_DIMENSIONS], np.int64)[axis] != expected[row, 2 + axis]:
                    return False
            found[row, column] = words[_DATA]
    return True


@numba.njit(types.boolean(_line, _line, _line, _line, _word), cache=True)
def clashes(order: Indices, starts: Indices, sizes: Indices, owners: Indices, reads: int) -> bool:
    """Whether a written range overlaps another range, other than the same one of the same owner.

    The first `reads` ranges are only read. `order` sorts the ranges by start.
    """
    reach, written_reach = 0, 0  # of all the ranges that start earlier
    position = 0
    while position < len(order):
        start, owner = starts[order[position]], owners[order[position]]
        stop, is_written, is_shared = start, False, False
        while position < len(order) and starts[order[position]] == start:
            index = order[position]
            position += 1
            if sizes[index]:
                is_shared |= stop > start and owners[index] != owner
                is_written |= index >= reads
                stop, owner = max(stop, start + sizes[index]), owners[index]
        if stop > start and (
            start < written_reach or (is_written and (is_shared or start < reach))
        ):
            return True
        reach = max(reach, stop)
        if is_written:
            written_reach = max(written_reach, stop)
    return False


@numba.njit(_word(_line, _line), cache=True)
def common_count(counts: Indices, positions: Indices) -> int:
    """The count that all `positions` have, or -1 if they differ."""
    for position in positions:
        if counts[position] != counts[positions[0]]:
            return -1
    return int(counts[positions[0]])


@numba.njit(_word(_line, _line), cache=True)
def count_up(counts: Indices, positions: Indices) -> int:
    """Add one to the count at each of `positions`, and return the largest of them."""
    largest = 0
    for position in positions:
        counts[position] += 1
        largest = max(largest, counts[position])
    return largest
