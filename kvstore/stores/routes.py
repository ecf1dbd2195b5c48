"""How the keys of one group get between the group's devices and the tables that hold them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvstore.arrays.dtypes import DType
from kvstore.arrays.group import Group
from kvstore.arrays.intake import address_of
from kvstore.arrays.keys import Directory, KeySet
from kvstore.comm.team import Run, Team
from kvstore.kernels.cuda import CudaBackend
from kvstore.stores.homes import Homes
from kvstore.table import Entry, Selection, Table


class Share(NamedTuple):
    """The keys of a group that one GPU's table holds."""

    rank: CudaBackend
    table: Table
    entries: dict[int, Entry]  # by row of the group
    selections: list[Selection]


class Route:
    """Keys are *near* if they live on a rank of `team`, and then its collectives carry them.

    Keys on other GPUs are *far*, and are copied array by array. The rest are on the host.
    """

    def __init__(self, keys: KeySet, team: Team | None, homes: Homes) -> None:
        self.moves = len(homes.moved)  # it holds until another key moves
        self.team = team
        self.host_rows: list[int] = []
        shares: dict[CudaBackend, Share] = {}
        for row, number in enumerate(keys.numbers.tolist()):
            if (rank := homes.rank_of(number)) is None:
                self.host_rows.append(row)
            else:
                table, entry = homes.moved[number]
                shares.setdefault(rank, Share(rank, table, {}, [])).entries[row] = entry
        for share in shares.values():
            share.selections.extend(select(share.table, share.entries))
        members = list(team.ranks) if team else []
        self.near = [share for rank, share in shares.items() if rank in members]
        self.far = [share for rank, share in shares.items() if rank not in members]

        runs = [Run(spec.dtype, 0, 0) for spec in keys.specs]
        self.values = np.zeros(len(keys), np.int64)
        for share in self.near:
            for row, entry in share.entries.items():
                runs[row] = Run(entry.spec.dtype, entry.spec.size, members.index(share.rank))
                self.values[row] = address_of(entry.value)
        self.layout = team.layout(runs) if team else None

    @property
    def is_all_near(self) -> bool:
        return not self.far and not self.host_rows

    def on_host(self, group: Group, directory: Directory) -> Group:
        """The part of `group` whose keys live on the host."""
        keys = directory.select(tuple([group.keys.keys[row] for row in self.host_rows]))
        return Group(keys, group.addresses[self.host_rows], group.devices, group, group.streams)


def select(table: Table, entries: dict[int, Entry]) -> Sequence[Selection]:
    """Whole keys, by row: a selection for each dtype."""
    places: dict[DType, list[tuple[int, int, int]]] = {}
    for row, entry in entries.items():
        for part in entry.parts:
            places.setdefault(entry.spec.dtype, []).append((part, row, table.parts[part].start))
    return [table.select(*zip(*of_dtype, strict=True)) for of_dtype in places.values()]
