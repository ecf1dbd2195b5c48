"""Hypothesis against the frame decoders, and against a server that has another job to look after.

Set FUZZ_EXAMPLES for a longer, unseeded run.
"""

import os
import select
import socket
import struct
import uuid
from contextlib import ExitStack, closing, suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import kvstore
from kvstore.stores.remote.dial import dial
from kvstore.stores.remote.lifeline import Endpoint, Lifeline
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.buffers import SHARED_BYTES, SharedHeap
from kvstore.wire.lanes import LaneCut, SocketLane
from support.servers import RawWorker, frame, job_on, parts
from support.stores import assert_same, whole

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # a server that is stuck would be waited for at each step of shrinking
    suppress_health_check=[HealthCheck.too_slow],
)


class Frames:
    """Receives frames, each payload into several pieces."""

    def __init__(self, pieces=1):
        self.received = []
        self._pieces = pieces

    def place(self, header):
        self._payload = np.zeros(header.payload_size, np.uint8)
        return [piece.data for piece in np.array_split(self._payload, self._pieces)]

    def accept(self, header):
        self.received.append((header, self._payload.tobytes()))


SIZES = st.sampled_from([0, 1, 100, 8170, 8185, 8192, 8200, 20_000])  # around the read-ahead


@fuzz
@given(
    st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=5),
    st.lists(st.integers(1, 9) | st.integers(1, 30_000), max_size=20),
    st.sampled_from([1, 3, 600]),
)
def test_frames_come_out_the_same_however_the_stream_is_cut(sizes, cuts, pieces):
    random = np.random.default_rng(0).bytes
    frames = [(pb.Request(parts=random(head), payload_size=n), random(n)) for head, n in sizes]
    stream, receiver = b"".join(frame(*each) for each in frames), Frames(pieces)
    near, far = socket.socketpair()
    with near, closing(SocketLane(far, pb.Request)) as lane:
        for cut in [*cuts, *[30_000] * 7]:
            near.sendall(stream[:cut])
            stream = stream[cut:]
            while select.select([lane], [], [], 0)[0]:
                lane.receive(receiver)
    assert receiver.received == frames


KEYS = [
    pb.Key(number=0, shape=[6, 4]),
    pb.Key(number=1, shape=[5, 3], dtype=pb.FLOAT16),
    pb.Key(number=2, shape=[4], dtype=pb.INT32),
    pb.Key(number=3, shape=[3, 100_000]),  # parts 3 and 4
]


