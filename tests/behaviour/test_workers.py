"""Several workers, on every lane."""

import threading

import numpy as np
import pytest

import kvstore
from kvstore import RowSparse
from kvstore.optimizer import create
from support.reference import Compressor, Weight, total
from support.stores import DISTRIBUTED, SYNCHRONOUS, assert_same, noise, only, read, whole
from support.workers import outcomes, run_workers

SHAPE = (5, 7)
LARGE = (601, 1009)


def zeros(rig, shape=SHAPE, dtype="float32"):
    return rig.array(np.zeros(shape, dtype))


@only(DISTRIBUTED)
def test_rank_zeros_first_values_win_whatever_order_the_others_init_in(rig):
    def work(kv):
        keys = ["a", "b", "c"] if kv.rank == 0 else ["c", "a", "b"]
        for key in keys:
            kv.init(key, rig.array(noise((kv.rank, ord(key)), LARGE)))
        outs = rig.outs(SHAPE, count=2)
        kv.broadcast("d", rig.array(noise(kv.rank, SHAPE)), outs)
        assert_same(outs[1], noise(0, SHAPE))
        for key in keys:
            assert_same(kv.pull(key), noise((0, ord(key)), LARGE))
        return kv.rank, kv.num_workers

    assert run_workers(rig.job(3), work) == [(0, 3), (1, 3), (2, 3)]


