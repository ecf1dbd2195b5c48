"""What the device and nccl stores add to the behaviour of every store. It runs on real GPUs too."""

import subprocess
import sys

import numpy as np
import pytest

import kvstore
from kvstore import InvalidArgumentError, RowSparse, UnavailableError, optimizer, placement
from kvstore.arrays import cuda
from kvstore.comm import team
from support.gpus import real_gpus
from support.stores import assert_same, noise, read, whole

both = pytest.mark.parametrize("kind", ["device", "nccl"])
SPECS = [((40, 30), "float32"), ((), "float32"), ((0, 3), "float32"), ((7, 3), "float16")]
SPECS += [((2000,), "float64"), ((33, 2), "bfloat16"), ((50, 31), "float32"), ((9, 4), "float32")]
KEYS = list(range(len(SPECS)))


@pytest.fixture(autouse=True)
def _some_keys_are_large(monkeypatch):
    monkeypatch.setattr(team, "DIRECT_BYTES", 4000)


class Twins:
    """A GPU store beside a local one that is given the same numbers on the host."""

    def __init__(self, cards, store, local):
        self.cards, self.store, self.local, self.step = cards, store, local, 0
        self.each("init", KEYS, [noise(key, *spec) for key, spec in enumerate(SPECS)])

    def each(self, method, *arguments):
        for store in self.store, self.local:
            getattr(store, method)(*arguments)

    def place(self, host, position):
        return host.copy() if position is None else self.cards.array(host, position)

    def gradients(self, positions):
        """Sums of whole numbers are exact in any order. A position of None is the host."""
        self.step += 1
        hosts = [
            [whole([self.step, key, n], *spec) for n in range(len(positions))]
            for key, spec in enumerate(SPECS)
        ]
        return hosts, [list(map(self.place, row, positions)) for row in hosts]

    def pushpull(self, positions, out_positions=None):
        hosts, arrays = self.gradients(positions)
        outs = arrays if out_positions is None else self.gradients(out_positions)[1]
        self.store.pushpull(KEYS, arrays, outs)
        self.local.push(KEYS, hosts)
        for row, expected in zip(outs, self.local.pull(KEYS), strict=True):
            for out in row:
                assert_same(out, expected)
        self.assert_equal()

    def assert_equal(self):
        for got, expected in zip(self.store.pull(KEYS), self.local.pull(KEYS), strict=True):
            assert_same(got, expected)


@pytest.fixture
def twins(cards, create):
    def make(kind, reduce="sum", **settings):
        return Twins(cards, create(kind, reduce=reduce, **settings), create("local", reduce=reduce))

    return make


def halve_and_add(key, merged, stored):
    stored[...] = merged + stored / stored.dtype.type(2)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [("nccl", None), ("device", "centralized"), ("device", "tree"), ("device", "ring")],
)
def test_every_way_to_update_matches_the_local_store(twins, kind, strategy):
    pair = twins(kind, "mean", strategy=strategy)
    for setter, rule in [
        ("barrier", None),
        ("set_optimizer", optimizer.Adam(multi_precision=True, lr_mult={4: 3})),
        ("set_updater", halve_and_add),
    ]:
        pair.each(setter, *filter(None, [rule]))
        pair.pushpull([0, 1, 2])
        pair.pushpull([2, 0, 1], [0, 1, 2])


@both
def test_arrays_may_be_on_any_device_once_keys_have_settled(twins, kind):
    pair = twins(kind)
    pair.each("set_optimizer", optimizer.SGD(momentum=0.5))
    pair.pushpull([None, None], [0, 1])
    assert pair.store.device_of(0) is None
    pair.pushpull([0, 1, 2])  # the keys take their momentum with them
    assert {pair.store.device_of(key) for key in KEYS} == set(pair.cards.devices[:3])
    if pair.cards.count >= 4:  # on one card, these would be further ranks
        pair.pushpull([0, 1, 2, 0, 1])
    pair.pushpull([3])
    pair.pushpull([1], [0, 1, 2])
    pair.pushpull([None], [None, 2])
    pair.pushpull([0, None, 1, 2], [3, 0])


