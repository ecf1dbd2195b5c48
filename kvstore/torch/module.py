"""`DataParallel`: a module whose backward pass is combined with those of the other workers."""

import hashlib
import numbers
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from kvstore.arrays.dtypes import supported
from kvstore.errors import ArgumentTypeError, InvalidArgumentError, KVStoreError, UnsupportedError
from kvstore.optimizer import Optimizer, create
from kvstore.stores.base import KVStore
from kvstore.stores.dispatch import Handle
from kvstore.torch import backward
from kvstore.torch.buckets import Bucket, GradientBucket, WeightBucket, in_buckets
from kvstore.torch.buffers import Buffers
from kvstore.torch.channel import Channel, Tensor
from kvstore.torch.tables import Table, sparse_parameters

_HOOKED = WeakIdKeyDictionary()  # each wrapped parameter's hook

_version, _requires_grad = attrgetter("_version"), attrgetter("requires_grad")


class DataParallel(torch.nn.Module):  # type: ignore[misc]
    """Wraps `module`, which every worker must build alike. All start from rank 0's weights.

    If the store has an optimizer (`optimizer` sets one), `backward()` is the whole step: when it
    returns, the weights are updated and `.grad` is None. Otherwise it leaves the mean gradient over
    workers in `.grad`, for your own `torch.optim`.

    Gradients leave in buckets of `bucket_mb` MiB. `prefix` goes before each key's name, so that
    several modules can share a store. With `sync_buffers=False`, each worker keeps its own buffers.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        kv: KVStore,
        optimizer: Optimizer | str | None = None,
        *,
        bucket_mb: float = 25,
        sync_buffers: bool = True,
        prefix: str = "",
    ) -> None:
        super().__init__()
        optimizer = create(optimizer) if isinstance(optimizer, str) else optimizer
        _check_arguments(module, optimizer, bucket_mb)
        self.module = module
        self._channel = channel = Channel(kv, prefix)
        self._store_updates = optimizer is not None or channel.has_optimizer
        if not self._store_updates:
            channel.check_sums()

        named = dict(module.named_parameters())
        sparse = sparse_parameters(module)
        self._frozen = {name: p for name, p in named.items() if not p.requires_grad}
        self._sparse = {name: p for name, p in named.items() if p.requires_grad and p in sparse}
        dense = {name: p for name, p in named.items() if p.requires_grad and p not in sparse}
        kind = WeightBucket if self._store_updates else GradientBucket
        self._buckets: list[Bucket] = [
            kind(channel, number, members)
            for number, members in enumerate(in_buckets(dense, bucket_mb * 2**20))
        ]
        has_buffers = sync_buffers and any(True for _ in module.buffers())
        self._shared_buffers = Buffers(channel, module) if has_buffers else None
        self._trained = [*dense.values(), *self._sparse.values()]

        self._lock = threading.Lock()  # autograd has a thread for each GPU
        self._syncs = True
        self._is_unwrapped = False
        self._is_open = False  # a backward pass has begun a step
        self._sent = 0
        self._handles: list[Handle] = []
        self._create_keys()
        if optimizer is not None:
            kv.set_optimizer(optimizer)
        self._pull_all()
        self._add_hooks()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not backward.is_running():
            self._check_between_steps()
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in the block only add to `.grad`; the next outside sends the total."""
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def pull(self) -> None:
        """Take the store's weights and buffers, as after `kv.load` or a `RolledBackError`."""
        if not self._store_updates:
            raise UnsupportedError("with torch.optim, the store holds no weights to pull")
        self._end_step()
        self._pull_all()

    def unwrap(self) -> torch.nn.Module:
        """Remove the hooks, and return the plain module."""
        while self._trained:
            _HOOKED.pop(self._trained.pop()).remove()
        self._is_unwrapped = True
        return self.module

    def _create_keys(self) -> None:
        channel, kv = self._channel, self._channel.kv
        self._check_same_layout()
        for bucket in self._buckets:
            bucket.create()
        kv.init(*self._keyed(self._frozen), optimize=False)
        keys, weights = self._keyed(self._sparse)
        kv.init(keys, weights)
        self._tables = {
            weight: Table(channel, key, weight) for key, weight in zip(keys, weights, strict=True)
        }
        for table in () if self._store_updates else self._tables.values():
            table.check_unused()
        if self._shared_buffers is not None:
            self._shared_buffers.create()

    def _keyed(self, parameters: dict[str, Tensor]) -> tuple[list[str], list[Tensor]]:
        return [self._channel.prefix + name for name in parameters], list(parameters.values())

    def _check_same_layout(self) -> None:
        """Flat buckets of equal size would hide a difference between workers."""
        layout = [
            [(n, p.shape, p.stride(), p.dtype) for n, p in self.module.named_parameters()],
            [bucket.names for bucket in self._buckets],
            [list(self._sparse), self._store_updates, self._shared_buffers is None],
        ]
        ours = np.frombuffer(hashlib.sha256(repr(layout).encode()).digest(), np.uint8)
        kv, key = self._channel.kv, self._channel.own_key("layout")
        kv.init(key, ours, optimize=False)
        if not np.array_equal(kv.pull(key), ours):
            raise InvalidArgumentError(
                f"rank {kv.rank}'s model differs from the job's, in its parameters (names, shapes, "
                "dtypes, memory formats, which are frozen) or in the arguments of DataParallel"
            )

    def _pull_all(self) -> None:
        for bucket in self._buckets:
            if isinstance(bucket, WeightBucket):
                bucket.pull()
        self._channel.kv.pull(*self._keyed(self._frozen | self._sparse))
        if self._shared_buffers is not None:
            self._shared_buffers.pull()
        self._versions = list(map(_version, self._trained))

    def _add_hooks(self) -> None:
        hooks = {weight: partial(self._on_gradient, None, 0) for weight in self._tables}
        for bucket in self._buckets:
            for position, parameter in enumerate(bucket.parameters):
                hooks[parameter] = partial(self._on_gradient, bucket, position)
        for parameter, hook in hooks.items():
            _HOOKED[parameter] = parameter.register_post_accumulate_grad_hook(hook)

    def _check_between_steps(self) -> None:
        if self._is_unwrapped:
            raise UnsupportedError("this wrapper has been unwrapped; call the module itself")
        if self._is_open and self._sent and self._channel.peers > 1:
            raise UnsupportedError(
                "the last backward pass failed after some gradients had left, so this worker is "
                "out of step with the others; restart from a checkpoint"
            )
        if self._is_open:
            self._end_step()
        if any(map(_requires_grad, self._frozen.values())):
            name = next(name for name, p in self._frozen.items() if p.requires_grad)
            raise UnsupportedError(
                f"parameter {name!r} was frozen when the module was wrapped; "
                "to train it later, wrap first and freeze it afterwards"
            )

    def _check_step(self) -> None:
        if not self._store_updates:
            self._channel.check_sums()
        elif self._versions != list(map(_version, self._trained)):
            raise UnsupportedError(
                "weights were changed in place after wrapping, and the store's optimizer would "
                "undo that; load weights before wrapping, or use kv.load and then pull()"
            )

    def _on_gradient(self, bucket: Bucket | None, position: int, parameter: Tensor) -> None:
        if not self._syncs or parameter.grad is None:
            return
        with self._lock:
            if not self._is_open:
                self._check_step()
                self._is_open = True
                backward.at_end(self._finish_step)
            if bucket is None:
                return
            if position not in bucket.missing:
                raise UnsupportedError(
                    f"parameter {bucket.names[position]!r} got a second gradient in one step; "
                    "if checkpointed blocks share it, give them use_reentrant=False"
                )
            bucket.take(position)
            if not bucket.missing:
                for ready in self._buckets[self._sent :]:
                    if ready.missing:
                        break
                    self._send(ready)

    def _send(self, bucket: Bucket) -> None:
        self._sent += 1
        self._handles += bucket.send()

    def _finish_step(self) -> None:
        try:
            for bucket in self._buckets[self._sent :]:
                bucket.take_the_rest()
                self._send(bucket)
            for weight, table in self._tables.items():
                if self._store_updates:
                    table.update(weight, weight.grad)
                    weight.grad = None
                else:
                    weight.grad = table.average(weight.grad)
            if self._shared_buffers is not None:
                self._shared_buffers.share()
            for handle in self._handles:
                handle.wait()
            for bucket in self._buckets:
                bucket.deliver()
            self._versions = list(map(_version, self._trained))
        finally:
            self._end_step()

    def _end_step(self) -> None:
        for handle in self._handles:
            with suppress(KVStoreError):  # the first of them has been raised
                handle.wait()
        for bucket in self._buckets:
            bucket.reset()
        self._is_open, self._sent, self._handles = False, 0, []


def _check_arguments(module: Any, optimizer: Any, bucket_mb: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"expected a torch.nn.Module, got {type(module).__name__}")
    if not isinstance(optimizer, Optimizer | None):
        raise ArgumentTypeError(
            "optimizer is for one from kvstore.optimizer; to use torch.optim, leave it out "
            "and call step() as usual"
        )
    if not isinstance(bucket_mb, numbers.Real) or not float(bucket_mb) > 0:
        raise InvalidArgumentError(f"bucket_mb must be a positive number, got {bucket_mb!r}")
    if not any(map(_requires_grad, module.parameters())):
        raise InvalidArgumentError("the module has no parameter that requires a gradient")
    for name, parameter in module.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise InvalidArgumentError(f"parameter {name!r} has no values yet; make them first")
        supported(parameter.dtype, f"parameter {name!r}")
        if parameter in _HOOKED:
            raise InvalidArgumentError(
                f"parameter {name!r} belongs to another DataParallel; call its unwrap() first"
            )
