"""GPUs for tests: real ones where there are any, and fakes otherwise."""

import functools
import os
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from kvstore import UnavailableError, testing
from kvstore.arrays import cuda
from kvstore.arrays.intake import address_of
from kvstore.comm.communicator import Span
from kvstore.comm.gpus import Gpus
from kvstore.comm.nccl import Nccl
from kvstore.comm.team import Run, Team


@functools.cache
def real_gpus():
    """How many there are. Ask first outside any `fake_gpus` block."""
    try:
        return cuda.cupy().cuda.runtime.getDeviceCount()
    except UnavailableError:
        return 0


@contextmanager
def some_gpus(fakes):
    """The number of GPUs in the block."""
    if real_gpus():
        yield real_gpus()
    else:
        with testing.fake_gpus(fakes):
            yield fakes


class Cards:
    """Four positions, each on a GPU. With fewer GPUs than that, positions share."""

    def __init__(self, count):
        self.cupy = cuda.cupy()
        self.count = count
        # Not sorted, so that a position taken for a device number shows.
        self.devices = [device % count for device in (2, 0, 3, 1)]

    def array(self, host, position=0):
        with self.cupy.cuda.Device(self.devices[position % 4]):
            return self.cupy.array(host)

    def spread(self, hosts):
        return [self.array(host, position) for position, host in enumerate(hosts)]


def real_cards():
    """Real GPUs in place of the four of the `fake_gpus` fixture, or None if there are none."""
    if not real_gpus():
        return None
    cards = Cards(real_gpus())
    return [SimpleNamespace(array=functools.partial(cards.array, position=n)) for n in range(4)]


def run_nccl_rank(rank, size, unique_id, device, host):
    """One process's part in an all-reduce, a reduce to the last rank, and a broadcast from it."""
    cupy, gpus = cuda.cupy(), Gpus(timeout=60)
    with cupy.cuda.Device(device):
        own = gpus.rank(device)
        handle = cuda.nccl().NcclCommunicator(size, unique_id, rank)
        nccl = gpus.nccls["peers"] = Nccl([own], lambda: [handle])
        given = cupy.array(host)
        mean, total, copy = (cupy.zeros_like(given) for _ in range(3))
        at = {name: address_of(array) for name, array in enumerate([given, mean, total, copy])}
        is_root = rank == size - 1
        with gpus.working():
            own.follow(cupy.cuda.get_current_stream())
            team = Team([own], [[0]], nccl)
            layout = team.layout([Run(host.dtype, host.size, 0)])
            team.all_reduce(layout, np.array([[at[0]]]), np.array([[at[1]]]), size)
            span = Span(host.dtype, host.size, size - 1, (at[0],), (at[2] if is_root else 0,))
            nccl.run("reduce", [span])
            nccl.run("broadcast", [span._replace(sources=span.targets, targets=(at[3],))])
        gpus.close()
        return mean.get(), copy.get()


def run_nccl_rank_as_a_host(rank, *arguments):
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    os.environ.update(NCCL_HOSTID=f"kvstore-test-{rank}", NCCL_SOCKET_IFNAME="lo")
    return run_nccl_rank(rank, *arguments)
