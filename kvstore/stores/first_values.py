"""The arguments of `init`, checked; and new arrays for pulls that bring none."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from kvstore.arrays import intake
from kvstore.arrays.dtypes import supported
from kvstore.arrays.group import per_device
from kvstore.arrays.intake import HOST, Array
from kvstore.arrays.keys import Directory, Key, KeySpec, checked_key
from kvstore.arrays.sparse import RowSparse, as_row_sparse
from kvstore.errors import InvalidArgumentError
from kvstore.initializer import Initializer
from kvstore.stores.calls import Call, Items, check_call, lists_id_sets


class FirstValues:
    """New keys. Each starts as zeros, and is then filled by its rule or written by `call`."""

    def __init__(self, existing: Directory, items: Items, optimize: bool) -> None:
        self.keys = [checked_key(key) for key in items[0]]
        existing.check_new(self.keys)
        self.specs: list[KeySpec] = []
        self.rules: list[Initializer | None] = []
        self._written: dict[Key, Any] = {}
        sparse_specs = []
        for key, given in zip(self.keys, items[1], strict=True):
            subject = f"key {key!r}"
            if len(per_device(given)) != 1:
                raise InvalidArgumentError(
                    f"{subject}: init takes one array for each key, got a list of {len(given)}"
                )
            (value,) = per_device(given)
            if isinstance(value, Initializer):
                self.specs.append(KeySpec(key, value.shape, value.dtype, bool(optimize)))
                self.rules.append(value)
                continue
            sparse = None if type(value) is np.ndarray else as_row_sparse(value)
            data = intake.view(sparse.data if sparse else value, subject)
            shape, dtype = (sparse or data).shape, supported(data.dtype, subject)
            self.specs.append(KeySpec(key, shape, dtype, bool(optimize), intake.device_of(data)))
            self.rules.append(None)
            self._written[key] = sparse or data
            if sparse:
                sparse_specs.append(self.specs[-1])
        if sparse_specs:  # their rows are still unchecked
            self.call(self.directory(), self._written.keys() - {s.key for s in sparse_specs})

    def directory(self) -> Directory:
        """One of just these keys."""
        directory = Directory()
        directory.add(self.specs)
        return directory

    def call(self, directory: Directory, skip: Container[Key] = ()) -> Call:
        """The values as the pushes of a call, once `directory` has the keys."""
        keys = tuple(key for key in self._written if key not in skip)
        return check_call(directory, (keys, [self._written[key] for key in keys]), None, 0)


def new_outs(directory: Directory, keys: Sequence[Any]) -> list[Array]:
    known = directory.recall(tuple(keys))
    specs = known.specs if known else [directory[key] for key in keys]
    return [intake.empty(spec.shape, spec.dtype, spec.device) for spec in specs]


def new_row_outs(directory: Directory, keys: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    def new(spec: KeySpec) -> RowSparse:
        out = RowSparse.empty(spec.shape, spec.dtype)
        if spec.device != HOST:
            out.data = intake.empty(out.data.shape, spec.dtype, spec.device)
        return out

    return [
        [new(directory[key]) for _ in ids] if lists_id_sets(ids) else new(directory[key])
        for key, ids in zip(keys, wanted, strict=True)
    ]
