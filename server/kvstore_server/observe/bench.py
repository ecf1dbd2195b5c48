"""`kvstore bench`: one worker of a job that does nothing but `pushpull`."""

import argparse
import json
import os
from typing import Any

import numpy as np

import kvstore
from kvstore.arrays import cuda
from kvstore.arrays.dtypes import BY_NAME, FLOATS
from kvstore.arrays.intake import HOST
from kvstore.arrays.keys import MAX_KEYS
from kvstore.errors import InvalidArgumentError, LimitError
from kvstore.settings import Settings, one_of
from kvstore_server.observe import text
from kvstore_server.observe.measure import Workload, step_seconds
from kvstore_server.observe.options import add_server_options, server_keywords

_STORES = ("dist_sync", "dist_allreduce", "local", "device", "nccl")
_DTYPES = [dtype.name for dtype in FLOATS]
_WORKLOADS = [Workload(1, 1 << 10), Workload(1000, 1 << 10), Workload(1, 64 << 20)]
_COPIES = 4  # of a workload that a worker holds at once: in, out, first and expected values
_MAX_STEPS = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser, "those that a training script would get")
    add = parser.add_argument
    add("--store", default=_STORES[0], help=f"{', '.join(_STORES)} (default: %(default)s)")
    add(
        "--workload",
        type=_workload,
        action="append",
        metavar="KEYSxSIZE",
        help="may be repeated (default: 1x1K, 1000x1K and 1x64M)",
    )
    add("--steps", type=int, default=20, help="timed steps of each workload (default: 20)")
    add("--dtype", default="float32", help=f"{', '.join(_DTYPES)} (default: %(default)s)")
    add("--optimizer", metavar="NAME", help="such as adam (default: only sum)")
    add("--gpus", type=int, default=0, metavar="N", help="push from each worker's first N GPUs")
    add("--transport", help="auto, shm, tcp or grpc (default: KVSTORE_TRANSPORT, or auto)")
    add("--json", action="store_true", help="print the results as one line of JSON")


def run(args: argparse.Namespace) -> int:
    kind, dtype = _choice("--store", args.store, _STORES), _choice("--dtype", args.dtype, _DTYPES)
    workloads = list(dict.fromkeys(args.workload or _WORKLOADS))
    _check(args, workloads, BY_NAME[dtype].itemsize)
    optimizer = kvstore.optimizer.create(args.optimizer) if args.optimizer else None
    # A name of its own, so that it never meets a real job or that job's checkpoints.
    job = f"{Settings.read_one('job')}-bench-{type(optimizer).__name__ if optimizer else 'sum'}"
    settings = {"job": job, "reduce": "sum", "transport": args.transport, **server_keywords(args)}
    with kvstore.create(kind, **settings) as kv:
        if optimizer is not None:
            if getattr(kv, "step", 0):
                raise InvalidArgumentError(
                    f"the servers restored job {job!r} from a checkpoint, so its results cannot "
                    "be checked; set KVSTORE_JOB to a new name"
                )
            kv.set_optimizer(optimizer)
        results = []
        for workload in workloads:
            devices = range(args.gpus) or [HOST]
            seconds = step_seconds(kv, workload, args.steps, BY_NAME[dtype], devices)
            median = float(np.median(seconds))
            results.append(
                {
                    **workload._asdict(),
                    "median_seconds": median,
                    "min_seconds": seconds.min().item(),
                    "max_seconds": seconds.max().item(),
                    "bytes_per_second": workload.nbytes / median,
                }
            )
        report = {
            "store": kind,
            "workers": kv.num_workers,
            "lanes": getattr(kv, "lanes", []),
            "gpus": args.gpus,
            "dtype": dtype,
            "optimizer": optimizer and repr(optimizer),
            "steps": args.steps,
            "results": results,
        }
    if kv.rank == 0:
        print(json.dumps(report) if args.json else "\n".join(_lines(report)))
    return 0


def _lines(report: dict[str, Any]) -> list[str]:
    setup = [report["store"], text.counted(report["workers"], "worker")]
    if lanes := report["lanes"]:
        setup.append(f"{text.counted(len(lanes), 'server')} (rank 0 uses {', '.join(lanes)})")
    if report["gpus"]:
        setup.append(f"{text.counted(report['gpus'], 'GPU')} each")
    setup += [report["dtype"], report["optimizer"] or "sum only"]
    rows = [
        [
            str(Workload(result["keys"], result["key_bytes"])),
            *(text.milliseconds(result[f"{each}_seconds"]) for each in ("median", "min", "max")),
            text.rate(result["bytes_per_second"]),
        ]
        for result in report["results"]
    ]
    return [
        ", ".join(setup),
        *text.table([["keys", "median", "fastest", "slowest", "per worker"], *rows]),
        f"{text.counted(report['steps'], 'step')} of pushpull each; every result was checked.",
    ]


def _check(args: argparse.Namespace, workloads: list[Workload], itemsize: int) -> None:
    if not 1 <= args.steps <= _MAX_STEPS:
        raise InvalidArgumentError(f"--steps: expected 1 to {_MAX_STEPS}, got {args.steps}")
    present = cuda.cupy().cuda.runtime.getDeviceCount() if args.gpus > 0 else 0
    if not 0 <= args.gpus <= present:
        raise InvalidArgumentError(f"--gpus: expected 0 to as many as there are, got {args.gpus}")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for workload in workloads:
        if workload.key_bytes % itemsize or not workload.key_bytes:
            raise InvalidArgumentError(f"{workload}: a key is one or more {itemsize}-byte elements")
        if _COPIES * workload.nbytes > memory:
            raise LimitError(f"{_COPIES} copies of {workload} do not fit in {text.size(memory)}")


def _choice(option: str, value: str, choices: Any) -> str:
    try:
        return one_of(*choices)(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{option}: {error}") from None


def _workload(words: str) -> Workload:
    keys, _, size = words.lower().rpartition("x")
    keys = keys.strip() or "1"
    if not keys.isdecimal() or not 1 <= int(keys) < MAX_KEYS:
        raise argparse.ArgumentTypeError(
            f"expected fewer than {MAX_KEYS} keys and their size, such as 100x4M, got {words!r}"
        )
    return Workload(int(keys), text.read_size(size))
