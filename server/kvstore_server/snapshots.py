"""`--checkpoint-dir`: each job's shard, saved in the background as FOLDER/JOB/step-N."""

import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format

from kvstore.checkpoint import folder
from kvstore.checkpoint.contents import tensor_of
from kvstore.checkpoint.tensors import Batch
from kvstore.errors import CheckpointError, KVStoreError
from kvstore.table import VALUE, state_names
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages
from kvstore_server.job import Job
from kvstore_server.loop import Loop

log = logging.getLogger("kvstore.server")

_BOUNDARY_SECONDS = 2  # how long a server that is stopping waits for a step to end


class Schedule(NamedTuple):
    steps: int = 0
    seconds: float = 0.0


class Snapshots:
    """Only the loop's thread may call these methods."""

    def __init__(self, root: Path, keep: int, loop: Loop) -> None:
        self._root = root
        self._keep = keep
        self._loop = loop
        self._writer = ThreadPoolExecutor(1, "kvstore-checkpoint")
        self._writing: Future[None] = self._writer.submit(lambda: None)
        self._unreadable: set[Path] = set()

    def save(self, job: Job, step: int) -> None:
        """Copy the shard, and write the copy in the background."""
        if not job.shard.records:
            return
        if not job.shard.is_whole:
            log.warning("job %r: step %d was not saved, as a push is half applied", job.name, step)
            return
        self.finish()  # a slow disk slows the job, and does not pile up copies
        table, weights, state = job.shard.table, list[Batch](), list[Batch]()
        for record in job.shard.records.values():
            entry = record.entry
            for name in (VALUE, *state_names(entry.spec, table.optimizer)):
                copy = table.array(entry, name).copy()
                tensor = tensor_of(entry.spec, name)._replace(shape=copy.shape)
                (state if name else weights).append(Batch([tensor], [copy]))
        contents = json_format.MessageToDict(_describe(job, step))
        path = self._folder(job.name) / f"step-{step}"
        self._writing = self._writer.submit(self._write, path, contents, weights, state)

    def finish(self) -> None:
        """Wait for the disk."""
        wait([self._writing])

    def save_and_halt(self, jobs: Sequence[Job], then: Callable[[], None]) -> None:
        """Stop each job at the end of a step and save it; call `then` when all are on disk."""
        running = [job for job in jobs if job.roster.sessions and job.failure is None]

        def halt(job: Job | None) -> None:
            if job in running:
                running.remove(job)
                if job.failure is None:
                    self.save(job, job.step)
                job.is_halted = True
            if not running:  # the loop goes on meanwhile, so that the last replies get out
                self._writing.add_done_callback(lambda _: self._loop.call(then))

        for job in list(running):
            job.before_new_step = partial(halt, job)
            self._loop.later(0 if job.shard.is_level else _BOUNDARY_SECONDS, partial(halt, job))
        halt(None)

    def saved_steps(self, job: Job) -> list[int]:
        self.finish()
        return sorted(self._checkpoints(self._folder(job.name)))

    def restore(self, job: Job, step: int) -> None:
        """Begin a new run at `step`. Later checkpoints are of a history that it now replaces."""
        checkpoints = self._checkpoints(self._folder(job.name))
        if step not in checkpoints:
            raise CheckpointError(f"job {job.name!r} has no checkpoint of step {step}")
        with _opened(checkpoints[step]) as (checkpoint, saved):
            _load(job, checkpoint, saved)
        for later in (path for number, path in checkpoints.items() if number > step):
            shutil.rmtree(later)

    def revive_all(self, new_job: Callable[[pb.Snapshot], Job]) -> None:
        """Load each job that had workers at its latest readable checkpoint, for them to resume."""
        for job_folder in sorted(self._root.glob("job-*")):
            failure = None
            for _, path in sorted(self._checkpoints(job_folder).items(), reverse=True):
                try:
                    with _opened(path) as (checkpoint, saved):
                        if saved.workers:
                            _load(new_job(saved), checkpoint, saved)
                    break
                except CheckpointError as error:
                    log.error("%s; trying an earlier checkpoint", error)
                    self._unreadable.add(path)
                    failure = failure or error
            else:
                if failure is not None:
                    raise failure

    def _folder(self, job: str) -> Path:
        # The name is a worker's text, so only a harmless likeness of it goes into the path.
        likeness = re.sub(r"[^A-Za-z0-9_-]", "_", job)[:48]
        return self._root / f"job-{likeness}-{hashlib.sha256(job.encode()).hexdigest()[:16]}"

    def _checkpoints(self, job_folder: Path) -> dict[int, Path]:
        paths = {manifest.parent for manifest in job_folder.glob(f"step-*/{folder.MANIFEST}")}
        numbered = ((path.name.removeprefix("step-"), path) for path in paths - self._unreadable)
        return {int(number): path for number, path in numbered if number.isdecimal()}

    def _write(self, path: Path, contents: Any, weights: list[Batch], state: list[Batch]) -> None:
        try:
            folder.write(path, {"shard": contents}, weights, state)
            self._unreadable.discard(path)
            for _, old in sorted(self._checkpoints(path.parent).items())[: -self._keep]:
                (old / folder.MANIFEST).unlink()  # first, so that half of it is never on offer
                shutil.rmtree(old)
        except Exception as error:
            log.error("a checkpoint was not saved: %s", error)


