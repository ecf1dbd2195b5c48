import json
import signal
import sys

import psutil
import pytest

from kvstore_server.cli import main

PRELUDE = """
import json, os, pathlib, signal, subprocess, sys, time
rank, restarts = int(os.environ["KVSTORE_RANK"]), int(os.environ["KVSTORE_RESTART_COUNT"])
def announce(name): pathlib.Path(name).touch()
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.01)
"""
# A child, and a daemon in a session of its own whose parent has already gone.
FAMILY = """
subprocess.Popen(["sleep", "300"])
subprocess.run(["sh", "-c", "sleep 300 &"], start_new_session=True)
"""


def launch(jobs, options, source, **variables):
    script = jobs.script(PRELUDE + source)
    return jobs.start("kvstore", "launch", *options.split(), "--", "python", script, **variables)


def servers_of(launcher):
    return [
        child for child in psutil.Process(launcher.pid).children() if "serve" in child.cmdline()
    ]


def test_workers_are_told_their_job_and_servers_their_options(jobs):
    source = "print(json.dumps(dict(os.environ))); wait_for('go')"
    options = "-n 2 -s 2 --min-workers 1 --max-memory 1GB"
    launcher = launch(jobs, options, source, KVSTORE_TOKEN="stale", KVSTORE_TLS="stale")
    lines = sorted(launcher.stdout.readline() for _ in range(2))
    first, second = (json.loads(line.partition(b"] ")[2]) for line in lines)
    assert second == first | {"KVSTORE_RANK": "1"}
    assert (first["KVSTORE_NUM_WORKERS"], first["KVSTORE_MIN_WORKERS"]) == ("2", "1")
    assert int(first["OMP_NUM_THREADS"]) >= 1
    assert len(set(first["KVSTORE_SERVERS"].split(","))) == 2
    assert "KVSTORE_TLS" not in first
    token = first["KVSTORE_TOKEN"]
    assert token != "stale"
    assert not any(token in " ".join(process.cmdline()) for process in jobs.alive())
    assert ["--max-memory=1GB" in server.cmdline() for server in servers_of(launcher)] == [True] * 2
    (jobs.folder / "go").touch()
    jobs.finish(launcher)


def test_arguments_and_the_users_thread_count_arrive_unchanged(jobs):
    show = "import os, sys; print(os.environ['OMP_NUM_THREADS'], sys.argv[1:])"
    arguments = ["-n", "--", "a b", "$HOME;*", ""]
    command = ["kvstore", "launch", "-s0", "--", "python", "-c", show, *arguments]
    assert jobs.run(*command, OMP_NUM_THREADS="7")[0] == f"[rank 0] 7 {arguments}\n"


def test_lines_stay_whole_and_in_order_on_their_own_stream(jobs):
    source = "for n in range(3000): print(rank, n, 'x' * 50)\nprint('end', file=sys.stderr)"
    stdout, stderr = jobs.finish(launch(jobs, "-n 2 -s 0", source))
    for rank in range(2):
        lines = [line for line in stdout.splitlines() if line.startswith(f"[rank {rank}]")]
        assert lines == [f"[rank {rank}] {rank} {n} {'x' * 50}" for n in range(3000)]
    assert sorted(stderr.splitlines()) == ["[rank 0] end", "[rank 1] end"]


def test_an_unfinished_line_of_any_bytes_shows_while_the_worker_runs(jobs):
    launcher = launch(jobs, "-s 0", r"os.write(1, b'\r50% \xff'); wait_for('go')")
    assert launcher.stdout.read(15) == b"\r[rank 0] 50% \xff"
    (jobs.folder / "go").touch()
    jobs.finish(launcher)


def test_a_failure_gives_its_code_and_ends_a_survivor_that_would_wait(jobs):
    source = FAMILY + "sys.exit(7) if rank == 1 else time.sleep(300)"
    _, stderr = jobs.finish(launch(jobs, "-n 2 -s 0", source), expect=7)
    assert stderr == "[launch] the job failed: rank 1 exited with code 7\n"


