import threading
import time
from functools import cache, partial
from itertools import islice

import numpy as np
import pytest

import kvstore
from kvstore import ArgumentTypeError, InvalidArgumentError, UnsupportedError
from kvstore.parallel import DataSource, Timings, Trainer, available_gpus
from support.gloo_threads import threads_as_workers
from support.stores import SETUPS, SYNCHRONOUS, only
from support.workers import outcomes, run_workers

random = np.random.default_rng(0)
X = random.normal(size=(46, 4)).astype("float32")
Y = (X @ random.normal(size=(4, 2)) + 1).astype("float32")
FIRST = {"w": random.normal(size=(4, 2)).astype("float32"), "b": np.zeros(2, "float32")}
BATCH, EPOCHS = 11, 2  # so pieces are uneven, and the last batch has just 2 examples


def outputs(params, x):
    return x @ params["w"] + params["b"]


def loss_and_gradients(params, batch):
    x, y = batch
    error = outputs(params, x) - y
    gradients = {"b": error.mean(axis=0), "w": x.T @ error / len(x)}
    return (error * error).sum() / (2 * len(x)), gradients


def source(**settings):
    return DataSource((X, Y), BATCH, **settings)


def trainer_on(kv, devices=None, function=loss_and_gradients):
    sgd = kvstore.optimizer.create("sgd", learning_rate=0.1, momentum=0.5)
    return Trainer(kv, function, FIRST, sgd, devices)


@cache
def plain_numpy():
    """The losses and final parameters of a loop with no store and no pieces."""
    params, speed, losses, data = dict(FIRST), dict.fromkeys(FIRST, 0), [], source()
    for batch in (batch for _ in range(EPOCHS) for batch in data):
        loss, gradients = loss_and_gradients(params, batch)
        losses.append(loss)
        for name, gradient in gradients.items():
            speed[name] = 0.5 * speed[name] - 0.1 * gradient
            params[name] = params[name] + speed[name]
    return losses, params


def assert_like_plain_numpy(losses, params):
    np.testing.assert_allclose(losses, plain_numpy()[0], rtol=1e-4)
    for name, expected in plain_numpy()[1].items():
        np.testing.assert_allclose(params[name], expected, atol=1e-5)


def devices_of(rig, count):
    if not rig.gpus:
        return ["cpu"] * count
    gpus = available_gpus()
    return [2 % len(gpus), "cuda:0", gpus[3 % len(gpus)], 1 % len(gpus)][:count]


def as_bytes(params):
    return {name: array.tobytes() for name, array in params.items()}


@pytest.fixture
def kv():
    with kvstore.create("local") as store:
        yield store


@pytest.mark.parametrize(("count", "reduce"), [(1, "sum"), (4, "sum"), (3, "mean")])
def test_any_number_of_devices_equals_one_at_the_same_total_batch(rig, count, reduce):
    trainer = trainer_on(rig.create(reduce=reduce), devices_of(rig, count))
    assert_like_plain_numpy(trainer.fit(source(), EPOCHS), trainer.params)


@only([name for name in SYNCHRONOUS if not SETUPS[name].on_gpus])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_workers_with_different_numbers_of_devices_equal_one_device(rig, reduce):
    def work(kv):
        trainer = trainer_on(kv, ["cpu"] * [2, 1, 2][kv.rank])
        return trainer.fit(source(), EPOCHS), trainer.params

    for losses, params in run_workers(rig.job(3, reduce=reduce), work):
        assert_like_plain_numpy(losses, params)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_dist_allreduce_trains_resumes_and_predicts_like_one_device(reduce, tmp_path):
    create = partial(kvstore.create, "dist_allreduce", num_workers=2, reduce=reduce, timeout=50)

    def work(rank):
        with create(rank=rank) as kv:
            trainer, data = trainer_on(kv, ["cpu"] * (1 + rank)), source()
            losses = trainer.fit(data)
            trainer.save(tmp_path, data)
            trainer.fit(data, 3)
            trainer.load(tmp_path, data)
            return losses + trainer.fit(data, EPOCHS), trainer.params, trainer.predict(outputs, X)

    with threads_as_workers():
        for losses, params, predicted in run_workers(range(2), work):
            assert_like_plain_numpy(losses, params)
            np.testing.assert_allclose(predicted, outputs(params, X), atol=1e-6)


def test_workers_with_gpus_equal_one_device_when_given_whole_batches(make_job, fake_gpus):
    def work(kv):
        trainer = trainer_on(kv, fake_gpus[2 * kv.rank :][:2])
        return trainer.step((X[:BATCH], Y[:BATCH])), trainer.params

    loss, gradients = loss_and_gradients(FIRST, (X[:BATCH], Y[:BATCH]))
    for got, params in run_workers(make_job(2), work):
        assert got == pytest.approx(loss)
        np.testing.assert_allclose(params["w"], FIRST["w"] - 0.1 * gradients["w"], atol=1e-6)


