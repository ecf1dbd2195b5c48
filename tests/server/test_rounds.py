"""`Rounds` beside a model that treats each part on its own, and shares nothing."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvstore_server.rounds import Round, Rounds, Waiter
from support.orders import every_order


@dataclass(eq=False)
class Request(Waiter):
    rank: int
    is_push: bool
    first_step: int = 0
    step: int = 0


class Checked:
    """Makes each call on `Rounds` and on the model, and compares what they say has happened."""

    def __init__(self, workers):
        self.rounds = Rounds(range(workers))
        self.members = dict.fromkeys(range(workers), 0)  # each rank's first step
        self.steps = Counter()  # of the last push, by rank and part
        self.unapplied = []  # (part, push)
        self.waiting = {}  # each request's parts that still hold it up
        self.due = []

    def next_step(self, rank, part):
        return max(self.steps[rank, part] + 1, self.members[rank])

    def push(self, rank, parts):
        (step,) = {self.next_step(rank, part) for part in parts}
        push = Request(rank, True, self.members[rank], step)
        for part in parts:
            self.steps[rank, part] = step
            self.unapplied.append((part, push))
        self.waiting[push] = set(parts)
        self._compare(self.rounds.push(frozenset(parts), push))

    def pull(self, rank, parts):
        """With no `parts`, it waits for all of them."""
        pull = Request(rank, False, self.members[rank])
        self.waiting[pull] = set(parts or (part for part, _ in self.unapplied))
        self._compare(self.rounds.pull(frozenset(parts) or None, pull))

    def finish(self, applied):
        self.due.remove(applied)
        for part in applied.parts:
            for push in applied.pushes:
                self.unapplied.remove((part, push))
        self._compare(self.rounds.finish(applied))

    def leave(self, rank, _=None):
        del self.members[rank]
        self._compare(self.rounds.leave(rank))

    def enter(self, rank):
        self.members[rank] = max(self.steps.values(), default=0) + 1
        self.rounds.enter(rank, self.members[rank])

    def is_pulling(self, rank):
        return any(each.rank == rank and not each.is_push for each in self.waiting)

    def next_round(self, part):
        """The pushes of the part's lowest step, and the members that have yet to add theirs."""
        pushes = [push for each, push in self.unapplied if each == part]
        step = min(push.step for push in pushes)
        pushes = sorted((push for push in pushes if push.step == step), key=lambda push: push.rank)
        needed = {rank for rank, first in self.members.items() if first <= step}
        return pushes, sorted(needed - {push.rank for push in pushes})

    def _holds_up(self, request, part):
        pushes = [push for each, push in self.unapplied if each == part]
        if request.is_push:
            return request in pushes
        return any(push.rank == request.rank or push.step < request.first_step for push in pushes)

    def _compare(self, events):
        for request, parts in self.waiting.items():
            parts -= {part for part in parts if not self._holds_up(request, part)}
        ready = [request for request, parts in self.waiting.items() if not parts]
        assert Counter(each for each in events if not isinstance(each, Round)) == Counter(ready)
        for request in ready:
            del self.waiting[request]

        self.due += [each for each in events if isinstance(each, Round)]
        expected = {part: self.next_round(part) for part, _ in self.unapplied}
        due = [(part, each.pushes) for each in self.due for part in each.parts]
        assert len(dict(due)) == len(due)
        assert dict(due) == {part: of for part, (of, missing) in expected.items() if not missing}
        waits = {part: ranks for parts, ranks in self.rounds.waits() for part in parts}
        assert waits == {part: missing for part, (_, missing) in expected.items()}
        assert self.rounds.is_idle == (not self.unapplied)


class Scripted(Checked):
    """Workers follow scripts such as "push 01, pull 0", in which each digit is a part."""

    def __init__(self, scripts):
        super().__init__(len(scripts))
        self.scripts = [[line.split() for line in script.split(",")] for script in scripts]

    def moves(self):
        ranks = [r for r, script in enumerate(self.scripts) if script and not self.is_pulling(r)]
        return [partial(self._go_on, r) for r in ranks] + [
            partial(self.finish, r) for r in self.due
        ]

    def _go_on(self, rank):
        action, *parts = self.scripts[rank].pop(0)
        getattr(self, action)(rank, [int(digit) for digit in "".join(parts)])


CASES = {
    "three workers": ["push 0, pull 0"] * 3,
    "opposite orders": ["push 0, push 1, pull 01", "push 1, push 0, pull 01"],
    "bundles that cut across each other": ["push 01, push 2", "push 12, push 0, pull 02"],
    "one runs ahead": ["push 0, push 0, pull 0", "push 0, pull 0, push 0, pull 0"],
    "a pull of less than was pushed": ["push 01, pull 0, push 0", "push 0, push 0, pull 0, push 1"],
    "a flush": ["push 0, push 1, pull", "push 01, pull"],
    "one leaves": ["push 01, leave", "push 0, push 1, pull 0, push 0, pull 01"],
}


@pytest.mark.parametrize("scripts", CASES.values(), ids=CASES)
def test_every_arrival_order_follows_the_model_and_ends(scripts):
    ends = list(every_order(lambda: Scripted(scripts)))
    assert len(ends) > 10
    assert all(end.rounds.is_idle and not end.waiting and not any(end.scripts) for end in ends)


WORKERS = 4
PARTS = st.sets(st.integers(0, 4), min_size=1)


class AnyJob(RuleBasedStateMachine):
    """Workers push and pull any bundles, leave, and come back."""

    def __init__(self):
        super().__init__()
        self.job = Checked(WORKERS)

    def free(self):
        return [rank for rank in self.job.members if not self.job.is_pulling(rank)]

    @precondition(free)
    @rule(data=st.data(), parts=PARTS, everyone=st.booleans())
    def push(self, data, parts, everyone):
        for rank in self.free() if everyone else [data.draw(st.sampled_from(self.free()))]:
            step = min(self.job.next_step(rank, part) for part in parts)
            self.job.push(rank, [part for part in parts if self.job.next_step(rank, part) == step])

    @precondition(free)
    @rule(data=st.data(), parts=PARTS | st.just(()))
    def pull(self, data, parts):
        self.job.pull(data.draw(st.sampled_from(self.free())), parts)

    @precondition(lambda self: self.job.due)
    @rule(data=st.data())
    def finish(self, data):
        self.job.finish(data.draw(st.sampled_from(self.job.due)))

    @rule(rank=st.integers(0, WORKERS - 1))
    def come_or_go(self, rank):
        if rank in self.free():
            self.job.leave(rank)
        elif rank not in self.job.members:
            self.job.enter(rank)

    @invariant()
    def nothing_is_kept_for_finished_requests(self):
        assert set(self.job.rounds.queued()) == set(self.job.waiting)

    def teardown(self):
        for rank in list(self.job.members):
            self.job.leave(rank)
        while self.job.due:
            self.job.finish(self.job.due[0])
        assert self.job.rounds.is_idle and not self.job.waiting


TestAnyJobFollowsTheModel = AnyJob.TestCase
TestAnyJobFollowsTheModel.settings = settings(
    max_examples=80, derandomize=True, deadline=None, database=None
)
