"""Saving a store and going on from there, in any store."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import kvstore
from kvstore import CheckpointError, RowSparse
from kvstore.lr_scheduler import CosineScheduler, FactorScheduler
from kvstore.optimizer import create
from support.reference import DEFAULTS, Compressor
from support.stores import ENGINES, SYNCHRONOUS, assert_same, noise, only, read, whole
from support.workers import outcomes, run_workers

MODEL = {
    "large": ((601, 1009), "float32"),
    "half": ((3, 3), "float16"),
    "brain": ((5,), "bfloat16"),
    "double": ((), "float64"),
    "empty": ((0, 2), "float32"),
    "late": ((7,), "float32"),  # pushed every other step
}


def begin(kv, rig):
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.75})
    kv.init(list(MODEL), [rig.array(noise(0, *spec)) for spec in MODEL.values()])
    kv.init("batches", rig.array(np.zeros(3, "int8")), optimize=False)
    scheduler = CosineScheduler(np.int64(9), base_lr=0.1, warmup_steps=2)
    settings = {"wd": 0.1, "multi_precision": True, "lr_mult": {"half": 0.5}}
    kv.set_optimizer(create("adam", **settings, lr_scheduler=scheduler))


def train(kv, rig, steps, senders=None):
    for step in steps:
        keys = [key for key in MODEL if key != "late" or step % 2]
        grads = [[noise((step, n), *MODEL[key]) for n in senders or [kv.rank]] for key in keys]
        kv.push(keys, list(map(rig.spread, grads)))
        kv.push("batches", rig.spread([whole((step, n), 3, "int8") for n in senders or [kv.rank]]))
    return [read(value) for value in kv.pull([*MODEL, "batches"])]


def assert_all_same(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("prepared", [False, True], ids=["empty store", "used store"])
def test_a_resumed_run_equals_the_uninterrupted_one_bit_for_bit(rig, store, tmp_path, prepared):
    begin(store, rig)
    train(store, rig, range(3), senders=[0, 1])
    store.save(tmp_path / "run", metadata={"epoch": np.int64(3), "best": float("inf")})
    expected = train(store, rig, range(3, 6), senders=[0, 1])

    resumed = store if prepared else rig.create()
    assert resumed.load(str(tmp_path / "run")) == {"epoch": 3, "best": float("inf")}
    assert resumed.optimizer.num_update == 3
    assert_all_same(train(resumed, rig, range(3, 6), senders=[0, 1]), expected)


def test_a_checkpoint_moves_between_store_types_and_server_counts(make_rig, tmp_path):
    rigs = [make_rig(name) for name in ("nccl", "sync-sharded", "local", "sync-grpc", "device-gpu")]
    for step, rig in enumerate(rigs):
        with rig.create() as kv:
            kv.load(tmp_path) if step else begin(kv, rig)
            got = train(kv, rig, [step])
            kv.save(tmp_path)
    with rigs[2].create() as kv:
        begin(kv, rigs[2])
        assert_all_same(got, train(kv, rigs[2], range(len(rigs))))


@only(SYNCHRONOUS)
def test_workers_resume_bit_for_bit_and_only_rank_zero_touches_files(rig, tmp_path):
    def first(kv):
        begin(kv, rig)
        train(kv, rig, range(3))
        kv.save(tmp_path / f"host{kv.rank}", metadata=f"from rank {kv.rank}")
        return train(kv, rig, range(3, 5))

    def second(kv):
        assert kv.load(tmp_path / f"host{kv.rank}") == "from rank 0"
        return train(kv, rig, range(3, 5))

    expected = run_workers(rig.job(2), first)[0]
    assert [path.name for path in tmp_path.iterdir()] == ["host0"]
    for got in run_workers(rig.job(2), second):
        assert_all_same(got, expected)
    with kvstore.create("local") as kv:  # each device takes over a worker's residuals
        kv.load(tmp_path / "host0")
        for step in range(3, 5):
            kv.push("large", [noise((step, n), *MODEL["large"]) for n in range(2)])
        assert_same(kv.pull("large"), expected[0])


def test_fewer_workers_take_over_all_that_was_owed(make_job, tmp_path):
    grads = [whole(n, 50) / 8 for n in range(3)]
    senders = [Compressor("2bit") for _ in grads]
    with kvstore.create("local") as kv:
        kv.set_gradient_compression({"type": "2bit"})
        kv.init(0, grads[0])
        kv.push(0, grads)
        kv.save(tmp_path)
    owed = sum(grad - sender.send(grad) for sender, grad in zip(senders, grads, strict=True))
    (kv,) = make_job(1)
    kv.load(tmp_path)
    kv.push(0, np.zeros(50, "float32"))
    assert_same(kv.pull(0), Compressor("2bit").send(owed))


@only(["sync-sharded"])
def test_a_failure_on_rank_zero_is_the_same_error_on_every_worker(rig, tmp_path):
    (tmp_path / "file").write_text("in the way")
    stores = rig.job(3)
    run_workers(stores, lambda kv: (begin(kv, rig), train(kv, rig, [0])))
    for call, kind in (
        (lambda kv: kv.save(tmp_path / "file"), CheckpointError),
        (lambda kv: kv.save(tmp_path / "run", metadata=object()), kvstore.ArgumentTypeError),
        (lambda kv: kv.load(tmp_path / "file"), CheckpointError),
        (lambda kv: kv.load_optimizer_states(tmp_path / "absent"), CheckpointError),
    ):
        errors = outcomes(stores, call)
        assert all(isinstance(error, kind) for error in errors), errors
        assert len(set(map(str, errors))) == 1
    run_workers(stores, lambda kv: (train(kv, rig, [1]), kv.save(tmp_path / "run")))


def test_the_next_rank_saves_once_rank_zero_has_left(make_job, tmp_path):
    stores = make_job(3)
    run_workers(stores, lambda kv: kv.init("w", noise(0, 5)))
    stores[0].leave()
    run_workers(stores[1:], lambda kv: kv.save(tmp_path / f"host{kv.rank}"))
    assert_same(
        safetensors.numpy.load_file(tmp_path / "host1/weights.safetensors")["w"], noise(0, 5)
    )


@pytest.fixture
def kv():
    with kvstore.create("local") as store:
        store.init("w", noise(0, 9))
        yield store


@pytest.fixture
def fresh():
    with kvstore.create("local") as store:
        yield store


def assert_go_on_alike(*stores):
    for store in stores:
        for step in (8, 9):
            store.push("w", noise(step, 9))
    assert_same(*(store.pull("w") for store in stores))


@pytest.mark.parametrize("pushes", [0, 3])
@pytest.mark.parametrize("name", DEFAULTS)
def test_every_optimizer_resumes(kv, fresh, tmp_path, name, pushes):
    kv.set_optimizer(create(name, begin_num_update=2))
    for step in range(pushes):
        kv.push("w", noise(step + 1, 9))
    kv.save(tmp_path)
    fresh.load(tmp_path)
    assert_go_on_alike(kv, fresh)


@only(ENGINES)
def test_a_change_made_since_the_last_push_is_saved(rig, store, fresh, tmp_path):
    store.init("w", rig.array(noise(0, 9)))
    store.set_optimizer("sgd")
    store.push("w", rig.array(noise(1, 9)))
    store.optimizer.momentum, store.optimizer.learning_rate = 0.9, 0.5
    store.save(tmp_path)
    fresh.load(tmp_path)
    assert repr(fresh.optimizer) == "SGD(learning_rate=0.5, momentum=0.9)"


def test_the_users_optimizer_object_stays_live_if_it_is_of_the_saved_kind(kv, fresh, tmp_path):
    kv.set_optimizer(create("sgd", momentum=0.5, learning_rate=0.25))
    kv.push("w", noise(1, 9))
    kv.save(tmp_path)
    fresh.set_optimizer("adam")
    fresh.load(tmp_path)
    assert fresh.optimizer.name == "sgd"
    mine = create("sgd", lr_scheduler=FactorScheduler(1))
    fresh.set_optimizer(mine)
    fresh.load(tmp_path)
    assert (mine.momentum, mine.learning_rate) == (0.5, 0.25)
    for optimizer in (mine, kv.optimizer):
        optimizer.set_learning_rate(2)
    assert_go_on_alike(kv, fresh)


def test_a_custom_scheduler_must_be_set_again_and_then_goes_on_where_it_was(kv, fresh, tmp_path):
    def harmonic(step):
        return 1 / (1 + step)

    kv.set_optimizer(create("sgd", lr_scheduler=harmonic))
    kv.push("w", noise(1, 9))
    kv.save(tmp_path)
    with pytest.raises(CheckpointError, match=r"custom lr_scheduler 'harmonic'.*set_optimizer"):
        fresh.load(tmp_path)
    fresh.set_optimizer(create("sgd", lr_scheduler=harmonic))
    fresh.load(tmp_path)
    assert_go_on_alike(kv, fresh)


def test_an_updater_outlasts_a_load(kv, tmp_path):
    kv.set_updater(lambda key, merged, stored: np.add(stored, merged, out=stored))
    kv.save(tmp_path)
    kv.push("w", noise(1, 9))
    kv.load(tmp_path)
    kv.push("w", noise(2, 9))
    assert_same(kv.pull("w"), noise(0, 9) + noise(2, 9))


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda kv: kv.init("w", noise(1, 8)), r"'w' is float32\[8\] in the store.*float32\[9\]"),
        (lambda kv: kv.init("w", noise(1, 9, "float64")), "'w' is float64"),
        (lambda kv: kv.init("w", noise(1, 9), optimize=False), "optimize=False"),
        (lambda kv: kv.set_gradient_compression({"type": "fp16"}), "compression.*2bit.*fp16"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_anything_changes(
    kv, fresh, tmp_path, prepare, message
):
    kv.init(["fits", "missing"], [noise(2, 3)] * 2)
    kv.set_optimizer(create("sgd", wd=0.5))
    kv.set_gradient_compression({"type": "2bit"})
    kv.save(tmp_path)
    fresh.init("fits", noise(3, 3))
    fresh.set_optimizer("sgd")
    prepare(fresh)
    with pytest.raises(CheckpointError, match=message):
        fresh.load(tmp_path)
    assert_same(fresh.pull("fits"), noise(3, 3))
    assert fresh.optimizer.wd == 0
    fresh.init("missing", noise(4, 3))


def test_keys_that_the_checkpoint_lacks_are_kept_with_a_warning(kv, tmp_path):
    kv.save(tmp_path)
    kv.init("head", noise(1, 2))
    with pytest.warns(UserWarning, match="'head'") as caught:
        kv.load(tmp_path)
    assert caught[0].filename == __file__
    assert_same(kv.pull("head"), noise(1, 2))


def test_the_safetensors_library_opens_the_weights_under_their_key_names(fresh, tmp_path):
    torch_files = pytest.importorskip("safetensors.torch")
    values = {"odd bytes": whole(0, 3, "int8")} | {k: noise(1, *spec) for k, spec in MODEL.items()}
    fresh.init(list(values), list(values.values()))
    fresh.save(tmp_path)
    found = safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    assert found.keys() == values.keys()
    for key, tensor in torch_files.load_file(tmp_path / "weights.safetensors").items():
        assert_same(found[key], values[key])
        assert_same(tensor.double().numpy(), values[key].astype("float64"))


@pytest.mark.parametrize(
    "keys",
    [
        ["", "../up", "/etc", 'a\n"b\\', "\0", "ключ🔑", "k" * 1024, "7", "A", "a"],
        ["__metadata__", "__metadata___", "optimizer/mean/w", "w", "kvstore_checksum"],
        [0, -1, 2**63 - 1],
        [],
    ],
)
def test_odd_keys_come_back_as_they_were_and_name_no_file(fresh, tmp_path, keys):
    with kvstore.create("local") as kv:
        kv.init(keys, [noise(n, 3) for n in range(len(keys))])
        kv.set_optimizer(create("adam", lr_mult=dict.fromkeys(keys, 2)))
        kv.save(tmp_path / "a b" / "ü $x")
    assert len(list(tmp_path.rglob("*"))) == 5
    fresh.load(tmp_path / "a b" / "ü $x" / "manifest.json")
    assert list(fresh.optimizer.lr_mult) == keys
    assert_all_same(fresh.pull(keys), [noise(n, 3) for n in range(len(keys))])


def test_a_plain_safetensors_file_gives_initial_values(rig, store, tmp_path):
    values = {"0": noise(0, 9, "float16"), "1": noise(1, (601, 1009)), "-2": whole(2, 3, "int64")}
    safetensors.numpy.save_file(values, tmp_path / "plain.safetensors")
    store.init(0, rig.array(noise(3, 9, "float16")))
    store.set_optimizer(create("sgd", momentum=0.9, multi_precision=True))
    store.push(0, rig.array(noise(4, 9, "float16")))
    assert store.load(tmp_path / "plain.safetensors") is None
    store.push(0, rig.array(np.zeros(9, "float16")))  # an old momentum or master would show
    assert_all_same(store.pull([0, 1, -2]), values.values())


def test_neither_save_nor_load_makes_a_second_copy(fresh, tmp_path):
    size = 32 << 20
    with kvstore.create("local") as kv:
        kv.init(0, kvstore.initializer.constant(size // 4, 1))
        tracemalloc.start()
        try:
            kv.save(tmp_path)
            saving = tracemalloc.get_traced_memory()[1]
            fresh.load(tmp_path)
            loading = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert saving < size / 8
    assert size < loading < size * 1.2


def test_a_table_with_only_sparse_pushes_saves_no_residual(kv, tmp_path):
    kv.set_gradient_compression({"type": "2bit"})
    kv.init("table", RowSparse.empty((100, 4)))
    kv.push(["w", "table"], [noise(1, 9), RowSparse(np.array([3]), noise(2, (1, 4)), (100, 4))])
    kv.save(tmp_path)
    assert list(safetensors.numpy.load_file(tmp_path / "state.safetensors")) == ["residual/0/w"]


@pytest.mark.parametrize("dump", [False, True])
def test_optimizer_states_resume_from_one_file(rig, store, tmp_path, dump):
    def step(kv, seed):
        grads = [rig.array(noise(seed, *MODEL[key])) for key in ("large", "half")]
        kv.pushpull(["large", "half"], grads)
        return grads

    store.init(["large", "half"], [rig.array(noise(0, *MODEL[key])) for key in ("large", "half")])
    settings = {"multi_precision": True, "lr_scheduler": FactorScheduler(1, 0.5)}
    store.set_optimizer(create("adam", **settings))
    step(store, 1)
    weights = step(store, 2)
    store.save_optimizer_states(tmp_path / "states", dump_optimizer=dump)
    assert [path.is_file() for path in tmp_path.iterdir()] == [True]
    resumed = rig.create()
    resumed.init(["half", "large"], weights[::-1])
    resumed.set_optimizer("sgd" if dump else create("adam", **settings))
    resumed.load_optimizer_states(tmp_path / "states")
    assert_all_same(step(resumed, 3), map(read, step(store, 3)))


def test_optimizer_states_need_the_optimizer_and_keys_that_they_came_from(kv, fresh, tmp_path):
    states = tmp_path / "states"
    for call in (kv.save_optimizer_states, kv.load_optimizer_states):
        with pytest.raises(kvstore.InvalidArgumentError, match="call set_optimizer first"):
            call(states)
    kv.set_optimizer(create("sgd", momentum=0.9))
    kv.save_optimizer_states(states)
    for store, optimizer, message in (
        (fresh, kv.optimizer, "key 'w' is not initialised"),
        (kv, "nag", "state of sgd, and the store has nag"),
        (kv, "sgd", r"state \['momentum'\]"),
    ):
        store.set_optimizer(optimizer)
        with pytest.raises(CheckpointError, match=message):
            store.load_optimizer_states(states)
    with pytest.raises(CheckpointError, match="use load_optimizer_states"):
        kv.load(states)


def test_a_checkpoint_of_format_1_still_opens_and_resumes(fresh):
    """The folder was written once by this very recipe, and must never be written again."""
    with kvstore.create("local") as kv:
        format_1_run(kv)
        assert fresh.load(Path(__file__).with_name("format_1")) == {"epoch": 3}
        for store in (kv, fresh):
            format_1_steps(store, range(3, 6))
        for key in ("weight", "bias", "batches"):
            np.testing.assert_allclose(fresh.pull(key), kv.pull(key), rtol=1e-6, strict=True)


def format_1_run(kv):
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
    kv.init(["weight", "bias"], [np.eye(2, 3, dtype="float32"), np.arange(3, dtype="float16")])
    kv.init("batches", np.array(0), optimize=False)
    scheduler = FactorScheduler(2, 0.5, base_lr=0.25)
    kv.set_optimizer(
        create("adam", lr_scheduler=scheduler, multi_precision=True, wd=0.5, wd_mult={"bias": 0})
    )
    format_1_steps(kv, range(3))


def format_1_steps(kv, steps):
    for step in steps:
        grad = (np.arange(6, dtype="float32").reshape(2, 3) - step) / 8
        values = [[grad, -grad[::-1]], grad[0].astype("float16"), np.array(step)]
        kv.push(["weight", "bias", "batches"], values)
