"""Jobs share a server and follow one another on it, in the surroundings of real clusters."""

import socket
import subprocess
import sys

import numpy as np
import pytest

import kvstore
from support.processes import wait_until
from support.servers import job_on, status
from support.stores import assert_same, whole
from support.workers import run_workers

LANES = ["shm", "tcp", "grpc"]


def assert_sums(stores, seed=0, size=1000, steps=1):
    def train(kv):
        kv.init("w", whole(seed, size))
        assert_same(kv.pull("w"), whole(seed, size))
        for number in range(steps):
            kv.pushpull("w", value := whole([seed, number, kv.rank], size))
            assert_same(value, totals[number])

    ranks = [kv.rank for kv in stores]
    totals = [sum(whole([seed, number, rank], size) for rank in ranks) for number in range(steps)]
    run_workers(stores, train)


def test_two_jobs_see_neither_each_others_keys_nor_each_others_failures(make_job):
    ours, theirs = make_job(2, servers=2), make_job(3, servers=2)
    run_workers([0, 1], lambda n: assert_sums([ours, theirs][n], seed=n, size=1000 + n, steps=5))
    theirs[0].init("secret", np.arange(3.0))
    with pytest.raises(kvstore.UnknownKeyError):
        ours[0].pull("secret")
    with pytest.raises(EOFError), theirs[0]:
        raise EOFError
    run_workers(ours, lambda kv: kv.barrier())


def test_a_server_outlives_its_jobs_and_a_name_starts_afresh(shared_servers, join):
    job = job_on(shared_servers, 2)
    for seed in range(3):
        stores = [join(job, rank) for rank in (1, 0)]
        assert_sums(stores, seed, size=10 + seed)
        for kv in stores:
            kv.close()
        assert [status(server, job["job"]) for server in shared_servers] == [None, None]


def test_a_second_worker_with_one_rank_is_refused_and_the_first_goes_on(shared_servers, join):
    for settings in ({}, {"min_workers": 1}):
        job = job_on(shared_servers, 2, **settings)
        stores = [join(job, rank) for rank in range(2)]
        with pytest.raises(kvstore.InvalidArgumentError, match="already has a worker of rank 1"):
            join(job, 1)
        assert_sums(stores)


def test_a_worker_left_over_from_a_failed_job_does_not_reach_the_next(shared_servers, join):
    job = job_on(shared_servers, 2)
    crashed, leftover = old = [join(job, rank) for rank in range(2)]
    assert_sums(old)
    with pytest.raises(EOFError), crashed:
        raise EOFError
    wait_until(lambda: all(status(server, job["job"]).failure for server in shared_servers))
    new = [join(job, rank) for rank in (1, 0)]
    with pytest.raises(kvstore.PeerLostError, match="rank 0"):
        leftover.pushpull("w", whole(9, 1000))
    leftover.close()
    assert_sums(new, seed=1)


def test_a_worker_left_over_from_a_finished_job_does_not_reach_the_next(shared_servers, join):
    job = job_on(shared_servers, 2)
    finished, leftover = old = [join(job, rank) for rank in range(2)]
    assert_sums(old)
    finished.close()
    first = join(job, 0)
    with pytest.raises(kvstore.InvalidArgumentError, match="already has a worker of rank 1"):
        join(job, 1)
    with pytest.raises(kvstore.PeerLostError, match="rank 0 closed"):
        leftover.pushpull("w", whole(9, 1000))
    assert_sums([first, join(job, 1)], seed=1)


def test_an_attached_server_waits_for_a_rank_that_is_still_to_come(own_server, join):
    server = own_server()
    job = job_on([server], 2)
    with join(job, 0) as early:
        early.init("w", whole(0, 9))
        server.process.release()
    with pytest.raises(subprocess.TimeoutExpired):
        server.process.wait(1)
    with join(job, 1, transport="grpc") as late:
        assert_same(late.pull("w"), whole(0, 9))
    assert server.process.wait(8) == 0


def test_proxy_variables_are_ignored(shared_servers, join, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy"):
            for spelling in (name, name.upper()):
                monkeypatch.setenv(spelling, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        job = job_on(shared_servers, 3)
        assert_sums([join(job, rank, transport=lane) for rank, lane in enumerate(LANES)])
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_shared_memory_is_not_limited_by_a_small_dev_shm():
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    docker = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"]
    if subprocess.run([*docker, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a private /dev/shm")
    script = """if True:
        import numpy as np, kvstore
        with kvstore.create("dist_sync", transport="shm") as kv:
            values = np.arange(20_000_000, dtype="i4")
            kv.init("w", values)
            shared = kv.empty(values.shape, "int32")
            shared[:] = -values
            kv.pushpull("w", shared)
            assert np.array_equal(kv.pull("w"), -values)
    """
    subprocess.run([*docker, sys.executable, "-c", script], check=True, timeout=100)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_64_worker_processes_share_one_server_and_all_hear_of_a_death(own_server, spawn):
    job = job_on([own_server()], 64, timeout=400)
    workers = [spawn() for _ in range(64)]
    train = """
        kv = kvstore.create("dist_sync", **settings)
        ramp = np.arange(300_000, dtype="f4") % 11
        kv.init("w", ramp)
        def step():
            kv.pushpull("w", value := ramp * (kv.rank + kv.step))
            return np.array_equal(value, ramp * (sum(range(64)) + 64 * (kv.step - 1)))
        all([step() for _ in range(20)])
    """
    for rank, worker in enumerate(workers):
        worker.start(train, settings={**job, "rank": rank, "transport": LANES[rank % 3]})
    assert all([worker.result(400) for worker in workers])
    workers.pop(40).kill()
    for worker in workers:
        worker.start("step()")
    for worker in workers:
        with pytest.raises(kvstore.PeerLostError, match="rank 40"):
            worker.result(10)
