"""Checks of the GPUs, the links between them, and NCCL."""

import shutil
from collections.abc import Iterator
from itertools import permutations
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from kvstore.arrays import cuda
from kvstore.errors import UnavailableError
from kvstore.settings import Settings
from kvstore_server.observe import text
from kvstore_server.observe.doctor.findings import Finding, guarded, slow_ones

COPY_BYTES = 64 << 20

_COPIES = 3
_TIMEOUT_SECONDS = 30.0
_IOMMU = "turn off PCIe ACS and the IOMMU (NCCL's troubleshooting guide says how)"


class _Link(NamedTuple):
    rate: float
    is_direct: bool
    is_faithful: bool


def examine() -> Iterator[Finding]:
    try:
        runtime = cuda.cupy().cuda.runtime
    except UnavailableError as error:
        if shutil.which("nvidia-smi"):
            yield Finding("this host has an NVIDIA driver, but no GPU can be used", str(error))
        else:
            yield Finding("none; only the device and nccl stores need one")
        return
    count = runtime.getDeviceCount()
    driver, used = map(_cuda_version, (runtime.driverGetVersion(), runtime.runtimeGetVersion()))
    yield Finding(f"CUDA {used}, on a driver for CUDA {driver}")
    for device in range(count):
        properties = runtime.getDeviceProperties(device)
        name = properties["name"].decode(errors="replace")
        yield Finding(f"GPU {device}: {name}, {text.size(properties['totalGlobalMem'])}")
    if count > 1:
        yield from guarded(
            _links(count),
            "copying between GPUs",
            "Run `nvidia-smi` to see whether each GPU is healthy and has memory free.",
        )
    yield from guarded(
        _store("device", count),
        "the device store",
        "Install the extra for your driver (cuda12 or cuda13), which brings the kernel compiler. "
        f"For a wrong result or a timeout, {_IOMMU}.",
    )
    yield from guarded(
        _nccl(count),
        "NCCL",
        "Run again with NCCL_DEBUG=WARN for its reasons. In a container, enlarge /dev/shm "
        f"(--shm-size=1g). If NCCL_P2P_DISABLE=1 helps, {_IOMMU}.",
    )


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _links(count: int) -> Iterator[Finding]:
    links = {pair: _try_link(*pair) for pair in permutations(range(count), 2)}
    slow = slow_ones({pair: link.rate for pair, link in links.items()})

    def cell(pair: tuple[int, int]) -> str:
        if pair not in links:
            return "- "
        return f"{links[pair].rate / 2**30:.1f}{'*' if pair in slow else ' '}"

    rows = [["", *(f"to {target} " for target in range(count))]]
    rows += [[f"from {a}", *(cell((a, b)) for b in range(count))] for a in range(count)]
    yield Finding("copies between GPUs, in GiB/s (* is slow)", table=text.table(rows))
    problems = (
        (
            [pair for pair, link in links.items() if not link.is_faithful],
            "copies arrive damaged",
            f"Do not train on these GPUs together until you {_IOMMU}.",
        ),
        (
            [pair for pair, link in links.items() if not link.is_direct],
            "no peer access, so copies go through the host",
            "Choose GPUs that `nvidia-smi topo -p2p r` shows as OK, with CUDA_VISIBLE_DEVICES. "
            "If there are none, as on most GeForce cards, prefer the nccl store.",
        ),
        (
            slow,
            "under half the speed of the fastest link",
            "If these GPUs were idle, see `nvidia-smi topo -m`: keep a job to GPUs that share "
            "NVLink or a PCIe switch, or use the nccl store, which plans around slow links.",
        ),
    )
    for pairs, fact, remedy in problems:
        if pairs:
            yield Finding(f"{fact}: {', '.join(f'{a} to {b}' for a, b in pairs)}", remedy)


def _try_link(sender: int, reader: int) -> _Link:
    from kvstore.comm.copies import enable_reading

    cupy: Any = cuda.cupy()
    # Both ways, as a store does: CUDA may make the copy from either end.
    is_direct = all([enable_reading(reader, sender), enable_reading(sender, reader)])
    # Different for each link, since CuPy hands out the last link's memory again.
    values = np.arange(COPY_BYTES // 4, dtype=np.int32) + (1 + (sender << 8) + reader)
    with cupy.cuda.Device(sender) as device:
        source = cupy.asarray(values)
        device.synchronize()
    with cupy.cuda.Device(reader):
        target, stream = cupy.empty_like(source), cupy.cuda.get_current_stream()
        ends = target.data.ptr, reader, source.data.ptr, sender
        seconds = []
        for _ in range(_COPIES):
            start = perf_counter()
            cupy.cuda.runtime.memcpyPeerAsync(*ends, values.nbytes, stream.ptr)
            stream.synchronize()
            seconds.append(perf_counter() - start)
        is_faithful = np.array_equal(target.get(), values)
    return _Link(values.nbytes / min(seconds), is_direct, is_faithful)


def _nccl(count: int) -> Iterator[Finding]:
    try:
        number = cuda.nccl().get_version()
    except UnavailableError as error:
        yield Finding("NCCL is missing, so there is no nccl store", str(error))
        return
    yield Finding(f"NCCL {number // 10000}.{number // 100 % 100}.{number % 100}")
    yield from _store("nccl", count)


def _store(kind: str, count: int) -> Iterator[Finding]:
    from kvstore.stores.device import DeviceStore, NcclStore
    from kvstore_server.observe.measure import Workload, step_seconds

    store = NcclStore if kind == "nccl" else DeviceStore
    with store(kind, Settings(timeout=_TIMEOUT_SECONDS)) as kv:
        step_seconds(kv, Workload(4, 64 << 10), steps=1, devices=range(count))
    yield Finding(f"the {kind} store sums correctly on {text.counted(count, 'GPU')}")
