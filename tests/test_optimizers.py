"""The optimizers' formulas and settings. tests/behaviour runs them on the other stores."""

import copy

import numpy as np
import pytest

import kvstore
from kvstore import optimizer
from kvstore.cluster.process import ServerProcess
from kvstore.optimizer import create
from support.reference import DEFAULTS, Weight
from support.stores import assert_same, noise

SIZE = 203
COMMON = {
    "learning_rate": 0.03,
    "wd": 0.2,
    "rescale_grad": 0.5,
    "clip_gradient": 0.6,
    "begin_num_update": 3,
}
BETAS = {"beta1": 0.7, "beta2": 0.8}
TUNED = [
    ("sgd", {"momentum": 0.8}),
    ("nag", {"momentum": 0.8}),
    ("adam", {**BETAS, "epsilon": 0.01}),
    ("adamw", {**BETAS, "epsilon": 0.01}),
    ("adamax", BETAS),
    ("nadam", {**BETAS, "epsilon": 0.01, "schedule_decay": 0.5}),
    ("lamb", {**BETAS, "epsilon": 0.01, "lower_bound": 30}),
    ("lamb", {"bias_correction": False, "upper_bound": 2}),
    ("adagrad", {"eps": 0.01}),
    ("rmsprop", {"gamma1": 0.7, "epsilon": 0.01, "clip_weights": 1}),
    ("rmsprop", {"gamma1": 0.7, "gamma2": 0.6, "centered": True}),
    ("adadelta", {"rho": 0.7, "epsilon": 0.01}),
    ("ftrl", {"lamda1": 0.4, "beta": 0.5}),
    ("signum", {"momentum": 0.6, "wd_lh": 0.3}),
    ("signum", {"momentum": 0}),
    ("dcasgd", {"momentum": 0.8, "lamda": 2}),
]


def trained(chosen, grads, first):
    with kvstore.create("local") as kv:
        kv.init(0, first)
        kv.set_optimizer(chosen)
        for grad in grads:
            kv.push(0, grad)
        return kv.pull(0)


def gradients(dtype, steps=8):
    return [noise(step + 1, SIZE, dtype) for step in range(steps)]


@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, {}) for name in DEFAULTS), *((name, COMMON | tuned) for name, tuned in TUNED)],
)
def test_an_optimizer_follows_its_formula_to_double_precision(name, settings):
    first, grads = noise(0, SIZE, "float64"), gradients("float64")
    expected = Weight(name, first, **settings)
    for grad in grads:
        expected.step(grad)
    got = trained(create(name, **settings), grads, first)
    np.testing.assert_allclose(got, expected.value, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        (
            {"learning_rate": 0.1, "wd": 0.3, "epsilon": 0.01, **BETAS},
            {"lr": 0.1, "weight_decay": 0.3, "eps": 0.01, "betas": (0.7, 0.8)},
        ),
    ],
)
def test_adamw_equals_pytorchs(ours, theirs):
    torch = pytest.importorskip("torch")
    first, grads = noise(0, SIZE, "float64"), gradients("float64", 30)
    weight = torch.nn.Parameter(torch.tensor(first))
    reference = torch.optim.AdamW([weight], **theirs)
    for grad in grads:
        weight.grad = torch.tensor(grad)
        reference.step()
    got = trained(create("adamw", **ours), grads, first)
    np.testing.assert_allclose(got, weight.detach().numpy(), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["adam", "lamb", "dcasgd"])
def test_multi_precision_is_the_float32_run_rounded(name, dtype):
    first, grads = noise(0, SIZE, dtype), gradients(dtype)
    single = trained(create(name), [g.astype("float32") for g in grads], first.astype("float32"))
    assert_same(trained(create(name, multi_precision=True), grads, first), single.astype(dtype))


@pytest.mark.parametrize("name", DEFAULTS)
def test_zero_weights_and_gradients_stay_zero_and_a_nan_is_not_hidden(name):
    zeros = np.zeros(SIZE)
    assert_same(trained(create(name), [zeros] * 2, zeros), zeros)
    poisoned = np.where(np.arange(SIZE) == 7, np.nan, 1.0)
    assert np.isnan(trained(create(name, clip_gradient=0.6), [poisoned], zeros + 1)[7])


