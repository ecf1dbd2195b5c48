"""Each case trains once under the real DDP on Gloo, and once with kvstore in its place."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import kvstore
from kvstore.torch import DataParallel, register_comm_hook
from support.gloo_threads import threads_as_workers
from support.workers import run_workers

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from torch.optim

STEPS = 4
SMALL_BUCKETS = 200 / 2**20


def numbers(random, shape=(6, 5), dtype=torch.float32):
    return torch.randn(shape, generator=random).to(dtype)


def tokens(random):
    return torch.randint(40, (6,), generator=random)


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))


def tied(sparse=False):
    model = nn.Sequential(nn.Embedding(40, 5, sparse=sparse), nn.Linear(5, 5), nn.Linear(5, 40))
    model[2].weight = model[0].weight
    return model


def frozen():
    model = mlp()
    model[2].requires_grad_(False)
    return model


def convolutions():
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 2)
    return nn.Sequential(*layers)


def embeddings():
    return nn.Sequential(nn.Embedding(40, 5, sparse=True), nn.Linear(5, 2))


class Branches(nn.Module):
    """Depending on the step, a branch is used by all workers, by one, or by none."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(5, 5)
        self.branches = nn.ModuleList(nn.Linear(5, 3) for _ in range(4))

    def forward(self, x, turn):
        return self.branches[turn % 3](self.trunk(x))


class Replaces(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5)
        self.register_buffer("mean", torch.randn(5))
        self.register_buffer("mask", torch.rand(5) > 0.3, persistent=False)

    def forward(self, x):
        self.mean = 0.5 * (self.mean + x.mean(dim=0))
        return self.layer(x - self.mean) * self.mask


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)
        self.run = partial(checkpoint, use_reentrant=reentrant)

    def forward(self, x):
        return self.run(self.last, self.run(self.second, self.first(x).tanh()))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Linear(5, 5), nn.Linear(5, 3).double()
        self.gain = nn.Parameter(torch.rand(()))

    def forward(self, x):
        return self.high(self.low(x).double()) * self.gain


@dataclass
class Case:
    build: Callable
    inputs: Callable = numbers
    takes_turn: bool = False
    passes: int = 1  # backward passes in a step
    is_sparse: bool = False
    tolerance: float = 1e-5


CASES = {
    "plain": Case(mlp),
    "tied": Case(tied, tokens),
    "frozen": Case(frozen),
    "unused": Case(Branches, takes_turn=True),
    "batch norm": Case(convolutions, partial(numbers, shape=(4, 3, 6, 5))),
    "replaced buffers": Case(Replaces),
    "accumulation": Case(mlp, passes=3),
    "accumulation of unused": Case(Branches, takes_turn=True, passes=2),
    "bfloat16": Case(
        lambda: mlp().bfloat16(), partial(numbers, dtype=torch.bfloat16), tolerance=2e-2
    ),
    "channels_last": Case(
        lambda: convolutions().to(memory_format=torch.channels_last),
        lambda random: numbers(random, (4, 3, 6, 5)).to(memory_format=torch.channels_last),
    ),
    "sparse": Case(embeddings, tokens, is_sparse=True),
    "sparse accumulation": Case(embeddings, tokens, passes=2, is_sparse=True),
    "checkpoints": Case(partial(Checkpointed, False)),
    "reentrant checkpoints": Case(partial(Checkpointed, True)),
    "mixed dtypes": Case(Mixed),
}


def torch_optimizer(case, parameters):
    if case.is_sparse:
        return torch.optim.Adagrad(parameters, 0.05, eps=0, initial_accumulator_value=1e-3)
    return torch.optim.AdamW(parameters, 0.05, eps=1e-3, weight_decay=0.1, fused=True)


def store_optimizer(case):
    if case.is_sparse:
        return kvstore.optimizer.create("adagrad", learning_rate=0.05, eps=1e-3)
    return kvstore.optimizer.create("adamw", learning_rate=0.05, epsilon=1e-3, wd=0.1)


