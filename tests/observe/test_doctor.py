import json
import re
import socket
import sys

import numpy as np
import pytest

from kvstore.cluster.process import ServerProcess
from kvstore.settings import Settings
from kvstore.stores.remote import link
from kvstore.testing import fake_gpus
from kvstore.testing.fake_cupy import nccl, runtime
from kvstore.wire import buffers
from kvstore.wire.tls import make_certificates
from kvstore_server.observe.doctor import gpus, host, servers


@pytest.fixture(autouse=True)
def _small_probes(monkeypatch):
    monkeypatch.setattr(gpus, "COPY_BYTES", 1 << 10)
    monkeypatch.setattr(servers, "PROBE_BYTES", 1 << 20)


def problems(findings):
    return [f"{finding.fact} => {finding.remedy}" for finding in findings if finding.is_problem]


def problems_of(*addresses, **settings):
    return problems(servers.examine(Settings.read({"servers": addresses, **settings})))


def test_a_healthy_host_has_no_problems(command):
    with fake_gpus(2), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpus, "slow_ones", lambda rates: [])  # a fake's speed is noise
        code, out, _ = command("doctor")
    assert (code, out.splitlines()[-1]) == (0, "No problems."), out
    for fact in (f"numpy {np.__version__}", "GPU 1: Fake GPU, 16.0 GiB", "CUDA 12.8", "shm lane"):
        assert fact in out
    assert "the nccl store sums correctly on 2 GPUs" in out


def test_a_problem_fails_the_command_and_the_other_checks_go_on(command, server, monkeypatch):
    monkeypatch.setattr(buffers, "SHARED_BYTES", 1 << 62)  # more than any address space
    monkeypatch.setattr(gpus, "examine", list)
    code, out, _ = command("doctor", server.address, "--json")
    report = json.loads(out)
    sharing, lane = [each for each in report["findings"] if each["remedy"]]
    assert (code, report["problems"]) == (1, 2)
    assert "ulimit -v" in sharing["remedy"]
    assert "shares no memory" in lane["fact"]


def test_slow_protobuf_is_a_problem(monkeypatch):
    monkeypatch.setattr("google.protobuf.internal.api_implementation.Type", lambda: "python")
    (problem,) = problems(host.versions())
    assert "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION" in problem


@pytest.fixture
def links(monkeypatch):
    """Copies take the time that `links[sender, reader]`, in GiB/s, gives; by default, 40."""
    rates, clock, copy = {}, [0.0], runtime.memcpyPeerAsync

    def timed_copy(target, reader, source, sender, size, stream):
        rate = rates.get((sender, reader), 40)
        clock[0] += size / (abs(rate) * 2**30)
        copy(target, reader, source, sender, size if rate > 0 else size // 2, stream)

    monkeypatch.setattr(runtime, "memcpyPeerAsync", timed_copy)
    monkeypatch.setattr(gpus, "perf_counter", lambda: clock[0])
    return rates


def test_the_matrix_flags_the_slow_links_alone(links):
    links.update({(0, 2): 8, (2, 1): 19, (1, 0): 21})
    with fake_gpus(3):
        findings = list(gpus.examine())
    (matrix,) = [finding.table for finding in findings if finding.table]
    assert [row.split()[2:] for row in matrix[1:]] == [
        ["-", "40.0", "8.0*"],
        ["21.0", "-", "40.0"],
        ["40.0", "19.0*", "-"],
    ]
    (problem,) = problems(findings)
    assert re.search("fastest link: 0 to 2, 2 to 1 => .*nvidia-smi topo", problem)


def test_a_link_that_loses_bytes_is_a_problem(links):
    links[1, 0] = -40
    with fake_gpus(2):
        (problem,) = problems(gpus.examine())
    assert re.search("damaged: 1 to 0 => .*IOMMU", problem)


def test_gpus_without_peer_access_are_a_problem(links):
    with fake_gpus(2, peer_access=False):
        (problem,) = problems(gpus.examine())
    assert re.search("no peer access.*0 to 1, 1 to 0 => .*nccl", problem)


def test_a_failing_or_missing_nccl_is_a_problem(links, monkeypatch):
    with fake_gpus(2) as devices:
        devices.fail_nccl("initAll")
        (failing,) = problems(gpus.examine())
        monkeypatch.setattr(nccl, "available", False)
        (missing,) = problems(gpus.examine())
    assert re.search("NCCL failed.* => .*NCCL_DEBUG", failing)
    assert re.search("NCCL is missing.* => .*pip install", missing)


@pytest.mark.parametrize("driver", [None, "/usr/bin/nvidia-smi"])
def test_no_cupy_is_a_problem_only_where_there_is_a_driver(monkeypatch, driver):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("shutil.which", lambda name: driver)
    assert ["pip install" in each for each in problems(gpus.examine())] == [True] * bool(driver)


def test_each_way_of_not_getting_in_has_its_own_remedy(server, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        (down,) = problems_of(f"127.0.0.1:{unused.getsockname()[1]}", server.address)
    assert "Nothing listens there" in down
    assert "Set KVSTORE_TOKEN" in problems_of(server.address, token="wrong")[0]
    assert "Name in KVSTORE_TLS a folder" in problems_of(server.address, tls=tmp_path)[0]
    make_certificates(tmp_path, ["127.0.0.1"])
    assert "Check that the server has --tls" in problems_of(server.address, tls=tmp_path)[0]


def test_a_tls_server_is_examined_with_its_folder(tmp_path):
    make_certificates(tmp_path, ["127.0.0.1"])
    with ServerProcess(f"--tls={tmp_path}", log=lambda line: None) as server:
        (problem,) = problems_of(server.address, token=server.token)
        assert "set KVSTORE_TLS" in problem
        assert problems_of(server.address, token=server.token, tls=tmp_path, transport="tcp") == []


def test_a_blocked_lane_is_a_problem(server, monkeypatch):
    def dial(kind, *arguments, real=link.dial):
        if kind != "grpc":
            raise ConnectionRefusedError
        return real(kind, *arguments)

    monkeypatch.setattr(link, "dial", dial)
    (problem,) = problems_of(server.address)
    assert "--lane-port" in problem


def test_a_full_server_is_a_problem_and_is_left_alone(server, monkeypatch):
    monkeypatch.setattr(servers, "PROBE_BYTES", 1 << 30)
    (problem,) = problems_of(server.address)
    assert re.search("was not measured => .*--max-memory", problem)


def test_a_server_much_slower_than_its_like_is_a_problem(shared_servers, monkeypatch):
    fast, slow = (each.address for each in shared_servers)
    monkeypatch.setattr(servers, "_probe", lambda at, _: ("shm", 1e-4, 1e9 if at == fast else 1e8))
    (problem,) = problems_of(fast, slow, token=shared_servers[0].token)
    assert problem.startswith(f"{slow} is under half the speed")
