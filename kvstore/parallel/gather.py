"""Gives every worker what each has: outside the keys, so that it counts as no training step."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from kvstore.arrays.dtypes import BY_NAME, HostArray
from kvstore.checkpoint.team import Team
from kvstore.errors import ArgumentTypeError, KVStoreError
from kvstore.stores.base import KVStore


def from_each_worker(kv: KVStore, work: Callable[[], Any]) -> list[Any]:
    """Every worker's result of `work`, which must suit JSON. If it fails on one, all raise."""
    if kv.num_workers == 1:
        return [work()]
    failure = None
    try:
        outcome = {"result": work()}
    except Exception as error:
        failure, outcome = error, {"error": f"rank {kv.rank} failed: {error!r}"}
    with kv._alone("a trainer"):
        outcomes = Team(kv.rank, kv._meet(), kv._send, kv._receive).each(lambda: outcome)
    if failure is not None:
        raise failure
    for other in outcomes:
        if "error" in other:
            raise KVStoreError(other["error"])
    return [other["result"] for other in outcomes]


def encoded(array: HostArray) -> str:
    if array.dtype.hasobject or array.dtype.names:
        raise ArgumentTypeError(f"an array of {array.dtype} cannot go to other workers")
    dtype = array.dtype.name if array.dtype.name in BY_NAME else array.dtype.str
    data = array.astype(BY_NAME.get(dtype, dtype), copy=False).tobytes()
    return " ".join([dtype, base64.b64encode(data).decode(), *map(str, array.shape)])


def decoded(text: str) -> HostArray:
    dtype, data, *shape = text.split(" ")
    flat = np.frombuffer(base64.b64decode(data), BY_NAME.get(dtype, dtype))
    return flat.reshape([int(size) for size in shape])
