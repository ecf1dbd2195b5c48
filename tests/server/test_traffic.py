"""What goes over a lane, how much of it, and in which order."""

import uuid

import numpy as np
import pytest

import kvstore
from kvstore.stores.remote.link import Link
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire.buffers import Pool
from support.servers import status
from support.stores import assert_same, noise, whole
from support.workers import run_workers

LANES = ["shm", "tcp", "grpc"]
COMPRESSIONS = [
    ({"type": "fp16"}, 1 / 2),
    ({"type": "bf16"}, 1 / 2),
    ({"type": "2bit"}, 1 / 16),
    ({"type": "1bit"}, 1 / 32),
    ({"type": "topk", "ratio": 0.01}, 0.02),
    ({"type": "topk", "ratio": 0.9}, 1),  # positions would cost more than they save
]


@pytest.mark.parametrize("lane", LANES)
@pytest.mark.parametrize(("params", "share"), COMPRESSIONS, ids=str)
def test_compression_sends_only_its_share_of_bytes(shared_servers, make_job, lane, params, share):
    job, sizes = uuid.uuid4().hex, [600_001, 1_001, 3]
    keys, grads = [0, 1, 2], [noise(size, size) for size in sizes]
    (remote,) = make_job(1, job=job, transport=lane)
    with kvstore.create("local") as local:
        for kv in (local, remote):
            kv.init(keys, [kvstore.initializer.constant(size) for size in sizes])
            kv.set_gradient_compression(params)
            kv.push(keys, grads)
        for got, expected in zip(remote.pull(keys), local.pull(keys), strict=True):
            assert_same(got, expected)
    arrived = status(shared_servers[0], job).workers[0].bytes_in
    assert arrived == pytest.approx(share * 4 * sum(sizes), rel=0.01)


@pytest.mark.parametrize("lane", LANES)
def test_workers_may_compress_differently_or_have_nothing_to_send(make_job, lane):
    choices = [None, {"type": "fp16"}, {"type": "2bit", "threshold": 2}, {"type": "topk"}]
    grads = [whole(0, 300_001), whole(1, 300_001), 2 * np.sign(whole(2, 300_001))]
    grads.append(np.zeros_like(grads[0]))

    def work(kv):
        kv.init("w", grads[0])
        if choices[kv.rank]:
            kv.set_gradient_compression(choices[kv.rank])
        kv.pushpull("w", out := grads[kv.rank].copy())
        return out

    for out in run_workers(make_job(4, transport=lane), work):
        assert_same(out, sum(grads))


@pytest.mark.parametrize("lane", LANES)
@pytest.mark.parametrize("priority", [1, -1])
def test_only_a_higher_priority_overtakes_queued_parts(make_job, monkeypatch, lane, priority):
    (kv,) = make_job(1, transport=lane)
    big, small = np.arange(64 << 18, dtype="int32"), noise(0, 5)
    kv.init(["big", "small"], [kvstore.initializer.constant(big.shape, dtype="int32"), small])
    sizes, handles, send = [], [], Link.send

    def watch(link, request):
        if request.header.kind == pb.PUSH_PULL:
            sizes.append(request.header.payload_size)
            if len(sizes) == 1:
                handles.append(kv.pushpull_async("small", small, priority=priority))
        send(link, request)

    monkeypatch.setattr(Link, "send", watch)
    kv.pushpull("big", big)
    handles[0].wait()
    assert len(sizes) == 33
    assert sizes.index(small.nbytes) in (range(24) if priority > 0 else [32])
    assert_same(big, np.arange(64 << 18, dtype="int32"))


def test_the_tcp_lane_moves_a_large_array_through_no_buffer_of_the_workers(make_job, monkeypatch):
    (kv,) = make_job(1, 2, transport="tcp")
    value, out = noise(0, 1 << 20), noise(1, 1 << 20)
    kv.init("w", out)
    monkeypatch.setattr(Pool, "take", lambda *_: pytest.fail("the array was copied"))
    kv.pushpull("w", value, out)
    assert_same(out, value)


def test_a_pull_waits_for_its_own_key_and_not_for_those_pushed_with_it(make_job):
    first, second = make_job(2, timeout=10)
    for kv in (first, second):
        kv.init(["a", "b"], [whole(0, 5), whole(0, 5)])
    first.push(["a", "b"], [whole(1, 5), whole(2, 5)])
    pulled = first.pull_async("a")
    with pytest.raises(kvstore.WaitTimeoutError):
        pulled.wait(0.2)
    second.push("a", whole(3, 5))
    assert_same(pulled.wait(), whole(1, 5) + whole(3, 5))


@pytest.mark.parametrize("lane", LANES)
def test_a_worker_may_push_a_whole_model_before_the_other_begins(make_job, lane):
    first, second = make_job(2, transport=lane)
    value = np.arange(24 << 20, dtype="int32")  # above the 64 MiB that any job may have in flight
    for kv in (first, second):
        kv.init("w", kvstore.initializer.constant(value.shape, dtype="int32"))
    first.push("w", value)
    second.push("w", value)
    assert (first.pull("w") == 2 * value).all()
