"""Server 0's extra duties: the requests in which one worker waits for what others do."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvstore.errors import InvalidArgumentError, PeerLostError
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages
from kvstore_server.roster import ranks_in_words
from kvstore_server.session import Session
from kvstore_server.task import Task

if TYPE_CHECKING:
    from kvstore_server.job import Job

# What a request is waiting for, and the ranks that could bring it about; None once it is answered.
Wait = tuple[str, list[int]] | None


class Coordinator:
    def __init__(self, job: "Job") -> None:
        self.lost: PeerLostError | None = None  # a death that leaves only published values usable
        self._job = job
        self._waiting: dict[Task, Wait] = {}
        self._told: dict[Session, int] = {}  # how much of the log each worker has been sent
        self._steps: dict[int, int] = {}  # each rank's latest committed step
        self._attempts: dict[int, Callable[[Task], Wait]] = {
            pb.LOOKUP: self._look_up,
            pb.BARRIER: self._barrier,
            pb.SEND: self._pass_message,
            pb.RECEIVE: self._pass_message,
            pb.WATCH: self._watch,
            pb.COMMIT: self._commit,
            pb.ENTER: self._enter,
        }

    def handles(self, kind: int) -> bool:
        return kind in self._attempts

    def handle(self, task: Task) -> None:
        if task.kind == pb.WATCH:
            for earlier in self._find(pb.WATCH, task.session.rank):
                self._answer(earlier, version=self._job.version)
        self._waiting[task] = None
        self._attempt(task)
        if task.kind == pb.COMMIT and task not in self._waiting:
            self.reconsider()

    def reconsider(self) -> None:
        """Something has changed that requests may be waiting for."""
        count = None
        while self._waiting and count != len(self._waiting):
            count = len(self._waiting)
            for task in list(self._waiting):
                if task in self._waiting:
                    self._attempt(task)

    def waits(self, rank: int | None) -> list[str]:
        found = []
        for task in list(self._waiting):
            if rank in (None, task.session.rank) and task in self._waiting:
                self._attempt(task)
                if wait := self._waiting.get(task):
                    found.append(f"{wait[0]} waits for {ranks_in_words(wait[1])}")
        return list(dict.fromkeys(found))

    def forget(self, session: Session) -> None:
        self._told.pop(session, None)
        self._waiting = {t: wait for t, wait in self._waiting.items() if t.session is not session}

    def announce(self, event: int, rank: int, worker: int, step: int = 0) -> None:
        """Put a change of membership in the log, and have the workers carry it to other servers."""
        self._job.append(pb.LogEntry(event=event, rank=rank, worker=worker, step=step))  # type: ignore[arg-type]
        for session in self._job.roster.sessions.values():
            if entries := self._news_for(session):
                session.tell(log=entries)

    def _attempt(self, task: Task) -> None:
        wait = self._attempts[task.kind](task)
        if wait is None or task not in self._waiting:
            return
        self._waiting[task] = wait
        what, ranks = wait
        closed = sorted(self._job.roster.closed.intersection(ranks))
        if self.lost is not None:
            self._refuse(task, self.lost)
        elif not ranks:
            self._refuse(task, PeerLostError(f"{what} waits for another worker, but none is left"))
        elif closed and (task.kind != pb.WATCH or closed == ranks):
            who = ranks_in_words(closed)
            self._refuse(task, PeerLostError(f"{what} waits for {who}, which has closed its store"))

    def _answer(self, task: Task, **fields: object) -> None:
        del self._waiting[task]
        task.session.answer(task, **fields)  # type: ignore[arg-type]

    def _refuse(self, task: Task, error: Exception) -> None:
        del self._waiting[task]
        task.session.refuse(task, error)

    def _find(self, kind: int, rank: int | None = None) -> list[Task]:
        return [t for t in self._waiting if t.kind == kind and rank in (None, t.session.rank)]

    def _look_up(self, task: Task) -> Wait:
        job, header = self._job, task.header
        names = list(map(messages.read_key_name, header.keys))
        missing = [name for name in names if not job.shard.is_open(name)]
        leader = job.roster.leader
        if header.wait and leader is not None and leader != task.session.rank:
            if missing:
                return f"init of key {missing[0]!r}", [leader]
            if header.generation > job.updates.generation:
                return "set_optimizer", [leader]
        found = job.shard.describe([name for name in names if job.shard.is_open(name)])
        self._answer(task, keys=found, state=job.state(task.session))
        return None

    def _barrier(self, task: Task) -> Wait:
        arrived, members = self._find(pb.BARRIER), self._job.roster.members
        if missing := sorted(members.keys() - {each.session.rank for each in arrived}):
            return "a barrier", missing
        for each in arrived:
            state = self._job.state(each.session)
            state.members.extend(sorted(members))
            self._answer(each, state=state)
        return None

    def _pass_message(self, task: Task) -> Wait:
        rank, peer = task.session.rank, task.header.peer
        counterpart = pb.SEND if task.kind == pb.RECEIVE else pb.RECEIVE
        for other in self._find(counterpart, peer):
            if other.header.peer == rank:
                sender, receiver = (task, other) if task.kind == pb.SEND else (other, task)
                receiver.reply_buffer = buffer = sender.buffer
                self._answer(receiver, payload=[buffer.memory] if buffer else [])
                self._answer(sender)
                return None
        return "a checkpoint", [peer] if peer in self._job.roster.members else []

    def _watch(self, task: Task) -> Wait:
        if self._job.version > task.header.step:
            self._answer(task, version=self._job.version)
            return None
        others = sorted(self._job.roster.members.keys() - {task.session.rank})
        return f"a version above {task.header.step}", others

    def _commit(self, task: Task) -> Wait:
        job, header, session = self._job, task.header, task.session
        if self.lost is not None and (header.writes or job.shard.table.optimizer is not None):
            job.fail_one(session, self.lost)
            del self._waiting[task]
            return None
        if behind := self._too_far_behind(task):
            return f"step {header.step}, with staleness={job.settings.staleness},", behind
        if header.writes:  # a later step may have overtaken this one, by its priority
            self._steps[session.rank] = max(header.step, self._steps.get(session.rank, 0))
        job.order.trim(header.relayed)
        version = job.version + header.writes
        job.append(
            pb.LogEntry(
                rank=session.rank,
                worker=session.worker,
                transaction=header.transaction,
                step=header.step,
                writes=header.writes,
            )
        )
        if task in self._waiting:
            self._answer(task, version=version, log=self._news_for(session))
        return None

    def _too_far_behind(self, task: Task) -> list[int]:
        settings, header, roster = self._job.settings, task.header, self._job.roster
        if not settings.HasField("staleness"):
            return []
        # A push one step ahead is let through even at 0, or nobody could go first.
        oldest = header.step - max(settings.staleness, header.writes)
        others = roster.members.keys() - roster.closed - {task.session.rank}
        return sorted(
            rank for rank in others if self._steps.get(rank, self._job.first_step) < oldest
        )

    def _enter(self, task: Task) -> Wait:
        job, session = self._job, task.session
        if not job.is_ordered:
            self._refuse(task, InvalidArgumentError("this job has no log to enter"))
            return None
        state = job.state(session)
        state.step = job.first_step
        if session.rank not in job.roster.members:
            state.step = max(self._steps.values(), default=job.first_step)
            self._steps[session.rank] = state.step
            job.roster.members[session.rank] = None
            self.announce(pb.LogEntry.ENTERED, session.rank, session.worker, state.step + 1)
        self._answer(task, state=state, log=self._news_for(session))
        return None

    def _news_for(self, session: Session) -> list[pb.LogEntry]:
        order = self._job.order
        entries = order.since(self._told.get(session, 0))
        self._told[session] = order.position
        return entries
