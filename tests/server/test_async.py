"""`dist_async` across servers: one order of pushes, bounded staleness, and whole versions."""

import itertools
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import kvstore
from kvstore.stores.remote.link import Link
from kvstore.wire import kvstore_pb2 as pb
from support.processes import Worker, wait_until
from support.servers import RawWorker, job_on, status
from support.stores import assert_same, whole
from support.workers import run_workers

KEYS, SIZES = ["cut", "here", "there"], [600_000, 5, 7]


def model(version):
    return [version + np.arange(size, dtype="float32") / 2**20 for size in SIZES]


def version_of(values):
    """Fails unless all of `values` are one version of the model."""
    version = int(values[0][0])
    for got, expected in zip(values, model(version), strict=True):
        assert_same(got, expected)
    return version


def test_all_servers_apply_racing_pushes_once_and_in_one_order(three_servers, make_job):
    stores = make_job(3, three_servers, "dist_async")

    def work(kv):
        kv.init("sum", np.zeros(100_000, "float32"))
        kv.init("last", np.zeros(100_000, "float32"), optimize=False)
        kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1))
        for step in range(20):
            values = [np.full(100_000, 3 * step + kv.rank, "float32") for _ in range(2)]
            kv.pushpull(["sum", "last"], values)
            assert np.ptp(values[0]) == 0 and (values[1] == 3 * step + kv.rank).all()
        kv.barrier()
        return kv.pull(["sum", "last"]), kv.version

    for (total, last), version in run_workers(stores, work):
        assert (total == -sum(range(60))).all() and np.ptp(last) == 0 and version == 60


def count_pushes(kv):
    """Makes a key in which element r counts rank r's pushes, and returns this worker's push."""
    kv.init("counts", np.zeros(kv.num_workers, "float32"))
    kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1))
    return -np.eye(kv.num_workers, dtype="float32")[kv.rank]


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_a_worker_gets_as_far_ahead_as_staleness_and_no_further(
    shared_servers, make_job, staleness
):
    job = uuid.uuid4().hex
    fast, slow = make_job(2, 2, "dist_async", job=job, staleness=staleness)
    ahead, behind = count_pushes(fast), count_pushes(slow)
    for _ in range(staleness):
        fast.pushpull("counts", ahead.copy())
    with ThreadPoolExecutor() as threads:
        blocked = threads.submit(fast.pushpull, "counts", ahead)
        (wait,) = wait_until(lambda: status(shared_servers[0], job).waits)
        assert f"step {staleness + 1}" in wait and "rank 1" in wait and not blocked.done()
        slow.push("counts", behind)
        blocked.result(50)
    assert ahead.tolist() == [staleness + 1, 1]


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("apart", [False, True], ids=["pushpull", "push and pull"])
def test_no_pull_lacks_a_push_that_is_older_than_staleness(make_job, staleness, apart):
    def work(kv):
        push = count_pushes(kv)
        for step in range(1, 31):
            if apart:
                kv.push("counts", push)
                counts = kv.pull("counts")
            else:
                kv.pushpull("counts", push, counts := np.empty_like(push))
            assert counts[kv.rank] == step and counts.min() >= step - staleness

    run_workers(make_job(3, 2, "dist_async", staleness=staleness), work)


def test_a_push_that_was_overtaken_does_not_set_its_worker_back(shared_servers):
    job = {"job": uuid.uuid4().hex, "num_workers": 2, "asynchronous": True, "staleness": 2}
    with (
        RawWorker(shared_servers[0], rank=0, worker=1, **job) as first,
        RawWorker(shared_servers[0], rank=1, worker=2, **job) as second,
    ):
        for step in (2, 1):  # as when the later call has the higher priority
            first.ask(pb.COMMIT, transaction=step, step=step, writes=True)
        second.send(pb.COMMIT, transaction=1, step=4, writes=True)
        assert second.ask(pb.PING).version == 3  # the commit's reply comes first


def test_a_call_too_large_to_be_one_version_is_refused_and_publishes_nothing(make_job):
    (kv,) = make_job(1, kind="dist_async")
    size = 12_000_000  # each id takes 8 bytes, and its row 1
    kv.init("t", kvstore.initializer.constant(size, dtype="int8"))
    rows = kvstore.RowSparse(np.arange(size), np.ones(size, "int8"), (size,))
    with pytest.raises(kvstore.LimitError, match="one call"):
        kv.push("t", rows)
    assert not kv.pull("t").any() and kv.version == 0 and kv.step == 0


def test_a_call_too_large_to_be_one_version_leaves_the_schedule_and_residuals_alone(make_job):
    (kv,), shape = make_job(1, kind="dist_async"), (1000, 1000)
    kv.init(["w", "t"], [np.zeros(2, "f4"), kvstore.initializer.constant(shape)])
    schedule = kvstore.lr_scheduler.FactorScheduler(step=1, factor=0.5, base_lr=1.0)
    kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1.0, lr_scheduler=schedule))
    kv.set_gradient_compression({"type": "2bit", "threshold": 1.0})
    outs = [np.empty(shape, "f4")] * 20
    with pytest.raises(kvstore.LimitError, match="one call"), kv.group():
        kv.push("w", np.array([0.75, 0], "f4"))
        kv.row_sparse_pull("t", outs, row_ids=np.arange(1000))
    kv.push("w", np.array([0.75, 1], "f4"))
    assert kv.step == 1 and kv.pull("w").tolist() == [0, -1]


