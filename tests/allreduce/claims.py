"""What holds for every `dist_allreduce` job. Each worker runs each claim, on any engine."""

import logging
import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import kvstore
from kvstore import RowSparse, initializer
from kvstore.comm import peers
from kvstore.lr_scheduler import FactorScheduler
from kvstore.optimizer import create
from support.processes import wait_until
from support.reference import Compressor, total
from support.stores import assert_same, noise, read, whole

SMALL, LARGE = (5, 7), (601, 1009)
MODEL = {
    "large": (LARGE, "float32"),
    "small": (SMALL, "float32"),
    "medium": ((20_011,), "float32"),
    "half": ((600_001,), "float16"),
    "brain": ((3,), "bfloat16"),
    "double": ((), "float64"),
    "empty": ((0, 2), "float32"),
}
RESULTS, FAULTS = [], []


@dataclass
class Worker:
    """One rank's view of the job. `folder` is shared, and `gpus` are this worker's own."""

    rank: int
    size: int
    folder: Path
    settings: dict
    gpus: tuple = ()

    @property
    def ranks(self):
        return range(self.size)

    @property
    def is_last(self):
        return self.rank == self.size - 1

    def create(self, **settings):
        return kvstore.create("dist_allreduce", **{"timeout": 60, **self.settings, **settings})

    def array(self, host, position=0):
        if isinstance(host, RowSparse):
            return RowSparse(self.array(host.indices), self.array(host.data), host.shape)
        return self.gpus[position % len(self.gpus)].array(host) if self.gpus else np.array(host)

    def model(self, seed, make=noise):
        return [self.array(make(seed, *spec)) for spec in MODEL.values()]

    def announce(self, event):
        (self.folder / f"{event} {self.rank}").touch()

    def wait_for(self, event, ranks):
        wait_until(lambda: all((self.folder / f"{event} {rank}").exists() for rank in ranks), 60)


def claim(kind):
    return lambda function: kind.append(function) or function


