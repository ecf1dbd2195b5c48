"""Starts a job's processes, decides what each death means, and ends them all.

Threads only wait: each exit and each signal becomes an event, and one loop acts on them.
"""

import os
import queue
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvstore.cluster.process import ServerProcess
from kvstore.wire.tokens import new_token
from kvstore_server.launcher.console import Console
from kvstore_server.launcher.worker import Worker

_REPORT_SECONDS = 3.0  # For survivors to print their own error.
_CAUSE_SECONDS = 10.0  # For the worker that they all blame to finish exiting.
_STOP_SECONDS = 10.0  # Between a signal and SIGKILL.


@dataclass(frozen=True)
class Plan:
    """What to run, and which failures to outlive."""

    command: list[str]
    num_workers: int
    num_servers: int
    min_workers: int | None
    max_restarts: int
    server_options: list[str]
    checkpoint_dir: Path | None


class _Exit(NamedTuple):
    process: Worker | ServerProcess
    name: str
    status: int  # Negative, or above 128, for a signal.

    @property
    def code(self) -> int:
        """The job's exit code if this is what ended it. A server should not exit even with 0."""
        return 128 - self.status if self.status < 0 else self.status or 1

    @property
    def is_follow_on(self) -> bool:
        return isinstance(self.process, Worker) and self.process.lost_another

    def __str__(self) -> str:
        with suppress(ValueError):
            return f"{self.name} was killed by {signal.Signals(self.code - 128).name}"
        return f"{self.name} exited with code {self.status}"


class _Interrupted(BaseException):
    """The launcher got the signal `args[0]`."""


