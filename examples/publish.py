"""Rank 0 trains and publishes its weights. The others read the newest, at their own pace.

kvstore launch -n 3 -- python examples/publish.py
"""

import numpy as np
from digits import BATCH, KEYS, TRAINING, accuracy, first_weights, gradients, load

import kvstore

EPOCHS = 30


def train(kv, weights):
    random = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        for batch in random.permutation(TRAINING).reshape(-1, BATCH):
            grads = gradients(weights, images[batch], targets[batch])
            for weight, grad in zip(weights, grads, strict=True):
                weight -= 0.2 / BATCH * grad
        # With no optimizer a push assigns. It is one version, and it waits for no reader.
        kv.push([*KEYS, "epoch"], [*weights, np.array(epoch)])


def read(kv, weights):
    epoch = np.array(0)
    while True:
        kv.pull([*KEYS, "epoch"], out=[*weights, epoch])  # all of one version
        print(f"epoch {epoch}: accuracy {accuracy(weights, images, labels):.1%}")
        if epoch == EPOCHS:
            return
        kv.wait_for_version(newer_than=kv.version)


images, labels, targets = load()
with kvstore.create("dist_async") as kv:
    weights = first_weights()
    kv.init([*KEYS, "epoch"], [*weights, np.array(0)])
    kv.barrier()
    (train if kv.rank == 0 else read)(kv, weights)
