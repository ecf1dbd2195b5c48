"""Compression residuals, between the workers that hold them and the leader's file.

Senders are numbered across the job, by rank and then by device. Every stream of messages is sent
and received to its end even if the file fails, or the workers would fall out of step.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kvstore.arrays.dtypes import FLOAT32, HostArray
from kvstore.arrays.intake import Array
from kvstore.arrays.keys import Directory, Key, KeySpec
from kvstore.checkpoint.contents import residual_of
from kvstore.checkpoint.team import MESSAGE_BYTES, Team
from kvstore.checkpoint.tensors import Batch, TensorFile
from kvstore.compression import RESIDUAL, Sender
from kvstore.errors import CheckpointError

_PIECE = MESSAGE_BYTES // FLOAT32.itemsize


def owed_keys(sender: Sender) -> list[Key]:
    """The keys that have a residual. One that has only had sparse pushes has none."""
    return [entry.spec.key for entry in sender.table.entries if entry.state is not None]


class Gathering:
    """One save's residuals. `owed` has, for each worker, `owed_keys` of each of its senders."""

    def __init__(
        self,
        team: Team,
        directory: Directory,
        senders: Sequence[Sender],
        owed: Sequence[Sequence[Sequence[Key]]],
    ) -> None:
        self._team = team
        self._directory = directory
        self._senders = senders
        self._owed = owed
        self._incoming = self._receive()

    def batch(self) -> Batch:
        """For the leader to write."""
        senders = enumerate(keys for worker in self._owed for keys in worker)
        tensors = [residual_of(self._directory[key], n) for n, keys in senders for key in keys]
        return Batch(tensors, self._all())

    def finish(self) -> None:
        """Send this worker's residuals; or on the leader, take any that were not written."""
        if self._team.leads:
            for _ in self._incoming:
                pass
        else:
            for piece in self._own():
                self._team.send(self._team.leader, piece.tobytes())

    def _all(self) -> Iterator[HostArray]:
        yield from self._own()
        for piece in self._incoming:  # noqa: UP028 (`yield from` would close it on a failure)
            yield piece

    def _own(self) -> Iterator[HostArray]:
        for sender in self._senders:
            for key in owed_keys(sender):
                for piece in _pieces(sender, self._directory, key):
                    yield sender.table.backend.read(piece)

    def _receive(self) -> Iterator[HostArray]:
        for rank, worker in zip(self._team.ranks[1:], self._owed[1:], strict=True):
            for key in (key for keys in worker for key in keys):
                for _ in _sizes(self._directory[key]):
                    yield np.frombuffer(self._team.receive(rank), FLOAT32)


def scatter(
    team: Team,
    directory: Directory,
    sender_at: Callable[[int], Sender],
    owed: Sequence[Sequence[Key]],
    file: TensorFile | None,
) -> None:
    """Deal the saved senders out to the workers in turn. Only the leader has `file`.

    Where several land on one sender they add up, so nothing that was owed is lost.
    """
    failure = None
    for number, keys in enumerate(owed):
        position, turn = divmod(number, len(team.ranks))
        rank = team.ranks[turn]
        if not team.leads and rank != team.rank:
            continue
        for spec in (directory[key] for key in keys):
            read_into = file.reader([residual_of(spec, number).name]) if file else None
            sender = sender_at(position) if rank == team.rank else None
            targets = _pieces(sender, directory, spec.key) if sender else iter(())
            for size in _sizes(spec):
                if read_into is None:
                    piece = np.frombuffer(team.receive(team.leader), FLOAT32)
                else:
                    piece = np.zeros(size, FLOAT32)
                    try:
                        read_into(piece)
                    except CheckpointError as error:
                        failure = error
                if sender is None:
                    team.send(rank, piece.tobytes())
                else:
                    backend, target = sender.table.backend, next(targets)
                    backend.write(target, backend.read(target) + piece)
    if failure is not None:
        raise failure


def _sizes(spec: KeySpec) -> list[int]:
    return [min(_PIECE, spec.size - start) for start in range(0, spec.size, _PIECE)]


def _pieces(sender: Sender, directory: Directory, key: Key) -> Iterator[Array]:
    entry = sender.entry(int(directory.select((key,)).numbers[0]))
    residual = sender.table.array(entry, RESIDUAL)
    return (residual[start : start + _PIECE] for start in range(0, len(residual), _PIECE))
