"""Carries groups between GPUs and the host, for stores whose values are not on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kvstore.arrays import intake
from kvstore.arrays.dtypes import Indices
from kvstore.arrays.group import Group
from kvstore.arrays.sparse import RowGroup, Rows


class Download:
    """A group on its way to the host, summed over its devices."""

    group: Group  # on the host; it may have several columns, which remain to be summed

    def wait(self, row: int, stop: int) -> None:
        """Return once all keys before `row`, and that key's first `stop` elements, are there."""
        raise NotImplementedError

    def finish(self) -> None:
        """The host group is no longer needed."""
        raise NotImplementedError


class Upload:
    """A group that is filled through host arrays."""

    group: Group  # on the host

    def arrived(self, rows: Indices, starts: Indices, sizes: Indices) -> None:
        """These element ranges of these keys are filled, and may start for the devices."""
        raise NotImplementedError

    def finish(self) -> None:
        """Return once every device's arrays are filled."""
        raise NotImplementedError


class HostBridge:
    """One store's streams and pinned buffers. It touches no GPU until it is given a GPU array."""

    def download(self, group: Group) -> Download:
        raise NotImplementedError

    def upload(self, group: Group) -> Upload:
        raise NotImplementedError

    def copy_to_host(self, group: Group) -> Group:
        """The same columns on the host, valid until the next call of this method."""
        if group.on_host:
            return group
        raise NotImplementedError

    @contextmanager
    def filled_on_host(self, group: Group) -> Iterator[Group]:
        """A host group to fill; `group` has its contents when the block ends."""
        if group.on_host:
            yield group
            return
        upload = self.upload(group)
        yield upload.group
        sizes = np.array([spec.size for spec in group.keys.specs])
        upload.arrived(np.arange(len(sizes)), np.zeros_like(sizes), sizes)
        upload.finish()

    def rows_to_host(self, rows: RowGroup) -> RowGroup:
        if rows.on_host:
            return rows
        raise NotImplementedError

    @contextmanager
    def rows_filled_on_host(self, rows: RowGroup) -> Iterator[list[Rows]]:
        """Host pieces to fill; `rows` has their contents when the block ends."""
        pieces = rows.pieces
        if not rows.on_host:
            pieces = [Rows(p.ids, np.empty(p.data.shape, p.data.dtype)) for p in pieces]
        yield pieces
        if not rows.on_host:
            for piece, on_host in zip(rows.pieces, pieces, strict=True):
                intake.assign(piece.data, on_host.data)

    def close(self) -> None:
        pass
