"""Who is let into a job, and what its workers see first."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvstore
from kvstore.cluster.process import ServerProcess
from support.processes import wait_until
from support.servers import job_on, status
from support.stores import assert_same, noise


@pytest.mark.parametrize("inits_too", [True, False])
def test_an_early_pull_waits_for_all_of_rank_zeros_init(shared_servers, make_job, inits_too):
    job = job_on(shared_servers, 2)["job"]
    first, early = make_job(2, 2, job=job)
    value = noise(0, 1_500_000)

    def pull():
        if inits_too:
            early.init("w", noise(1, value.shape))
        return early.pull("w")

    with ThreadPoolExecutor() as threads:
        pulled = threads.submit(pull)
        wait_until(lambda: pulled.done() or status(shared_servers[0], job).waits)
        assert not pulled.done()
        first.init("w", value)
        assert_same(pulled.result(50), value)


@pytest.mark.parametrize("after", ["init", "barrier", "push"])
def test_a_misspelt_key_is_an_error_once_it_cannot_be_early(make_job, after):
    first, second = make_job(2, kind="dist_async")
    first.init("w", noise(0, 3))
    if after == "init":
        second.init("w", noise(1, 3))
    elif after == "push":
        first.push("w", noise(1, 3))
    else:
        with ThreadPoolExecutor() as threads:
            threads.submit(first.barrier)
            second.barrier()
    with pytest.raises(kvstore.UnknownKeyError, match="'v'"):
        second.pull("v")


@pytest.mark.parametrize(
    ("theirs", "optimize", "words"),
    [
        (np.zeros((3, 2), "float32"), True, r"float32\[3, 2\]"),
        (np.zeros((2, 3), "int32"), True, r"int32\[2, 3\]"),
        (np.zeros((2, 3), "float32"), False, "optimize=False"),
    ],
)
def test_a_worker_that_disagrees_on_one_key_of_an_init_gets_none(make_job, theirs, optimize, words):
    first, second = make_job(2, 2)
    values = [noise(0, 4), noise(1, (2, 3))]
    first.init("a", values[0], optimize=optimize)
    first.init("b", values[1])
    with pytest.raises(kvstore.InvalidArgumentError, match=rf"'b'.*float32\[2, 3\].*{words}"):
        second.init(["a", "b"], [values[0], theirs], optimize=optimize)
    second.init("a", values[0], optimize=optimize)
    assert_same(second.pull("b"), values[1])


def test_a_worker_that_differs_from_its_job_is_refused_and_harms_nobody(three_servers):
    a, b, c = (str(server.address) for server in three_servers)
    job = job_on(three_servers[:2], 2)
    with kvstore.create("dist_sync", rank=0, **job) as first:
        first.init("w", noise(0, 100_000))
        for kind, changes, words in [
            ("dist_sync", {"servers": [b, a]}, "servers="),
            ("dist_sync", {"servers": [a]}, "servers="),
            ("dist_sync", {"servers": [a, b, c]}, "servers="),
            ("dist_sync", {"servers": [c, b]}, "servers="),
            ("dist_sync", {"num_workers": 3}, "num_workers=2.*num_workers=3"),
            ("dist_sync", {"reduce": "mean"}, "mean="),
            ("dist_sync", {"rank": 0}, "already has a worker of rank 0"),
            ("dist_async", {}, "asynchronous="),
        ]:
            with pytest.raises(kvstore.InvalidArgumentError, match=words):
                kvstore.create(kind, **{**job, "rank": 1, **changes})
        with kvstore.create("dist_sync", rank=1, **job) as second:
            first.push("w", noise(1, 100_000))
            second.push("w", noise(2, 100_000))
            assert_same(second.pull("w"), noise(1, 100_000) + noise(2, 100_000))


@pytest.mark.parametrize(("token", "words"), [("wrong", "refused the token"), (None, "needs a")])
def test_a_wrong_or_missing_token_is_named_and_makes_no_job(shared_servers, token, words):
    job = job_on(shared_servers[:1], 1, token=token)
    with pytest.raises(kvstore.AuthenticationError, match=words):
        kvstore.create("dist_sync", rank=0, **job)
    assert status(shared_servers[0], job["job"]) is None


def test_a_bare_server_leaves_its_token_where_its_users_workers_find_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    command = [sys.executable, "-m", "kvstore_server", "serve", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            assert address.startswith("127.0.0.1:")
            (path,) = (tmp_path / "kvstore" / "tokens").iterdir()
            assert os.stat(path).st_mode & 0o077 == 0
            with kvstore.create("dist_sync", servers=address) as kv:
                kv.init("w", noise(0, 3))
                assert_same(kv.pull("w"), noise(0, 3))
            monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
            with pytest.raises(kvstore.AuthenticationError):
                kvstore.create("dist_sync", servers=address)
        finally:
            server.terminate()
    assert not path.exists()


def test_a_second_server_on_a_used_port_fails_and_the_first_goes_on(shared_servers, make_job):
    port = shared_servers[0].address.port
    with ServerProcess(port=port) as same, ServerProcess(f"--lane-port={port}") as lane:
        for second in (same, lane):
            with pytest.raises(kvstore.ServerError, match=f"{port}.*already in use"):
                _ = second.address
            assert second.wait() == 1
    (kv,) = make_job(1)
    kv.init("w", noise(0, 3))
    assert_same(kv.pull("w"), noise(0, 3))


def test_nothing_listening_is_an_error_that_names_the_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(
            kvstore.ServerError, match=f"cannot reach a kvstore server at {address}"
        ):
            kvstore.create("dist_sync", servers=address, token="any", timeout=0.2)
