"""`dist_sync` and `dist_async`: the values and the optimizer live on parameter servers."""

import atexit
import dataclasses
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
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
from kvstore.settings import Settings
from kvstore.stores.base import KVStore, Updater
from kvstore.stores.calls import Call
from kvstore.stores.first_values import FirstValues
from kvstore.stores.remote.connection import Connection, Question
from kvstore.stores.remote.framing import Framing
from kvstore.stores.remote.keys import RemoteKeys
from kvstore.stores.remote.lifeline import Endpoint
from kvstore.stores.remote.link import Request
from kvstore.stores.remote.rows import check_row_count
from kvstore.stores.remote.transfer import Transfer
from kvstore.stores.training import PushCounts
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
        self._is_ordered = self._is_asynchronous or settings.min_workers is not None
        self._bridge = HostBridge()
        self._finished: list[Call] = []
        self._version = 0
        self._generation = 0  # how many optimizers this worker has set
        self._cluster = cluster = discover(settings)
        self.rank, self.num_workers = cluster.rank, cluster.num_workers
        try:
            self._join(is_returning=False)
        except BaseException:
            cluster.close()
            raise
        if self.step and self._connection.links[0].keeps_copies:
            log.warning(
                "job %r goes on from step %d, not from init's values", settings.job, self.step
            )
        atexit.register(self._close_at_exit)

    @property
    def step(self) -> int:
        """How often the job has pushed its busiest key, up to this worker's latest push.

        A worker that joins late, or a job that is restored, starts above 0.
        """
        return self._first_step + self._pushes.step

    @property
    def lanes(self) -> list[str]:
        """The lane to each server: "shm", "tcp" or "grpc"."""
        return [link.kind for link in self._connection.links]

    def set_updater(self, updater: Updater) -> None:
        raise UnsupportedError(
            "a server cannot run this process's function; use set_optimizer, with your own "
            "optimizer if need be (kvstore serve --optimizer-module)"
        )

    def set_optimizer(self, optimizer: Optimizer | str) -> None:
        super().set_optimizer(optimizer)
        if self._generation <= self._first_generation:
            with self._alone("set_optimizer"), self._recovering():
                self._catch_up()

    def _new_array(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        for link in self._connection.links:
            if link.shared is not None:
                return link.shared.array(math.prod(shape), dtype).reshape(shape)
        return super()._new_array(shape, dtype)

    # Joining

    def _join(self, is_returning: bool) -> None:
        settings, cluster = self._settings, self._cluster
        if (settings.min_workers or 0) > self.num_workers:
            raise InvalidArgumentError(f"min_workers is above num_workers, {self.num_workers}")
        request = pb.JoinRequest(
            job=settings.job,
            rank=min(self.rank, 2**32 - 1),
            num_workers=min(self.num_workers, 2**32 - 1),
            asynchronous=self._is_asynchronous,
            mean=self._is_mean,
            staleness=settings.staleness,
            min_workers=settings.min_workers,
            servers=map(str, cluster.servers) if len(cluster.servers) > 1 else None,
        )
        endpoints = [Endpoint(address, cluster.token, cluster.tls) for address in cluster.servers]
        connection = Connection(
            endpoints, request, settings.transport, settings.timeout, is_returning
        )
        self._connection, self._keys = connection, RemoteKeys(connection)
        self._framing = Framing(connection.links, self._keys.layout, self._bridge, self._sender)
        try:
            state = self._restore_job()
            if self._is_ordered:
                reply = connection.ask(connection.links[0], pb.ENTER)
                connection.relay(reply.log)
                state = reply.state
        except BaseException as error:
            connection.fail(error)
            raise
        self._first_step, self._first_generation = state.step, state.generation if state.step else 0
        self._pushes = PushCounts(self._directory)
        self._fence = self._transactions = 0
        self._saved_period: int | None = self._period(self.step)

    def _restore_job(self) -> pb.JobState:
        """Have the servers begin from the latest checkpoint that all of them hold, if they keep any."""
        links = self._connection.links
        saved = [set(link.lifeline.welcome.saved_steps) for link in links]
        if any(saved) and not set.intersection(*saved):
            listed = "; ".join(
                f"{a.address} has {sorted(b)}" for a, b in zip(links, saved, strict=True)
            )
            raise CheckpointError(f"the servers have no checkpoint of the same step: {listed}")
        if not any(saved):
            return pb.JobState()
        step = max(set.intersection(*saved))
        return self._connection.ask_each(links, pb.RESTORE, step=step)[0].state  # type: ignore[no-any-return]

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except RolledBackError as error:
            raise self._roll_back(error) from None

    def _roll_back(self, cause: RolledBackError) -> RolledBackError:
        """Join the run that replaces the lost one. Returns the error that says where that stands."""
        self._connection.fail(cause)
        reached, self._finished = self.step, []
        try:
            self._join(is_returning=True)
            found = self._keys.look_up([spec.key for spec in self._directory])
            for spec in self._directory:
                if spec.key not in found:
                    raise CheckpointError(f"{cause}, which is too early to have key {spec.key!r}")
                self._keys.adopt(spec, found[spec.key])
            self._generation = self._keys.state.generation
            self._senders.clear()
            self._catch_up()
        except RolledBackError as again:
            return self._roll_back(again)
        except BaseException as error:
            self._connection.fail(error)
            self._connection.error = error
            raise
        return RolledBackError(
            f"{cause}: the job is back at step {self.step}, from {reached}; pull, and go on from there",
            self.step,
        )

    def _catch_up(self) -> None:
        """Put the learning-rate schedule where the job already is."""
        if (training := self._training) is None:
            return
        counts = np.array(
            self._keys.update_counts([spec.key for spec in self._directory]), np.int64
        )
        if self._is_asynchronous:
            counts //= self.num_workers
        else:  # a round that began before this worker came may not be applied yet
            counts += max(0, self._first_step - self._keys.state.step)
        training.pushes[: len(counts)] = counts
        training.step, training.revision = int(counts.max(initial=0)), -1

    # Keys and the optimizer

    def _create(self, first: FirstValues) -> None:
        with self._recovering():
            found = self._keys.look_up(first.keys, wait=True)
            new = [
                pair
                for pair in zip(first.specs, first.rules, strict=True)
                if pair[0].key not in found
            ]
            for spec in first.specs:
                if spec.key in found:
                    self._keys.check_same(spec, found[spec.key], self.rank)
            if new:
                self._keys.create(*zip(*new, strict=True))
            for spec in first.specs:
                if spec.key in found:
                    self._keys.adopt(spec, found[spec.key])
            self._directory.add(first.specs)
            if new:
                self._write(first.call(self._directory, skip=found.keys()))
                self._keys.open()
                self._saved_period = None

    def _write(self, call: Call) -> None:
        done: list[Transfer] = []
        transfer = Transfer(self._connection, call, done.append)
        self._framing.add_writes(transfer)
        transfer.start((self._fence, 0, next(self._connection.order)))
        self._connection.wait(lambda: done)

    def _discover(self, keys: list[Key]) -> None:
        self._check_open()
        alone = nullcontext() if self._dispatcher.is_driven_here else self._dispatcher.alone()
        with alone, self._recovering():
            unknown = [key for key in keys if key not in self._directory]
            for descriptions in self._keys.look_up(unknown).values():
                spec = messages.read_spec(descriptions[0])
                self._keys.adopt(spec, descriptions)
                self._directory.add([spec])

    def _configure(self, optimizer: Optimizer | None, keep_state: bool) -> None:
        assert optimizer is not None
        connection, generation = self._connection, self._generation + (not keep_state)
        with self._recovering():
            state = connection.ask(
                connection.links[0], pb.LOOKUP, generation=generation, wait=True
            ).state
            description = optimizer.describe()
            if not keep_state and state.generation == generation:
                _check_same_optimizer(
                    description, messages.read_optimizer(state.optimizer), self.rank
                )
            elif state.is_leader and state.generation <= generation:
                fields = {
                    "optimizer": messages.optimizer_message(description),
                    "generation": generation,
                }
                connection.ask_each(connection.links, pb.CONFIGURE, dry_run=True, **fields)
                self._ask_in_step(pb.CONFIGURE, **fields)
                self._saved_period = None
        self._generation = generation

    def _ask_in_step(self, kind: Any, **fields: Any) -> None:
        """Have every server act at the same point of the job, and server 0 last."""
        connection = self._connection
        if not self._is_ordered:
            connection.ask_each(connection.links[1:], kind, **fields)
            connection.ask(connection.links[0], kind, **fields)
            return
        done: list[Transfer] = []
        transfer = self._new_transfer(Call(), done.append)
        header = {"kind": kind, "transaction": transfer.transaction, **fields}
        questions = [(link, Question(pb.Request(**header))) for link in connection.links]
        for link, question in questions:
            transfer.requests[link.index].append(question)
        transfer.start((self._fence, 0, next(connection.order)), commit={})
        connection.wait(lambda: done)
        connection.answers(questions)

    # Pushes and pulls

    def _check(self, call: Call) -> None:
        for rows in call.row_pushes:
            count = sum(len(piece.ids) for piece in rows.pieces)
            check_row_count(rows.spec, count, self._keys.layout.shards[rows.spec.key])
        for rows in call.row_pulls:
            count = max((len(piece.ids) for piece in rows.pieces), default=0)
            check_row_count(rows.spec, count, self._keys.layout.shards[rows.spec.key])

    def _start(self, call: Call) -> bool:
        if self._connection.error is not None:
            return False  # `_advance` raises it
        pushes, pulls = call.pushes or call.row_pushes, call.pulls or call.row_pulls
        # At staleness 0 a pull waits for the others' pushes of this step, so it cannot be one
        # transaction with this worker's own.
        in_two = self._settings.staleness == 0 and pushes and pulls
        transfer = self._new_transfer(call, self._start_pulls if in_two else self._finish)
        is_fused = call.is_round_trip and not in_two
        if pushes:
            step, keeps_checkpoints = self.step, self._connection.links[0].keeps_copies
            self._pushes.count(call)
            if keeps_checkpoints and self.step > step:
                self._checkpoint_if_due(step)
            transfer.fields = {"step": self.step, "learning_rate": call.learning_rate}
            self._framing.add_pushes(transfer, self._compression, is_fused)
        if pulls and not is_fused and not in_two:
            self._framing.add_pulls(transfer)
        self._launch(transfer, bool(pushes))
        if pushes and keeps_checkpoints and self._pushes.are_level:
            self._checkpoint_if_due(self.step)
        return False

    def _start_pulls(self, pushed: Transfer) -> None:
        transfer = self._new_transfer(pushed.call, self._finish)
        self._framing.add_pulls(transfer)
        self._launch(transfer, writes=False)

    def _new_transfer(self, call: Call, on_finish: Callable[[Transfer], None]) -> Transfer:
        transfer = Transfer(self._connection, call, on_finish)
        if self._is_ordered:
            self._transactions = transfer.transaction = self._transactions + 1
        return transfer

    def _launch(self, transfer: Transfer, writes: bool) -> None:
        urgency = (self._fence, -transfer.call.priority, next(self._connection.order))
        transfer.start(urgency, {"writes": writes, "step": self.step} if self._is_ordered else None)

    def _finish(self, transfer: Transfer) -> None:
        self._version = max(self._version, transfer.version)
        self._finished.append(transfer.call)

    def _advance(self) -> Sequence[Call]:
        connection = self._connection
        try:
            connection.wait(self._finished.__len__, wakeable=True)
            if self._finished and not self._finished[-1].pulls:
                connection.catch_up()  # a worker that only pushes must hear of failures too
            connection.release_replies()
        except RolledBackError as error:
            raise self._roll_back(error) from None
        finished, self._finished = self._finished, []
        return finished

    def _period(self, step: int) -> int:
        welcome = self._connection.links[0].lifeline.welcome
        if welcome.checkpoint_steps:
            return step // welcome.checkpoint_steps
        return int(time.time() / (welcome.checkpoint_seconds or math.inf))

    def _checkpoint_if_due(self, step: int) -> None:
        """Mark the end of `step` on every server, so that all of them save the same one."""
        period, connection = self._period(step), self._connection
        is_forced = self._saved_period is None  # new keys or settings, which none has saved yet
        if not is_forced and (
            period == self._saved_period or not (self._is_ordered or self.rank == 0)
        ):
            return
        self._saved_period = period
        transfer = self._new_transfer(Call(), lambda transfer: None)
        for requests in transfer.requests:
            header = pb.Request(kind=pb.CHECKPOINT, step=step, transaction=transfer.transaction)
            header.period = 0 if is_forced else period
            requests.append(Request(header))
        self._fence += 1  # no later frame overtakes it
        transfer.start(
            (self._fence, -math.inf, next(connection.order)), {} if self._is_ordered else None
        )

    def _wake(self) -> None:
        self._connection.wake()

    def _sender(self, position: int = 0) -> Sender:
        assert self._compression is not None
        if not self._senders:
            self._senders.append(Sender(self._compression, self._directory, cpu))
        return self._senders[0]

    # Barriers and checkpoints

    def _meet(self) -> Sequence[int]:
        with self._recovering():
            state = self._connection.ask(self._connection.links[0], pb.BARRIER).state
        self._generation = state.generation
        return list(state.members)

    def _send(self, rank: int, message: bytes) -> None:
        question = Question(pb.Request(kind=pb.SEND, peer=rank), [memoryview(message)])
        with self._recovering():
            self._connection.ask_all([(self._connection.links[0], question)])

    def _receive(self, rank: int) -> bytes:
        question = Question(pb.Request(kind=pb.RECEIVE, peer=rank))
        with self._recovering():
            self._connection.ask_all([(self._connection.links[0], question)])
        return bytes(question.into or b"")

    def _export(self, keys: KeySet, name: str) -> Iterator[HostArray]:
        with self._recovering():
            yield from self._keys.export(keys, name)

    def _restore(self, keys: KeySet, name: str, read_into: Callable[[HostArray], None]) -> None:
        with self._recovering():
            self._keys.restore(keys, name, read_into)
        self._saved_period = None

    def _update_counts(self, keys: KeySet) -> list[int]:
        with self._recovering():
            self._connection.ask_each(self._connection.links, pb.FLUSH)
            return self._keys.update_counts(keys.keys)

    def _set_update_counts(self, keys: KeySet, counts: Sequence[int]) -> None:
        with self._recovering():
            self._keys.set_update_counts(keys.keys, counts)

    # Leaving

    def _interrupt(self, reason: BaseException) -> None:
        self._connection.interrupt(reason)

    def _shut_down(self, leaving: bool) -> None:
        atexit.unregister(self._close_at_exit)
        try:
            self._connection.close(leaving, self.step)
        finally:
            self._bridge.close()
            self._cluster.close()

    def _close_at_exit(self) -> None:
        if crash := getattr(sys, "last_value", None):
            self._abandon(crash)
        else:
            self.close()

    def _disown(self) -> None:
        super()._disown()
        if hasattr(self, "_connection"):
            self._connection.forget()


class AsyncStore(RemoteStore):
    """Each push is applied, whole, as it arrives. With no optimizer, it publishes a new version."""

    _is_asynchronous = True
    _fuses_calls = False  # each push is a version of its own

    @property
    def version(self) -> int:
        """How many pushes, of all workers, the values had had at this worker's latest call."""
        return self._version

    def wait_for_version(self, newer_than: int | None = None, timeout: float | None = None) -> int:
        """Wait for a version above `newer_than` (by default, above `version`), and return it.

        After `timeout` seconds (by default, the store's) it raises, and the store stays usable.
        """
        known = self._version if newer_than is None else max(int(newer_than), 0)
        seconds = self._settings.timeout if timeout is None else timeout
        with self._alone("wait_for_version"), self._recovering():
            connection = self._connection
            asked = [(connection.links[0], Question(pb.Request(kind=pb.WATCH, step=known)))]
            connection.pose(asked)
            connection.wait(lambda: asked[0][1].reply, deadline=time.monotonic() + seconds)
            if asked[0][1].reply is None:
                raise WaitTimeoutError(f"no version above {known} came within {seconds} s")
            return int(connection.answers(asked)[0].version)


def _check_same_optimizer(ours: Any, theirs: Any, rank: int) -> None:
    def settings(description: Any) -> dict[str, Any]:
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
