"""Meetings in a real torch store that, like torchrun's, outlives the workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvstore.cluster import rendezvous
from kvstore.cluster.engines import Engine
from kvstore.errors import WaitTimeoutError


@pytest.fixture
def torch_store(monkeypatch):
    store = pytest.importorskip("torch.distributed").HashStore()
    monkeypatch.setattr(rendezvous, "_torch_store", lambda timeout: store)
    return store


def meet(values, size, timeout=30):
    """Run the ranks that are keys of `values`, started in that order; return their futures."""

    def gather(rank):
        meeting = rendezvous.TorchRendezvous(Engine("torchrun", rank, size), timeout)
        gathered = meeting.all_gather(values[rank])
        meeting.close()
        return gathered

    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(gather, rank) for rank in values]


def test_what_earlier_attempts_left_is_never_taken_for_an_answer(torch_store):
    for attempt in range(3):
        for failed in meet({2: "stale", 0: "stale"}, size=3, timeout=0.1):
            assert isinstance(failed.exception(), WaitTimeoutError)
        results = meet({rank: [attempt, rank] for rank in (2, 1, 0)}, size=3)
        everyone = [[attempt, rank] for rank in range(3)]
        assert [result.result() for result in results] == [everyone] * 3


def test_a_long_wait_warns_and_then_fails_naming_the_missing_ranks(
    torch_store, monkeypatch, caplog
):
    monkeypatch.setattr(rendezvous, "_WARN_SECONDS", 0.3)
    _, first = meet({2: None, 0: None}, size=4, timeout=1)
    with pytest.raises(WaitTimeoutError, match="waited 1 s for rank 1, rank 3 to create"):
        first.result()
    assert "still waiting for rank 1, rank 3" in caplog.text


def test_a_finished_meeting_leaves_no_value_in_the_store(torch_store):
    assert meet({0: "secret", 1: "secret"}, size=2)[0].result() == ["secret"] * 2
    assert torch_store.num_keys() == 1  # The name of the last meeting.
