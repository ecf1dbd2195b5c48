"""Reduce, broadcast and all-reduce, on the stores' own communicators.

`arrays` has one array for each rank, all of one shape and dtype, and all on the host or all on
GPUs. Results are written in place, and are complete on return. `strategy` is "centralized",
"tree" (with `arity` children to a node), "ring", or for GPUs "nccl".
"""

import atexit
import operator
import os
import sys
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from kvstore.arrays import intake
from kvstore.arrays.dtypes import FLOATS, DType, supported
from kvstore.arrays.intake import HOST, Array
from kvstore.arrays.keys import Directory, KeySpec
from kvstore.comm.gpus import NCCL, Gpus
from kvstore.comm.host import host_team
from kvstore.comm.schedules import DEFAULT_STRATEGY, STRATEGIES, Operation
from kvstore.comm.team import Run, Team
from kvstore.errors import ArgumentTypeError, InvalidArgumentError
from kvstore.settings import Settings, one_of
from kvstore.stores.calls import check_call

__all__ = ["all_reduce", "broadcast", "reduce", "release"]

_KEY = "arrays"  # what errors call the argument


def reduce(
    arrays: Sequence[Array],
    root: int = 0,
    op: str = "sum",
    strategy: str | None = None,
    arity: int = 2,
) -> Array:
    """Put the sum or mean in `arrays[root]`, and return that array. The others are unchanged."""
    _run("reduce", arrays, root, op, strategy, arity)
    return arrays[root]


def broadcast(
    arrays: Sequence[Array], root: int = 0, strategy: str | None = None, arity: int = 2
) -> Sequence[Array]:
    """Copy `arrays[root]` to the others, and return `arrays`."""
    _run("broadcast", arrays, root, "sum", strategy, arity)
    return arrays


def all_reduce(
    arrays: Sequence[Array], op: str = "sum", strategy: str | None = None, arity: int = 2
) -> Sequence[Array]:
    """Put the sum or mean in every array, the same to the bit, and return `arrays`."""
    _run("all_reduce", arrays, 0, op, strategy, arity)
    return arrays


def release() -> None:
    """Free the buffers, streams and NCCL communicators that are kept from call to call."""
    with _kept.lock:
        gpus, _kept.gpus = _kept.gpus, None
        _kept.host_team.cache_clear()
        _directory.cache_clear()
        if gpus is not None and _kept.cupy is sys.modules.get("cupy"):
            gpus.close()


class _Kept:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.host_team = lru_cache(maxsize=4)(host_team)
        self.gpus: Gpus | None = None
        self.cupy: Any = None  # the module that `gpus` came from: `fake_gpus` swaps it

    def current_gpus(self) -> Gpus:
        if self.gpus is None or self.gpus.failure or self.cupy is not sys.modules["cupy"]:
            self.gpus, self.cupy = Gpus(Settings.read({}).timeout), sys.modules["cupy"]
        return self.gpus


_kept = _Kept()
atexit.register(release)
os.register_at_fork(after_in_child=lambda: vars(_kept).update(lock=threading.Lock(), cupy=None))


@lru_cache(maxsize=256)
def _directory(shape: tuple[int, ...], dtype: DType) -> Directory:
    directory = Directory()
    directory.add([KeySpec(_KEY, shape, dtype)])
    return directory


def _run(
    operation: Operation, arrays: Sequence[Array], root: int, op: str, strategy: Any, arity: int
) -> None:
    if not isinstance(arrays, list | tuple) or not arrays:
        got = "an empty one" if isinstance(arrays, list | tuple) else type(arrays).__name__
        raise InvalidArgumentError(f"expected a list with an array for each rank, got {got}")
    root = _whole_number("root", root, range(len(arrays)))
    arity = _whole_number("arity", arity, range(1, sys.maxsize))
    op = _choice("op", op, ("sum", "mean"))
    strategy = _choice("strategy", strategy or DEFAULT_STRATEGY, (*STRATEGIES, NCCL))
    views = [intake.view(array, f"rank {rank}") for rank, array in enumerate(arrays)]
    shape, dtype = views[root].shape, supported(views[root].dtype, f"rank {root}")
    for rank, view in enumerate(views):
        if (view.shape, view.dtype) != (shape, dtype):
            error = InvalidArgumentError if view.dtype == dtype else ArgumentTypeError
            raise error(
                f"rank {rank}: expected {dtype}{list(shape)} like rank {root}, "
                f"got {view.dtype}{list(view.shape)}"
            )
    if op == "mean" and dtype not in FLOATS:
        raise ArgumentTypeError(f'op="mean" needs floats, and these arrays are {dtype}')
    devices = tuple(map(intake.device_of, views))
    if HOST in devices and (strategy == NCCL or set(devices) != {HOST}):
        need = "NCCL needs every array on a GPU" if strategy == NCCL else "expected all or none"
        raise InvalidArgumentError(f"rank {devices.index(HOST)} is on the host; {need}")

    inputs = [views[root]] if operation == "broadcast" else views
    outs = [views[root]] if operation == "reduce" else views
    call = check_call(_directory(shape, dtype), ((_KEY,), [inputs]), ((_KEY,), [outs]), 0)
    (sources,), (targets,) = call.pushes, call.pulls
    divisor = len(views) if op == "mean" else 1

    def queue(team: Team) -> None:
        rank = next(rank for rank, own in enumerate(team.columns) if root in own)
        layout = team.layout([Run(dtype, views[root].size, rank)])
        if operation == "reduce":
            team.reduce_into(layout, sources.addresses, targets.addresses[:, 0], divisor)
        elif operation == "broadcast":
            team.broadcast(layout, sources.addresses[:, 0], targets.addresses)
        else:
            team.all_reduce(layout, sources.addresses, targets.addresses, divisor)

    with _kept.lock:
        if HOST in devices:
            queue(_kept.host_team(len(views), strategy, arity))
        else:
            gpus = _kept.current_gpus()
            with gpus.working():
                gpus.follow(devices, sources.streams | targets.streams, call)
                queue(gpus.team(devices, strategy, arity))
                gpus.finish()
    call.deliver()


def _whole_number(name: str, value: Any, allowed: range) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name}: expected an integer, got {value!r}") from None
    if number not in allowed:
        most = "" if allowed.stop == sys.maxsize else f" and at most {allowed.stop - 1}"
        raise InvalidArgumentError(f"{name}: expected at least {allowed.start}{most}, got {number}")
    return number


def _choice(name: str, value: Any, choices: Sequence[str]) -> str:
    try:
        return one_of(*choices)(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
