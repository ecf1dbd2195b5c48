"""The way between a worker's GPUs and the network."""

import numpy as np
import pytest

import kvstore
from kvstore.arrays.dtypes import widened
from kvstore.arrays.group import any_groups
from kvstore.arrays.intake import memory_at
from kvstore.arrays.keys import Directory, KeySpec
from kvstore.comm import bridge as bridges
from kvstore.comm.bridge import HostBridge
from support.stores import assert_same, noise, whole
from support.workers import run_workers

SPECS = [(700, "float32"), (0, "float32"), (3, "int8"), (1500, "float16"), (300, "float64")]


@pytest.fixture
def bridge(request, monkeypatch):
    request.getfixturevalue("cards" if "cards" in request.fixturenames else "fake_gpus")
    monkeypatch.setattr(bridges, "CHUNK_BYTES", 1024)
    made = HostBridge(timeout=60)
    yield made
    made.close()


def group_of(arrays):
    directory = Directory()
    directory.add(KeySpec(key, row[0].shape, row[0].dtype) for key, row in enumerate(arrays))
    (group,) = any_groups(directory, range(len(arrays)), arrays, as_outs=True)
    return group


def numbers(seed, columns):
    return [[whole([seed, n, size], size, dtype) for n in range(columns)] for size, dtype in SPECS]


def views(group, row, is_wide=False):
    spec = group.keys.specs[row]
    dtype = widened(spec.dtype) if is_wide else spec.dtype
    places = group.addresses[row].tolist()
    return [np.frombuffer(memory_at(at or 1, spec.size * dtype.itemsize), dtype) for at in places]


@pytest.mark.parametrize("columns", [1, 3, 6])
def test_downloads_in_flight_together_give_one_summed_copy_each(cards, bridge, columns):
    hosts = [numbers(seed, columns) for seed in range(2)]
    downloads = [bridge.download(group_of(list(map(cards.spread, rows)))) for rows in hosts]
    for row, stop in (0, 10), (3, 600), (0, 700), (4, 300), (2, 3):
        for download, rows in zip(downloads[::-1], hosts[::-1], strict=True):
            download.wait(row, stop)
            (summed,) = views(download.group, row)
            assert_same(summed[:stop], sum(rows[row])[:stop])
    for download in downloads:
        download.finish()


@pytest.mark.parametrize("after_a_download", [False, True])
def test_uploads_take_their_ranges_in_any_order(cards, bridge, after_a_download):
    outs = [list(map(cards.spread, numbers(9, 3))) for _ in range(2)]
    if after_a_download:  # then NCCL is there to broadcast
        bridge.download(group_of(outs[0])).finish()
    uploads = [bridge.upload(group_of(arrays)) for arrays in outs]
    ranges = [(row, at) for row, (size, _) in enumerate(SPECS) for at in range(0, size, 200)]
    for row, at in np.random.default_rng(0).permutation(ranges):
        for seed, upload in enumerate(uploads):
            piece = numbers(seed, 1)[row][0][at : at + 200]
            views(upload.group, row)[0][at : at + 200] = piece
            upload.arrived(np.array([row]), np.array([at]), np.array([len(piece)]))
    for seed, (upload, arrays) in enumerate(zip(uploads, outs, strict=True)):
        upload.finish()
        for row, (expected,) in zip(arrays, numbers(seed, 1), strict=True):
            for out in row:
                assert_same(out, expected)


@pytest.mark.parametrize("widens", [False, True])
def test_host_columns_stay_beside_the_sum_of_the_gpus(cards, bridge, widens):
    hosts = numbers(0, 3)
    group = group_of([[cards.array(a, 0), b, cards.array(c, 1)] for a, b, c in hosts])
    download = bridge.download(group, widens)
    assert download.is_wide == widens
    for row, (a, b, c) in enumerate(hosts):
        download.wait(row, len(a))
        expected = np.array([a + c, b], widened(a.dtype) if widens else a.dtype)
        assert_same(np.array(views(download.group, row, widens)), expected)
    download.finish()


def test_stages_overlap_and_buffers_are_reused(fake_gpus, bridge):
    group = group_of([[gpu.array(whole(gpu.id, 2048)) for gpu in fake_gpus]])
    for _ in range(2):
        fake_gpus.reset_counters()
        download, upload = bridge.download(group), bridge.upload(group)
        assert fake_gpus.counters.nccl_groups == 8 and not fake_gpus.counters.syncs
        (summed,), (result,) = views(download.group, 0), views(upload.group, 0)
        for start in range(0, 2048, 256):
            download.wait(0, start + 256)
            result[start : start + 256] = summed[start : start + 256]
            upload.arrived(np.array([0]), np.array([start]), np.array([256]))
            assert fake_gpus.counters.nccl_groups == 8 + 1 + start // 256
        download.finish()
        upload.finish()
    assert fake_gpus.counters.allocations == 0
    assert_same(group.owners[2], 4 * sum(whole(device, 2048) for device in range(4)))


@pytest.mark.parametrize(("kind", "servers"), [("dist_device_sync", 2), ("dist_async_device", 1)])
def test_a_worker_with_gpus_trains_as_one_with_host_arrays(cards, make_job, kind, servers):
    shapes = [((1_300_001,), "float32"), ((), "float64"), ((70, 3), "bfloat16"), ((0,), "float32")]
    keys, stores = list(range(len(shapes))), make_job(1, servers, kind) + make_job(1, 0, "local")
    for store in stores:
        store.init(keys, [noise(key, *spec) for key, spec in enumerate(shapes)])
        store.set_optimizer(kvstore.optimizer.Adam(multi_precision=True))
    for step in range(2):
        hosts = [[whole([step, n], *spec) for n in range(3)] for spec in shapes]
        arrays = list(map(cards.spread, hosts))
        stores[0].pushpull(keys, arrays)
        stores[1].pushpull(keys, hosts)
        for row, expected in zip(arrays, hosts, strict=True):
            for array in row:
                assert_same(array, expected[0])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_two_workers_sum_on_their_gpus_and_send_one_copy(fake_gpus, make_job, transport):
    size = 3 * bridges.CHUNK_BYTES // 4

    def work(store):
        store.init("w", np.zeros(size, "f4"))
        own = fake_gpus[store.rank :: 2]
        arrays = [gpu.array(whole(gpu.id, size)) for gpu in own]
        store.pushpull("w", arrays)
        return arrays

    results = run_workers(make_job(2, transport=transport, reduce="mean"), work)
    calls = fake_gpus.counters.nccl_calls
    assert (calls["initAll"], calls["reduce"]) == (2, 4 * 3)  # each GPU, for each chunk
    for array in (array for arrays in results for array in arrays):
        assert_same(array, sum(whole(device, size) for device in range(4)) / 4)


@pytest.mark.parametrize("compression", [None, "fp16"])
def test_a_workers_sum_of_halves_stays_in_float32(cards, make_job, compression):
    (store,) = make_job(1, reduce="mean")
    if compression:
        store.set_gradient_compression({"type": compression})
    store.init("w", np.zeros(5, "f2"))
    store.push("w", cards.spread([np.full(5, value, "f2") for value in (60000, 60000, 30000)]))
    assert store.pull("w").tolist() == [49984] * 5
