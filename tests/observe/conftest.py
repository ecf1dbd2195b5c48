from typing import NamedTuple

import pytest

from kvstore.cluster.process import ServerProcess
from kvstore_server import cli


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """`command("status", ...)` runs the `kvstore` command in this process."""

    def run(*words):
        try:
            code = cli.main(list(map(str, words)))
        except SystemExit as refusal:
            code = refusal.code
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def _watched_server(tmp_path_factory):
    timeline, log = tmp_path_factory.mktemp("timeline") / "server.json", []
    options = "--metrics-port=0", f"--timeline={timeline}", "--max-memory=1G"
    with ServerProcess(*options, log=lambda line: log.append(line.decode())) as server:
        server.timeline, server.log = timeline, log
        yield server


@pytest.fixture
def server(_watched_server, monkeypatch):
    """A shared server with metrics and a `timeline`. Its token is in the environment."""
    monkeypatch.setenv("KVSTORE_TOKEN", _watched_server.token)
    return _watched_server
