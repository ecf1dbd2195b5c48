"""A peer that dies is an error on every survivor within 10 s, and a slow one is not."""

import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import kvstore
from kvstore.stores.remote import watchdog
from support.processes import Crash, wait_until
from support.servers import job_on, status
from support.stores import assert_same, whole
from support.workers import outcomes, run_workers

LANES = ["shm", "tcp", "grpc"]
PAST_DETECTION = 9  # seconds; a frozen peer is found in 7
SIZE = 300_000


def started(stores):
    for kv in stores:
        kv.init("w", np.zeros(SIZE, "f4"))
    return stores


def step(kv):
    value = whole(kv.rank, SIZE)
    kv.pushpull("w", value)
    return value


def total(*ranks):
    return sum(whole(rank, SIZE) for rank in ranks)


def enlist(worker, job, rank, **settings):
    worker.create(rank=rank, **job, **settings)
    worker.run("kv.init('w', np.zeros(size, 'f4'))", size=SIZE)
    worker.run("mine = np.random.default_rng(kv.rank).integers(-9, 10, size).astype('f4')")
    return worker


def assert_all_fail(stores, work, kind, text):
    start = time.monotonic()
    errors = outcomes(stores, work, timeout=30)
    seconds = time.monotonic() - start
    for error in errors:
        assert isinstance(error, kind) and text in str(error), repr(error)
    assert seconds < 10


def at_once(*scenarios):
    run_workers(scenarios, lambda scenario: scenario(), timeout=170)


def shared_mappings(pid):
    with open(f"/proc/{pid}/maps") as mappings:
        return mappings.read().count("memfd:kvstore")


def test_a_killed_worker_is_named_on_every_lane_and_leaves_no_shared_memory(
    own_server, spawn, join
):
    victim, server = spawn(), own_server()
    files, job = set(os.listdir("/dev/shm")), job_on([server], 5)
    stores = started([join(job, rank, transport=lane) for rank, lane in enumerate([*LANES, "shm"])])
    enlist(victim, job, 4, transport="shm")
    assert shared_mappings(server.process.pid) == 3
    victim.kill()

    def work(kv):
        return kv.barrier() if kv.rank == 3 else step(kv)

    assert_all_fail(stores, work, kvstore.PeerLostError, "rank 4")
    assert_all_fail(stores, lambda kv: kv.pull("w"), kvstore.PeerLostError, "rank 4")
    wait_until(lambda: not status(server).jobs and not shared_mappings(server.process.pid))
    assert status(server).held_bytes == 0
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "kvstore" in name]


def test_a_killed_server_is_named_on_every_lane(own_server, join):
    server = own_server()
    job = job_on([server], 4)
    stores = started([join(job, rank, transport=lane) for rank, lane in enumerate(LANES)])
    address = str(server.address)
    waiting = stores[0].pushpull_async("w", whole(0, SIZE))
    server.end()
    work = [waiting.wait, lambda: step(stores[1]), stores[2].barrier]
    assert_all_fail(work, lambda call: call(), kvstore.ServerError, address)


