"""A member of a team: `python -m benchmarks.worker SOCKET [RANK]` does what the harness asks."""

import gc
import os
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client
from pathlib import Path

from benchmarks.contenders import trial_class
from benchmarks.task import Task
from benchmarks.trial import Place, Server


class Worker:
    """Each public method is a request."""

    def __init__(self, rank: int, folder: Path) -> None:
        self._rank, self._folder = rank, folder
        self._cleanup = ExitStack()

    def pid(self) -> int:
        return os.getpid()

    def serve(self, contender: str, task: Task, host: str) -> Server | None:
        kind = trial_class(contender, sparse=task.rows > 0)
        return kind.serve(task, host, self._folder, self._cleanup)

    def begin(self, contender: str, task: Task, server: Server | None) -> None:
        place = Place(self._rank, self._folder, server, self._cleanup)
        self._trial = trial_class(contender, sparse=task.rows > 0)(task, place)
        self._cleanup.callback(delattr, self, "_trial")

    def rehearse(self, step: int) -> float:
        """Do a step whose result can be checked, and return how long it took."""
        self._trial.stage(step)
        start = time.perf_counter()
        self._trial.step()
        seconds = time.perf_counter() - start
        self._trial.finish()
        return seconds

    def check(self, steps: int) -> None:
        self._trial.check(steps)

    def time(self, steps: int) -> list[float]:
        """The duration of each of so many steps, back to back."""
        trial, durations = self._trial, []
        for _ in range(steps):
            trial.renew()
            start = time.perf_counter()
            trial.step()
            durations.append(time.perf_counter() - start)
        return durations

    def end(self) -> None:
        self._cleanup.close()
        gc.collect()


def main(socket: str, rank: str | None = None) -> None:
    worker = Worker(int(rank or os.environ["PMI_RANK"]), Path(socket).parent)
    with Client(socket) as harness, suppress(EOFError):
        while True:
            name, *arguments = harness.recv()
            try:
                harness.send((getattr(worker, name)(*arguments), None))
            except Exception as error:
                traceback.print_exc()
                harness.send((None, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main(*sys.argv[1:])
