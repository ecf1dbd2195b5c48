"""`save` and `load` stand at one point of the job on every server, and a failed one is harmless."""

import errno
import gc

import numpy as np
import pytest

import kvstore
from kvstore.checkpoint import tensors
from kvstore.stores.remote.connection import Connection
from kvstore.wire import kvstore_pb2 as pb
from support.stores import assert_same, whole
from support.workers import run_workers

SIZE = 40_000  # half on each server


class Delay:
    """Holds up what `slow` sends to server 1, from its first request of `kind` on.

    It ends when `leader` asks that server to catch up, or else at `end`.
    """

    def __init__(self, slow, leader, kind):
        self._lane, self._held = slow._connection.links[1].lane, []
        self._send, asking = self._lane.send, leader._connection.links[1].lane
        ask = asking.send

        def hold(header, payload=()):
            if self._held or pb.Request.FromString(header).kind == kind:
                self._held.append((header, [bytes(view) for view in payload]))
            else:
                self._send(header, payload)

        def watch(header, payload=()):
            if kind == pb.PUSH and pb.Request.FromString(header).kind == pb.FLUSH:
                self.end()
            ask(header, payload)

        self._lane.send, asking.send = hold, watch

    def end(self):
        assert self._held
        if self._lane.send != self._send:
            self._lane.send = self._send
            for frame in self._held:
                self._send(*frame)
            self._lane.flush()


@pytest.mark.parametrize("kind, late", [("dist_sync", pb.PUSH), ("dist_async", pb.LOG)])
def test_a_push_from_before_a_load_does_not_land_on_top_of_it(make_job, tmp_path, kind, late):
    leader, slow = stores = make_job(2, 2, kind, transport="shm")
    run_workers(stores, lambda kv: kv.init("w", whole(0, SIZE)))
    run_workers(stores, lambda kv: kv.save(tmp_path / "saved"))
    leader.push("w", whole(1, SIZE))
    delay = Delay(slow, leader, late)
    slow.push("w", whole(2, SIZE))
    run_workers(stores, lambda kv: kv.load(tmp_path / "saved"))
    delay.end()
    assert_same(slow.pull("w"), whole(0, SIZE))


def test_a_save_has_all_of_a_push_that_one_server_has_yet_to_hear_of(make_job, tmp_path):
    leader, slow = stores = make_job(2, 2, "dist_async")
    run_workers(stores, lambda kv: kv.init("w", whole(0, SIZE)))
    delay = Delay(slow, leader, pb.LOG)
    slow.push("w", whole(1, SIZE))
    run_workers(stores, lambda kv: kv.save(tmp_path / "saved"))
    delay.end()
    with kvstore.create("local") as local:
        local.load(tmp_path / "saved")
        assert_same(local.pull("w"), whole(1, SIZE))


@pytest.mark.parametrize("lane", ["shm", "tcp"])
def test_forgetting_a_failed_save_does_not_drive_the_store(make_job, tmp_path, monkeypatch, lane):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (kv,), size = make_job(1, transport=lane), 2_000_000
    kv.init("w", whole(0, size))
    monkeypatch.setattr(tensors, "_FLUSH_BYTES", 1)
    monkeypatch.setattr(tensors, "_start_flush", fill_disk)
    with pytest.raises(kvstore.CheckpointError, match="No space") as failure:
        kv.save(tmp_path / "saved")
    waits = []
    with monkeypatch.context() as patch:  # the collector may run on any thread, in mid-call
        patch.setattr(Connection, "wait", lambda connection, *_: waits.append(connection))
        del failure
        gc.collect()
    assert kv._connection not in waits
    kv.pushpull("w", whole(1, size), out := np.empty(size, "f4"))
    assert_same(out, whole(1, size))
