"""A call: everything that one `push`, `pull`, `pushpull` or `group()` asks for, checked whole."""

import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from kvstore.arrays import intake
from kvstore.arrays.group import (
    Group,
    any_groups,
    checked_view,
    current_streams,
    outs_clash,
    per_device,
    uniform_group,
)
from kvstore.arrays.intake import Array
from kvstore.arrays.keys import Directory, Key, KeySpec, checked_key
from kvstore.arrays.sparse import RowGroup, Rows, RowSparse, as_row_sparse, distinct, row_ids
from kvstore.errors import ArgumentTypeError, InvalidArgumentError

# Keys, and for each an array or a list of them. A key may repeat.
Items: TypeAlias = tuple[tuple[Any, ...], list[Any]]

_KEY_TYPES = frozenset({int, str})


class Call:
    """All of its pushes happen before any of its pulls. No key is in two pushes."""

    __slots__ = (
        "afterwards", "error", "learning_rate", "priority",
        "pulls", "pushes", "row_pulls", "row_pushes",
    )  # fmt: skip

    def __init__(self, priority: float = 0) -> None:
        self.pushes: Sequence[Group] = ()
        self.row_pushes: Sequence[RowGroup] = ()
        self.pulls: Sequence[Group] = ()
        self.row_pulls: Sequence[RowGroup] = ()
        self.priority = priority if type(priority) is int else checked_priority(priority)
        self.learning_rate: float | None = None  # at the time of the call
        self.afterwards: list[Callable[[], None]] = []
        self.error: BaseException | None = None

    @property
    def is_round_trip(self) -> bool:
        """Whether it is one group in and the same keys out, which a store can do in one pass."""
        pushes, pulls = self.pushes, self.pulls
        if len(pushes) != 1 or len(pulls) != 1 or self.row_pushes or self.row_pulls:
            return False
        return pushes[0].keys is pulls[0].keys

    def keys(self) -> set[Key]:
        dense = (key for group in (*self.pushes, *self.pulls) for key in group.keys.keys)
        return {*dense, *(group.spec.key for group in (*self.row_pushes, *self.row_pulls))}

    def deliver(self) -> None:
        """Finish the caller's `out`s, once the store has done its part."""
        for group in self.pulls:
            if group.stand_ins:
                group.deliver()
        for step in self.afterwards:
            step()


def is_many(key: Any) -> bool:
    if type(key) is str or type(key) is int:
        return False
    if isinstance(key, np.ndarray):
        return key.ndim > 0
    return hasattr(key, "__iter__") and not isinstance(key, str | bytes | set | frozenset)


def paired(key: Any, value: Any, name: str) -> Items:
    """One key or many, each with its share of `value`, the argument called `name`."""
    if type(key) is str or type(key) is int:
        return (key,), [value]
    if type(key) is not list and not is_many(key):
        return (checked_key(key),), [value]
    return each_with(listed(key), value, name)


def each_with(keys: tuple[Key, ...], value: Any, name: str) -> Items:
    if type(value) is not list:
        if not is_many(value) or hasattr(value, "shape") or isinstance(value, dict):
            raise InvalidArgumentError(
                f"{len(keys)} keys need a list as {name}, got {type(value).__name__}"
            )
        value = list(value)
    if len(value) != len(keys):
        raise InvalidArgumentError(
            f"{len(keys)} keys need {len(keys)} items in {name}, each an array or a list with "
            f"one for each device; got {len(value)}"
        )
    return keys, value


def listed(keys: Iterable[Any]) -> tuple[Key, ...]:
    keys = tuple(keys)
    # True and 1.0 would be found under the int that they equal.
    return keys if _KEY_TYPES.issuperset(map(type, keys)) else tuple(map(checked_key, keys))


def checked_priority(priority: Any) -> float:
    if not isinstance(priority, numbers.Real) or math.isnan(priority):
        raise ArgumentTypeError(f"priority must be a number, got {reprlib.repr(priority)}")
    return float(priority)


def detached(items: Items) -> Items:
    """`items` in lists of their own, for a call that outlives the caller's use of its lists."""
    return items[0], [list(value) if type(value) is list else value for value in items[1]]


def check_call(
    directory: Directory, pushed: Items | None, pulled: Items | None, priority: float
) -> Call:
    call = Call(priority)
    if pushed is not None:
        group = uniform_group(directory, *pushed, as_outs=False)
        if group is not None:
            call.pushes = (group,)
        else:
            _add_pushes(call, directory, *pushed)
    if pulled is not None:
        group = uniform_group(directory, *pulled, as_outs=True)
        if group is not None:
            call.pulls = (group,)
        else:
            keys, outs = pulled
            outs = [
                _dense_outs(call, directory[key], out) for key, out in zip(keys, outs, strict=True)
            ]
            pulled = keys, outs
            call.pulls = any_groups(directory, *pulled, as_outs=True)
        if call.pulls and outs_clash(call.pushes, call.pulls):
            call.pulls = any_groups(directory, *pulled, as_outs=True, stand_in_for_all=True)
    return call


