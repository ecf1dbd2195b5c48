"""Collectives over many arrays at once: pack them, let a communicator move them, unpack them."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from kvstore.arrays.dtypes import DType, Indices, widened
from kvstore.comm.communicator import Communicator, Rank, Span
from kvstore.kernels.sweep import NOTHING, ROW, SIZE, VALUE, Operands, Segments, Sweep

ALIGNMENT = 128
# An array this large costs more to pack than to give a collective of its own.
DIRECT_BYTES = 8 << 20


class Run(NamedTuple):
    """What is fixed about one row of a call: a flat array of which each column has a copy."""

    dtype: DType
    size: int
    root: int  # the rank that gets its sum, or has its value


class _Bucket(NamedTuple):
    """A run that goes alone from the caller's memory, or several that are packed together."""

    dtype: DType
    size: int
    root: int
    offset: int
    row: int | None  # of one that goes alone


class _Packing:
    """Where runs lie in each rank's scratch. Sums are widened there; values are not."""

    def __init__(self, runs: Sequence[Run], widens: bool, allows_direct: bool) -> None:
        def kind(row: int) -> tuple[int, str, int]:
            dtype, size, root = runs[row]
            is_direct = allows_direct and size * dtype.itemsize >= DIRECT_BYTES
            is_direct &= not widens or dtype == widened(dtype)
            return row if is_direct else -1, dtype.name, root

        self.offsets = np.zeros(len(runs), np.int64)
        self.buckets: list[_Bucket] = []
        self.nbytes = 0
        packed: list[int] = []
        rows = [row for row, run in enumerate(runs) if run.size]
        for (alone, _, root), members in groupby(sorted(rows, key=kind), kind):
            start = self.nbytes
            for row in members:
                dtype = widened(runs[row].dtype) if widens else runs[row].dtype
                self.offsets[row] = self.nbytes + -self.nbytes % ALIGNMENT
                self.nbytes = int(self.offsets[row]) + runs[row].size * dtype.itemsize
                packed += [row] * (alone < 0)
            size = (self.nbytes - start) // dtype.itemsize
            self.buckets.append(_Bucket(dtype, size, root, start, None if alone < 0 else alone))
            self.nbytes += -self.nbytes % ALIGNMENT
        self.packed = _by_dtype(runs, packed)
        self.direct = _by_dtype(runs, sorted(set(rows) - set(packed)))
        self.packed_by_root = _by_root(runs, packed)


class Layout:
    """A list of runs, planned once for a team."""

    def __init__(self, runs: Sequence[Run], allows_direct: bool) -> None:
        self.roots = np.array([run.root for run in runs], np.int64)
        self.sums = _Packing(runs, True, allows_direct)
        self.values = _Packing(runs, False, allows_direct)
        self.whole = _by_dtype(runs, range(len(runs)))
        self.by_root = _by_root(runs, range(len(runs)))


def _by_dtype(runs: Sequence[Run], rows: Sequence[int]) -> list[Segments]:
    groups: dict[DType, list[int]] = {}
    for row in rows:
        groups.setdefault(runs[row].dtype, []).append(row)
    return [
        Segments.build(dtype, [runs[row].size for row in members], row=members)
        for dtype, members in groups.items()
    ]


def _by_root(runs: Sequence[Run], rows: Sequence[int]) -> dict[int, list[Segments]]:
    roots = sorted({runs[row].root for row in rows})
    return {root: _by_dtype(runs, [r for r in rows if runs[r].root == root]) for root in roots}


