"""Sums, keys and buffers, on every store type and lane."""

import numpy as np
import pytest

import kvstore
from support.reference import total
from support.stores import ENGINES, IN_PROCESS, assert_same, noise, only, overwrite, whole

DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"]
SHAPE = (5, 7)
LARGE = (601, 1009)  # two whole parts of 1 MiB and a ragged third


def test_pull_before_any_push_gives_the_first_value(rig, store):
    first = rig.array(noise(0, SHAPE))
    store.init("w", first)
    overwrite(first)
    outs = rig.outs(SHAPE)
    assert store.pull("w", outs) is None
    for out in (*outs, store.pull("w")):
        assert_same(out, noise(0, SHAPE))


def test_every_dtype_is_summed_over_devices_in_one_call(rig, store):
    values = {dtype: [whole(n, SHAPE, dtype) for n in range(3)] for dtype in DTYPES}
    store.init(DTYPES, [rig.array(np.ones(SHAPE, dtype)) for dtype in DTYPES])
    outs = [rig.outs(SHAPE, dtype) for dtype in DTYPES]
    store.pushpull(DTYPES, [rig.spread(values[dtype]) for dtype in DTYPES], outs)
    for dtype, per_device in zip(DTYPES, outs, strict=True):
        for out in per_device:
            assert_same(out, total(values[dtype]))


def test_int64_and_float64_keep_all_their_bits(rig, store):
    values = {"i": [np.array([2**62 + 1]), np.array([2])], "f": [np.ones(1), np.array([2.0**-50])]}
    for key, pair in values.items():
        store.init(key, rig.array(pair[0]))
        store.push(key, rig.spread(pair))
        assert_same(store.pull(key), pair[0] + pair[1])


@only(["local", "local-gpu", "device-host", "sync-shm", "sync-tcp", "sync-grpc", "async"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_devices_are_added_in_order_and_halves_in_float32(rig, store, dtype):
    values = [noise(n, 999, dtype) for n in range(4)]
    store.init(0, rig.array(values[0]))
    store.push(0, rig.spread(values))
    assert_same(store.pull(0), total(values))


def test_keys_of_every_size_share_a_call(rig, store):
    shapes = [(), (0,), (3, 0, 2), (1,), LARGE, (2**18,), (2**18 + 1,), (2, 3, 4, 5)]
    keys = list(range(len(shapes)))
    store.init(keys, [rig.array(noise(key, shapes[key])) for key in keys])
    for key, got in zip(keys, store.pull(keys), strict=True):
        assert_same(got, noise(key, shapes[key]))
    for step in (100, 200):
        values = [[whole(step + 2 * key + n, shapes[key]) for n in range(2)] for key in keys]
        outs = [rig.outs(shape, count=2) for shape in shapes]
        store.pushpull(keys, list(map(rig.spread, values)), outs)
        for pair, per_device in zip(values, outs, strict=True):
            for out in per_device:
                assert_same(out, total(pair))


def test_many_small_keys_come_back_in_the_order_asked_for(rig, store):
    keys = [f"layer{n}" for n in range(200)]
    values = {key: noise(n, n % 7 + 1) for n, key in enumerate(keys)}
    store.init(keys, [rig.array(-values[key]) for key in keys])
    store.push(keys[::-1], [rig.array(values[key]) for key in keys[::-1]])
    shuffled = np.random.default_rng(0).permutation(keys).tolist()
    for key, got in zip(shuffled, store.pull(shuffled), strict=True):
        assert_same(got, values[key])


def test_a_pushed_array_is_neither_changed_nor_kept(rig, store):
    hosts = [whole(n, LARGE) for n in range(2)]
    store.init(0, rig.array(np.zeros(LARGE, "float32")))
    store.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1, rescale_grad=2))
    values = rig.spread(hosts)
    store.push(0, values)
    for value, host in zip(values, hosts, strict=True):
        assert_same(value, host)
        overwrite(value)
    assert_same(store.pull(0), -2 * total(hosts))


def test_a_pulled_array_is_the_callers_own(rig, store):
    store.init(0, rig.array(noise(0, SHAPE)))
    earlier = store.pull(0)
    overwrite(store.pull(0))
    assert_same(store.pull(0), noise(0, SHAPE))
    store.push(0, rig.array(noise(1, SHAPE)))
    assert_same(earlier, noise(0, SHAPE))


