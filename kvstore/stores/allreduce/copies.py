"""What workers copy to one another without adding: sparse rows, and rank 0's arrays."""

from collections.abc import Callable, Iterable

import numpy as np

from kvstore.arrays.dtypes import HostArray
from kvstore.arrays.sparse import RowGroup, Rows
from kvstore.comm.across import run_schedule
from kvstore.comm.peers import Bytes, Peers

_BLOCK_BYTES = 4 << 20


def gather_rows(peers: Peers, rows: RowGroup, pieces_by_rank: Iterable[int]) -> RowGroup:
    """All workers' pieces of one sparse push, in rank order. `rows` is on the host."""
    spec, counts = rows.spec, np.array([len(piece.ids) for piece in rows.pieces], np.int64)
    arrays = [counts, *(p.ids for p in rows.pieces), *(p.data for p in rows.pieces)]
    messages = peers.gather(np.concatenate([_as_bytes(array) for array in arrays]))
    pieces: list[Rows] = []
    for number, message in zip(pieces_by_rank, messages, strict=True):
        ends = np.frombuffer(message, np.int64, number).cumsum()
        ids = np.frombuffer(message, np.int64, ends[-1], ends.nbytes)
        data = message[ends.nbytes + ids.nbytes :].view(spec.dtype)
        data = data.reshape(len(ids), *spec.shape[1:])
        pieces += map(Rows, np.split(ids, ends[:-1]), np.split(data, ends[:-1]))
    return RowGroup(spec, rows.number, pieces, {})


class Broadcast:
    """A stream of `nbytes` from rank 0 to all. Arrays of any size travel in full blocks."""

    def __init__(self, peers: Peers, strategy: str, nbytes: int) -> None:
        self._peers, self._strategy, self._left = peers, strategy, nbytes
        self._block = self._rest = np.empty(0, np.uint8)

    def write(self, array: HostArray) -> None:
        """On rank 0."""
        self._move(array, np.copyto)

    def read_into(self, array: HostArray) -> None:
        """On the others."""
        self._move(array, lambda block, piece: np.copyto(piece, block))

    def _move(self, array: HostArray, copy: Callable[[Bytes, Bytes], None]) -> None:
        data, is_root = _as_bytes(array), self._peers.rank == 0
        while len(data):
            if not len(self._rest):
                self._block, _ = self._peers.scratch("broadcast", min(self._left, _BLOCK_BYTES))
                self._rest, self._left = self._block, self._left - len(self._block)
                if not is_root:
                    run_schedule(self._peers, "broadcast", self._strategy, self._block)
            count = min(len(data), len(self._rest))
            copy(self._rest[:count], data[:count])
            data, self._rest = data[count:], self._rest[count:]
            if is_root and not len(self._rest):
                run_schedule(self._peers, "broadcast", self._strategy, self._block)


def _as_bytes(array: HostArray) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
