import socket
import sys
from pathlib import Path

import pytest

from kvstore.cluster.discover import discover, identity
from kvstore.cluster.process import ServerProcess
from kvstore.errors import InvalidArgumentError, ServerError
from kvstore.settings import Address, Settings

SBATCH = "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8"
SRUN = "SLURM_JOB_ID=9 SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8"


@pytest.fixture
def settings(monkeypatch):
    def read(variables="", **keywords):
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))
        return Settings.read(keywords)

    return read


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=2 WORLD_SIZE=3", (2, 3)),
        ("PMI_RANK=1 PMI_SIZE=4", (1, 4)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=6", (3, 6)),
        (SRUN, (5, 8)),
        (SBATCH, (0, 1)),
        (f"{SRUN} RANK=2 WORLD_SIZE=3", (2, 3)),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=4", (1, 4)),
        (f"{SRUN} KVSTORE_RANK=1 KVSTORE_NUM_WORKERS=2", (1, 2)),
        (f"{SRUN} KVSTORE_NUM_WORKERS=8", (5, 8)),
        (f"{SRUN} KVSTORE_NUM_WORKERS=1", (0, 1)),
        (f"{SRUN} KVSTORE_RANK=0", (0, 8)),
    ],
)
def test_identity_comes_from_the_settings_then_the_innermost_engine(settings, variables, expected):
    assert identity(settings(variables)) == expected


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("KVSTORE_RANK=2 KVSTORE_NUM_WORKERS=2", "rank 2 and num_workers 2"),
        ("KVSTORE_RANK=1", "rank 1 and num_workers 1"),
        ("KVSTORE_NUM_WORKERS=2", "has no rank"),
        ("RANK=first WORLD_SIZE=2", "RANK: expected a whole number, got 'first'"),
        ("KVSTORE_RANK=0 KVSTORE_NUM_WORKERS=2", "2 workers need servers"),
        (SRUN, "8 workers need servers"),
    ],
)
def test_a_job_that_cannot_work_is_refused_by_its_cause(settings, variables, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        discover(settings(variables))


def test_named_servers_are_used_as_they_are(settings):
    cluster = discover(settings(SRUN, servers="b:2,a:1", token="secret", tls="certs"))
    assert (cluster.rank, cluster.num_workers) == (5, 8)
    assert cluster.servers == (Address("b", 2), Address("a", 1))
    assert (cluster.token, cluster.tls) == ("secret", Path("certs"))
    assert "secret" not in repr(cluster)


def test_a_lone_worker_has_a_server_until_it_closes(settings):
    cluster = discover(settings())
    [address] = cluster.servers
    try:
        assert address.host == "127.0.0.1" and is_listening(address)
    finally:
        cluster.close()
    assert not is_listening(address)
    cluster.close()


def test_servers_start_together_and_a_used_port_is_named():
    with ServerProcess() as first, ServerProcess() as second:
        assert first.address != second.address and first.token != second.token
        port = first.address.port
        with ServerProcess(port=port) as third, pytest.raises(ServerError, match=str(port)):
            _ = third.address
    assert (first.wait(0), second.wait(0)) == (0, 0)


def test_a_forked_child_neither_stops_a_server_nor_keeps_it_alive(jobs):
    script = jobs.script("""
import os, signal, socket, time
from kvstore.cluster.process import ServerProcess
server = ServerProcess()
address = server.address
if os.fork() == 0:
    server.stop()
    os._exit(0)
os.wait()
socket.create_connection(address).close()
if os.fork() == 0:
    while socket.socket().connect_ex(address) == 0:
        time.sleep(0.05)
    print("the server has gone", flush=True)
    os._exit(0)
os.kill(os.getpid(), signal.SIGKILL)
""")
    assert jobs.run(sys.executable, script, expect=-9)[0] == "the server has gone\n"
