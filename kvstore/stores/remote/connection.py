"""A worker's links to all of its job's servers, and the one loop that waits on them."""

import contextlib
import itertools
import logging
import math
import select
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from kvstore.errors import KVStoreError, PeerLostError, StoreClosedError, WaitTimeoutError
from kvstore.stores.remote.lifeline import Endpoint, Lifeline
from kvstore.stores.remote.link import FIRST_WINDOW, Link, Request
from kvstore.stores.remote.watchdog import Watchdog
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages
from kvstore.wire.buffers import SharedHeap
from kvstore.wire.lanes import Bell
from kvstore.wire.limits import REQUEST_COST

log = logging.getLogger("kvstore")

# How much silence makes a full window grow. A call that waits for other workers anyway has nothing
# to gain by it, unless they are waiting for it in turn, which the server usually points out.
_EAGER_SECONDS = 0.002
_PATIENT_SECONDS = 1.0
_RETRY_SECONDS = 0.02
_INQUIRY_SECONDS = 2.0


class Question(Request):
    """A request whose reply somebody waits for. A refusal is theirs to handle."""

    reply: Any = None

    def __init__(
        self, header: Any, payload: Sequence[memoryview] = (), into: memoryview | None = None
    ) -> None:
        super().__init__(header)
        self.payload, self.into = payload, into
        header.payload_size = sum(map(len, payload))
        self.cost = REQUEST_COST + max(header.payload_size, len(into or ()))

    def place(self, reply: Any) -> Sequence[memoryview]:
        if self.into is None:
            self.into = memoryview(bytearray(reply.payload_size))
        return (self.into,)

    def on_reply(self, reply: Any) -> None:
        self.reply = reply