class Job:
    """One run of a plan, restarts included."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._console = Console()
        self._token = new_token()
        self._events: queue.SimpleQueue[_Exit | signal.Signals] = queue.SimpleQueue()
        self._servers: dict[int, ServerProcess] = {}
        self._workers: dict[int, Worker] = {}  # Those that are running, by rank.
        self._restarts = 0
        self._awaiting_servers = False

    def run(self) -> int:
        """Return 0, the exit code of the failure that ended the job, or 128 plus a signal."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        try:
            while (cause := self._attempt()) and self._restarts < self._plan.max_restarts:
                self._count_restart(cause, "the job")
        except _Interrupted as interruption:
            return 128 + int(interruption.args[0])
        if cause:
            self._say(f"the job failed: {cause}")
        return cause.code if cause else 0

    def _attempt(self) -> _Exit | None:
        """Run the job from its start; return the failure that ended it, if one did."""
        stop_with = signal.SIGTERM
        try:
            for index in range(self._plan.num_servers):
                self._start_server(index, port=0)
            self._await_servers()
            for rank in range(self._plan.num_workers):
                self._start_worker(rank, is_replacement=False)
            failures = self._supervise()
            return self._first_cause(failures) if failures else None
        except _Interrupted as interruption:
            stop_with = interruption.args[0]
            raise
        finally:
            self._stop(stop_with)

    def _supervise(self) -> list[_Exit]:
        """Wait for the job to end well, or for failures that it cannot outlive."""
        plan = self._plan
        may_lose = plan.num_workers - (plan.min_workers or plan.num_workers)
        lost: list[_Exit] = []
        while self._workers:
            if (failure := self._next_failure(timeout=None)) is None:
                continue
            may_restart = self._restarts < plan.max_restarts and bool(self._workers)
            if isinstance(failure.process, ServerProcess):
                if not (may_restart and plan.checkpoint_dir):
                    return [failure]
                self._count_restart(failure, "it")
                index = list(self._servers.values()).index(failure.process)
                self._start_server(index, failure.process.address.port)
                self._await_servers()
            elif len(lost) >= may_lose:
                return [*lost, failure]
            elif may_restart:
                self._count_restart(failure, "it")
                self._start_worker(failure.process.rank, is_replacement=True)
            else:
                lost.append(failure)
                self._say(f"{failure}; the job goes on without it")
        return []

    def _first_cause(self, failures: list[_Exit]) -> _Exit:
        """Let the survivors fail too. One of them may exit before the worker that it blames."""
        start = time.monotonic()
        while True:
            causes = [failure for failure in failures if not failure.is_follow_on]
            left = start + (_REPORT_SECONDS if causes else _CAUSE_SECONDS) - time.monotonic()
            if left <= 0 or not (self._workers or self._events.qsize()):
                return (causes or failures)[0]
            if failure := self._next_failure(left):
                failures.append(failure)

    def _next_failure(self, timeout: float | None) -> _Exit | None:
        """Take one event. None if it was harmless, or if none came."""
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(event, signal.Signals):
            raise _Interrupted(event)
        if isinstance(event.process, ServerProcess):
            return event if event.process in self._servers.values() else None
        del self._workers[event.process.rank]
        return event if event.status else None

    def _stop(self, number: signal.Signals) -> None:
        """End the workers, then the servers. A signal meanwhile cuts the workers' time short."""
        for worker in self._workers.values():
            worker.send_signal(number)
        deadline = time.monotonic() + _STOP_SECONDS
        try:
            while self._workers and (left := deadline - time.monotonic()) > 0:
                self._next_failure(left)
        finally:
            for worker in self._workers.values():
                worker.kill()
            while self._workers:
                self._next_failure(timeout=None)
            while self._servers:
                self._servers.popitem()[1].stop()

    def _start_server(self, index: int, port: int) -> None:
        name, options = f"server {index}", list(self._plan.server_options)
        if self._plan.checkpoint_dir:
            options.append(f"--checkpoint-dir={self._plan.checkpoint_dir / f'server-{index}'}")
        log = partial(self._console.write, 2, name)
        self._servers[index] = ServerProcess(*options, port=port, token=self._token, log=log)
        self._watch(self._servers[index], name)

    def _await_servers(self) -> None:
        self._awaiting_servers = True
        try:
            for server in self._servers.values():
                _ = server.address
        finally:
            self._awaiting_servers = False

    def _start_worker(self, rank: int, is_replacement: bool) -> None:
        plan = self._plan
        cores_each = max(1, len(os.sched_getaffinity(0)) // plan.num_workers)
        environment = {
            "OMP_NUM_THREADS": str(cores_each),
            "PYTHONUNBUFFERED": "1",
            **os.environ,
            "KVSTORE_RANK": str(rank),
            "KVSTORE_NUM_WORKERS": str(plan.num_workers),
            "KVSTORE_RESTART_COUNT": str(self._restarts),
            "KVSTORE_REPLACEMENT": str(int(is_replacement)),
        }
        if self._servers:
            addresses = [str(server.address) for server in self._servers.values()]
            environment.update(KVSTORE_SERVERS=",".join(addresses), KVSTORE_TOKEN=self._token)
            environment.pop("KVSTORE_TLS", None)
        if plan.min_workers is not None:
            environment["KVSTORE_MIN_WORKERS"] = str(plan.min_workers)
        self._workers[rank] = Worker(rank, plan.command, environment, self._console)
        self._watch(self._workers[rank], f"rank {rank}")

    def _watch(self, process: Worker | ServerProcess, name: str) -> None:
        def wait() -> None:
            self._events.put(_Exit(process, name, process.wait()))

        threading.Thread(target=wait, daemon=True).start()

    def _on_signal(self, number: int, _frame: object) -> None:
        # Waiting for a server to start is the one wait that does not look at the events.
        if self._awaiting_servers:
            raise _Interrupted(signal.Signals(number))
        self._events.put(signal.Signals(number))

    def _count_restart(self, cause: _Exit, what: str) -> None:
        self._restarts += 1
        self._say(f"{cause}; restarting {what} ({self._restarts} of {self._plan.max_restarts})")

    def _say(self, message: str) -> None:
        with suppress(OSError):
            self._console.write(2, "launch", f"{message}\n".encode())
