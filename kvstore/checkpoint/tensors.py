"""One safetensors file, written and read a piece at a time.

The `safetensors` library parses and checks every header. It takes and gives only whole tensors,
though, and one key may not fit in a worker's memory, so the bytes are moved here.

A file written here is *sealed*: its header opens with a checksum of all its other bytes.
"""

import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
import safetensors
import xxhash

from kvstore.arrays.dtypes import BY_NAME, DType, HostArray
from kvstore.checkpoint.disk import explained
from kvstore.errors import CheckpointError

RESERVED_NAME = "__metadata__"
SEAL = "kvstore_checksum"

_DTYPES = {
    "F64": BY_NAME["float64"],
    "F32": BY_NAME["float32"],
    "F16": BY_NAME["float16"],
    "BF16": BY_NAME["bfloat16"],
    "I64": BY_NAME["int64"],
    "I32": BY_NAME["int32"],
    "I8": BY_NAME["int8"],
    "U8": BY_NAME["uint8"],
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

# The library writes no spaces, so a file that it has rewritten does not look sealed.
_OPENING = f'{{"{RESERVED_NAME}": {{"{SEAL}": "'.encode()
_SEAL_START = 8 + len(_OPENING)
_SEAL_STOP = _SEAL_START + 16
_MAX_HEADER_BYTES = 100_000_000  # the library's limit
_CHUNK_BYTES = 1 << 20  # still in the cache for the checksum
_FLUSH_BYTES = 8 << 20


class Tensor(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Batch(NamedTuple):
    """Tensors of one element size, and their elements end to end, cut anywhere.

    A piece need be valid only until the next is asked for, and batches are consumed one by one.
    """

    tensors: Sequence[Tensor]
    pieces: Iterable[HostArray]


def write(file: BinaryIO, batches: Iterable[Batch], notes: Mapping[str, str] | None = None) -> str:
    """Write a sealed file, with `notes` as its metadata, and return its checksum."""
    # Widest first, so that every tensor is aligned for readers that map the file.
    batches = [batch for batch in batches if batch.tensors]
    batches.sort(key=lambda batch: -batch.tensors[0].dtype.itemsize)
    header = _header([tensor for batch in batches for tensor in batch.tensors], notes or {})
    checksum = xxhash.xxh3_64(header[:_SEAL_START] + header[_SEAL_STOP:])
    file.write(header)
    written = flushed = 0
    for batch in batches:
        expected = written + sum(tensor.nbytes for tensor in batch.tensors)
        for chunk in _chunks(batch.pieces):
            checksum.update(chunk)
            written += file.write(chunk)
            if written - flushed >= _FLUSH_BYTES:
                _start_flush(file, flushed, written)
                flushed = written
        if written != expected:
            raise CheckpointError(
                f"the data of {batch.tensors[0].name!r} and the tensors after it ended at byte "
                f"{written}, expected {expected}"
            )
    file.seek(_SEAL_START)
    file.write(checksum.hexdigest().encode())
    return checksum.hexdigest()


def _header(tensors: Sequence[Tensor], notes: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {RESERVED_NAME: {SEAL: "0" * 16, **notes}}
    offset = 0
    for tensor in tensors:
        if tensor.name in entries:
            raise CheckpointError(f"the tensor name {tensor.name!r} is taken")
        entries[tensor.name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{len(tensors)} tensors need a header of {len(text)} bytes; "
            f"safetensors allows {_MAX_HEADER_BYTES}"
        )
    return len(text).to_bytes(8, "little") + text


def _chunks(pieces: Iterable[HostArray]) -> Iterator[memoryview]:
    for piece in pieces:
        data = _bytes_of(piece)
        for start in range(0, len(data), _CHUNK_BYTES):
            yield data[start : start + _CHUNK_BYTES]


def _bytes_of(piece: HostArray) -> memoryview:
    return piece.reshape(-1).view(np.uint8).data


def _start_flush(file: BinaryIO, start: int, stop: int) -> None:
    """Have the disk work while the rest is still being produced, and not only in `fsync`."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)


class TensorFile:
    """An open safetensors file. Its header has been checked, and its checksum if it is sealed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, Tensor] = {}
        self.notes: dict[str, str] = {}
        self.checksum: str | None = None
        self._starts: dict[str, int] = {}
        with explained("read", path):
            self._file = path.open("rb")
            try:
                opening = self._file.read(_SEAL_STOP)
                if opening[8:_SEAL_START] == _OPENING:
                    self._check_seal(opening)
                self._read_header(8 + int.from_bytes(opening[:8], "little"))
            except BaseException:
                self.close()
                raise

    def reader(self, names: Iterable[str]) -> Callable[[HostArray], None]:
        """A `read_into` that fills packed arrays with these tensors' elements, end to end."""
        spans = deque((self._starts[name], self.tensors[name].nbytes) for name in names)

        def read_into(piece: HostArray) -> None:
            target = _bytes_of(piece)
            while target:
                start, left = spans.popleft()
                size = min(left, len(target))
                with explained("read", self.path):
                    self._file.seek(start)
                    if self._file.readinto(target[:size]) != size:
                        raise CheckpointError(f"{self.path} was truncated while it was being read")
                if size < left:
                    spans.appendleft((start + size, left - size))
                target = target[size:]

        return read_into

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_seal(self, opening: bytes) -> None:
        checksum = xxhash.xxh3_64(opening[:_SEAL_START])
        while chunk := self._file.read(_CHUNK_BYTES):
            checksum.update(chunk)
        self.checksum = checksum.hexdigest()
        if self.checksum.encode() != opening[_SEAL_START:]:
            raise CheckpointError(f"{self.path} is damaged or truncated: its checksum is wrong")

    def _read_header(self, start: int) -> None:
        try:
            # By descriptor, since a save may have put another file at the path by now.
            with safetensors.safe_open(f"/dev/fd/{self._file.fileno()}", "numpy") as header:
                self.notes = header.metadata() or {}
                slices = {name: header.get_slice(name) for name in header.offset_keys()}
                found = [(name, s.get_dtype(), s.get_shape()) for name, s in slices.items()]
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"{self.path} is damaged, truncated or not a safetensors file: {error}"
            ) from None
        for name, code, shape in found:  # the library has checked that there are no gaps
            if code not in _DTYPES:
                raise CheckpointError(
                    f"{self.path}: tensor {name!r} is {code}; a store holds {', '.join(_DTYPES)}"
                )
            self.tensors[name] = Tensor(name, _DTYPES[code], tuple(shape))
            self._starts[name] = start
            start += self.tensors[name].nbytes
