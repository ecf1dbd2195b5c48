"""How the elements of a push are written in a frame: `Encoding` in `proto/kvstore.proto`."""

from typing import Any

import numba
import numpy as np

from kvstore.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, DType, HostArray
from kvstore.errors import ProtocolError
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.buffers import Buffer, Pool

BY_COMPRESSION = {
    "fp16": pb.AS_FLOAT16,
    "bf16": pb.AS_BFLOAT16,
    "2bit": pb.TWO_BIT,
    "1bit": pb.ONE_BIT,
    "topk": pb.NONZERO,
}
# Sweeps read the other encodings as they are. These are made from, and back into, float32.
CODED = (pb.TWO_BIT, pb.ONE_BIT, pb.NONZERO)

_ELEMENTS: dict[int, DType] = {pb.AS_FLOAT16: FLOAT16, pb.AS_BFLOAT16: BFLOAT16}
_BYTE_VALUES = np.arange(256)[:, None]


def element_dtype(encoding: int, dtype: DType) -> DType:
    """The dtype in which a sweep finds a push to a key of `dtype`, once it is decoded."""
    if encoding == pb.RAW:
        return dtype
    suits = dtype in HALVES if encoding == pb.WIDE else dtype == FLOAT32
    if not suits or encoding not in pb.Encoding.values():
        raise ProtocolError(f"encoding {encoding} does not apply to {dtype}")
    return _ELEMENTS.get(encoding, FLOAT32)


def fits(encoding: int, count: int, nbytes: int) -> bool:
    """Whether `count` elements in one of the CODED encodings can take `nbytes`."""
    if encoding == pb.NONZERO:
        return nbytes % 8 == 0 and nbytes < 4 * count
    return nbytes == -(-count // (4 if encoding == pb.TWO_BIT else 8))


def encode(encoding: int, values: HostArray) -> HostArray | None:
    """Bytes for float32 values that `kvstore.compression` has chosen, or None to send them raw."""
    if encoding == pb.ONE_BIT:  # which has no room for a NaN
        return None if np.isnan(values.max()) else np.packbits(values > 0, bitorder="little")
    if encoding == pb.NONZERO:
        positions = np.flatnonzero(values != 0)
        if not fits(encoding, len(values), 8 * len(positions)):
            return None
        return np.concatenate(
            [positions.astype(np.uint32), values[positions].view(np.uint32)]
        ).view(np.uint8)
    codes = np.zeros(-(-len(values) // 4), np.uint32)
    _two_bit_codes(values, codes.view(np.uint8))
    # Gathers the low two bits of each of a word's four bytes into its top byte.
    return (codes * np.uint32(0x01041040) >> 24).astype(np.uint8)


def read_nonzero(payload: memoryview, count: int) -> tuple[HostArray, HostArray]:
    """The checked positions of a NONZERO payload, and their values."""
    positions, values = np.split(np.frombuffer(payload, np.uint32), 2)
    positions = positions.copy()  # which the worker cannot change between the check and the use
    if positions.size and positions.max() >= count:
        raise ProtocolError(f"position {positions.max()} is outside {count} elements")
    return positions, values.view(np.float32)


def decode(encoding: int, payload: memoryview, count: int, threshold: float, pool: Pool) -> Buffer:
    """`count` float32 values, from a payload whose size `fits`."""
    buffer = pool.take(4 * (count + 8))
    values, codes = np.frombuffer(buffer.memory, np.float32), np.frombuffer(payload, np.uint8)
    if encoding == pb.NONZERO:
        positions, nonzero = read_nonzero(payload, count)
        values[:] = 0
        values[positions] = nonzero
    elif encoding == pb.TWO_BIT:
        levels = np.array([0, threshold, -threshold, np.nan], np.float32)
        _look_up(levels[_BYTE_VALUES >> 2 * np.arange(4) & 3], codes, values)
    else:
        _look_up(np.array([-1, 1], np.float32)[_BYTE_VALUES >> np.arange(8) & 1], codes, values)
    return buffer


def _look_up(table: HostArray, codes: HostArray, values: HostArray) -> None:
    row = np.dtype((np.void, table[0].nbytes))
    target = values[: len(codes) * table.shape[1]].view(row)
    np.take(table.view(row).ravel(), codes, out=target, mode="wrap")


@numba.njit(cache=True, nogil=True)
def _two_bit_codes(values: Any, codes: Any) -> None:
    for i in range(len(values)):
        codes[i] = np.uint8(not values[i] <= 0) | np.uint8(not values[i] >= 0) << 1
