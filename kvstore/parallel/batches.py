"""A batch is an array, or a tuple, list or dict of batches. Each array has a row per example."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeAlias

from kvstore.arrays import cuda
from kvstore.errors import ArgumentTypeError, InvalidArgumentError

Batch: TypeAlias = Any


def map_arrays(function: Callable[..., Any], batch: Batch, *others: Batch) -> Batch:
    """A batch of the same form. `function` gets an array, and its counterparts in `others`."""
    if isinstance(batch, Mapping):
        return {
            name: map_arrays(function, part, *(other[name] for other in others))
            for name, part in batch.items()
        }
    if isinstance(batch, tuple | list):
        parts = [map_arrays(function, *row) for row in zip(batch, *others, strict=True)]
        return getattr(batch, "_make", type(batch))(parts)
    return function(batch, *others)


def count_examples(batch: Batch) -> int:
    lengths: list[int] = []
    map_arrays(lambda array: lengths.append(_length(array)), batch)
    if len(set(lengths)) != 1:
        raise InvalidArgumentError(f"expected arrays with one row per example; rows: {lengths}")
    return lengths[0]


def select(batch: Batch, rows: Any) -> Batch:
    def chosen(array: Any) -> Any:
        with array.device if _is_cupy(array) else nullcontext():
            return settled(array[rows])

    return map_arrays(chosen, batch)


def settled(array: Any) -> Any:
    """`array`, once this thread's stream has written it, so that other threads may read it."""
    if _is_cupy(array):
        with array.device:
            cuda.cupy().cuda.get_current_stream().synchronize()
    return array


def boundary(examples: int, pieces: int, piece: int) -> int:
    """Where `piece` starts in an even split. The first pieces get the remainder."""
    size, remainder = divmod(examples, pieces)
    return piece * size + min(piece, remainder)


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _length(array: Any) -> int:
    if isinstance(array, str | bytes) or not hasattr(array, "__getitem__"):
        raise ArgumentTypeError(
            f"expected an array, or a tuple or dict of arrays, got {type(array).__name__}"
        )
    try:
        return len(array)
    except TypeError:
        raise ArgumentTypeError("expected one row per example, got a single value") from None
