"""Every case and its targets. A suite is a function; its docstring introduces its table."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from operator import methodcaller
from typing import Any

from benchmarks.case import Case, Figure, Target, measured, timed
from benchmarks.reference import FORMULAS
from benchmarks.task import Link, Task

Cases = Iterator[Case]

LOCAL = Task("resnet50", devices=4)
SHM = Task("resnet50", store="dist_sync", workers=2)
TCP = replace(SHM, lane="tcp")

TWICE_MXNET = Target(2, ["MXNet"])
WITHIN_LIMIT = Target(1, ["limit"])
_LARGE = ("resnet50", "big")
_MB = 1e6


def _workloads(base: Task) -> Iterator[tuple[str, Task]]:
    for workload, optimizer in product((*_LARGE, "many", "tiny"), (None, "adam")):
        name = f"{workload}, {optimizer or 'sum'}"
        yield name, replace(base, workload=workload, optimizer=optimizer)


def _against_mxnet(name: str, task: Task, **differences: Any) -> Case:
    theirs = replace(task, arrays="numpy", lane="shm", **differences)
    return Case(name, timed(task) | {"MXNet": measured("MXNet", theirs)}, [TWICE_MXNET])


def local() -> Cases:
    """One process, 4 copies in and 4 out. `loop` is a bare fused numba loop."""
    loops = ["loop", "loop 1 core"]
    for name, task in _workloads(LOCAL):
        if task.workload in _LARGE and not task.optimizer:
            target = replace(TWICE_MXNET, otherwise=Target(1 / 1.15, loops))
            yield Case(name, timed(task, "MXNet", *loops), [target])
        else:
            yield _against_mxnet(name, task)


def dist() -> Cases:
    """`dist_sync` on one host: 2 workers and a server. `kv.empty` is kvstore on such arrays."""
    mpich = ["MPICH", "MPICH flat"]
    for name, task in _workloads(SHM):
        columns = timed(task, "MXNet", "Gloo", *mpich)
        targets = [Target(5, ["MXNet"]), Target(2, ["Gloo"])]
        if task.workload in _LARGE:
            columns["kv.empty"] = measured("kvstore", replace(task, arrays="empty"))
            targets += [Target(1.2, mpich), Target(2, mpich, "kv.empty")]
        if task.workload == "tiny":
            columns["limit"] = 100e-6
            targets = [Target(2, ["MXNet", "Gloo"]), WITHIN_LIMIT]
        yield Case(name, columns, targets)


def tcp() -> Cases:
    """The same over loopback TCP. `TLS` and `gRPC` are kvstore's other network lanes."""
    for name, task in _workloads(TCP):
        peers = {peer: measured(peer, replace(task, lane="shm")) for peer in ("MXNet", "Gloo")}
        lanes = {n: measured("kvstore", replace(task, lane=n.lower())) for n in ("TLS", "gRPC")}
        grpc = [Target(1 / 1.3, ["MXNet"], "gRPC")] if task.workload == "resnet50" else []
        yield Case(name, timed(task) | peers | lanes, [TWICE_MXNET, *grpc])


def allreduce() -> Cases:
    """`dist_allreduce` under mpiexec, beside the bare all-reduces. No target is set for it."""
    for name, task in _workloads(SHM):
        ours = measured("kvstore", replace(task, store="dist_allreduce"))
        yield Case(name, timed(task, "Gloo", "MPICH", "MPICH flat") | {"kvstore": ours})


def memory() -> Cases:
    """The server in the one-host runs. Its limit is values + state + one model + 200 MB."""
    for name, task in _workloads(SHM):
        limit = task.nbytes * (4 if task.optimizer else 2) + 200 * _MB
        columns = {"kvstore": measured("kvstore", task, "server_peak"), "limit": limit}
        yield Case(f"peak: {name}", columns, [WITHIN_LIMIT], "B")
    task = replace(SHM, workload="tiny", optimizer="adam", steps=10_000)
    columns = {"kvstore": measured("kvstore", task, "server_growth"), "limit": _MB}
    yield Case("growth over 10,000 steps: tiny, adam", columns, [WITHIN_LIMIT], "B")


def startup() -> Cases:
    """New processes, with kernels cached on disk; and CPU time for each second spent idle."""
    contenders = ("kvstore", "MXNet")
    columns: dict[str, Figure] = {c: methodcaller("time_import", c) for c in contenders}
    yield Case("import", columns | {"limit": 0.3}, [WITHIN_LIMIT])
    for base in (LOCAL, SHM):
        task = replace(base, workload="tiny", optimizer="adam", cold=True, steps=1)
        for name, quantity in {"launch to result": "start_up", "first call": "first_call"}.items():
            columns = {c: measured(c, task, quantity) for c in contenders}
            yield Case(f"{task.store}: {name}", columns)
    task = replace(SHM, workload="tiny", optimizer="adam", call="idle", steps=2)
    for side in ("worker", "server"):
        columns = {"kvstore": measured("kvstore", task, f"{side}_cpu"), "limit": 0.01}
        yield Case(f"idle {side} CPU", columns, [WITHIN_LIMIT])


