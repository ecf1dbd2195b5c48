"""Buffers, such as batch-norm statistics: after each step, every worker has one worker's."""

import math
from typing import Any

import numpy as np
import torch

from kvstore.arrays.dtypes import BY_NAME
from kvstore.errors import UnsupportedError
from kvstore.torch.channel import Channel, Tensor, for_store

_EXACT_IN_A_MEAN = 2**36  # times the most workers, it still fits in float64's 53 bits


class Buffers:
    """A broadcast made of a sum: the lowest rank pushes its buffers, and the others push zeros.

    A roll call goes with them, so that the next rank takes over from one that has gone.
    """

    def __init__(self, channel: Channel, module: torch.nn.Module) -> None:
        self._channel = channel
        buffers = dict(module.named_buffers())
        # A module may replace a buffer, so each is looked up every time.
        places = [name.rpartition(".") for name in buffers]
        self._places = [(module.get_submodule(path), name) for path, _, name in places]
        self._slots = [
            channel.slots([buffer], self._carrier(name, buffer))[1][0]
            for name, buffer in buffers.items()
        ]
        # The sender's weight, and then a mark for each rank.
        self._roll = channel.kv.empty(1 + channel.kv.num_workers, "float64")
        self._members = list(range(channel.kv.num_workers))
        self._keys = [*(channel.prefix + name for name in buffers), channel.own_key("senders")]
        self._arrays = [*map(for_store, self._slots), self._roll]

    def create(self) -> None:
        self._fill(1)
        self._channel.kv.init(self._keys, self._arrays, optimize=False)

    def pull(self) -> None:
        self._channel.kv.pull(self._keys, self._arrays)
        self._adopt()

    def share(self) -> None:
        channel = self._channel
        if channel.peers == 1:
            self._fill(1)
            channel.kv.push(self._keys, self._arrays)
            return
        is_sender = channel.kv.rank == self._members[0]
        self._fill(is_sender * (len(self._members) if channel.is_mean else 1))
        channel.kv.pushpull(self._keys, self._arrays)
        self._members = np.flatnonzero(self._roll[1:]).tolist()
        self._adopt()

    def _carrier(self, name: str, buffer: Tensor) -> Any:
        """The dtype of a buffer's key."""
        if buffer.is_complex():
            return buffer.dtype  # which the store refuses by name
        if not self._channel.is_mean:
            is_held = str(buffer.dtype).removeprefix("torch.") in BY_NAME
            return buffer.dtype if is_held else torch.int64
        if not buffer.is_floating_point() and (buffer.double().abs() > _EXACT_IN_A_MEAN).any():
            raise UnsupportedError(
                f'buffer {name!r} has integers too large to stay exact under reduce="mean"; '
                'use reduce="sum", which trains the same'
            )
        return torch.float64

    def _current(self) -> list[Tensor]:
        # Through `data`, so that autograd accepts a graph that has saved them.
        return [getattr(owner, name).data for owner, name in self._places]

    def _fill(self, weight: int) -> None:
        self._roll.fill(0)
        self._roll[0], self._roll[1 + self._channel.kv.rank] = weight, 1
        if not weight:
            torch._foreach_zero_(self._slots)
            return
        torch._foreach_copy_(self._slots, self._current())
        if weight > 1:
            torch._foreach_mul_(self._slots, weight)

    def _adopt(self) -> None:
        if not math.isclose(self._roll[0], 1):  # the members have changed, in this very step
            return
        buffers = self._current()
        if self._channel.is_mean:
            for buffer, slot in zip(buffers, self._slots, strict=True):
                if not buffer.is_floating_point():
                    slot.round_()
        torch._foreach_copy_(buffers, self._slots)
