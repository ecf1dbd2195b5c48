"""Carries groups between GPUs and the host, for stores whose values are not on a GPU.

A group's keys lie end to end in one pinned buffer, which moves a chunk at a time. So the GPUs sum
one chunk while another crosses the bus and the store works on a third. The chunks take turns
among the GPUs, to use every one's link to the host.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from kvstore.arrays import cuda, intake
from kvstore.arrays.dtypes import HALVES, HostArray, Indices, widened
from kvstore.arrays.group import Group
from kvstore.arrays.intake import HOST, address_of, memory_at
from kvstore.arrays.keys import KeySet
from kvstore.arrays.sparse import RowGroup, Rows
from kvstore.comm.gpus import NCCL, Gpus
from kvstore.comm.schedules import DEFAULT_STRATEGY
from kvstore.comm.team import ALIGNMENT, Layout, Run, Team
from kvstore.errors import UnavailableError
from kvstore.kernels.cuda import pinned_bytes
from kvstore.settings import Settings

CHUNK_BYTES = 4 << 20


class _Chunk(NamedTuple):
    start: int  # in the buffer
    nbytes: int
    root: Any  # the rank whose link it takes
    layout: Layout
    rows: Indices  # the keys that have a piece in it
    skips: Indices  # a column: where each piece starts in its key, in bytes
    places: Indices  # and in the chunk
    payload: int  # its bytes, less padding


class _Plan:
    def __init__(self, keys: KeySet, team: Team, widens: bool) -> None:
        dtypes = [spec.dtype for spec in keys.specs]
        self.is_wide = widens and any(dtype in HALVES for dtype in dtypes)
        on_gpus = np.array([dtype.itemsize for dtype in dtypes], np.int64)
        self.itemsizes = np.array([widened(t).itemsize for t in dtypes]) if widens else on_gpus
        growth = self.itemsizes // on_gpus
        key_bytes = keys.sizes * growth
        padded = key_bytes + -key_bytes % ALIGNMENT
        self.offsets = padded.cumsum() - padded
        self.nbytes = int(padded.sum())
        self.chunks = []
        ends = self.offsets + key_bytes
        for number, start in enumerate(range(0, self.nbytes, CHUNK_BYTES)):
            stop, root = min(start + CHUNK_BYTES, self.nbytes), number % len(team.ranks)
            firsts, lasts = self.offsets.clip(start, stop), ends.clip(start, stop)
            rows = np.flatnonzero(lasts > firsts)
            lengths = (lasts - firsts)[rows]
            sizes = zip(rows.tolist(), (lengths // self.itemsizes[rows]).tolist(), strict=True)
            layout = team.layout([Run(dtypes[row], size, root) for row, size in sizes])
            pieces = rows, ((firsts - self.offsets) // growth)[rows, None], firsts[rows] - start
            self.chunks.append(
                _Chunk(start, stop - start, team.ranks[root], layout, *pieces, int(lengths.sum()))
            )


class _Transfer:
    """A pinned column that stands for all of a group's GPU columns."""

    group: Group

    def __init__(self, bridge: "HostBridge", group: Group, strategy: str, widens: bool) -> None:
        self.group, self._bridge, self._gpus = group, bridge, bridge.gpus
        self.is_wide = False
        self._buffer: HostArray | None = None
        if group.on_host:
            return
        is_host = np.array(group.devices) == HOST
        devices = tuple(device for device in group.devices if device != HOST)
        self._team = self._gpus.team(devices, strategy)
        self._ranks = list(dict.fromkeys(self._gpus.ranks(devices)))
        self._addresses = group.addresses[:, ~is_host]
        if (self._team, widens) not in group.keys.plans:
            group.keys.plans[self._team, widens] = _Plan(group.keys, self._team, widens)
        self._plan: _Plan = group.keys.plans[self._team, widens]
        self.is_wide = self._plan.is_wide
        self._buffer = bridge._borrow(self, self._plan.nbytes)
        self._pinned = address_of(self._buffer)
        on_host = group.addresses[:, is_host]
        owners = group, self._buffer, self.is_wide and _widen_halves(group.keys, on_host)
        addresses = np.column_stack([self._pinned + self._plan.offsets, on_host])
        addresses = np.ascontiguousarray(addresses)
        self.group = Group(group.keys, addresses, (HOST,) * addresses.shape[1], owners, {})
        self._gpus.follow(devices, group.streams, owners)

    def _marks(self) -> list[Any]:
        return [rank.mark(fresh=True) for rank in self._ranks]

    def _end(self, marks: Sequence[Any]) -> None:
        assert self._buffer is not None
        if len(self._bridge._in_flight) == 1:
            self._gpus.finish()
        else:
            self._gpus.wait_for(marks)
        buffer, self._buffer = self._buffer, None
        self._bridge._give_back(self, buffer)


