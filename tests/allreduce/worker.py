"""The script that an engine starts: `worker.py FOLDER` reports each claim that holds, by rank."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import kvstore
from allreduce import claims
from kvstore.cluster.engines import identity
from kvstore.settings import Settings
from support.gpus import real_cards, real_gpus

IN_PROCESSES = [
    claims.ctrl_c_ends_a_wait,
    claims.a_slow_worker_is_named_in_a_warning_and_then_an_error,
]


def report(me, name):
    (me.folder / f"{name}.{me.rank}").touch()


def beside_the_scripts_own_messages(me):
    with me.create() as kv:
        kv.init(0, np.zeros(1))
        value = np.array([me.rank + 1.0])
        handle = kv.pushpull_async(0, value)
        if "RANK" in os.environ:
            import torch

            torch.distributed.init_process_group("gloo")
            own = torch.ones(1)
            torch.distributed.all_reduce(own)
            torch.distributed.destroy_process_group()
        else:
            from mpi4py import MPI

            own = MPI.COMM_WORLD.allreduce(1)
        handle.wait()
        assert (own, value[0]) == (me.size, sum(me.ranks) + me.size)


def a_killed_worker_is_named(me):
    """Under torchrun. mpiexec kills the survivors before they can say anything."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    kv = me.create()
    kv.barrier()
    me.announce("doomed")
    if me.is_last:
        me.wait_for("doomed", me.ranks)
        report(me, "a_killed_worker_is_named")
        os.kill(os.getpid(), signal.SIGKILL)
    me.wait_for("bereaved", range(me.rank))
    with pytest.raises(kvstore.PeerLostError, match=f"lost rank {'' if me.rank else me.size - 1}"):
        kv.barrier()
    me.announce("bereaved")


def all_claims(engine):
    if engine in ("python", "gpus"):
        return claims.RESULTS
    last = [a_killed_worker_is_named] * (engine == "torchrun")
    return [*claims.RESULTS, beside_the_scripts_own_messages, *claims.FAULTS, *IN_PROCESSES, *last]


def own_gpu(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    if real_gpus() < 4:
        os.environ.update(NCCL_HOSTID=f"kvstore-test-{rank}", NCCL_SOCKET_IFNAME="lo")
    return real_cards()[rank]


if __name__ == "__main__":
    me = claims.Worker(*identity(Settings()), Path(sys.argv[2]), {})
    me.gpus = (own_gpu(me.rank),) if sys.argv[1] == "gpus" else ()
    for claim in all_claims(sys.argv[1]):
        claim(me)
        report(me, claim.__name__)
