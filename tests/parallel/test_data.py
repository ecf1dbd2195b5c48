import json
import threading
from itertools import islice

import numpy as np
import pytest

from kvstore import ArgumentTypeError, InvalidArgumentError
from kvstore.parallel import DataSource
from support.workers import run_workers


def epochs(source, count):
    return [[batch.tolist() for batch in source] for _ in range(count)]


class Files:
    """Stands for data that is read on demand."""

    def __init__(self, size, fails_once_at=None):
        self.size, self.fails_once_at = size, fails_once_at
        self.reads = threading.Semaphore(0)

    def __len__(self):
        return self.size

    def __getitem__(self, rows):
        if self.fails_once_at in rows:
            self.fails_once_at = None
            raise OSError("the disk hiccuped")
        self.reads.release()
        return rows


@pytest.mark.parametrize("batch_size", [1, 5, 23, 100])
def test_each_epoch_has_every_example_once_in_an_order_of_its_own(batch_size):
    source = DataSource(np.arange(23), batch_size)
    first, second = epochs(source, 2)
    assert first != second and len(first) == len(source) and source.epoch == 2
    for epoch in (first, second):
        assert sorted(np.concatenate(epoch)) == list(range(23))
        assert all(len(batch) == batch_size for batch in epoch[:-1])


def test_the_order_depends_on_the_seed_and_not_on_prefetch():
    def order(**settings):
        return epochs(DataSource(np.arange(23), np.int64(5), **settings), 3)

    assert order(seed=1, prefetch=0) == order(seed=1, prefetch=9) != order(seed=2)
    assert order(shuffle=False)[2][-1] == [20, 21, 22]


def test_the_arrays_of_a_batch_stay_in_line():
    ids = np.arange(9)
    for batch in DataSource({"id": ids, "more": (2 * ids, np.stack([ids, -ids], 1))}, 4):
        assert (batch["more"][0] == 2 * batch["id"]).all()
        assert (batch["more"][1][:, 1] == -batch["id"]).all()


def test_loading_runs_ahead_by_prefetch_batches_and_no_further():
    files = Files(100)
    source = DataSource(files, 2, prefetch=3)
    next(iter(source))
    assert all(files.reads.acquire(timeout=50) for _ in range(4))
    source._loader.shutdown()  # finishes whatever was asked for
    assert not files.reads.acquire(blocking=False)


@pytest.mark.parametrize("taken", range(6))
def test_a_restored_source_goes_on_with_the_next_batch(taken):
    source, restored = (DataSource(np.arange(23), 5) for _ in range(2))
    list(islice(source, taken))
    next(iter(restored))  # what it has loaded ahead must not be used
    restored.load_state_dict(json.loads(json.dumps(source.state_dict())))
    assert epochs(restored, 2) == epochs(source, 2)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("examples", DataSource(np.arange(24), 5)),
        ("batch_size", DataSource(np.arange(23), 6)),
        ("seed", DataSource(np.arange(23), 5, shuffle=False)),
    ],
)
def test_the_state_of_another_order_is_refused(name, other):
    with pytest.raises(InvalidArgumentError, match=name):
        DataSource(np.arange(23), 5).load_state_dict(other.state_dict())


def test_a_batch_that_failed_to_load_comes_next():
    source, seen = DataSource(Files(10, fails_once_at=5), 2, shuffle=False), []
    with pytest.raises(OSError, match="hiccuped"):
        for batch in source:
            seen += batch.tolist()
    assert seen + np.concatenate(list(source)).tolist() == list(range(10))


def test_threads_that_share_a_source_get_each_example_once():
    source = DataSource(np.arange(500), 3)
    shares = run_workers([iter(source) for _ in range(4)], list)
    assert sorted(n for share in shares for batch in share for n in batch) == list(range(500))


@pytest.mark.parametrize(
    ("data", "settings", "kind", "text"),
    [
        ((np.ones(3), np.ones(4)), {}, InvalidArgumentError, r"rows: \[3, 4\]"),
        (np.ones((0, 2)), {}, InvalidArgumentError, "no examples"),
        (np.array(1.0), {}, ArgumentTypeError, "single value"),
        ([1, 2], {}, ArgumentTypeError, "got int"),
        (np.ones(3), {"batch_size": 0}, InvalidArgumentError, "batch_size"),
        (np.ones(3), {"batch_size": 1.5}, InvalidArgumentError, "batch_size"),
        (np.ones(3), {"prefetch": -1}, InvalidArgumentError, "prefetch"),
        (np.ones(3), {"seed": None}, InvalidArgumentError, "seed"),
    ],
)
def test_bad_arguments_are_named(data, settings, kind, text):
    with pytest.raises(kind, match=text):
        DataSource(data, **{"batch_size": 2, **settings})
