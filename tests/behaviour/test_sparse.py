"""Row-sparse values and initializers, on every store type and lane."""

import numpy as np
import pytest

import kvstore
from kvstore import RowSparse, initializer
from kvstore.optimizer import create
from support.reference import DEFAULTS, Weight
from support.stores import ENGINES, assert_same, noise, only, read, whole

# Rows 2621 and 5242 straddle the ends of parts.
TABLE = (7000, 100)
IDS = [6999, 2621, 0, 5242, 2621, 3500, 3499]


def rows_of(ids, seed, shape=TABLE, dtype="float32", values=whole):
    return RowSparse(np.array(ids, np.int64), values(seed, (len(ids), *shape[1:]), dtype), shape)


def summed(*pieces):
    dense = np.zeros(pieces[0].shape, pieces[0].dtype)
    for piece in pieces:
        for row, data in zip(piece.indices, piece.data, strict=True):
            dense[row] += data
    return dense


def assert_rows(got, table, ids):
    ids = sorted(set(ids))
    assert_same(got.indices, np.array(ids, np.int64))
    assert_same(got.data, table[ids])
    assert got.shape == table.shape


def test_row_ids_may_be_unsorted_repeated_empty_or_of_any_integer_type(rig, store):
    table = noise(0, TABLE)
    store.init(0, rig.array(table))
    out = rig.array(RowSparse.empty(TABLE))
    for ids in (IDS, [], list(range(7000))[::-1], [5]):
        for given in (ids, rig.array(np.array(ids, "int32")), np.array([ids], "uint64")):
            store.row_sparse_pull(0, out, row_ids=given)
            assert_rows(out, table, ids)
    assert_rows(store.row_sparse_pull(0, row_ids=IDS), table, IDS)


