"""Sparse gradients. Only the rows that some worker has used are sent and fetched."""

import numpy as np
import torch

from kvstore.arrays.dtypes import Indices
from kvstore.arrays.sparse import RowSparse
from kvstore.optimizer import Optimizer
from kvstore.torch.channel import Channel, Tensor, check_unused


def sparse_parameters(module: torch.nn.Module) -> set[Tensor]:
    """Weights of sparse embeddings, unless another layer shares them and makes them dense."""
    sparse, dense = set[Tensor](), set[Tensor]()
    for layer in module.modules():
        is_sparse = isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) and layer.sparse
        (sparse if is_sparse else dense).update(layer.parameters(recurse=False))
    return sparse - dense


class Table:
    """An existing key that takes sparse gradients, and a tally of the rows that a step uses."""

    def __init__(self, channel: Channel, key: str, like: Tensor) -> None:
        self._channel = channel
        self._key = key
        self._shape, self._dtype, self._device = like.shape, like.dtype, like.device
        self._tally_key = channel.own_key("rows", key)
        self._tally = channel.tally(len(like) + 1)  # the last counts gradients, empty ones too
        channel.kv.init(self._tally_key, self._tally, optimize=False)

    def check_unused(self) -> None:
        self._channel.kv.pull(self._tally_key, self._tally)
        check_unused(self._tally)

    def average(self, gradient: Tensor | None) -> Tensor | None:
        """The mean of the workers' gradients, or None if none has one."""
        ids = self._push(gradient)
        if ids is None:
            return None
        rows = self._pull(ids)
        return torch.sparse_coo_tensor(
            rows.indices[None], rows.data, self._shape, is_coalesced=True, check_invariants=False
        )

    def update(self, weight: Tensor, gradient: Tensor | None) -> None:
        """Have the store's optimizer take a step, and copy what it changes to `weight`."""
        ids = self._push(gradient)
        if ids is None:
            return
        if _is_lazy(self._channel.kv.optimizer) and not self._channel.is_asynchronous:
            rows = self._pull(ids)
            weight.detach().index_copy_(0, rows.indices, rows.data)
        else:
            self._channel.kv.pull(self._key, weight)

    def _push(self, gradient: Tensor | None) -> Indices | None:
        """Returns the rows that any worker has pushed, or None if none has a gradient."""
        channel, rows = self._channel, self._no_rows()
        if gradient is not None:
            gradient = gradient.detach()
            gradient = gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)
            rows = RowSparse(gradient.indices()[0], gradient.values() * channel.scale, self._shape)
        ids: Indices = rows.indices.cpu().numpy()
        is_used = gradient is not None
        if channel.peers > 1 or not channel.has_optimizer:
            self._tally.fill(0)
            self._tally[ids], self._tally[-1] = 1, is_used
            channel.kv.pushpull(self._tally_key, self._tally)
            ids, is_used = np.flatnonzero(self._tally[:-1]), bool(self._tally[-1])
        if not is_used:
            return None
        channel.kv.push(self._key, rows)
        return ids

    def _pull(self, ids: Indices) -> RowSparse:
        rows = self._no_rows()
        self._channel.kv.row_sparse_pull(self._key, rows, row_ids=ids)
        return rows

    def _no_rows(self) -> RowSparse:
        data = torch.empty((0, *self._shape[1:]), dtype=self._dtype, device=self._device)
        return RowSparse(torch.empty(0, dtype=torch.int64), data, self._shape)


def _is_lazy(optimizer: Optimizer | None) -> bool:
    """Whether an update leaves the rows without a gradient alone."""
    if optimizer is None or not optimizer.lazy_update:
        return False
    return not optimizer.rule(1.0, 1.0, 0).program.squared
