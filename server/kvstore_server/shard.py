"""This server's share of one job's keys: their names, their table, and bundles of their parts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvstore.arrays.dtypes import Indices, widened
from kvstore.arrays.keys import MAX_KEYS, Key, KeySpec
from kvstore.errors import (
    DuplicateKeyError,
    InvalidArgumentError,
    LimitError,
    ProtocolError,
    UnknownKeyError,
)
from kvstore.initializer import Initializer
from kvstore.kernels import cpu
from kvstore.optimizer import Optimizer
from kvstore.recent import Recent
from kvstore.table import VALUE, Entry, Selection, Table, state_names
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages
from kvstore.wire.limits import in_flight_limit

_KEY_OVERHEAD = 1024  # roughly what the records of one key take


class Budget:
    """The memory that all jobs' values and optimizer state may take together."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0

    def check(self, more: int, purpose: str) -> None:
        if more > 0 and self.held + more > self.limit:
            raise LimitError(
                f"{purpose} needs {more:,} bytes on a server that holds {self.held:,}; "
                f"its limit (--max-memory) is {self.limit:,}"
            )


class Bundle:
    """Parts of one dtype, in the order of a payload."""

    def __init__(self, table: Table, numbers: list[int]) -> None:
        self._table = table
        self.parts = frozenset(numbers)
        members = [table.parts[number] for number in numbers]
        self.entries = list(dict.fromkeys(member.entry for member in members))
        self.dtype = self.entries[0].spec.dtype
        if len(self.parts) < len(numbers) or any(e.spec.dtype != self.dtype for e in self.entries):
            raise ProtocolError("the parts of a request must be distinct and of one dtype")
        self.sizes = np.array([member.size for member in members], np.int64)
        self.offsets: Indices = np.cumsum(self.sizes) - self.sizes
        self.size = int(self.sizes.sum())
        self.nbytes = self.size * self.dtype.itemsize
        self.packed = table.select(numbers, 0, self.offsets)  # for one address a payload

    @cached_property
    def scattered(self) -> Selection:
        """For payloads that have an address for each part."""
        return self._table.select(self.packed.parts.tolist(), np.arange(len(self.parts)), 0)

    @cached_property
    def views(self) -> list[memoryview]:
        """The values themselves."""
        return self.array_views(VALUE)

    def array_views(self, name: str) -> list[memoryview]:
        """The parts of the values, or of the optimizer state called `name`."""
        views = []
        for number in self.packed.parts.tolist():
            entry, start, size = self._table.parts[number]
            if name not in (VALUE, *state_names(entry.spec, self._table.optimizer)):
                raise InvalidArgumentError(f"key {entry.spec.key!r} has no state called {name!r}")
            piece = self._table.array(entry, name)[start - entry.start :][:size]
            views.append(piece.view(np.uint8).data)
        return views

    def positions(self, other: "Bundle") -> Indices:
        """Where each of `other`'s parts is in this bundle."""
        return np.array([self._position[n] for n in other.packed.parts.tolist()], np.int64)

    @cached_property
    def _position(self) -> dict[int, int]:
        return {number: position for position, number in enumerate(self.packed.parts.tolist())}


@dataclass
class Record:
    entry: Entry
    bounds: tuple[int, ...]
    creator: object  # None once the key is open

    @property
    def shards(self) -> int:
        return sum(start < stop for start, stop in pairwise(self.bounds))


class _NewKey(NamedTuple):
    spec: KeySpec
    rule: Initializer | None
    bounds: tuple[int, ...]
    start: int
    stop: int


