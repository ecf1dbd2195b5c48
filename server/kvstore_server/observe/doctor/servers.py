"""Checks of each server: whether it lets this host in, by which lane, and how fast."""

import socket
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kvstore.cluster.engines import identity
from kvstore.cluster.process import ServerProcess
from kvstore.errors import AuthenticationError, InvalidArgumentError, ServerError
from kvstore.settings import Address, Settings
from kvstore.wire.hosts import is_this_host, resolve
from kvstore_server.observe import text
from kvstore_server.observe.doctor.findings import Finding, guarded, slow_ones

PROBE_BYTES = 16 << 20

_TIMEOUT_SECONDS = 60.0
_NEARLY_FULL = 0.9

_Rates = defaultdict[str, dict[Address, float]]  # by lane, since only like compares with like


def examine(settings: Settings) -> Iterator[Finding]:
    if settings.servers:
        yield from _examine_all(settings)
    else:
        remedy = "Run `kvstore serve --port 0` to see why, and check that loopback is up."
        yield from guarded(_examine_own(settings), "starting a server", remedy)


def _examine_own(settings: Settings) -> Iterator[Finding]:
    with ServerProcess(log=lambda line: None) as server:
        settings = replace(settings, servers=(server.address,), token=server.token, tls=None)
        yield Finding("none were named, so one was started on this host")
        yield from _examine_all(settings)


def _examine_all(settings: Settings) -> Iterator[Finding]:
    rates: _Rates = defaultdict(dict)
    for address in settings.servers:
        yield from guarded(
            _examine_one(address, settings, rates),
            f"a trial job on {address}",
            "Unset KVSTORE_TRANSPORT, see `kvstore status` and the server's log, and check that "
            "both ends run the same version of kvstore.",
        )
    for lane, by_address in rates.items():
        for address in slow_ones(by_address):
            yield Finding(
                f"{address} is under half the speed of the fastest server on the {lane} lane",
                "Every step waits for it. Check that host's load and link speed (`ethtool`), and "
                "that its name leads to the fast network.",
            )


def _examine_one(address: Address, settings: Settings, rates: _Rates) -> Iterator[Finding]:
    from kvstore_server.observe import sources

    try:
        status = sources.named(address, settings.token, settings.tls).ask()
    except (AuthenticationError, InvalidArgumentError, ServerError) as error:
        yield Finding(str(error), _remedy(error, address, settings))
        return
    held = f"{text.size(status.held_bytes)} of {text.size(status.max_bytes)}"
    yield Finding(f"{address} answers: {text.counted(len(status.jobs), 'job')}, holds {held}")
    room = status.max_bytes - status.held_bytes
    if status.held_bytes > _NEARLY_FULL * status.max_bytes or room < 2 * PROBE_BYTES:
        yield Finding(
            f"{address} has only {text.size(room)} free, so its speed was not measured",
            "Raise its --max-memory, add servers, or end jobs (`kvstore status` lists them).",
        )
        return
    lane, round_trip, rate = _probe(address, settings)
    rates[lane][address] = rate
    yield Finding(
        f"{address}: {lane} lane, round trip {text.milliseconds(round_trip)}, "
        f"pushpull at {text.rate(rate)}"
    )
    if settings.transport != "auto":
        return
    if lane == "grpc":
        yield Finding(
            f"the TCP lane of {address} cannot be reached, and gRPC is slower",
            "Start the server with --lane-port, and open that port in the firewall too. Behind a "
            "port mapping, add --advertise-lane-port.",
        )
    elif lane == "tcp" and is_this_host(address.host):
        yield Finding(
            f"{address} is on this host, but shares no memory with it",
            "Run server and workers in one network namespace (for Docker, --network host). For a "
            "tunnel to another host, set KVSTORE_TRANSPORT=tcp.",
        )


def _probe(address: Address, settings: Settings) -> tuple[str, float, float]:
    """The lane, the seconds of a tiny `pushpull`, and the bytes per second of a large one."""
    from kvstore.stores.remote.store import RemoteStore
    from kvstore_server.observe.measure import Workload, step_seconds

    alone = Settings(
        servers=(address,),
        rank=0,
        num_workers=1,
        # The same each time, or a server that keeps checkpoints would gather one for every visit.
        job=f"doctor-{socket.gethostname()}-{identity(settings).rank}",
        token=settings.token,
        tls=settings.tls,
        transport=settings.transport,
        timeout=_TIMEOUT_SECONDS,
    )
    with RemoteStore("dist_sync", alone) as kv:
        round_trip = float(np.median(step_seconds(kv, Workload(1, 4), steps=9)))
        fastest = float(step_seconds(kv, Workload(1, PROBE_BYTES), steps=3).min())
        return kv.lanes[0], round_trip, PROBE_BYTES / fastest


def _remedy(error: Exception, address: Address, settings: Settings) -> str:
    if isinstance(error, AuthenticationError):
        return "Set KVSTORE_TOKEN to the token that the server was given, or wrote to its file."
    if isinstance(error, InvalidArgumentError):
        return "Name in KVSTORE_TLS a folder with the ca.pem that `kvstore certs` made."
    if not resolve(address.host):
        return f"The name {address.host!r} does not resolve here: correct it, or use an IP address."
    try:
        socket.create_connection(address, timeout=2).close()
    except ConnectionRefusedError:
        return (
            f"Nothing listens there. Run `kvstore serve --port {address.port}` on that host, with "
            "--host 0.0.0.0 if other hosts are to reach it."
        )
    except OSError:
        return f"Check that the host is up, and that no firewall blocks port {address.port}."
    if settings.tls is None:
        return "The port is open. If the server has --tls, set KVSTORE_TLS; if not, see its log."
    return (
        "The port is open. Check that the server has --tls, with certificates from the same "
        f"`kvstore certs` run as this folder, and that its --hosts included {address.host}."
    )