def test_pushpull_without_out_writes_into_the_values(rig, store):
    hosts = [whole(n, LARGE) for n in range(3)]
    store.init(0, rig.array(hosts[0]))
    values = rig.spread(hosts)
    store.pushpull(0, values)
    for value in values:
        assert_same(value, total(hosts))


def test_pushpull_with_out_leaves_the_values_alone(rig, store):
    hosts = [whole(n, SHAPE) for n in range(3)]
    store.init(0, rig.array(hosts[0]))
    values = rig.spread(hosts)
    store.pushpull(0, values, rig.outs(SHAPE))
    for value, host in zip(values, hosts, strict=True):
        assert_same(value, host)


def test_strided_and_transposed_arrays_work_in_and_out(rig, store):
    wide, turned = whole(0, (5, 14)), whole(1, (7, 5))
    store.init(0, rig.array(turned).T)
    assert_same(store.pull(0), turned.T)
    canvas, out = rig.array(np.zeros((5, 14), "float32"), 0), rig.array(turned, 1)
    values = [rig.array(wide, 0)[::-1, ::2], rig.array(turned, 1).T]
    store.pushpull(0, values, [canvas[:, 1::2], out.T])
    expected = np.zeros((5, 14), "float32")
    expected[:, 1::2] = wide[::-1, ::2] + turned.T
    assert_same(canvas, expected)
    assert_same(out, expected[:, 1::2].T)


def test_one_keys_value_may_be_another_keys_out(rig, store):
    hosts = [noise(n, LARGE) for n in range(2)]
    a, b = map(rig.array, hosts)
    store.init([0, 1], [a, b])
    store.pushpull([0, 1], [a, b], [b, a])
    assert_same(b, hosts[0])
    assert_same(a, hosts[1])


def test_an_out_may_partly_overlap_the_value(rig, store):
    host = noise(0, 700_000)
    memory = rig.array(host)
    store.init(0, memory[5:])
    store.pushpull(0, memory[:-5], memory[5:])
    assert_same(memory[5:], host[:-5])


def test_the_same_call_with_new_arrays_reads_the_new_arrays(rig, store):
    store.init([0, 1], [rig.array(whole(0, SHAPE))] * 2)
    values, kept = [None, None], []
    for step in range(4):
        hosts = [whole(2 * step + key, SHAPE) for key in range(2)]
        values[:] = map(rig.array, hosts)
        outs = [rig.outs(SHAPE, count=1)[0] for _ in hosts]
        store.pushpull([0, 1], values, outs)
        kept += zip(outs, hosts, strict=True)
    for out, host in kept:
        assert_same(out, host)


def test_pull_casts_to_the_dtype_of_each_out(rig, store):
    first = 20 * abs(noise(0, SHAPE))
    store.init(0, rig.array(first))
    dtypes = ["float16", "float64", "int32"]
    outs = rig.spread([np.zeros(SHAPE, dtype) for dtype in dtypes])
    store.pull(0, outs)
    for out, dtype in zip(outs, dtypes, strict=True):
        assert_same(out, first.astype(dtype))


def test_a_repeated_key_is_summed_and_updated_once(rig, store):
    a, b, c = (whole(n, SHAPE) for n in range(3))
    store.init([0, 1], [rig.array(np.zeros(SHAPE, "float32"))] * 2)
    store.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=1, momentum=0.5))
    store.push([0, 1, 0], [rig.array(a, 0), rig.spread([b, b]), rig.array(c, 1)])
    got = store.pull([0, 1, 0])
    for out, expected in zip(got, [-a - c, -2 * b, -a - c], strict=True):
        assert_same(out, expected)


def test_broadcast_creates_keys_and_fills_every_device(rig, store):
    firsts = [noise(0, SHAPE), noise(1, LARGE)]
    outs = [rig.outs(first.shape) for first in firsts]
    store.broadcast(["a", "b"], list(map(rig.array, firsts)), outs)
    for first, per_device in zip(firsts, outs, strict=True):
        for out in per_device:
            assert_same(out, first)


def test_keys_may_be_added_after_the_first_push(rig, store):
    for key in range(3):
        values = [whole(key + n, (key + 1, 9)) for n in range(3)]
        store.init(key, rig.array(values[0]))
        store.push(key, rig.spread(values))
    for key in range(3):
        assert_same(store.pull(key), total([whole(key + n, (key + 1, 9)) for n in range(3)]))


