"""Test a multi-GPU training loop of your own, on a machine with no GPU.

pytest examples/test_own_loop.py

The `fake_gpus` fixture comes with kvstore. While it lasts, `import cupy` gives a stand-in.
"""

import numpy as np
import pytest

import kvstore
from kvstore.testing import GpuMisuse

random = np.random.default_rng(0)
X = random.normal(size=(64, 3)).astype("float32")
Y = X @ np.array([1, -2, 3], "float32")


def fit(gpus, steps=20):
    """The loop under test: least squares, with a share of the examples on each GPU."""
    import cupy

    weights, shares = [], []
    for number, gpu in enumerate(gpus):
        with gpu:
            weights.append(cupy.empty(3, "float32"))
            shares.append([cupy.asarray(data[number :: len(gpus)]) for data in (X, Y)])

    with kvstore.create("nccl") as kv:
        kv.broadcast("w", np.zeros(3, "float32"), out=weights)
        kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=0.5 / len(X)))
        for _ in range(steps):
            grads = []
            for gpu, w, (x, y) in zip(gpus, weights, shares, strict=True):
                with gpu:
                    grads.append(x.T @ (x @ w - y))
            kv.pushpull("w", grads, out=weights)
    return [w.get() for w in weights]


@pytest.mark.parametrize("fake_gpus", [1, 3], indirect=True)
def test_every_gpu_ends_with_the_right_weights(fake_gpus):
    for weights in fit(fake_gpus):
        np.testing.assert_allclose(weights, [1, -2, 3], atol=0.01)


def test_a_missing_wait_is_caught_although_a_real_gpu_would_often_get_away_with_it():
    with pytest.raises(GpuMisuse), kvstore.testing.fake_gpus(1):
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            batch = cupy.asarray(X)  # a loader's own stream, which nothing waits for
        batch.sum().get()
