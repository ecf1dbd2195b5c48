"""The `device` and `nccl` stores: keys spread over GPUs, and updated where they live.

A push is reduced to each key's GPU and a pull is broadcast from it. Until a key is pushed from a
GPU it is where `local` would keep it, so host arrays alone need neither a GPU nor CuPy.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kvstore.arrays import cuda
from kvstore.arrays.dtypes import BY_NAME, Indices, widened
from kvstore.arrays.group import Group
from kvstore.arrays.intake import HOST, address_of, device_of
from kvstore.arrays.sparse import RowGroup, Rows
from kvstore.comm.gpus import NCCL, places_of
from kvstore.comm.schedules import DEFAULT_STRATEGY
from kvstore.comm.team import ALIGNMENT
from kvstore.compression import Sender
from kvstore.errors import InvalidArgumentError
from kvstore.kernels.cuda import CudaBackend
from kvstore.kernels.sweep import NOTHING, Operands
from kvstore.optimizer import Optimizer
from kvstore.settings import Settings
from kvstore.stores.calls import Call
from kvstore.stores.first_values import FirstValues
from kvstore.stores.homes import Homes, copy_entry
from kvstore.stores.local import LocalStore
from kvstore.stores.routes import Route, Share, select
from kvstore.table import Entry, Table


class DeviceStore(LocalStore):
    """GPUs read one another's memory, in the pattern that `strategy` names."""

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self._gpus = self._bridge.gpus
        self._homes = Homes(self._table, settings.placement)
        self._is_all_on_host = True

    def device_of(self, key: Any) -> int | None:
        """The GPU that holds a key's value and optimizer state, or None while it is on the host."""
        with self._alone("device_of"):
            (number,) = self._directory.select((self._directory[key].key,)).numbers.tolist()
            rank = self._homes.rank_of(number)
            return None if rank is None else rank.device

    def _strategy(self, devices: tuple[int, ...]) -> str:
        return self._settings.strategy or DEFAULT_STRATEGY

    def _create(self, first: FirstValues) -> None:
        self._homes.check_new(first.keys)
        start = len(self._directory)
        with self._gpus.working():
            super()._create(first)
            for number, key in enumerate(first.keys, start):
                if (device := self._homes.placed.get(key, HOST)) != HOST:
                    self._is_all_on_host = False
                    self._homes.move(number, self._gpus.rank(device))

    def _start(self, call: Call) -> bool:
        if self._is_all_on_host:
            if not any(group.streams for group in call.pushes) and not any(
                rows.streams for rows in call.row_pushes
            ):
                return super()._start(call)
            self._is_all_on_host = False
        with self._gpus.working():
            for group in (*call.pushes, *call.pulls):
                self._gpus.follow(group.devices, group.streams, call)
            pushes = [self._compressed(group) for group in call.pushes]
            routes = [self._route(group, settles=True) for group in pushes]
            if not (call.is_round_trip and self._push_and_pull(call, pushes[0], routes[0])):
                for group, route in zip(pushes, routes, strict=True):
                    self._push_along(group, route, call.learning_rate)
                for rows in call.row_pushes:
                    self._push_rows(rows, call.learning_rate)
                if call.pulls and (call.row_pushes or not all(r.is_all_near for r in routes)):
                    self._gpus.finish()  # an out may be an input that another GPU is reading
                for group in call.pulls:
                    self._pull_along(group, self._route(group, settles=False))
                for rows in call.row_pulls:
                    self._pull_rows(rows)
            self._gpus.finish()
        return True

    def _route(self, group: Group, settles: bool) -> Route:
        name = "route", group.devices, settles, self._strategy(group.devices)
        route: Route | None = group.keys.plans.get(name)
        if route is None or route.moves != len(self._homes.moved):
            if settles and not group.on_host:
                self._homes.settle(group.keys.numbers.tolist(), self._gpus.ranks(group.devices))
            team = None if HOST in group.devices else self._gpus.team(group.devices, name[-1])
            route = group.keys.plans[name] = Route(group.keys, team, self._homes)
        return route

    def _push_and_pull(self, call: Call, group: Group, route: Route) -> bool:
        """Do both at once, if there is a shorter way than one after the other."""
        outs, team, layout = call.pulls[0], route.team, route.layout
        if team is None or layout is None or not route.is_all_near or self._updater is not None:
            return False
        divisor = self._divisor(group)
        if len(team.ranks) == 1 and set(places_of(outs.devices)) == set(places_of(group.devices)):
            (share,), targets = route.near, Operands.of(outs.addresses)
            self._update_share(share, group.addresses, False, divisor, call.learning_rate, targets)
            return True
        if self._table.optimizer is not None or outs.devices != group.devices:
            return False
        team.all_reduce(layout, group.addresses, outs.addresses, divisor)
        for share in route.near:
            column = team.columns[team.ranks.index(share.rank)][0]
            for selection in share.selections:
                share.table.write(selection, Operands.of(outs.addresses[:, [column]]))
        return True

    def _push_along(self, group: Group, route: Route, learning_rate: float | None) -> None:
        divisor = self._divisor(group)
        if route.near and route.team and route.layout:
            is_summed = len(route.team.ranks) > 1
            sources = group.addresses
            if is_summed:
                sources = route.team.reduce(route.layout, sources)[:, None]
            for share in route.near:
                self._update_share(share, sources, is_summed, divisor, learning_rate)
        for share in route.far:
            sources = self._fetched(share.rank, group, share.entries)
            self._update_share(share, sources, False, divisor, learning_rate)
        if route.host_rows:
            on_host = self._bridge.copy_to_host(route.on_host(group, self._directory))
            self._update(on_host.keys, on_host.addresses, learning_rate, NOTHING)

    def _update_share(
        self,
        share: Share,
        sources: Indices,
        is_summed: bool,
        divisor: int,
        learning_rate: float | None,
        outs: Operands = NOTHING,
    ) -> None:
        if self._updater is not None:
            for row, entry in share.entries.items():
                dtype = widened(entry.spec.dtype) if is_summed else None
                self._merge_for_updater(share.table, entry, sources[row], divisor, dtype)
            return
        for selection in share.selections:
            dtype = widened(selection.dtype) if is_summed else None
            share.table.update(selection, Operands.of(sources), outs, divisor, learning_rate, dtype)

    def _pull_along(self, group: Group, route: Route) -> None:
        if route.near and route.team and route.layout:
            route.team.broadcast(route.layout, route.values, group.addresses)
        for share in route.far:
            self._catch_up(share.rank, group.devices)
            for row, entry in share.entries.items():
                for out in group.addresses[row].tolist():
                    share.rank.copy(out, address_of(entry.value), entry.spec.nbytes)
        if route.host_rows:
            self._pull(route.on_host(group, self._directory))

    def _push_rows(self, rows: RowGroup, learning_rate: float | None) -> None:
        devices = tuple(device_of(piece.data) for piece in rows.pieces)
        if not rows.on_host:
            self._homes.settle([rows.number], self._gpus.ranks(devices))
        if (rank := self._homes.rank_of(rows.number)) is None:
            super()._push_rows(rows, learning_rate)
            return
        self._gpus.follow(devices, rows.streams, rows)
        self._catch_up(rank, devices)
        pieces = []
        for device, piece in zip(devices, rows.pieces, strict=True):
            if device != rank.device:
                data = rank.empty(piece.data.shape, piece.data.dtype)
                rank.copy(address_of(data), address_of(piece.data), data.nbytes)
                piece = Rows(piece.ids, data)
            pieces.append(piece)
        table, entry = self._home(rows.number)
        plans = self._directory.select((rows.spec.key,)).plans
        if entry not in plans:
            plans[entry] = select(table, {0: entry})
        here = RowGroup(rows.spec, rows.number, pieces, rows.streams)
        self._update_rows(here, plans[entry], learning_rate)

    def _pull_rows(self, rows: RowGroup) -> None:
        if (rank := self._homes.rank_of(rows.number)) is None:
            super()._pull_rows(rows)
            return
        devices = tuple(device_of(piece.data) for piece in rows.pieces)
        self._gpus.follow(devices, rows.streams, rows)
        self._catch_up(rank, devices)
        table, entry = self._home(rows.number)
        for device, piece in zip(devices, rows.pieces, strict=True):
            data = piece.data
            if device != rank.device:
                data = rank.empty(data.shape, data.dtype)
            table.read_rows(entry, piece.ids, address_of(data))
            if device != rank.device:
                rank.copy(address_of(piece.data), address_of(data), data.nbytes)

    def _compressed(self, group: Group) -> Group:
        """What each column's sender lets through. A sender stays on the first GPU that it meets."""
        if self._compression is None:
            return group
        columns, devices, streams = [], [], {}
        for position, device in enumerate(group.devices):
            sender, sources = self._sender_for(position, device), group.addresses[:, [position]]
            backend = sender.table.backend
            if isinstance(backend, CudaBackend):
                alone = Group(group.keys, sources, (device,), group, group.streams)
                sources = self._fetched(backend, alone, range(len(group.keys)))
                device, streams[backend.device] = backend.device, backend.stream
            columns.append(sender.compress(group.keys, sources))
            devices.append(device)
        if tuple(devices) != group.devices:
            self._gpus.finish()  # an out may be an input that another GPU is reading
        self._gpus.follow(devices, streams, None)
        return Group(group.keys, np.hstack(columns), tuple(devices), group, streams)

    def _sender_for(self, position: int, device: int) -> Sender:
        old = self._sender(position)
        if device == HOST or isinstance(old.table.backend, CudaBackend):
            return old
        assert self._compression is not None
        new = Sender(self._compression, self._directory, self._gpus.rank(device))
        for number, entry in enumerate(old.table.entries):
            copy_entry(old.table, entry, new.table, new.entry(number))
        self._senders[position] = new
        return new

    def _fetched(self, rank: CudaBackend, group: Group, rows: Iterable[int]) -> Indices:
        """`group`'s addresses, once these rows' arrays on other devices are copied to `rank`."""
        columns = [column for column, device in enumerate(group.devices) if device != rank.device]
        self._catch_up(rank, group.devices)
        if not columns:
            return group.addresses
        sizes = {row: int(group.keys.sizes[row]) for row in rows}
        room = sum(size + ALIGNMENT for size in sizes.values()) * len(columns)
        memory = rank.empty((room,), BY_NAME["uint8"])
        rank.hold(memory)
        addresses, place = group.addresses.copy(), address_of(memory)
        for row, size in sizes.items():
            for column in columns:
                rank.copy(place, int(addresses[row, column]), size)
                addresses[row, column] = place
                place += size + -size % ALIGNMENT
        return addresses

    def _catch_up(self, rank: CudaBackend, devices: tuple[int, ...]) -> None:
        """Let `rank` use the arrays of columns on `devices`, whose own ranks follow the caller."""
        for other in dict.fromkeys(self._gpus.ranks(devices)):
            if other is not rank:
                rank.wait_for(other.mark())
        if HOST in devices:
            rank.synchronize()  # a copy to or from the host would wait too, but with no timeout

    def _divisor(self, group: Group) -> int:
        return len(group.devices) if self._is_mean else 1

    def _home(self, number: int) -> tuple[Table, Entry]:
        self._gpus.check()
        return self._homes.moved.get(number) or super()._home(number)

    def _configure(self, optimizer: Optimizer | None, keep_state: bool) -> None:
        super()._configure(optimizer, keep_state)
        self._homes.configure(optimizer, keep_state)

    def _shut_down(self, leaving: bool) -> None:
        super()._shut_down(leaving)
        self._homes = Homes(self._table, None)


class NcclStore(DeviceStore):
    """NCCL joins the GPUs of the first push that spans several. Later ones must span the same."""

    def __init__(self, name: str, settings: Settings) -> None:
        cuda.nccl()
        super().__init__(name, settings)
        self._members: frozenset[tuple[int, int]] = frozenset()

    def _check(self, call: Call) -> None:
        members = self._members
        for group in call.pushes:
            given = _members_of(group.devices)
            if len(given) > 1 and members and given != members:
                raise InvalidArgumentError(
                    f"key {group.keys.keys[0]!r}: expected values on GPUs {_numbers(members)}, "
                    f"got GPUs {_numbers(given)}; an nccl store keeps one set of devices "
                    "(the device store takes any)"
                )
            members = given if len(given) > 1 else members
        self._members = members

    def _strategy(self, devices: tuple[int, ...]) -> str:
        return NCCL if _members_of(devices) == self._members else super()._strategy(devices)


def _members_of(devices: tuple[int, ...]) -> frozenset[tuple[int, int]]:
    return frozenset(place for place in places_of(devices) if place[0] != HOST)


def _numbers(members: Iterable[tuple[int, int]]) -> list[int]:
    return sorted(device for device, _ in members)
