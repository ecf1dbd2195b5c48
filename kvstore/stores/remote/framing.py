"""Turns the groups of a call into the requests of a transfer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from kvstore.arrays.group import Group
from kvstore.arrays.sparse import RowGroup
from kvstore.comm.bridge import HostBridge
from kvstore.compression import Compression, Sender
from kvstore.kernels.rows import row_spans, summed_pieces
from kvstore.stores.remote.dense import DenseRequest, InPlaceRequest, Inputs, Outputs
from kvstore.stores.remote.link import Link
from kvstore.stores.remote.rows import RowPull, RowPush
from kvstore.stores.remote.sharding import Layout
from kvstore.stores.remote.transfer import Transfer
from kvstore.wire import kvstore_pb2 as pb

_IN_PLACE_BYTES = 1 << 30  # in one frame: nothing is copied, so nothing has to stay in cache


class Framing:
    def __init__(
        self,
        links: Sequence[Link],
        layout: Layout,
        bridge: HostBridge,
        sender: Callable[[], Sender],
    ) -> None:
        self._links = links
        self._layout = layout
        self._bridge = bridge
        self._sender = sender

    def add_pushes(
        self, transfer: Transfer, compression: Compression | None, with_pulls: bool
    ) -> None:
        """`with_pulls`: the call is a round trip, and each frame is both its push and its pull."""
        call = transfer.call
        for group in call.pushes:
            outputs = self._outputs(transfer, call.pulls[0]) if with_pulls else None
            inputs = self._inputs(transfer, group, compression)
            self._add(transfer, pb.PUSH_PULL if with_pulls else pb.PUSH, group, inputs, outputs)
        for rows in call.row_pushes:
            self._add_rows(transfer, pb.PUSH_ROWS, rows)

    def add_writes(self, transfer: Transfer) -> None:
        for group in transfer.call.pushes:
            self._add(transfer, pb.WRITE, group, self._inputs(transfer, group, None), None)
        for rows in transfer.call.row_pushes:
            self._add_rows(transfer, pb.WRITE, rows)

    def add_pulls(self, transfer: Transfer) -> None:
        for group in transfer.call.pulls:
            self._add(transfer, pb.PULL, group, None, self._outputs(transfer, group))
        for rows in transfer.call.row_pulls:
            filling, spec = ExitStack(), rows.spec
            transfer.afterwards.append(filling.close)
            for piece in filling.enter_context(self._bridge.rows_filled_on_host(rows)):
                for shard in self._layout.shards[spec.key]:
                    if row_spans(piece.ids, spec.row_size, shard.start, shard.stop).sizes.size:
                        transfer.requests[shard.server].append(
                            RowPull(transfer, spec, shard, piece)
                        )

    def _inputs(self, transfer: Transfer, group: Group, compression: Compression | None) -> Inputs:
        download, addresses = None, group.addresses
        if not group.on_host:
            widens = compression is None or compression.half is not None
            download = self._bridge.download(group, widens)
            transfer.afterwards.append(download.finish)
            addresses = download.group.addresses
        if compression is not None and compression.half is None:
            if download is not None:
                download.wait(len(group.keys) - 1, group.keys.specs[-1].size)
            addresses = self._sender().compress(group.keys, addresses)
        inputs = Inputs(addresses, group.keys.nbytes)
        inputs.arrays, inputs.compression, inputs.download = (
            len(group.devices),
            compression,
            download,
        )
        return inputs

    def _outputs(self, transfer: Transfer, group: Group) -> Outputs:
        if group.on_host:
            return Outputs(group.addresses, group.keys.nbytes)
        upload = self._bridge.upload(group)
        transfer.afterwards.append(upload.finish)
        outputs = Outputs(upload.group.addresses, group.keys.nbytes)
        outputs.upload = upload
        return outputs

    def _add(
        self,
        transfer: Transfer,
        kind: int,
        group: Group,
        inputs: Inputs | None,
        outputs: Outputs | None,
    ) -> None:
        for link, bundles in zip(self._links, self._layout.bundles(group.keys), strict=True):
            make = DenseRequest
            if outputs is not None and _is_in_place(link, transfer, inputs, outputs):
                make = InPlaceRequest
                bundles = self._layout.bundles(group.keys, _IN_PLACE_BYTES)[link.index]
            requests = [make(transfer, kind, bundle, inputs, outputs) for bundle in bundles]
            transfer.requests[link.index] += requests
            # A cut lane would have to read a borrowed array again, so the push keeps it until then.
            if kind == pb.PUSH and any(request.borrows(link) for request in requests):
                transfer.await_receipt(link)

    def _add_rows(self, transfer: Transfer, kind: int, rows: RowGroup) -> None:
        rows = self._bridge.rows_to_host(rows)
        transfer.afterwards.append(rows.pieces.clear)  # which also keeps them alive until then
        summed = summed_pieces(rows)
        for shard in self._layout.shards[rows.spec.key]:
            push = RowPush(transfer, kind, rows.spec, shard, summed, len(rows.pieces))
            transfer.requests[shard.server].append(push)


def _is_in_place(link: Link, transfer: Transfer, inputs: Inputs | None, outputs: Outputs) -> bool:
    heap = link.shared
    if heap is None or not outputs.lies_in(heap) or link.keeps_copies or transfer.transaction:
        return False
    return inputs is None or (inputs.compression is None and inputs.lies_in(heap))
