"""The fake computes what NumPy does, and is called as the real CuPy is."""

import importlib
import inspect
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from kvstore import testing
from kvstore.arrays import cuda, intake
from kvstore.arrays.keys import Directory, KeySpec
from kvstore.arrays.uniform import addresses_if_uniform
from kvstore.errors import UnavailableError
from kvstore.testing.fake_cupy import nccl, runtime

HOST = np.random.default_rng(0).normal(size=(4, 6)).astype("f4")


def update(xp, x):
    x[xp.arange(4), xp.asarray([0, 5, 2, 2])] -= 1
    x[1:, ::2] *= 3
    x[x < 0] = 0
    x += x.T.ravel().reshape(4, 6)
    return x


@pytest.mark.parametrize(
    "compute",
    [
        update,
        lambda xp, x: xp.exp(x @ x.T - x.max(axis=1, keepdims=True)).sum(0),
        lambda xp, x: (xp.maximum(x, 0).argmax(1) == 2).mean(),
        lambda xp, x: xp.concatenate([x[x > 0], xp.zeros(2), x[np.array([3, 1])].ravel()]),
        lambda xp, x: xp.ascontiguousarray(x.T).astype(ml_dtypes.bfloat16).view("u2"),
        lambda xp, x: np.add(x[0, 0], xp.zeros_like(x), out=xp.empty_like(x)),
        lambda xp, x: x[:0].copy().reshape(-1),
    ],
)
def test_arrays_compute_what_numpy_does(fake_gpus, compute):
    with fake_gpus[2]:
        result = compute(cuda.cupy(), fake_gpus[2].array(HOST))
    assert result.device.id == 2
    np.testing.assert_array_equal(result.get(), compute(np, HOST.copy()), strict=True)


def test_work_is_deferred_until_something_waits(fake_gpus):
    import cupyx

    pinned = cupyx.empty_pinned(HOST.shape, "f4")
    fake_gpus[0].array(HOST).get(out=pinned, blocking=False)
    assert np.isnan(pinned).all()
    fake_gpus[0].synchronize()
    np.testing.assert_array_equal(pinned, HOST)


def test_raw_copies_move_bytes_between_devices_and_the_host(fake_gpus):
    source, target = fake_gpus[0].array(HOST), fake_gpus[1].array(0 * HOST)
    fake_gpus[1].synchronize()
    out = np.ones_like(HOST)
    runtime.hostRegister(out.ctypes.data, out.nbytes, 0)
    runtime.memsetAsync(source.data.ptr, 0, 24, 0)
    runtime.memcpyPeerAsync(target.data.ptr, 1, source.data.ptr, 0, 96, 0)
    runtime.memcpyAsync(out.ctypes.data, target.data.ptr, 96, runtime.memcpyDeviceToHost, 0)
    runtime.deviceSynchronize()
    runtime.hostUnregister(out.ctypes.data)
    np.testing.assert_array_equal(out, HOST * [[0], [1], [1], [1]])


def test_ranks_in_threads_exchange_data(fake_gpus):
    name = nccl.get_unique_id()

    def work(rank):
        with fake_gpus[3 - rank] as gpu:
            comm = nccl.NcclCommunicator(3, name, rank)
            x, y = gpu.array(HOST[rank]), gpu.array(HOST[3])
            own = x[2 * rank :].data.ptr
            nccl.groupStart()
            comm.send(x.data.ptr, 6, 7, (rank + 1) % 3, 0)
            comm.recv(y.data.ptr, 6, 7, (rank - 1) % 3, 0)
            nccl.groupEnd()
            comm.reduceScatter(x.data.ptr, own, 2, 7, nccl.NCCL_SUM, 0)
            comm.allGather(own, x.data.ptr, 2, 7, 0)
            comm.reduce(y.data.ptr, y.data.ptr, 3, 7, nccl.NCCL_MAX, 1, 0)
            comm.broadcast(y.data.ptr, y.data.ptr, 3, 7, 1, 0)
            return x.get(), y.get()

    with ThreadPoolExecutor(3) as pool:
        for rank, (x, y) in enumerate(pool.map(work, range(3))):
            np.testing.assert_array_equal(x, HOST[:3].sum(0))
            np.testing.assert_array_equal(y, [*HOST[:3, :3].max(0), *HOST[(rank - 1) % 3, 3:]])


def test_a_missing_cupy_or_nccl_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with testing.fake_gpus(1), pytest.raises(UnavailableError, match=r"NCCL.*cuda12"):
        monkeypatch.setattr(nccl, "available", False)
        cuda.nccl()
    with pytest.raises(UnavailableError, match=r"needs CuPy.*cuda12"):
        cuda.cupy()


def test_inspect_can_walk_the_modules_inside_the_block(fake_gpus):
    """PyTorch does so while it is imported."""
    assert inspect.getmodule(compile("", "nowhere.py", "exec")) is None


