"""Values, update counts and optimizer state. The local stores and the server hold this class.

A table holds one flat range of each key (all of it, unless the key is sharded), cut into parts.
Parts are numbered in the order they were added, and are what is selected, counted and updated.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays.dtypes import FLOATS, HALVES, DType, HostArray, Indices, widened
from kvstore.arrays.intake import Array, address_of
from kvstore.arrays.keys import KeySet, KeySpec
from kvstore.initializer import Initializer
from kvstore.kernels import scan
from kvstore.kernels.rows import SummedRows, row_spans
from kvstore.kernels.slabs import zeros
from kvstore.kernels.sweep import ASSIGN, NOTHING, Backend, Operands, Rules, Segments, Sweep
from kvstore.kernels.trace import Rule
from kvstore.optimizer import Optimizer
from kvstore.recent import Recent

PART_BYTES = 1 << 20
VALUE = ""  # among the names of a key's arrays, the value's
MASTER = "master"  # the float32 weight that `multi_precision` keeps

Sums = NDArray[np.float64]


def part_starts(dtype: DType, start: int, stop: int) -> range:
    """Where each part of a flat range begins. An empty range has no parts."""
    return range(start, stop, PART_BYTES // dtype.itemsize)


def state_names(spec: KeySpec, optimizer: Optimizer | None) -> tuple[str, ...]:
    """The arrays that `optimizer` keeps beside a key's value, each of its widened dtype."""
    if optimizer is None or not spec.optimize or spec.dtype not in FLOATS:
        return ()
    has_master = optimizer.multi_precision and spec.dtype in HALVES
    return (MASTER,) * has_master + optimizer.state_names()


@dataclass(eq=False, slots=True)
class Entry:
    """The range of one key that a table holds."""

    spec: KeySpec
    start: int
    stop: int
    parts: range
    value: Array
    address: int  # of the value
    state: Array = None  # a row for each of `state_names`, made when first needed
    state_names: tuple[str, ...] = ()


class Part(NamedTuple):
    entry: Entry
    start: int  # in the key
    size: int


@dataclass(eq=False)
class Selection:
    """Parts of one dtype, and where each one's sources and outs are: see `Segments`."""

    parts: Indices
    dtype: DType
    rows: Any
    offsets: Any
    # The rest is derived, and holds while the table's epoch is this one.
    epoch: int = -1
    has_state: bool = False
    segments: Any = None
    kinds: list[tuple[float, float] | None] = field(default_factory=list)  # (lr_mult, wd_mult)
    choice: Any = None  # each part's position in `kinds`


