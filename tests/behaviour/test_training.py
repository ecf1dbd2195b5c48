"""Optimizers, schedulers and compression, on every store type and lane."""

import numpy as np
import pytest

import kvstore
from kvstore.lr_scheduler import MultiFactorScheduler
from kvstore.optimizer import create
from support.reference import DEFAULTS, Compressor, Weight, total
from support.stores import ENGINES, assert_same, noise, only, read, whole

SHAPE = (5, 7)
LARGE = (601, 1009)  # three parts, on both servers if there are two

COMPRESSIONS = [
    {"type": "2bit", "threshold": 0.75},
    {"type": "1bit", "threshold": -0.25},
    {"type": "fp16"},
    {"type": "bf16"},
    {"type": "topk", "ratio": 0.1},
]


def assert_close(got, expected):
    np.testing.assert_allclose(read(got), expected, rtol=1e-5, atol=1e-5)


@only(ENGINES)
@pytest.mark.parametrize("name", DEFAULTS)
def test_each_optimizer_follows_its_formula(rig, store, name):
    settings = {"learning_rate": 0.05, "wd": 0.1, "rescale_grad": 0.5, "clip_gradient": 0.9}
    expected = Weight(name, noise(0, SHAPE), **settings)
    store.init(0, rig.array(noise(0, SHAPE)))
    store.set_optimizer(create(name, **settings))
    for step in range(1, 5):
        grads, outs = [noise((step, n), SHAPE) for n in range(3)], rig.outs(SHAPE)
        store.pushpull(0, rig.spread(grads), outs)
        expected.step(total(grads))
        for out in outs:
            assert_close(out, expected.value)


def test_lamb_takes_its_norms_over_the_whole_of_each_key(rig, store):
    ramp = np.linspace(0.1, 9, LARGE[0], dtype="float32")[:, None]  # no part is like another
    firsts = [ramp * noise(0, LARGE), noise(1, SHAPE)]
    expected = [Weight("lamb", first, learning_rate=0.1, wd=0.1) for first in firsts]
    store.init([0, 1], list(map(rig.array, firsts)))
    store.set_optimizer(create("lamb", learning_rate=0.1, wd=0.1))
    for step in range(2):
        grads = [noise(step + 2, first.shape) for first in firsts]
        store.push([0, 1], list(map(rig.array, grads)))
        for got, weight, grad in zip(store.pull([0, 1]), expected, grads, strict=True):
            assert_close(got, weight.step(grad))


def test_each_key_has_its_own_count_and_multipliers(rig, store):
    common = {"learning_rate": 0.1, "wd": 0.2}
    own = {"a": {}, "b": {"learning_rate": 0.3}, "c": {"wd": 0}, "frozen": {"learning_rate": 0}}
    expected = {key: Weight("adam", noise(0, SHAPE), **{**common, **own[key]}) for key in own}
    store.set_optimizer(create("adam", **common, lr_mult={"b": 3, "frozen": 0}, wd_mult={"c": 0}))
    store.init(list(own), [rig.array(noise(0, SHAPE))] * 4)
    for step, keys in enumerate((["a"], ["a", "b"], list(own), list(own))):
        store.push(keys, [rig.array(noise(step + 1, SHAPE))] * len(keys))
        for key in keys:
            expected[key].step(noise(step + 1, SHAPE))
    for key in own:
        assert_close(store.pull(key), expected[key].value)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_multi_precision_adds_up_updates_too_small_for_the_weight(rig, store, dtype):
    first = (4 + abs(whole(0, SHAPE))).astype(dtype)
    store.init(0, rig.array(first))
    store.set_optimizer(create("sgd", learning_rate=2**-11, multi_precision=True))
    for _ in range(64):
        store.push(0, rig.array(np.ones(SHAPE, dtype)))
    assert_same(store.pull(0), (first.astype("float32") - 2**-5).astype(dtype))


def test_a_schedule_counts_steps_and_not_keys_or_devices(rig, store):
    store.init([0, 1], [rig.array(np.zeros(shape, "float32")) for shape in (SHAPE, LARGE)])
    optimizer = create("sgd", lr_scheduler=MultiFactorScheduler([2, 3], 0.5, base_lr=4))
    store.set_optimizer(optimizer)
    for rate in (4, 4, 2, 1):
        for key, shape in enumerate((SHAPE, LARGE)):
            store.push(key, rig.spread([whole(key, shape)] * 2))
        assert optimizer.learning_rate == rate
    for key, shape in enumerate((SHAPE, LARGE)):
        assert_same(store.pull(key), -2 * 11 * whole(key, shape))


