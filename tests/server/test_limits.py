"""Past a limit the refusal is quick and clear, and nothing has been allocated."""

import os
import socket
import struct
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

import kvstore
from kvstore.initializer import constant
from kvstore.stores.remote.keys import RemoteKeys
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.lanes import ATTACH
from kvstore_server.jobs import Jobs
from kvstore_server.loop import Loop
from kvstore_server.shard import Budget
from support.processes import wait_until
from support.servers import RawWorker, frame, job_on, parts, status
from support.stores import assert_same, noise, whole

MIB = 1 << 20


@pytest.fixture
def server(small_server):
    """The server with 256 MiB, once the jobs of earlier tests have gone."""
    wait_until(lambda: status(small_server).held_bytes < 8 * MIB)
    return small_server


@pytest.mark.parametrize("lane", ["shm", "tcp", "grpc"])
def test_a_fast_worker_is_held_back_and_loses_nothing(server, make_job, lane):
    job, grad, pushed = uuid.uuid4().hex, whole(0, MIB // 4), [0, 0]
    fast, slow = make_job(2, [server], job=job, transport=lane)
    for kv in (fast, slow):
        kv.init("w", np.zeros_like(grad))
        kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1))

    def push(kv):
        for step in range(200):
            kv.push("w", grad * step)
            pushed[kv.rank] += 1

    with ThreadPoolExecutor() as threads:
        running = threads.submit(push, fast)
        wait_until(lambda: status(server, job).workers[0].bytes_in_flight > 60 * MIB)
        with pytest.raises(TimeoutError):
            running.result(0.2)
        assert pushed[0] <= 67 and status(server, job).workers[0].bytes_in_flight <= 67 * MIB
        push(slow)
        running.result(50)
    assert_same(fast.pull("w"), -2 * sum(range(200)) * grad)


