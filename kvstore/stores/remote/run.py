"""A worker's part in one run of a job. If the job is rolled back, the store begins another."""

import math
import os
import secrets
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from kvstore.arrays.keys import Directory
from kvstore.cluster.discover import Cluster
from kvstore.comm.bridge import HostBridge
from kvstore.compression import Compression, Sender
from kvstore.errors import CheckpointError
from kvstore.settings import Settings
from kvstore.stores.calls import Call
from kvstore.stores.remote import sizes
from kvstore.stores.remote.connection import Connection, Question
from kvstore.stores.remote.framing import Framing
from kvstore.stores.remote.keys import RemoteKeys
from kvstore.stores.remote.lifeline import Endpoint
from kvstore.stores.remote.link import Request
from kvstore.stores.remote.small import SmallRequest, only_frame
from kvstore.stores.remote.transfer import Transfer
from kvstore.stores.training import PushCounts
from kvstore.wire import kvstore_pb2 as pb

_LARGEST = 2**32 - 1  # that the wire can carry; the server's own limits are lower


def join_request(settings: Settings, cluster: Cluster, is_asynchronous: bool) -> pb.JoinRequest:
    """How one store introduces itself, to every server and in every run."""
    return pb.JoinRequest(
        job=settings.job,
        rank=min(cluster.rank, _LARGEST),
        num_workers=min(cluster.num_workers, _LARGEST),
        worker=secrets.randbits(63) + 1,
        process=_process_id(os.getpid()),
        is_replacement=os.environ.get("KVSTORE_REPLACEMENT") == "1",
        asynchronous=is_asynchronous,
        mean=settings.reduce == "mean",
        staleness=settings.staleness and min(settings.staleness, _LARGEST),
        min_workers=min(settings.min_workers or 0, _LARGEST),
        servers=map(str, cluster.servers) if len(cluster.servers) > 1 else None,
    )


@cache
def _process_id(pid: int) -> int:
    return secrets.randbits(64)


class _Mark(Request):
    is_awaited = False