class Connection:
    """Any error that `wait` raises is final: the links are closed, and it is raised ever after."""

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        request: pb.JoinRequest,
        transport: str,
        timeout: float,
        is_returning: bool = False,
    ) -> None:
        self.links: list[Link] = []
        self.error: BaseException | None = None
        self.heap = cache(SharedHeap)
        self.log_position = 0  # of the last entry that has been passed on to every server
        self.order = itertools.count()
        self._watchdog = Watchdog(timeout)
        self._bell = Bell()
        self._poller = select.poll()
        self._polled: list[object] = []
        self._polled_at = 0.0
        self._by_descriptor: dict[int, Link] = {}
        self._shares: dict[tuple[Any, ...], dict[int, pb.Norms]] = {}
        self._interruption: BaseException | None = None
        self._was_rung = False
        self._is_at_rest = True  # no frame is half sent or half accounted for
        try:
            for index, endpoint in enumerate(endpoints):
                own = pb.JoinRequest(server_index=index)
                own.MergeFrom(request)
                own.run = self.links[0].lifeline.welcome.run if index else 0
                lifeline = Lifeline(endpoint, own, timeout, self._bell.ring, is_returning)
                self.links.append(Link(index, lifeline, transport, self.heap, self._on_news))
                self.links[-1].connect()  # so that this server hears why, if the next refuses
        except BaseException as error:
            self.fail(error)
            raise
        self.wait(lambda: all(link.lane is not None for link in self.links))

    def ask(self, link: Link, kind: Any, **fields: Any) -> Any:
        """One request's reply. Raises its refusal."""
        return self.ask_all([(link, Question(pb.Request(kind=kind, **fields)))])[0]

    def ask_each(self, links: Iterable[Link], kind: Any, **fields: Any) -> list[Any]:
        return self.ask_all([(link, Question(pb.Request(kind=kind, **fields))) for link in links])

    def ask_all(self, questions: Sequence[tuple[Link, Question]]) -> list[Any]:
        self.pose(questions)
        return self.answers(questions)

    def pose(self, questions: Sequence[tuple[Link, Question]]) -> None:
        for link, question in questions:
            link.enqueue((float("inf"), next(self.order)), [question])

    def answers(self, questions: Sequence[tuple[Link, Question]]) -> list[Any]:
        self.wait(lambda: all(question.reply is not None for _, question in questions))
        for _, question in questions:
            if question.reply.HasField("error"):
                raise messages.read_error(question.reply.error)
        return [question.reply for _, question in questions]

    def relay(self, entries: Sequence[pb.LogEntry]) -> None:
        """Carry server 0's log to the other servers."""
        if entries:
            for link in self.links[1:]:
                link.send(Request(pb.Request(kind=pb.LOG, log=entries)))
            self.log_position = entries[-1].position

    def wake(self) -> None:
        self._bell.ring()

    def interrupt(self, reason: BaseException) -> None:
        """From any thread: make `wait` fail."""
        self._interruption = reason
        self._bell.ring()

    def wait(
        self, is_done: Callable[[], object], wakeable: bool = False, deadline: float = math.inf
    ) -> None:
        """Send and receive until `is_done`, `deadline`, or if `wakeable`, a call of `wake`."""
        if self.error is not None:
            raise self._again()
        try:
            self._is_at_rest = False
            self._wait(is_done, wakeable, deadline)
            self._is_at_rest = True
        except BaseException as error:
            self.fail(error)
            raise

    def catch_up(self) -> None:
        """Take in what has arrived, without waiting."""
        self.wait(lambda: False, deadline=0)

    @property
    def is_behind(self) -> bool:
        """Whether it has been a while since anything was taken in."""
        return time.monotonic() - self._polled_at > _EAGER_SECONDS

    def release_replies(self) -> None:
        """Servers keep their replies until acknowledged, and the next request may be a while."""
        for link in self.links:
            if link.unacknowledged_bytes > FIRST_WINDOW:
                link.send(Request(pb.Request(kind=pb.PING)))
                link.feed()

    def close(self, leaving: bool, step: int) -> None:
        try:
            if self.error is None:
                self.ask_each(self.links, pb.GOODBYE, leaving=leaving, step=step)
        except PeerLostError:
            # The job's failure is this worker's too only if it has cost this worker a push.
            unanswered = (request for link in self.links for request in link.unanswered.values())
            if any(request.header.kind in (pb.PUSH, pb.PUSH_ROWS) for request in unanswered):
                raise
        finally:
            self.error = self.error or StoreClosedError("this store is closed")
            self._disconnect()

    def fail(self, error: BaseException) -> None:
        """Drop out of the job, telling the servers why where that can be done at once."""
        if self.error is None:
            self.error = error
            if self._is_at_rest or isinstance(error, KVStoreError):
                self._say_why(error)
            self._disconnect()

    def forget(self) -> None:
        """In a forked child: close its copies of the sockets, so that they end with the parent."""
        for link in self.links:
            if link.kind != "grpc":
                link.cut()

    def _again(self) -> BaseException:
        if isinstance(self.error, KVStoreError):
            return self.error.with_traceback(None)
        return StoreClosedError(f"this store has left its job, after {self.error!r} in mid-call")

    def _say_why(self, error: BaseException) -> None:
        farewells = []
        for link in self.links:
            if link.lane is not None and link.lifeline.is_up:
                header = pb.Request(kind=pb.GOODBYE, id=2**63, error=messages.error_message(error))
                with contextlib.suppress(Exception):
                    link.lane.send(header.SerializeToString())
                    link.lane.flush()
                    farewells.append(link.kind)
        if "grpc" in farewells:
            time.sleep(0.05)  # its thread has yet to send it

    def _disconnect(self) -> None:
        for link in self.links:
            if link.shared is not None:
                link.shared.abandon()
            link.cut()
            link.lifeline.close()
        self._bell.close()

    def _wait(self, is_done: Callable[[], object], wakeable: bool, deadline: float) -> None:
        watchdog, quiet = self._watchdog, 0.0
        while True:
            pause = self._feed()
            if is_done():
                return
            if wakeable and self._was_rung:
                self._was_rung = False
                return
            now = time.monotonic()
            if now >= deadline:
                self._poll(0)
                self._feed()
                return
            if now >= watchdog.next_look and self._report_if_overdue(now):
                continue
            pause = min(pause, watchdog.next_look - now, deadline - now)
            if self._poll(pause):
                quiet = 0.0
                continue
            quiet += pause
            for link in self.links:
                if link.held_back and quiet >= self._patience(link):
                    link.widen()

    def _report_if_overdue(self, now: float) -> bool:
        waited = self._watchdog.look(now, filter(None, (link.holdup for link in self.links)))
        if waited is None:
            return False
        if waited >= self._watchdog.timeout:
            raise WaitTimeoutError(f"gave up after {self._watchdog.timeout:g} s: {self._inquire()}")
        log.warning("still waiting after %d s: %s", waited, self._inquire())
        return True

    def _feed(self) -> float:
        """Send what can be sent, and say how long to wait before doing anything unprompted."""
        if self._interruption is not None:
            self._is_at_rest = True
            self.fail(self._interruption)
            raise self._again()
        pause = float("inf")
        for link in self.links:
            if link.lane is None:
                if link.lifeline.error is not None:
                    raise link.lifeline.error
                if link.lifeline.is_up:
                    link.connect()
            link.feed()
            if link.lane is None:
                pause = min(pause, _RETRY_SECONDS)
            elif link.held_back:
                pause = min(pause, self._patience(link))
        return pause

    @staticmethod
    def _patience(link: Link) -> float:
        is_patient = link.held_back and link.held_back.awaits_others
        return _PATIENT_SECONDS if is_patient else _EAGER_SECONDS

    def _poll(self, seconds: float) -> bool:
        """Receive whatever comes within `seconds`. Returns whether any lane made progress."""
        state: list[object] = [
            (link.lane, link.lane and link.lane.is_backed_up) for link in self.links
        ]
        if state != self._polled:
            self._polled, self._poller, self._by_descriptor = state, select.poll(), {}
            self._poller.register(self._bell, select.POLLIN)
            for link in self.links:
                if link.lane is not None:
                    writes = select.POLLOUT if link.lane.is_backed_up else 0
                    self._poller.register(link.lane, select.POLLIN | writes)
                    self._by_descriptor[link.lane.fileno()] = link
        self._is_at_rest = True
        events = self._poller.poll(1000 * seconds)
        self._is_at_rest, self._polled_at = False, time.monotonic()
        for descriptor, event in events:
            polled = self._by_descriptor.get(descriptor)
            if polled is None:
                self._answer_bell()
            elif event != select.POLLOUT:
                polled.receive()
        return bool(events)

    def _answer_bell(self) -> None:
        self._bell.silence()
        self._was_rung = True
        for link in self.links:
            if link.lifeline.error is not None or link.server_has_restarted:
                self._drain(link)

    @staticmethod
    def _drain(link: Link) -> None:
        """The server is gone, but its last replies may say why, or bring this worker level."""
        poller = select.poll()
        if link.lane is not None:
            poller.register(link.lane, select.POLLIN)
        while link.lane is not None and poller.poll(0):
            link.receive()
        link.cut()

    def _inquire(self) -> str:
        """Ask the servers whom this worker is waiting for."""
        questions = {link: Question(pb.Request(kind=pb.INQUIRE)) for link in self.links}
        for link, question in questions.items():
            link.send(question)
        deadline = time.monotonic() + _INQUIRY_SECONDS
        while time.monotonic() < deadline and any(q.reply is None for q in questions.values()):
            self._poll(min(self._feed(), _RETRY_SECONDS))
        waits = [
            wait
            for link, question in questions.items()
            for wait in (question.reply.waits if question.reply else [f"{link.address} is silent"])
        ]
        return "; ".join(dict.fromkeys(waits)) or "the servers are busy"

    def _on_news(self, link: Link, news: Any) -> None:
        if news.HasField("error"):
            raise messages.read_error(news.error)
        if news.stalled:
            link.widen()
        self.relay(news.log)
        for share in news.norms:
            name = messages.read_key_name(share.key), share.generation, share.key.updates
            shares = self._shares.setdefault(name, {})
            shares[link.index] = share
            if len(shares) == share.shards:
                del self._shares[name]
                columns = zip(*(shares[index].sums for index in sorted(shares)), strict=True)
                total = pb.Norms(key=share.key, generation=share.generation, sums=map(sum, columns))
                for index in shares:
                    self.links[index].send(Request(pb.Request(kind=pb.NORMS, norms=[total])))
