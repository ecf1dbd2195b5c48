"""All the jobs on a server: which run a worker joins, and when a worker or a run is over."""

import hashlib
import logging
import secrets
import time
from collections.abc import Callable
from functools import partial

from kvstore.errors import (
    InvalidArgumentError,
    LimitError,
    PeerLostError,
    RolledBackError,
    ServerError,
)
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.buffers import Pool, SharedMemory
from kvstore.wire.lanes import Lane
from kvstore.wire.limits import MAX_JOB_NAME_BYTES, MAX_WORKERS, RESUME_SECONDS, SESSION_BYTES
from kvstore_server.job import Job
from kvstore_server.loop import Loop
from kvstore_server.session import Session
from kvstore_server.shard import Budget
from kvstore_server.snapshots import Snapshots

log = logging.getLogger("kvstore.server")

MAX_JOBS = 1024
_SHARED_SETTINGS = ("num_workers", "asynchronous", "mean", "staleness", "min_workers", "servers")
_LATE_SECONDS = 10  # how long a quorum waits for the rest, and a failure waits to be heard
_EMPTY_SECONDS = 1800  # how long a job that everybody has closed waits for ranks that never came
_RESTARTED = "the server has restarted from a checkpoint"


class Jobs:
    """Only the loop's thread may call these methods."""

    def __init__(self, loop: Loop, budget: Budget, snapshots: Snapshots | None) -> None:
        self.jobs: list[Job] = []  # oldest first; one name can have several runs
        self.instance = secrets.randbits(63) + 1
        self.on_empty: Callable[[], None] | None = None
        self._loop = loop
        self._budget = budget
        self._snapshots = snapshots
        self._pool = Pool()
        self._sessions: dict[bytes, Session] = {}
        self._awaiting: set[int] = set()  # runs that are empty, and expect a rank any moment
        self._finished: dict[str, set[int]] = {}  # the processes of elastic jobs that ended well
        self._started = time.monotonic()

    @property
    def has_workers(self) -> bool:
        """Whether any is connected, may yet resume, or is about to come."""
        return bool(self._awaiting) or any(
            not (session.is_revived or (session.is_over and session.is_cut_off))
            for session in self._sessions.values()
        )

    def restore_all(self) -> None:
        """Bring back each job from its latest checkpoint, for workers that are waiting."""

        def new_job(saved: pb.Snapshot) -> Job:
            job = self._add(saved.settings, saved.run)
            for worker in saved.workers:
                session = self._admit(job, worker.digest, worker.rank, worker.worker, 0)
                session.changes, session.is_revived = worker.changes, True
                session.has_had_lane = True
            self._loop.later(_EMPTY_SECONDS, partial(self._expire_revived, job))
            return job

        if self._snapshots is not None:
            self._snapshots.revive_all(new_job)

    def join(self, request: pb.JoinRequest, peer: str, lifeline: object) -> pb.Welcome:
        secret = request.session or secrets.token_bytes(SESSION_BYTES)
        session = self._resume(request) if request.session else self._enter(request, secret)
        session.peer, session.lifeline, session.is_cut_off = peer, lifeline, False
        job = session.job
        if session.is_revived:
            session.is_revived = False
            self._loop.later(_LATE_SECONDS, partial(self._expire_revived, job))
        return pb.Welcome(
            session=secret,
            run=job.run,
            changes=session.changes,
            saved_steps=job.history.on_offer,
            server_instance=self.instance,
        )

    def lose_lifeline(self, secret: bytes, lifeline: object) -> None:
        if session := self._sessions.get(_digest(secret)):
            self._loop.later(RESUME_SECONDS, partial(self._expire, session, lifeline))
            if session.lifeline is lifeline:
                session.is_cut_off = True
                self._notice_if_empty()

    def attach(
        self, secret: bytes, acknowledged: int, lane: Lane, shared: SharedMemory | None
    ) -> None:
        try:
            self._sessions[_digest(secret)].attach(lane, acknowledged, shared)
        except (KeyError, ConnectionError):
            lane.close()

    def close(self) -> None:
        for session in self._sessions.values():
            session.discard()

    def status(self) -> pb.ServerStatus:
        return pb.ServerStatus(
            uptime_seconds=time.monotonic() - self._started,
            held_bytes=self._budget.held,
            max_bytes=self._budget.limit,
            jobs=map(_job_status, self.jobs),
        )

    def _resume(self, request: pb.JoinRequest) -> Session:
        session = self._sessions.get(_digest(request.session))
        if session is not None and (session.has_closed or not session.is_over):
            return session
        if request.server_instance == self.instance:
            raise PeerLostError(
                f"the server lost touch with rank {request.rank} of job {request.job!r}, "
                "and took it for dead"
            )
        if self._snapshots is not None:
            raise RolledBackError(_RESTARTED)
        raise ServerError("it has restarted, and has no --checkpoint-dir to restore the job from")

    def _enter(self, request: pb.JoinRequest, secret: bytes) -> Session:
        _check(request)
        if own := self._own_session(request):
            if not own.has_had_lane and request.run in (0, own.job.run):  # its Welcome was cut
                del self._sessions[own.digest]
                own.digest = _digest(secret)
                self._sessions[own.digest] = own
                return own
            if self._snapshots is not None:  # it may be here before its GOODBYE, which says so
                own.job.fail(RolledBackError("a server has restarted from a checkpoint"))
        self._refuse_if_too_late(request)
        self._clear_the_way(request)
        job = self._find_run(request)
        if job is None:
            if self._snapshots is not None and request.run in self._snapshots.lost_runs:
                raise RolledBackError(_RESTARTED)  # which server 0 does not know yet
            if len(self.jobs) >= MAX_JOBS:
                raise LimitError(f"a server holds at most {MAX_JOBS} jobs")
            job = self._add(request, request.run or secrets.randbits(63) + 1)
            if self._snapshots is not None:
                self._snapshots.adopt(job)
        session = self._admit(job, _digest(secret), request.rank, request.worker, request.process)
        log.info("job %r: rank %d of %d joined", job.name, request.rank, request.num_workers)
        if job.is_elastic and len(job.roster.sessions) == request.min_workers:
            self._loop.later(_LATE_SECONDS, partial(_go_on_without_absent, job))
        return session

    def _own_session(self, request: pb.JoinRequest) -> Session | None:
        """The session that this very worker already has in a run that has not failed."""
        for job in self.jobs:
            if job.name == request.job and job.failure is None:
                holder = job.roster.sessions.get(request.rank)
                if holder is not None and holder.worker == request.worker != 0:
                    return holder
        return None

    def _refuse_if_too_late(self, request: pb.JoinRequest) -> None:
        """A replacement must not begin its job anew, and perhaps overwrite the results."""
        processes = self._finished.get(request.job)
        if request.is_replacement and processes and request.process not in processes:
            raise PeerLostError(f"job {request.job!r} finished before rank {request.rank} was back")
        self._finished.pop(request.job, None)

    def _clear_the_way(self, request: pb.JoinRequest) -> None:
        """End what is left of earlier runs that this worker's coming shows to be over."""
        rank = request.rank
        for job in [job for job in self.jobs if job.name == request.job]:
            roster = job.roster
            if any(session.is_revived for session in roster.sessions.values()):
                job.fail(RolledBackError(_RESTARTED))
                self._expire_revived(job)
            elif holder := roster.sessions.get(rank):
                if holder.is_cut_off:
                    job.depart(holder, cause="died, and has been restarted")
                elif job.failure is None:
                    raise InvalidArgumentError(
                        f"job {job.name!r} already has a worker of rank {rank} ({holder.peer}); "
                        "give each worker its own rank, and each job on a server its own job="
                    )
            is_rerun = roster.processes.get(rank, request.process) != request.process
            is_spent = job.failure is not None and rank in roster.processes
            if not roster.sessions and (is_rerun or is_spent or _difference(job, request)):
                self._remove(job)

    def _find_run(self, request: pb.JoinRequest) -> Job | None:
        """The oldest run that is still open to this rank. Server 0's choice holds for the rest."""
        named = [job for job in self.jobs if job.name == request.job]
        for job in named:
            may_return = job.is_elastic and job.failure is None
            is_superseded = job.failure is not None and job is not named[-1]
            is_open = may_return or not (request.rank in job.roster.processes or is_superseded)
            if is_open and (difference := _difference(job, request)):
                if request.run in (0, job.run) or difference.startswith("server"):
                    raise InvalidArgumentError(f"job {job.name!r} has {difference}")
            elif request.run == job.run or (is_open and not request.run):
                return job
        return None

    def _add(self, settings: pb.JoinRequest, run: int) -> Job:
        job = Job(settings, run, self._budget, self._pool, self._snapshots, self._after_departure)
        self.jobs.append(job)
        return job

    def _admit(self, job: Job, digest: bytes, rank: int, worker: int, process: int) -> Session:
        session = self._sessions[digest] = Session(
            digest, rank, worker, job, self._loop, self._pool
        )
        job.arrive(session, process)
        return session

    def _expire(self, session: Session, lifeline: object) -> None:
        if session.lifeline is lifeline:
            session.job.depart(session, cause="died or stopped answering")
            session.discard()
            self._sessions.pop(session.digest, None)
            self._notice_if_empty()

    def _expire_revived(self, job: Job) -> None:
        for session in list(job.roster.sessions.values()):
            if session.is_revived:
                job.depart(session, cause="did not come back after the server's restart")

    def _after_departure(self, session: Session) -> None:
        job = session.job
        log.info("job %r: rank %d has gone", job.name, session.rank)
        if session.is_revived:
            self._sessions.pop(session.digest, None)
        if job.roster.sessions:
            return
        if self._snapshots is not None and not (job.is_halted or session.is_revived):
            self._snapshots.save_ended(job, session.has_closed)
        if job.is_elastic and job.failure is None and session.has_closed:
            self._finished[job.name] = set(job.roster.processes.values())
            if len(self._finished) > MAX_JOBS:
                del self._finished[next(iter(self._finished))]
        if not job.roster.expected:
            self._remove(job)
            return
        delay = _LATE_SECONDS if job.failure or job.is_elastic else _EMPTY_SECONDS
        self._loop.later(delay, partial(self._remove_if_empty, job.run))
        self._awaiting.add(job.run)
        self._loop.later(_LATE_SECONDS, partial(self._stop_awaiting, job.run))

    def _stop_awaiting(self, run: int) -> None:
        self._awaiting.discard(run)
        self._notice_if_empty()

    def _notice_if_empty(self) -> None:
        if self.on_empty is not None and not self.has_workers:
            self.on_empty()

    def _remove_if_empty(self, run: int) -> None:
        for job in list(self.jobs):
            if job.run == run and not job.roster.sessions:
                self._remove(job)

    def _remove(self, job: Job) -> None:
        if job in self.jobs:
            self.jobs.remove(job)
            self._awaiting.discard(job.run)
            job.release()


