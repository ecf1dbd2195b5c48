"""Measure the GPU stores against their targets. Exits with 1 if a result is wrong.

A time is the median wall clock of a step that ends with the GPUs idle.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

import kvstore
from benchmarks import data
from benchmarks.task import Task
from kvstore import testing
from kvstore.arrays import cuda
from kvstore.arrays.dtypes import FLOAT32
from kvstore.arrays.intake import address_of
from kvstore.arrays.keys import Directory, KeySpec
from kvstore.comm import gpus
from kvstore.comm.nccl import ranks_can_share_a_gpu
from kvstore.comm.schedules import STRATEGIES
from kvstore.kernels.sweep import Operands
from kvstore.table import Table

RATE = 1e-3
TIMEOUT = 30
WARM_UP = 3
ADAM_PASSES = 7  # it reads the gradient, the weight and two moments, and writes three of them
QUEUED = 10  # kernels for one wait, which hides the host's work on all but the first


class Bench:
    def __init__(self, steps: int) -> None:
        self.cupy = cuda.cupy()
        self.steps = steps
        self.count = self.cupy.cuda.runtime.getDeviceCount()

    def seconds(self, step: Callable[[], object]) -> float:
        times = []
        for _ in range(WARM_UP + self.steps):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        return statistics.median(times[WARM_UP:])

    def upload(self, host: data.Array, device: int) -> Any:
        with self.cupy.cuda.Device(device):
            return self.cupy.array(host, blocking=True)

    def gradients(self, task: Task, devices: Sequence[int]) -> list[list[Any]]:
        by_device = [
            [self.upload(host, device) for host in _gradients(task, sender)]
            for sender, device in enumerate(devices)
        ]
        return [list(row) for row in zip(*by_device, strict=True)]

    def copy_bandwidth(self, nbytes: int) -> float:
        """Bytes read and written in a second by the driver's own copy, on GPU 0."""
        source, target = (self.cupy.zeros(nbytes, np.uint8) for _ in range(2))

        def step() -> None:
            for _ in range(QUEUED):
                self.cupy.copyto(target, source)
            self.cupy.cuda.get_current_stream().synchronize()

        return 2 * nbytes * QUEUED / self.seconds(step)

    def adam_store(self, task: Task, pulls: bool) -> float:
        arrays, outs = self.gradients(task, [0]), self.gradients(task, [0])
        with _store("nccl", task) as (store, keys):
            store.set_optimizer(kvstore.optimizer.Adam(learning_rate=RATE))
            if pulls:
                seconds = self.seconds(lambda: store.pushpull(keys, arrays, outs))
            else:
                seconds = self.seconds(lambda: store.push(keys, arrays))
                store.pull(keys, outs)
        _check_adam(task, "kvstore", [out.get() for (out,) in outs], WARM_UP + self.steps)
        return seconds

    def adam_kernel(self, task: Task) -> float:
        arrays, directory = self.gradients(task, [0]), Directory()
        sources = Operands.of(np.array([[address_of(array)] for (array,) in arrays]))
        directory.add([KeySpec(key, shape, FLOAT32) for key, shape in enumerate(task.shapes)])
        with closing(gpus.Gpus(TIMEOUT)) as streams:
            table = Table(streams.rank(0))
            entries = table.add([(spec, 0, spec.size) for spec in directory])
            table.configure(kvstore.optimizer.Adam(learning_rate=RATE))
            (selection,) = table.select_keys(directory.select(tuple(range(len(entries)))))

            def step() -> None:
                for _ in range(QUEUED):
                    table.update(selection, sources)
                streams.finish()

            seconds = self.seconds(step) / QUEUED
            weights = [table.backend.read(entry.value) for entry in entries]
        _check_adam(task, "the kernel", weights, QUEUED * (WARM_UP + self.steps))
        return seconds

    def adam_torch(self, task: Task, device: str) -> float | None:
        """None if this build of PyTorch cannot use the GPU."""
        import torch

        if device == "cuda" and not torch.cuda.is_available():
            return None
        weights = [torch.zeros(shape, device=device) for shape in task.shapes]
        for weight, gradient in zip(weights, _gradients(task, 0), strict=True):
            weight.grad = torch.from_numpy(gradient).to(device)
        optimizer = torch.optim.Adam(weights, RATE, fused=True)

        def step() -> None:
            optimizer.step()
            getattr(torch, device).synchronize()

        seconds = self.seconds(step)
        _check_adam(task, "PyTorch", [w.cpu().numpy() for w in weights], WARM_UP + self.steps)
        return seconds

    def pushpull(
        self, task: Task, devices: Sequence[int], kind: str, strategy: str | None = None
    ) -> float:
        arrays, outs = self.gradients(task, devices), self.gradients(task, devices)
        with _store(kind, task, strategy) as (store, keys):
            seconds = self.seconds(lambda: store.pushpull(keys, arrays, outs))
        for column in range(len(devices)):
            _check_sums(task, kind, [row[column].get() for row in outs], len(devices))
        return seconds

    def bare_nccl(self, task: Task, devices: Sequence[int]) -> float:
        """One all-reduce of all keys, which are end to end already."""
        api, nccl = self.cupy.cuda, cuda.nccl()
        ranks = []
        for sender, handle in enumerate(nccl.NcclCommunicator.initAll(list(devices))):
            flat = np.concatenate([array.ravel() for array in _gradients(task, sender)])
            source, target = (self.upload(flat, devices[sender]) for _ in range(2))
            with api.Device(devices[sender]):
                ranks.append((handle, source, target, api.Stream(non_blocking=True)))

        def step() -> None:
            nccl.groupStart()
            for handle, source, target, stream in ranks:
                ends = source.data.ptr, target.data.ptr
                handle.allReduce(*ends, source.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
            nccl.groupEnd()
            for *_, stream in ranks:
                stream.synchronize()

        seconds = self.seconds(step)
        starts = np.cumsum(list(map(math.prod, task.shapes)))[:-1]
        for handle, _, target, _ in ranks:
            handle.destroy()
            _check_sums(task, "NCCL", np.split(target.get(), starts), len(devices))
        return seconds


@contextmanager
def _store(
    kind: str, task: Task, strategy: str | None = None
) -> Iterator[tuple[kvstore.KVStore, list[int]]]:
    keys = list(range(len(task.shapes)))
    with kvstore.create(kind, strategy=strategy, reduce="sum", timeout=TIMEOUT) as store:
        store.init(keys, [np.zeros(shape, FLOAT32) for shape in task.shapes])
        yield store, keys


def _gradients(task: Task, sender: int) -> list[data.Array]:
    return [
        data.fill(np.empty(shape, FLOAT32), data.gradient(task, key, sender, 0))
        for key, shape in enumerate(task.shapes)
    ]


def _check_adam(task: Task, who: str, weights: Sequence[data.Array], steps: int) -> None:
    """While the gradient stays the same, each of Adam's steps is as long as the rate."""
    for key, weight in enumerate(weights):
        expected = -np.sign(data.gradient(task, key, 0, 0))
        data.check(task, f"{who}, key {key}", weight / (RATE * steps), expected)


def _check_sums(task: Task, who: str, sums: Sequence[data.Array], senders: int) -> None:
    for key, got in enumerate(sums):
        expected = sum(data.gradient(task, key, sender, 0) for sender in range(senders))
        data.check(task, f"{who}, key {key}", got, expected)


def _row(name: str, seconds: float, remark: str = "") -> None:
    print(f"  {name:34}{seconds * 1e3:9.3f} ms  {remark}", flush=True)


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def report_adam(bench: Bench, task: Task, torch_device: str) -> None:
    bandwidth = bench.copy_bandwidth(ADAM_PASSES * task.nbytes // 2)
    print(f"Adam over {task.workload} on GPU 0, which copies at {bandwidth / 1e9:.0f} GB/s")
    push = bench.adam_store(task, pulls=False)
    for name, seconds, passes in [
        ("the kernel alone", bench.adam_kernel(task), ADAM_PASSES),
        ("push", push, ADAM_PASSES),
        ("pushpull", bench.adam_store(task, pulls=True), ADAM_PASSES + 1),
    ]:
        share = passes * task.nbytes / seconds / bandwidth
        _row(name, seconds, f"{share:.0%} of that; target 80%: {_verdict(share >= 0.8)}")
    peer = bench.adam_torch(task, torch_device)
    if peer is None:
        print("  torch.optim.Adam was not measured: this PyTorch cannot use the GPU")
    else:
        remark = f"{peer / push:.2f}x push; target over 1x: {_verdict(push < peer)}"
        _row("torch.optim.Adam(fused=True)", peer, remark)


def report_pushpull(bench: Bench, task: Task) -> None:
    devices = list(range(bench.count))
    if bench.count == 1 and ranks_can_share_a_gpu():
        devices = [0, 0]
    print(f"pushpull of {task.workload} with no optimizer, a rank on each of GPUs {devices}")
    with gpus.ranks_per_gpu(devices.count(0)):
        bare, ours = bench.bare_nccl(task, devices), bench.pushpull(task, devices, "nccl")
        _row("bare NCCL on a flat buffer", bare, "one rank: a copy" * (len(devices) == 1))
        _row("nccl", ours, f"{ours / bare:.2f}x that; target 1.10x: {_verdict(ours <= 1.1 * bare)}")
        for strategy in STRATEGIES if len(devices) > 1 else ():
            _row(f"device, {strategy}", bench.pushpull(task, devices, "device", strategy))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="for each figure (%(default)s)")
    parser.add_argument("--fake", type=int, metavar="N", help="rehearse, small, on N fake GPUs")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    is_fake = options.fake is not None
    tasks = [Task(name) for name in (["tiny"] if is_fake else ["resnet50", "big"])]
    try:
        with ExitStack() as stack:
            if is_fake:
                stack.enter_context(testing.fake_gpus(options.fake))
            bench = Bench(options.steps)
            name = bench.cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
            print(f"{bench.count} x {name}, NCCL {cuda.nccl().get_version()}")
            if is_fake:
                print("The results are checked, but the times below say nothing about a GPU.")
            report_adam(bench, tasks[0], "cpu" if is_fake else "cuda")
            for task in tasks:
                report_pushpull(bench, task)
    except (kvstore.KVStoreError, data.WrongResultError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
