"""`group()`, asynchronous calls and threads, on every store type and lane."""

import gc
import threading
import time

import numpy as np
import pytest

import kvstore
from support.stores import assert_same, noise, only, whole
from support.workers import run_workers

SHAPE = (6, 5)


@pytest.fixture
def kv(rig, store):
    """Keys 0 to 7 start as zeros, and a push subtracts."""
    store.init(range(8), [rig.array(np.zeros(SHAPE, "float32"))] * 8)
    store.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1))
    return store


def test_calls_in_a_group_run_when_the_block_ends(rig, kv):
    outs = [rig.outs(SHAPE, count=2) for _ in range(4)]
    with kv.group():
        for key in range(4):
            kv.push(key, rig.spread([whole(key, SHAPE), whole(9, SHAPE)]))
            with kv.group():
                kv.pull(key, outs[key])
        fresh = kv.pull(3)
        assert_same(outs[0][0], np.full(SHAPE, 77, "float32"))
    for key in range(4):
        assert_same(outs[key][1], -whole(key, SHAPE) - whole(9, SHAPE))
    assert_same(fresh, -whole(3, SHAPE) - whole(9, SHAPE))


def test_a_pull_in_a_group_does_not_see_a_later_push(rig, kv):
    with kv.group():
        kv.push(0, rig.array(whole(0, SHAPE)))
        between = kv.pull(0)
        kv.push(0, rig.array(whole(1, SHAPE)))
        after = kv.pull(0)
    assert_same(between, -whole(0, SHAPE))
    assert_same(after, -whole(0, SHAPE) - whole(1, SHAPE))


def test_a_group_that_fails_runs_none_of_its_calls(rig, kv):
    grad = rig.array(whole(0, SHAPE))
    with pytest.raises(ValueError, match="key 0: expected shape"), kv.group():
        handle = kv.pushpull_async(0, grad)
        kv.push(0, grad[1:])
    with pytest.raises(ValueError, match="key 0: expected shape"):
        handle.wait()
    with pytest.raises(ZeroDivisionError), kv.group():
        kv.push(0, grad)
        raise ZeroDivisionError
    assert_same(kv.pull(0), np.zeros(SHAPE, "float32"))


def test_a_group_refuses_calls_that_could_not_wait_for_its_end(rig, kv):
    with kv.group():
        handle = kv.pull_async(0)
        for call in (kv.barrier, handle.wait, lambda: kv.init(9, rig.array(noise(0, 3)))):
            with pytest.raises(kvstore.UnsupportedError, match=r"group\(\)"):
                call()
    assert_same(handle.wait(), np.zeros(SHAPE, "float32"))


def test_calls_on_one_key_keep_their_order_whatever_their_priority(rig, kv):
    generator = np.random.default_rng(0)
    expected, checks = np.zeros((8, *SHAPE), "float32"), []
    for step in range(120):
        keys = generator.choice(8, generator.integers(1, 4), replace=False).tolist()
        priority, action = generator.integers(-5, 5), generator.integers(4)
        grads = whole(step, (len(keys), *SHAPE))
        values = list(map(rig.array, grads))
        if action == 0:
            checks.append((kv.pull_async(keys, values, priority), values, expected[keys]))
            continue
        expected[keys] -= grads
        if action == 1:
            checks.append((kv.pushpull_async(keys, values, None, priority), values, expected[keys]))
        elif action == 2:
            checks.append((kv.push_async(keys, values, priority), values, grads))
        else:
            kv.push(keys, values, priority)
    for handle, arrays, wanted in reversed(checks):
        handle.wait()
        assert handle.done()
        for array, host in zip(arrays, wanted, strict=True):
            assert_same(array, host)
    for key in range(8):
        assert_same(kv.pull(key), expected[key])


def test_an_async_push_uses_the_learning_rate_of_the_time_it_was_made(rig, kv):
    for key in range(8):
        kv.optimizer.set_learning_rate(key)
        kv.push_async(key, rig.array(whole(key, SHAPE)))
    for key in range(8):
        assert_same(kv.pull(key), -key * whole(key, SHAPE))


def test_the_list_given_to_an_async_call_may_be_reused_at_once(rig, kv):
    values = []
    for key in range(8):
        values[:] = rig.spread([whole(key, SHAPE)] * 2)
        kv.push_async(key, values)
    for key in range(8):
        assert_same(kv.pull(key), -2 * whole(key, SHAPE))


def test_close_finishes_the_calls_that_nobody_waited_for(rig, kv):
    values = [rig.array(whole(key, SHAPE)) for key in range(8)]
    handles = [kv.pushpull_async(key, value) for key, value in enumerate(values)]
    kv.close()
    assert all(handle.done() for handle in handles)
    for key, value in enumerate(values):
        assert_same(value, -whole(key, SHAPE))


def test_threads_may_share_a_store(rig, kv):
    def work(key):
        for step in range(1, 16):
            kv.push(7, rig.array(whole(key, SHAPE)))
            value = rig.array(whole(key, SHAPE))
            kv.pushpull(key, value)
            assert_same(value, -step * whole(key, SHAPE))

    run_workers(range(3), work)
    assert_same(kv.pull(7), -15 * sum(whole(key, SHAPE) for key in range(3)))


@only(["local"])
def test_a_higher_priority_overtakes_calls_that_are_waiting(kv):
    started, release, order = threading.Event(), threading.Event(), []

    def update(key, merged, stored):
        order.append(key)
        started.set()
        assert release.wait(30)

    kv.set_updater(update)
    first = kv.push_async(0, noise(0, SHAPE))
    assert started.wait(30)
    for key, priority in ((1, 0), (2, 5), (3, -1), (4, 5), (5, 9)):
        kv.push_async(key, noise(key, SHAPE), priority)
    with pytest.raises(kvstore.WaitTimeoutError):
        first.wait(timeout=0.01)
    release.set()
    kv.barrier()
    assert order == [0, 5, 2, 4, 1, 3]


@only(["local", "device-gpu", "nccl"])
def test_an_error_surfaces_at_wait_or_else_at_close(rig, kv):
    def update(key, merged, stored):
        raise LookupError(f"no rule for {key}")

    kv.set_updater(update)
    with pytest.raises(LookupError, match="no rule for 0"):
        kv.push_async(0, rig.array(noise(0, SHAPE))).wait()
    kv.push_async(1, rig.array(noise(0, SHAPE)))
    with pytest.raises(LookupError, match="no rule for 1"):
        kv.close()


def test_a_store_that_ran_calls_in_the_background_is_freed_with_its_thread():
    before = set(threading.enumerate())
    store = kvstore.create("local")
    store.init(0, noise(0, 5))
    assert_same(store.pull_async(0).wait(), noise(0, 5))
    (thread,) = set(threading.enumerate()) - before
    del store
    deadline = time.monotonic() + 30
    while thread.is_alive() and time.monotonic() < deadline:
        gc.collect()
        thread.join(0.05)
    assert not thread.is_alive()
