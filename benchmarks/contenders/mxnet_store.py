"""MXNet's own store. Its calls only queue work, so each step ends with one wait for all of it."""

import functools
from typing import Any

import numpy as np

import mxnet as mx
from benchmarks import data
from benchmarks.contenders.store import RowTrial, StoreTrial
from benchmarks.data import Array
from benchmarks.task import Shape

_join_cluster = functools.cache(mx.kv.create)  # a process can join only once


class Dense(StoreTrial):
    library = mx

    def open(self) -> Any:
        return _join_cluster(self.task.store) if self.task.has_server else mx.kv.create("local")

    def wait(self) -> None:
        mx.nd.waitall()

    def new(self, shape: Shape) -> Any:
        return mx.nd.empty(shape, dtype=self.task.dtype)

    def write(self, array: Any, period: Array) -> None:
        array[:] = data.fill(np.empty(array.shape, array.dtype), period)

    def read(self, array: Any) -> Array:
        return np.asarray(array.asnumpy())

    def pushpull(self) -> None:
        if self.task.two_bit:  # MXNet's pushpull refuses compression
            self.push_pull_async()
        else:
            super().pushpull()

    def push_pull_async(self) -> None:
        self.push()
        self.pull()

    pushpull_async_each = group = StoreTrial.pushpull_each


class Sparse(Dense, RowTrial):
    def sparse(self, ids: Array, rows: Array) -> Any:
        return mx.nd.sparse.row_sparse_array((rows, ids), shape=self.task.shapes[0])

    def first_value(self, table: Array) -> Any:
        return self.sparse(np.arange(len(table)), table)
