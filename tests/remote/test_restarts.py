"""A server with `--checkpoint-dir` comes back, and its workers lose nothing or are told.

A restart takes a while, so most tests put several jobs through the same one.
"""

import shutil
import signal

import numpy as np
import pytest

import kvstore
from kvstore.cluster.process import ServerProcess
from support.processes import wait_until
from support.servers import job_on, status
from support.stores import assert_same, noise, whole
from support.workers import outcomes, run_workers

LANES = ["shm", "tcp", "grpc"]
KEYS, SIZES = ["big", "small"], [600_000, 7]


def adam():
    scheduler = kvstore.lr_scheduler.FactorScheduler(step=2, factor=0.5, base_lr=0.1)
    return kvstore.optimizer.create("adam", learning_rate=0.1, lr_scheduler=scheduler)


def begin(kv, optimizer=adam):
    kv.init(KEYS, [noise(size, size) for size in SIZES])
    kv.set_optimizer(optimizer())
    return kv


def gradients(rank, step):
    return [whole([rank, step], size) for size in SIZES]


def train(kv, until):
    while kv.step < until:
        kv.pushpull(KEYS, gradients(kv.rank, kv.step))
    return kv.pull(KEYS)


def train_all(stores, until):
    return run_workers(stores, lambda kv: train(kv, until))


def assert_uninterrupted(results, steps, ranks=None):
    """Each worker has the very bits that one process gets."""
    with begin(kvstore.create("local")) as local:
        for step in range(steps):
            by_rank = [gradients(rank, step) for rank in ranks or range(len(results))]
            local.push(KEYS, [sum(values) for values in zip(*by_rank, strict=True)])
        for values in results:
            for value, expected in zip(values, local.pull(KEYS), strict=True):
                assert_same(value, expected)


