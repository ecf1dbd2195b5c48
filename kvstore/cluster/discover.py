"""Finds a worker's rank and servers, starting servers where none are named."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvstore.cluster.engines import Identity, find_engine, identity
from kvstore.cluster.process import ServerProcess
from kvstore.cluster.rendezvous import MpiRendezvous, Rendezvous, TorchRendezvous
from kvstore.errors import InvalidArgumentError, KVStoreError, ServerError
from kvstore.settings import Address, Settings
from kvstore.wire.hosts import host_id, resolve
from kvstore.wire.tls import make_certificates
from kvstore.wire.tokens import new_token

__all__ = ["Cluster", "discover", "identity"]

_RENDEZVOUS: dict[str, Callable[..., Rendezvous]] = {
    "torchrun": TorchRendezvous,
    "mpiexec": MpiRendezvous,
}


@dataclass(frozen=True)
class Cluster:
    """All that a worker needs to connect. Without a `token`, ask `find_token` for each server."""

    rank: int
    num_workers: int
    servers: tuple[Address, ...]
    token: str | None = field(repr=False)
    tls: Path | None
    _owned: ExitStack = field(default_factory=ExitStack, repr=False, compare=False)
    _keys: ExitStack = field(default_factory=ExitStack, repr=False, compare=False)

    def delete_keys(self) -> None:
        """If `tls` is a throw-away folder, remove it. Once that is done, no kill can leave it."""
        self._keys.close()

    def close(self) -> None:
        """Give up what `discover` started. A server that others use stays until they have gone."""
        self._owned.close()


def discover(settings: Settings) -> Cluster:
    """The cluster that `settings` and the environment describe.

    With no servers named, a lone worker gets a server of its own, and under torchrun or mpiexec
    each host gets one. There every worker must make this call, and it waits for them all.
    """
    worker = identity(settings)
    if settings.servers:
        return Cluster(*worker, settings.servers, settings.token, settings.tls)
    options = [f"--timeline={settings.timeline}"] if settings.timeline else []
    with ExitStack() as owned:
        if worker.num_workers == 1:
            server = owned.enter_context(ServerProcess(*options))
            return Cluster(*worker, (server.address,), server.token, None, owned.pop_all())
        engine = find_engine(settings)
        if engine is None or engine.name not in _RENDEZVOUS:
            raise InvalidArgumentError(
                f"{worker.num_workers} workers need servers: run `kvstore serve` and name it in "
                "servers= or KVSTORE_SERVERS, or start the job with `kvstore launch`, torchrun "
                "or mpiexec"
            )
        meeting = _RENDEZVOUS[engine.name](engine, settings.timeout)
        return _serve_on_each_host(worker, meeting, options, owned)


def _serve_on_each_host(
    worker: Identity, meeting: Rendezvous, options: list[str], owned: ExitStack
) -> Cluster:
    """The first worker of each host, its owner, starts a server that all the workers use."""
    here = host_id()
    workers = meeting.all_gather(
        {"host": here, "cores": list(os.sched_getaffinity(0)), "token": new_token()}
    )
    token = workers[0]["token"]
    neighbours = [rank for rank, other in enumerate(workers) if other["host"] == here]
    owner = neighbours[0]

    name, tls, keys = "127.0.0.1", None, owned.enter_context(ExitStack())
    if len(neighbours) < len(workers):
        name = os.environ.get("KVSTORE_HOST", "").strip("[] ").lower() or meeting.reachable_host()
        tls = Path(keys.enter_context(tempfile.TemporaryDirectory(prefix="kvstore-tls-")))
        _exchange_certificates(meeting, owner, name, tls)
        options = [*options, f"--tls={tls}", "--require-client-certificate"]

    def serve() -> str:
        server = ServerProcess(*options, host=_interface_for(name), token=token)
        owned.callback(server.release)
        # The engine may have bound the owner to one core; the server works for the whole host.
        cores = {core for rank in neighbours for core in workers[rank]["cores"]}
        os.sched_setaffinity(server.pid, cores)
        return str(Address(name, server.address.port))

    servers = tuple(map(Address.parse, _on_owners(meeting, owner, serve).values()))
    meeting.close()
    return Cluster(*worker, servers, token, tls, owned.pop_all(), keys)


def _exchange_certificates(meeting: Rendezvous, owner: int, name: str, folder: Path) -> None:
    """Each host is its own authority and trusts all the others, so no key crosses the network."""

    def issue() -> dict[str, str]:
        make_certificates(folder, [name])
        return {"folder": str(folder), "authority": (folder / "ca.pem").read_text()}

    hosts = _on_owners(meeting, owner, issue)
    if meeting.rank != owner:
        # A copy, since the owner soon removes its folder.
        for file in ("client.pem", "client.key"):
            shutil.copy(Path(hosts[owner]["folder"], file), folder)
    (folder / "ca.pem").write_text("".join(host["authority"] for host in hosts.values()))


def _on_owners(meeting: Rendezvous, owner: int, work: Callable[[], Any]) -> dict[int, Any]:
    """Each owner's result of `work`, by rank. One owner's failure is raised on every worker."""
    report = {}
    if meeting.rank == owner:
        try:
            report["result"] = work()
        except (KVStoreError, OSError) as error:
            report["error"] = str(error)
    reports = meeting.all_gather(report)
    for rank, report in enumerate(reports):
        if "error" in report:
            raise ServerError(f"on the host of rank {rank}: {report['error']}")
    return {rank: report["result"] for rank, report in enumerate(reports) if report}


def _interface_for(name: str) -> str:
    """An address stands for itself. A name may mean loopback here and another address elsewhere."""
    addresses = resolve(name)
    if name in addresses:
        return name
    return "::" if addresses and all(":" in address for address in addresses) else "0.0.0.0"
