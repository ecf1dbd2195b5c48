"""Modules on a real GPU, against plain autograd. Set `DEVICE` to "cpu" to rehearse."""

import copy

import pytest
import torch
from torch import nn

import kvstore
from kvstore.torch import DataParallel
from support.workers import run_workers

DEVICE = "cuda"

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="no GPU")

STEPS, RATE = 4, 0.25
JOBS = {
    "nccl": (1, {"servers": 0, "kind": "nccl" if DEVICE == "cuda" else "device"}),
    "dist_sync": (2, {}),
}
# Whether the embedding is sparse, the dtype, and the tolerance.
CASES = {
    "dense": (False, torch.float32, 1e-5),
    "sparse": (True, torch.float32, 1e-5),
    "bfloat16": (False, torch.bfloat16, 2e-2),
}


def network(is_sparse, dtype):
    torch.manual_seed(0)
    layers = nn.Embedding(40, 6, sparse=is_sparse), nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3)
    module = nn.Sequential(*layers)
    module.register_buffer("mark", torch.rand(3))
    return module.to(DEVICE, dtype)


def loss(model, step, rank):
    tokens = torch.randint(40, (8,), generator=torch.Generator().manual_seed(10 * step + rank))
    return (model(tokens.to(DEVICE)) - 1).square().mean()


def train(model, ranks, has_own_optimizer=True):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in range(STEPS):
        (sum(loss(model, step, rank) for rank in ranks) / len(ranks)).backward()
        if has_own_optimizer:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("mode", ["torch.optim", "store"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("job", JOBS)
def test_a_module_on_a_gpu_trains_like_plain_autograd(make_job, job, case, mode):
    (size, settings), (is_sparse, dtype, tolerance) = JOBS[job], CASES[case]
    first = network(is_sparse, dtype)
    expected = copy.deepcopy(first)
    train(expected, range(size))
    assert (expected[3].bias - first[3].bias).abs().max() > 10 * tolerance

    def work(kv):
        module = copy.deepcopy(first)
        sgd = kvstore.optimizer.create("sgd", learning_rate=RATE) if mode == "store" else None
        model = DataParallel(module, kv, sgd, bucket_mb=100 / 2**20)
        # Autograd has one thread for a GPU, on which two workers would wait for each other.
        with torch.autograd.set_multithreading_enabled(kv.rank == 0):
            train(model, [kv.rank], has_own_optimizer=sgd is None)
        return module.state_dict()

    for got in run_workers(make_job(size, **settings), work):
        torch.testing.assert_close(got, expected.state_dict(), atol=tolerance, rtol=tolerance)