def test_a_change_to_the_optimizer_takes_effect_at_the_next_push_and_keeps_the_state(rig, store):
    expected = Weight("sgd", noise(0, LARGE), momentum=0.9)
    store.init(0, rig.array(noise(0, LARGE)))
    optimizer = create("sgd", momentum=0.9)
    store.set_optimizer(optimizer)
    changes = [("learning_rate", 0.5), ("wd", 0.25), ("momentum", 0.5), ("learning_rate", 0.1)]
    for step, (name, value) in enumerate(changes):
        store.push(0, rig.array(noise(step + 1, LARGE)))
        expected.step(noise(step + 1, LARGE))
        setattr(optimizer, name, value)
        setattr(expected, name, value)
    assert_close(store.pull(0), expected.value)


def test_set_optimizer_again_starts_from_empty_state(rig, store):
    value = noise(0, SHAPE)
    store.init(0, rig.array(value))
    for name in ("adam", "adam", "adagrad"):
        store.set_optimizer(name)
        expected = Weight(name, value)
        for step in range(2):
            store.push(0, rig.array(noise(step + 1, SHAPE)))
            value = expected.step(noise(step + 1, SHAPE))
    assert_close(store.pull(0), value)


@pytest.mark.parametrize("params", COMPRESSIONS, ids=lambda params: params["type"])
def test_compression_sends_what_its_rule_says_and_owes_the_rest(rig, store, params):
    shapes = [(37,), (2**18 + 3,)]
    store.set_gradient_compression(params)
    store.init([0, 1], [rig.array(noise(0, shape)) for shape in shapes])
    assert_same(store.pull(0), noise(0, 37))
    count = 1 if rig.setup.is_distributed else 2
    senders = [[Compressor(**params) for _ in range(count)] for _ in shapes]
    for step in range(3):
        grads = [[noise((step, n), shape) for n in range(2)] for shape in shapes]
        store.push([0, 1], list(map(rig.spread, grads)))
        for key, pair in enumerate(grads):
            pair = [total(pair)] if rig.setup.is_distributed else pair
            sent = [sender.send(grad) for sender, grad in zip(senders[key], pair, strict=True)]
            assert_same(store.pull(key), total(sent))


def test_compression_leaves_other_dtypes_exempt_keys_and_sparse_pushes_alone(rig, store):
    store.set_gradient_compression({"type": "2bit"})
    values = {"double": noise(0, SHAPE, "float64"), "exempt": noise(1, SHAPE)}
    for key, value in values.items():
        store.init(key, rig.array(-value), optimize=key != "exempt")
    store.init("rows", rig.array(noise(2, SHAPE)))
    values["rows"] = kvstore.RowSparse(np.array([3]), noise(3, (1, 7)), SHAPE)
    store.push(list(values), list(map(rig.array, values.values())))
    values["rows"] = values["rows"].to_dense()
    for key, value in values.items():
        assert_same(store.pull(key), value)


def test_compression_does_not_hide_a_nan(rig):
    for params in COMPRESSIONS:
        store = rig.create()
        store.set_gradient_compression(params)
        store.init(0, rig.array(np.zeros(4, "float32")))
        store.push(0, rig.array(np.array([1, np.nan, 0, -1], "float32")))
        assert np.isnan(read(store.pull(0))[1]), params


@only(["local"])
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"type": "3bit"}, "unknown compression type '3bit'; valid: 2bit"),
        ({"type": "2bit", "treshold": 1}, "no option 'treshold'"),
        ({"type": "2bit", "threshold": 0}, "must be positive"),
        ({"type": "2bit", "threshold": float("nan")}, "finite"),
        ({"type": "topk", "ratio": 1.5}, "at most 1"),
        ("2bit", "expected a dict"),
    ],
)
def test_bad_compression_settings_are_refused(store, params, message):
    with pytest.raises(kvstore.InvalidArgumentError, match=message):
        store.set_gradient_compression(params)
