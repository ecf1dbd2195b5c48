"""`kvstore serve` refuses unsafe or contradictory options before it listens."""

import sys

import pytest

from kvstore_server import cli, serve


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--host=0.0.0.0", "not loopback"),
        ("--host=[::]", "not loopback"),
        ("--host=192.0.2.1", "not loopback"),
        ("--tls=folder --no-tls", "contradict"),
        ("--require-client-certificate", "need --tls"),
        ("--max-memory=0", "above 0"),
        ("--optimizer-module=not_installed", "No module named 'not_installed'"),
        ("--optimizer-module=./mine.py", "a module's name"),
        ("--optimizer-module=", "a module's name"),
    ],
)
def test_a_wrong_option_is_named_and_no_server_is_made(options, words, capsys, monkeypatch):
    monkeypatch.setattr(serve, "Server", lambda options: pytest.fail("it would listen"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert cli.main(["serve", *options.split()]) == 1
    assert words in capsys.readouterr().err
