"""Row-sparse values: the public container, and its checked forms for pushes and pulls."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvstore.arrays import intake
from kvstore.arrays.dtypes import HostArray, Indices
from kvstore.arrays.intake import Array
from kvstore.arrays.keys import KeySpec, checked_shape
from kvstore.errors import ArgumentTypeError, InvalidArgumentError


@dataclass(eq=False)
class RowSparse:
    """An array of `shape` whose row `indices[i]` is `data[i]`, and whose other rows are zero.

    In a push the indices may be in any order, and the rows of a repeated index are summed.
    As an `out`, its indices and data are replaced; their device and the data's dtype are kept.
    """

    indices: Array
    data: Array
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        self.shape = checked_shape(self.shape)
        if not self.shape:
            raise InvalidArgumentError("a RowSparse needs at least one dimension")

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: Any = "float32") -> "RowSparse":
        """One with no rows, to use as an `out` or as a first value of zeros."""
        return cls(np.empty(0, np.int64), np.empty((0, *shape[1:]), dtype), tuple(shape))

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    def to_dense(self) -> HostArray:
        """The whole array, on the host."""
        data = intake.to_host(intake.view(self.data, "RowSparse data"))
        dense = np.zeros(self.shape, data.dtype)
        np.add.at(dense, row_ids(self.indices, self.shape, "RowSparse"), data)
        return dense


def as_row_sparse(value: Any) -> RowSparse | None:
    """`value` as a RowSparse, if it is one or is a PyTorch sparse tensor."""
    if isinstance(value, RowSparse):
        return value
    if not intake.is_tensor(value) or value.layout is not sys.modules["torch"].sparse_coo:
        return None
    value = value.detach()
    if value.sparse_dim() != 1:
        value = value.to_dense().to_sparse(1)
    # The underscored accessors are the ones that work before `coalesce`.
    return RowSparse(value._indices()[0], value._values(), value.shape)


def row_ids(ids: Any, shape: tuple[int, ...], subject: str) -> Indices:
    """`ids` flattened on the host, once each is known to be a row of `shape`."""
    if not shape:
        raise InvalidArgumentError(f"{subject}: a 0-d array has no rows")
    is_array = hasattr(ids, "__dlpack_device__")
    flat = (intake.to_host(intake.view(ids, subject)) if is_array else np.asarray(ids)).ravel()
    if flat.size and flat.dtype.kind not in "iu":
        raise ArgumentTypeError(f"{subject}: row ids must be 64-bit integers, got {flat.dtype}")
    for extreme in (flat.min(), flat.max()) if flat.size else ():
        if not 0 <= extreme < shape[0]:
            raise InvalidArgumentError(
                f"{subject}: row id {extreme} is out of range for {shape[0]} rows"
            )
    return flat.astype(np.int64, copy=False)


def distinct(sorted_ids: Indices) -> tuple[Indices, Indices]:
    """The distinct ids, and where each one's run starts, followed by where the last ends."""
    is_start = np.ones(len(sorted_ids) + 1, np.bool_)
    np.not_equal(sorted_ids[1:], sorted_ids[:-1], out=is_start[1:-1])
    starts = np.flatnonzero(is_start)
    return sorted_ids[starts[:-1]], starts


@dataclass(slots=True)
class Rows:
    """Some rows of one key, held in one packed array."""

    ids: Indices
    data: Array


@dataclass(slots=True)
class RowGroup:
    """One key's part of a sparse call: the rows from each device, or the rows to fill for each.

    For a pull, ids are sorted and distinct.
    """

    spec: KeySpec
    number: int  # the key's position in the directory
    pieces: list[Rows]
    streams: dict[int, Any]  # as in `Group`

    @property
    def on_host(self) -> bool:
        return not self.streams
