"""A server: its ports, its loop and its jobs, from start to stop."""

import errno
import gc
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

from kvstore.arrays.dtypes import FLOAT32
from kvstore.errors import ServerError
from kvstore.kernels.cpu_sweep import kernel
from kvstore.settings import Address
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import tls
from kvstore.wire.hosts import host_id
from kvstore_server.jobs import Jobs
from kvstore_server.listeners import Listeners
from kvstore_server.loop import Loop
from kvstore_server.observe import sources
from kvstore_server.service import Service
from kvstore_server.shard import Budget
from kvstore_server.snapshots import Schedule, Snapshots


@dataclass(frozen=True)
class ServerOptions:
    token: str = field(repr=False)
    host: str
    port: int
    lane_port: int
    advertised_lane_port: int
    tls: Path | None
    require_client_certificate: bool
    max_memory: int | None
    checkpoint_dir: Path | None
    checkpoint_every: Schedule
    checkpoint_keep: int
    timeline: Path | None


class Server:
    """Bound once constructed, and open from `start`. `run` serves on this thread, until `stop`."""

    def __init__(self, options: ServerOptions) -> None:
        self._loop = loop = Loop()
        self._snapshots = None
        welcome = pb.Welcome()
        if options.checkpoint_dir is not None:
            self._snapshots = Snapshots(options.checkpoint_dir, options.checkpoint_keep, loop)
            welcome.recoverable = True
            welcome.checkpoint_steps, welcome.checkpoint_seconds = options.checkpoint_every
        memory = options.max_memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if options.timeline is None:
            self._jobs = Jobs(loop, Budget(memory), self._snapshots)
        else:
            from kvstore_server.observe.recording import RecordedJobs

            self._jobs = RecordedJobs(options.timeline, loop, Budget(memory), self._snapshots)
        self._service = Service(loop, self._jobs, options.token, welcome)
        self.port = self._bind(options)

        needs_certificate = options.require_client_certificate
        context = tls.server_context(options.tls, needs_certificate) if options.tls else None
        try:
            listeners = Listeners(loop, self._jobs, options.host, options.lane_port, context)
        except OSError as error:
            address = Address(options.host, options.lane_port)
            raise ServerError(f"cannot listen for the TCP lane on {address}: {error}") from None
        welcome.lane_port = options.advertised_lane_port or listeners.port
        if listeners.unix_name:
            welcome.unix_socket, welcome.host = listeners.unix_name, host_id()

        self._jobs.restore_all()
        self._listeners, self._host = listeners, options.host

    def start(self) -> None:
        sources.offer(Address(self._host, self.port), self.status)
        self._listeners.start()
        self._service.server.start()
        gc.freeze()  # numba's many objects would make every full collection a long pause

    def run(self) -> None:
        self._loop.ring_on_signals()
        kernel(FLOAT32, FLOAT32)  # loaded while the first workers are still starting
        try:
            self._loop.run()
        finally:
            if self._snapshots is not None:
                self._snapshots.finish()
            self._loop.refuse_calls()
            self._jobs.close()
            self._service.server.stop(0.2).wait()

    def status(self) -> pb.ServerStatus:
        """For any thread but the one in `run`. Raises TimeoutError if that one is too busy."""
        return self._loop.call(self._jobs.status).result(sources.ANSWER_SECONDS)

    def stop(self) -> None:
        """Save what is to be saved, and make `run` return."""
        self._loop.call(self._stop)

    def stop_when_empty(self) -> None:
        def arrange() -> None:
            self._jobs.on_empty = self._stop
            if not self._jobs.has_workers:
                self._stop()

        self._loop.call(arrange)

    def _stop(self) -> None:
        self._service.health.enter_graceful_shutdown()
        if self._snapshots is None:
            self._loop.stop()
        else:
            self._snapshots.save_and_halt(self._jobs.jobs, self._loop.stop)

    def _bind(self, options: ServerOptions) -> int:
        address, server = Address(options.host, options.port), self._service.server
        try:
            if options.port:
                # gRPC does not say why it fails, and is content if one of a name's addresses binds.
                for family, *_, each in socket.getaddrinfo(*address, type=socket.SOCK_STREAM):
                    _refuse_if_taken(family, each)
            if options.tls is None:
                return int(server.add_insecure_port(str(address)))
            credentials = tls.grpc_server_credentials(
                options.tls, options.require_client_certificate
            )
            return int(server.add_secure_port(str(address), credentials))
        except (OSError, RuntimeError) as error:
            raise ServerError(f"cannot listen on {address}: {error}") from None


def _refuse_if_taken(family: int, address: tuple[object, ...]) -> None:
    try:
        socket.create_server(address, family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise OSError("the port is already in use") from None
