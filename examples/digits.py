"""Train a small network on handwritten digits, on any type of store.

python examples/digits.py
python examples/digits.py --store nccl --fake-gpus 4
kvstore launch -n 2 -s 1 -- python examples/digits.py --store dist_sync
"""

import argparse
from contextlib import nullcontext

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import kvstore

KEYS = ["w1", "b1", "w2", "b2"]
SHAPES = [(64, 128), (128,), (128, 10), (10,)]
BATCH = 64  # over all workers and devices
TRAINING = 22 * BATCH  # the other 389 images are held out


def load():
    """Images, labels and one-hot targets, shuffled in the same way on every worker."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    images, labels = (images[order] / 8 - 1).astype("float32"), labels[order]
    return images, labels, np.eye(10, dtype="float32")[labels]


def first_weights():
    random = np.random.default_rng(1)
    return [random.normal(0, 0.1, shape).astype("float32") for shape in SHAPES]


def forward(weights, images):
    w1, b1, w2, b2 = weights
    hidden = np.tanh(images @ w1 + b1)
    return hidden, hidden @ w2 + b2


def gradients(weights, images, targets):
    """Of the cross-entropy, summed over the images. NumPy's functions work on GPU arrays too."""
    hidden, logits = forward(weights, images)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    error = odds / odds.sum(axis=1, keepdims=True) - targets
    back = error @ weights[2].T * (1 - hidden * hidden)
    return [images.T @ back, back.sum(axis=0), hidden.T @ error, error.sum(axis=0)]


def accuracy(weights, images, labels):
    """On the held-out images."""
    _, logits = forward(weights, images[TRAINING:])
    return np.mean(logits.argmax(axis=1) == labels[TRAINING:])


def train(kv, gpus, epochs):
    """Returns the accuracy on held-out images."""
    random = np.random.default_rng(2)  # the same on every worker
    images, labels, targets = load()

    if gpus:
        from cupy import asarray
    else:
        from numpy import asarray
    devices = gpus or [nullcontext()]
    replicas = []
    for device in devices:
        with device:
            replicas.append([asarray(np.empty(shape, "float32")) for shape in SHAPES])
    weights = list(zip(*replicas, strict=True))  # for each key, an array on each device

    kv.broadcast(KEYS, first_weights(), out=weights)
    sgd = kvstore.optimizer.create("sgd", learning_rate=0.2, rescale_grad=1 / BATCH)
    kv.set_optimizer(sgd)

    for _ in trange(epochs, unit="epoch", disable=kv.rank > 0):
        for batch in random.permutation(TRAINING).reshape(-1, BATCH):
            pieces = np.array_split(batch[kv.rank :: kv.num_workers], len(devices))
            grads = []
            for device, replica, piece in zip(devices, replicas, pieces, strict=True):
                with device:
                    x, y = asarray(images[piece]), asarray(targets[piece])
                    grads.append(gradients(replica, x, y))
            # Sum over devices and workers, update once, and copy the new weights to each device.
            kv.pushpull(KEYS, list(zip(*grads, strict=True)), out=weights)

    kv.barrier()  # in dist_async, the others may still be pushing
    trained = first_weights()
    kv.pull(KEYS, out=trained)
    return accuracy(trained, images, labels)


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    add = parser.add_argument
    add("--store", default="local", type=str.lower, help="any type of store (%(default)s)")
    add("--fake-gpus", default=0, type=int, metavar="N", help="run on N simulated GPUs")
    add("--compression", help="2bit, 1bit, fp16, bf16 or topk")
    add("--epochs", default=30, type=int)
    add("--save", metavar="FOLDER", help="write a checkpoint at the end")
    options = parser.parse_args(arguments)

    with (
        kvstore.testing.fake_gpus(options.fake_gpus) if options.fake_gpus else nullcontext(),
        kvstore.create(options.store) as kv,
    ):
        if options.compression:
            kv.set_gradient_compression({"type": options.compression})
        wants_gpus = options.fake_gpus or kv.type in ("device", "nccl")
        gpus = kvstore.parallel.available_gpus() if wants_gpus else []
        score = train(kv, gpus, options.epochs)
        if options.save:
            kv.save(options.save)
        if kv.rank == 0:
            print(f"accuracy on held-out images: {score:.1%}")


if __name__ == "__main__":
    main()
