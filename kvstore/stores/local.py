"""The `local` store: one table in this process's memory."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kvstore.arrays import intake
from kvstore.arrays.dtypes import DType, HostArray, Indices, widened
from kvstore.arrays.group import Group
from kvstore.arrays.intake import Array
from kvstore.arrays.keys import KeySet
from kvstore.arrays.sparse import RowGroup
from kvstore.comm.bridge import HostBridge
from kvstore.compression import Sender
from kvstore.kernels import cpu
from kvstore.kernels.rows import SummedRows, summed_rows
from kvstore.kernels.sweep import NOTHING, Operands, Segments, Sweep
from kvstore.optimizer import Optimizer
from kvstore.settings import Settings
from kvstore.stores.base import KVStore
from kvstore.stores.calls import Call
from kvstore.stores.first_values import FirstValues
from kvstore.table import Entry, Selection, Table


class LocalStore(KVStore):
    """Sums, updates and copies out in one pass on the host. GPU arrays are copied to and fro."""

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._table = Table(cpu)
        self._bridge = HostBridge(settings.timeout)
        self._senders: list[Sender] = []

    def _create(self, first: FirstValues) -> None:
        entries = self._table.add([(spec, 0, spec.size) for spec in first.specs])
        self._directory.add(first.specs)
        for entry, rule in zip(entries, first.rules, strict=True):
            if rule is not None:
                self._table.fill(entry, rule)
        call = first.call(self._directory)
        for group in call.pushes:
            if group.on_host:
                for selection in self._table.select_keys(group.keys):
                    self._table.write(selection, Operands.of(group.addresses))
            else:
                self._bridge.copy_into(group, [entry.value for _, entry in self._held(group.keys)])
        for rows in call.row_pushes:
            rows = self._bridge.rows_to_host(rows)
            self._table.write_rows(self._table.entries[rows.number], _summed(rows))

    def _start(self, call: Call) -> bool:
        if call.is_round_trip and self._updater is None and call.pulls[0].on_host:
            self._push(call.pushes[0], call.learning_rate, Operands.of(call.pulls[0].addresses))
            return True
        for group in call.pushes:
            self._push(group, call.learning_rate, NOTHING)
        for rows in call.row_pushes:
            self._push_rows(rows, call.learning_rate)
        for group in call.pulls:
            self._pull(group)
        for rows in call.row_pulls:
            self._pull_rows(rows)
        return True

    def _push(self, group: Group, learning_rate: float | None, outs: Operands) -> None:
        keys = group.keys
        addresses = (group if group.on_host else self._bridge.copy_to_host(group)).addresses
        if self._compression is not None:
            columns = enumerate(np.hsplit(addresses, addresses.shape[1]))
            addresses = np.hstack([self._sender(n).compress(keys, column) for n, column in columns])
        self._update(keys, addresses, learning_rate, outs)

    def _update(
        self, keys: KeySet, addresses: Indices, learning_rate: float | None, outs: Operands
    ) -> None:
        divisor = addresses.shape[1] if self._is_mean else 1
        if self._updater is not None:
            for (table, entry), row in zip(self._held(keys), addresses, strict=True):
                self._merge_for_updater(table, entry, row, divisor)
            return
        for selection in self._table.select_keys(keys):
            self._table.update(selection, Operands.of(addresses), outs, divisor, learning_rate)

    def _push_rows(self, rows: RowGroup, learning_rate: float | None) -> None:
        selections = self._table.select_keys(self._directory.select((rows.spec.key,)))
        self._update_rows(self._bridge.rows_to_host(rows), selections, learning_rate)

    def _pull(self, group: Group) -> None:
        with self._bridge.filled_on_host(group) as on_host:
            for selection in self._table.select_keys(group.keys):
                self._table.read(selection, Operands.of(on_host.addresses))

    def _pull_rows(self, rows: RowGroup) -> None:
        entry = self._table.entries[rows.number]
        with self._bridge.rows_filled_on_host(rows) as pieces:
            for piece in pieces:
                self._table.read_rows(entry, piece.ids, intake.address_of(piece.data))

    # The rest works wherever `_home` says that a key lives.

    def _home(self, number: int) -> tuple[Table, Entry]:
        return self._table, self._table.entries[number]

    def _held(self, keys: KeySet) -> list[tuple[Table, Entry]]:
        return [self._home(number) for number in keys.numbers.tolist()]

    def _update_rows(
        self, rows: RowGroup, selections: Sequence[Selection], learning_rate: float | None
    ) -> None:
        (table, entry), spec = self._home(rows.number), rows.spec
        divisor = len(rows.pieces) if self._is_mean else 1
        if self._updater is not None:
            merged = table.densify(spec, 0, spec.size, _summed(rows), None)
            with table.backend.active():
                merged = merged / widened(spec.dtype).type(divisor) if divisor > 1 else merged
                self._call_updater(entry, merged.astype(spec.dtype, copy=False))
            return
        for selection in selections:
            table.update_rows(selection, _summed(rows), divisor, learning_rate)

    def _merge_for_updater(
        self,
        table: Table,
        entry: Entry,
        sources: Indices,
        divisor: int,
        source_dtype: DType | None = None,
    ) -> None:
        with table.backend.active():
            merged = np.empty_like(entry.value)  # on a GPU too: CuPy answers NumPy's call
            segments = Segments.build(merged.dtype, [merged.size], value=intake.address_of(merged))
            operands = Operands.of(sources[None])
            table.backend.run(Sweep(segments, operands, NOTHING, divisor, None, 0, source_dtype))
            self._call_updater(entry, merged)

    def _call_updater(self, entry: Entry, merged: Array) -> None:
        assert self._updater is not None
        spec = entry.spec
        if spec.optimize:
            self._updater(spec.key, merged.reshape(spec.shape), entry.value.reshape(spec.shape))
        else:
            entry.value[:] = merged

    def _configure(self, optimizer: Optimizer | None, keep_state: bool) -> None:
        self._table.configure(optimizer, keep_state)

    def _interrupt(self, reason: BaseException) -> None:
        self._bridge.gpus.hurry()

    def _shut_down(self, leaving: bool) -> None:
        self._bridge.close()
        self._directory.clear()
        self._table, self._senders = Table(cpu), []

    def _export(self, keys: KeySet, name: str) -> Iterator[HostArray]:
        for table, entry in self._held(keys):
            yield from table.export(entry, name)

    def _restore(self, keys: KeySet, name: str, read_into: Callable[[HostArray], None]) -> None:
        for table, entry in self._held(keys):
            table.restore(entry, name, read_into)

    def _update_counts(self, keys: KeySet) -> list[int]:
        return [table.count(entry) for table, entry in self._held(keys)]

    def _set_update_counts(self, keys: KeySet, counts: Sequence[int]) -> None:
        for (table, entry), count in zip(self._held(keys), counts, strict=True):
            table.set_count(entry, count)

    def _sender(self, position: int) -> Sender:
        assert self._compression is not None
        while len(self._senders) <= position:
            self._senders.append(Sender(self._compression, self._directory, cpu))
        return self._senders[position]


def _summed(rows: RowGroup) -> SummedRows:
    pieces = [(piece.ids, intake.address_of(piece.data)) for piece in rows.pieces]
    return summed_rows(pieces, rows.spec.row_size * rows.spec.dtype.itemsize)