def assert_all_same(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_same(pair[0], read(pair[1]))


def pull_model(kv):
    return [read(value) for value in kv.pull(list(MODEL))]


@claim(RESULTS)
def rank_zeros_first_values_win(me):
    with me.create() as kv:
        assert (kv.rank, kv.num_workers) == (me.rank, me.size)
        kv.init(list(MODEL), me.model(me.rank))
        assert_all_same(kv.pull(list(MODEL)), me.model(0))
        out = me.array(np.zeros(SMALL, "float32"))
        kv.broadcast("b", me.array(noise(me.rank, SMALL)), out)
        assert_same(out, noise(0, SMALL))
        kv.init("own seed", initializer.normal(LARGE, seed=me.rank))
        kv.init("one seed", initializer.normal(LARGE, seed=0))
        assert read(kv.pull("one seed")).std() > 0.9
        assert_same(kv.pull("own seed"), read(kv.pull("one seed")))


@claim(RESULTS)
def every_strategy_sums_every_dtype_and_size(me):
    model = {**MODEL, "bytes": ((70_001,), "int8"), "longs": ((3,), "int64")}
    for strategy in (None, "centralized", "tree", "ring"):
        with me.create(strategy=strategy) as kv:
            kv.init(list(model), [initializer.constant(s, dtype=d) for s, d in model.values()])
            for keys in (list(model), ["longs", "brain", "small", "double"], ["empty"]):
                values = [me.array(whole((len(keys), me.rank), *model[key])) for key in keys]
                kv.pushpull(keys, values)
                for key, value, held in zip(keys, values, kv.pull(keys), strict=True):
                    expected = total([whole((len(keys), rank), *model[key]) for rank in me.ranks])
                    assert_same(value, expected)
                    assert_same(held, expected)


@claim(RESULTS)
def a_mean_of_halves_is_taken_in_float32_over_all_workers_arrays(me):
    counts = [1 + rank % 2 * 2 for rank in me.ranks]
    with me.create(reduce="mean") as kv:
        for shape in (SMALL, LARGE):
            kv.init(str(shape), me.array(np.zeros(shape, "float16")))

            def near_overflow(rank, n, shape=shape):
                return 60_000 + 32 * whole((rank, n), shape, "float16")

            values = [me.array(near_overflow(me.rank, n), n) for n in range(counts[me.rank])]
            kv.pushpull(str(shape), values)
            everything = [near_overflow(rank, n) for rank in me.ranks for n in range(counts[rank])]
            assert_same(values[-1], total(everything, divisor=len(everything)))


@claim(RESULTS)
def workers_train_as_one_process_does_at_rank_zeros_learning_rate(me):
    def train(kv, name, ranks, array):
        kv.init(list(MODEL), [array(noise(0, *spec)) for spec in MODEL.values()])
        kv.set_optimizer(create(name, wd=0.1, multi_precision=True, lr_mult={"small": 0.5}))
        outs = [array(np.zeros(*spec)) for spec in MODEL.values()]
        for step, rate in enumerate([0.1, 0.02]):
            kv.optimizer.set_learning_rate(rate + kv.rank)
            kv.optimizer.wd = 0.1 * step
            grads = [[array(whole((step, r), *spec)) for r in ranks] for spec in MODEL.values()]
            kv.pushpull(list(MODEL), grads, outs)
        return outs

    for name in ("adam", "lamb"):
        with me.create() as kv, kvstore.create("device") as alone:
            got = train(kv, name, [me.rank], me.array)
            assert_all_same(got, train(alone, name, me.ranks, me.array))


@claim(RESULTS)
def the_centralized_strategy_adds_in_rank_order(me):
    with me.create(strategy="centralized") as kv:
        kv.init(0, me.array(noise(0, LARGE)))
        kv.push(0, me.array(noise(me.rank, LARGE)))
        assert_same(kv.pull(0), total([noise(rank, LARGE) for rank in me.ranks]))


@claim(RESULTS)
def each_worker_runs_its_updater_on_the_whole_sum(me):
    def subtract(key, merged, stored):
        stored -= merged

    with me.create() as kv:
        kv.init(list(MODEL), me.model(9, whole))
        kv.set_updater(subtract)
        kv.push(list(MODEL), me.model(me.rank, whole))
        for spec, got in zip(MODEL.values(), pull_model(kv), strict=True):
            assert_same(got, whole(9, *spec) - total([whole(rank, *spec) for rank in me.ranks]))


@claim(RESULTS)
def a_sparse_push_updates_the_union_of_the_workers_rows(me):
    table, ids = (7000, 9), [[2621, 6999, 3, 3], [], [3, 5242]]

    def train(kv, ranks):
        kv.init(0, me.array(noise(0, table)))
        kv.set_optimizer(create("adagrad", wd=0.1))
        for step in range(2):
            rows = [(np.array(ids[r], "int64"), noise((step, r), (len(ids[r]), 9))) for r in ranks]
            kv.push(0, [me.array(RowSparse(*pair, table)) for pair in rows])
        return kv.pull(0), kv.row_sparse_pull(0, row_ids=[0, 3, 5242]).data

    with me.create(reduce="mean") as kv, kvstore.create("device", reduce="mean") as alone:
        assert_all_same(train(kv, [me.rank]), train(alone, me.ranks))


@claim(RESULTS)
def each_worker_compresses_with_its_own_residual(me):
    size = 2**18 + 3
    for kind in ("2bit", "1bit", "topk", "fp16"):
        with me.create() as kv:
            kv.set_gradient_compression({"type": kind})
            kv.init([0, 1], [me.array(noise(0, size)), me.array(noise(0, 5, "float64"))])
            senders = [Compressor(kind) for _ in me.ranks]
            for step in range(2):
                values = [noise((step, me.rank), size), whole(me.rank, 5, "float64")]
                values = list(map(me.array, values))
                kv.pushpull([0, 1], values)
                sent = [senders[rank].send(noise((step, rank), size)) for rank in me.ranks]
                np.testing.assert_allclose(read(values[0]), total(sent), rtol=0, atol=1e-6)
                assert_same(values[1], total([whole(rank, 5, "float64") for rank in me.ranks]))
            if kind == "1bit":
                values[0] = me.array(np.full(size, np.nan if me.is_last else 1, "float32"))
                kv.pushpull([0, 1], values)
                assert np.isnan(read(values[0])).all()


@claim(RESULTS)
def async_calls_keep_their_order_whatever_their_priorities(me):
    shapes = [LARGE, SMALL, SMALL, LARGE, SMALL]
    with me.create() as kv:
        kv.init(range(5), [initializer.constant(shape) for shape in shapes])
        values = [me.array(whole((me.rank, key), shapes[key])) for key in range(5)]
        sign = (-1) ** me.rank
        handles = [kv.pushpull_async(key, values[key], priority=sign * key) for key in range(3)]
        if me.is_last:
            kv.pull(4)  # which concerns nobody else
        with kv.group():
            for key in (3, 4):
                kv.pushpull(key, values[key])
        for handle in handles:
            handle.wait()
        for key, shape in enumerate(shapes):
            assert_same(values[key], total([whole((rank, key), shape) for rank in me.ranks]))


@claim(RESULTS)
def a_checkpoint_resumes_bit_for_bit_and_moves_between_store_types(me):
    def train(kv, steps):
        for step in steps:
            kv.push(list(MODEL), me.model((step, me.rank), whole))
        return pull_model(kv)

    own = me.folder / f"host{me.rank}"
    with me.create() as kv:
        kv.set_gradient_compression({"type": "2bit", "threshold": 4})
        kv.init(list(MODEL), me.model(0))
        schedule = FactorScheduler(1, 0.5, base_lr=0.1)
        kv.set_optimizer(create("adam", multi_precision=True, lr_scheduler=schedule))
        saved = train(kv, [0])
        kv.save(own, metadata=me.rank)
        expected = train(kv, [1])
    assert own.exists() == (me.rank == 0)
    with me.create() as kv:
        with pytest.raises(kvstore.CheckpointError, match="no checkpoint at"):
            kv.load(me.folder / "absent")
        assert kv.load(own) == 0
        assert_all_same(train(kv, [1]), expected)
        if me.rank == 0:
            with kvstore.create("local") as local:
                local.load(own)
                local.save(own)
        kv.load(own)
        assert_all_same(pull_model(kv), saved)
        assert_all_same(train(kv, [1]), expected)


@claim(FAULTS)
def workers_that_disagree_are_all_told_how_and_can_go_on(me):
    def refused(call, *words):
        with pytest.raises(kvstore.InvalidArgumentError, match="workers disagree") as caught:
            call()
        assert all(word in str(caught.value) for word in (*words, f"rank {me.size - 1}")), caught

    odd, value = me.is_last, me.array(whole(me.rank, SMALL))
    refused(lambda: me.create(reduce="mean" if odd else "sum"), "reduce", "'mean'")
    with me.create() as kv:
        refused(lambda: kv.init("a", me.array(noise(0, 3 + odd))), "'a'", "[3]", "[4]")
        kv.init(["a", "b"], [me.array(np.zeros(SMALL, "float32"))] * 2)
        schedule = FactorScheduler(1, 0.5, base_lr=1)
        kv.set_optimizer(create("sgd", lr_scheduler=schedule, wd=odd))
        refused(lambda: kv.push("a", value), "optimizer", "wd=0.0", "wd=1.0")
        kv.optimizer.wd = 0
        refused(lambda: kv.push(["b", "a"] if odd else ["a", "b"], [value] * 2), "order", "'b'")
        refused(lambda: kv.push(["a", "b"][: 1 + odd], [value] * (1 + odd)), "no more keys")
        refused(lambda: kv.barrier() if odd else kv.push_async("a", value).wait(), "barrier")
        rows = me.array(RowSparse(np.array([1]), noise(0, (1, 7)), SMALL))
        refused(lambda: kv.push("a", rows if odd else value), "as rows")
        kv.push("a", value)
        assert_same(kv.pull("a"), -total([whole(rank, SMALL) for rank in me.ranks]))
        assert kv.optimizer.num_update == 1
        if odd:
            kv.set_optimizer(kv.optimizer)
        refused(lambda: kv.push("a", value), "set after 1 pushes")
        kv.set_optimizer("sgd")
        if odd:
            kv.set_gradient_compression({"type": "2bit"})
        refused(lambda: kv.push("a", value), "compression", "2bit")
        with pytest.raises(kvstore.UnsupportedError, match="cannot go on without"):
            kv.leave()


@claim(FAULTS)
def a_worker_that_closes_early_is_named(me):
    with me.create() as kv:
        kv.init("w", me.array(noise(0, SMALL)))
        for call in () if me.is_last else (kv.pushpull, kv.pull):
            with pytest.raises(kvstore.PeerLostError, match=f"rank {me.size - 1} closed.*'w'"):
                call("w", me.array(noise(0, SMALL)))


@claim(FAULTS)
def a_worker_that_raises_waits_for_nobody_and_is_missed(me):
    expected = ZeroDivisionError if me.is_last else kvstore.PeerLostError
    with pytest.raises(expected) as caught, me.create() as kv:
        kv.init("w", me.array(noise(0, LARGE)))
        me.announce("ready")
        if me.is_last:
            me.wait_for("ready", me.ranks)
            raise ZeroDivisionError
        me.wait_for("raised", [me.size - 1] if me.rank == 0 else [0])
        kv.push("w", me.array(noise(0, LARGE)))
    me.announce("raised")
    assert me.rank != 0 or f"lost rank {me.size - 1} during a push of key 'w'" in str(caught.value)


@claim(FAULTS)
def a_worker_that_fails_half_way_through_a_push_leaves_nobody_with_half_an_update(me):
    with me.create() as kv:
        value = np.ones(3 << 20, "float32")
        kv.init("w", value)
        if me.is_last:
            kv._table.update = mock.Mock(side_effect=MemoryError)
        with pytest.raises(MemoryError if me.is_last else kvstore.PeerLostError):
            kv.push("w", value)
        with pytest.raises(kvstore.KVStoreError, match="out of step"):
            kv.pull("w")


@claim(FAULTS)
def a_load_that_fails_half_way_leaves_the_copies_equal(me):
    def fail_after_reading(*arguments):
        restore(*arguments)
        raise kvstore.CheckpointError("the disk has gone")

    with me.create() as kv:
        kv.init("w", me.array(noise(0, SMALL)))
        kv.save(me.folder / "half")
        kv.push("w", me.array(noise(1, SMALL)))
        restore, kv._restore = kv._restore, fail_after_reading
        with pytest.raises(kvstore.CheckpointError, match="rank 0: the disk has gone"):
            kv.load(me.folder / "half")
        assert_same(kv.pull("w"), noise(0, SMALL))


def ctrl_c_ends_a_wait(me):
    """Only for a process of its own."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    kv = me.create()
    kv.barrier()
    me.announce("met")
    if me.rank == 0:
        me.wait_for("met", me.ranks)
        with pytest.raises(KeyboardInterrupt), kv:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            kv.barrier()
        me.announce("interrupted")
        return
    me.wait_for("interrupted", [0])
    with pytest.raises(kvstore.PeerLostError, match="lost rank"), kv:
        for _ in range(2):  # rank 0 had entered the first
            kv.barrier()


def a_slow_worker_is_named_in_a_warning_and_then_an_error(me):
    """Only for a process of its own."""
    with me.create() as kv:
        kv.init("w", noise(0, SMALL))
        if me.is_last:
            me.wait_for("timed out", [0])
            return
        if me.rank:
            me.wait_for("initialised", [0])
            handle = kv.push_async("w", noise(0, SMALL))
            me.announce("pushing")
            with pytest.raises(kvstore.PeerLostError):
                handle.wait()
            return
        me.announce("initialised")
        me.wait_for("pushing", range(1, me.size - 1))
        kv._peers._timeout = 1.5  # only now, or a busy machine could reach it too soon
        where = f"rank {me.size - 1} in a push of key 'w'"
        with (
            mock.patch.object(peers, "WARN_SECONDS", 1.0),
            mock.patch.object(logging.getLogger("kvstore"), "warning") as warning,
            pytest.raises(kvstore.WaitTimeoutError, match=f"waited 1.5 s for {where}"),
        ):
            kv.push("w", noise(0, SMALL))
        me.announce("timed out")
        text, *arguments = warning.call_args.args
        assert where in text % tuple(arguments)
