"""`dist_sync` and `dist_async`: the values and the optimizer live on parameter servers."""

import atexit
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, ClassVar

import numpy as np

from kvstore.arrays.dtypes import DType, HostArray
from kvstore.arrays.keys import Key, KeySet
from kvstore.cluster.discover import discover
from kvstore.comm.bridge import HostBridge
from kvstore.compression import Sender
from kvstore.errors import (
    CheckpointError,
    InvalidArgumentError,
    RolledBackError,
    UnsupportedError,
    WaitTimeoutError,
)
from kvstore.kernels import cpu
from kvstore.optimizer import Optimizer
from kvstore.optimizer.base import Description
from kvstore.settings import Settings
from kvstore.stores.base import KVStore, Updater
from kvstore.stores.calls import Call
from kvstore.stores.first_values import FirstValues
from kvstore.stores.remote import watchdog
from kvstore.stores.remote.connection import Connection, Question
from kvstore.stores.remote.lifeline import Endpoint
from kvstore.stores.remote.run import Run, join_request
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import messages

log = logging.getLogger("kvstore")


class RemoteStore(KVStore):
    """Synchronous: a key is updated once every worker has pushed it."""

    _is_asynchronous: ClassVar[bool] = False

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        if settings.staleness is not None and not self._is_asynchronous:
            raise InvalidArgumentError(f"staleness is for dist_async, not for {name}")
        self._bridge = HostBridge(settings.timeout)
        self._generation = 0  # how many optimizers this worker has set
        self._is_early = True  # the leader may not have had time for its init
        self._rollback: RolledBackError | None = None  # that the caller may not know of yet
        self._cluster = cluster = discover(settings)
        self.rank, self.num_workers = cluster.rank, cluster.num_workers
        self._introduction = join_request(settings, cluster, self._is_asynchronous)
        try:
            self._endpoints = [Endpoint(at, cluster.token, cluster.tls) for at in cluster.servers]
            cluster.delete_keys()
            self._job = self._join(is_returning=False)
        except BaseException:
            cluster.close()
            raise
        if self._job.is_restored:
            log.warning("job %r goes on from its checkpoint of step %d", settings.job, self.step)
        atexit.register(self._close_at_exit)

    @property
    def step(self) -> int:
        """How often the job has pushed its busiest key, up to this worker's latest push.

        A worker that joins late, or a job that is restored, starts above 0.
        """
        return self._job.step

    @property
    def lanes(self) -> list[str]:
        """The lane to each server: "shm", "tcp" or "grpc"."""
        return [link.kind for link in self._connection.links]

    def set_updater(self, updater: Updater) -> None:
        raise UnsupportedError(
            "a server cannot run this process's updater; use set_optimizer, with your own "
            "optimizer if need be (kvstore serve --optimizer-module)"
        )

    def set_optimizer(self, optimizer: Optimizer | str) -> None:
        super().set_optimizer(optimizer)
        if self._generation <= self._job.first_generation:  # the job had it before this worker came
            with self._alone("set_optimizer"), self._recovering():
                self._catch_up()

    @property
    def _connection(self) -> Connection:
        return self._job.connection

    def _new_array(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        for link in self._connection.links:
            if link.shared is not None:
                return link.shared.empty(shape, dtype)
        return super()._new_array(shape, dtype)

    def _create(self, first: FirstValues) -> None:
        keys, self._is_early = self._job.keys, False
        with self._recovering():
            found = keys.look_up(first.keys, wait=True)
            keys.define(first.specs, first.rules, found, self.rank)
            self._directory.add(first.specs)
            if len(found) < len(first.specs):
                self._job.write(first.call(self._directory, skip=found))
                keys.open()
                self._job.is_unsaved = True

    def _discover(self, keys: list[Key]) -> None:
        self._check_open()
        if self._rollback is not None and not self._dispatcher.is_driven_here:
            self._settle_rollback()
        with self._driving(), self._recovering():
            unknown = [key for key in keys if key not in self._directory]
            found = self._job.keys.discover(unknown, self._is_early)
            specs = [messages.read_spec(descriptions[0]) for descriptions in found.values()]
            self._job.keys.define(specs, [None] * len(specs), found, self.rank)
            self._directory.add(specs)

    def _configure(self, optimizer: Optimizer | None, keep_state: bool) -> None:
        assert optimizer is not None
        description, generation = optimizer.describe(), self._generation + (not keep_state)
        connection, first = self._connection, self._connection.links[0]
        with self._recovering():
            state = connection.ask(first, pb.LOOKUP, generation=generation, wait=True).state
            if not keep_state and state.generation == generation:
                _check_same(description, messages.read_optimizer(state.optimizer), self.rank)
            elif state.is_leader and state.generation <= generation:
                message = messages.optimizer_message(description)
                fields = {"optimizer": message, "generation": generation}
                connection.ask_each(connection.links, pb.CONFIGURE, dry_run=True, **fields)
                self._job.ask_in_step(pb.CONFIGURE, **fields)
                self._job.is_unsaved |= not keep_state
        self._generation = generation

    def _check(self, call: Call) -> None:
        if self._rollback is not None:
            self._settle_rollback()
        if call.row_pushes or call.row_pulls:
            self._job.check_size(call)

    def _start(self, call: Call) -> bool:
        if self._rollback is not None:  # the call was made for a step that has been undone
            raise self._rollback
        if self._job.connection.error is None:  # or else `_advance` raises it
            self._job.start(call, self._compression)
        return False

    def _advance(self) -> Sequence[Call]:
        connection, finished = self._job.connection, self._job.finished
        try:
            connection.wait(finished.__len__, wakeable=True)
            only_pushed = finished and not (finished[-1].pulls or finished[-1].row_pulls)
            if only_pushed and connection.is_behind:
                connection.catch_up()  # a worker that only pushes must hear of failures too
            connection.release_replies()
        except RolledBackError as error:
            raise self._roll_back(error) from None
        calls = finished.copy()
        finished.clear()
        return calls

    def _wake(self) -> None:
        self._connection.wake()

    def _sender(self, position: int = 0) -> Sender:
        assert self._compression is not None
        if not self._senders:
            self._senders.append(Sender(self._compression, self._directory, cpu))
        return self._senders[0]

    def _meet(self) -> Sequence[int]:
        state = self._ask(Question(pb.Request(kind=pb.BARRIER))).reply.state
        self._generation, self._is_early = state.generation, False
        return list(state.members)

    def _send(self, rank: int, message: bytes) -> None:
        self._ask(Question(pb.Request(kind=pb.SEND, peer=rank), [memoryview(message)]))

    def _receive(self, rank: int) -> bytes:
        return bytes(self._ask(Question(pb.Request(kind=pb.RECEIVE, peer=rank))).into or b"")

    def _ask(self, question: Question) -> Question:
        with self._recovering():
            self._connection.ask_all([(self._connection.links[0], question)])
        return question

    def _export(self, keys: KeySet, name: str) -> Iterator[HostArray]:
        with self._recovering():
            self._job.settle()
            yield from self._job.keys.export(keys, name)

    def _restore(self, keys: KeySet, name: str, read_into: Callable[[HostArray], None]) -> None:
        with self._recovering():
            self._job.settle()
            self._job.keys.restore(keys, name, read_into)
        self._job.is_unsaved = True

    def _update_counts(self, keys: KeySet) -> list[int]:
        with self._recovering():
            self._job.settle()
            return self._job.keys.update_counts(keys.keys)

    def _set_update_counts(self, keys: KeySet, counts: Sequence[int]) -> None:
        with self._recovering():
            self._job.keys.set_update_counts(keys.keys, counts)

    def _join(self, is_returning: bool) -> Run:
        place = self._settings, self._endpoints, self._introduction
        while True:
            with suppress(RolledBackError):  # that run is over, and the next try begins another
                return Run(*place, self._directory, self._bridge, self._sender, is_returning)
            is_returning = True

    def _driving(self) -> AbstractContextManager[None]:
        return nullcontext() if self._dispatcher.is_driven_here else self._dispatcher.alone()

    @contextmanager
    def _alone(self, action: str) -> Iterator[None]:
        with super()._alone(action):
            if self._rollback is not None and action != "close":
                self._settle_rollback()
            yield

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        if self._rollback is not None:  # it has undone the start of this call, such as a save
            raise self._rollback
        try:
            yield
        except RolledBackError as error:
            raise self._roll_back(error) from None

    def _roll_back(self, cause: RolledBackError) -> RolledBackError:
        """Join the run that replaces the lost one. Returns the error that says where it stands."""
        self._connection.fail(cause)
        reached, specs = self.step, list(self._directory)
        try:
            self._job = self._join(is_returning=True)
            found = self._job.keys.look_up([spec.key for spec in specs])
            for key in (spec.key for spec in specs if spec.key not in found):
                raise CheckpointError(f"{cause}, but no checkpoint has key {key!r}")
            self._job.keys.define(specs, [None] * len(specs), found, self.rank)
            self._generation = self._job.keys.state.generation
            self._senders.clear()
            self._catch_up()
        except RolledBackError as again:
            return self._roll_back(again)
        except BaseException as error:
            self._connection.fail(error)
            self._connection.error = error
            raise
        self._rollback = RolledBackError(
            f"{cause}: the job is back at step {self.step}, from step {reached}; "
            "pull the weights and go on from there",
            self.step,
        )
        return self._rollback

    def _settle_rollback(self) -> None:
        """Let no call into the new run before the caller has been told, if only handles know."""
        with self._driving():
            self._rollback = None
        for handle in list(self._dispatcher.failures):
            handle.wait()

    def _catch_up(self) -> None:
        """Put the learning-rate schedule where the job already is."""
        if (training := self._training) is None:
            return
        keys = self._job.keys
        counts = np.array(keys.update_counts([spec.key for spec in self._directory]), np.int64)
        if self._is_asynchronous:
            counts //= self.num_workers
        else:  # a round that began before this worker came may not be applied yet
            counts += max(0, self._job.first_step - keys.state.step)
        training.pushes[: len(counts)] = counts
        training.step, training.revision = int(counts.max(initial=0)), -1

    def _interrupt(self, reason: BaseException) -> None:
        self._connection.interrupt(reason)
        self._bridge.gpus.hurry()

    def _shut_down(self, leaving: bool) -> None:
        atexit.unregister(self._close_at_exit)
        try:
            self._connection.close(leaving, self.step)
        except RolledBackError as cause:
            # Coming back first finds the step, and keeps the others from waiting for this rank.
            step = self._roll_back(cause).step
            self._connection.close(leaving, step)
            raise RolledBackError(
                f"{cause} while this store was closing: the job is back at step {step}", step
            ) from None
        finally:
            self._bridge.close()
            self._senders.clear()
            self._cluster.close()

    def _disown(self) -> None:
        super()._disown()
        if hasattr(self, "_job"):
            self._connection.forget()


class AsyncStore(RemoteStore):
    """Each push is applied, whole, as it arrives. With no optimizer, it publishes a new version."""

    _is_asynchronous = True
    _fuses_calls = False  # each push is a version of its own

    @property
    def version(self) -> int:
        """How many pushes, of all workers, the values had had at this worker's latest call."""
        return self._job.version

    def wait_for_version(self, newer_than: int | None = None, timeout: float | None = None) -> int:
        """Wait for a version above `newer_than` (by default, above `version`), and return it.

        After `timeout` seconds (by default, the store's) it raises, and the store stays usable.
        """
        known = self.version if newer_than is None else max(int(newer_than), 0)
        seconds = self._settings.timeout if timeout is None else timeout
        watch = Question(pb.Request(kind=pb.WATCH, step=known))
        watch.is_awaited = False  # its limit is its own, and does not end the store
        with self._alone("wait_for_version"), self._recovering():
            connection, start = self._connection, time.monotonic()
            asked = [(connection.links[0], watch)]
            connection.pose(asked)
            while True:
                deadline = min(start + seconds, time.monotonic() + watchdog.WARN_SECONDS)
                connection.wait(lambda: watch.reply is not None, deadline=deadline)
                if watch.reply is not None:
                    return int(connection.answers(asked)[0].version)
                if (waited := time.monotonic() - start) >= seconds:
                    raise WaitTimeoutError(f"no version above {known} came within {seconds} s")
                log.warning("still waiting after %d s for a version above %d", waited, known)


def _check_same(ours: Description, theirs: Description, rank: int) -> None:
    def settings(description: Description) -> dict[str, Any]:
        fields = dataclasses.asdict(description)
        fields.update(fields.pop("hyperparameters"))
        fields.pop("learning_rate", None)  # it travels with each push
        return fields

    held = settings(theirs)
    for name, value in settings(ours).items():
        if held.get(name) != value:
            raise InvalidArgumentError(
                f"workers disagree on the optimizer: the job has {name}={held.get(name)!r}, "
                f"and rank {rank} gave {value!r}"
            )
