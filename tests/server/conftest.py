from pathlib import Path

import pytest

from kvstore.cluster.process import ServerProcess


@pytest.fixture(scope="session")
def small_server(shared_servers):
    """A third server, with 256 MiB and the optimizer of `support.lion`. `log` has its lines."""
    log = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
        options = "--max-memory=256M", "--optimizer-module=support.lion", "--verbose"
        server = ServerProcess(*options, token=shared_servers[0].token, log=log.append)
    server.log = log
    with server:
        yield server


@pytest.fixture
def three_servers(shared_servers, small_server):
    return [*shared_servers, small_server]