@pytest.mark.parametrize("kind", [pb.PUSH, pb.PULL], ids=["pushes", "unacknowledged replies"])
def test_a_client_that_ignores_back_pressure_is_cut_off(server, kind):
    with RawWorker(server, num_workers=2) as worker:
        worker.ask(pb.CREATE, keys=[pb.Key(number=0, shape=[MIB // 4])])
        with suppress(ConnectionError):
            for _ in range(68):
                worker.send(kind, bytes(MIB if kind == pb.PUSH else 0), parts=parts(0))
        wait_until(lambda: "bytes are in flight" in status(server, worker.job).failure)
    RawWorker(server, job=worker.job).ask(pb.GOODBYE)  # so that the job waits no more for rank 1


def test_memory_is_limited_over_all_jobs_and_comes_back_when_one_ends(server, make_job):
    (first,), (second,) = make_job(1, [server]), make_job(1, [server])
    first.init("w", constant(150 * MIB // 4))
    with pytest.raises(kvstore.LimitError, match=r"'w'.*--max-memory.*268,435,456"):
        second.init("w", constant(150 * MIB // 4))
    first.close()
    second.init("w", constant(150 * MIB // 4))


def test_optimizer_state_counts_whether_it_comes_before_or_after_the_keys(server, make_job):
    (kv,) = make_job(1, [server])
    kv.init("small", noise(0, 3))
    kv.set_optimizer("adam")
    with pytest.raises(kvstore.LimitError, match="--max-memory"):
        kv.init("w", constant(100 * MIB // 4))
    kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1))
    kv.init("w", constant(100 * MIB // 4))
    with pytest.raises(kvstore.LimitError, match="optimizer's state"):
        kv.set_optimizer("adam")
    kv.push("small", noise(1, 3))
    assert_same(kv.pull("small"), noise(0, 3) - noise(1, 3))


@pytest.mark.parametrize("servers", [1, 2])
@pytest.mark.parametrize(("count", "size"), [(1, 1 << 38), (3000, 50_000)], ids=["huge", "many"])
def test_a_refused_init_allocates_nothing_on_any_server(
    shared_servers, server, make_job, servers, count, size
):
    job, used = uuid.uuid4().hex, [shared_servers[0], server][-servers:]
    (kv,) = make_job(1, used, job=job)
    with pytest.raises(kvstore.LimitError, match="--max-memory"):
        kv.init(list(range(count)), [constant(size, 1.0)] * count)
    assert [status(each, job).held_bytes for each in used] == [0] * servers
    kv.init(0, noise(0, 3))
    assert_same(kv.pull(0), noise(0, 3))


def test_an_init_that_loses_a_race_for_memory_leaves_no_key_behind(server, make_job, monkeypatch):
    (kv,), (rival,) = make_job(1, [server]), make_job(1, [server])
    rehearse = RemoteKeys._rehearse

    def lose(keys, batches):
        rehearse(keys, batches)
        rival.init("w", constant(150 * MIB // 4))

    monkeypatch.setattr(RemoteKeys, "_rehearse", lose)
    with pytest.raises(kvstore.LimitError):
        kv.init(list(range(1025)), [noise(0, 3)] * 1024 + [constant(150 * MIB // 4)])
    for key in (1024, 0):
        kv.init(key, noise(key, 3))
        assert_same(kv.pull(key), noise(key, 3))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (lambda: [pb.Key()] * 1_000_001, "at most 1,000,000 keys"),
        (lambda: [pb.Key(text="k" * 1025)], "the limit is 1024"),
        (lambda: [pb.Key(shape=[1] * 65)], "too large"),
        (lambda: [pb.Key(shape=[2**63, 2**63, 0])], "too large"),
    ],
    ids=["count", "length", "dimensions", "elements"],
)
def test_the_server_does_not_rely_on_a_client_to_check_its_keys(server, keys, words):
    with RawWorker(server) as worker:
        error = worker.ask(pb.CREATE, keys=keys()).error
        assert error.code == pb.Error.LIMIT and words in error.message
        assert status(server, worker.job).held_bytes == 0
        assert worker.ask(pb.CREATE, keys=[pb.Key(text="k" * 1024)]).keys


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_workers": 65_537}, "65,?536"),
        ({"num_workers": 10**12}, "65,?536"),
        ({"job": "é" * 129}, "256 bytes"),
    ],
)
def test_too_many_ranks_or_too_long_a_name_makes_no_job(server, settings, words):
    job = {**job_on([server], 1), **settings}
    with pytest.raises(kvstore.LimitError, match=words):
        kvstore.create("dist_sync", rank=0, **job)
    assert status(server, job["job"]) is None


def test_a_server_refuses_one_job_too_many():
    jobs = Jobs(Loop(), Budget(MIB), None)
    for number in range(1024):
        jobs.join(pb.JoinRequest(job=str(number), num_workers=2), "a peer", None)
    with pytest.raises(kvstore.LimitError, match="1024 jobs"):
        jobs.join(pb.JoinRequest(job="one more", num_workers=2), "a peer", None)
    assert jobs.join(pb.JoinRequest(job="7", num_workers=2, rank=1), "a peer", None).session


@pytest.mark.parametrize("lane", ["tcp", "grpc"])
def test_the_store_never_sends_a_header_that_is_too_large(make_job, lane):
    (kv,) = make_job(1, 2, transport=lane)
    keys = [f"{number:01024}" for number in range(5000)]
    values = list(noise(0, (5000, 2)))
    kv.init(keys, values)
    optimizer = kvstore.optimizer.create("sgd")
    optimizer.set_wd_mult(dict.fromkeys(keys, 0.0))
    with pytest.raises(kvstore.LimitError, match="wd_mult"):
        kv.set_optimizer(optimizer)
    with pytest.raises(kvstore.LimitError, match="too large"):
        kv.init("w", constant((2**70, 2)))
    assert_same(np.array(kv.pull(keys)), np.array(values))


@pytest.mark.parametrize(
    ("opening", "words"),
    [
        (struct.pack("<I", 4 * MIB + 1), "the limit is 4194304"),
        (frame(pb.Request(id=9, kind=pb.PUSH, parts=parts(0), payload_size=2**40)), "the limit"),
        (frame(pb.Request(id=9, kind=pb.PUSH, parts=parts(0), payload_size=2**30)), "8 elements"),
        (frame(pb.Request(id=9, kind=pb.SEND, payload_size=MIB + 1)), "this payload"),
        (
            frame(pb.Request(kind=pb.PUSH_ROWS, parts=parts(0), row_count=1, payload_size=2**30)),
            "not 1 rows",
        ),
        (
            frame(
                pb.Request(kind=pb.PULL_ROWS, parts=parts(0), row_count=MIB, payload_size=8 * MIB)
            ),
            "fewer than",
        ),
    ],
    ids=["header", "payload", "push", "message", "rows", "row ids"],
)
def test_a_length_is_refused_before_its_bytes_come(server, opening, words):
    with RawWorker(server) as worker:
        worker.ask(pb.CREATE, keys=[pb.Key(number=0, shape=[4, 2])])
        worker.socket.sendall(opening)
        assert words in worker.receive().error.message


def is_closed_unanswered(connection):
    with suppress(ConnectionResetError):
        return connection.recv(100) == b""
    return True


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX], ids=["tcp", "shm"])
def test_a_socket_lane_reads_no_frame_without_a_session(server, family):
    with RawWorker(server) as worker, socket.socket(family) as stranger:
        welcome = worker.welcome
        stranger.settimeout(30)
        is_tcp = family == socket.AF_INET
        stranger.connect(("127.0.0.1", welcome.lane_port) if is_tcp else f"\0{welcome.unix_socket}")
        nearly = bytes([welcome.session[0] ^ 1]) + welcome.session[1:]
        create = pb.Request(id=1, kind=pb.CREATE, keys=[pb.Key(number=0)])
        stranger.sendall(ATTACH.pack(nearly, 0) + frame(create))
        assert is_closed_unanswered(stranger)
        assert worker.ask(pb.PING).id == 1 and status(server, worker.job).keys == 0


def test_shared_memory_that_could_shrink_is_refused(server):
    with RawWorker(server) as worker, socket.socket(socket.AF_UNIX) as lane:
        lane.settimeout(30)
        lane.connect(f"\0{worker.welcome.unix_socket}")
        with open(os.memfd_create("unsealed"), "wb") as memory:
            memory.truncate(MIB)
            socket.send_fds(lane, [ATTACH.pack(worker.welcome.session, 0)], [memory.fileno()])
        assert is_closed_unanswered(lane)


@pytest.mark.slow
def test_strangers_that_trickle_bytes_are_dropped_and_take_few_threads(server):
    with RawWorker(server) as worker:
        process, address = psutil.Process(server.pid), ("127.0.0.1", worker.welcome.lane_port)
        before = process.num_threads()
        strangers = [socket.create_connection(address, 30) for _ in range(400)]
        with pytest.raises(ConnectionError):
            for _ in range(ATTACH.size // 2):
                strangers[0].send(b"x")
                time.sleep(1)
                assert process.num_threads() - before < 270
        for stranger in strangers:
            stranger.close()
        assert worker.ask(pb.PING).id == 1


NASTY = "x\nforged: \x1b[2J%s%n{0}\u202e"


def test_names_and_messages_stay_plain_text_in_the_log(server, make_job):
    mark = uuid.uuid4().hex
    first, second = make_job(2, [server], job=mark + NASTY)
    first.init(NASTY, noise(0, 3))
    first.push(NASTY, noise(0, 3))
    (wait,) = wait_until(lambda: status(server, mark + NASTY).waits)
    with suppress(ValueError), second:
        raise ValueError(NASTY)
    with pytest.raises(kvstore.PeerLostError, match="forged") as caught:
        first.pull(NASTY)
    wait_until(lambda: any(mark.encode() in line and b"ValueError" in line for line in server.log))
    lines = [line.decode()[:-1] for line in server.log if b"forged" in line]
    assert all(mark in line for line in lines)
    assert all(
        text.isprintable() and "%s%n{0}" in text for text in [wait, str(caught.value), *lines]
    )
