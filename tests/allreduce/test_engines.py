"""One unchanged script under each engine, for real. A launch checks many claims."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import kvstore
from allreduce import worker
from support.gpus import real_gpus
from support.netns import Network

BIN = Path(sys.executable).parent
ENVIRONMENT = {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": str(Path(__file__).parents[1]),
}


def starter(engine, size):
    if engine == "torchrun":
        pytest.importorskip("torch")
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return ["torchrun", f"--nproc-per-node={size}", "--monitor-interval=0.1", *meeting]
    if engine == "mpiexec" and not shutil.which("mpiexec", path=ENVIRONMENT["PATH"]):
        pytest.skip("mpiexec is not installed")
    return ["mpiexec", "-n", str(size), sys.executable] if size > 1 else [sys.executable]


def run(*command, **variables):
    """The exit code and all output."""
    environment = {**os.environ, **ENVIRONMENT, **variables}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with psutil.Popen(command, env=environment, text=True, errors="replace", **streams) as process:
        try:
            output, _ = process.communicate(timeout=170)
        except BaseException:
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            raise
        return process.returncode, output


@pytest.mark.parametrize(
    ("engine", "size"),
    [
        pytest.param("python", 1, marks=pytest.mark.slow),
        ("mpiexec", 2),
        ("mpiexec", 3),
        ("torchrun", 3),
    ],
)
def test_every_claim_holds_on_every_rank(engine, size, tmp_path):
    code, output = run(
        *starter(engine, size), worker.__file__, engine, tmp_path, GLOO_SOCKET_IFNAME="lo"
    )
    for claim in worker.all_claims(engine):
        assert len(list(tmp_path.glob(f"{claim.__name__}.*"))) == size, (claim.__name__, output)
    # The last claims end in a timeout or a death, which fails the job.
    assert (code == 0) == (engine == "python"), output


@pytest.mark.skipif(not real_gpus(), reason="processes cannot share fake GPUs")
def test_every_result_holds_between_processes_on_real_gpus(tmp_path):
    code, output = run(
        *starter("torchrun", 2), worker.__file__, "gpus", tmp_path, GLOO_SOCKET_IFNAME="lo"
    )
    assert code == 0, output
    assert len(list(tmp_path.glob("*.1"))) == len(worker.all_claims("gpus"))


STEP = """
import sys, time, numpy as np, kvstore
kv = kvstore.create("dist_allreduce")
value = np.full(300_000, kv.rank + 1.0)
kv.init("w", value)
kv.pushpull("w", value)
print(f"sum {value[-1]} ", flush=True)
"""


def test_a_script_that_never_closes_its_store_exits_quietly():
    code, output = run(*starter("mpiexec", 2), "-c", STEP)
    assert (code, sorted(output.split())) == (0, ["3.0", "3.0", "sum", "sum"])


def test_a_crash_ends_an_mpi_job_whose_other_workers_are_busy():
    code, output = run(*starter("mpiexec", 2), "-c", STEP + "time.sleep(1000 / kv.rank)")
    assert code != 0
    assert "ZeroDivisionError" in output


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        ({"KVSTORE_RANK": "0", "KVSTORE_NUM_WORKERS": "2"}, {}, "mpiexec -n 2.*kvstore launch"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, {"rank": 1}, "mpiexec started this worker as rank 0"),
        ({}, {"min_workers": 1}, "min_workers needs a server"),
        ({}, {"staleness": 1}, "staleness needs a server"),
    ],
)
def test_a_job_that_it_cannot_run_is_refused(monkeypatch, variables, settings, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(kvstore.InvalidArgumentError, match=message):
        kvstore.create("dist_allreduce", **settings)


@pytest.mark.slow
def test_torchrun_joins_workers_on_two_hosts(tmp_path):
    (tmp_path / "step.py").write_text(STEP)
    with Network() as network:
        hosts = network.add_host(), network.add_host()
        agents = [
            host.popen(
                [
                    *("torchrun", "--nnodes=2", f"--node-rank={index}"),
                    *(f"--nproc-per-node={index + 1}", f"--master-addr={hosts[0].ipv4}"),
                    tmp_path / "step.py",
                ],
                env={**os.environ, **ENVIRONMENT},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for index, host in enumerate(hosts)
        ]
        output = "".join(agent.communicate(timeout=150)[0] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0], output
    assert output.count("6.0") == 3, output