def test_mean_divides_by_the_number_of_values(rig):
    store = rig.create(reduce="mean")
    for dtype in ("float32", "float16"):
        values = [whole(n, LARGE, dtype) for n in range(4)]
        store.init(dtype, rig.array(values[0]))
        assert_same(store.pull(dtype), values[0])
        store.push(dtype, rig.spread(values))
        assert_same(store.pull(dtype), total(values, divisor=4))


def test_nan_and_infinity_pass_through(rig, store):
    a = np.array([np.nan, np.inf, np.inf, 1], "float32")
    b = np.array([1, 1, -np.inf, -np.inf], "float32")
    store.init(0, rig.array(a))
    store.push(0, rig.spread([a, b]))
    assert_same(store.pull(0), np.array([np.nan, np.inf, np.nan, -np.inf], "float32"))


@pytest.mark.parametrize(
    "keys",
    [["", " a", "a", "A", "../x\n%s{0}", "ключ🔑", "k" * 1024], [0, -1, 2**63 - 1, -(2**63)]],
)
def test_odd_keys_stay_distinct(rig, store, keys):
    store.init(keys, [rig.array(noise(n, 3)) for n in range(len(keys))])
    for n, key in enumerate(keys):
        assert_same(store.pull(key), noise(n, 3))


@only(ENGINES)
def test_keys_and_values_may_come_in_any_ordinary_container(rig, store):
    hosts = [noise(n, 3) for n in range(3)]
    store.init(range(3), tuple(map(rig.array, hosts)))
    store.push(np.arange(3), (rig.array(-host) for host in hosts))
    for got, host in zip(store.pull(dict.fromkeys(range(3)).keys()), hosts, strict=True):
        assert_same(got, -host)
    store.init([], [])
    store.pushpull([], [])
    assert store.pull([]) == []


def test_arrays_from_empty_work_like_any_other(store):
    value, out = store.empty(LARGE), store.empty(LARGE, "float32")
    value[...] = noise(0, LARGE)
    store.init(0, np.zeros(LARGE, "float32"))
    store.pushpull(0, value, out)
    value[...] = 1
    store.push(0, value)
    assert_same(out, noise(0, LARGE))
    store.close()
    assert_same(out, noise(0, LARGE))


@only(["local", "device-host", "sync-shm", "sync-tcp", "sync-grpc", "async"])
def test_pytorch_tensors_and_parameters_work_in_place(store):
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        a, b = (torch.from_numpy(whole(n, SHAPE)).to(dtype) for n in range(2))
        weight = torch.nn.Parameter(a.clone(), requires_grad=dtype.is_floating_point)
        turned = torch.zeros(7, 5, dtype=dtype)
        store.init(str(dtype), weight)
        store.pushpull(str(dtype), [a, b.t().contiguous().t()], [weight, turned.t()])
        assert torch.equal(weight, a + b)
        assert torch.equal(turned.t(), a + b)


@only(["local", "sync-shm", "sync-tcp"])
def test_read_only_unaligned_and_broadcast_arrays_can_be_pushed(store):
    host = whole(0, 33)
    unaligned = np.frombuffer(b"\0" + host.tobytes(), "float32", offset=1)
    store.init(0, unaligned)
    store.push(0, [unaligned, np.broadcast_to(np.float32(2), 33)])
    assert_same(store.pull(0), host + 2)


@only(IN_PROCESS)
def test_an_updater_gets_the_sum_once_for_each_key(rig, store):
    seen = []

    def update(key, merged, stored):
        seen.append(key)
        stored -= 2 * merged

    first, values = whole(9, SHAPE), [whole(n, SHAPE) for n in range(3)]
    store.init(["a", "b"], [rig.array(first)] * 2)
    store.init("statistics", rig.array(first), optimize=False)
    store.set_updater(update)
    outs = [rig.outs(SHAPE) for _ in range(3)]
    store.pushpull(["a", "b", "statistics"], [rig.spread(values)] * 3, outs)
    assert sorted(seen) == ["a", "b"]
    assert_same(outs[1][2], first - 2 * total(values))
    assert_same(outs[2][1], total(values))


def test_a_closed_store_refuses_calls_and_may_be_closed_again(rig, store):
    with store:
        store.init(0, rig.array(noise(0, 3)))
        assert (store.type, store.rank, store.num_workers) == (rig.setup.kind, 0, 1)
        store.barrier()
    store.close()
    for call in (lambda: store.pull(0), store.barrier, lambda: store.push(0, noise(0, 3))):
        with pytest.raises(kvstore.StoreClosedError):
            call()
