"""A worker of the chaos run. It takes orders on stdin, and reports each step as a line of JSON.

Each rank owns every `num_workers`-th element of each key, and its n-th push takes those from
`total(n - 1)` to `total(n)`, in whole numbers. The key "counts" holds each rank's n. So a push that
is lost, repeated, mixed up with another or applied in part shows in the very next pull.
"""

import json
import os
import sys
import threading
from typing import Any

import numpy as np

import kvstore
from benchmarks.data import Array, WrongResultError
from benchmarks.proxy import Cutter, shared_lanes_through

SIZES = {"big": 600_000, "medium": 20_000, **{f"small-{n}": 30 + 6 * n for n in range(8)}}
_KEYS = ["counts", "stop", *SIZES]


class Ledger:
    def __init__(self, rank: int, num_workers: int) -> None:
        self._rank, self._num_workers = rank, num_workers
        generator = np.random.default_rng(0)
        self._terms = [
            generator.integers(1, 10, (2, size // num_workers, num_workers)).astype(np.float32)
            for size in SIZES.values()
        ]

    def totals(self, counts: Array) -> list[Array]:
        return [(counts * steady + counts % 5 * varying) for steady, varying in self._terms]

    def gradients(self, count: int, stop: bool) -> list[Array]:
        """This rank's push after its first `count`. SGD subtracts it."""
        own = (np.arange(self._num_workers) == self._rank).astype(np.float32)
        pairs = zip(self.totals(own * count), self.totals(own * (count + 1)), strict=True)
        return [-own, -np.float32([stop]), *(before - after for before, after in pairs)]

    def check(self, values: list[Array]) -> list[int]:
        """Each rank's count, once every element is found to agree with it."""
        counts, _, *sums = values
        for key, got, expected in zip(SIZES, sums, self.totals(counts), strict=True):
            if wrong := np.count_nonzero(got != expected):
                raise WrongResultError(f"{wrong} elements of {key} disagree with counts {counts}")
        return [int(count) for count in counts]


def train(kv: Any, cutter: Cutter, stop: threading.Event) -> None:
    def report(event: str) -> int:
        counts = ledger.check(values)
        line = {"event": event, "counts": counts, "step": kv.step, "cuts": cutter.cuts}
        print(json.dumps(line), flush=True)
        return counts[kv.rank]

    ledger = Ledger(kv.rank, kv.num_workers)
    zeros = np.zeros(kv.num_workers, np.float32)
    values = [zeros, np.zeros(1, np.float32), *ledger.totals(zeros)]
    kv.init(_KEYS, values)
    kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1.0))
    event = "joined"
    while True:
        try:
            kv.pull(_KEYS, values)
            count = report(event)
            while not values[1][0]:
                gradients = ledger.gradients(count, stop.is_set())
                if count % 3:
                    kv.pushpull(_KEYS, gradients, values)
                else:
                    kv.push(_KEYS, gradients)
                    kv.pull(_KEYS, values)
                count = report("stepped")
            kv.barrier()
            kv.pull(_KEYS, values)
            report("finished")
            kv.barrier()
            return
        except kvstore.RolledBackError:
            event = "rolled back"


def main() -> None:
    kind, cutter, stop = sys.argv[1], Cutter(), threading.Event()

    def take_orders() -> None:
        for line in sys.stdin:
            if order := json.loads(line):
                cutter.cut_after(*order)
            else:
                stop.set()
        os._exit(1)  # the run has ended without us

    threading.Thread(target=take_orders, daemon=True).start()
    with shared_lanes_through(cutter):
        while True:
            try:
                with kvstore.create(kind) as kv:
                    train(kv, cutter, stop)
                return
            except kvstore.PeerLostError as error:  # as a launcher would, start the job again
                print(json.dumps({"event": "failed", "error": str(error)}), flush=True)


if __name__ == "__main__":
    main()
