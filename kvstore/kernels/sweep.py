"""A sweep: the one pass over memory that sums, updates and copies out.

A sweep is a table of *segments*, each a run of elements. For every element of a segment:

1. Its sources are summed in order, in float32 for the half types, and divided by `divisor`.
2. The segment's rule updates the value and its state from that sum. With no rule the sum
   replaces the value; with no sources the value is left alone.
3. The value is copied to each of its outs.

Summing devices, packing and unpacking a frame, a sparse update and a pull are all sweeps.
An out may be one of the same segment's sources; nothing else may overlap.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvstore.arrays.dtypes import DType, Indices
from kvstore.kernels.trace import Rule

# The lines of a segment table, which has one column for each segment.
SIZE = 0  # number of elements
ROW = 1  # which row of the sources and outs belongs to the segment
OFFSET = 2  # elements to skip in each of those
VALUE = 3  # address of the value, less the sweep's `base`
STATE = 4  # address of the first state array
STRIDE = 5  # bytes from one state array to the next

ASSIGN = -1  # in `Rules.choice`: no rule for this segment


class Operands(NamedTuple):
    """Rows of addresses. Row r is `addresses[starts[r]:starts[r + 1]]`."""

    starts: Indices
    addresses: Indices

    @classmethod
    def of(cls, table: Indices) -> "Operands":
        """The rows of a two-dimensional table."""
        return cls(_even_starts(*table.shape), table.ravel())

    @classmethod
    def row(cls, addresses: Sequence[int]) -> "Operands":
        """A single row."""
        return cls(_even_starts(1, len(addresses)), np.array(addresses, np.int64))


@lru_cache(maxsize=1024)
def _even_starts(rows: int, columns: int) -> Indices:
    return np.arange(rows + 1, dtype=np.int64) * columns


NOTHING = Operands.row(())


class Rules(NamedTuple):
    """The rules of a sweep."""

    rules: tuple[Rule, ...]
    choice: Indices | None = None  # each segment's rule, or ASSIGN; None: the first for all
    master: bool = False  # the first state array is a float32 weight, rounded into the value


class Segments(NamedTuple):
    """A segment table, with what is the same for all of it."""

    table: Indices
    dtype: DType  # of values and outs
    nbytes: int  # of all its values

    @classmethod
    def build(
        cls,
        dtype: DType,
        size: ArrayLike,
        *,
        row: ArrayLike = 0,
        offset: ArrayLike = 0,
        value: ArrayLike = 0,
        state: ArrayLike = 0,
        stride: ArrayLike = 0,
    ) -> "Segments":
        """A table with a segment for each entry of `size`. A lone number serves all segments."""
        table = np.empty((6, np.size(size)), np.int64)
        for line, entries in enumerate((size, row, offset, value, state, stride)):
            table[line] = entries
        return cls(table, dtype, int(table[SIZE].sum()) * dtype.itemsize)


class Sweep(NamedTuple):
    segments: Segments
    sources: Operands = NOTHING
    outs: Operands = NOTHING
    divisor: int = 1
    rules: Rules | None = None
    base: int = 0
    source_dtype: DType | None = None  # where it is not that of the values


class Backend(Protocol):
    """The memory of one device, and the means to sweep it."""

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """A new array."""

    def active(self) -> AbstractContextManager[Any]:
        """A block whose array operations run on this device, in order with its sweeps."""

    def write(self, target: Any, source: NDArray[Any]) -> None:
        """Copy a host array into a packed array of the same size and type."""

    def read(self, source: Any) -> NDArray[Any]:
        """A packed array's contents on the host; on the host, the array itself."""

    def run(self, sweep: Sweep) -> None:
        """Do a sweep, in order with this backend's other work."""

    def measure(self, sweep: Sweep) -> NDArray[np.float64]:
        """Run measuring rules, changing nothing: each segment's sums of squares, one row each."""