def test_two_calls_that_fit_only_one_at_a_time_do_not_block_each_other(make_job, monkeypatch):
    (kv,), shape = make_job(1, kind="dist_async", timeout=20), (1000, 1000)
    tables = {"first": whole(0, shape), "urgent": whole(1, shape)}
    kv.init(list(tables), list(tables.values()))
    widen, urgent = Link.widen, []

    def pull(key, priority):
        kv.row_sparse_pull(key, [out := np.empty(shape, "f4")] * 19, priority, np.arange(1000))
        assert_same(out, tables[key])

    def overtake(link):
        if not urgent and len(link.unanswered) > 4:
            urgent.append(pool.submit(pull, "urgent", 1))
            wait_until(lambda: kv._dispatcher._inbox)
        widen(link)

    monkeypatch.setattr(Link, "widen", overtake)
    with ThreadPoolExecutor() as pool:
        pull("first", 0)
        urgent[0].result()


@pytest.mark.parametrize("lane", ["shm", "tcp", "grpc"])
def test_readers_see_only_whole_versions_and_learn_which(make_job, lane):
    def work(kv):
        kv.init(KEYS, model(0))
        while kv.version < 25:
            if kv.rank == 0:
                kv.push(KEYS, model(kv.version + 1))
            else:
                announced = kv.wait_for_version()
                assert announced > kv.version
                assert version_of(kv.pull(KEYS)) == kv.version >= announced

    run_workers(make_job(3, 2, "dist_async", transport=lane), work)


def test_a_group_of_dense_and_sparse_pushes_is_one_version(make_job):
    publisher, reader = make_job(2, 2, "dist_async")
    publisher.init(KEYS, model(0))
    with publisher.group():
        publisher.push("cut", model(1)[0])
        publisher.push("here", [model(1)[1], np.zeros(5, "float32")])
        publisher.push("there", kvstore.RowSparse(np.arange(7), model(1)[2], (7,)))
    assert version_of(reader.pull(KEYS)) == reader.version == 1


def test_a_wait_for_a_version_can_time_out_and_be_tried_again(make_job):
    publisher, reader = make_job(2, 2, "dist_async")
    publisher.init(KEYS, model(0))
    for _ in range(2):
        with pytest.raises(kvstore.WaitTimeoutError, match="above 0"):
            reader.wait_for_version(timeout=0.05)
    for version in (1, 2):
        publisher.push(KEYS, model(version))
    assert reader.wait_for_version() == reader.wait_for_version(newer_than=np.int64(1)) == 2
    publisher.close()
    with pytest.raises(kvstore.PeerLostError, match="rank 0"):
        reader.wait_for_version(newer_than=2)
    assert version_of(reader.pull(KEYS)) == 2


def test_with_min_workers_a_new_publisher_goes_on_from_the_last_version(shared_servers):
    job = job_on(shared_servers, 2, min_workers=1)
    with kvstore.create("dist_async", rank=1, **job) as reader:
        for version in (1, 2):
            with kvstore.create("dist_async", rank=0, **job) as publisher:
                publisher.init(KEYS, model(0))
                publisher.push(KEYS, model(version))
            assert reader.wait_for_version() == version_of(reader.pull(KEYS)) == version
            with pytest.raises(kvstore.PeerLostError, match="none is left"):
                reader.wait_for_version()


class Death(BaseException):
    """Not an error of the library's, so the worker drops its connections without a word."""


def die_before_frame(number, kv):
    frames = itertools.count()

    def send(request, link):
        if next(frames) == number:
            for each in kv._connection.links:
                each.lane.flush()
            raise Death
        Link.send(link, request)

    for link in kv._connection.links:
        link.send = lambda request, link=link: send(request, link)


@pytest.mark.parametrize("lane", ["shm", "tcp"])
def test_a_publisher_that_stops_at_any_frame_leaves_a_whole_version(make_job, lane):
    seen = []
    for frame in itertools.count():
        publisher, reader = make_job(2, 2, "dist_async", transport=lane)
        publisher.init(KEYS, model(0))
        publisher.push(KEYS, model(1))
        die_before_frame(frame, publisher)
        try:
            publisher.push(KEYS, model(2))
        except Death:
            seen.append(version_of(reader.pull(KEYS)))
            assert seen[-1] == reader.version
        else:
            del publisher._connection.links[0].send, publisher._connection.links[1].send
            break
    assert seen == sorted(seen) and set(seen) == {1, 2}


def test_a_version_is_whole_if_its_publisher_is_killed_when_one_server_has_it(shared_servers):
    job = job_on(shared_servers, 2)
    with closing(Worker()) as publisher, kvstore.create("dist_async", rank=1, **job) as reader:
        publisher.create("dist_async", rank=0, **job)
        publisher.start(
            """
            kv.init(keys, [np.zeros(size, "float32") for size in sizes])
            kv._connection.relay = lambda log: os.kill(os.getpid(), 9)
            kv.push(keys, [1 + np.arange(size, dtype="float32") / 2**20 for size in sizes])
            """,
            keys=KEYS,
            sizes=SIZES,
        )
        assert publisher.process.wait(60) == -signal.SIGKILL
        assert version_of(reader.pull(KEYS)) == 1
        with pytest.raises(kvstore.PeerLostError, match="rank 0"):
            reader.wait_for_version()
        assert version_of(reader.pull(KEYS)) == 1
