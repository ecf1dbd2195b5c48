"""`--checkpoint-dir`: each job's shard, saved in the background as FOLDER/JOB/step-N.

Each is a `kvstore.checkpoint.folder`, whose format number also covers the `pb.Snapshot` in it.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from google.protobuf import json_format

from kvstore.checkpoint import disk, folder
from kvstore.checkpoint.contents import tensor_of
from kvstore.checkpoint.folder import MANIFEST
from kvstore.checkpoint.manifest import FORMAT
from kvstore.checkpoint.tensors import Batch
from kvstore.errors import CheckpointError, KVStoreError, PeerLostError
from kvstore.table import VALUE, state_names
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages
from kvstore_server.job import Job
from kvstore_server.loop import Loop

log = logging.getLogger("kvstore.server")

_BOUNDARY_SECONDS = 2  # how long a server that is stopping waits for a step to end
# One server can be writing a marked checkpoint while another has finished the one after it.
_MARKED_TO_KEEP = 3
_UNMARKED = "unmarked"  # a file in a checkpoint that the job's other servers may lack
_RUN = "run"  # a file in a job's folder, which names its latest run
_PAUSED = "paused"  # a checkpoint from mid-step, of use only to workers that lose nothing by it


class Schedule(NamedTuple):
    steps: int = 0
    seconds: float = 0.0


class Snapshots:
    """Only the loop's thread may call these methods."""

    def __init__(self, root: Path, keep: int, loop: Loop) -> None:
        _claim(root)
        self.lost_runs: set[int] = set()  # that this server was part of before it restarted
        self._root = root
        self._keep = keep
        self._loop = loop
        self._writer = ThreadPoolExecutor(1, "kvstore-checkpoint")
        self._writing: Future[None] = self._writer.submit(lambda: None)
        self._unreadable: set[Path] = set()
        self._owners: WeakValueDictionary[str, Job] = WeakValueDictionary()  # the latest runs

    def save(self, job: Job, is_marked: bool) -> None:
        """Copy the shard, which is at the end of a step, and write the copy in the background."""
        self._save_as(f"step-{job.history.number}", job, is_marked)

    def save_ended(self, job: Job, has_closed: bool) -> None:
        """Save a job that its last worker has left, by choice if that `has_closed`."""
        if has_closed and job.failure is None and job.rounds.is_idle:
            job.step = max(job.step, job.last_step)
            self.save(job, is_marked=False)
        elif isinstance(job.failure, PeerLostError | None) and job.history.is_between_steps:
            self.save(job, is_marked=False)

    def finish(self) -> None:
        """Wait for the disk."""
        wait([self._writing])

    def save_and_halt(self, jobs: Sequence[Job], then: Callable[[], None]) -> None:
        """Stop each job at the end of a step and save it; call `then` when all are on disk."""
        running = [job for job in jobs if job.roster.sessions]

        def halt(job: Job, is_new_step: bool = False) -> None:
            if job not in running:
                return
            running.remove(job)
            if job.failure is None:
                self._save_last(job, is_new_step)
            else:  # its last worker will not be seen to go
                self.save_ended(job, has_closed=False)
            job.is_halted = True
            if not running:
                stop()

        def stop() -> None:  # the loop goes on meanwhile, so that the last replies get out
            self._writing.add_done_callback(lambda _: self._loop.call(then))

        if not running:
            stop()
        for job in list(running):
            if job.history.is_between_steps or job.failure is not None:
                halt(job)
            else:
                job.history.before_new_step = partial(halt, job, True)
                self._loop.later(_BOUNDARY_SECONDS, partial(halt, job))

    def adopt(self, job: Job) -> None:
        """Offer a new run its name's checkpoints. Earlier runs may no longer add to them."""
        self.finish()
        self._owners[job.name] = job
        job_folder = self._folder(job.name)
        job.history.on_offer = sorted(self._checkpoints(job_folder))
        with suppress(OSError):  # each save will say what is wrong
            job_folder.mkdir(parents=True, exist_ok=True)
            (job_folder / _RUN).write_text(str(job.run))

    def restore(self, job: Job, number: int) -> None:
        """Begin a run from a checkpoint. Later ones are of a history that it now replaces."""
        checkpoints = self._checkpoints(self._folder(job.name))
        if number not in checkpoints:
            raise CheckpointError(f"job {job.name!r} has no checkpoint of step {number}")
        with _opened(checkpoints[number]) as (checkpoint, saved):
            _load(job, checkpoint, saved)
        _remove(self._folder(job.name) / _PAUSED)
        for later in (path for each, path in checkpoints.items() if each > number):
            _remove(later)

    def revive_all(self, new_job: Callable[[pb.Snapshot], Job]) -> None:
        """Load each job that had workers at its latest readable checkpoint, for them to resume."""
        for job_folder in sorted(self._root.glob("job-*")):
            with suppress(OSError, ValueError):
                self.lost_runs.add(int((job_folder / _RUN).read_text()))
            failure = None
            paths = [path for _, path in sorted(self._checkpoints(job_folder).items())]
            paths += [manifest.parent for manifest in job_folder.glob(f"{_PAUSED}/{MANIFEST}")]
            for path in reversed(paths):
                try:
                    with _opened(path) as (checkpoint, saved):
                        if saved.workers:
                            self._owners[saved.settings.job] = job = new_job(saved)
                            _load(job, checkpoint, saved)
                            job.history.is_amid_change = path.name == _PAUSED
                    break
                except CheckpointError as error:
                    if _is_newer(path):  # going on from an earlier one would remove it
                        raise
                    log.error("%s; trying an earlier checkpoint", error)
                    self._unreadable.add(path)
                    failure = failure or error
            else:
                if failure is not None:
                    raise failure

    def _save_last(self, job: Job, is_new_step: bool) -> None:
        is_behind = any(task.is_push and task.step <= job.step for task in job.rounds.queued())
        if job.history.is_between_steps or (is_new_step and not is_behind):
            self.save(job, is_marked=False)
        elif job.history.can_resume:
            self._save_as(_PAUSED, job, is_marked=False)
        else:
            log.warning("job %r was not saved, as it is in the middle of a step", job.name)

    def _save_as(self, name: str, job: Job, is_marked: bool) -> None:
        if not job.shard.records or self._owners.get(job.name) is not job:
            return
        if not job.shard.is_whole:
            log.warning("job %r was not saved, as a push is half applied", job.name)
            return
        self.finish()  # a slow disk slows the job, and does not pile up copies
        path = self._folder(job.name) / name
        contents = {"shard": json_format.MessageToDict(_describe(job))}
        write = partial(folder.write, path, contents, *_copies(job))
        is_sharded = len(job.settings.servers) > 1
        self._writing = self._writer.submit(self._write, path, write, is_marked, is_sharded)

    def _folder(self, job: str) -> Path:
        # The name is a worker's text, so only a harmless likeness of it goes into the path.
        likeness = re.sub(r"[^A-Za-z0-9_-]", "_", job)[:48]
        return self._root / f"job-{likeness}-{hashlib.sha256(job.encode()).hexdigest()[:16]}"

    def _checkpoints(self, job_folder: Path) -> dict[int, Path]:
        paths = {manifest.parent for manifest in job_folder.glob(f"step-*/{MANIFEST}")}
        numbered = ((path.name.removeprefix("step-"), path) for path in paths - self._unreadable)
        return {int(number): path for number, path in numbered if number.isdecimal()}

    def _write(
        self, path: Path, write: Callable[[], None], is_marked: bool, is_sharded: bool
    ) -> None:
        try:
            is_new = not (path / MANIFEST).exists()
            write()
            self._unreadable.discard(path)
            if is_marked:
                (path / _UNMARKED).unlink(missing_ok=True)
            elif is_new:
                (path / _UNMARKED).touch()
            if path.name != _PAUSED:
                _remove(path.parent / _PAUSED)
                self._prune(path.parent, is_sharded)
        except Exception as error:
            log.error("a checkpoint was not saved: %s", error)

    def _prune(self, job_folder: Path, is_sharded: bool) -> None:
        paths = [path for _, path in sorted(self._checkpoints(job_folder).items())]
        marked = [path for path in paths if is_sharded and not (path / _UNMARKED).exists()]
        for path in set(paths[: -self._keep]) - set(marked[-_MARKED_TO_KEEP:]):
            _remove(path)
        for path in job_folder.glob("step-*/"):
            if not (path / MANIFEST).exists():  # a kill cut its save or its removal short
                _remove(path)


