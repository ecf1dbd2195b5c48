"""Finds the other workers through the engine that started them."""

import os

from kvstore.cluster.engines import Engine, find_engine, identity
from kvstore.cluster.rendezvous import MpiRendezvous, TorchRendezvous
from kvstore.comm.peers import Nobody, Peers
from kvstore.errors import InvalidArgumentError
from kvstore.settings import Settings
from kvstore.wire.hosts import host_id
from kvstore.wire.tokens import new_token


def connect(settings: Settings) -> Peers:
    """Every worker makes this call, and it waits for them all."""
    worker = identity(settings)
    if worker.num_workers == 1:
        return Nobody(settings.timeout)
    engine = find_engine(settings)
    if engine is None:
        raise InvalidArgumentError(
            f"the {worker.num_workers} workers of dist_allreduce have no server to meet at: start "
            f"them with `mpiexec -n {worker.num_workers}` or torchrun, or else use dist_sync, "
            "which `kvstore launch` can start"
        )
    if engine.rank != worker.rank:
        raise InvalidArgumentError(
            f"rank is {worker.rank}, but {engine.name} started this worker as rank {engine.rank}"
        )
    return (_over_gloo if engine.name == "torchrun" else _over_mpi)(engine, settings.timeout)


def _over_mpi(engine: Engine, timeout: float) -> Peers:
    meeting = MpiRendezvous(engine, timeout)
    from kvstore.comm.mpi import MpiPeers

    return MpiPeers(meeting._world, timeout)


def _over_gloo(engine: Engine, timeout: float) -> Peers:
    meeting = TorchRendezvous(engine, timeout)
    from torch.distributed import PrefixStore

    from kvstore.comm.gloo import GlooPeers

    # torchrun's store outlives restarts, so the group's name must be new.
    hosts, names = zip(*meeting.all_gather([host_id(), new_token()]), strict=True)
    host = "127.0.0.1"
    if len(set(hosts)) > 1:
        host = os.environ.get("KVSTORE_HOST", "").strip("[] ").lower() or meeting.reachable_host()
    meeting.close()
    return GlooPeers(PrefixStore(names[0], meeting._store), engine.rank, engine.size, host, timeout)