def _add_pushes(call: Call, directory: Directory, keys: Sequence[Any], values: list[Any]) -> None:
    sparse: dict[Key, list[RowSparse]] = {}
    dense_keys, dense_values = [], []
    for key, value in zip(keys, values, strict=True):
        key = directory[key].key
        pieces = [as_row_sparse(array) for array in per_device(value)]
        if any(pieces):
            sparse.setdefault(key, []).extend(filter(None, pieces))
        if not pieces or not all(pieces):
            dense_keys.append(key)
            dense_values.append(value)
    for key in sparse.keys() & dense_keys:
        raise ArgumentTypeError(f"key {key!r}: one push cannot mix sparse and dense values")
    call.pushes = any_groups(directory, dense_keys, dense_values, as_outs=False)
    call.row_pushes = [
        _row_group(directory, key, [_pushed_rows(directory[key], piece) for piece in pieces])
        for key, pieces in sparse.items()
    ]


def _check_sparse_shape(spec: KeySpec, value: RowSparse) -> None:
    if value.shape != spec.shape:
        raise InvalidArgumentError(
            f"key {spec.key!r}: expected shape {spec.shape}, got {value.shape}"
        )


def _pushed_rows(spec: KeySpec, value: RowSparse) -> Rows:
    _check_sparse_shape(spec, value)
    ids = row_ids(value.indices, spec.shape, f"key {spec.key!r}")
    data = checked_view(spec, value.data, (len(ids), *spec.shape[1:]), as_out=False)
    return Rows(ids, intake.packed(data))


def _row_group(directory: Directory, key: Key, pieces: list[Rows]) -> RowGroup:
    keys = directory.select((key,))
    streams = current_streams([intake.device_of(piece.data) for piece in pieces])
    return RowGroup(keys.specs[0], int(keys.numbers[0]), pieces, streams)


def _dense_outs(call: Call, spec: KeySpec, out: Any) -> list[Array]:
    """`out`, with a dense array for each RowSparse, which then gets the rows that are not zero."""
    arrays = []
    for target in per_device(out):
        if isinstance(target, RowSparse):
            _check_sparse_shape(spec, target)
            arrays.append(np.empty(spec.shape, spec.dtype))
            call.afterwards.append(partial(_keep_nonzero_rows, target, arrays[-1]))
        else:
            arrays.append(target)
    return arrays


def _keep_nonzero_rows(out: RowSparse, dense: Array) -> None:
    ids = np.flatnonzero(dense.any(axis=tuple(range(1, dense.ndim))))
    _replace_rows(out, Rows(ids, dense[ids]))


def _replace_rows(out: RowSparse, rows: Rows) -> None:
    like = intake.view(out.data, "out")
    indices, data = (
        intake.converted(array, dtype, intake.device_of(like))
        for array, dtype in ((rows.ids, rows.ids.dtype), (rows.data, like.dtype))
    )
    if intake.is_tensor(out.data):
        indices, data = intake.as_tensor(indices), intake.as_tensor(data)
    out.indices, out.data = indices, data


def add_row_pulls(call: Call, directory: Directory, pulled: Items, wanted: list[Any]) -> None:
    """`wanted` has, for each key, one set of ids for all its outs or a list with one for each."""
    groups = list(call.row_pulls)
    for key, out, ids in zip(*pulled, wanted, strict=True):
        spec, outs = directory[key], per_device(out)
        subject = f"key {spec.key!r}"
        id_sets = ids if lists_id_sets(ids) else [ids]
        if len(id_sets) not in (1, len(outs)):
            raise InvalidArgumentError(f"{subject}: {len(outs)} outs, but {len(id_sets)} row_ids")
        pieces = []
        for position, target in enumerate(outs):
            chosen = row_ids(id_sets[position % len(id_sets)], spec.shape, subject)
            chosen, _ = distinct(np.sort(chosen))
            if isinstance(target, RowSparse):
                _check_sparse_shape(spec, target)
                like = intake.view(target.data, subject)
            else:
                like = checked_view(spec, target, spec.shape, as_out=True)
            shape = (len(chosen), *spec.shape[1:])
            pieces.append(Rows(chosen, intake.empty(shape, spec.dtype, intake.device_of(like))))
            call.afterwards.append(
                partial(_replace_rows, target, pieces[-1])
                if isinstance(target, RowSparse)
                else partial(intake.assign, like, pieces[-1].data, chosen)
            )
        groups.append(_row_group(directory, spec.key, pieces))
    call.row_pulls = groups


def lists_id_sets(ids: Any) -> bool:
    """Whether `ids` is a list of id arrays, as opposed to a list of ids."""
    return isinstance(ids, list | tuple) and any(
        isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) for item in ids[:1]
    )
