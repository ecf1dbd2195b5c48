"""Where each key lives, and how the keys of a call are cut into frames."""

import heapq
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from kvstore.arrays.dtypes import DType, Indices
from kvstore.arrays.keys import Key, KeySet, KeySpec
from kvstore.compression import Compression
from kvstore.kernels.sweep import Segments
from kvstore.table import PART_BYTES, part_starts
from kvstore.wire.limits import DIRECT_PART_BYTES

# A frame's Python costs as much as copying 1 MiB, and a few of these still fit in the cache.
FRAME_BYTES = 2 * PART_BYTES

_MIN_SHARD_BYTES = 64 << 10
_MIN_SHARD_ROWS = 64  # with fewer, cutting between rows would be too uneven
_MAX_BUNDLE_PARTS = 65_536  # which bounds a header


def place(specs: Sequence[KeySpec], server_bytes: Sequence[int]) -> list[list[int]]:
    """Each key's bounds. It is cut evenly among the emptiest servers, as many as it is worth."""
    loads, servers = list(server_bytes), len(server_bytes)
    placed = {}
    for spec in sorted(specs, key=lambda spec: -spec.nbytes):
        shards = min(max(spec.nbytes // _MIN_SHARD_BYTES, 1), servers)
        chosen = set(heapq.nsmallest(shards, range(servers), key=loads.__getitem__))
        unit = spec.row_size if shards > 1 and spec.shape[0] >= _MIN_SHARD_ROWS * shards else 1
        before = accumulate((server in chosen for server in range(servers)), initial=0)
        bounds = [spec.size // unit * n // shards * unit for n in before]
        for server, (start, stop) in enumerate(pairwise(bounds)):
            loads[server] += (stop - start) * spec.dtype.itemsize
        placed[spec] = bounds
    return [placed[spec] for spec in specs]


class Shard(NamedTuple):
    """The flat range of a key that one server holds. It is never empty."""

    server: int
    start: int
    stop: int
    parts: range


class Piece(NamedTuple):
    """One part of one of a call's keys."""

    server: int
    part: int
    row: int  # the key's place in the call
    start: int
    size: int


def packed_parts(parts: Sequence[int]) -> bytes:
    return np.array(parts, "<u4").tobytes()


class Bundle:
    """The parts of one frame: all on one server, of one dtype."""

    def __init__(self, spec: KeySpec, pieces: Sequence[Piece]) -> None:
        self.dtype = spec.dtype
        self.is_compressible = Compression.applies_to(spec)
        _, parts, self.rows, self.starts, self.sizes = np.array(pieces, np.int64).T.copy()
        self.parts = packed_parts(parts)
        self.size = int(self.sizes.sum())
        self.nbytes = self.size * spec.dtype.itemsize
        self.is_direct = self.nbytes >= DIRECT_PART_BYTES * len(pieces)
        self.end = pieces[-1].row, pieces[-1].start + pieces[-1].size
        self._segments: dict[DType, Segments] = {}

    @cached_property
    def byte_spans(self) -> list[tuple[int, int, int]]:
        """Each part's row, first byte and number of bytes."""
        spans = np.stack([self.rows, self.starts, self.sizes], axis=1)
        return list(map(tuple, (spans * [1, self.dtype.itemsize, self.dtype.itemsize]).tolist()))

    def addresses(self, arrays: Indices) -> Indices:
        """Where each part is, given where each of the call's keys is."""
        addresses: Indices = arrays[self.rows] + self.starts * self.dtype.itemsize
        return addresses

    def segments(self, element: DType) -> Segments:
        """The parts end to end as `element`, from a sweep's base."""
        segments = self._segments.get(element)
        if segments is None:
            places = (np.cumsum(self.sizes) - self.sizes) * element.itemsize
            segments = self._segments[element] = Segments.build(
                element, self.sizes, row=self.rows, offset=self.starts, value=places
            )
        return segments


class Layout:
    """The shards of every key that this worker knows."""

    def __init__(self, servers: int) -> None:
        self.shards: dict[Key, list[Shard]] = {}
        self._servers = servers

    def add(self, spec: KeySpec, bounds: Sequence[int], first_parts: Sequence[int]) -> list[Shard]:
        shards = self.shards[spec.key] = []
        for server, (start, stop) in enumerate(pairwise(bounds)):
            if count := len(part_starts(spec.dtype, start, stop)):
                first = first_parts[server]
                shards.append(Shard(server, start, stop, range(first, first + count)))
        return shards

    def pieces(self, keys: KeySet) -> Iterator[Piece]:
        """Every part of every key, in order."""
        for row, spec in enumerate(keys.specs):
            for server, start, stop, parts in self.shards[spec.key]:
                starts = part_starts(spec.dtype, start, stop)
                for part, at in zip(parts, starts, strict=True):
                    yield Piece(server, part, row, at, min(starts.step, stop - at))

    def bundles(self, keys: KeySet, max_bytes: int = FRAME_BYTES) -> list[list[Bundle]]:
        """For each server, the frames that carry these keys."""
        plan: list[list[Bundle]] | None = keys.plans.get((self, max_bytes))
        if plan is None:
            runs: list[list[list[Piece]]] = [[] for _ in range(self._servers)]
            filling: dict[object, tuple[list[Piece], int]] = {}
            for piece in self.pieces(keys):
                spec = keys.specs[piece.row]
                kind, nbytes = (
                    (piece.server, spec.dtype, spec.optimize),
                    piece.size * spec.dtype.itemsize,
                )
                run, held = filling.get(kind, ([], max_bytes))
                if held + nbytes > max_bytes or len(run) == _MAX_BUNDLE_PARTS:
                    run, held = [], 0
                    runs[piece.server].append(run)
                run.append(piece)
                filling[kind] = run, held + nbytes
            plan = keys.plans[self, max_bytes] = [
                [Bundle(keys.specs[run[0].row], run) for run in each] for each in runs
            ]
        return plan
