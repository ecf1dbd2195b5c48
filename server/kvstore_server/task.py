"""A request from when its header is read until it is answered.

Every length, offset and dtype in a header is checked here, before its payload is read, and the
code behind this trusts the result.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from kvstore.arrays.dtypes import DType, HostArray, Indices, widened
from kvstore.arrays.intake import address_of, memory_at
from kvstore.errors import LimitError, ProtocolError
from kvstore.kernels import cpu
from kvstore.kernels.rows import SummedRows, row_spans, summed_rows
from kvstore.kernels.sweep import Operands, Segments, Sweep
from kvstore.table import Table
from kvstore.wire import encodings
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.buffers import Buffer, Pool, SharedMemory
from kvstore.wire.limits import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES, REQUEST_COST
from kvstore_server.rounds import Waiter
from kvstore_server.shard import Bundle, Shard

if TYPE_CHECKING:
    from kvstore_server.session import Session

PUSHES = frozenset({pb.PUSH, pb.PUSH_PULL, pb.PUSH_ROWS})
DENSE_READS = frozenset({pb.PULL, pb.PUSH_PULL})
_WITH_PARTS = PUSHES | {pb.PULL, pb.PULL_ROWS, pb.WRITE}

# One address for a whole payload, or one for each part.
Place = int | Indices


class Task(Waiter):
    bundle: Bundle
    element: DType  # of the payload, once decoded
    source: Place = 0
    target: Place | None = None  # where the reply's payload goes
    buffer: Buffer | None = None  # holds the payload, unless that is in shared memory
    reply_buffer: Buffer | None = None
    is_filled = False  # the target holds the reply already
    is_coded = False
    is_scattered = False  # `source` or `target` has an address for each part
    row_ids: Indices | None = None
    _converted: HostArray | None = None

    def __init__(self, header: Any, session: "Session", shard: Shard) -> None:
        self.header = header
        self.session = session
        self.kind = kind = header.kind
        self.is_push = kind in PUSHES
        self.size: int = header.payload_size
        self._shared: SharedMemory | None = session.shared  # stays mapped while this waits
        self.reply_size = 0
        if self.size > MAX_PAYLOAD_BYTES and not header.payload_offsets:
            raise LimitError(
                f"a payload has {self.size:,} bytes; the limit is {MAX_PAYLOAD_BYTES:,}"
            )
        if kind in _WITH_PARTS:
            self.bundle = shard.bundle(header.parts)
            self.step = header.step
            has_rows = header.HasField("row_count")
            self.reply_size = self._check_rows() if has_rows else self._check_dense()
        elif self.size > (MAX_MESSAGE_BYTES if kind == pb.SEND else 0) or header.payload_offsets:
            raise ProtocolError(f"a request of kind {kind} cannot have this payload")
        self.cost = REQUEST_COST + max(self.size, self.reply_size)

    def complete(self) -> None:
        """Finish checking, now that the payload is there."""
        header = self.header
        if self.kind in _WITH_PARTS and header.HasField("row_count"):
            self._read_row_ids()
        elif self.is_coded and header.encoding == pb.NONZERO:
            encodings.read_nonzero(self._payload(), self.bundle.size)

    def decode(self, pool: Pool) -> None:
        """Make a coded `source` elements of `element`. Until then a waiting push stays small."""
        header = self.header
        self.buffer = encodings.decode(
            header.encoding, self._payload(), self.bundle.size, header.threshold, pool
        )
        self.source, self.is_coded = self.buffer.address, False

    def densify(self, table: Table) -> None:
        """Make a sparse push a dense one of all its parts."""
        entry = self.bundle.entries[0]
        self._take(
            table.densify(entry.spec, entry.start, entry.stop, rows_of([self]), self.element)
        )
        self.row_ids = None

    def widen(self, dtype: DType) -> None:
        """Convert a decoded push to `dtype`."""
        start, rows = 0, np.zeros(1, np.int64)
        if self.row_ids is None:
            sizes = self.bundle.sizes
            sources = self.part_addresses(self.source, self.element.itemsize, self.bundle)
            rows = np.arange(len(sizes))
        else:
            start, sizes = self._skipped, np.array([self.row_bytes // self.bundle.dtype.itemsize])
            sources = np.array([self.source + start * self.element.itemsize])
        wide = np.empty(sizes.sum(), dtype)
        values = address_of(wide) + (np.cumsum(sizes) - sizes) * dtype.itemsize
        segments = Segments.build(dtype, sizes, row=rows, value=values)
        cpu.run(Sweep(segments, Operands.of(sources[:, None]), source_dtype=self.element))
        self._take(wide)
        self.source -= start * dtype.itemsize

    def drop_payload(self) -> None:
        """The task is kept until its reply is acknowledged, but its payload need not be."""
        self.buffer = self._converted = None

    def _payload(self) -> memoryview:
        return memory_at(int(self.source), self.size) if self.size else memoryview(b"")

    def _take(self, array: HostArray) -> None:
        self._converted, self.buffer = array, None
        self.source, self.element = address_of(array), array.dtype

    def part_addresses(self, place: Place, itemsize: int, of: Bundle) -> Indices:
        """Where `of`'s parts, all among this task's, lie in a payload at `place`."""
        addresses = place + self.bundle.offsets * itemsize if isinstance(place, int) else place
        return addresses if of is self.bundle else addresses[self.bundle.positions(of)]

    def _check_dense(self) -> int:
        header, bundle, kind = self.header, self.bundle, self.kind
        if kind in (pb.PUSH_ROWS, pb.PULL_ROWS):
            raise ProtocolError("a request for rows needs row_count")
        stored = bundle.dtype
        if header.array:
            if self.is_push:
                raise ProtocolError("optimizer state is only read and written, not pushed")
            stored = widened(stored)
        self.element = self._pushed_dtype() if self.is_push else stored
        if self.is_push and header.encoding in encodings.CODED:
            self.is_coded = True
            is_right = encodings.fits(header.encoding, bundle.size, self.size)
        else:
            is_right = self.size == (0 if kind == pb.PULL else bundle.size * self.element.itemsize)
        if not is_right:
            raise ProtocolError(
                f"{self.size} bytes are not {bundle.size} elements of {self.element}"
            )
        if header.payload_offsets:
            may_scatter = self.is_push and not self.is_coded
            self.source = self._locate(header.payload_offsets, self.size, self.element, may_scatter)
        if kind not in DENSE_READS:
            return 0
        nbytes = bundle.size * stored.itemsize
        if header.reply_offsets:
            self.target = self._locate(header.reply_offsets, nbytes, stored, not header.array)
        return nbytes

    def _check_rows(self) -> int:
        header, bundle = self.header, self.bundle
        entry = bundle.entries[0]
        is_one_key = bundle.packed.parts.tolist() == list(entry.parts) and entry.spec.shape
        if (
            self.kind not in (pb.PUSH_ROWS, pb.PULL_ROWS, pb.WRITE)
            or not is_one_key
            or header.array
        ):
            raise ProtocolError("a request for rows names all parts of one key, in order")
        self.element, count = self._pushed_dtype(), header.row_count
        elements = min(count * entry.spec.row_size, bundle.size)
        most = 8 * count + (0 if self.kind == pb.PULL_ROWS else elements * self.element.itemsize)
        if count > bundle.size // entry.spec.row_size + 2:  # the first and the last may be cut
            raise ProtocolError(f"this server has fewer than {count} rows of {entry.spec.key!r}")
        if header.encoding not in (pb.RAW, pb.WIDE) or not 8 * count <= self.size <= most:
            raise ProtocolError(f"{self.size} bytes are not {count} rows")
        if header.payload_offsets:
            self.source = self._locate(header.payload_offsets, self.size, np.dtype(np.int64), False)
        return elements * bundle.dtype.itemsize if self.kind == pb.PULL_ROWS else 0

    def _read_row_ids(self) -> None:
        header, entry = self.header, self.bundle.entries[0]
        count = header.row_count
        # A copy, which the worker cannot change between the check and the use.
        ids = np.frombuffer(self._payload(), "<i8", count).copy()
        spans = row_spans(ids, entry.spec.row_size, entry.start, entry.stop)
        if (ids[1:] <= ids[:-1]).any() or len(spans.sizes) < count:
            raise ProtocolError(f"key {entry.spec.key!r}: row ids must rise, within this server's")
        nbytes = spans.size * self.element.itemsize
        if self.size != 8 * count + (0 if self.kind == pb.PULL_ROWS else nbytes):
            raise ProtocolError(f"{self.size} bytes are not {count} rows")
        self.row_ids, self.row_bytes = ids, spans.size * self.bundle.dtype.itemsize
        self._skipped = spans.skipped
        self.source += 8 * count - spans.skipped * self.element.itemsize  # as if rows were whole
        if self.kind == pb.PULL_ROWS and header.reply_offsets:
            self.target = self._locate(
                header.reply_offsets, self.row_bytes, self.bundle.dtype, False
            )

    def _pushed_dtype(self) -> DType:
        header = self.header
        if not 0 <= header.learning_rate < math.inf:
            raise ProtocolError(f"a push has the learning rate {header.learning_rate}")
        return encodings.element_dtype(header.encoding, self.bundle.dtype)

    def _locate(self, offsets: bytes, nbytes: int, dtype: DType, may_scatter: bool) -> Place:
        shared, alignment = self._shared, dtype.itemsize
        if shared is not None and len(offsets) == 8:
            offset = int.from_bytes(offsets, "little")
            if offset % alignment == 0 and offset + nbytes <= shared.size:
                return shared.address + offset
        elif shared is not None and may_scatter and len(offsets) == 8 * len(self.bundle.parts):
            each = np.frombuffer(offsets, "<i8")
            last = shared.size - self.bundle.sizes * alignment
            if ((each >= 0) & (each <= last) & (each % alignment == 0)).all():
                self.is_scattered = True
                addresses: Indices = np.add(each, shared.address, dtype=np.int64)
                return addresses
        raise ProtocolError("a payload lies outside the shared memory, or is not aligned")


def rows_of(pushes: list[Task]) -> SummedRows:
    row_bytes = pushes[0].bundle.entries[0].spec.row_size * pushes[0].element.itemsize
    pieces = [(push.row_ids, int(push.source)) for push in pushes if push.row_ids is not None]
    return summed_rows(pieces, row_bytes)
