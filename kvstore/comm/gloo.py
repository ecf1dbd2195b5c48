"""Peers over torch.distributed's Gloo.

A Gloo message cannot be polled, and a wait for one is deaf to Ctrl-C. So a thread for each peer
does the waiting, which also shows who is late.
"""

import datetime
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from kvstore.arrays.dtypes import HostArray
from kvstore.comm.peers import Messages, Peers
from kvstore.errors import PeerLostError, UnavailableError

_DATA, _NEVER_SENT = 0, 1  # tags
_MOMENT_SECONDS = 0.05
_PROBE_SECONDS = 1.0
_LONGEST_SECONDS = 1e8


class _Started:
    def __init__(self, ranks: Sequence[int | None]) -> None:
        self.missing = set(ranks)  # None stands for a collective
        self.probe_at = _PROBE_SECONDS
        self.reports: SimpleQueue[tuple[int | None, Exception | None]] = SimpleQueue()


class GlooPeers(Peers):
    """A group of its own, apart from any that the script has. It listens on `host`."""

    def __init__(self, store: Any, rank: int, size: int, host: str, timeout: float) -> None:
        super().__init__(rank, size, timeout)
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        # Later than the store's own, which can say more.
        options._timeout = datetime.timedelta(seconds=min(timeout, _LONGEST_SECONDS) + 60)
        options._threads = 1
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0].strip()
        try:
            place = {"interface": interface} if interface else {"hostname": host}
            options._devices = [gloo.create_device(**place)]
            self._group = gloo(store, rank, size, options)
        except RuntimeError as error:
            raise UnavailableError(
                f"cannot connect the workers through {interface or host}: {error}; "
                "choose a network interface with GLOO_SOCKET_IFNAME"
            ) from error
        self._queues: dict[int | None, SimpleQueue[Any]] = {
            peer: SimpleQueue() for peer in (*self.others, None)
        }
        self._waiters = [
            threading.Thread(None, _wait, "kvstore-gloo", (peer, queue, self._group), daemon=True)
            for peer, queue in self._queues.items()
        ]
        for waiter in self._waiters:
            waiter.start()

    def start(self, sends: Messages, receives: Messages) -> _Started:
        works: dict[int | None, list[Any]] = {}
        for begin, messages in ((self._group.recv, receives), (self._group.send, sends)):
            for rank, buffer in messages:
                try:
                    works.setdefault(rank, []).append(
                        begin([torch.from_numpy(buffer)], rank, _DATA)
                    )
                except RuntimeError as error:
                    raise self._cut_off(rank, error) from error
        return self._hand_over(works)

    def start_all_reduce(self, array: HostArray) -> _Started:
        return self._hand_over({None: [self._group.allreduce([torch.from_numpy(array)])]})

    def close(self) -> None:
        # Gloo has no call that ends a wait, but it cuts all connections when a receive times out.
        for rank in self.others:
            with suppress(RuntimeError):
                self._probe(rank).wait(datetime.timedelta(milliseconds=1))
        for queue in self._queues.values():
            queue.put(None)
        deadline = time.monotonic() + _PROBE_SECONDS
        for waiter in self._waiters:
            waiter.join(max(0, deadline - time.monotonic()))
        self._group = None
        self._scratch.clear()

    def abandon(self, error: BaseException, memory: object) -> None:
        self.close()  # after which no connection is left to use the memory

    def _hand_over(self, works: dict[int | None, list[Any]]) -> _Started:
        started = _Started(list(works))
        for peer, own in works.items():
            self._queues[peer].put((own, started))
        return started

    def _finishes(self, started: _Started, waited: float) -> bool:
        while started.missing:
            try:
                rank, error = started.reports.get(timeout=_MOMENT_SECONDS)
            except Empty:
                if waited > started.probe_at:
                    started.probe_at = waited + _PROBE_SECONDS
                    self._check_connected(self._missing(started) or self.others)
                return False
            if error is not None:
                self._check_connected(self.others if rank is None else ())  # to name it
                raise self._cut_off(rank, error) from error
            started.missing.remove(rank)
        return True

    def _missing(self, started: _Started) -> Sequence[int]:
        return [rank for rank in started.missing if rank is not None]

    def _check_connected(self, ranks: Sequence[int]) -> None:
        """Gloo can fail to wake a wait whose connection breaks in the middle of a message."""
        for rank in ranks:
            try:
                self._probe(rank)
            except RuntimeError as error:
                raise self._cut_off(rank, error) from error

    def _cut_off(self, rank: int | None, error: Exception) -> PeerLostError:
        return self._lost(rank, f"it died or stopped ({error})")

    def _probe(self, rank: int) -> Any:
        """A receive that never finishes. Starting it raises if the connection has broken."""
        return self._group.recv([torch.empty(1)], rank, _NEVER_SENT)


def _wait(peer: int | None, queue: SimpleQueue[Any], group: Any) -> None:
    """It holds `group`, whose destructor would block for as long as a wait is stuck."""
    for works, started in iter(queue.get, None):
        try:
            while works:
                works.pop().wait()
        except Exception as error:
            started.reports.put((peer, error))
        else:
            started.reports.put((peer, None))