@both
def test_lamb_takes_the_norm_of_a_key_of_several_parts(cards, create, kind):
    stores, hosts = (create(kind), create("local")), [whole(n, 300_001) for n in range(2)]
    for store, values in zip(stores, (cards.spread(hosts), hosts), strict=True):
        store.init("w", noise(9, 300_001))
        store.set_optimizer("lamb")
        store.push("w", values)
    np.testing.assert_allclose(stores[0].pull("w"), stores[1].pull("w"), 1e-6, 1e-7)


@both
@pytest.mark.parametrize("compression", ["2bit", "fp16"])
def test_a_checkpoint_carries_state_and_residuals_to_other_gpus(twins, kind, compression, tmp_path):
    pair = twins(kind)
    pair.each("set_optimizer", "adam")
    pair.each("set_gradient_compression", {"type": compression})
    pair.pushpull([0, 1])
    pair.store.save(tmp_path / "step")
    pair.store = twins(kind).store
    pair.store.load(tmp_path / "step")
    pair.pushpull([2, 1])
    pair.pushpull([1, 2])
    pair.pushpull([None, 2])


@both
def test_sparse_rows_reach_and_leave_the_gpu_that_has_the_table(twins, cards, kind):
    pair = twins(kind, placement={6: cards.devices[3], 0: "cpu"})
    pair.each("set_optimizer", "adagrad")
    for key in 0, 6, 7:
        shape, ids = SPECS[key][0], [np.array([5, 1, 5]), np.array([], int), np.array([8, 1])]
        rows = [noise(n, (len(own), shape[1])) for n, own in enumerate(ids)]
        placed = map(pair.place, rows, [0, 1, None])
        pair.store.push(key, [RowSparse(i, d, shape) for i, d in zip(ids, placed, strict=True)])
        pair.local.push(key, [RowSparse(i, d, shape) for i, d in zip(ids, rows, strict=True)])
        outs = [pair.place(np.zeros(shape, "f4"), position) for position in (0, 3, None)]
        pair.store.row_sparse_pull(key, outs, row_ids=np.array([8, 1, 2]))
        for out in outs:
            assert_same(read(out)[[1, 2, 8]], pair.local.pull(key)[[1, 2, 8]])
    pair.assert_equal()


@both
def test_keys_live_where_their_placement_says(twins, cards, kind):
    last = cards.devices[3]
    pair = twins(kind, placement={0: "cpu", 4: f"CUDA:{last}", 6: cards.cupy.cuda.Device(last)})
    pair.each("set_optimizer", "adam")
    for _ in range(2):
        assert [pair.store.device_of(key) for key in (0, 4, 6)] == [None, last, last]
        pair.pushpull([0, 1, 2])


@both
@pytest.mark.parametrize("stream", ["non_blocking", "ptds"])
def test_a_call_waits_for_the_stream_that_was_current_when_it_was_made(cards, create, kind, stream):
    cupy, store = cards.cupy, create(kind)
    store.init("w", np.zeros(1 << 16, "f4"))
    arrays = cards.spread([whole(n, 1 << 16) for n in range(2)])
    store.push("w", arrays)
    with arrays[0].device, cupy.cuda.Stream(**{stream: True}):
        for _ in range(50):
            arrays[0] += 1
        handle = store.pushpull_async("w", arrays)
    handle.wait()
    assert_same(arrays[1], whole(0, 1 << 16) + whole(1, 1 << 16) + 50)


@pytest.mark.parametrize("kind", ["nccl", "local"])
def test_a_background_call_makes_no_context_on_another_gpu(fake_gpus, create, kind):
    store = create(kind)
    store.init("w", np.zeros(9, "f4"))
    with fake_gpus[2]:
        fake_gpus.reset_counters()
        store.pushpull_async("w", fake_gpus[2].array(whole(0, 9))).wait()
        assert fake_gpus.counters.devices == {2}


def test_another_frameworks_tensors_are_waited_for(fake_gpus, create):
    store, tensors = create("nccl"), [fake_gpus[n].tensor(whole(n, 9)) for n in (1, 3)]
    store.init("w", tensors[0])
    tensors[1].set(whole(5, 9))
    store.pushpull("w", tensors)
    assert_same(tensors[0].get(), whole(1, 9) + whole(5, 9))


