"""Workers are threads. Each has a store, and a Gloo group for the real DDP to compare with."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from support.workers import run_workers


@pytest.fixture(scope="package", autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def make_groups(monkeypatch):
    """`make_groups(n)` gives each rank's process group, on loopback."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def make(size):
        store = dist.HashStore()

        def join(rank):
            # `init_process_group` allows one rank in a process.
            group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
            gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=50))
            group._register_backend(torch.device("cpu"), kind, gloo)
            group._set_default_backend(kind)
            return group

        return run_workers(range(size), join)

    return make
