"""A store as one model uses it: its keys' names, how it averages, and memory that it moves fast."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import torch

from kvstore.arrays import intake
from kvstore.arrays.dtypes import HostArray
from kvstore.errors import ArgumentTypeError, UnsupportedError
from kvstore.stores.base import KVStore

Tensor: TypeAlias = Any

_ALIGNMENT = 16  # elements


class Channel:
    def __init__(self, kv: KVStore, prefix: str) -> None:
        if not isinstance(kv, KVStore):
            raise ArgumentTypeError(
                f"expected a store from kvstore.create, got {type(kv).__name__}"
            )
        self.kv = kv
        self.prefix = prefix
        self.is_asynchronous = getattr(kv, "_is_asynchronous", False)
        self.is_mean = kv._is_mean
        # How many workers' gradients make one update.
        self.peers = 1 if self.is_asynchronous else kv.num_workers
        self.scale = 1 if self.is_mean else 1 / self.peers

    @property
    def has_optimizer(self) -> bool:
        return self.kv.optimizer is not None or self.kv._updater is not None

    def own_key(self, *parts: object) -> str:
        """A key that no parameter or buffer has."""
        return "/".join([f"{self.prefix}kvstore", *map(str, parts)])

    def check_sums(self) -> None:
        """Refuse a store whose answer to a gradient would not be the sum over workers."""
        if self.is_asynchronous:
            raise UnsupportedError(
                f"{self.kv.type} does not sum gradients, so torch.optim cannot be used with it; "
                "give DataParallel an optimizer from kvstore.optimizer"
            )
        if self.has_optimizer:
            raise UnsupportedError(
                "this model takes gradients from the store, whose optimizer would turn them into "
                "weights; use a store that has none"
            )

    def zeros(self, size: int, dtype: Any, device: Any) -> Tensor:
        if device.type != "cpu":
            return torch.zeros(size, dtype=dtype, device=device)
        return intake.as_tensor(self.kv.empty(size, dtype)).zero_()

    def tally(self, size: int) -> HostArray:
        """For sums over workers that only have to be told from zero. It starts below zero."""
        tally = self.kv.empty(size, "float32")
        tally.fill(-1)
        return tally

    def slots(
        self, tensors: Sequence[Tensor], dtype: Any, keep_strides: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """One flat tensor, and in it a view with the shape of each of `tensors`."""
        sizes = [-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        flat = self.zeros(max(sum(sizes), 1), dtype, tensors[0].device)
        layout = torch.preserve_format if keep_strides else torch.contiguous_format
        likes = [torch.empty_like(like, device="meta", memory_format=layout) for like in tensors]
        starts = accumulate(sizes, initial=0)
        return flat, [
            flat.as_strided(like.shape, like.stride(), start)
            for like, start in zip(likes, starts, strict=False)
        ]


def for_store(tensor: Tensor) -> Any:
    """The same memory, in the form that a store checks fastest."""
    return intake.view(tensor, "a tensor") if tensor.is_cpu else tensor


def check_unused(tally: HostArray) -> None:
    """A key for gradients holds rank 0's weights only until the first step."""
    if tally[0] != -1:
        raise UnsupportedError(
            "this job is already training, and with torch.optim the store holds no weights to "
            "catch up from; restart all workers, or use the store's optimizer"
        )
