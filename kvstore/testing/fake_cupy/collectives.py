"""What NCCL does with a group: match the ranks' calls, then run them on the streams.

Each rank's calls in a group are one piece of stream work. Ranks meet to exchange data, but a
meeting orders nothing: that one rank has finished says nothing about another.
"""

import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvstore.testing.fake_cupy.machine import Machine
from kvstore.testing.fake_cupy.memory import HostArray, Span
from kvstore.testing.fake_cupy.ordering import Clock, GpuMisuse, Queue, Work, has_run, join

_OPERATIONS = (np.add, np.multiply, np.maximum, np.minimum, np.add)
_AVERAGE = 4


@dataclass(eq=False)
class Clique:
    """The communicators that were created together."""

    size: int
    one_thread: bool
    ranks: dict[int, "Rank"] = field(default_factory=dict)
    failed: bool = False
    # Meetings that some rank has yet to join, by channel and position in the channel.
    forming: dict[object, "Meeting"] = field(default_factory=dict)
    recent: deque["Meeting"] = field(default_factory=lambda: deque(maxlen=64))

    def check_teardown(self) -> None:
        alive = [number for number, rank in self.ranks.items() if not rank.closed]
        if 0 < len(alive) < len(self.ranks):
            raise GpuMisuse(f"only some ranks were torn down: {alive} were left")


@dataclass(eq=False)
class Rank:
    clique: Clique
    number: int
    device: int
    closed: bool = False
    aborted: bool = False
    grouping_thread: threading.Thread | None = None
    launched: Clock = field(default_factory=dict)
    positions: Counter[object] = field(default_factory=Counter)