def test_frozen_peers_are_found_and_busy_ones_are_waited_for(
    own_server, shared_servers, spawn, join, tmp_path
):
    """One test, so that its waits overlap."""
    to_freeze, to_thaw = own_server(), own_server(f"--checkpoint-dir={tmp_path}")
    workers = [spawn() for _ in range(4)]

    def frozen_worker():
        job = job_on(shared_servers, 4)
        stores = started([join(job, rank, transport=lane) for rank, lane in enumerate(LANES)])
        victim = enlist(workers[0], job, 3)
        victim.signal(signal.SIGSTOP)
        assert_all_fail(stores, step, kvstore.PeerLostError, "rank 3")
        victim.signal(signal.SIGCONT)
        with pytest.raises(kvstore.PeerLostError):
            victim.run("kv.pushpull('w', mine)")

    def frozen_server():
        job = job_on([to_freeze], 3)
        stores = started([join(job, rank, transport=lane) for rank, lane in enumerate(LANES)])
        os.kill(to_freeze.process.pid, signal.SIGSTOP)
        assert_all_fail(stores, step, kvstore.ServerError, str(to_freeze.address))

    def frozen_server_with_checkpoints():
        job = job_on([to_thaw], 3)
        stores = started([join(job, rank, transport=lane) for rank, lane in enumerate(LANES)])
        os.kill(to_thaw.process.pid, signal.SIGSTOP)
        handles = [kv.pushpull_async("w", whole(kv.rank, SIZE)) for kv in stores]
        wait_until(lambda: not any(kv._connection.links[0].lifeline.is_up for kv in stores))
        os.kill(to_thaw.process.pid, signal.SIGCONT)
        for handle in handles:
            handle.wait()
        for kv in stores:
            assert_same(kv.pull("w"), total(0, 1, 2))

    def dead_parent_with_a_living_child():
        job = job_on(shared_servers, 2)
        stores, parent = started([join(job, 0)]), enlist(workers[1], job, 1, transport="grpc")
        child = psutil.Process(parent.run("os.fork() or (time.sleep(40), os._exit(0))"))
        try:
            parent.kill()
            assert_all_fail(stores, step, kvstore.PeerLostError, "rank 1")
            assert child.status() != psutil.STATUS_ZOMBIE
        finally:
            child.kill()

    def elastic_job_with_a_frozen_rank_and_an_absent_one():
        job = job_on(shared_servers, 3, min_workers=1)
        (kv,) = started([join(job, 0)])
        victim = enlist(workers[3], job, 1)
        victim.signal(signal.SIGSTOP)
        assert_same(step(kv), total(0))
        victim.signal(signal.SIGCONT)
        with pytest.raises(kvstore.PeerLostError, match="rank 1"):
            victim.run("kv.pushpull('w', mine)")
        assert_same(step(kv), total(0))

    at_once(
        elastic_job_with_a_frozen_rank_and_an_absent_one,
        frozen_worker,
        frozen_server,
        frozen_server_with_checkpoints,
        dead_parent_with_a_living_child,
        lambda: hold_the_gil(PAST_DETECTION, workers[2], shared_servers, join),
        lambda: come_late_to_a_barrier(PAST_DETECTION, shared_servers, join),
    )


def hold_the_gil(seconds, worker, servers, join):
    """The worker has a store on each lane, each with a push under way."""
    job = job_on(servers, 4, timeout=seconds + 50)
    (kv,) = started([join(job, 0)])
    worker.run("stores = []")
    for rank, lane in enumerate(LANES, 1):
        enlist(worker, job, rank, transport=lane)
        worker.run("stores.append((kv, mine))")
    worker.start(
        """
        import ctypes
        handles = [kv.pushpull_async("w", mine) for kv, mine in stores]
        start = time.monotonic()
        while time.monotonic() < start + seconds:
            ctypes.PyDLL(None).sleep(seconds)
        [handle.wait() for handle in handles]
        [kv.pushpull_async("w", mine) for kv, mine in stores][-1].wait()
        """,
        seconds=seconds,
    )
    assert_same(step(kv), total(0, 1, 2, 3))
    assert_same(step(kv), total(0) + 3 * total(0, 1, 2, 3))
    worker.result()


def come_late_to_a_barrier(seconds, servers, join):
    job = job_on(servers, 4, timeout=seconds + 50)
    stores = started([join(job, rank, transport=lane) for rank, lane in enumerate([*LANES, "tcp"])])
    lanes = [link.lane for kv in stores for link in kv._connection.links]
    channels = [link.lifeline.channel for kv in stores for link in kv._connection.links]

    def work(kv):
        time.sleep(seconds if kv.rank == 3 else 0)
        kv.barrier()
        return step(kv)

    for value in run_workers(stores, work, timeout=seconds + 60):
        assert_same(value, total(0, 1, 2, 3))
    assert lanes == [link.lane for kv in stores for link in kv._connection.links]
    assert channels == [link.lifeline.channel for kv in stores for link in kv._connection.links]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_minute_with_the_gil_held_or_two_at_a_barrier_disconnect_nobody(
    shared_servers, spawn, join, caplog
):
    worker = spawn()
    at_once(
        lambda: hold_the_gil(65, worker, shared_servers, join),
        lambda: come_late_to_a_barrier(125, shared_servers, join),
    )
    assert "after 60 s: key 'w' waits for rank" in caplog.text  # some got their push out in time
    assert "after 120 s: a barrier waits for rank 3" in caplog.text