class Shard:
    def __init__(self, index: int, servers: int, budget: Budget) -> None:
        self.table = Table(cpu)
        self.records: dict[Key, Record] = {}
        self.server_bytes = [0] * servers
        self.held_bytes = 0
        self.in_flight_limit = in_flight_limit(0, 0)
        self.rounds_applied: Counter[int] = Counter()  # by part; counted only for checkpoints
        self._index = index
        self._budget = budget
        self._unopened: list[Record] = []
        self._bundles: Recent[bytes, Bundle] = Recent()

    @property
    def is_whole(self) -> bool:
        """Whether no key has had a round on only some of its parts."""
        counts = self.rounds_applied
        return all(len({counts[part] for part in entry.parts}) < 2 for entry in self.table.entries)

    def bundle(self, packed: bytes) -> Bundle:
        """The bundle that a request's `parts` name."""
        bundle = self._bundles.get(packed)
        if bundle is None:
            numbers = np.frombuffer(packed, "<u4").tolist() if len(packed) % 4 == 0 else []
            if not numbers or max(numbers) >= len(self.table.parts):
                raise ProtocolError("a request names no parts, or parts that do not exist")
            bundle = self._bundles.put(packed, Bundle(self.table, numbers), len(numbers))
        return bundle

    def bundle_of(self, parts: frozenset[int]) -> Bundle:
        return self.bundle(np.array(sorted(parts), "<u4").tobytes())

    def plan(self, keys: Sequence[pb.Key], planned_bytes: int) -> int:
        """Check `keys` for `create`, on top of `planned_bytes`. Returns the new total."""
        return self._check_new(keys, planned_bytes)[1]

    def create(self, keys: Sequence[pb.Key], creator: object) -> list[pb.Key]:
        """A key that is not open yet is replaced: its creator has died or given up."""
        new, more = self._check_new(keys, 0)
        entries = self.table.add([(key.spec, key.start, key.stop) for key in new])
        self._hold(more)
        for entry, key in zip(entries, new, strict=True):
            if key.rule is not None:
                self.table.fill(entry, key.rule)
            self.records[entry.spec.key] = record = Record(entry, key.bounds, creator)
            self._unopened.append(record)
            for server, (start, stop) in enumerate(pairwise(key.bounds)):
                self.server_bytes[server] += (stop - start) * entry.spec.dtype.itemsize
        parts = len(self.table.parts)
        self.in_flight_limit = in_flight_limit(parts, self.server_bytes[self._index])
        self._bundles.capacity = 4096 + 8 * parts
        return self.describe([key.spec.key for key in new])

    def open(self, creator: object) -> None:
        for record in self._unopened:
            if record.creator is creator:
                record.creator = None
        self._unopened = [record for record in self._unopened if record.creator is not None]

    def discard(self, creator: object) -> None:
        """The keys keep their memory and part numbers, which requests may still refer to."""
        self._unopened = [record for record in self._unopened if record.creator is not creator]

    def is_open(self, key: Key) -> bool:
        return key in self.records and self.records[key].creator is None

    def describe(self, keys: Sequence[Key]) -> list[pb.Key]:
        described = []
        for key in keys:
            entry, bounds = self.records[key].entry, self.records[key].bounds
            count = self.table.count(entry)
            described.append(
                messages.key_message(
                    entry.spec, bounds, first_part=entry.parts.start, updates=count
                )
            )
        return described

    def set_counts(self, keys: Sequence[pb.Key]) -> None:
        names = list(map(messages.read_key_name, keys))
        for name, key in zip(names, keys, strict=True):
            if name not in self.records:
                raise UnknownKeyError(f"key {name!r} is not initialised")
            if key.updates >= 2**62:
                raise LimitError(f"key {name!r}: {key.updates} updates are too many")
        for name, key in zip(names, keys, strict=True):
            self.table.set_count(self.records[name].entry, key.updates)

    def configure(self, optimizer: Optimizer | None, keep_state: bool, dry_run: bool) -> None:
        entries = self.table.entries
        more = (
            sum(_bytes_for(e.spec, e.stop - e.start, optimizer) for e in entries) - self.held_bytes
        )
        self._budget.check(more, "the optimizer's state")
        if not dry_run:
            self.table.configure(optimizer, keep_state)
            self._hold(more)

    def name_of(self, parts: frozenset[int]) -> str:
        """Some parts, as their keys in words."""
        first, *others = dict.fromkeys(self.table.parts[n].entry.spec.key for n in sorted(parts))
        return f"key {first!r}" + (f" and {len(others)} more" if others else "")

    def release(self) -> None:
        self._hold(-self.held_bytes)
        self._bundles.clear()
        self.table, self.records, self._unopened = Table(cpu), {}, []

    def _hold(self, more: int) -> None:
        self.held_bytes += more
        self._budget.held += more

    def _check_new(self, keys: Sequence[pb.Key], planned_bytes: int) -> tuple[list[_NewKey], int]:
        if len(self.table.entries) + len(keys) > MAX_KEYS:
            raise LimitError(f"a job may have at most {MAX_KEYS:,} keys")
        new: dict[Key, _NewKey] = {}
        for key in map(self._read_new, keys):
            name = key.spec.key
            if name in new or self.is_open(name):
                raise DuplicateKeyError(f"key {name!r} is already initialised")
            new[name] = key
            planned_bytes += _bytes_for(key.spec, key.stop - key.start, self.table.optimizer)
            self._budget.check(planned_bytes, f"init, up to key {name!r},")
        return list(new.values()), planned_bytes

    def _read_new(self, key: pb.Key) -> _NewKey:
        spec = messages.read_spec(key)
        bounds = tuple(key.bounds) or (0, spec.size)
        is_whole = (bounds[0], bounds[-1]) == (0, spec.size) and sorted(bounds) == list(bounds)
        if not is_whole or len(bounds) != len(self.server_bytes) + 1:
            raise InvalidArgumentError(
                f"key {spec.key!r}: its bounds do not cut it among the servers"
            )
        start, stop = bounds[self._index : self._index + 2]
        return _NewKey(spec, messages.read_initializer(key, spec), bounds, start, stop)


def _bytes_for(spec: KeySpec, size: int, optimizer: Optimizer | None) -> int:
    state = len(state_names(spec, optimizer)) * widened(spec.dtype).itemsize
    return _KEY_OVERHEAD + size * (spec.dtype.itemsize + state)
