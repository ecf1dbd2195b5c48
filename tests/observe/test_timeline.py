import fcntl
import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

import kvstore
from kvstore import timeline
from kvstore_server.observe import sources
from support.processes import wait_until
from support.workers import run_workers

VALUE = np.arange(6, dtype=np.float32).reshape(3, 2)


def read(path):
    """The spans and marks of each process, by its title. A span that never ended has no `end`."""
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        events = json.load(file)
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    spans, unended = defaultdict(list), defaultdict(list)
    for event in (event for event in events if event["ph"] != "M"):
        row = unended[event["pid"], str(event.get("id2", event["tid"]))]
        if event["ph"] in "Ee":
            span = row.pop()
            assert span.name == event["name"]
            vars(span).update(event["args"], end=event["ts"])
        else:
            span = SimpleNamespace(name=event["name"], start=event["ts"], end=None, **event["args"])
            spans[titles[event["pid"]].rpartition(" on ")[0]].append(span)
            row += [span] * (event["ph"] in "Bb")
    return spans


def named(spans, name):
    return [span for span in spans if span.name == name]


def test_each_call_is_drawn_with_its_keys_and_its_error(tmp_path):
    path, key = tmp_path / "new folder" / "trace.json", 'a"\n]\\é'
    with kvstore.create("local", timeline=str(path)) as kv:
        kv.init([key, "b"], [VALUE, VALUE])
        with kv.group():
            kv.push(key, [VALUE, VALUE])
            kv.push("b", [VALUE, 2 * VALUE])
        assert np.array_equal(kv.pull_async("b").wait(), 3 * VALUE)
        kv.barrier()
        kv.row_sparse_pull(key, row_ids=np.array([0, 2]))
        with pytest.raises(kvstore.DuplicateKeyError):
            kv.init(key="b", value=VALUE)
    spans = read(path)["rank 0 of job 'default' (local)"]
    assert all(span.start <= span.end for span in spans)
    (background,) = named(spans, "pull_async")
    spans.remove(background)
    assert [s.name for s in spans] == ["init", "push", "wait", "barrier", "pull", "init", "close"]
    assert (spans[1].keys, spans[1].bytes) == (f"{key!r} and 1 more", 48)
    assert (background.keys, spans[2].keys, spans[4].rows) == ("'b'", "'b'", 2)
    assert "DuplicateKeyError" in spans[5].error


def test_the_server_shows_whom_a_round_waited_for(server, make_job):
    stores = make_job(3, servers=[server], job="straggler", timeline=server.timeline)
    run_workers(stores, lambda kv: kv.init("w", VALUE))
    ask = sources.named(server.address, server.token, None).ask

    def have_pushed():
        return [w.step for job in ask().jobs if job.name == "straggler" for w in job.workers]

    handles = [stores[rank].pushpull_async("w", VALUE * rank) for rank in (0, 2)]
    wait_until(lambda: have_pushed() == [1, 0, 1])
    stores[1].pushpull("w", VALUE.copy())
    for handle in handles:
        handle.wait()
    run_workers(stores, lambda kv: kv.close())

    title = "server 0 of job 'straggler'"
    wait_until(lambda: sum(s.name.endswith("left") for s in read(server.timeline)[title]) == 3)
    spans = read(server.timeline)
    (wait,), (update,) = named(spans[title], "wait for rank 1"), named(spans[title], "update")
    (late,) = named(spans["rank 1 of job 'straggler' (dist_sync)"], "pushpull")
    (early,) = named(spans["rank 0 of job 'straggler' (dist_sync)"], "pushpull_async")
    (request,) = named(spans[title], "rank 2 pushpull")
    assert early.start <= wait.start <= late.start <= wait.end <= update.start
    assert update.end <= min(request.end, early.end, late.end)
    assert (update.keys, update.step, update.bytes) == ("'w'", 1, 24)


CRASH = """
import os, pathlib, time, numpy as np, kvstore
trace = pathlib.Path("trace.json").absolute()
with kvstore.create("dist_sync") as kv:
    os.chdir("elsewhere")
    kv.init("w", np.zeros(3))
    kv.pushpull("w", np.ones(3))
    if kv.rank == 1:
        kv.push("w", np.ones(3))
        while not all(words in trace.read_text() for words in ('"push"', '"rank 1 push"')):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    kv.barrier()
"""