@only(SYNCHRONOUS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_workers_are_added_in_rank_order_whoever_arrives_first(rig, dtype):
    stores = rig.job(3)
    run_workers(stores, lambda kv: kv.init(0, zeros(rig, LARGE, dtype)))
    values = [noise(rank, LARGE, dtype) for rank in range(3)]
    for order in ([2, 1, 0], [1, 2, 0], [0, 2, 1]):
        for rank in order:  # from one thread, since a push does not wait for the others
            stores[rank].push(0, rig.array(values[rank]))
        for kv in stores:
            assert_same(kv.pull(0), total(values))


@only(SYNCHRONOUS)
def test_workers_may_push_keys_in_different_orders_and_groupings(rig):
    shapes = [SHAPE, LARGE, (), (0, 3), (3,)]
    plans = [[[0, 1, 2, 3, 4]], [[4], [3], [2], [1], [0]], [[2, 0], [4, 1, 3]]]

    def work(kv):
        kv.init(range(5), [zeros(rig, shape) for shape in shapes])
        for step in range(2):
            for keys in plans[kv.rank]:
                kv.push(keys, [rig.array(whole((step, kv.rank, k), shapes[k])) for k in keys])
            for key, got in enumerate(kv.pull(range(5))):
                assert_same(got, total([whole((step, r, key), shapes[key]) for r in range(3)]))

    run_workers(rig.job(3), work)


@only(SYNCHRONOUS)
def test_a_pull_sees_the_round_of_its_own_last_push_though_others_run_ahead(rig):
    fast, slow = stores = rig.job(2)
    run_workers(stores, lambda kv: kv.init(0, zeros(rig)))
    for step in range(3):
        fast.push(0, rig.array(whole(step, SHAPE)))
    assert_same(slow.pull(0), np.zeros(SHAPE, "float32"))
    for step in range(3):
        slow.push(0, rig.array(whole(10 + step, SHAPE)))
        assert_same(slow.pull(0), whole(step, SHAPE) + whole(10 + step, SHAPE))
    assert_same(fast.pull(0), whole(2, SHAPE) + whole(12, SHAPE))


@only(SYNCHRONOUS)
def test_a_mean_is_over_the_devices_of_all_workers(rig):
    def work(kv):
        kv.init(0, zeros(rig, LARGE))
        values = rig.spread([whole((kv.rank, n), LARGE) for n in range(2)])
        kv.pushpull(0, values)
        return read(values[1])

    expected = total([whole((rank, n), LARGE) for rank in range(2) for n in range(2)], divisor=4)
    for got in run_workers(rig.job(2, reduce="mean"), work):
        assert_same(got, expected)


@only(SYNCHRONOUS)
@pytest.mark.parametrize("name", ["adam", "lamb"])
def test_workers_train_as_one_does_and_follow_rank_zeros_learning_rate(rig, name):
    rates = [0.1, 0.1, 0.02, 0.3]

    def work(kv):
        kv.init(0, rig.array(noise(0, LARGE)))
        kv.set_optimizer(create(name, wd=0.1))
        out = zeros(rig, LARGE)
        for step, rate in enumerate(rates):
            kv.optimizer.set_learning_rate(rate + kv.rank)
            kv.pushpull(0, rig.array(noise((step, kv.rank), LARGE)), out)
        return read(out)

    first, second = run_workers(rig.job(2), work)
    with kvstore.create("local") as local:
        local.init(0, noise(0, LARGE))
        local.set_optimizer(create(name, wd=0.1))
        for step, rate in enumerate(rates):
            local.optimizer.set_learning_rate(rate)
            local.push(0, [noise((step, rank), LARGE) for rank in range(2)])
        np.testing.assert_allclose(first, local.pull(0), rtol=0, atol=1e-6 * (name == "lamb"))
    assert_same(second, first)


@only(SYNCHRONOUS)
def test_a_sparse_round_updates_the_union_of_the_workers_rows_once(rig):
    table, ids = (7000, 100), [[2621, 6999, 3], [], [3, 5242]]

    def grad(rank):
        return RowSparse(np.array(ids[rank], "int64"), whole(rank, (len(ids[rank]), 100)), table)

    def work(kv):
        kv.init(0, rig.array(noise(0, table)))
        kv.set_optimizer(create("adagrad", wd=0.1))
        for _ in range(2):
            kv.push(0, rig.array(grad(kv.rank)))
        return read(kv.row_sparse_pull(0, row_ids=[0, 3, 2621, 5242, 6999]).data)

    expected = Weight("adagrad", noise(0, table), wd=0.1)
    for _ in range(2):
        expected.step(sum(grad(rank).to_dense() for rank in range(3)), [3, 2621, 5242, 6999])
    for got in run_workers(rig.job(3), work):
        np.testing.assert_allclose(got, expected.value[[0, 3, 2621, 5242, 6999]], atol=1e-6)


@only(SYNCHRONOUS)
def test_one_worker_may_push_rows_while_another_pushes_the_whole_key(rig):
    rows = RowSparse(np.array([600, 2]), whole(0, (2, LARGE[1])), LARGE)

    def work(kv):
        kv.init(0, zeros(rig, LARGE))
        kv.set_optimizer(create("sgd", learning_rate=1))
        kv.push(0, rig.array(rows if kv.rank else whole(1, LARGE)))
        assert_same(kv.pull(0), -rows.to_dense() - whole(1, LARGE))

    run_workers(rig.job(2), work)


@only(SYNCHRONOUS)
@pytest.mark.parametrize("kind", ["2bit", "topk"])
def test_each_worker_keeps_its_own_residual(rig, kind):
    def work(kv):
        kv.set_gradient_compression({"type": kind})
        kv.init(0, zeros(rig, 1001))
        senders = [Compressor(kind) for _ in range(2)]
        for step in range(4):
            value = rig.array(noise((step, kv.rank), 1001))
            kv.pushpull(0, value)
            assert_same(value, total([senders[r].send(noise((step, r), 1001)) for r in range(2)]))

    run_workers(rig.job(2), work)


@only(SYNCHRONOUS)
def test_async_calls_with_opposite_priorities_do_not_deadlock(rig):
    def work(kv):
        keys = list(range(6))
        kv.init(keys, [zeros(rig, LARGE)] * 6)
        values = [rig.array(whole((kv.rank, key), LARGE)) for key in keys]
        order = keys[::-1] if kv.rank else keys
        handles = [kv.pushpull_async(k, values[k], priority=n) for n, k in enumerate(order)]
        for handle in handles:
            handle.wait()
        for key in keys:
            assert_same(values[key], whole((0, key), LARGE) + whole((1, key), LARGE))

    run_workers(rig.job(2), work)


@only(DISTRIBUTED)
def test_nobody_leaves_a_barrier_before_everybody_has_come(rig):
    left = threading.Event()

    def work(kv):
        early = kv.rank == 1 and left.wait(0.1)
        kv.barrier()
        left.set()
        return early

    assert not any(run_workers(rig.job(3), work))


@only(DISTRIBUTED)
def test_a_worker_that_disagrees_on_a_shape_is_told_both_and_can_go_on(rig):
    stores = rig.job(2)
    first, second = outcomes(stores, lambda kv: kv.init("w", rig.array(noise(0, 3 + kv.rank))))
    assert first is None
    assert isinstance(second, kvstore.InvalidArgumentError)
    assert all(word in str(second) for word in ("'w'", "3", "4"))
    assert_same(stores[1].pull("w"), noise(0, 3))


@only(["sync-sharded", "async"])
def test_a_worker_that_disagrees_on_the_optimizer_is_told_how(rig):
    first, second = outcomes(rig.job(2), lambda kv: kv.set_optimizer(create("sgd", wd=kv.rank)))
    assert first is None
    assert isinstance(second, kvstore.InvalidArgumentError)
    assert "wd=0.0" in str(second)


@only(["async"])
def test_dist_async_applies_each_push_once_without_waiting_for_others(rig):
    def work(kv):
        kv.init(0, zeros(rig, LARGE))
        kv.set_optimizer(create("sgd", learning_rate=1))
        for _ in range(3 * kv.rank):
            kv.push(0, whole(kv.rank, LARGE))
        kv.barrier()
        assert_same(kv.pull(0), -3 * whole(1, LARGE) - 6 * whole(2, LARGE))

    run_workers(rig.job(3), work)
