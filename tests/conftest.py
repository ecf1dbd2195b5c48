"""Real servers, jobs on them, and a store of every type and lane."""

import os
import signal
import uuid
from contextlib import ExitStack, suppress

import pytest

import kvstore
from kvstore.cluster.process import ServerProcess
from kvstore.wire.tokens import new_token

pytest.register_assert_rewrite("support")

from support.gpus import real_cards  # noqa: E402
from support.stores import SETUPS, Rig  # noqa: E402
from support.workers import run_workers  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def _no_outside_settings():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("KVSTORE_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_servers():
    """Two server processes with one token. Tests share them, so none may stop or harm them."""
    token = new_token()
    with ExitStack() as stack:
        yield [stack.enter_context(ServerProcess(token=token)) for _ in range(2)]


@pytest.fixture
def make_job(request):
    """`make_job(num_workers, servers=1, kind="dist_sync", **settings)` gives each rank's store.

    `servers` is how many of the shared servers to use, or a list of the test's own. Stores that
    are still open when the test ends are closed.
    """
    if "fake_gpus" in request.fixturenames:
        request.getfixturevalue("fake_gpus")  # so that the GPUs outlive the stores
    stores = []

    def make(num_workers, servers=1, kind="dist_sync", **settings):
        if isinstance(servers, int):
            servers = request.getfixturevalue("shared_servers")[:servers] if servers else []
        if servers:
            addresses = [str(server.address) for server in servers]
            place = {"servers": addresses, "token": servers[0].token, "job": uuid.uuid4().hex}
            settings = {**place, "num_workers": num_workers, "timeout": 50, **settings}

        def create(rank):
            store = kvstore.create(kind, **settings, **({"rank": rank} if servers else {}))
            stores.append(store)
            return store

        return run_workers(range(num_workers), create) if num_workers > 1 else [create(0)]

    yield make
    _close_all(stores)


@pytest.fixture
def make_rig(request):
    """`make_rig(name)` gives the `Rig` for one of `SETUPS`. Ask first for one that has GPUs."""

    def make(name):
        on_gpus = SETUPS[name].on_gpus
        gpus = (real_cards() or request.getfixturevalue("fake_gpus")) if on_gpus else None
        return Rig(SETUPS[name], request.getfixturevalue("make_job"), gpus)

    return make


@pytest.fixture(params=SETUPS)
def rig(request, make_rig):
    """Each store type and lane in turn; `support.stores.only` narrows the list."""
    return make_rig(request.param)


@pytest.fixture
def store(rig):
    """A store of each type and lane, with one worker. `rig` makes arrays for it."""
    return rig.create()


def _close_all(stores):
    def close(store):
        # A test may have left its job broken on purpose.
        with suppress(kvstore.KVStoreError):
            store.close()

    run_workers(stores, close)
