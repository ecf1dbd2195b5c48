import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

from kvstore import ArgumentTypeError, InvalidArgumentError, collective, testing
from kvstore.arrays import cuda
from kvstore.arrays.dtypes import BY_NAME
from kvstore.comm import team
from kvstore.comm.schedules import STRATEGIES, schedule
from support.gpus import real_gpus, run_nccl_rank, run_nccl_rank_as_a_host, some_gpus
from support.stores import assert_same, noise, read, whole

PATTERNS = [("centralized", 2), ("ring", 2), ("tree", 1), ("tree", 2), ("tree", 3), ("tree", 9)]


@pytest.mark.parametrize(("strategy", "arity"), PATTERNS)
@pytest.mark.parametrize("operation", ["reduce", "broadcast", "all_reduce"])
def test_a_schedule_brings_each_contribution_once(operation, strategy, arity):
    for ranks, root in [(count, first) for count in range(1, 12) for first in range(count)]:
        plan = schedule(operation, strategy, ranks, root, arity)
        held = {(rank, chunk): [rank] for rank in range(ranks) for chunk in range(plan.chunks)}
        for step in plan.steps:
            sent = {(source, chunk) for source, _, chunk, _ in step}
            assert sent.isdisjoint((target, chunk) for _, target, chunk, _ in step)
            for source, target, chunk, adds in step:
                held[target, chunk] = held[target, chunk] * adds + held[source, chunk]
                assert strategy != "ring" or target == (source + 1) % ranks
        for (rank, _), terms in held.items():
            if operation == "broadcast":
                assert terms == [root]
            elif operation == "all_reduce" or rank == root:
                assert sorted(terms) == list(range(ranks))


def test_a_tree_has_as_many_levels_as_its_arity_needs():
    assert [len(schedule("reduce", "tree", 13, 0, k).steps) for k in (1, 2, 3, 12)] == [12, 3, 2, 1]


def check_all_three(spread, ranks, size, dtype="float32", **how):
    hosts = [whole(rank, size, dtype) for rank in range(ranks)]
    total = sum(host.astype(np.float64) for host in hosts)
    for root in {0, ranks // 2, ranks - 1}:
        arrays = spread(hosts)
        assert collective.reduce(arrays, root, **how) is arrays[root]
        for rank, array in enumerate(arrays):
            assert_same(array, total.astype(dtype) if rank == root else hosts[rank])
        for array in collective.broadcast(spread(hosts), root, **how):
            assert_same(array, hosts[root])
    for array in collective.all_reduce(spread(hosts), **how):
        assert_same(array, total.astype(dtype))
    if np.dtype(dtype).kind not in "iu":
        mean = (total / ranks).astype(dtype)
        assert_same(collective.reduce(spread(hosts), ranks - 1, "mean", **how), mean)
        for array in collective.all_reduce(spread(hosts), "mean", **how):
            assert_same(array, mean)


def copies(hosts):
    return [host.copy() for host in hosts]


@pytest.mark.parametrize(("strategy", "arity"), PATTERNS)
def test_host_arrays_of_any_size_and_count(strategy, arity):
    for ranks, size in (1, 5), (2, ()), (7, 3), (5, 0), (8, (33, 7)), (3, 1_200_001):
        check_all_three(copies, ranks, size, strategy=strategy, arity=arity)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "nccl"])
def test_gpu_arrays_of_any_size_count_and_dtype(cards, strategy, monkeypatch):
    monkeypatch.setattr(team, "DIRECT_BYTES", 4000)
    for ranks, size in (1, 5), (4, 3), (3, 0), (3, 1501), (6, (9, 5)):
        check_all_three(cards.spread, ranks, size, strategy=strategy)
    for dtype in BY_NAME.values():
        check_all_three(cards.spread, 2, 2100, dtype, strategy=strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gpus_without_peer_access_go_through_the_host(strategy):
    with testing.fake_gpus(5, peer_access=False) as gpus:

        def spread(hosts):
            return [gpus[4 - rank].array(host) for rank, host in enumerate(hosts)]

        for size in 3, 1000:
            check_all_three(spread, 5, size, strategy=strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_rank_gets_the_same_bits_on_the_host_and_on_gpus(cards, strategy):
    hosts = [noise(rank, 999) for rank in range(4)]
    expected = collective.all_reduce(copies(hosts), strategy=strategy)[0]
    for array in collective.all_reduce(cards.spread(hosts), strategy=strategy):
        assert_same(array, expected)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "nccl"])
def test_halves_are_summed_in_float32(cards, strategy):
    arrays = cards.spread([np.full(5, value, np.float16) for value in (60000, 60000, 30000)])
    assert read(collective.all_reduce(arrays, "mean", strategy)[1]).tolist() == [49984] * 5


def test_strided_arrays_and_tensors_are_filled_in_place():
    torch = pytest.importorskip("torch")
    grid, tensor = whole(0, (4, 6)), torch.arange(12.0).reshape(3, 4).T
    expected = grid.copy()
    expected[:, ::2] += tensor.numpy()
    collective.all_reduce([grid[:, ::2], tensor], strategy=" Ring ")
    assert_same(grid, expected)
    assert_same(tensor.numpy(), expected[:, ::2])


def test_a_bad_call_names_its_cause_and_changes_nothing(fake_gpus):
    first, second, frozen = noise(0, 3), noise(1, 3), np.broadcast_to(np.float32(1), 3)
    for arrays, settings, error, message in [
        ([], {}, InvalidArgumentError, "empty"),
        (first, {}, InvalidArgumentError, "list"),
        ([first, noise(1, 4)], {}, InvalidArgumentError, r"rank 1.*\[4\]"),
        ([first, second.astype("f8")], {}, ArgumentTypeError, "rank 1.*float64"),
        ([first, frozen], {}, InvalidArgumentError, "read-only"),
        ([first, second], {"op": "max"}, InvalidArgumentError, "op.*sum, mean"),
        ([first, second], {"strategy": "star"}, InvalidArgumentError, "strategy.*ring"),
        ([first, second], {"arity": 0}, InvalidArgumentError, "arity"),
        ([first, second], {"strategy": "nccl"}, InvalidArgumentError, "on the host"),
        ([fake_gpus[0].array(first), second], {}, InvalidArgumentError, "rank 1 is on the host"),
        ([np.arange(3)] * 2, {"op": "mean"}, ArgumentTypeError, "needs floats"),
    ]:
        with pytest.raises(error, match=message):
            collective.all_reduce(arrays, **settings)
    with pytest.raises(InvalidArgumentError, match=r"root.*at most 1"):
        collective.reduce([first, second], 2)
    assert_same(first, noise(0, 3))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_nccl_ranks_that_are_driven_apart_agree(dtype):
    """On hardware this is real NCCL between two processes, even with one card."""
    hosts = [2 * whole(rank, 3000, dtype) for rank in range(2)]
    if real_gpus():
        pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    else:
        pool = ThreadPoolExecutor(2)
    run = run_nccl_rank_as_a_host if real_gpus() else run_nccl_rank
    with some_gpus(2) as count, pool:
        unique_id = cuda.nccl().get_unique_id()
        futures = [pool.submit(run, n, 2, unique_id, n % count, hosts[n]) for n in range(2)]
        for mean, total in (future.result(120) for future in futures):
            assert_same(total, sum(hosts))
            assert_same(mean, (sum(hosts) // 2).astype(dtype))
