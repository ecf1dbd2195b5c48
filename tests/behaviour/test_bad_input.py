"""A bad call names its cause and changes nothing, on every store type and lane."""

import numpy as np
import pytest

import kvstore
from kvstore import (
    ArgumentTypeError,
    DuplicateKeyError,
    InvalidArgumentError,
    LimitError,
    RowSparse,
    UnknownKeyError,
)
from kvstore.optimizer import create
from support.stores import ENGINES, assert_same, noise, only, whole

SHAPE = (4, 3)


def bad_calls(kv, rig, out):
    """Each begins with a good part, on key "a" or into `out`, which must not take effect."""
    good, turned = rig.array(noise(5, SHAPE)), rig.array(noise(5, (3, 4)))
    double, both = rig.array(noise(5, SHAPE, "float64")), ["a", "b"]
    frozen = np.zeros(SHAPE, "float32")
    frozen.flags.writeable = False

    def rows(ids, count=1, shape=SHAPE):
        return rig.array(RowSparse(np.array(ids), noise(6, (count, 3)), shape))

    shape = r"'b': expected shape \(4, 3\), got \(3, 4\)"
    return {
        UnknownKeyError: [
            ("'c' is not initialised", lambda: kv.push(["a", "c"], [good, good])),
            ("'c' is not initialised", lambda: kv.pull(["a", "c"], [out, good])),
            ("key 0 is not initialised", lambda: kv.pushpull(["a", 0], [good, good])),
        ],
        DuplicateKeyError: [
            ("'a' is already", lambda: kv.init(["new", "a"], [good, good])),
            ("'new' is already", lambda: kv.init(["new", "new"], [good, good])),
            ("'a' is already", lambda: kv.broadcast("a", good, out)),
        ],
        InvalidArgumentError: [
            (shape, lambda: kv.push(both, [good, turned])),
            (shape, lambda: kv.push(both, [[good, good], [good, turned]])),
            (shape, lambda: kv.pull(both, [out, turned])),
            (shape, lambda: kv.pushpull(both, [good, good], [out, turned])),
            (shape, lambda: kv.push_async(both, [good, turned])),
            ("'new': expected shape", lambda: kv.broadcast("new", good, turned)),
            ("2 keys need 2 items", lambda: kv.push(both, [good] * 4)),
            ("2 keys need 2 items", lambda: kv.pushpull(both, [good] * 2, [out])),
            ("2 keys need a list", lambda: kv.push(both, good)),
            ("'b'.*empty list", lambda: kv.push(both, [good, []])),
            ("'b'.*read-only", lambda: kv.pushpull(both, [good, good], [out, frozen])),
            ("'b'.*read-only", lambda: kv.pushpull(both, [good, frozen])),
            ("'new'.*one array", lambda: kv.init("new", [good, good])),
            ("'b': row id 4 is out", lambda: kv.push(both, [good, rows([4])])),
            ("'b': row id -1 is out", lambda: kv.push(both, [good, rows([-1])])),
            ("'b': expected shape", lambda: kv.push(both, [good, rows([0, 1], count=3)])),
            ("'b': expected shape", lambda: kv.push(both, [good, rows([0], shape=(5, 3))])),
            ("'a': row id 9 is out", lambda: kv.row_sparse_pull("a", out, row_ids=[0, 9])),
            ("needs row_ids", lambda: kv.row_sparse_pull("a", out)),
        ],
        ArgumentTypeError: [
            ("'b': expected dtype float32, got float64", lambda: kv.push(both, [good, double])),
            ("'b'.*got NoneType", lambda: kv.push(both, [good, None])),
            ("'b'.*got float", lambda: kv.push(both, [good, [1.0, 2.0]])),
            ("'b'.*mix sparse and dense", lambda: kv.push(both, [good, [good, rows([0])]])),
            ("'a': row ids must be", lambda: kv.row_sparse_pull("a", out, row_ids=[0.5])),
            ("'new'.*complex64", lambda: kv.init("new", np.zeros(3, "complex64"))),
            ("'new'.*>f4", lambda: kv.init("new", np.zeros(3, ">f4"))),
            ("cannot mix int and str", lambda: kv.init(["new", 7], [good, good])),
            ("int or a str, got bytes", lambda: kv.push(b"a", good)),
            ("int or a str, got NoneType", lambda: kv.pull(None, out)),
            ("expected an optimizer", lambda: kv.set_optimizer(print)),
            ("priority", lambda: kv.push("a", good, priority="high")),
            ("priority", lambda: kv.push("a", good, good)),
        ],
        LimitError: [("limit is 1024", lambda: kv.init(["new", "k" * 1025], [good, good]))],
    }