@pytest.mark.parametrize("pushed_first", [True, False])
def test_closing_while_others_push_is_an_error_that_names_the_rank_and_key(
    shared_servers, make_job, pushed_first
):
    first, second, short = started(make_job(3, servers=2))
    if pushed_first:
        handle = first.pushpull_async("w", whole(0, SIZE))
        wait_until(lambda: status(shared_servers[0], first._settings.job).waits)
    short.close()  # the error is for those who need the push
    work = [handle.wait if pushed_first else lambda: step(first), lambda: step(second)]
    text = "rank 2 closed its store without pushing key 'w'"
    assert_all_fail(work, lambda call: call(), kvstore.PeerLostError, text)


def test_closing_raises_only_if_the_failure_has_cost_this_worker_a_push(make_job):
    short, long, idle = started(make_job(3, servers=2))
    short.close()
    with pytest.raises(kvstore.PeerLostError, match="rank 0 closed"):
        long.push("w", whole(1, SIZE))
        long.close()
    idle.close()


def test_closing_while_others_wait_at_a_barrier_or_for_an_init_is_an_error(make_job):
    leader, *others = make_job(3)
    leader.close()
    work = [others[0].barrier, lambda: started([others[1]])]
    assert_all_fail(work, lambda call: call(), kvstore.PeerLostError, "rank 0")


@pytest.mark.parametrize("lane", LANES)
def test_the_last_push_of_a_worker_that_has_closed_still_counts(make_job, lane):
    slow, fast = started(make_job(2, servers=2, transport=lane))
    fast.push("w", whole(1, SIZE))
    fast.close()
    assert_same(step(slow), total(0, 1))


@pytest.mark.parametrize("lane", LANES)
def test_an_exception_in_one_workers_block_reaches_the_others(make_job, lane):
    survivor, failing = started(make_job(2, transport=lane))
    with pytest.raises(OSError, match="bad batch"), failing:
        raise OSError("bad batch")
    assert_all_fail([survivor], step, kvstore.PeerLostError, "rank 1 stopped: OSError: bad batch")


def test_a_script_that_ends_without_closing_is_no_death_unless_it_crashed(shared_servers, join):
    def scenario(ending):
        job = job_on(shared_servers, 2)
        (kv,) = started([join(job, 0)])
        script = (
            f"import kvstore, numpy; kv = kvstore.create('dist_sync', rank=1, **{job!r});"
            f"size = {SIZE}; kv.push('w', numpy.arange(size, dtype='f4')); {ending}"
        )
        ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=50)
        return ended, outcomes([kv], step)[0]

    interrupt = "kv.pushpull_async('w', numpy.zeros(size, 'f4')); raise KeyboardInterrupt"
    (ended, value), (crashed, error) = run_workers(["exit()", interrupt], scenario)
    assert (ended.returncode, ended.stderr, crashed.returncode) == (0, b"", -signal.SIGINT)
    assert_same(value, total(0) + np.arange(SIZE, dtype="f4"))
    assert isinstance(error, kvstore.PeerLostError) and "KeyboardInterrupt" in str(error)


@pytest.mark.parametrize(
    ("wait", "text"),
    [
        (step, "key 'w' waits for ranks 1, 2"),
        (lambda kv: kv.barrier(), "a barrier waits for ranks 1, 2"),
    ],
)
def test_a_slow_peer_gets_a_warning_and_then_an_error_that_name_it(
    shared_servers, join, monkeypatch, caplog, wait, text
):
    job = job_on(shared_servers, 3)
    kv, present = started([join(job, 0), join(job, 1)])
    monkeypatch.setattr(watchdog, "WARN_SECONDS", 0.4)
    kv._connection._watchdog.timeout = 1.0  # only now, as joining may take longer
    start = time.monotonic()
    with pytest.raises(kvstore.WaitTimeoutError, match=text):
        wait(kv)
    assert 1 <= time.monotonic() - start < 8
    warnings = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert 1 <= len(warnings) <= 2 and text in warnings[0].getMessage()
    assert_all_fail([present], step, kvstore.PeerLostError, "rank 0")