def train(case, rank, model, has_own_optimizer=True):
    optimizer = torch_optimizer(case, model.parameters()) if has_own_optimizer else None
    random = torch.Generator().manual_seed(rank)
    for step in range(STEPS):
        for left in reversed(range(case.passes)):
            with model.no_sync() if left else nullcontext():
                turn = [step + left + rank * (step % 2)] if case.takes_turn else []
                (model(case.inputs(random), *turn) - 1).square().mean().backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad(set_to_none=case.takes_turn or bool(step % 2))
    return model.module.state_dict()


def compare(case, stores, groups, mode):
    networks = []
    for rank in range(len(stores)):
        torch.manual_seed(rank)  # so that starting from rank 0's weights matters
        networks.append(case.build())

    def ddp(rank, **options):
        return DistributedDataParallel(
            copy.deepcopy(networks[rank]),
            process_group=groups[rank],
            find_unused_parameters=case.takes_turn,
            **options,
        )

    def ours(kv):
        if mode.startswith("hook"):
            views = mode == "hook on views"
            model = ddp(kv.rank, bucket_cap_mb=SMALL_BUCKETS, gradient_as_bucket_view=views)
            register_comm_hook(model, kv)
            return train(case, kv.rank, model)
        optimizer = store_optimizer(case) if mode == "store" else None
        network = copy.deepcopy(networks[kv.rank])
        model = DataParallel(network, kv, optimizer, bucket_mb=SMALL_BUCKETS)
        return train(case, kv.rank, model, has_own_optimizer=optimizer is None)

    expected = run_workers(stores, lambda kv: train(case, kv.rank, ddp(kv.rank)))[0]
    first, *others = run_workers(stores, ours)
    torch.testing.assert_close(first, expected, atol=case.tolerance, rtol=case.tolerance)
    assert any((expected[name] != was).any() for name, was in networks[0].named_parameters())
    for other in others if not mode.startswith("hook") else ():  # DDP's buffers lag a step
        torch.testing.assert_close(other, first, atol=0, rtol=0)


@pytest.mark.parametrize("mode", ["torch.optim", "store", "hook"])
@pytest.mark.parametrize("case", CASES)
def test_two_workers_end_with_ddps_weights(make_job, make_groups, case, mode):
    compare(CASES[case], make_job(2), make_groups(2), mode)


@pytest.mark.parametrize("case", ["plain", "unused"])
def test_the_hook_works_where_gradients_are_views_of_buckets(make_job, make_groups, case):
    compare(CASES[case], make_job(2), make_groups(2), "hook on views")


JOBS = {
    "mean": (3, {"reduce": "mean"}),
    "sharded tcp": (3, {"servers": 2, "transport": "tcp"}),
    "elastic": (2, {"min_workers": 1}),
    "local": (1, {"servers": 0, "kind": "local"}),
    "alone": (1, {}),
}


@pytest.mark.parametrize("mode", ["torch.optim", "store"])
@pytest.mark.parametrize("case", ["unused", "batch norm", "sparse"])
@pytest.mark.parametrize("job", JOBS)
def test_other_jobs_end_with_ddps_weights(make_job, make_groups, job, case, mode):
    size, settings = JOBS[job]
    compare(CASES[case], make_job(size, **settings), make_groups(size), mode)


@pytest.mark.parametrize("mode", ["torch.optim", "store", "hook"])
@pytest.mark.parametrize("case", ["unused", "batch norm", "sparse"])
def test_dist_allreduce_ends_with_ddps_weights(make_groups, case, mode):
    with threads_as_workers():
        create = partial(kvstore.create, "dist_allreduce", num_workers=2, timeout=50)
        stores = run_workers(range(2), lambda rank: create(rank=rank))
    try:
        compare(CASES[case], stores, make_groups(2), mode)
    finally:
        run_workers(stores, lambda kv: kv.close())
