"""kvstore, through its public interface."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ml_dtypes

import kvstore
from benchmarks.contenders.store import RowTrial, StoreTrial
from benchmarks.data import Array
from benchmarks.task import Shape, Task
from benchmarks.trial import Server
from kvstore.cluster.process import ServerProcess
from kvstore.wire.tls import make_certificates


class Dense(StoreTrial):
    library = kvstore

    @staticmethod
    def serve(task: Task, host: str, folder: Path, cleanup: ExitStack) -> Server | None:
        if not task.has_server:
            return None
        options = ["--no-tls"] if task.link else []
        settings: dict[str, Any] = {"transport": task.lane, "num_workers": task.workers}
        if task.lane == "tls":
            certificates = tempfile.mkdtemp(dir=folder)
            make_certificates(certificates, [host])
            options = ["--tls", certificates]
            settings.update(transport="tcp", tls=certificates)
        server = cleanup.enter_context(ServerProcess(*options, host=host))
        settings.update(servers=str(server.address), token=server.token)
        return Server(server.pid, settings)

    def open(self) -> Any:
        server = self.place.server
        settings = {**server.settings, "rank": self.place.rank} if server else {}
        return self.place.cleanup.enter_context(kvstore.create(self.task.store, **settings))

    def new(self, shape: Shape) -> Any:
        if self.task.arrays == "empty":
            return self.kv.empty(shape, self.task.dtype)
        if self.task.arrays == "torch":
            import torch

            return torch.empty(shape, dtype=getattr(torch, self.task.dtype))
        return super().new(shape)

    def read(self, array: Any) -> Array:
        if self.task.arrays == "torch" and self.task.dtype == "bfloat16":
            import torch

            array = array.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return super().read(array)

    def pushpull_async_each(self) -> None:
        calls = zip(self.keys, self.values, self.outs, strict=True)
        for handle in [self.kv.pushpull_async(*call) for call in calls]:
            handle.wait()

    def push_pull_async(self) -> None:
        pushing = self.kv.push_async(self.keys, self.values)
        self.kv.pull_async(self.keys, self.outs).wait()
        pushing.wait()

    def group(self) -> None:
        with self.kv.group():
            self.pushpull_each()


class Sparse(Dense, RowTrial):
    def sparse(self, ids: Array, rows: Array) -> Any:
        return kvstore.RowSparse(ids, rows, self.task.shapes[0])