@dataclass(eq=False)
class Call:
    rank: Rank
    queue: Queue
    name: str
    count: int
    dtype: np.dtype[Any]
    op: int | None
    root: int | None  # For send and recv, the peer.
    send: Span | None
    recv: Span | None

    @property
    def is_transfer(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def terms(self) -> tuple[object, ...]:
        """What the ranks must agree on."""
        if self.is_transfer:
            return self.count, self.dtype
        return self.name, self.count, self.dtype, self.op, self.root


@dataclass(eq=False)
class Meeting:
    """One send and its recv, or all the collectives of one group."""

    size: int
    members: list[tuple[Work, list[Call]]] = field(default_factory=list)
    stalled: bool = False
    done: bool = False


def launch(machine: Machine, calls: list[Call]) -> None:
    """Put a closed group on its streams."""
    _require_independent(calls)
    by_rank: dict[Rank, list[Call]] = defaultdict(list)
    for call in calls:
        by_rank[call.rank].append(call)
    stalled, machine.stall_next_launch = machine.stall_next_launch, False
    for rank, own in by_rank.items():
        _launch_rank(machine, rank, own, stalled)
    machine.lock.notify_all()
    for clique in {rank.clique for rank in by_rank if rank.clique.one_thread}:
        for meeting in clique.forming.values():
            call = meeting.members[0][1][0]
            if call.is_transfer:
                raise GpuMisuse(f"rank {call.rank.number} has an unpaired {call.name}")
            present = {own[0].rank.number for _, own in meeting.members}
            raise GpuMisuse(
                f"ranks {sorted(clique.ranks.keys() - present)} are missing from {call.name}: "
                "one thread must issue every rank's call in one group"
            )


def _launch_rank(machine: Machine, rank: Rank, calls: list[Call], stalled: bool) -> None:
    meetings: list[Meeting] = []

    def run(work: Work) -> Clock | None:
        needs: Clock = {}
        for meeting in meetings:
            if rank.aborted or meeting.done or meeting.stalled:
                continue
            if len(meeting.members) < meeting.size or any(
                own[0].rank.aborted for _, own in meeting.members
            ):
                continue
            if all(has_run(member.after) for member, _ in meeting.members):
                meeting.done = True
                _hold(machine, meeting)
            for member, _ in meeting.members:
                needs = join(needs, member.after)
        return None if rank.aborted or all(meeting.done for meeting in meetings) else needs

    # A rank's calls become one kernel, which all of its streams in the group wait for.
    first, *others = dict.fromkeys(call.queue for call in calls)
    for queue in others:
        first.tail = join(first.tail, machine.position(queue))
    names = "/".join(dict.fromkeys(call.name for call in calls))
    work = machine.enqueue(first, f"NCCL {names}", run)
    for queue in others:
        queue.tail = first.tail
    rank.launched = join(rank.launched, {first: work.stamp.number})

    def attend(channel: object, side: str, size: int, own: list[Call]) -> None:
        key = channel, rank.positions[channel, side]
        rank.positions[channel, side] += 1
        meeting = rank.clique.forming.setdefault(key, Meeting(size))
        meeting.stalled |= stalled
        meeting.members.append((work, own))
        meetings.append(meeting)
        if len(meeting.members) == size:
            del rank.clique.forming[key]
            # Ranks that disagree never finish.
            was_stalled, meeting.stalled = meeting.stalled, True
            _require_agreement(meeting)
            meeting.stalled = was_stalled
            if not rank.clique.one_thread:
                _require_one_launch_order(machine, rank.clique, meeting)

    if collectives := [call for call in calls if not call.is_transfer]:
        attend("collectives", "", rank.clique.size, collectives)
    for call in calls:
        if call.is_transfer:
            ends = (rank.number, call.root) if call.name == "send" else (call.root, rank.number)
            attend(ends, call.name, 2, [call])


def _require_independent(calls: list[Call]) -> None:
    ranges = []
    for call in calls:
        send, recv = call.send, call.recv
        if send and recv and send.start < recv.stop and recv.start < send.stop:
            own_slice = call.rank.number * call.count * call.dtype.itemsize
            offset = {"reduceScatter": own_slice, "allGather": -own_slice}.get(call.name, 0)
            if recv.start - send.start != offset:
                raise GpuMisuse(f"the buffers of {call.name} overlap, but not in place")
            ranges.append((min(send.start, recv.start), max(send.stop, recv.stop), True))
        else:
            ranges += [(span.start, span.stop, span is recv) for span in (send, recv) if span]
    used_to = written_to = 0
    for start, stop, writes in sorted(ranges):
        if start < (used_to if writes else written_to):
            raise GpuMisuse(
                f"one NCCL call writes memory at {start:#x} that another in its group uses; "
                "calls in a group run in no order"
            )
        used_to = max(used_to, stop)
        written_to = max(written_to, stop) if writes else written_to


def _require_agreement(meeting: Meeting) -> None:
    (_, first), *others = meeting.members
    for _, own in others:
        who = f"ranks {first[0].rank.number} and {own[0].rank.number} disagree"
        if len(own) != len(first):
            raise GpuMisuse(f"{who} on the number of calls in a group: {len(first)}, {len(own)}")
        for one, other in zip(first, own, strict=True):
            if one.terms != other.terms:
                raise GpuMisuse(f"{who} on an NCCL call: {one.terms}, {other.terms}")


def _require_one_launch_order(machine: Machine, clique: Clique, meeting: Meeting) -> None:
    def times(of: Meeting) -> dict[int, int]:
        return {work.stamp.queue.device: work.issued_at for work, _ in of.members}

    ours = times(meeting)
    for other in machine.cliques.values():
        for theirs in map(times, other.recent if other is not clique else ()):
            if len({ours[device] < theirs[device] for device in ours.keys() & theirs.keys()}) > 1:
                raise GpuMisuse("two communicator sets were launched in different orders")
    clique.recent.append(meeting)


def _hold(machine: Machine, meeting: Meeting) -> None:
    members = sorted(meeting.members, key=lambda member: member[1][0].rank.number)
    for work, own in members:
        for call in own:
            for span, writes in (call.send, False), (call.recv, True):
                if span:
                    span.touch(work, writes)
    matched = list(zip(*(own for _, own in members), strict=True))
    machine.random.shuffle(matched)
    for calls in matched:
        _exchange(calls)


def _exchange(calls: tuple[Call, ...]) -> None:
    first = calls[0]
    inputs = [call.send.data.view(call.dtype) for call in calls if call.send]
    if not inputs:
        return
    result = np.concatenate(inputs) if first.op is None else _reduce(inputs, first.op)
    for call in calls:
        if call.recv:
            start = call.rank.number * call.count if call.name == "reduceScatter" else 0
            output = call.recv.data.view(call.dtype)
            output[:] = result[start : start + output.size]


def _reduce(inputs: list[HostArray], op: int) -> HostArray:
    """In the data's own type, as NCCL does: half-precision sums round at every step."""
    ranks, is_integer = len(inputs), inputs[0].dtype.kind in "iu"
    with np.errstate(all="ignore"):
        if op == _AVERAGE and not is_integer:
            inputs = [values * values.dtype.type(1 / ranks) for values in inputs]
        result = inputs[0].copy()
        for values in inputs[1:]:
            _OPERATIONS[op](result, values, out=result)
        if op == _AVERAGE and is_integer:
            result = (result - np.fmod(result, ranks)) // ranks
    return result