def optimizers() -> Cases:
    """resnet50 in `local`, 4 copies in and 4 out. MXNet has no adamw, and runs adam there."""
    for name in FORMULAS:
        if name not in (None, "updater"):
            task = replace(LOCAL, optimizer=name)
            yield _against_mxnet(name, task, optimizer=name.replace("adamw", "adam"))
    for name in ("sgd", "adam"):
        task = replace(LOCAL, optimizer=name, dtype="float16")
        yield _against_mxnet(f"{name}, float16 with multi_precision", task)


def sparse() -> Cases:
    """A push and pull of skewed rows of 2,000,000 x 64 with AdaGrad; `small` has 100,000 rows."""
    for base, rows in product((replace(LOCAL, devices=1), SHM), (4096, 100_000)):
        task = replace(base, workload="table", rows=rows, optimizer="adagrad")
        columns, targets = timed(task, "MXNet"), [TWICE_MXNET]
        if rows == 4096:
            columns["small"] = measured("kvstore", replace(task, workload="small table"))
            targets.append(Target(1 / 1.5, ["small"]))
        yield Case(f"{task.store}, {rows:,} rows", columns, targets)


def classic() -> Cases:
    """The loop of one `push` and one `pull` for each key, and `2bit` compression."""
    for base, workload in product((LOCAL, SHM), ("resnet50", "many")):
        task = replace(base, workload=workload, call="push, pull per key", optimizer="adam")
        yield _against_mxnet(f"{task.store} loop: {workload}, adam", task)
    for base in (SHM, TCP):
        yield _against_mxnet(f"2bit over {base.lane}: resnet50, sum", replace(base, two_bit=True))


def checkpoint() -> Cases:
    """resnet50 with Adam's state. `disk` writes and syncs the same bytes, or reads them back."""
    for base, call in product((replace(LOCAL, devices=1), SHM), ("save", "load")):
        task = replace(base, call=call, optimizer="adam")
        disk = measured("disk", Task(task.workload, call, devices=3))
        targets = [Target(1 / 1.5, ["disk"])] if call == "save" else []
        yield Case(f"{task.store} {call}", timed(task) | {"disk": disk}, targets)


def link() -> Cases:
    """2 workers, and a server behind a 1 Gbit/s link.

    `line rate` and `stream` (one bulk TCP stream) carry the pushes alone, one way. In that time
    kvstore has to carry the pulls the other way too.
    """
    for workload, delay in product(_LARGE, (0, 0.010)):
        gigabit = Link(10**9, delay)
        task = replace(TCP, workload=workload, link=gigabit, steps=3)
        columns = timed(task) | {
            "stream": measured("stream", replace(task, workers=1, devices=task.workers)),
            "line rate": task.workers * task.nbytes * 8 / gigabit.bits_per_second,
        }
        target = Target(0.8, ["stream"]) if delay else Target(0.9, ["line rate"])
        yield Case(f"{workload}, {delay * 1000:.0f} ms round trip", columns, [target])


def scaling() -> Cases:
    """More workers, bytes and keys. `linear` is the smaller run, times the growth in work."""

    def growth(name: str, small: Task, large: Task, factor: float, memory: bool = True) -> Cases:
        quantities = [("", "seconds", "s"), (": server peak", "server_peak", "B")]
        for suffix, quantity, unit in quantities[: 1 + memory]:
            columns = {
                "kvstore": measured("kvstore", large, quantity),
                "linear": measured("kvstore", small, quantity, factor),
            }
            yield Case(name + suffix, columns, [Target(1, ["linear"])], unit)

    for base, workers in ((TCP, 4), (TCP, 8), (TCP, 16), (SHM, 20)):
        name = f"{base.lane}, 2 to {workers} workers"
        yield from growth(name, base, replace(base, workers=workers), workers / 2, workers > 8)
    tenfold = (("100 MB", "1 GB"), ("2,000 keys", "20,000 keys"))
    for base, workloads in product((TCP, SHM), tenfold):
        small, large = (replace(base, workload=workload) for workload in workloads)
        yield from growth(f"{base.lane}, {' to '.join(workloads)}", small, large, 10)
    alone = replace(SHM, workers=1, workload="3 GB key", steps=3)
    yield Case("shm, 1 worker, 3 GB key", timed(alone))


