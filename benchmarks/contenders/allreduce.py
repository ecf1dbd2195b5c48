"""Peers with no server: an all-reduce, then PyTorch's fused Adam on every worker."""

import math
import os
from abc import abstractmethod
from typing import Any

import torch
import torch.distributed

from benchmarks import reference
from benchmarks.task import CORES, Shape, Task
from benchmarks.trial import Place, Trial


class AllReduce(Trial):
    """The sums land in views of one flat bucket and are used there, so nothing is copied back."""

    def __init__(self, task: Task, place: Place) -> None:
        super().__init__(task, place)
        torch.set_num_threads(max(1, CORES // task.workers))
        sizes = [math.prod(shape) for shape in task.shapes]
        self.gradients = [copies[0].view(-1) for copies in self.inputs]
        self.bucket = self.new((sum(sizes),))
        self.sums = self.bucket.split(sizes)
        self._adam = None
        if task.optimizer:
            weights = [copies[0] for copies in self.outputs]
            for weight, total in zip(weights, self.sums, strict=True):
                weight.grad = total.view_as(weight)
            self._adam = torch.optim.Adam(weights, lr=reference.RATE, fused=True)
        else:
            self.outputs = [[total] for total in self.sums]

    @abstractmethod
    def all_reduce(self) -> None:
        """Sum every worker's `gradients` into `sums`."""

    def new(self, shape: Shape) -> Any:
        return torch.empty(shape, dtype=getattr(torch, self.task.dtype))

    def step(self) -> None:
        self.all_reduce()
        if self._adam:
            self._adam.step()


class Gloo(AllReduce):
    def __init__(self, task: Task, place: Place) -> None:
        super().__init__(task, place)
        if not torch.distributed.is_initialized():
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            meeting = (place.folder / "gloo").as_uri()
            torch.distributed.init_process_group(
                "gloo", meeting, rank=place.rank, world_size=task.workers
            )

    def all_reduce(self) -> None:
        torch.cat(self.gradients, out=self.bucket)
        torch.distributed.all_reduce(self.bucket)


class Mpich(AllReduce):
    """One call for each key, which needs no packing."""

    def __init__(self, task: Task, place: Place) -> None:
        from mpi4py import MPI  # starts MPI, which Gloo's workers should not

        super().__init__(task, place)
        self.mpi = MPI
        self._buffers = [
            (gradient.numpy(), total.numpy())
            for gradient, total in zip(self.gradients, self.sums, strict=True)
        ]

    def all_reduce(self) -> None:
        all_reduce = self.mpi.COMM_WORLD.Allreduce
        for gradient, total in self._buffers:
            all_reduce(gradient, total)


class MpichFlat(Mpich):
    """One call for the bucket."""

    def all_reduce(self) -> None:
        torch.cat(self.gradients, out=self.bucket)
        self.mpi.COMM_WORLD.Allreduce(self.mpi.IN_PLACE, self.bucket.numpy())
