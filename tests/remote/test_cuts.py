"""A connection that is cut at any byte is resumed, with no push lost or counted twice."""

import numpy as np
import pytest

import kvstore
from benchmarks import chaos
from benchmarks.proxy import Cutter, Proxy, free_port, shared_lanes_through
from support.servers import OwnServer, job_on
from support.stores import assert_same, whole
from support.workers import run_workers

LANES = ["shm", "tcp", "grpc"]


@pytest.fixture(scope="module")
def proxied():
    """A server, the address of a proxy before it, and the cutter of each lane."""
    lane_port = free_port()
    with Proxy(lane_port) as lane:
        server = OwnServer(f"--lane-port={lane_port}", f"--advertise-lane-port={lane.port}")
        cutters = {"shm": Cutter(), "tcp": lane.cutter, "grpc": Cutter()}
        try:
            front = Proxy(server.address.port, cutters["grpc"])
            with front, shared_lanes_through(cutters["shm"]):
                yield server, f"127.0.0.1:{front.port}", cutters
        finally:
            server.close()


@pytest.fixture(params=LANES)
def lane(request):
    return request.param


@pytest.fixture
def make_stores(proxied, join, lane):
    server, address, cutters = proxied

    def make(num_workers, shape, kind="dist_sync"):
        job = job_on([server], num_workers, servers=[address], transport=lane)
        stores = [join(job, rank, kind) for rank in range(num_workers)]
        for kv in stores:
            kv.init("w", np.zeros(shape, "f4"))
            kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1.0))
        return stores, cutters[lane]

    return make


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_cut_at_each_byte_of_a_step_changes_no_sum(make_stores, lane, direction):
    (kv,), cutter = make_stores(1, 3)
    expected, out = np.zeros(3, "f4"), np.zeros(3, "f4")

    def step():
        kv.pushpull("w", gradient := whole(kv.step, 3), out)
        assert_same(out, np.subtract(expected, gradient, expected))

    before = cutter.carried[direction]
    step()
    # gRPC takes longer to reconnect, and hands over only whole messages.
    for nbytes in range(0, cutter.carried[direction] - before, 5 if lane == "grpc" else 1):
        cuts = cutter.cuts
        cutter.cut_after(nbytes, direction)
        while cutter.cuts == cuts:
            step()
    step()


@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
def test_a_cut_push_is_sent_again_as_it_was_though_the_caller_has_reused_its_array(
    make_stores, lane, kind
):
    size = 3_000_000  # more than a window, and on shm more than goes through shared memory
    stores, cutter = make_stores(2, size, kind)
    generator, cuts = np.random.default_rng(0), cutter.cuts
    gradients = [whole(rank, size) for rank in range(2)]

    def step(kv):
        scratch = gradients[kv.rank] * (kv.step + 1)
        kv.push("w", scratch)
        scratch[:] = np.nan
        kv.barrier()
        return kv.pull("w")

    while cutter.cuts < cuts + 6:
        nbytes = generator.integers(200 if lane == "shm" else 8 * size)
        cutter.cut_after(nbytes, ["up", "down"][(cutter.cuts - cuts) % 2])
        values, steps = run_workers(stores, step), stores[0].step
        for value in values:
            assert_same(value, 0 - sum(gradients) * (steps * (steps + 1) // 2))


def test_cut_sparse_and_in_place_calls_change_no_sum(make_stores, lane):
    (kv,), cutter = make_stores(1, (5000, 64))
    generator, cuts = np.random.default_rng(0), cutter.cuts
    expected, in_place = np.zeros((5000, 64), "f4"), kv.empty((5000, 64))
    while cutter.cuts < cuts + 10:
        nbytes = generator.integers(30 if lane == "shm" else 1_500_000)
        cutter.cut_after(nbytes, ["up", "down"][(cutter.cuts - cuts) % 2])
        ids, rows = np.sort(generator.permutation(5000)[:2000]), whole(kv.step, (2000, 64))
        kv.push("w", kvstore.RowSparse(ids, rows, (5000, 64)))
        expected[ids] -= rows
        assert_same(kv.row_sparse_pull("w", row_ids=ids).data, expected[ids])
        in_place[:] = whole(kv.step, (5000, 64))
        expected -= in_place
        kv.pushpull("w", in_place)
        assert_same(in_place, expected)


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_cut_while_joining_is_no_death(make_stores, proxied, lane, direction):
    cutter = proxied[2][lane]
    before = cutter.carried[direction]
    make_stores(1, 3)
    for nbytes in np.linspace(0, cutter.carried[direction] - before, 12, endpoint=False):
        cuts = cutter.cuts
        cutter.cut_after(int(nbytes), direction)
        (kv,), _ = make_stores(1, 3)
        while cutter.cuts == cuts or not kv.step:
            kv.pushpull("w", whole(0, 3), out := np.zeros(3, "f4"))
            assert_same(out, 0 - kv.step * whole(0, 3))
        kv.close()


def test_a_cut_while_closing_is_no_error_and_no_death(make_stores, lane):
    for direction in ("up", "down"):
        for nbytes in range(0, 9, 4):
            (stays, goes), cutter = make_stores(2, 3)
            goes.push("w", whole(1, 3))
            cuts = cutter.cuts
            cutter.cut_after(nbytes, direction)
            goes.leave()
            stays.pushpull("w", whole(0, 3), out := np.zeros(3, "f4"))
            assert_same(out, 0 - whole(0, 3) - whole(1, 3))
            assert cutter.cuts == cuts + 1


@pytest.mark.parametrize(
    "name", ["sync-checkpoints", pytest.param("async", marks=pytest.mark.slow)]
)
def test_a_short_chaos_run_ends_with_exact_sums(name):
    faults, pushes, _ = chaos.survive(chaos.SCENARIOS[name], 6, seed=0)
    assert faults.keys() >= {*chaos.CUTS, "kill worker"}
    assert min(pushes) > 6
