"""Things that MXNet 1.9.1 gets silently wrong, or crashes on, in one process."""

import numpy as np
import pytest

import kvstore
from kvstore import RowSparse
from kvstore.lr_scheduler import CosineScheduler, FactorScheduler
from kvstore.optimizer import create
from support.reference import Weight
from support.stores import assert_same, noise, whole

FIRST = noise(0, (4, 3))
GRADS = [noise(step, (4, 3)) for step in range(1, 5)]


@pytest.fixture
def kv():
    with kvstore.create("local") as store:
        store.init(0, FIRST)
        yield store


def test_a_pushed_array_is_not_kept(kv):
    pushed = GRADS[0].copy()
    kv.push(0, pushed)
    pushed[:] = 0
    assert_same(kv.pull(0), GRADS[0])


@pytest.mark.parametrize("other", [noise(1, (3, 4)), noise(1, (4, 3), "float64")])
def test_an_assigning_push_cannot_change_the_shape_or_dtype(kv, other):
    with pytest.raises(ValueError, match="key 0: expected"):
        kv.push(0, other)
    assert_same(kv.pull(0), FIRST)


def test_an_optimizer_step_after_an_assigning_push_starts_from_the_weight(kv):
    a, b, c, d = (whole(seed, (4, 3)) for seed in range(4))
    kv.push(0, [a, b])
    kv.set_optimizer(create("sgd", learning_rate=1))
    kv.push(0, [c, d])
    assert_same(kv.pull(0), a + b - c - d)


