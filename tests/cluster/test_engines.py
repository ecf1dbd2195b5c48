"""One unchanged script under each engine, for real."""

import re
import shutil
from subprocess import PIPE, STDOUT

import pytest

from kvstore.cluster.process import ServerProcess
from support.netns import Network

TRAIN = """
import os, signal, sys
import numpy as np, psutil
import kvstore

def train(scale):
    with kvstore.create("dist_sync", timeout=90) as kv:
        value = np.arange(300_000, dtype=np.float32) * scale
        kv.init("w", np.zeros_like(value))
        assert not (kv._cluster.tls and kv._cluster.tls.exists()), "a kill would leave the keys"
        total = value * (kv.rank + 1)
        kv.pushpull("w", total)
        assert np.array_equal(total, value * sum(range(1, kv.num_workers + 1)))
        os.write(1, f"store {scale}: rank {kv.rank} of {kv.num_workers}\\n".encode())
        for child in psutil.Process().children():
            os.write(1, " ".join(["child:", *child.cmdline(), "\\n"]).encode())
"""
TWICE = TRAIN + "train(1)\ntrain(2)\n"


def reports(output):
    return sorted(re.findall(r"store (\d): rank (\d) of (\d)", output))


def expected(stores, size):
    return [(str(store), str(rank), str(size)) for store in stores for rank in range(size)]


def torchrun(*options):
    pytest.importorskip("torch")
    return ["torchrun", "--monitor-interval=0.1", *options]


def mpiexec(size):
    if not shutil.which("mpiexec"):
        pytest.skip("mpiexec is not installed")
    return ["mpiexec", "-n", size, "python"]


@pytest.mark.parametrize(
    ("size", "starter"),
    [
        pytest.param(1, lambda: ["python"], id="python"),
        pytest.param(2, lambda: ["kvstore", "launch", "-n2", "--", "python"], id="launch"),
        pytest.param(3, lambda: mpiexec(3), id="mpiexec"),
    ],
)
def test_a_script_creates_one_store_after_another(jobs, size, starter):
    stdout, _ = jobs.run(*starter(), jobs.script(TWICE))
    assert reports(stdout) == expected([1, 2], size)


@pytest.mark.slow
def test_torchrun_restarts_a_script_that_also_has_a_process_group(jobs):
    script = jobs.script(f"""{TRAIN}
import torch, torch.distributed as dist
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    kv = kvstore.create("dist_sync")
    kv.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
dist.init_process_group("gloo")
train(1)
count = torch.ones(1)
dist.all_reduce(count)
assert count == 2
dist.destroy_process_group()
""")
    command = torchrun("--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1")
    stdout, _ = jobs.run(*command, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", script)
    assert reports(stdout) == expected([1], 2)


def test_a_server_outlives_the_worker_that_started_it(jobs):
    script = jobs.script("""
import os, numpy as np, kvstore, psutil, time
kv = kvstore.create("dist_sync")
kv.init("pid", np.array([os.getpid()]))
if kv.rank == 1:
    owner = int(kv.pull("pid")[0])
kv.barrier()
if kv.rank == 0:
    kv.close()
    open("closed", "w").close()
else:
    while not os.path.exists("closed"): time.sleep(0.01)
    time.sleep(0.5)  # Time for a server that was going to exit to do so.
    print("still served:", int(kv.pull("pid")[0]) == owner != os.getpid())
    kv.close()
""")
    assert "still served: True" in jobs.run(*mpiexec(2), script)[0]


def test_a_rank_that_never_creates_the_store_is_a_timeout(jobs):
    script = jobs.script("""
import os, time, kvstore
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 0:
    try:
        kvstore.create("dist_sync", timeout=0.5)
    except TimeoutError as error:
        print(error, flush=True)
        os._exit(0)
time.sleep(100)
""")
    line = jobs.start(*mpiexec(2), script).stdout.readline()
    assert line == b"waited 0.5 s for the other MPI ranks to create the store\n"


def test_srun_tasks_take_their_ranks_from_slurm(jobs):
    script = jobs.script(TRAIN + "train(1)")
    with ServerProcess() as server:
        job = {"KVSTORE_SERVERS": str(server.address), "KVSTORE_TOKEN": server.token}
        tasks = [
            jobs.start("python", script, SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS="2", **job)
            for rank in "01"
        ]
        output = b"".join(b"".join(task.communicate(timeout=120)) for task in tasks).decode()
    assert reports(output) == expected([1], 2), output


@pytest.mark.slow
def test_torchrun_on_two_hosts_serves_on_each_with_tls(jobs):
    script = jobs.script(TRAIN + "train(1)")
    temporary = jobs.folder / "tmp"
    temporary.mkdir()
    with Network() as network:
        hosts = network.add_host(), network.add_host()
        agents = [
            host.popen(
                torchrun(
                    "--nnodes=2",
                    f"--node-rank={index}",
                    f"--nproc-per-node={index + 1}",
                    f"--master-addr={hosts[0].ipv4}",
                    script,
                ),
                env=jobs.environment(TMPDIR=str(temporary)),
                stdout=PIPE,
                stderr=STDOUT,
                text=True,
            )
            for index, host in enumerate(hosts)
        ]
        outputs = [agent.communicate(timeout=150)[0] for agent in agents]
        assert [agent.returncode for agent in agents] == [0, 0], "".join(outputs)
        jobs.assert_all_gone()
    assert reports("".join(outputs)) == expected([1], 3)
    for host, output in zip(hosts, outputs, strict=True):
        [server] = re.findall(r"child: .* serve (.*)", output)
        assert f"--host={host.ipv4} " in server and "--require-client-certificate" in server
    assert not list(temporary.glob("kvstore-tls-*"))
