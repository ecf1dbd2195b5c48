"""How a group of host arrays is cut up to travel: small keys packed, large ones in parts."""

from typing import NamedTuple

import numpy as np

from kvstore.arrays.dtypes import DType, Indices, widened
from kvstore.arrays.keys import KeySet
from kvstore.compression import Compression
from kvstore.kernels import cpu
from kvstore.kernels.sweep import Operands, Segments, Sweep
from kvstore.table import Table

# A part this large costs more to pack than to send from where it is.
_ALONE_BYTES = 256 << 10
_ALIGNMENT = 8


class _Piece(NamedTuple):
    part: int  # of the table
    row: int  # of the group
    start: int  # in the key
    size: int


class Bucket:
    """Parts of one dtype that travel end to end. Its tables of addresses have a row for each."""

    def __init__(self, table: Table, pieces: list[_Piece], offset: int) -> None:
        parts, self._rows, starts, self._sizes = np.array(pieces, np.int64).T
        self.selection = table.select(parts.tolist(), np.arange(len(pieces)))
        self.dtype = self.selection.dtype
        self.wide = widened(self.dtype)
        self.size = int(self._sizes.sum())
        self.offset = offset  # in bytes, when all buckets of the plan lie end to end, widened
        self.is_one_part = len(pieces) == 1
        self.is_compressible = Compression.applies_to(table.parts[pieces[0].part].entry.spec)
        self._skips = starts[:, None] * self.dtype.itemsize
        self._places = self._sizes.cumsum() - self._sizes
        self._packed: dict[DType, Segments] = {}

    def within(self, addresses: Indices) -> Indices:
        """Where its parts are, given where the group's keys are."""
        found: Indices = addresses.take(self._rows, axis=0) + self._skips
        return found

    def pack(self, addresses: Indices, target: int, dtype: DType) -> None:
        """Sum the columns of the group's `addresses` into a buffer of `dtype`."""
        segments = self._packed.get(dtype)
        if segments is None:
            rows, places = np.arange(len(self._sizes)), self._places * dtype.itemsize
            segments = Segments.build(dtype, self._sizes, row=rows, value=places)
            self._packed[dtype] = segments
        sources = Operands.of(self.within(addresses))
        cpu.run(Sweep(segments, sources, base=target, source_dtype=self.dtype))

    def unpacked(self, buffers: list[int], dtype: DType) -> Operands:
        """Its parts in each of some buffers of `dtype`."""
        if self.is_one_part:
            return Operands.row(buffers)
        return Operands.of(np.add.outer(self._places * dtype.itemsize, buffers))


class Plan:
    """The buckets of a set of keys. It is the same on every worker."""

    def __init__(self, table: Table, keys: KeySet, limit: int, sends_in_place: bool) -> None:
        entries = [table.entries[number] for number in keys.numbers.tolist()]

        def kind(row: int) -> tuple[str, bool, bool]:
            spec = entries[row].spec
            return spec.dtype.name, Compression.applies_to(spec), spec.nbytes >= _ALONE_BYTES

        runs: list[tuple[int, list[_Piece]]] = []
        self.offsets = np.zeros((len(keys), 1), np.int64)  # of each key, as `Bucket.offset`
        self.nbytes, previous, room = 0, None, 0
        for row in sorted(range(len(keys)), key=kind):
            if kind(row) != previous:
                previous, room = kind(row), 0
                self.nbytes += -self.nbytes % _ALIGNMENT
            self.offsets[row] = self.nbytes
            for number in entries[row].parts:
                _, start, size = table.parts[number]
                nbytes = size * widened(entries[row].spec.dtype).itemsize
                is_alone = sends_in_place and nbytes >= _ALONE_BYTES
                if is_alone or nbytes > room:
                    runs.append((self.nbytes, []))
                    room = 0 if is_alone else limit
                runs[-1][1].append(_Piece(number, row, start, size))
                self.nbytes, room = self.nbytes + nbytes, room - nbytes
        self.buckets = [Bucket(table, pieces, offset) for offset, pieces in runs]
        self.cuts_keys = any(pieces[0].start for _, pieces in runs)
