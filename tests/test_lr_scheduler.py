"""Learning-rate schedules."""

import numpy as np
import pytest

import kvstore
from kvstore.lr_scheduler import (
    CosineScheduler,
    FactorScheduler,
    MultiFactorScheduler,
    PolyScheduler,
)
from kvstore.optimizer import create

WARM = {"base_lr": 8, "warmup_steps": 2, "warmup_begin_lr": 2}


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        (FactorScheduler(2, 0.5, base_lr=8), [8, 8, 8, 4, 4, 2, 2, 1]),
        (FactorScheduler(1, 0.5, 3, base_lr=8), [8, 8, 4, 3, 3]),
        (FactorScheduler(2, 0.5, **WARM), [2, 5, 8, 4, 4, 2]),
        (FactorScheduler(9, **WARM, warmup_mode=" Constant"), [2, 2, 8, 8]),
        (MultiFactorScheduler(np.array([1, 4]), 0.25, base_lr=16), [16, 16, 4, 4, 4, 1, 1]),
        (PolyScheduler(4, base_lr=17, final_lr=1), [17, 10, 5, 2, 1, 1]),
        (PolyScheduler(6, pwr=1, **WARM), [2, 5, 8, 6, 4, 2, 0, 0]),
        (CosineScheduler(3, base_lr=5, final_lr=1), [5, 4, 2, 1, 1]),
        (CosineScheduler(5, **WARM), [2, 5, 8, 6, 2, 0, 0]),
    ],
)
def test_a_schedule_gives_its_rates_in_any_order_of_asking(scheduler, rates):
    steps = range(len(rates))
    assert [scheduler(step) for step in reversed(steps)] == pytest.approx(rates[::-1])
    assert [scheduler(step) for step in steps] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: FactorScheduler(0), "step"),
        (lambda: FactorScheduler(1, 1.5), "factor"),
        (lambda: FactorScheduler(1, base_lr=float("nan")), "base_lr"),
        (lambda: MultiFactorScheduler([3, 3]), "step"),
        (lambda: MultiFactorScheduler([]), "step"),
        (lambda: PolyScheduler(5, warmup_steps=5), "max_update"),
        (lambda: PolyScheduler(5, pwr=-1), "pwr"),
        (lambda: CosineScheduler(5, final_lr=-1), "final_lr"),
        (lambda: CosineScheduler(5, warmup_begin_lr=1), "warmup_begin_lr"),
        (lambda: CosineScheduler(5, warmup_mode="cubic"), "warmup_mode"),
    ],
)
def test_a_bad_setting_is_refused_by_name(make, name):
    with pytest.raises(kvstore.InvalidArgumentError, match=f": {name} must be"):
        make()


@pytest.mark.parametrize("kind", [CosineScheduler, PolyScheduler])
def test_mxnets_positional_base_lr_is_not_taken_for_another_setting(kind):
    with pytest.raises(TypeError, match="positional"):
        kind(100, 0.1)


@pytest.fixture
def kv():
    with kvstore.create("local") as store:
        store.init(["busy", "idle"], [np.zeros(1), np.zeros(1)])
        yield store


def test_any_function_of_the_step_is_a_scheduler_and_the_busiest_key_sets_the_step(kv):
    kv.set_optimizer(create("sgd", lr_scheduler=lambda step: 10.0**step, begin_num_update=1))
    for key in ("busy", "busy", "idle", "busy"):
        kv.push(key, np.ones(1))
    assert [value.item() for value in kv.pull(["busy", "idle"])] == [-11100, -1000]
    assert kv.optimizer.num_update == 4


def test_a_push_that_its_scheduler_refuses_is_not_counted(kv):
    rates = {0: 1, 1: float("nan")}
    kv.set_optimizer(create("sgd", lr_scheduler=rates.get))
    with pytest.raises(kvstore.InvalidArgumentError, match="learning_rate must be a finite"):
        kv.push("busy", np.ones(1))
    rates.update({1: 3, 2: 100})
    kv.push("busy", np.ones(1))
    assert kv.pull("busy").item() == -3


def test_a_scheduled_rate_cannot_also_be_set_by_hand():
    with pytest.raises(kvstore.InvalidArgumentError, match="lr_scheduler"):
        create("sgd", lr_scheduler=FactorScheduler(1)).set_learning_rate(0.5)


def test_optimizers_may_share_a_scheduler():
    shared = FactorScheduler(1, base_lr=3)
    assert create("sgd", learning_rate=5, lr_scheduler=shared).learning_rate == 5
    assert create("sgd", lr_scheduler=shared).learning_rate == 3
