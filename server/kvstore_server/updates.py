"""Carries out rounds and reads on a shard's table."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from kvstore.arrays.dtypes import DType, widened
from kvstore.arrays.intake import memory_at
from kvstore.arrays.keys import Key
from kvstore.kernels.sweep import NOTHING, Operands
from kvstore.table import Selection, Sums
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages
from kvstore.wire.buffers import Buffer, Pool
from kvstore.wire.limits import DIRECT_PART_BYTES
from kvstore_server.rounds import Round
from kvstore_server.shard import Bundle, Shard
from kvstore_server.task import Task, rows_of

_element: Callable[[Task], DType] = attrgetter("element")


@dataclass(slots=True)
class _Update:
    """A round, laid out for the table."""

    round: Round[Task]
    bundle: Bundle
    selection: Selection
    sources: Operands
    element: DType
    divisor: int
    learning_rate: float | None


@dataclass
class _Norms:
    """One update of one key, while its sums of squares are gathered from parts and servers."""

    by_part: dict[int, Sums] = field(default_factory=dict)
    offer: pb.Norms | None = None
    total: Sums | None = None


class Updates:
    """`offer` passes this server's share of a norm to the workers, who bring back the total."""

    def __init__(
        self,
        shard: Shard,
        pool: Pool,
        is_mean: bool,
        values_hold_still: bool,
        offer: Callable[[pb.Norms], None],
    ) -> None:
        self.generation = 0  # of the optimizer
        self.learning_rate: float | None = None
        self._shard = shard
        self._pool = pool
        self._is_mean = is_mean
        # In rounds, a value cannot change until the worker that is pulling it pushes again.
        self._values_hold_still = values_hold_still
        self._offer = offer
        self._held: list[tuple[_Update, Sums, list[_Norms | None]]] = []
        self._norms: dict[tuple[Key, int], _Norms] = {}
        self._copies: weakref.WeakValueDictionary[Bundle, Buffer] = weakref.WeakValueDictionary()

    def apply(self, due: Round[Task]) -> Sequence[Round[Task]]:
        """The rounds that are now applied: usually just `due`, but one may wait for norms."""
        pushes, table = due.pushes, self._shard.table
        bundle = pushes[0].bundle
        if len(bundle.parts) != len(due.parts):
            bundle = self._shard.bundle_of(due.parts)
        divisor = sum([push.header.arrays or 1 for push in pushes]) if self._is_mean else 1
        if table.optimizer is not None:
            for push in reversed(pushes):
                if push.header.HasField("learning_rate"):
                    self.learning_rate = push.header.learning_rate
        rate = self.learning_rate
        if not self._values_hold_still:
            self._copies.clear()

        if pushes[0].row_ids is not None and self._apply_lazily(pushes, bundle, divisor):
            return (due,)
        update = self._lay_out(due, bundle, divisor, rate)
        if table.optimizer is not None and table.needs_norms(update.selection, rate):
            self._measure(update)
            return self._apply_held()
        self._run(update, None)
        return (due,)

    def take_totals(self, totals: Sequence[pb.Norms]) -> Sequence[Round[Task]]:
        """Several workers bring each total; all but the first are ignored."""
        for total in totals:
            name = messages.read_key_name(total.key), total.key.updates
            offer = self._norms[name].offer if name in self._norms else None
            if offer and (total.generation, len(total.sums)) == (offer.generation, len(offer.sums)):
                self._norms.pop(name).total = np.array(total.sums)
        return self._apply_held()

    def release(self) -> None:
        self._held.clear()

    def open_offers(self) -> list[pb.Norms]:
        return [norms.offer for norms in self._norms.values() if norms.offer]

    def read(self, task: Task) -> Sequence[memoryview]:
        """Do the reading of a request, and return what its reply must carry."""
        bundle, table = task.bundle, self._shard.table
        task.drop_payload()
        if task.row_ids is not None:
            if task.target is None:
                self._lend_target(task, task.row_bytes)
            table.read_rows(bundle.entries[0], task.row_ids, int(task.target or 0))
        elif task.header.array:
            views = bundle.array_views(task.header.array)
            if task.target is None:
                self._lend_target(task, task.reply_size)
            for view, piece in _beside(views, int(task.target or 0)):
                piece[:] = view
        elif task.target is None and self._sends_values(bundle):
            return bundle.views
        elif task.target is None and not self._values_hold_still:
            task.reply_buffer = self._copies.get(bundle)
            if task.reply_buffer is None:  # readers of one version share one copy
                self._copies[bundle] = buffer = self._lend_target(task, bundle.nbytes)
                table.read(bundle.packed, Operands.row([buffer.address]))
        elif not task.is_filled:
            if task.target is None:
                self._lend_target(task, bundle.nbytes)
            if isinstance(task.target, np.ndarray):
                table.read(bundle.scattered, Operands.of(task.target[:, None]))
            else:
                table.read(bundle.packed, Operands.row([task.target or 0]))
        return () if task.reply_buffer is None else (task.reply_buffer.memory,)

    def write(self, task: Task) -> None:
        bundle, table, address = task.bundle, self._shard.table, int(task.source)
        self._copies.clear()
        if task.row_ids is not None:
            table.write_rows(bundle.entries[0], rows_of([task]), task.element)
        elif task.header.array:
            for view, piece in _beside(bundle.array_views(task.header.array), address):
                view[:] = piece
        else:
            table.write(bundle.packed, Operands.row([address]))
        task.drop_payload()

    def _sends_values(self, bundle: Bundle) -> bool:
        """Whether a socket may read the table itself."""
        return self._values_hold_still and bundle.nbytes >= DIRECT_PART_BYTES * len(bundle.parts)

    def _lend_target(self, task: Task, nbytes: int) -> Buffer:
        task.reply_buffer = buffer = self._pool.take(nbytes)
        task.target = buffer.address
        return buffer

    def _apply_lazily(self, pushes: list[Task], bundle: Bundle, divisor: int) -> bool:
        table, rate = self._shard.table, self.learning_rate
        if any(push.row_ids is None for push in pushes) or not table.is_lazy(bundle.packed, rate):
            return False
        element = self._common_element(pushes, bundle)
        rows = rows_of(pushes)
        for run in _consecutive(sorted(bundle.parts)):
            selection = bundle.packed if len(run) == len(bundle.parts) else table.select(run)
            table.update_rows(selection, rows, divisor, rate, element)
        return True

    def _lay_out(self, due: Round[Task], bundle: Bundle, divisor: int, rate: Any) -> _Update:
        pushes, are_packed = due.pushes, True
        for push in pushes:
            if push.row_ids is not None:
                push.densify(self._shard.table)
            elif push.is_coded:
                push.decode(self._pool)
            are_packed &= push.bundle is bundle and not push.is_scattered
        element = self._common_element(pushes, bundle)
        if are_packed:
            sources = Operands.row([push.source for push in pushes])  # type: ignore[misc]
            return _Update(due, bundle, bundle.packed, sources, element, divisor, rate)
        columns = [push.part_addresses(push.source, element.itemsize, bundle) for push in pushes]
        sources = Operands.of(np.stack(columns, axis=1))
        return _Update(due, bundle, bundle.scattered, sources, element, divisor, rate)

    def _run(self, update: _Update, sums: Sums | None) -> None:
        bundle, readers = update.bundle, []
        lends = self._values_hold_still and not self._sends_values(bundle)
        for push in update.round.pushes:
            if push.kind == pb.PUSH_PULL and push.bundle is bundle:
                if push.target is None and lends:
                    self._lend_target(push, bundle.nbytes)
                if push.target is not None:
                    push.is_filled = True
                    readers.append(push)
        outs = NOTHING
        if readers and update.selection is bundle.packed:
            outs = Operands.row([push.target for push in readers])  # type: ignore[misc]
        elif readers:
            size = bundle.dtype.itemsize
            columns = [push.part_addresses(push.target, size, bundle) for push in readers]  # type: ignore[arg-type]
            outs = Operands.of(np.stack(columns, axis=1))
        self._shard.table.update(
            update.selection,
            update.sources,
            outs,
            update.divisor,
            update.learning_rate,
            update.element,
            sums,
        )

    def _common_element(self, pushes: list[Task], bundle: Bundle) -> DType:
        """Widen the pushes that need it, if workers chose different encodings."""
        element, *others = set(map(_element, pushes))
        if not others:
            return element
        element = widened(bundle.dtype)
        for push in pushes:
            if push.element != element:
                push.widen(element)
        return element

    def _measure(self, update: _Update) -> None:
        table, selection = self._shard.table, update.selection
        sums = table.measure(
            selection, update.sources, update.divisor, update.learning_rate, update.element
        )
        waits_for: list[_Norms | None] = []
        counts = table.counts(selection).tolist()
        for number, count, row in zip(selection.parts.tolist(), counts, sums, strict=True):
            entry = table.parts[number].entry
            if not entry.spec.optimize:
                waits_for.append(None)
                continue
            name = entry.spec.key, count
            norms = self._norms.setdefault(name, _Norms())
            waits_for.append(norms)
            norms.by_part[number] = row
            if len(norms.by_part) < len(entry.parts):
                continue
            share = sum((norms.by_part[part] for part in entry.parts), np.zeros_like(row))
            shards = self._shard.records[entry.spec.key].shards
            if shards == 1:
                self._norms.pop(name).total = share
            else:
                key = messages.key_name(entry.spec.key, updates=count)
                norms.offer = pb.Norms(
                    key=key, sums=share.tolist(), shards=shards, generation=self.generation
                )
                self._offer(norms.offer)
        self._held.append((update, sums, waits_for))

    def _apply_held(self) -> list[Round[Task]]:
        applied, still_held = [], []
        for held in self._held:
            update, sums, waits_for = held
            if any(norms and norms.total is None for norms in waits_for):
                still_held.append(held)
                continue
            for row, norms in zip(sums, waits_for, strict=True):
                row[:] = norms.total if norms else 0
            self._run(update, sums)
            applied.append(update.round)
        self._held = still_held
        return applied


def _beside(views: list[memoryview], address: int) -> Iterator[tuple[memoryview, memoryview]]:
    """Each view, with its piece of a payload at `address`."""
    for view in views:
        yield view, memory_at(address, len(view))
        address += len(view)


def _consecutive(numbers: list[int]) -> list[list[int]]:
    gaps = np.flatnonzero(np.diff(numbers) > 1) + 1
    return [run.tolist() for run in np.split(np.array(numbers), gaps)]
