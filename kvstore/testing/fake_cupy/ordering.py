"""What happens before what.

Each stream is a queue of numbered work. A clock maps queues to the last work on each that is known
to be finished. Work carries the clock that held when it was issued, so whether two accesses race
depends only on the waits that the program made, never on the order in which the fake runs them.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

# Clocks are shared, so they are never changed in place.
Clock = dict["Queue", int]


class GpuMisuse(BaseException):
    """Something that would hang, crash or corrupt data on a real GPU.

    Not an `Exception`, so that the error handling of the code under test cannot swallow it.
    """


def join(clock: Clock, other: Clock) -> Clock:
    """All that either clock knows: `clock` itself, if `other` adds nothing."""
    later = {queue: number for queue, number in other.items() if number > clock.get(queue, 0)}
    return clock | later if later else clock


def has_run(clock: Clock) -> bool:
    return all(queue.finished >= number for queue, number in clock.items())


class Stamp(NamedTuple):
    """Names one piece of work."""

    queue: "Queue"
    number: int
    label: str

    def __str__(self) -> str:
        return f"{self.label} on {self.queue.name}"

    def is_known_to(self, clock: Clock) -> bool:
        return self.number <= clock.get(self.queue, 0)


@dataclass(eq=False)
class Work:
    stamp: Stamp
    after: Clock
    issued_at: int
    # Returns None once finished, or else the work on other queues that must run first.
    run: Callable[["Work"], Clock | None]


@dataclass(eq=False)
class Queue:
    """The state of one stream."""

    device: int
    name: str
    blocking: bool
    pending: deque[Work] = field(default_factory=deque)
    finished: int = 0
    # What the next work will come after.
    tail: Clock = field(default_factory=dict)
    last_use: Stamp | None = None
    # The last work that may still use a block which has gone back to this stream's pool.
    recycled: Stamp | None = None
    polled: Clock | None = None


def advance(target: Clock) -> bool:
    """Run the work in `target`, and as little else as possible. False if it is stuck."""
    wanted = target
    while not has_run(target):
        before, progressed = wanted, False
        for queue, number in before.items():
            while queue.finished < number and has_run(queue.pending[0].after):
                work, needs = queue.pending[0], None
                try:
                    needs = work.run(work)
                finally:
                    if needs is None:
                        queue.pending.popleft()
                        queue.finished += 1
                if needs is not None:
                    wanted = join(wanted, needs)
                    break
                progressed = True
        if not progressed and wanted is before:
            return False
    return True


class History:
    """The last write to each byte of one allocation, and the reads since, as sorted segments."""

    def __init__(self, start: int, stop: int, written: Stamp | None) -> None:
        self._edges = [start, stop]
        self._segments: list[tuple[Stamp | None, dict[Queue, Stamp]]] = [(written, {})]

    def record(self, start: int, stop: int, work: Work, writes: bool) -> None:
        """Note an access, which must come after every earlier one that it conflicts with."""
        first, last = self._split(start), self._split(stop)
        for written, reads in self._segments[first:last]:
            if written is not None:
                _require_order(written, "writes", work, writes)
            if writes:
                for read in reads.values():
                    _require_order(read, "reads", work, writes)
            else:
                reads[work.stamp.queue] = work.stamp
        if writes:
            self._segments[first:last] = [(work.stamp, {})]
            del self._edges[first + 1 : last]

    def _split(self, address: int) -> int:
        index = bisect_left(self._edges, address)
        if index == bisect_right(self._edges, address):
            written, reads = self._segments[index - 1]
            self._edges.insert(index, address)
            self._segments.insert(index, (written, dict(reads)))
        return index


def _require_order(other: Stamp, verb: str, work: Work, writes: bool) -> None:
    if other.queue is not work.stamp.queue and not other.is_known_to(work.after):
        raise GpuMisuse(
            f"race: {work.stamp} {'writes' if writes else 'reads'} memory that {other} {verb}, "
            "with no event wait or sync between them"
        )
