"""Allocates many arrays at once."""

from collections.abc import Sequence
from itertools import accumulate

from kvstore.arrays.dtypes import DType
from kvstore.arrays.intake import Array, address_of
from kvstore.kernels.native import LINE_BYTES
from kvstore.kernels.sweep import Backend

_SLAB_BYTES = 4 << 20  # from this size on, NumPy asks for huge pages


def zeros(backend: Backend, sizes: Sequence[tuple[int, DType]]) -> list[tuple[Array, int]]:
    """Flat arrays with their addresses. Small ones of one dtype share an allocation."""
    slabs: dict[object, list[int]] = {}
    for position, (size, dtype) in enumerate(sizes):
        is_small = size * dtype.itemsize < _SLAB_BYTES
        slabs.setdefault(dtype if is_small else (position,), []).append(position)
    placed: list[tuple[Array, int]] = [(None, 0)] * len(sizes)
    for members in slabs.values():
        dtype = sizes[members[0]][1]
        unit, counts = LINE_BYTES // dtype.itemsize, [sizes[position][0] for position in members]
        starts = [0, *accumulate(count + -count % unit for count in counts[:-1])]
        slab = backend.zeros((starts[-1] + counts[-1],), dtype)
        base = address_of(slab)
        for position, start, count in zip(members, starts, counts, strict=True):
            placed[position] = slab[start : start + count], base + start * dtype.itemsize
    return placed
