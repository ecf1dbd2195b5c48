"""What is measured: a task, and the shapes of its keys."""

import math
import os
from dataclasses import dataclass

Shape = tuple[int, ...]

CORES = len(os.sched_getaffinity(0))


def _resnet50() -> list[Shape]:
    def convolution(outputs: int, inputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # with its batch norm

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, inputs, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def _transformer(width: int, layers: int, vocabulary: int) -> list[Shape]:
    def linear(outputs: int, inputs: int) -> list[Shape]:
        return [(outputs, inputs), (outputs,)]

    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(3 * width, width) + linear(width, width)
    feed_forward = norm + linear(4 * width, width) + linear(width, 4 * width)
    return [(vocabulary, width), (1024, width), *(attention + feed_forward) * layers, *norm]


WORKLOADS: dict[str, list[Shape]] = {
    "resnet50": _resnet50(),
    "big": [(16 << 20,)],
    "many": [(256,)] * 1000,
    "tiny": [(256,)],
    "transformer": _transformer(width=320, layers=6, vocabulary=8009),
    "ragged": [(int(1.06**power) | 1, 1 + power % 3 * 2) for power in range(200)],
    "2,000 keys": [(1 + key * 37 % 251,) for key in range(2000)],
    "20,000 keys": [(1 + key * 37 % 251,) for key in range(20_000)],
    "100 MB": [(2_500_000,)] * 10,
    "1 GB": [(25_000_000,)] * 10,
    "3 GB key": [(750_000_000,)],
    "table": [(2_000_000, 64)],
    "small table": [(100_000, 64)],
}


@dataclass(frozen=True)
class Link:
    """The link between the server's network namespace and the workers'."""

    bits_per_second: int
    round_trip_seconds: float = 0.0


@dataclass(frozen=True)
class Task:
    """One step of work, which each contender does in its own way."""

    workload: str
    call: str = "pushpull"  # a name in `contenders.store.SCRIPTS`
    store: str = "local"
    lane: str = "shm"  # or "tcp", "tls" or "grpc"
    link: Link | None = None  # None is loopback
    workers: int = 1
    devices: int = 1  # copies pushed and pulled by each worker
    optimizer: str | None = None  # a name in `reference.FORMULAS`
    two_bit: bool = False
    rows: int = 0  # of each sparse push and pull; 0 is dense
    dtype: str = "float32"
    arrays: str = "numpy"  # or "torch", or "empty" for `kv.empty`
    fresh: bool = False  # new arrays for each step
    cold: bool = False  # in processes that have done nothing yet
    steps: int | None = None  # None fits the time budget

    @property
    def shapes(self) -> list[Shape]:
        return WORKLOADS[self.workload]

    @property
    def nbytes(self) -> int:
        """The size of one copy of all keys."""
        return sum(map(math.prod, self.shapes)) * (2 if self.is_half else 4)

    @property
    def is_half(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    @property
    def has_server(self) -> bool:
        return self.store in ("dist_sync", "dist_async")