def offsets(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def valid(kind, payload=b"", **fields):
    return pb.Request(kind=kind, payload_size=len(payload), **fields), payload


def adam(**hyperparameters):
    numbers = {name: pb.Hyperparameter(number=x) for name, x in hyperparameters.items()}
    return pb.Optimizer(name="adam", hyperparameters=numbers)


VALID = [
    valid(pb.PUSH, bytes(96), parts=parts(0), learning_rate=0.1),
    valid(pb.PUSH_PULL, bytes(16), parts=parts(2), arrays=2),
    valid(pb.PUSH_PULL, bytes(60), parts=parts(1), encoding=pb.WIDE),
    valid(pb.PUSH_PULL, bytes(30), parts=parts(1)),
    valid(pb.PUSH, bytes(48), parts=parts(0), encoding=pb.AS_FLOAT16),
    valid(pb.PUSH, bytes(9470), parts=parts(4, 0), encoding=pb.TWO_BIT, threshold=1),
    valid(pb.PUSH, bytes(32768), parts=parts(3), encoding=pb.ONE_BIT),
    valid(pb.PUSH, parts(23, 0), parts=parts(0), encoding=pb.NONZERO),
    valid(pb.PUSH_ROWS, offsets(1, 5) + bytes(32), parts=parts(0), row_count=2),
    valid(pb.PUSH_ROWS, offsets(4) + bytes(12), parts=parts(1), row_count=1, encoding=pb.WIDE),
    valid(pb.PUSH_ROWS, parts=parts(3, 4), row_count=0),
    valid(pb.PULL_ROWS, offsets(0, 2), parts=parts(3, 4), row_count=2),
    valid(pb.PULL, parts=parts(0, 4)),
    valid(pb.PULL, parts=parts(1), array="mean"),
    valid(pb.WRITE, bytes(96), parts=parts(0), array="mean"),
    valid(pb.WRITE, offsets(3) + bytes(4), parts=parts(2), row_count=1),
    valid(pb.CREATE, keys=[pb.Key(text="k", shape=[9], initializer={"distribution": "normal"})]),
    valid(pb.CONFIGURE, optimizer=adam(beta1=0.5), generation=1),
    valid(pb.CONFIGURE, optimizer=pb.Optimizer(name="lamb"), generation=2),
    valid(pb.SET_COUNTS, keys=[pb.Key(number=0, updates=5)]),
    valid(pb.LOOKUP, keys=KEYS[:2], wait=True),
    valid(pb.NORMS, norms=[pb.Norms(key=KEYS[0], sums=[1, 2])]),
    valid(pb.LOG, log=[pb.LogEntry(position=1, worker=1, transaction=1)]),
    valid(pb.COMMIT, transaction=1, writes=True, step=1),
    valid(pb.SEND, b"message", peer=1),
    *map(valid, [pb.RECEIVE, pb.BARRIER, pb.WATCH, pb.ENTER, pb.FLUSH, pb.INQUIRE, pb.DISCARD]),
    *map(valid, [pb.CHECKPOINT, pb.RESTORE, pb.GOODBYE]),
]
IN_SHARED_MEMORY = [
    (pb.Request(kind=pb.PUSH_PULL, parts=parts(0, 4), payload_size=151_520, **places), b"")
    for places in (
        {"payload_offsets": offsets(0), "reply_offsets": offsets(0)},
        {"payload_offsets": offsets(0, 4096), "reply_offsets": offsets(1 << 20, 2 << 20)},
    )
] + [valid(pb.PULL_ROWS, offsets(2), parts=parts(3, 4), row_count=1, reply_offsets=offsets(64))]

EDGES = [*range(9), 24, 96, 2**31 - 1, 2**32 - 1, SHARED_BYTES - 4, 2**62, 2**63, 2**64 - 1]


def values_for(field):
    if field.message_type:
        return st.none()  # which stands for a change further in
    if field.type == field.TYPE_BYTES:
        numbers = st.lists(st.integers(0, 6), max_size=4).map(lambda each: parts(*each))
        places = st.lists(st.sampled_from(EDGES), max_size=2).map(lambda each: offsets(*each))
        return numbers | places | st.binary(max_size=9)
    if field.type == field.TYPE_STRING:
        return st.sampled_from(["", "mean", "master", "uniform", "sgd", "\n"])
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return st.floats(width=32)
    return st.integers(0, 26) if field.enum_type else st.sampled_from(EDGES)


def mutate(draw, message):
    """Change one field: as often as not, one that is set."""
    in_use = [field for field, _ in message.ListFields()]
    field = draw(st.sampled_from(in_use * 8 + list(message.DESCRIPTOR.fields)))
    value, current = draw(values_for(field)), getattr(message, field.name)
    with suppress(ValueError):  # too large for the field
        if hasattr(current, "get_or_create"):
            mutate(draw, current[draw(st.sampled_from(["beta1", "epsilon", "clip_gradient", "?"]))])
        elif hasattr(current, "add"):
            mutate(draw, current[0] if current and draw(st.booleans()) else current.add())
        elif hasattr(current, "append"):
            current.append(value)
        elif value is None:
            mutate(draw, current)
        else:
            setattr(message, field.name, bool(value) if field.type == field.TYPE_BOOL else value)


@st.composite
def requests(draw, templates):
    """Valid requests, and ones that are nearly so."""
    template, payload = draw(st.sampled_from(templates))
    header = pb.Request()
    header.CopyFrom(template)
    for _ in range(draw(st.sampled_from([0, 0, 0, 1, 1, 2]))):
        mutate(draw, header)
    if draw(st.integers(0, 7)) == 7:
        payload = offsets(draw(st.sampled_from(EDGES))) + payload[8:]
    header.ClearField("payload")
    size = header.payload_size if header.payload_size < 2**21 and not header.payload_offsets else 0
    return header, payload.ljust(size, b"\1")[:size]


class Client(Frames):
    """A worker on any lane, which sends what it is given and waits until that has been handled."""

    def __init__(self, server, lane, request, cleanup):
        super().__init__()
        endpoint = Endpoint(server.address, server.token, None)
        lifeline = Lifeline(endpoint, request, 30, lambda: None, False)
        cleanup.callback(lifeline.close)
        self._lane = dial(lane, lifeline, 0, cache(SharedHeap))
        cleanup.callback(self._lane.close)
        cleanup.callback(self.send, pb.Request(kind=pb.GOODBYE))
        self._is_over = False

    def send(self, header, payload=b""):
        """Returns whether the session is still going."""
        if self._is_over:
            return False
        lane, self._is_over = self._lane, header.kind == pb.GOODBYE
        header.id = last = 1
        lane.send(header.SerializeToString(), [memoryview(payload)] if payload else [])
        if not self._is_over:
            lane.send(pb.Request(id=(last := 2)).SerializeToString())
        self.received.clear()
        with suppress(LaneCut):
            while not any(not reply.id and reply.error.message for reply, _ in self.received):
                if any(reply.id == last for reply, _ in self.received):
                    return not self._is_over
                lane.flush()
                writes = [lane] if lane.is_backed_up else []
                assert any(select.select([lane], writes, [], 30)), "the server is stuck"
                lane.receive(self)
        self._is_over = True
        return False


@pytest.fixture(scope="module")
def assert_unharmed(small_server):
    """A check that the server has not slipped, and that a job of its own still adds up."""
    with kvstore.create("dist_sync", **job_on([small_server], 1, transport="tcp")) as kv:
        value, grad = whole(0, 50_000), whole(1, 50_000)
        kv.init("w", value)
        kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1))

        def check():
            kv.pushpull("w", grad, out := np.empty_like(grad))
            assert_same(out, np.subtract(value, grad, out=value))
            log = b"".join(small_server.log).decode()
            small_server.log.clear()
            assert "Traceback" not in log, log

        yield check


