"""What kvstore and MXNet have in common: the same calls, made in the same order."""

import itertools
import time
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from benchmarks import data, reference
from benchmarks.data import Array
from benchmarks.task import Task
from benchmarks.trial import Place, Trial


class Script(NamedTuple):
    """The methods of `StoreTrial` that are timed, and those around them that make it checkable."""

    timed: str
    before: str = ""
    after: str = ""


SCRIPTS = {
    "pushpull": Script("pushpull"),
    "push": Script("push barrier", after="pull"),
    "pull": Script("pull", before="push barrier"),
    "push, pull per key": Script("push_pull_each"),
    "pushpull_async per key": Script("pushpull_async_each"),
    "push_async, pull_async": Script("push_pull_async"),
    "group": Script("group"),
    "init": Script("init", after="pull"),
    "broadcast": Script("broadcast"),
    "barrier": Script("barrier", before="push", after="pull"),
    "idle": Script("sleep", before="pushpull"),
    # The extra push, and the reset, leave a wrong result unless the file is read back.
    "save": Script("save", before="pushpull", after="push load pull"),
    "load": Script("load", before="push save pushpull", after="pull"),
    "save_optimizer_states": Script("save_states", before="pushpull", after="reset load_states"),
    "load_optimizer_states": Script("load_states", before="pushpull save_states reset"),
}

# MXNet's distributed store lasts as long as its process, so no key is used twice.
_unused_keys = itertools.count()


def _add(key: int, merged: Any, stored: Any) -> None:
    stored += merged


class StoreTrial(Trial):
    """Dense calls on `kv`. A subclass opens it, and says where its library differs."""

    library: Any  # holds `optimizer.create`

    def __init__(self, task: Task, place: Place) -> None:
        self.task, self.place = task, place
        self.kv = self.open()
        place.rank = self.kv.rank
        self._script = SCRIPTS[task.call]
        self._timed = [getattr(self, name) for name in self._script.timed.split()]
        self._file = str(place.folder / task.call.partition("_")[2]) + ".checkpoint"
        if task.two_bit:
            self.kv.set_gradient_compression({"type": "2bit", "threshold": reference.THRESHOLD})
        self.reset()
        self._take_keys()
        self.create_keys()
        self.wait()

    @abstractmethod
    def open(self) -> Any: ...

    def wait(self) -> None:
        """Wait for the work that calls have left running."""

    def create_keys(self) -> None:
        super().__init__(self.task, self.place)
        self.kv.init(self.keys, [copies[0] for copies in self.outputs])

    def allocate(self) -> None:
        super().allocate()
        # With one device, a program passes bare arrays.
        self.values: list[Any] = [c if len(c) > 1 else c[0] for c in self.inputs]
        self.outs: list[Any] = [c if len(c) > 1 else c[0] for c in self.outputs]

    def stage(self, step: int) -> None:
        super().stage(step)
        self._run(self._script.before)

    def step(self) -> None:
        for method in self._timed:
            method()
        self.wait()

    def finish(self) -> None:
        self._run(self._script.after)

    def pushpull(self) -> None:
        self.kv.pushpull(self.keys, self.values, out=self.outs)

    def push(self) -> None:
        self.kv.push(self.keys, self.values)

    def pull(self) -> None:
        self.kv.pull(self.keys, out=self.outs)

    def push_pull_each(self) -> None:
        for key, value, out in zip(self.keys, self.values, self.outs, strict=True):
            self.kv.push(key, value)
            self.kv.pull(key, out=out)

    def pushpull_each(self) -> None:
        for key, value, out in zip(self.keys, self.values, self.outs, strict=True):
            self.kv.pushpull(key, value, out=out)

    def init(self) -> None:
        self._take_keys()
        self.kv.init(self.keys, [copies[0] for copies in self.inputs])

    def broadcast(self) -> None:
        self._take_keys()
        self.kv.broadcast(self.keys, [copies[0] for copies in self.inputs], out=self.outs)

    def barrier(self) -> None:
        if self.task.store != "local":
            self.wait()
            self.kv._barrier()

    def sleep(self) -> None:
        time.sleep(1)

    def reset(self) -> None:
        if self.task.optimizer == "updater":
            self.kv._set_updater(_add)
        elif self.task.optimizer:
            settings = reference.hyperparameters(self.task)
            self.kv.set_optimizer(self.library.optimizer.create(self.task.optimizer, **settings))

    def save(self) -> None:
        self.kv.save(self._file)

    def load(self) -> None:
        self.kv.load(self._file)

    def save_states(self) -> None:
        self.kv.save_optimizer_states(self._file)

    def load_states(self) -> None:
        self.kv.load_optimizer_states(self._file)

    def _take_keys(self) -> None:
        self.keys = [next(_unused_keys) for _ in self.task.shapes]

    def _run(self, names: str) -> None:
        for name in names.split():
            getattr(self, name)()
        self.wait()


class RowTrial(StoreTrial):
    """A sparse push of some rows of one table, then a pull of them. Steps cycle through batches."""

    _BATCHES = 3

    @abstractmethod
    def sparse(self, ids: Array, rows: Array) -> Any:
        """The library's row-sparse array, with the table's shape."""

    def first_value(self, table: Array) -> Any:
        return table

    def create_keys(self) -> None:
        task, rank = self.task, self.place.rank
        table = data.fill(np.empty(task.shapes[0], task.dtype), data.weight(task, 0))
        self.kv.init(self.keys[0], self.first_value(table))
        batches = []
        for step in range(self._BATCHES):
            rows = data.row_gradient(task, rank, step).astype(task.dtype)
            pushed = self.sparse(data.row_ids(task, rank, step), rows)
            batches.append((pushed, pushed.indices))
        self._batches = itertools.cycle(batches)
        self._out = self.sparse(data.row_ids(task, rank, 0).copy(), np.zeros_like(rows))

    def stage(self, step: int) -> None:
        """The batches are ready, and in order."""

    def pushpull(self) -> None:
        pushed, ids = next(self._batches)
        self.kv.push(self.keys[0], pushed)
        self.kv.row_sparse_pull(self.keys[0], out=self._out, row_ids=ids)

    def check(self, steps: int) -> None:
        ids = data.row_ids(self.task, self.place.rank, steps - 1)
        if not np.array_equal(self.read(self._out.indices), ids):
            raise data.WrongResultError("other rows came back than those asked for")
        expected = reference.rows(self.task, ids, steps).reshape(-1)
        data.check(self.task, "rows", self.read(self._out.data), expected)
