"""Each misuse of CuPy or NCCL is caught, and the correct form beside it is not."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvstore.arrays import cuda
from kvstore.testing import GpuMisuse, emulator, fake_gpus

SOURCE = 'extern "C" __global__ void double_at(const long long* table, int count) {}'


@emulator("double_at")
def double_at(launch):
    table, count = launch.args
    launch.write(launch.read(table, 1, np.int64)[0], count, np.float32)[:] *= 2


class Rig:
    """Three ranks on devices that differ from their ranks, with inputs `x` and outputs `y`."""

    def __init__(self, gpus):
        self.gpus, self.cupy, self.nccl = gpus, cuda.cupy(), cuda.nccl()
        self.comms = self.nccl.NcclCommunicator.initAll([2, 0, 3])
        self.host = [np.arange(6, dtype="f4") * (rank + 1) + rank for rank in range(3)]
        self.x, self.y, self.streams = [], [], []
        for device, host in zip([2, 0, 3], self.host, strict=True):
            with gpus[device]:
                self.x.append(self.cupy.asarray(host))
                self.y.append(self.cupy.empty(6, "f4"))
                self.streams.append(self.cupy.cuda.Stream(non_blocking=True))
                self.streams[-1].wait_event(self.cupy.cuda.get_current_stream().record())
        # Rank 1 is on the current device.
        self.a, self.b, self.side = self.x[1], self.y[1], self.streams[1]

    @contextlib.contextmanager
    def group(self):
        self.nccl.groupStart()
        try:
            yield
        finally:
            self.nccl.groupEnd()

    def call(self, rank, **changes):
        buffers = {"sendbuf": self.x[rank].data.ptr, "recvbuf": self.y[rank].data.ptr}
        rest = {"count": 6, "datatype": 7, "op": 0, "stream": self.streams[rank].ptr}
        self.comms[rank].allReduce(**buffers | rest | changes)

    def all_reduce(self, ranks=(0, 1, 2), inside=lambda: None, **changes_on_rank_1):
        with self.group():
            for rank in ranks:
                self.call(rank, **(changes_on_rank_1 if rank == 1 else {}))
            inside()

    def double(self, address, count=None, name="double_at", **options):
        table = self.cupy.asarray([address])
        kernel = self.cupy.RawKernel(SOURCE.replace("double_at", name), name)
        kernel((1,), (32,), (table, count or np.int32(6)), **options)

    def sync(self):
        for gpu in self.gpus:
            gpu.synchronize()


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def change_pinned_source(r):
    import cupyx

    r.pinned = cupyx.zeros_pinned(6, "f4")
    r.b.set(r.pinned)
    r.pinned[0] = 1


def free_pinned_source(r):
    import cupyx

    r.b.set(cupyx.zeros_pinned(6, "f4"))


def reuse_view_of_tensor(r):
    r.tensor = r.gpus[0].tensor(r.host[0])
    view = r.cupy.from_dlpack(r.tensor)
    assert view.get().tolist() == r.host[0].tolist()
    r.tensor.set(r.host[1])
    view.get()


def use_after_fatal_error(r):
    r.gpus.fail_nccl("allReduce")
    with pytest.raises(r.nccl.NcclError):
        r.all_reduce()
    r.all_reduce()


def double_one_rank(r):
    r.spare = r.gpus[3].array(r.host[0])
    r.all_reduce(inside=lambda: r.call(2, recvbuf=r.spare.data.ptr))


def send_alone(r):
    with r.group():
        r.comms[1].send(r.a.data.ptr, 6, 7, 0, r.side.ptr)


MISUSES = [
    ("null pointer", lambda r: r.all_reduce(sendbuf=0)),
    ("outside any live", lambda r: r.all_reduce(count=7)),
    ("not contiguous", lambda r: r.all_reduce(sendbuf=r.a[::2].data.ptr)),
    ("told int32", lambda r: r.all_reduce(datatype=2)),
    ("not on that device", lambda r: r.all_reduce(sendbuf=r.x[0].data.ptr)),
    ("given stream", lambda r: r.all_reduce(stream=r.streams[0].ptr)),
    ("not in place", lambda r: r.all_reduce(recvbuf=r.a.data.ptr + 4, count=5)),
    ("outside a group", lambda r: r.call(0)),
    ("are missing", lambda r: r.all_reduce(ranks=(0, 1))),
    ("number of calls", double_one_rank),
    ("unpaired send", send_alone),
    ("disagree", lambda r: r.all_reduce(count=5)),
    ("disagree", lambda r: r.all_reduce(op=2)),
    ("run in no order", lambda r: r.all_reduce(ranks=(0, 1, 2) * 2)),
    ("left open", lambda r: r.nccl.groupStart()),
    ("sync inside", lambda r: r.all_reduce(inside=r.side.synchronize)),
    ("record inside", lambda r: r.all_reduce(inside=r.side.record)),
    ("kernel inside", lambda r: r.all_reduce(inside=r.a.sum)),
    ("copy inside", lambda r: r.all_reduce(inside=r.a.get)),
    ("allocation inside", lambda r: r.all_reduce(inside=lambda: r.cupy.empty(1))),
    ("free inside", lambda r: r.all_reduce(inside=[r.cupy.empty(1)].clear)),
    ("creation inside", lambda r: r.all_reduce(inside=lambda: r.comms[0].initAll(1))),
    ("destruction inside", lambda r: r.all_reduce(inside=r.comms[0].destroy)),
    ("after a fatal error", use_after_fatal_error),
    ("only some ranks", lambda r: r.comms[0].destroy()),
    ("work pending", lambda r: (r.all_reduce(), r.comms[0].destroy())),
    ("two threads", lambda r: r.all_reduce(inside=lambda: in_thread(r.call, 0))),
    ("race", lambda r: (r.a.fill(1), r.all_reduce())),
    ("race", lambda r: (r.b.sum(), r.all_reduce())),
    ("race", lambda r: (r.all_reduce(), r.b.get())),
    ("race", lambda r: (r.all_reduce(), r.a.fill(0))),
    ("race", lambda r: (r.all_reduce(), r.streams[0].synchronize(), r.b.get())),
    ("race|freed", lambda r: (r.all_reduce(), r.y.pop())),
    ("race", lambda r: r.cupy.copyto(r.b, r.x[0])),
    ("race", reuse_view_of_tensor),
    ("race", lambda r: r.cupy.asarray(r.gpus[0].tensor([1.0])).get()),
    ("changed pinned", change_pinned_source),
    ("freed", free_pinned_source),
    ("never recorded", lambda r: r.side.wait_event(r.cupy.cuda.Event())),
    ("another device", lambda r: r.double(r.a.data.ptr, stream=r.streams[0])),
    ("peer access off", lambda r: (r.sync(), r.double(r.x[0].data.ptr))),
    ("outside any live", lambda r: r.double(r.cupy.empty(6, "f4").data.ptr)),
    ("`int count` but was passed int64", lambda r: r.double(r.a.data.ptr, 6)),
    ("no emulator", lambda r: r.double(r.a.data.ptr, name="unknown")),
    ("would hang", lambda r: (r.gpus.stall_nccl(), r.all_reduce(), r.side.synchronize())),
]


@pytest.mark.parametrize(("message", "misuse"), MISUSES, ids=[name for name, _ in MISUSES])
def test_a_misuse_is_raised_even_if_swallowed(message, misuse):
    with pytest.raises(GpuMisuse, match=message), fake_gpus(4, hang_after=0.05) as gpus:
        rig = Rig(gpus)
        with contextlib.suppress(GpuMisuse):
            misuse(rig)


ERRORS = [
    ("TypeError", lambda r: r.call(0, sendbuf=None)),
    ("TypeError", lambda r: r.call(0, stream=r.side)),
    ("OverflowError", lambda r: r.call(0, count=-1)),
    ("ValueError", lambda r: r.comms[0].initAll((0, 1))),
    ("INVALID_ARGUMENT", lambda r: r.all_reduce(datatype=99)),
    ("INVALID_ARGUMENT", lambda r: r.all_reduce(op=99)),
    ("INVALID_ARGUMENT", lambda r: r.comms[0].bcast(r.x[0].data.ptr, 6, 7, 3, 0)),
    ("INVALID_ARGUMENT", lambda r: r.comms[0].initAll([4])),
    ("INVALID_ARGUMENT", lambda r: ([c.destroy() for c in r.comms], r.all_reduce())),
    ("INVALID_ARGUMENT", lambda r: ([c.abort() for c in r.comms], r.all_reduce())),
    ("INVALID_USAGE", lambda r: r.comms[0].initAll([0, 0])),
    ("INVALID_USAGE", lambda r: r.nccl.groupEnd()),
    ("INVALID_USAGE", lambda r: r.all_reduce((), lambda: in_thread(r.nccl.groupEnd))),
    ("created on device 2", lambda r: r.streams[0].use()),
    ("InvalidResourceHandle", lambda r: r.streams[0].record()),
    ("BufferError", lambda r: r.cupy.from_dlpack(r.gpus[0].tensor([1.0], requires_grad=True))),
    ("Peer access is unavailable", lambda r: r.x[0] + 1),
    ("Implicit conversion", lambda r: np.asarray(r.a)),
    ("Unsupported type", lambda r: r.a + r.host[0]),
]


@pytest.mark.parametrize(("message", "mistake"), ERRORS, ids=[name for name, _ in ERRORS])
def test_what_the_libraries_refuse_raises_their_error(message, mistake, monkeypatch):
    monkeypatch.delenv("NCCL_MULTI_RANK_GPU_ENABLE", raising=False)
    with fake_gpus(4, peer_access=False) as gpus:
        rig = Rig(gpus)
        refusals = TypeError, ValueError, OverflowError, RuntimeError, BufferError
        with pytest.raises(refusals) as caught:
            mistake(rig)
        assert message in repr(caught.value)


def test_correct_use_gives_the_sum_in_a_steady_state(fake_gpus):
    rig = Rig(fake_gpus)
    with fake_gpus.steady_state() as counters:
        rig.all_reduce()
        for stream in rig.streams:
            stream.synchronize()
    assert (counters.nccl_groups, counters.nccl_calls["allReduce"]) == (1, 3)
    rig.double(rig.b.data.ptr)
    for output, factor in zip(rig.y, (1, 2, 1), strict=True):
        np.testing.assert_array_equal(output.get(), factor * sum(rig.host))


@pytest.mark.parametrize(
    ("message", "step"),
    [
        ("2 host syncs", lambda r: (r.a.get(), r.b.get())),
        ("1 allocations", lambda r: r.a + 1),
        ("left changed", lambda r: r.gpus[1].use()),
        ("left changed", lambda r: r.side.use()),
    ],
)
def test_an_unsteady_step_fails(fake_gpus, message, step):
    rig = Rig(fake_gpus)
    with pytest.raises(AssertionError, match=message), fake_gpus.steady_state():
        step(rig)


@pytest.mark.parametrize("after", range(5))
def test_a_failure_at_any_call_discards_the_group(fake_gpus, after):
    rig = Rig(fake_gpus)
    injected = fake_gpus.fail_nccl(after=after, status=4)
    with pytest.raises(rig.nccl.NcclError) as caught:
        rig.all_reduce()
    # After a failed call groupEnd raises too, and a bare `finally` lets that mask the first error.
    assert injected is (caught.value.__context__ if 0 < after < 4 else caught.value)
    assert np.isnan(rig.b.get()).all()
    rig.all_reduce()
    rig.sync()
    np.testing.assert_array_equal(rig.b.get(), sum(rig.host))


def test_a_stalled_launch_ends_when_aborted(fake_gpus):
    rig = Rig(fake_gpus)
    fake_gpus.stall_nccl()
    rig.all_reduce()
    assert not any(rig.side.done for _ in range(3))
    for comm in rig.comms:
        comm.abort()
    assert rig.side.done


def test_two_communicator_sets_in_different_orders_are_caught():
    with pytest.raises(GpuMisuse, match="different orders"), fake_gpus(2) as gpus:
        nccl = cuda.nccl()
        ids = [nccl.get_unique_id() for _ in range(2)]

        def connect(rank):
            with gpus[rank]:
                return [nccl.NcclCommunicator(2, name, rank) for name in ids]

        with ThreadPoolExecutor(2) as pool:
            comms = list(pool.map(connect, range(2)))
        arrays = [gpu.array([1.0]) for gpu in gpus]
        for rank, which in (0, 0), (0, 1), (1, 1), (1, 0):
            comms[rank][which].bcast(arrays[rank].data.ptr, 1, nccl.NCCL_FLOAT64, 0, 0)
