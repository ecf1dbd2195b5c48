"""A communication hook that sends `DistributedDataParallel`'s buckets through a store."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed

from kvstore.arrays.dtypes import supported
from kvstore.arrays.sparse import RowSparse
from kvstore.errors import ArgumentTypeError, InvalidArgumentError
from kvstore.stores.base import KVStore
from kvstore.torch.channel import Channel, Tensor, for_store
from kvstore.torch.tables import Table


def register_comm_hook(ddp: Any, kv: KVStore, prefix: str = "") -> None:
    """Make `ddp` average its gradients through `kv`, which must have no optimizer.

    Give each model that shares a store a `prefix` of its own.
    """
    channel = Channel(kv, prefix)
    channel.check_sums()
    _check_same_workers(ddp, kv)
    ddp.register_comm_hook(_Averager(channel), _hook)


def _check_same_workers(ddp: Any, kv: KVStore) -> None:
    if not isinstance(ddp, torch.nn.parallel.DistributedDataParallel):
        raise ArgumentTypeError(f"expected a DistributedDataParallel, got {type(ddp).__name__}")
    if ddp.process_group.size() != kv.num_workers:
        raise InvalidArgumentError(
            f"DDP has {ddp.process_group.size()} workers, and this {kv.type} store has "
            f"{kv.num_workers}"
        )


class _Averager:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        # DDP rebuilds its buckets after the first step, so a key names a size as well as a place.
        self._slots: dict[str, tuple[Tensor, Any]] = {}
        self._tables: dict[str, Table] = {}
        self._waiter = ThreadPoolExecutor(1, "kvstore-ddp")

    def start(self, index: int, gradients: Tensor) -> Any:
        """A future of the mean over workers."""
        channel, kv = self._channel, self._channel.kv
        channel.check_sums()
        key = channel.own_key("ddp", index, gradients.dtype, *gradients.shape)
        if gradients.is_sparse:
            if key not in self._tables:
                kv.init(key, RowSparse.empty(gradients.shape, supported(gradients.dtype, key)))
                self._tables[key] = Table(channel, key, gradients)
            mean = self._tables[key].average(gradients)
            return self._after(lambda: None, mean)
        if key not in self._slots:
            slot = channel.zeros(gradients.numel(), gradients.dtype, gradients.device)
            kv.init(key, slot)
            self._slots[key] = slot, for_store(slot)
        slot, array = self._slots[key]
        torch.mul(gradients, channel.scale, out=slot)
        return self._after(kv.pushpull_async(key, array, priority=-index).wait, slot)

    def _after(self, wait: Callable[[], object], result: Tensor) -> Any:
        def outcome(_: Any) -> Tensor:
            wait()  # DDP sees an error only if a callback raises it
            return result

        begun = torch.futures.Future(devices=None if result.is_cpu else [result.device])
        future = begun.then(outcome)
        self._waiter.submit(begun.set_result, None)
        return future


# DDP insists on these annotations.
def _hook(
    state: _Averager, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    return state.start(bucket.index(), bucket.buffer())
