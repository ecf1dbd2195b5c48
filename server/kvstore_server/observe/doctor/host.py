"""Checks of the installed libraries, the CPU kernels and shared memory.

Libraries are imported inside the checks, so that a broken one is a finding.
"""

import os
import platform
import socket
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from kvstore.settings import Settings
from kvstore_server.observe import text
from kvstore_server.observe.doctor.findings import Finding, guarded

_LIBRARIES = (
    "numpy", "numba", "grpcio", "protobuf", "torch", "mpi4py",
    "cupy-cuda12x", "cupy-cuda13x", "nvidia-nccl-cu12", "nvidia-nccl-cu13",
)  # fmt: skip


def versions() -> Iterator[Finding]:
    from google.protobuf.internal import api_implementation

    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    yield Finding(f"kvstore {version('kvstore-ps')}, Python {platform.python_version()}, {system}")
    installed = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            installed[name] = version(name)
    yield Finding(", ".join(f"{name} {number}" for name, number in installed.items()))
    if {"cupy-cuda12x", "cupy-cuda13x"} <= installed.keys():
        yield Finding(
            "two builds of CuPy are installed over each other",
            "Uninstall both, and install only the extra for your driver: cuda12 or cuda13.",
        )
    if api_implementation.Type() == "python":
        yield Finding(
            "protobuf runs in pure Python, which slows every request",
            "Unset PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION, or install a binary wheel of protobuf.",
        )


def abilities() -> Iterator[Finding]:
    cores, present = len(os.sched_getaffinity(0)), os.cpu_count()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield Finding(f"may use {cores} of {present} cores; {text.size(memory)} of memory")
    yield from guarded(
        _kernels(),
        "summing on the CPU",
        "Set NUMBA_CACHE_DIR to an empty folder that you can write to. If it still fails, install "
        "a NumPy that your numba supports (`pip check` tells).",
    )
    yield from guarded(
        _shared_memory(),
        "sharing memory",
        "Lift the limit on address space (`ulimit -v unlimited`) and allow memfd_create in the "
        "container. Until then, set KVSTORE_TRANSPORT=tcp.",
    )


def _kernels() -> Iterator[Finding]:
    from kvstore.arrays.intake import HOST
    from kvstore.stores.local import LocalStore
    from kvstore_server.observe.measure import Workload, step_seconds

    with LocalStore("local", Settings()) as kv:
        step_seconds(kv, Workload(4, 64 << 10), steps=1, devices=[HOST] * 2)
    yield Finding("the CPU kernels compile, and sum correctly")


def _shared_memory() -> Iterator[Finding]:
    """As a worker hands its memory to a server."""
    from kvstore.wire.buffers import SharedHeap, SharedMemory

    heap, (sender, receiver) = SharedHeap(), socket.socketpair()
    with sender, receiver:
        socket.send_fds(sender, [b"."], [heap.descriptor])
        _, (descriptor,), _, _ = socket.recv_fds(receiver, 1, 1)
    try:
        SharedMemory(descriptor)
    finally:
        os.close(descriptor)
    yield Finding("shared memory can be made and passed on; the size of /dev/shm does not matter")