def test_the_cause_wins_over_a_survivor_that_exits_before_it(jobs):
    source = """
import numpy as np, kvstore
if rank == 0:
    os.symlink(f"/proc/{os.getppid()}", "keeper")
kv = kvstore.create("dist_sync")
kv.init("w", np.zeros(3))
kv.pushpull("w", np.arange(3.0))
if rank == 0:
    kv.pushpull("w", np.arange(3.0))
kv.close()
while os.path.exists("keeper"): time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
"""
    _, stderr = jobs.finish(launch(jobs, "-n 2", source), expect=137)
    assert "[rank 0] kvstore.errors.PeerLostError: rank 1" in stderr
    assert stderr.endswith("the job failed: rank 1 was killed by SIGKILL\n")


def test_a_job_that_succeeds_leaves_no_daemon(jobs):
    jobs.finish(launch(jobs, "-s 0", FAMILY))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_workers_and_leaves_nothing(jobs, number):
    source = f"""{FAMILY}
signal.signal({int(number)}, lambda *_: sys.exit("saved"))
print("ready")
time.sleep(300)
"""
    launcher = launch(jobs, "-n 2 -s 0", source)
    assert all(launcher.stdout.readline() for _ in range(2))
    launcher.send_signal(number)
    _, stderr = jobs.finish(launcher, expect=128 + number)
    assert sorted(stderr.splitlines()) == ["[rank 0] saved", "[rank 1] saved"]


def test_a_second_ctrl_c_kills_a_worker_that_ignores_the_first(jobs):
    source = "signal.signal(signal.SIGINT, lambda *_: print('no')); print(); time.sleep(300)"
    launcher = launch(jobs, "-s 0", source)
    for _ in range(2):
        assert launcher.stdout.readline()
        launcher.send_signal(signal.SIGINT)
    assert launcher.wait(timeout=8) == 130
    jobs.assert_all_gone()


def test_killing_the_launcher_leaves_no_worker_daemon_or_server(jobs):
    launcher = launch(jobs, "-n 2 -s 1", FAMILY + "print(); time.sleep(300)")
    assert all(launcher.stdout.readline() for _ in range(2))
    assert len(jobs.alive()) == 10  # The launcher, the server, and four for each worker.
    launcher.kill()
    jobs.assert_all_gone()


def test_a_dead_server_fails_the_job(jobs):
    launcher = launch(jobs, "-s 1", "print(); wait_for('go')")
    assert launcher.stdout.readline()
    servers_of(launcher)[0].kill()
    _, stderr = jobs.finish(launcher, expect=137)
    assert stderr.endswith("the job failed: server 0 was killed by SIGKILL\n")


def test_a_server_that_cannot_start_is_reported_and_no_worker_runs(jobs):
    launcher = launch(jobs, "--optimizer-module no_such_module", "print('ran')")
    stdout, stderr = jobs.finish(launcher, expect=1)
    assert stdout == ""
    assert "no_such_module" in stderr.partition("kvstore launch: the server did not start")[2]


@pytest.mark.parametrize(("allowed", "code"), [(1, 4), (2, 0)])
def test_the_whole_job_restarts_as_often_as_allowed(jobs, allowed, code):
    source = "print(restarts); sys.exit(3 + restarts if rank == 1 and restarts < 2 else 0)"
    stdout, _ = jobs.finish(launch(jobs, f"-n 2 -s 0 --max-restarts {allowed}", source), code)
    expected = [f"[rank {rank}] {count}" for rank in range(2) for count in range(allowed + 1)]
    assert sorted(stdout.splitlines()) == expected


@pytest.mark.parametrize(("deaths", "code"), [(1, 0), (2, 5)])
def test_an_elastic_job_outlives_deaths_while_enough_workers_remain(jobs, deaths, code):
    source = f"sys.exit(5 if rank < {deaths} else 0)"
    _, stderr = jobs.finish(launch(jobs, "-n 3 -s 0 --min-workers 2", source), code)
    assert stderr.count("the job goes on without it") == 1


