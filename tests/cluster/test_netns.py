"""The test hosts do what the tests that use them rely on. Times are only ever lower bounds."""

import sys
from subprocess import PIPE

import psutil
import pytest

from support.netns import Network

# Reads "UP DOWN\n" and UP bytes, then answers with DOWN bytes.
SERVER = """
import socket
listener = socket.create_server(("::", 7000), family=socket.AF_INET6, dualstack_ipv6=True)
listener.settimeout(60)
print("ready", flush=True)
while True:
    with listener.accept()[0] as peer, peer.makefile("rb") as stream:
        up, down = map(int, stream.readline().split())
        stream.read(up)
        peer.sendall(bytes(down))
"""
CLIENT = """
import socket, sys, time
host, up, down, timeout = sys.argv[1], *map(int, sys.argv[2:])
with socket.create_connection((host, 7000), timeout) as peer:
    start = time.monotonic()
    peer.sendall(b"%d %d\\n" % (up, down) + bytes(up))
    assert len(peer.makefile("rb").read()) == down
    print(time.monotonic() - start)
"""


@pytest.fixture
def hosts():
    with Network() as network:
        server, client = network.add_host(), network.add_host()
        assert server.popen([sys.executable, "-c", SERVER], stdout=PIPE).stdout.readline()
        yield server, client


def exchange(client, address, up=1, down=1, timeout=20, check=True):
    return client.run([sys.executable, "-c", CLIENT, address, up, down, timeout], check=check)


def test_hosts_reach_each_other_but_do_not_share_a_loopback(hosts):
    server, client = hosts
    exchange(client, server.ipv4)
    exchange(client, server.ipv6)
    assert "ConnectionRefusedError" in exchange(client, "127.0.0.1", check=False).stderr


def test_a_partition_is_silent_and_heals(hosts):
    server, client = hosts
    exchange(client, server.ipv4)
    with server.partition():
        assert "TimeoutError" in exchange(client, server.ipv4, timeout=1, check=False).stderr
    exchange(client, server.ipv4)


def test_a_rate_limit_holds_in_both_directions(hosts):
    server, client = hosts
    client.limit_rate(40_000_000)
    assert float(exchange(client, server.ipv4, up=1_200_000).stdout) > 0.2
    assert float(exchange(client, server.ipv4, down=1_200_000).stdout) > 0.2


def test_a_delay_is_added_to_each_round_trip(hosts):
    server, client = hosts
    client.delay(0.05)
    assert float(exchange(client, server.ipv4).stdout) >= 0.05
    assert float(exchange(client, server.ipv6, up=500_000, down=500_000).stdout) >= 0.1


def test_closing_the_network_ends_its_processes():
    with Network() as network:
        host = network.add_host()
        sleeper = host.popen(["sleep", "60"])
    assert sleeper.returncode == -9
    assert not psutil.pid_exists(host.pid)