class Team:
    """The ranks that a call's columns are on. It only queues work; its owner waits for it.

    `columns` lists each rank's columns. One rank needs no `communicator`. Tables of addresses
    have a row for each run of a layout, and a column for each of the call's.
    """

    def __init__(
        self,
        ranks: Sequence[Rank],
        columns: Sequence[list[int]],
        communicator: Communicator | None,
    ) -> None:
        self.ranks = ranks
        self.columns = columns
        self._communicator = communicator

    def layout(self, runs: Sequence[Run]) -> Layout:
        takes_any = self._communicator is not None and self._communicator.takes_any_memory
        return Layout(runs, takes_any and all(len(own) == 1 for own in self.columns))

    def reduce(self, layout: Layout, inputs: Indices) -> Indices:
        """Sum each row. Returns where each sum is on its root, widened, until the next call."""
        packing = layout.sums
        bases = self._pack_sums(packing, inputs)
        if self._communicator is not None:
            self._communicator.run("reduce", self._spans(packing, bases, inputs, None))
        sums: Indices = np.array(bases, np.int64)[layout.roots] + packing.offsets
        return sums

    def reduce_into(
        self,
        layout: Layout,
        inputs: Indices,
        targets: Indices,
        divisor: int = 1,
        widens: bool = False,
    ) -> None:
        """Sum each row into one address on its root: in its own dtype, unless `widens`."""
        is_alone = self._communicator is None
        sums = inputs if is_alone else self.reduce(layout, inputs)[:, None]
        for root, tables in layout.by_root.items():
            _fill(self.ranks[root], tables, sums, targets[:, None], not is_alone, divisor, widens)

    def broadcast(self, layout: Layout, values: Indices, outs: Indices) -> None:
        """Copy each of `values`, an address on its root, to its row of `outs`."""
        if self._communicator is None:
            _fill(self.ranks[0], layout.whole, values[:, None], outs)
            return
        packing = layout.values
        bases = [rank.scratch("packed", packing.nbytes) for rank in self.ranks]
        for root, tables in packing.packed_by_root.items():
            places = (bases[root] + packing.offsets)[:, None]
            _fill(self.ranks[root], tables, values[:, None], places)
        sources = np.zeros_like(outs)
        sources[np.arange(len(values)), [self.columns[root][0] for root in layout.roots]] = values
        self._communicator.run("broadcast", self._spans(packing, bases, sources, outs))
        for rank, base, own in zip(self.ranks, bases, self.columns, strict=True):
            _fill(rank, packing.packed, (base + packing.offsets)[:, None], outs[:, own])

    def all_reduce(self, layout: Layout, inputs: Indices, outs: Indices, divisor: int = 1) -> None:
        """Sum each row of `inputs` into every column of `outs`, which may be `inputs`."""
        if self._communicator is None:
            _fill(self.ranks[0], layout.whole, inputs, outs, divisor=divisor)
            return
        packing = layout.sums
        bases = self._pack_sums(packing, inputs)
        self._communicator.run("all_reduce", self._spans(packing, bases, inputs, outs))
        for rank, base, own in zip(self.ranks, bases, self.columns, strict=True):
            sums, mine = (base + packing.offsets)[:, None], outs[:, own]
            _fill(rank, packing.packed, sums, mine, True, divisor)
            if divisor != 1:
                _fill(rank, packing.direct, mine, mine, divisor=divisor)

    def _pack_sums(self, packing: _Packing, inputs: Indices) -> list[int]:
        bases = [rank.scratch("packed", packing.nbytes) for rank in self.ranks]
        for rank, base, own in zip(self.ranks, bases, self.columns, strict=True):
            for segments in packing.packed:
                places = _placed(segments, base + packing.offsets, widened(segments.dtype))
                rank.run(Sweep(places, Operands.of(inputs[:, own]), source_dtype=segments.dtype))
        return bases

    def _spans(
        self, packing: _Packing, bases: list[int], sources: Indices, targets: Indices | None
    ) -> list[Span]:
        """With no `targets`, all results go to scratch."""
        spans, firsts = [], [own[0] for own in self.columns]
        for dtype, size, root, offset, row in packing.buckets:
            read = written = tuple([base + offset for base in bases])
            if row is not None:
                read = tuple(sources[row, firsts].tolist())
                written = written if targets is None else tuple(targets[row, firsts].tolist())
            spans.append(Span(dtype, size, root, read, written))
        return spans


def _placed(segments: Segments, addresses: Indices, dtype: DType) -> Segments:
    table = segments.table.copy()
    table[VALUE] = addresses[table[ROW]]
    return Segments(table, dtype, int(table[SIZE].sum()) * dtype.itemsize)


def _fill(
    rank: Rank,
    tables: Sequence[Segments],
    sources: Indices,
    targets: Indices,
    sources_are_wide: bool = False,
    divisor: int = 1,
    targets_are_wide: bool = False,
) -> None:
    """Sum rows of `sources` into every column of `targets`, with one sweep for each dtype."""
    outs = Operands.of(targets[:, 1:]) if targets.shape[1] > 1 else NOTHING
    for segments in tables:
        dtype = segments.dtype
        places = _placed(segments, targets[:, 0], widened(dtype) if targets_are_wide else dtype)
        source_dtype = widened(dtype) if sources_are_wide else dtype
        rank.run(Sweep(places, Operands.of(sources), outs, divisor, source_dtype=source_dtype))
