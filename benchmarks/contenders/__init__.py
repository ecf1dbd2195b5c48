"""The ways to do a task. Each is a `Trial`, imported only in the processes that run it."""

import importlib

from benchmarks.trial import Trial

_TRIALS = {
    "kvstore": "ours.Dense",
    "kvstore rows": "ours.Sparse",
    "MXNet": "mxnet_store.Dense",
    "MXNet rows": "mxnet_store.Sparse",
    "Gloo": "allreduce.Gloo",
    "MPICH": "allreduce.Mpich",
    "MPICH flat": "allreduce.MpichFlat",
    "loop": "fused_loop.AllCores",
    "loop 1 core": "fused_loop.OneCore",
    "copy": "floors.Copy",
    "disk": "floors.Disk",
    "stream": "floors.Stream",
}


def trial_class(contender: str, sparse: bool) -> type[Trial]:
    module, name = _TRIALS[f"{contender} rows" if sparse else contender].split(".")
    kind: type[Trial] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return kind
