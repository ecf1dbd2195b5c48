"""A server's checkpoints outlast its release, and no other server or release overwrites them.

`format_1` is what `kvstore serve --checkpoint-keep 1` left on SIGTERM, after `train(kv, 3)` in a
job named after each of `KINDS`. Never make it again: a new format gets a new folder beside it.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kvstore
from benchmarks.proxy import free_port
from support.servers import job_on
from support.stores import assert_same

FORMAT_1 = Path(__file__).with_name("format_1")
KINDS = ["dist_sync", "dist_async"]
KEYS = ["layer/weight", "bias"]


def train(kv, steps, start=0):
    """Every number is a small multiple of a power of two, so any machine gets the same bits."""
    values = [np.arange(6, dtype="f4").reshape(2, 3), np.arange(4, dtype="f8")]
    kv.init(KEYS, values)
    scheduler = kvstore.lr_scheduler.FactorScheduler(step=2, factor=0.5, base_lr=0.5)
    kv.set_optimizer(
        kvstore.optimizer.create("sgd", learning_rate=0.5, momentum=0.5, lr_scheduler=scheduler)
    )
    for step in range(start, steps):
        kv.push(KEYS, [value - step for value in values])
    return kv.pull(KEYS)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "saved")


def test_jobs_go_on_from_format_1_and_a_second_server_is_kept_out(folder, own_server, join):
    server = own_server(f"--checkpoint-dir={folder}")
    jobs = [job_on([server], 1, job=kind) for kind in KINDS]
    second = own_server(f"--checkpoint-dir={folder}")
    with kvstore.create("local") as local:
        uninterrupted = train(local, 6)
    for kind, job in zip(KINDS, jobs, strict=True):
        kv = join(job, 0, kind)
        assert kv.step == 3
        for value, expected in zip(train(kv, 6, start=3), uninterrupted, strict=True):
            assert_same(value, expected)
    with pytest.raises(kvstore.ServerError, match=r"another server keeps its checkpoints in"):
        _ = second.address


def test_a_newer_format_or_a_bad_folder_stops_a_server_from_starting(folder, own_server):
    [step] = folder.glob("job-dist_sync-*/step-3")
    manifest = shutil.copytree(step, step.with_name("step-4")) / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 1000}))
    older, misled = (own_server(f"--checkpoint-dir={path}") for path in (folder, manifest))
    with pytest.raises(kvstore.ServerError, match=r"step-4/manifest\.json has format 1000"):
        _ = older.address
    with pytest.raises(kvstore.ServerError, match=r"cannot keep checkpoints in .*manifest\.json"):
        _ = misled.address


@pytest.mark.slow
def test_a_server_that_made_its_own_token_keeps_it_for_its_workers(tmp_path, cleanup, join):
    port = free_port()
    command = [sys.executable, "-m", "kvstore_server", "serve", f"--port={port}"]
    command.append(f"--checkpoint-dir={tmp_path / 'saved'}")
    environment = {**os.environ, "KVSTORE_TOKEN": "", "XDG_STATE_HOME": str(tmp_path)}

    def start():
        server = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
        cleanup.enter_context(server)
        cleanup.callback(server.kill)
        assert b"listening" in server.stdout.readline()
        return server

    server, path = start(), tmp_path / "saved" / "token"
    assert path.stat().st_mode & 0o077 == 0
    job = {"servers": [f"127.0.0.1:{port}"], "token": path.read_text(), "timeout": 50}
    kv = join(job, 0, num_workers=1)
    values = train(kv, 2)
    server.terminate()
    assert server.wait(60) == 0
    start()
    assert_same(kv.pull("bias"), values[1])