def _digest(secret: bytes) -> bytes:
    """Sessions are known by this, so that a checkpoint holds no secret."""
    return hashlib.sha256(secret).digest()


def _check(request: pb.JoinRequest) -> None:
    if len(request.job.encode()) > MAX_JOB_NAME_BYTES:
        raise LimitError(f"a job's name may have at most {MAX_JOB_NAME_BYTES} bytes")
    if request.num_workers > MAX_WORKERS:
        raise LimitError(f"num_workers is {request.num_workers}; the limit is {MAX_WORKERS}")
    if request.rank >= request.num_workers or request.min_workers > request.num_workers:
        raise InvalidArgumentError(
            f"rank {request.rank} and min_workers {request.min_workers} do not fit "
            f"num_workers {request.num_workers}"
        )
    if request.server_index >= (len(request.servers) or 1):
        raise InvalidArgumentError("server_index is outside the list of servers")


def _difference(job: Job, request: pb.JoinRequest) -> str | None:
    """The first setting on which a worker disagrees with its job, in words."""
    for name in (*_SHARED_SETTINGS, "server_index"):
        ours, theirs = (
            None if name == "staleness" and not each.HasField(name) else getattr(each, name)
            for each in (job.settings, request)
        )
        if ours != theirs:
            return f"{name}={ours}, but rank {request.rank} came with {name}={theirs}"
    return None


def _go_on_without_absent(job: Job) -> None:
    if job.failure is None and len(job.roster.sessions) >= job.settings.min_workers:
        for rank in job.roster.expected:
            job.dismiss(rank, 0)
        if job.coordinator is not None:
            job.coordinator.reconsider()


def _job_status(job: Job) -> pb.JobStatus:
    optimizer = job.shard.table.optimizer
    workers = [
        pb.WorkerStatus(
            rank=rank,
            peer=session.peer,
            lane=session.lane.kind if session.lane else "",
            step=session.step,
            bytes_in=session.bytes_in,
            bytes_out=session.bytes_out,
            bytes_in_flight=session.cost,
        )
        for rank, session in sorted(job.roster.sessions.items())
    ]
    return pb.JobStatus(
        name=job.name,
        asynchronous=job.settings.asynchronous,
        num_workers=job.settings.num_workers,
        keys=len(job.shard.records),
        held_bytes=job.shard.held_bytes,
        step=job.step,
        version=job.version,
        optimizer=repr(optimizer) if optimizer else "",
        workers=workers,
        waits=job.waits() if job.failure is None else [],
        failure=str(job.failure or ""),
    )
