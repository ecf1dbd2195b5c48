"""The frames of dense pushes and pulls."""

from typing import Any

import numpy as np

from kvstore.arrays.dtypes import FLOAT32, HALVES, Indices, widened
from kvstore.arrays.intake import memory_at
from kvstore.comm.bridge import Download, Upload
from kvstore.compression import Compression
from kvstore.kernels import cpu
from kvstore.kernels.sweep import NOTHING, Operands, Sweep
from kvstore.stores.remote.link import Link
from kvstore.stores.remote.sharding import Bundle
from kvstore.stores.remote.transfer import DataRequest, Transfer
from kvstore.wire import encodings
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.buffers import Buffer, SharedHeap
from kvstore.wire.limits import REQUEST_COST

_STREAM_BYTES = 8 << 20


class Side:
    """The host arrays that a call reads, or those that it writes."""

    def __init__(self, addresses: Indices, nbytes: int) -> None:
        self.addresses = addresses
        self.operands = Operands.of(addresses)
        self.is_single = addresses.shape[1] == 1
        self.is_large = nbytes >= _STREAM_BYTES

    def views(self, bundle: Bundle) -> list[memoryview]:
        column = self.operands.addresses
        return [memory_at(column.item(row) + at, size) for row, at, size in bundle.byte_spans]

    def lies_in(self, heap: SharedHeap) -> bool:
        column = self.operands.addresses
        if not self.is_single or not 0 <= column.item(0) - heap.address < heap.size:
            return False
        return bool(column.min() >= heap.address and column.max() < heap.address + heap.size)

    def offsets(self, bundle: Bundle, heap: SharedHeap) -> bytes:
        return (bundle.addresses(self.operands.addresses) - heap.address).tobytes()


class Inputs(Side):
    arrays = 1  # that each sum is of
    compression: Compression | None = None
    download: Download | None = None

    @property
    def is_wide(self) -> bool:
        """Whether GPUs have summed the halves already, into float32."""
        return self.download is not None and self.download.is_wide

    def encoding(self, bundle: Bundle) -> int:
        if self.compression is not None and bundle.is_compressible:
            return encodings.BY_COMPRESSION[self.compression.type]
        # A sum of halves stays in float32 until the server has added the other workers'.
        is_sum = self.is_wide or not self.is_single
        return pb.WIDE if is_sum and bundle.dtype in HALVES else pb.RAW


class Outputs(Side):
    upload: Upload | None = None


class DenseRequest(DataRequest):
    _buffer: Buffer | None = None
    _reply_buffer: Buffer | None = None

    def __init__(
        self,
        transfer: Transfer,
        kind: int,
        bundle: Bundle,
        inputs: Inputs | None,
        outputs: Outputs | None,
    ) -> None:
        super().__init__(transfer, kind)
        self._bundle = bundle
        self._inputs = inputs
        self._outputs = outputs
        self._encoding = pb.RAW if inputs is None else inputs.encoding(bundle)
        self.cost = REQUEST_COST + bundle.nbytes * (2 if self._encoding == pb.WIDE else 1)

    def borrows(self, link: Link) -> bool:
        """Whether the payload is the caller's own memory."""
        inputs = self._inputs
        is_plain = inputs is not None and inputs.is_single and self._encoding == pb.RAW
        return is_plain and self._bundle.is_direct and not (link.shared or link.keeps_copies)

    def prepare(self, link: Link) -> None:
        bundle, inputs, outputs = self._bundle, self._inputs, self._outputs
        header = self._begin()
        offset = b""
        if inputs is not None:
            if inputs.download is not None:
                inputs.download.wait(*bundle.end)
            if self.borrows(link):
                self.payload, header.payload_size = inputs.views(bundle), bundle.nbytes
            else:
                offset = self._pack(link, inputs)
        if outputs is None:
            return
        if offset and self._encoding == pb.RAW and not link.keeps_copies:
            self._reply_buffer, header.reply_offsets = self._buffer, offset  # while still in cache
            return
        buffer, header.reply_offsets = link.take(bundle.nbytes) if link.shared else (None, b"")
        if not header.reply_offsets and bundle.is_direct and outputs.is_single:
            self._reply_views = outputs.views(bundle)
            return
        self._reply_buffer = buffer = buffer or link.scratch(bundle.nbytes)
        self._reply_views = (buffer.memory,)

    def unpack(self) -> None:
        bundle, outputs, buffer = self._bundle, self._outputs, self._reply_buffer
        if outputs is not None:
            if buffer is not None:
                segments = bundle.segments(bundle.dtype)
                sweep = Sweep(segments, NOTHING, outputs.operands, 1, None, buffer.address)
                cpu.run(sweep, stream=outputs.is_large)
            if outputs.upload is not None:
                outputs.upload.arrived(bundle.rows, bundle.starts, bundle.sizes)
        self._buffer = self._reply_buffer = None

    def _begin(self) -> Any:
        transfer = self.transfer
        assert transfer is not None
        fields = transfer.fields if self._inputs is not None else {}
        header = self.header = pb.Request(kind=self.kind, parts=self._bundle.parts, **fields)  # type: ignore[arg-type]
        if transfer.transaction:
            header.transaction = transfer.transaction
        if self._inputs is not None and self._inputs.arrays > 1:
            header.arrays = self._inputs.arrays
        return header

    def _pack(self, link: Link, inputs: Inputs) -> bytes:
        """Sum the devices into a payload. Returns its offset, if it is in shared memory."""
        bundle, encoding, header = self._bundle, self._encoding, self.header
        element = encodings.element_dtype(encoding, bundle.dtype)
        nbytes, is_coded = bundle.size * element.itemsize, encoding in encodings.CODED
        buffer, offset = (link.scratch(nbytes), b"") if is_coded else link.take(nbytes)
        segments = bundle.segments(element)
        given = widened(bundle.dtype) if inputs.is_wide else bundle.dtype
        cpu.run(Sweep(segments, inputs.operands, NOTHING, 1, None, buffer.address, given))
        payload = buffer.memory
        codes = encodings.encode(encoding, np.frombuffer(payload, FLOAT32)) if is_coded else None
        if codes is None:
            self._buffer, encoding = buffer, pb.RAW if is_coded else encoding
        else:
            assert inputs.compression is not None
            payload, header.threshold = codes.data, inputs.compression.threshold
        if encoding:
            header.encoding = encoding
        header.payload_size = len(payload)
        if offset:
            header.payload_offsets = offset
        else:
            self.payload = (payload,)
        return offset


class InPlaceRequest(DenseRequest):
    """Arrays from `kv.empty`, which the server reads and writes where they are."""

    def prepare(self, link: Link) -> None:
        assert link.shared is not None and self._outputs is not None
        header, bundle = self._begin(), self._bundle
        header.reply_offsets = self._outputs.offsets(bundle, link.shared)
        if self._inputs is not None:
            header.payload_offsets = self._inputs.offsets(bundle, link.shared)
            header.payload_size = bundle.nbytes