def cost() -> Cases:
    """CPU seconds for each GB of resnet50 that is pushed and then pulled, for sizing a cluster."""
    lanes = product(("shm", "tcp", "tls", "grpc"), (2,), (None, "adam"))
    for lane, workers, optimizer in (*lanes, *product(("tcp",), (4, 8, 16), (None,))):
        task = replace(SHM, lane=lane, workers=workers, optimizer=optimizer)
        per_gigabyte = 1e9 / (task.nbytes * workers)
        columns = {
            "kvstore": measured("kvstore", task, "server_cpu", per_gigabyte),
            "its workers": measured("kvstore", task, "worker_cpu", per_gigabyte),
        }
        yield Case(f"server, {lane}, {workers} workers, {optimizer or 'sum'}", columns)


def survey() -> Cases:
    """Other calls, stores, lanes, arrays, types and shapes, in a subset that covers each.

    `local` has 2 copies in and out, and the other stores 2 workers, except that `dist_async` has
    one so that its result can be checked. `copy` copies the same bytes, where MXNet has no match.
    """
    stores = {
        "local": replace(LOCAL, devices=2),
        "shm": SHM,
        "tcp": TCP,
        "tls": replace(SHM, lane="tls"),
        "grpc": replace(SHM, lane="grpc"),
        "async": replace(SHM, store="dist_async", workers=1),
    }
    for store, call, workload, *options in _SURVEY:
        task = replace(stores[store], call=call, workload=workload)
        for option in options:
            task = replace(task, **_OPTIONS[option])
        if call in ("init", "broadcast"):  # each step adds a model to the store
            task = replace(task, steps=3)
        name = f"{store} {call}: {', '.join([workload, *options])}"
        if call.endswith("_states"):
            disk = measured("disk", Task(workload, call))
            yield Case(name, timed(task) | {"disk": disk})
        elif task.dtype == "bfloat16":
            same = Task(workload, devices=task.devices, dtype=task.dtype, fresh=task.fresh)
            yield Case(name, timed(task) | {"copy": measured("copy", same)})
        else:
            yield _against_mxnet(name, task)


_OPTIONS: dict[str, dict[str, Any]] = {
    "torch": {"arrays": "torch"},
    "fresh": {"fresh": True},
    **{name: {"dtype": name} for name in ("float16", "bfloat16")},
    **{name: {"optimizer": name} for name in ("sgd", "adam", "updater")},
}
_SURVEY = [
    ("local", "pushpull", "transformer", "adam", "torch"),
    ("local", "pushpull", "transformer", "adam", "torch", "bfloat16", "fresh"),
    ("local", "pushpull", "ragged", "float16"),
    ("local", "pushpull", "ragged", "adam", "fresh"),
    ("local", "pushpull", "ragged", "updater"),
    ("local", "pushpull", "20,000 keys", "torch"),
    ("local", "pushpull", "tiny", "torch", "fresh"),
    ("local", "push", "transformer", "sgd"),
    ("local", "push", "tiny"),
    ("local", "pull", "ragged", "torch"),
    ("local", "pull", "tiny"),
    ("local", "init", "transformer"),
    ("local", "init", "20,000 keys"),
    ("local", "broadcast", "ragged", "float16"),
    ("local", "group", "ragged", "torch"),
    ("local", "pushpull_async per key", "transformer", "adam"),
    ("local", "push_async, pull_async", "ragged", "bfloat16"),
    ("local", "save_optimizer_states", "transformer", "sgd"),
    ("local", "load_optimizer_states", "transformer", "sgd"),
    ("shm", "pushpull", "transformer", "adam", "torch", "fresh"),
    ("shm", "pushpull", "transformer", "torch", "bfloat16"),
    ("shm", "pushpull", "ragged", "float16"),
    ("shm", "pushpull", "20,000 keys"),
    ("shm", "push", "ragged"),
    ("shm", "pull", "transformer", "torch"),
    ("shm", "init", "ragged"),
    ("shm", "broadcast", "transformer"),
    ("shm", "barrier", "tiny"),
    ("shm", "group", "transformer"),
    ("shm", "pushpull_async per key", "ragged", "torch"),
    ("shm", "save_optimizer_states", "transformer", "sgd"),
    ("tcp", "pushpull", "transformer", "torch", "float16", "fresh"),
    ("tcp", "pushpull", "ragged", "adam", "bfloat16"),
    ("tcp", "pushpull", "20,000 keys"),
    ("tcp", "pushpull_async per key", "transformer", "adam"),
    ("tcp", "push_async, pull_async", "ragged"),
    ("tls", "pushpull", "ragged", "fresh"),
    ("grpc", "pushpull", "ragged", "torch"),
    ("async", "pushpull", "transformer", "adam"),
    ("async", "push, pull per key", "ragged", "adam", "torch"),
]

HEADLINE = (local, dist, tcp, allreduce, memory, startup, optimizers, sparse, classic, checkpoint)
SUITES: dict[str, Callable[[], Cases]] = {
    suite.__name__: suite for suite in (*HEADLINE, link, scaling, cost, survey)
}