def test_nccl_uses_every_gpu_by_default_and_takes_data_that_is_on_one(fake_gpus):
    used = set()

    def noting(params, batch):
        used.add((params["w"].device.id, batch[0].device.id))
        return loss_and_gradients(params, batch)

    with kvstore.create("nccl") as kv:
        trainer = trainer_on(kv, function=noting)
        data = DataSource((fake_gpus[1].array(X), fake_gpus[1].array(Y)), BATCH)
        assert_like_plain_numpy(trainer.fit(data, EPOCHS), trainer.params)
    assert used == {(n, n) for n in range(4)}


def test_a_run_repeats_bit_for_bit_whichever_device_finishes_first(make_job):
    def run(seed):
        jitter = np.random.default_rng(seed)

        def uneven(params, batch):
            time.sleep(jitter.random() / 500)
            return loss_and_gradients(params, batch)

        def work(kv):
            trainer = trainer_on(kv, ["cpu"] * 3, uneven)
            return trainer.fit(source(), EPOCHS), as_bytes(trainer.params)

        return run_workers(make_job(3), work)

    first, *others = run(0) + run(1)
    assert all(other == first for other in others)


def test_each_example_reaches_one_device_once_and_a_worker_loads_only_its_own(make_job):
    def work(kv):
        loaded, computed = [], []

        class Files:
            def __len__(self):
                return len(X)

            def __getitem__(self, rows):
                loaded.extend(rows.tolist())
                return rows

        def noting(params, rows):
            computed.extend(rows.tolist())
            return loss_and_gradients(params, (X[rows], Y[rows]))

        trainer_on(kv, ["cpu"] * 2, noting).fit(DataSource(Files(), BATCH, prefetch=0))
        assert sorted(loaded) == sorted(computed)
        return computed

    first, second = run_workers(make_job(2), work)
    assert second and sorted(first + second) == list(range(len(X)))


@pytest.mark.parametrize("stop", [3, 5, 7])
def test_a_resumed_run_equals_the_whole_one_bit_for_bit(make_job, tmp_path, stop):
    def whole(kv):
        trainer, data = trainer_on(kv, ["cpu"] * 2), source()
        list(islice(trainer.steps(data, EPOCHS), stop))
        trainer.save(tmp_path, data, {"note": stop})
        return trainer.fit(data, EPOCHS), as_bytes(trainer.params)

    def resumed(kv):
        trainer, data = trainer_on(kv, ["cpu"] * 2), source()
        assert trainer.load(tmp_path, data) == {"note": stop}
        return trainer.fit(data, EPOCHS), as_bytes(trainer.params)

    expected = run_workers(make_job(2), whole)
    assert len(expected[0][0]) == 10 - stop
    assert run_workers(make_job(2), resumed) == expected


def test_a_step_that_fails_changes_nothing_and_its_batch_comes_again(kv):
    calls = iter(range(1000))

    def flaky(params, batch):
        if next(calls) == 7:
            raise MemoryError
        return loss_and_gradients(params, batch)

    trainer, data, losses = trainer_on(kv, ["cpu"] * 3, flaky), source(), []
    with pytest.raises(MemoryError):
        for loss in trainer.steps(data, EPOCHS):
            losses.append(loss)
    assert_like_plain_numpy(losses + trainer.fit(data, EPOCHS), trainer.params)


@pytest.mark.parametrize("on_gpus", [False, True])
@pytest.mark.parametrize("workers", [1, 2])
def test_evaluation_and_prediction_use_every_device(make_job, fake_gpus, workers, on_gpus):
    together = threading.Barrier(2 * workers, timeout=50)

    def both(params, x):
        together.wait()
        return {"y": outputs(params, x), "sign": (x[:, 0] > 0,)}

    def metrics(params, batch):
        return {"loss": loss_and_gradients(params, batch)[0], "x": batch[0].mean()}

    def work(kv):
        trainer = trainer_on(kv, fake_gpus[2 * kv.rank :][:2] if on_gpus else ["cpu"] * 2)
        results = trainer.evaluate(metrics, (X, Y), 20), trainer.predict(both, X, 24)
        assert kv.step == 0  # so a learning-rate schedule has not moved
        return results

    for means, predicted in run_workers(make_job(workers), work):
        assert means == pytest.approx(metrics(FIRST, (X, Y)), abs=1e-5)
        np.testing.assert_allclose(predicted["y"], outputs(FIRST, X), atol=1e-6)
        np.testing.assert_array_equal(predicted["sign"][0], X[:, 0] > 0, strict=True)


def test_an_evaluation_that_fails_on_one_worker_fails_on_all(make_job):
    def work(kv):
        return trainer_on(kv).evaluate(lambda params, x: 1 / (1 - kv.rank), X)

    first, second = outcomes(make_job(2), work)
    assert "rank 1 failed: ZeroDivisionError" in str(first)
    assert isinstance(second, ZeroDivisionError)


