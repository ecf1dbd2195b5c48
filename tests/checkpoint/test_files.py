"""Checkpoint files under crashes, full disks and damage."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvstore
from kvstore import CheckpointError
from kvstore.checkpoint import folder, manifest
from kvstore.checkpoint.team import MESSAGE_BYTES
from kvstore.checkpoint.tensors import Batch, Tensor
from support.stores import assert_same, noise
from support.workers import run_workers

FILES = ["manifest.json", "state.safetensors", "weights.safetensors"]
FORMAT_1 = Path(__file__).with_name("format_1")

fuzz = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def write_step(path, step, size=100):
    def batch(value):
        return [Batch([Tensor("x", np.dtype("int64"), (size,))], [np.full(size, value)])]

    folder.write(path, step, batch(step), batch(-step))


def read_step(path):
    with folder.Checkpoint(path) as checkpoint:
        for file, sign in ((checkpoint.weights, 1), (checkpoint.state, -1)):
            value = np.empty(file.tensors["x"].shape, "int64")
            file.reader(["x"])(value)
            assert (value == sign * checkpoint.contents).all()
        return checkpoint.contents


def test_pieces_may_be_cut_anywhere_when_writing_and_when_reading(tmp_path):
    data, dtype = noise(0, 20), np.dtype("float32")
    tensors = [Tensor("b", dtype, (2, 3)), Tensor("none", dtype, (0,)), Tensor("a", dtype, (14,))]
    folder.write(tmp_path, None, [Batch(tensors, np.split(data, [1, 1, 9]))])
    got = np.empty_like(data)
    with folder.Checkpoint(tmp_path) as checkpoint:
        read_into = checkpoint.weights.reader(["a", "none", "b"])
        for piece in np.split(got, [3, 3, 17]):
            read_into(piece)
    assert_same(got, np.roll(data, -6))


def test_too_little_data_is_not_committed(tmp_path):
    write_step(tmp_path, 1)
    with pytest.raises(CheckpointError, match="expected 32"):
        folder.write(tmp_path, 2, [Batch([Tensor("x", np.dtype("int64"), (4,))], [np.arange(3)])])
    assert read_step(tmp_path) == 1


SAVER = """
import itertools, os, signal, sys
from pathlib import Path
import numpy as np
from kvstore.checkpoint import folder
from kvstore.checkpoint.tensors import Batch, Tensor

def die_at(calls):
    def counted(function):
        def call(*arguments):
            if next(calls) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)
        return call
    os.fsync, os.replace = counted(os.fsync), counted(os.replace)

def batch(value):
    return [Batch([Tensor("x", np.dtype("int64"), (30_000,))], [np.full(30_000, value)])]

for line in sys.stdin:  # a child for each line, so that the imports are paid for once
    first, calls = map(int, line.split())
    if (child := os.fork()) == 0:
        die_at(itertools.count(calls, -1))
        print(os.getpid(), flush=True)
        for step in range(first, first + 1000):
            folder.write(Path(sys.argv[1]), step, batch(step), batch(-step))
            print(step, flush=True)
        signal.pause()
    os.waitpid(child, 0)
    print("dead", flush=True)
