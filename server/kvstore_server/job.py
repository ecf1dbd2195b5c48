"""One run of one job on this server: it routes each request, and decides what a departure means."""

import logging
from collections import deque
from collections.abc import Callable, Iterable

from kvstore.errors import (
    InvalidArgumentError,
    KVStoreError,
    PeerLostError,
    ProtocolError,
)
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages
from kvstore.wire.buffers import Pool
from kvstore_server.coordinator import Coordinator
from kvstore_server.history import History, Keeper
from kvstore_server.order import Order
from kvstore_server.roster import Roster, ranks_in_words
from kvstore_server.rounds import Round, Rounds
from kvstore_server.session import Session
from kvstore_server.shard import Budget, Shard
from kvstore_server.task import DENSE_READS, Task
from kvstore_server.updates import Updates

log = logging.getLogger("kvstore.server")

_READS = DENSE_READS | {pb.PULL_ROWS}
_AFTER_OWN_PUSHES = frozenset({pb.CONFIGURE, pb.CHECKPOINT, pb.FLUSH})
_QUEUED = _READS | _AFTER_OWN_PUSHES | {pb.PUSH, pb.PUSH_ROWS}


class Job:
    def __init__(
        self,
        settings: pb.JoinRequest,
        run: int,
        budget: Budget,
        pool: Pool,
        keeper: Keeper | None,
        on_departure: Callable[[Session], None],
    ) -> None:
        self.settings = settings
        self.name = settings.job
        self.run = run
        self.is_elastic = settings.min_workers > 0
        self.is_ordered = self.is_elastic or settings.asynchronous
        self.roster = Roster(settings.num_workers)
        self.shard = Shard(settings.server_index, len(settings.servers) or 1, budget)
        # An asynchronous job is one whose requests all stand in the queue of a single member.
        self.rounds: Rounds[Task] = Rounds([0] if settings.asynchronous else self.roster.members)
        self.order: Order[Task] = Order()
        self.updates = Updates(self.shard, pool, settings.mean, not self.is_ordered, self._offer)
        self.coordinator = Coordinator(self) if settings.server_index == 0 else None
        self.first_optimizer: pb.Optimizer | None = None  # of this generation
        self.failure: KVStoreError | None = None
        self.history = History(self, keeper)
        self.first_step = self.step = self.last_step = 0
        self.version = self.applied_version = 0  # the log may be known further than it is applied
        self.is_halted = False  # saved for the last time, so it must do no more
        self._counts_rounds = keeper is not None
        self._on_departure = on_departure
        self._first_steps: dict[int, int] = {}  # of ranks that entered late
        self._events: deque[Round[Task] | Task] = deque()
        self._is_working = False
        self._may_stall = False  # some worker has filled its window
        self._handlers: dict[int, Callable[[Task], dict[str, object] | None]] = {
            pb.PING: lambda task: None,
            pb.WRITE: self._write,
            pb.LOOKUP: self._look_up,
            pb.CREATE: self._create,
            pb.DISCARD: lambda task: self.shard.discard(task.session),
            pb.OPEN: self._open,
            pb.SET_COUNTS: lambda task: self.shard.set_counts(task.header.keys),
            pb.LOG: self._learn,
            pb.NORMS: self._take_totals,
            pb.RESTORE: self.history.restore,
            pb.INQUIRE: lambda task: {"waits": self.waits(task.session.rank)},
        }

    @property
    def has_unanswered_changes(self) -> bool:
        """Whether a push that its worker would send again has already had some effect."""
        is_applied = any(isinstance(event, Task) and event.is_push for event in self._events)
        is_begun = any(t.is_push and t.unserved < len(t.bundle.parts) for t in self.rounds.queued())
        is_committed = self.is_ordered and not self.rounds.is_idle
        return is_applied or is_begun or is_committed or bool(self.updates.open_offers())

    def handle(self, task: Task) -> None:
        kind, session = task.kind, task.session
        self._may_stall |= session.wants_stall_notice
        if self.is_halted:
            pass
        elif kind == pb.GOODBYE:
            self._say_goodbye(task)
        elif self.failure is not None:
            session.refuse(task, self.failure)
        elif kind in _QUEUED:
            if self.is_ordered and task.header.transaction:
                self.order.hold(session.worker, task.header.transaction, task)
            elif self.is_ordered and task.is_push:
                raise ProtocolError("in this job a push must be part of a transaction")
            else:
                self._enqueue(task)
                self._work()
        elif self.coordinator is not None and self.coordinator.handles(kind):
            self.coordinator.handle(task)
        elif kind in self._handlers:
            self._answer_with(self._handlers[kind], task)
        else:
            raise ProtocolError(f"this server takes no request of kind {kind}")

    def append(self, entry: pb.LogEntry) -> None:
        """Server 0: add to the log, and act on it."""
        self.version += entry.writes
        self.order.append(entry, relay=len(self.settings.servers) > 1)
        self._work()

    def state(self, session: Session) -> pb.JobState:
        return pb.JobState(
            is_leader=session.rank == self.roster.leader,
            step=self.step,
            version=self.version,
            generation=self.updates.generation,
            optimizer=self.first_optimizer,
            server_bytes=self.shard.server_bytes,
        )

    def waits(self, rank: int | None = None) -> list[str]:
        """Who is being waited for, in words; with `rank`, by that worker."""
        missing: dict[tuple[int, ...], set[int]] = {}
        for parts, ranks in self.rounds.waits(0 if self.settings.asynchronous else rank):
            missing.setdefault(tuple(ranks), set()).update(parts)
        found = [
            f"{self.shard.name_of(frozenset(parts))} waits for "
            + (ranks_in_words(ranks) if ranks else "its norm")
            for ranks, parts in missing.items()
        ]
        return found[:16] + (self.coordinator.waits(rank)[:16] if self.coordinator else [])

    def arrive(self, session: Session, process: int) -> None:
        self.roster.sessions[session.rank] = session
        self.roster.processes[session.rank] = process
        if self.failure is not None:
            session.tell(error=messages.error_message(self.failure))
        elif offers := self.updates.open_offers():
            session.tell(norms=offers)

    def depart(self, session: Session, cause: str | None, leaving: bool = False) -> None:
        """End a session: by choice if there is no `cause`, or else as a death."""
        rank = session.rank
        if self.roster.sessions.get(rank) is not session:
            return
        del self.roster.sessions[rank]
        session.is_over = True
        if self.coordinator is not None:
            self.coordinator.forget(session)
        if self.failure is None:
            if cause is not None:
                log.warning("job %r: rank %d %s", self.name, rank, cause)
                self._lose(session, PeerLostError(f"rank {rank} {cause}"))
            elif leaving or self.is_elastic:
                self.dismiss(rank, session.worker)
            else:
                self.roster.closed.add(rank)
                self._check_closed()
        if self.coordinator is not None and self.failure is None:
            self.coordinator.reconsider()
        self._on_departure(session)

    def dismiss(self, rank: int, worker: int) -> None:
        """Go on without a rank. Where there is a log, server 0 decides when for all servers."""
        if not self.is_ordered:
            del self.roster.members[rank]
            self._events += self.rounds.leave(rank)
            self._work()
        elif self.coordinator is not None and rank in self.roster.members:
            del self.roster.members[rank]
            self.coordinator.announce(pb.LogEntry.LEFT, rank, worker)

    def fail(self, error: KVStoreError) -> None:
        if self.failure is None:
            self.failure = error
            self._events.clear()
            for session in self.roster.sessions.values():
                self.fail_one(session, error)

    def release(self) -> None:
        """Free the job's memory now; reference cycles would hold it until a collection."""
        self.failure = self.failure or PeerLostError("the job is over")
        self.shard.release()
        self.updates.release()
        self.rounds, self.order = Rounds([]), Order()

    def fail_one(self, session: Session, error: KVStoreError) -> None:
        session.tell(error=messages.error_message(error))

    def _lose(self, session: Session, error: PeerLostError) -> None:
        if not self.is_ordered:
            self.fail(error)
        elif self.coordinator is None:
            pass  # server 0 will see it too, and say so in the log
        elif not self.is_elastic:
            self.coordinator.lost = self.coordinator.lost or error
            self.coordinator.announce(pb.LogEntry.LEFT, session.rank, session.worker)
        elif len(self.roster.members.keys() - {session.rank}) < self.settings.min_workers:
            minimum = self.settings.min_workers
            self.fail(PeerLostError(f"{error}, which leaves fewer than min_workers={minimum}"))
        else:
            self.dismiss(session.rank, session.worker)

    def _say_goodbye(self, task: Task) -> None:
        header, session = task.header, task.session
        cause = (
            f"stopped: {messages.read_error(header.error)}" if header.HasField("error") else None
        )
        if header.error.code == pb.Error.ROLLED_BACK:
            self.fail(messages.read_error(header.error))
        session.has_closed = cause is None
        if not self.settings.asynchronous:  # this server may have had no share in the last steps
            self.last_step = max(self.last_step, header.step)
        session.answer(task)
        self.depart(session, cause, header.leaving)

    def _check_closed(self) -> None:
        if self.is_ordered or self.failure is not None:
            return
        for parts, missing in self.rounds.waits():
            if closed := sorted(self.roster.closed.intersection(missing)):
                error = PeerLostError(
                    f"{ranks_in_words(closed)} closed its store without pushing "
                    f"{self.shard.name_of(parts)}, which others have pushed; a worker with "
                    "fewer batches should call leave()"
                )
                log.warning("job %r: %s", self.name, error)
                self.fail(error)
                return

    def _enqueue(self, task: Task) -> None:
        session = task.session
        task.rank = 0 if self.settings.asynchronous else session.rank
        task.first_step = self._first_steps.get(task.rank, 0)
        session.waiting += 1
        if task.is_push:
            session.step = task.step
            self._events += self.rounds.push(task.bundle.parts, task)
        else:
            parts = None if task.kind in _AFTER_OWN_PUSHES else task.bundle.parts
            self._events += self.rounds.pull(parts, task)

    def _work(self) -> None:
        """Handle events, and release the log, until nothing more can be done."""
        if self._is_working:
            return
        self._is_working, events = True, self._events
        try:
            while self.failure is None and not self.is_halted:
                if not events:
                    if self.is_ordered and self._release():
                        continue
                    break
                event = events.popleft()
                if isinstance(event, Task):
                    self._serve(event)
                elif self._may_apply(event):
                    self._finish(self.updates.apply(event))
        except Exception as error:  # from a user's optimizer, say; the round is half done
            log.exception("job %r failed", self.name)
            self.fail(messages.read_error(messages.error_message(error)))
        finally:
            self._is_working = False
        if self.roster.closed:
            self._check_closed()
        if self._may_stall and not self.rounds.is_idle:
            self._notice_stall()

    def _may_apply(self, due: Round[Task]) -> bool:
        if self.settings.asynchronous:
            return True
        if (step := due.pushes[0].step) > self.step:
            if self.history.before_new_step is not None:
                self.history.before_new_step()
                return False
            self.step = step
        minimum = self.settings.min_workers
        if len(due.pushes) < minimum:
            name = self.shard.name_of(due.parts)
            self.fail(PeerLostError(f"{name}: fewer than min_workers={minimum} are left to push"))
        return self.failure is None

    def _finish(self, applied: Iterable[Round[Task]]) -> None:
        for each in applied:
            if self._counts_rounds:
                self.shard.rounds_applied.update(each.parts)
            self._events += self.rounds.finish(each)

    def _release(self) -> bool:
        # Each asynchronous transaction is done before the next, even if it waits for norms.
        if self.settings.asynchronous and not self.rounds.is_idle:
            return False
        released = self.order.release()
        if released is None:
            return False
        entry, tasks = released
        self.applied_version += entry.writes
        if self.settings.asynchronous:  # membership does not matter to its rounds
            self.step = max(self.step, entry.step * entry.writes)
        elif entry.event == pb.LogEntry.ENTERED:
            self._first_steps[entry.rank] = entry.step
            self.rounds.enter(entry.rank, entry.step)
        elif entry.event == pb.LogEntry.LEFT:
            self._events += self.rounds.leave(entry.rank)
        for task in tasks:
            self._enqueue(task)
        return True

    def _serve(self, task: Task) -> None:
        session, kind = task.session, task.kind
        session.waiting -= 1
        if kind == pb.CONFIGURE:
            self._answer_with(self._configure, task)
        elif kind == pb.CHECKPOINT:
            self._answer_with(self.history.mark, task)
        elif kind not in _READS:
            task.drop_payload()
            session.answer(task)
        elif not session.is_over:
            try:
                payload = self.updates.read(task)
            except KVStoreError as error:
                session.refuse(task, error)
            else:
                session.bytes_out += task.reply_size
                session.answer(task, payload)

    def _notice_stall(self) -> None:
        sessions = self.roster.sessions.values()
        if len(sessions) >= len(self.roster.members) and all([each.waiting for each in sessions]):
            for session in sessions:
                if session.wants_stall_notice:
                    session.wants_stall_notice = False
                    session.tell(stalled=True)

    def _offer(self, share: pb.Norms) -> None:
        for session in self.roster.sessions.values():
            session.tell(norms=[share])

    def _answer_with(self, handler: Callable[[Task], dict[str, object] | None], task: Task) -> None:
        try:
            fields = handler(task)
        except ProtocolError:
            raise
        except (KVStoreError, MemoryError) as error:
            task.session.refuse(task, error)
        else:
            task.session.answer(task, **(fields or {}))  # type: ignore[arg-type]

    def _write(self, task: Task) -> None:
        self.history.is_amid_change = True
        self.updates.write(task)

    def _look_up(self, task: Task) -> dict[str, object]:
        names = filter(self.shard.is_open, map(messages.read_key_name, task.header.keys))
        return {"keys": self.shard.describe(list(names)), "state": self.state(task.session)}

    def _create(self, task: Task) -> dict[str, object]:
        header = task.header
        if header.dry_run:
            return {"planned_bytes": self.shard.plan(header.keys, header.planned_bytes)}
        return {"keys": self.shard.create(header.keys, task.session)}

    def _open(self, task: Task) -> None:
        self.shard.open(task.session)
        if self.coordinator is not None:
            self.coordinator.reconsider()

    def _configure(self, task: Task) -> None:
        header, optimizer = task.header, None
        if header.HasField("optimizer"):
            try:
                optimizer = messages.read_optimizer(header.optimizer).build()
            except InvalidArgumentError as error:
                hint = "a server loads your own optimizers with --optimizer-module"
                raise InvalidArgumentError(f"on the server: {error}; {hint}") from None
        is_new = header.generation != self.updates.generation
        self.shard.configure(optimizer, not is_new, header.dry_run)
        if is_new and not header.dry_run:
            self.updates.generation, self.updates.learning_rate = header.generation, None
            self.first_optimizer = header.optimizer if optimizer else None
            if self.coordinator is not None:
                self.coordinator.reconsider()

    def _learn(self, task: Task) -> None:
        if self.coordinator is not None:
            raise ProtocolError("server 0 writes the log, and takes none")
        for entry in task.header.log:
            self.version += entry.writes and entry.position > self.order.position
            self.order.learn(entry)
        self._work()

    def _take_totals(self, task: Task) -> None:
        self._finish(self.updates.take_totals(task.header.norms))
        self._work()
