"""One worker's stay in a job: a counted stream of frames each way, which outlives any one lane."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kvstore.errors import KVStoreError, LimitError, ProtocolError
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.buffers import Pool, SharedMemory
from kvstore.wire.lanes import Lane, LaneCut
from kvstore.wire.messages import error_message
from kvstore_server.loop import Loop
from kvstore_server.task import Task

if TYPE_CHECKING:
    from kvstore_server.job import Job

log = logging.getLogger("kvstore.server")

_CHANGES_NOTHING = frozenset(
    {
        pb.PING,
        pb.PULL,
        pb.PULL_ROWS,
        pb.LOOKUP,
        pb.WATCH,
        pb.INQUIRE,
        pb.NORMS,
        pb.CHECKPOINT,
        pb.FLUSH,
    }
)


class Session:
    def __init__(
        self, digest: bytes, rank: int, worker: int, job: "Job", loop: Loop, pool: Pool
    ) -> None:
        self.digest = digest
        self.rank = rank
        self.worker = worker
        self.job = job
        self.peer = ""
        self.lane: Lane | None = None
        self.shared: SharedMemory | None = None
        self.lifeline: object = None  # stands for the open Join call
        self.is_over = False
        self.has_had_lane = False
        self.has_closed = False  # by its own choice, and it may not have the reply yet
        self.is_cut_off = False  # its Join call has ended, and it may yet resume
        self.is_revived = False  # known from a checkpoint, and not heard from since
        self.step = 0
        self.waiting = 0  # requests that are queued in rounds
        self.wants_stall_notice = False
        self.changes = 0  # replies to requests that changed the job
        self.cost = 0  # of requests whose replies are not yet acknowledged
        self.bytes_in = self.bytes_out = 0
        self._loop = loop
        self._pool = pool
        self._received = 0
        self._acknowledged = 0
        self._kept: deque[tuple[bytes, Sequence[memoryview], Task | None]] = deque()
        self._arriving: Task | None = None
        self._watches_writes = False

    def attach(self, lane: Lane, acknowledged: int, shared: SharedMemory | None) -> None:
        """Go on over a new lane, from where the worker says it got to."""
        self.detach()
        self._acknowledge(acknowledged)
        self.lane, self.shared, self._watches_writes = lane, shared, False
        self.has_had_lane = True
        self._loop.watch(lane, self)
        lane.send(pb.Reply(attached=True, acknowledged=self._received).SerializeToString())
        for header, payload, _ in self._kept:
            lane.send(header, payload)
        self._loop.unflushed[self] = None

    def detach(self) -> None:
        if self.lane is not None:
            self._loop.forget(self.lane)
            self.lane.close()
        self.lane = self.shared = self._arriving = None

    def discard(self) -> None:
        """Let go of everything; the worker will not be back."""
        self.is_over = True
        self.detach()
        self._kept.clear()

    def receive(self) -> None:
        if self.lane is None:
            return
        try:
            self.lane.receive(self)
        except LaneCut:
            self.detach()
        except Exception as error:
            # What follows in the stream cannot be trusted, but other jobs are unharmed.
            if not isinstance(error, KVStoreError):
                log.exception("job %r: a request of rank %d failed", self.job.name, self.rank)
            self.tell(error=error_message(error))
            self.job.depart(self, cause=f"sent a request that the server refused ({error})")
            self.flush()
            self._stop_reading()

    def flush(self) -> None:
        lane = self.lane
        if lane is None:
            return
        try:
            lane.flush()
        except LaneCut:
            self.detach()
            return
        if lane.is_backed_up != self._watches_writes:
            self._watches_writes = lane.is_backed_up
            self._loop.watch_writes(lane, lane.is_backed_up)

    def place(self, header: Any) -> Sequence[memoryview]:
        if header.acknowledged > self._acknowledged:
            self._acknowledge(header.acknowledged)
        shard = self.job.shard
        task = self._arriving = Task(header, self, shard)
        if self.cost and self.cost + task.cost > shard.in_flight_limit:
            raise LimitError(f"more than {shard.in_flight_limit:,} bytes are in flight")
        if not task.size or header.payload_offsets:
            return ()
        task.buffer = buffer = self._pool.take(task.size)
        task.source = buffer.address
        return (buffer.memory,)

    def accept(self, header: Any) -> None:
        task, self._arriving = self._arriving, None
        assert task is not None
        task.complete()
        self._received += 1
        self.cost += task.cost
        self.bytes_in += task.size
        self.wants_stall_notice = header.window_full
        if not self.is_over:
            self.job.handle(task)

    def answer(self, task: Task, payload: Sequence[memoryview] = (), **fields: Any) -> None:
        """Reply to a request. The payload must stay as it is for as long as the task lives."""
        reply = pb.Reply(**fields)
        reply.id = task.header.id
        if payload:
            reply.payload_size = sum(map(len, payload))
        if task.kind not in _CHANGES_NOTHING:
            reply.changed = True
            self.changes += 1
        self._send(reply, payload, task)

    def refuse(self, task: Task, error: BaseException) -> None:
        self.answer(task, error=error_message(error))

    def tell(self, **fields: Any) -> None:
        """Send news that answers no request."""
        self._send(pb.Reply(**fields), (), None)

    def _send(self, reply: pb.Reply, payload: Sequence[memoryview], task: Task | None) -> None:
        if self.is_over:
            return
        header = reply.SerializeToString()
        self._kept.append((header, payload, task))
        if self.lane is not None:
            self.lane.send(header, payload)
            self._loop.unflushed[self] = None

    def _acknowledge(self, count: int) -> None:
        if not 0 <= count - self._acknowledged <= len(self._kept):
            raise ProtocolError(f"{count} replies were acknowledged, which cannot be right")
        for _ in range(count - self._acknowledged):
            task = self._kept.popleft()[2]
            self.cost -= task.cost if task else 0
        self._acknowledged = count

    def _stop_reading(self) -> None:
        # gRPC still has to send the last reply, so the lane is closed a little later.
        if (lane := self.lane) is not None:
            self._loop.forget(lane)
            self._loop.later(1, lane.close)
        self.lane = self.shared = self._arriving = None