"""


def test_kill_9_at_any_moment_leaves_the_last_checkpoint_or_the_next_whole(tmp_path):
    write_step(tmp_path, 0)
    chance, step = random.Random(0), 0
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SAVER, tmp_path], **pipes) as saver:
        # Before each sync and rename in turn, with and without wreckage to clear; then at random.
        for calls in [*range(12), *chance.choices(range(12), k=12), *[10**9] * 16]:
            print(step + 1, calls, file=saver.stdin, flush=True)
            child = int(saver.stdout.readline())
            if calls == 10**9:
                time.sleep(chance.uniform(0, 0.02))
                os.kill(child, signal.SIGKILL)
            finished = max([step, *map(int, iter(saver.stdout.readline, "dead\n"))])
            step = read_step(tmp_path)
            assert step in (finished, finished + 1)
    assert step > 5
    write_step(tmp_path, step + 1)
    assert sorted(os.listdir(tmp_path)) == FILES


def test_savers_and_readers_may_share_a_folder(tmp_path):
    write_step(tmp_path, 0)

    def work(number):
        for step in range(10):
            write_step(tmp_path, 100 * number + step)
            read_step(tmp_path)

    run_workers(range(3), work)
    assert read_step(tmp_path) % 100 == 9


@pytest.mark.parametrize("save", ["save", "save_optimizer_states"])
def test_a_full_disk_leaves_the_previous_files_and_no_others(tmp_path, save):
    with kvstore.create("local") as kv:
        kv.init("w", noise(0, 100_000))
        kv.set_optimizer("adam")
        getattr(kv, save)(tmp_path / "run")
        before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
        kv.push("w", noise(1, 100_000))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for room in (10, 300_000, 600_000):
            with pytest.raises(CheckpointError, match=r"cannot write.*run: File too large"):
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
                try:
                    getattr(kv, save)(tmp_path / "run")
                finally:
                    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert {p: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()} == before


def test_a_save_leaves_the_users_other_files_alone(tmp_path):
    others = ["notes.txt", "model.safetensors", ".weights.safetensors.backup", "manifest.json.1"]
    for name in others:
        (tmp_path / name).write_text(name)
    write_step(tmp_path, 1)
    write_step(tmp_path, 2)
    assert sorted(os.listdir(tmp_path)) == sorted(FILES + others)
    assert [(tmp_path / name).read_text() for name in others] == others


@pytest.mark.parametrize("name", FILES)
def test_a_save_refuses_to_overwrite_a_strangers_file_but_replaces_a_damaged_one(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(CheckpointError, match=f"{name} is not part of a checkpoint"):
        write_step(tmp_path, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]
    write_step(tmp_path / "run", 1)
    (tmp_path / "run" / name).write_text("{}")
    write_step(tmp_path / "run", 2)
    assert read_step(tmp_path / "run") == 2


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "run"))


def load_or_refuse(path, method="load"):
    """Load over a known state. Returns the error, having checked that nothing changed, or None."""
    with kvstore.create("local") as kv:
        kv.init("weight", noise(0, (2, 3)))
        kv.set_optimizer("adam")
        before = repr(kv), repr(kv.optimizer)
        try:
            getattr(kv, method)(path)
        except CheckpointError as error:
            assert (repr(kv), repr(kv.optimizer)) == before
            assert_same(kv.pull("weight"), noise(0, (2, 3)))
            return str(error)
    return None


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_or_one_from_another_checkpoint_is_refused_by_name(saved, tmp_path, name):
    (saved / name).unlink()
    assert name in load_or_refuse(saved)
    write_step(tmp_path / "other", 1)
    shutil.copy(tmp_path / "other" / name, saved)
    assert "another checkpoint" in load_or_refuse(saved)


def test_a_newer_format_is_refused_as_such(saved):
    document = json.loads((saved / "manifest.json").read_text())
    (saved / "manifest.json").write_text(json.dumps({**document, "format": 2}))
    assert "manifest.json has format 2, which is newer" in load_or_refuse(saved)


def test_a_manifest_that_an_editor_has_laid_out_again_still_loads(saved):
    text = json.dumps(json.loads((saved / "manifest.json").read_text()), indent=4, sort_keys=True)
    (saved / "manifest.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert load_or_refuse(saved) is None


@pytest.mark.parametrize("name", ["absent", "."])
def test_no_checkpoint_can_be_told_from_a_damaged_one(saved, tmp_path, name):
    with kvstore.create("local") as kv:
        with pytest.raises(FileNotFoundError, match="no checkpoint") as caught:
            kv.load(tmp_path / name)
        assert isinstance(caught.value, CheckpointError)
        (saved / "weights.safetensors").unlink()
        with pytest.raises(CheckpointError) as caught:
            kv.load(saved)
        assert not isinstance(caught.value, FileNotFoundError)


def test_a_dtype_that_no_store_holds_is_refused_by_name(tmp_path):
    safetensors.numpy.save_file({"mask": np.ones(3, bool)}, tmp_path / "plain.safetensors")
    assert "'mask' is BOOL" in load_or_refuse(tmp_path / "plain.safetensors")


def test_metadata_larger_than_one_message_reaches_every_worker(make_job, tmp_path):
    stores, metadata = make_job(2), "é" * (MESSAGE_BYTES // 2)
    run_workers(stores, lambda kv: kv.save(tmp_path, metadata))
    assert run_workers(stores, lambda kv: kv.load(tmp_path)) == [metadata] * 2


@st.composite
def damaged(draw, data):
    at = draw(st.integers(0, len(data) - 2))
    flipped = bytes([data[at] ^ 1 << draw(st.integers(0, 7))])
    inserted = draw(st.binary(min_size=1, max_size=9))
    ways = [flipped + data[at + 1 :], b"", data[at + 1 :], inserted + data[at:]]
    return data[:at] + draw(st.sampled_from(ways))


@fuzz
@given(st.sampled_from(FILES), st.data())
def test_any_damage_is_refused_by_name_before_anything_changes(saved, name, data):
    original = (FORMAT_1 / name).read_bytes()
    changed = data.draw(damaged(original))
    (saved / name).write_bytes(changed)
    error = load_or_refuse(saved)
    (saved / name).write_bytes(original)
    if error is None:
        assert name == "manifest.json" and json.loads(changed) == json.loads(original)
    else:
        assert name in error


@fuzz
@given(st.data())
def test_any_damage_to_optimizer_states_is_refused(tmp_path, data):
    path = tmp_path / "states"
    if not path.exists():
        with kvstore.create("local") as kv:
            kv.init("weight", noise(1, (2, 3)))
            kv.set_optimizer("adam")
            kv.save_optimizer_states(path, dump_optimizer=True)
        assert load_or_refuse(path, "load_optimizer_states") is None
    (tmp_path / "damaged").write_bytes(data.draw(damaged(path.read_bytes())))
    assert "damaged is damaged" in load_or_refuse(tmp_path / "damaged", "load_optimizer_states")


def places(node):
    """Every container and index in a JSON document."""
    if isinstance(node, dict | list):
        for index in node if isinstance(node, dict) else range(len(node)):
            yield node, index
            yield from places(node[index])


@pytest.mark.filterwarnings("ignore:.*has nothing for")
@settings(fuzz, max_examples=400)
@given(st.data())
def test_a_well_sealed_manifest_with_nonsense_in_it_is_loaded_or_refused_cleanly(saved, data):
    fields = manifest.decode((FORMAT_1 / "manifest.json").read_bytes(), FORMAT_1)
    node, index = data.draw(st.sampled_from(list(places(fields))))
    odd = [None, True, -1, 0, 2**61, 10**400, 0.5, float("nan"), "", "bias", "\ud800", [], [1], {}]
    node[index] = data.draw(st.sampled_from(odd))
    if data.draw(st.booleans()) and data.draw(st.booleans()):
        del node[index]
    (saved / "manifest.json").write_text(manifest.encode(fields))
    error = load_or_refuse(saved)
    assert error is None or str(saved) in error
