"""The element types that a store holds."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from kvstore.errors import ArgumentTypeError

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]

FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

HALVES: tuple[DType, ...] = (FLOAT16, BFLOAT16)
FLOATS: tuple[DType, ...] = (FLOAT32, FLOAT64, *HALVES)
INTEGERS = tuple(np.dtype(name) for name in ("int8", "uint8", "int32", "int64"))
BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in (*FLOATS, *INTEGERS)}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}  # `dtype.name` is slow


def supported(dtype: DTypeLike, subject: str) -> DType:
    """The store's own object for `dtype`. `subject` says whose it is, for the error."""
    if isinstance(dtype, np.dtype) and dtype in NAMES:
        return BY_NAME[NAMES[dtype]]
    name = str(dtype).strip().lower().removeprefix("torch.")
    try:
        return BY_NAME[name if name in BY_NAME else str(np.dtype(dtype))]
    except (KeyError, TypeError):
        valid = ", ".join(BY_NAME)
        raise ArgumentTypeError(f"{subject}: expected one of {valid}, got {dtype}") from None


def widened(dtype: DType) -> DType:
    """The type in which values of `dtype` are summed and updated."""
    return FLOAT32 if dtype in HALVES else dtype