def test_a_killed_worker_and_a_killed_server_restart_into_the_running_job(jobs):
    source = """
import numpy as np, kvstore, psutil
kv = kvstore.create("dist_sync")
kv.init("pushes", pushes := np.zeros(2))
kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1.0))
print("began", restarts, "late" if kv.step else "on time")
has_killed_server = False
while -pushes[1] < 12:
    if rank == 1 and kv.step == 5 and not restarts:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0 and -pushes[1] == 9 and not has_killed_server:
        siblings = psutil.Process().parents()[1].children()
        has_killed_server = [each.kill() for each in siblings if "serve" in each.cmdline()]
    try:
        kv.pushpull("pushes", np.eye(2)[rank], pushes)
    except kvstore.RolledBackError:
        print("rolled back")
        kv.pull("pushes", pushes)
    assert -pushes[0] == kv.step
    time.sleep(0.01)
"""
    options = "-n 2 --min-workers 1 --max-restarts 2 --checkpoint-dir saved --checkpoint-every 1"
    stdout, stderr = jobs.finish(launch(jobs, options, source))
    assert sorted(stdout.splitlines()) == [
        "[rank 0] began 0 on time",
        "[rank 0] rolled back",
        "[rank 1] began 0 on time",
        "[rank 1] began 1 late",
        "[rank 1] rolled back",
    ]
    assert "rank 1 was killed by SIGKILL; restarting it (1 of 2)" in stderr
    assert "server 0 was killed by SIGKILL; restarting it (2 of 2)" in stderr


@pytest.mark.slow
def test_a_job_that_restarts_whole_goes_on_from_its_servers_checkpoints(jobs):
    source = """
import numpy as np, kvstore
ramp = np.arange(100_000.0)
with kvstore.create("dist_sync") as kv:
    kv.init("w", weights := ramp.copy())
    kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1.0))
    print("began at", kv.step)
    while kv.step < 8:
        if kv.step == 5 and not restarts:
            kv.barrier()
            sys.exit(3) if rank == 1 else kv.barrier()
        kv.pushpull("w", ramp * kv.step + rank, weights)
print("exact", np.array_equal(weights, ramp - 2 * ramp * sum(range(8)) - 8))
"""
    options = "-n 2 -s 2 --max-restarts 1 --checkpoint-dir saved"
    stdout, stderr = jobs.finish(launch(jobs, options, source))
    lines = ["began at 0", "began at 5", "exact True"]
    assert sorted(stdout.splitlines()) == [f"[rank {n}] {line}" for n in (0, 1) for line in lines]
    assert "rank 1 exited with code 3; restarting the job (1 of 1)" in stderr


def test_a_worker_that_is_back_only_after_the_end_does_not_begin_the_job_again(jobs):
    source = """
import numpy as np, kvstore
if restarts: announce("restarted"); wait_for("finished")
with kvstore.create("dist_sync") as kv:
    kv.init("w", np.zeros(2))
    kv.barrier()
    if rank == 1 and not restarts: sys.exit(5)
    kv.pushpull("w", np.ones(2))
print("finished")
wait_for("restarted")
announce("finished")
"""
    stdout, stderr = jobs.finish(launch(jobs, "-n 2 --min-workers 1 --max-restarts 1", source))
    assert stdout == "[rank 0] finished\n"
    assert "finished before rank 1 was back" in stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-n 2", "no command"),
        ("-n 0 -- true", "--num-workers: expected at least 1, got 0"),
        ("-n 2 --min-workers 3 -- true", "--min-workers: expected 1 to 2, got 3"),
        ("-s 0 --max-memory 1GB -- true", "--num-servers is 0"),
        ("-- train.py", "put `python` before it"),
    ],
)
def test_bad_arguments_get_one_line(arguments, cause, capsys):
    assert main(["launch", *arguments.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("kvstore launch: ") and cause in line


def test_the_launcher_loads_no_heavy_library(jobs):
    check = "import sys, kvstore_server.cli, kvstore_server.launch; print(*sys.modules)"
    modules = jobs.run(sys.executable, "-c", check)[0].split()
    assert "kvstore_server.launch" in modules
    assert not {"numba", "grpc", "torch", "cryptography"} & set(modules)
