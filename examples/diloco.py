"""DiLoCo: workers take many steps alone, and the server's optimizer combines how far they moved.

kvstore launch -n 3 --min-workers 2 -- python examples/diloco.py --kill-in-round 4

The method is from Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language
Models". The local steps here are plain SGD.
"""

import argparse
import os
import signal

import numpy as np
from digits import KEYS, TRAINING, accuracy, first_weights, gradients, load

import kvstore

ROUNDS, LOCAL_STEPS, BATCH = 20, 40, 32

parser = argparse.ArgumentParser(description="Local steps, with an outer optimizer on the server.")
parser.add_argument("--kill-in-round", type=int, metavar="N", help="rank 1 kills itself then")
options = parser.parse_args()
is_first_life = os.environ.get("KVSTORE_RESTART_COUNT", "0") == "0"

images, labels, targets = load()

# The mean is over the workers that are left, so the step keeps its size when one dies.
with kvstore.create("dist_sync", reduce="mean") as kv:
    shared = first_weights()
    kv.broadcast(KEYS, shared, out=shared)  # a restarted worker gets the current weights
    kv.set_optimizer(kvstore.optimizer.create("nag", learning_rate=0.7, momentum=0.9))

    own_images = np.arange(kv.rank, TRAINING, kv.num_workers)
    random = np.random.default_rng([kv.rank, kv.step])
    while kv.step < ROUNDS:
        local = [weight.copy() for weight in shared]
        for batch in random.choice(own_images, (LOCAL_STEPS, BATCH)):
            grads = gradients(local, images[batch], targets[batch])
            for weight, grad in zip(local, grads, strict=True):
                weight -= 0.1 / BATCH * grad

        if kv.rank == 1 and kv.step + 1 == options.kill_in_round and is_first_life:
            os.kill(os.getpid(), signal.SIGKILL)

        moved = [before - after for before, after in zip(shared, local, strict=True)]
        kv.pushpull(KEYS, moved, out=shared)

    print(f"round {kv.step}: accuracy {accuracy(shared, images, labels):.1%}")