class Download(_Transfer):
    """A group on its way to the host, summed over its devices.

    `group` is on the host. It may have several columns, which remain to be summed. If `is_wide`,
    its float16 and bfloat16 keys are in float32 there.
    """

    def __init__(self, bridge: "HostBridge", group: Group, strategy: str, widens: bool) -> None:
        super().__init__(bridge, group, strategy, widens)
        self._events: list[Any] = []
        self._arrived = 0  # chunks
        if self._buffer is None:
            return
        for chunk in self._plan.chunks:
            window = chunk.root.scratch("window", chunk.nbytes)
            inputs = self._addresses[chunk.rows] + chunk.skips
            self._team.reduce_into(chunk.layout, inputs, window + chunk.places, 1, self.is_wide)
            chunk.root.copy(self._pinned + chunk.start, window, chunk.nbytes)
            self._events.append(chunk.root.mark(fresh=True))
        self._last_marks = self._marks()

    def wait(self, row: int, stop: int) -> None:
        """Return once all keys before `row`, and that key's first `stop` elements, are there."""
        if self._arrived == len(self._events):
            return
        plan, needed = self._plan, len(self._events)
        if row < len(plan.offsets):
            needed = -(-int(plan.offsets[row] + stop * plan.itemsizes[row]) // CHUNK_BYTES)
        if needed > self._arrived:
            with self._gpus.working():
                self._gpus.wait_for(self._events[self._arrived : needed])
            self._arrived = needed

    def finish(self) -> None:
        """The host group is no longer needed. On return, nor are the caller's arrays."""
        if self._buffer is not None:
            with self._gpus.working():
                self._end(self._last_marks)
            self._arrived = len(self._events)


class Upload(_Transfer):
    """A group that is filled through host arrays: every column of `group`."""

    def __init__(self, bridge: "HostBridge", group: Group, strategy: str) -> None:
        super().__init__(bridge, group, strategy, widens=False)
        self._missing = [] if group.on_host else [chunk.payload for chunk in self._plan.chunks]

    def arrived(self, rows: Indices, starts: Indices, sizes: Indices) -> None:
        """These element ranges of these keys are filled, and may start for the devices."""
        if self._buffer is None or not len(rows):
            return
        firsts = self._plan.offsets[rows] + starts * self._plan.itemsizes[rows]
        lasts = firsts + sizes * self._plan.itemsizes[rows]
        for number in range(firsts.min() // CHUNK_BYTES, -(-lasts.max() // CHUNK_BYTES)):
            ends = number * CHUNK_BYTES, (number + 1) * CHUNK_BYTES
            nbytes = int((lasts.clip(*ends) - firsts.clip(*ends)).sum())
            self._missing[number] -= nbytes
            if nbytes and not self._missing[number]:
                with self._gpus.working():
                    self._send(self._plan.chunks[number])

    def finish(self) -> None:
        """Send whatever has not gone, and return once every device's arrays are filled."""
        if self._buffer is not None:
            with self._gpus.working():
                for chunk, missing in zip(self._plan.chunks, self._missing, strict=True):
                    if missing:
                        self._send(chunk)
                self._end(self._marks())

    def _send(self, chunk: _Chunk) -> None:
        for rank in self._ranks:
            rank.hold(self.group)
        window = chunk.root.scratch("window", chunk.nbytes)
        chunk.root.copy(window, self._pinned + chunk.start, chunk.nbytes)
        outs = self._addresses[chunk.rows] + chunk.skips
        self._team.broadcast(chunk.layout, window + chunk.places, outs)


class HostBridge:
    """One store's streams and pinned buffers. It touches no GPU until it is given a GPU array."""

    def __init__(self, timeout: float = Settings.timeout) -> None:
        self.gpus = Gpus(timeout)
        self._spare: dict[int, list[HostArray]] = defaultdict(list)
        self._in_flight: weakref.WeakSet[_Transfer] = weakref.WeakSet()
        self._lent: list[HostArray] = []  # by the latest `copy_to_host`

    def download(self, group: Group, widens: bool = False) -> Download:
        """`widens`: leave sums of halves in float32, for a caller that has more to add to them."""
        with self.gpus.working():
            return Download(self, group, _best_strategy(group), widens and len(group.devices) > 1)

    def upload(self, group: Group) -> Upload:
        # A broadcast alone does not repay starting NCCL.
        has_nccl = self.gpus.has_nccl([device for device in group.devices if device != HOST])
        with self.gpus.working():
            return Upload(self, group, NCCL if has_nccl else DEFAULT_STRATEGY)

    def copy_to_host(self, group: Group) -> Group:
        """The same columns on the host, valid until the next call of this method."""
        if group.on_host:
            return group
        for buffer in self._lent:
            self._spare[len(buffer)].append(buffer)
        self._lent = []
        addresses, downloads = group.addresses.copy(), []
        for column, device in enumerate(group.devices):
            if device != HOST:
                alone = Group(group.keys, addresses[:, [column]], (device,), group, group.streams)
                downloads.append(self.download(alone))
                addresses[:, column] = downloads[-1].group.addresses[:, 0]
        with self.gpus.working():
            self.gpus.finish()
        self._lent = [download._buffer for download in downloads if download._buffer is not None]
        return Group(group.keys, addresses, (HOST,) * len(group.devices), (group, self._lent), {})

    def copy_into(self, group: Group, targets: Sequence[HostArray]) -> None:
        """Copy a group of one GPU column into host arrays. It is slower, but pins no memory."""
        with self.gpus.working():
            self.gpus.follow(group.devices, group.streams, group)
            self.gpus.finish()
            (rank,) = self.gpus.ranks(group.devices)
            for target, source in zip(targets, group.addresses[:, 0].tolist(), strict=True):
                rank.copy(address_of(target), source, target.nbytes)
            self.gpus.finish()

    @contextmanager
    def filled_on_host(self, group: Group) -> Iterator[Group]:
        """A host group to fill; `group` has its contents when the block ends."""
        if group.on_host:
            yield group
            return
        upload = self.upload(group)
        yield upload.group
        upload.finish()

    def rows_to_host(self, rows: RowGroup) -> RowGroup:
        if rows.on_host:
            return rows
        pieces = []
        with self.gpus.working():
            for piece in rows.pieces:
                device = intake.device_of(piece.data)
                if device != HOST:
                    self.gpus.follow([device], rows.streams, rows)
                    piece = Rows(piece.ids, self.gpus.rank(device).read(piece.data))
                pieces.append(piece)
        return RowGroup(rows.spec, rows.number, pieces, {})

    @contextmanager
    def rows_filled_on_host(self, rows: RowGroup) -> Iterator[list[Rows]]:
        """Host pieces to fill; `rows` has their contents when the block ends."""
        if rows.on_host:
            yield rows.pieces
            return
        pieces = [Rows(p.ids, np.empty(p.data.shape, p.data.dtype)) for p in rows.pieces]
        yield pieces
        with self.gpus.working():
            for piece, filled in zip(rows.pieces, pieces, strict=True):
                device = intake.device_of(piece.data)
                if device == HOST:
                    piece.data[...] = filled.data
                else:
                    self.gpus.follow([device], rows.streams, rows)
                    self.gpus.rank(device).write(piece.data, filled.data)

    def close(self) -> None:
        self.gpus.close()
        self._spare.clear()
        self._lent = []

    def _borrow(self, transfer: _Transfer, nbytes: int) -> HostArray:
        size = 1 << max(nbytes - 1, 511).bit_length()  # as CuPy's pinned pool rounds
        buffer = self._spare[size].pop() if self._spare[size] else pinned_bytes(size)
        self._in_flight.add(transfer)
        return buffer

    def _give_back(self, transfer: _Transfer, buffer: HostArray) -> None:
        self._in_flight.discard(transfer)
        self._spare[len(buffer)].append(buffer)


def _widen_halves(keys: KeySet, addresses: Indices) -> list[HostArray]:
    """Point the host `addresses` of half-precision keys at float32 copies, and return those."""
    copies = []
    for row, column in np.ndindex(addresses.shape):
        spec = keys.specs[row]
        if spec.dtype in HALVES and spec.size:
            half = np.frombuffer(memory_at(addresses.item(row, column), spec.nbytes), spec.dtype)
            copies.append(half.astype(widened(spec.dtype)))
            addresses[row, column] = address_of(copies[-1])
    return copies


def _best_strategy(group: Group) -> str:
    if len(group.devices) == 1 or group.on_host:
        return DEFAULT_STRATEGY
    try:
        cuda.nccl()
    except UnavailableError:
        return DEFAULT_STRATEGY
    return NCCL