def test_a_timeout_holds_while_other_calls_keep_finishing(shared_servers, join):
    kv = join(job_on(shared_servers[:1], 2), 0)
    kv._connection._watchdog.timeout = 1
    kv.init(["stuck", "read"], [np.zeros(3), np.ones(3)])
    handle, deadline = kv.pushpull_async("stuck", np.ones(3)), time.monotonic() + 8
    with pytest.raises(kvstore.WaitTimeoutError, match="key 'stuck' waits for rank 1"):
        while time.monotonic() < deadline:
            kv.pull("read")
            time.sleep(0.1)
        assert handle.done(), "the push has waited for eight times the timeout"


def test_ctrl_c_ends_any_wait_and_the_others_hear_of_it(shared_servers, spawn, join):
    worker = spawn()
    waits = {
        "kv.pushpull('w', mine)": "key 'w'",
        "kv.pushpull_async('w', mine).wait()": "key 'w'",
        "kv.barrier()": "a barrier",
        "kv.init('later', mine)": "init of key 'later'",
        "kv.set_optimizer('sgd')": "set_optimizer",
    }
    for lane, (wait, text) in zip(LANES * 2, waits.items(), strict=False):
        job = job_on(shared_servers[:1], 2)
        stores = started([join(job, 0)])
        enlist(worker, job, 1, transport=lane).start(f"with kv: {wait}")
        wait_until(lambda: text in str(*status(shared_servers[0], job["job"]).waits))  # noqa: B023
        worker.signal(signal.SIGINT)
        with pytest.raises(Crash, match="KeyboardInterrupt"):
            worker.result(timeout=5)
        assert_all_fail(stores, step, kvstore.PeerLostError, "rank 1")


def test_a_forked_child_gets_an_error_and_its_parent_goes_on(shared_servers, spawn, join):
    parent = spawn()
    for lane in LANES:
        job = job_on(shared_servers, 2)
        (kv,) = started([join(job, 0)])
        codes = enlist(parent, job, 1, transport=lane).run(
            """
            import atexit, contextlib, gc
            kept = kv.empty(size)
            kept[:] = mine
            codes = []
            for _ in range(3):
                if not (child := os.fork()):
                    try:
                        with contextlib.suppress(kvstore.UnsupportedError):  # and not a hang
                            kvstore.create("dist_sync", rank=0, **job)
                            os._exit(3)
                        kv.pull("w")
                    except kvstore.StoreClosedError as error:
                        atexit._run_exitfuncs()
                        del kv, kept
                        gc.collect()
                        os._exit(7 if "fork" in str(error) else 1)
                    finally:
                        os._exit(2)
                codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            codes
            """,
            job=job_on(shared_servers, 1),
        )
        assert codes == [7, 7, 7]
        parent.start("with kv: kv.pushpull('w', kept)")
        assert_same(step(kv), total(0, 1))
        parent.result()


@pytest.mark.slow
def test_a_data_loader_forks_anew_for_each_epoch(shared_servers, spawn, join):
    parent = spawn()
    for lane in LANES:
        job = job_on(shared_servers, 2)
        (kv,) = started([join(job, 0)])
        enlist(parent, job, 1, transport=lane).start(
            """
            from torch.utils.data import DataLoader
            loader = DataLoader(range(4), None, num_workers=2, multiprocessing_context="fork")
            with kv:
                for _ in range(3):
                    for factor in loader:
                        kv.pushpull("w", mine * factor)
            """
        )
        for factor in [*range(4)] * 3:
            assert_same(step(kv), total(0) + factor * total(1))
        parent.result()


@pytest.mark.parametrize("lane", LANES)
def test_several_threads_share_each_workers_store(make_job, lane):
    stores, keys = make_job(2, servers=2, transport=lane), list(range(4))
    for kv in stores:
        kv.init(keys, [np.zeros(10**key * 300, "f4") for key in keys])

    def train(kv, key):
        for number in range(15):
            value = whole([kv.rank, number], 10**key * 300)
            expected = value + whole([1 - kv.rank, number], value.size)
            kv.pushpull(key, value)
            assert_same(value, expected)

    with ThreadPoolExecutor(8) as pool:
        for done in [pool.submit(train, kv, key) for kv in stores for key in keys]:
            done.result(timeout=60)