def _describe(job: Job, step: int) -> pb.Snapshot:
    optimizer = job.shard.table.optimizer
    saved = pb.Snapshot(
        settings=job.settings,
        run=job.run,
        step=step,
        version=job.version,
        generation=job.updates.generation,
        first_optimizer=job.first_optimizer,
        optimizer=messages.optimizer_message(optimizer.describe()) if optimizer else None,
        learning_rate=job.updates.learning_rate,
        keys=job.shard.describe(list(filter(job.shard.is_open, job.shard.records))),
    )
    if job.can_resume:
        saved.workers.extend(
            pb.Snapshot.Worker(
                rank=rank, worker=session.worker, digest=session.digest, changes=session.changes
            )
            for rank, session in job.roster.sessions.items()
        )
    return saved


@contextmanager
def _opened(path: Path) -> Iterator[tuple[folder.Checkpoint, pb.Snapshot]]:
    with folder.Checkpoint(path) as checkpoint:
        try:
            saved = json_format.ParseDict(checkpoint.contents["shard"], pb.Snapshot())
        except (json_format.ParseError, KeyError, TypeError):
            raise CheckpointError(f"{path} is not a server's checkpoint") from None
        yield checkpoint, saved


def _load(job: Job, checkpoint: folder.Checkpoint, saved: pb.Snapshot) -> None:
    ours, theirs = (
        f"server {each.server_index} of {len(each.servers) or 1}"
        for each in (job.settings, saved.settings)
    )
    if ours != theirs:
        raise CheckpointError(f"job {job.name!r} was saved here as {theirs}, and this is {ours}")
    shard, table = job.shard, job.shard.table
    try:
        optimizer = None
        if saved.HasField("optimizer"):
            optimizer = messages.read_optimizer(saved.optimizer).build()
        shard.configure(optimizer, keep_state=False, dry_run=False)
        shard.create(saved.keys, creator=saved, dry_run=False)
    except KVStoreError as error:
        raise type(error)(f"cannot restore job {job.name!r}: {error}") from None
    shard.open(creator=saved)
    shard.set_counts(saved.keys)
    for entry in table.entries:
        for name in (VALUE, *state_names(entry.spec, optimizer)):
            file = checkpoint.state if name else checkpoint.weights
            table.restore(entry, name, file.reader([tensor_of(entry.spec, name).name]))
    job.first_step = job.step = saved.step
    job.version, job.updates.generation = saved.version, saved.generation
    job.first_optimizer = saved.first_optimizer if saved.HasField("first_optimizer") else None
    job.updates.learning_rate = saved.learning_rate if saved.HasField("learning_rate") else None