def test_a_bad_call_names_its_cause_and_changes_nothing(rig, store):
    firsts = [whole(n, SHAPE) for n in range(2)]
    store.init(["a", "b"], list(map(rig.array, firsts)))
    halving = kvstore.lr_scheduler.FactorScheduler(1, 0.5, base_lr=1)
    store.set_optimizer(create("sgd", lr_scheduler=halving))
    (out,) = rig.outs(SHAPE, count=1)
    for kind, cases in bad_calls(store, rig, out).items():
        for message, call in cases:
            with pytest.raises(kind, match=message):
                call()
    assert_same(out, np.full(SHAPE, 77, "float32"))
    store.init("new", out)
    grad = whole(2, SHAPE)
    store.push(["a", "b"], [rig.array(grad)] * 2)  # still the first step, at the full rate
    for got, first in zip(store.pull(["a", "b"]), firsts, strict=True):
        assert_same(got, first - grad)


@only(ENGINES)
@pytest.mark.parametrize("key", [True, 1.0, [True], [1.0]], ids=repr)
def test_something_equal_to_an_int_key_is_not_that_key(rig, store, key):
    store.init(1, rig.array(noise(0, 3)))
    store.pull([1])
    with pytest.raises(ArgumentTypeError, match="a key is an int or a str"):
        store.pull(key)


def test_an_optimizer_refuses_integer_keys_unless_they_are_exempt(rig, store):
    counts = whole(0, 3, "int32")
    store.init("refused", rig.array(counts))
    store.init("exempt", rig.array(counts), optimize=False)
    store.set_optimizer("sgd")
    with pytest.raises(ArgumentTypeError, match=r"'refused'.*optimize=False"):
        store.push(["exempt", "refused"], [rig.array(2 * counts)] * 2)
    assert_same(store.pull("exempt"), counts)
    store.push("exempt", rig.array(3 * counts))
    assert_same(store.pull("exempt"), 3 * counts)


def test_the_mean_of_integers_is_refused(rig):
    store = rig.create(reduce="mean")
    store.init(0, rig.array(whole(0, 3, "int32")))
    with pytest.raises(ArgumentTypeError, match=r"key 0.*needs floats"):
        store.push(0, rig.outs(3, "int32"))
    assert_same(store.pull(0), whole(0, 3, "int32"))


@only(ENGINES)
def test_a_multiplier_for_an_unknown_key_is_refused(rig, store):
    store.init("w", rig.array(whole(0, 3)))
    with pytest.raises(UnknownKeyError, match="lr_mult names key 'v'"):
        store.set_optimizer(create("sgd", lr_mult={"v": 2}))
    optimizer = create("sgd", learning_rate=1)
    store.set_optimizer(optimizer)
    optimizer.set_wd_mult({"v": 0})
    with pytest.raises(UnknownKeyError, match="wd_mult names key 'v'"):
        store.push("w", rig.array(whole(1, 3)))
    optimizer.set_wd_mult({})
    store.push("w", rig.array(whole(1, 3)))
    assert_same(store.pull("w"), whole(0, 3) - whole(1, 3))


@only(["nccl"])
def test_nccl_refuses_a_changed_set_of_devices(rig, store):
    values = [whole(n, 3) for n in range(4)]
    store.init(0, rig.array(values[0]))
    store.push(0, rig.spread(values[:3]))
    with pytest.raises(InvalidArgumentError, match=r"GPUs \[0, 2, 3\], got GPUs \[0, 1, 2, 3\]"):
        store.push(0, rig.spread(values))
    assert_same(store.pull(0), sum(values[:3]))


@only(["sync-shm", "async"])
def test_a_store_with_servers_refuses_an_updater(store):
    with pytest.raises(kvstore.UnsupportedError, match="use set_optimizer"):
        store.set_updater(print)


@only(["local"])
def test_an_updater_cannot_call_its_store(store):
    store.init(0, noise(0, 3))
    store.set_updater(lambda key, merged, stored: store.pull(key))
    with pytest.raises(kvstore.UnsupportedError, match="updater"):
        store.push(0, noise(1, 3))
    assert_same(store.pull(0), noise(0, 3))