class Table:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.entries: list[Entry] = []
        self.parts: list[Part] = []
        self.optimizer: Optimizer | None = None
        self._counts = np.zeros(64, np.int64)  # updates of each part by this optimizer
        self._epoch = 0
        self._rules: Recent[tuple[float, float, int], Rule] = Recent(256)

    def add(self, ranges: Sequence[tuple[KeySpec, int, int]]) -> list[Entry]:
        """Hold these flat ranges of keys, as zeros. If memory runs out, none is added."""
        sizes = [(stop - start, spec.dtype) for spec, start, stop in ranges]
        for (spec, start, stop), placed in zip(ranges, zeros(self.backend, sizes), strict=True):
            starts, first = part_starts(spec.dtype, start, stop), len(self.parts)
            entry = Entry(spec, start, stop, range(first, first + len(starts)), *placed)
            self.parts += [Part(entry, at, min(starts.step, stop - at)) for at in starts]
            self.entries.append(entry)
        if len(self.parts) > len(self._counts):
            self._counts = np.concatenate([self._counts, np.zeros(len(self.parts), np.int64)])
        return self.entries[len(self.entries) - len(ranges) :]

    def fill(self, entry: Entry, rule: Initializer) -> None:
        for start, block in rule.blocks(entry.start, entry.stop):
            self.backend.write(entry.value[start - entry.start :][: len(block)], block)

    def configure(self, optimizer: Optimizer | None, keep_state: bool = False) -> None:
        """Use `optimizer`, which nobody else may change, from the next update on."""
        self.optimizer = optimizer
        self._epoch += 1
        self._rules.clear()
        if not keep_state:
            self._counts[:] = 0
            for entry in self.entries:
                entry.state, entry.state_names = None, ()

    def select(self, parts: Sequence[int], rows: Any = 0, offsets: Any = 0) -> Selection:
        dtype = self.parts[parts[0]].entry.spec.dtype
        return Selection(np.array(parts, np.int64), dtype, rows, offsets)

    def select_keys(self, keys: KeySet) -> list[Selection]:
        """Whole keys, whose entries are in directory order: a selection for each dtype."""
        selections: list[Selection] | None = keys.plans.get(self)
        if selections is None:
            by_dtype: dict[DType, list[tuple[int, int, int]]] = {}
            for row, number in enumerate(keys.numbers.tolist()):
                entry = self.entries[number]
                for part in entry.parts:
                    places = by_dtype.setdefault(entry.spec.dtype, [])
                    places.append((part, row, self.parts[part].start))
            selections = keys.plans[self] = [
                self.select(*zip(*places, strict=True)) for places in by_dtype.values()
            ]
        return selections

    def read(self, selection: Selection, outs: Operands) -> None:
        self.backend.run(Sweep(self.segments(selection), NOTHING, outs))

    def write(self, selection: Selection, sources: Operands, divisor: int = 1) -> None:
        """Assign the sum of `sources`, whatever the optimizer."""
        self.backend.run(Sweep(self.segments(selection), sources, NOTHING, divisor))

    def update(
        self,
        selection: Selection,
        sources: Operands,
        outs: Operands = NOTHING,
        divisor: int = 1,
        learning_rate: float | None = None,
        source_dtype: DType | None = None,
        sums: Sums | None = None,
    ) -> None:
        """Sum, update and copy out.

        A formula that takes norms needs whole keys, or else `sums`: for each part, the total of
        what `measure` gave for all parts of its key.
        """
        if self.optimizer is None:
            segments, rules = self.segments(selection), None
        else:
            segments = self.segments(selection, with_state=True)
            rules = self._choose_rules(selection, learning_rate)
            if _measures(rules):
                if sums is None:
                    sums = self.measure(selection, sources, divisor, learning_rate, source_dtype)
                    sums = self._total_by_key(selection, sums)
                rules = self._choose_rules(selection, learning_rate, sums)
        self.backend.run(Sweep(segments, sources, outs, divisor, rules, 0, source_dtype))
        if rules is not None:
            scan.count_up(self._counts, selection.parts)

    def needs_norms(self, selection: Selection, learning_rate: float | None) -> bool:
        if self.optimizer is None:
            return False
        self.segments(selection, with_state=True)
        return _measures(self._choose_rules(selection, learning_rate))

    def measure(
        self,
        selection: Selection,
        sources: Operands,
        divisor: int,
        learning_rate: float | None,
        source_dtype: DType | None = None,
    ) -> Sums:
        """Each part's share of the sums of squares under the formula's norms."""
        segments = self.segments(selection, with_state=True)
        rules = self._choose_rules(selection, learning_rate)
        return self.backend.measure(
            Sweep(segments, sources, NOTHING, divisor, rules, 0, source_dtype)
        )

    def is_lazy(self, selection: Selection, learning_rate: float | None) -> bool:
        """Whether a sparse gradient leaves the other rows of this one key alone."""
        optimizer, spec = self.optimizer, self.parts[selection.parts[0]].entry.spec
        if optimizer is None or not optimizer.lazy_update or not spec.optimize:
            return False
        return not self.needs_norms(selection, learning_rate)

    def update_rows(
        self,
        selection: Selection,
        rows: SummedRows,
        divisor: int,
        learning_rate: float | None,
        source_dtype: DType | None = None,
    ) -> None:
        """Update consecutive parts of one key from a sparse gradient."""
        entry, start, stop = self.extent(selection)
        if not self.is_lazy(selection, learning_rate):
            dense = self.densify(entry.spec, start, stop, rows, source_dtype)
            offsets = [self.parts[part].start - start for part in selection.parts]
            whole = self.select(selection.parts.tolist(), 0, offsets)
            sources = Operands.row([address_of(dense)])
            self.update(whole, sources, NOTHING, divisor, learning_rate, dense.dtype)
            return
        rules = self._choose_rules(selection, learning_rate)
        assert rules is not None and len(rules.rules) == 1, "a key's parts are updated in step"
        segments = _row_segments(entry, rows.ids, start, stop)
        self.backend.run(Sweep(segments, rows.sources, NOTHING, divisor, rules, 0, source_dtype))
        scan.count_up(self._counts, selection.parts)

    def densify(
        self, spec: KeySpec, start: int, stop: int, rows: SummedRows, source_dtype: DType | None
    ) -> Array:
        """A flat range of a sparse sum as a new array, of the key's widened dtype."""
        dense = self.backend.zeros((stop - start,), widened(spec.dtype))
        entry = Entry(spec, start, stop, range(0), dense, address_of(dense))
        self.write_rows(entry, rows, source_dtype)
        return dense

    def write_rows(self, entry: Entry, rows: SummedRows, source_dtype: DType | None = None) -> None:
        """Assign some rows, whatever the optimizer."""
        segments = _row_segments(entry, rows.ids, entry.start, entry.stop)
        dtype = entry.spec.dtype if source_dtype is None else source_dtype
        self.backend.run(Sweep(segments, rows.sources, source_dtype=dtype))

    def read_rows(self, entry: Entry, ids: Indices, address: int) -> None:
        """Copy what this table holds of the rows `ids`, sorted and distinct, end to end."""
        spans = row_spans(ids, entry.spec.row_size, entry.start, entry.stop)
        segments = Segments.build(
            entry.spec.dtype,
            spans.sizes,
            offset=np.cumsum(spans.sizes) - spans.sizes,
            value=_value_place(entry, spans.starts),
        )
        self.backend.run(Sweep(segments, NOTHING, Operands.row([address])))

    def extent(self, selection: Selection) -> tuple[Entry, int, int]:
        """The entry and flat range of consecutive parts of one key."""
        first, last = self.parts[selection.parts[0]], self.parts[selection.parts[-1]]
        return first.entry, first.start, last.start + last.size

    def array(self, entry: Entry, name: str) -> Array:
        """The flat array itself: VALUE, or one of `state_names`."""
        if name == VALUE:
            return entry.value
        self._make_state(entry)
        return entry.state[entry.state_names.index(name)]

    def export(self, entry: Entry, name: str) -> Iterator[HostArray]:
        """One of an entry's arrays in consecutive pieces, each valid until the next update."""
        for piece in _pieces(self.array(entry, name)):
            yield self.backend.read(piece)

    def restore(self, entry: Entry, name: str, read_into: Callable[[HostArray], None]) -> None:
        """Replace one of an entry's arrays; `read_into` fills consecutive pieces of it."""
        for piece in _pieces(self.array(entry, name)):
            host = piece if isinstance(piece, np.ndarray) else np.empty(piece.shape, piece.dtype)
            read_into(host)
            if host is not piece:
                self.backend.write(piece, host)

    def count(self, entry: Entry) -> int:
        """How often this optimizer has updated the key."""
        return int(self._counts[entry.parts.start]) if entry.parts else 0

    def counts(self, selection: Selection) -> Indices:
        return self._counts[selection.parts]

    def set_count(self, entry: Entry, count: int) -> None:
        self._counts[entry.parts.start : entry.parts.stop] = count

    def segments(self, selection: Selection, with_state: bool = False) -> Segments:
        if selection.epoch != self._epoch or (with_state and not selection.has_state):
            self._plan(selection, with_state)
        segments: Segments = selection.segments
        return segments

    def _plan(self, selection: Selection, with_state: bool) -> None:
        places, kinds, choice = [], dict[tuple[float, float] | None, int](), []
        for number in selection.parts.tolist():
            entry, start, size = self.parts[number]
            if with_state:
                self._make_state(entry)
                choice.append(kinds.setdefault(self._kind(entry.spec), len(kinds)))
            places.append((size, _value_place(entry, start), *_state_place(entry, start)))
        sizes, values, states, strides = np.array(places, np.int64).T
        selection.segments = Segments.build(
            selection.dtype,
            sizes,
            row=selection.rows,
            offset=selection.offsets,
            value=values,
            state=states,
            stride=strides,
        )
        selection.kinds, selection.choice = list(kinds), np.array(choice, np.int64)
        selection.epoch, selection.has_state = self._epoch, with_state

    def _kind(self, spec: KeySpec) -> tuple[float, float] | None:
        optimizer = self.optimizer
        if optimizer is None or not spec.optimize or spec.dtype not in FLOATS:
            return None
        return optimizer.lr_mult.get(spec.key, 1.0), optimizer.wd_mult.get(spec.key, 1.0)

    def _make_state(self, entry: Entry) -> None:
        names = state_names(entry.spec, self.optimizer)
        if names == entry.state_names:
            return
        assert self.optimizer is not None
        state = self.backend.zeros((len(names), len(entry.value)), widened(entry.spec.dtype))
        with self.backend.active():
            for row, name in enumerate(names):
                if name in entry.state_names:  # a hyperparameter changed what else is kept
                    state[row] = entry.state[entry.state_names.index(name)]
                elif name == MASTER or name in self.optimizer.starts_as_weight():
                    state[row] = entry.value
        entry.state, entry.state_names = state, names

    def _choose_rules(
        self, selection: Selection, learning_rate: float | None, sums: Sums | None = None
    ) -> Rules | None:
        optimizer, kinds = self.optimizer, selection.kinds
        assert optimizer is not None
        rate = optimizer.learning_rate if learning_rate is None else learning_rate
        count = scan.common_count(self._counts, selection.parts)
        if len(kinds) == 1 and kinds[0] is None:
            return None
        if len(kinds) == 1 and count >= 0 and sums is None:
            return Rules((self._rule(rate, kinds[0], count),), None, optimizer.multi_precision)

        cases = np.column_stack([selection.choice, self._counts[selection.parts]])
        if sums is not None:
            cases = np.column_stack([cases, sums])
        rules: list[Rule] = []
        positions: dict[tuple[float, ...], int] = {}
        choice = []
        for case in map(tuple, cases.tolist()):
            if case not in positions:
                kind = kinds[int(case[0])]
                positions[case] = ASSIGN if kind is None else len(rules)
                if kind is not None:
                    rules.append(self._rule(rate, kind, int(case[1]), case[2:] or None))
            choice.append(positions[case])
        return Rules(tuple(rules), np.array(choice, np.int64), optimizer.multi_precision)

    def _rule(
        self, rate: float, kind: Any, count: int, sums: Sequence[float] | None = None
    ) -> Rule:
        assert self.optimizer is not None
        case = (rate * kind[0], self.optimizer.wd * kind[1], count)
        if sums is not None:
            return self.optimizer.rule(*case, sums)
        return self._rules.get(case) or self._rules.put(case, self.optimizer.rule(*case))

    def _total_by_key(self, selection: Selection, sums: Sums) -> Sums:
        firsts = [self.parts[part].entry.parts.start for part in selection.parts.tolist()]
        _, keys = np.unique(firsts, return_inverse=True)
        totals = np.zeros_like(sums)
        np.add.at(totals, keys, sums)
        return totals[keys]


def _measures(rules: Rules | None) -> bool:
    return rules is not None and bool(rules.rules[0].program.squared)


def _row_segments(entry: Entry, ids: Indices, start: int, stop: int) -> Segments:
    spans = row_spans(ids, entry.spec.row_size, start, stop)
    state, stride = _state_place(entry, spans.starts)
    return Segments.build(
        entry.value.dtype,
        spans.sizes,
        row=np.arange(spans.rows.start, spans.rows.stop),
        offset=spans.starts - ids[spans.rows] * entry.spec.row_size,
        value=_value_place(entry, spans.starts),
        state=state,
        stride=stride,
    )


def _value_place(entry: Entry, start: Any) -> Any:
    return entry.address + (start - entry.start) * entry.value.dtype.itemsize


def _state_place(entry: Entry, start: Any) -> tuple[Any, int]:
    if entry.state is None:
        return 0, 0
    itemsize = entry.state.dtype.itemsize
    return address_of(entry.state) + (start - entry.start) * itemsize, len(entry.value) * itemsize


def _pieces(array: Array) -> Iterator[Array]:
    step = 16 * PART_BYTES // array.dtype.itemsize
    return (array[start : start + step] for start in range(0, len(array), step))