class Run:
    """Joins the job, and sends calls to its servers in an order that all of them agree on."""

    def __init__(
        self,
        settings: Settings,
        endpoints: Sequence[Endpoint],
        request: pb.JoinRequest,
        directory: Directory,
        bridge: HostBridge,
        sender: Callable[[], Sender],
        is_returning: bool,
    ) -> None:
        self.connection = connection = Connection(
            endpoints, request, settings.transport, settings.timeout, is_returning
        )
        self.keys = RemoteKeys(connection)
        self.finished: list[Call] = []
        self.version = 0
        self.is_unsaved = False  # the job has keys or settings that no checkpoint has
        self._framing = Framing(connection.links, self.keys.layout, bridge, sender)
        self._welcome = connection.links[0].lifeline.welcome
        self._is_ordered = request.asynchronous or settings.min_workers is not None
        self._is_lockstep = settings.staleness == 0
        self._marks_checkpoints = self._welcome.recoverable  # every worker does, as any may leave
        keeps_copies = any(link.keeps_copies for link in connection.links)
        self._is_plain = not (self._is_ordered or keeps_copies)
        self._pushes = PushCounts(directory)
        self._fence = self._transactions = 0
        try:
            state = self._begin()
        except BaseException as error:
            connection.fail(error)
            raise
        self.first_step: int = state.step
        self.first_generation: int = state.generation if state.step else 0
        self.is_restored = bool(self._welcome.saved_steps)
        self._saved_period = self._period(self.step)

    @property
    def step(self) -> int:
        return self.first_step + self._pushes.step

    def check_size(self, call: Call) -> None:
        sizes.check_frames(call, self.keys.layout)
        if self._is_ordered:
            sizes.check_transaction(call, self.keys.layout, self.connection.links)

    def start(self, call: Call, compression: Compression | None) -> None:
        """Queue a call's frames. It appears in `finished` as the connection is waited on."""
        if self._is_plain and compression is None and (frame := only_frame(call, self.keys.layout)):
            self._pushes.count(call)
            request = SmallRequest(call, frame, self.step, self.finished)
            self.connection.links[frame.server].enqueue(self._urgency(call), (request,))
            return
        pushes, pulls = call.pushes or call.row_pushes, call.pulls or call.row_pulls
        if not pushes:
            self._start_pulls(call)
            return
        # At staleness 0 a pull waits for the others' pushes of this step, so it cannot be one
        # transaction with this worker's own.
        in_two = self._is_lockstep and pulls
        is_fused = call.is_round_trip and not in_two
        before = self.step
        self._pushes.count(call)
        if self._marks_checkpoints and self.step > before:
            self._checkpoint_if_due(before)
        then = (lambda _: self._start_pulls(call)) if in_two else self._finish
        transfer = self._new_transfer(call, then)
        transfer.fields = {"step": self.step, "learning_rate": call.learning_rate}
        self._framing.add_pushes(transfer, compression, is_fused)
        if pulls and not is_fused and not in_two:
            self._framing.add_pulls(transfer)
        self._launch(transfer, writes=True)
        if self._marks_checkpoints and self._pushes.are_level:
            self._checkpoint_if_due(self.step)

    def write(self, call: Call) -> None:
        """Assign a call's pushes at once, outside any round."""
        done: list[Transfer] = []
        transfer = Transfer(self.connection, call, done.append)
        self._framing.add_writes(transfer)
        transfer.start(self._urgency(call))
        self.connection.wait(lambda: done)

    def ask_in_step(self, kind: Any, **fields: Any) -> None:
        """Have every server act at the same point of the job."""
        connection = self.connection
        if not self._is_ordered:  # server 0 is last, so that what it reports holds for all
            connection.ask_each(connection.links[1:], kind, **fields)
            connection.ask(connection.links[0], kind, **fields)
            return
        done: list[Transfer] = []
        transfer = self._new_transfer(Call(), done.append)
        questions = [
            (link, Question(pb.Request(kind=kind, transaction=transfer.transaction, **fields)))
            for link in connection.links
        ]
        for link, question in questions:
            transfer.requests[link.index].append(question)
        self._launch(transfer, writes=False, step=0)
        connection.wait(lambda: done)
        connection.answers(questions)

    def settle(self) -> None:
        """After a barrier: wait until every server has applied the pushes from before it.

        A barrier is server 0's alone, and what is on its way to the others can be overtaken.
        """
        self.ask_in_step(pb.FLUSH)

    def _begin(self) -> Any:
        """Restore the latest checkpoint that all servers hold, if they keep any, and enter."""
        connection, state = self.connection, pb.JobState()
        saved = {link: set(link.lifeline.welcome.saved_steps) for link in connection.links}
        if common := set.intersection(*saved.values()):
            state = connection.ask_each(connection.links, pb.RESTORE, step=max(common))[0].state
        elif any(saved.values()):
            listed = "; ".join(f"{link.address} has {sorted(saved[link])}" for link in saved)
            raise CheckpointError(f"the servers have no checkpoint of the same step: {listed}")
        if self._is_ordered:
            reply = connection.ask(connection.links[0], pb.ENTER)
            connection.relay(reply.log)
            state = reply.state
        return state

    def _start_pulls(self, call: Call) -> None:
        transfer = self._new_transfer(call, self._finish)
        self._framing.add_pulls(transfer)
        self._launch(transfer, writes=False)

    def _new_transfer(self, call: Call, on_finish: Callable[[Transfer], None]) -> Transfer:
        transfer = Transfer(self.connection, call, on_finish)
        if self._is_ordered:
            self._transactions = transfer.transaction = self._transactions + 1
        return transfer

    def _launch(self, transfer: Transfer, writes: bool, step: int | None = None) -> None:
        if not self._is_ordered:
            transfer.start(self._urgency(transfer.call))
            return
        # Two such transactions, each half sent, could use up the room that either needs to finish.
        keeps_its_place = sizes.may_outgrow_its_keys(transfer.call, self.keys.layout)
        self._fence += keeps_its_place
        commit = {"writes": writes, "step": self.step if step is None else step}
        transfer.start(self._urgency(transfer.call), commit)
        self._fence += keeps_its_place

    def _urgency(self, call: Call) -> tuple[float, ...]:
        return self._fence, -call.priority, next(self.connection.order)

    def _finish(self, transfer: Transfer) -> None:
        if transfer.version > self.version:
            self.version = transfer.version
        self.finished.append(transfer.call)

    def _period(self, step: int) -> int:
        if self._welcome.checkpoint_steps:
            return step // self._welcome.checkpoint_steps
        return int(time.time() / (self._welcome.checkpoint_seconds or math.inf))

    def _checkpoint_if_due(self, step: int) -> None:
        """Mark the end of `step` on every server, so that all of them save the same one."""
        period = self._period(step)
        if period == self._saved_period and not self.is_unsaved:
            return
        transfer = self._new_transfer(Call(priority=math.inf), lambda _: None)
        for requests in transfer.requests:
            header = pb.Request(kind=pb.CHECKPOINT, step=step, transaction=transfer.transaction)
            header.period = 0 if self.is_unsaved else period
            requests.append(_Mark(header))
        self._saved_period, self.is_unsaved = period, False
        self._fence += 1  # it overtakes no earlier frame, and no later one overtakes it
        self._launch(transfer, writes=False, step=0)
