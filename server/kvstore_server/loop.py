"""The one thread that owns every job: it polls lanes, and runs timers and others' calls."""

import contextlib
import heapq
import itertools
import logging
import select
import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from kvstore.wire.lanes import Bell, Lane

T = TypeVar("T")

log = logging.getLogger("kvstore.server")

_MOST_EVENTS = 32


class Endpoint(Protocol):
    def receive(self) -> None: ...

    def flush(self) -> None: ...


class Loop:
    def __init__(self) -> None:
        self.unflushed: dict[Endpoint, None] = {}
        self._poller = select.epoll()
        self._endpoints: dict[int, Endpoint] = {}
        self._bell = Bell()
        self._poller.register(self._bell, select.EPOLLIN)
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._is_running = True
        self._has_ended = False

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run `function` on the loop's thread. This alone may be called from other threads."""
        future: Future[T] = Future()
        self._calls.append((function, future))
        self._bell.ring()
        if self._has_ended:
            self.refuse_calls()
        return future

    def later(self, seconds: float, function: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), function))

    def watch(self, lane: Lane, endpoint: Endpoint) -> None:
        self._poller.register(lane, select.EPOLLIN)
        self._endpoints[lane.fileno()] = endpoint

    def watch_writes(self, lane: Lane, wanted: bool) -> None:
        self._poller.modify(lane, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def forget(self, lane: Lane) -> None:
        self._poller.unregister(lane)
        del self._endpoints[lane.fileno()]

    def stop(self) -> None:
        self._is_running = False

    def refuse_calls(self) -> None:
        """The loop has ended, so let no thread wait for it."""
        self._has_ended = True
        with contextlib.suppress(IndexError):
            while True:
                self._calls.popleft()[1].cancel()

    def run(self) -> None:
        while self._is_running:
            timeout = max(0, self._timers[0][0] - time.monotonic()) if self._timers else None
            for descriptor, events in self._poller.poll(timeout, _MOST_EVENTS):
                endpoint = self._endpoints.get(descriptor)
                if endpoint is None:  # the bell, or a lane that has just been closed
                    self._run_calls()
                else:
                    if events & select.EPOLLOUT:
                        self.unflushed[endpoint] = None
                    if events != select.EPOLLOUT:
                        endpoint.receive()
                self._flush()
            if self._timers and self._timers[0][0] <= time.monotonic():
                self._run_calls()  # a worker that came back while the loop was busy was in time
                try:
                    heapq.heappop(self._timers)[-1]()
                except Exception:
                    log.exception("a timer failed")
                self._flush()

    def _flush(self) -> None:
        while self.unflushed:
            self.unflushed.popitem()[0].flush()

    def ring_on_signals(self) -> None:
        """A signal may land on another thread, and its handler waits until this one wakes."""
        signal.set_wakeup_fd(self._bell.ringer(), warn_on_full_buffer=False)

    def _run_calls(self) -> None:
        self._bell.silence()
        while self._calls:
            function, future = self._calls.popleft()
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
