"""Workers swap small JSON values through the engine that started them, before any server runs."""

import datetime
import functools
import json
import logging
import os
import secrets
import socket
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from typing import Any

from kvstore.cluster.engines import Engine
from kvstore.errors import PeerLostError, UnavailableError, WaitTimeoutError
from kvstore.wire.hosts import is_loopback, resolve, source_address

_log = logging.getLogger(__name__)
_WARN_SECONDS = 60.0


class Rendezvous(ABC):
    """One meeting of all the workers. Each makes the same calls, in the same order."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        self.rank, self.size = engine.rank, engine.size
        self._timeout = timeout

    @abstractmethod
    def all_gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, by rank."""

    @abstractmethod
    def close(self) -> None:
        """Free what the meeting holds in the engine."""

    def reachable_host(self) -> str:
        """The name or address at which the other hosts most likely reach this one."""
        return socket.gethostname().lower()

    def _wait_for(self, absent: Callable[[], str | None]) -> None:
        """Poll until `absent` names nobody. The engines' own waits are deaf to Ctrl-C."""
        start, warn_at = time.monotonic(), _WARN_SECONDS
        while who := absent():
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise WaitTimeoutError(f"waited {self._timeout:g} s for {who} to create the store")
            if waited > warn_at:
                _log.warning("still waiting for %s to create the store after %d s", who, waited)
                warn_at += _WARN_SECONDS
            time.sleep(min(0.001 + waited / 20, 0.25))


class TorchRendezvous(Rendezvous):
    """A meeting in torchrun's key-value store."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        super().__init__(engine, timeout)
        self._store = _torch_store(timeout)
        self._meeting: str | None = None
        self._gathers = 0

    def all_gather(self, value: Any) -> list[Any]:
        try:
            self._meeting = self._meeting or self._agree_on_meeting()
            self._gathers += 1
            prefix = f"{self._meeting}/{self._gathers}"
            self._store.set(f"{prefix}/{self.rank}", json.dumps(value))
            keys = {rank: f"{prefix}/{rank}" for rank in range(self.size)}
            values = [json.loads(text) for text in self._collect(keys)]
            # Anyone may read this store, so the last to leave takes the token out of it.
            if self._store.add(f"{prefix}/readers", 1) == self.size:
                for key in (*keys.values(), f"{prefix}/readers"):
                    self._store.delete_key(key)
        except RuntimeError as error:
            raise PeerLostError(f"lost torchrun's rendezvous: {error}") from error
        return values

    def close(self) -> None:
        self._store.delete_key(f"{self._meeting}/present/{self.rank}")

    def reachable_host(self) -> str:
        master = os.environ["MASTER_ADDR"].strip("[]").lower()
        for address in resolve(master):
            if not is_loopback(address) and (source := source_address(address)):
                return source
        return super().reachable_host()

    def _agree_on_meeting(self) -> str:
        """A name that no earlier meeting had.

        The store keeps its keys when torchrun restarts the workers, and hosts count restarts
        differently. So each side trusts only an answer to a random word of its own.
        """
        word = secrets.token_hex(8)
        if self.rank == 0:
            self._store.set("meeting", word)
            guests = {rank: f"{word}/present/{rank}" for rank in range(1, self.size)}
            for guest in self._collect(guests):
                self._store.set(f"welcome/{guest}", word)
            return word

        def absent() -> str | None:
            if self._store.check([f"welcome/{word}"]):
                return None
            if self._store.check(["meeting"]):
                meeting = self._store.get("meeting").decode()
                self._store.set(f"{meeting}/present/{self.rank}", word)
            return "rank 0, or a rank that it waits for,"

        self._wait_for(absent)
        meeting: str = self._store.get(f"welcome/{word}").decode()
        self._store.delete_key(f"welcome/{word}")
        return meeting

    def _collect(self, keys: dict[int, str]) -> list[str]:
        """The value that each rank sets under its key."""
        pending = dict(keys)

        def absent() -> str | None:
            if not self._store.check(list(pending.values())):
                for rank, key in list(pending.items()):
                    if self._store.check([key]):
                        del pending[rank]
                return ", ".join(f"rank {rank}" for rank in pending)
            return None

        self._wait_for(absent)
        return [value.decode() for value in self._store.multi_get(list(keys.values()))]


@functools.cache
def _torch_store(timeout: float) -> Any:
    """Kept for the life of the process: rank 0 may be the one that serves it."""
    patience = datetime.timedelta(seconds=min(timeout, 86400))
    try:
        import torch.distributed as dist

        store, _, _ = next(dist.rendezvous("env://", timeout=patience))
    except (ImportError, ValueError, RuntimeError) as error:
        raise UnavailableError(
            f"RANK and WORLD_SIZE are set, but torch's rendezvous cannot be used: {error}; "
            "name the servers in KVSTORE_SERVERS to do without it"
        ) from error
    return dist.PrefixStore("kvstore", store)


class MpiRendezvous(Rendezvous):
    """A meeting on a copy of MPI's world, apart from the user's own messages."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        super().__init__(engine, timeout)
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise UnavailableError(
                f"starting servers under mpiexec needs mpi4py (the `mpi` extra): {error}"
            ) from error
        if MPI.Is_finalized():
            raise UnavailableError("MPI is finalized, so the workers cannot find each other")
        if MPI.COMM_WORLD.size != engine.size:
            raise UnavailableError(
                f"mpiexec started {engine.size} workers but mpi4py sees {MPI.COMM_WORLD.size}: "
                "it uses another MPI library than this mpiexec's"
            )
        self._world, request = MPI.COMM_WORLD.Idup()
        self._finish(request)

    def all_gather(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        length, lengths = array("q", [len(text)]), array("q", [0] * self.size)
        self._finish(self._world.Iallgather(length, lengths))
        width = max(lengths)
        padded, texts = text.ljust(width), bytearray(width * self.size)
        self._finish(self._world.Iallgather(padded, texts))
        return [json.loads(texts[at : at + width]) for at in range(0, len(texts), width)]

    def close(self) -> None:
        self._world.Free()

    def _finish(self, request: Any) -> None:
        self._wait_for(lambda: None if request.Test() else "the other MPI ranks")
