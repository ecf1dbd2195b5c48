"""Draws a server's requests, waits and updates on the timeline, by wrapping its jobs' methods."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kvstore.errors import KVStoreError
from kvstore.timeline import Details, Track, error_in_words, keys_in_words, now, writer_for
from kvstore.wire import kvstore_pb2 as pb
from kvstore_server.job import Job
from kvstore_server.jobs import Jobs
from kvstore_server.rounds import Round
from kvstore_server.session import Session
from kvstore_server.task import Task

_DRAWN = {
    pb.PUSH: "push",
    pb.PUSH_ROWS: "push",
    pb.PULL: "pull",
    pb.PULL_ROWS: "pull",
    pb.PUSH_PULL: "pushpull",
    pb.BARRIER: "barrier",
    pb.CHECKPOINT: "checkpoint",
}


class RecordedJobs(Jobs):
    def __init__(self, path: Path, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._timeline = path
        writer_for(path)  # a bad path stops the server now, and not each job later

    def _add(self, *arguments: Any, **keywords: Any) -> Job:
        job = super()._add(*arguments, **keywords)
        title = f"server {job.settings.server_index} of job {job.name!r}"
        _Recorder(job, Track(self._timeline, title))
        return job


class _Recorder:
    def __init__(self, job: Job, track: Track) -> None:
        self._job = job
        self._track = track
        # When each unanswered request came, and what ends its span. By id, to hold no payload.
        self._open: dict[int, tuple[int, Callable[..., None]]] = {}
        self._arrive, self._depart, self._fail = job.arrive, job.depart, job.fail
        self._handle = job.handle
        updates = job.updates
        self._apply = track.timed(updates.apply, lambda due: ("update", _about(due.pushes[0])))
        read = track.timed(updates.read, lambda task: ("read", _about(task)))
        vars(job).update(arrive=self.arrive, depart=self.depart, fail=self.fail, handle=self.handle)
        vars(updates).update(apply=self.apply, read=read)

    def arrive(self, session: Session, *arguments: Any) -> None:
        send_answer = session.answer

        def answer(task: Task, *arguments: Any, **fields: Any) -> None:
            if span := self._open.pop(id(task), None):
                span[1](**({"error": fields["error"].message[:1000]} if "error" in fields else {}))
            send_answer(task, *arguments, **fields)

        vars(session)["answer"] = answer
        self._track.mark(f"rank {session.rank} joined", {})
        self._arrive(session, *arguments)

    def depart(self, session: Session, cause: str | None, *more: Any, **keywords: Any) -> None:
        if self._job.roster.sessions.get(session.rank) is session:
            name = f"rank {session.rank} {'was lost' if cause else 'left'}"
            self._track.mark(name, {"cause": cause[:1000]} if cause else {})
        self._depart(session, cause, *more, **keywords)

    def fail(self, error: KVStoreError) -> None:
        if self._job.failure is None:
            self._track.mark("the job failed", {"error": error_in_words(error)})
        self._fail(error)

    def handle(self, task: Task) -> None:
        if kind := _DRAWN.get(task.kind):
            name = f"rank {task.session.rank} {kind}"
            self._open[id(task)] = now(), self._track.begin(name, _about(task))
        self._handle(task)

    def apply(self, due: Round[Task]) -> Sequence[Round[Task]]:
        came = [(self._open[id(p)][0], p.session.rank) for p in due.pushes if id(p) in self._open]
        if len(came) > 1:
            (first, _), (_, slowest) = min(came), max(came)
            self._track.begin(f"wait for rank {slowest}", _about(due.pushes[0]), since=first)()
        return self._apply(due)  # type: ignore[no-any-return]


def _about(task: Task) -> Details:
    if task.kind in (pb.BARRIER, pb.CHECKPOINT):
        return {}
    entries = task.bundle.entries
    keys = keys_in_words(entries[0].spec.key, len(entries))
    details: Details = {"keys": keys, "bytes": max(task.size, task.reply_size)}
    return {**details, "step": task.step} if task.is_push else details
