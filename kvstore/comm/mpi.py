"""Peers over MPI. Importing this module starts MPI."""

import atexit
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from mpi4py import MPI, run

from kvstore.arrays.dtypes import HostArray
from kvstore.comm.peers import Messages, Peers
from kvstore.errors import UnavailableError, WaitTimeoutError

_DATA, _NOTICE = 0, 1  # tags
_TORN, _WHOLE = b"!", b"."  # a notice starts with whether its sender left messages unfinished

_SPIN_SECONDS = 0.01  # MPI moves bytes only while it is being polled
_LAST_WORDS_SECONDS = 1.0

# MPI cannot take back a message, and may use its memory until the process ends.
_ABANDONED: list[tuple[BaseException, object]] = []


class _Started(NamedTuple):
    requests: list[MPI.Request]
    messages: tuple[Messages, ...]  # in the order of `requests`; none for a collective


class MpiPeers(Peers):
    """It owns `world`, a communicator that nobody else uses."""

    def __init__(self, world: MPI.Intracomm, timeout: float) -> None:
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise UnavailableError(
                "asynchronous calls use MPI from a second thread, which this process's MPI does "
                'not allow; leave mpi4py.rc.thread_level at "multiple"'
            )
        super().__init__(world.rank, world.size, timeout)
        self._world = world
        self._unfinished: dict[int, _Started] = {}
        self._notices: dict[int, bytearray] = {}

    def start(self, sends: Messages, receives: Messages) -> _Started:
        world, started = self._world, _Started([], (receives, sends))
        self._unfinished[id(started)] = started
        for rank, buffer in receives:
            started.requests.append(world.Irecv((buffer, MPI.BYTE), rank, _DATA))
        for rank, buffer in sends:
            started.requests.append(world.Isend((buffer, MPI.BYTE), rank, _DATA))
        return started

    def start_all_reduce(self, array: HostArray) -> _Started:
        started = _Started([self._world.Iallreduce(MPI.IN_PLACE, array)], ())
        self._unfinished[id(started)] = started
        return started

    def has_ended(self) -> bool:
        return MPI.Is_finalized()

    def close(self) -> None:
        self._scratch.clear()
        self._world.Free()

    def abandon(self, error: BaseException, memory: object) -> None:
        if self.has_ended():
            return
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")[:500]
        notice = (_TORN if self._unfinished else _WHOLE) + reason.encode(errors="replace")
        _ABANDONED.append((error, (self, memory if self._unfinished else None, notice)))
        with suppress(MPI.Exception):
            for rank in self.others:
                self._world.Isend(notice, rank, _NOTICE).Free()

    def _finishes(self, started: _Started, waited: float) -> bool:
        try:
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 50, 0.01))
            elif waited:
                os.sched_yield()  # the peer may be waiting for this core
            # Notices first, so that all which their senders sent earlier is seen to have come.
            if waited > _SPIN_SECONDS:
                self._read_notices()
            is_done = MPI.Request.Testall(started.requests)
            if is_done:
                self._read_notices()
        except MPI.Exception as error:
            missing = set(self._missing(started))
            raise self._lost(missing.pop() if len(missing) == 1 else None, error) from error
        for rank, notice in self._notices.items():
            is_needed = not is_done and rank in (self._missing(started) or self.others)
            # What a torn sender left unsent is read from arrays that its caller has taken back.
            if is_needed or notice.startswith(_TORN):
                raise self._lost(rank, f"it stopped with {notice[1:].decode(errors='replace')!r}")
        if is_done:
            del self._unfinished[id(started)]
        return is_done

    def _missing(self, started: _Started) -> Sequence[int]:
        ranks = [rank for messages in started.messages for rank, _ in messages]
        with suppress(MPI.Exception):
            pairs = zip(ranks, started.requests, strict=False)
            return [rank for rank, request in pairs if not request.Get_status()]
        return ranks

    def _read_notices(self) -> None:
        while self._world.Iprobe(MPI.ANY_SOURCE, _NOTICE):
            status = MPI.Status()
            self._world.Probe(MPI.ANY_SOURCE, _NOTICE, status)
            notice = self._notices[status.source] = bytearray(status.count)
            self._world.Recv(notice, status.source, _NOTICE)


@atexit.register
def _abort_if_stuck() -> None:
    """MPI's own exit waits for every rank, for ever and in silence. After a crash, end the job."""
    timed_out = any(isinstance(error, WaitTimeoutError) for error, _ in _ABANDONED)
    if not MPI.Is_finalized() and (timed_out or hasattr(sys, "last_value")):
        sys.stdout.flush()
        time.sleep(_LAST_WORDS_SECONDS)  # the others are printing their own errors
        run.set_abort_status(1)
