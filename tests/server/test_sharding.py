"""Keys across several servers: balance, placement, and updates that span shards."""

import uuid

import numpy as np
import pytest

import kvstore
from benchmarks.task import WORKLOADS
from kvstore.arrays.keys import KeySpec
from kvstore.stores.remote.sharding import place
from support.reference import Weight
from support.servers import status
from support.stores import assert_same, noise, whole
from support.workers import run_workers

MODELS = {
    "resnet50": WORKLOADS["resnet50"],
    "one table": [(200_000, 64)],
    "few long rows": [(5, 2_000_003)],
    "many small": WORKLOADS["many"],
}


@pytest.mark.parametrize("servers", [2, 3, 7, 16, 32, 64])
@pytest.mark.parametrize("model", MODELS)
def test_placement_is_even_whatever_the_order_and_grouping_of_inits(model, servers):
    specs = [KeySpec(key, shape, np.dtype("float32")) for key, shape in enumerate(MODELS[model])]
    shuffled = [specs[n] for n in np.random.default_rng(0).permutation(len(specs))]
    for inits in ([specs], *([[spec] for spec in each] for each in (specs, specs[::-1], shuffled))):
        loads = np.zeros(servers, int)
        for init in inits:
            loads += 4 * np.diff(place(init, loads.tolist())).sum(axis=0)
        assert loads.sum() == sum(spec.nbytes for spec in specs)
        assert loads.max() <= 1.1 * loads.mean()


@pytest.mark.parametrize("model", ["resnet50", "one table"])
def test_servers_hold_and_move_even_shares(three_servers, make_job, model):
    job = uuid.uuid4().hex
    (kv,) = make_job(1, three_servers, job=job)
    values = [np.full(shape, key, "float32") for key, shape in enumerate(MODELS[model])]
    for key, value in enumerate(values):
        kv.init(key, value)
    kv.pushpull(list(range(len(values))), values)
    if model == "one table":
        kv.row_sparse_pull(0, row_ids=np.random.default_rng(0).integers(0, 200_000, 50_000))
    shares = [status(server, job) for server in three_servers]
    measures = [(s.held_bytes, s.workers[0].bytes_in, s.workers[0].bytes_out) for s in shares]
    for measure in np.array(measures).T:
        assert measure.sum() >= sum(value.nbytes for value in values)
        assert measure.max() <= 1.1 * measure.mean()


def test_workers_agree_on_placement_whatever_order_they_init_in(three_servers, make_job):
    sizes = [3, 20_000, 40_000, 700_000, 0, 1, 33_000, 5_000]

    def work(kv):
        for key in np.random.default_rng(kv.rank).permutation(len(sizes)).tolist():
            kv.init(key, whole(key, sizes[key]))
        kv.push(list(range(len(sizes))), [whole(kv.rank, size) for size in sizes])
        return kv.pull(list(range(len(sizes))))

    for pulled in run_workers(make_job(3, three_servers), work):
        for value, size in zip(pulled, sizes, strict=True):
            assert_same(value, sum(whole(rank, size) for rank in range(3)))


@pytest.mark.parametrize(
    ("kind", "lane"),
    [("dist_sync", "shm"), ("dist_sync", "tcp"), ("dist_sync", "grpc"), ("dist_async", "tcp")],
)
def test_lamb_takes_norms_over_all_shards(three_servers, make_job, kind, lane):
    # Larger than a window on every server, on two of them, and on one; shards differ in scale.
    sizes = [4_000_000, 40_000, 9]
    keys, workers = [0, 1, 2], 2 if kind == "dist_sync" else 1
    firsts = [noise(size, size) * np.linspace(1, 9, size, dtype="float32") for size in sizes]
    grads = [[noise(step, size) for size in sizes] for step in range(2)]

    def work(kv):
        kv.init(keys, firsts)
        kv.set_optimizer(kvstore.optimizer.create("lamb", learning_rate=0.1, wd=0.1))
        for key in keys if kv.rank else keys[::-1]:
            kv.push(key, grads[0][key])
        outs = [grad.copy() for grad in grads[1]]
        kv.pushpull(keys, outs)
        return outs

    results = run_workers(make_job(workers, three_servers, kind, transport=lane), work)
    for key in keys:
        expected = Weight("lamb", firsts[key], learning_rate=0.1, wd=0.1)
        for step in grads:
            expected.step(workers * step[key])
        assert abs(results[0][key] - expected.value).max() < 1e-4
        assert_same(results[-1][key], results[0][key])


@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
def test_a_change_to_the_optimizer_reaches_every_shard_at_one_step(three_servers, make_job, kind):
    grad, rates = whole(0, 1_000_000), [1, 1, 0.5, 4, 4, 0.25]
    scales = [1, 2, 2, 2, 8, 8]
    workers = 2 if kind == "dist_sync" else 1

    def work(kv):
        kv.init("w", np.zeros_like(grad))
        kv.set_optimizer(sgd := kvstore.optimizer.create("sgd"))
        for rate, scale in zip(rates, scales, strict=True):  # nobody waits for a round
            sgd.set_learning_rate(rate)
            sgd.rescale_grad = scale
            kv.push_async("w", grad)
        return kv.pull("w")

    for pulled in run_workers(make_job(workers, three_servers, kind), work):
        assert_same(pulled, -workers * float(np.dot(rates, scales)) * grad)


@pytest.mark.parametrize("shape", [(30_001, 33), (7, 150_001)], ids=["by row", "within rows"])
def test_a_sparse_table_is_filled_and_updated_on_its_servers(three_servers, make_job, shape):
    job, rule = uuid.uuid4().hex, kvstore.initializer.normal(shape, seed=5)
    stores = make_job(2, three_servers, job=job)
    for kv in stores:
        kv.init("t", rule)
        kv.set_optimizer(kvstore.optimizer.create("adagrad", learning_rate=0.5))
    assert not any(w.bytes_in for server in three_servers for w in status(server, job).workers)

    ids = [np.array([shape[0] - 1, 0, shape[0] // 3]), np.array([shape[0] // 3, 1])]
    pushes = [kvstore.RowSparse(i, noise(len(i), (len(i), shape[1])), shape) for i in ids]
    for kv, push in zip(stores, pushes, strict=True):
        kv.push("t", push)
    with kvstore.create("local") as local:
        local.init("t", rule)
        local.set_optimizer(kvstore.optimizer.create("adagrad", learning_rate=0.5))
        local.push("t", pushes)
        expected = local.pull("t")
    assert_same(stores[0].pull("t"), expected)
    assert_same(stores[1].row_sparse_pull("t", row_ids=ids[0]).data, expected[np.sort(ids[0])])


def test_a_users_optimizer_runs_only_where_its_module_is_named(three_servers, make_job):
    from support.lion import SmallLion

    first, grads = whole(0, 100_000), [whole(1, 100_000), whole(2, 100_000)]
    for servers in (three_servers[2:], three_servers[::-1]):
        (kv,) = make_job(1, servers)
        kv.init("w", first)
        lion = SmallLion(learning_rate=2, beta=0.25)
        if len(servers) == 1:
            kv.set_optimizer(lion)
            expected = first - 2 * np.sign(grads[0]) - 2 * np.sign(grads[0] / 4 + grads[1])
        else:
            with pytest.raises(
                kvstore.InvalidArgumentError, match=r"smalllion.*--optimizer-module"
            ):
                kv.set_optimizer(lion)
            expected = grads[1]  # on the server that knows it, too
        for grad in grads:
            kv.push("w", grad)
        assert_same(kv.pull("w"), expected)
