"""Which lane is chosen, and TLS on each that leaves the host."""

import shutil
import socket
import ssl
from contextlib import suppress

import numpy as np
import pytest

import kvstore
from kvstore.cluster.process import ServerProcess
from kvstore.stores.remote import dial
from kvstore.stores.remote.lifeline import Endpoint, Lifeline
from kvstore.wire import kvstore_pb2 as pb
from kvstore.wire import tls
from kvstore.wire.lanes import ATTACH
from support.servers import job_on, status
from support.stores import assert_same, noise
from support.workers import run_workers

SHAPES = [(3_000_001,), (5, 7), (40_000,), (0,)]


def assert_rounds_work(stores):
    keys = list(range(len(SHAPES)))
    values = [[noise(10 * kv.rank + key, SHAPES[key]) for key in keys] for kv in stores]

    def work(kv):
        kv.init(keys, values[kv.rank])
        outs = [np.empty_like(value) for value in values[0]]
        kv.pushpull(keys, values[kv.rank], outs)
        return outs

    for outs in run_workers(stores, work):
        for out, pushed in zip(outs, zip(*values, strict=True), strict=True):
            assert_same(out, sum(pushed))


def test_a_worker_on_the_servers_host_gets_shared_memory_unasked(shared_servers, make_job):
    job = job_on(shared_servers, 1)["job"]
    (kv,) = make_job(1, 2, job=job)
    assert kv.lanes == [status(server, job).workers[0].lane for server in shared_servers]
    assert kv.lanes == ["shm", "shm"]


def test_a_worker_offers_its_memory_to_no_socket_unless_the_server_is_here(make_job, monkeypatch):
    monkeypatch.setattr(dial, "host_id", lambda: "another host")  # where the name is bound too
    (kv,) = make_job(1)
    assert kv.lanes == ["tcp"]


def test_workers_on_different_lanes_share_rounds(shared_servers):
    job, lanes = job_on(shared_servers, 3), ["shm", "tcp", "grpc"]
    stores = [kvstore.create("dist_sync", rank=r, transport=lanes[r], **job) for r in range(3)]
    assert [kv.lanes[0] for kv in stores] == lanes
    assert_rounds_work(stores)
    run_workers(stores, lambda kv: kv.close())


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """TLS folders: the server's own, one with no client pair, and two of another authority's."""
    root = tmp_path_factory.mktemp("tls")
    for name in ("own", "other"):
        tls.make_certificates(root / name, ["localhost"])
    shutil.copytree(root / "own", root / "anonymous", ignore=shutil.ignore_patterns("client.*"))
    shutil.copytree(root / "other", root / "foreign client")
    shutil.copy(root / "own" / "ca.pem", root / "foreign client")
    return root


@pytest.fixture(scope="module")
def tls_server(folders):
    options = "--tls", folders / "own", "--require-client-certificate"
    with ServerProcess(*options, host="localhost") as server:
        yield server


@pytest.mark.parametrize("lane", ["auto", "tcp", "grpc"])
def test_each_lane_works_by_host_name_with_client_certificates(tls_server, folders, make_job, lane):
    stores = make_job(2, [tls_server], tls=folders / "own", transport=lane)
    assert stores[0].lanes == [lane.replace("auto", "shm")]
    assert_rounds_work(stores)


@pytest.mark.parametrize("folder", [None, "other", "anonymous", "foreign client"])
def test_grpc_refuses_a_worker_without_the_right_certificates(tls_server, folders, folder):
    job = job_on([tls_server], 1, tls=folder and folders / folder, timeout=0.1)
    with pytest.raises(kvstore.ServerError, match="with TLS" if folder else "without TLS"):
        kvstore.create("dist_sync", **job)


def test_a_worker_refuses_a_server_whose_certificate_is_for_another_name(tls_server, folders):
    job = job_on([tls_server], 1, tls=folders / "own", timeout=0.1)
    with pytest.raises(kvstore.ServerError, match=r"(?i)hostname|peer name"):
        kvstore.create("dist_sync", **{**job, "servers": f"127.0.0.1:{tls_server.address.port}"})


@pytest.mark.parametrize("folder", ["own", None, "anonymous", "foreign client"])
def test_the_tcp_lane_wants_the_certificates_even_with_a_true_session(tls_server, folders, folder):
    endpoint = Endpoint(tls_server.address, tls_server.token, folders / "own")
    request = pb.JoinRequest(job=f"lane with {folder}", num_workers=1)
    lifeline = Lifeline(endpoint, request, 30, lambda: None, False)
    connection = socket.create_connection(("localhost", lifeline.welcome.lane_port), 30)
    answer = b""
    with suppress(ssl.SSLError, ConnectionError):
        if folder:
            context = tls.client_context(folders / folder)
            connection = context.wrap_socket(connection, server_hostname="localhost")
        connection.sendall(ATTACH.pack(lifeline.welcome.session, 0))
        answer = connection.recv(100)
    connection.close()
    lifeline.close()
    assert (pb.Reply(attached=True).SerializeToString() in answer) == (folder == "own")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("lane", ["shm", "in place", "tcp", "grpc"])
def test_a_key_of_three_gigabytes(make_job, lane):
    (kv,) = make_job(1, transport=lane.replace("in place", "shm"), timeout=600)
    period = noise(0, 1_000_003)
    value = (kv.empty if lane == "in place" else np.empty)((806, len(period)), "float32")
    assert value.nbytes > 3 << 30
    for row in range(len(value)):
        value[row] = period + row
    kv.init("w", value)
    kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=0.5))
    kv.pushpull("w", value)
    assert all((value[row] == (period + row) / 2).all() for row in range(len(value)))
    assert_same(kv.row_sparse_pull("w", row_ids=[805]).data, value[805:])