def saved(folder, job):
    manifests = folder.glob(f"job-{job['job']}-*/step-*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)


@pytest.fixture
def team(join):
    def make(job, kind="dist_sync", optimizer=adam):
        lanes = enumerate(LANES[: job["num_workers"]])
        return [begin(join(job, rank, kind, transport=lane), optimizer) for rank, lane in lanes]

    return make


@pytest.fixture
def saving(own_server, tmp_path):
    def start(index, *options):
        return own_server(f"--checkpoint-dir={tmp_path / str(index)}", *options)

    return start


def test_sigterm_loses_nothing_and_no_new_job_begins_from_half_a_step(
    saving, team, tmp_path, caplog
):
    server = saving(0)
    jobs = [job_on([server], size) for size in (3, 1, 1, 1, 1)]
    busy, (publisher,) = team(jobs[0]), team(jobs[1], "dist_async")
    (halfway,), (abandoned,), (replaced,) = map(team, jobs[2:])
    train_all(busy, 3)
    for kv in (publisher, halfway, abandoned, replaced):
        train(kv, 3)
    waiting = busy[0].pushpull_async(KEYS, gradients(0, 3))
    wait_until(lambda: status(server, jobs[0]["job"]).waits)
    for kv in (halfway, abandoned):
        kv.pushpull("small", gradients(0, 3)[1])

    failed = job_on([server], 2)
    crashed, _ = stores = team(failed)  # the other is computing, and has yet to hear of it
    train_all(stores, 3)
    with pytest.raises(EOFError), crashed:
        raise EOFError
    wait_until(lambda: status(server, failed["job"]).failure)

    assert server.end(signal.SIGTERM) == 0
    wait_until(lambda: "waiting for it to come back" in caplog.text)
    for kv in (abandoned, replaced):
        with pytest.raises(EOFError), kv:
            raise EOFError
    server.start()

    assert_uninterrupted(
        run_workers(busy, lambda kv: (kv.rank or waiting.wait(), train(kv, 6))[1]), 6
    )
    assert "is back, with nothing lost" in caplog.text
    assert_uninterrupted([train(publisher, 6)], 6)
    assert publisher.version == 6
    halfway.pushpull("big", gradients(0, 3)[0])
    assert_uninterrupted([train(halfway, 6)], 6)
    for job, step in zip(jobs[3:], (0, 3), strict=True):
        (successor,) = team(job)
        assert successor.step == step
        assert_uninterrupted([train(successor, 6)], 6)
    successors = team(failed)
    assert [kv.step for kv in successors] == [3, 3]
    assert_uninterrupted(train_all(successors, 6), 6)


def test_after_a_kill_every_worker_is_told_the_step_and_goes_on_from_it(saving, team, tmp_path):
    servers = [saving(index, "--checkpoint-every=4") for index in range(2)]
    jobs = [job_on(servers, 3), job_on(servers, 3, min_workers=2)]
    jobs += [job_on(servers, 1) for _ in range(3)]
    teams = list(map(team, jobs))
    for stores, job in zip(teams, jobs, strict=True):
        train_all(stores, 6)
        wait_until(lambda job=job: all(4 in saved(tmp_path / index, job) for index in "01"))
    (with_handles,), (saver,), (closer,) = teams[2:]
    servers[1].restart(signal.SIGKILL)

    def recover(kv):
        with pytest.raises(kvstore.RolledBackError, match="back at step 4, from step 7") as caught:
            train(kv, 9)
        assert caught.value.step == kv.step == 4
        return train(kv, 9)

    for stores in teams[:2]:
        assert_uninterrupted(run_workers(stores, recover), 9)

    # Nobody waits for the handle, so the next push is refused: it was meant for step 7.
    handle = with_handles.pushpull_async("big", gradients(0, 6)[0])
    wait_until(handle.done)
    with pytest.raises(kvstore.RolledBackError):
        with_handles.push_async("small", gradients(0, 6)[1])
    assert_uninterrupted([train(with_handles, 9)], 9)
    with_handles.close()

    with pytest.raises(kvstore.RolledBackError):
        saver.save(tmp_path / "own")
    assert_uninterrupted([train(saver, 9)], 9)

    with pytest.raises(kvstore.RolledBackError, match="was closing: the job is back at step 4"):
        closer.close()


def test_an_asynchronous_job_is_rolled_back_to_one_version_on_all_servers(saving, team, tmp_path):
    servers = [saving(index, "--checkpoint-every=3") for index in range(2)]
    job = job_on(servers, 3)
    stores = team(job, "dist_async", lambda: kvstore.optimizer.create("sgd", learning_rate=1.0))
    for kv in stores:
        kv.init("sum", np.zeros(SIZES[0], "f4"))
    gradient = whole(0, SIZES[0])

    def push(kv, until):
        while kv.step < until:
            kv.push("sum", gradient)
        kv.barrier()
        assert_same(kv.pull("sum"), 0 - kv.version * gradient)
        return kv.version

    assert run_workers(stores, lambda kv: push(kv, 40)) == [120] * 3
    wait_until(lambda: saved(tmp_path / "0", job) == saved(tmp_path / "1", job))
    servers[0].restart(signal.SIGKILL)
    errors = outcomes(stores, lambda kv: kv.pull("sum"))
    assert [type(error) for error in errors] == [kvstore.RolledBackError] * 3
    [step] = {error.step for error in errors}
    assert 30 <= step < 40
    [version] = set(run_workers(stores, lambda kv: push(kv, 0)))
    assert step <= version < 120
    assert run_workers(stores, lambda kv: push(kv, 40)) == [version + 3 * (40 - step)] * 3


def test_the_last_few_are_kept_and_a_damaged_one_is_passed_over(saving, team, tmp_path):
    server = saving(0, "--checkpoint-every=2", "--checkpoint-keep=2")
    job, folder = job_on([server], 2), tmp_path / "0"
    leaver, kv = team(job)
    leaver.leave()  # rank 0, on which no checkpoint may depend
    train(kv, 7)
    kv.close()
    wait_until(lambda: saved(folder, job) == [6, 7])
    server.end()

    [weights] = folder.glob("*/step-7/weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1])
    cut_short = weights.parent.with_name("step-9")
    shutil.copytree(weights.parent, cut_short, ignore=shutil.ignore_patterns("manifest.json"))
    server.start()
    leaver, kv = team(job)
    assert kv.step == 6
    leaver.leave()
    assert_uninterrupted([train(kv, 8)], 8, ranks=[1])
    assert "step-7" in server.log[0] and "trying an earlier checkpoint" in server.log[0]

    server.end(signal.SIGTERM)  # so that no save is cut short, with its weights under another name
    assert not cut_short.exists()
    for weights in folder.glob("*/step-*/weights.safetensors"):
        weights.write_bytes(b"")
    server.start()
    with pytest.raises(kvstore.ServerError, match=r"did not start.*weights\.safetensors"):
        _ = server.address


def test_a_job_whose_worker_fails_is_saved_and_a_bad_disk_stops_nothing(saving, team, tmp_path):
    server, folder = saving(0, "--checkpoint-every=1h"), tmp_path / "0"
    job = job_on([server], 2)
    stores = team(job)
    train_all(stores, 3)
    for kv in stores:
        with pytest.raises(EOFError), kv:
            raise EOFError
    wait_until(lambda: 3 in saved(folder, job))
    assert_uninterrupted(train_all(team(job), 5), 5)

    train(team(job_on([server], 1, job="../../up"))[0], 1)
    wait_until(lambda: list(folder.glob("job-______up-*/step-0/manifest.json")))
    shutil.rmtree(folder)
    folder.touch()
    assert_uninterrupted(train_all(team(job_on([server], 1)), 2), 2)
    wait_until(lambda: any("a checkpoint was not saved" in line for line in server.log))


def test_servers_keep_a_common_step_however_few_they_are_to_keep(saving, team, tmp_path):
    servers = [saving(index, "--checkpoint-every=4", "--checkpoint-keep=1") for index in range(2)]
    job = job_on(servers, 1, min_workers=1)
    (kv,) = team(job)
    train(kv, 6)
    servers[0].restart(signal.SIGTERM)
    assert saved(tmp_path / "0", job)[-1] == 6
    with pytest.raises(kvstore.RolledBackError, match="back at step 4"):
        train(kv, 7)
    assert_uninterrupted([train(kv, 7)], 7)


def test_a_worker_that_joins_before_the_others_know_of_a_restart_rolls_them_back(
    saving, team, join, tmp_path
):
    servers = [saving(index, "--checkpoint-every=2") for index in range(2)]
    job = job_on(servers, 2, min_workers=1)
    busy, leaver = team(job)
    leaver.leave()
    train(busy, 5)
    wait_until(lambda: all(4 in saved(tmp_path / index, job) for index in "01"))
    servers[1].restart(signal.SIGKILL)
    newcomer = begin(join(job, 1))
    with pytest.raises(kvstore.RolledBackError, match="back at step 4"):
        busy.pull(KEYS)
    assert newcomer.step == 4
    assert_uninterrupted([newcomer.pull(KEYS), busy.pull(KEYS)], 4, ranks=[0])


def test_a_server_that_stays_away_or_comes_back_empty_is_an_error(saving, team, tmp_path):
    server = saving(0, "--checkpoint-every=0.01s")
    jobs = job_on([server], 1), job_on([server], 1)
    (impatient,), (patient,) = map(team, jobs)
    wait_until(lambda: train(patient, patient.step + 1) and len(saved(tmp_path / "0", jobs[1])) > 1)
    impatient._connection._watchdog.timeout = 0.3
    address = str(server.address)
    server.end()
    shutil.rmtree(tmp_path / "0")
    with pytest.raises(kvstore.WaitTimeoutError, match=f"{address} is silent"):
        impatient.pull("small")
    server.start()
    for _ in range(2):
        with pytest.raises(kvstore.CheckpointError, match="no checkpoint has key 'big'"):
            patient.pull("small")


@pytest.mark.slow
def test_an_attached_server_does_not_wait_for_the_workers_of_a_checkpoint(saving, team, tmp_path):
    server = saving(0)
    train(team(job_on([server], 1))[0], 2)
    server.end(signal.SIGTERM)
    with ServerProcess(f"--checkpoint-dir={tmp_path / '0'}") as elsewhere:
        assert len(status(elsewhere).jobs) == 1
        elsewhere.release()
        assert elsewhere.wait(8) == 0
