import pytest

import kvstore
from kvstore import collective
from kvstore.comm import gpus, nccl
from support.gpus import Cards, real_gpus, some_gpus

MACHINES = {"real": real_gpus()} if real_gpus() else {"four fakes": 4, "one fake": 1}


@pytest.fixture(params=MACHINES)
def cards(request, monkeypatch):
    """Real GPUs if there are any. Otherwise four fakes, and then one, as on a one-card machine.

    Arrays that share a card get a rank each, so they take the paths that several cards would.
    """
    callspec = request.node.callspec.params
    if not real_gpus():
        monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    with some_gpus(MACHINES[request.param]) as count:
        uses_nccl = "nccl" in (callspec.get("kind"), callspec.get("strategy"))
        uses_nccl |= request.node.path.name == "test_bridge.py"
        shares = count < 4 and (not uses_nccl or nccl.ranks_can_share_a_gpu())
        with gpus.ranks_per_gpu(4 if shares else 1):
            yield Cards(count)
        collective.release()


@pytest.fixture
def create(request):
    """`kvstore.create`, for stores that are closed before their GPUs go."""
    for name in {"cards", "fake_gpus"} & set(request.fixturenames):
        request.getfixturevalue(name)
    stores = []

    def make(kind, **settings):
        stores.append(kvstore.create(kind, **{"timeout": 60, **settings}))
        return stores[-1]

    yield make
    for store in stores:
        store.close()