def test_each_out_may_have_its_own_ids_and_a_dense_out_keeps_its_other_rows(rig, store):
    table = noise(0, TABLE)
    store.init(0, rig.array(table))
    outs = rig.spread([RowSparse.empty(TABLE, "float64"), np.ones(TABLE, "float32")])
    store.row_sparse_pull(0, outs, row_ids=[np.array([9, 2]), np.array(IDS)])
    assert_rows(outs[0], table.astype("float64"), [2, 9])
    expected = np.ones(TABLE, "float32")
    expected[IDS] = table[IDS]
    assert_same(outs[1], expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_with_no_optimizer_a_sparse_sum_replaces_the_whole_value(rig, store, dtype):
    first = rows_of([5242, 1], 9, dtype=dtype)
    store.init(0, rig.array(first))
    assert_same(store.pull(0), summed(first))
    pieces = [rows_of(ids, n, dtype=dtype) for n, ids in enumerate([IDS, [], [0, 17]])]
    store.push(0, rig.spread(pieces))
    assert_same(store.pull(0), summed(*pieces))


@pytest.mark.parametrize("lazy", [True, False])
def test_a_lazy_update_touches_only_the_pushed_rows_and_every_push_counts(rig, store, lazy):
    settings = {"learning_rate": 0.1, "wd": 0.1}
    expected = Weight("adam", noise(0, TABLE), **settings)
    store.init(0, rig.array(noise(0, TABLE)))
    store.set_optimizer(create("adam", **settings, lazy_update=lazy))
    for step, (mine, yours) in enumerate([(IDS, [1]), ([], []), ([0], [0, 1]), ([6999], IDS)]):
        pieces = [rows_of(mine, 2 * step), rows_of(yours, 2 * step + 1)]
        store.push(0, rig.spread(pieces))
        expected.step(summed(*pieces), sorted({*mine, *yours}) if lazy else Ellipsis)
    store.push(0, rig.spread([whole(8, TABLE), whole(9, TABLE)]))
    expected.step(whole(8, TABLE) + whole(9, TABLE))
    np.testing.assert_allclose(read(store.pull(0)), expected.value, atol=2e-5)


@only(ENGINES)
def test_every_optimizer_takes_sparse_gradients(rig, store):
    shape = (9, 4)
    for name in DEFAULTS:
        store.init(name, rig.array(noise(0, shape)))
        store.set_optimizer(create(name, wd=0.1))
        expected = Weight(name, noise(0, shape), wd=0.1)
        for step, ids in enumerate(([7, 1, 7], [1, 2])):
            grad = rows_of(ids, step + 1, shape, values=noise)
            store.push(name, rig.array(grad))
            expected.step(summed(grad), Ellipsis if name == "lamb" else sorted(set(ids)))
        np.testing.assert_allclose(read(store.pull(name)), expected.value, atol=1e-5, err_msg=name)


def test_a_sparse_mean_divides_by_the_devices_and_not_by_those_with_the_row(rig):
    store = rig.create(reduce="mean")
    store.init(0, rig.array(RowSparse.empty(TABLE)))
    store.set_optimizer(create("sgd", learning_rate=1))
    pieces = [rows_of(IDS, 0), rows_of([0, 4], 1)]
    store.push(0, rig.spread(pieces))
    assert_same(store.pull(0), -summed(*pieces) / 2)


def test_rows_may_have_any_shape_and_share_a_group_with_dense_keys(rig, store):
    shapes = [(9,), (9, 2, 3), (9, 0), (3, 2**18 + 5)]
    keys = list(range(len(shapes)))
    store.init([*keys, 9], [rig.array(np.ones(shape, "float32")) for shape in [*shapes, (4,)]])
    store.set_optimizer(create("sgd", learning_rate=1))
    grads = [rows_of([2, 1, 2], key, shapes[key]) for key in keys]
    with store.group():
        store.push([*keys, 9], [*map(rig.array, grads), rig.array(whole(0, 4))])
        outs, dense = store.row_sparse_pull(keys, row_ids=[2, 0]), store.pull(9)
    for out, grad in zip(outs, grads, strict=True):
        assert_rows(out, 1 - summed(grad), [0, 2])
    assert_same(dense, 1 - whole(0, 4))


@only(["local", "sync-shm"])
def test_row_ids_beyond_32_bits_reach_their_own_rows(store):
    shape, far = (2**32 + 9,), 2**32 + 5  # pages that are never touched take no memory
    store.init(0, RowSparse(np.array([far]), np.array([3], "int8"), shape))
    assert store.row_sparse_pull(0, row_ids=[far, 5]).data.tolist() == [0, 3]


@only(["local", "device-host", "sync-sharded"])
def test_a_pytorch_embedding_trains_as_with_its_own_optimizer(store):
    torch = pytest.importorskip("torch")
    embedding = torch.nn.Embedding.from_pretrained(
        torch.from_numpy(noise(0, TABLE)), freeze=False, sparse=True
    )
    store.init(0, embedding.weight)
    store.set_optimizer(create("sgd", learning_rate=0.1))
    embedding(torch.tensor(IDS)).square().sum().backward()
    store.push(0, embedding.weight.grad)
    torch.optim.SGD(embedding.parameters(), lr=0.1).step()
    out = RowSparse(torch.empty(0, dtype=torch.int64), torch.empty(0, 100), TABLE)
    store.row_sparse_pull(0, out, row_ids=torch.tensor(IDS))
    torch.testing.assert_close(out.data, embedding.weight.detach()[out.indices])
    assert out.indices.tolist() == sorted(set(IDS))


def test_an_initializer_gives_the_same_table_in_every_store(store):
    rules = {
        "normal": initializer.normal(TABLE, 1, 0.5, seed=3),
        "uniform": initializer.uniform(TABLE, -1, 3, seed=3, dtype="float16"),
        "constant": initializer.constant((2, 3), 7, dtype="int32"),
    }
    store.init(list(rules), list(rules.values()))
    with kvstore.create("local") as local:
        local.init(list(rules), list(rules.values()))
        for key in rules:
            assert_same(store.pull(key), local.pull(key))


@only(["local"])
def test_initializers_draw_from_the_distribution_asked_for(store):
    rules = [initializer.normal(TABLE, 1, 0.5, seed=seed) for seed in (1, 2)]
    rules += [initializer.uniform(TABLE, -1, 3, seed=1), initializer.constant(3, 7, dtype="int8")]
    store.init(range(4), rules)
    normal, other, uniform, constant = store.pull(range(4))
    assert (normal.mean(), normal.std()) == pytest.approx((1, 0.5), abs=0.005)
    assert abs(np.corrcoef(normal.ravel(), other.ravel())[0, 1]) < 0.01
    assert len(np.unique(normal)) > 0.9 * normal.size
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((-1, 1, 3), abs=0.01)
    assert_same(constant, np.full(3, 7, "int8"))
