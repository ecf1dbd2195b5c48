"""Seeded faults in running jobs whose sums prove exactly-once; then the time to recover.

Three workers, one on each lane, train on two servers behind loopback proxies. Each checks every
element after every step (see `chaos_worker`), and this process checks their counts.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

import kvstore
from benchmarks.data import WrongResultError
from benchmarks.proxy import Cutter, Proxy, free_port
from benchmarks.task import WORKLOADS
from kvstore.cluster.process import ServerProcess
from kvstore.wire.tokens import new_token

LANES = ("shm", "tcp", "grpc")  # by rank
CUTS = tuple(f"cut {lane}" for lane in LANES)
_SERVER_FAULTS = ("kill server", "stop server")
_PATIENCE_SECONDS = 120  # so that a stuck worker has logged what it waits for


@dataclass(frozen=True)
class Scenario:
    kind: str
    is_elastic: bool = False
    checkpoints: bool = False

    def faults(self, count: int, generator: random.Random) -> list[str]:
        """Each kind that the job should outlive, in turn; each cut twice as often as the rest."""
        kinds = [*CUTS, *["kill worker"] * (self.is_elastic or self.checkpoints)]
        kinds += [*_SERVER_FAULTS * self.checkpoints, *CUTS]
        faults = [kinds[n % len(kinds)] for n in range(count)]
        generator.shuffle(faults)
        return faults


SCENARIOS = {
    "sync": Scenario("dist_sync"),
    "sync-checkpoints": Scenario("dist_sync", checkpoints=True),
    "elastic": Scenario("dist_sync", is_elastic=True),
    "elastic-checkpoints": Scenario("dist_sync", is_elastic=True, checkpoints=True),
    "async": Scenario("dist_async", is_elastic=True),
    "async-checkpoints": Scenario("dist_async", is_elastic=True, checkpoints=True),
}


class Server:
    """A server that comes back on the same ports."""

    def __init__(self, stack: ExitStack, token: str, *options: str, log: IO[bytes]) -> None:
        self.port = free_port()
        self._start = lambda: stack.enter_context(
            ServerProcess(*options, port=self.port, token=token, log=log.write)  # type: ignore[arg-type]
        )
        self.process = self._start()

    def end(self, number: int) -> None:
        os.kill(self.process.pid, number)
        self.process.wait(_PATIENCE_SECONDS)

    def start(self) -> None:
        self.process = self._start()


class Worker:
    """One rank, through all of its processes, and the account of its pushes."""

    def __init__(self, rank: int, scenario: Scenario, settings: dict[str, str], log: IO[bytes]):
        self.rank = rank
        self.steps = 0
        self.events: Counter[str] = Counter()
        self.counts = [0] * len(LANES)
        self.problem: str | None = None
        self.may_roll_back = self.may_fail = False
        self._scenario, self._log = scenario, log
        settings = {**settings, "rank": str(rank), "transport": LANES[rank]}
        self._environment = {f"KVSTORE_{name.upper()}": value for name, value in settings.items()}
        self.start()

    def start(self) -> None:
        self.cuts = 0  # each process counts its own
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.chaos_worker", self._scenario.kind],
            cwd=Path(__file__).parents[1],
            env={**os.environ, **self._environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self._reader = threading.Thread(target=self._read, args=(self.process.stdout,), daemon=True)
        self._reader.start()

    def kill(self) -> None:
        with self.process:
            self.process.kill()
            self._reader.join()

    def order(self, *order: object) -> None:
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def _read(self, lines: IO[str]) -> None:
        for line in lines:
            if line.endswith("\n"):
                report = json.loads(line)
                if not self._is_possible(report):
                    self.problem = self.problem or f"after {self.counts}: {report}"
                self.counts = report.get("counts", self.counts)
                self.cuts = report.get("cuts", self.cuts)
                self.steps += report["event"] == "stepped"
                self.events[report["event"]] += 1

    def _is_possible(self, report: dict[str, Any]) -> bool:
        event, scenario = report["event"], self._scenario
        in_lockstep = scenario.kind == "dist_sync" and not scenario.is_elastic
        if event == "failed":
            return self.may_fail
        if in_lockstep and set(report["counts"]) != {report["step"]}:
            return False
        gain = report["counts"][self.rank] - self.counts[self.rank]
        if event in ("stepped", "finished"):
            return bool(gain == (event == "stepped"))
        # The push that was under way may count or not, and only a checkpoint takes any back.
        return bool(gain <= 1 if self.may_roll_back else event == "joined" and gain in (0, 1))


class Run:
    def __init__(self, scenario: Scenario, seed: int, stack: ExitStack, log: IO[bytes]) -> None:
        self._scenario, self._random = scenario, random.Random(seed)
        self._cutters = {"tcp": Cutter(), "grpc": Cutter()}
        token, addresses, self._servers = new_token(), [], []
        for _ in range(2):
            lane_port = free_port()
            lane = stack.enter_context(Proxy(lane_port, self._cutters["tcp"]))
            options = [f"--lane-port={lane_port}", f"--advertise-lane-port={lane.port}"]
            if scenario.checkpoints:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                options += [f"--checkpoint-dir={folder}", "--checkpoint-every=4"]
            self._servers.append(Server(stack, token, *options, log=log))
            front = stack.enter_context(Proxy(self._servers[-1].port, self._cutters["grpc"]))
            addresses.append(f"127.0.0.1:{front.port}")
        for server in self._servers:
            _ = server.process.address
        settings = {"servers": ",".join(addresses), "token": token, "num_workers": str(len(LANES))}
        settings |= {"min_workers": "1"} if scenario.is_elastic else {}
        self.workers = [Worker(rank, scenario, settings, log) for rank in range(len(LANES))]
        for worker in self.workers:
            stack.callback(worker.kill)

    def inject(self, fault: str) -> None:
        """Cause one fault, and wait until it has happened."""
        choose = self._random
        if fault in CUTS:
            lane, direction = fault.split()[1], choose.choice(["up", "down"])
            # Few bytes go through the socket of the shm lane.
            nbytes = choose.randrange(1000 if lane == "shm" else 3_000_000)
            counter = self._cutters.get(lane, self.workers[0])
            before = counter.cuts
            (counter.order if isinstance(counter, Worker) else counter.cut_after)(nbytes, direction)
            self._wait(lambda: counter.cuts > before, "the cut")
            return
        time.sleep(choose.uniform(0, 0.1))
        for worker in self.workers:
            worker.may_fail |= fault == "kill worker" and not self._scenario.is_elastic
            worker.may_roll_back |= fault in _SERVER_FAULTS or worker.may_fail
        if fault == "kill worker":
            worker = choose.choice(self.workers)
            worker.kill()
            worker.start()
        else:
            server = choose.choice(self._servers)
            server.end(signal.SIGKILL if fault == "kill server" else signal.SIGTERM)
            server.start()
            _ = server.process.address

    def advance(self) -> None:
        """Wait for every worker to finish steps that began after now."""
        goals = {worker: worker.steps + 3 for worker in self.workers}
        self._wait(lambda: all(w.steps >= goal for w, goal in goals.items()), "the next steps")
        for worker in self.workers:
            worker.may_roll_back = worker.may_fail = False

    def finish(self) -> list[int]:
        """Stop the job, and return how many pushes of each rank its sums hold."""
        for worker in self.workers:
            worker.order()
        self._wait(lambda: all(worker.events["finished"] for worker in self.workers), "the end")
        own = [worker.counts[worker.rank] for worker in self.workers]
        for worker in self.workers:
            if worker.counts != own or worker.process.wait(_PATIENCE_SECONDS):
                raise WrongResultError(f"rank {worker.rank} ended with {worker.counts}, not {own}")
        return own

    def _wait(self, is_done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            done = is_done()
            for worker in self.workers:
                if worker.problem or worker.process.poll():
                    raise WrongResultError(f"rank {worker.rank}: {worker.problem or 'it crashed'}")
            if done:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"{what} did not come within {_PATIENCE_SECONDS} s")
            time.sleep(0.01)


def survive(scenario: Scenario, count: int, seed: int) -> tuple[Counter[str], list[int], int]:
    """Run a job through `count` faults. Returns them, each rank's pushes, and the rollbacks."""
    faults = scenario.faults(count, random.Random(seed))
    with tempfile.TemporaryFile("ab+", buffering=0) as log, ExitStack() as stack:
        try:
            run = Run(scenario, seed, stack, log)
            run.advance()
            for number, fault in enumerate(faults):
                log.write(f"--- fault {number}: {fault}\n".encode())
                run.inject(fault)
                if number % 2 or number == count - 1:  # every other one hits a job in recovery
                    run.advance()
            return Counter(faults), run.finish(), run.workers[0].events["rolled back"]
        except Exception as error:
            log.seek(0)
            error.add_note(b"".join(log.readlines()[-60:]).decode(errors="replace"))
            raise


