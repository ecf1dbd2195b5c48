"""Whoever carries the log and whoever dies, every server releases what server 0 has committed."""

from collections import deque
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from kvstore import ProtocolError
from kvstore.wire import kvstore_pb2 as pb
from kvstore_server.order import Order
from support.orders import every_order


class Cluster:
    """Servers, and workers that each make `calls` transactions. The model is the list `committed`.

    Each worker has a first-in, first-out lane to each server. A death loses what is in them.
    """

    def __init__(self, servers, workers, calls, deaths):
        self.orders = [Order() for _ in range(servers)]
        self.released = [[] for _ in range(servers)]
        self.committed = []
        self.deaths = deaths
        self.calls = dict.fromkeys(range(workers), calls)  # still to make, by living worker
        self.lanes = {(w, s): deque() for w in range(workers) for s in range(1, servers)}
        self.told = dict.fromkeys(range(workers), 0)
        self.relayed = {}
        for worker in range(workers):
            self._begin(worker)

    def moves(self):
        moves = [partial(self._deliver, *ends) for ends, lane in self.lanes.items() if lane]
        for worker, calls in self.calls.items():
            lanes = [self.lanes[worker, server] for server in range(1, len(self.orders))]
            if calls and not any(kind == "share" for lane in lanes for kind, _ in lane):
                moves.append(partial(self._commit, worker))
        if moves and self.deaths and len(self.calls) > 1:
            moves.append(partial(self._kill, min(self.calls)))
        return moves

    def assert_level(self):
        assert all(released == self.committed for released in self.released)
        assert all(order.is_idle for order in self.orders)

    def _begin(self, worker):
        if transaction := self.calls[worker]:
            self.relayed[worker] = self.told[worker]
            self.orders[0].hold(worker, transaction, (worker, transaction))
            self._send(worker, "share", (worker, transaction))

    def _commit(self, worker):
        transaction = self.calls[worker]
        self.calls[worker] -= 1
        self.committed.append((worker, transaction))
        self.orders[0].trim(self.relayed[worker])
        self._append(pb.LogEntry(worker=worker, transaction=transaction), [worker])
        self._begin(worker)

    def _kill(self, worker):
        self.deaths -= 1
        del self.calls[worker]
        self.lanes = {ends: lane for ends, lane in self.lanes.items() if ends[0] != worker}
        self._append(pb.LogEntry(event=pb.LogEntry.LEFT, worker=worker), self.calls)

    def _append(self, entry, carriers):
        first = self.orders[0]
        first.append(entry, relay=True)
        self._release(0)
        for worker in carriers:
            self._send(worker, "log", first.since(self.told[worker]))
            self.told[worker] = first.position

    def _send(self, worker, kind, content):
        for server in range(1, len(self.orders)):
            self.lanes[worker, server].append((kind, content))

    def _deliver(self, worker, server):
        kind, content = self.lanes[worker, server].popleft()
        if kind == "share":
            self.orders[server].hold(*content, content)
        else:
            for entry in content:
                self.orders[server].learn(entry)
        self._release(server)

    def _release(self, server):
        released = self.released[server]
        while item := self.orders[server].release():
            released += item[1]
        assert released == self.committed[: len(released)]


@pytest.mark.parametrize(("servers", "calls", "deaths"), [(2, 1, 1), (2, 2, 0)])
def test_every_order_of_two_workers_ends_with_all_servers_level(servers, calls, deaths):
    histories = set()
    for end in every_order(lambda: Cluster(servers, 2, calls, deaths)):
        end.assert_level()
        histories.add(tuple(end.committed))
    assert len(histories) >= 3


class AnyCluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cluster = Cluster(servers=3, workers=4, calls=20, deaths=2)

    @precondition(lambda self: self.cluster.moves())
    @rule(choice=st.integers(0, 99))
    def move(self, choice):
        moves = self.cluster.moves()
        moves[choice % len(moves)]()

    def teardown(self):
        self.cluster.deaths = 0
        while moves := self.cluster.moves():
            moves[-1]()
        self.cluster.assert_level()
        assert len(self.cluster.orders[0].since(0)) < 20  # the log does not grow with the job


TestAnyClusterEndsLevel = AnyCluster.TestCase
TestAnyClusterEndsLevel.settings = settings(
    max_examples=30, stateful_step_count=80, derandomize=True, deadline=None, database=None
)


def test_a_gap_in_the_log_is_refused_and_releases_nothing():
    order = Order()
    order.hold(7, 1, "request")
    with pytest.raises(ProtocolError, match="entry 2 came after 0"):
        order.learn(pb.LogEntry(position=2, worker=7, transaction=1))
    assert order.release() is None
