"""Lays out the rows of a sparse call as the segments of a sweep."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvstore.arrays.dtypes import Indices
from kvstore.arrays.intake import address_of
from kvstore.arrays.sparse import RowGroup, distinct
from kvstore.kernels.sweep import Operands


class SummedRows(NamedTuple):
    """Sorted, distinct row ids. Row i of `sources` holds the rows that add up to `ids[i]`."""

    ids: Indices
    sources: Operands


def summed_rows(pieces: Sequence[tuple[Indices, int]], row_bytes: int) -> SummedRows:
    """Match up pieces, each ids and the address of their rows. Sums keep the pieces' order."""
    ids = np.concatenate([ids for ids, _ in pieces])
    addresses = np.concatenate([at + row_bytes * np.arange(len(ids)) for ids, at in pieces])
    if not (ids[1:] >= ids[:-1]).all():
        bits = len(ids).bit_length()
        if int(ids.max()).bit_length() + bits < 64:
            # Several times faster than a stable argsort, and the same order.
            order = np.sort(ids << bits | np.arange(len(ids))) & (1 << bits) - 1
        else:
            order = np.argsort(ids, kind="stable")
        ids, addresses = ids[order], addresses[order]
    ids, starts = distinct(ids)
    return SummedRows(ids, Operands(starts, addresses))


def summed_pieces(rows: RowGroup) -> SummedRows:
    pieces = [(piece.ids, address_of(piece.data)) for piece in rows.pieces]
    return summed_rows(pieces, rows.spec.row_size * rows.spec.dtype.itemsize)


class RowSpans(NamedTuple):
    """What lies within a flat range of a key, for some of a list of rows."""

    rows: slice  # which of the list
    starts: Indices  # position in the key of each one's first element in range
    sizes: Indices
    skipped: int  # elements of the first row that come before the range

    @property
    def size(self) -> int:
        return int(self.sizes.sum())


def row_spans(ids: Indices, row_size: int, start: int, stop: int) -> RowSpans:
    """The rows among sorted, distinct `ids` that meet the range. Only the end rows can be cut."""
    bounds = [start // row_size, -(-stop // row_size)] if start < stop else [0, 0]
    first, last = np.searchsorted(ids, bounds).tolist()
    starts, sizes = ids[first:last] * row_size, np.full(last - first, row_size, np.int64)
    skipped = 0
    if first < last:
        skipped = max(0, start - int(starts[0]))
        sizes[-1] = min(row_size, stop - starts[-1])
        starts[0] += skipped
        sizes[0] -= skipped
    return RowSpans(slice(first, last), starts, sizes, skipped)