@pytest.mark.parametrize("slow", ["data", "compute", "communication"])
def test_time_is_put_down_to_the_phase_that_took_it(kv, monkeypatch, slow):
    now = [0.0]
    monkeypatch.setattr("kvstore.parallel.timings.perf_counter", lambda: now[0])

    def spend(phase, result=None):
        now[0] += 8 if phase == slow else 1
        return result

    class Files:
        def __len__(self):
            return len(X)

        def __getitem__(self, rows):
            return spend("data", (X[rows], Y[rows]))

    kv.set_updater(lambda key, merged, stored: key == "w" and spend("communication"))
    trainer = Trainer(kv, lambda *both: spend("compute", loss_and_gradients(*both)), FIRST)
    trainer.fit(DataSource(Files(), BATCH, prefetch=0))
    assert trainer.timings == Timings(5, **{"data": 5, "compute": 5, "communication": 5, slow: 40})
    phrase = {"data": "80% waiting for data", "compute": "80% computing"}
    assert phrase.get(slow, "80% communicating") in str(trainer.timings)
    assert ("To scale better" in str(trainer.timings)) == (slow != "compute")


def test_parameters_may_be_a_list_in_any_float_type(kv):
    def listed(params, batch):
        loss, gradients = loss_and_gradients(dict(zip("wb", params, strict=True)), batch)
        return loss, [gradients["w"], gradients["b"]]

    sgd = kvstore.optimizer.create("sgd", learning_rate=0.1, momentum=0.5)
    trainer = Trainer(kv, listed, [FIRST["w"].astype("float64"), FIRST["b"]], sgd, [" CPU", "cpu"])
    losses = trainer.fit(source(), EPOCHS)
    assert_like_plain_numpy(losses, dict(zip("wb", trainer.params, strict=True)))


def test_more_devices_than_examples_are_refused(kv):
    trainer = trainer_on(kv, ["cpu"] * 4)
    for call in (
        lambda: trainer.step((X[:3], Y[:3])),
        lambda: trainer.steps(DataSource((X, Y), 3)),
        lambda: trainer.fit(DataSource((X[:3], Y[:3]), 8)),
        lambda: trainer.predict(outputs, X[:3]),
    ):
        with pytest.raises(InvalidArgumentError, match=r"4 devices need at least as many .* got 3"):
            call()


def test_workers_that_would_shuffle_differently_are_refused(make_job):
    for error in outcomes(make_job(2), lambda kv: trainer_on(kv).fit(source(seed=kv.rank))):
        assert "rank 0 has seed=0, and rank 1 has 1" in str(error)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (FIRST, "a pair"),
        ((1, {"w": FIRST["w"]}), "differ in 'b'"),
        ((1, list(FIRST.values())), "must be a dict"),
        (
            (1, {**FIRST, "w": FIRST["b"]}),
            r"'w': expected shape \(4, 2\) on the host, got shape \(2,",
        ),
        ((1, {**FIRST, "b": None}), "'b': expected a NumPy"),
        ((Y, FIRST), "the loss must be one number"),
    ],
)
def test_a_wrong_result_from_the_users_function_is_named_and_changes_nothing(kv, result, text):
    trainer = trainer_on(kv, ["cpu"] * 2, lambda params, batch: result)
    with pytest.raises(kvstore.KVStoreError, match=text):
        trainer.step((X, Y))
    assert (kv.pull("w") == FIRST["w"]).all()


def test_bad_arguments_are_named(kv, make_job, fake_gpus):
    refusals = [
        (InvalidArgumentError, "an optimizer", kv, FIRST, None, None),
        (InvalidArgumentError, "adma", kv, FIRST, "adma", None),
        (ArgumentTypeError, "kvstore.optimizer", kv, FIRST, 0.1, None),
        (ArgumentTypeError, "dict or a list", kv, X, "sgd", None),
        (ArgumentTypeError, "expected floats", kv, [np.arange(3)], "sgd", None),
        (ArgumentTypeError, "devices is a list", kv, FIRST, "sgd", 2),
        (InvalidArgumentError, "no GPU 4", kv, FIRST, "sgd", [4]),
        (UnsupportedError, "dropped", make_job(2, min_workers=1)[0], FIRST, "sgd", None),
    ]
    for kind, text, store, params, optimizer, devices in refusals:
        with pytest.raises(kind, match=text):
            Trainer(store, loss_and_gradients, params, optimizer, devices)
    trainer_on(kv)  # none of them has changed the store


def test_a_checkpoint_of_other_data_is_refused_before_anything_changes(kv, tmp_path):
    trainer, data = trainer_on(kv, ["cpu"]), source()
    trainer.save(tmp_path / "other", DataSource((X, Y), BATCH + 1))
    kv.save(tmp_path / "bare")
    trainer.fit(data)
    before = as_bytes(trainer.params), data.position
    for name, cause in [("other", "batch_size"), ("bare", "not from Trainer.save")]:
        with pytest.raises(kvstore.CheckpointError, match=cause):
            trainer.load(tmp_path / name, data)
    trainer.pull()
    assert (as_bytes(trainer.params), data.position) == before
