"""Dense gradients, gathered into buckets that each leave in one call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch

from kvstore.stores.dispatch import Handle
from kvstore.torch.channel import Channel, Tensor, check_unused, for_store


def in_buckets(parameters: Mapping[str, Tensor], limit: float) -> list[dict[str, Tensor]]:
    """Runs of one dtype and device that just reach `limit` bytes, last parameters first."""
    buckets: list[dict[str, Tensor]] = []
    filling: dict[object, tuple[dict[str, Tensor], int]] = {}
    for name, parameter in reversed(list(parameters.items())):
        kind = parameter.dtype, parameter.device
        bucket, held = filling.pop(kind, ({}, 0))
        bucket[name] = parameter
        if held + parameter.nbytes >= limit:
            buckets.append(bucket)
        else:
            filling[kind] = bucket, held + parameter.nbytes
    return buckets + [bucket for bucket, _ in filling.values()]


class Bucket(ABC):
    """Each gradient is moved to its slot, where the store's answer then replaces it.

    Beside them goes a tally of who has a gradient, because an optimizer skips a parameter that no
    worker has used. Every worker makes the same calls in the same order, as collectives need.
    """

    def __init__(
        self, channel: Channel, number: int, parameters: Mapping[str, Tensor], keep_strides: bool
    ) -> None:
        self.names = list(parameters)
        self.parameters = list(parameters.values())
        self.missing = set(range(len(parameters)))  # positions with no gradient yet
        self._channel = channel
        self._priority = -number
        dtype = self.parameters[0].dtype
        self._flat, self._slots = channel.slots(self.parameters, dtype, keep_strides)
        self._tally_key = channel.own_key("used", number)
        self._tally = channel.tally(len(parameters))

    def take(self, position: int) -> None:
        """Move a parameter's gradient to its slot, while it is still in cache."""
        parameter, slot = self.parameters[position], self._slots[position]
        gradient, parameter.grad = parameter.grad, None
        if gradient.is_sparse or gradient.requires_grad:
            gradient = gradient.detach().to_dense()
        torch.mul(gradient, self._channel.scale, out=slot)
        self.missing.remove(position)

    def take_the_rest(self) -> None:
        """What this backward pass did not reach may have a gradient from an earlier one."""
        for position in list(self.missing):
            if self.parameters[position].grad is None:
                self._slots[position].zero_()
            else:
                self.take(position)

    def reset(self) -> None:
        self.missing = set(range(len(self.parameters)))

    @abstractmethod
    def create(self) -> None:
        """Create the keys, and give every worker rank 0's parameters."""

    @abstractmethod
    def send(self) -> list[Handle]: ...

    @abstractmethod
    def deliver(self) -> None:
        """Hand the store's answer to the parameters, once the handles of `send` are done."""

    def _mark_gradients(self) -> None:
        self._tally.fill(1)
        if self.missing:
            self._tally[list(self.missing)] = 0

    def _overwrite_parameters(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self.parameters, self._slots)

    def _fill_with_parameters(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self._slots, self.parameters)


class GradientBucket(Bucket):
    """For `torch.optim`: the bucket is one key, and the mean gradients come back."""

    def __init__(self, channel: Channel, number: int, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(channel, number, parameters, keep_strides=True)
        self._keys = [channel.own_key("gradients", number), self._tally_key]
        self._arrays = [for_store(self._flat), self._tally]

    def create(self) -> None:
        kv = self._channel.kv
        self._fill_with_parameters()
        kv.init(self._keys[0], self._arrays[0])
        kv.init(self._tally_key, self._tally, optimize=False)
        kv.pull(self._keys, self._arrays)
        check_unused(self._tally)
        self._overwrite_parameters()

    def send(self) -> list[Handle]:
        self._mark_gradients()
        return [self._channel.kv.pushpull_async(self._keys, self._arrays, None, self._priority)]

    def deliver(self) -> None:
        used = self._tally.tolist()
        for parameter, slot, is_used in zip(self.parameters, self._slots, used, strict=True):
            if is_used:
                parameter.grad = slot


class WeightBucket(Bucket):
    """For the store's optimizer: each parameter is a key, and the new weights come back.

    They come to the slots, because the rest of the backward pass may still read the old ones.
    """

    def __init__(self, channel: Channel, number: int, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(channel, number, parameters, keep_strides=False)
        self._keys = [channel.prefix + name for name in parameters]
        self._arrays = list(map(for_store, self._slots))
        self._chosen: list[int] | None = None  # the positions that were sent, if not all

    def create(self) -> None:
        self._fill_with_parameters()
        self._channel.kv.init(self._keys, self._arrays)
        self._channel.kv.init(self._tally_key, self._tally, optimize=False)

    def pull(self) -> None:
        self._channel.kv.pull(self._keys, self._arrays)
        self._overwrite_parameters()

    def send(self) -> list[Handle]:
        kv, handles = self._channel.kv, []
        self._mark_gradients()
        if self._channel.peers > 1:
            handles.append(kv.pushpull_async(self._tally_key, self._tally, None, self._priority))
        keys, arrays, self._chosen = self._keys, self._arrays, None
        if self.missing:  # otherwise all are used, whatever the other workers say
            if handles:
                handles.pop().wait()
            self._chosen = np.flatnonzero(self._tally).tolist()
            keys, arrays = [keys[n] for n in self._chosen], [arrays[n] for n in self._chosen]
        if keys:
            handles.append(kv.pushpull_async(keys, arrays, None, self._priority))
        return handles

    def deliver(self) -> None:
        if self._chosen is None:
            self._overwrite_parameters()
        else:
            for position in self._chosen:
                self.parameters[position].detach().copy_(self._slots[position])
