"""One contender's way to do one task, as seen from one worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import data, reference
from benchmarks.data import Array
from benchmarks.task import Shape, Task


class Server(NamedTuple):
    """A process that `Trial.serve` started, and what a worker needs to reach it."""

    pid: int
    settings: dict[str, Any]


@dataclass
class Place:
    """Where a worker stands in its team."""

    rank: int
    folder: Path  # shared by the team
    server: Server | None
    cleanup: ExitStack  # closed when the trial ends


class Trial(ABC):
    """Only `step` is timed. `inputs` and `outputs` hold, for each key, an array for each device."""

    def __init__(self, task: Task, place: Place) -> None:
        self.task, self.place = task, place
        self.allocate()
        for key, copies in enumerate(self.outputs):
            for array in copies:
                self.write(array, data.weight(task, key))

    @staticmethod
    def serve(task: Task, host: str, folder: Path, cleanup: ExitStack) -> Server | None:
        """Start a server for this trial alone, if it needs one. Runs on the server's host."""
        return None

    @abstractmethod
    def step(self) -> None:
        """Do the task once, and wait until it is done."""

    def new(self, shape: Shape) -> Any:
        return np.empty(shape, self.task.dtype)

    def write(self, array: Any, period: Array) -> None:
        data.fill(self.read(array), period)

    def read(self, array: Any) -> Array:
        return np.asarray(array)

    def allocate(self) -> None:
        self.inputs, self.outputs = self._for_each_copy(self.new), self._for_each_copy(self.new)

    def stage(self, step: int) -> None:
        """Put the gradients of a step, counted from 0, into the inputs."""
        for key, copies in enumerate(self.inputs):
            for sender, array in enumerate(copies, self.place.rank * self.task.devices):
                self.write(array, data.gradient(self.task, key, sender, step))

    def renew(self) -> None:
        """Get ready for a timed step."""
        if self.task.fresh:
            self.allocate()
            self.stage(0)

    def finish(self) -> None:  # noqa: B027
        """After a checked step, bring its result into the outputs if it has not done so itself."""

    def check(self, steps: int) -> None:
        """Raise unless every output is what so many steps should give."""
        for key, copies in enumerate(self.outputs):
            expected = reference.dense(self.task, key, steps)
            for device, array in enumerate(copies):
                data.check(self.task, f"key {key}, copy {device}", self.read(array), expected)

    def _for_each_copy(self, make: Callable[[Shape], Any]) -> list[list[Any]]:
        return [[make(shape) for _ in range(self.task.devices)] for shape in self.task.shapes]