def test_an_updaters_exception_reaches_the_caller(kv):
    kv.set_updater(lambda key, merged, stored: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kv.push(0, GRADS[0])


@pytest.mark.parametrize(
    ("name", "dtype", "settings"),
    [
        ("dcasgd", "float32", {"momentum": 0.9}),
        ("nag", "float32", {"momentum": 0.9, "wd": 0.5}),
        *((name, "float64", {}) for name in ("adagrad", "rmsprop", "adadelta", "ftrl")),
    ],
)
def test_updates_that_mxnet_drops_or_garbles_follow_their_formula(kv, name, dtype, settings):
    kv.init(1, FIRST.astype(dtype))
    kv.set_optimizer(create(name, **settings))
    expected = Weight(name, FIRST, **settings)
    for grad in GRADS:
        kv.push(1, grad.astype(dtype))
        np.testing.assert_allclose(kv.pull(1), expected.step(grad), atol=1e-6)


def test_sparse_adagrad_applies_weight_decay(kv):
    kv.set_optimizer(create("adagrad", wd=0.5))
    kv.push(0, RowSparse(np.array([1, 3]), GRADS[0][[1, 3]], FIRST.shape))
    expected = Weight("adagrad", FIRST, wd=0.5).step(GRADS[0], [1, 3])
    np.testing.assert_allclose(kv.pull(0), expected, atol=1e-6)


def test_nadam_gives_equal_keys_equal_updates(kv):
    kv.init(1, FIRST)
    kv.set_optimizer(create("nadam"))
    for grad in GRADS:
        kv.push(0, grad)
        kv.push(1, grad)
    assert_same(kv.pull(0), kv.pull(1))


def test_adadelta_leaves_the_callers_gradient_alone(kv):
    kv.set_optimizer(create("adadelta", rescale_grad=0.25))
    grad = GRADS[0].copy()
    kv.push(0, grad)
    assert_same(grad, GRADS[0])


@pytest.mark.parametrize(("name", "dtype"), [("adamax", "float32"), ("adam", "float16")])
def test_a_zero_first_gradient_gives_no_nan(kv, name, dtype):
    kv.init(1, FIRST.astype(dtype))
    kv.set_optimizer(create(name))
    kv.push(1, np.zeros_like(FIRST, dtype))
    assert_same(kv.pull(1), FIRST.astype(dtype))


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
def test_the_ambiguous_clip_gradient_of_zero_is_refused(name):
    with pytest.raises(ValueError, match="clip_gradient must be positive, or None"):
        create(name, clip_gradient=0)


def test_states_saved_without_the_optimizer_keep_the_update_count(kv, tmp_path):
    kv.set_optimizer(create("adam"))
    for grad in GRADS[:3]:
        kv.push(0, grad)
    kv.save_optimizer_states(tmp_path / "states")
    with kvstore.create("local") as resumed:
        resumed.init(0, kv.pull(0))
        resumed.set_optimizer(create("adam"))
        resumed.load_optimizer_states(tmp_path / "states")
        for store in (kv, resumed):
            store.push(0, GRADS[3])
        assert_same(resumed.pull(0), kv.pull(0))


def test_a_default_rate_yields_to_the_scheduler_and_an_explicit_one_overrides_it():
    assert create("adam", lr_scheduler=FactorScheduler(5, base_lr=0.3)).learning_rate == 0.3
    assert create("sgd", learning_rate=0.7, lr_scheduler=CosineScheduler(9)).learning_rate == 0.7


def test_a_scheduler_does_not_remember_earlier_calls():
    factor = FactorScheduler(2, 0.5, base_lr=1)
    assert [factor(7), factor(1)] == [0.125, 1]
    assert CosineScheduler(9, final_lr=0.002)(50) == 0.002


def test_pull_fills_a_row_sparse_out(kv):
    out = RowSparse.empty(FIRST.shape)
    kv.pull(0, out)
    assert_same(out.to_dense(), FIRST)


@pytest.mark.parametrize("row", [-1, 4, 2**40])
def test_a_row_id_out_of_range_is_refused(kv, row):
    with pytest.raises(ValueError, match=f"row id {row} is out of range"):
        kv.row_sparse_pull(0, row_ids=np.array([row]))


def test_a_value_with_no_rows_gives_rows_of_zeros_and_can_be_trained(kv):
    kv.init(1, RowSparse.empty((5, 3)))
    rows = kv.row_sparse_pull(1, row_ids=[1, 4])
    assert rows.indices.tolist() == [1, 4]
    assert_same(rows.data, np.zeros((2, 3), "float32"))
    kv.set_optimizer(create("sgd", learning_rate=1))
    kv.push(1, RowSparse(np.array([4]), FIRST[:1], (5, 3)))
    assert_same(kv.pull(1)[4], -FIRST[0])


@pytest.mark.parametrize("name", ["ncl", "dist_asnyc", "local_update"])
def test_an_unknown_store_name_is_refused(name):
    with pytest.raises(ValueError, match=f"unknown store '{name}'; valid: .*local"):
        kvstore.create(name)


def test_failed_calls_create_no_key(kv):
    with pytest.raises(KeyError):
        kv.pull(1, np.empty_like(FIRST))
    with pytest.raises(KeyError):
        kv.push(1, GRADS)
    with pytest.raises(ValueError, match="one array for each key"):
        kv.init(1, GRADS)
    kv.init(1, GRADS[0])
    assert_same(kv.pull(1), GRADS[0])


def test_an_updater_gets_string_keys_as_strings():
    seen = []
    with kvstore.create("local") as kv:
        kv.init("wéight", FIRST)
        kv.set_updater(lambda key, merged, stored: seen.append(key))
        kv.push("wéight", GRADS[0])
    assert seen == ["wéight"]


def test_numpy_integers_are_keys(kv):
    kv.push(np.int32(0), GRADS[0])
    assert_same(kv.pull(np.uint8(0)), GRADS[0])


def test_a_later_push_may_have_more_devices_than_the_first(kv):
    values = [whole(seed, (4, 3)) for seed in range(5)]
    kv.push(0, values[:2])
    kv.push(0, values)
    assert_same(kv.pull(0), sum(values))


def test_a_key_list_with_one_array_is_refused(kv):
    kv.init([1, 2, 3], GRADS[:3])
    with pytest.raises(ValueError, match="4 keys need a list"):
        kv.push([0, 1, 2, 3], FIRST)