LION = """
from kvstore import optimizer


@optimizer.register
class Lion(optimizer.Optimizer):
    beta1: float = 0.9
    beta2: float = 0.99

    def state_names(self):
        return ("momentum",)

    def update(self, step, weight, state):
        direction = optimizer.sign(self.beta1 * state[0] + (1 - self.beta1) * step.grad)
        momentum = self.beta2 * state[0] + (1 - self.beta2) * step.grad
        return weight - step.lr * (direction + step.wd * weight), momentum
"""


@pytest.fixture
def lion(tmp_path, monkeypatch):
    """A user's module, which this process and any server that it starts can import."""
    (tmp_path / "users_lion.py").write_text(LION)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    __import__("users_lion")
    return create("Lion", beta2=0.5, wd=0.1)


def assert_trains_as_lion(kv, lion):
    weight, momentum = noise(0, SIZE, "float64"), 0
    kv.init(0, weight)
    kv.set_optimizer(lion)
    for grad in gradients("float64"):
        kv.push(0, grad)
        weight = weight - 0.01 * (np.sign(0.9 * momentum + 0.1 * grad) + 0.1 * weight)
        momentum = 0.5 * momentum + 0.5 * grad
    np.testing.assert_allclose(kv.pull(0), weight, rtol=1e-12)


def test_a_users_own_optimizer_runs_in_this_process(lion):
    with kvstore.create("local") as kv:
        assert_trains_as_lion(kv, lion)


def test_a_server_runs_a_users_optimizer_only_from_a_module_that_it_was_given(lion, make_job):
    (refused,) = make_job(1)
    with pytest.raises(kvstore.KVStoreError, match="--optimizer-module"):
        refused.set_optimizer(lion)
    with (
        ServerProcess("--optimizer-module", "users_lion") as server,
        make_job(1, [server])[0] as kv,
    ):
        assert_trains_as_lion(kv, lion)


@pytest.mark.parametrize(
    "formula",
    [
        lambda step, weight: (weight if step.grad > 0 else -weight,),
        lambda step, weight: (weight, weight),
        lambda step, weight: weight - step.grad,
    ],
    ids=["branches on an element", "returns too much", "returns no tuple"],
)
def test_a_faulty_formula_is_refused_when_it_is_set(formula):
    class Faulty(optimizer.Optimizer):
        def update(self, step, weight, state):
            return formula(step, weight)

    with kvstore.create("local") as kv:
        with pytest.raises(TypeError):
            kv.set_optimizer(Faulty())
        assert kv.optimizer is None


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("adma", {}, "unknown optimizer 'adma' .did you mean 'adam"),
        ("sgd", {"momentun": 0.9}, "no hyperparameter 'momentun' .did you mean 'momentum'"),
        ("adam", {"lr": 0.1}, "did you mean 'learning_rate'"),
        ("adam", {"momentum": 0.9}, "no hyperparameter 'momentum'"),
        ("adam", {"beta2": 1}, "beta2 must be at least 0 and below 1"),
        ("sgd", {"learning_rate": -1}, "at least 0"),
        ("sgd", {"learning_rate": float("nan")}, "finite"),
        ("sgd", {"wd": "0.1"}, "finite number"),
        ("sgd", {"multi_precision": "no"}, "True or False"),
        ("sgd", {"begin_num_update": 1.5}, "whole number"),
        ("sgd", {"lr_mult": {0: -1}}, "lr_mult must be at least 0"),
        ("sgd", {"lr_scheduler": 0.1}, "lr_scheduler"),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, settings, message):
    with pytest.raises(kvstore.KVStoreError, match=message):
        create(name, **settings)


def test_a_misspelt_attribute_is_refused_too():
    with pytest.raises(kvstore.InvalidArgumentError, match="did you mean 'learning_rate'"):
        create("sgd").lr = 0.1


def test_ordinary_variations_of_a_setting_are_taken():
    chosen = create(" SGD ", momentum=np.float32(0.5), wd=np.int64(1), lr_mult={np.int8(3): 2})
    for same in (chosen, copy.deepcopy(chosen), chosen.describe().build()):
        assert repr(same) == "SGD(momentum=0.5, wd=1.0)"
        assert dict(same.lr_mult) == {3: 2.0}