JOBS = [{}, {"mean": True, "num_workers": 2}, {"asynchronous": True}, {"min_workers": 1}]


@pytest.mark.parametrize("lane", ["shm", "tcp", "grpc"])
@fuzz
@given(job=st.sampled_from(JOBS), data=st.data())
def test_no_requests_harm_the_server_or_another_job(small_server, assert_unharmed, lane, job, data):
    templates = VALID + IN_SHARED_MEMORY * (3 if lane == "shm" else 1)
    frames = data.draw(st.lists(st.tuples(st.integers(0, 1), requests(templates)), max_size=12))
    optimizer = data.draw(st.sampled_from([None, adam(), pb.Optimizer(name="lamb")]))
    is_ordered = job.keys() & {"asynchronous", "min_workers"}
    job = {"job": uuid.uuid4().hex, "num_workers": 1, **job}
    with ExitStack() as cleanup:
        clients = [
            Client(small_server, lane, pb.JoinRequest(rank=rank, worker=rank + 1, **job), cleanup)
            for rank in range(job["num_workers"])
        ]
        assert clients[0].send(pb.Request(kind=pb.CREATE, keys=KEYS))
        assert clients[0].send(pb.Request(kind=pb.OPEN))
        assert clients[0].send(pb.Request(kind=pb.CONFIGURE, optimizer=optimizer, generation=1))
        for rank, (header, payload) in frames:
            client, transaction = clients[rank % len(clients)], header.transaction or 1
            if is_ordered:
                header.transaction = transaction
            if not client.send(header, payload):
                break
            if is_ordered:
                client.send(pb.Request(kind=pb.COMMIT, transaction=transaction, writes=True))
    assert_unharmed()


@fuzz
@given(st.sampled_from(VALID), st.lists(st.tuples(st.integers(0, 40), st.binary(max_size=4))))
def test_no_damaged_bytes_harm_the_server_or_another_job(
    small_server, assert_unharmed, sent, edits
):
    stream = bytearray(frame(*sent))
    for position, replacement in edits:
        stream[position : position + 1] = replacement
    with RawWorker(small_server) as worker:
        worker.ask(pb.CREATE, keys=KEYS)
        with suppress(ConnectionError):
            worker.socket.sendall(stream)
            worker.socket.shutdown(socket.SHUT_WR)
            while not worker.receive().HasField("error"):
                pass
    assert_unharmed()
