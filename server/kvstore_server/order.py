"""One order of events for all of a job's servers. There is no I/O, thread or clock here.

An asynchronous or elastic job must not show half of a call, even if the call spans servers and its
worker dies. So a worker first leaves the call's requests with every server, and then commits it
at server 0, which adds it to the log. Workers carry the log to the other servers, and each releases
what it holds in log order. Whoever carries it, all servers do the same things in the same order.
"""

from collections import deque
from typing import Generic, TypeVar

from kvstore.errors import ProtocolError
from kvstore.wire import kvstore_pb2 as pb

T = TypeVar("T")


class Order(Generic[T]):
    def __init__(self) -> None:
        self.position = 0  # of the last entry known here
        self._unreleased: deque[pb.LogEntry] = deque()
        self._unrelayed: deque[pb.LogEntry] = deque()  # server 0: some server may lack these
        self._held: dict[int, dict[int, list[T]]] = {}  # by worker, then by transaction

    @property
    def is_idle(self) -> bool:
        return not self._unreleased and not any(self._held.values())

    def hold(self, worker: int, transaction: int, request: T) -> None:
        self._held.setdefault(worker, {}).setdefault(transaction, []).append(request)

    def append(self, entry: pb.LogEntry, relay: bool) -> None:
        """Server 0: add an entry to the log, and keep it for other servers if `relay`."""
        entry.position = self.position + 1
        self.learn(entry)
        if relay:
            self._unrelayed.append(entry)

    def since(self, position: int) -> list[pb.LogEntry]:
        """Server 0: the entries after `position` that some server may lack."""
        return [entry for entry in self._unrelayed if entry.position > position]

    def trim(self, relayed: int) -> None:
        while self._unrelayed and self._unrelayed[0].position <= relayed:
            self._unrelayed.popleft()

    def learn(self, entry: pb.LogEntry) -> None:
        """Take an entry that a worker has carried here. Many workers bring each one."""
        if entry.position > self.position + 1:
            raise ProtocolError(f"log entry {entry.position} came after {self.position}")
        if entry.position > self.position:
            self.position += 1
            self._unreleased.append(entry)

    def release(self) -> tuple[pb.LogEntry, list[T]] | None:
        """The next entry, with the requests that it commits."""
        if not self._unreleased:
            return None
        entry = self._unreleased.popleft()
        if entry.event == pb.LogEntry.LEFT:
            self._held.pop(entry.worker, None)  # whatever it had not committed never happened
        return entry, self._held.get(entry.worker, {}).pop(entry.transaction, [])
