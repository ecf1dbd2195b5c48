"""The processes of one contender, and the network between them."""

import functools
import importlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks.task import CORES, Link, Task

ROOT = Path(__file__).resolve().parent.parent
MXNET_VERSION = "1.9.1"
_MXNET_PACKAGES = (f"mxnet=={MXNET_VERSION}", "numpy==1.23.5")
_PATIENCE_SECONDS = 300


class TeamError(Exception):
    """A process failed, died or hung. The team cannot be used again."""


@functools.cache
def mxnet_python() -> str:
    """The interpreter of MXNet's environment, which is made if missing. MXNet needs old NumPy."""
    folder = ROOT / ".venv-mxnet"
    python = str(folder / "bin" / "python")
    if not any(folder.glob("lib/*/site-packages/mxnet-*.dist-info")):
        print(f"Installing MXNet into {folder.name}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *_MXNET_PACKAGES], check=True)
    return python


def python_for(contender: str) -> str:
    return mxnet_python() if contender == "MXNet" else sys.executable


@dataclass(frozen=True)
class Lineup:
    """What processes a task needs. Tasks with equal lineups can use one team in turn."""

    python: str
    workers: int
    link: Link | None
    under_mpi: bool
    server_host: bool  # whether a further process stands by to call `Trial.serve`
    mxnet_cluster: tuple[object, ...]  # the settings that MXNet's server cannot take back
    library: str  # no contender shares a process with another's threads

    @classmethod
    def of(cls, contender: str, task: Task) -> "Lineup":
        library = contender.split()[0]
        is_cluster = library == "MXNet" and task.has_server
        return cls(
            python=python_for(contender),
            workers=task.workers,
            link=task.link,
            under_mpi=library == "MPICH" or (library, task.store) == ("kvstore", "dist_allreduce"),
            server_host=task.has_server and library in ("kvstore", "stream"),
            mxnet_cluster=(task.store, task.optimizer, task.is_half, task.two_bit) * is_cluster,
            library=library,
        )


class Team:
    """Running `Worker`s, which are all asked the same thing at once."""

    def __init__(self, lineup: Lineup) -> None:
        self.host = "127.0.0.1"  # where a server is to listen
        self._processes: list[subprocess.Popen[bytes]] = []
        self._cleanup = ExitStack()
        try:
            self._start(lineup)
        except BaseException:
            self._cleanup.close()
            raise

    def ask(self, *request: Any) -> list[Any]:
        """Call a method of every worker, and return the results in no particular order."""
        return self._ask(self._workers, request)

    def ask_server_host(self, *request: Any) -> Any:
        return next(iter(self._ask(self._server_hosts, request)), None)

    def close(self) -> None:
        self._cleanup.close()

    def _start(self, lineup: Lineup) -> None:
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        on_server, on_workers = self._connect(lineup.link) if lineup.link else ([], [])
        self._cleanup.callback(self._kill)
        # By default MXNet runs one operator at a time, which leaves cores idle.
        environment = {"MXNET_CPU_WORKER_NTHREADS": str(max(1, CORES // lineup.workers))}
        if lineup.mxnet_cluster:
            environment |= self._start_mxnet_cluster(lineup)
        worker = [lineup.python, "-m", "benchmarks.worker"]
        workers, server_hosts = self._listen("workers"), self._listen("server")
        if lineup.server_host:
            self._spawn([*on_server, *worker, server_hosts.getsockname(), "0"])
        command = [*on_workers, *worker, workers.getsockname()]
        if lineup.under_mpi:
            mpiexec = str(Path(sys.executable).with_name("mpiexec"))
            self._spawn([mpiexec, "-iface", "lo", "-n", str(lineup.workers), *command])
        else:
            for rank in range(lineup.workers):
                self._spawn([*command, str(rank)], **environment)
        self._workers = [self._accept(workers) for _ in range(lineup.workers)]
        self._server_hosts = [self._accept(server_hosts) for _ in range(lineup.server_host)]

    def _connect(self, link: Link) -> tuple[list[str], list[str]]:
        """Make two hosts, and return the start of a command that runs on each."""
        netns = importlib.import_module("tests.support.netns")
        try:
            network = self._cleanup.enter_context(netns.Network())
            server, workers = network.add_host(), network.add_host()
            server.limit_rate(link.bits_per_second)
            if link.round_trip_seconds:
                workers.delay(link.round_trip_seconds)
        except netns.pytest.skip.Exception as reason:
            raise TeamError(str(reason)) from None
        self.host = server.ipv4
        return server.command([]), workers.command([])

    def _start_mxnet_cluster(self, lineup: Lineup) -> dict[str, str]:
        """Start a scheduler and a server, and return the environment of a worker."""
        with socket.create_server((self.host, 0)) as probe:
            port = probe.getsockname()[1]
        environment = {
            "DMLC_NODE_HOST": self.host,
            "DMLC_PS_ROOT_URI": self.host,
            "DMLC_PS_ROOT_PORT": str(port),
            "DMLC_NUM_SERVER": "1",
            "DMLC_NUM_WORKER": str(lineup.workers),
        }
        for role in ("scheduler", "server"):
            self._spawn([lineup.python, "-c", "import mxnet"], **environment, DMLC_ROLE=role)
        return {**environment, "DMLC_ROLE": "worker"}

    def _spawn(self, command: list[str], **environment: str) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("KVSTORE_", "DMLC_"))}
        process = subprocess.Popen(
            command, cwd=ROOT, env=inherited | environment, stdin=subprocess.DEVNULL
        )
        self._processes.append(process)

    def _listen(self, name: str) -> socket.socket:
        address = str(self._folder / name)
        return self._cleanup.enter_context(socket.create_server(address, family=socket.AF_UNIX))

    def _accept(self, listener: socket.socket) -> Connection:
        self._wait_until(lambda: wait([listener], timeout=1))
        return self._cleanup.enter_context(Connection(listener.accept()[0].detach()))

    def _ask(self, members: Sequence[Connection], request: tuple[Any, ...]) -> list[Any]:
        for member in members:
            member.send(request)
        waiting, results = list(members), []
        while waiting:
            member = self._wait_until(lambda: wait(waiting, timeout=1))
            waiting.remove(member)
            try:
                result, failure = member.recv()
            except (EOFError, ConnectionError):
                raise TeamError(f"a worker died in {request[0]}") from None
            if failure:
                raise TeamError(failure)
            results.append(result)
        return results

    def _wait_until(self, ready: Callable[[], list[Any]]) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := ready()):
            for process in self._processes:
                if process.poll() is not None:
                    raise TeamError(f"a process exited with code {process.returncode}")
            if time.monotonic() > deadline:
                raise TeamError(f"no answer within {_PATIENCE_SECONDS} s")
        return found[0]

    def _kill(self) -> None:
        started = [psutil.Process(p.pid) for p in self._processes if p.poll() is None]
        descendants = [child for process in started for child in process.children(recursive=True)]
        for process in started + descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for child in self._processes:
            child.wait()
