"""Arrays from `kv.empty`, which a server on this host reads and writes where they are."""

import gc
import os

import numpy as np
import pytest

import kvstore
from kvstore.stores.remote.dense import DenseRequest
from support.servers import job_on
from support.stores import assert_same, noise, whole
from support.workers import run_workers

MIB = 1 << 20


def shared(kv, value):
    array = kv.empty(value.shape, value.dtype)
    array[...] = value
    return array


def resident(kv):
    """A function that gives the bytes which the worker's shared memory takes now."""
    heap = kv._connection.links[0].shared
    return lambda: os.fstat(heap.descriptor).st_blocks * 512


@pytest.mark.parametrize("optimizer", [None, "adam", "lamb"])
def test_the_worker_copies_nothing_and_gets_the_usual_result(make_job, monkeypatch, optimizer):
    shapes = [(700_001,), (3, 5), (), (0, 4), (40_000,)]
    dtypes = ["float32", "float16", "float64", "float32", "float32"]
    keys = list(range(len(shapes)))

    def values(seed):
        return [noise(seed, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]

    def train(kv, make):
        arrays, outs = ([make(kv, value) for value in values(kv.rank)] for _ in range(2))
        kv.pushpull(keys, arrays, outs)
        kv.pushpull(keys, arrays)
        kv.pull(keys[::-1], outs[::-1])
        return arrays + outs

    usual, in_place = make_job(2, 2), make_job(2, 2)
    for kv in usual + in_place:
        kv.init(keys, values(9))
        if optimizer:
            kv.set_optimizer(optimizer)
    expected = run_workers(usual, lambda kv: train(kv, lambda _, value: value))[0]
    monkeypatch.delattr(DenseRequest, "prepare")  # the only way to copy
    for arrays in run_workers(in_place, lambda kv: train(kv, shared)):
        for got, wanted in zip(arrays, expected, strict=True):
            assert_same(got, wanted)


VIEWS = {
    "slice": lambda kv: kv.empty(1000)[3:903].reshape(30, 30),
    "strided": lambda kv: kv.empty((30, 60))[:, ::2],
    "transposed": lambda kv: kv.empty((30, 30)).T,
    "reversed": lambda kv: kv.empty((30, 30))[::-1],
    "unaligned": lambda kv: kv.empty(3601, "uint8")[1:].view("float32").reshape(30, 30),
    "reinterpreted": lambda kv: kv.empty((30, 15), "int64").view("float32"),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_odd_views_work_and_leave_their_neighbours_alone(make_job, view):
    def work(kv):
        kv.init("w", whole(0, (30, 30)))
        array = view(kv)
        memory = array.base.view("uint8")
        memory[:] = 0xA5
        array[...] = whole(kv.rank, (30, 30))
        kv.pushpull("w", array)
        assert_same(array, whole(0, (30, 30)) + whole(1, (30, 30)))
        array[...] = np.full(4, 0xA5, "uint8").view("float32")
        assert (memory == 0xA5).all()

    run_workers(make_job(2), work)


def test_outs_may_overlap_values_or_swap_with_them(make_job):
    (kv,) = make_job(1)
    first = noise(0, 1_200_000)
    kv.init(["a", "b"], [first[:600_000]] * 2)
    flat = shared(kv, first)
    kv.pushpull("a", flat[:600_000], flat[7:600_007])
    assert_same(flat[7:600_007], first[:600_000])
    flat[:] = first
    a, b = np.split(flat, 2)
    kv.pushpull(["a", "b"], [a, b], [b, a])
    assert_same(flat, np.roll(first, 600_000))


def test_a_pushed_array_may_be_overwritten_while_its_round_waits(make_job):
    first, second = make_job(2)
    for kv in (first, second):
        kv.init("w", whole(0, 500_000))
    array = shared(first, whole(1, 500_000))
    first.push("w", array)
    array[:] = 55
    second.pushpull("w", out := shared(second, whole(2, 500_000)))
    assert_same(out, whole(1, 500_000) + whole(2, 500_000))


def test_in_place_workers_share_rounds_with_others_and_arrays_with_other_stores(shared_servers):
    job, size = job_on(shared_servers, 3), 1_300_000
    lanes = ["shm", "tcp", "shm"]
    stores = [kvstore.create("dist_sync", rank=r, transport=lanes[r], **job) for r in range(3)]

    def work(kv):
        with kv:
            kv.init("w", whole(0, size))
            array = shared(stores[0], whole(kv.rank, size))
            kv.barrier()
            kv.pushpull("w", array)
            return array

    for array in run_workers(stores, work):
        assert_same(array, sum(whole(rank, size) for rank in range(3)))


def test_memory_is_freed_with_the_last_view_and_no_sooner(make_job):
    (kv,) = make_job(1)
    taken, value = resident(kv), noise(0, 4 * MIB)
    view = shared(kv, value)[5:].reshape(-1, 1)
    gc.collect()
    shared(kv, -value)
    assert_same(view[:, 0], value[5:])
    assert 16 * MIB <= taken() < 17 * MIB
    del view
    assert taken() < MIB


def test_arrays_outlive_their_store_and_are_still_freed(make_job):
    (kv,) = make_job(1)
    taken, value = resident(kv), noise(0, 4 * MIB)
    kv.init("w", kvstore.initializer.constant(value.shape))
    kept, dropped = shared(kv, value), shared(kv, value)
    kv.pushpull("w", kept, dropped)
    kv.close()
    with pytest.raises(kvstore.StoreClosedError):
        kv.empty(3)
    del dropped
    assert taken() < 17 * MIB
    del kv, taken
    gc.collect()
    kept *= 2
    assert_same(kept, 2 * value)


def test_an_array_too_large_for_shared_memory_is_refused(make_job):
    (kv,) = make_job(1)
    with pytest.raises(MemoryError, match="shared memory"):
        kv.empty(1 << 40)
    assert kv.empty(3).shape == (3,)