@both
@pytest.mark.skipif(not real_gpus(), reason="PyTorch cannot use fake GPUs")
def test_pytorchs_stream_is_waited_for(cards, create, kind):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch cannot use the GPU")
    store, hosts = create(kind), [torch.from_numpy(whole(n, 999)) for n in range(2)]
    tensors = [host.bfloat16().cuda(cards.devices[n]) for n, host in enumerate(hosts)]
    store.init("w", tensors[0])
    store.pushpull("w", tensors, torch.empty_like(tensors[0]))  # compiling would hide a race
    with torch.cuda.stream(torch.cuda.Stream(cards.devices[0])):
        torch.cuda._sleep(10**8)
        tensors[0] += 1
        store.pushpull("w", tensors)
    assert torch.equal(tensors[1].float().cpu(), sum(hosts) + 1)


def test_a_placement_of_layers_serves_keys_that_are_its_layers(fake_gpus, create):
    store = create("device", placement=placement.even(fake_gpus[1:3], 3))
    store.init([0, 1, 2], [noise(n, 4) for n in range(3)])
    assert [store.device_of(key) for key in range(3)] == [1, 1, 2]
    with pytest.raises(InvalidArgumentError, match=r"key 3 .*of_keys"):
        store.init(3, noise(0, 4))
    for kind, given, message in [
        ("nccl", {"w": 4}, "no GPU 4"),
        ("nccl", {"w": "tpu"}, "'tpu'"),
        ("device", [0, 1], "dict from key to device"),
        ("local", {"w": 0}, "not local"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            create(kind, placement=given)


def test_nccl_refuses_another_set_of_gpus_and_changes_nothing(fake_gpus, create):
    def on(*devices):
        return [fake_gpus[device].array(whole(device, 5)) for device in devices]

    store = create("nccl")
    store.init("w", np.zeros(5, "f4"))
    store.set_optimizer(optimizer.SGD(learning_rate=1))
    store.push("w", on(2, 0, 3))
    for devices in (0, 2), (0, 1, 2), (0, 1, 2, 3):
        with pytest.raises(InvalidArgumentError, match=r"'w'.*GPUs \[0, 2, 3\], got GPUs \[0, "):
            store.push("w", on(*devices))
    store.push("w", on(0, 3, 2))
    assert store.optimizer.num_update == 2
    assert_same(store.pull("w"), -2 * (whole(2, 5) + whole(0, 5) + whole(3, 5)))
    assert fake_gpus.counters.nccl_calls["initAll"] == 1


@pytest.mark.parametrize("strategy", ["centralized", "ring"])
def test_the_device_store_needs_neither_peer_access_nor_nccl(strategy):
    with kvstore.testing.fake_gpus(3, peer_access=False) as gpus:
        with kvstore.create("device", strategy=strategy) as store:
            store.init(["a", "b"], [noise(0, 70), noise(1, 9)])
            for step in range(2):
                hosts = [[whole([step, n], size) for n in range(3)] for size in (70, 9)]
                arrays = [[gpu.array(h) for gpu, h in zip(gpus, r, strict=True)] for r in hosts]
                store.push(["a", "b"], arrays)
                store.pull(["a", "b"], arrays)
                for row, host in zip(arrays, hosts, strict=True):
                    assert_same(row[2], sum(host))
        assert not gpus.counters.nccl_calls


def test_the_device_store_on_host_arrays_never_imports_cupy():
    script = """if True:
        import sys, numpy as np, kvstore
        sys.modules["cupy"] = None
        with kvstore.create("device") as kv:
            kv.init(0, np.zeros(2))
            kv.push(0, [np.array([1.0, 2]), np.array([3.0, 5])])
            print(kv.pull(0))
        try:
            kvstore.create("nccl")
        except kvstore.UnavailableError as error:
            print(error)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=100)
    assert printed.startswith("[4. 7.]\nGPU support needs CuPy") and "cuda12" in printed


@pytest.mark.skipif(real_gpus(), reason="there is a GPU")
def test_nccl_without_a_gpu_says_what_is_missing():
    with pytest.raises(UnavailableError, match=r"needs CuPy|no usable NVIDIA GPU"):
        kvstore.create("nccl")


def test_row_ids_on_another_gpu_are_waited_for(fake_gpus, create):
    store = create("local")
    store.init("w", whole(0, (4, 2)))
    with fake_gpus[1]:
        cuda.cupy().cuda.Stream(non_blocking=True).use()
    rows = store.row_sparse_pull("w", row_ids=fake_gpus[1].array([3, 1]))
    assert_same(rows.data, whole(0, (4, 2))[[1, 3]])
