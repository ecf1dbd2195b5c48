"""Whether a sparse call fits, found before it counts as a step. Dense calls always do."""

from collections.abc import Iterator, Sequence

from kvstore.arrays.dtypes import HALVES, widened
from kvstore.arrays.keys import KeySpec
from kvstore.errors import LimitError
from kvstore.stores.calls import Call
from kvstore.stores.remote.link import FIRST_WINDOW, Link
from kvstore.stores.remote.sharding import Layout, Shard
from kvstore.wire.limits import MAX_PAYLOAD_BYTES, REQUEST_COST

_ID_BYTES = 8


def check_frames(call: Call, layout: Layout) -> None:
    """A key's rows go to each server in one frame."""
    for groups, total in ((call.row_pushes, sum), (call.row_pulls, max)):
        for rows in groups:
            spec, count = rows.spec, total([0, *(len(piece.ids) for piece in rows.pieces)])
            for shard in layout.shards[spec.key]:
                if _most_bytes(spec, count, shard) > MAX_PAYLOAD_BYTES:
                    raise LimitError(
                        f"key {spec.key!r}: {count:,} rows are too many for one call; the limit is "
                        f"{MAX_PAYLOAD_BYTES:,} bytes for each server"
                    )


def check_transaction(call: Call, layout: Layout, links: Sequence[Link]) -> None:
    """A transaction that cannot all be in flight at once could never be committed."""
    totals = [0] * len(links)
    for server, nbytes in _frames(call, layout):
        totals[server] += REQUEST_COST + nbytes
    for link, total in zip(links, totals, strict=True):
        if total > (limit := link.limit - 2 * FIRST_WINDOW):
            raise LimitError(
                f"one call moves up to {total:,} bytes to or from {link.address}; "
                f"the limit is {limit:,}"
            )


def may_outgrow_its_keys(call: Call, layout: Layout) -> bool:
    """Whether it may need more room in flight than its own keys add to a link's limit."""
    for rows in (*call.row_pushes, *call.row_pulls):
        spec = rows.spec
        nbytes = sum(len(piece.ids) for piece in rows.pieces) * _row_bytes(spec)
        for shard in layout.shards[spec.key]:
            if nbytes > (shard.stop - shard.start) * spec.dtype.itemsize:
                return True
    return False


def _frames(call: Call, layout: Layout) -> Iterator[tuple[int, int]]:
    """The server of each frame, and the most bytes that it or its reply can have."""
    for groups, growth in ((call.pushes, 2), (call.pulls, 1)):  # a sum of halves travels widened
        for group in groups:
            for server, bundles in enumerate(layout.bundles(group.keys)):
                for bundle in bundles:
                    yield server, bundle.nbytes * (growth if bundle.dtype in HALVES else 1)
    for rows in call.row_pushes:
        count = sum(len(piece.ids) for piece in rows.pieces)
        for shard in layout.shards[rows.spec.key]:
            yield shard.server, _most_bytes(rows.spec, count, shard)
    for rows in call.row_pulls:
        row_size = rows.spec.row_size
        per_row = max(_ID_BYTES, row_size * rows.spec.dtype.itemsize)
        for server, start, stop, _ in layout.shards[rows.spec.key]:
            for piece in rows.pieces:
                first, last = piece.ids.searchsorted((start // row_size, -(-stop // row_size)))
                yield server, int(last - first) * per_row


def _most_bytes(spec: KeySpec, count: int, shard: Shard) -> int:
    held = (shard.stop - shard.start) // spec.row_size + 2  # the first and the last may be cut
    return min(count, held) * _row_bytes(spec)


def _row_bytes(spec: KeySpec) -> int:
    return _ID_BYTES + spec.row_size * widened(spec.dtype).itemsize
