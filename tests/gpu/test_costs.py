"""What a step costs in launches, syncs and allocations, counted on fake GPUs."""

import math
from collections import Counter

import numpy as np
import pytest

import kvstore
from benchmarks import gpu as benchmark
from benchmarks import gpu_traffic
from benchmarks.task import WORKLOADS
from kvstore.comm.nccl import Nccl
from support.stores import assert_same, whole


def warmed_up(store, gpus, shapes, optimizer):
    keys = list(range(len(shapes)))
    store.init(keys, [np.zeros(shape, "f4") for shape in shapes])
    if optimizer:
        store.set_optimizer(kvstore.optimizer.create(optimizer, learning_rate=0.01))
    arrays = [[gpu.array(np.full(shape, gpu.id + 1, "f4")) for gpu in gpus] for shape in shapes]
    outs = [[gpu.array(np.zeros(shape, "f4")) for gpu in gpus] for shape in shapes]
    store.pushpull(keys, arrays, outs)
    return keys, arrays, outs


# On each GPU. With Adam: pack, update, pack, unpack; with none: pack, unpack, keep the value.
# The device store adds a kernel to sum and one to copy, in place of NCCL.
@pytest.mark.parametrize(
    ("kind", "optimizer", "kernels", "collectives", "result"),
    [
        ("nccl", "adam", 4, ["reduce", "broadcast"], -0.02),
        ("nccl", None, 3, ["allReduce"], 10),
        ("device", "adam", 6, [], -0.02),
    ],
)
def test_resnet50_takes_a_few_launches_and_one_sync(
    fake_gpus, create, kind, optimizer, kernels, collectives, result
):
    store, shapes = create(kind), WORKLOADS["resnet50"]
    keys, arrays, outs = warmed_up(store, fake_gpus, shapes, optimizer)
    with fake_gpus.steady_state() as counters:
        store.pushpull(keys, arrays, outs)
    assert (counters.kernels, counters.copies) == (4 * kernels, 4 * kernels)  # a table for each
    assert list(counters.syncs.values()) == [1] * 4
    assert counters.nccl_groups == len(collectives)
    # Every rank calls for each GPU's bucket, and for four keys that are large enough to go alone.
    assert [counters.nccl_calls[name] for name in collectives] == [4 * (4 + 4)] * len(collectives)
    for row in outs:
        np.testing.assert_allclose(row[3].get().ravel()[[0, -1]], result, 1e-4)

    held = Counter()
    for key, shape in enumerate(shapes):
        held[store.device_of(key)] += np.prod(shape)
    assert max(held.values()) < 1.001 * held.total() / 4


def test_one_gpu_sums_updates_and_copies_out_in_one_launch(fake_gpus, create):
    store = create("nccl")
    keys, arrays, outs = warmed_up(store, [fake_gpus[2]] * 2, WORKLOADS["many"], "adam")
    with fake_gpus.steady_state() as counters:
        store.pushpull(keys, arrays, outs)
    assert (counters.kernels, counters.syncs.total(), counters.nccl_calls.total()) == (1, 1, 0)


@pytest.mark.parametrize("kind", ["nccl", "device", "local"])
def test_a_loop_of_pushes_and_pulls_stops_allocating(fake_gpus, create, kind):
    store, sizes = create(kind), [5, 70_000, 300]
    store.init([0, 1, 2], [np.zeros(size, "f4") for size in sizes])
    arrays = [[gpu.array(whole(gpu.id, size)) for gpu in fake_gpus] for size in sizes]
    outs = [[gpu.array(np.ones(size, "f4")) for gpu in fake_gpus] for size in sizes]
    for _ in range(3):
        fake_gpus.reset_counters()
        for key in range(3):
            store.push(key, arrays[key])
            store.pull(key, outs[key])
    assert fake_gpus.counters.allocations == 0
    assert_same(outs[1][2], sum(whole(n, 70_000) for n in range(4)))


def test_the_default_strategy_has_the_fewest_launches_and_the_lightest_links():
    shapes = [(math.prod(shape) // 64,) for shape in WORKLOADS["resnet50"]]
    default, tree, ring = (gpu_traffic.count(shapes, 4, name) for name in (None, "tree", "ring"))
    for other in tree, ring:
        assert default.launches < other.launches and default.busiest_link < other.busiest_link
    share = 4 * sum(size for (size,) in shapes) / 4  # the bytes that each GPU holds
    assert default.busiest_link == pytest.approx(2 * share, 0.02)  # gradients, and then weights


def test_the_benchmark_runs_and_checks_its_results(capsys, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    arguments = ["--fake", "1", "--steps", "1"]
    assert benchmark.main(arguments) == 0
    printed = capsys.readouterr().out
    assert printed.count("target") == 5 and "GPUs [0, 0]" in printed and "device, ring" in printed
    monkeypatch.setattr(Nccl, "run", lambda *arguments: None)
    assert benchmark.main(arguments) == 1
    assert "nccl, key 0: expected" in capsys.readouterr().err
