"""Each example runs as the command that its docstring gives."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch):
    """`run(name)` gives the output of the last command in that example's docstring."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def run(name):
        source = (ROOT / "examples" / name).read_text()
        command = re.findall(rf"^(?:kvstore|pytest) .*examples/{name}.*", source, re.M)[-1]
        done = subprocess.run(
            shlex.split(command),
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=150,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run


def last_accuracies(output, text=""):
    found = re.findall(rf"\[rank (\d)\] {text}accuracy[^\d\n]*([\d.]+)%", output)
    return {int(rank): float(percent) for rank, percent in found}


def test_digits_reaches_96_percent_on_two_workers_and_shows_progress(run):
    output = run("digits.py")
    assert last_accuracies(output)[0] >= 96
    assert "30/30" in output


def test_pytorch_workers_end_with_one_good_model(run):
    scores = last_accuracies(run("pytorch.py"))
    assert scores[0] == scores[1] >= 96


def test_embeddings_learn_from_a_few_rows_a_step(run):
    first, *_, last = re.findall(r"squared error ([\d.]+), (\d+) rows", run("embeddings.py"))
    assert float(last[0]) < float(first[0]) / 5
    assert int(last[1]) < 2000


def test_every_reader_gets_the_last_published_weights(run):
    scores = last_accuracies(run("publish.py"), "epoch 30: ")
    assert scores[1] == scores[2] >= 96


def test_diloco_survives_a_killed_worker(run):
    output = run("diloco.py")
    assert "rank 1 was killed by SIGKILL" in output
    scores = last_accuracies(output, "round 20: ")
    assert scores.keys() == {0, 2}
    assert scores[0] == scores[2] >= 96


def test_a_users_own_tests_pass_on_fake_gpus(run):
    assert "3 passed" in run("test_own_loop.py")