@pytest.fixture
def real():
    pytest.importorskip("cupy")
    return importlib.import_module("cupy.cuda.nccl")


def test_the_real_cupy_is_hidden_only_inside_the_block(real):
    with testing.fake_gpus(1):
        assert cuda.nccl() is nccl
    assert importlib.import_module("cupy.cuda.nccl") is real


def test_a_missing_gpu_is_named(real):
    if sys.modules["cupy"].is_available():
        pytest.skip("this machine has a GPU")
    with pytest.raises(UnavailableError, match="GPU or driver"):
        cuda.nccl()


def test_constants_and_errors_match_the_real_ones(real):
    def constants(module, prefix):
        members = vars(module).items()
        return {k: v for k, v in members if k.startswith(prefix) and isinstance(v, int)}

    real_runtime = sys.modules["cupy"].cuda.runtime
    assert constants(nccl, "NCCL_") == constants(real, "NCCL_")
    assert constants(runtime, "memcpy") == constants(real_runtime, "memcpy")
    assert runtime.streamPerThread == real_runtime.streamPerThread
    for status in range(1, 7):
        assert str(real.NcclError(status)).startswith(str(nccl.NcclError(status)))
    for status in runtime._ERRORS:
        assert str(real_runtime.CUDARuntimeError(status)) == str(runtime.CUDARuntimeError(status))


def test_real_arrays_are_taken_in_as_the_fakes_are(real, monkeypatch):
    """An array around foreign memory can be made without a driver."""
    cupy = sys.modules["cupy"]
    monkeypatch.setattr(cuda, "cupy", lambda: cupy)

    def array(address, device, strides=None):
        memory = cupy.cuda.UnownedMemory(address, 48, None, device)
        return cupy.ndarray((4, 6), ml_dtypes.bfloat16, cupy.cuda.MemoryPointer(memory, 0), strides)

    directory = Directory()
    directory.add([KeySpec("w", (4, 6), np.dtype(ml_dtypes.bfloat16))])
    keys, transposed = directory.select(("w",)), array(512, 3, (2, 8))
    addresses, devices, _ = addresses_if_uniform(keys, [[array(512, 3), array(1024, 1)]], True)
    assert (addresses.tolist(), devices) == ([[512, 1024]], (3, 1))
    assert addresses_if_uniform(keys, [transposed], True) is None
    assert not intake.is_packed(transposed) and intake.device_of(transposed) == 3


def parameters(function):
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # Cython puts the signature in the docstring.
        listed = re.search(r"\((.*?)\)", function.__doc__)[1].split(",")
        return [part.split("=")[0].split()[-1] for part in listed if part.strip(" *")]


def test_signatures_match_the_real_ones(real):
    def signatures(cupy):
        owners = {
            cupy: "empty empty_like zeros_like asarray asnumpy "
            "ascontiguousarray copyto from_dlpack",
            cupy.ndarray: "get set copy",
            cupy.cuda.Stream: "__init__ record wait_event synchronize",
            cupy.cuda.Event: "__init__ record",
            cupy.cuda.runtime: "deviceCanAccessPeer deviceEnablePeerAccess memcpyAsync "
            "memcpyPeerAsync memsetAsync hostRegister hostUnregister setDevice "
            "streamQuery eventQuery getDeviceProperties",
            sys.modules["cupy.cuda.nccl"].NcclCommunicator: " ".join(
                name for name in vars(nccl.NcclCommunicator) if not name.startswith("_")
            ),
        }
        return [
            (name, parameters(getattr(owner, name)))
            for owner, names in owners.items()
            for name in names.split()
        ]

    expected = signatures(sys.modules["cupy"])
    with testing.fake_gpus(1):
        assert signatures(cuda.cupy()) == expected


def test_conversions_and_group_nesting_match_the_real_ones(real):
    def outcomes(module, null):
        def reduce(pointer=0, count=1, stream=0):
            return lambda: null.allReduce(pointer, 0, count, 7, 0, stream)

        start, end = module.groupStart, module.groupEnd
        calls = [reduce(None), reduce("1"), reduce(count=-1), reduce(stream=object())]
        calls += [reduce(np.int64(8)), lambda: null.initAll((0,)), end, start, start, end, end, end]
        calls += [reduce(count=np.int64(1)), reduce(stream=np.int64(0))]
        calls += [start, start, reduce(), end, end, start, end]
        for call in calls:
            try:
                yield call()
            except Exception as error:
                yield type(error).__name__, getattr(error, "status", None)

    expected = list(outcomes(real, real.NcclCommunicator.__new__(real.NcclCommunicator)))
    with testing.fake_gpus(1):
        [destroyed] = nccl.NcclCommunicator.initAll(1)
        destroyed.destroy()
        assert list(outcomes(nccl, destroyed)) == expected
