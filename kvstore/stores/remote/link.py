"""A worker's session with one server: its queue of requests, its window, and its lane."""

import heapq
import logging
import math
import select
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from kvstore.errors import ProtocolError, RolledBackError, ServerError, WaitTimeoutError
from kvstore.stores.remote.dial import dial
from kvstore.stores.remote.lifeline import Lifeline
from kvstore.wire import messages
from kvstore.wire.buffers import Buffer, Pool, SharedHeap
from kvstore.wire.lanes import Lane, LaneCut
from kvstore.wire.limits import REQUEST_COST, in_flight_limit

log = logging.getLogger("kvstore")

# A few frames in flight stay in cache, and keep workers level so that replies overlap pushes.
FIRST_WINDOW = 6 << 20
# A reply within so many bare round trips met no queue, so only the window was holding the link up.
_UNQUEUED = 3
_SHARED_BUDGET = 16 << 20  # of dense parts; beyond it they go through the socket
_SHARED_ROW_BYTES = 256 << 20
_ATTACH_SECONDS = 5


class Request:
    """One frame, from when it is queued until it is answered."""

    cost = REQUEST_COST
    is_awaited = True  # whether a call is waiting for its reply
    awaits_others = False  # whether holding it back in the window delays nobody
    payload: Sequence[memoryview] = ()  # may be read again, if a lane is cut
    number = 0  # its place in the stream
    sent_at = 0.0

    def __init__(self, header: Any) -> None:
        self.header = header

    def prepare(self, link: "Link") -> None:
        """It is about to be sent: fill in its header and payload."""

    def on_sent(self) -> None:
        """It has left this process."""

    def place(self, reply: Any) -> Sequence[memoryview]:
        """Where the reply's payload goes."""
        return ()

    def on_reply(self, reply: Any) -> None:
        if reply.HasField("error"):
            raise messages.read_error(reply.error)


