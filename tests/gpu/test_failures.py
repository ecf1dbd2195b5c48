"""NCCL that fails or hangs, Ctrl-C, and stores with a safeguard taken out."""

import signal
import threading
import time

import numpy as np
import pytest

import kvstore
from kvstore import DeviceError, WaitTimeoutError, testing
from kvstore.comm import copies
from kvstore.comm import gpus as waits
from kvstore.comm.gpus import Gpus
from kvstore.comm.nccl import Nccl
from kvstore.kernels.cuda import CudaBackend
from kvstore.testing.fake_cupy.nccl import NcclCommunicator
from support.stores import assert_same, whole

TOTAL = sum(whole(device, 40) for device in range(4))


def gradients(gpus):
    return [gpu.array(whole(gpu.id, 40)) for gpu in gpus]


def trained(store, gpus):
    """The store after one step, with the value -TOTAL."""
    store.init("w", np.zeros(40, "f4"))
    store.set_optimizer(kvstore.optimizer.SGD(learning_rate=1))
    store.push("w", gradients(gpus))
    return store


@pytest.mark.parametrize(("call", "after"), [("groupStart", 0), ("reduce", 2), ("groupEnd", 0)])
def test_a_refused_launch_changes_nothing_and_nccl_is_rebuilt(fake_gpus, create, call, after):
    store = trained(create("nccl"), fake_gpus)
    injected = fake_gpus.fail_nccl(call, after=after)
    with pytest.raises(DeviceError, match=r"GPUs \[0, 1, 2, 3\].*SYSTEM_ERROR") as caught:
        store.push("w", gradients(fake_gpus))
    assert caught.value.__cause__ is injected
    store.push("w", gradients(fake_gpus))
    assert_same(store.pull("w"), -2 * TOTAL)


def test_nccl_that_cannot_start_is_tried_again(fake_gpus, create):
    store = create("nccl")
    fake_gpus.fail_nccl("initAll")
    with pytest.raises(DeviceError, match="NCCL failed"):
        trained(store, fake_gpus)
    store.push("w", gradients(fake_gpus))
    assert_same(store.pull("w"), -TOTAL)


@pytest.mark.parametrize("cause", ["timeout", "dead rank", "ctrl-c"])
def test_a_hang_ends_and_its_garbage_is_never_read(fake_gpus, create, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(waits, "_GRACE_SECONDS", 0.1)
    store = trained(create("nccl", timeout=0.3 if cause == "timeout" else 60), fake_gpus)
    arrays = gradients(fake_gpus)
    fake_gpus.stall_nccl()
    if cause == "dead rank":
        fake_gpus.fail_nccl("check_async_error", status=6)
    elif cause == "ctrl-c":
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    error = {"timeout": WaitTimeoutError, "dead rank": DeviceError, "ctrl-c": KeyboardInterrupt}
    start = time.monotonic()
    with pytest.raises(error[cause]):
        store.push("w", arrays)
    assert time.monotonic() - start < 10
    for later in lambda: store.pull("w"), lambda: store.save(tmp_path / "step"):
        with pytest.raises(DeviceError, match="cannot be trusted"):
            later()


@pytest.mark.parametrize("kind", ["nccl", "device", "local", "dist_sync"])
def test_a_crashed_gpu_is_an_error_and_not_a_wait(fake_gpus, make_job, kind):
    (store,) = make_job(1, int(kind == "dist_sync"), kind)
    trained(store, fake_gpus)
    fake_gpus.crash(0)
    with pytest.raises(DeviceError, match="has failed: cudaErrorIllegalAddress"):
        store.push("w", gradients(fake_gpus))
    with pytest.raises(DeviceError, match="IllegalAddress"):
        store.pull("w", gradients(fake_gpus))


def test_ctrl_c_inside_an_nccl_group_waits_for_its_end(fake_gpus, create, monkeypatch):
    store, reduce = trained(create("nccl"), fake_gpus), NcclCommunicator.reduce

    def interrupted(handle, *arguments):
        reduce(handle, *arguments)
        if handle.rank_id() == 1:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(NcclCommunicator, "reduce", interrupted)
        store.push("w", gradients(fake_gpus))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    store.push("w", gradients(fake_gpus))
    assert_same(store.pull("w"), -2 * TOTAL)


def two_steps(kind):
    """Two keys in turn, so that the second call reuses what the first one's peers read."""
    with testing.fake_gpus(4) as gpus, kvstore.create(kind) as store:
        trained(store, gpus)
        arrays = gradients(gpus)
        store.pushpull("w", arrays)
        for array in arrays:
            assert_same(array, -2 * TOTAL)


def ungrouped(nccl, calls):
    for function, arguments in calls:
        function(*arguments)


def nothing(*arguments):
    pass


@pytest.mark.parametrize(
    ("kind", "owner", "name", "replacement", "complaint"),
    [
        ("nccl", CudaBackend, "follow", nothing, "race"),
        ("nccl", Nccl, "launch", ungrouped, "outside a group"),
        ("nccl", Gpus, "finish", nothing, "race|freed|pending"),
        ("device", CudaBackend, "follow", nothing, "race"),
        ("device", copies, "_order", nothing, "race"),
        ("device", Gpus, "finish", nothing, "race|freed|pending"),
        ("local", CudaBackend, "follow", nothing, "race"),
    ],
)
def test_the_fakes_catch_a_store_without_this_safeguard(
    monkeypatch, kind, owner, name, replacement, complaint
):
    two_steps(kind)
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(testing.GpuMisuse, match=complaint):
        two_steps(kind)
