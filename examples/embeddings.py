"""Predict ratings from a table of a million embeddings, which no worker ever holds.

kvstore launch -n 2 -s 2 -- python examples/embeddings.py
"""

import numpy as np

import kvstore

SHAPE = (1_000_000, 8)  # a row for each user and item
BATCH = 2048


def ratings(random):
    """Made-up (user, item) pairs and ratings. A few ids are popular, and they lie far apart."""
    ids = random.zipf(1.3, (2, BATCH)) % SHAPE[0] * 7919 % SHAPE[0]
    return ids, np.cos(ids[0] - ids[1]).astype("float32")


with kvstore.create("dist_sync", reduce="mean") as kv:
    # Each server fills its own rows from this rule.
    kv.init("table", kvstore.initializer.normal(SHAPE, std=0.1, seed=0))
    kv.set_optimizer(kvstore.optimizer.create("adagrad", learning_rate=0.3))

    random = np.random.default_rng(kv.rank)
    for step in range(201):
        ids, wanted = ratings(random)
        rows = kv.row_sparse_pull("table", row_ids=ids)
        users, items = rows.data[np.searchsorted(rows.indices, ids)]
        errors = (users * items).sum(axis=1) - wanted

        # Only these rows travel, and only they are updated. Repeated ids are summed.
        gradients = np.concatenate([errors[:, None] * items, errors[:, None] * users])
        kv.push("table", kvstore.RowSparse(ids.ravel(), gradients, SHAPE))

        if kv.rank == 0 and step % 50 == 0:
            print(f"step {step}: squared error {np.mean(errors**2):.3f}, {len(rows.indices)} rows")
