"""The workers of a `dist_allreduce` job as threads of the test, joined by real Gloo sockets.

Only the engine's rendezvous is left out, so that several workers can share the fake GPUs.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest

from kvstore.stores.allreduce import connect


@contextmanager
def threads_as_workers():
    """In the block, threads that create the store with `rank=` and `num_workers=` form a job."""
    pytest.importorskip("torch")
    from torch.distributed import HashStore, PrefixStore

    from kvstore.comm.gloo import GlooPeers

    meeting, stores = HashStore(), Counter()

    def over_gloo(settings):
        stores[settings.rank] += 1
        own = PrefixStore(str(stores[settings.rank]), meeting)
        return GlooPeers(own, settings.rank, settings.num_workers, "127.0.0.1", settings.timeout)

    with mock.patch.object(connect, "connect", over_gloo):
        yield