class Link:
    def __init__(
        self,
        index: int,
        lifeline: Lifeline,
        transport: str,
        heap: Callable[[], SharedHeap],
        on_news: Callable[["Link", Any], None],
    ) -> None:
        self.index = index
        self.lifeline = lifeline
        self.address = lifeline.endpoint.address
        self.lane: Lane | None = None
        self.kind = ""
        # What a restarted server may ask for again must be this worker's own copy.
        self.keeps_copies = lifeline.welcome.recoverable
        self.shared: SharedHeap | None = None
        self.window = FIRST_WINDOW
        self.held_back: Request | None = None  # the next request, if only the window stops it
        self.unanswered: dict[int, Request] = {}
        self.unacknowledged_bytes = 0  # of replies, which the server keeps until it hears from us
        self._limit, self._parts, self._bytes = in_flight_limit(0, 0), 0, 0
        self._kinds = ["shm", "tcp", "grpc"] if transport == "auto" else [transport]
        self._heap = heap
        self._on_news = on_news
        self._pool = Pool()
        self._shared_pool = Pool(lambda nbytes: heap().array(nbytes))
        self._queue: list[tuple[tuple[float, ...], deque[Request]]] = []
        self._unflushed: list[Request] = []
        self._in_flight = 0
        self._round_trip = math.inf  # the shortest yet
        self._next_id = 1
        self._sent = self._received = self._changes = 0
        self._instance = lifeline.welcome.server_instance
        self._attached: Any = None
        self._failing_since: float | None = None

    def expect(self, parts: int, nbytes: int) -> None:
        """The server holds this much more of the job."""
        self._parts, self._bytes = self._parts + parts, self._bytes + nbytes
        self._limit = in_flight_limit(self._parts, self._bytes)

    @property
    def limit(self) -> int:
        return self._limit

    @property
    def holdup(self) -> Request | None:
        """The oldest request that a call is waiting for, to be answered or to be sent."""
        awaited = (request for request in self.unanswered.values() if request.is_awaited)
        queued = (requests[0] for _, requests in self._queue)
        return next(chain(awaited, self._unflushed, queued), None)

    def take(self, nbytes: int, is_rows: bool = False) -> tuple[Buffer, bytes]:
        """Memory for a payload, with its offset if the server can reach it there."""
        budget = _SHARED_ROW_BYTES if is_rows else _SHARED_BUDGET
        if self.shared is None or self._shared_pool.lent_bytes + nbytes > budget:
            return self._pool.take(nbytes), b""
        buffer = self._shared_pool.take(nbytes)
        return buffer, self.shared.offset_of(buffer.address)

    def scratch(self, nbytes: int) -> Buffer:
        return self._pool.take(nbytes)

    def enqueue(self, urgency: tuple[float, ...], requests: Iterable[Request]) -> None:
        """The least `urgency` goes first. No two may be equal."""
        heapq.heappush(self._queue, (urgency, deque(requests)))

    def send(self, request: Request) -> None:
        """Send a request now, ahead of the queue and whatever the window."""
        header = request.header
        header.id, header.acknowledged = self._next_id, self._received
        self.unanswered[self._next_id] = request
        self._next_id += 1
        self._in_flight += request.cost
        self.unacknowledged_bytes = 0
        request.number, self._sent = self._sent, self._sent + 1
        request.sent_at = time.monotonic()
        self._unflushed.append(request)
        if self.lane is not None:
            self.lane.send(header.SerializeToString(), request.payload)

    def feed(self) -> None:
        """Send what the lane and the window have room for."""
        lane, queue = self.lane, self._queue
        self.held_back = None
        if lane is None:
            return
        try:
            while True:
                if self._unflushed:
                    lane.flush()
                    if lane.is_backed_up:
                        return
                    flushed, self._unflushed = self._unflushed, []
                    for request in flushed:
                        request.on_sent()
                    continue
                if not queue:
                    if not self._in_flight:
                        self.window = FIRST_WINDOW
                    return
                requests = queue[0][1]
                request = requests[0]
                # Room is left for the small requests that do not queue.
                if self._in_flight + request.cost > self._limit - FIRST_WINDOW and self._in_flight:
                    return
                if self._in_flight >= self.window:
                    self.held_back = request
                    return
                requests.popleft()
                if not requests:
                    heapq.heappop(queue)
                request.prepare(self)
                if self._in_flight + request.cost >= self.window:
                    request.header.window_full = True
                self.send(request)
        except LaneCut:
            self.cut()

    def widen(self) -> None:
        self.window = min(2 * self.window, self._limit)

    def receive(self) -> None:
        try:
            if self.lane is not None:
                self.lane.receive(self)
        except LaneCut:
            self.cut()

    def place(self, reply: Any) -> Sequence[memoryview]:
        if not reply.payload_size:
            return ()
        request = self.unanswered.get(reply.id)
        views = () if request is None else request.place(reply)
        if sum(map(len, views)) != reply.payload_size:
            raise ProtocolError(
                f"{self.address} sent {reply.payload_size} bytes that were not asked for"
            )
        return views

    def accept(self, reply: Any) -> None:
        if reply.id:
            self._received += 1
            self._changes += reply.changed
            self.unacknowledged_bytes += reply.payload_size
            request = self.unanswered.pop(reply.id)
            self._in_flight -= request.cost
            took = time.monotonic() - request.sent_at
            if took < self._round_trip:
                self._round_trip = took
            if self.held_back and took < _UNQUEUED * self._round_trip:
                self.window = min(self.window + request.cost, self._limit)
            request.on_reply(reply)
        elif reply.attached:
            self._attached = reply
            self._resend(reply.acknowledged)
        else:
            self._received += 1
            self._on_news(self, reply)

    def cut(self) -> None:
        if self.lane is not None:
            self.lane.close()
        self.lane = None

    @property
    def server_has_restarted(self) -> bool:
        return self.lifeline.welcome.server_instance != self._instance

    def connect(self) -> None:
        """Try once to open a lane and go on from where the last one ended."""
        self.cut()
        if self.server_has_restarted:
            self._start_over()
        failures = []
        for kind in self._kinds:
            try:
                self._attach(kind)
            except (OSError, LaneCut) as error:
                self.cut()
                failures.append(f"{kind}: {error}")
            else:
                break
        if self.lane is None:
            self._give_up_or_wait("; ".join(failures))
            return
        if self.lane.kind == "grpc" and failures and self.kind != "grpc":
            port = self.lifeline.welcome.lane_port
            log.warning(
                "cannot reach the TCP lane of %s on port %d (%s); using the slower gRPC lane",
                self.address,
                port,
                failures[-1],
            )
        self.kind, self._failing_since = self.lane.kind, None
        log.info("using the %s lane to %s", self.kind, self.address)
        if self.kind == "shm":  # requests in flight may refer to it, so no other lane will do
            self.shared, self._kinds = self._heap(), ["shm"]
        else:
            self._kinds = [kind for kind in self._kinds if kind != "shm"]

    def _attach(self, kind: str) -> None:
        self._attached = None
        self.lane = lane = dial(kind, self.lifeline, self._received, self._heap)
        poller = select.poll()
        poller.register(lane, select.POLLIN)
        start = time.monotonic()
        while self._attached is None:
            waited = time.monotonic() - start
            if poller.poll(50):
                lane.receive(self)
            elif not self.lifeline.is_up or (kind == "tcp" and waited > _ATTACH_SECONDS):
                raise OSError("no answer")
            elif waited > self.lifeline.answer_seconds:
                raise WaitTimeoutError(f"gave up after {waited:.0f} s: {self.address} is silent")

    def _resend(self, received: int) -> None:
        assert self.lane is not None
        lost = [request for request in self.unanswered.values() if request.number >= received]
        if len(lost) != self._sent - received:
            raise ProtocolError(f"{self.address} has lost requests that it had answered")
        for request in lost:
            self.lane.send(request.header.SerializeToString(), request.payload)
        self._unflushed = list(dict.fromkeys([*self._unflushed, *lost]))

    def _start_over(self) -> None:
        """Go on from a server's checkpoint, if that lacks only the unanswered requests."""
        welcome = self.lifeline.welcome
        if welcome.changes != self._changes:
            raise RolledBackError(f"the server at {self.address} has restarted from a checkpoint")
        log.warning("the server at %s is back, with nothing lost", self.address)
        self._instance, self._received, self._sent = (
            welcome.server_instance,
            0,
            len(self.unanswered),
        )
        for number, request in enumerate(self.unanswered.values()):
            request.number, request.header.acknowledged = number, 0

    def _give_up_or_wait(self, failures: str) -> None:
        now = time.monotonic()
        if not self.lifeline.is_up:
            self._failing_since = None  # the lifeline decides how long a server may be away
        elif self._failing_since is None:
            self._failing_since = now
        elif now - self._failing_since > _ATTACH_SECONDS:
            raise ServerError(f"cannot open a lane to the server at {self.address} ({failures})")