def _claim(root: Path) -> None:
    """Keep other servers out until this process ends: they would overwrite its checkpoints."""
    with disk.explained("keep checkpoints in", root):
        disk.make_folder(root)
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CheckpointError(
            f"another server keeps its checkpoints in {root}; give each a folder of its own"
        ) from None
    except OSError as error:
        log.warning("cannot lock %s (%s), so make sure that no other server uses it", root, error)


def _is_newer(path: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return bool(json.loads((path / MANIFEST).read_bytes())["format"] > FORMAT)
    return False


def _remove(path: Path) -> None:
    if path.exists():
        (path / MANIFEST).unlink(missing_ok=True)  # first, so that half of it is never on offer
        shutil.rmtree(path)


def _copies(job: Job) -> tuple[list[Batch], list[Batch]]:
    """Of the weights, and of the optimizer's state."""
    table, weights, state = job.shard.table, list[Batch](), list[Batch]()
    for record in job.shard.records.values():
        entry = record.entry
        for name in (VALUE, *state_names(entry.spec, table.optimizer)):
            copy = table.array(entry, name).copy()
            tensor = tensor_of(entry.spec, name)._replace(shape=copy.shape)
            (state if name else weights).append(Batch([tensor], [copy]))
    return weights, state


def _describe(job: Job) -> pb.Snapshot:
    optimizer = job.shard.table.optimizer
    saved = pb.Snapshot(
        settings=job.settings,
        run=job.run,
        step=job.step,
        version=job.applied_version,
        generation=job.updates.generation,
        first_optimizer=job.first_optimizer,
        optimizer=messages.optimizer_message(optimizer.describe()) if optimizer else None,
        learning_rate=job.updates.learning_rate,
        keys=job.shard.describe(list(filter(job.shard.is_open, job.shard.records))),
    )
    if job.history.can_resume:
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
        f"server {each.server_index} of {len(each.servers) or 1} "
        f"for {'dist_async' if each.asynchronous else 'dist_sync'}"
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
        shard.create(saved.keys, creator=saved)
    except KVStoreError as error:
        raise type(error)(f"cannot restore job {job.name!r}: {error}") from None
    shard.open(creator=saved)
    shard.set_counts(saved.keys)
    for entry in table.entries:
        for name in (VALUE, *state_names(entry.spec, optimizer)):
            file = checkpoint.state if name else checkpoint.weights
            table.restore(entry, name, file.reader([tensor_of(entry.spec, name).name]))
    job.first_step = job.step = saved.step
    job.version = job.applied_version = saved.version
    job.history.began_at, job.updates.generation = job.history.number, saved.generation
    job.first_optimizer = saved.first_optimizer if saved.HasField("first_optimizer") else None
    job.updates.learning_rate = saved.learning_rate if saved.HasField("learning_rate") else None
