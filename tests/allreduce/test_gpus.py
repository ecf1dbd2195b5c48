"""Several workers on fake GPUs: threads of the test, with NCCL and Gloo between them."""

import numpy as np
import pytest

import kvstore
from allreduce import claims
from allreduce.claims import LARGE, SMALL, Worker
from kvstore.comm import team
from support.gloo_threads import threads_as_workers
from support.reference import total
from support.stores import assert_same, noise, read, whole
from support.workers import outcomes, run_workers


@pytest.fixture
def workers(fake_gpus, tmp_path, monkeypatch):
    """Two workers with two GPUs each. Large keys go to NCCL from where they are."""
    monkeypatch.setattr(team, "DIRECT_BYTES", 1 << 20)
    own = [(fake_gpus[2], fake_gpus[0]), (fake_gpus[1], fake_gpus[3])]
    with threads_as_workers():
        yield [Worker(r, 2, tmp_path, {"rank": r, "num_workers": 2}, own[r]) for r in range(2)]


@pytest.mark.parametrize("claim", claims.RESULTS + claims.FAULTS, ids=lambda claim: claim.__name__)
def test_each_claim_holds_for_gpu_arrays(workers, claim):
    run_workers(workers, claim)


def begin(me, **settings):
    kv = me.create(**settings)
    shapes = [LARGE, SMALL, SMALL]
    values = [me.array(whole((me.rank, key), shape)) for key, shape in enumerate(shapes)]
    kv.init(range(3), values)
    kv.set_optimizer("adam")
    kv.pushpull(range(3), values)
    return kv, values


def test_a_step_is_one_nccl_group_and_allocates_nothing(workers, fake_gpus):
    job = run_workers(workers, begin)
    with fake_gpus.steady_state() as counters:
        run_workers(job, lambda own: own[0].pushpull(range(3), own[1]))
    assert counters.nccl_groups == 2
    assert counters.nccl_calls["allReduce"] == 2 * 2  # the large key, and the small ones packed
    assert [kv.device_of(0) for kv, _ in job] == [2, 1]
    run_workers(job, lambda own: own[0].close())


def test_a_key_on_a_gpu_takes_later_pushes_from_anywhere(workers):
    def work(me):
        with me.create() as kv:
            kv.init(0, noise(0, LARGE))
            for step, places in enumerate([[0], [None], [1], [None, 1, 0]]):
                hosts = [whole((step, me.rank, n), LARGE) for n in range(len(places))]
                pairs = zip(hosts, places, strict=True)
                values = [host if at is None else me.array(host, at) for host, at in pairs]
                kv.pushpull(0, values)
                everything = [(step, r, n) for r in me.ranks for n in range(len(places))]
                for value in values:
                    assert_same(value, total([whole(seed, LARGE) for seed in everything]))

    run_workers(workers, work)


def test_workers_must_agree_on_whether_a_push_is_from_a_gpu(workers):
    def work(me):
        with me.create() as kv:
            kv.init(0, noise(0, SMALL))
            with pytest.raises(kvstore.InvalidArgumentError, match=r"from the host.*from a GPU"):
                kv.push(0, me.array(noise(0, SMALL)) if me.rank else noise(0, SMALL))

    run_workers(workers, work)


def test_workers_that_share_a_gpu_are_told_to_give_a_strategy(workers):
    def work(me, **settings):
        kv, values = begin(me, **settings)
        with kv:
            return read(values[0])

    workers[1].gpus = workers[0].gpus
    for error in outcomes(workers, work):
        assert isinstance(error, kvstore.DeviceError)
        assert "strategy" in str(error)
    assert_same(*run_workers(workers, lambda me: work(me, strategy="ring")))


def test_an_nccl_failure_on_one_worker_is_an_error_on_all(workers, fake_gpus):
    job = run_workers(workers, begin)
    fake_gpus.fail_nccl("allReduce", status=4)
    errors = outcomes(job, lambda own: own[0].pushpull(range(3), own[1]))
    assert {type(error).__name__ for error in errors} == {"NcclFailure", "PeerLostError"}
    for kv, _ in job:
        with pytest.raises(kvstore.KVStoreError, match="out of step"):
            kv.pull(0, np.empty(LARGE, "float32"))
        kv.close()


def test_a_collective_that_never_finishes_is_a_timeout(workers, fake_gpus):
    job = run_workers(workers, begin)
    for kv, _ in job:
        kv._peers._timeout = 1  # only now, or a busy machine could reach it too soon
    fake_gpus.stall_nccl()
    errors = outcomes(job, lambda own: own[0].pushpull(range(3), own[1]))
    assert any(isinstance(error, kvstore.WaitTimeoutError) for error in errors)
    assert all("keys [0, 1, 2]" in str(error) for error in errors)
    run_workers(job, lambda own: own[0].close())
