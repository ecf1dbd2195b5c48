"""Times `pushpull` on a store, and checks the result of every step."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvstore.arrays import cuda, intake
from kvstore.arrays.dtypes import FLOAT32, DType, HostArray
from kvstore.arrays.intake import HOST, Array
from kvstore.errors import KVStoreError
from kvstore.settings import Settings
from kvstore.stores.base import KVStore
from kvstore.stores.local import LocalStore
from kvstore_server.observe import text

_WARM_UP_STEPS = 2
_PERIOD = 251  # of the pushed values: a prime, so that a misplaced part shows


class WrongResultError(KVStoreError):
    """A store returned other values than it should have."""


class Workload(NamedTuple):
    keys: int
    key_bytes: int

    @property
    def nbytes(self) -> int:
        return self.keys * self.key_bytes

    def __str__(self) -> str:
        return f"{self.keys} x {text.size(self.key_bytes)}"


def step_seconds(
    kv: KVStore,
    workload: Workload,
    steps: int,
    dtype: DType = FLOAT32,
    devices: Sequence[int] = (HOST,),
) -> HostArray:
    """How long each step took the slowest worker. Every worker calls this, with the same values."""
    shape = workload.keys, workload.key_bytes // dtype.itemsize
    keys = [f"{dtype}{list(shape)} {number}" for number in range(workload.keys)]
    values, outs = ([intake.empty(shape, dtype, each) for each in devices] for _ in range(2))
    pushed, pulled = _by_key(values), _by_key(outs)
    first = list(np.zeros(shape, dtype))
    kv.init(keys, first)
    senders = range(kv.rank * len(devices), (kv.rank + 1) * len(devices))
    seconds = []
    with LocalStore("local", Settings()) as reference:
        if kv.optimizer is not None:
            reference.set_optimizer(kv.optimizer.frozen())
            reference.init(keys, first)
        for step in range(_WARM_UP_STEPS + steps):
            for sender, value in zip(senders, values, strict=True):
                intake.assign(value, _repeated(_pattern(sender, step), shape, dtype))
            _wait_for(devices)
            kv.barrier()
            start = time.perf_counter()
            kv.pushpull(keys, pushed, out=pulled)
            _wait_for(devices)
            seconds.append(time.perf_counter() - start)
            kv.barrier()  # so that no check takes a core from a worker that is still timing

            everyone = range(kv.num_workers * len(devices))
            total = np.sum([_pattern(sender, step) for sender in everyone], axis=0)
            expected = _repeated(total, shape, dtype)
            if kv.optimizer is not None:
                reference.pushpull(keys, list(expected))
            for out in outs:
                _check(intake.to_host(out), expected, kv, f"{workload}, step {step}")
    return _slowest(kv, f"{keys[0]} times {kv.num_workers}x{steps}", seconds[_WARM_UP_STEPS:])


def _by_key(arrays: Sequence[Array]) -> list[list[Array]]:
    return [[array[row] for array in arrays] for row in range(len(arrays[0]))]


def _pattern(sender: int, step: int) -> HostArray:
    """Whole numbers from -2 to 2, whose sums every dtype holds exactly in any order."""
    return np.random.default_rng([sender, step]).integers(-2, 3, _PERIOD)


def _repeated(pattern: HostArray, shape: tuple[int, int], dtype: DType) -> HostArray:
    size = shape[0] * shape[1]
    return np.tile(pattern.astype(dtype), size // _PERIOD + 1)[:size].reshape(shape)


def _wait_for(devices: Sequence[int]) -> None:
    for device in devices:
        if device != HOST:
            cuda.cupy().cuda.Device(device).synchronize()


def _check(got: HostArray, expected: HostArray, kv: KVStore, subject: str) -> None:
    if np.array_equal(got, expected):
        return
    # Another processor may round an optimizer's arithmetic differently. A sum is exact.
    tolerance = 0 if kv.optimizer is None else 1e-4 if got.itemsize > 2 else 1e-2
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    is_right = np.abs(got - expected) <= tolerance * np.abs(expected).max()
    if not is_right.all():
        key, element = map(int, np.unravel_index(is_right.argmin(), got.shape))
        raise WrongResultError(
            f"wrong result on rank {kv.rank} ({subject}): element {element} of key {key} "
            f"is {got[key, element]:g}, and should be {expected[key, element]:g}"
        )


def _slowest(kv: KVStore, key: str, seconds: list[float]) -> HostArray:
    everyone = np.zeros((kv.num_workers, len(seconds)))
    kv.init(key, everyone, optimize=False)
    everyone[kv.rank] = seconds
    kv.pushpull(key, everyone)
    return np.asarray(everyone.max(axis=0))
