"""Where the keys of a GPU store live.

A key starts in the host's table. It moves to a GPU, with its state, when its placement says so or
when it is first pushed from GPUs, and then it stays there.
"""

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvstore.arrays import cuda
from kvstore.arrays.intake import HOST
from kvstore.arrays.keys import Key, checked_key
from kvstore.errors import InvalidArgumentError
from kvstore.kernels.cuda import CudaBackend
from kvstore.optimizer import Optimizer
from kvstore.placement import Placement
from kvstore.table import VALUE, Entry, Table, state_names


class Homes:
    def __init__(self, host: Table, placement: Any) -> None:
        self.moved: dict[int, tuple[Table, Entry]] = {}  # by position in the directory
        self.placed = _read_placement(placement)
        self._is_complete = isinstance(placement, Placement)
        self._host = host
        self._tables: dict[CudaBackend, Table] = {}
        self._loads: Counter[CudaBackend] = Counter()

    def check_new(self, keys: Sequence[Key]) -> None:
        for key in keys:
            if self._is_complete and key not in self.placed:
                raise InvalidArgumentError(
                    f"key {key!r} is not a layer of the placement; give the store "
                    "placement.of_keys({key: layer}) instead"
                )

    def rank_of(self, number: int) -> CudaBackend | None:
        backend = self.moved[number][0].backend if number in self.moved else None
        return backend if isinstance(backend, CudaBackend) else None

    def settle(self, numbers: Sequence[int], ranks: Sequence[CudaBackend]) -> None:
        """Give each key that has no place yet to the rank that holds least, largest key first."""
        specs = {number: self._host.entries[number].spec for number in numbers}
        free = [
            n for n, spec in specs.items() if n not in self.moved and spec.key not in self.placed
        ]
        for number in sorted(free, key=lambda number: -specs[number].nbytes):
            self.move(number, min(ranks, key=self._loads.__getitem__))

    def move(self, number: int, rank: CudaBackend) -> None:
        if rank not in self._tables:
            self._tables[rank] = Table(rank)
            self._tables[rank].configure(self._host.optimizer)
        table, old = self._tables[rank], self._host.entries[number]
        (new,) = table.add([(old.spec, old.start, old.stop)])
        copy_entry(self._host, old, table, new)
        self.moved[number] = table, new
        self._loads[rank] += old.spec.nbytes
        old.value, old.state, old.state_names = np.empty(0, old.spec.dtype), None, ()

    def configure(self, optimizer: Optimizer | None, keep_state: bool) -> None:
        for table in self._tables.values():
            table.configure(optimizer, keep_state)


def copy_entry(host: Table, old: Entry, table: Table, new: Entry) -> None:
    """Copy a value, its state and its count from a table on the host."""
    names = () if old.state is None else state_names(old.spec, host.optimizer)
    for name in (VALUE, *names):
        table.backend.write(table.array(new, name), host.array(old, name))
    table.set_count(new, host.count(old))


def _read_placement(placement: Any) -> dict[Key, int]:
    if isinstance(placement, Placement):
        layers: list[Key] = ["input", *range(placement.num_layers), "output"]
        placement = placement.of_keys({layer: layer for layer in layers})
    if placement is None:
        return {}
    if not isinstance(placement, Mapping):
        raise InvalidArgumentError(
            f"placement: expected a Placement or a dict from key to device, got {placement!r}"
        )
    placed = {checked_key(key): _device_number(device) for key, device in placement.items()}
    last = max(placed.values(), default=HOST)
    if last != HOST and last >= (count := cuda.cupy().cuda.runtime.getDeviceCount()):
        raise InvalidArgumentError(f"placement: there is no GPU {last}; this process sees {count}")
    return placed


def _device_number(device: Any) -> int:
    """From a number, a CuPy or PyTorch device, or a name such as "cuda:1" or "cpu"."""
    number = getattr(device, "id", device)
    if isinstance(number, int | np.integer) and number >= 0:
        return operator.index(number)
    name = str(device).strip().lower()
    if name in ("cpu", "host"):
        return HOST
    if found := re.fullmatch(r"(?:cuda:|gpu:)?(\d+)|cuda|gpu", name):
        return int(found[1] or 0)
    raise InvalidArgumentError(
        f'placement: expected a device such as 0, "cuda:0" or "cpu", got {device!r}'
    )
