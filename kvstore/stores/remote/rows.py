"""The frames of sparse pushes and pulls: one for each server that holds some of the key."""

import numpy as np

from kvstore.arrays.dtypes import HALVES, Indices, widened
from kvstore.arrays.intake import address_of, memory_at
from kvstore.arrays.keys import KeySpec
from kvstore.arrays.sparse import Rows
from kvstore.kernels import cpu
from kvstore.kernels.rows import SummedRows, row_spans
from kvstore.kernels.sweep import Segments, Sweep
from kvstore.stores.remote.link import Link
from kvstore.stores.remote.sharding import Shard, packed_parts
from kvstore.stores.remote.transfer import DataRequest, Transfer
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.buffers import Buffer
from kvstore.wire.limits import REQUEST_COST


class _RowRequest(DataRequest):
    def __init__(
        self, transfer: Transfer, kind: int, spec: KeySpec, shard: Shard, ids: Indices
    ) -> None:
        super().__init__(transfer, kind)
        self._spec = spec
        self._spans = row_spans(ids, spec.row_size, shard.start, shard.stop)
        self._ids = ids[self._spans.rows]
        self.header = pb.Request(
            kind=kind,  # type: ignore[arg-type]
            parts=packed_parts(shard.parts),
            row_count=len(self._ids),
            transaction=transfer.transaction,
        )

    def _begin_payload(self, link: Link, more_bytes: int) -> Buffer:
        """A payload that starts with the ids."""
        self._buffer, offset = link.take(self._ids.nbytes + more_bytes, is_rows=True)
        np.frombuffer(self._buffer.memory, np.int64, len(self._ids))[:] = self._ids
        self.header.payload_size, self.header.payload_offsets = len(self._buffer.memory), offset
        self.payload = () if offset else (self._buffer.memory,)
        return self._buffer


class RowPush(_RowRequest):
    def __init__(
        self,
        transfer: Transfer,
        kind: int,
        spec: KeySpec,
        shard: Shard,
        rows: SummedRows,
        arrays: int,
    ) -> None:
        super().__init__(transfer, kind, spec, shard, rows.ids)
        self._sources = rows.sources
        self._element = spec.dtype
        self.header.MergeFrom(pb.Request(arrays=arrays, **transfer.fields))
        if spec.dtype in HALVES and len(rows.sources.addresses) > len(rows.ids):
            self._element, self.header.encoding = widened(spec.dtype), pb.WIDE
        self.cost = REQUEST_COST + self._ids.nbytes + self._spans.size * self._element.itemsize

    def prepare(self, link: Link) -> None:
        spans, itemsize = self._spans, self._element.itemsize
        buffer = self._begin_payload(link, spans.size * itemsize)
        segments = Segments.build(
            self._element,
            spans.sizes,
            row=np.arange(spans.rows.start, spans.rows.stop),
            offset=spans.starts - self._ids * self._spec.row_size,
            value=(np.cumsum(spans.sizes) - spans.sizes) * itemsize,
        )
        base = buffer.address + self._ids.nbytes
        cpu.run(Sweep(segments, self._sources, base=base, source_dtype=self._spec.dtype))


class RowPull(_RowRequest):
    _reply_buffer: Buffer | None = None

    def __init__(self, transfer: Transfer, spec: KeySpec, shard: Shard, rows: Rows) -> None:
        super().__init__(transfer, pb.PULL_ROWS, spec, shard, rows.ids)
        spans, itemsize = self._spans, spec.dtype.itemsize
        self._owner = rows
        first = spans.rows.start * spec.row_size + spans.skipped
        self._out = memory_at(address_of(rows.data) + first * itemsize, spans.size * itemsize)
        self.cost = REQUEST_COST + max(self._ids.nbytes, len(self._ids) * spec.row_size * itemsize)

    def prepare(self, link: Link) -> None:
        self._begin_payload(link, 0)
        self._reply_views = (self._out,)
        if link.shared is not None:
            buffer, self.header.reply_offsets = link.take(len(self._out), is_rows=True)
            self._reply_buffer = buffer if self.header.reply_offsets else None

    def unpack(self) -> None:
        if self._reply_buffer is not None:
            self._out[:] = self._reply_buffer.memory
