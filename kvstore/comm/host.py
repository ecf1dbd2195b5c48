"""Teams for host arrays. Sweeps run at once, on the CPU backend's threads."""

from typing import Any

import numpy as np

from kvstore.arrays.dtypes import BY_NAME, HostArray
from kvstore.arrays.intake import HOST, address_of
from kvstore.comm.copies import Copies
from kvstore.comm.team import Team
from kvstore.kernels import cpu
from kvstore.kernels.sweep import OFFSET, SIZE, VALUE, Sweep

_PIECE_BYTES = 1 << 20


class HostRank:
    device = HOST

    def __init__(self) -> None:
        self._scratch: dict[str, HostArray] = {}

    def run(self, sweep: Sweep) -> None:
        """Run a sweep that has no rules, in pieces that threads can share."""
        table, dtype, nbytes = sweep.segments
        if nbytes > _PIECE_BYTES:
            step = _PIECE_BYTES // dtype.itemsize
            counts = -(-table[SIZE] // step)
            table = table.repeat(counts, axis=1)
            starts = step * (np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts))
            table[SIZE] = np.minimum(table[SIZE] - starts, step)
            table[OFFSET] += starts
            table[VALUE] += starts * dtype.itemsize
            table = np.ascontiguousarray(table)
        cpu.run(sweep._replace(segments=sweep.segments._replace(table=table)))

    def scratch(self, name: str, nbytes: int, pinned: bool = False) -> int:
        if name not in self._scratch or len(self._scratch[name]) < nbytes:
            self._scratch[name] = cpu.zeros((nbytes,), BY_NAME["uint8"])
        return address_of(self._scratch[name])

    def mark(self) -> None:
        """There is nothing to wait for."""

    def wait_for(self, event: Any) -> None:
        """There is nothing to wait for."""


def host_team(columns: int, strategy: str, arity: int = 2) -> Team:
    """A rank for each column; but centralized is one rank, which does it all in one pass."""
    if strategy == "centralized" or columns == 1:
        return Team([HostRank()], [list(range(columns))], None)
    ranks = [HostRank() for _ in range(columns)]
    return Team(ranks, [[column] for column in range(columns)], Copies(ranks, strategy, arity))
