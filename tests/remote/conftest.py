from contextlib import ExitStack, suppress

import pytest

import kvstore
from support.processes import Worker
from support.servers import OwnServer
from support.workers import outcomes


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def own_server(cleanup):
    """`own_server(*options)` starts a server, without waiting for it."""

    def start(*options):
        server = OwnServer(*options)
        cleanup.callback(server.close)
        return server

    return start


@pytest.fixture
def spawn(cleanup):
    """`spawn()` starts a worker process, without waiting for it."""

    def start(*args, **options):
        worker = Worker(*args, **options)
        cleanup.callback(worker.close)
        return worker

    return start


@pytest.fixture
def join(cleanup):
    """`join(job, rank, kind)` makes one worker's store in this process."""
    stores = []

    def create(job, rank, kind="dist_sync", **settings):
        stores.append(kvstore.create(kind, rank=rank, **{**job, **settings}))
        return stores[-1]

    def abandon(store):
        with suppress(EOFError), store:  # which does not wait for a server that a test has ended
            raise EOFError("the test is over")

    yield create
    outcomes(stores, abandon)
