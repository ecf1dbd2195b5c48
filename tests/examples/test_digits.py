"""The digits example learns on every type of store, and to the same weights."""

import re
from functools import cache, partial

import numpy as np
import pytest
from safetensors.numpy import load_file

import kvstore
from examples import digits
from support.gloo_threads import threads_as_workers
from support.workers import run_workers

EPOCHS = 8  # enough, and fewer than the example's own
ENOUGH = 0.96


def trained(kv, epochs=EPOCHS):
    score = digits.train(kv, [], epochs)
    return score, np.concatenate([weight.ravel() for weight in kv.pull(digits.KEYS)])


@cache
def on_one_device(epochs=EPOCHS):
    with kvstore.create("local") as kv:
        return trained(kv, epochs)


def assert_like_one_device(score, weights):
    assert score >= ENOUGH
    np.testing.assert_allclose(weights, on_one_device()[1], atol=1e-5)


@pytest.fixture
def main(tmp_path, capsys):
    """Runs the command line here, and gives the accuracy it prints and the weights it saves."""

    def run(*arguments):
        digits.main([*arguments, "--epochs", str(EPOCHS), "--save", str(tmp_path)])
        (percent,) = re.findall(r"held-out images: (.*)%", capsys.readouterr().out)
        saved = load_file(tmp_path / "weights.safetensors")
        return float(percent) / 100, np.concatenate([saved[key].ravel() for key in digits.KEYS])

    return run


def test_one_device_reaches_96_percent(main):
    assert_like_one_device(*main())


def test_four_fake_gpus_end_with_the_weights_of_one_device(main):
    assert_like_one_device(*main("--store", "nccl", "--fake-gpus", "4"))


def test_two_workers_end_with_the_weights_of_one_device(make_job):
    for result in run_workers(make_job(2), trained):
        assert_like_one_device(*result)


def test_two_workers_with_no_server_end_with_the_weights_of_one_device():
    def work(rank):
        with kvstore.create("dist_allreduce", rank=rank, num_workers=2, timeout=50) as kv:
            return trained(kv)

    with threads_as_workers():
        for result in run_workers(range(2), work):
            assert_like_one_device(*result)


def test_two_asynchronous_workers_reach_96_percent(make_job):
    for score, _ in run_workers(make_job(2, kind="dist_async"), partial(trained, epochs=30)):
        assert score >= ENOUGH


@pytest.mark.parametrize("kind", ["2bit", "1bit", "fp16", "bf16", "topk"])
def test_two_workers_reach_96_percent_with_each_compression(make_job, kind):
    def work(kv):
        kv.set_gradient_compression({"type": kind})
        return trained(kv, epochs=16)

    (score, weights), (_, others) = run_workers(make_job(2), work)
    assert score >= ENOUGH
    np.testing.assert_array_equal(weights, others)
    assert np.abs(weights - on_one_device(16)[1]).max() > 1e-5  # so it was compressed


def test_the_compression_option_changes_the_weights(main):
    _, weights = main("--compression", "bf16")
    assert np.abs(weights - on_one_device()[1]).max() > 1e-5
