import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kvstore.stores.remote.store import RemoteStore
from kvstore_server.observe import measure
from kvstore_server.observe.measure import Workload, step_seconds
from support.workers import run_workers

SMALL = "--workload=3x1K", "--workload= 2 MiB", "--steps=2"
BENCH = "-m", "kvstore_server", "bench", *SMALL, "--json"


def test_it_prints_a_row_for_each_workload(command, server):
    options = "--transport=TCP", "--dtype=bfloat16", "--optimizer=Adam"
    code, out, _ = command("bench", server.address, *SMALL, *options)
    heading, _, first, second, _ = out.splitlines()
    assert code == 0
    assert heading == "dist_sync, 1 worker, 1 server (rank 0 uses tcp), bfloat16, Adam()"
    assert first.startswith("3 x 1.0 KiB")
    assert second.startswith("1 x 2.0 MiB")


@pytest.mark.parametrize("store", ["device", "nccl"])
def test_it_pushes_from_each_gpu(command, fake_gpus, store):
    code, out, err = command("bench", f"--store={store}", "--gpus=2", *SMALL, "--json")
    assert code == 0, err
    assert [result["key_bytes"] for result in json.loads(out)["results"]] == [1024, 2 << 20]
    assert fake_gpus.counters.kernels


@pytest.mark.parametrize("optimizer", [[], ["--optimizer=sgd"]])
@pytest.mark.parametrize("fault", ["one element", "nan", "stale"])
def test_a_wrong_result_gives_no_figures(command, server, monkeypatch, fault, optimizer):
    pushpull, calls = RemoteStore.pushpull, []

    def faulty(kv, keys, values, out=None):
        is_due = len(calls) == 2
        calls.append(None)
        pushpull(kv, keys, values, None if is_due and fault == "stale" else out)
        if is_due and fault != "stale":
            out[2][0][5] += np.nan if fault == "nan" else 0.5

    monkeypatch.setattr(RemoteStore, "pushpull", faulty)
    monkeypatch.setenv("KVSTORE_JOB", fault)
    code, out, err = command("bench", server.address, *SMALL, *optimizer)
    assert (code, out) == (1, "")
    assert "wrong result on rank 0 (3 x 1.0 KiB, step 2)" in err
    assert fault == "stale" or "element 5 of key 2" in err


def test_a_step_takes_as_long_as_its_slowest_worker(make_job, server):
    times = [[1.0, 5.0, 2.0], [3.0, 4.0, 2.5]]
    stores = make_job(2, servers=[server])
    results = run_workers(stores, lambda kv: measure._slowest(kv, "times", times[kv.rank]))
    assert [result.tolist() for result in results] == [[3.0, 5.0, 2.5]] * 2


def test_workers_that_push_different_values_agree_on_the_times(make_job, server):
    stores = make_job(3, servers=[server])
    first, *others = run_workers(stores, lambda kv: step_seconds(kv, Workload(5, 400), steps=3))
    assert first.shape == (3,)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--workload=0x1K", "such as 100x4M"),
        ("--workload=3xlots", "such as 512M"),
        ("--workload=2x3", "4-byte elements"),
        ("--workload=1000x1T", "do not fit"),
        ("--steps=0", "--steps"),
        ("--gpus=-1", "--gpus"),
        ("--store=dist_snyc", "dist_sync"),
        ("--dtype=int8", "float32"),
        ("--optimizer=adan", "adam"),
    ],
)
def test_bad_options_are_named(command, option, cause):
    code, _, err = command("bench", option)
    assert code != 0
    assert cause in err


@pytest.mark.parametrize(
    "starter",
    [
        pytest.param(["kvstore", "launch", "-n2", "--", sys.executable], id="launch"),
        pytest.param(["mpiexec", "-n", "2", sys.executable], id="mpiexec", marks=pytest.mark.slow),
        pytest.param(
            ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
            id="torchrun",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_runs_as_the_workers_of_any_launcher(starter):
    program = shutil.which(starter[0], path=Path(sys.executable).parent)
    job = subprocess.run([program, *starter[1:], *BENCH], capture_output=True, timeout=150)
    assert job.returncode == 0, job.stderr.decode()
    report = json.loads(job.stdout.removeprefix(b"[rank 0] "))
    assert (report["workers"], report["lanes"]) == (2, ["shm"])
    for result in report["results"]:
        assert 0 < result["min_seconds"] <= result["median_seconds"] <= result["max_seconds"]
