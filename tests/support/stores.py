"""Every store type and lane, with the arrays that suit it."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest

from kvstore import RowSparse

GPU_ORDER = (2, 0, 3, 1)  # not sorted, so that a position taken for a device number shows


@dataclass(frozen=True)
class Setup:
    kind: str
    on_gpus: bool = False
    servers: int = 0
    transport: str | None = None

    @property
    def is_distributed(self):
        return self.kind.startswith("dist")


SETUPS = {
    "local": Setup("local"),
    "local-gpu": Setup("local", on_gpus=True),
    "device-host": Setup("device"),
    "device-gpu": Setup("device", on_gpus=True),
    "nccl": Setup("nccl", on_gpus=True),
    "sync-shm": Setup("dist_sync", servers=1, transport="shm"),
    "sync-tcp": Setup("dist_sync", servers=1, transport="tcp"),
    "sync-grpc": Setup("dist_sync", servers=1, transport="grpc"),
    "sync-sharded": Setup("dist_sync", servers=2),
    "sync-gpu": Setup("dist_sync", on_gpus=True, servers=1),
    "async": Setup("dist_async", servers=1),
    "allreduce": Setup("dist_allreduce"),  # one worker; tests/allreduce has several
    "allreduce-gpu": Setup("dist_allreduce", on_gpus=True),
}

IN_PROCESS = [name for name, setup in SETUPS.items() if not setup.is_distributed]
DISTRIBUTED = [name for name, setup in SETUPS.items() if setup.servers]
SYNCHRONOUS = [name for name in DISTRIBUTED if SETUPS[name].kind != "dist_async"]
# One for each place where values live, for tests in which the lane makes no difference.
ENGINES = ["local", "device-gpu", "nccl", "sync-sharded"]


def only(names):
    """Run a test that uses `rig` or `store` on just these of `SETUPS`."""
    return pytest.mark.parametrize("rig", names, indirect=True)


class Rig:
    """Makes stores of one setup, and arrays for them."""

    def __init__(self, setup, make_job, gpus):
        self.setup = setup
        self.gpus = gpus
        self._make_job = make_job

    def job(self, num_workers, **settings):
        setup = self.setup
        return self._make_job(
            num_workers, setup.servers, setup.kind, transport=setup.transport, **settings
        )

    def create(self, **settings):
        return self.job(1, **settings)[0]

    def array(self, host, position=0):
        """A copy of an array or `RowSparse` on the device at `position`."""
        if isinstance(host, RowSparse):
            indices, data = (self.array(part, position) for part in (host.indices, host.data))
            return RowSparse(indices, data, host.shape)
        if not self.setup.on_gpus:
            return np.array(host)
        return self.gpus[GPU_ORDER[position % len(GPU_ORDER)]].array(np.asarray(host))

    def spread(self, hosts):
        """Copies of `hosts`, each on the next device."""
        return [self.array(host, position) for position, host in enumerate(hosts)]

    def outs(self, shape, dtype="float32", count=3):
        """Arrays full of junk, one on each of `count` devices."""
        return self.spread([np.full(shape, 77, dtype)] * count)


def read(array):
    """A copy on the host of any array that a rig or a store made."""
    return np.array(array.get() if hasattr(array, "get") else array)


def overwrite(array):
    """Fill an array with junk, as a caller that reuses it would."""
    with nullcontext() if isinstance(array, np.ndarray) else array.device:
        array[...] = 55


def assert_same(got, expected):
    """`got` has the dtype, shape and values of the host array `expected`."""
    got, expected = read(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.tobytes() != expected.tobytes():  # then -0.0 and the bits of a NaN may still differ
        wide = np.int64 if got.dtype.kind in "iu" else np.float64
        np.testing.assert_array_equal(got.astype(wide), expected.astype(wide))


def noise(seed, shape, dtype="float32"):
    """Repeatable values. Floats use all their bits, so the order of a sum shows in its result."""
    generator = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iu":
        return np.asarray(
            generator.integers(0 if np.dtype(dtype).kind == "u" else -9, 10, shape), dtype
        )
    return np.asarray(generator.standard_normal(shape)).astype(dtype)


def whole(seed, shape, dtype="float32"):
    """Repeatable small whole numbers, whose sum is exact in any order."""
    return noise(seed, shape, "int32").astype(dtype)