def test_one_variable_records_a_whole_job_up_to_its_crash(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    launch = [sys.executable, "-m", "kvstore_server", "launch", "-n2", "--", sys.executable]
    environment = {**os.environ, "KVSTORE_TIMELINE": "trace.json"}
    job = subprocess.run([*launch, "-c", CRASH], cwd=tmp_path, env=environment, timeout=120)
    assert job.returncode == 137
    spans = read(tmp_path / "trace.json")
    survivor, victim = (spans[f"rank {rank} of job 'default' (dist_sync)"] for rank in (0, 1))
    assert "rank 1" in named(survivor, "barrier")[0].error
    assert named(victim, "pushpull")[0].end
    served = spans["server 0 of job 'default'"]
    assert named(served, "rank 1 was lost")
    assert named(served, "the job failed")
    assert [span.end for span in named(served, "rank 1 push")] == [None]


def test_a_quiet_job_loads_no_timeline_and_says_nothing(tmp_path):
    script = """
import sys, logging, numpy as np, kvstore
with kvstore.create("dist_sync") as kv:
    kv.init("w", np.zeros(3))
    kv.pushpull("w", np.ones(3))
assert "kvstore.timeline" not in sys.modules
assert not logging.getLogger().handlers and not logging.getLogger("kvstore").handlers
"""
    job = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=120
    )
    assert (job.returncode, job.stdout, job.stderr) == (0, b"", b"")
    assert not list(tmp_path.iterdir())


def test_another_file_is_never_written_to(tmp_path, command):
    (path := tmp_path / "train.py").write_text("print('mine')\n")
    with pytest.raises(kvstore.InvalidArgumentError, match="is not a kvstore timeline"):
        kvstore.create("local", timeline=path)
    with pytest.raises(kvstore.InvalidArgumentError, match="Is a directory"):
        kvstore.create("local", timeline=tmp_path)
    assert "is not a kvstore timeline" in command("serve", "--port=0", "--timeline", path).err
    assert path.read_text() == "print('mine')\n"


def test_writers_of_one_file_lose_nothing(tmp_path):
    def write(number):
        (path := tmp_path / f"link{number}").symlink_to("trace.json")  # so each has its own writer
        track = timeline.Track(path, str(number))
        for count in range(100):
            track.mark(str(count), {})
            track.flush()

    run_workers(range(4), write)
    names = {title: [s.name for s in spans] for title, spans in read(tmp_path / "link0").items()}
    assert names == {str(number): list(map(str, range(100))) for number in range(4)}


def test_half_a_line_of_a_killed_process_is_removed(tmp_path):
    track = timeline.Track(path := tmp_path / "trace.json", "a")
    path.write_bytes(path.read_bytes()[:-1] + b',{"ph":"B","name":"' + b"x" * 5000)
    track.mark("after", {})
    track.flush()
    assert [span.name for span in read(path)["a"]] == ["after"]


def test_a_full_file_is_set_aside_and_the_latest_events_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_FILE_BYTES", 2000)
    track = timeline.Track(path := tmp_path / "trace.json", "a")
    for count in range(50):
        track.mark(str(count), {})
        track.flush()
    files = [tmp_path / "trace.json.previous", path]
    assert sorted(tmp_path.iterdir()) == sorted(files)
    assert all(file.stat().st_size < 3000 for file in files)
    kept = [int(span.name) for file in files for span in read(file)["a"]]
    assert kept == list(range(kept[0], 50))


def test_a_stuck_disk_costs_events_and_says_how_many(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(timeline, "MAX_PENDING_EVENTS", 10)
    monkeypatch.setattr(timeline, "_LOCK_SECONDS", 0.01)
    track = timeline.Track(path := tmp_path / "trace.json", "a")
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        for _ in range(1000):
            track.mark("lost", {})
        assert len(timeline.writer_for(path)._pending) <= 10
        track.flush()
    track.mark("kept", {})
    track.flush()
    kept, notice = read(path)["a"]
    assert (kept.name, notice.name, notice.count) == ("kept", "events lost", 1000)
    assert caplog.text.count("is losing events") == 1


def test_a_forked_child_does_not_repeat_its_parents_events(tmp_path):
    track = timeline.Track(path := tmp_path / "trace.json", "a")
    with timeline.writer_for(path)._flushing:  # as when a fork falls in mid-batch
        track.mark("once", {})
        if (child := os.fork()) == 0:
            threading.Timer(20, os._exit, [1]).start()
            track.flush()
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    track.flush()
    assert [span.name for span in read(path)["a"]] == ["once"]


def test_a_worker_that_cannot_write_its_timeline_does_not_stay_in_the_job(server, tmp_path):
    with pytest.raises(kvstore.InvalidArgumentError, match="timeline"):
        kvstore.create("dist_sync", servers=[server.address], job="unwritten", timeline=tmp_path)
    ask = sources.named(server.address, server.token, None).ask
    wait_until(lambda: not any(job.workers for job in ask().jobs if job.name == "unwritten"))
