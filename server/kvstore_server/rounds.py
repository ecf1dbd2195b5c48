"""Who has pushed what, and who may pull. There is no I/O, thread or clock here.

Think of each part as having a queue of requests for each rank. A pull at the head of its queue is
served. When every member has a push at the head, those pushes are a round. A request is ready
once it has left the queues of all its parts. So a round counts workers and not pushes, and a pull
sees the round of its own worker's last push, however far the others have run ahead.

Parts whose queues are the same share them, as a *cohort*. Workers usually send the same bundles,
so a bundle of a thousand parts costs what one part does; a request that cuts across a cohort
splits it. A cohort with empty queues is dropped, so nothing grows with the number of steps.

Every method returns the events that it caused. Handle them in order, and call `finish` for each
`Round` once it is applied.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar


class Waiter:
    """A push or a pull."""

    rank: int
    is_push: bool
    step: int = 0  # of a push
    first_step: int = 0  # when its worker became a member
    unserved: int = 0  # parts, counted here


W = TypeVar("W", bound=Waiter)


class Round(NamedTuple, Generic[W]):
    parts: frozenset[int]
    pushes: list[W]  # in rank order


@dataclass(eq=False, slots=True)
class _Cohort(Generic[W]):
    parts: frozenset[int]
    queues: dict[int, deque[W]] = field(default_factory=dict)  # by rank; none is empty
    is_applying: bool = False


class Rounds(Generic[W]):
    def __init__(self, ranks: Iterable[int]) -> None:
        self.members = dict.fromkeys(ranks, 0)  # each rank's first step
        self._has_latecomers = False
        self._cohorts: dict[frozenset[int], _Cohort[W]] = {}
        self._owners: dict[int, _Cohort[W]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._cohorts

    def push(self, parts: frozenset[int], push: W) -> list[Round[W] | W]:
        push.unserved = len(parts)
        events: list[Round[W] | W] = []
        for cohort in self._cover(parts):
            cohort.queues.setdefault(push.rank, deque()).append(push)
            self._advance(cohort, events)
        return events

    def pull(self, parts: frozenset[int] | None, pull: W) -> list[Round[W] | W]:
        """`parts` of None stands for all."""
        pull.unserved = 0
        for cohort in self._touching(parts):
            if pull.rank in cohort.queues or self._is_behind(cohort, pull):
                if parts is not None:  # it must not wait for parts that it does not read
                    cohort = self._within(cohort, parts)
                cohort.queues.setdefault(pull.rank, deque()).append(pull)
                pull.unserved += len(cohort.parts)
        return [] if pull.unserved else [pull]

    def finish(self, applied: Round[W]) -> list[Round[W] | W]:
        events: list[Round[W] | W] = []
        cohorts = self._touching(applied.parts)
        for cohort in cohorts:
            cohort.is_applying = False
            for push in applied.pushes:
                self._pop(cohort, push.rank, events)
        for cohort in cohorts:
            self._advance(cohort, events)
        return events

    def enter(self, rank: int, first_step: int) -> None:
        """Rounds from `first_step` on need this rank. Its pulls wait for the earlier ones."""
        self.members[rank] = first_step
        self._has_latecomers |= first_step > 0

    def leave(self, rank: int) -> list[Round[W] | W]:
        """The rank's queued pushes still count, but no round waits for more."""
        self.members.pop(rank, None)
        events: list[Round[W] | W] = []
        for cohort in self._touching(None):
            self._advance(cohort, events)
        return events

    def queued(self) -> Iterator[W]:
        for cohort in self._cohorts.values():
            for queue in cohort.queues.values():
                yield from queue

    def waits(self, rank: int | None = None) -> Iterator[tuple[frozenset[int], list[int]]]:
        """Unfinished rounds (that hold up `rank`, if given), each with the ranks that it lacks."""
        for cohort in self._cohorts.values():
            if rank is None or rank in cohort.queues:
                pushes = self._next_pushes(cohort)
                step = min(push.step for push in pushes)
                present = {push.rank for push in pushes}
                needed = (rank for rank, first in self.members.items() if first <= step)
                yield cohort.parts, sorted(set(needed) - present)

    def _touching(self, parts: frozenset[int] | None) -> list[_Cohort[W]]:
        if parts is None or not self._cohorts:
            return list(self._cohorts.values())
        if same := self._cohorts.get(parts):
            return [same]
        return list(dict.fromkeys(filter(None, map(self._owners.get, parts))))

    def _cover(self, parts: frozenset[int]) -> list[_Cohort[W]]:
        """Cohorts that together are exactly `parts`."""
        if same := self._cohorts.get(parts):
            return [same]
        if not self._cohorts:
            return [self._open(_Cohort(parts))]
        cohorts = [self._within(cohort, parts) for cohort in self._touching(parts)]
        rest = parts.difference(*(cohort.parts for cohort in cohorts)) if cohorts else parts
        if rest:
            cohorts.append(self._open(_Cohort(rest)))
        return cohorts

    def _within(self, cohort: _Cohort[W], parts: frozenset[int]) -> _Cohort[W]:
        """What of a cohort lies in `parts`, split off from the rest if there is any."""
        if cohort.parts <= parts:
            return cohort
        inside = cohort.parts & parts
        del self._cohorts[cohort.parts]
        cohort.parts -= inside
        self._cohorts[cohort.parts] = cohort
        queues = {rank: queue.copy() for rank, queue in cohort.queues.items()}
        return self._open(_Cohort(inside, queues, cohort.is_applying))

    def _open(self, cohort: _Cohort[W]) -> _Cohort[W]:
        self._cohorts[cohort.parts] = cohort
        self._owners.update(dict.fromkeys(cohort.parts, cohort))
        return cohort

    def _advance(self, cohort: _Cohort[W], events: list[Round[W] | W]) -> None:
        if cohort.is_applying:
            return
        queues = cohort.queues
        for rank, queue in list(queues.items()):
            while queue and not queue[0].is_push and not self._is_behind(cohort, queue[0]):
                self._pop(cohort, rank, events)
        if not queues:
            self._close(cohort)
        elif self._has_latecomers or self.members.keys() <= queues.keys():
            pushes = self._next_pushes(cohort)
            if self._has_latecomers:
                step, present = min(push.step for push in pushes), {push.rank for push in pushes}
                if any(
                    first <= step and rank not in present for rank, first in self.members.items()
                ):
                    return
            cohort.is_applying = True
            events.append(Round(cohort.parts, pushes))

    def _next_pushes(self, cohort: _Cohort[W]) -> list[W]:
        pushes = [queue[0] for _, queue in sorted(cohort.queues.items()) if queue[0].is_push]
        if self._has_latecomers:
            return [push for push in pushes if not self._is_behind(cohort, push)]
        return pushes

    def _is_behind(self, cohort: _Cohort[W], waiter: W) -> bool:
        """Whether rounds from before the waiter's worker came are still to be applied."""
        return waiter.first_step > 0 and any(
            other.is_push and other.step < waiter.first_step and other.rank != waiter.rank
            for queue in cohort.queues.values()
            for other in queue
        )

    def _pop(self, cohort: _Cohort[W], rank: int, events: list[Round[W] | W]) -> None:
        queue = cohort.queues[rank]
        waiter = queue.popleft()
        if not queue:
            del cohort.queues[rank]
        waiter.unserved -= len(cohort.parts)
        if not waiter.unserved:
            events.append(waiter)

    def _close(self, cohort: _Cohort[W]) -> None:
        del self._cohorts[cohort.parts]
        if self._cohorts:
            for part in cohort.parts:
                del self._owners[part]
        else:
            self._owners.clear()
