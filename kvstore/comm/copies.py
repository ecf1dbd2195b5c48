"""The communicator that needs no library: ranks read one another's memory, by a schedule.

Where one GPU cannot read another, the sender first copies to pinned host memory.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from kvstore.arrays import cuda
from kvstore.arrays.dtypes import DType
from kvstore.comm.communicator import Rank, Span
from kvstore.comm.schedules import Operation, schedule
from kvstore.kernels.sweep import Operands, Segments, Sweep
from kvstore.recent import Recent

_PEER_ACCESS_ALREADY_ENABLED = 704

# For each rank, dtype and (target address, size): the addresses to sum, by the rank they are from.
_Sums: TypeAlias = dict[tuple[int, DType], dict[tuple[int, int], dict[int, int]]]


class _Step(NamedTuple):
    stagings: list[tuple[Rank, Sweep]]
    pairs: list[tuple[Rank, Rank]]  # (sender, reader)
    sweeps: list[tuple[Rank, Sweep]]


class Copies:
    takes_any_memory = False

    def __init__(self, ranks: Sequence[Rank], strategy: str, arity: int = 2) -> None:
        self._ranks = ranks
        self._strategy = strategy
        self._arity = arity
        # Asked only of pairs that the schedule uses: a GPU can map few peers.
        self._can_read = cache(enable_reading)
        self._needs_staging = not all(
            _could_read(reader.device, sender.device) for reader in ranks for sender in ranks
        )
        self._plans: Recent[object, list[_Step]] = Recent()

    def run(self, operation: Operation, spans: Sequence[Span]) -> None:
        steps = self._steps(operation, tuple(spans))
        for stagings, pairs, sweeps in steps:
            for rank, sweep in stagings:
                rank.run(sweep)
            _order(pairs)
            for rank, sweep in sweeps:
                rank.run(sweep)
        # A sender may reuse its buffer only after its readers have finished.
        _order({(reader, sender): None for step in steps for sender, reader in step.pairs})

    def _steps(self, operation: Operation, spans: tuple[Span, ...]) -> list[_Step]:
        stages: tuple[int, ...] = ()
        if self._needs_staging:
            nbytes = sum(map(_padded_bytes, spans))
            stages = tuple([rank.scratch("stage", nbytes, pinned=True) for rank in self._ranks])
        name = operation, spans, stages
        steps = self._plans.get(name)
        if steps is None:
            steps = self._plan(operation, spans, stages)
            if steps is None:  # a GPU has mapped as many peers as it can
                self._needs_staging = True
                return self._steps(operation, spans)
            self._plans.put(name, steps)
        return steps

    def _plan(
        self, operation: Operation, spans: Sequence[Span], stages: Sequence[int]
    ) -> list[_Step] | None:
        ranks = self._ranks
        steps: dict[int, tuple[_Sums, dict[tuple[Rank, Rank], None], _Sums]] = defaultdict(
            lambda: (defaultdict(dict), {}, defaultdict(dict))
        )
        place = 0  # of the span, in each staging buffer
        for span in spans:
            plan = schedule(operation, self._strategy, len(ranks), span.root, self._arity)
            for number, transfers in enumerate(plan.steps):
                stagings, pairs, sums = steps[number]
                for source, target, chunk, adds in transfers:
                    extent = plan.extent(chunk, span.size)
                    if not extent:
                        continue
                    skip, size = extent.start * span.dtype.itemsize, len(extent)
                    sent, own = span.targets[source] + skip, span.targets[target] + skip
                    if not self._can_read(ranks[target].device, ranks[source].device):
                        if not stages:
                            return None
                        staged = stages[source] + place + skip
                        stagings[source, span.dtype][staged, size] = {source: sent}
                        sent = staged
                    terms = {target: own} if adds else {}
                    sums[target, span.dtype].setdefault((own, size), terms)[source] = sent
                    pairs[ranks[source], ranks[target]] = None
            place += _padded_bytes(span)
        return [
            _Step(self._sweeps(stagings), list(pairs), self._sweeps(sums))
            for stagings, pairs, sums in steps.values()
        ]

    def _sweeps(self, sums: _Sums) -> list[tuple[Rank, Sweep]]:
        return [(self._ranks[rank], _sweep(dtype, rows)) for (rank, dtype), rows in sums.items()]


def _sweep(dtype: DType, rows: Mapping[tuple[int, int], Mapping[int, int]]) -> Sweep:
    targets, sizes = zip(*rows, strict=True)
    starts = np.cumsum([0, *map(len, rows.values())], dtype=np.int64)
    sources = [terms[rank] for terms in rows.values() for rank in sorted(terms)]
    segments = Segments.build(dtype, sizes, row=np.arange(len(rows)), value=targets)
    return Sweep(segments, Operands(starts, np.array(sources, np.int64)))


def _order(pairs: Iterable[tuple[Rank, Rank]]) -> None:
    """Put each pair's second rank after what its first has been given so far."""
    events = {first: first.mark() for first in dict.fromkeys(first for first, _ in pairs)}
    for first, second in pairs:
        second.wait_for(events[first])


def _padded_bytes(span: Span) -> int:
    return -(-span.size * span.dtype.itemsize // 128) * 128


def _could_read(reader: int, sender: int) -> bool:
    return reader == sender or bool(cuda.cupy().cuda.runtime.deviceCanAccessPeer(reader, sender))


def enable_reading(reader: int, sender: int) -> bool:
    """Let one device's kernels read another's memory, if they can."""
    if reader == sender or not _could_read(reader, sender):
        return reader == sender
    api = cuda.cupy().cuda
    try:
        with api.Device(reader):
            api.runtime.deviceEnablePeerAccess(sender)
    except api.runtime.CUDARuntimeError as error:
        return bool(error.status == _PEER_ACCESS_ALREADY_ENABLED)
    return True
