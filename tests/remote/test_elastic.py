"""`leave()` and `min_workers`: jobs that go on while workers go and come."""

import numpy as np
import pytest

import kvstore
from support.processes import wait_until
from support.servers import job_on, status
from support.stores import assert_same, whole
from support.workers import outcomes, run_workers

LANES = ["shm", "tcp", "grpc"]
SIZE = 600_000  # on both servers


def begin(kv):
    kv.init("w", np.zeros(SIZE, "f4"))
    return kv


def gradient(rank, step):
    return 6 * whole([rank, step], SIZE)  # so that its means are whole too


def step(kv):
    value = gradient(kv.rank, kv.step)
    kv.pushpull("w", value)
    return value


def assert_step_is_mean(stores):
    expected = sum(gradient(kv.rank, stores[0].step) for kv in stores) / len(stores)
    for value in run_workers(stores, step):
        assert_same(value, expected)


def crash(kv):
    with pytest.raises(EOFError), kv:
        raise EOFError


@pytest.mark.parametrize("min_workers", [None, 1])
@pytest.mark.parametrize("lane", LANES)
def test_workers_with_uneven_batches_leave_and_the_mean_is_over_the_rest(
    make_job, lane, min_workers
):
    def train(kv):
        values = [step(begin(kv) if not kv.step else kv) for _ in range(kv.rank + 1)]
        if kv.rank == 2:  # it now does all that rank 0 did
            kv.barrier()
            kv.init("late", np.arange(3.0))
            assert_same(kv.pull("late"), np.arange(3.0))
        kv.leave()
        return values

    stores = make_job(3, servers=2, transport=lane, reduce="mean", min_workers=min_workers)
    for values in run_workers(stores, train):
        for number, value in enumerate(values):
            assert_same(value, sum(gradient(r, number) for r in range(number, 3)) / (3 - number))


def test_a_job_outlives_a_killed_leader_which_then_rejoins_at_a_step(shared_servers, spawn, join):
    victim, job = spawn(), job_on(shared_servers, 3, min_workers=2, reduce="mean")
    victim.create(rank=0, **job)
    victim.run("kv.init('w', np.zeros(size, 'f4'))", size=SIZE)
    stores = [begin(join(job, rank, transport=LANES[rank])) for rank in (1, 2)]
    victim.run("kv.push('w', np.arange(size, dtype='f4') % 7 * 3); kv.init('x', np.zeros(1))")
    victim.kill()

    last_words = np.arange(SIZE, dtype="f4") % 7 * 3
    for value in run_workers(stores, step):
        assert_same(value, (last_words + gradient(1, 0) + gradient(2, 0)) / 3)
    assert_step_is_mean(stores)

    before = stores[0].pull("w")
    back = begin(join(job, 0))
    assert back.step == 2
    assert_same(back.pull("w"), before)
    assert_step_is_mean([back, *stores])
    run_workers([back, *stores], lambda kv: kv.barrier())


def test_a_worker_that_joins_in_mid_step_takes_part_from_the_next(shared_servers, join):
    job = job_on(shared_servers, 3, min_workers=1, reduce="mean")
    fast, slow, gone = (begin(join(job, rank)) for rank in range(3))
    gone.leave()
    fast.push("w", gradient(0, 0))
    wait_until(lambda: status(shared_servers[0], job["job"]).waits)
    late = begin(join(job, 2))
    pulled = late.pull_async("w")
    step(slow)
    assert_same(pulled.wait(), (gradient(0, 0) + gradient(1, 0)) / 2)
    assert_step_is_mean([fast, slow, late])


def test_a_latecomer_finds_the_optimizer_and_its_schedule_where_they_are(shared_servers, join):
    def start(rank):
        kv = begin(join(job, rank))
        scheduler = kvstore.lr_scheduler.FactorScheduler(step=1, factor=0.5, base_lr=1.0)
        kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1.0, lr_scheduler=scheduler))
        return kv

    job, expected = job_on(shared_servers, 2, min_workers=1), np.zeros(SIZE, "f4")
    stores = [start(0), start(1)]
    for number in range(4):  # the workers are replaced in turn
        crash(stores[number % 2])
        wait_until(lambda: all(len(status(s, job["job"]).workers) == 1 for s in shared_servers))
        stores[number % 2] = start(number % 2)
        expected -= 0.5**number * (gradient(0, number) + gradient(1, number))
        for value in run_workers(stores, step):
            assert_same(value, expected)


@pytest.mark.parametrize("go", [crash, lambda kv: kv.leave()], ids=["crash", "leave"])
def test_fewer_than_min_workers_is_an_error(make_job, go):
    *rest, last = map(begin, make_job(3, servers=2, min_workers=3))
    go(last)
    for error in outcomes(rest, step):
        assert isinstance(error, kvstore.PeerLostError) and "min_workers=3" in str(error)


def test_a_death_fails_an_asynchronous_job_unless_it_has_min_workers(make_job):
    for min_workers in (None, 1):
        survivor, victim = map(begin, make_job(2, 2, "dist_async", min_workers=min_workers))
        crash(victim)
        [met] = outcomes([survivor], lambda kv: kv.barrier())
        [pushed] = outcomes([survivor], step)
        if min_workers:
            assert_same(pushed, gradient(0, 0))
        else:
            assert {type(met), type(pushed)} == {kvstore.PeerLostError}
            assert "rank 1" in str(pushed)