def recovery_seconds(number: int, repeats: int) -> list[float]:
    """From starting a server again, after signal `number`, to two workers' next resnet50 step."""
    shapes = WORKLOADS["resnet50"]
    keys, token, seconds = list(range(len(shapes))), new_token(), []
    gradients = [np.full(shape, key + 1, np.float32) for key, shape in enumerate(shapes)]
    outs = [[np.zeros_like(each) for each in gradients] for _ in range(2)]

    def begin(kv: Any) -> None:
        kv.init(keys, outs[kv.rank])
        kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1.0))

    def step(kv: Any) -> None:
        try:
            kv.pushpull(keys, gradients, outs[kv.rank])
        except kvstore.RolledBackError:
            kv.pull(keys, outs[kv.rank])
            kv.pushpull(keys, gradients, outs[kv.rank])

    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        options = f"--checkpoint-dir={folder}", "--checkpoint-every=2"
        server = Server(stack, token, *options, log=sys.stderr.buffer)
        place = {"servers": [server.process.address], "token": token, "num_workers": 2}
        stores: list[Any] = [
            kvstore.create("dist_sync", rank=rank, timeout=_PATIENCE_SECONDS, **place)
            for rank in range(2)
        ]
        list(pool.map(begin, stores))
        for _ in range(repeats):
            for _ in range(5):
                list(pool.map(step, stores))
            server.end(number)
            start = time.monotonic()
            server.start()
            list(pool.map(step, stores))
            seconds.append(time.monotonic() - start)
            for out, gradient in zip(outs[0], gradients, strict=True):
                if not np.array_equal(out, -2 * stores[0].step * gradient):
                    raise WrongResultError(f"the weights are not those of step {stores[0].step}")
        list(pool.map(lambda kv: kv.close(), stores))
    return seconds


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
    add = parser.add_argument
    add("--scenarios", nargs="*", default=list(SCENARIOS), choices=SCENARIOS, type=str.lower)
    add("--faults", type=int, default=36, help="in each scenario (%(default)s)")
    add("--restarts", type=int, default=3, help="timed restarts of each kind (%(default)s)")
    add("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    for name in options.scenarios:
        faults, pushes, rollbacks = survive(SCENARIOS[name], options.faults, options.seed)
        listed = ", ".join(f"{count} {fault}" for fault, count in sorted(faults.items()))
        print(f"{name}: {listed}; {rollbacks} rollbacks; exact sums of {pushes} pushes", flush=True)
    for number in (signal.SIGTERM, signal.SIGKILL) if options.restarts else ():
        seconds = recovery_seconds(number, options.restarts)
        print(
            f"restart after {number.name} to the next resnet50 step: "
            f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s"
        )


if __name__ == "__main__":
    main()
