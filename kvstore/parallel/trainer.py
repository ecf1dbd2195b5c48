"""`Trainer`: splits each batch over devices and workers, and has a store combine the results."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from kvstore.arrays import intake
from kvstore.arrays.dtypes import FLOATS
from kvstore.arrays.intake import HOST, Array
from kvstore.arrays.keys import Key, checked_key
from kvstore.errors import (
    ArgumentTypeError,
    CheckpointError,
    InvalidArgumentError,
    UnsupportedError,
)
from kvstore.optimizer import Optimizer, create
from kvstore.parallel.batches import Batch, count_examples, map_arrays, select, settled
from kvstore.parallel.data import DataSource, Share, checked_count
from kvstore.parallel.devices import available_gpus, device_numbers
from kvstore.parallel.gather import decoded, encoded, from_each_worker
from kvstore.parallel.replica import Replica, as_number, on_host
from kvstore.parallel.timings import Timings
from kvstore.stores.base import KVStore

Function: TypeAlias = Callable[[Any, Batch], Any]

# The key that sums the loss. A store's keys are all of one type.
_LOSS = {str: "kvstore/loss", int: 2**63 - 1}


class Trainer:
    """Trains `params`, a dict or list of arrays, which become keys of `kv`. Rank 0's values win.

    `loss_and_gradients(params, batch)` returns the mean loss over the batch that it is given, and
    the gradients of that mean, in the form of `params`. It is called for each device, on a thread
    of its own, with that device current and all arrays on it.

    `devices` lists "cpu" (which may repeat), "cuda:N", GPU numbers or CuPy devices. By default it
    is every GPU for the device and nccl stores, and otherwise the host. `optimizer` may be left
    out if the store has one, or an updater. Every worker makes the same calls with the same data.
    """

    def __init__(
        self,
        kv: KVStore,
        loss_and_gradients: Function,
        params: Mapping[Key, Array] | Sequence[Array],
        optimizer: Optimizer | str | None = None,
        devices: Iterable[Any] | None = None,
    ) -> None:
        optimizer = create(optimizer) if isinstance(optimizer, str) else optimizer
        _check_store(kv, optimizer)
        first = _checked_params(params)
        if devices is None:
            devices = (kv.type in ("device", "nccl") and available_gpus()) or ["cpu"]
        numbers = device_numbers(devices)
        self.timings = Timings()
        self._kv = kv
        self._function = loss_and_gradients
        self._replicas = [Replica(kv, n, first, isinstance(params, Mapping)) for n in numbers]
        self._threads = ThreadPoolExecutor(len(numbers), "kvstore-device")

        counts = from_each_worker(kv, numbers.__len__)
        before = sum(counts[: kv.rank])
        self._share = Share(before, before + len(numbers), sum(counts))
        self._is_asynchronous = getattr(kv, "_is_asynchronous", False)
        summed = len(numbers) if self._is_asynchronous else sum(counts)
        self._undo_mean = summed if kv._is_mean else 1

        self._keys = [*first, _LOSS[type(next(iter(first)))]]
        self._sent = _by_key([replica.sent for replica in self._replicas])
        self._arrays = _by_key([replica.arrays for replica in self._replicas])
        kv.init(list(first), [_placed(array, numbers[0]) for array in first.values()])
        kv.init(self._keys[-1], _placed(np.zeros(1), numbers[0]), optimize=False)
        if optimizer is not None:
            kv.set_optimizer(optimizer)
        self.pull()

    @property
    def params(self) -> Any:
        """A copy of the current parameters, on the host."""
        return map_arrays(lambda array: np.array(intake.to_host(array)), self._replicas[0].params)

    def step(self, batch: Batch) -> float:
        """Update once from `batch`, which is the same on every worker. Returns its mean loss."""
        examples = count_examples(batch)
        self._check_enough(examples)
        return self._step(select(batch, self._share.rows(examples)), examples)

    def steps(self, source: DataSource, epochs: int = 1) -> Iterator[float]:
        """Yield the loss of one step after another, until `source` has finished `epochs` in all."""
        if not isinstance(source, DataSource):
            raise ArgumentTypeError(f"expected a DataSource, got {type(source).__name__}")
        self._check_enough(min(source.batch_size, source.examples))
        plan = {**source.state_dict(), "epochs": checked_count("epochs", epochs, 0)}
        _check_agreement(from_each_worker(self._kv, plan.copy))
        return self._steps(source, epochs)

    def fit(self, source: DataSource, epochs: int = 1) -> list[float]:
        """All of `steps`."""
        return list(self.steps(source, epochs))

    def evaluate(self, metric: Function, data: Batch, batch_size: int = 1024) -> Any:
        """The mean over `data` of `metric(params, batch)`: a batch's mean, or a dict of means."""

        def totals(replica: Replica, piece: Batch) -> Any:
            size = count_examples(piece)
            means = replica.call(metric, piece)
            return map_arrays(lambda mean: size * as_number(mean, "a metric"), means)

        examples = count_examples(data)
        own = partial(self._over_data, totals, data, batch_size)
        parts = chain.from_iterable(from_each_worker(self._kv, own))
        return map_arrays(lambda *sums: sum(sums) / examples, *parts)

    def predict(self, function: Function, data: Batch, batch_size: int = 1024) -> Any:
        """`function(params, batch)` for all of `data`, in order, on the host of every worker.

        It returns an array with a row per example, or a tuple or dict of them.
        """

        def rows(replica: Replica, piece: Batch) -> Batch:
            result = replica.call(function, piece)
            if (got := count_examples(result)) != (size := count_examples(piece)):
                raise InvalidArgumentError(f"a prediction has {got} rows for {size} examples")
            return map_arrays(lambda array: np.array(on_host(array, "a prediction")), result)

        own: list[Batch] = []

        def send() -> Any:
            own.extend(self._over_data(rows, data, batch_size))
            return None if self._kv.num_workers == 1 else [_flattened(part) for part in own]

        gathered = from_each_worker(self._kv, send)
        if self._kv.num_workers > 1:
            own = [_rebuilt(own[0], part) for part in chain.from_iterable(gathered)]
        return map_arrays(lambda *arrays: np.concatenate(arrays), *own)

    def save(self, path: str | os.PathLike[str], source: DataSource, metadata: Any = None) -> None:
        """Write the store's checkpoint, with the position of `source`."""
        self._kv.save(path, {"data": source.state_dict(), "metadata": metadata})

    def load(self, path: str | os.PathLike[str], source: DataSource) -> Any:
        """Go on from what `save` wrote, with any number of devices. Returns its metadata."""

        def check(saved: Any) -> None:
            if not isinstance(saved, dict) or saved.keys() != {"data", "metadata"}:
                raise CheckpointError("it has no data position, so it is not from Trainer.save")
            source.check_state(saved["data"])

        saved = self._kv.load(path, check=check)
        self.pull()
        source.load_state_dict(saved["data"])
        return saved["metadata"]

    def pull(self) -> None:
        """Copy the store's values to the devices, as after `kv.load`."""
        self._kv.pull(self._keys, self._arrays)

    def _check_enough(self, examples: int) -> None:
        if examples < self._share.pieces:
            raise InvalidArgumentError(
                f"{self._share.pieces} devices need at least as many examples, got {examples}"
            )

    def _steps(self, source: DataSource, epochs: int) -> Iterator[float]:
        while True:
            with self.timings.measure("data"):
                taken = source.take(self._share, before_epoch=epochs)
            if taken is None:
                return
            try:
                loss = self._step(*taken)
            except BaseException:
                source.position -= 1  # so that a retry or a checkpoint does not drop the batch
                raise
            yield loss

    def _step(self, own: Batch, examples: int) -> float:
        """`own` is this worker's share of a batch of `examples`."""
        share = self._share
        start, stop = share.rows(examples).start, share.rows(examples).stop
        weight = self._undo_mean / examples

        def compute(replica: Replica, piece: int) -> None:
            rows = Share(piece, piece + 1, share.pieces).rows(examples)
            size = rows.stop - rows.start
            batch = select(own, slice(rows.start - start, rows.stop - start)) if size else None
            replica.compute(self._function, batch, weight * size)

        with self.timings.measure("compute"):
            self._on_each(compute)
        with self.timings.measure("communication"):
            self._kv.pushpull(self._keys, self._sent, self._arrays)
        self.timings.steps += 1
        if not self._is_asynchronous:
            return as_number(self._replicas[0].arrays[-1], "the loss")
        total = sum(as_number(replica.sent[-1], "the loss") for replica in self._replicas)
        return total / (weight * (stop - start)) if stop > start else math.nan

    def _over_data(
        self, work: Callable[[Replica, Batch], Any], data: Batch, batch_size: int
    ) -> list[Any]:
        """Each device takes one run of `data`, a piece at a time. The results are in order."""
        examples, pieces = count_examples(data), self._share.pieces
        self._check_enough(examples)
        map_arrays(settled, data)
        size = -(-checked_count("batch_size", batch_size, 1) // pieces)

        def run(replica: Replica, piece: int) -> list[Any]:
            rows = Share(piece, piece + 1, pieces).rows(examples)
            return [
                work(replica, select(data, np.arange(start, min(start + size, rows.stop))))
                for start in range(rows.start, rows.stop, size)
            ]

        return list(chain.from_iterable(self._on_each(run)))

    def _on_each(self, work: Callable[[Replica, int], Any]) -> list[Any]:
        """`work(replica, its number in the job)` on all devices at once."""

        def run(piece: int, replica: Replica) -> Any:
            with intake.on_device(replica.device):
                result = work(replica, piece)
                replica.wait()
                return result

        tasks = list(enumerate(self._replicas, self._share.first))
        if len(tasks) == 1:
            return [run(*tasks[0])]
        futures = [self._threads.submit(run, *task) for task in tasks]
        wait(futures)  # so that after an error, none is still writing
        return [future.result() for future in futures]


def _check_store(kv: KVStore, optimizer: object) -> None:
    if not isinstance(kv, KVStore):
        raise ArgumentTypeError(f"expected a store from kvstore.create, got {type(kv).__name__}")
    if not isinstance(optimizer, Optimizer | None):
        raise ArgumentTypeError(f"expected one of kvstore.optimizer, got {optimizer!r}")
    if optimizer is None and kv.optimizer is None and kv._updater is None:
        raise InvalidArgumentError("give the trainer an optimizer, or the store one first")
    if kv._settings.min_workers is not None and kv._settings.min_workers < kv.num_workers:
        raise UnsupportedError(
            "a trainer cannot outlive a worker (min_workers): its examples would be dropped. "
            "Restart the job from Trainer.save instead"
        )


def _checked_params(params: Any) -> dict[Key, Array]:
    if not isinstance(params, Mapping | list | tuple) or not params:
        raise ArgumentTypeError("params must be a dict or a list of arrays, with at least one")
    pairs = params.items() if isinstance(params, Mapping) else enumerate(params)
    first = {checked_key(key): intake.view(array, f"parameter {key!r}") for key, array in pairs}
    for key, array in first.items():
        if array.dtype not in FLOATS:
            raise ArgumentTypeError(f"parameter {key!r}: expected floats, got {array.dtype}")
    return first


def _check_agreement(plans: Sequence[Mapping[str, Any]]) -> None:
    for rank, plan in enumerate(plans):
        for name, value in plan.items():
            if value != plans[0][name]:
                raise InvalidArgumentError(
                    f"workers disagree on the data: rank 0 has {name}={plans[0][name]}, "
                    f"and rank {rank} has {value}"
                )


def _placed(array: Array, device: int) -> Array:
    return array if device == HOST else intake.converted(array, array.dtype, device)


def _by_key(by_device: Sequence[list[Array]]) -> list[Any]:
    return [list(arrays) for arrays in zip(*by_device, strict=True)]


def _flattened(batch: Batch) -> list[str]:
    texts: list[str] = []
    map_arrays(lambda array: texts.append(encoded(array)), batch)
    return texts


def _rebuilt(like: Batch, texts: list[str]) -> Batch:
    arrays = map(decoded, texts)
    return map_arrays(lambda _: next(arrays), like)
