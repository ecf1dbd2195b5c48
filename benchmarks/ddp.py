"""What a second CPU worker adds to the step of a small transformer: kvstore.torch beside DDP.

    python -m benchmarks.ddp

All contenders live in the same two processes, of one thread each, and take turns, so that a change
in the machine's speed reaches them all. Each uses AdamW, fused. Exits with 1 on a wrong result.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import kvstore
from kvstore.cluster.process import ServerProcess

WORKERS = 2
VOCABULARY, WIDTH, LAYERS, LENGTH = 2048, 256, 4, 32
RATE, EPSILON = 1e-4, 1e-6
CHECKED_STEPS = 4

ALONE, APART = "one worker", "two workers that never talk"
DDP, DDP_VIEWS = "DDP on Gloo", "DDP on Gloo, gradient_as_bucket_view"


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = partial(nn.TransformerEncoderLayer, dropout=0, activation="gelu", batch_first=True)
        self.layers = nn.Sequential(*(layer(WIDTH, 4, 4 * WIDTH) for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.places))


class Contender:
    def __init__(self, wrap: Callable[[nn.Module], nn.Module], sequences: int) -> None:
        self.network = Transformer()
        self.model = wrap(self.network)
        self.optimizer: torch.optim.Optimizer | None = torch.optim.AdamW(
            self.network.parameters(), RATE, eps=EPSILON, fused=True
        )
        self.seconds: list[float] = []
        self._random = torch.Generator().manual_seed(dist.get_rank())
        self._sequences = sequences

    def step(self) -> None:
        tokens = torch.randint(VOCABULARY, (self._sequences, LENGTH), generator=self._random)
        logits = self.model(tokens).flatten(0, 1)
        nn.functional.cross_entropy(logits, tokens.flip(1).flatten()).backward()
        if self.optimizer is not None:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def weights(self) -> torch.Tensor:
        return nn.utils.parameters_to_vector(self.network.parameters()).detach()


def contenders(
    new_store: Callable[[str], Any], options: argparse.Namespace
) -> dict[str, Contender]:
    def hooked(network: nn.Module) -> nn.Module:
        ddp = DistributedDataParallel(network)
        kvstore.torch.register_comm_hook(ddp, new_store("hook"))
        return ddp

    adamw = kvstore.optimizer.create("adamw", learning_rate=RATE, epsilon=EPSILON)
    buckets = {"bucket_mb": options.bucket_mb} if options.bucket_mb else {}
    wrap = partial(kvstore.torch.DataParallel, **buckets)
    wrappers: dict[str, Callable[[nn.Module], nn.Module]] = {
        ALONE: lambda network: network,
        APART: lambda network: network,
        DDP: DistributedDataParallel,
        DDP_VIEWS: partial(DistributedDataParallel, gradient_as_bucket_view=True),
        "DDP with kvstore's hook": hooked,
        "kvstore.torch, torch.optim": lambda network: wrap(network, new_store("gradients")),
        "kvstore.torch, the store's optimizer": lambda net: wrap(net, new_store("weights"), adamw),
    }
    made = {name: Contender(wrapper, options.sequences) for name, wrapper in wrappers.items()}
    made["kvstore.torch, the store's optimizer"].optimizer = None
    return made


def check(made: dict[str, Contender]) -> None:
    """Every contender that communicates must have moved its weights as DDP has."""
    expected = made[DDP].weights()
    moved = (expected - nn.utils.parameters_to_vector(Transformer().parameters())).norm()
    for name, contender in made.items():
        is_close = (contender.weights() - expected).norm() < 0.01 * moved
        if is_close == (name in (ALONE, APART)):
            raise AssertionError(f"{name}: the weights {'equal' if is_close else 'are not'} DDP's")


def report(made: dict[str, Contender]) -> None:
    def added(name: str) -> float:
        turns = zip(made[name].seconds, made[ALONE].seconds, strict=True)
        return statistics.median(seconds - alone for seconds, alone in turns)

    weights = made[DDP].weights()
    print(f"{weights.numel():,} parameters, {weights.nbytes / 1e6:.1f} MB; medians over turns\n")
    print("| | Step, ms | Added, ms | Of what DDP adds |\n| --- | --- | --- | --- |")
    for name, contender in made.items():
        step, extra = 1000 * statistics.median(contender.seconds), 1000 * added(name)
        print(f"| {name} | {step:.1f} | {extra:.1f} | {added(name) / added(DDP):.2f} |")


def work(rank: int, options: argparse.Namespace, server: dict[str, Any], meeting: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=WORKERS)
    with ExitStack() as stores:

        def new_store(job: str) -> Any:
            place = {"rank": rank, "num_workers": WORKERS, "job": job}
            return stores.enter_context(kvstore.create("dist_sync", **server, **place))

        made = contenders(new_store, options)
        for contender in made.values():
            for _ in range(CHECKED_STEPS):
                contender.step()
        check(made)
        for _ in range(options.turns):
            for name, contender in made.items():
                steps = 0 if name == ALONE and rank else options.steps
                dist.barrier()
                start = time.perf_counter()
                for _ in range(steps):
                    contender.step()
                dist.barrier()
                contender.seconds.append((time.perf_counter() - start) / options.steps)
        check(made)
    if rank == 0:
        report(made)
    dist.destroy_process_group()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ddp", description=__doc__)
    add = partial(parser.add_argument, type=positive)
    add("--turns", default=20, help="for each contender (%(default)s)")
    add("--steps", default=5, help="in a turn (%(default)s)")
    add("--sequences", default=4, help=f"of {LENGTH} tokens in a worker's batch (%(default)s)")
    add("--bucket-mb", help="for kvstore.torch, in place of its default")
    options = parser.parse_args()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with ServerProcess() as server, tempfile.TemporaryDirectory() as folder:
        place = {"servers": str(server.address), "token": server.token}
        meeting = Path(folder, "meeting").as_uri()
        torch.multiprocessing.spawn(work, (options, place, meeting), WORKERS)


if __name__ == "__main__":
    main()
